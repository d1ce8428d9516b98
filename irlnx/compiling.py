"""Compiling with an effort that suits the size of the job, and keeping a bounded number of results.

XLA spends about 40 ms optimising each fused loop, which a small problem never earns back.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jaxlib
import numpy as np
from jax.extend.core import get_opaque_trace_state

from irlnx.sharding import on_each_shard

KEPT = 64
"""How many compiled programs are kept. The one that was used longest ago is dropped first."""

SMALL = 2**15
"""A job that updates at most this many numbers is compiled with no optimisation."""

MEDIUM = 2**18
"""A job that updates more numbers than this is compiled with all of XLA's optimisations."""

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()

_LOCK = threading.Lock()

T = TypeVar("T")
Options = tuple[tuple[str, Any], ...]


def run(
    function: Callable[..., Any],
    *arguments: Any,
    work: float,
    repeated: bool = False,
    **static: Any,
) -> Any:
    """`function(*arguments, **static)`, compiled.

    Args:
        function: A function of pytrees, defined at the top level of a module.
        *arguments: Pytrees of arrays.
        work: About how many numbers a call updates, which sets the compiler's effort.
        repeated: Whether it will run so often that even a small job repays light optimisation.
        **static: Hashable keywords. A new value compiles anew.
    """
    if is_transformed():
        # Under a caller's jit, grad or vmap, JAX takes compiler options from the caller alone.
        return _nested(function, tuple(static))(*arguments, **static)
    leaves, structure = jax.tree.flatten(arguments)
    return program(function, structure, leaves, work, repeated, **static)(*leaves)


def is_transformed() -> bool:
    """Tell whether the caller is inside a JAX transformation, such as jit, grad or vmap."""
    return get_opaque_trace_state() != _TOP_LEVEL


def widest_dtype() -> np.dtype:
    """The widest float that the device computes in."""
    return np.dtype(np.float32 if jax.default_backend() == "tpu" else np.float64)


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """A decorator for a few array operations, which JAX would otherwise compile one by one."""

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        return run(function, *arguments, work=max(map(np.size, jax.tree.leaves(arguments))))

    return call


def program(
    function: Callable[..., Any],
    structure: Any,
    leaves: Sequence[Any],
    work: float,
    repeated: bool = False,
    **static: Any,
) -> Callable[..., Any]:
    """What `run` calls: a function of arguments' leaves, for a loop that flattens them once."""
    types = tuple((getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in leaves)
    with _LOCK:  # Or two threads could each make, and compile, a function of their own.
        return _kept(function, structure, types, _options(work, repeated), tuple(static.items()))


@functools.lru_cache(maxsize=KEPT)
def _kept(
    function: Callable[..., Any], structure: Any, types: Any, options: Options, static: Options
) -> Callable[..., Any]:
    """A new function for each set of `types`, since JAX frees compiled code with its function."""

    def of_leaves(*leaves: Any) -> Any:
        return function(*jax.tree.unflatten(structure, leaves), **dict(static))

    of_leaves.__name__ = function.__name__
    return jax.jit(of_leaves, compiler_options=dict(options))


@functools.cache
def _nested(function: Callable[..., Any], static: tuple[str, ...]) -> Callable[..., Any]:
    return jax.jit(on_each_shard(function), static_argnames=static)


def _options(work: float, repeated: bool) -> Options:
    if work > MEDIUM or jax.default_backend() != "cpu":
        return ()
    options: dict[str, Any] = {
        "xla_backend_optimization_level": int(repeated or work > SMALL),
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    if jaxlib.__version__.startswith("0.10."):  # Later versions have dropped the quicker emitters.
        options["xla_cpu_use_fusion_emitters"] = False
    chosen_by_user = os.environ.get("XLA_FLAGS", "")
    return tuple(option for option in options.items() if option[0] not in chosen_by_user)
