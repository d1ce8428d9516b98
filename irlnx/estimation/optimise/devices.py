"""Spreading a batch of fits over hosts, over each one's devices, and over a CPU's cores."""

import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from irlnx.pytree import member

AXIS = "fits"


def mesh() -> Mesh | None:
    """This process's devices, if there are several."""
    devices = jax.local_devices()
    return Mesh(np.array(devices), (AXIS,)) if len(devices) > 1 else None


def split(tree: Any, mesh: Mesh | None) -> Any:
    """`tree` on the device, or with its first axis divided among those of `mesh`."""
    return jax.device_put(tree, mesh and jax.NamedSharding(mesh, jax.P(AXIS)))


def lone_cpu() -> bool:
    """Whether this process computes on one CPU device."""
    return jax.default_backend() == "cpu" and jax.local_device_count() == 1


def over_hosts(work: Callable[[np.ndarray], Any], count: int) -> Any:
    """`work` of all `count` members, a pytree of stacked arrays. Each process does its share."""
    hosts = jax.process_count()
    if hosts == 1 or count == 1:
        return work(np.arange(count))
    from jax.experimental import multihost_utils

    shares = np.resize(np.arange(count), (-(-count // hosts), hosts))
    found = multihost_utils.process_allgather(work(shares[:, jax.process_index()]))
    return member(found, np.divmod(np.arange(count), hosts)[::-1])


def from_first_host(value: Any) -> Any:
    """The first process's `value`, which JSON must be able to hold."""
    if jax.process_count() == 1:
        return value
    from jax.experimental import multihost_utils

    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(text))))
    text = multihost_utils.broadcast_one_to_all(np.resize(text, size))
    return json.loads(text.astype(np.uint8).tobytes())


def over_cores(work: Callable[..., None], count: int, least: int, dtype: Any) -> None:
    """`work(share, stop)` on shares of at least `least` members: a small problem uses one core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers, stop = min(cores or 1, count // least) if lone_cpu() else 1, threading.Event()
    if workers <= 1:
        return work(np.arange(count), stop)

    def share(first: int) -> None:
        with jax.enable_x64(dtype == np.float64):
            work(np.arange(first, count, workers), stop)

    with ThreadPoolExecutor(workers) as threads:
        try:
            list(threads.map(share, range(workers)))
        finally:
            stop.set()
