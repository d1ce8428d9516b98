"""The comparisons in a sweep's cells, which are drawn from one pool of pairs for each world."""

from typing import Any, NamedTuple

import numpy as np

from irlnx.agent import Agent
from irlnx.data import Preferences
from irlnx.experiments.schema import Sweep
from irlnx.planning import rating
from irlnx.planning.arguments import as_key
from irlnx.planning.simulation import random_segments

_POOL = 4
"""A pool has this many times as many pairs as the largest cell asks about, and at least 1,000."""


class Answers(NamedTuple):
    """A true agent's answers to some pairs from a pool.

    Attributes:
        counts: For each pair of the pool, whether each side was preferred, as [2, pairs].
        log_likelihood: The log-likelihood of the answers under the true agent.
    """

    counts: np.ndarray
    log_likelihood: float


def pool_of(mdp: Any, sweep: Sweep, seed: int) -> Preferences:
    """Return unanswered pairs of segments of random play, from which each cell takes a few."""
    size = max(_POOL * max(sweep.pairs or [0]), 1000)
    segments = random_segments(as_key(seed), mdp, None, size, sweep.steps, None)
    return rating.questions(as_key(seed + 1), segments, size)


def chances_of(mdp: Any, reward: Any, agent: Agent, pool: Preferences) -> np.ndarray:
    """Return the chance that the rater `agent` prefers each side of each pair, as [2, pairs]."""
    return np.asarray(rating.by_stage(mdp, reward, agent, pool)["probability"], np.float64).T


def drawn(chances: np.ndarray, count: int, rng: np.random.Generator) -> Answers:
    """Answer `count` of a pool's pairs. With one generator, fewer are the first of more."""
    asked = rng.permutation(chances.shape[1])[:count]
    sides = (rng.uniform(size=chances.shape[1]) < chances[1])[asked].astype(int)
    counts = np.zeros(chances.shape)
    counts[sides, asked] = 1
    return Answers(counts, float(np.log(chances[sides, asked]).sum()))
