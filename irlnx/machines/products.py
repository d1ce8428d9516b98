"""The product of a world and a machine: a world whose states include the machine's memory."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.data import Demonstrations, Preferences
from irlnx.errors import InputError
from irlnx.machines.automata import Machine
from irlnx.planning.arguments import as_reward
from irlnx.rewards import Linear
from irlnx.tables.labels import Labels, as_list, spelling
from irlnx.worlds import MDP, TransitionReward, World, labelled
from irlnx.worlds.checks import as_numbers
from irlnx.worlds.entries import Entries
from irlnx.worlds.expected_features import ExpectedFeatures, has_transitions
from irlnx.worlds.transition_reward import restored

MOST_TRANSITIONS = 5 * 10**7
"""The most transitions that a product may have. A larger one is refused."""


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """A world whose states are pairs (original state, memory), as `product` returns it.

    Attributes:
        mdp: The world with memory. Its states have labels such as `"kitchen|True"`.
        states: A DataFrame with the original `state` and the `memory` of each state of `mdp`.
        reward: The machine's reward as a `TransitionReward`, or None if it pays nothing.
    """

    mdp: MDP
    states: pd.DataFrame = dataclasses.field(repr=False)
    reward: TransitionReward | None = dataclasses.field(repr=False)
    _world: MDP = dataclasses.field(repr=False)
    """The original world."""
    _state: np.ndarray = dataclasses.field(repr=False)
    """For each state of the product, the index of its state in the original world."""
    _edge: np.ndarray = dataclasses.field(repr=False)
    """For each transition of the product, the index of its transition in the original world."""
    _start: np.ndarray = dataclasses.field(repr=False)
    """For each original state, the product's state in which an episode from there starts, or -1."""

    def lift(self, given: Any) -> Any:
        """Convert decisions, a reward or features from the original world to the world with memory.

        A reward or a feature is repeated for every memory.

        Args:
            given: `Demonstrations`, whose memory is found by replaying each episode; a
                `TransitionReward`; a dict of channels; or an array with the states on its first
                axis, such as a reward [S, A] or features [S, A, F]. Features may also be by
                transition, in any form that `Linear` takes.

        >>> world = irlnx.machines.product(task.mdp, irlnx.machines.PreviousState())
        >>> world.lift(demos).n_decisions == demos.n_decisions
        True
        """
        if isinstance(given, Demonstrations):
            return self._replayed(given)
        if isinstance(given, Preferences):
            return given._with(segments=self._replayed(given.segments))
        if isinstance(given := restored(given), TransitionReward):
            paid: Any = as_reward(self._world, given)
            return self.mdp.transition_reward(paid.values[..., self._edge])
        if isinstance(given, Mapping):
            return {channel: self.lift(x) for channel, x in given.items()}
        if has_transitions(given):
            rows = Linear(given).bind(self._world).features
            return ExpectedFeatures.of(self.mdp, rows[self._edge])
        array = given
        world = self._world
        if isinstance(given, pd.DataFrame) and not all(map(world._actions.holds, given.columns)):
            return self._lifted_features(given)
        if isinstance(given, pd.Series) and given.index.nlevels == len(labelled.KEYS):
            return self.lift(world.transition_reward(given))
        if isinstance(given, pd.DataFrame | pd.Series):
            whole = given.ndim == 2 or given.index.nlevels > 1
            array = np.asarray(world._aligned(given) if whole else world._states.aligned(given))
        if np.ndim(array) == 4:
            return self._by_transition(Linear(array).bind(world).features)
        if np.shape(array)[:1] != (self._world.n_states,) or np.ndim(array) > 3:
            raise InputError(
                f"lift takes an array [S = {self._world.n_states}, ...] of up to four axes, not "
                f"{np.shape(array)}. For [S, A, S'], pass mdp.transition_reward of it."
            )
        return (np.asarray(array) if isinstance(array, list) else array)[self._state]

    def _lifted_features(self, given: pd.DataFrame) -> Any:
        """Convert a DataFrame of the original world's features to features of the product.

        `given` is indexed by state, by state and action, or by transition. The result is an array
        in the first two cases, and a DataFrame indexed by the product's transitions in the last.
        """
        rows = as_numbers("The DataFrame", given)
        values, by_transition = labelled.from_index(self._world, given.index, rows, "The DataFrame")
        return self._by_transition(values, given.columns) if by_transition else values[self._state]

    def _by_transition(self, rows: np.ndarray, names: Any = None) -> pd.DataFrame:
        """Convert features [N, F] of the original world's transitions to features of the product's.

        The result is a DataFrame indexed by state, action and next state, with the columns `names`.
        """
        index = pd.MultiIndex.from_frame(self.mdp.transitions[list(labelled.KEYS)])
        return pd.DataFrame(rows[self._edge], index, names)

    def _replayed(self, demos: Demonstrations) -> Demonstrations:
        """Convert decisions from the original world, replaying each episode to find its memory.

        Raise InputError if a memory cannot be known: an episode misses a step, starts or moves
        where the world cannot, or goes on after the machine has ended it.
        """
        world = self._world
        demos._check_world(world)
        if demos._has_goals or demos._states is not demos._states.on_grid:
            raise InputError(
                "Decisions with goals, or between grid points, cannot be lifted to a product. Make "
                "the memory one of the variables of MDP.from_function."
            )
        if demos._has_hidden:
            raise InputError(
                "A machine's memory may depend on the actions, and some of these are hidden. Make "
                "the memory one of the variables of MDP.from_function."
            )
        seen, owners = demos._episodes()
        first = np.r_[True, np.diff(seen.episode) != 0]

        def refuse(rows: np.ndarray, why: str) -> None:
            """Raise InputError, with the reason `why`, at the first true entry of `rows` if any."""
            if rows.any():
                row = rows.argmax()
                labels = owners.frame(seen.episode[[row]]).iloc[0].astype(str)
                whose = ", ".join(f"{k} {x!r}" for k, x in labels.items())
                raise InputError(
                    f"The memory of {whose} is unknown at time {seen.time[row]}: {why}"
                )

        refuse(
            seen.time != np.where(first, 0, np.roll(seen.time, 1) + 1),
            "the step before is missing. Drop the episode's rows from there on.",
        )
        refuse(
            first & (self._start[seen.state] < 0),
            "it starts where the world does not. Pass anywhere=True to product.",
        )
        numbers = world._matrix_of((np.arange(len(world._pair)) + 1.0) * (world._probability > 0))
        edge = numbers[np.roll(seen.state * np.int64(world.n_actions) + seen.action, 1), seen.state]
        refuse(~first & (edge == 0), "the world has no such step. Correct the row, or the world.")
        # A state has its transitions in one order, whatever the memory.
        source = self.mdp._pair // world.n_actions
        begins = np.searchsorted(source, np.arange(self.mdp.n_states))
        rank = np.zeros(numbers.nnz + 1, int)
        rank[self._edge + 1] = np.arange(len(source)) - begins[source]
        # An episode's first row holds the complement of its state in the product, which is
        # negative. A later row holds the rank of the transition into it, among its source's.
        steps = np.where(first, ~self._start[seen.state], rank[edge.astype(int)]).tolist()
        targets = self.mdp._target.tolist()
        offsets = begins.tolist()
        ended = self.mdp.terminal
        states = []
        here = 0
        for row, step in enumerate(steps):
            here = ~step if step < 0 else targets[offsets[here] + step]
            if ended[here]:
                refuse(
                    np.arange(len(steps)) == row,
                    "the machine has ended the episode. Drop the episode's rows from there on, or "
                    "make that memory not terminal.",
                )
            states.append(here)
        lifted = seen._with(state=np.array(states, np.int32))
        if seen.following is not None:
            is_known = seen.following >= 0
            pair = seen.state * np.int64(world.n_actions) + seen.action
            edge = numbers[pair, np.maximum(seen.following, 0)].astype(int) * is_known
            refuse(
                is_known & (edge == 0),
                "the world has no step to its next state. Correct the row, or the world.",
            )
            following = self.mdp._target[begins[lifted.state] + rank[edge]]
            lifted = lifted._with(following=np.where(is_known, following, -1).astype(np.int32))
        return Demonstrations._counted(self.mdp._states, self.mdp._actions, lifted, owners)


def product(mdp: MDP, machine: Machine, *, anywhere: bool = False) -> Product:
    """Build the world whose states are the reachable pairs (state of `mdp`, memory of `machine`).

    Args:
        mdp: The original world. Its actions, terminal states and horizon carry over. An episode
            also ends in a terminal memory of the machine's.
        machine: Says what is remembered, and how the memory changes at each step.
        anywhere: Whether to include the pairs reachable from every state, as recorded episodes may
            need, and not only from `mdp.initial`. The initial distribution stays as it is.

    >>> gym = irlnx.envs.gym()
    >>> product(gym.mdp, irlnx.machines.HasVisited(["s1"])).mdp.states.tolist()
    ['s0|False', 's1|True', 's2|True', 'end|False', 'end|True']
    """
    if not isinstance(mdp, World) or not isinstance(machine, Machine):
        raise InputError("product takes an MDP and then a machine, such as PreviousState().")
    mdp._check_tabular("product")
    mdp._check_discrete("A product with a machine")
    if mdp._parameters or mdp._planned_in is not mdp:
        raise InputError(
            "A product would lose this world's unknowns or belief. Make the memory one of the "
            "variables of MDP.from_function, or use with_belief on the products of both worlds."
        )
    if mdp._is_dated:
        raise InputError("A choice between dated payments is one step, with nothing to remember.")
    machine = machine._bound(mdp)
    names = as_list("memory", machine.memories(mdp))
    memories = Labels("memory", names, len(names))
    first = np.flatnonzero((mdp.initial > 0) | (anywhere & ~mdp.terminal))
    starts, source, edge, target = _reachable(mdp, machine, first, len(memories))
    keys = np.unique(np.concatenate([starts, target]))
    state, memory = np.divmod(keys, len(memories))
    source, target = np.searchsorted(keys, [source, target])
    action = mdp._pair[edge] % mdp.n_actions
    shape = (len(keys) * mdp.n_actions, len(keys))
    initial = np.zeros(len(keys))
    start = np.full(mdp.n_states, -1)
    start[first] = np.searchsorted(keys, starts)
    initial[start[first]] = mdp.initial[first]
    table = pd.DataFrame({"state": mdp.states[state], "memory": memories.index[memory]})
    labels = [f"{spelling(s)}|{spelling(u)}" for s, u in table.itertuples(index=False)]
    pair = source * mdp.n_actions + action
    moves = sparse.coo_array((mdp._probability[edge], (pair, target)), shape)
    entries = Entries(moves, Labels("state", labels, len(labels)), mdp._actions)
    terminal = mdp.terminal[state] | np.asarray(machine.terminal(mdp, memory), bool)
    world = MDP._build(entries, terminal, mdp.available[state], initial, mdp.horizon)
    paid = machine.reward(mdp, memory[source], state[source], action, state[target])
    reward = None if paid is None else world.transition_reward(paid)
    return Product(world, table.set_axis(world.states), reward, mdp, state, edge, start)


def _reachable(mdp: MDP, machine: Machine, first: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Search breadth first for the (state, memory) pairs reachable from the states `first`.

    A pair is encoded as state * `count` + memory, where `count` is the machine's number of
    memories.

    Returns:
        Four arrays. The first has the pair in which an episode starts, for each of `first`. The
        others have, for each reachable transition in order of source: its source pair, its index
        among the transitions of `mdp`, and its target pair.
    """

    def pairs(state: np.ndarray, memory: Any, method: str) -> np.ndarray:
        """Encode (state, memory) pairs, after checking the `memory` that a `method` gave."""
        memory = np.asarray(memory)
        whole = memory.dtype.kind in "biu" and memory.shape in ((), state.shape)
        if not whole or np.any((memory < 0) | (memory >= count)):
            raise InputError(
                f"{type(machine).__name__}.{method} must give, for each entry of its arguments, a "
                f"position among its {count} memories, but gave {memory!r}."
            )
        return state.astype(np.int64) * count + memory

    edges = np.flatnonzero(mdp._probability)
    edges = edges[np.argsort(mdp._pair[edges], kind="stable")]
    begins = np.searchsorted(mdp._pair[edges], np.arange(mdp.n_states + 1) * mdp.n_actions)
    frontier = starts = pairs(first, machine.start(mdp, first), "start")
    known = set(starts.tolist())
    found = []
    total = 0
    while len(frontier):
        sizes = np.diff(begins[frontier // count + [[0], [1]]], axis=0)[0]
        sizes = np.where(machine.terminal(mdp, frontier % count), 0, sizes)
        if (total := total + sizes.sum()) > MOST_TRANSITIONS:
            raise InputError(
                f"The product has over {MOST_TRANSITIONS:,} transitions. Remember less."
            )
        source = frontier.repeat(sizes)
        skipped = begins[frontier // count] - np.cumsum(sizes) + sizes
        edge = edges[skipped.repeat(sizes) + np.arange(len(source))]
        state, action = np.divmod(mdp._pair[edge], mdp.n_actions)
        landed = mdp._target[edge]
        target = pairs(landed, machine.step(mdp, source % count, state, action, landed), "step")
        found.append([source, edge, target])
        new = set(target.tolist()) - known
        known |= new
        frontier = np.fromiter(new, np.int64)
    every = np.concatenate(found, 1)
    return starts, *every[:, np.argsort(every[0], kind="stable")]
