"""Values and equilibria in worlds with no horizon, for one lane at a time."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from irlnx.kernels.backups import Backup, bellman, finite, greedy, highest, softmax
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.fixed_points import Map, Status, implicit, newton, solve_linear
from irlnx.kernels.recursions import follow, policy_value
from irlnx.pytree import Node

Table = Float[Array, "A S"]

_BEST_REPLIES = 64
"""Rounds in which selves reply to each other before a mixed equilibrium is looked for."""


def stationary_value(
    world: Dynamics, backup: Backup, reward: Table, rate: Array
) -> tuple[Float[Array, " S"], Status]:
    """The V with V = backup(reward + rate * P V)."""

    def operator(backup: Backup, reward: Array, rate: Array) -> Map:
        return lambda value: bellman(world, backup, reward, rate * value)

    monotone = backup.kind != "boltzmann"
    frozen = operator(*lax.stop_gradient((backup, reward, rate)))
    size = jnp.abs(lax.stop_gradient(highest(reward)))
    value, status = newton(frozen, jnp.zeros_like(reward[0]), monotone, size)
    return implicit(operator(backup, reward, rate), value, contracts=True), status


def geometric_value(world: Dynamics, policy: Table, payoff: Array, rate: Array) -> Array:
    """The sum over t of rate^t * E[payoff(S_t)] under a stationary policy."""
    return solve_linear(lambda value: rate * follow(world, policy, value), payoff, contracts=True)


class Selves(Node):
    """The game between a sophisticated agent's selves.

    `weights` is d(1), ..., d(N). With a `rate`, d falls geometrically from d(N) on; else it ends.
    """

    world: Dynamics
    backup: Backup
    reward: Table
    weights: Array
    rate: Array | None

    def q(self, policy: Table, payoff: Array | None = None) -> Table:
        """Q when every later self plays `policy`, and collects `payoff` in each state."""
        gain = (policy * finite(self.reward)).sum(0) if payoff is None else payoff
        last = gain if self.rate is None else geometric_value(self.world, policy, gain, self.rate)
        first = policy_value(
            self.world, lambda _: (policy, gain), self.weights[:-1], self.weights[-1] * last
        )
        return self.reward + self.world.expect(first)

    def reply(self, q: Table) -> Table:
        """Q when later selves act on `q`. Both are zero where an action is not allowed."""
        return finite(self.q(*self.backup.play(self.world.mask(q), self.reward)))

    def equilibrium(self) -> tuple[Table, Table, Status]:
        """Q, the greedy policy and the status, at a policy that is a reply to itself."""
        if self.backup.kind == "max":
            return self._sharp_equilibrium()
        frozen = lax.stop_gradient(self)
        q, status = newton(frozen.reply, jnp.zeros_like(self.reward), monotone=False)
        q = self.world.mask(implicit(self.reply, q, contracts=False))
        return q, greedy(q, self.reward), status

    def _sharp_equilibrium(self) -> tuple[Table, Table, Status]:
        """Best replies find most equilibria. Where they cycle, Newton's method finds a mixed one.

        Its unknown z projects onto the simplex as the policy. An action is then used only if it is
        best exactly when z = policy + (Q - max Q) / scale: Robinson's normal map.
        """
        frozen = lax.stop_gradient(self)
        reply, pure, rounds = frozen._best_replies()
        q = frozen.q(reply)
        scale = jnp.maximum(-jnp.min(finite(q - highest(q))), jnp.finfo(q.dtype).tiny)
        # A slight pull towards uniform makes the mixture unique where actions are duplicates.
        keep = 1 - float(jnp.finfo(q.dtype).eps) ** (2 / 3)

        def normal_map(selves: Selves, z: Array) -> Array:
            policy = _project(self.world.mask(z))
            q = selves.q(policy)
            return keep * policy + finite(q - highest(q)) / scale

        size = 1 + jnp.max(jnp.abs(finite(q))) / scale
        z, status = newton(
            lambda z: jnp.where(pure, reply, normal_map(frozen, z)), reply, False, size
        )
        z = implicit(lambda z: jnp.where(pure, reply, normal_map(self, z)), z, contracts=False)
        policy = jnp.where(pure, reply, _project(self.world.mask(z)))
        return self.q(policy), policy, status._replace(steps=status.steps + rounds)

    def _best_replies(self) -> tuple[Table, Array, Array]:
        """Iterated best replies from uniform play: their limit, or the mean of their cycle."""

        def unsettled(state: tuple[Array, Array, Array, Array]) -> Array:
            return ~state[2] & (state[3] < _BEST_REPLIES)

        def answer(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            policy, mean, _, rounds = state
            reply = greedy(self.q(policy), self.reward)
            return reply, mean + (reply - mean) / 8, jnp.all(reply == policy), rounds + 1

        uniform = softmax(self.world.mask(jnp.zeros_like(self.reward)), jnp.ones_like(self.reward))
        start = (uniform, uniform, jnp.array(False), jnp.zeros((), jnp.int32))
        reply, mean, settled, rounds = lax.while_loop(unsettled, answer, start)
        return jnp.where(settled, reply, mean), settled, rounds


def _project(z: Table) -> Table:
    """The nearest policy to `z`, state by state."""
    ordered = -jnp.sort(-lax.stop_gradient(z), axis=0)
    rank = jnp.arange(1, len(z) + 1, dtype=z.dtype)[:, None]
    used = z > jnp.max((jnp.cumsum(ordered, 0) - 1) / rank, 0)
    level = (jnp.where(used, z, 0).sum(0) - 1) / used.sum(0).astype(z.dtype)
    return jnp.where(used, z - level, 0)
