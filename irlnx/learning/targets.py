"""Temporal-difference targets for an aggregator's statistic, which every learner shares.

With tau(s') the estimated statistic of the rewards that follow a step,

    target = update(r, init if the episode is over else tau(s'))

The functions here take one sample, or one copy's steps, and learners map them over batches.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from irlnx.aggregators import Aggregator, Discounted, Sum
from irlnx.aggregators.base import _Combination, _Constant, _OfChannel
from irlnx.discounts import Discount, Exponential
from irlnx.errors import InputError
from irlnx.kernels.aggregated import aggregation
from irlnx.kernels.operators.storage import widen
from irlnx.learning.spaces import FLOAT, Step
from irlnx.pytree import where


class _Tailed(Aggregator):
    """An aggregator that computes the discounted return for a discount with a geometric tail.

    With d the discount, and m the delay from which it decays geometrically, the statistic is (U_0,
    ..., U_m), where U_n = sum_t d(n + t) r_t. The score is U_0.
    """

    discount: Discount

    def __repr__(self) -> str:
        """Return the repr of the discount that this aggregator stands for."""
        return repr(self.discount)

    @property
    def init(self) -> Any:
        """The statistic of no rewards: a zero for each delay up to the geometric tail."""
        return np.zeros((self.discount.geometric_from or 0) + 1)

    def update(self, reward: Array, statistic: Any) -> Any:
        """Return the discounted sums `statistic` after `reward` is put before the other rewards.

        Entry n is U_n = sum_t d(n + t) r_t, for the discount d, so it becomes d(n) reward +
        U_(n+1). Beyond the last entry, U_(m+1) is U_m times the discount's constant ratio.
        """
        times = jnp.arange(len(statistic), dtype=statistic.dtype)
        later = jnp.append(statistic[1:], self.discount.ratio(times[-1]) * statistic[-1])
        return self.discount.weight(times) * reward + later

    def post(self, statistic: Any) -> Array:
        """Return the discounted return, which is the first entry of `statistic`."""
        return statistic[0]


def as_aggregator(objective: Any, longest: int | None) -> Aggregator:
    """Return `objective` if it is an aggregator, or for a discount, the aggregator of its return.

    `longest` is the most rewards that can follow a state, or None if there is no bound. Raise
    InputError if `objective` is neither, or if the discount would need infinitely many running
    sums: that is, if it has no geometric tail, is not truncated, and `longest` is None.
    """
    if not isinstance(objective, Aggregator | Discount):
        raise InputError(
            "Expected an aggregator or a discount, such as irlnx.aggregators.Sum(0.99), not "
            f"{objective!r}."
        )
    if isinstance(objective, Aggregator):
        return objective
    if isinstance(objective, Exponential):
        return Sum(objective.gamma)
    if objective.geometric_from is not None:
        return _Tailed(objective)
    if longest is None and objective.reach is None:
        raise InputError(
            f"{objective!r} has a statistic for every distance, and this task has no horizon. "
            "Use discount.truncated(n), or give the environment a horizon: "
            "mdp.with_horizon(n) for an MDP, and otherwise horizon=."
        )
    return Discounted(objective if longest is None else objective.truncated(longest - 1))


def terms(aggregator: Aggregator) -> Iterator[Aggregator]:
    """Yield the simple aggregators, other than constants, that `aggregator` is built from.

    For `Mean() - 2 * Variance()` they are `Mean()` and `Variance()`. Each keeps its channel.
    """
    if isinstance(aggregator, _Combination):
        yield from terms(aggregator.left)
        yield from terms(aggregator.right)
    elif isinstance(aggregator, _OfChannel):
        yield from (term.of(aggregator.channel) for term in terms(aggregator.inner))
    elif not isinstance(aggregator, _Constant):
        yield aggregator


def is_discounted_sum(aggregator: Aggregator) -> bool:
    """Return whether every term of `aggregator` is a `Sum` with a discount factor below 1."""
    plain = (x.inner if isinstance(x, _OfChannel) else x for x in terms(aggregator))
    return all(isinstance(x, Sum) and x.gamma < 1 for x in plain)


def average(aggregator: Aggregator, statistics: Any, weights: Array) -> Any:
    """Return the weighted mean of `statistics`, the aggregator's summaries of n reward sequences.

    They are stacked on the first axis, and `weights` [n] sum to 1. One with weight 0 may be
    infinite. The mean is entry by entry for most aggregators, but variances, for example, are
    pooled.
    """

    def weighted(x: Array) -> Array:
        """Return the weighted sum of `x` over its first axis, taking 0 * inf as 0."""
        weight = widen(weights, x.ndim)
        return (weight * jnp.where(jnp.isinf(x) & (weight == 0), 0, x)).sum(0)

    def mean(function: Any, *rows: Any) -> Any:
        """Return the weighted mean over the statistics of `function(statistic, *rows)`."""
        return jax.tree.map(weighted, jax.vmap(lambda one: function(one, *rows))(statistics))

    return aggregator._mix(mean)


def blend(aggregator: Aggregator, old: Any, new: Any, share: Any) -> Any:
    """Return the weighted mean of two of the aggregator's summaries of rewards, `old` and `new`.

    `new` has the weight `share`, and `old` has 1 - `share`.
    """
    both = jax.tree.map(lambda a, b: jnp.stack([a, b]), old, new)
    return average(aggregator, both, jnp.array([1 - share, share], FLOAT))


def target(aggregator: Aggregator, step: Step, later: Any) -> Any:
    """Return the one-step TD target, which generalises r + gamma V(s') to any aggregator.

    It is `step.reward` folded onto `later`, the estimate of the aggregator's summary of the rewards
    that follow. If the episode terminated or reached its horizon, the summary of no rewards takes
    the place of `later`.
    """
    later = where(step.over, aggregation.start(aggregator, FLOAT), later)
    return aggregation.update(aggregator, None, step.reward, later)


def traced_targets(aggregator: Aggregator, steps: Step, later: Any, trace: float) -> Any:
    """Return the TD(lambda) target of each of T consecutive `steps` in one environment.

    Targets are the aggregator's summaries of the rewards to come, in place of values. `later` has
    the critic's estimate of that summary after each step, and `trace` is lambda. A target continues
    with the next step's target with weight lambda, and with the estimate otherwise. At the end of
    an episode, or of the steps, it uses only the estimate.
    """

    def back(following: Any, now: tuple[Step, Any]) -> tuple[Any, Any]:
        """Compute one step's target from the `following` step's, as both carry and output."""
        step, estimate = now
        share = jnp.where(step.ended, 0, trace)
        found = target(aggregator, step, blend(aggregator, estimate, following, share))
        return found, found

    return lax.scan(back, jax.tree.map(lambda x: x[-1], later), (steps, later), reverse=True)[1]


def advantage(aggregator: Aggregator, expected: Any, found: Any) -> Array:
    """Return the advantage of a sampled TD target `found` over the critic's prediction `expected`.

    Both are statistics: the aggregator's summaries of future rewards, such as their count and sum.
    The advantage is the derivative, at e = 0, of the score of the mixture (1 - e) `expected` + e
    `found`. Its mean over samples gives the gradient of the score of the expected statistic. The
    plain difference of scores would give the gradient of the expected score, which a critic does
    not estimate. The two agree where the aggregator's `post` is linear.
    """

    def score(share: Array) -> Array:
        """Return the score of the mixture that has weight `share` on the sampled statistic."""
        return aggregation.post(aggregator, blend(aggregator, expected, found, share))

    return jax.jvp(score, (jnp.zeros((), FLOAT),), (jnp.ones((), FLOAT),))[1]
