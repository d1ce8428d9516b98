"""Returning to an earlier policy, if training ends with a policy that is clearly worse.

A *trial* scores each seed's policy on a few episodes of the training environment, played without
exploration.
"""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from irlnx.kernels.aggregated import aggregation
from irlnx.learning.checkpoints import Fallback, RunState
from irlnx.learning.simulators import Gymnasium, NoMoreCopies
from irlnx.learning.spaces import FLOAT
from irlnx.learning.targets import average
from irlnx.learning.trained import Trained
from irlnx.pytree import where

_EPISODES = 10
"""The number of episodes in one trial of a policy."""

_KEY = 1_380_517_249
"""The random seed of the trials. It is unusual, so that a user's test episodes differ from them."""

_SHARE = 0.25
"""About the most steps to spend on trials, as a fraction of the steps of training."""

_FEWEST_TRIALS, _MOST_TRIALS = 3, 50
"""Bounds on the number of paired trials that compare the last policy with the fallback."""

_CONFIDENCE = 0.95
"""The confidence of the one-sided t test by which the fallback must beat the last policy."""


def update_fallback(run: RunState, trained: Trained) -> RunState:
    """Evaluate the latest policy if that is due, and keep it for each seed whose best it beats.

    A seed is one of several independent agents, and its *fallback* is its best policy so far. An
    evaluation plays a few greedy episodes. One is due about once per episode length of training
    steps, and less often in a Gymnasium environment. If no more instances of that environment can
    be made, warn and skip it.

    Args:
        run: The state of training, just after a point was added to its learning curve.
        trained: The agents with the latest policy of `run`.

    Returns:
        `run`, with the best policy and score so far of each seed in its `fallback`.
    """
    spacing = trained._setup.spaces.longest
    if isinstance(trained.env, Gymnasium):  # Its copies step one by one, and JAX's all at once.
        spacing = round(spacing * _EPISODES / _SHARE)
    before, now = np.r_[0, run.log.curve[:, 0, 0]][-2:]
    if before // spacing == now // spacing:
        return run
    try:
        latest = jax.device_get(Fallback(trained._policy, _score(trained, _KEY)))
    except NoMoreCopies as error:
        warnings.warn(
            f"The policy cannot be tried in further copies of the environment ({error.__cause__!r})"
            ", so the last one will be returned. To skip the trials, pass keep_best=False.",
            stacklevel=2,
        )
        return run
    return run._replace(fallback=where(latest.score > run.fallback.score, latest, run.fallback))


def final_policy(last: Trained, fallback: Fallback) -> Any:
    """Return each agent's last policy, or its best earlier one in `fallback` if clearly better.

    The policies' weights have the independent agents, or seeds, on their leading axis. The best of
    many noisy scores is partly luck, so the two policies are compared on new episodes, by a paired
    t test. A longer run gets more of those episodes, to reveal the rare losses that it learnt to
    avoid.
    """
    if np.isneginf(fallback.score).all():
        return last._policy
    doubted = fallback.score > _score(last, _KEY)
    if not doubted.any():
        return last._policy
    earlier = dataclasses.replace(last, _policy=fallback.policy)
    affordable = _SHARE * last._curve[-1, 0, 0] / (2 * _EPISODES * last._setup.spaces.longest)
    count = int(np.clip(affordable, _FEWEST_TRIALS, _MOST_TRIALS))
    keys = range(_KEY + 1, _KEY + 1 + count)
    gains = np.array([_score(earlier, key) - _score(last, key) for key in keys])
    margin = special.stdtrit(count - 1, _CONFIDENCE) * gains.std(0, ddof=1) / np.sqrt(count)
    better = doubted & (gains.mean(0) > margin)
    return where(better, *jax.device_get((fallback.policy, last._policy)))


def _score(trained: Trained, key: int) -> np.ndarray:
    """Play a few greedy episodes with each agent, drawn with `key`, and return its score [seeds].

    The aggregator's summaries of the episodes' rewards, such as a count and a sum, are averaged and
    then scored, as in training. That can differ from the mean of the episodes' scores.
    """
    played = trained.episodes(key, _EPISODES)
    aggregator = trained._setup.aggregator
    # Episodes are padded to one length, so that this is compiled once.
    padding = [(0, 0), (0, 0), (0, trained._setup.spaces.longest - played.lengths.max())]
    rewards = jax.tree.map(lambda x: np.pad(x, padding), aggregator._read(played.rewards))
    return np.asarray(_pooled_scores(aggregator, rewards, played.lengths))


@jax.jit
def _pooled_scores(aggregator: Any, rewards: Any, lengths: Any) -> Any:
    """Return one score [seeds] for each agent's episodes taken together.

    The aggregator folds each episode's rewards into a statistic, such as their count and sum. Those
    are averaged over the episodes, and the average is scored. `rewards` is [seeds, episodes, T],
    padded beyond `lengths` [seeds, episodes].
    """

    def statistic(rewards: Any, length: Any) -> Any:
        """Fold the first `length` of one episode's `rewards` into the aggregator's summary."""
        nothing = aggregation.start(aggregator, FLOAT)
        return aggregation.fold_onto(aggregator, None, rewards, length, nothing)

    def one(rewards: Any, lengths: Any) -> Any:
        """Average the aggregator's summaries of one agent's episodes, and score that average."""
        statistics = jax.vmap(statistic)(rewards, lengths)
        mean = average(aggregator, statistics, jnp.full(_EPISODES, 1 / _EPISODES, FLOAT))
        return aggregation.post(aggregator, mean)

    return jax.vmap(one)(rewards, lengths)
