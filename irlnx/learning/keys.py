"""Random keys for training. A run carries them as raw uint32 data, so that they can be saved."""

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
    """Convert raw key data [..., 2] to typed JAX random keys [...] of the training generator."""
    return jax.random.wrap_key_data(numbers, impl=GENERATOR)


def seed_keys(key: Array | int, seeds: int) -> Array:
    """Derive a random key for each of `seeds` independent agents, as raw key data [seeds, 2].

    `key` is a JAX key or an integer seed; anything else raises InputError. The i-th key depends
    only on `key` and i, so adding seeds does not change the earlier ones.
    """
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
    """Derive raw keys [seeds, *shape, 2] from each seed's raw key in `keys` [seeds, 2].

    The integer `index` is folded in before the split, so each index gives an independent stream.
    """

    def one(key: Array) -> Array:
        """Derive raw keys [*shape, 2] from one seed's typed `key`."""
        return jax.random.key_data(jax.random.split(jax.random.fold_in(key, index), shape))

    return jax.vmap(one)(typed(keys))
