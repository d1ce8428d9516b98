"""An identity whose derivatives are prescribed, and stay so inside `lax.scan` and `lax.map`.

When JAX differentiates a loop, it replaces each `custom_jvp` there by its body. A second derivative
then follows the body and not the rule. For a fixed point that was found beforehand the body is a
constant, so the Hessian would be wrong. A primitive is never replaced.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from irlnx.kernels.native.primitives import jvp_in_places

Rule = Callable[..., Array]
"""A function of a point and some parameters. It returns the point, with derivatives in them."""


def with_derivatives_of(function: Callable[[Array], Array], point: Array) -> Array:
    """Return `point`, with the derivatives that `function(point)` has in what it closes over.

    `function` must return its argument's value, as `lax.custom_root` does when it is given a root.
    """
    point = lax.stop_gradient(point)
    traced = jax.make_jaxpr(function)(point)
    jaxpr = traced.jaxpr

    def rule(point: Array, *parameters: Any) -> Array:
        return jax.core.eval_jaxpr(jaxpr, parameters, point)[0]

    return _identity.bind(point, *traced.consts, rule=rule)


def _first(point: Any, *parameters: Any, rule: Rule) -> Any:
    """Return the point. This evaluates the primitive, and also gives its result's type."""
    return point


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], rule: Rule) -> tuple[Array, Any]:
    """Return the point and its tangent, as the forward-mode rule of the primitive.

    The tangent is taken at the primitive's own result, so it can be differentiated in turn.
    """
    point = _identity.bind(*primals, rule=rule)
    moving = [i for i, x in enumerate(tangents) if i > 0 and not isinstance(x, ad.Zero)]
    if not moving:
        return point, ad.Zero(jax.typeof(point).to_tangent_aval())
    moved = [tangents[i] for i in moving]
    return point, jvp_in_places(rule, [point, *primals[1:]], moving, moved)[1]


def _batch(operands: Sequence[Any], axes: Sequence[Any], rule: Rule) -> tuple[Array, int]:
    """Apply the primitive under `vmap`, and return its result, whose first axis is the batch."""
    point, *parameters = operands
    if axes[0] is None:
        size = next(x.shape[i] for x, i in zip(operands, axes, strict=True) if i is not None)
        point = lax.broadcast(point, [size])
    else:
        point = jnp.moveaxis(point, axes[0], 0)
    return _identity.bind(point, *parameters, rule=jax.vmap(rule, (0, *axes[1:]))), 0


_identity = Primitive("irlnx_with_derivatives")
_identity.def_impl(_first)
_identity.def_abstract_eval(_first)
mlir.register_lowering(_identity, lambda _, point, *parameters, rule: [point])
ad.primitive_jvps[_identity] = _jvp
batching.primitive_batchers[_identity] = _batch
