"""How much memory a job may take, so that one that cannot fit is refused before it allocates."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

from irlnx.errors import InputError

_SURELY_FITS = 2**24
"""A job of up to this many bytes is allowed without looking up the limit."""


class TooLargeError(InputError):
    """The error for a job that is refused because it would take too much memory or work."""


def limit(host: bool = False) -> float:
    """Return the total bytes of memory on JAX's device, or on the host if `host` is set.

    A device that reports no limit, such as a CPU, gets the host's. The host's limit allows for
    control groups and `ulimit`. The environment variable `IRLNX_MEMORY_GB` overrides both.
    """
    if text := os.environ.get("IRLNX_MEMORY_GB"):
        with contextlib.suppress(ValueError):
            if float(text) > 0:
                return 1e9 * float(text)
        raise InputError(f"IRLNX_MEMORY_GB is {text!r}; set it to a positive number, such as 8.")
    return (None if host else _device_limit()) or min(_machine_limit(), _process_limit())


def require(size: float, what: str, remedy: str, host: bool = False) -> None:
    """Raise TooLargeError if `size` bytes exceed the memory of the device, or of the `host`.

    The message starts with `what`, the thing to be allocated, and ends with the sentence `remedy`.
    """
    if size > _SURELY_FITS and size > (most := limit(host)):
        raise TooLargeError(
            f"{what} would take about {_shown(size)}, and there are {_shown(most)}. {remedy}"
        )


def _shown(size: float) -> str:
    """Format `size` bytes in gigabytes for a message, as in "1.25 GB"."""
    return f"{size / 1e9:,.0f} GB" if size >= 1e11 else f"{size / 1e9:.3g} GB"


@functools.cache
def _device_limit() -> float | None:
    """Return the bytes of memory on JAX's first local device, or None if it reports no limit."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


@functools.cache
def _machine_limit() -> float:
    """Return the machine's bytes of physical memory, or a control group's limit if that is less."""
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_group_limits(Path("/"))])


def _group_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits, in bytes, of this process's Linux control group and its ancestors.

    A container or a Slurm job sets such limits. `root` is the root of the file system.
    """
    groups = {"": "/", "memory": "/"}  # In version 2 there is one tree, and it has no name.
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), place)
    for tree, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        own = Path(groups[tree].lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):
                yield int((root / "sys/fs/cgroup" / tree / group / name).read_text())


def _process_limit() -> float:
    """Return the bytes that `ulimit -v` and `ulimit -d` allow this process, or inf if unset."""
    try:
        import resource
    except ImportError:
        return math.inf
    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((cap for cap in caps if cap > 0), default=math.inf)
