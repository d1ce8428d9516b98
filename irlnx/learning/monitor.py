"""Monitoring a training run: its learning curve, and the checks that stop it after a fault."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from irlnx.aggregators import Aggregator
from irlnx.compiling import compiled
from irlnx.errors import ConvergenceError, InputError
from irlnx.kernels.aggregated import aggregation
from irlnx.learning.learner import Setup
from irlnx.learning.rounds import RoundReport
from irlnx.learning.spaces import FLOAT, Spaces, Step
from irlnx.pytree import member, where

COLUMNS = ("steps", "episodes", "length", "score", "predicted", "validation")
"""The columns of a learning curve. Only a run with a validation environment has the last."""

_SLACK = 100
"""A critic has diverged once it predicts this many times more than the rewards seen could give."""

LONG = 10_000
"""The length of a sequence of rewards that stands in for an endless episode."""


class TrainingLog(NamedTuple):
    """The records of a training run so far: its learning curve, and what is needed to extend it."""

    curve: Any
    """The learning curve, [points, seeds, columns], whose columns are named in `COLUMNS`."""
    recent: Any
    """The latest steps, which cover every unfinished episode, as arrays [longest, seeds, envs].

    They are (reward, whether an episode ended, whether one began, the predicted score).
    """
    extremes: Any
    """The least reward seen, the greatest, and the nearest to zero. They are NaN at first."""
    finished: Any
    """Whether any episode has terminated or reached its horizon, rather than been truncated."""

    @classmethod
    def start(cls, setup: Setup, seeds: int, envs: int, validated: bool) -> Self:
        """Return the empty log of a run with `seeds` agents, each in `envs` parallel copies.

        If `validated`, the learning curve has a column for the validation score.
        """
        shape = setup.spaces.longest, seeds, envs
        channels = setup.aggregator._for_each_channel
        reward, *others = (np.zeros(shape, x) for x in (FLOAT, bool, bool, FLOAT))
        curve = np.zeros((0, seeds, len(COLUMNS) if validated else len(COLUMNS) - 1))
        extremes = channels(np.full(3, np.nan, FLOAT))
        return cls(curve, (channels(reward), *others), extremes, np.False_)

    def after(self, setup: Setup, report: RoundReport, steps: int) -> Self:
        """Return this log extended by the rounds in `report`, with one new point on the curve.

        The point has `steps`, the total so far for each seed, and the count, mean length, mean
        score and mean predicted score of the episodes that ended in those rounds.
        """
        kept, *shape = self.recent[1].shape
        new = report.reward, report.ended, report.first, report.predicted
        window = jax.tree.map(
            lambda old, x: np.concatenate([old, x.swapaxes(1, 2).reshape(-1, *shape)]),
            self.recent,
            new,
        )
        count, *totals = np.asarray(_tally(setup.aggregator, *window, kept), float)
        means = [total / np.where(count > 0, count, np.nan) for total in totals]
        point = np.stack([np.full_like(count, steps), count, *means, np.nan * count], -1)
        point = point[:, : self.curve.shape[-1]]
        return type(self)(
            np.concatenate([self.curve, point[None]]),
            member(window, np.s_[-kept:]),
            jax.tree.map(extremes_of, self.extremes, report.reward),
            self.finished | report.over.any(),
        )


def extremes_of(*rewards: np.ndarray) -> np.ndarray:
    """Return [least, greatest, nearest to zero] of the finite entries of all the `rewards` arrays.

    If no entry is finite, all three are 0.
    """
    seen = np.concatenate([x[np.isfinite(x)] for x in rewards])
    seen = seen if seen.size else np.zeros(1, FLOAT)
    return np.array([seen.min(), seen.max(), seen[np.abs(seen).argmin()]])


@jax.jit
def _tally(
    aggregator: Aggregator, reward: Any, ended: Array, first: Array, predicted: Array, old: Array
) -> Array:
    """Sum up the episodes that end at row `old` or later of a window of steps [T, seeds, envs].

    Args:
        aggregator: Scores each episode.
        reward: Each step's reward.
        ended: Whether each step is the last of its episode.
        first: Whether each step is the first of its episode.
        predicted: The score that the critic predicted at each step.
        old: The number of leading rows that an earlier call has covered.

    Returns:
        An array [4, seeds]: the number of episodes, and the sums of their lengths, of their scores,
        and of the scores predicted at their first steps.
    """
    nothing = aggregation.start(aggregator, FLOAT)

    def back(later: Any, now: Any) -> tuple[Any, None]:
        """Fold one earlier step into its episode, and add the totals if it is the first."""
        statistic, end, totals = later
        time, reward, ended, first, predicted = now
        statistic = aggregation.update(aggregator, None, reward, where(ended, nothing, statistic))
        end = jnp.where(ended, time, end)
        score = aggregation.post(aggregator, statistic)
        row = jnp.array([1, end - time + 1, score, predicted], FLOAT)
        return (statistic, end, totals + jnp.where(first & (end >= old), row, 0)), None

    def one(*columns: Any) -> Array:
        """Return the four totals [4] over the steps of one copy of the environment."""
        begin = nothing, jnp.int32(-1), jnp.zeros(4, FLOAT)
        times = jnp.arange(len(ended), dtype=jnp.int32)
        return lax.scan(back, begin, (times, *columns), reverse=True)[0][2]

    return jax.vmap(jax.vmap(one, 1), 1)(reward, ended, first, predicted).sum(1).T


def long_runs(aggregator: Aggregator, extremes: Any, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Fold `aggregator` over four artificial sequences of `length` rewards, to see how it grows.

    `extremes` is [least, greatest, nearest to zero] of the rewards. Three sequences each repeat one
    of these, and the fourth alternates the least and the greatest. The *statistic* is the
    aggregator's running summary of a sequence, such as its count and sum.

    Returns:
        After each number of rewards: the greatest absolute value over the sequences of each entry
        of the statistic, [length, entries]; and each sequence's score, [4, length].
    """
    runs = member(extremes, np.array([[0, 0], [1, 1], [2, 2], [0, 1]])[:, np.arange(length) % 2])
    return jax.device_get(_long_runs(aggregator, runs))


@compiled
def _long_runs(aggregator: Aggregator, runs: Any) -> tuple[Array, Array]:
    """Fold `aggregator` over each reward sequence in `runs` [n, length], keeping every stage.

    Its running summary of a sequence is a vector, such as the count and the sum. Return the
    greatest absolute value over the sequences of each entry of that summary, [length, entries], and
    the scores [n, length].
    """

    def step(later: Any, reward: Any) -> tuple[Any, tuple[Array, Array]]:
        """Fold `reward` into the summary `later`, and output its absolute values and its score."""
        statistic = aggregation.update(aggregator, None, reward, later)
        size = jnp.abs(ravel_pytree(statistic)[0])
        return statistic, (size, aggregation.post(aggregator, statistic))

    nothing = aggregation.start(aggregator, FLOAT)
    sizes, scores = jax.vmap(lambda rewards: lax.scan(step, nothing, rewards)[1])(runs)
    return jnp.nanmax(sizes, 0), scores


def _statistic_sizes(setup: Setup, extremes: Any) -> np.ndarray:
    """Estimate how large the aggregator's summary of 1, 2, ..., T rewards can get, as [T, entries].

    The summary, or statistic, has entries such as a count and a sum. Their absolute values are
    taken on sequences built from `extremes`, the [least, greatest, nearest to zero] of the rewards.
    T is the environment's horizon, or 10,000 if it has none.
    """
    return long_runs(setup.aggregator, extremes, setup.spaces.horizon or LONG)[0]


def check_learnable(setup: Setup) -> None:
    """Raise InputError if the objective `setup.aggregator` cannot be learnt from samples.

    That is so if it is a batch of aggregators, or if its summary of a single reward has an infinite
    entry, since learners average such summaries.
    """
    if batch := setup.aggregator.batch_shape:
        raise InputError(f"train takes one aggregator, not a batch {batch}; pick one.")
    rewards = setup.aggregator._for_each_channel(np.full(3, 0.5, FLOAT))
    if np.isinf(_statistic_sizes(setup, rewards)[0]).any():
        raise InputError(
            f"The statistic of {setup.aggregator!r} is infinite after one reward, so it cannot be "
            "learnt from samples. Start it from a finite number, as TopK's fill= does."
        )


def check_step(spaces: Spaces, step: Step, place: str) -> None:
    """Raise InputError if the reward or an observation of one transition is not finite.

    `place` is a phrase for the message, such as "for seed 0". `spaces` converts the step's action
    to the environment's units.
    """
    given = {
        "observation": step.before.observation,
        "reward": step.reward,
        "next observation": step.after.observation,
    }
    for name, value in given.items():
        if not np.isfinite(jax.tree.leaves(value)).all():
            raise InputError(
                f"The environment's {name} is {str(value).replace('nan', 'NaN')} {place}, at step "
                f"{step.before.time} of an episode, with observation {step.before.observation} and "
                f"action {spaces.played(step.action)}. Make it finite there."
            )


def check_rounds(
    setup: Setup, report: RoundReport, log: TrainingLog, learnt: Any, steps: np.ndarray
) -> None:
    """Raise an error for the first fault in some rounds of training, if there was one.

    Args:
        setup: The objective, the learner and the spaces.
        report: What happened in the rounds, with leading axes [rounds, seeds].
        log: The run's records from before these rounds.
        learnt: The learner's state after them.
        steps: [rounds], each seed's total number of steps after each round, for messages.

    Raises:
        InputError: The environment gave a reward or an observation that is not finite.
        ConvergenceError: The critic predicted far more than the rewards could give, or some weights
            are NaN.
    """
    extremes = jax.tree.map(extremes_of, log.extremes, report.reward)
    possible = _statistic_sizes(setup, extremes).max(0)
    # An untrained network's outputs are of order 1, however small the rewards.
    wild = ~(report.largest <= _SLACK * np.fmax(possible, 1))
    suspect = report.suspect
    given = suspect.before.observation, suspect.reward, suspect.after.observation
    numbers = jax.tree.leaves(given)
    faulty = np.any([~np.isfinite(x).reshape(*wild.shape[:2], -1).all(-1) for x in numbers], 0)
    if (failed := faulty | wild.any(-1)).any():
        turn, seed = np.argwhere(failed)[0]
        step = member(suspect, (turn, seed))
        place = f"for seed {seed} by step {steps[turn]:,}"
        if faulty[turn, seed] and np.isfinite(step.action).all():
            check_step(setup.spaces, step, place)
        entry = wild[turn, seed].argmax()
        size = report.largest[turn, seed, entry]
        seen = np.array(jax.tree.leaves(extremes))
        raise _diverged(
            f"{place}: entry {entry} of its statistic reached {size:.3g}, where rewards from "
            f"{seen.min():.3g} to {seen.max():.3g} give at most {possible[entry]:.3g}"
        )
    if _has_nan(learnt):
        raise _diverged(f"by step {steps[-1]:,}: some weights are NaN")


@jax.jit
def _has_nan(tree: Any) -> Array:
    """Return whether any entry of any leaf of `tree` is NaN, as a scalar array."""
    return jnp.array([jnp.isnan(x).any() for x in jax.tree.leaves(tree)]).any()


def _diverged(how: str) -> ConvergenceError:
    """Return, without raising it, the error for a diverged critic. `how` says when and how."""
    return ConvergenceError(
        f"The critic diverged {how}. Lower the learning rate; and if episodes need not end, "
        "discount the rewards or set a horizon."
    )
