"""A rater's scores of segments, and simulated preferences."""

from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array

from irlnx import memory
from irlnx.agent import Agent
from irlnx.data import Demonstrations, Preferences, comparisons
from irlnx.errors import InputError, check_count
from irlnx.planning.choices import policy_and_q
from irlnx.planning.likelihood import at_decisions, check_data
from irlnx.planning.running import prepare, run
from irlnx.tables.episodes import EpisodeLabels

_BYTES_PER_PAIR = 200
"""About how much memory it takes to draw one pair."""


def by_stage(mdp: Any, reward: Any, agent: Agent, prefs: Preferences) -> dict[str, Array]:
    """Return the `"probability"` and the score `"q"` of each segment in each choice, as [M, K]."""
    check_data(mdp, prefs)
    mdp, reward = at_decisions(mdp, reward, prefs)
    solver, reward = prepare(mdp, reward, agent, 0, demos=prefs)
    return run(policy_and_q, mdp, solver, None, reward, agent)


def unanswered(segments: Demonstrations, shown: np.ndarray) -> Preferences:
    """Return the pairs `shown` [N, 2] of these segments, each with a tie in place of an answer."""
    comparisons.checked_segments(segments)
    labels = EpisodeLabels(pd.RangeIndex(len(shown)))
    return Preferences(segments, shown, np.full(len(shown), 0.5), labels)


def questions(key: Array, segments: Demonstrations, pairs: Any) -> Preferences:
    """Return the pairs in a table, or else that many at random, each of two different segments."""
    if not isinstance(pairs, int | float | np.number):
        columns = "first", "second", None
        return Preferences(segments, *comparisons.read_pairs(pairs, segments, columns, None, None))
    count = check_count("pairs", pairs)
    memory.require(_BYTES_PER_PAIR * count, f"{count:,} pairs", "Lower pairs=.", host=True)
    size = len(comparisons.checked_segments(segments))
    if size < 2:
        raise InputError("A pair needs two segments, and there is one. Give it more.")
    rng = _generator(key)
    first = rng.integers(size, size=count)
    second = (first + rng.integers(1, size, size=count)) % size
    return unanswered(segments, np.column_stack([first, second]))


def answered(
    key: Array, mdp: Any, reward: Any, agent: Agent, asked: Preferences, greedy: bool
) -> Preferences:
    """Return the pairs in `asked` with answers that are drawn from the rater `agent`.

    A `greedy` rater always prefers the higher score, and calls equal scores a tie.
    """
    found = {name: np.asarray(x) for name, x in by_stage(mdp, reward, agent, asked).items()}
    if found["q"].ndim > 2:
        raise InputError("Preferences are drawn for one reward and one agent, not a batch.")
    if greedy:
        first, second = found["q"].T
        choice = np.where(np.isclose(first, second, atol=0), 0.5, second > first)
    else:
        chances = found["probability"][:, 1]
        choice = 1.0 * (_generator(key).uniform(size=len(chances)) < chances)
    return Preferences(asked.segments, asked._shown, choice, asked._labels())


def _generator(key: Array) -> np.random.Generator:
    """Return a NumPy generator that is seeded by a JAX key."""
    return np.random.default_rng(np.asarray(jax.random.bits(key, (4,), np.uint32)))
