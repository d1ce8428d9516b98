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
        """Return `reward` plus gamma times `statistic`, the discounted sum of the later rewards."""
        return reward + self.gamma * statistic

    def _as_discount(self) -> Discount | None:
        """Return `Exponential(gamma)`, which gives the same scores, or None for a subclass."""
        if type(self) is not Sum:  # A user's subclass may update in any way.
            return None
        return Exponential(1.0)._with(gamma=self.gamma)


class Discounted(_OfSums):
    """The sum of d(t) * r_t as an aggregator, for a discount that is zero from some time on.

    Such a discount is `d.truncated(n)`, say. As an aggregator it can be combined with others. Its
    statistic is (U_0, U_1, ...), where U_n = sum_t d(n + t) * r_t is the sum as it looks from n
    steps earlier.
    """

    discount: Discount

    def __post_init__(self) -> None:
        """Raise InputError unless `discount` is a `Discount` that is zero from some time on."""
        if not isinstance(self.discount, Discount) or self.discount.reach is None:
            raise InputError(
                f"Discounted needs a discount that ends, not {self.discount!r}. Use "
                "discount.truncated(n), with n the longest episode."
            )

    @property
    def init(self) -> Any:
        """The discounted sums of no rewards: a zero for each delay that the discount reaches."""
        return np.zeros(self.discount.reach or 1)

    def update(self, reward: Array, statistic: Any) -> Any:
        """Put `reward` before the later rewards: entry n becomes d(n) * reward + statistic[n + 1].

        Entry n is the discounted sum of the rewards, as it looks from n steps before the first.
        """
        weights = self.discount.weight(jnp.arange(len(statistic), dtype=statistic.dtype))
        return weights * reward + jnp.pad(statistic[1:], (0, 1))

    def post(self, statistic: Any) -> Array:
        """Return `statistic[0]`, the discounted sum as seen at the time of the first reward."""
        return statistic[0]


def _per(total: Array, count: Array) -> Array:
    """Return total / count, or `total` where the count is zero."""
    return total / jnp.where(count > 0, count, 1)


class Mean(_OfSums):
    """The mean reward, from the statistic (count, sum). The mean of no rewards is 0."""

    init = (0.0, 0.0)

    def update(self, reward: Array, statistic: Any) -> Any:
        """Add `reward` to the (count, sum) of the later rewards."""
        return statistic[0] + 1, statistic[1] + reward

    def post(self, statistic: Any) -> Array:
        return _per(statistic[1], statistic[0])


class Last(_OfSums):
    """The last reward. That of no rewards is 0.

    With `Max` it makes the peak-end rule of Kahneman et al. (1993). Its statistic is (is_empty,
    last), where `is_empty` is 1 until a reward has been added.

    >>> from irlnx.aggregators import Max
    >>> print(((Max() + Last()) / 2)([1.0, 7.0, 3.0]))
    5.0
    """

    init = (1.0, 0.0)

    def update(self, reward: Array, statistic: Any) -> Any:
        """Make `reward` the last if no reward follows it, and otherwise keep the later one."""
        is_empty, last = statistic
        return jnp.zeros_like(is_empty), last + is_empty * reward

    def post(self, statistic: Any) -> Array:
        return statistic[1]


class Variance(_OfSums):
    """The population variance of the rewards.

    Its statistic is (count, mean, sum of squared deviations), and is averaged by pooling. That
    equals averaging (count, sum, sum of squares), without the cancellation.
    """

    init = (0.0, 0.0, 0.0)

    def update(self, reward: Array, statistic: Any) -> Any:
        """Add `reward` to the (count, mean, sum of squared deviations), by Welford's update."""
        count, mean, squares = statistic
        step = (reward - mean) / (count + 1)
        return count + 1, mean + step, squares + count * (count + 1) * step**2

    def post(self, statistic: Any) -> Array:
        """Return the variance from (count, mean, sum of squared deviations), or 0 if count is 0."""
        return _per(statistic[2], statistic[0])

    def _mix(self, mean: aggregation.Mean) -> Any:
        """Pool the later rewards' (count, mean, sum of squared deviations) over random outcomes.

        `mean(f)` gives the expectation of `f` of that triple. The result has the expected count,
        the count-weighted mean, and the expected sum of squared deviations from that mean.
        """
        count, total = mean(lambda s: (s[0], s[0] * s[1]))
        centre = _per(total, count)
        squares = mean(lambda s, centre: s[2] + s[0] * (s[1] - centre) ** 2, centre)
        return count, centre, squares


class Sharpe(Variance):
    """The Sharpe ratio of the rewards: mean / sqrt(variance + eps).

    Args:
        eps: Keeps the ratio finite where the variance is zero.
    """

    eps: Parameter = parameter(0, open_low=True, default=1e-6)

    def post(self, statistic: Any) -> Array:
        """Return mean / sqrt(variance + eps), from (count, mean, sum of squared deviations)."""
        return statistic[1] / jnp.sqrt(super().post(statistic) + self.eps)
