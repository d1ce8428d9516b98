"""A perceptron, running moments, and the critic that PPO and TD3 share."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from irlnx.aggregators import Aggregator, Mean, Sharpe, Variance
from irlnx.aggregators.base import _Combination, _OfChannel
from irlnx.kernels.aggregated import aggregation
from irlnx.learning.spaces import FLOAT
from irlnx.learning.targets import choose
from irlnx.pytree import Node

_HIDDEN = nnx.initializers.variance_scaling(2.0, "fan_in", "uniform")
_OUTPUT = nnx.initializers.variance_scaling(1e-4, "fan_in", "uniform")


class Perceptron(nnx.Module):
    """Rectified layers of these sizes. Its outputs start near zero."""

    def __init__(self, key: Array, sizes: Sequence[int]) -> None:
        rngs = nnx.Rngs(key)
        *hidden, self.output = (
            nnx.Linear(
                *pair,
                kernel_init=_OUTPUT if i == len(sizes) - 2 else _HIDDEN,
                precision=lax.Precision.HIGHEST,
                rngs=rngs,
            )
            for i, pair in enumerate(itertools.pairwise(sizes))
        )
        self.hidden = nnx.List(hidden)

    def __call__(self, x: Array) -> Array:
        for layer in self.hidden:
            x = nnx.relu(layer(x))
        return self.output(x)

    def followed_by(self, factor: Array, shift: Array) -> Self:
        """A copy whose outputs are `factor` times these, plus `shift`."""
        copy = jax.tree.map(lambda x: x, self)
        copy.output.kernel[...] *= factor
        copy.output.bias[...] = copy.output.bias[...] * factor + shift
        return copy

    def shrunk(self, factor: Array) -> Self:
        """Return a copy whose outputs vary with the input `factor` times as much as these."""
        copy = jax.tree.map(lambda x: x, self)
        copy.output.kernel[...] *= factor
        return copy


class Moments(Node):
    """The running mean and variance of each column of the batches seen."""

    mean: Array
    variance: Array
    batches: Array

    @classmethod
    def start(cls, size: int) -> Self:
        """Those that leave values as they are, until the first batch replaces them."""
        return cls(jnp.zeros(size, FLOAT), jnp.ones(size, FLOAT), jnp.zeros((), FLOAT))

    @property
    def spread(self) -> Array:
        """The standard deviation, kept clear of rounding error where a column is constant."""
        return jnp.sqrt(self.variance + (1e-3 * self.mean) ** 2 + 1e-16)

    def seen(self, rows: Array, least: float = 0.0) -> Self:
        """With one more batch, whose weight is no less than `least`."""
        share, gap = jnp.maximum(1 / (self.batches + 1), least), rows.mean(0) - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * rows.var(0)
        return type(self)(self.mean + share * gap, variance, self.batches + 1)

    def standard(self, values: Array) -> Array:
        """A network's input. The clip tames a column that has hardly varied so far."""
        return ((values - self.mean) / self.spread).clip(-5, 5)


class Critic(Node):
    """Predicts the whole statistic, by regression on standardised coordinates of it.

    Of several networks, it believes the one whose statistic scores least, or with a `pessimism`
    of 0, their mean.
    """

    networks: tuple[Perceptron, ...]
    scale: Moments

    @classmethod
    def start(cls, key: Array, aggregator: Aggregator, sizes: Sequence[int], count: int) -> Self:
        """`count` networks with inputs and hidden layers of these sizes."""
        size = ravel_pytree(aggregation.start(aggregator, FLOAT))[0].size
        networks = (Perceptron(k, (*sizes, size)) for k in jax.random.split(key, count))
        return cls(tuple(networks), Moments.start(size))

    @property
    def first(self) -> Self:
        """The first network alone."""
        return self._with(networks=self.networks[:1])

    def __call__(self, aggregator: Aggregator, x: Array, pessimism: float = 1.0) -> Any:
        outputs = [network(x) for network in self.networks]
        scores = [aggregation.post(aggregator, self._statistic(aggregator, y)) for y in outputs]
        worst, least = outputs[0], scores[0]
        for output, score in zip(outputs[1:], scores[1:], strict=True):
            worst, least = choose(score < least, (output, score), (worst, least))
        believed = pessimism * worst + (1 - pessimism) * sum(outputs) / len(outputs)
        return self._statistic(aggregator, believed)

    def steadied(self, aggregator: Aggregator, statistic: Any) -> Any:
        """A prediction whose score has a safe slope. See `_floored`."""
        typical = self._statistic(aggregator, jnp.zeros_like(self.scale.mean))
        return _by_part(_floored, aggregator, statistic, typical)

    def loss(self, aggregator: Aggregator, inputs: Array, targets: Any) -> Array:
        """The squared error on a batch. It is least at the expectation of the targets."""
        scale, total = lax.stop_gradient(self.scale), jnp.zeros((), FLOAT)
        for network in self.networks:
            outputs = network(inputs)
            wanted, weights = lax.stop_gradient(self._wanted(aggregator, outputs, targets))
            errors = outputs - (wanted - scale.mean) / scale.spread
            total += jnp.average(errors**2, 0, weights).mean()
        return total

    def scale_for(self, aggregator: Aggregator, inputs: Array, targets: Any) -> Moments:
        """The scale after seeing a batch of targets. It forgets, since they move."""
        wanted, _ = self._wanted(aggregator, self.networks[0](inputs), targets)
        return self.scale.seen(wanted, least=0.1)

    def rescaled(self, scale: Moments) -> Self:
        """The same predictions on a new scale (van Hasselt et al. 2016), once it has had one."""
        old, fresh = self.scale, self.scale.batches == 0
        factor = jnp.where(fresh, 1, old.spread / scale.spread)
        shift = jnp.where(fresh, 0, (old.mean - scale.mean) / scale.spread)
        return type(self)(tuple(n.followed_by(factor, shift) for n in self.networks), scale)

    def _statistic(self, aggregator: Aggregator, output: Array) -> Any:
        unravel = ravel_pytree(aggregation.start(aggregator, FLOAT))[1]
        scale = lax.stop_gradient(self.scale)
        return _by_part(_decoded, aggregator, unravel(scale.mean + scale.spread * output))

    def _wanted(self, aggregator: Aggregator, outputs: Array, targets: Any) -> tuple[Array, Array]:
        """The coordinates of the targets, and the weight of each."""

        def one(output: Array, target: Any) -> tuple[Array, Array]:
            both = target, self._statistic(aggregator, output)
            wanted, weights = (_by_part(f, aggregator, *both) for f in (_encoded, _weights))
            return ravel_pytree(wanted)[0], ravel_pytree(weights)[0]

        return jax.vmap(one)(outputs, targets)


# A statistic is its own coordinates, unless it is a count with totals. A network predicts those
# totals for each reward, so that a score is as accurate with 2 rewards to come as with 200.


def _by_part(function: Callable[..., Any], aggregator: Aggregator, *statistics: Any) -> Any:
    """`function(part, *statistics)` for each part of a combination."""
    if isinstance(aggregator, _OfChannel):
        return _by_part(function, aggregator.inner, *statistics)
    if not isinstance(aggregator, _Combination):
        return function(aggregator, *statistics)
    sides = zip((aggregator.left, aggregator.right), *statistics, strict=True)
    return tuple(_by_part(function, *side) for side in sides)


def _like(part: Aggregator, *kinds: type[Aggregator]) -> bool:
    """Whether it keeps the statistic of one of these."""
    return any(type(part).update is kind.update for kind in kinds)


def _decoded(part: Aggregator, coordinates: Any) -> Any:
    if not _like(part, Mean, Variance):
        return coordinates
    count, mean = jnp.maximum(coordinates[0], 1), coordinates[1]
    if _like(part, Mean):
        return count, count * mean
    return count, mean, count * jnp.maximum(coordinates[2], 0)


def _encoded(part: Aggregator, target: Any, predicted: Any) -> Any:
    if _like(part, Mean):
        return target[0], target[1] / target[0]
    if _like(part, Variance):
        # Deviations are from the pooled mean, so the spread between samples counts too.
        return target[0], target[1], target[2] / target[0] + (target[1] - predicted[1]) ** 2
    return target


def _weights(part: Aggregator, target: Any, predicted: Any) -> Any:
    ones = jax.tree.map(jnp.ones_like, target)
    if not _like(part, Mean, Variance):
        return ones
    return ones[0], *[target[0] / predicted[0]] * (len(target) - 1)


def _floored(part: Aggregator, predicted: Any, typical: Any) -> Any:
    """A Sharpe ratio's variance, raised to half the typical one.

    The slope goes as variance^-1.5, so one prediction that strays near 0 would drown all others.
    """
    if not isinstance(part, Sharpe):
        return predicted
    count, mean, squares = predicted
    return count, mean, jnp.maximum(squares, count * typical[2] / typical[0] / 2)
