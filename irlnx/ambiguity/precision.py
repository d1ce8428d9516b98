"""The float64 context for ranks and witnesses: float32 cannot tell a small effect from none."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Enter a context in which JAX computes in float64: on the CPU, if the device is a TPU."""
    with contextlib.ExitStack() as settings:
        settings.enter_context(jax.enable_x64(True))
        if jax.default_backend() == "tpu":
            settings.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        yield
