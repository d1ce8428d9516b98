"""The L-BFGS direction, in the compact form of Byrd, Nocedal and Schnabel (1994).

It takes a dozen array operations where the two-loop recursion takes hundreds, so it is as cheap in
NumPy as it is to compile. Arrays may be NumPy's or JAX's, and may have leading batch axes.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from irlnx.pytree import AnyArray, array_module, where

_MOST_PAIRS = 20
"""The most pairs of a step and a change of gradient that are remembered.

Few parameters get fewer: about two for each, beyond which older pairs add only cost.
"""

Vector = Float[AnyArray, "*batch P"]
"""A vector over the P parameters, for each descent in a batch."""


class History(NamedTuple):
    """The memory of L-BFGS: the last M steps s and changes of gradient y, oldest first.

    Rows that are not yet used are zero.

    Attributes:
        steps: The steps s, which are the rows of S.
        changes: The changes of gradient y, which are the rows of Y.
        products: s . y for each pair.
        inverse: The inverse of the upper triangle of S Y^T.
        scale: The newest s . y / y . y, which is taken as the inverse curvature in all other
            directions; or 0 if there is no pair yet.
    """

    steps: Float[AnyArray, "*batch M P"]
    changes: Float[AnyArray, "*batch M P"]
    products: Float[AnyArray, "*batch M"]
    inverse: Float[AnyArray, "*batch M M"]
    scale: Float[AnyArray, "*batch"]


def empty(like: Vector) -> History:
    """Return an L-BFGS history with no steps, for vectors with the shape and dtype of `like`."""
    xp = array_module(like)
    *batch, size = like.shape
    pairs = min(2 * size + 2, _MOST_PAIRS)
    shapes = (pairs, size), (pairs, size), (pairs,), (pairs, pairs), ()
    return History(*(xp.zeros((*batch, *shape), like.dtype) for shape in shapes))


def remember(old: History, step: Vector, change: Vector) -> History:
    """Return the L-BFGS history with a `step` and its `change` of gradient as the newest pair.

    The oldest pair is dropped. If step . change is not positive, the history is unchanged.
    """
    xp = array_module(step)
    product = (step * change).sum(-1, keepdims=True)
    steps, inverse = old.steps[..., 1:, :], old.inverse[..., 1:, 1:]
    column = xp.concatenate([-_times(inverse, _times(steps, change)), product / product], -1)
    inverse = xp.concatenate([inverse, xp.zeros_like(inverse[..., :1, :])], -2)
    new = History(
        xp.concatenate([steps, step[..., None, :]], -2),
        xp.concatenate([old.changes[..., 1:, :], change[..., None, :]], -2),
        xp.concatenate([old.products[..., 1:], product], -1),
        xp.concatenate([inverse, (column / product)[..., None]], -1),
        product[..., 0] / (change * change).sum(-1),
    )
    return where(product[..., 0] > 0, new, old)


def newton_step(history: History, gradient: Vector) -> Vector:
    """Return L-BFGS's estimate of the inverse Hessian times `gradient`. Descend along its negative.

    With an empty history this is the gradient itself, shortened to a length of at most 1.
    """
    xp = array_module(gradient)
    first = 1 / xp.maximum(xp.sqrt((gradient * gradient).sum(-1)), 1)
    scale = xp.where(history.scale > 0, history.scale, first)[..., None]
    a = _times(history.inverse, _times(history.steps, gradient))
    rest = scale * (gradient - _times(history.changes.mT, a))
    b = _times(history.inverse.mT, history.products * a - _times(history.changes, rest))
    return rest + _times(history.steps.mT, b)


def _times(matrix: AnyArray, vector: AnyArray) -> AnyArray:
    """Return the product of `matrix` [..., M, N] and `vector` [..., N], in NumPy or in JAX."""
    if isinstance(vector, np.ndarray):
        return (matrix @ vector[..., None])[..., 0]
    return (matrix * vector[..., None, :]).sum(-1)  # A matrix product is rounded on accelerators.
