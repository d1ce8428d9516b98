"""Linear systems that are factorised in C++, for the fixed points of worlds with no horizon.

No solver here has a derivative of its own. They are for `lax.custom_linear_solve`, which gets every
derivative by solving again.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from irlnx.kernels import superlu
from irlnx.kernels.native import library
from irlnx.kernels.native.primitives import new_primitive
from irlnx.kernels.operators.elimination import Elimination

Iterate = Callable[[Callable[[Array], Array], Array], Array]
"""A function `iterate(operator, b)` that solves operator(x) = b in plain JAX."""


@dataclasses.dataclass(frozen=True)
class _Solve:
    """A call whose last operand is b, and whose result is the x for which matrix @ x = b.

    If `transposed`, the matrix's transpose takes its place.
    """

    transposed: bool
    x64: bool

    def result_types(self, *operands: Any) -> list[jax.ShapeDtypeStruct]:
        """Return the shape and dtype of x, which are those of b."""
        return [jax.ShapeDtypeStruct(operands[-1].shape, operands[-1].dtype)]

    def _from(self, handler: str, operands: Any) -> list[Array]:
        """Return the results of the C++ function with the name `handler`."""
        call = jax.ffi.ffi_call(handler, self.result_types(*operands), vmap_method="expand_dims")
        return list(call(*operands, transposed=self.transposed))


class _Dense(_Solve):
    """The solve of a `DenseJob`, in `src/linear.h`."""

    def compiled(self, *operands: Any) -> list[Array]:
        """Return x from C++."""
        return self._from("irlnx_solve_dense", operands)

    def reference(self, matrix: Any, b: Any) -> list[Array]:
        """Return x from plain JAX."""
        return [jnp.linalg.solve(matrix.T if self.transposed else matrix, b)]


@dataclasses.dataclass(frozen=True)
class _Sparse(_Solve):
    """The solve of a `SparseJob`, in `src/linear.h`."""

    iterate: Iterate

    def compiled(self, *operands: Any) -> list[Array]:
        """Return x from C++."""
        return self._from("irlnx_solve_sparse", operands)

    def reference(self, *operands: Any) -> list[Array]:
        """Return x from plain JAX."""
        pair, target, probability, _, weights, drift, b = operands
        entries = weights.T.ravel()[pair] * probability
        row, column = pair // len(weights), target
        if self.transposed:
            row, column = column, row

        def operator(x: Array) -> Array:
            return x - jax.ops.segment_sum(entries * x[column], row, len(x)) + drift * x.mean()

        return [self.iterate(operator, b)]


class _Columns(_Solve):
    """The solve of a `ColumnsJob`, in `src/linear.h`."""

    def compiled(self, *operands: Any) -> list[Array]:
        """Return x from C++."""
        return self._from("irlnx_solve_columns", operands)

    def reference(self, *operands: Any) -> list[Array]:
        """Return x from SciPy, on the host."""
        source, target, position, weights, b = operands
        columns = b.reshape(len(position), -1)
        return [superlu.solve(source, target, weights, columns, self.transposed).ravel()]


def solve_columns(
    moves: tuple[Any, Any],
    position: Any,
    weights: Float[Array, " E"],
    b: Float[Array, "S G"],
    transposed: bool,
) -> Float[Array, "S G"]:
    """Solve (I - M) x = b in float64, or the transposed system, for G right-hand sides at once.

    `moves` has the rows and the columns of M's entries, and `weights` their values, none of which
    may be negative. `position` is each state's place in an order of elimination.
    """
    if not library.is_used():
        return superlu.solve(*moves, weights, b, transposed)
    call = _Columns(transposed, jax.enable_x64.value)
    return _solve.bind(*moves, position, weights, b.ravel(), call=call, levels=())[0].reshape(
        b.shape
    )


def solve_dense(
    matrix: Float[Array, "N N"], b: Float[Array, " N"], transposed: bool
) -> Float[Array, " N"]:
    """Solve matrix @ x = b, or matrix.T @ x = b, by elimination with partial pivoting."""
    return _solve.bind(matrix, b, call=_Dense(transposed, jax.enable_x64.value), levels=())[0]


def solve_sparse(
    world: Elimination,
    weights: Float[Array, "A S"],
    drift: Float[Array, ""],
    b: Float[Array, " S"],
    transposed: bool,
    iterate: Iterate,
) -> Float[Array, " S"]:
    """Solve x = b + sum_a weights[a] * (P[a] @ x) - drift * mean(x), or the transposed system.

    P has the transition probabilities of the `world`. `iterate` is used where C++ cannot be.
    """
    call = _Sparse(transposed, jax.enable_x64.value, iterate)
    listing = world.listing
    transitions = listing.pair, listing.target, listing.probability.astype(b.dtype)
    floats = [jnp.asarray(x, b.dtype) for x in (weights, drift, b)]
    position = jnp.asarray(world.position, np.int32)
    return _solve.bind(*transitions, position, *floats, call=call, levels=())[0]


_solve = new_primitive("irlnx_linear_solve")
