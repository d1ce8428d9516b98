"""Keeping the policy that did best in another environment."""

from typing import Any

import jax
import numpy as np

from irlnx.learning.checkpoints import Run
from irlnx.learning.trained import Trained
from irlnx.pytree import where

_EPISODES = 10

_KEY = 1_946_203_587
"""The seed of validation episodes. It is unusual so that a user's test episodes are other ones."""


def validated(run: Run, trained: Trained, env: Any) -> Run:
    """The run, with a score in `env` at its latest point, and each seed's best policy so far."""
    scores = trained.episodes(_KEY, _EPISODES, env=env).scores().mean(1)
    curve = run.log.curve.copy()
    record = np.fmax.reduce(curve[:-1, :, -1], initial=np.nan)
    better = (scores > record) | np.isnan(record)
    curve[-1, :, -1] = scores
    best = where(better, *jax.device_get((run.learnt.policy, run.best)))
    return run._replace(log=run.log._replace(curve=curve), best=best)
