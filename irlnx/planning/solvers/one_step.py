"""Worlds of a single decision, such as a choice between dated payments."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Integer

from irlnx.agent import Agent
from irlnx.kernels.actions import Table, each, mean
from irlnx.kernels.backups import finite
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.operators.storage import widen
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Status
from irlnx.planning.arguments import Reward
from irlnx.planning.solvers.discounted import DiscountSolver, Found, Problem, Record
from irlnx.pytree import AnyArray, static


class Ended(Expectation):
    """A placeholder for the expectation in a world where nothing follows a decision."""

    stacks: bool = static(default=False)

    def stacked(self) -> Expectation:
        return Ended(True)


class OneStep(DiscountSolver):
    """The solver for one decision: Q = d(delay) * reward, under every stance and backup.

    With no `delays`, Q is the reward.
    """

    delays: Float[AnyArray, "S A"] | None

    def _solve(self, problem: Problem, record: Record) -> tuple[Any, Status]:
        found = record(Found(ActionValues(self._weighed(jnp.multiply, problem, problem.reward))))
        if self.times is not None:
            found = jax.tree.map(lambda x: x[None], found)
        return found, Status.success(problem.dtype)

    def invert(self, problem: Problem, q: Table) -> tuple[Table, Status]:
        return self._weighed(jnp.divide, problem, q), Status.success(problem.dtype)

    def evaluate(
        self,
        reward: Reward,
        agent: Agent,
        policy: Float[Array, "T S A"],
        bonus: Float[Array, "T S"] | None = None,
    ) -> tuple[Float[Array, "S *B"], Status]:
        problem = Problem(self, reward, agent)
        q = each(finite, self._weighed(jnp.multiply, problem, problem.reward))
        first = widen(policy[0].T.astype(problem.dtype), 2 + len(problem.batch.axis))
        value = mean(self.world.table(first), q)
        if bonus is not None:
            value = problem.plus_bonus(value, bonus[0])
        return value, self.final_status(problem, Status.success(problem.dtype), jnp.isfinite(value))

    def _weighed(self, operation: Any, problem: Problem, table: Table) -> Table:
        """Return `operation(table, d(delays))` for each allowed action, or `table` if no delays."""
        if self.delays is None:
            return table
        weights = self.world.table(problem.discount_at(problem.discount, "weight", self.delays))
        return self.world.mask(each(lambda x, d: operation(finite(x), d), table, weights))

    @property
    def separable(self) -> bool:
        return self.times is None

    def in_states(self, states: Integer[AnyArray, " K"]) -> Self:
        world = self.world
        return self._with(
            world=Dynamics(world.allowed[:, states], world.terminal[states], world.expectation),
            delays=None if self.delays is None else self.delays[states],
        )

    def smooth(self, agent: Agent) -> bool:
        return True

    def memory(self, agent: Agent) -> float:
        return self._table_memory(1)

    def work(self) -> float:
        return self.world.allowed.size
