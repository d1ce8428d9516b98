"""Keeping the policy that scored best in a validation environment."""

from typing import Any

import jax
import numpy as np

from irlnx.learning.checkpoints import RunState
from irlnx.learning.trained import Trained
from irlnx.pytree import where

_EPISODES = 10
"""The number of episodes in each validation."""


_KEY = 1_946_203_587
"""The random seed of validation. It is unusual, so that a user's test episodes differ from these.
"""


def record_validation(run: RunState, trained: Trained, env: Any) -> RunState:
    """Score the latest policy in the validation environment `env`, and return `run` updated.

    `trained` holds the latest policy of `run`. Each seed's mean score is written at the last point
    of the learning curve, and a seed that beat all its earlier scores gets the policy as its
    `best`.
    """
    scores = trained.episodes(_KEY, _EPISODES, env=env).scores().mean(1)
    curve = run.log.curve.copy()
    record = np.fmax.reduce(curve[:-1, :, -1], initial=np.nan)
    better = (scores > record) | np.isnan(record)
    curve[-1, :, -1] = scores
    best = where(better, *jax.device_get((run.learnt.policy, run.best)))
    return run._replace(log=run.log._replace(curve=curve), best=best)
