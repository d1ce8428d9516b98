"""Turning the axis of `jax.vmap` into a batch axis, which the kernels carry far faster.

JAX's own rule puts that axis first in every loop, where the kernels want it last. So a traced solve
is one primitive, which `vmap` finds even inside a `jit`. A `custom_vmap` would have no gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from irlnx.agent import Agent
from irlnx.kernels.native.primitives import in_places, jvp_in_places
from irlnx.planning.arguments import own_axes
from irlnx.planning.batching import Batch
from irlnx.pytree import is_traced

Flat = Callable[..., list[Array]]


class _Call(NamedTuple):
    """The function that the solve primitive evaluates, and how its arguments are batched.

    Attributes:
        function: From arrays to a list of them.
        n_shared: How many of its first arguments are the same for all members. The others, and its
            results, take any extra leading axes.
        uniform: The places of arguments that need not be copied for each member: the agent's
            parameters, unless they are differentiated. Their extra axes may have length 1.
        tangent_of: If it takes a function's arguments and then tangents of some, that function and
            their places. Its transpose is then that function's pullback, which compiles better.
    """

    function: Flat
    n_shared: int
    uniform: frozenset[int]
    tangent_of: tuple[Flat, tuple[int, ...]] | None = None


def with_vmap_rule(
    solve: Callable[[Any, Any, Agent], Any], fixed: Any, reward: Any, agent: Agent
) -> Any:
    """Return `solve(fixed, reward, agent)`, wrapped so that `jax.vmap` adds a batch axis to it.

    If the reward or the agent is traced, the call is one JAX primitive with a batching rule of its
    own. `solve` must accept extra leading batch axes on the reward and the agent's parameters, and
    its results must lead with them. `fixed` is any pytree that the whole batch shares.
    """
    if not is_traced((reward, agent)) or not jax.sharding.get_abstract_mesh().empty:
        return solve(fixed, reward, agent)
    shared, held = jax.tree.flatten(fixed)
    members, varying = jax.tree.flatten((reward, agent))
    ranks = (
        own_axes(reward),
        agent._with_params({name: x.ndim for name, x in agent._ranges().items()}),
    )
    rank = len(Batch.of(reward, agent).shape)
    ndims = list(map(jnp.ndim, members))
    missing = [rank + own - ndim for own, ndim in zip(jax.tree.leaves(ranks), ndims, strict=True)]
    n_shared = len(shared)
    results = []
    x64 = jax.enable_x64.value
    uniform = frozenset(range(n_shared + len(jax.tree.leaves(reward)), n_shared + len(members)))

    def function(*leaves: Array) -> list[Array]:
        def aligned(place: int, ndim: int, missing: int) -> Array:
            x = leaves[place]
            added = jnp.ndim(x) - ndim
            if added and place in uniform and set(x.shape[:added]) == {1}:
                return x.reshape(x.shape[added:])
            # Batch axes broadcast from the right.
            return jnp.expand_dims(x, range(added, added + missing)) if added else x

        given = map(aligned, range(n_shared, len(leaves)), ndims, missing)
        with jax.enable_x64(x64):  # It is traced again when lowered, outside the caller's context.
            found = solve(
                jax.tree.unflatten(held, leaves[:n_shared]), *jax.tree.unflatten(varying, given)
            )
        results.append(jax.tree.structure(found))
        return jax.tree.leaves(found)

    found = _solve.bind(*shared, *members, call=_Call(function, n_shared, uniform))
    return jax.tree.unflatten(results[0], found)


def _apply(*arguments: Array, call: _Call) -> list[Array]:
    """Return `call.function(*arguments)`. This evaluates the JAX primitive that wraps a solve."""
    return call.function(*arguments)


def _shapes(*arguments: Any, call: _Call) -> list[Any]:
    """Return the shapes and dtypes of `call.function(*arguments)`, without computing it.

    This is the abstract evaluation rule of the JAX primitive that wraps a solve.
    """
    return jax.make_jaxpr(call.function)(*arguments).out_avals


def _batch(arguments: Any, axes: Any, call: _Call) -> tuple[Any, list[int]]:
    """Apply the JAX primitive that wraps a solve under `vmap`, and return the results and axes.

    The mapped `axes` become a new first batch axis of a single solve. If an argument that the whole
    batch shares is mapped, or the axis is empty, plain `jax.vmap` is used instead.
    """
    size = next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)

    def leading(place: int) -> Array:
        if place < call.n_shared:
            return arguments[place]
        if axes[place] is not None:
            return jnp.moveaxis(arguments[place], axes[place], 0)
        return lax.broadcast(arguments[place], [1 if place in call.uniform else size])

    if not size or any(axis is not None for axis in axes[: call.n_shared]):
        found = jax.vmap(call.function, tuple(axes))(*arguments)
    else:
        found = _solve.bind(*map(leading, range(len(arguments))), call=call)
    return found, [0] * len(found)


def _jvp(primals: Any, tangents: Any, call: _Call) -> tuple[Any, Any]:
    """Return a solve's results and their tangents, as the forward-mode rule of its JAX primitive.

    Under `vmap` the tangent is wrapped in the same primitive, so that it also gets a batch axis,
    although it must then solve once more.
    """
    moving = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    count = len(primals)
    arguments = [*primals, *_picked(tangents, moving)]
    mapped = [i for i, x in enumerate(primals) if hasattr(x, "batch_dim")]  # `vmap`'s tracers.

    def both(*x: Array) -> tuple[list[Array], list[Array]]:
        return jvp_in_places(call.function, x[:count], moving, x[count:])

    def floats(*x: Array) -> list[Array]:
        return list(filter(_is_float, call.function(*x)))

    def slopes(*x: Array) -> list[Array]:
        return list(filter(_is_float, both(*x)[1]))

    if mapped and min(mapped + moving) >= call.n_shared:
        tangent = _Call(slopes, call.n_shared, call.uniform - {*moving}, (floats, tuple(moving)))
        found = _solve.bind(*primals, call=call)
        moved = iter(_solve.bind(*arguments, call=tangent))
    else:
        found, every = both(*arguments)
        moved = filter(_is_float, every)
    return found, [next(moved) if _is_float(x) else _no_tangent(x) for x in found]


def _transpose(backs: Any, *arguments: Any, call: _Call) -> list[Any]:
    """Return the cotangents of a linearised solve's inputs, as the transpose rule of its primitive.

    `backs` are the cotangents of the results. The pullback is wrapped in the same primitive, so
    that `vmap` batches it too. Arguments in which the call is not linear get None.
    """
    places = linear = [i for i, x in enumerate(arguments) if ad.is_undefined_primal(x)]
    points = [
        jnp.zeros(x.aval.shape, x.aval.dtype) if i in linear else x for i, x in enumerate(arguments)
    ]
    function = call.function
    count = len(points)
    if call.tangent_of:
        function, moving = call.tangent_of
        count -= len(moving)
        places = [moving[i - count] for i in linear]
    used = [i for i, x in enumerate(backs) if not isinstance(x, ad.Zero)]

    def pulled(*x: Array) -> list[Array]:
        partial = in_places(function, x[:count], places)
        pull = jax.vjp(lambda *y: _picked(partial(*y), used), *_picked(x, places))[1]
        return list(pull(list(x[count:])))

    pullback = _Call(pulled, call.n_shared, call.uniform)
    found = _solve.bind(*points[:count], *_picked(backs, used), call=pullback)
    return list(map(dict(zip(linear, found, strict=True)).get, range(len(arguments))))


def _picked(items: Sequence[Any], places: list[int]) -> list[Any]:
    """Return the list of the `items` at the indices `places`."""
    return [items[i] for i in places]


def _is_float(x: Array) -> bool:
    """Return whether the array has a floating-point dtype, and so can have a tangent."""
    return jnp.issubdtype(x.dtype, jnp.floating)


def _no_tangent(x: Array) -> Any:
    """Return the symbolic zero tangent of a result that is not a float."""
    return ad.Zero(jax.typeof(x).to_tangent_aval())


_solve = Primitive("irlnx_solve")
_solve.multiple_results = True
_solve.def_impl(_apply)
_solve.def_abstract_eval(_shapes)
mlir.register_lowering(_solve, mlir.lower_fun(_apply))
ad.primitive_jvps[_solve] = _jvp
ad.primitive_transposes[_solve] = _transpose
batching.primitive_batchers[_solve] = _batch
