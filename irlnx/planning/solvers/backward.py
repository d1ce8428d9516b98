"""Backward induction over time."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from irlnx.agent import Agent
from irlnx.kernels.backups import greedy, scaled
from irlnx.kernels.discounted import induction
from irlnx.kernels.discounted.schedule import Schedule
from irlnx.kernels.discounted.stationary import stationary_value
from irlnx.kernels.discounted.undiscounted import vanishing_discount
from irlnx.kernels.native.recursions import Planner, ResolutePlan
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Status
from irlnx.planning.solvers.discounted import (
    NEWTON_WORK,
    DiscountSolver,
    PlanningBatch,
    Record,
    SolvedQ,
    geometric_sum,
    newton_memory,
)
from irlnx.planning.solvers.offsets import OffsetSolver
from irlnx.pytree import static

_WIDE_BATCH = 8
"""The fewest members of a batch that fill a CPU's vector in the JAX kernels."""


class BackwardInduction(DiscountSolver):
    """The solver that finds the optimal plan of the self at time 0 by backward induction.

    With no time axis it gives that plan's first Q, on which a naive agent acts at every step. Under
    exponential discounting every stance follows the whole plan. A geometric tail is a fixed point.

    Attributes:
        has_horizon: Whether every episode ends after `times` decisions.
    """

    has_horizon: bool = static()

    def _solve(self, problem: PlanningBatch, record: Record) -> tuple[Any, Status]:
        """Compute the plan's Q by backward induction, and return `record` of it, and the status.

        The induction starts from zero, or from the fixed point of any geometric tail. With a time
        axis, the results of `record` are stacked over time. Without one, only time 0 is recorded.
        """
        times = self.times or 1
        arguments = problem.world, problem.backup, problem.reward
        end = self._steps_taken(problem)
        schedule = problem.schedule(problem.discount, end)
        last = jnp.zeros_like(problem.reward[0])
        status = Status.success(problem.dtype)
        levels = jnp.zeros_like(schedule.ratio)
        beyond = jnp.zeros((), problem.dtype)
        if self.lookahead.has_tail:
            solve: Any = functools.partial(problem.each_member, stationary_value)
            solve = vanishing_discount(solve) if self.lookahead.undiscounted else solve
            rate = problem.discount_at(problem.discount, "tail_rate", end)
            last, level, status = solve(problem.backup, problem.reward, rate)
            levels = level * lax.cumprod(schedule.ratio, reverse=True)
            beyond = geometric_sum(rate)
        if problem.common is not None:
            levels += problem.common * schedule.annuities(beyond)

        def at_time(q: ActionValues, time: Array) -> Any:
            return record(self._rescaled(problem, schedule, SolvedQ(q, time, levels[time])))

        def at_start(q: ActionValues, _: Any = None) -> Any:
            return record(SolvedQ(q, None, levels[0]))

        if planner := self._planner(problem):
            timed = self.times is not None
            return problem.compiled_q(planner, at_time if timed else at_start, timed), status
        if self.times is None and self.world.expectation.stacks:
            # A step outside the loop would be compiled a second time.
            q = induction.resolute(*arguments, schedule, last, lambda q, _: q.table)[1][0]
            return at_start(ActionValues(q)), status
        if end > times:
            last, _ = induction.resolute(
                *arguments, schedule[times:], last, induction.record_nothing
            )
        if self.times is None:
            expectation = problem.world.expectation
            _, q = schedule[0].step(expectation, problem.backup, problem.reward, last, True)
            return at_start(q), status
        return induction.resolute(*arguments, schedule[:times], last, at_time)[1], status

    def _planner(self, problem: PlanningBatch) -> Planner | None:
        if self.iterates or not self._may_compile((problem.reward, problem.agent)):
            return None
        if self._is_quicker_in_jax(problem):
            return None
        steps = self._steps_taken(problem)
        return problem.planner(
            ResolutePlan.of(problem.schedule(problem.discount, steps)), self.times, steps
        )

    def _is_quicker_in_jax(self, problem: PlanningBatch) -> bool:
        """Tell whether XLA beats the compiled kernels, which fetch successors for each member.

        It does in a large job whose steps are bare maxima, if it need not fetch them one by one.
        A wide batch lets it move whole rows, and a world with few diagonals lets it shift them.
        """
        expectation = self.world.expectation
        is_bare = self.times is None and not problem.backup.smooth and not expectation.stacks
        return is_bare and (problem.batch.size >= _WIDE_BATCH or expectation.is_banded)

    def _steps_taken(self, problem: PlanningBatch) -> int:
        """Return the number of backward steps, leaving out those after the discount has ended."""
        return max(self.times or 1, min(self._end, problem.discount.reach or self._end))

    @property
    def _end(self) -> int:
        """The time from which the induction works back to 0, and so its number of steps."""
        times = self.times or 1
        if self.lookahead.has_tail and not self.lookahead.approximate:
            return max(times, self.steps)
        # A state met at the last time asked for still has all of its own future ahead.
        return times if self.has_horizon else times - 1 + self.steps

    def _rescaled(self, problem: PlanningBatch, schedule: Schedule, now: SolvedQ) -> SolvedQ:
        """Return `now`, one time's Q, unchanged. A subclass overrides this to change Q's units."""
        return now

    def memory(self, agent: Agent) -> float:
        return self._table_memory(1) + self.lookahead.has_tail * newton_memory(self.world.n_states)

    def work(self) -> float:
        return self.world.allowed.size * (self._end + self.lookahead.has_tail * NEWTON_WORK)


class ResoluteInduction(BackwardInduction):
    """The solver for a resolute agent, who follows at every time the plan that it made at time 0.

    Every self weighs the rewards to come by the first self's discount.
    """

    def _rescaled(self, problem: PlanningBatch, schedule: Schedule, now: SolvedQ) -> SolvedQ:
        """Convert `now`, the plan's Q at time t divided by d(t), to the Q on which the agent acts.

        It stays in those units if `agent.rescale` is set, and is otherwise multiplied by d(t). It
        is zero once the discount has fallen to zero for good.
        """
        q, level = now.q.table, now.level
        alive, unit = self._units(problem, schedule, now.time)
        if schedule.reward_weight is None:  # Once d has ended for good, nothing is left to value.
            q, level = scaled(q, alive), level * alive
        best = functools.partial(greedy, q, problem.reward)
        weight: Any = alive
        if not problem.agent.rescale:
            q, level, weight = scaled(q, unit), level * unit, alive * unit
        return SolvedQ(ActionValues(q), now.time, level, best, weight)

    def _units(self, problem: PlanningBatch, schedule: Schedule, time: Any) -> tuple[Array, Array]:
        """Return whether d(t) is positive, and the present value of a unit of Q at that time."""
        alive = problem.discount_at(problem.discount, "log_weight", time) > -jnp.inf
        return alive, jnp.where(alive, schedule.weight[time], 1)

    def _planner(self, problem: PlanningBatch) -> Planner | None:
        """Describe the plan, with the factors of `_rescaled` in each time's inverse temperature."""
        if (planner := super()._planner(problem)) is None:
            return None
        schedule = problem.schedule(problem.discount, len(planner.beta))
        alive, unit = self._units(problem, schedule, jnp.arange(len(schedule)))
        beta = planner.beta * alive if schedule.reward_weight is None else planner.beta
        return planner._with(beta=beta if problem.agent.rescale else beta * unit)


class OffsetInduction(OffsetSolver):
    """The solver for a naive or sophisticated agent under a horizon, by one backward induction."""

    def _solve(self, problem: PlanningBatch, record: Record) -> tuple[Any, Status]:
        """Compute Q at each time up to the horizon, and return `record` of each, stacked over time.

        The status that is returned with them is always success.
        """
        assert self.times is not None
        at_time = _under_horizon(problem, self.times, record)
        if planner := self._planner(problem):
            return problem.compiled_q(planner, at_time, True), Status.success(problem.dtype)
        return self._induct(problem, self.times, at_time), Status.success(problem.dtype)

    def _induct(self, problem: PlanningBatch, times: int, at_time: induction.Record) -> Any:
        """Run the JAX kernels, and return `at_time(Q, time)` stacked over the `times`."""
        stance = self.offsets.stance(problem, problem.discount)
        return induction.over_time(problem.world, stance, problem.reward, times, at_time)[1]

    def work(self) -> float:
        return self.world.allowed.size * (self.times or 1) * (1 + self.offsets.count)


class Replanning(OffsetInduction):
    """The solver for a naive agent under a horizon, who makes a whole new plan at each time.

    Its discount has no early geometric tail, so an offset for every plan at every time would be
    half wasted in the JAX kernels. The compiled kernels skip the offsets that a time cannot have.
    """

    def _induct(self, problem: PlanningBatch, times: int, at_time: induction.Record) -> Any:
        schedule = problem.schedule(problem.discount, times)
        return induction.replanning(
            problem.world, problem.backup, problem.reward, schedule, at_time
        )

    def memory(self, agent: Agent) -> float:
        return self._table_memory(self.times or 1) + (self.times or 1) ** 2

    def work(self) -> float:
        return self.world.allowed.size * (self.times or 1) ** 2 / 2


def _under_horizon(problem: PlanningBatch, times: int, record: Record) -> Callable[..., Any]:
    """Return a function of (q, time) that wraps them in a `SolvedQ` and passes that to `record`.

    If a constant was subtracted from every reward for precision, the `SolvedQ.level` restores it.
    That level is the constant's discounted sum over the steps that are left of the horizon,
    `times`.
    """
    if problem.common is None:
        return lambda q, time: record(SolvedQ(q, time))
    weights = problem.discount_at(problem.discount, "weight", jnp.arange(times))
    levels = problem.common * jnp.cumsum(weights, 0)[::-1]
    return lambda q, time: record(SolvedQ(q, time, levels[time]))
