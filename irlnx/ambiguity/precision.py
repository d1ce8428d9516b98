"""Where ranks and witnesses are computed: float32 cannot tell a small effect from none."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Compute in float64: on the default device, or on the host's CPU if that is a TPU."""
    with contextlib.ExitStack() as settings:
        settings.enter_context(jax.enable_x64(True))
        if jax.default_backend() == "tpu":
            settings.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        yield
