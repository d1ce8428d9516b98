"""What the JAX primitives that call C++ have in common: batching, and a twin in plain JAX.

A primitive's `call` parameter describes the computation for one member of a batch. Each `vmap` adds
a leading axis to the operands that it maps, and C++ loops over those axes. The twin is traced only
for a program that may run where the C++ is not loaded.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

Levels = tuple[tuple[bool, ...], ...]
"""For each `vmap` around a call, outermost first, which operands have its axis. Those axes lead."""


@runtime_checkable
class Call(Protocol):
    """A hashable description of a function from arrays to a list of arrays of one dtype."""

    @property
    def x64(self) -> bool:
        """Whether the caller had enabled 64-bit types. A call is lowered outside that context."""

    def result_types(self, *operands: Any) -> list[jax.ShapeDtypeStruct]:
        """Return the results' shapes and dtypes, given the operands'."""

    def compiled(self, *operands: Any) -> list[Array]:
        """Return the results from C++."""

    def reference(self, *operands: Any) -> list[Array]:
        """Return the same results from plain JAX."""


def new_primitive(name: str) -> Primitive:
    """Return a primitive that is bound as `bind(*operands, call=call, levels=())`.

    It has no rules for derivatives.
    """

    def batch(operands: Any, axes: Any, call: Call, levels: Levels) -> tuple[Any, list[int]]:
        """Apply the primitive under `vmap`, and return its results and their batch axes.

        The axis that `vmap` maps over is moved to the front of each operand that has it, and a new
        entry of `levels` records which operands those are. Every result has that axis first.
        """
        level = tuple(axis is not None for axis in axes)
        pairs = zip(operands, axes, strict=True)
        leading = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        results = primitive.bind(*leading, call=call, levels=(level, *levels))
        return results, [0] * len(results)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_evaluate)
    primitive.def_abstract_eval(_result_types)
    mlir.register_lowering(primitive, _lower)
    batching.primitive_batchers[primitive] = batch
    return primitive


def mapped(function: Callable[..., Any], levels: Levels) -> Callable[..., Any]:
    """Return `function` under a `vmap` for each of the `levels`."""
    for level in reversed(levels):
        function = jax.vmap(function, tuple(0 if has_axis else None for has_axis in level))
    return function


def picked(levels: Levels, places: Sequence[int]) -> Levels:
    """Return the levels of a call whose operands are batched as those at `places` are."""
    return tuple(tuple(level[place] for place in places) for level in levels)


def in_places(function: Callable[..., Any], operands: Sequence[Any], places: Sequence[int]) -> Any:
    """Return `function` as a function of its operands at `places`, with the others held fixed."""

    def partial(*moved: Any) -> Any:
        given = dict(zip(places, moved, strict=True))
        return function(*(given.get(place, x) for place, x in enumerate(operands)))

    return partial


def jvp_in_places(
    function: Callable[..., Any], operands: Sequence[Any], places: Sequence[int], tangents: Any
) -> Any:
    """Return the results of `function` and their tangents, when the operands at `places` move."""
    primals = tuple(operands[place] for place in places)
    return jax.jvp(in_places(function, operands, places), primals, tuple(tangents))


def _result_types(*operands: Any, call: Call, levels: Levels) -> list[Any]:
    """Return the results' shapes and dtypes. This is a primitive's abstract evaluation rule."""
    shapes = [list(x.shape) for x in operands]
    batch = []
    for level in levels:
        lengths = [shape.pop(0) for shape, has_axis in zip(shapes, level, strict=True) if has_axis]
        batch.append(lengths[0])
    own = map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in operands))
    return [jax.core.ShapedArray((*batch, *x.shape), x.dtype) for x in call.result_types(*own)]


def _evaluate(*operands: Any, call: Call, levels: Levels, compiled: bool = True) -> list[Array]:
    """Return the results for a whole batch, from C++ or else from plain JAX."""
    with jax.enable_x64(call.x64):
        return mapped(call.compiled if compiled else call.reference, levels)(*operands)


def _lower(context: Any, *operands: Any, **params: Any) -> Any:
    """Lower a primitive to a call of C++, unless the program may run where that is not loaded."""
    module = context.module_context
    compiled = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    evaluate = functools.partial(_evaluate, compiled=compiled)
    return mlir.lower_fun(evaluate)(context, *operands, **params)
