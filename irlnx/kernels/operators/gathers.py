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
    """`storage.with_gathers()` on an accelerator, where a scatter's writes collide.

    A CPU scatters faster than it gathers through padded rows, and a traced index has no inverse.
    """
    if storage is None or is_traced(storage) or jax.default_backend() == "cpu":
        return storage
    return storage.with_gathers()


class Gather(Node):
    """`x[index]`, for an `x` of `count` rows, and its transpose. Both keep infinities as they are.

    Attributes:
        operator: The two as a matrix, by which each gathers. Without it the transpose scatters.
    """

    index: Integer[AnyArray, "..."]
    count: int = static()
    operator: Operator | None = None

    @classmethod
    def of(cls, index: AnyArray, count: int) -> "Gather":
        """With its operator."""
        flat = np.asarray(index, np.int32).ravel()
        entries = np.ones(len(flat)), (flat, 1 + np.arange(len(flat)))
        sums = RaggedMatrix.from_csr(sparse.csr_array(entries, (count, 1 + len(flat))))
        return cls(index, count, Operator(None, (_Rows(flat), _Sums(sums)), (len(flat), count)))

    def rows(self, x: Array) -> Array:
        """`x[index]`."""
        if self.operator is None:
            return take(x, self.index)
        return self.operator.apply(x).reshape(*self.index.shape, *x.shape[1:])

    def sums(self, rows: Array) -> Array:
        """For each number below `count`, the sum of the `rows` at which a flat `index` has it."""
        if self.operator is None:
            return jax.ops.segment_sum(rows, self.index, self.count)
        return self.operator.apply(rows, transposed=True)


class _Rows(Node):
    index: Integer[AnyArray, " rows"]

    def __matmul__(self, x: Array) -> Array:
        return take(x, self.index)


class _Sums(Node):
    """Sums of rows. Padding points at an added row of zeros, since 0 * inf would be NaN."""

    matrix: RaggedMatrix

    def __matmul__(self, x: Array) -> Array:
        return self.matrix @ jnp.concatenate([jnp.zeros_like(x[:1]), x])
