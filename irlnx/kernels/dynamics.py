"""A world as the kernels see it: which actions are allowed, and an expectation over next states."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from scipy import sparse

from irlnx.kernels.actions import Table, each, split
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.operators.layers import cut
from irlnx.kernels.operators.products import Matrices
from irlnx.kernels.operators.storage import widen
from irlnx.pytree import AnyArray, Node

Values = Float[Array, "S *#batch"]

_SMALL = 64
"""Worlds of up to this many states are stored dense, so that equal sizes share compiled code."""

_DENSE_SHARE = 0.1
"""Share of non-zero probabilities above which a matrix product beats gathers."""


class Dynamics(Node):
    """A world's actions and transitions.

    Attributes:
        allowed: Which actions can be taken. A terminal state allows its first action, which has no
            successor and pays nothing, so that its value is zero under every backup.
        terminal: Where episodes end.
        expectation: E[. | s, a].
    """

    allowed: Bool[AnyArray, "A S"]
    terminal: Bool[AnyArray, " S"]
    expectation: Expectation

    @classmethod
    def from_csr(
        cls, matrix: sparse.csr_array, available: np.ndarray, heights: np.ndarray
    ) -> "Dynamics":
        """From the matrix [S * A, S], the real choices [S, A], and longest paths (-1 if cyclic)."""
        n_states = len(available)
        dense = bool(n_states <= _SMALL or matrix.nnz > _DENSE_SHARE * available.size * n_states)
        layers = None if dense or heights.min() < 0 else cut(matrix, heights)
        return cls(*_masks(available), Matrices.from_csr(matrix, dense)._with(layers=layers))

    def padded(self, n_states: int) -> "Dynamics":
        """The world with terminal states added until there are `n_states`, if it can be."""
        if n_states == self.n_states or (expectation := self.expectation.padded(n_states)) is None:
            return self
        available = np.asarray(self.allowed).T & ~np.asarray(self.terminal)[:, None]
        available = np.pad(available, ((0, n_states - self.n_states), (0, 0)))
        return Dynamics(*_masks(available), expectation)

    @property
    def n_actions(self) -> int:
        """A."""
        return len(self.allowed)

    @property
    def n_states(self) -> int:
        """S."""
        return len(self.terminal)

    @property
    def closed(self) -> Any:
        """Whether no episode can end, so that a constant added to all values changes no choice."""
        return ~self.terminal.any() & self.expectation.translation_invariant

    def facing(self, stakes: Any) -> "Dynamics":
        """The world for one solve. See `Expectation.facing`."""
        return self._with(expectation=self.expectation.facing(stakes))

    def table(self, array: AnyArray, axis: int = 0) -> Table:
        """An array with the actions on `axis`, as a table laid out like the expectation's."""
        return split(array, axis, self.expectation.stacks)

    def action_values(self, reward: Table, later: Values) -> Table:
        """reward + E[later(S')]."""
        return each(jnp.add, reward, self.expectation.expect(later))

    def mask(self, q: Table) -> Table:
        """`q` with -inf where an action is not allowed."""
        allowed = self.table(self.allowed)
        return each(lambda ok, x: jnp.where(widen(ok, x.ndim), x, -jnp.inf), allowed, q)


def _masks(available: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    allowed, terminal = available.T.copy(), np.asarray(~available.any(1))
    allowed[0] |= terminal
    return allowed, terminal
