"""Turning the axis of `jax.vmap` into a batch axis, which the kernels carry far faster.

JAX's own rule puts that axis first in every loop, where the kernels want it last. So a traced solve
is one primitive, which `vmap` finds even inside a `jit`. A `custom_vmap` would have no gradient.

The primitive applies a `function` of flat lists of arrays. Its first `n_shared` arguments are the
same for all members. The others, and its results, take any extra leading axes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from irlnx.model import Agent, TransitionReward
from irlnx.planning.batching import Batch
from irlnx.pytree import is_traced

Flat = Callable[..., list[Array]]


def with_vmap_rule(
    solve: Callable[[Any, Any, Agent], Any], fixed: Any, reward: Any, agent: Agent
) -> Any:
    """`solve(fixed, reward, agent)`, whose results lead with the batch axes."""
    if not is_traced((reward, agent)) or not jax.sharding.get_abstract_mesh().empty:
        return solve(fixed, reward, agent)
    (shared, held), (members, varying) = map(jax.tree.flatten, (fixed, (reward, agent)))
    ranks = (
        TransitionReward(1, 2) if isinstance(reward, TransitionReward) else 2,
        agent._with_params({name: x.ndim for name, x in agent._ranges().items()}),
    )
    rank, ndims = len(Batch.of(reward, agent).shape), list(map(jnp.ndim, members))
    missing = [rank + own - ndim for own, ndim in zip(jax.tree.leaves(ranks), ndims, strict=True)]
    n_shared, results, x64 = len(shared), [], jax.enable_x64.value

    def function(*leaves: Array) -> list[Array]:
        given = leaves[n_shared:]
        if added := jnp.ndim(given[0]) - ndims[0]:  # Batch axes broadcast from the right.
            given = tuple(
                jnp.expand_dims(x, range(added, added + n))
                for x, n in zip(given, missing, strict=True)
            )
        with jax.enable_x64(x64):  # It is traced again when lowered, outside the caller's context.
            found = solve(
                jax.tree.unflatten(held, leaves[:n_shared]), *jax.tree.unflatten(varying, given)
            )
        results.append(jax.tree.structure(found))
        return jax.tree.leaves(found)

    found = _solve.bind(*shared, *members, function=function, n_shared=n_shared)
    return jax.tree.unflatten(results[0], found)


def _apply(*arguments: Array, function: Flat, n_shared: int) -> list[Array]:
    return function(*arguments)


def _shapes(*arguments: Any, function: Flat, n_shared: int) -> list[Any]:
    return jax.make_jaxpr(function)(*arguments).out_avals


def _batch(arguments: Any, axes: Any, function: Flat, n_shared: int) -> tuple[Any, list[int]]:
    size = next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)
    if not size or any(axis is not None for axis in axes[:n_shared]):
        found = jax.vmap(function, tuple(axes))(*arguments)
    else:
        members = (
            jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(arguments[n_shared:], axes[n_shared:], strict=True)
        )
        found = _solve.bind(*arguments[:n_shared], *members, function=function, n_shared=n_shared)
    return found, [0] * len(found)


def _in(function: Flat, arguments: Sequence[Any], places: list[int]) -> Flat:
    """`function` of its arguments at `places` alone."""

    def partial(*moved: Array) -> list[Array]:
        given = dict(zip(places, moved, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(arguments)))

    return partial


def _jvp(primals: Any, tangents: Any, function: Flat, n_shared: int) -> tuple[Any, Any]:
    """Under `vmap` the tangent is such a primitive too, though it must then solve once more."""
    moving = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    count, arguments = len(primals), [*primals, *(tangents[i] for i in moving)]
    mapped = [i for i, x in enumerate(primals) if hasattr(x, "batch_dim")]  # `vmap`'s tracers.

    def both(*x: Array) -> tuple[list[Array], list[Array]]:
        return jax.jvp(_in(function, x[:count], moving), tuple(x[i] for i in moving), x[count:])

    def slopes(*x: Array) -> list[Array]:
        return list(filter(_is_float, both(*x)[1]))

    if mapped and min(mapped + moving) >= n_shared:
        found = _solve.bind(*primals, function=function, n_shared=n_shared)
        moved = iter(_solve.bind(*arguments, function=slopes, n_shared=n_shared))
    else:
        found, every = both(*arguments)
        moved = filter(_is_float, every)
    return found, [next(moved) if _is_float(x) else _no_tangent(x) for x in found]


def _transpose(backs: Any, *arguments: Any, function: Flat, n_shared: int) -> list[Any]:
    linear = [i for i, x in enumerate(arguments) if ad.is_undefined_primal(x)]
    points = [
        jnp.zeros(x.aval.shape, x.aval.dtype) if i in linear else x for i, x in enumerate(arguments)
    ]
    used, count = [i for i, x in enumerate(backs) if not isinstance(x, ad.Zero)], len(points)

    def pulled(*x: Array) -> list[Array]:
        partial = _in(function, x[:count], linear)
        pull = jax.vjp(lambda *y: _picked(partial(*y), used), *_picked(x, linear))[1]
        return list(pull(list(x[count:])))

    found = _solve.bind(*points, *_picked(backs, used), function=pulled, n_shared=n_shared)
    return list(map(dict(zip(linear, found, strict=True)).get, range(count)))


def _picked(items: Sequence[Any], places: list[int]) -> list[Any]:
    return [items[i] for i in places]


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _no_tangent(x: Array) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


_solve = Primitive("irlnx_solve")
_solve.multiple_results = True
_solve.def_impl(_apply)
_solve.def_abstract_eval(_shapes)
mlir.register_lowering(_solve, mlir.lower_fun(_apply))
ad.primitive_jvps[_solve] = _jvp
ad.primitive_transposes[_solve] = _transpose
batching.primitive_batchers[_solve] = _batch
