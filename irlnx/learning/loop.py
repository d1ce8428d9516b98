"""The training loop."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from irlnx import memory
from irlnx.aggregators import Aggregator
from irlnx.discounts import Discount
from irlnx.errors import ConvergenceError, ConvergenceWarning, InputError, check_count
from irlnx.learning import endless, fallback, monitor, rounds
from irlnx.learning.checkpoints import Checkpoint, Fallback, RunState
from irlnx.learning.environment import Environment, JaxPool, MDPSampler
from irlnx.learning.fingerprints import fingerprint
from irlnx.learning.keys import branch, seed_keys
from irlnx.learning.learner import Clock, Learner, Setup
from irlnx.learning.simulators import Gymnasium
from irlnx.learning.spaces import FLOAT
from irlnx.learning.tabular import QLearning
from irlnx.learning.targets import as_aggregator
from irlnx.learning.trained import Trained, pool_of, setup_in
from irlnx.learning.validation import record_validation
from irlnx.progress import Progress
from irlnx.pytree import cast

_POINTS = 50
"""The usual number of points on a learning curve. At each, the run is checked and may be saved."""

_MOST_STEPS = 2**22
"""The most steps, over all seeds, between two points of the curve. It bounds their memory."""

_LATER_SETTINGS = r", (final_learning_rate=0\.0|n_steps=1|pessimism=1\.0|weight_decay=0\.0)(?=[,)])"
"""Matches, in a learner's repr, the settings that a checkpoint's description of it omits.

Checkpoints from before a setting existed ran with the value here, so they still match.
"""


def train(
    key: Array | int,
    env: Environment | Gymnasium,
    aggregator: Aggregator | Discount,
    learner: Learner,
    steps: int,
    *,
    seeds: int = 1,
    validation: Environment | Gymnasium | None = None,
    keep_best: bool = True,
    checkpoint: str | Path | None = None,
    progress: bool | None = None,
) -> Trained:
    """Train independent agents to maximise an aggregator's score of the rewards still to come.

    Args:
        key: A JAX random key, or an integer seed.
        env: An `MDPSampler`, a `Gymnasium`, or any other `Environment`.
        aggregator: The objective: an aggregator or a discount.
        learner: `QLearning()`, `PPO()` or `TD3()`, with its settings.
        steps: The number of environment steps for each agent. It is rounded up, so that every point
            of the learning curve covers the same whole number of rounds.
        seeds: How many agents learn side by side, independently.
        validation: An environment with the same observations and actions, such as a later period.
            The policy is scored there at each point of the learning curve, and each agent keeps the
            policy that scored best.
        keep_best: False returns each agent's last policy. Otherwise, with no `validation`, PPO and
            TD3 score their policy in `env` as they go, and return an earlier policy if it is
            clearly better than the last.
        checkpoint: A file to save the run in. If the file exists the run resumes from it, and a
            larger `steps` takes the run further.
        progress: True to report progress from the start, False never to report it, and None to
            report it once the run has taken long.

    Returns:
        The agents and their learning curves.

    Raises:
        InputError: The environment gave a reward or an observation that is not finite.
        ConvergenceError: The critic diverged. After either error the checkpoint holds the last good
            state.

    >>> from irlnx import aggregators, envs, learning
    >>> grid = envs.aggregation_grid()
    >>> env = MDPSampler(grid.mdp, grid.reward)
    >>> trained = train(0, env, aggregators.Mean(), learning.QLearning(), steps=50_000)
    >>> print(trained.episodes(0, 1).scores())
    [[0.4]]
    """
    steps = check_count("steps", steps)
    seeds = check_count("seeds", seeds, most=10**5)
    pool, setup = prepare(env, aggregator, learner)
    saved = Checkpoint(checkpoint)
    defaults = saved.defaults(_defaults(env, setup.aggregator, learner))
    learner = dataclasses.replace(learner, **defaults)
    setup = setup._with(learner=learner)
    tabular = isinstance(learner, QLearning)
    if validation is not None:
        if tabular:
            raise InputError("QLearning converges on its own MDP's values, so drop validation=.")
        setup_in(setup, pool_of(validation).spaces)
    remedy = "Lower seeds, or the learner's envs, rollout, batch, memory or hidden."
    memory.require(4.0 * seeds * learner._numbers(pool.spaces), f"Training {seeds:,} seeds", remedy)
    keys = seed_keys(key, seeds)
    log = monitor.TrainingLog.start(setup, seeds, learner.envs, validation is not None)
    start_keys, env_keys, round_keys = branch(keys, 0, (3,)).swapaxes(0, 1)
    copies = pool.start(_copy_keys(setup, env_keys, 0)) if isinstance(pool, JaxPool) else None
    learnt = rounds.start(setup, start_keys)
    run = RunState(np.int64(0), learnt, copies, log)
    if validation is not None:
        run = run._replace(best=learnt.policy)
    elif not tabular:
        run = run._replace(fallback=Fallback(learnt.policy, np.full(seeds, -np.inf, FLOAT)))
    if checkpoint is not None:
        used = {"environment": env, "validation": validation}
        fingerprints = {name: fingerprint(x) for name, x in used.items() if x is not None}
        run = saved.resume(run, _identity(env, setup, keys, validation), fingerprints, defaults)
    if setup.paired:  # A run that was saved with no pairs goes on without.
        setup = setup._with(paired=np.array_equal(run.copies.key[:, ::2], run.copies.key[:, 1::2]))

    def trained(run: RunState) -> Trained:
        """Return the agents that have the latest policy and the learning curve of `run`."""
        visits = run.learnt.visits if tabular else None
        return Trained(env, aggregator, learner, setup, run.learnt.policy, visits, run.log.curve)

    def finish(run: RunState) -> RunState:
        """Score the latest policy of `run` if best policies are kept, and record the result."""
        if validation is not None:
            return record_validation(run, trained(run), validation)
        return fallback.update_fallback(run, trained(run)) if keep_best and not tabular else run

    if run.rounds == 0 and (warning := endless.warning_before(env, setup)):
        warnings.warn(warning, ConvergenceWarning, stacklevel=2)
    with contextlib.closing(pool), Progress(progress) as show:
        try:
            for run in _runs(pool, setup, run, env_keys, round_keys, steps, finish):  # noqa: B020
                saved.keep(run)
                show(_status(run, steps))
        except (InputError, ConvergenceError) as error:
            if checkpoint is None or not run.rounds:
                raise
            done = run.rounds * learner.envs * learner.rollout
            raise type(error)(
                f"{error} {checkpoint} holds the run as of step {done:,}, which steps={done} "
                "loads. A run with other settings needs another file."
            ) from None
        finally:
            saved.flush()
    if warning := endless.warning_after(env, setup, run.log):
        warnings.warn(warning, ConvergenceWarning, stacklevel=2)
    last = trained(run)
    if tabular or not keep_best:
        return last
    policy = fallback.final_policy(last, run.fallback) if validation is None else run.best
    return dataclasses.replace(last, _policy=policy)


def prepare(env: Any, aggregator: Any, learner: Any) -> tuple[Any, Setup]:
    """Check that an environment, an objective and a learner suit each other, or raise InputError.

    Return the pool that steps copies of `env`, and the run's `Setup`, in which a discount has been
    converted to an aggregator.
    """
    if not isinstance(learner, Learner):
        raise InputError(f"The learner must be QLearning(), PPO() or TD3(), not {learner!r}.")
    pool = pool_of(env)
    learner._check(pool.spaces)
    depth = env.mdp.depth if isinstance(env, MDPSampler) else None
    objective = as_aggregator(aggregator, env.horizon or depth)
    objective._check_averageable()
    paired = env._exogenous and learner._compares_pairs
    setup = Setup(cast(objective, FLOAT), learner, pool.spaces, paired and learner.envs % 2 == 0)
    monitor.check_learnable(setup)
    return pool, setup


def _defaults(env: Any, aggregator: Aggregator, learner: Learner) -> dict[str, Any]:
    """Return a default suited to the task for each setting that `learner` leaves as None."""
    chosen = learner._defaults(aggregator, env._exogenous)
    return {name: value for name, value in chosen.items() if getattr(learner, name) is None}


def _copy_keys(setup: Setup, env_keys: Array, done: int) -> Array:
    """Return raw random keys [seeds, envs, 2] to reset each agent's parallel environments with.

    They depend on each agent's key in `env_keys`, and on `done`, the number of training rounds so
    far. If `setup.paired`, environments 2i and 2i + 1 get the same key.
    """
    keys = branch(env_keys, done, (setup.learner.envs,))
    return keys[:, ::2].repeat(2, 1) if setup.paired else keys


def _runs(
    pool: Any,
    setup: Setup,
    run: RunState,
    env_keys: Array,
    keys: Array,
    steps: int,
    finish: Callable[[RunState], RunState],
) -> Iterator[RunState]:
    """Continue training from `run`, and yield its state after each new point of the learning curve.

    Args:
        pool: Steps the copies of the environment.
        setup: The objective, the learner and the spaces.
        run: The state to start from.
        env_keys: Each seed's raw key for starting copies, used if `run` holds none.
        keys: Each seed's raw key for acting and learning.
        steps: The total number of environment steps that each seed should reach.
        finish: Applied to each state before it is yielded, for example to validate its policy.

    Raises:
        InputError: The environment gave a number that is not finite.
        ConvergenceError: The critic diverged.
    """
    size = setup.learner.envs * setup.learner.rollout
    needed = -(-steps // size)
    stride = min(-(-needed // _POINTS), max(_MOST_STEPS // (size * len(keys)), 1))
    done, learnt, copies, log = run.rounds, run.learnt, run.copies, run.log
    if copies is None and done < needed:
        copies = pool.start(_copy_keys(setup, env_keys, int(done)))
        log = log._replace(recent=jax.tree.map(np.zeros_like, log.recent))
    starts = range(done, needed, stride)
    for start in starts:
        turns = np.arange(start, start + stride)
        clocks = Clock(turns.astype(np.int32), (turns / (starts[-1] + stride)).astype(FLOAT))
        (learnt, copies), report = rounds.advance(pool, setup, (learnt, copies), keys, clocks)
        report = jax.device_get(report)
        counts = (turns + 1) * size
        monitor.check_rounds(setup, report, log, learnt, counts)
        log = log.after(setup, report, counts[-1])
        kept = None if run.copies is None else copies
        run = finish(run._replace(rounds=turns[-1] + 1, learnt=learnt, copies=kept, log=log))
        log = run.log
        yield run


def _identity(env: Any, setup: Setup, keys: Array, validation: Any) -> dict[str, Any]:
    """Return the descriptions, by name, that a checkpoint must match for this run to resume it.

    They cover the environments, the spaces, the objective, the learner and the seeds' `keys`. The
    objective's includes its score of fixed rewards, to tell apart two aggregators with one repr.
    """
    rewards = setup.aggregator._for_each_channel(np.array([1, -2, 4, 3], FLOAT))
    probe = float(setup.aggregator(rewards))
    return {
        "environment": env._identity(),
        "validation": validation and f"{validation._identity()}, {pool_of(validation).spaces}",
        "shape": repr(setup.spaces),
        "aggregator": f"{setup.aggregator!r}, which scores {probe:.3g} on [1, -2, 4, 3]",
        "learner": re.sub(_LATER_SETTINGS, "", repr(setup.learner)),
        "number of seeds": str(len(keys)),
        "key": str(np.asarray(keys)[0].tolist()),
    }


def _status(run: RunState, steps: int) -> str:
    """Return a line of progress: the steps done out of `steps`, and the latest mean score."""
    point = dict(zip(monitor.COLUMNS, run.log.curve[-1].T, strict=False))
    scores = point["score"][point["episodes"] > 0]
    score = f", score {scores.mean():.4g}" if scores.size else ""
    return f"Training: {min(point['steps'][0], steps):,.0f} of {steps:,} steps{score}"
