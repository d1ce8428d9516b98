"""Keeping XLA's CPU compiler from fusing a computation with its neighbours.

A fused loop has one output there, and XLA copies a producer into every loop that consumes it. So an
expectation that feeds a softmax and its gradient would be computed a dozen times, in loops too
tangled to vectorise. `lax.optimization_barrier` is removed before fusion; a call that may not be
inlined stays.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.experimental.xla_metadata import set_xla_metadata

T = TypeVar("T")


def unfused(function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, computed as a unit that XLA may not fuse with other code.

    On a CPU the arguments, the results and their gradients are then written to memory once, and not
    recomputed in each loop that reads them. On other devices this is a plain call.
    """
    if jax.default_backend() != "cpu":
        return function(*arguments)

    @jax.jit
    def call(*arguments: Any) -> T:
        with set_xla_metadata(inlineable="true"):  # Or it would reach the calls within.
            return function(*arguments)

    with set_xla_metadata(inlineable="false"):
        return call(*arguments)
