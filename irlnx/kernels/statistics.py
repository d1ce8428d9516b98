"""The generalised Bellman equation of Tang et al. (2025), for one lane at a time.

tau(s, a) = E[update(R, tau(S'))]     Q = post(tau(s, a))     tau(s) = sum_a pi(a|s) tau(s, a)
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from irlnx.kernels import fixed_points, folds
from irlnx.kernels.actions import Table, each, split
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.edges import Edges, mixture, segments
from irlnx.kernels.fixed_points import Status
from irlnx.kernels.matrices import widen
from irlnx.kernels.scan import scan

MAX_SWEEPS = 20_000

Act = Callable[[Table, Any], Table]
"""The policy that is played, given Q and the time."""


class Recursion:
    """The equation in one world. `reward` is [S, A], or one for each transition."""

    def __init__(
        self, world: Dynamics, edges: Edges, reward: Array, aggregator: Any, width: Array | None
    ) -> None:
        self.world, self.aggregator, self.width = world, aggregator, width
        shape = world.allowed.shape[::-1]
        self.last = folds.start(aggregator, reward.dtype, shape[:1])
        self.infinite = any(
            isinstance(x, jax.core.Tracer) or np.isinf(x).any()
            for x in jax.tree.leaves(aggregator.init)
        )
        self.expect = edges.stepper(reward, shape, self.infinite)
        self.real = split(world.allowed & ~world.terminal)

    def step(self, later: Any, act: Act, time: Any) -> tuple[Any, Table]:
        """tau(s) and Q, from tau one step later."""
        aggregator = self.aggregator
        update = jax.vmap(lambda r, x: folds.update(aggregator, self.width, r, x))
        by_action = self.expect(update, aggregator._mix, later)
        # A pair with no transitions gets a statistic that `post` is sure to accept.
        spare = update(
            jnp.zeros_like(self.world.terminal, jax.tree.leaves(later)[0].dtype), self.last
        )

        def score(real: Array, statistic: Any) -> Array:
            scores = jax.vmap(lambda x: folds.post(aggregator, x))(_where(real, statistic, spare))
            return jnp.where(real, folds.bounded(scores) if self.infinite else scores, 0)

        q = self.world.mask(each(score, self.real, by_action))
        policy = act(q, time)
        if isinstance(policy, tuple):
            mean = mixture(policy, list(by_action), self.infinite)
        else:
            n_actions, n_states = policy.shape
            flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), by_action)
            states = jnp.tile(jnp.arange(n_states), n_actions)
            mean = segments(policy.ravel(), flat, states, n_states, self.infinite)
        return _where(self.world.terminal, self.last, aggregator._mix(mean)), q

    def finite(self, act: Act, steps: int, last: Any = None) -> tuple[Any, Table]:
        """tau at time 0 and Q at every time, stacked as a scan does, `steps` before `last`."""
        step = jax.checkpoint(lambda later, time: self.step(later, act, time), prevent_cse=False)
        return scan(step, self.last if last is None else last, jnp.arange(steps), steps, 1)

    def limit(self, act: Act, time: Any) -> tuple[Any, Status]:
        """tau as the horizon grows without end, differentiated implicitly."""
        _, unravel = ravel_pytree(self.last)

        def sweep(flat: Array) -> Array:
            return ravel_pytree(self.step(unravel(flat), act, time)[0])[0]

        def change(old: Array, new: Array) -> Array:
            moved = unravel(jnp.where(old == new, 0, new - old))
            sizes = unravel(jnp.where(jnp.isinf(new), 0, new))
            return jnp.max(
                jnp.array(jax.tree.leaves(jax.tree.map(fixed_points.relative, moved, sizes)))
            )

        def unsettled(state: tuple[Array, Array, Array]) -> Array:
            return (state[1] > 4 * jnp.finfo(state[0].dtype).eps) & (state[2] < MAX_SWEEPS)

        def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            new = lax.stop_gradient(sweep(state[0]))
            return new, change(state[0], new), state[2] + 1

        first = lax.stop_gradient(ravel_pytree(self.last)[0])
        begin = (first, jnp.array(jnp.inf, first.dtype), jnp.zeros((), jnp.int32))
        found, residual, steps = lax.while_loop(unsettled, advance, begin)
        endless = jnp.isinf(found)

        def tame(x: Array) -> Array:
            return jnp.where(endless, 0, sweep(jnp.where(endless, found, x)))

        found = jnp.where(
            endless, found, fixed_points.implicit(tame, jnp.where(endless, 0, found), False)
        )
        return unravel(found), Status(
            residual <= fixed_points.tolerance(found.dtype), residual, steps
        )

    def scores(self, statistic: Any) -> Array:
        """post(tau(s)), and zero in a terminal state."""
        spare = jax.tree.map(lambda x: x[jnp.argmin(self.world.terminal)], statistic)
        safe = _where(self.world.terminal, spare, statistic)
        return jnp.where(
            self.world.terminal, 0, jax.vmap(lambda x: folds.post(self.aggregator, x))(safe)
        )


def _where(condition: Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(widen(condition, b.ndim), a, b), yes, no)
