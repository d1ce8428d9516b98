"""Undiscounted values in a world where some policy never ends, as the limit of discounted ones.

At a rate of 1 such a policy's linear system is singular, and the Bellman equation may have many
solutions. Just below 1 it has one, V = gain / (1 - rate) + limit + O(1 - rate). A step along the
derivative in the rate then removes the last term. If the gain is not zero, that step is as large as
V itself, which is how divergence shows.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from irlnx.kernels.actions import stack
from irlnx.kernels.backups import finite
from irlnx.kernels.fixed_points import relative
from irlnx.kernels.status import Cause

_GAPS = {4: 2.0**-17, 8: 2.0**-32}
"""How far below 1 the rate is taken, by the bytes in a float."""

_LARGEST_STEPS = {4: 0.02, 8: 1e-3}
"""The largest extrapolation, as a share of V, that does not count as divergence.

The keys are the bytes in a float. The share is about the gap times the length of an episode.
"""


def vanishing_discount(solve: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Wrap a solver for discounted values so that it also accepts a discount rate of 1.

    A rate of 1 is replaced by one just below, and the values are extrapolated to 1 along their
    derivative in the rate. If that step is large the values diverge, and the status fails with
    `Cause.ENDLESS`.

    `solve` takes a pytree of rates as its last argument, and returns a tuple with the values first
    and a `Status` last. Any batch is on every array's last axis.
    """

    def limit(*arguments: Any) -> tuple[Any, ...]:
        *fixed, rates = arguments
        size = jax.tree.leaves(rates)[0].dtype.itemsize
        gaps = jax.tree.map(lambda x: jnp.where(x >= 1, _GAPS[size], 0).astype(x.dtype), rates)
        below = jax.tree.map(jnp.subtract, rates, gaps)

        def values_at(rates: Any) -> tuple[Any, list[Any]]:
            values, *others = solve(*fixed, rates)
            return values, others

        values, step, (*rest, status) = jax.jvp(values_at, (below,), (gaps,), has_aux=True)
        by_member = jax.vmap(relative, -1) if status.cause.ndim else relative
        share = by_member(*lax.stop_gradient((stack(step), finite(stack(values)))))
        status = status._replace(cause=jnp.where(share > _LARGEST_STEPS[size], 0, status.cause))
        status = status.requiring(share <= _LARGEST_STEPS[size], Cause.ENDLESS)
        return jax.tree.map(jnp.add, values, step), *rest, status

    return limit
