"""A constant matrix whose product is as fast backwards as forwards.

Autodiff would transpose a gather into a scatter, which is many times slower. So the product is a
JAX primitive whose transpose gathers through a second, transposed matrix. A `custom_vjp` would do
the same for gradients, but refuses the forward mode that Hessians need. No derivative is taken in
the matrix itself.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from scipy import sparse

from irlnx.kernels.matrices import stored
from irlnx.pytree import Node, static


class Operator(Node):
    """A matrix, held dense or else as a sparse matrix and its transpose."""

    dense: Any | None
    forms: tuple[Any, Any] | None
    shape: tuple[int, int] = static()

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array, dense: bool) -> "Operator":
        """The same matrix."""
        if dense:
            return cls(matrix.toarray(), None, matrix.shape)
        return cls(None, (stored(matrix), stored(matrix.T.tocsr())), matrix.shape)

    def apply(self, x: Array, transposed: bool = False) -> Array:
        """The matrix, or its transpose, times `x`, which may have lanes."""
        leaves, structure = jax.tree.flatten(self)
        rows = self.shape[transposed]
        return _product.bind(x, *leaves, structure=structure, transposed=transposed, rows=rows)


def _multiply(x: Array, *leaves: Any, structure: Any, transposed: bool, rows: int) -> Array:
    matrix = jax.tree.unflatten(structure, leaves)
    if matrix.dense is None:
        return matrix.forms[transposed] @ x
    return jnp.tensordot(matrix.dense, x, (1 - transposed, 0), precision=lax.Precision.HIGHEST)


def _shape(x: Any, *_: Any, rows: int, **__: Any) -> Any:
    return jax.core.ShapedArray((rows, *x.shape[1:]), x.dtype)


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    tangent = ad.instantiate_zeros(tangents[0])
    return _product.bind(*primals, **params), _product.bind(tangent, *primals[1:], **params)


def _transpose(back: Any, _: Any, *leaves: Any, structure: Any, transposed: bool, rows: int) -> Any:
    matrix = jax.tree.unflatten(structure, leaves)
    return [matrix.apply(ad.instantiate_zeros(back), not transposed)] + [None] * len(leaves)


def _batch(arguments: Any, axes: Any, **params: Any) -> tuple[Array, int]:
    if any(axis is not None for axis in axes[1:]):
        return jax.vmap(lambda *args: _multiply(*args, **params), tuple(axes))(*arguments), 0
    product = _product.bind(jnp.moveaxis(arguments[0], axes[0], -1), *arguments[1:], **params)
    return product, product.ndim - 1


_product = Primitive("irlnx_product")
_product.def_impl(_multiply)
_product.def_abstract_eval(_shape)
mlir.register_lowering(_product, mlir.lower_fun(_multiply, multiple_results=False))
ad.primitive_jvps[_product] = _jvp
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch
