"""What a given policy scores under an aggregator: by the recursion, and in truth."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from irlnx.aggregators import Aggregator
from irlnx.errors import InputError, check_count
from irlnx.kernels import fixed_points, folds, memories
from irlnx.kernels.actions import Table, mean, split
from irlnx.kernels.backups import finite
from irlnx.kernels.fixed_points import Status
from irlnx.memory import TooLargeError
from irlnx.model import MDP, Agent, TransitionReward
from irlnx.planning import lanes
from irlnx.planning.policies import as_policy
from irlnx.planning.scorer import Lane, Scorer
from irlnx.planning.simulation import Sampler, as_key, rollout
from irlnx.planning.solution import flagged, insist
from irlnx.planning.staging import Stage, exact_stage
from irlnx.planning.timing import episode_timing
from irlnx.pytree import is_traced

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
    """The true expectation of an episode's score under `policy`, from `mdp.initial`.

    It is exact where that is affordable, and otherwise a Monte Carlo estimate. `irlnx.evaluate`
    gives what the statistic recursion takes it to be, which in a stochastic world can differ.

    Args:
        mdp: The world. The policy must end its episodes.
        reward: An array [..., S, A], or a `TransitionReward`.
        policy: As `evaluate` takes it.
        aggregator: The score.
        episodes: Sample this many, even if an exact answer is affordable. Otherwise 10,000.
        key: A JAX random key, or a seed.
    """
    if not isinstance(aggregator, Aggregator):
        raise InputError("expected_score takes an aggregator. For a discount, evaluate is exact.")
    reward, policy = lanes.as_payments(mdp, reward), as_policy(mdp, policy)
    timing, dtype = episode_timing(mdp), lanes.dtype_of(lanes.expected(reward))
    if episodes is None and timing.depth is not None:
        try:
            stage = exact_stage(mdp, aggregator, dtype, timing, np.zeros(0))
        except TooLargeError:
            pass
        else:
            values = policy_scores(mdp, stage, reward, policy, aggregator)
            starts = np.where(mdp.terminal, 0, mdp.initial).astype(dtype)
            value = jnp.sum(jnp.where(starts > 0, values, 0) * (starts / starts.sum()), -1)
            return Score(value, jnp.zeros_like(value), True)
    episodes = check_count("episodes", 10_000 if episodes is None else episodes, least=2)
    steps = timing.depth or mdp._structure.lifetime(4) or _PATIENCE
    state, action, edge = rollout(
        as_key(key), Sampler.of(mdp), lax.stop_gradient(policy), episodes, steps + 1
    )
    live = ~jnp.asarray(mdp.terminal)[state]
    if timing.depth is None and not is_traced(live) and live[-1].any():
        raise InputError(
            f"Some episodes of this policy have not ended after {steps:,} steps. Give the world a "
            "horizon."
        )
    order = np.lexsort((mdp._target, mdp._pair))
    if isinstance(reward, TransitionReward):
        paid = reward.values[..., order]
    else:
        paid = reward.reshape(*reward.shape[:-2], -1)[..., mdp._pair[order]]
    if paid.ndim > 1 and aggregator.batch_shape:
        raise InputError("A sampled score takes a batch of rewards or of aggregators, not of both.")
    scores = aggregator(jnp.asarray(paid)[..., edge[:-1].T], live[:-1].sum(0))
    if timing.depth is None:
        scores = flagged(scores, ~live[-1].any())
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


def policy_scores(
    mdp: MDP, stage: Stage, reward: Any, policy: Any, aggregator: Aggregator
) -> Array:
    """Each state's score at time 0 under a checked policy [T, S, A], by the stage's kernel."""
    values, status = _policy_scores(stage, reward, policy, Agent(aggregator))
    insist(mdp, reward, status, stage.route)
    return values


@jax.jit
def _policy_scores(stage: Stage, reward: Any, policy: Array, agent: Agent) -> tuple[Array, Status]:
    scorer = Scorer(stage, reward, agent)
    policy = jnp.where(stage.world.terminal[:, None], 0, policy.astype(scorer.dtype))
    kernel = _recursively if stage.route == "statistic" else _exactly
    values, status = scorer.each_lane(functools.partial(kernel, policy))
    status = scorer.checked(status, ~jnp.isnan(values))
    values = flagged(folds.unbounded(values), status.converged)
    return lanes.from_lanes(values, scorer.batch), scorer.report(status)


def _recursively(policy: Array, lane: Lane) -> tuple[Array, Status]:
    def act(_: Table, time: Any) -> Table:
        return split(policy[jnp.minimum(time, len(policy) - 1)], -1)

    recursion, last, status = lane.recursion(), None, fixed_points.exact(policy.dtype)
    steps = lane.stage.timing.depth
    if steps is None:
        steps = len(policy)
        last, status = recursion.limit(act, steps)
    return recursion.scores(recursion.finite(act, steps, last)[0]), status


def _exactly(policy: Array, lane: Lane) -> tuple[Array, Status]:
    by_time = policy[np.minimum(np.arange(lane.steps), len(policy) - 1)]
    q = lane.memory().roots(lane.steps, memories.following(by_time[::-1]))
    return mean(split(policy[0], -1), split(finite(q))), fixed_points.exact(policy.dtype)
