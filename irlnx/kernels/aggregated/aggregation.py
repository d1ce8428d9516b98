"""Applying an aggregator's fold, with no NaN in the gradient when a statistic is infinite.

An aggregator scores a sequence of rewards. It starts from the statistic `init`, folds in the
rewards from last to first with `update`, and turns the final statistic into a score with `post`. It
also has `_smoothed`, `_mix` and `_affine`, and here it has no batch axes. A `width` smooths its
comparisons, such as a max, over about that distance; None leaves them exact.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from irlnx.pytree import at_full_precision, dtype_of_leaves

Statistic = Any
"""An aggregator's summary of some rewards: a pytree of arrays."""

Reward = Any
"""An array, or a dict with one for each channel."""

Mean = Callable[..., Any]
"""An expectation over random statistics: `mean(f, *rows)` is E[f(statistic, *rows)].

Each of `rows` is an array with one row for each expectation that is taken, as the result has.
"""


def huge(dtype: Any) -> float:
    """Return a finite number of this dtype that is large enough to stand for infinity."""
    return float(jnp.finfo(dtype).max) ** 0.9


def start(aggregator: Any, dtype: Any, shape: tuple[int, ...] = ()) -> Statistic:
    """Return the aggregator's statistic of no rewards, `init`, repeated over a leading `shape`."""
    return jax.tree.map(
        lambda x: jnp.full(shape + jnp.shape(x), jnp.asarray(x), dtype), aggregator.init
    )


def unchanged(reward: Reward, statistic: Statistic) -> Statistic:
    """Return `statistic` and ignore `reward`.

    Passed in place of an aggregator's update, this gives the expectation of the statistic itself.
    """
    return statistic


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function(aggregator, ...)` so that infinite arguments give no NaN in its derivative.

    The value is unchanged. The derivative is taken with large finite numbers in place of the
    infinities, which avoids 0 * inf. An affine aggregator needs no guard, and gets none.
    """
    guarded = jax.custom_jvp(function)

    @guarded.defjvp
    def jvp(primals: Any, tangents: Any) -> Any:
        tame = jax.tree.map(
            lambda x: jnp.where(jnp.isinf(x), jnp.sign(x) * huge(x.dtype) ** 0.25, x), primals
        )
        return guarded(*primals), jax.jvp(function, tame, tangents)[1]

    @functools.wraps(function)
    def call(aggregator: Any, *arguments: Any) -> Any:
        return (function if aggregator._affine else guarded)(aggregator, *arguments)

    return call


@_guarded
def update(aggregator: Any, width: Array | None, reward: Reward, statistic: Statistic) -> Statistic:
    """Return the statistic of `reward` followed by the rewards that `statistic` summarises.

    This is `aggregator.update`, with its comparisons smoothed over `width` unless that is None.
    """
    if width is None:
        new = at_full_precision(aggregator.update)(reward, statistic)
    else:
        new = at_full_precision(aggregator._smoothed)(reward, statistic, width)
    return jax.tree.map(lambda x: jnp.asarray(x, dtype_of_leaves(reward)), new)


@_guarded
def post(aggregator: Any, statistic: Statistic) -> Array:
    """Return the score that the aggregator gives to a sequence of rewards with this `statistic`."""
    score = at_full_precision(aggregator.post)(statistic)
    return jnp.asarray(score, jax.tree.leaves(statistic)[0].dtype)


def fold_onto(
    aggregator: Any,
    width: Array | None,
    rewards: Reward,
    length: Any,
    statistic: Statistic,
) -> Statistic:
    """Fold the first `length` of `rewards`, from last to first, into `statistic`, and return it.

    `statistic` summarises the rewards that come after them. `length` may be traced, and entries of
    `rewards` beyond it are ignored. A `width` smooths the aggregator's comparisons.
    """

    def step(later: Any, now: tuple[Array, Reward]) -> tuple[Any, None]:
        real, reward = now
        reward = jax.tree.map(lambda x: jnp.where(real, x, 0), reward)
        new = update(aggregator, width, reward, later)
        return jax.tree.map(lambda a, b: jnp.where(real, a, b), new, later), None

    real = jnp.arange(count(rewards)) < length
    return lax.scan(step, statistic, (real, rewards), reverse=True)[0]


def count(rewards: Reward) -> int:
    """Return the length of a sequence of rewards, which is an array or a dict of channels."""
    return len(jax.tree.leaves(rewards)[0])


def fold(aggregator: Any, rewards: Reward, length: Any, width: Array | None = None) -> Array:
    """Return the aggregator's score of the sequence made of the first `length` of `rewards`.

    A `width` smooths the aggregator's comparisons.
    """
    nothing = start(aggregator, dtype_of_leaves(rewards))
    return post(aggregator, fold_onto(aggregator, width, rewards, length, nothing))


def bounded(score: Array) -> Array:
    """Replace each infinite score by a huge finite number of the same sign.

    This keeps a score of -inf apart from the -inf that marks an action as not allowed.
    """
    return jnp.where(
        jnp.isinf(score), jnp.sign(lax.stop_gradient(score)) * huge(score.dtype), score
    )


def unbounded(score: Array) -> Array:
    """Replace huge finite scores by infinities of the same sign, which undoes `bounded`.

    The threshold is low enough that an expectation with any real chance of an infinite score
    becomes infinite too.
    """
    far = jnp.abs(score) > huge(score.dtype) ** 0.5
    return jnp.where(far, jnp.where(score > 0, jnp.inf, -jnp.inf), score)
