"""A tabular world, without its reward."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy import sparse

from irlnx.errors import InputError, check_count
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.native import library
from irlnx.kernels.operators.edges import Edges
from irlnx.kernels.operators.elimination import Elimination, Order
from irlnx.kernels.operators.equivalents import CertaintyEquivalent
from irlnx.kernels.operators.expectation import Listing
from irlnx.kernels.operators.gathers import without_scatters
from irlnx.kernels.operators.products import SMALL_WORLD, Matrices
from irlnx.parameters import Unknown
from irlnx.pytree import AnyArray, Node, as_floats, cast, is_traced, static
from irlnx.tables.labels import Labels, pair_name
from irlnx.tables.reader import Source
from irlnx.worlds import beliefs, checks, entries, labelled, reweighting
from irlnx.worlds.base import FiniteWorld
from irlnx.worlds.structure import Structure
from irlnx.worlds.transition_reward import TransitionReward, averaged


class MDP(Node, FiniteWorld):
    """States, actions and transition probabilities. Build one with a `from_` method.

    Attributes:
        terminal: Bool [S]. An episode ends on entering one of these.
        available: Bool [S, A]. It is false throughout a terminal state.
        initial: The distribution [S] of the first state.
        horizon: The most decisions in an episode, or None. It is None too if time is one of the
            variables, and `depth` then has that number.
        delays: In a world from `read_choices`, when each option pays, [S, A]. Otherwise None.

    Probabilities are kept in float64 whatever JAX's settings, and cast when they are used.
    """

    terminal: Bool[AnyArray, " S"]
    available: Bool[AnyArray, "S A"]
    initial: Float[AnyArray, " S"]
    _listed: Edges | None
    _dynamics: Dynamics
    horizon: int | None = static()
    _states: Labels = static()
    _actions: Labels = static()
    _structure: Structure = static()
    delays: Float[AnyArray, "S A"] | None = None
    _rules: Any = static(default=None)  # The functions from which it was built, if it was.
    _unknown: Any = static(default=None)  # The map from its unknowns to its probabilities.
    _values: Any = None  # The values of those unknowns, by name.
    _believed: Any = None  # The world in which agents plan, if it is not this one.
    _is_tabular: ClassVar[bool] = True

    @classmethod
    def from_dense(
        cls,
        P: Any,
        terminal: Any = None,
        available: Any = None,
        initial: Any = None,
        horizon: int | None = None,
        *,
        states: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
        final: bool = False,
    ) -> "MDP":
        """Build a world from its transition probabilities P[S, A, S'].

        Args:
            P: Transition probabilities. Rows of terminal states and unavailable actions are
                ignored; the others must sum to 1, up to float32 rounding. With a first axis for
                the time, [T, S, A, S'], the result is as `with_time` gives it.
            terminal: A bool [S], or a list of labels. By default no state is.
            available: A bool [S, A], or [T, S, A] if `P` has a time. By default every action is.
            initial: A distribution [S], a label, or a mapping from labels to probabilities. By
                default it is uniform over non-terminal states.
            horizon: The most decisions in an episode.
            states: Labels, by default 0, 1, 2, ...
            actions: Labels, by default 0, 1, 2, ...
            final: As for `with_time`.

        >>> MDP.from_dense([[[0.5, 0.5]], [[0, 0]]], terminal=[False, True])
        MDP(2 states, 1 action, 2 transitions, cyclic)
        """
        if periods := entries.by_period(P, states, actions):
            return _of_periods(periods, terminal, available, initial, horizon, final)
        found = entries.from_dense(P, states, actions)
        world = cls._build(found, terminal, available, initial, horizon)
        return world.with_time(final=True) if final else world

    @classmethod
    def from_sparse(
        cls,
        matrix: Any,
        terminal: Any = None,
        available: Any = None,
        initial: Any = None,
        horizon: int | None = None,
        *,
        states: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
        pairs: Any = None,
    ) -> Self:
        """Build a world from a SciPy sparse matrix [S * A, S], whose row s * A + a is P[s, a].

        It also takes a list with a matrix [S, S] for each action, as the MDP toolboxes have it.
        Pass the list itself: stacked, its rows would be in another order. With
        `pairs=(states, actions)`, as QuantEcon has it, the matrix has a row for each of those
        positions and may be dense, and only they are available.

        Repeated entries add up, as SciPy has it. The other arguments are `from_dense`'s.

        Args:
            matrix: The transition probabilities, in one of those layouts.
            terminal: As for `from_dense`.
            available: As for `from_dense`.
            initial: As for `from_dense`.
            horizon: As for `from_dense`.
            states: As for `from_dense`.
            actions: As for `from_dense`.
            pairs: The position of each row's state, and that of its action.

        >>> from scipy import sparse
        >>> stay, swap = sparse.eye_array(2), sparse.csr_array([[0, 1], [1, 0]])
        >>> MDP.from_sparse([stay, swap])
        MDP(2 states, 2 actions, 4 transitions, cyclic)
        """
        found = entries.from_sparse(matrix, states, actions, pairs)
        return cls._build(found, terminal, available, initial, horizon)

    @classmethod
    def from_table(
        cls,
        source: Source,
        terminal: Any = None,
        available: Any = None,
        initial: Any = None,
        horizon: int | None = None,
        *,
        states: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
        time: str | None = None,
        final: bool = False,
        dead_ends: bool = False,
    ) -> "MDP":
        """Build a world from a table with the columns state, action, next_state[, probability].

        `source` is a path or a DataFrame.

        An action is available where it has a row. Whole-number labels are put in order, and others
        as they first appear, unless `states` or `actions` gives an order. The other arguments are
        `from_dense`'s.

        `time` names a column of the times 0, 1, 2, ..., if the transitions change with time. The
        result is then as `with_time` gives it.

        `dead_ends=True` takes every state with no row as terminal. It is for a network in which
        each trip has a goal, since a trip avoids every terminal state but its own.

        Args:
            source: A path or a DataFrame.
            terminal: As for `from_dense`.
            available: Which actions are on offer. By default those that have a row are.
            initial: As for `from_dense`.
            horizon: As for `from_dense`.
            states: The states' labels, in order.
            actions: The actions' labels, in order.
            time: The name of the column of times, if transitions change with time.
            final: As for `with_time`.
            dead_ends: Whether a state with no row is terminal.

        >>> rows = {"state": ["in", "in"], "action": ["stay", "go"], "next_state": ["in", "out"]}
        >>> MDP.from_table(pd.DataFrame(rows), terminal=["out"]).states.tolist()
        ['in', 'out']
        """
        periods = entries.from_table(source, states, actions, time)
        if dead_ends:
            has_exit = np.any([x.listed.any(1) for x in periods if x.listed is not None], 0)
            declared = checks.terminal_mask(terminal, periods[0].states)
            terminal = declared | ~has_exit
        if time is not None:
            return _of_periods(periods, terminal, available, initial, horizon, final)
        world = cls._build(periods[0], terminal, available, initial, horizon)
        world._structure.has_dead_ends = dead_ends and bool((terminal & ~declared).any())
        return world.with_time(final=True) if final else world

    @classmethod
    def from_function(
        cls,
        step: Callable[..., Any],
        variables: Mapping[str, Any],
        actions: Iterable[Any] | None = None,
        available: Callable[..., Any] | None = None,
        terminal: Callable[..., Any] | None = None,
        initial: Any = None,
        horizon: int | None = None,
        unknowns: Mapping[str, Unknown] | None = None,
        *,
        final: bool = False,
        action_bounds: Any = None,
        action_points: int | None = None,
    ) -> "MDP":
        """Build a world from named variables and a function that takes one step.

        Each function gets `x`, a dict with an array of each variable's values in many states, and
        one action's label.

        Args:
            step: `step(x, action)` returns a dict of the variables that change, or a list of
                (probability, dict). It is called only where the action is available.
            variables: By name, each variable's values, as a list, a range, a `Grid` or a `Markov`.
            actions: The actions' labels.
            available: `available(x, action)` says where an action can be taken; by default, always.
            terminal: `terminal(x)` says where an episode ends; by default, nowhere.
            initial: The starting states, as a table or a dict with a column for each variable, and
                perhaps `probability`. If it is given, only the states that can be reached are kept.
                A table of decisions stands for those at its first time.
            horizon: The most decisions in an episode. Time is then a variable, `x["time"]`.
            unknowns: Parameters of the probabilities, which `learn=` can name. The call is then
                `step(x, action, params)`, which must use `jax.numpy` on the params.
            final: As for `with_time`. It needs no horizon here.
            action_bounds: In place of `actions`, the `(low, high)` of a continuous action. The
                functions then get a number; or a tuple, if each bound is a list of two or three.
            action_points: As for `SampledWorld.from_trajectories`.

        >>> def step(x, action):
        ...     return {"stock": x["stock"] - (action == "sell") * (x["stock"] > 0)}
        >>> shop = MDP.from_function(step, {"stock": range(10)}, ["hold", "sell"],
        ...                          initial={"stock": 2}, horizon=3)
        >>> shop.states[:3].tolist()
        [(0, 2), (1, 1), (1, 2)]
        """
        from irlnx.worlds.variables import building

        rules = building.checked_rules(
            step,
            variables,
            building.checked_actions(actions, action_bounds, action_points),
            initial,
            unknowns,
            available=available,
            terminal=terminal,
            horizon=horizon,
            final=final,
        )
        return building.world_of(rules)

    @classmethod
    def _build(
        cls,
        found: entries.Entries,
        terminal: Any,
        available: Any,
        initial: Any,
        horizon: int | None,
    ) -> Self:
        """Check the listed transitions `found`, and build a world from them.

        The other arguments are those of `from_dense`. Transitions are dropped if their action is
        unavailable or their probability is zero.
        """
        given, states, actions, listed, hint, place, labels = found
        terminal = checks.terminal_mask(terminal, states)
        available = checks.available_mask(
            listed if available is None else available, terminal, states, actions
        )
        checks.check_every_state_acts(available, terminal, states)
        kept = np.flatnonzero(available.ravel()[given.row] & (given.data != 0))
        pair, target, probability = given.row[kept], given.col[kept], given.data[kept]
        name = functools.partial(pair_name, states, actions)
        checks.check_probabilities(
            probability,
            lambda i: (
                f"The probability from {name(pair[i])} to {states.name(target[i])}" + place(kept[i])
            ),
        )
        sums = np.bincount(pair, probability, available.size)
        wrong = available.ravel() & (np.abs(sums - 1) > checks.SUM_TOLERANCE)
        if wrong.any():
            bad = wrong.argmax()
            rows = np.flatnonzero(given.row == bad)
            remedy = "Normalise them" if sums[bad] else "Mark it unavailable, or the state terminal"
            raise InputError(
                f"The probabilities from {name(bad)}{place(rows[0]) if rows.size else ''} sum to "
                f"{sums[bad]:.8g}, not 1.{hint or f' {remedy}.'}"
            )
        probability = checks.normalised(probability, sums[pair])
        matrix = sparse.csr_array((probability, (pair, target)), given.shape)
        structure = Structure(matrix, available, None if labels is None else labels[kept])
        return cls(
            terminal,
            available,
            checks.initial_distribution(initial, terminal, states),
            Edges.of(pair, target, probability, available.shape),
            Dynamics.from_csr(matrix, available, structure.heights, states.times is not None),
            None if horizon is None else check_count("horizon", horizon),
            states,
            actions,
            structure,
        )

    @classmethod
    def _of_matrix(
        cls,
        matrix: sparse.csr_array,
        available: np.ndarray,
        initial: np.ndarray,
        states: Labels,
        actions: Labels,
    ) -> Self:
        """Build a world with no horizon from a transition matrix [S * A, S], unchecked."""
        structure = Structure(matrix, available)
        pair = np.arange(available.size, dtype=matrix.indices.dtype).repeat(np.diff(matrix.indptr))
        edges = Edges.of(pair, matrix.indices, matrix.data, available.shape)
        dynamics = Dynamics.from_csr(matrix, available, structure.heights, states.times is not None)
        terminal = ~available.any(1)
        return cls(terminal, available, initial, edges, dynamics, None, states, actions, structure)

    @property
    def states(self) -> pd.Index:
        """The states' labels, in the order of every array. Variables give a MultiIndex."""
        return self._states.index

    @property
    def depth(self) -> int | None:
        """The most decisions on any path if the world has no cycles, and otherwise None."""
        return self._structure.depth

    @functools.cached_property
    def matrix(self) -> sparse.csr_array:
        """The sparse transition matrix [S * A, S], whose row s * A + a is P[s, a]."""
        return self._matrix_of(self._probability)

    def _matrix_of(self, values: np.ndarray) -> sparse.csr_array:
        """Return the sparse matrix [S * A, S] with one of `values` for each transition."""
        shape = (self.n_states * self.n_actions, self.n_states)
        return sparse.csr_array((values, (self._pair, self._target)), shape)

    @property
    def transitions(self) -> pd.DataFrame:
        """A DataFrame of the transitions, with columns state, action, next_state and probability.

        They keep a table's order; from an array they are sorted by state, action and next state.
        Those that are ignored or have probability zero are not stored. `from_table` can read it.

        A world with variables has their columns in place of `state` and `next_state`, such as
        `stock` and `next_stock`. Those of the next state are empty after an episode's last step.
        """
        state, action = np.divmod(self._pair, self.n_actions)
        following = self._states.columns(np.asarray(self._target))
        return pd.DataFrame(
            self._states.columns(state)
            | {"action": self.actions[action]}
            | {f"next_{name}": values for name, values in following.items()}
            | {"probability": self._probability}
        )

    def with_horizon(self, horizon: int | None) -> "MDP":
        """Return this world with another horizon, or with none.

        If time is one of its variables, the world is built again from its functions.

        Args:
            horizon: The most decisions in an episode, or None for no limit.

        >>> irlnx.envs.random_cyclic().mdp.with_horizon(5).horizon
        5
        """
        from irlnx.worlds.variables import rebuilding

        horizon = None if horizon is None else check_count("horizon", horizon)
        if self._times is not None:
            return rebuilding.with_times(self, horizon=horizon)
        believed = None if self._believed is None else self._believed.with_horizon(horizon)
        return self._with(horizon=horizon, _believed=believed)

    def with_time(self, *, final: bool = False) -> "MDP":
        """Return this world with time as a variable, so that rewards may depend on it.

        Its states are the pairs of a time and a state that can be reached within the horizon, and
        one more in which every episode ends. So Q has no time axis. `timed_reward` makes a reward.

        Args:
            final: Whether there is a final payment. One step after an episode's last decision, the
                state in which it ended then has one action, `"end"`, whose reward is that payment.

        >>> coin = MDP.from_dense([[[0.5, 0.5]], [[0, 1]]], initial=0, horizon=2)
        >>> coin.with_time().states[:3].tolist()
        [(0, 0), (1, 0), (1, 1)]
        """
        from irlnx.worlds import timed
        from irlnx.worlds.variables import rebuilding

        final = final or self._states.has_final
        if self._times is not None:
            is_ready = final == self._states.has_final
            return self if is_ready else rebuilding.with_times(self, final=final)
        if self.horizon is None:
            raise InputError("Time needs a horizon. Pass horizon=, or use mdp.with_horizon(n).")
        if self._states.has_variables:
            return rebuilding.with_times(self, horizon=self.horizon, final=final)
        return timed.of_world(self, self.horizon, final)

    def _finer(self) -> "MDP":
        """Return this world, built again with more nodes in its box of continuous actions."""
        from irlnx.worlds.variables import rebuilding

        return rebuilding.finer(self)

    def _including(self, states: Labels) -> "MDP":
        """Return the world with these `states`, which are its own and any between grid points."""
        from irlnx.worlds.variables import rebuilding

        return self if states == self._states else rebuilding.including(self, states)

    def with_belief(self, belief: "MDP | Mapping[str, Any] | None") -> "MDP":
        """Return the world in which agents plan as if it were another, and act in this one.

        Q and policies come from the believed world. Episodes, occupancy and welfare come from this.

        Args:
            belief: A world with the same states and actions; or the values that agents believe this
                world's unknowns to have; or None, for the truth.

        >>> calm, icy = (irlnx.envs.gridworld("@.G", {"G": 1.0}, slip=x).mdp for x in (0.1, 0.5))
        >>> overconfident = icy.with_belief(calm)
        """
        return beliefs.with_belief(self, belief)

    def with_goal(self, goal: Any) -> "MDP":
        """Return the world in which `goal` is terminal, and no move is sure to put it out of reach.

        The states and actions stay as they are, so rewards carry over.

        Args:
            goal: A state, or a list of states. A dict, such as `{"node": 3}`, stands for all the
                states in which some variables have those values.

        >>> print(irlnx.envs.roads(size=3).mdp.with_goal(4).terminal.nonzero()[0])
        [4]
        """
        from irlnx.worlds import goals

        return goals.with_goal(self, goal)

    def _goals(self, variable: str, codes: np.ndarray) -> Any:
        """Return the `Goals` of being in a state where `variable` has each of these codes."""
        from irlnx.worlds import goals

        return goals.Goals.of(self._planned_in, variable, codes)

    def without(self, states: Any) -> "MDP":
        """Return the world in which some states are closed, such as the links of a road network.

        No move can enter them, or a state that their closing leaves with no way out. The states and
        actions stay as they are, so rewards carry over. `states` is as `with_goal` takes a goal.

        Args:
            states: The states to close.

        >>> town = irlnx.envs.roads(size=3).mdp
        >>> print(town.available.sum(), town.without([4]).available.sum())
        24 20
        """
        from irlnx.worlds import goals

        return goals.without(self, states)

    def with_probabilities(self, probabilities: Any) -> Self:
        """Return a copy with other probabilities on the same transitions. They may be traced.

        They are an array [S, A, S'], one for each row of `transitions`, or any other form that
        `transition_reward` takes. They are checked and normalised like any others. Traced ones that
        are no distribution give NaN.

        Args:
            probabilities: The new probability of each transition.

        >>> import irlnx, jax
        >>> coin = MDP.from_dense([[[0.5, 0.5]], [[0, 0]]], terminal=[1])
        >>> agent = irlnx.Agent(irlnx.discounts.Exponential(1.0))
        >>> def tosses(p):
        ...     world = coin.with_probabilities([p, 1 - p])
        ...     return irlnx.q_values(world, [[1.0], [0.0]], agent)[0, 0]
        >>> print(jax.grad(tosses)(0.5))
        4.0
        """
        fields = reweighting.fields(self, probabilities)
        return self._with(**fields, _rules=None, _unknown=None, _values=None)

    def state_reward(self, reward: Any) -> Any:
        """Return the reward [..., S, A] that pays `reward[..., s]` for any action taken in s.

        Args:
            reward: An array [..., S], or a Series indexed by state.

        >>> print(irlnx.envs.chain(1).mdp.state_reward(np.array([5.0, 7.0, 0.0]))[0])
        [5. 5.]
        """
        reward = as_floats(self._states.aligned(reward, -1))
        if reward.shape[-1:] != (self.n_states,):
            raise InputError(
                f"A state reward has shape [..., S = {self.n_states}], not {reward.shape}."
            )
        return reward[..., None].repeat(self.n_actions, -1)

    def timed_reward(self, reward: Any, final: Any = None) -> Any:
        """Return the reward in a world from `with_time`, given arrays over the original states.

        Args:
            reward: [..., T, S, A], or [S, A] if it is the same at all times.
            final: The payment one step after an episode ends in each state: [S], or [..., T + 1, S]
                by the time at which it ends.

        >>> timed = irlnx.envs.random_cyclic(states=4, horizon=2).mdp.with_time()
        >>> early = np.stack([np.ones((4, 3)), np.zeros((4, 3))])
        >>> timed.timed_reward(early).shape
        (9, 3)
        """
        from irlnx.worlds import timed

        return timed.spread(self, reward, final)

    def transition_reward(self, reward: Any) -> TransitionReward:
        """Build a `TransitionReward`, which depends on the next state as well as state and action.

        `reward` is an array [..., S, A, S'], or [..., N] with a value for each row of
        `transitions`. It may also be sparse, as `from_sparse` takes it, or a Series indexed by
        state, action and next state.

        Args:
            reward: What each transition pays, in one of those forms.

        >>> coin = MDP.from_dense([[[0.25, 0.75]], [[0, 0]]], terminal=[1])
        >>> print(coin.transition_reward([4.0, 0.0]).expected[0])
        [1.]
        """
        values, full = labelled.by_transition(self, reward, "A transition reward")
        return TransitionReward(values, averaged(self._edges, values), full)._made_for(self._edges)

    @property
    def _planned_in(self) -> "MDP":
        return self if self._believed is None else self._believed

    @property
    def _parameters(self) -> dict[str, Unknown]:
        return beliefs.parameters(self)

    def _with_params(self, params: Mapping[str, Any]) -> "MDP":
        return beliefs.with_params(self, params)

    @property
    def _edges(self) -> Edges:
        """The list of the world's transitions."""
        assert self._listed is not None
        return self._listed

    @property
    def _structure_in_full(self) -> Structure:
        """The facts about the graph that need each transition to be listed."""
        return self._structure

    @property
    def _is_over(self) -> np.ndarray:
        """A mask [S] of the states with no decision: terminal ones, and those that only pay."""
        return ~self.available[:, : self.n_actions - self._states.has_final].any(1)

    @functools.cached_property
    def _numbered(self) -> sparse.csr_array:
        """The matrix [S * A, S] that has each transition's position among them, plus 1."""
        return self._matrix_of(np.arange(1, len(self._pair) + 1))

    def _transitions_between(self, pair: np.ndarray, following: np.ndarray) -> np.ndarray:
        """Return the position of the transition from each pair to each next state, or else -1.

        A next state of -1 stands for one that is not known.
        """
        found = self._numbered[pair, np.maximum(following, 0)] - 1
        return np.where(following >= 0, found, -1)

    def _can_follow(self, pair: np.ndarray, following: np.ndarray) -> np.ndarray:
        """Return whether each pair s * A + a can lead to the state at its place in `following`."""
        # In a world with unknowns, a probability of zero is only a starting value.
        return self._structure.has_moves(pair, following, by_chance=self._unknown is None)

    @property
    def _pair(self) -> Any:
        """The index s * A + a of the state and action from which each stored transition starts."""
        return self._edges.pair

    @property
    def _target(self) -> Any:
        """The position of each stored transition's next state."""
        return self._edges.target

    @property
    def _probability(self) -> Any:
        """The probability of each stored transition."""
        return self._edges.probability

    @property
    def _is_estimated(self) -> bool:
        """Whether the transition probabilities are frequencies that were counted in data."""
        return self._structure.observed is not None

    @property
    def _has_random_outcomes(self) -> bool:
        """Whether some action has several next states. It is taken to be true while traced."""
        return is_traced(self.available) or self._n_transitions > int(self.available.sum())

    @property
    def _n_transitions(self) -> int:
        return len(self._pair)

    @property
    def _times(self) -> np.ndarray | None:
        return self._states.times

    @property
    def _endless_state(self) -> int | None:
        return self._structure.endless_state

    def _lifetime(self, itemsize: int) -> int | None:
        return self._structure.lifetime(itemsize)

    @property
    def _order(self) -> Order | None:
        """An order in which to eliminate the states, or None if the factors would be too dense."""
        return self._structure.order

    @property
    def _listing(self) -> Listing:
        """The list of transitions, as the compiled kernels take it."""
        return self._edges.listing

    @functools.cached_property
    def _edges_to_solve(self) -> Edges:
        """The list of transitions, as solvers for agents with a reward aggregator take it.

        On a GPU or TPU it also has inverse indices, so that gradients gather rather than scatter.
        """
        return without_scatters(self._edges)

    @functools.cached_property
    def _gambles(self) -> CertaintyEquivalent:
        """The operator that takes a risk-sensitive agent's certainty equivalent over next states.

        It holds the next states and their probabilities, grouped by state and action.
        """
        if is_traced(self._pair) and self._edges.slots is None:
            raise InputError(
                "Under risk, long rows of transitions are grouped before tracing. Close over the "
                "MDP rather than passing it as an argument to jit."
            )
        edges = self._edges if is_traced(self._edges) else jax.tree.map(np.asarray, self._edges)
        return without_scatters(CertaintyEquivalent.of(edges))

    @functools.cached_property
    def _layers_to_solve(self) -> Any:
        """An acyclic world's transitions, grouped into layers by their distance from the end.

        On a GPU or TPU they also have inverse indices, so that gradients gather rather than
        scatter.
        """
        return without_scatters(self._dynamics.expectation.layers)

    def _world(self, dtype: Any) -> Dynamics:
        world = self._placed("_dynamics", dtype)
        is_sparse = isinstance(world.expectation, Matrices) and not world.expectation.is_dense
        if not is_sparse or not library.is_used():
            return world
        listed = self._placed("_listing", dtype)
        return world._with(expectation=world.expectation._with(listed=listed))

    def _world_under_risk(self, translation_invariant: bool, dtype: Any) -> Dynamics:
        gambles = self._placed("_gambles", dtype)._with(translation_invariant=translation_invariant)
        return self._world(dtype)._with(expectation=gambles)

    def _world_for_statistics(self, dtype: Any) -> Dynamics:
        """Return the planning kernels' view of this world for an agent with a reward aggregator.

        Its operator lists the transitions one by one, so that the aggregator's summary of future
        rewards can be updated with each transition's reward before it is averaged.
        """
        return self._world(dtype)._with(expectation=self._placed("_edges_to_solve", dtype))

    def _world_for_fixed_points(self, dtype: Any) -> Dynamics:
        """Return `_world(dtype)`, with an order of elimination if factorising beats iterating."""
        world = self._world(dtype)
        # Under jit, worlds of one shape share a program, and would share the first one's order.
        is_shared = is_traced(self._pair) and self.n_states > SMALL_WORLD
        if not library.is_used() or is_shared or self._order is None:
            return world
        listing = world.expectation.listing or self._placed("_listing", dtype)
        elimination = Elimination(listing, *self._placed("_order", dtype))
        return world._with(expectation=world.expectation._with(elimination=elimination))

    def _world_for_layers(self, dtype: Any) -> Dynamics:
        """Return the planning kernels' view of this acyclic world, for solving it layer by layer.

        It is `_world(dtype)`, with the layers indexed so that an accelerator need not scatter.
        """
        world = self._world(dtype)
        layers = self._placed("_layers_to_solve", dtype)
        return world._with(expectation=world.expectation._with(layers=layers))

    def _placed(self, field: str, dtype: Any) -> Any:
        """Return the attribute `field` with its floats in `dtype`, copied to the device once."""
        placed = vars(self).setdefault("_on_device", {})
        if (field, dtype) not in placed:
            if is_traced(getattr(self, field)):
                return cast(getattr(self, field), dtype)
            with jax.ensure_compile_time_eval():
                placed[field, dtype] = cast(getattr(self, field), dtype)
        return placed[field, dtype]

    def _variance(self, slopes: Float[np.ndarray, "K transitions"]) -> Float[np.ndarray, "K K"]:
        """Return the sampling covariance [K, K] of K linear functions of estimated probabilities.

        Each row of `slopes` has one function's gradient in the transition probabilities. The next
        states that were counted for each state and action are taken to be multinomial.
        """
        assert self._structure.observed is not None
        pair = self._pair
        chance = self._probability
        means = np.array([np.bincount(pair, chance * row)[pair] for row in slopes])
        return (slopes - means) * chance / self._structure.observed[pair] @ (slopes - means).T

    def _aligned(self, table: Any) -> Any:
        """Convert a user's values by state and action, such as a reward, to floats [..., S, A].

        The rows and columns of a pandas object are put in this world's order by their labels.
        """
        return labelled.table(self, table)

    def _restricted(self, available: np.ndarray) -> "MDP":
        """Return this world with only the actions in the mask `available`, [S, A]."""
        moves = sparse.coo_array((self._probability, (self._pair, self._target)), self.matrix.shape)
        listed = entries.Entries(moves, self._states, self._actions)
        world = MDP._build(listed, self.terminal, available, self.initial, self.horizon)
        return self._believing_likewise(world, available)

    def _believing_likewise(self, world: "MDP", available: np.ndarray) -> "MDP":
        """Give `world` this one's belief, restricted to the actions in `available`."""
        if self._believed is None:
            return world
        return world._with(_believed=self._believed._restricted(available))

    def __repr__(self) -> str:
        sizes = {
            "state": self.n_states,
            **self._counted_actions,
            "transition": self._n_transitions,
        }
        shape = "cyclic" if self.depth is None else f"acyclic with depth {self.depth}"
        if self._states.has_variables:
            shape += f", variables {', '.join(self._states.names)}"
        return self._described("MDP", sizes, shape)


def _of_periods(
    periods: list[entries.Entries],
    terminal: Any,
    available: Any,
    initial: Any,
    horizon: int | None,
    final: bool,
) -> MDP:
    """Build a world from its transitions at each time. Any `horizon` must be their number."""
    from irlnx.worlds import timed

    if horizon not in (None, len(periods)):
        raise InputError(
            f"The transitions cover {len(periods)} times, and horizon is {horizon}. Drop horizon=."
        )
    return timed.of_periods(periods, terminal, available, initial, final)
