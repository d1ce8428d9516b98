"""A scan whose gradient fits in memory however long it runs."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

BUDGET = 2**30
"""Bytes that reverse mode may keep before the scan is checkpointed."""

CACHED = 2**26
"""Bytes of steps' inner terms beyond which computing them again is quicker than keeping them."""

USUAL = 3
"""About how many arrays of the carry's size a step keeps, for each action that it looks at."""


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, length: int, kept: int = USUAL
) -> tuple[Any, Any]:
    """`lax.scan` from the last step to the first. Its gradient keeps `kept` carries for each step.

    Past the budget it runs in blocks of sqrt(length) steps and keeps only the carry between them,
    which costs one more forward pass.
    """
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(carry))
    if kept > 2 and length * size * kept > CACHED:
        step = jax.checkpoint(step, prevent_cse=False)
    if length < 4 or length * size * kept <= BUDGET:
        return lax.scan(step, carry, xs, length, reverse=True)

    block = math.isqrt(length)
    step = jax.checkpoint(step, prevent_cse=False)
    n_blocks, rest = divmod(length, block)

    @jax.checkpoint
    def run_block(carry: Any, xs: Any) -> tuple[Any, Any]:
        return lax.scan(step, carry, xs, block, reverse=True)

    blocks = jax.tree.map(lambda x: x[rest:].reshape(n_blocks, block, *x.shape[1:]), xs)
    carry, late = lax.scan(run_block, carry, blocks, n_blocks, reverse=True)
    carry, early = lax.scan(step, carry, jax.tree.map(lambda x: x[:rest], xs), rest, reverse=True)
    return carry, jax.tree.map(
        lambda a, b: jnp.concatenate([a, b.reshape(-1, *b.shape[2:])]), early, late
    )
