"""Values and equilibria in worlds with no horizon, for one member of a batch at a time."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from irlnx.kernels.actions import Table, each, highest, mean, stack
from irlnx.kernels.backups import Backup, finite, greedy
from irlnx.kernels.discounted.evaluation import (
    can_factorise,
    drift,
    geometric_value,
    jacobian,
    level_of,
    policy_value,
)
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.fixed_points import Jacobian, Map, implicit, newton
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Status
from irlnx.pytree import Node

Stacked = Float[Array, "A S"]
"""An array with a number for each action and state."""

_BEST_REPLIES = 64
"""The most rounds of iterated best replies before a mixed equilibrium is looked for."""


def stationary_value(
    world: Dynamics, backup: Backup, reward: Table, rate: Float[Array, ""]
) -> tuple[Float[Array, " S"], Array, Status]:
    """Solve the Bellman equation V = backup(reward + rate * P V), with implicit derivatives.

    Returns:
        Values [S] and a scalar level, whose sum is V, and the `Status` of the solve. The level is
        kept apart for precision, and is zero if episodes can end.
    """

    def operator(world: Dynamics, backup: Backup, reward: Table, rate: Array) -> Map:
        return lambda v: (
            backup.value(ActionValues(world.action_values(reward, rate * v)))
            - drift(world, v, rate)
        )

    frozen = lax.stop_gradient((world, backup, reward, rate))
    size = jnp.abs(highest(frozen[2]))
    monotone = backup.convex and world.expectation.linear
    jacobian_at = None
    if can_factorise(world, (backup, reward, rate)):
        jacobian_at = functools.partial(_bellman_jacobian, *frozen)
    values, status = newton(operator(*frozen), jnp.zeros_like(size), monotone, size, jacobian_at)
    known = None if jacobian_at is None else jacobian_at(values)
    values = implicit(operator(world, backup, reward, rate), values, contracts=True, jacobian=known)
    return values, level_of(world, values, rate), status


def _bellman_jacobian(
    world: Dynamics, backup: Backup, reward: Table, rate: Array, values: Array
) -> Jacobian:
    """Return the derivative of the Bellman operator at `values`.

    It is a policy's expectation, where the policy is the slope of the backup in each action's Q.
    """
    q = world.action_values(reward, rate * values)
    return jacobian(world, jax.grad(lambda q: backup.value(ActionValues(q)).sum())(q), rate)


class IntrapersonalGame(Node):
    """The game between a sophisticated agent's selves, in a world with no horizon.

    In an equilibrium, each self plays its reply to the stationary policy of all the later selves.
    The methods give Q less a scalar level that is common to all states, and so changes no choice.

    Attributes:
        world: The world.
        backup: How a self chooses from its Q.
        reward: The immediate reward, with -inf where an action is not allowed.
        weights: The discount weights d(1), ..., d(N).
        rate: The geometric rate at which d falls after d(N), or None if d is zero from there on.
    """

    world: Dynamics
    backup: Backup
    reward: Table
    weights: Float[Array, " N"]
    rate: Float[Array, ""] | None

    def q(self, policy: Table, payoff: Array | None = None) -> Table:
        """Return a self's Q, up to an additive constant, when every later self plays `policy`.

        `payoff` is what a later self collects in each state: by default, its expected reward.
        """
        return self._q_and_level(policy, payoff)[0]

    def _q_and_level(self, policy: Table, payoff: Array | None = None) -> tuple[Table, Array]:
        """Return a self's Q when all later selves play `policy`, as a table and a scalar to add.

        The scalar, or level, is kept apart for precision, and is zero if episodes can end. `payoff`
        is what a later self collects in each state: by default, its expected reward.
        """
        gain = mean(policy, each(finite, self.reward)) if payoff is None else payoff
        last, level = gain, jnp.zeros((), gain.dtype)
        if self.rate is not None:
            last, level = geometric_value(self.world, policy, gain, self.rate)
        first = policy_value(
            self.world, lambda _: (policy, gain), self.weights[:-1], self.weights[-1] * last
        )
        return self.world.action_values(self.reward, first), self.weights[-1] * level

    def reply(self, q: Stacked) -> Stacked:
        """Return a self's Q, up to a constant, when later selves choose by the action values `q`.

        Both arrays are [A, S], with zero where an action is not allowed. For a smooth backup, a
        fixed point of this map is an equilibrium.
        """
        return finite(stack(self.against(self.world.mask(self.world.table(q)))[0]))

    def against(self, q: Table) -> tuple[Table, Array]:
        """Return a self's Q when later selves play the backup's policy for the action values `q`.

        The result is a table and a scalar level to add to it, which is kept apart for precision.
        """
        return self._q_and_level(*self.backup.play(ActionValues(q), self.reward))

    def equilibrium(self) -> tuple[Table, Array, Table, Status]:
        """Find a stationary equilibrium, in which each self's policy is its reply to that policy.

        Returns:
            Q less a common level, that level, the greedy policy, and the `Status` of the solve.
        """
        if not self.backup.smooth:
            return self._greedy_equilibrium()
        frozen = lax.stop_gradient(self)
        found, status = newton(frozen.reply, jnp.zeros_like(stack(self.reward)), monotone=False)
        q = self.world.mask(self.world.table(implicit(self.reply, found, contracts=False)))
        return q, self.against(q)[1], greedy(q, self.reward), status

    def partly_naive(
        self, weights: Array, rate: Array | None
    ) -> tuple[Table, Array, Table, Status]:
        """Solve for a self who believes that its later selves have another discount.

        It expects them to play the equilibrium for the discount given by `weights` and `rate`, and
        values that policy with its own discount.

        Returns:
            Q less a common level, that level, the greedy policy, and the `Status` of the solve.
        """
        theirs, _, best, status = self._with(weights=weights, rate=rate).equilibrium()
        q, level = self.against(theirs) if self.backup.smooth else self._q_and_level(best)
        return q, level, greedy(q, self.reward), status

    def _greedy_equilibrium(self) -> tuple[Table, Array, Table, Status]:
        """Find an equilibrium under the max backup, which may be a mixed one.

        Iterated best replies find most equilibria. Where they cycle, Newton's method solves for a z
        whose projection onto the simplex is the policy. Only best actions are played exactly when
        `z = policy + (Q - max Q) / scale`, which is Robinson's normal map.

        Returns:
            Q less a common level, that level, the equilibrium policy, and the `Status`.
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
        """Iterate greedy best replies from the uniform policy, until one repeats or rounds run out.

        Returns:
            The policy, whether it settled, and the number of rounds. A policy that did not settle
            is a moving average of the recent replies.
        """

        def unsettled(state: tuple[Array, Array, Array, Array]) -> Array:
            _, _, settled, rounds = state
            return ~settled & (rounds < _BEST_REPLIES)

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
        """Project each state's column of `z` onto the probability simplex over allowed actions."""
        z = jnp.where(self.world.allowed, z, -jnp.inf)
        ordered = -jnp.sort(-lax.stop_gradient(z), axis=0)
        rank = jnp.arange(1, len(z) + 1, dtype=z.dtype)[:, None]
        used = z > jnp.max((jnp.cumsum(ordered, 0) - 1) / rank, 0)
        level = (jnp.where(used, z, 0).sum(0) - 1) / used.sum(0).astype(z.dtype)
        return jnp.where(used, z - level, 0)


def _gaps(q: Table) -> Stacked:
    """Return Q - max_a Q as an [A, S] array, with zero where an action is not allowed."""
    return finite(stack(q) - highest(q))
