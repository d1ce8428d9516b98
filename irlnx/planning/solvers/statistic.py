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
    """The recursion over `depth` steps, or its limit in a world whose episodes need not end.

    Attributes:
        transitions: How many outcomes the world's expectation averages over in all.
    """

    transitions: int = static()

    def _equation(self, member: Member) -> GeneralisedBellman:
        """Return the generalised Bellman equation of one member's reward and aggregator."""
        return GeneralisedBellman(self.world, member.reward, member.aggregator, member.width)

    def _q(self, member: Member) -> tuple[Table, Status]:
        equation = self._equation(member)
        if self.depth is None:
            statistic, status = equation.limit(member.choose, 0)
            return equation.step(statistic, member.choose, 0)[1], status
        q = from_scan(equation.finite(member.choose, self.depth)[1])
        if self.times is None:
            q = map_actions(lambda x: x[0], q)
        return q, Status.success(member.scale.dtype)

    def _evaluate(self, policy: Float[Array, "T S A"], member: Member) -> tuple[Array, Status]:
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
        return self.depth is None

    def memory(self, agent: Any) -> float:
        size = sum(map(np.size, jax.tree.leaves(agent.discount.init)))
        tables = (self.depth or 1) * self.world.n_states * (self.world.n_actions + size)
        return tables + size * self.transitions

    def work(self) -> float:
        return (self.depth or _USUAL_SWEEPS) * self.transitions
