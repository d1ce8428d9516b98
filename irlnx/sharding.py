"""Running a computation on sharded arguments as if they were plain arrays.

Under an explicit mesh, and under `shard_map`, an array's type says how it is spread over devices,
and a loop's carry must keep its type. Rather than thread those types through every loop, including
those of JAX's own linear solvers, they are taken off at the way in and put back at the way out.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def on_each_shard(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, able to run under `shard_map`. It must not communicate between devices."""

    @functools.wraps(function)
    def call(*arguments: Any, **static: Any) -> Any:
        axes = frozenset().union(*map(_varying, jax.tree.leaves(arguments)))
        if not axes:
            return function(*arguments, **static)

        def plain(x: Any) -> Any:
            # The transpose of this cast sums the shards' gradients of an argument that they share.
            x = lax.pcast(x, tuple(axes - _varying(x)), to="varying")
            return _retype.bind(x, axes=frozenset())

        result = function(*jax.tree.map(plain, arguments), **static)
        return jax.tree.map(functools.partial(_retype.bind, axes=axes), result)

    return call


def along_batch(function: Callable[..., Any], batch: tuple[Any, ...]) -> Callable[..., Any]:
    """`function`, able to run under an explicit mesh. `batch` is its results' leading mesh axes."""
    if not (axes := jax.sharding.get_abstract_mesh().explicit_axes):
        return function
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=jax.P(*batch))


def batch_axes(rank: int, *leaves: tuple[Any, int]) -> tuple[Any, ...]:
    """The mesh axis, or None, of each of `rank` batch axes. Leaves come with their own ranks."""
    found: list[Any] = [None] * rank
    for leaf, ndim in leaves:
        aval = jax.typeof(leaf)
        spec = tuple(aval.sharding.spec)[: aval.ndim - ndim]
        for at, axis in enumerate(spec, rank - aval.ndim + ndim):
            found[at] = found[at] or (None if axis in found else axis)
    return tuple(found)


def _varying(x: Any) -> frozenset[Any]:
    """The axes of `shard_map` along which `x` differs."""
    return jax.typeof(x).manual_axis_type.varying


def _retyped(aval: Any, axes: frozenset[Any]) -> Any:
    mesh = jax.sharding.get_abstract_mesh()
    return aval.update(
        sharding=aval.sharding.update(mesh=mesh),
        manual_axis_type=jax.sharding.ManualAxisType(varying=axes),
    )


def _transpose(back: Any, x: Any, axes: frozenset[Any]) -> list[Any]:
    return [_retype.bind(back, axes=x.aval.manual_axis_type.varying)]


# The identity, which changes only what JAX believes about where its argument varies.
_retype = Primitive("irlnx_retype")
_retype.def_abstract_eval(_retyped)
mlir.register_lowering(_retype, lambda _, x, axes: [x])
ad.deflinear2(_retype, _transpose)
batching.defvectorized(_retype)
