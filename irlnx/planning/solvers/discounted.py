"""What the solvers for agents with a discount share."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from irlnx.agent import Agent
from irlnx.discounts import Discount, refuse_channels
from irlnx.kernels.actions import Table, each, highest, map_actions, mean, split, stack
from irlnx.kernels.backups import Backup, finite, greedy
from irlnx.kernels.discounted import induction
from irlnx.kernels.discounted.evaluation import geometric_value, policy_value
from irlnx.kernels.discounted.schedule import Schedule
from irlnx.kernels.discounted.undiscounted import vanishing_discount
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.fixed_points import MAX_FACTORISED, fixed_point, relative
from irlnx.kernels.native import calls
from irlnx.kernels.native.recursions import Planner, Recursion
from irlnx.kernels.operators.equivalents import Stakes
from irlnx.kernels.operators.storage import widen
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Cause, Status, iterated
from irlnx.parameters import Range
from irlnx.planning.arguments import Reward, expected_reward
from irlnx.planning.batching import Batch
from irlnx.planning.lookahead import Lookahead
from irlnx.planning.solvers.base import Observe, QAtTime, Solver, all_finite, member_statuses
from irlnx.pytree import cast, static
from irlnx.worlds import TransitionReward

_KRYLOV_VECTORS = 60

_STATE_MULTIPLE = 8
"""A dense world is padded to a multiple of this many states."""

NEWTON_WORK = 64
"""About how many backups a fixed point costs in a small world."""


def as_discounting(agent: Agent) -> Agent:
    """Return the agent with `Exponential(gamma)` in place of `Sum(gamma)`; any other, unchanged.

    A resolute agent with a `Sum` acts on present value, so the result has `rescale=False`.
    """
    discount = agent.discount._as_discount()
    if discount is None or discount is agent.discount:
        return agent
    return agent._with(discount=discount, rescale=False)


class PlanningBatch:
    """A batch of rewards and discounting agents in one world, laid out with the batch axis last.

    It is built inside `jit`, for one solve.

    Attributes:
        common: What was taken from every reward of each member, if the problem is `centred`.
    """

    common: Float[Array, "*B"] | None = None

    def __init__(self, solver: "DiscountSolver", reward: Reward, agent: Agent) -> None:
        """Lay out the reward and the agent's parameters for the kernels, and build the backup.

        The world is the solver's, bound to any attitude to risk. The backup is smoothed if the
        solver has a temperature.
        """
        agent = as_discounting(agent)
        paid = agent.discount._read(reward)
        reward = expected_reward(paid)
        self.world: Dynamics = solver.world
        self.batch = Batch.of(reward, agent)
        self.dtype = reward.dtype
        self.agent = cast(agent, self.dtype)
        self.discount: Any = self.agent.discount
        self.beta = self.batch.last(self.agent.beta, 0)
        self.lapse = None if agent.lapse is None else self.batch.last(self.agent.lapse, 0)
        self.reward = self.table(reward)
        self._world = solver.world
        self._stakes = self._at_stake(paid)
        self.world = solver.world.facing(self._stakes)
        self.backup: Backup = solver.backup(self.beta, box=solver.box)
        if solver.temperature is not None:
            smooth = self.backup.smoothed_or_exact if solver.exact_at_zero else self.backup.smoothed
            self.backup = smooth(self.batch.last(jnp.asarray(solver.temperature, self.dtype), 0))

    def _at_stake(self, paid: Reward) -> Stakes | None:
        """Return the agent's attitude to risk with the reward `paid`, for a certainty equivalent.

        The batch axis is last in both. The result is None if the agent has no attitude to risk.
        """
        if (risk := self.agent.risk) is None:
            return None
        risk = risk._with_params({k: self.batch.last(x, 0) for k, x in risk.params.items()})
        if not isinstance(paid, TransitionReward):
            return Stakes(risk, self.reward, None)
        return Stakes(risk, self.reward, self.batch.last(paid.values.astype(self.dtype), 1))

    def with_reward(self, reward: Float[Array, "A S *B"]) -> "PlanningBatch":
        """Return this problem with another reward. Any risk must be translation invariant."""
        other = copy.copy(self)
        other.reward = self.world.mask(self.world.table(reward))
        return other

    def centred(self) -> "PlanningBatch":
        """Return a copy with a constant, `common`, subtracted from every reward, for precision.

        Where no episode can end, a constant in the reward changes no choice. But summed over many
        steps it would swamp the differences between actions in float32. A solver adds its worth
        back as a `SolvedQ.level`. Nothing is subtracted in float64, if a state is terminal, or if
        the attitude to risk is not translation invariant.
        """
        if self.dtype == jnp.float64 or not self.world.expectation.translation_invariant:
            return self
        best = lax.stop_gradient(highest(self.reward))
        other = copy.copy(self)
        other.common = jnp.where(self.world.closed, jnp.clip(0, best.min(0), best.max(0)), 0)
        other.reward = each(lambda x: x - other.common, self.reward)
        return other

    def each_member(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(world, *arguments)` for each member, with the batch axis last.

        It serves kernels that take one member at a time. `arguments` have the batch axis last too.
        """
        return self.batch.map(
            lambda stakes, *own: function(self._world.facing(stakes), *own),
            self._stakes,
            *arguments,
        )

    def planner(
        self, recursion: Recursion, times: int | None, steps: int, by_layers: bool = False
    ) -> Planner:
        """Describe the agents to the compiled kernels. The arguments are those of `Planner.of`."""
        return Planner.of(recursion, self.backup, self.beta, self.lapse, times, steps, by_layers)

    def compiled_q(self, planner: Planner, record: induction.Record, timed: bool) -> Any:
        """Return `record(Q, time)`, with Q from the compiled kernels.

        If Q is `timed`, the results are stacked over time. Otherwise the time is 0.
        """
        solve = functools.partial(calls.q_values, self.world)
        q = self.batch.map(solve, stack(self.reward), planner)

        def at_time(q: Array, time: Any) -> Any:
            return record(ActionValues(self.world.table(q)), time)

        return jax.vmap(at_time)(q, jnp.arange(len(q))) if timed else at_time(q[0], 0)

    def table(self, array: Float[Array, "*batch S A"]) -> Table:
        """Rearrange an array [..., S, A], such as a reward, as an [S, B] array for each action.

        Entries are set to 0 in terminal states, and to -inf where an action is not allowed.
        """
        array = jnp.broadcast_to(array, self.batch.shape + array.shape[-2:])
        if self.world.expectation.stacks:
            table = self.batch.last(array, 2)
        else:
            table = map_actions(functools.partial(self.batch.last, ndim=1), split(array, -1))
        ended = widen(self.world.terminal, 1 + len(self.batch.axis))
        return self.world.mask(each(lambda x: jnp.where(ended, 0, x), table))

    def plus_bonus(self, values: Float[Array, "S *B"], bonus: Float[Array, " S"]) -> Array:
        """Return `values` plus `bonus` for every member, except in terminal states."""
        bonus = jnp.where(self.world.terminal, 0, bonus.astype(self.dtype))
        return values + widen(bonus, values.ndim)

    def discount_at(self, discount: Discount, method: str, times: Any) -> Float[Array, "..."]:
        """Return the discount's `method`, such as `"weight"`, at `times`, with the batch last."""
        times = jnp.asarray(times, self.dtype)
        values = discount._over_batch(lambda one: getattr(one, method)(times))
        return self.batch.last(values.astype(self.dtype), times.ndim)

    def schedule(self, discount: Discount, length: int) -> Schedule:
        """Tabulate the discount's d(t) and d(t + 1) / d(t) for t from 0 to `length` - 1."""
        tables = discount._over_batch(functools.partial(_tabulate, length=length, dtype=self.dtype))
        return Schedule(*jax.tree.map(lambda x: self.batch.last(x.astype(self.dtype), 1), tables))


def _tabulate(discount: Discount, length: int, dtype: Any) -> tuple[Any, ...]:
    """Return d(t), d(t + 1) / d(t) and the reward's weight, for t from 0 to `length` - 1.

    They are the fields of a `Schedule`, for a discount with no batch axes. The third is None unless
    d may be zero and then positive again, in which case it is 0 where d(t) = 0 and 1 elsewhere.
    """
    times = jnp.arange(length, dtype=dtype)
    weight = discount.weight(times)
    if not discount.may_revive:
        return weight, discount.ratio(times), None
    # Values are divided by d(t) where that is positive, and by nothing where it is zero.
    log = discount.log_weight(jnp.arange(length + 1, dtype=dtype))
    alive = log > -jnp.inf
    ratio = jnp.exp(jnp.diff(jnp.where(alive, log, 0)))
    if discount.reach is None:
        more = lax.cummax(alive.astype(dtype), reverse=True)[1:] > 0
    else:
        more = times + 1 < discount.reach
    return weight, jnp.where(more, ratio, 0), jnp.where(alive[:-1], 1, weight)


class SolvedQ(NamedTuple):
    """Q at one time, as `_solve` hands it over. `solve` turns it into a `QAtTime`.

    Attributes:
        q: Q, less `level`.
        time: The time, or None if Q has no time axis.
        level: A constant common to all states and actions. In a world that never ends it grows as
            1 / (1 - gamma), and added to `q` it would round away the differences between actions.
        greedy: The best actions, if they are not simply those with the highest `q`.
        reward_weight: As in `QAtTime`.
    """

    q: ActionValues
    time: Array | None = None
    level: Array | float = 0.0
    greedy: Callable[[], Table] | None = None
    reward_weight: Array | float = 1.0


Record = Callable[[SolvedQ], Any]


class DiscountSolver(Solver):
    """The base class of the solvers that compute Q for an agent with a discount.

    A subclass defines `_solve`.

    Attributes:
        lookahead: How the agent's discount is summed.
        believed: How the discount that a partially naive agent ascribes to later selves is summed.
    """

    lookahead: Lookahead = static()
    believed: Lookahead | None = static()

    def _solve(self, problem: PlanningBatch, record: Record) -> tuple[Any, Status]:
        """Compute Q, and return the callback `record`'s result for it, and the status.

        `record` gets each time's Q as a `SolvedQ`. Its results are stacked if Q has a time axis.
        """
        raise NotImplementedError

    def _planner(self, problem: PlanningBatch) -> Planner | None:
        """Describe this solve to the compiled kernels, or return None if they do not cover it."""
        return None

    def compiled_log_likelihood(
        self, counts: Float[Array, "*T A S"], reward: Reward, agent: Agent
    ) -> tuple[Float[Array, "*B"], Status] | None:
        if self.iterates or not self._may_compile((reward, agent)):
            return None
        problem = PlanningBatch(self, reward, agent).centred()
        if (planner := self._planner(problem)) is None:
            return None
        score = functools.partial(calls.log_likelihood, problem.world, counts=counts)
        total = problem.batch.map(score, stack(problem.reward), planner)
        return total, self.final_status(problem, Status.success(problem.dtype), ~jnp.isnan(total))

    def solve(self, reward: Reward, agent: Agent, observe: Observe) -> tuple[Any, Status]:
        """Compute the agent's Q, and return the callback `observe`'s result and the status.

        The results are stacked over time if Q has a time axis. A member of the batch fails if its
        sum diverges or its Q is not finite. If the look-ahead is approximate, a second solve with a
        shorter one checks that Q has settled.
        """
        problem = PlanningBatch(self, reward, agent).centred()
        approximate = any(lookahead.approximate for lookahead, _ in self._discounts(problem.agent))

        def record(now: SolvedQ) -> tuple[Any, Array, Table]:
            q = each(lambda x: x + now.level, now.q.table)
            best = now.greedy or functools.partial(greedy, now.q.table, problem.reward)
            shown = QAtTime(now.q, problem.beta, problem.lapse, now.time, lambda: q, best)
            observed = observe(shown._replace(reward_weight=now.reward_weight, box=self.box))
            return observed, all_finite(q, self.world.allowed), q if approximate else None

        (observed, valid, q), status = self._solve(problem, record)
        if approximate:
            believed = self.believed and self.believed.shortened()
            shorter = self._with(lookahead=self.lookahead.shortened(), believed=believed)
            (_, _, shorter_q), _ = shorter._solve(problem, record)
            status = status.then(_truncation(problem.batch, stack(q), stack(shorter_q)))
        return observed, self.final_status(problem, status, valid)

    def evaluate(
        self,
        reward: Reward,
        agent: Agent,
        policy: Float[Array, "T S A"],
        bonus: Float[Array, "T S"] | None = None,
    ) -> tuple[Float[Array, "S *B"], Status]:
        """Return the sum of d(t) * E[r_t] under `policy`, from each state, and the status.

        The last row of `policy` is played from then on. If given, `bonus[t, s]` is added to the
        reward at time t in state s, and its last row likewise holds from then on.
        """
        problem = PlanningBatch(self, reward, agent)
        world = problem.world
        policy = jnp.where(world.terminal, 0, jnp.swapaxes(policy.astype(problem.dtype), 1, 2))
        at = functools.partial(problem.discount_at, problem.discount)

        def play(time: Any) -> tuple[Table, Array]:
            time = jnp.minimum(time, len(policy) - 1)
            now = world.table(widen(policy[time], 2 + len(problem.batch.axis)))
            payoff = mean(now, each(finite, problem.reward))
            return now, payoff if bonus is None else problem.plus_bonus(payoff, bonus[time])

        def forever(world: Dynamics, payoff: Array, rate: Array) -> tuple[Array, Status]:
            value, level = geometric_value(world, world.table(policy[-1]), payoff, rate)
            return value + level, Status.success(problem.dtype)

        def value_within(lookahead: Lookahead) -> tuple[Array, Status]:
            steps = lookahead.steps
            last = jnp.zeros_like(problem.reward[0])
            status = Status.success(problem.dtype)
            if lookahead.has_tail:
                steps = max(steps, len(policy))
                tail: Any = functools.partial(problem.each_member, forever)
                tail = vanishing_discount(tail) if lookahead.undiscounted else tail
                last, status = tail(play(steps)[1], at("tail_rate", steps))
                last = at("weight", steps) * last
            return policy_value(world, play, at("weight", jnp.arange(steps)), last), status

        value, status = value_within(self.lookahead)
        if self.lookahead.approximate:
            status = _truncation(problem.batch, value, value_within(self.lookahead.shortened())[0])
        return value, self.final_status(problem, status, jnp.isfinite(value))

    def invert(self, problem: PlanningBatch, q: Table) -> tuple[Table, Status]:
        """Return the reward under which the agent's Q is `q`, with no time axis, and the status.

        This default takes a batch of one, and runs Newton's method from the answer for an
        exponential agent. The status fails with `Cause.NO_INVERSE` if the reward found does not
        reproduce `q`.
        """
        real = self.world.allowed & ~self.world.terminal
        wanted = finite(stack(q))

        def image(reward: Array) -> Array:
            found = finite(stack(self._q_given(problem.with_reward(reward), q)))
            return jnp.where(real, reward + wanted - found, 0)

        value = problem.backup.value(ActionValues(q))
        later = problem.world.expectation.expect(
            problem.discount_at(problem.discount, "weight", 1) * value
        )
        reward = fixed_point(image, jnp.where(real, wanted - stack(later), 0), abs(wanted).max())
        found, status = self._solve(
            problem.with_reward(reward), lambda now: stack(now.q.table) + now.level
        )
        error = relative(finite(found) - wanted, abs(wanted) + abs(reward))
        same = error <= math.sqrt(jnp.finfo(problem.dtype).eps)
        return self.world.table(reward), status.requiring(same, Cause.NO_INVERSE)

    def _q_given(self, problem: PlanningBatch, q: Table) -> Table:
        """Compute the agent's Q, given that its later selves act on `q`.

        A subclass may use that to hold their policy fixed, so that Q is continuous in the reward,
        which Newton's method needs. By default `q` is ignored, and the problem is solved as usual.
        """
        return self._solve(problem, lambda now: each(lambda x: x + now.level, now.q.table))[0]

    def final_status(self, problem: PlanningBatch, status: Status, valid: Array) -> Status:
        """Return `status` for each member of the batch, with two further checks that can fail it.

        The cause is `DIVERGES` if the discount has no finite sum and episodes need not end. It is
        `OVERFLOW` if the mask `valid`, of the finite results, has a false entry.
        """
        first = Status.success(problem.dtype)
        for lookahead, discount in self._discounts(problem.agent):
            if lookahead.endless:
                summable = problem.batch.last(jnp.asarray(discount.summable), 0)
                has_goal = self.world.terminal.any() & lookahead.undiscounted
                first = first.requiring(summable | has_goal, Cause.DIVERGES)
        return member_statuses(problem.batch, first.then(status), valid, Cause.OVERFLOW)

    def _discounts(self, agent: Any) -> list[tuple[Lookahead, Discount]]:
        """Return a list of (look-ahead, discount) pairs, the first for the agent's own discount.

        A partially naive agent has a second pair, for the discount that it ascribes to later
        selves.
        """
        own = [(self.lookahead, agent.discount)]
        return own if self.believed is None else [*own, (self.believed, agent._believed)]

    @property
    def steps(self) -> int:
        return self.lookahead.steps

    def _table_memory(self, values_per_state: int) -> float:
        """Estimate how many floats a solve holds, if each state carries `values_per_state`."""
        times = self.times or 1
        n_actions, n_states = self.world.allowed.shape
        each_state = (times + values_per_state * self.world.expectation.width) * (n_actions + 1)
        return 2.0 * each_state * n_states + 4 * (times + self.steps)

    @property
    def exact_at_zero(self) -> bool:
        # Only in a small job is computing both backups cheaper than compiling twice.
        return self.world.expectation.stacks and not self.iterates

    def padded(self) -> Self:
        """Return the solver with terminal states added up to a multiple of 8, to share its code.

        Nothing is added to a sparse world, or if the solver iterates to a fixed point.
        """
        if self.iterates:  # A fixed point is found in another way if no state is terminal.
            return self
        n_states = -(-self.world.n_states // _STATE_MULTIPLE) * _STATE_MULTIPLE
        return self._with(world=self.world.padded(n_states))

    @property
    def iterates(self) -> bool:
        """Whether the solver iterates to a fixed point, as it does for a geometric tail."""
        return any(x is not None and x.has_tail for x in (self.lookahead, self.believed))

    def reward_used(self, reward: Reward) -> Reward:
        """Return the reward's expectation [..., S, A], or the whole reward if that is not enough.

        It is not enough where the expectation over next states is nonlinear, as under risk. Raise
        InputError for a reward with named channels.
        """
        refuse_channels(reward)
        return expected_reward(reward) if self.world.expectation.linear else reward

    def ranges(self, agent: Agent, margin: float) -> dict[str, Range]:
        """Return the valid range of each of the agent's parameters, by name.

        If episodes need not end, a discount's ranges are narrowed to `margin` inside the values for
        which it has a finite sum.
        """
        ranges = agent._ranges()
        discounts = self._discounts(as_discounting(agent))
        for prefix, (lookahead, discount) in zip(("", "belief_"), discounts, strict=False):
            if lookahead.endless:
                ranges |= {prefix + k: x for k, x in discount._summable_ranges(margin).items()}
        return ranges


def geometric_sum(rate: Array) -> Array:
    """Return 1 + rate + rate^2 + ..., or 1 where that diverges."""
    return 1 / jnp.where(rate < 1, 1 - rate, 1)


def newton_memory(unknowns: int) -> int:
    """Estimate how many floats one Newton step holds, for a system with this many unknowns."""
    return unknowns * (3 * unknowns if unknowns <= MAX_FACTORISED else _KRYLOV_VECTORS)


def _truncation(batch: Batch, values: Array, shorter: Array) -> Status:
    """Return a status that fails if cutting a discounted sum short has changed its `values`.

    `shorter` holds the same `values`, computed with a quarter fewer steps. A member of the batch
    fails if their relative difference is above the square root of machine epsilon.
    """
    values, shorter = lax.stop_gradient((finite(values), finite(shorter)))
    moved = batch.map(relative, values - shorter, values)
    limit = math.sqrt(jnp.finfo(values.dtype).eps)
    return iterated(moved, jnp.zeros((), jnp.int32), limit, Cause.TRUNCATED)
