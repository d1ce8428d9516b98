"""The generalised Bellman equation: actions are ranked by the score of the expected statistic."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from irlnx.kernels.actions import Table, from_scan, map_actions, split_like
from irlnx.kernels.aggregated.generalised_bellman import GeneralisedBellman
from irlnx.kernels.status import Status
from irlnx.planning.solvers.aggregated import AggregatorSolver, Member
from irlnx.pytree import static

_USUAL_SWEEPS = 1000
"""About how many sweeps it takes to reach a limit."""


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
        equation = self._equation(member)
        if self.depth is None:
            statistic, status = equation.limit(member.choose, 0)
            return equation.step(statistic, member.choose, 0)[1], status
        q = from_scan(equation.finite(member.choose, self.depth)[1])
        if self.times is None:
            q = map_actions(lambda x: x[0], q)
        return q, Status.success(member.scale.dtype)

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
