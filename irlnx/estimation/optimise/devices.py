"""Spreading a batch of fits over hosts, over each one's devices, and over a CPU's cores."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from irlnx.kernels.native.library import cores
from irlnx.pytree import member

AXIS = "fits"
"""The name of the mesh axis over which a batch of fits is divided."""


def mesh() -> Mesh | None:
    """Return a one-axis mesh of this process's devices, or None if it has only one device."""
    devices = jax.local_devices()
    return Mesh(np.array(devices), (AXIS,)) if len(devices) > 1 else None


def split(tree: Any, mesh: Mesh | None) -> Any:
    """Put `tree` on the devices of `mesh`, sharded along each leaf's first axis.

    With no mesh, it is put on the default device.
    """
    return jax.device_put(tree, mesh and jax.NamedSharding(mesh, jax.P(AXIS)))


def lone_cpu() -> bool:
    """Tell whether this process computes on a single CPU device, and not on several or on a GPU."""
    return jax.default_backend() == "cpu" and jax.local_device_count() == 1


def over_hosts(work: Callable[[np.ndarray], Any], count: int) -> Any:
    """Divide `count` items among JAX's processes, and return all their results in every process.

    `work(indices)` returns a pytree of arrays with a row for each index. The result has a row for
    each of the `count` items, in order.
    """
    hosts = jax.process_count()
    if hosts == 1 or count == 1:
        return work(np.arange(count))
    from jax.experimental import multihost_utils

    shares = np.resize(np.arange(count), (-(-count // hosts), hosts))
    found = multihost_utils.process_allgather(work(shares[:, jax.process_index()]))
    place, host = np.divmod(np.arange(count), hosts)
    return member(found, (host, place))


def from_first_host(value: Any) -> Any:
    """Broadcast the `value` of JAX's process 0 to all processes, and return it.

    It must suit JSON.
    """
    if jax.process_count() == 1:
        return value
    from jax.experimental import multihost_utils

    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(text))))
    text = multihost_utils.broadcast_one_to_all(np.resize(text, size))
    return json.loads(text.astype(np.uint8).tobytes())


def over_cores(work: Callable[..., None], count: int, least: int, dtype: Any) -> None:
    """Divide `count` items among threads, call `work(indices, stop)` in each, and wait for all.

    Each thread gets at least `least` items, and there is at most one thread for each core. Unless
    JAX runs on a single CPU device, one call gets all the items. `stop` is an event that is set on
    an error or an interrupt. The threads enable x64 if `dtype` is float64.
    """
    workers = min(cores(), count // least) if lone_cpu() else 1
    stop = threading.Event()
    if workers <= 1:
        return work(np.arange(count), stop)

    def share(first: int) -> None:
        """Do one thread's work: every `workers`-th item, starting from number `first`."""
        with jax.enable_x64(dtype == np.float64):
            work(np.arange(first, count, workers), stop)

    with ThreadPoolExecutor(workers) as threads:
        try:
            list(threads.map(share, range(workers)))
        finally:
            stop.set()
