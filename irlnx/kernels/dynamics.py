"""The expectation over successors, and its transpose.

Autodiff would transpose a gather into a scatter, which is many times slower. So the expectation is
a JAX primitive whose transpose gathers through a second, transposed table. A `custom_vjp` would do
the same for gradients, but refuses the forward mode that Hessians need. Probabilities are
constants: no derivative is taken in them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Float
from scipy import sparse

from irlnx.kernels.matrices import MAX_UNROLL, Block, RaggedMatrix, widen
from irlnx.pytree import Node

Values = Float[Array, "S *#lanes"]
ActionValues = Float[Array, "A S *#lanes"]

_SMALL = 64
"""Worlds of up to this many states are stored dense, so that equal sizes share compiled code."""

_DENSE_SHARE = 0.1
"""Share of non-zero probabilities above which a matrix product beats gathers."""


class Dynamics(Node):
    """A world as the kernels see it.

    `allowed` is a bool [A, S]. A terminal state allows its first action, which has no successor and
    pays nothing, so that its value is zero under every backup with no special case.
    """

    allowed: Any
    terminal: Any
    dense: Any | None
    successors: RaggedMatrix | None
    predecessors: RaggedMatrix | None

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array, available: np.ndarray) -> "Dynamics":
        """From the [S * A, S] matrix of probabilities and the [S, A] mask of real choices."""
        n_states, n_actions = available.shape
        allowed, terminal = available.T.copy(), ~available.any(1)
        allowed[0] |= terminal
        rows = np.arange(n_states * n_actions).reshape(n_states, n_actions).T
        by_action = matrix[rows.ravel()]
        if n_states <= _SMALL or matrix.nnz > _DENSE_SHARE * rows.size * n_states:
            dense = by_action.toarray().reshape(*rows.shape, n_states)
            return cls(allowed, terminal, dense, None, None)
        return cls(
            allowed,
            terminal,
            None,
            RaggedMatrix.from_csr(matrix, rows),
            RaggedMatrix.from_csr(by_action.T.tocsr(), np.arange(n_states)),
        )

    def expect(self, values: Values) -> ActionValues:
        """E[values(S') | s, a]."""
        return _bind(self, values, transposed=False)

    def inflow(self, mass: ActionValues) -> Values:
        """Where probability mass on (a, s) lands: the transpose of `expect`."""
        return _bind(self, mass, transposed=True)

    def mask(self, q: ActionValues, fill: float = -np.inf) -> ActionValues:
        """`q` with `fill` where an action is not allowed."""
        return jnp.where(widen(self.allowed, q.ndim), q, fill)

    def blocks_by_action(self) -> list[Block] | None:
        """One block for each action, if the world is regular enough to unroll them all."""
        table = self.successors
        if table is None or table.overflow or len(self.allowed) > MAX_UNROLL:
            return None
        index, weight = table.main.index, table.main.weight
        return [Block(index[:, a], weight[:, a]) for a in range(len(self.allowed))]


def _multiply(x: Array, *leaves: Array, structure: Any, transposed: bool) -> Array:
    world = jax.tree.unflatten(structure, leaves)
    if world.dense is not None:
        axes = ((0, 1), (0, 1)) if transposed else ((2,), (0,))
        return jnp.tensordot(world.dense, x, axes, precision=lax.Precision.HIGHEST)
    if transposed:
        return world.predecessors @ x.reshape(-1, *x.shape[2:])
    return world.successors @ x


def _bind(world: Dynamics, x: Array, transposed: bool) -> Array:
    leaves, structure = jax.tree.flatten(world)
    return _product.bind(x, *leaves, structure=structure, transposed=transposed)


def _shape(x: Any, allowed: Any, *_: Any, structure: Any, transposed: bool) -> Any:
    shape = x.shape[1:] if transposed else (allowed.shape[0], *x.shape)
    return jax.core.ShapedArray(shape, x.dtype)


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    tangent = ad.instantiate_zeros(tangents[0])
    return _product.bind(*primals, **params), _product.bind(tangent, *primals[1:], **params)


def _transpose(cotangent: Any, _: Any, *leaves: Array, structure: Any, transposed: bool) -> Any:
    cotangent = ad.instantiate_zeros(cotangent)
    back = _product.bind(cotangent, *leaves, structure=structure, transposed=not transposed)
    return [back] + [None] * len(leaves)


def _batch(arguments: Any, axes: Any, **params: Any) -> tuple[Array, int]:
    if any(axis is not None for axis in axes[1:]):
        return jax.vmap(lambda *args: _multiply(*args, **params), tuple(axes))(*arguments), 0
    product = _product.bind(jnp.moveaxis(arguments[0], axes[0], -1), *arguments[1:], **params)
    return product, product.ndim - 1


_product = Primitive("irlnx_transition_product")
_product.def_impl(_multiply)
_product.def_abstract_eval(_shape)
mlir.register_lowering(_product, mlir.lower_fun(_multiply, multiple_results=False))
ad.primitive_jvps[_product] = _jvp
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch
