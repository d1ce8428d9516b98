"""Storage for a sparse matrix that is multiplied by moving whole rows."""

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Integer, Real
from scipy import sparse

from irlnx.kernels.actions import MAX_UNROLL
from irlnx.kernels.fusion import unfused
from irlnx.pytree import AnyArray, Node, static

_OVERFLOW_COST = 4
"""Rough cost of an entry in an overflow block, in units of one in the main block."""


def widen(array: AnyArray, ndim: int) -> AnyArray:
    """`array` with trailing axes of length one, to broadcast against batch axes."""
    return jnp.reshape(array, jnp.shape(array) + (1,) * (ndim - jnp.ndim(array)))


def take(rows: Array, index: Integer[AnyArray, "..."]) -> Array:
    """`rows[index]`, for indices known to be in bounds."""
    batch = tuple(range(index.ndim, index.ndim + rows.ndim - 1))
    return lax.gather(
        rows,
        index[..., None],
        lax.GatherDimensionNumbers(batch, (0,), (0,)),
        (1, *rows.shape[1:]),
        mode="promise_in_bounds",
    )


class Block(Node):
    """Rows padded to one width with zero weights."""

    index: Integer[AnyArray, "width rows"]
    weight: Real[AnyArray, "width rows"]

    @classmethod
    def from_rows(
        cls, matrix: sparse.csr_array, rows: np.ndarray, skip: int, width: int
    ) -> "Block":
        """Entries `skip` to `skip + width` of the given rows."""
        position = matrix.indptr[rows] + skip + np.arange(width)[:, None]
        real = position < matrix.indptr[rows + 1]
        index, weight = np.zeros(real.shape, np.uint32), np.zeros(real.shape)
        index[real], weight[real] = (x[position[real]] for x in (matrix.indices, matrix.data))
        return cls(index, weight)

    def rows(self, x: Array, fill: Any = 0) -> list[Array]:
        """The row of `x` that each weight multiplies."""
        return [take(x, index) for index in self.index]

    def weigh(self, rows: Array | list[Array]) -> Array:
        """The weighted sums of such rows."""
        if len(self.index) > MAX_UNROLL:
            return jnp.einsum("kr,kr...->r...", self.weight, rows, precision=lax.Precision.HIGHEST)
        return _combined(self.weight, list(rows))

    def __matmul__(self, x: Array) -> Array:
        return self.weigh(take(x, self.index) if len(self.index) > MAX_UNROLL else self.rows(x))


class RaggedMatrix(Node):
    """A sparse matrix: one block as wide as the typical row, and overflow blocks for the rest.

    A row's overflow goes to the block of the next power of two, so one long row pads no other.
    `extra` numbers the rows of those blocks from 1, with 0 for a row that has no overflow.
    """

    main: Block
    overflow: tuple[Block, ...]
    extra: Integer[AnyArray, " rows"] | None

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array) -> "RaggedMatrix":
        """The same matrix."""
        lengths = np.diff(matrix.indptr)
        counts = np.bincount(lengths)

        def cost(width: int) -> int:
            beyond = int(counts @ np.maximum(np.arange(len(counts)) - width, 0))
            # Any overflow at all costs one more gather for every row.
            return (width + (beyond > 0)) * len(lengths) + _OVERFLOW_COST * beyond

        width = min(range(1, MAX_UNROLL + 1), key=cost)
        long = np.flatnonzero(lengths > width).astype(np.int32)
        padded = 2 ** np.ceil(np.log2(lengths[long] - width)).astype(int)
        extra = np.zeros(len(lengths), np.uint32)
        extra[long[np.argsort(padded, kind="stable")]] = np.arange(1, len(long) + 1)
        return cls(
            Block.from_rows(matrix, np.arange(len(lengths)), 0, width),
            tuple(
                Block.from_rows(matrix, long[padded == n], width, n)
                for n in np.unique(padded).tolist()
            ),
            extra if len(long) else None,
        )

    def __matmul__(self, x: Array) -> Array:
        if self.extra is None:
            return self.main @ x

        # One more gather fuses with the rest, as a scatter into the result would not.
        def rests(x: Array) -> Array:
            return jnp.concatenate([jnp.zeros_like(x[:1]), *(block @ x for block in self.overflow)])

        table = unfused(rests, x)  # Or XLA would sum the overflow anew for every row.
        return self.main @ x + take(table, self.extra)


class BandedMatrix(Node):
    """A square matrix with few diagonals, as in an open grid or a queue. It needs no gather."""

    weight: Real[AnyArray, "diagonals rows"]
    offsets: tuple[int, ...] = static()

    def rows(self, x: Array, fill: Any = 0) -> list[Array]:
        """The row of `x` that each weight multiplies, and `fill` beyond its ends."""
        reach = max(map(abs, self.offsets))
        fill = jnp.asarray(fill, x.dtype)
        if x.ndim == 1:  # A padding loop would test each element, and this is a plain copy.
            padded = unfused(lambda *x: jnp.concatenate(x), edge := jnp.full(reach, fill), x, edge)
        else:
            padded = lax.pad(x, fill, [(reach, reach, 0)] + [(0, 0, 0)] * (x.ndim - 1))
        return [padded[reach + offset :][: len(x)] for offset in self.offsets]

    def __matmul__(self, x: Array) -> Array:
        return _combined(self.weight, self.rows(x))


def _combined(weights: AnyArray, rows: list[Array]) -> Array:
    terms = (widen(weight, x.ndim) * x for weight, x in zip(weights, rows, strict=True))
    return functools.reduce(operator.add, terms)


def stored(matrix: sparse.csr_array) -> BandedMatrix | RaggedMatrix:
    """The matrix in whichever form multiplies faster."""
    entries, size = matrix.tocoo(), matrix.shape[0]
    offsets, which = np.unique(entries.col - entries.row, return_inverse=True)
    if size != matrix.shape[1] or not 0 < len(offsets) <= min(MAX_UNROLL, 2 * matrix.nnz / size):
        return RaggedMatrix.from_csr(matrix)
    diagonals = np.zeros((len(offsets), size))
    diagonals[which, entries.row] = entries.data
    return BandedMatrix(diagonals, tuple(offsets.tolist()))
