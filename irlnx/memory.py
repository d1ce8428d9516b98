"""How much memory a job may take, so that one that cannot fit is refused before it allocates."""

import contextlib
import functools
import math
import os
from pathlib import Path

import jax

from irlnx.errors import InputError

_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_SURELY_FITS = 2**24


class TooLargeError(InputError):
    """A job that would cost too much."""


def limit(host: bool = False) -> float:
    """The bytes there are on JAX's device, or on the `host`. `$IRLNX_MEMORY_GB` overrides both."""
    if text := os.environ.get("IRLNX_MEMORY_GB"):
        with contextlib.suppress(ValueError):
            if float(text) > 0:
                return 1e9 * float(text)
        raise InputError(f"IRLNX_MEMORY_GB is {text!r}; set it to a positive number, such as 8.")
    return (None if host else _device_limit()) or min(_machine_limit(), _process_limit())


def require(size: float, what: str, remedy: str, host: bool = False) -> None:
    """Refuse to take `size` bytes for `what`, if there are not that many."""
    if size > _SURELY_FITS and size > (most := limit(host)):
        raise TooLargeError(
            f"{what} would take about {_shown(size)}, and there are {_shown(most)}. {remedy}"
        )


def _shown(size: float) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e11 else f"{size / 1e9:.3g} GB"


@functools.cache
def _device_limit() -> float | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


@functools.cache
def _machine_limit() -> float:
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _GROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _process_limit() -> float:
    """What `ulimit -v` or `ulimit -d` allows."""
    try:
        import resource
    except ImportError:
        return math.inf
    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((cap for cap in caps if cap > 0), default=math.inf)
