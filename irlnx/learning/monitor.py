"""Watching a run: its learning curve, and the faults that stop it."""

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
from irlnx.learning.rounds import Report
from irlnx.learning.spaces import FLOAT, Spaces, Step
from irlnx.learning.targets import choose
from irlnx.pytree import member

COLUMNS = ("steps", "episodes", "length", "score", "predicted", "validation")
"""Those of a learning curve. Only a run that is validated has the last."""

_SLACK = 100
"""A critic has diverged when it predicts this many times more than the rewards could give."""

LONG = 10_000
"""Rewards that stand for an episode with no end."""


class Log(NamedTuple):
    """What has been seen so far."""

    curve: Any
    """[points, seeds, COLUMNS]."""
    recent: Any
    """Reward, ended, first and predicted, [longest, seeds, envs]: episodes still under way."""
    extremes: Any
    """The least reward, the greatest, and the nearest to zero. NaN before there are any."""
    finished: Any
    """Whether an episode has ever been over, rather than cut short."""

    @classmethod
    def start(cls, setup: Setup, seeds: int, envs: int, validated: bool) -> Self:
        """Nothing."""
        shape, channels = (setup.spaces.longest, seeds, envs), setup.aggregator._for_each_channel
        reward, *others = (np.zeros(shape, x) for x in (FLOAT, bool, bool, FLOAT))
        curve = np.zeros((0, seeds, len(COLUMNS) - (not validated)))
        return cls(
            curve, (channels(reward), *others), channels(np.full(3, np.nan, FLOAT)), np.False_
        )

    def after(self, setup: Setup, report: Report, steps: int) -> Self:
        """With the reports of some rounds, which bring the count of steps to `steps`."""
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
    """The least of the finite rewards, the greatest, and the nearest to zero."""
    seen = np.concatenate([x[np.isfinite(x)] for x in rewards])
    seen = seen if seen.size else np.zeros(1, FLOAT)
    return np.array([seen.min(), seen.max(), seen[np.abs(seen).argmin()]])


@jax.jit
def _tally(
    aggregator: Aggregator, reward: Any, ended: Array, first: Array, predicted: Array, old: Array
) -> Array:
    """The count, lengths, scores and predictions of episodes that end from step `old` on."""
    nothing = aggregation.start(aggregator, FLOAT)

    def back(later: Any, now: Any) -> tuple[Any, None]:
        (statistic, end, totals), (time, reward, ended, first, predicted) = later, now
        statistic = aggregation.update(aggregator, None, reward, choose(ended, nothing, statistic))
        end = jnp.where(ended, time, end)
        row = jnp.array(
            [1, end - time + 1, aggregation.post(aggregator, statistic), predicted], FLOAT
        )
        return (statistic, end, totals + jnp.where(first & (end >= old), row, 0)), None

    def one(*columns: Any) -> Array:
        begin = nothing, jnp.int32(-1), jnp.zeros(4, FLOAT)
        times = jnp.arange(len(ended), dtype=jnp.int32)
        return lax.scan(back, begin, (times, *columns), reverse=True)[0][2]

    return jax.vmap(jax.vmap(one, 1), 1)(reward, ended, first, predicted).sum(1).T


def long_runs(aggregator: Aggregator, extremes: Any, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The statistic's greatest sizes [length, entries], and its scores [runs, length].

    The runs repeat each of the extremes in turn, and the last alternates the least and greatest.
    """
    runs = member(extremes, np.array([[0, 0], [1, 1], [2, 2], [0, 1]])[:, np.arange(length) % 2])
    return jax.device_get(_long_runs(aggregator, runs))


@compiled
def _long_runs(aggregator: Aggregator, runs: Any) -> tuple[Array, Array]:
    def step(later: Any, reward: Any) -> tuple[Any, tuple[Array, Array]]:
        statistic = aggregation.update(aggregator, None, reward, later)
        size = jnp.abs(ravel_pytree(statistic)[0])
        return statistic, (size, aggregation.post(aggregator, statistic))

    nothing = aggregation.start(aggregator, FLOAT)
    sizes, scores = jax.vmap(lambda rewards: lax.scan(step, nothing, rewards)[1])(runs)
    return jnp.nanmax(sizes, 0), scores


def reach(setup: Setup, extremes: Any) -> np.ndarray:
    """The sizes [steps, entries] that the statistic takes on ever longer runs of these rewards."""
    return long_runs(setup.aggregator, extremes, setup.spaces.horizon or LONG)[0]


def check_learnable(setup: Setup) -> None:
    """Refuse an aggregator whose statistic cannot be averaged over samples."""
    if batch := setup.aggregator.batch_shape:
        raise InputError(f"train takes one aggregator, not a batch {batch}; pick one.")
    if np.isinf(reach(setup, setup.aggregator._for_each_channel(np.full(3, 0.5, FLOAT)))[0]).any():
        raise InputError(
            f"The statistic of {setup.aggregator!r} is infinite after one reward, so it cannot be "
            "learnt from samples. Start it from a finite number, as TopK's fill= does."
        )


def check_step(spaces: Spaces, step: Step, place: str) -> None:
    """Refuse a step in which the environment gave a number that is not finite."""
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


def check_rounds(setup: Setup, report: Report, log: Log, learnt: Any, steps: np.ndarray) -> None:
    """Stop at the first fault in some rounds, each of which ends at one of `steps`."""
    extremes = jax.tree.map(extremes_of, log.extremes, report.reward)
    possible = reach(setup, extremes).max(0)
    # An untrained network's outputs are of order 1, however small the rewards.
    wild = ~(report.largest <= _SLACK * np.fmax(possible, 1))
    suspect = report.suspect
    numbers = jax.tree.leaves(
        (suspect.before.observation, suspect.reward, suspect.after.observation)
    )
    faulty = np.any([~np.isfinite(x).reshape(*wild.shape[:2], -1).all(-1) for x in numbers], 0)
    if (failed := faulty | wild.any(-1)).any():
        turn, seed = np.argwhere(failed)[0]
        step, place = member(suspect, (turn, seed)), f"for seed {seed} by step {steps[turn]:,}"
        if faulty[turn, seed] and np.isfinite(step.action).all():
            check_step(setup.spaces, step, place)
        entry = wild[turn, seed].argmax()
        size, seen = report.largest[turn, seed, entry], np.array(jax.tree.leaves(extremes))
        raise _diverged(
            f"{place}: entry {entry} of its statistic reached {size:.3g}, where rewards from "
            f"{seen.min():.3g} to {seen.max():.3g} give at most {possible[entry]:.3g}"
        )
    if _has_nan(learnt):
        raise _diverged(f"by step {steps[-1]:,}: some weights are NaN")


@jax.jit
def _has_nan(tree: Any) -> Array:
    return jnp.array([jnp.isnan(x).any() for x in jax.tree.leaves(tree)]).any()


def _diverged(how: str) -> ConvergenceError:
    return ConvergenceError(
        f"The critic diverged {how}. Lower the learning rate; and if episodes need not end, "
        "discount the rewards or set a horizon."
    )
