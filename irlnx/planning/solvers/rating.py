"""Solvers for a rater, who chooses among segments of behaviour as an agent does among actions.

Each choice among segments is one column of Q, each segment on offer is one action, and Q is that
segment's score. So a likelihood of choices serves for preferences too.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer
from scipy import sparse

from irlnx.agent import Agent
from irlnx.data import Preferences
from irlnx.discounts import Exponential
from irlnx.kernels.actions import each, stack
from irlnx.kernels.aggregated import aggregation
from irlnx.kernels.backups import Soft, finite
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.operators.storage import take, widen
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Cause, Status
from irlnx.parameters import Range
from irlnx.planning.arguments import Reward, expected_reward
from irlnx.planning.batching import Batch
from irlnx.planning.segments import Segments
from irlnx.planning.solvers.base import (
    Observe,
    QAtTime,
    Solver,
    member_statuses,
    no_greedy,
)
from irlnx.planning.solvers.one_step import Ended
from irlnx.pytree import AnyArray, cast, each_channel, static
from irlnx.worlds import TransitionReward


class Rating(Solver):
    """The base class of the solvers whose Q is the score of K segments in each of M choices.

    A subclass defines `_scores`.
    """

    def _scores(self, reward: Reward, agent: Agent, batch: Batch) -> tuple[Array, Status]:
        """Return the score [K, M, *#B] of every segment on offer, and the status."""
        raise NotImplementedError

    def solve(self, reward: Reward, agent: Agent, observe: Observe) -> tuple[Any, Status]:
        """Score the segments, and return what `observe` makes of the scores, and the status."""
        batch = Batch.of(reward, agent)
        agent = cast(agent, expected_reward(reward).dtype)
        scores, status = self._scores(reward, agent, batch)
        scores = jnp.broadcast_to(scores, self.allowed.shape + batch.axis)
        q = jnp.where(widen(self.allowed, scores.ndim), scores, -jnp.inf)
        beta = batch.last(agent.beta, 0)
        lapse = None if agent.lapse is None else batch.last(agent.lapse, 0)
        now = QAtTime(ActionValues(q), beta, lapse, None, lambda: q, no_greedy)
        return observe(now), member_statuses(batch, status, ~jnp.isnan(q), Cause.NOT_A_NUMBER)

    @property
    def varies_in_time(self) -> bool:
        """True, since a reward counts by its place in its segment."""
        return True

    @property
    def narrows(self) -> bool:
        return True

    @property
    def suits_minibatches(self) -> bool:
        return True

    @property
    def steps(self) -> int:
        return 1

    def for_small_job(self) -> Self:
        """Return the solver unchanged, since it has no form that compiles faster."""
        return self

    def indices(self, demos: Any) -> tuple[np.ndarray, ...]:
        """Return the place and the stage of each observation in some `Preferences`."""
        stage, place = demos._chosen
        return place, stage

    def counts(self, demos: Any) -> Float[np.ndarray, "K M"]:
        """Return how much of each choice went to each segment, with any sampling weights."""
        found = np.zeros(self.allowed.shape)
        found[self.indices(demos)] = demos._weights()
        return found

    def placed_counts(self, demos: Any, dtype: Any) -> Float[AnyArray, "K M"]:
        """Return `counts` in `dtype`."""
        return self.counts(demos).astype(dtype)


class KnownScores(Rating):
    """The solver that is given the scores [..., M, K] in place of a reward.

    A linear reward under a known discount needs no more, once the features are summed.
    """

    def _scores(self, reward: Reward, agent: Agent, batch: Batch) -> tuple[Array, Status]:
        scores = expected_reward(reward)
        return batch.last(scores, 2), Status.success(scores.dtype)

    def narrowed(self, columns: Integer[AnyArray, " n"]) -> tuple[Self, Any]:
        return self._with(world=self.world.in_states(columns)), columns

    @property
    def separable(self) -> bool:
        return True

    def smooth(self, agent: Agent) -> bool:
        return True

    def memory(self, agent: Agent) -> float:
        return 4 * self.allowed.size

    def work(self) -> float:
        return self.allowed.size


class OfSegments(Rating):
    """The base class of the solvers that score a segment from a number for each of its steps.

    Attributes:
        segments: The distinct segments that were shown.
        options: Which of them each place in each choice has. An empty place has the first.
    """

    segments: Segments
    options: Integer[AnyArray, "K M"]

    def _totals(self, criterion: Any, steps: Any, agent: Agent, batch: Batch) -> Array:
        """Return the score [K, M, *B] that a `criterion` gives to `steps` [T, n, *#B]."""
        ranges = criterion._ranges()
        params = {name: batch.last(x, ranges[name].ndim) for name, x in criterion.params.items()}
        lengths = self.segments.length
        width = None
        if self.temperature is not None and criterion._sharp:
            width = batch.last(self.temperature / agent.beta, 0).astype(agent.beta.dtype)

        def of_member(steps: Any, params: dict[str, Array], width: Array | None) -> Array:
            own = criterion._with_params(params)
            if own._weighs_delays:
                times = jnp.arange(len(steps), dtype=steps.dtype)[:, None]
                return jnp.sum(own.weight(times) * jnp.where(times < lengths, steps, 0), 0)
            fold = jax.vmap(aggregation.fold, (None, 1, 0, None))
            return aggregation.bounded(fold(own, steps, lengths, width))

        return take(batch.map(of_member, steps, params, width), self.options)

    def narrowed(self, columns: Integer[AnyArray, " n"]) -> tuple[Self, Any]:
        shown = self.options[:, columns]
        numbered = np.arange(shown.size, dtype=np.int32).reshape(shown.shape)
        segments = self.segments.only(shown.ravel())
        world = self.world.in_states(columns)
        return self._with(world=world, segments=segments, options=numbered), None

    def memory(self, agent: Agent) -> float:
        return 4 * (self.segments.column.size + self.allowed.size)

    def work(self) -> float:
        return self.segments.column.size + self.allowed.size


class ByReturn(OfSegments):
    """The solver for a rater who applies a discount or an aggregator to a segment's rewards.

    Attributes:
        n_states: How many states the reward has.
    """

    n_states: int = static()

    @classmethod
    def of(cls, mdp: Any, prefs: Preferences, by_transition: bool) -> Self:
        """Return the solver for these preferences, whose reward may be `by_transition`."""
        used, world, options = _laid_out(prefs)
        segments = Segments.of_rewards(mdp, prefs.segments, used, by_transition)
        return cls(world, Soft, None, segments, options, mdp.n_states)

    def _scores(self, reward: Reward, agent: Agent, batch: Batch) -> tuple[Array, Status]:
        segments = self.segments

        def paid(channel: Any) -> Array:
            table = batch.last(expected_reward(channel), 2)
            found = take(table.reshape(-1, *table.shape[2:]), segments.positions(self.n_states))
            if segments.shares is not None:
                return jnp.sum(widen(segments.shares.astype(found.dtype), found.ndim) * found, 0)
            if segments.transition is None or not isinstance(channel, TransitionReward):
                return found
            own = take(batch.last(channel.values, 1), jnp.maximum(segments.transition, 0))
            return jnp.where(widen(segments.transition >= 0, own.ndim), own, found)

        steps = each_channel(paid, agent.discount._read(reward))
        totals = self._totals(agent.discount, steps, agent, batch)
        return totals, Status.success(totals.dtype)

    def summed(self, agent: Agent, features: np.ndarray) -> tuple[KnownScores, np.ndarray] | None:
        """Sum each segment's features [S, A, F] under a discount that will not change.

        Return a solver and the features [M, K, F] that give it the same scores, or None if the
        agent's aggregator is no discount.
        """
        discount = agent.discount._as_discount()
        if discount is None:
            return None
        segments = self.segments
        times = np.arange(len(segments.column))
        is_real = (times < segments.length[:, None]).ravel()
        weights = np.tile(np.asarray(discount(times), np.float64), len(segments.length))[is_real]
        pairs = (segments.column.astype(np.int64) * features.shape[1] + segments.action).T
        pairs = pairs.reshape(len(is_real), -1)[is_real]
        if segments.shares is not None:
            weights = (
                weights[:, None] * segments.shares.T.reshape(len(is_real), -1)[is_real]
            ).ravel()
        firsts = np.concatenate([[0], np.cumsum(segments.length)]) * pairs.shape[1]
        flat = np.asarray(features).reshape(-1, features.shape[-1])
        visits = sparse.csr_array((weights, pairs.ravel(), firsts), (len(firsts) - 1, len(flat)))
        return KnownScores(self.world, Soft, None), (visits @ flat)[self.options.T]

    def narrowed(self, columns: Integer[AnyArray, " n"]) -> tuple[Self, Any]:
        solver, _ = super().narrowed(columns)
        segments = solver.segments
        count = segments.column.size
        if segments.transition is not None or count >= self.n_states:
            return solver, None
        numbered = np.arange(count, dtype=np.int32).reshape(segments.column.shape)
        renumbered = solver._with(segments=segments._with(column=numbered), n_states=count)
        return renumbered, segments.column.ravel()

    @property
    def separable(self) -> bool:
        return True

    def smooth(self, agent: Agent) -> bool:
        return not agent.discount._sharp

    def reward_used(self, reward: Reward) -> Reward:
        if self.segments.transition is None:
            return each_channel(expected_reward, reward)
        return reward


class ByRegret(OfSegments):
    """The solver for a rater who prefers the segment with less regret (Knox et al. 2024).

    The rater plans as the agent would. A step's regret is V - Q, and a segment's score is minus the
    sum of those, under the agent's discount if it has one.

    Attributes:
        planner: The solver for Q at the segments' decisions.
    """

    planner: Solver

    @classmethod
    def of(cls, planner: Solver, prefs: Preferences) -> Self:
        """Return the solver for these preferences, given one for Q at their segments' decisions."""
        used, world, options = _laid_out(prefs)
        *time, action, column = planner.indices(prefs.segments)
        if time:  # The times are laid end to end.
            column = time[0].astype(np.int64) * planner.allowed.shape[-1] + column
        segments = Segments.of(prefs.segments._episode_of, used, column, action)
        return cls(world, planner.backup, None, segments, options, planner)

    def _scores(self, reward: Reward, agent: Agent, batch: Batch) -> tuple[Array, Status]:
        def advantages(now: QAtTime) -> Array:
            backup = self.backup(now.beta, box=self.planner.box)
            if self.temperature is not None:
                backup = backup.smoothed(self.temperature.astype(now.beta.dtype))
            value = now.value(backup)
            return stack(each(lambda q: finite(q) - value, now.q.table))

        table, status = self.planner.solve(reward, agent, advantages)
        if self.planner.times is not None:
            table = jnp.moveaxis(table, 0, 1).reshape(table.shape[1], -1, *table.shape[3:])
        flat = table.reshape(-1, *table.shape[2:])
        steps = take(flat, self.segments.positions(table.shape[1]))
        discount = agent.discount._as_discount() or cast(Exponential(1.0), flat.dtype)
        return self._totals(discount, steps, agent, batch), status

    def with_dynamics_of(self, other: Any) -> Self:
        return self._with(planner=self.planner.with_dynamics_of(other.planner))

    @property
    def regression(self) -> Any:
        return self.planner.regression

    def with_regression(self, regression: Any) -> Self:
        return self._with(planner=self.planner.with_regression(regression))

    def smooth(self, agent: Agent) -> bool:
        return self.planner.smooth(agent) and self.backup.smooth

    def smoothed(self, temperature: AnyArray) -> Self:
        return self._with(planner=self.planner.smoothed(temperature), temperature=temperature)

    def for_small_job(self) -> Self:
        """Return this solver with its planner in the form that compiles fastest."""
        return self._with(planner=self.planner.for_small_job())

    def reward_used(self, reward: Reward) -> Reward:
        return self.planner.reward_used(reward)

    def ranges(self, agent: Agent, margin: float) -> dict[str, Range]:
        return self.planner.ranges(agent, margin)

    @property
    def iterates(self) -> bool:
        return self.planner.iterates

    @property
    def steps(self) -> int:
        return self.planner.steps

    def memory(self, agent: Agent) -> float:
        return self.planner.memory(agent) + super().memory(agent)

    def work(self) -> float:
        return self.planner.work() + super().work()


def _laid_out(prefs: Preferences) -> tuple[np.ndarray, Dynamics, np.ndarray]:
    """Return a mask of the segments that were shown, a solver's `world`, and its `options`."""
    options = prefs._stages.options
    used = np.bincount(options[options >= 0], minlength=len(prefs.segments._labels())) > 0
    numbers = np.where(options >= 0, np.cumsum(used, dtype=np.int32)[options] - 1, 0)
    return used, Dynamics.of(options >= 0, Ended(True)), np.ascontiguousarray(numbers.T)
