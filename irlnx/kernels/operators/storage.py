"""Layouts for a sparse matrix in which a product gathers or shifts whole rows of its operand."""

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
"""The rough cost of an entry in an overflow block, in units of an entry in the main block."""


def widen(array: AnyArray, ndim: int) -> AnyArray:
    """Append axes of length one until `array` has `ndim` axes, to broadcast against batch axes."""
    return jnp.reshape(array, jnp.shape(array) + (1,) * (ndim - jnp.ndim(array)))


def take(rows: Array, index: Integer[AnyArray, "..."]) -> Array:
    """Return `rows[index]` with no bounds check. The indices must be in range and not negative."""
    batch = tuple(range(index.ndim, index.ndim + rows.ndim - 1))
    return lax.gather(
        rows,
        index[..., None],
        lax.GatherDimensionNumbers(batch, (0,), (0,)),
        (1, *rows.shape[1:]),
        mode="promise_in_bounds",
    )


class Block(Node):
    """Rows of a sparse matrix, each padded with zero weights to the same number of entries.

    Attributes:
        index: The column of each entry.
        weight: The value of each entry.
    """

    index: Integer[AnyArray, "width rows"]
    weight: Real[AnyArray, "width rows"]

    @classmethod
    def from_rows(
        cls, matrix: sparse.csr_array, rows: np.ndarray, skip: int, width: int
    ) -> "Block":
        """Build a block from the given `rows` of a CSR matrix.

        It holds `width` stored entries of each row, after skipping the first `skip`. Shorter rows
        are padded with zero weights.
        """
        position = matrix.indptr[rows] + skip + np.arange(width)[:, None]
        real = position < matrix.indptr[rows + 1]
        index, weight = np.zeros(real.shape, np.uint32), np.zeros(real.shape)
        index[real] = matrix.indices[position[real]]
        weight[real] = matrix.data[position[real]]
        return cls(index, weight)

    def rows(self, x: Array, fill: Any = 0) -> list[Array]:
        """Gather the rows of `x` that the entries multiply: a list of `x[index[k]]` for each k.

        `fill` is ignored. It is there to match `BandedMatrix.rows`.
        """
        return [take(x, index) for index in self.index]

    def weigh(self, rows: Array | list[Array]) -> Array:
        """Return sum_k weight[k] * rows[k]: the matrix product, from rows already gathered."""
        if len(self.index) > MAX_UNROLL:
            return jnp.einsum("kr,kr...->r...", self.weight, rows, precision=lax.Precision.HIGHEST)
        return weighted_sum(self.weight, list(rows))

    def __matmul__(self, x: Array) -> Array:
        """Return the product of these sparse rows with `x`, which may have trailing batch axes."""
        return self.weigh(take(x, self.index) if len(self.index) > MAX_UNROLL else self.rows(x))


class RaggedMatrix(Node):
    """A sparse matrix stored as one block as wide as the typical row, and blocks for the overflow.

    Attributes:
        main: The first entries of every row.
        overflow: The remaining entries of longer rows, in blocks whose widths are powers of two, so
            that one long row pads no other.
        extra: Each row's place among the overflow blocks' rows, from 1, with 0 for a row that has
            no overflow; or None if no row has any.
    """

    main: Block
    overflow: tuple[Block, ...]
    extra: Integer[AnyArray, " rows"] | None

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array) -> "RaggedMatrix":
        """Convert a SciPy matrix, with the main block's width chosen to make products cheapest."""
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
        """Return the product of the matrix with `x`, which may have trailing batch axes."""
        if self.extra is None:
            return self.main @ x

        # One more gather fuses with the rest, as a scatter into the result would not.
        def rests(x: Array) -> Array:
            return jnp.concatenate([jnp.zeros_like(x[:1]), *(block @ x for block in self.overflow)])

        table = unfused(rests, x)  # Or XLA would sum the overflow anew for every row.
        return self.main @ x + take(table, self.extra)


class BandedMatrix(Node):
    """A square matrix with few diagonals, as in an open grid or a queue. It needs no gather.

    Attributes:
        weight: The entries of each diagonal, by row.
        offsets: Each diagonal's column minus its row.
    """

    weight: Real[AnyArray, "diagonals rows"]
    offsets: tuple[int, ...] = static()

    def rows(self, x: Array, fill: Any = 0) -> list[Array]:
        """Return `x` shifted for each diagonal: row i is `x[i + offset]`, or `fill` if outside."""
        reach = max(map(abs, self.offsets))
        fill = jnp.asarray(fill, x.dtype)
        if x.ndim == 1:  # A padding loop would test each element, and this is a plain copy.
            edge = jnp.full(reach, fill)
            padded = unfused(lambda *x: jnp.concatenate(x), edge, x, edge)
        else:
            padded = lax.pad(x, fill, [(reach, reach, 0)] + [(0, 0, 0)] * (x.ndim - 1))
        return [padded[reach + offset :][: len(x)] for offset in self.offsets]

    def __matmul__(self, x: Array) -> Array:
        """Return the product of the matrix with `x`, which may have trailing batch axes."""
        return weighted_sum(self.weight, self.rows(x))


def weighted_sum(weights: AnyArray | list[Array], rows: list[Array]) -> Array:
    """Return sum_k weights[k] * rows[k], with each weight broadcast over trailing batch axes."""
    terms = (widen(weight, x.ndim) * x for weight, x in zip(weights, rows, strict=True))
    return functools.reduce(operator.add, terms)


def stored(matrix: sparse.csr_array) -> BandedMatrix | RaggedMatrix:
    """Convert a SciPy matrix to the faster layout: banded if it has few diagonals, else ragged."""
    entries = matrix.tocoo()
    size = matrix.shape[0]
    offsets, which = np.unique(entries.col - entries.row, return_inverse=True)
    if size != matrix.shape[1] or not 0 < len(offsets) <= min(MAX_UNROLL, 2 * matrix.nnz / size):
        return RaggedMatrix.from_csr(matrix)
    diagonals = np.zeros((len(offsets), size))
    diagonals[which, entries.row] = entries.data
    return BandedMatrix(diagonals, tuple(offsets.tolist()))
