"""Aggregators built from sums of the rewards and of their squares."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.aggregators.base import Aggregator
from irlnx.discounts import Discount, Exponential
from irlnx.errors import InputError
from irlnx.kernels.aggregated import aggregation
from irlnx.parameters import Parameter, parameter


class _OfSums(Aggregator):
    """An aggregator whose statistic stands for sums over the rewards, so its update is affine."""

    @property
    def _affine(self) -> bool:
        return type(self).__module__ == __name__  # A user's subclass may update in any way.


class Sum(_OfSums):
    """r_0 + gamma r_1 + gamma^2 r_2 + ...

    Args:
        gamma: The factor for each step, in [0, 1].

    >>> print((Sum(0.5) - 2 * Mean())([4.0, 2.0]))
    -1.0
    """

    gamma: Parameter = parameter(0, 1, default=1.0)
    init = 0.0

    def update(self, reward: Array, statistic: Any) -> Any:
        return reward + self.gamma * statistic

    def _as_discount(self) -> Discount | None:
        if type(self) is not Sum:  # A user's subclass may update in any way.
            return None
        return Exponential(1.0)._with(gamma=self.gamma)


class Discounted(_OfSums):
    """A discount that ends, such as `d.truncated(n)`, as an aggregator that can be combined.

    Its statistic is (U_0, U_1, ...): the sum as it looks from each distance.
    """

    discount: Discount

    def __post_init__(self) -> None:
        if not isinstance(self.discount, Discount) or self.discount.reach is None:
            raise InputError(
                f"Discounted needs a discount that ends, not {self.discount!r}. Use "
                "discount.truncated(n), with n the longest episode."
            )

    @property
    def init(self) -> Any:
        return np.zeros(self.discount.reach or 1)

    def update(self, reward: Array, statistic: Any) -> Any:
        weights = self.discount.weight(jnp.arange(len(statistic), dtype=statistic.dtype))
        return weights * reward + jnp.pad(statistic[1:], (0, 1))

    def post(self, statistic: Any) -> Array:
        return statistic[0]


def _per(total: Array, count: Array) -> Array:
    """Return total / count, or `total` where the count is zero."""
    return total / jnp.where(count > 0, count, 1)


class Mean(_OfSums):
    """The mean reward, from the statistic (count, sum). The mean of no rewards is 0."""

    init = (0.0, 0.0)

    def update(self, reward: Array, statistic: Any) -> Any:
        return statistic[0] + 1, statistic[1] + reward

    def post(self, statistic: Any) -> Array:
        return _per(statistic[1], statistic[0])


class Variance(_OfSums):
    """The population variance of the rewards.

    Its statistic is (count, mean, sum of squared deviations), and is averaged by pooling. That
    equals averaging (count, sum, sum of squares), without the cancellation.
    """

    init = (0.0, 0.0, 0.0)

    def update(self, reward: Array, statistic: Any) -> Any:
        count, mean, squares = statistic
        step = (reward - mean) / (count + 1)
        return count + 1, mean + step, squares + count * (count + 1) * step**2

    def post(self, statistic: Any) -> Array:
        return _per(statistic[2], statistic[0])

    def _mix(self, mean: aggregation.Mean) -> Any:
        """Return the pooled count, mean and sum of squared deviations over the outcomes."""
        count, total = mean(lambda s: (s[0], s[0] * s[1]))
        centre = _per(total, count)
        squares = mean(lambda s, centre: s[2] + s[0] * (s[1] - centre) ** 2, centre)
        return count, centre, squares


class Sharpe(Variance):
    """mean / sqrt(variance + eps).

    Args:
        eps: Keeps the ratio finite where the variance is zero.
    """

    eps: Parameter = parameter(0, open_low=True, default=1e-6)

    def post(self, statistic: Any) -> Array:
        return statistic[1] / jnp.sqrt(super().post(statistic) + self.eps)
