"""The target rule that every learner shares, for one sample at a time.

target = update(r, init if the episode is over else tau(s'))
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


class _Tailed(Aggregator):
    """A discount with a geometric tail. Its statistic is (U_0, U_1, ...) as far as that tail."""

    discount: Discount

    def __repr__(self) -> str:
        return repr(self.discount)

    @property
    def init(self) -> Any:
        return np.zeros((self.discount.geometric_from or 0) + 1)

    def update(self, reward: Array, statistic: Any) -> Any:
        times = jnp.arange(len(statistic), dtype=statistic.dtype)
        later = jnp.append(statistic[1:], self.discount.ratio(times[-1]) * statistic[-1])
        return self.discount.weight(times) * reward + later

    def post(self, statistic: Any) -> Array:
        return statistic[0]


def as_aggregator(objective: Any, longest: int | None) -> Aggregator:
    """An aggregator, or a discount as one. No more than `longest` rewards follow any state."""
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
    """Yield the aggregators that arithmetic has combined."""
    if isinstance(aggregator, _Combination):
        yield from terms(aggregator.left)
        yield from terms(aggregator.right)
    elif isinstance(aggregator, _OfChannel):
        yield from (term.of(aggregator.channel) for term in terms(aggregator.inner))
    elif not isinstance(aggregator, _Constant):
        yield aggregator


def is_discounted_sum(aggregator: Aggregator) -> bool:
    """Tell whether every term is a sum whose weights fall off geometrically."""
    plain = (x.inner if isinstance(x, _OfChannel) else x for x in terms(aggregator))
    return all(isinstance(x, Sum) and x.gamma < 1 for x in plain)


def choose(condition: Array, yes: Any, no: Any) -> Any:
    """One statistic or the other."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def average(aggregator: Aggregator, statistics: Any, weights: Array) -> Any:
    """The expectation of statistics along their first axis. One of weight 0 may be infinite."""

    def weighted(x: Array) -> Array:
        weight = widen(weights, x.ndim)
        return (weight * jnp.where(jnp.isinf(x) & (weight == 0), 0, x)).sum(0)

    def mean(function: Any, *rows: Any) -> Any:
        return jax.tree.map(weighted, jax.vmap(lambda one: function(one, *rows))(statistics))

    return aggregator._mix(mean)


def blend(aggregator: Aggregator, old: Any, new: Any, share: Any) -> Any:
    """The statistic that is `new` with chance `share`, and otherwise `old`."""
    both = jax.tree.map(lambda a, b: jnp.stack([a, b]), old, new)
    return average(aggregator, both, jnp.array([1 - share, share], FLOAT))


def target(aggregator: Aggregator, step: Step, later: Any) -> Any:
    """The statistic of a step's reward and of `later`, the estimate of what follows it."""
    later = choose(step.over, aggregation.start(aggregator, FLOAT), later)
    return aggregation.update(aggregator, None, step.reward, later)


def traced_targets(aggregator: Aggregator, steps: Step, later: Any, trace: float) -> Any:
    """TD(lambda) targets of consecutive steps: each goes on to the next with chance `trace`."""

    def back(following: Any, now: tuple[Step, Any]) -> tuple[Any, Any]:
        step, estimate = now
        share = jnp.where(step.ended, 0, trace)
        found = target(aggregator, step, blend(aggregator, estimate, following, share))
        return found, found

    return lax.scan(back, jax.tree.map(lambda x: x[-1], later), (steps, later), reverse=True)[1]


def advantage(aggregator: Aggregator, expected: Any, found: Any) -> Array:
    """How fast post(expected) rises as `found` is blended in.

    Its mean over samples gives the gradient of the score of the expected statistic. The plain
    difference of scores would give that of the expected score, which a critic does not estimate.
    The two agree where `post` is linear.
    """

    def score(share: Array) -> Array:
        return aggregation.post(aggregator, blend(aggregator, expected, found, share))

    return jax.jvp(score, (jnp.zeros((), FLOAT),), (jnp.ones((), FLOAT),))[1]
