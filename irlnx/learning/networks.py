"""The networks, running moments and critic that PPO and TD3 share."""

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
from irlnx.perceptrons import perceptron
from irlnx.pytree import Node, where

_HIDDEN = nnx.initializers.variance_scaling(2.0, "fan_in", "uniform")
"""He's uniform initialiser, for the weights of hidden layers."""

_OUTPUT = nnx.initializers.variance_scaling(1e-4, "fan_in", "uniform")
"""The initialiser of an output layer's weights, which are small so that outputs start near zero."""


def relu_network(key: Array, sizes: Sequence[int]) -> nnx.Sequential:
    """Build a perceptron with ReLU activations, whose outputs start near zero.

    `sizes` has the widths of the input, of each hidden layer and of the output. `key` draws the
    initial weights.
    """
    highest = lax.Precision.HIGHEST
    return perceptron(key, sizes, nnx.relu, _OUTPUT, kernel_init=_HIDDEN, precision=highest)


def scale_outputs(network: nnx.Sequential, factor: Any, shift: Any) -> nnx.Sequential:
    """Return a copy of a perceptron that computes `factor * network(x) + shift`.

    `factor` and `shift` are scalars, or have an entry for each output.
    """
    copy: Any = scale_output_weights(network, factor)
    copy.layers[-1].bias[...] = copy.layers[-1].bias[...] * factor + shift
    return copy


def scale_output_weights(network: nnx.Sequential, factor: Any) -> nnx.Sequential:
    """Return a copy of a perceptron with its last layer's weights, not bias, times `factor`."""
    copy = jax.tree.map(lambda x: x, network)
    copy.layers[-1].kernel[...] *= factor
    return copy


class Moments(Node):
    """The running mean and variance of each column of a stream of batches, for standardising.

    Attributes:
        mean: [D], the mean of each column.
        variance: [D], the variance of each column.
        batches: How many batches have been seen.
    """

    mean: Array
    variance: Array
    batches: Array

    @classmethod
    def start(cls, size: int) -> Self:
        """Return the moments of `size` columns before any batch is seen: mean 0 and variance 1."""
        return cls(jnp.zeros(size, FLOAT), jnp.ones(size, FLOAT), jnp.zeros((), FLOAT))

    @property
    def spread(self) -> Array:
        """Each column's standard deviation, with a small floor for a constant column."""
        return jnp.sqrt(self.variance + (1e-3 * self.mean) ** 2 + 1e-16)

    def seen(self, rows: Array, least: float = 0.0) -> Self:
        """Return these moments updated with one more batch, `rows` [n, D].

        All batches have equal weight, except that the new one has a weight of at least `least`. So
        a positive `least` makes the moments forget old batches exponentially.
        """
        share = jnp.maximum(1 / (self.batches + 1), least)
        gap = rows.mean(0) - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * rows.var(0)
        return type(self)(self.mean + share * gap, variance, self.batches + 1)

    def standard(self, values: Array) -> Array:
        """Return `values` [..., D] minus the mean, over the standard deviation, clipped to [-5, 5].

        The clip bounds a network's input where a column has hardly varied so far.
        """
        return ((values - self.mean) / self.spread).clip(-5, 5)


class Critic(Node):
    """Value networks that predict a statistic of future rewards, such as their count and sum.

    The aggregator defines the statistic. The networks output its *coordinates*, standardised. Those
    are its entries, except that the totals of a mean or a variance are divided by the count.

    Attributes:
        networks: Independent perceptrons, such as TD3's twins.
        scale: The running moments of the targets' coordinates, by which outputs are standardised.
    """

    networks: tuple[nnx.Sequential, ...]
    scale: Moments

    @classmethod
    def start(cls, key: Array, aggregator: Aggregator, sizes: Sequence[int], count: int) -> Self:
        """Return an untrained critic of `count` networks, with weights drawn from `key`.

        `sizes` has the widths of the input and of the hidden layers. There is one output for each
        entry of the statistic of `aggregator`.
        """
        size = ravel_pytree(aggregation.start(aggregator, FLOAT))[0].size
        networks = (relu_network(k, (*sizes, size)) for k in jax.random.split(key, count))
        return cls(tuple(networks), Moments.start(size))

    @property
    def first(self) -> Self:
        """A critic with only the first of this critic's networks."""
        return self._with(networks=self.networks[:1])

    def __call__(self, aggregator: Aggregator, x: Array, pessimism: float = 1.0) -> Any:
        """Predict the statistic of `aggregator` for one input vector `x`.

        With a `pessimism` of 1 the prediction is that of the network whose statistic scores least.
        With 0 it is the mean over networks. Values in between interpolate.
        """
        outputs = [network(x) for network in self.networks]
        scores = [aggregation.post(aggregator, self._statistic(aggregator, y)) for y in outputs]
        worst, least = outputs[0], scores[0]
        for output, score in zip(outputs[1:], scores[1:], strict=True):
            worst, least = where(score < least, (output, score), (worst, least))
        believed = pessimism * worst + (1 - pessimism) * sum(outputs) / len(outputs)
        return self._statistic(aggregator, believed)

    def steadied(self, aggregator: Aggregator, statistic: Any) -> Any:
        """Return a predicted `statistic`, with any Sharpe ratio's variance kept away from zero.

        The variance is raised to at least half that of the average target, so that the gradient of
        the score stays bounded. The statistics of other aggregators are unchanged.
        """
        typical = self._statistic(aggregator, jnp.zeros_like(self.scale.mean))
        return _by_part(_floored, aggregator, statistic, typical)

    def loss(self, aggregator: Aggregator, inputs: Array, targets: Any) -> Array:
        """Return the weighted mean squared error of predicting `targets`, summed over the networks.

        `inputs` is [n, D], and `targets` has a statistic for each row. Errors are in standardised
        coordinates. The loss is least where the prediction is the targets' expectation.
        """
        scale = lax.stop_gradient(self.scale)
        total = jnp.zeros((), FLOAT)
        for network in self.networks:
            outputs = network(inputs)
            wanted, weights = lax.stop_gradient(self._wanted(aggregator, outputs, targets))
            errors = outputs - (wanted - scale.mean) / scale.spread
            total += jnp.average(errors**2, 0, weights).mean()
        return total

    def scale_for(self, aggregator: Aggregator, inputs: Array, targets: Any) -> Moments:
        """Return the critic's `scale` updated with a batch of target statistics, for `rescaled`.

        `inputs` [n, D] has the input of each target. Old batches are forgotten exponentially, since
        targets drift as the agent learns.
        """
        wanted, _ = self._wanted(aggregator, self.networks[0](inputs), targets)
        return self.scale.seen(wanted, least=0.1)

    def rescaled(self, scale: Moments) -> Self:
        """Return a critic with the same predictions, whose outputs are standardised by `scale`.

        The output layers are adjusted to cancel the change of scale, as in Pop-Art (van Hasselt et
        al. 2016). On the first call they are left alone, so that predictions start near the
        targets' mean.
        """
        old = self.scale
        fresh = self.scale.batches == 0
        factor = jnp.where(fresh, 1, old.spread / scale.spread)
        shift = jnp.where(fresh, 0, (old.mean - scale.mean) / scale.spread)
        return type(self)(tuple(scale_outputs(n, factor, shift) for n in self.networks), scale)

    def _statistic(self, aggregator: Aggregator, output: Array) -> Any:
        """Convert one network's standardised `output` vector to a statistic of `aggregator`."""
        unravel = ravel_pytree(aggregation.start(aggregator, FLOAT))[1]
        scale = lax.stop_gradient(self.scale)
        return _by_part(_decoded, aggregator, unravel(scale.mean + scale.spread * output))

    def _wanted(self, aggregator: Aggregator, outputs: Array, targets: Any) -> tuple[Array, Array]:
        """Convert a batch of TD `targets` to what the networks regress on, and the loss's weights.

        Both results are [n, entries], and the first is not yet standardised. For most aggregators
        they are the targets and ones. For a mean or a variance, totals are divided by the count of
        rewards, and the results depend on the network's current `outputs` [n, entries].
        """

        def one(output: Array, target: Any) -> tuple[Array, Array]:
            """Return the regression target and the weights of one row, as flat vectors."""
            both = target, self._statistic(aggregator, output)
            wanted, weights = (_by_part(f, aggregator, *both) for f in (_encoded, _weights))
            return ravel_pytree(wanted)[0], ravel_pytree(weights)[0]

        return jax.vmap(one)(outputs, targets)


# A network predicts the "coordinates" of a statistic. They are the statistic itself, unless it is
# a count with totals. Those totals are divided by the count, so that a score is as accurate with 2
# rewards to come as with 200.


def _by_part(function: Callable[..., Any], aggregator: Aggregator, *statistics: Any) -> Any:
    """Call `function(part, *its_statistics)` on each simple aggregator `part` within `aggregator`.

    A statistic is an aggregator's summary of a sequence of rewards. One built by arithmetic, such
    as `Mean() - Variance()`, has nested pairs of its parts' statistics as its own. The results are
    returned in the same nested pairs.
    """
    if isinstance(aggregator, _OfChannel):
        return _by_part(function, aggregator.inner, *statistics)
    if not isinstance(aggregator, _Combination):
        return function(aggregator, *statistics)
    sides = zip((aggregator.left, aggregator.right), *statistics, strict=True)
    return tuple(_by_part(function, *side) for side in sides)


def _like(part: Aggregator, *kinds: type[Aggregator]) -> bool:
    """Return whether the aggregator `part` has the same `update` method as any class in `kinds`.

    It then summarises rewards as that class does, as a Sharpe ratio does with `Variance`.
    """
    return any(type(part).update is kind.update for kind in kinds)


def _decoded(part: Aggregator, coordinates: Any) -> Any:
    """Convert a critic's output, `coordinates`, to the aggregator `part`'s summary of rewards.

    For a mean, (count, mean) becomes (count, sum). For a variance, (count, mean, variance) becomes
    (count, mean, sum of squared deviations). The count is kept at 1 or more, and the variance at 0
    or more. For other aggregators the output is returned unchanged.
    """
    if not _like(part, Mean, Variance):
        return coordinates
    count, mean = jnp.maximum(coordinates[0], 1), coordinates[1]
    if _like(part, Mean):
        return count, count * mean
    return count, mean, count * jnp.maximum(coordinates[2], 0)


def _encoded(part: Aggregator, target: Any, predicted: Any) -> Any:
    """Convert a TD `target`, the aggregator `part`'s summary of rewards, to a regression target.

    For a mean, (count, sum) becomes (count, mean). For a variance, the result is (count, mean, mean
    squared deviation from the mean in the critic's `predicted` summary). For other aggregators
    `target` is returned unchanged.
    """
    if _like(part, Mean):
        return target[0], target[1] / target[0]
    if _like(part, Variance):
        # Deviations are from the pooled mean, so the spread between samples counts too.
        return target[0], target[1], target[2] / target[0] + (target[1] - predicted[1]) ** 2
    return target


def _weights(part: Aggregator, target: Any, predicted: Any) -> Any:
    """Return the weight in the critic's squared error of each entry of one TD `target`.

    `target` and `predicted` are the aggregator `part`'s summaries of future rewards. For a mean or
    a variance, every entry but the count is weighted by the target's count over the predicted
    count, so that each reward counts equally. All other weights are 1.
    """
    ones = jax.tree.map(jnp.ones_like, target)
    if not _like(part, Mean, Variance):
        return ones
    return ones[0], *(target[0] / predicted[0] for _ in target[1:])


def _floored(part: Aggregator, predicted: Any, typical: Any) -> Any:
    """Return `predicted`, with a Sharpe ratio's variance raised to at least half that in `typical`.

    Both summarise rewards as (count, mean, sum of squared deviations). If `part` is not a `Sharpe`,
    `predicted` is unchanged. The ratio's slope grows as variance^-1.5, so one prediction that
    strayed near 0 would drown all others in a gradient.
    """
    if not isinstance(part, Sharpe):
        return predicted
    count, mean, squares = predicted
    return count, mean, jnp.maximum(squares, count * typical[2] / typical[0] / 2)
