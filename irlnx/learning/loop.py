"""The training loop."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from irlnx import memory
from irlnx.aggregators import Aggregator
from irlnx.discounts import Discount
from irlnx.errors import ConvergenceError, ConvergenceWarning, InputError, check_count
from irlnx.learning import monitor, rounds
from irlnx.learning.checkpoints import Checkpoint, Run
from irlnx.learning.environment import Environment, MDPSampler, Pool
from irlnx.learning.learner import Clock, Learner, Setup
from irlnx.learning.simulators import Gymnasium
from irlnx.learning.spaces import FLOAT
from irlnx.learning.targets import as_aggregator
from irlnx.learning.trained import Trained, pool_of, seed_keys
from irlnx.progress import Progress
from irlnx.pytree import cast

_POINTS = 50
"""Points on a learning curve. The compiled loop returns at each, to be checked and saved."""

_MOST_STEPS = 2**22
"""Steps of all seeds between two points, so that their rewards take little memory."""


def train(
    key: Array | int,
    env: Environment | Gymnasium,
    aggregator: Aggregator | Discount,
    learner: Learner,
    steps: int,
    *,
    seeds: int = 1,
    checkpoint: str | Path | None = None,
    progress: bool | None = None,
) -> Trained:
    """Train an agent for each seed to maximise the score of the rewards still to come.

    Args:
        key: A JAX random key, or a seed.
        env: An `MDPSampler`, a `Gymnasium`, or any other `Environment`.
        aggregator: The objective: an aggregator or a discount.
        learner: `QLearning()`, `PPO()` or `TD3()`, with its settings.
        steps: Steps in the environment for each seed. They are rounded up to whole rounds, the
            same number for each point of the curve.
        seeds: How many agents learn side by side, independently.
        checkpoint: A file to save the run in. If it exists the run resumes from it, and a larger
            `steps` takes it further.
        progress: True to report from the start, False for never, and None once the run is long.

    Raises:
        InputError: The environment gave a reward or an observation that is not finite.
        ConvergenceError: The critic diverged. Either way the checkpoint holds the last good state.

    >>> from irlnx import aggregators, envs, learning
    >>> grid = envs.aggregation_grid()
    >>> env = MDPSampler(grid.mdp, grid.reward)
    >>> trained = train(0, env, aggregators.Mean(), learning.QLearning(), steps=50_000)
    >>> print(trained.episodes(0, 1).scores())
    [[0.4]]
    """
    steps, seeds = check_count("steps", steps), check_count("seeds", seeds, most=10**5)
    pool, setup = prepare(env, aggregator, learner)
    remedy = "Lower seeds, or the learner's envs, rollout, batch, memory or hidden."
    memory.require(4.0 * seeds * learner._numbers(pool.spaces), f"Training {seeds:,} seeds", remedy)
    keys = seed_keys(key, seeds)
    saved = Checkpoint(checkpoint, _identity(env, setup, keys))
    log = monitor.Log.start(setup, seeds, learner.envs)
    first, places, later = rounds.branch(keys, 0, (3,)).swapaxes(0, 1)
    copies = (
        pool.start(rounds.branch(places, 0, (learner.envs,))) if isinstance(pool, Pool) else None
    )
    run = saved.resume(Run(np.int64(0), rounds.start(setup, first), copies, log))
    with contextlib.closing(pool), Progress(progress) as show:
        try:
            for run in _runs(pool, setup, run, places, later, steps):  # noqa: B020
                saved.keep(run)
                show(_status(run, steps))
        except (InputError, ConvergenceError) as error:
            if checkpoint is None:
                raise
            done = run.rounds * learner.envs * learner.rollout
            raise type(error)(f"{error} {checkpoint} holds the run as of step {done:,}.") from None
        finally:
            saved.flush()
    if monitor.is_unbounded(setup, run.log):
        warnings.warn(
            f"No episode terminated, so the statistic of {aggregator!r} has no limit and the "
            "estimates will not settle. Discount the rewards, or set a horizon.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return Trained(env, aggregator, learner, setup, run.learnt, run.log.curve)


def prepare(env: Any, aggregator: Any, learner: Any) -> tuple[Any, Setup]:
    """The pool and the setup, if the three suit each other."""
    if not isinstance(learner, Learner):
        raise InputError(f"The learner must be QLearning(), PPO() or TD3(), not {learner!r}.")
    pool = pool_of(env)
    learner._check(pool.spaces)
    depth = env.mdp.depth if isinstance(env, MDPSampler) else None
    objective = as_aggregator(aggregator, env.horizon or depth)
    objective._check_averageable()
    setup = Setup(cast(objective, FLOAT), learner, pool.spaces)
    monitor.check_learnable(setup)
    return pool, setup


def _runs(
    pool: Any, setup: Setup, run: Run, places: Array, keys: Array, steps: int
) -> Iterator[Run]:
    """The run at each later point of its curve, once it has passed its checks."""
    size = setup.learner.envs * setup.learner.rollout
    needed = -(-steps // size)
    stride = min(-(-needed // _POINTS), max(_MOST_STEPS // (size * len(keys)), 1))
    done, learnt, copies, log = run
    if copies is None and done < needed:
        copies = pool.start(rounds.branch(places, int(done), (setup.learner.envs,)))
        log = log._replace(recent=jax.tree.map(np.zeros_like, log.recent))
    starts = range(done, needed, stride)
    for start in starts:
        turns = np.arange(start, start + stride)
        clocks = Clock(turns.astype(np.int32), (turns / (starts[-1] + stride)).astype(FLOAT))
        (learnt, copies), report = rounds.advance(pool, setup, (learnt, copies), keys, clocks)
        report, counts = jax.device_get(report), (turns + 1) * size
        monitor.check_rounds(setup, report, log, learnt, counts)
        log = log.after(setup, report, counts[-1])
        yield Run(turns[-1] + 1, learnt, None if run.copies is None else copies, log)


def _identity(env: Environment | Gymnasium, setup: Setup, keys: Array) -> dict[str, str]:
    """What a checkpoint must share with this run. A score tells aggregators of one name apart."""
    rewards = setup.aggregator._for_each_channel(np.array([1, -2, 4, 3], FLOAT))
    probe = float(setup.aggregator(rewards))
    return {
        "environment": env._identity(),
        "shape": repr(setup.spaces),
        "aggregator": f"{setup.aggregator!r}, which scores {probe:.3g} on [1, -2, 4, 3]",
        "learner": repr(setup.learner),
        "number of seeds": str(len(keys)),
        "key": str(np.asarray(keys)[0].tolist()),
    }


def _status(run: Run, steps: int) -> str:
    point = dict(zip(monitor.COLUMNS, run.log.curve[-1].T, strict=True))
    scores = point["score"][point["episodes"] > 0]
    score = f", score {scores.mean():.4g}" if scores.size else ""
    return f"Training: {min(point['steps'][0], steps):,.0f} of {steps:,} steps{score}"
