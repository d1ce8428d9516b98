"""What the solvers for agents with an aggregator share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from irlnx.agent import Agent
from irlnx.aggregators import Aggregator
from irlnx.kernels.actions import Table, each, highest
from irlnx.kernels.aggregated.aggregation import unbounded
from irlnx.kernels.aggregated.generalised_bellman import typical_size
from irlnx.kernels.backups import Backup, greedy
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Cause, Status
from irlnx.planning.arguments import Reward, expected_reward
from irlnx.planning.batching import Batch
from irlnx.planning.solvers.base import Observe, QAtTime, Solver, all_finite, member_statuses
from irlnx.pytree import cast, each_channel, static
from irlnx.worlds import TransitionReward


class Member(NamedTuple):
    """One reward and one agent with an aggregator, taken from a batch.

    Attributes:
        reward: [S, A], or one for each transition; or such an array for each channel.
        aggregator: The agent's aggregator.
        beta: The inverse temperature of its choices.
        lapse: The chance of a random choice, if it has one.
        backup: How its later selves choose.
        width: The distance over which the aggregator's comparisons are smoothed, if they are.
        scale: The size of the rewards that may have cancelled in Q, against which ties are judged.
        future: This member's part of the solver's `future`.
    """

    reward: Any
    aggregator: Aggregator
    beta: Float[Array, ""]
    lapse: Float[Array, ""] | None
    backup: Backup
    width: Float[Array, ""] | None
    scale: Float[Array, ""]
    future: Any

    def choose(self, q: Table, *_: Any) -> Table:
        """Return the policy that a later self plays, given its `q`, under the agent's backup.

        Any further arguments, such as the time and the state, are ignored.
        """
        return self.backup.policy(ActionValues(q), full_like(q, self.scale))


def full_like(like: Table, value: Array) -> Table:
    """Return a table shaped as `like`, with `value` everywhere."""
    return each(lambda x: jnp.broadcast_to(value, x.shape), like)


def _ruled_out(q: Table, lapse: Array | int) -> Table:
    """Return a mask of the actions of probability zero, whose Q is infinitely worse than the best.

    None is marked if `lapse`, the chance of a random choice, is above zero.
    """
    top = highest(q)
    return each(lambda x: (unbounded(x - top) == -jnp.inf) & (lapse == 0), q)


class AggregatorSolver(Solver):
    """The base class of the solvers for an agent with an aggregator, such as max or mean.

    A subclass defines `_q` and `_evaluate`.

    Attributes:
        depth: The most decisions in an episode, or None if it need not end.
        future: Results of an earlier solve of the same batch, from which this one starts, with the
            batch on their last axis. Most solvers have none.
    """

    depth: int | None = static()
    future: Any = dataclasses.field(default=None, kw_only=True)

    def _q(self, member: Member) -> tuple[Table, Status]:
        """Return Q for one reward and agent of the batch, and the status of the solve.

        Q has an array [S] for each action, or [T, S] if it has a time axis.
        """
        raise NotImplementedError

    def _evaluate(self, policy: Float[Array, "T S A"], member: Member) -> tuple[Array, Status]:
        """Return a policy's score from each state, for one reward and agent, and the status."""
        raise NotImplementedError

    def solve(self, reward: Reward, agent: Agent, observe: Observe) -> tuple[Any, Status]:
        """Compute the agent's Q, and return the callback `observe`'s result and the status.

        The results are stacked over time if Q has a time axis. A member of the batch fails if the Q
        of an allowed action is not a number.
        """

        def q_of(member: Member) -> tuple[Any, ...]:
            return *self._q(member), member.beta, member.lapse, member.scale

        q, status, beta, lapse, scale = self.over_batch(q_of, reward, agent)

        def at_time(q: Table, allowed: Array, time: Array | None) -> tuple[Any, Array]:
            best = functools.partial(greedy, q, full_like(q, scale))
            ruled_out = _ruled_out(q, 0 if lapse is None else lapse)
            now = QAtTime(
                ActionValues(q), beta, lapse, time, lambda: each(unbounded, q), best, ruled_out
            )
            return observe(now._replace(box=self.box)), all_finite(q, allowed)

        allowed = self.allowed
        if self.times is None:
            observed, valid = at_time(q, allowed, None)
        else:
            axes = (0 if isinstance(q, tuple) else 1, 0 if allowed.ndim == 3 else None, 0)
            observed, valid = jax.vmap(at_time, axes)(q, allowed, jnp.arange(self.times))
        return observed, member_statuses(Batch.of(reward, agent), status, valid, Cause.NOT_A_NUMBER)

    def evaluate(
        self, reward: Reward, agent: Agent, policy: Float[Array, "T S A"]
    ) -> tuple[Float[Array, "S *B"], Status]:
        """Return the aggregator's score of a fixed policy from each state, and the status.

        A member of the batch fails if one of its scores is not a number.
        """
        policy = policy.astype(expected_reward(reward).dtype)
        policy = jnp.where(self.world.terminal[:, None], 0, policy)
        values, status = self.over_batch(functools.partial(self._evaluate, policy), reward, agent)
        return unbounded(values), member_statuses(
            Batch.of(reward, agent), status, ~jnp.isnan(values), Cause.NOT_A_NUMBER
        )

    def over_batch(self, function: Callable[[Member], Any], reward: Reward, agent: Agent) -> Any:
        """Apply `function` to each reward and agent of the batch, and stack the results.

        `function` is given a `Member`, which has no batch axes. Its backup is smoothed if the
        solver has a temperature. The results have the batch on a new last axis, unless it is a
        batch of one.
        """
        batch = Batch.of(reward, agent)
        table = expected_reward(reward)
        agent, temperature = cast((agent, self.temperature), table.dtype)

        def laid_out(channel: Any) -> Array:
            if isinstance(channel, TransitionReward):
                return batch.last(channel.values.astype(table.dtype), 1)
            real = (self.world.allowed & ~self.world.terminal).T
            return jnp.swapaxes(batch.last(jnp.where(real, channel, 0), 2), 0, 1)

        rewards = each_channel(laid_out, agent.discount._read(reward))
        ranges = agent._ranges()
        params = {name: batch.last(x, ranges[name].ndim) for name, x in agent.params.items()}

        def one(
            reward: Any, params: dict[str, Array], temperature: Array | None, future: Any
        ) -> Any:
            own: Any = agent._with_params(params)
            backup = self.backup(own.beta, box=self.box)
            width = None
            if temperature is not None:
                backup = backup.smoothed(temperature)
                width = temperature / own.beta
            scale = typical_size(reward)
            return function(
                Member(reward, own.discount, own.beta, own.lapse, backup, width, scale, future)
            )

        temperatures = None if temperature is None else batch.last(temperature, 0)
        return batch.map(one, rewards, params, temperatures, self.future)

    @property
    def steps(self) -> int:
        """The most decisions in an episode, or 0 if episodes need not end."""
        return self.depth or 0
