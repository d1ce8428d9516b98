"""A backward scan whose gradient fits in memory however many steps it has."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

BUDGET = 2**30
"""The bytes that reverse mode may store before the scan is checkpointed in blocks."""

CACHED = 2**26
"""The bytes of intermediate results beyond which recomputing them is quicker than storing them."""

USUAL = 3
"""About how many arrays of the carry's size a step stores for its gradient, for each action."""


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, length: int, kept: int = USUAL
) -> tuple[Any, Any]:
    """Run `lax.scan(step, carry, xs, length, reverse=True)`, checkpointing it to save memory.

    `kept` estimates how many arrays of the carry's size the gradient stores for each step. If they
    total more than `CACHED` bytes, each step is recomputed in the backward pass. Above `BUDGET`,
    the scan runs in blocks of sqrt(length) steps and stores only the carry between blocks, which
    costs one more forward pass.

    Returns:
        The final carry and the stacked outputs, as from `lax.scan`.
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
