"""The generalised Bellman equation: actions are ranked by the score of the expected statistic."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from irlnx import aggregators
from irlnx.agent import Agent
from irlnx.kernels.actions import Table, from_scan, map_actions, split_like
from irlnx.kernels.aggregated.generalised_bellman import GeneralisedBellman
from irlnx.kernels.native import calls
from irlnx.kernels.native.recursions import AggregatorRecursion, Planner, RecursionKind
from irlnx.kernels.status import Cause, Status
from irlnx.planning.arguments import Reward
from irlnx.planning.batching import Batch
from irlnx.planning.solvers.aggregated import AggregatorSolver, Member
from irlnx.planning.solvers.base import member_statuses
from irlnx.pytree import static
from irlnx.worlds import TransitionReward

_USUAL_SWEEPS = 1000
"""About how many sweeps it takes to reach a limit."""

_COMPILED = {
    aggregators.Mean: RecursionKind.MEAN,
    aggregators.Max: RecursionKind.MAX,
    aggregators.Min: RecursionKind.MIN,
    aggregators.Variance: RecursionKind.VARIANCE,
    aggregators.Sharpe: RecursionKind.SHARPE,
}
"""The aggregators that the compiled kernels know, besides `Sum`, which is solved as a discount.

A subclass of one may update in any way, so it is left to the JAX kernels.
"""


class StatisticRecursion(AggregatorSolver):
    """The solver for an agent with an aggregator, by the generalised Bellman equation.

    It backs up the aggregator's expected statistic of the rewards to come, such as their count and
    sum for the mean. It takes `depth` steps, or iterates to the limit if episodes need not end.

    Attributes:
        transitions: How many outcomes the world's expectation averages over in all.
    """

    transitions: int = static()

    def _equation(self, member: Member) -> GeneralisedBellman:
        """Build the `GeneralisedBellman` recursion for one reward and aggregator of the batch."""
        return GeneralisedBellman(self.world, member.reward, member.aggregator, member.width)

    def _q(self, member: Member) -> tuple[Table, Status]:
        """Return Q for one reward and agent of the batch, and the status of the solve.

        Q is the aggregator's score of the expected summary of the rewards to come. It has a time
        axis under a horizon. If episodes need not end, the recursion is iterated to its limit.
        """
        if self._is_compiled(member.reward, member.aggregator):
            q = calls.q_values(self.world, member.reward.T, self._planner(member))
            table = self.world.table(q[0]) if self.times is None else self.world.table(q, axis=1)
            return table, Status.success(member.scale.dtype)
        equation = self._equation(member)
        if self.depth is None:
            statistic, status = equation.limit(member.choose, 0)
            return equation.step(statistic, member.choose, 0)[1], status
        q = from_scan(equation.finite(member.choose, self.depth)[1])
        if self.times is None:
            q = map_actions(lambda x: x[0], q)
        return q, Status.success(member.scale.dtype)

    def _is_compiled(self, reward: Reward, aggregator: Any) -> bool:
        """Tell whether the compiled kernels cover this solve.

        It needs episodes that end, a built-in statistic, and one reward for each state and action.
        """
        by_pair = getattr(reward, "ndim", 0) >= 2 and not isinstance(reward, TransitionReward)
        is_known = self.depth is not None and type(aggregator) in _COMPILED
        return is_known and by_pair and self._may_compile((reward, aggregator))

    def _planner(self, member: Member) -> Planner:
        """Describe one agent of the batch to the compiled kernels."""
        assert self.depth is not None
        is_smoothed = member.width is not None
        width = jnp.zeros_like(member.scale) if member.width is None else member.width
        criterion = _COMPILED[type(member.aggregator)]
        recursion = AggregatorRecursion(
            member.scale, width, member.aggregator, criterion, is_smoothed
        )
        return Planner.of(
            recursion,
            member.backup,
            member.beta,
            member.lapse,
            self.times,
            self.depth,
            by_layers=self.times is None,
        )

    def compiled_log_likelihood(
        self, counts: Float[Array, "*T A S"], reward: Reward, agent: Agent
    ) -> tuple[Float[Array, "*B"], Status] | None:
        if not self._is_compiled(reward, agent.discount):
            return None

        def score(member: Member) -> Array:
            return calls.log_likelihood(self.world, member.reward.T, self._planner(member), counts)

        total = self.over_batch(score, reward, agent)
        success = Status.success(total.dtype)
        batch = Batch.of(reward, agent)
        return total, member_statuses(batch, success, ~jnp.isnan(total), Cause.NOT_A_NUMBER)

    def _evaluate(self, policy: Float[Array, "T S A"], member: Member) -> tuple[Array, Status]:
        """Return a fixed policy's score from each state, for one reward and agent, and the status.

        It is the score of the expected summary of the rewards, which may differ from the expected
        score. The last row of `policy` is played from then on.
        """

        def act(q: Table, time: Any) -> Table:
            return split_like(q, policy[jnp.minimum(time, len(policy) - 1)].T)

        equation = self._equation(member)
        last = None
        status = Status.success(policy.dtype)
        if self.depth is None:
            last, status = equation.limit(act, len(policy))
        return equation.scores(equation.finite(act, self.depth or len(policy), last)[0]), status

    @property
    def iterates(self) -> bool:
        """Whether the recursion is iterated to a limit, as it is when episodes need not end."""
        return self.depth is None

    def memory(self, agent: Any) -> float:
        size = sum(map(np.size, jax.tree.leaves(agent.discount.init)))
        tables = (self.depth or 1) * self.world.n_states * (self.world.n_actions + size)
        return tables + size * self.transitions

    def work(self) -> float:
        return (self.depth or _USUAL_SWEEPS) * self.transitions
