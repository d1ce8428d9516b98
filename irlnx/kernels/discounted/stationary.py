"""Values and equilibria in worlds with no horizon, for one member of a batch at a time."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from irlnx.kernels.actions import Table, each, highest, mean, stack
from irlnx.kernels.backups import Backup, finite, greedy
from irlnx.kernels.discounted.evaluation import drift, geometric_value, level_of, policy_value
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.fixed_points import Map, implicit, newton
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Status
from irlnx.pytree import Node

Stacked = Float[Array, "A S"]

_BEST_REPLIES = 64
"""Rounds in which selves reply to each other before a mixed equilibrium is looked for."""


def stationary_value(
    world: Dynamics, backup: Backup, reward: Table, rate: Float[Array, ""]
) -> tuple[Float[Array, " S"], Array, Status]:
    """The V with V = backup(reward + rate * P V), as values plus a level common to all states."""

    def operator(world: Dynamics, backup: Backup, reward: Table, rate: Array) -> Map:
        return lambda v: (
            backup.value(ActionValues(world.action_values(reward, rate * v)))
            - drift(world, v, rate)
        )

    frozen = operator(*lax.stop_gradient((world, backup, reward, rate)))
    size = jnp.abs(lax.stop_gradient(highest(reward)))
    monotone = backup.convex and world.expectation.linear
    values, status = newton(frozen, jnp.zeros_like(size), monotone, size)
    values = implicit(operator(world, backup, reward, rate), values, contracts=True)
    return values, level_of(world, values, rate), status


class IntrapersonalGame(Node):
    """The game between a sophisticated agent's selves.

    `weights` is d(1), ..., d(N). With a `rate`, d falls geometrically from d(N) on; else it ends.
    Its methods give Q less a level that is common to all states, as `geometric_value` does.
    """

    world: Dynamics
    backup: Backup
    reward: Table
    weights: Float[Array, " N"]
    rate: Float[Array, ""] | None

    def q(self, policy: Table, payoff: Array | None = None) -> Table:
        """Q when every later self plays `policy`, and collects `payoff` in each state."""
        return self._q_and_level(policy, payoff)[0]

    def _q_and_level(self, policy: Table, payoff: Array | None = None) -> tuple[Table, Array]:
        gain = mean(policy, each(finite, self.reward)) if payoff is None else payoff
        last, level = gain, jnp.zeros((), gain.dtype)
        if self.rate is not None:
            last, level = geometric_value(self.world, policy, gain, self.rate)
        first = policy_value(
            self.world, lambda _: (policy, gain), self.weights[:-1], self.weights[-1] * last
        )
        return self.world.action_values(self.reward, first), self.weights[-1] * level

    def reply(self, q: Stacked) -> Stacked:
        """`against`, for arrays that are zero where an action is not allowed."""
        return finite(stack(self.against(self.world.mask(self.world.table(q)))[0]))

    def against(self, q: Table) -> tuple[Table, Array]:
        """Q and its level, when later selves act on `q`."""
        return self._q_and_level(*self.backup.play(ActionValues(q), self.reward))

    def equilibrium(self) -> tuple[Table, Array, Table, Status]:
        """Q, its level, the greedy policy and the status, at a policy that is a reply to itself."""
        if not self.backup.smooth:
            return self._greedy_equilibrium()
        frozen = lax.stop_gradient(self)
        found, status = newton(frozen.reply, jnp.zeros_like(stack(self.reward)), monotone=False)
        q = self.world.mask(self.world.table(implicit(self.reply, found, contracts=False)))
        return q, self.against(q)[1], greedy(q, self.reward), status

    def partly_naive(
        self, weights: Array, rate: Array | None
    ) -> tuple[Table, Array, Table, Status]:
        """As `equilibrium`, for a self who expects the equilibrium under another discount."""
        theirs, _, best, status = self._with(weights=weights, rate=rate).equilibrium()
        q, level = self.against(theirs) if self.backup.smooth else self._q_and_level(best)
        return q, level, greedy(q, self.reward), status

    def _greedy_equilibrium(self) -> tuple[Table, Array, Table, Status]:
        """Best replies find most equilibria. Where they cycle, Newton's method finds a mixed one.

        Its unknown z projects onto the simplex as the policy. An action is then used only if it is
        best exactly when z = policy + (Q - max Q) / scale: Robinson's normal map.
        """
        frozen = lax.stop_gradient(self)
        reply, pure, rounds = frozen._best_replies()
        q = frozen.q(self.world.table(reply))
        scale = jnp.maximum(-jnp.min(_gaps(q)), jnp.finfo(reply.dtype).tiny)
        # A slight pull towards uniform makes the mixture unique where actions are duplicates.
        keep = 1 - float(jnp.finfo(reply.dtype).eps) ** (2 / 3)

        def normal_map(game: IntrapersonalGame) -> Map:
            def image(z: Array) -> Array:
                policy = self._project(z)
                moved = keep * policy + _gaps(game.q(self.world.table(policy))) / scale
                return jnp.where(pure, reply, moved)

            return image

        size = 1 + jnp.max(jnp.abs(highest(q))) / scale
        z, status = newton(normal_map(frozen), reply, False, size)
        z = implicit(normal_map(self), z, contracts=False)
        policy = self.world.table(jnp.where(pure, reply, self._project(z)))
        return *self._q_and_level(policy), policy, status._replace(steps=status.steps + rounds)

    def _best_replies(self) -> tuple[Stacked, Array, Array]:
        """Iterated best replies from uniform play: their limit, or the mean of their cycle."""

        def unsettled(state: tuple[Array, Array, Array, Array]) -> Array:
            return ~state[2] & (state[3] < _BEST_REPLIES)

        def answer(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            policy, usual, _, rounds = state
            reply = stack(greedy(self.q(self.world.table(policy)), self.reward))
            return reply, usual + (reply - usual) / 8, jnp.all(reply == policy), rounds + 1

        allowed = self.world.allowed.astype(self.weights.dtype)
        uniform = allowed / allowed.sum(0)
        start = (uniform, uniform, jnp.array(False), jnp.zeros((), jnp.int32))
        reply, usual, settled, rounds = lax.while_loop(unsettled, answer, start)
        return jnp.where(settled, reply, usual), settled, rounds

    def _project(self, z: Stacked) -> Stacked:
        """The nearest policy to `z`, state by state."""
        z = jnp.where(self.world.allowed, z, -jnp.inf)
        ordered = -jnp.sort(-lax.stop_gradient(z), axis=0)
        rank = jnp.arange(1, len(z) + 1, dtype=z.dtype)[:, None]
        used = z > jnp.max((jnp.cumsum(ordered, 0) - 1) / rank, 0)
        level = (jnp.where(used, z, 0).sum(0) - 1) / used.sum(0).astype(z.dtype)
        return jnp.where(used, z - level, 0)


def _gaps(q: Table) -> Stacked:
    """Q - max Q, and zero where an action is not allowed."""
    return finite(stack(q) - highest(q))
