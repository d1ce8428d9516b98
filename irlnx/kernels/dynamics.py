"""The expectation over successors, and its transpose."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy import sparse

from irlnx.kernels.actions import MAX_UNROLL, Table, each, split, stack, total
from irlnx.kernels.layers import Layer, cut
from irlnx.kernels.matrices import widen
from irlnx.kernels.operators import Operator
from irlnx.pytree import Node

Values = Float[Array, "S *#lanes"]

_SMALL = 64
"""Worlds of up to this many states are stored dense, so that equal sizes share compiled code."""

_DENSE_SHARE = 0.1
"""Share of non-zero probabilities above which a matrix product beats gathers."""


class Dynamics(Node):
    """A world as the kernels see it.

    Attributes:
        allowed: A bool [A, S]. A terminal state allows its first action, which has no successor and
            pays nothing, so that its value is zero under every backup with no special case.
        terminal: A bool [S].
        moves: A matrix [S, S] for each action, or one [A * S, S] if the world is dense or has many.
        layers: For a large acyclic world, what `layers.cut` gives.
    """

    allowed: Any
    terminal: Any
    moves: tuple[Operator, ...]
    layers: tuple[Layer, Any] | None

    @classmethod
    def from_csr(
        cls, matrix: sparse.csr_array, available: np.ndarray, heights: np.ndarray
    ) -> "Dynamics":
        """From the matrix [S * A, S], the real choices [S, A], and longest paths (-1 if cyclic)."""
        n_states, n_actions = available.shape
        allowed, terminal = available.T.copy(), ~available.any(1)
        allowed[0] |= terminal
        rows = np.arange(available.size).reshape(available.shape).T
        dense = bool(n_states <= _SMALL or matrix.nnz > _DENSE_SHARE * rows.size * n_states)
        groups = [rows.ravel()] if dense or n_actions > MAX_UNROLL else rows
        moves = tuple(Operator.from_csr(matrix[group], dense) for group in groups)
        layers = None if dense or heights.min() < 0 else cut(matrix, heights)
        return cls(allowed, terminal, moves, layers)

    @property
    def n_actions(self) -> int:
        """A."""
        return len(self.allowed)

    def expect(self, values: Values) -> Table:
        """E[values(S') | s, a]."""
        if len(self.moves) == self.n_actions:
            return tuple(move.apply(values) for move in self.moves)
        return split(self.moves[0].apply(values).reshape(self.n_actions, *values.shape))

    def backed_up(self, reward: Table, later: Values) -> Table:
        """reward + E[later(S')]."""
        return each(jnp.add, reward, self.expect(later))

    def inflow(self, mass: Table) -> Values:
        """Where probability mass on each action and state lands: the transpose of `expect`."""
        if len(self.moves) == self.n_actions:
            return total(
                tuple(move.apply(x, True) for move, x in zip(self.moves, mass, strict=True))
            )
        whole = stack(mass)
        return self.moves[0].apply(whole.reshape(-1, *whole.shape[2:]), transposed=True)

    def mask(self, q: Table) -> Table:
        """`q` with -inf where an action is not allowed."""
        return each(lambda ok, x: jnp.where(widen(ok, x.ndim), x, -jnp.inf), split(self.allowed), q)
