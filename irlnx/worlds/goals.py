"""A world as it is for someone who is heading for a goal, and worlds with some states closed."""

import functools
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from irlnx import memory
from irlnx.errors import InputError
from irlnx.kernels.dynamics import Dynamics
from irlnx.worlds.base import FiniteWorld
from irlnx.worlds.checks import terminal_mask
from irlnx.worlds.entries import Entries
from irlnx.worlds.tabular import MDP


class Goals:
    """G goals in one world, with what each makes terminal and unavailable.

    A goal is terminal. A move is unavailable if the goal can be reached before it, and surely
    cannot after it. A state from which the goal is out of reach keeps its actions if a gamble can
    still lead there, and is otherwise made terminal, since no episode then enters it.

    Attributes:
        mdp: The world in which agents plan.
        is_goal: A bool [G, S] of the states that count as each goal.
        reaches: A bool [G, S] of the states from which each goal can be reached.
    """

    def __init__(self, mdp: MDP, is_goal: np.ndarray) -> None:
        _check_last_step(mdp, "heads for a goal")
        self.mdp = mdp
        self.is_goal = is_goal
        self.reaches = mdp._structure_in_full.reaching(is_goal)

    @classmethod
    def of(cls, mdp: MDP, variable: str, codes: np.ndarray) -> "Goals":
        """Return the goals of being in a state where `variable` has each of these codes.

        The last such object is kept with the world, since a fit asks for it several times.
        """
        key = variable, np.asarray(codes, np.int64).tobytes()
        if vars(mdp).get("_last_goals", (None,))[0] != key:
            what = f"Planning for {len(codes):,} goals in {mdp.n_states:,} states"
            size = len(codes) * (mdp.available.size + 3 * mdp.n_states)
            memory.require(size, what, "Fit the trips to fewer destinations.", host=True)
            is_goal = mdp._states.having(variable)[1] == np.asarray(codes)[:, None]
            vars(mdp)["_last_goals"] = key, cls(mdp, is_goal)
        return vars(mdp)["_last_goals"][1]

    def __len__(self) -> int:
        """Return the number of goals, G."""
        return len(self.is_goal)

    def available(self, goal: int) -> np.ndarray:
        """Return the actions [S, A] that are available on the way to the goal with this number."""
        mdp = self.mdp
        reaches = self.reaches[goal]
        on_the_way = reaches & ~self.is_goal[goal]
        structure = mdp._structure_in_full
        found = mdp.available & structure.leading_to(reaches) & on_the_way[:, None]
        if mdp._has_random_outcomes:
            lost = structure.following(found) & ~reaches
            if lost.any():
                found |= mdp.available & structure.reachable(lost)[:, None]
        return found

    def starts(self, goal: int, initial: np.ndarray, name: str) -> np.ndarray:
        """Return the distribution `initial` [S], given that the goal is still ahead.

        Raise InputError, calling the goal by its `name`, if that never holds.
        """
        found = initial * (self.reaches[goal] & ~self.is_goal[goal])
        if not found.any():
            raise InputError(
                f"No state in which an episode starts leads to {name}. Check the goal, and the "
                "world's initial=."
            )
        return found / found.sum()

    def available_in(self, goal: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return the actions [n, A] that are available in n states, each on the way to its goal."""
        found = np.zeros((len(state), self.mdp.n_actions), bool)
        order = np.argsort(goal, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(goal[order])) + 1):
            found[rows] = self._available_at(goal[rows[0]], state[rows])
        return found

    def _available_at(self, goal: int, states: np.ndarray) -> np.ndarray:
        """Return `available(goal)[states]`, at no cost for other states if every move is sure."""
        mdp = self.mdp
        if mdp._has_random_outcomes:
            return self.available(goal)[states]
        keeps_hope = self.reaches[goal][self.successors[states]]
        return mdp.available[states] & keeps_hope & ~self.is_goal[goal, states, None]

    @functools.cached_property
    def successors(self) -> np.ndarray:
        """The state [S, A] to which each available action leads, if every move is sure."""
        found = np.zeros(self.mdp.available.shape, np.int32)
        found.flat[self.mdp._pair] = self.mdp._target
        return found


class Restricted(FiniteWorld):
    """A view of an `MDP` with fewer actions, as on the way to a goal.

    It shares the world's arrays and its compiled code. Whatever it does not define is the
    `MDP`'s own.

    Args:
        mdp: The world.
        available: The actions [S, A] that are left. A state with none is terminal.
        initial: The distribution [S] of the first state. It may be traced.
    """

    _is_tabular: ClassVar[bool] = True

    def __init__(self, mdp: MDP, available: np.ndarray, initial: Any) -> None:
        self._mdp = mdp
        self.available = available
        self.terminal = ~available.any(1)
        self.initial = initial

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mdp, name)

    def _as_mdp(self) -> MDP:
        """Return the same world as an `MDP` that lists only its own transitions."""
        anywhere = ~self.terminal / np.sum(~self.terminal)
        return _offering(self._mdp, self.available, anywhere)._with(initial=self.initial)

    @property
    def depth(self) -> int | None:
        return self._mdp.depth

    @property
    def _planned_in(self) -> "Restricted":
        return Restricted(self._mdp._planned_in, self.available, self.initial)

    @property
    def _times(self) -> np.ndarray | None:
        return self._mdp._times

    @property
    def _is_estimated(self) -> bool:
        return self._mdp._is_estimated

    @property
    def _has_random_outcomes(self) -> bool:
        return self._mdp._has_random_outcomes

    @property
    def _n_transitions(self) -> int:
        return self._mdp._n_transitions

    @property
    def _endless_state(self) -> int | None:
        return self._mdp._endless_state

    def _lifetime(self, itemsize: int) -> int | None:
        return self._mdp._lifetime(itemsize)

    def _world(self, dtype: Any) -> Dynamics:
        return self._mdp._world(dtype).offering(self.available)

    def _world_under_risk(self, translation_invariant: bool, dtype: Any) -> Dynamics:
        return self._mdp._world_under_risk(translation_invariant, dtype).offering(self.available)

    def _world_for_statistics(self, dtype: Any) -> Dynamics:
        return self._mdp._world_for_statistics(dtype).offering(self.available)

    def _world_for_fixed_points(self, dtype: Any) -> Dynamics:
        return self._mdp._world_for_fixed_points(dtype).offering(self.available)

    def _world_for_layers(self, dtype: Any) -> Dynamics:
        return self._mdp._world_for_layers(dtype).offering(self.available)


def named_states(mdp: MDP, given: Any, what: str) -> np.ndarray:
    """Return a mask [S] of the states that a caller names by a label, a list of them or a mask.

    A dict, such as `{"node": 3}`, names all the states in which some variables have those values.
    """
    if not isinstance(given, dict):
        return terminal_mask([given] if isinstance(given, tuple) else given, mdp._states, what)
    found = np.ones(mdp.n_states, bool)
    for name, values in given.items():
        labels, codes = mdp._states.having(name)
        listed = values if isinstance(values, list | range | np.ndarray) else [values]
        found &= np.isin(codes, labels.find(listed, lambda _: what))
    return found


def with_goal(mdp: MDP, goal: Any) -> MDP:
    """Return the world in which `goal` is terminal, and dead ends are avoided. See `Goals`."""
    goals = Goals(mdp._planned_in, named_states(mdp, goal, "goal")[None])
    return _offering(mdp, goals.available(0), goals.starts(0, mdp.initial, "the goal"))


def without(mdp: MDP, states: Any) -> MDP:
    """Return the world with no move that can enter these states, or the dead ends that result."""
    _check_last_step(mdp, "avoids some states")
    closed = named_states(mdp, states, "states")
    if not closed.any():
        raise InputError("No state is named, so nothing is closed. List at least one.")
    available = mdp.available
    stuck = closed
    while stuck.any():
        acted = available.any(1)
        available = available & ~mdp._structure_in_full.leading_to(stuck)
        stuck = acted & ~available.any(1)
    initial = mdp.initial * available.any(1)
    if not initial.any():
        raise InputError("That leaves no state in which an episode can start. Close fewer.")
    world = _offering(mdp, available, initial / initial.sum())

    whole = for_trips(mdp)
    still_open = whole.available & ~whole._structure_in_full.leading_to(closed)
    if not np.array_equal(still_open, available):
        world._structure.with_dead_ends = _offering(whole, still_open, world.initial)
    return world


def for_trips(mdp: MDP) -> MDP:
    """Return the world with the dead ends that `without` closed, since a trip may end in one."""
    other = mdp._structure.with_dead_ends
    if other is None or mdp._believed is not None:
        return mdp
    return other._with(horizon=mdp.horizon)


def _check_last_step(mdp: MDP, what: str) -> None:
    """Raise InputError if the world does not say where its last decisions lead.

    `what` is what an agent does that makes this matter.
    """
    if mdp._times is not None and not mdp._states.has_final:
        raise InputError(
            f"An agent who {what} must know where the last decision leads, and this world ends "
            "without saying. Build it with final=True, which keeps the states after that decision."
        )


def _offering(mdp: MDP, available: np.ndarray, initial: np.ndarray) -> MDP:
    """Return the world with only these actions, in which a state that has none is terminal."""
    if mdp._unknown is not None:
        raise InputError(
            "This world has unknowns, which a changed copy would lose. Make the change in the "
            "available= or terminal= of MDP.from_function."
        )
    moves = sparse.coo_array((mdp._probability, (mdp._pair, mdp._target)), mdp.matrix.shape)
    entries = Entries(moves, mdp._states, mdp._actions)
    world = MDP._build(entries, ~available.any(1), available, initial, mdp.horizon)
    if mdp._believed is None:
        return world
    return world._with(_believed=_offering(mdp._believed._with(_unknown=None), available, initial))
