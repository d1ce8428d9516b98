"""Whether and how soon a world ends, which decides the kernel that solves it."""

import copy
import functools
from typing import Any

import numpy as np
from scipy import sparse

from irlnx.kernels.operators.elimination import Order, narrow_order

MAX_LIFETIME = 8192
"""Most steps that are swept towards a limit."""

_NEGLIGIBLE = {4: 1e-7, 8: 1e-13}
"""Chance of still playing that no longer matters, by the bytes in a float."""


class Structure:
    """Facts about an MDP's transition graph, such as its cycles, each computed when first needed.

    It is part of an MDP's pytree structure. Two are equal when they call for the same compiled
    code, so worlds of one shape share it.

    Attributes:
        rows: The label of each transition's row, if the world was read from a DataFrame.
        is_reweighted: Whether its probabilities were put on another world's transitions.
        observed: How many outcomes of each pair were seen, if the probabilities are their shares.
        started: The effective number of episodes from which such a world's starts were counted.
        has_dead_ends: Whether states were made terminal only because a table gave them no way out.
        with_dead_ends: If closing some states left others with no way out, and those were closed
            too, the world in which they are still open. A trip may end in one.
    """

    has_dead_ends = False
    with_dead_ends: Any = None

    def __init__(self, matrix: sparse.csr_array, available: np.ndarray, rows: Any = None) -> None:
        """Store the transition matrix [S * A, S] and the mask [S, A] of available actions."""
        self._matrix = self._chances = matrix
        self._available = available
        self.rows = rows
        self.is_reweighted = False
        self.observed: np.ndarray | None = None
        self.started: float | None = None

    def reweighted(self, chances: sparse.csr_array | None) -> "Structure":
        """Return a copy for a world with the same transitions, but other probabilities on them.

        `chances` is the new matrix [S * A, S], or None if it is traced. The copy forgets the counts
        from which the old probabilities were estimated, and how long episodes lasted under them.
        """
        other = copy.copy(self)
        vars(other).pop("_lifetimes", None)
        other._chances = chances
        other.is_reweighted = True
        other.observed = other.with_dead_ends = None
        return other

    @functools.cached_property
    def heights(self) -> np.ndarray:
        """For each state, the most steps to a terminal state, or -1 if it can reach a cycle."""
        return self._rounds_to_settle(np.diff(self._matrix.indptr))

    @functools.cached_property
    def depth(self) -> int | None:
        """The most decisions on any path, or None if the world has a cycle."""
        return None if (self.heights < 0).any() else int(self.heights.max())

    @functools.cached_property
    def endless_state(self) -> int | None:
        """The index of a state from which some policy never ends, or None if there is none."""
        endless = self._rounds_to_settle(np.ones(self._available.size, int)) < 0
        return int(endless.argmax()) if endless.any() else None

    @functools.cached_property
    def order(self) -> Order | None:
        """An order in which to eliminate the states, or None if the factors would be too dense."""
        return narrow_order(self._matrix)

    def reachable(self, states: np.ndarray) -> np.ndarray:
        """Return a mask [S] of the states reachable from the mask `states`, including those."""
        from scipy.sparse import csgraph

        return (
            csgraph.dijkstra(self._graph(), indices=np.flatnonzero(states), min_only=True) < np.inf
        )

    def has_moves(self, pair: np.ndarray, following: np.ndarray, by_chance: bool) -> np.ndarray:
        """Return whether each pair has a transition to the state at its place in `following`.

        With `by_chance`, one whose probability is known to be zero does not count.
        """
        matrix = self._chances if by_chance and self._chances is not None else self._matrix
        if matrix.shape[0] * matrix.shape[1] <= len(pair):
            return matrix.toarray()[pair, following] > 0
        return matrix[pair, following] > 0

    def leading_to(self, states: np.ndarray) -> np.ndarray:
        """Return a mask [S, A] of the actions that can lead to one of the `states`, a mask [S]."""
        return (self._matrix @ states).reshape(self._available.shape) > 0

    def following(self, actions: np.ndarray) -> np.ndarray:
        """Return a mask [S] of the states to which some of the `actions`, a mask [S, A], lead."""
        return actions.ravel() @ self._matrix > 0

    def reaching(self, targets: np.ndarray) -> np.ndarray:
        """Return a mask [G, S] of the states from which each of G masks [S] can be reached."""
        from scipy.sparse import csgraph

        # Each search goes backwards from a node of its own, which is joined to its targets.
        count = len(self._available)
        graph = sparse.vstack([self._graph().T.tocsr(), sparse.csr_array(targets)], "csr", float)
        graph.resize(graph.shape[0], graph.shape[0])
        found = np.zeros(targets.shape, bool)
        for i, row in enumerate(found):
            row[csgraph.breadth_first_order(graph, count + i, return_predecessors=False)[1:]] = True
        return found

    def _graph(self) -> sparse.csr_array:
        """Return a matrix [S, S] with an entry wherever an action leads from state to state."""
        moves = self._matrix.tocoo()
        count, n_actions = self._available.shape
        return sparse.csr_array((moves.data, (moves.row // n_actions, moves.col)), (count, count))

    def _expect(self, values: np.ndarray) -> np.ndarray:
        """Return the expectation [S, A] of each state's `values` after one step."""
        return (self._chances @ values).reshape(self._available.shape)

    def lifetime(self, itemsize: int) -> int | None:
        """Return a number of steps by which an episode has almost surely ended, under any policy.

        The chance of lasting longer is negligible in a float of `itemsize` bytes. Return None if
        some policy never ends, if it takes over `MAX_LIFETIME` steps, or if the probabilities are
        traced.
        """
        return self._lifetimes.get(itemsize)

    @functools.cached_property
    def _lifetimes(self) -> dict[int, int]:
        """By a float's size in bytes, a number of steps that episodes almost never outlast.

        Under any policy, the chance of lasting longer is negligible at that precision. A size is
        left out if no such number was found within `MAX_LIFETIME` steps.
        """
        found: dict[int, int] = {}
        if self.endless_state is not None or self._chances is None:
            return found
        alive = self._available.any(1).astype(float)
        for steps in range(1, MAX_LIFETIME + 1):
            alive = self._expect(alive).max(1)
            # Only some lengths are used, so that similar worlds share compiled code.
            if steps % max(32, 2 ** (steps.bit_length() - 3)) == 0:
                found = {n: steps for n, most in _NEGLIGIBLE.items() if alive.max() <= most} | found
                if len(found) == len(_NEGLIGIBLE):
                    break
        return found

    def _rounds_to_settle(self, needed: np.ndarray) -> np.ndarray:
        """Search backwards from the terminal states, and return the round that reaches each state.

        Terminal states are round 0. An action is reached once `needed[s * A + a]` of its successors
        are, and a state once all its actions are. A state that is never reached gets -1. So needing
        every successor gives the longest paths, and needing one finds where play can go on for
        ever.
        """
        n_actions = self._available.shape[1]
        into = self._matrix.tocsc()
        waiting_pairs = needed.copy()
        waiting_states = self._available.sum(1)
        rounds = np.full(len(waiting_states), -1)
        frontier = np.flatnonzero(waiting_states == 0)
        count = 0
        while frontier.size:
            rounds[frontier] = count
            starts = into.indptr[frontier]
            sizes = into.indptr[frontier + 1] - starts
            entries = np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())
            pairs, hits = np.unique(into.indices[entries], return_counts=True)
            reached = pairs[(waiting_pairs[pairs] > 0) & (waiting_pairs[pairs] <= hits)]
            waiting_pairs[pairs] -= hits
            states, hits = np.unique(reached // n_actions, return_counts=True)
            waiting_states[states] -= hits
            frontier = states[waiting_states[states] == 0]
            count += 1
        return rounds

    def _signature(self) -> tuple[object, ...]:
        """Return a tuple of the facts that compiled code depends on, by which `==` compares.

        It says whether the probabilities were replaced, and has the longest path's length; or, with
        cycles, whether every policy ends and how soon.
        """
        if self.depth is not None:
            return self.is_reweighted, self.depth
        return self.is_reweighted, self.endless_state is None, self._lifetimes

    def __eq__(self, other: object) -> bool:
        """Return whether `other` can share compiled code with this graph, even if they differ."""
        return isinstance(other, Structure) and (
            self is other or self._signature() == other._signature()
        )

    def __hash__(self) -> int:
        return hash(self._available.shape)
