"""Objectives that are ill-posed in a task that never ends."""

import contextlib
import math
from typing import Any

import jax
import numpy as np

from irlnx.aggregators import Aggregator
from irlnx.learning import monitor, rounds
from irlnx.learning.environment import Environment, MDPSampler
from irlnx.learning.learner import Setup
from irlnx.learning.simulators import Gymnasium
from irlnx.learning.spaces import FLOAT
from irlnx.learning.targets import terms

_COPIES, _STEPS = 4, 1000
"""The most random play before training."""

_MOST_NUMBERS = 10**7
"""The most entries of observations that it keeps."""

PROBE = "random play"


def warning_before(env: Environment | Gymnasium, setup: Setup) -> str | None:
    """What is wrong with the objective, if a little random play suggests that nothing ends."""
    aggregator, spaces = setup.aggregator, setup.spaces
    if spaces.reaches_horizon or (isinstance(env, MDPSampler) and np.any(env.mdp.terminal)):
        return None
    of_either_sign = np.array([[1, 2, 1], [-2, -1, -1]], FLOAT)
    if not any(_flaws(aggregator, aggregator._for_each_channel(x)) for x in of_either_sign):
        return None
    affordable = 1 + _MOST_NUMBERS // (_COPIES * math.prod(spaces.observation))
    with contextlib.closing(env._pool()) as pool:
        steps = rounds.random_play(pool, min(spaces.longest, _STEPS, affordable), _COPIES)
    if steps.over.any():
        return None
    extremes = jax.tree.map(monitor.extremes_of, aggregator._read(steps.reward))
    return _warning(env, aggregator, extremes, f"in {steps.over.size:,} steps of {PROBE}")


def warning_after(env: Environment | Gymnasium, setup: Setup, log: monitor.Log) -> str | None:
    """What is wrong with the objective, if nothing ended in all of training."""
    if log.finished or setup.spaces.reaches_horizon:
        return None
    return _warning(env, setup.aggregator, log.extremes, "in training")


def _warning(env: Any, aggregator: Aggregator, extremes: Any, when: str) -> str | None:
    if not (flaws := _flaws(aggregator, extremes)):
        return None
    how = "mdp.with_horizon(n)" if isinstance(env, MDPSampler) else "horizon="
    return (
        f"No episode terminated {when}, and a time limit only cuts one short. If none ever "
        f"does, {'; and '.join(flaws)}. Make the limit part of the task, with {how} in place of "
        "time_limit=."
    )


def _flaws(aggregator: Aggregator, extremes: Any) -> list[str]:
    """Each term that grows without limit, or comes to score the best and worst rewards alike."""
    found = []
    for term in terms(aggregator):
        own = term._read(extremes)
        least, greatest, _ = jax.tree.leaves(own)[0]
        sizes, scores = monitor.long_runs(term, own, monitor.LONG)
        half, spread = monitor.LONG // 2, np.ptp(scores, axis=0)
        if (sizes[-1] > 1.9 * sizes[half]).any():
            found.append(f"the statistic of {term!r} has no limit, so estimates will not settle")
        elif spread[0] > 0 and spread[-1] <= 0.9 * spread[half]:
            found.append(
                f"{term!r} is the same for every policy whose rewards lie between {least:.3g} "
                f"and {greatest:.3g}, as all so far did"
            )
    return found
