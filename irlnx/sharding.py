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
    """Wrap `function` so that it can be called inside `shard_map`, on each device's own shard.

    The wrapper hides from `function` which arguments vary between devices, and marks the results as
    varying. `function` must not communicate between devices.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **static: Any) -> Any:
        """Call `function` as if no argument varied by device, and mark its results as varying."""
        axes = frozenset().union(*map(_varying, jax.tree.leaves(arguments)))
        if not axes:
            return function(*arguments, **static)

        def plain(x: Any) -> Any:
            """Return `x` with a type that says that it varies along no mesh axis."""
            # The transpose of this cast sums the shards' gradients of an argument that they share.
            x = lax.pcast(x, tuple(axes - _varying(x)), to="varying")
            return _retype.bind(x, axes=frozenset())

        result = function(*jax.tree.map(plain, arguments), **static)
        return jax.tree.map(functools.partial(_retype.bind, axes=axes), result)

    return call


def along_batch(function: Callable[..., Any], batch: tuple[Any, ...]) -> Callable[..., Any]:
    """Wrap `function` to run under an explicit mesh, with the compiler choosing inner shardings.

    `batch` names the mesh axis, or None, over which each leading axis of the results is sharded.
    With no explicit mesh, `function` is returned unchanged.
    """
    if not (axes := jax.sharding.get_abstract_mesh().explicit_axes):
        return function
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=jax.P(*batch))


def batch_axes(rank: int, *leaves: tuple[Any, int]) -> tuple[Any, ...]:
    """Return a tuple of the mesh axis, or None, over which each of `rank` batch axes is sharded.

    Each of `leaves` is a pair: an array, and how many of its last axes are not batch axes. The
    arrays' batch axes broadcast together. The first array to shard a batch axis decides, and no
    mesh axis is used twice.
    """
    found: list[Any] = [None] * rank
    for leaf, ndim in leaves:
        aval = jax.typeof(leaf)
        spec = tuple(aval.sharding.spec)[: aval.ndim - ndim]
        for at, axis in enumerate(spec, rank - aval.ndim + ndim):
            found[at] = found[at] or (None if axis in found else axis)
    return tuple(found)


def is_partitioned(tree: Any) -> bool:
    """Tell whether the compiler may have to divide a computation on `tree` among several devices.

    It does not inside `shard_map`, where each device runs a program of its own.
    """
    meshes = {jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)}
    return any(
        size > 1 and axis not in mesh.manual_axes
        for mesh in meshes | {jax.sharding.get_abstract_mesh()}
        for axis, size in mesh.shape.items()
    )


def _varying(x: Any) -> frozenset[Any]:
    """Return the names of the `shard_map` mesh axes along which `x` differs between devices."""
    return jax.typeof(x).manual_axis_type.varying


def _retyped(aval: Any, axes: frozenset[Any]) -> Any:
    """Return the abstract value `aval`, marked as varying along exactly these `shard_map` axes."""
    mesh = jax.sharding.get_abstract_mesh()
    return aval.update(
        sharding=aval.sharding.update(mesh=mesh),
        manual_axis_type=jax.sharding.ManualAxisType(varying=axes),
    )


def _transpose(back: Any, x: Any, axes: frozenset[Any]) -> list[Any]:
    """Return, in a list, the cotangent `back` marked as varying along the same mesh axes as `x`.

    This is the transpose rule of `_retype`, an identity primitive that changes only the `shard_map`
    axes along which JAX believes that its argument varies.
    """
    return [_retype.bind(back, axes=x.aval.manual_axis_type.varying)]


# The identity, which changes only what JAX believes about where its argument varies.
_retype = Primitive("irlnx_retype")
_retype.def_abstract_eval(_retyped)
mlir.register_lowering(_retype, lambda _, x, axes: [x])
ad.deflinear2(_retype, _transpose)
batching.defvectorized(_retype)
