"""Random keys, which a run carries as plain numbers so that they can be saved."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from irlnx.errors import InputError
from irlnx.planning.arguments import as_key

GENERATOR = "threefry2x32"
"""The random number generator that training uses, whichever one the caller's key came from.

Under `vmap`, JAX's other generators, such as "rbg", draw a whole batch from its first key. Seeds
would then not be independent, and two copies that share a key would not get the same numbers.
"""


def typed(numbers: Any) -> Array:
    """Return the JAX keys that an array [..., 2] of numbers stands for."""
    return jax.random.wrap_key_data(numbers, impl=GENERATOR)


def seed_keys(key: Array | int, seeds: int) -> Array:
    """Derive the numbers [seeds, 2] of each seed's key, which do not depend on `seeds`."""
    try:
        key = as_key(key)
        numbers = jax.random.key_data(key)
        if numbers.shape != (2,):
            numbers = jax.random.bits(key, (2,), np.uint32)
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            f"The key is {key!r}. Pass a seed, such as 0, or one key from jax.random.key."
        ) from None
    keys = jax.vmap(jax.random.fold_in, (None, 0))(typed(numbers), np.arange(seeds))
    return jax.random.key_data(keys)


@functools.partial(jax.jit, static_argnames="shape")
def branch(keys: Array, index: Any, shape: tuple[int, ...]) -> Array:
    """Derive new keys [seeds, *shape, 2] that depend only on each seed's key and on `index`."""

    def one(key: Array) -> Array:
        return jax.random.key_data(jax.random.split(jax.random.fold_in(key, index), shape))

    return jax.vmap(one)(typed(keys))
