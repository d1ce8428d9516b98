"""The expectation as a product with a matrix, as fast backwards as forwards.

Autodiff would transpose a gather into a scatter, which is many times slower. So the product is a
JAX primitive whose transpose gathers through a second, transposed matrix. A `custom_vjp` would do
the same for gradients, but refuses the forward mode that Hessians need. A derivative in the matrix
itself is plain JAX, and costs nothing unless it is asked for.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Bool, Float
from scipy import sparse

from irlnx.kernels.actions import MAX_UNROLL, Table, each, split
from irlnx.kernels.operators.expectation import Expectation, Listing
from irlnx.kernels.operators.storage import BandedMatrix, stored, widen
from irlnx.pytree import AnyArray, Node, is_traced, static

SMALL_WORLD = 64
"""Worlds of up to this many states are stored dense, so that equal sizes share compiled code."""


class Operator(Node):
    """A matrix whose product with an array, and the gradient of that product, never scatter.

    Attributes:
        dense: The matrix as a dense array, or None if it is sparse.
        forms: The sparse matrix and its transpose, each of which supports `@`; or None if dense.
        shape: The numbers of rows and columns.
    """

    dense: Float[AnyArray, "rows columns"] | None
    forms: tuple[Any, Any] | None
    shape: tuple[int, int] = static()

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array, dense: bool) -> "Operator":
        """Convert a SciPy matrix to a `dense` array, or to sparse forms of it and its transpose."""
        if dense:
            return cls(matrix.toarray(), None, matrix.shape)
        return cls(None, (stored(matrix), stored(matrix.T.tocsr())), matrix.shape)

    def apply(self, x: Array, transposed: bool = False) -> Array:
        """Return `matrix @ x`, or `matrix.T @ x` if `transposed`.

        `x` may have trailing batch axes.
        """
        leaves, structure = jax.tree.flatten(self)
        rows = self.shape[transposed]
        return _product.bind(x, *leaves, structure=structure, transposed=transposed, rows=rows)


class Matrices(Expectation):
    """The expectation over next states as a product with the transition matrix.

    Attributes:
        moves: A matrix [S, S] for each action; or, if the world is dense or has many actions, one
            matrix [A * S, S].
        n_actions: The number of actions.
        stacks: Whether results are stacked over actions, and not given as tuples.
        layers: The `Layers` of a large acyclic world, or None.
        listed: The same transitions as a list, if the world is sparse and has been given one.
        elimination: The `Elimination` of a world with no horizon, or None.
        ended: A mask of states whose rows of the matrix count as zero, or None.
    """

    moves: tuple[Operator, ...]
    n_actions: int = static()
    stacks: bool = static(default=False)
    layers: Any = None
    listed: Listing | None = None
    elimination: Any = None
    ended: Bool[AnyArray, " S"] | None = None

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array, dense: bool) -> "Matrices":
        """Build the expectation from the matrix [S * A, S] whose row s * A + a is P[s, a].

        `dense` says whether to store the probabilities as a dense array.
        """
        rows = np.arange(matrix.shape[0]).reshape(matrix.shape[1], -1).T
        groups = [rows.ravel()] if dense or len(rows) > MAX_UNROLL else rows
        return cls(tuple(Operator.from_csr(matrix[group], dense) for group in groups), len(rows))

    @property
    def is_dense(self) -> bool:
        """Whether the probabilities are stored as a full matrix."""
        return self.moves[0].dense is not None

    @property
    def is_banded(self) -> bool:
        return all(x.forms and isinstance(x.forms[0], BandedMatrix) for x in self.moves)

    @property
    def listing(self) -> Listing | None:
        """The transitions as a list, or None for a large dense world, where a product is faster.

        A small world lists every entry of its matrix, so that equal sizes share compiled code.
        """
        if (dense := self.moves[0].dense) is None:
            return self.listed
        if (n_states := dense.shape[1]) > SMALL_WORLD:
            return None
        action, state, target = np.indices((self.n_actions, n_states, n_states), np.int32)
        found = Listing((state * self.n_actions + action).ravel(), target.ravel(), dense.ravel())
        return found if self.ended is None else found.stopped(self.ended, self.n_actions)

    def stopped(self, terminal: Bool[AnyArray, " S"]) -> Expectation:
        found = self._with(ended=terminal)
        if self.listed is not None:
            found = found._with(listed=self.listed.stopped(terminal, self.n_actions))
        if self.layers is not None:
            found = found._with(layers=self.layers.stopped(terminal))
        if self.elimination is not None:
            listing = self.elimination.listing.stopped(terminal, self.n_actions)
            found = found._with(elimination=self.elimination._with(listing=listing))
        return found

    def stacked(self) -> Expectation:
        """Return a copy that stacks its results over actions, provided that the matrix is dense."""
        return self._with(stacks=self.is_dense)

    def padded(self, n_states: int) -> Expectation | None:
        """Return a copy with unreachable states added up to `n_states`, or None if it is sparse."""
        if (dense := self.moves[0].dense) is None:
            return None
        added = (0, n_states - dense.shape[1])
        by_action = dense.reshape(self.n_actions, -1, dense.shape[1])
        xp = jnp if is_traced(dense) else np
        dense = xp.pad(by_action, ((0, 0), added, added)).reshape(-1, n_states)
        return self._with(moves=(Operator(dense, None, dense.shape),))

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        """Return E[values(S') | s, a] for each action, by multiplying by the transition matrix."""
        found: Table
        if len(self.moves) > 1:
            found = tuple(move.apply(values) for move in self.moves)
        else:
            expected = self.moves[0].apply(values).reshape(self.n_actions, *values.shape)
            found = split(expected, 0, self.stacks)
        if self.ended is None:
            return found
        ended = widen(self.ended, values.ndim)
        return each(lambda x: jnp.where(ended, 0, x), found)


def _multiply(x: Array, *leaves: Any, structure: Any, transposed: bool, rows: int) -> Array:
    """Evaluate the product primitive: multiply `x` by an `Operator`, or by its transpose.

    The operator arrives flattened, as `leaves` and `structure`. The result has `rows` rows.
    """
    matrix = jax.tree.unflatten(structure, leaves)
    if matrix.dense is None:
        return matrix.forms[transposed] @ x
    axes = ((1 - transposed,), (0,)), ((), ())
    return lax.dot_general(matrix.dense, x, axes, precision=lax.Precision.HIGHEST)


def _shape(x: Any, *_: Any, rows: int, **__: Any) -> Any:
    """Return the shape and dtype of `matrix @ x`, which are those of `x` but with `rows` rows.

    This is the abstract evaluation rule of the JAX primitive for that product.
    """
    return x.update(shape=(rows, *x.shape[1:]), weak_type=False)


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    """Return a matrix product and its tangent, as the forward-mode rule of the product primitive.

    `primals` are the array x and then the leaves of the matrix. Either may have a tangent.
    """
    x, *leaves = primals
    moved = [not isinstance(t, ad.Zero) for t in tangents]
    terms = [_product.bind(tangents[0], *leaves, **params)] if moved[0] else []
    if any(moved[1:]):
        # The product is linear in the weights too. Indices have no tangent, and stay as they are.
        slopes = (
            ad.instantiate_zeros(t) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf
            for leaf, t in zip(leaves, tangents[1:], strict=True)
        )
        terms.append(_multiply(x, *slopes, **params))
    product = _product.bind(*primals, **params)
    return product, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(product)


def _transpose(back: Any, _: Any, *leaves: Any, structure: Any, transposed: bool, rows: int) -> Any:
    """Return the cotangent of the product primitive's array: the matrix's transpose times `back`.

    The matrix's own leaves get None.
    """
    matrix = jax.tree.unflatten(structure, leaves)
    return [matrix.apply(ad.instantiate_zeros(back), not transposed)] + [None] * len(leaves)


def _batch(arguments: Any, axes: Any, **params: Any) -> tuple[Array, int]:
    """Apply the product primitive under `vmap`, and return its result and that result's batch axis.

    If only the array is batched, the batch becomes one more trailing axis of a single product.
    """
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
