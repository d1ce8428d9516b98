"""Warnings about objectives that are ill-posed in a task whose episodes never terminate.

For example, an undiscounted sum of endless rewards has no limit.
"""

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

_COPIES = 4
"""How many copies of the environment take random actions before training, to see if any ends."""

_STEPS = 1000
"""The most random steps that each copy takes."""

_MOST_NUMBERS = 10**7
"""About the most observation entries that the random steps may hold in memory."""

PROBE = "random play"
"""How a warning refers to the random steps before training. Callers filter warnings by this text.
"""


def warning_before(env: Environment | Gymnasium, setup: Setup) -> str | None:
    """Check before training whether the objective is ill-posed because episodes never terminate.

    Unless `env` is known to have a horizon or a terminal state, it is played briefly with random
    actions. Return the text of a warning if no episode terminates and `setup.aggregator` is
    ill-posed on endless rewards like the ones seen. Otherwise return None.
    """
    aggregator = setup.aggregator
    spaces = setup.spaces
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


def warning_after(
    env: Environment | Gymnasium, setup: Setup, log: monitor.TrainingLog
) -> str | None:
    """Check after training whether the objective was ill-posed because episodes never terminated.

    Return the text of a warning if `log` shows that no episode terminated, and `setup.aggregator`
    is ill-posed on endless rewards like the ones seen in training. Otherwise return None.
    """
    if log.finished or setup.spaces.reaches_horizon:
        return None
    return _warning(env, setup.aggregator, log.extremes, "in training")


def _warning(env: Any, aggregator: Aggregator, extremes: Any, when: str) -> str | None:
    """Return a warning that `aggregator` is ill-posed on endless episodes, or None if it is not.

    Args:
        env: The environment, whose type decides how the warning says to set a horizon.
        aggregator: The objective.
        extremes: The least reward seen, the greatest, and the nearest to zero.
        when: A phrase that says when no episode terminated, such as "in training".
    """
    if not (flaws := _flaws(aggregator, extremes)):
        return None
    how = "mdp.with_horizon(n)" if isinstance(env, MDPSampler) else "horizon="
    return (
        f"No episode terminated {when}, and a time limit only cuts one short. If none ever "
        f"does, {'; and '.join(flaws)}. Make the limit part of the task, with {how} in place of "
        "time_limit=."
    )


def _flaws(aggregator: Aggregator, extremes: Any) -> list[str]:
    """Return a phrase for each term of `aggregator` that is ill-posed if rewards never end.

    A term, such as a sum or a max, is ill-posed if its running summary of the rewards grows without
    limit, or if its scores of good and bad sequences draw together as they lengthen. The sequences
    are built from `extremes`: the least reward, the greatest, and the nearest to zero.
    """
    found = []
    for term in terms(aggregator):
        own = term._read(extremes)
        least, greatest, _ = jax.tree.leaves(own)[0]
        sizes, scores = monitor.long_runs(term, own, monitor.LONG)
        half = monitor.LONG // 2
        spread = np.ptp(scores, axis=0)
        if (sizes[-1] > 1.9 * sizes[half]).any():
            found.append(f"the statistic of {term!r} has no limit, so estimates will not settle")
        elif spread[0] > 0 and spread[-1] <= 0.9 * spread[half]:
            found.append(
                f"{term!r} is the same for every policy whose rewards lie between {least:.3g} "
                f"and {greatest:.3g}, as all so far did"
            )
    return found
