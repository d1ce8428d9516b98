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
        mdp: The world.
        is_goal: A bool [G, S] of the states that count as each goal.
        reaches: A bool [G, S] of the states from which each goal can be reached.
    """

    def __init__(self, mdp: MDP, is_goal: np.ndarray) -> None:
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
        keeps_hope = (mdp.matrix @ reaches).reshape(mdp.available.shape) > 0
        found = mdp.available & keeps_hope & on_the_way[:, None]
        if mdp._has_random_outcomes:
            lost = (found.ravel() @ mdp.matrix > 0) & ~reaches
            if lost.any():
                found |= mdp.available & mdp._structure_in_full.reachable(lost)[:, None]
        return found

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


class TowardsGoal(FiniteWorld):
    """A view of an `MDP` on the way to one goal, which shares its arrays and its compiled code.

    Whatever it does not define is the `MDP`'s own.

    Args:
        mdp: The world.
        available: The actions [S, A] that are left. A state with none is terminal.
        initial: The distribution [S] of the first state.
    """

    _is_tabular: ClassVar[bool] = True

    def __init__(self, mdp: MDP, available: np.ndarray, initial: np.ndarray) -> None:
        self._mdp = mdp
        self.available = available
        self.terminal = ~available.any(1)
        self.initial = initial

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mdp, name)

    @property
    def depth(self) -> int | None:
        return self._mdp.depth

    @property
    def _planned_in(self) -> "TowardsGoal":
        return TowardsGoal(self._mdp._planned_in, self.available, self.initial)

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
    goals = Goals(mdp, named_states(mdp, goal, "goal")[None])
    available = goals.available(0)
    initial = mdp.initial * (goals.reaches[0] & ~goals.is_goal[0])
    if not initial.any():
        raise InputError(
            "The goal cannot be reached from any state in which an episode starts. Check the goal, "
            "and the world's initial=."
        )
    return _offering(mdp, available, initial / initial.sum())


def without(mdp: MDP, states: Any) -> MDP:
    """Return the world with no move that can enter these states, or the dead ends that result."""
    closed = named_states(mdp, states, "states")
    if not closed.any():
        raise InputError("No state is named, so nothing is closed. List at least one.")
    available = mdp.available
    stuck = closed
    while stuck.any():
        acted = available.any(1)
        available = available & ((mdp.matrix @ stuck).reshape(available.shape) == 0)
        stuck = acted & ~available.any(1)
    initial = mdp.initial * available.any(1)
    if not initial.any():
        raise InputError("That leaves no state in which an episode can start. Close fewer.")
    return _offering(mdp, available, initial / initial.sum())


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
