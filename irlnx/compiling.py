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
"""A job that updates at most this many numbers, and is not repeated, is compiled unoptimised."""

MEDIUM = 2**18
"""A job that updates more numbers than this is compiled with all of XLA's optimisations."""

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()

_LOCK = threading.Lock()

T = TypeVar("T")
Options = tuple[tuple[str, Any], ...]
"""Keyword options as a hashable tuple of (name, value) pairs."""


def run(
    function: Callable[..., Any],
    *arguments: Any,
    work: float,
    repeated: bool = False,
    **static: Any,
) -> Any:
    """Call `function(*arguments, **static)` under `jit`, with a compiler effort to suit the job.

    The compiled program is cached, and is reused for arguments of the same structure and shapes.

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
    """Return the widest float dtype that the device supports: float32 on a TPU, else float64."""
    return np.dtype(np.float32 if jax.default_backend() == "tpu" else np.float64)


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """Decorate a small function of arrays so that each call runs as one cached, compiled program.

    JAX would otherwise compile its operations one by one. The size of the largest argument sets the
    compiler's effort. The decorated function takes only positional arguments.
    """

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
    """Return a cached, jitted version of `function` that is called with its arguments' flat leaves.

    A loop uses this in place of `run`, so that it flattens its pytrees only once.

    Args:
        function: A function of pytrees, defined at the top level of a module.
        structure: The tree structure of the tuple of its positional arguments.
        leaves: Example leaves, of which only the shapes and dtypes matter.
        work: About how many numbers a call updates, which sets the compiler's effort.
        repeated: Whether it will run so often that even a small job repays light optimisation.
        **static: Hashable keywords for `function`. A new value compiles anew.
    """
    types = tuple((getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in leaves)
    with _LOCK:  # Or two threads could each make, and compile, a function of their own.
        return _kept(function, structure, types, _options(work, repeated), tuple(static.items()))


@functools.lru_cache(maxsize=KEPT)
def _kept(
    function: Callable[..., Any], structure: Any, types: Any, options: Options, static: Options
) -> Callable[..., Any]:
    """Return a jitted function of flat leaves that rebuilds the arguments and calls `function`.

    `types`, the leaves' shapes and dtypes, is only part of the cache key. JAX frees compiled code
    with its function, so each set of types gets a function of its own that the cache can drop.
    `options` go to the compiler, and `static` are keywords for `function`.
    """

    def of_leaves(*leaves: Any) -> Any:
        """Rebuild the pytree arguments from their flat `leaves`, and call `function` on them."""
        return function(*jax.tree.unflatten(structure, leaves), **dict(static))

    of_leaves.__name__ = function.__name__
    return jax.jit(of_leaves, compiler_options=dict(options))


@functools.cache
def _nested(function: Callable[..., Any], static: tuple[str, ...]) -> Callable[..., Any]:
    """Return a cached `jax.jit` of `function`, for calls from inside a JAX transformation.

    It has no compiler options, and works under `shard_map`. `static` names its static keywords.
    """
    return jax.jit(on_each_shard(function), static_argnames=static)


def _options(work: float, repeated: bool) -> Options:
    """Return the XLA options, as (name, value) pairs, that cut the compile time of a small CPU job.

    `work` is about how many numbers a call updates, and a `repeated` job gets light optimisation. A
    large job or another device gets no options, and any that `XLA_FLAGS` sets is left out.
    """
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
