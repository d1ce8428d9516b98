"""Worlds of a single decision, such as a choice between dated payments."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Integer

from irlnx.agent import Agent
from irlnx.kernels.actions import Table, each, mean
from irlnx.kernels.backups import finite
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.operators.storage import widen
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Status
from irlnx.planning.arguments import Reward
from irlnx.planning.solvers.discounted import DiscountSolver, PlanningBatch, Record, SolvedQ
from irlnx.pytree import AnyArray, static


class Ended(Expectation):
    """A placeholder for the expectation in a world where nothing follows a decision."""

    stacks: bool = static(default=False)

    def stacked(self) -> Expectation:
        """Return a placeholder that asks for tables stacked over actions, and not for tuples."""
        return Ended(True)


class OneStep(DiscountSolver):
    """The solver for one decision: Q = d(delay) * reward, under every stance and backup.

    With no `delays`, Q is the reward.
    """

    delays: Float[AnyArray, "S A"] | None

    def _solve(self, problem: PlanningBatch, record: Record) -> tuple[Any, Status]:
        """Compute Q = d(delay) * reward, and return `record` of it and a success status.

        If the solver has a time axis, the result gets one of length 1.
        """
        found = record(SolvedQ(ActionValues(self._weighed(jnp.multiply, problem, problem.reward))))
        if self.times is not None:
            found = jax.tree.map(lambda x: x[None], found)
        return found, Status.success(problem.dtype)

    def invert(self, problem: PlanningBatch, q: Table) -> tuple[Table, Status]:
        """Return the reward that gives this Q, which is q / d(delay), and a success status."""
        return self._weighed(jnp.divide, problem, q), Status.success(problem.dtype)

    def evaluate(
        self,
        reward: Reward,
        agent: Agent,
        policy: Float[Array, "T S A"],
        bonus: Float[Array, "T S"] | None = None,
    ) -> tuple[Float[Array, "S *B"], Status]:
        """Return each state's mean of d(delay) * reward under `policy[0]`, and the status.

        Any `bonus[0]` is added to it. A member of the batch fails if a value is not finite.
        """
        problem = PlanningBatch(self, reward, agent)
        q = each(finite, self._weighed(jnp.multiply, problem, problem.reward))
        first = widen(policy[0].T.astype(problem.dtype), 2 + len(problem.batch.axis))
        value = mean(self.world.table(first), q)
        if bonus is not None:
            value = problem.plus_bonus(value, bonus[0])
        return value, self.final_status(problem, Status.success(problem.dtype), jnp.isfinite(value))

    def _weighed(self, operation: Any, problem: PlanningBatch, table: Table) -> Table:
        """Multiply or divide, by `operation`, each entry of `table` by its payment's d(delay).

        Actions that are not allowed get -inf. If the world has no delays, `table` is returned as it
        is.
        """
        if self.delays is None:
            return table
        weights = self.world.table(problem.discount_at(problem.discount, "weight", self.delays))
        return self.world.mask(each(lambda x, d: operation(finite(x), d), table, weights))

    @property
    def separable(self) -> bool:
        """Whether Q can be solved for a subset of the states: true unless it has a time axis."""
        return self.times is None

    def narrowed(self, columns: Integer[AnyArray, " K"]) -> tuple[Self, Any]:
        """Return the solver for only some states, with their allowed actions and delays."""
        delays = None if self.delays is None else self.delays[columns]
        return self._with(world=self.world.in_states(columns), delays=delays), columns

    def smooth(self, agent: Agent) -> bool:
        """Return True: with no later decision, Q has no maximum in it, and so is smooth."""
        return True

    def memory(self, agent: Agent) -> float:
        return self._table_memory(1)

    def work(self) -> float:
        return self.world.allowed.size
