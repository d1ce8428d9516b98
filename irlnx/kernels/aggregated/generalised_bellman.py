"""The generalised Bellman equation of Tang et al. (2025), for an aggregator's statistic tau.

tau(s, a) = E[update(R, tau(S'))]
Q(s, a)   = post(tau(s, a))
tau(s)    = sum_a pi(a|s) tau(s, a)
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from irlnx.kernels import fixed_points
from irlnx.kernels.actions import Table, map_actions
from irlnx.kernels.aggregated import aggregation
from irlnx.kernels.aggregated.aggregation import Reward, Statistic
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.operators.edges import mixture
from irlnx.kernels.scan import scan
from irlnx.kernels.status import Cause, Status, iterated
from irlnx.pytree import dtype_of_leaves, where

MAX_SWEEPS = 20_000
"""The most backward steps that are taken towards the limit with no horizon."""

_RETRACED = 1024
"""How many backward steps are differentiated one by one if the implicit gradient is not unique."""

Act = Callable[[Table, Any], Table]
"""A function `act(q, time)` that returns the policy played at that time."""


class GeneralisedBellman:
    """The recursion for tau, an aggregator's expected statistic of the rewards still to come.

    Args:
        world: The world.
        reward: [S, A], or one for each transition; or such an array for each channel.
        aggregator: The aggregator that scores a sequence of rewards.
        width: The distance over which its comparisons are smoothed, or None for exact ones.
    """

    def __init__(
        self, world: Dynamics, reward: Reward, aggregator: Any, width: Array | None
    ) -> None:
        self.world, self.aggregator, self.width = world, aggregator, width
        self.last = aggregation.start(aggregator, dtype_of_leaves(reward), (world.n_states,))
        self.infinite = any(
            isinstance(x, jax.core.Tracer) or np.isinf(x).any()
            for x in jax.tree.leaves(aggregator.init)
        )
        self.expect = world.expectation.expected_update(reward, self.infinite)
        mixes_first = getattr(reward, "ndim", 0) == 2 and aggregator._affine
        self.by_pair = world.table(reward, 1) if mixes_first else None
        self.nothing = jax.tree.map(lambda x: jnp.zeros_like(world.terminal, x.dtype), reward)
        self.scale = typical_size(reward)
        self.real = world.table(world.allowed & ~world.terminal)

    def step(self, later: Statistic, act: Act, time: Any) -> tuple[Statistic, Table]:
        """Back up the statistic `later` by one step, and return each state's statistic and Q.

        Q is the score of each action's expected statistic. A state's statistic is the mixture of
        its actions' statistics under the policy `act(q, time)`.
        """
        aggregator = self.aggregator
        update = jax.vmap(lambda r, x: aggregation.update(aggregator, self.width, r, x))
        if self.by_pair is None:
            by_action = self.expect(update, aggregator._mix, later)
        else:  # One update for each pair will do, in place of one for each transition.
            mixed = self.expect(aggregation.unchanged, aggregator._mix, later)
            by_action = map_actions(update, self.by_pair, mixed)
        # A pair with no transitions gets a statistic that `post` is sure to accept.
        spare = update(self.nothing, self.last)

        def score(real: Array, statistic: Any) -> Array:
            safe = where(real, statistic, spare)
            scores = jax.vmap(lambda x: aggregation.post(aggregator, x))(safe)
            return jnp.where(real, aggregation.bounded(scores) if self.infinite else scores, 0)

        q = self.world.mask(map_actions(score, self.real, by_action))
        mean = mixture(act(q, time), by_action, self.infinite)
        return where(self.world.terminal, self.last, aggregator._mix(mean)), q

    def finite(self, act: Act, steps: int, last: Statistic = None) -> tuple[Statistic, Table]:
        """Run `steps` of backward induction, and return the statistic at time 0 and Q at all times.

        Q is stacked over time as `lax.scan` stacks it. `act(q, time)` gives the policy. `last` is
        the statistic after the final step, and by default that of no rewards.
        """
        step = jax.checkpoint(lambda later, time: self.step(later, act, time), prevent_cse=False)
        return scan(step, self.last if last is None else last, jnp.arange(steps), steps)

    def limit(self, act: Act, time: Any) -> tuple[Statistic, Status]:
        """Return each state's statistic with no horizon, and the `Status` of the iteration.

        Backward steps are repeated, with the policy `act(q, time)`, until the statistic stops
        changing. The result is differentiated implicitly.
        """
        first, unravel = ravel_pytree(self.last)
        eps = jnp.finfo(first.dtype).eps

        def sweep(flat: Array) -> Array:
            return ravel_pytree(self.step(unravel(flat), act, time)[0])[0]

        def change(old: Array, new: Array) -> Array:
            moved = unravel(jnp.where(old == new, 0, new - old))
            sizes = unravel(jnp.where(jnp.isinf(new), 0, jnp.maximum(jnp.abs(new), self.scale)))
            by_leaf = jax.tree.map(fixed_points.relative, moved, sizes)
            return jnp.max(jnp.array(jax.tree.leaves(by_leaf)))

        def unsettled(state: tuple[Array, Array, Array]) -> Array:
            _, residual, steps = state
            return (residual > 8 * eps) & (steps < MAX_SWEEPS)

        def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            old, _, steps = state
            new = lax.stop_gradient(sweep(old))
            return new, change(old, new), steps + 1

        begin = (
            lax.stop_gradient(first),
            jnp.array(jnp.inf, first.dtype),
            jnp.zeros((), jnp.int32),
        )
        found, residual, steps = lax.while_loop(unsettled, advance, begin)
        found = _differentiable(sweep, first, found, steps)
        statistic = unravel(found)
        status = iterated(residual, steps, 8 * eps, Cause.UNSETTLED)
        return statistic, status.requiring(~jnp.isnan(residual), Cause.NOT_A_NUMBER)

    def scores(self, statistic: Statistic) -> Float[Array, " S"]:
        """Return the aggregator's score of each state's `statistic`, or 0 if terminal."""
        spare = jax.tree.map(lambda x: x[jnp.argmin(self.world.terminal)], statistic)
        safe = where(self.world.terminal, spare, statistic)
        scores = jax.vmap(lambda x: aggregation.post(self.aggregator, x))(safe)
        return jnp.where(self.world.terminal, 0, scores)


def typical_size(reward: Reward) -> Float[Array, ""]:
    """Return the geometric mean of the non-zero |reward|: a scale that no outlier dominates.

    For a dict of channels, whose units may differ from the score's, it is the least of their
    scales. It has no gradient.
    """
    if isinstance(reward, dict):
        return jnp.min(jnp.array(list(map(typical_size, reward.values()))))
    size = jnp.abs(lax.stop_gradient(reward))
    logs = jnp.log(jnp.where(size > 0, size, 1))
    return jnp.exp(logs.sum() / jnp.maximum(jnp.count_nonzero(size), 1).astype(logs.dtype))


def _differentiable(sweep: fixed_points.Map, first: Array, limit: Array, steps: Array) -> Array:
    """Return `limit`, a fixed point of `sweep`, with its derivatives attached.

    `limit` was reached by `steps` applications of `sweep` to `first`. The derivatives come from the
    implicit function theorem. But a cycle can carry a maximum round unchanged, and the linearised
    equation is then singular. In that case the sweeps from `first` are differentiated one by one,
    and a slight pull towards their result makes the derivative unique.
    """
    infinite = jnp.isinf(limit)
    point = jnp.where(infinite, 0, limit)
    slight = jnp.finfo(limit.dtype).eps ** 0.5

    def tame(x: Array) -> Array:
        return jnp.where(infinite, 0, sweep(jnp.where(infinite, limit, x)))

    def retraced() -> Array:
        step = jax.checkpoint(lambda x, _: (sweep(x), None))
        end = scan(step, first, None, _RETRACED)[0]
        end = jnp.where(jnp.isinf(end), 0, end) * jnp.where(steps <= _RETRACED, 1, jnp.nan)
        return end - lax.stop_gradient(end)

    slope = jax.linearize(tame, point)[1]
    probe = fixed_points.solve_linear(
        slope, 2 + jnp.cos(jnp.arange(len(point), dtype=point.dtype)), False
    )
    singular = ~(jnp.max(jnp.abs(lax.stop_gradient(probe))) < slight**-1.5)
    anchor = point + lax.cond(singular, retraced, lambda: jnp.zeros_like(point))
    pull = jnp.where(singular, slight, 0)
    found = fixed_points.implicit(lambda x: (1 - pull) * tame(x) + pull * anchor, point, False)
    return jnp.where(infinite, limit, found)
