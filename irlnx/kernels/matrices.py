"""Storage for a transition matrix that is multiplied by gathering whole rows."""

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from irlnx.pytree import Node

MAX_UNROLL = 16
"""Longest axis that is written out term by term. XLA's CPU code reduces short axes poorly."""

_OVERFLOW_COST = 4
"""Rough cost of an entry in an overflow block, in units of one in the main block."""


def widen(array: Any, ndim: int) -> Array:
    """`array` with trailing axes of length one, to broadcast against lanes."""
    return jnp.reshape(array, jnp.shape(array) + (1,) * (ndim - jnp.ndim(array)))


def take(table: Array, index: Any) -> Array:
    """`table[index]`, for indices known to be in bounds."""
    lanes = tuple(range(index.ndim, index.ndim + table.ndim - 1))
    return lax.gather(
        table,
        index[..., None],
        lax.GatherDimensionNumbers(lanes, (0,), (0,)),
        (1, *table.shape[1:]),
        mode="promise_in_bounds",
    )


class Block(Node):
    """Rows padded to one width with zero weights. Both fields are [width, *rows]."""

    index: Any
    weight: Any

    @classmethod
    def from_rows(
        cls, matrix: sparse.csr_array, rows: np.ndarray, skip: int, width: int
    ) -> "Block":
        """Entries `skip` to `skip + width` of the given rows."""
        position = matrix.indptr[rows] + skip + np.arange(width).reshape(-1, *[1] * rows.ndim)
        stored = position < matrix.indptr[rows + 1]
        position = np.where(stored, position, 0)
        return cls(
            np.where(stored, matrix.indices[position], 0).astype(np.uint32),
            np.where(stored, matrix.data[position], 0.0),
        )

    def __matmul__(self, x: Array) -> Array:
        def term(index: Any, weight: Any) -> Array:
            rows = take(x, index)
            return widen(weight, rows.ndim) * rows

        if len(self.index) > MAX_UNROLL:
            return term(self.index, self.weight).sum(0)
        return functools.reduce(operator.add, map(term, self.index, self.weight))


class RaggedMatrix(Node):
    """A sparse matrix: one block as wide as the typical row, and overflow blocks for the rest.

    A row's overflow goes to the block of the next power of two, so one long row pads no other.
    """

    main: Block
    overflow: tuple[tuple[Any, Block], ...]

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array, rows: np.ndarray) -> "RaggedMatrix":
        """The rows of `matrix`, arranged as the array of row numbers `rows` is."""
        lengths = np.diff(matrix.indptr)[rows].ravel()
        counts = np.bincount(lengths)
        width = min(
            range(1, MAX_UNROLL + 1),
            key=lambda w: (
                w * rows.size + _OVERFLOW_COST * counts @ np.maximum(np.arange(len(counts)) - w, 0)
            ),
        )
        # Overflow costs a second pass, which a little more padding is cheaper than.
        if lengths.max() <= min(MAX_UNROLL, width + 1 + width // 2):
            width = int(lengths.max())
        long = np.flatnonzero(lengths > width)
        padded = 2 ** np.ceil(np.log2(lengths[long] - width)).astype(int)
        groups = [(long[padded == size], size) for size in np.unique(padded).tolist()]
        return cls(
            Block.from_rows(matrix, rows, 0, width),
            tuple(
                (at.astype(np.int32), Block.from_rows(matrix, rows.ravel()[at], width, size))
                for at, size in groups
            ),
        )

    def __matmul__(self, x: Array) -> Array:
        product = self.main @ x
        if not self.overflow:
            return product
        flat = product.reshape(-1, *x.shape[1:])
        for at, block in self.overflow:
            flat = flat.at[at].add(block @ x, unique_indices=True, mode="promise_in_bounds")
        return flat.reshape(product.shape)
