"""What can be seen of a step, and the actions and moves by which each such outcome comes about."""

from typing import Any

import numpy as np

from irlnx.data import Demonstrations
from irlnx.data.hidden import HIDDEN
from irlnx.errors import InputError
from irlnx.planning.solvers.base import Solver
from irlnx.worlds import MDP

_ACTION, _BOTH, _MOVE = range(3)
"""What was seen of a decision: its action alone, that and where it led, or only where it led."""


class Moves:
    """The distinct places to which each state and action of a world can lead.

    A move is usually one transition. If decisions were seen between grid points, it is all those
    that differ only in their continuous variables, since the lottery between two points is the
    grid's device and is never observed.

    Attributes:
        of_transition: The number of the move to which each of the world's transitions belongs.
        first: The number of the first move of each pair s * A + a, and last the number of moves.
    """

    def __init__(self, mdp: MDP) -> None:
        self._mdp = mdp
        keys = self._keys(mdp._pair, mdp._target)
        self._sorted, self.of_transition = np.unique(keys, return_inverse=True)
        self.first = np.searchsorted(self._sorted, np.arange(mdp.available.size + 1) * mdp.n_states)

    def _keys(self, pair: np.ndarray, following: np.ndarray) -> np.ndarray:
        """Return an integer for the move from each pair to each next state."""
        states: Any = self._mdp._states
        if states is not states.on_grid:
            keys = states.keys_at(following)
            is_end = keys < 0
            for x in states.encoding.continuous:
                keys = keys - states.encoding.codes(x.name, keys) * states.encoding.strides[x.name]
            following = np.where(is_end, following, states.positions(keys))
        return np.asarray(pair, np.int64) * self._mdp.n_states + following

    @property
    def destination(self) -> np.ndarray:
        """The state that stands for where each move leads."""
        return self._sorted % self._mdp.n_states

    def destinations(self, following: np.ndarray) -> np.ndarray:
        """Return the state that stands for each of the states `following`, as in `destination`."""
        return self._keys(np.zeros(len(following), int), following)

    def check_endings(self, demos: Demonstrations) -> None:
        """Raise InputError if an episode stops where the data do not say whether it ended.

        To leave such steps out would count only the survivors, and so bias the chance of ending.
        """
        mdp = self._mdp
        seen = demos._episodes()[0]
        last = np.flatnonzero((np.diff(seen.episode, append=-1) != 0) & (seen.next_states() < 0))
        pair = seen.state[last].astype(np.int64) * mdp.n_actions + seen.action[last]
        outcomes = mdp._numbered[pair].tocoo()
        ends = mdp._is_over[outcomes.col]
        if seen.goal is not None:
            values = mdp._states.having(seen.goal_variable)[1]
            ends |= values[outcomes.col] == seen.goal[last][outcomes.row]
        endings = np.bincount(outcomes.row, ends, len(last))
        doubtful = (endings > 0) & (endings < np.bincount(outcomes.row, minlength=len(last)))
        if doubtful.any() and (seen.following is None or (seen.following < 0).all()):
            i = last[doubtful.argmax()]
            names = [f"next_{name}" for name in mdp._states.names if name != "time"]
            raise InputError(
                f"{demos._place(i)}: after {mdp._name(seen.state[i], seen.action[i])} the episode "
                "may have ended or been cut short, and the unknowns cannot be learnt without "
                f"knowing which. Add the columns {names} to the table, with the state in which "
                "each episode ended. Leave them empty where it was cut short."
            )


class Paths:
    """The ways in which each outcome of some decisions can come about.

    A path is an action with one of its moves. An outcome is what is seen of it: the action, where
    it led, or both. So a hidden action's outcome has several paths. The outcomes form an array with
    a column for each situation and way of seeing it that the data have.

    Args:
        mdp: The world.
        solver: The agent's solver, whose columns are the situations.
        demos: The decisions.

    Attributes:
        moves: The world's `Moves`.
        shape: The shape of the array of outcomes.
        choice: For each path, its action's position in the solver's flattened table [(T,) A, S].
        move: For each path, the number of its move, or -1 if moves are not scored in its column.
        outcome: For each path, its outcome's position in the flattened array.
    """

    def __init__(self, mdp: MDP, solver: Solver, demos: Demonstrations) -> None:
        self._mdp = mdp
        self._solver = solver
        self.moves = Moves(mdp)
        self._columns, first = np.unique(self._column_keys(demos), return_index=True)
        situation, kind = np.divmod(self._columns, 3)
        state = demos._episodes()[0].state[first].astype(np.int64)

        allowed = np.asarray(solver.allowed)
        n_actions, width = allowed.shape[-2:]
        time, place = np.divmod(situation, width)
        column, action = np.nonzero(allowed[:, place].T)
        pair = state[column] * n_actions + action
        counts = np.where(kind[column] == _ACTION, 1, np.diff(self.moves.first)[pair])
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        column, action, pair = (x.repeat(counts) for x in (column, action, pair))
        self.move = np.where(kind[column] == _ACTION, -1, self.moves.first[pair] + within)
        self.choice = (time[column] * n_actions + action) * width + place[column]

        keys = self._keys(column, action, self.moves.destination[self.move])
        self._outcomes, firsts, number = np.unique(keys, return_index=True, return_inverse=True)
        column = column[firsts]
        row = np.arange(len(column)) - np.searchsorted(column, column)
        self.shape = int(row.max()) + 1, len(self._columns)
        self._positions = row * len(self._columns) + column
        self.outcome = self._positions[number]

    def __eq__(self, other: object) -> bool:
        """Tell whether two sets of decisions have the same paths, and so share compiled code."""
        if not isinstance(other, Paths) or self._solver.is_situated:
            return other is self
        return other._mdp is self._mdp and np.array_equal(other._columns, self._columns)

    def __hash__(self) -> int:
        return hash(self._columns.tobytes())

    def _column_keys(self, demos: Demonstrations) -> np.ndarray:
        """Return one integer for each decision's situation and for what was seen of it."""
        seen = demos._episodes()[0]
        *time, _, situation = self._solver.indices(demos)
        if time:
            situation = time[0].astype(np.int64) * self._solver.allowed.shape[-1] + situation
        # Where the transitions are known, a move adds nothing to an action that was seen.
        is_scored = (seen.next_states() >= 0) & bool(self._mdp._parameters)
        kind = np.select([seen.action == HIDDEN, is_scored], [_MOVE, _BOTH], _ACTION)
        return 3 * situation.astype(np.int64) + kind

    def _keys(self, column: np.ndarray, action: np.ndarray, destination: np.ndarray) -> np.ndarray:
        """Return one integer for what is seen in each `column` of an action and its destination."""
        kind = self._columns[column] % 3
        action = np.where(kind == _MOVE, 0, action)
        destination = np.where(kind == _ACTION, 0, destination)
        return (column * self._mdp.n_actions + action) * self._mdp.n_states + destination

    def indices(self, demos: Demonstrations) -> np.ndarray:
        """Return the position of each decision's outcome in the flattened array of them.

        Raise InputError for a step that the world cannot make, whatever its unknowns are.
        """
        mdp = self._mdp
        seen = demos._episodes()[0]
        following = seen.next_states()
        column = np.searchsorted(self._columns, self._column_keys(demos))
        keys = self._keys(column, seen.action, self.moves.destinations(np.maximum(following, 0)))
        found = np.minimum(np.searchsorted(self._outcomes, keys), len(self._outcomes) - 1)
        if (impossible := self._outcomes[found] != keys).any():
            i = impossible.argmax()
            origin = mdp._states.name(seen.state[i])
            if seen.action[i] != HIDDEN:
                origin = mdp._name(seen.state[i], seen.action[i])
            raise InputError(
                f"{demos._place(i)}: the step from {origin} to {mdp._states.name(following[i])} "
                "has probability zero, so no value of the parameters explains it. Add that outcome "
                "to the world, or split the episode there."
            )
        return self._positions[found]
