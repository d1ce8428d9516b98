"""A large world with independent variables, whose full transition matrix is not formed."""

import functools
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from irlnx import memory
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.operators.edges import Edges
from irlnx.kernels.operators.factored import Chains, Factored
from irlnx.kernels.operators.layers import Layered, cut
from irlnx.kernels.operators.products import Matrices
from irlnx.pytree import cast
from irlnx.tables.labels import Labels
from irlnx.tables.variable_labels import VariableLabels
from irlnx.worlds.entries import Entries
from irlnx.worlds.structure import Structure
from irlnx.worlds.tabular import MDP

_BYTES_PER_TRANSITION = 150
"""About how much memory it takes to build a world, for each transition that it lists."""


def chain_matrix(chains: Chains, n_states: int) -> sparse.csr_array:
    """Return the sparse matrix [S, S] of the move that the independent variables make together."""
    blocks: Any = sparse.eye_array(chains.n_states // chains.block)
    for matrix in chains.matrices:
        blocks = sparse.kron(blocks, sparse.csr_array(matrix), "csr")
    rest = [sparse.eye_array(n_states - chains.n_states)] if n_states > chains.n_states else []
    return sparse.csr_array(sparse.block_diag([blocks, *rest]))


def count_transitions(held: sparse.csr_array, chains: Chains) -> int:
    """Return how many transitions the full matrix has, given the one with the chains still."""
    within_block = functools.reduce(np.kron, [(x > 0).sum(1) for x in chains.matrices])
    spread = np.ones(held.shape[1], np.int64)
    spread[: chains.n_states] = np.tile(within_block, chains.n_states // chains.block)
    return int(np.bincount(held.indices, minlength=len(spread)) @ spread)


class FactoredStructure(Structure):
    """Facts about the transition graph of a `FactoredWorld`, found by products with its factors.

    Attributes:
        held: The transition matrix [S * A, S] with the independent variables held still.
        chains: Those variables' own moves.
    """

    def __init__(
        self, held: sparse.csr_array, chains: Chains, available: np.ndarray, times: Any
    ) -> None:
        """Store the factors, the mask [S, A] of available actions, and any time of each state."""
        super().__init__(held, available)
        self.held = held
        self.chains = chains
        self._times = times

    def _expect(self, values: np.ndarray) -> np.ndarray:
        return (self.held @ self.chains.average(values)).reshape(self._available.shape)

    @functools.cached_property
    def heights(self) -> np.ndarray:
        if self._times is not None:
            return self._times.max() - self._times
        return self._rounds_to_end(least=0)

    @functools.cached_property
    def endless_state(self) -> int | None:
        endless = self._rounds_to_end(least=1 - 1e-12) < 0
        return int(endless.argmax()) if endless.any() else None

    def _rounds_to_end(self, least: float) -> np.ndarray:
        """Return the round in which each state leaves a shrinking set, or -1 if it never does.

        Terminal states are out at round 0. Any other stays while some action has a chance above
        `least` of leading to a state that is still in.
        """
        is_in: Any = self._available.any(1)
        rounds = np.where(is_in, -1, 0)
        while True:
            leaves = is_in & ~(self._expect(is_in * 1.0) > least).any(1)
            if not leaves.any():
                return rounds
            rounds[leaves] = rounds.max() + 1
            is_in &= ~leaves

    def reachable(self, states: np.ndarray) -> np.ndarray:
        """Return a mask of all the states, which is an upper bound on those that can be reached."""
        return np.ones_like(states)

    def __eq__(self, other: object) -> bool:
        """Return whether `other` is this very object, since compiled code may read its factors."""
        return self is other

    def __hash__(self) -> int:
        return id(self)


class FactoredWorld(MDP):
    """An `MDP` whose expectation is taken one independent variable at a time.

    An agent with a discount needs no more than that. An aggregator, an attitude to risk and a
    reward by transition need each transition, so they are listed if one of those is met.
    """

    _is_factored: ClassVar[bool] = True

    @classmethod
    def _of(
        cls,
        held: sparse.csr_array,
        chains: Chains,
        available: np.ndarray,
        initial: np.ndarray,
        states: VariableLabels,
        actions: Labels,
    ) -> Self:
        """Build the world from its checked parts. `held` is as `FactoredStructure` has it."""
        structure = FactoredStructure(held, chains, available, states.times)
        layers = None
        if states.times is not None:
            heights = structure.heights.copy()
            # States between grid points do not come in blocks, so they get a layer of their own.
            heights[len(states.on_grid) :] = heights.max() + 1
            layers = cut(held, heights, chains.block)
        expectation = Matrices.from_csr(held, dense=False) if layers is None else Layered(layers)
        if np.array_equal(held.data.astype(np.float32), held.data):
            expectation = cast(expectation, np.float32, place=False)  # It halves the storage.
        dynamics = Dynamics.of(available, Factored(expectation, chains))
        terminal = ~available.any(1)
        return cls(terminal, available, initial, None, dynamics, None, states, actions, structure)

    @property
    def _factors(self) -> tuple[sparse.csr_array, Chains]:
        """The transition matrix with the independent variables held still, and their own moves."""
        structure: Any = self._structure
        return structure.held, structure.chains

    @functools.cached_property
    def _in_full(self) -> MDP:
        """The same world with every transition listed. It is refused if they would not fit."""
        memory.require(
            _BYTES_PER_TRANSITION * self._n_transitions,
            f"Listing this world's {self._n_transitions:,} transitions",
            "An aggregator, an attitude to risk, a goal and a reward by transition need that list. "
            "Do without those, or give the variables fewer values.",
            host=True,
        )
        held, chains = self._factors
        matrix = (held @ chain_matrix(chains, self.n_states)).tocoo()
        entries = Entries(matrix, self._states, self._actions)
        return MDP._build(entries, self.terminal, self.available, self.initial, self.horizon)

    @property
    def _edges(self) -> Edges:
        return self._in_full._edges

    @property
    def _structure_in_full(self) -> Structure:
        return self._in_full._structure

    @functools.cached_property
    def _n_transitions(self) -> int:
        return count_transitions(*self._factors)

    def with_probabilities(self, probabilities: Any) -> Any:
        """Return the world with every transition listed, and with other probabilities on them."""
        return self._in_full.with_probabilities(probabilities)

    def _can_follow(self, pair: np.ndarray, following: np.ndarray) -> np.ndarray:
        held, chains = self._factors
        in_blocks = following < chains.n_states
        before = pair // self.n_actions
        # A state between grid points is placed by its key, and not by its position.
        states: Any = self._states
        was = states.keys_at(before) % chains.block
        now = following % chains.block
        possible = held[pair, np.where(in_blocks, following - now + was, following)] > 0
        sizes = [len(x) for x in chains.matrices]
        moves = zip(np.unravel_index(was, sizes), np.unravel_index(now, sizes), strict=True)
        for matrix, move in zip(chains.matrices, moves, strict=True):
            possible &= (matrix[move] > 0) | ~in_blocks
        return possible

    def _world(self, dtype: Any) -> Dynamics:
        return self._placed("_dynamics", dtype)

    def _world_for_fixed_points(self, dtype: Any) -> Dynamics:
        return self._world(dtype)

    def _world_for_layers(self, dtype: Any) -> Dynamics:
        return self._world(dtype)

    def _restricted(self, available: np.ndarray) -> MDP:
        held, chains = self._factors
        held = sparse.csr_array(sparse.diags_array(available.ravel() * 1.0) @ held)
        states: Any = self._states
        world = self._of(held, chains, available, self.initial, states, self._actions)
        return self._believing_likewise(world._with(horizon=self.horizon), available)
