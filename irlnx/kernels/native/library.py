"""Choosing between the compiled kernels and JAX's, and loading a build for the processor."""

import ctypes
import functools
import os
from typing import NamedTuple

import jax
import jaxlib.version

from irlnx.errors import check_choice
from irlnx.kernels.native import build

_HANDLERS = ("irlnx_induct", "irlnx_solve_sparse", "irlnx_solve_dense", "irlnx_solve_columns")

_REBUILD = "Install irlnx again, or run `python -m irlnx.kernels.native.build`."


class Kernels(NamedTuple):
    """The kernels that this process uses.

    Attributes:
        name: `"jax"`, or the instruction set of the compiled kernels.
        detail: A sentence with their number of threads, or with the reason why they are not used.
    """

    name: str
    detail: str


def is_used() -> bool:
    """Tell whether this process uses the C++ kernels.

    It does if JAX's default device is a CPU and a build of them has been loaded. Each solver still
    checks whether they cover its own problem, and otherwise uses the JAX kernels.
    """
    return kernels().name != "jax"


def kernels() -> Kernels:
    """Return the kernels that this process uses on JAX's default device, and why."""
    if (backend := jax.default_backend()) != "cpu":
        return Kernels("jax", f"The default device is a {backend.upper()}.")
    return _load()


def cores() -> int:
    """Return the number of cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _load() -> Kernels:
    """Load the fastest build that the processor can run, and register its handlers with JAX.

    `$IRLNX_KERNELS` may name a slower build, or `jax` for none.
    """
    asked = os.environ.get("IRLNX_KERNELS")
    if asked == "jax":
        return Kernels("jax", "IRLNX_KERNELS asks for them.")
    if obstacle := _obstacle():
        return Kernels("jax", obstacle)
    try:
        runnable = _runnable_builds()
        name = asked or runnable[-1]
        check_choice("IRLNX_KERNELS", name, ["jax", *runnable])
        library = ctypes.CDLL(str(build.library_path(name)))
        library.irlnx_set_threads(cores())
        for handler in _HANDLERS:
            jax.ffi.register_ffi_target(handler, jax.ffi.pycapsule(getattr(library, handler)))
    except (OSError, jax.errors.JaxRuntimeError) as error:
        return Kernels("jax", f"The compiled kernels could not be loaded: {error}. {_REBUILD}")
    return Kernels(name, f"They are compiled from C++, and use up to {cores()} threads.")


def _obstacle() -> str | None:
    """Return the reason why the libraries on disk must not be used, or None if they may be."""
    record = build.record()
    if not record:
        return f"The C++ kernels have not been built. {_REBUILD}"
    if record["error"]:
        return (
            f"The C++ kernels were not built, because {record['error']}. They need GCC or Clang. "
            f"{_REBUILD}"
        )
    if record["fingerprint"] != build.fingerprint():
        return f"The C++ kernels were built from other sources, or for another platform. {_REBUILD}"
    # An older runtime would accept the handlers, and then fail when it calls one.
    if build.release(record["jaxlib"]) > build.release(jaxlib.version.__version__):
        return f"The C++ kernels were built for jaxlib {record['jaxlib']} or later. {_REBUILD}"
    return None


def _runnable_builds() -> list[str]:
    """Return the names of the builds that exist and that this processor can run, slowest first."""
    portable = ctypes.CDLL(str(build.library_path("portable")))
    portable.irlnx_fastest_build.restype = ctypes.c_char_p
    names = list(build.instruction_sets())
    supported = names[: 1 + names.index(portable.irlnx_fastest_build().decode())]
    return [name for name in supported if name in build.record()["builds"]]
