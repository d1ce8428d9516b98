"""Picking rows by an index that is known before tracing, so that the gradient need not scatter."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Integer
from scipy import sparse

from irlnx.kernels.operators.products import Operator
from irlnx.kernels.operators.storage import RaggedMatrix, take
from irlnx.pytree import AnyArray, Node, is_traced, static


def without_scatters(storage: Any) -> Any:
    """Return `storage.with_gathers()` on an accelerator, so that its gradient does not scatter.

    A scatter's writes collide there. `storage` is returned unchanged if it is None, if it is traced
    (its indices cannot then be inverted), or on a CPU, where scattering is faster.
    """
    if storage is None or is_traced(storage) or jax.default_backend() == "cpu":
        return storage
    return storage.with_gathers()


class Gather(Node):
    """The linear map from `x` to `x[index]`, and its transpose. Neither turns infinities into NaN.

    Attributes:
        index: The rows to pick.
        count: The number of rows of `x`.
        operator: The map as a matrix that gathers in both directions. Without it, the transpose
            scatters.
    """

    index: Integer[AnyArray, "..."]
    count: int = static()
    operator: Operator | None = None

    @classmethod
    def of(cls, index: AnyArray, count: int) -> "Gather":
        """Build the gather `x[index]` for an `x` of `count` rows, with a gradient that gathers too.

        The index is inverted in NumPy, so it must not be traced.
        """
        flat = np.asarray(index, np.int32).ravel()
        entries = np.ones(len(flat)), (flat, 1 + np.arange(len(flat)))
        sums = RaggedMatrix.from_csr(sparse.csr_array(entries, (count, 1 + len(flat))))
        return cls(index, count, Operator(None, (_Rows(flat), _Sums(sums)), (len(flat), count)))

    def rows(self, x: Array) -> Array:
        """Return `x[index]`: the rows of `x` that this gather picks."""
        if self.operator is None:
            return take(x, self.index)
        return self.operator.apply(x).reshape(*self.index.shape, *x.shape[1:])

    def sums(self, rows: Array) -> Array:
        """Return segment sums: row j of the result adds up the rows[i] with index[i] == j.

        The index must be flat, and the result has `count` rows. This is the gather's transpose.
        """
        if self.operator is None:
            return jax.ops.segment_sum(rows, self.index, self.count)
        return self.operator.apply(rows, transposed=True)


class _Rows(Node):
    """A selection matrix: `self @ x` is `x[index]`."""

    index: Integer[AnyArray, " rows"]

    def __matmul__(self, x: Array) -> Array:
        """Return the rows `x[index]`."""
        return take(x, self.index)


class _Sums(Node):
    """A 0-1 matrix that sums groups of rows: the transpose of a selection matrix.

    Column 0 of `matrix` is for padding and meets an added row of zeros, since 0 * inf would be NaN.
    """

    matrix: RaggedMatrix

    def __matmul__(self, x: Array) -> Array:
        """Return the sum of each group of rows of `x`."""
        return self.matrix @ jnp.concatenate([jnp.zeros_like(x[:1]), x])
