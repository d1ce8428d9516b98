"""The true expected score of a given policy under an aggregator."""

import contextlib
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from irlnx import memory
from irlnx.agent import Agent
from irlnx.aggregators import Aggregator
from irlnx.errors import InputError, check_count
from irlnx.memory import TooLargeError
from irlnx.planning.arguments import (
    Reward,
    as_key,
    as_policy,
    as_reward,
    check_tabular,
    dtype_of,
    expected_reward,
)
from irlnx.planning.evaluation import policy_values
from irlnx.planning.sampling import Sampler, play
from irlnx.planning.select import exact_solver
from irlnx.pytree import array_module, each_channel, is_traced
from irlnx.worlds import MDP, TransitionReward

_PATIENCE = 1000
"""Steps that sampled episodes are given to end, in a world that does not make them."""


class Score(NamedTuple):
    """An expected score, its standard error, and whether it is exact rather than sampled."""

    value: Array
    stderr: Array
    exact: bool


def expected_score(
    mdp: MDP,
    reward: Any,
    policy: Any,
    aggregator: Aggregator,
    *,
    episodes: int | None = None,
    key: Array | int = 0,
) -> Score:
    """Return the true expectation of an episode's score under `policy`, from `mdp.initial`.

    It is exact where that is affordable, and otherwise a Monte Carlo estimate. `irlnx.evaluate`
    gives what the statistic recursion takes it to be, which in a stochastic world can differ.

    Args:
        mdp: The world. The policy must end its episodes.
        reward: An array [..., S, A], or a `TransitionReward`.
        policy: As `evaluate` takes it.
        aggregator: The score.
        episodes: Sample this many, even if an exact answer is affordable. Otherwise 10,000.
        key: A JAX random key, or a seed.

    >>> policy = irlnx.policy(task.mdp, task.reward, agent)
    >>> score = expected_score(task.mdp, task.reward, policy, irlnx.aggregators.Max())
    >>> score.exact
    True
    """
    if not isinstance(aggregator, Aggregator):
        raise InputError("expected_score takes an aggregator. For a discount, evaluate is exact.")
    check_tabular(mdp)
    if mdp._is_dated:
        raise InputError("An aggregator has no weight for a delay. Use evaluate, and a discount.")
    reward = as_reward(mdp, reward)
    policy = as_policy(mdp, policy)
    if episodes is None and mdp._most_decisions:
        with contextlib.suppress(TooLargeError):
            return _exact(mdp, reward, policy, Agent(aggregator))
    episodes = check_count("episodes", 10_000 if episodes is None else episodes, least=2)
    return _sampled(as_key(key), mdp, reward, policy, aggregator, episodes)


def _exact(mdp: MDP, reward: Reward, policy: Any, agent: Agent) -> Score:
    """Return the exact expectation of the aggregator's score of an episode under `policy`.

    Episodes start from `mdp.initial`, and the standard error is zero. Raise `TooLargeError` if
    there are too many histories to enumerate.
    """
    dtype = dtype_of(reward)
    values = policy_values(mdp, exact_solver(mdp, agent, dtype), reward, agent, policy)
    starts = array_module(mdp.initial).where(mdp.terminal, 0, mdp.initial).astype(dtype)
    value = jnp.sum(jnp.where(starts > 0, values, 0) * (starts / starts.sum()), -1)
    return Score(value, jnp.zeros_like(value), True)


def _sampled(
    key: Array, mdp: MDP, reward: Reward, policy: Any, aggregator: Aggregator, episodes: int
) -> Score:
    """Estimate a policy's expected score under `aggregator` by Monte Carlo, with a standard error.

    The estimate is the mean over `episodes` drawn episodes. Its gradient in the policy is the
    score-function (REINFORCE) estimate. Raise InputError if some episodes do not end.
    """
    if is_traced(mdp._probability):
        raise InputError(
            "A sampled score cannot be traced in the world's probabilities. Give the world a "
            "horizon short enough for an exact one, and leave episodes at its default."
        )
    depth = mdp._most_decisions
    steps = depth or mdp._lifetime(4) or _PATIENCE
    what = f"{episodes:,} episodes of up to {steps:,} steps"
    memory.require(32.0 * episodes * steps, what, "Lower episodes=, or shorten the horizon.")
    state, action, edge = play(key, Sampler.of(mdp), lax.stop_gradient(policy), episodes, steps + 1)
    live = ~jnp.asarray(mdp.terminal)[state]
    if depth is None and not is_traced(live) and live[-1].any():
        raise InputError(
            f"Some episodes of this policy have not ended after {steps:,} steps. Give the world a "
            "horizon."
        )
    order = np.lexsort((mdp._target, mdp._pair))

    def paid(channel: Any) -> Array:
        if isinstance(channel, TransitionReward):
            values = channel.values[..., order]
        else:
            values = channel.reshape(*channel.shape[:-2], -1)[..., mdp._pair[order]]
        return jnp.asarray(values)[..., edge[:-1].T]

    if expected_reward(reward).ndim > 2 and aggregator.batch_shape:
        raise InputError("A sampled score takes a batch of rewards or of aggregators, not of both.")
    scores = aggregator(each_channel(paid, reward), live[:-1].sum(0))
    if depth is None:
        scores *= jnp.where(live[-1].any(), jnp.nan, 1).astype(scores.dtype)
    value, spread = scores.mean(-1), scores.std(-1, ddof=1)
    # A term whose value is zero, and whose gradient in the policy is the score-function estimate.
    times = jnp.minimum(jnp.arange(steps), len(policy) - 1)[:, None]
    chances = jnp.where(live[:-1], jnp.asarray(policy)[times, state[:-1], action[:-1]], 1)
    log_chance = jnp.log(chances).sum(0).astype(value.dtype)
    surplus = lax.stop_gradient(
        jnp.where(jnp.isinf(value)[..., None], 0, scores - value[..., None])
    )
    value += jnp.mean(surplus * (log_chance - lax.stop_gradient(log_chance)), -1)
    return Score(value, jnp.where(jnp.isinf(value), 0, spread / episodes**0.5), False)
