"""The plan of a resolute agent in a world that has time as one of its variables."""

import functools
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Integer

from irlnx.agent import Agent
from irlnx.kernels.actions import Table, each
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Status
from irlnx.planning.solvers.backward import ResoluteInduction
from irlnx.planning.solvers.discounted import PlanningBatch, Record, SolvedQ
from irlnx.pytree import AnyArray, static


class TimedResolute(ResoluteInduction):
    """The solver for a resolute agent whose states each have their own time.

    Each state is backed up with the discount of its own time, so Q needs no time axis.

    Attributes:
        time: Each state's time.
        depth: The latest of those.
    """

    time: Integer[AnyArray, " S"]
    depth: int = static()

    def _solve(self, problem: PlanningBatch, record: Record) -> tuple[Any, Status]:
        """Compute Q by backward induction, and return `record` of it and a success status."""
        schedule = problem.schedule(problem.discount, self.depth + 1)

        def back_up(
            expectation: Expectation, time: Array, reward: Table, later: Array
        ) -> tuple[Array, Table]:
            """Return some states' values, discounted to the time before their own, and their Q."""
            now = schedule[time]
            expected = expectation.expect(later)
            if now.reward_weight is not None and not expectation.linear:
                # Where the discount is zero for now, this step's reward is no part of the gamble.
                without_reward = expectation.at_weight(jnp.zeros((), later.dtype)).expect(later)
                counts: Any = functools.partial(jnp.where, now.reward_weight > 0)
                expected = each(counts, expected, without_reward)
            value, q = now.back_up(problem.backup, reward, expected)
            return schedule.ratio[jnp.maximum(time - 1, 0)] * value, q.table

        def in_layer(layer: Any, reward: Table, later: Array) -> tuple[Array, Table]:
            return back_up(layer, self.time[layer.states], reward, later)

        def everywhere(later: Array) -> tuple[Array, Table]:
            return back_up(problem.world.expectation, self.time, problem.reward, later)

        last = jnp.zeros_like(problem.reward[0])
        if (layers := problem.world.expectation.layers) is not None:
            q = layers.induct(in_layer, problem.reward, last)
        else:
            last = lax.fori_loop(0, self.depth - 1, lambda _, later: everywhere(later)[0], last)
            q = everywhere(last)[1]
        now = self._rescaled(problem, schedule, SolvedQ(ActionValues(q), self.time))
        return record(now._replace(time=None)), Status.success(problem.dtype)

    def _planner(self, problem: PlanningBatch) -> None:
        """Return None, since the compiled kernels have one discount for all the states."""

    def padded(self) -> Self:
        """Return the solver unchanged, since added states would have no time."""
        return self

    def memory(self, agent: Agent) -> float:
        return self._table_memory(1)

    def work(self) -> float:
        sweeps = self.depth if self.world.expectation.layers is None else 1
        return self.world.allowed.size * sweeps
