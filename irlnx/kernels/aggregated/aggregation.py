"""Applying an aggregator's update, with no NaN from an infinite statistic.

An aggregator is anything with `init`, `update`, `post`, `_smoothed`, `_mix` and `_affine`, and here
it has no batch axes. A `width` smooths its comparisons over about that distance; None leaves them
exact.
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
"""`mean(f, *rows)` is the expectation of `f(statistic, *rows)`, with `rows` like the result."""


def huge(dtype: Any) -> float:
    """A finite number that stands for infinity."""
    return float(jnp.finfo(dtype).max) ** 0.9


def start(aggregator: Any, dtype: Any, shape: tuple[int, ...] = ()) -> Statistic:
    """`init`, for each entry of `shape`."""
    return jax.tree.map(
        lambda x: jnp.full(shape + jnp.shape(x), jnp.asarray(x), dtype), aggregator.init
    )


def unchanged(reward: Reward, statistic: Statistic) -> Statistic:
    """The update that leaves a statistic as it is, for an expectation of the statistic itself."""
    return statistic


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose derivative is taken with huge numbers for infinities, to avoid 0 * inf."""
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
    """One step of the fold."""
    if width is None:
        new = at_full_precision(aggregator.update)(reward, statistic)
    else:
        new = at_full_precision(aggregator._smoothed)(reward, statistic, width)
    return jax.tree.map(lambda x: jnp.asarray(x, dtype_of_leaves(reward)), new)


@_guarded
def post(aggregator: Any, statistic: Statistic) -> Array:
    """The score."""
    score = at_full_precision(aggregator.post)(statistic)
    return jnp.asarray(score, jax.tree.leaves(statistic)[0].dtype)


def fold_onto(
    aggregator: Any,
    width: Array | None,
    rewards: Reward,
    length: Any,
    statistic: Statistic,
) -> Statistic:
    """The statistic of the first `length` of `rewards`, followed by rewards with `statistic`."""

    def step(later: Any, now: tuple[Array, Reward]) -> tuple[Any, None]:
        real, reward = now
        new = update(
            aggregator, width, jax.tree.map(lambda x: jnp.where(real, x, 0), reward), later
        )
        return jax.tree.map(lambda a, b: jnp.where(real, a, b), new, later), None

    real = jnp.arange(count(rewards)) < length
    return lax.scan(step, statistic, (real, rewards), reverse=True)[0]


def count(rewards: Reward) -> int:
    """How many rewards a sequence has."""
    return len(jax.tree.leaves(rewards)[0])


def fold(aggregator: Any, rewards: Reward, length: Any) -> Array:
    """The score of the first `length` of `rewards`."""
    nothing = start(aggregator, dtype_of_leaves(rewards))
    return post(aggregator, fold_onto(aggregator, None, rewards, length, nothing))


def bounded(score: Array) -> Array:
    """`score` with huge numbers for infinities, since -inf marks an action as not allowed."""
    return jnp.where(
        jnp.isinf(score), jnp.sign(lax.stop_gradient(score)) * huge(score.dtype), score
    )


def unbounded(score: Array) -> Array:
    """The inverse of `bounded`. Any chance of an infinite score makes its expectation infinite."""
    far = jnp.abs(score) > huge(score.dtype) ** 0.5
    return jnp.where(far, jnp.where(score > 0, jnp.inf, -jnp.inf), score)
