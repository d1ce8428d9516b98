"""Aggregators that pick out the best or the worst rewards."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.aggregators.base import Aggregator
from irlnx.errors import InputError, check_count, is_number
from irlnx.parameters import Parameter, parameter
from irlnx.pytree import static


def _larger(a: Array, b: Array, width: Array | None) -> Array:
    """Return max(a, b), smoothed within about `width` of a tie unless `width` is None."""
    if width is None:
        return jnp.maximum(a, b)
    # From the higher one, so that the slope in one far below is exactly zero, however huge that is.
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    endless = jnp.isinf(a) | jnp.isinf(b)
    gap = jnp.where(endless, 0, low - high)
    return high + jnp.where(endless, 0, width * jnp.log1p(jnp.exp(gap / width)))


def _smaller(a: Array, b: Array, width: Array | None) -> Array:
    """Return min(a, b), smoothed within about `width` of a tie unless `width` is None."""
    return -_larger(-a, -b, width)


def _discounted(gamma: Parameter, extreme: Array) -> Array:
    """Return gamma * extreme, where `extreme` is the max or min of the later rewards.

    An infinite one, which stands for no rewards, is returned as it is, with finite derivatives.
    """
    endless = jnp.isinf(extreme)
    return jnp.where(endless, extreme, gamma * jnp.where(endless, 0, extreme))


class _Comparing(Aggregator):
    """An aggregator that takes maxima or minima. A subclass defines only `_smoothed`."""

    @property
    def _sharp(self) -> bool:
        return True

    def update(self, reward: Array, statistic: Any) -> Any:
        """Add `reward` to the summary `statistic` of later rewards, with no smoothing of ties."""
        return self._smoothed(reward, statistic, None)


class Max(_Comparing):
    """The largest of r_0, gamma r_1, gamma^2 r_2, ...

    Args:
        gamma: The factor for each step, in (0, 1].

    >>> print(Max(gamma=0.5)([1.0, 4.0, 6.0]))
    2.0
    """

    gamma: Parameter = parameter(0, 1, open_low=True, default=1.0)
    init = -np.inf

    def _smoothed(self, reward: Array, statistic: Any, width: Array | None) -> Any:
        """Return max(reward, gamma * statistic), where `statistic` is the later rewards' maximum.

        The max is smoothed within about `width` of a tie, unless `width` is None.
        """
        return _larger(reward, _discounted(self.gamma, statistic), width)


class Min(_Comparing):
    """The smallest of r_0, gamma r_1, gamma^2 r_2, ...

    Args:
        gamma: The factor for each step, in (0, 1].
    """

    gamma: Parameter = parameter(0, 1, open_low=True, default=1.0)
    init = np.inf

    def _smoothed(self, reward: Array, statistic: Any, width: Array | None) -> Any:
        """Return min(reward, gamma * statistic), where `statistic` is the later rewards' minimum.

        The min is smoothed within about `width` of a tie, unless `width` is None.
        """
        return _smaller(reward, _discounted(self.gamma, statistic), width)


class Range(_Comparing):
    """The largest reward less the smallest."""

    init = (-np.inf, np.inf)

    def _smoothed(self, reward: Array, statistic: Any, width: Array | None) -> Any:
        """Update `statistic`, the (largest, smallest) of the later rewards, with `reward`.

        The max and min are smoothed within about `width` of a tie, unless `width` is None.
        """
        return _larger(reward, statistic[0], width), _smaller(reward, statistic[1], width)

    def post(self, statistic: Any) -> Array:
        return statistic[0] - statistic[1]


class TopK(_Comparing):
    """The k-th largest reward, as if k more rewards of `fill` followed.

    With the default `fill`, a sequence of fewer than k rewards scores -inf.

    >>> print(TopK(2)([3.0, 9.0, 5.0]))
    5.0
    """

    k: int = static()
    fill: float = static(default=-np.inf)

    def __post_init__(self) -> None:
        """Raise InputError unless `k` is from 1 to 10,000, and `fill` is finite or -inf."""
        vars(self)["k"] = check_count("TopK's k", self.k, most=10**4)
        if not is_number(self.fill) or not self.fill < np.inf:
            raise InputError(f"TopK's fill is {self.fill!r}; it must be a finite number or -inf.")
        vars(self)["fill"] = float(self.fill)

    @property
    def init(self) -> Any:
        """The k largest rewards of an empty sequence: a tuple of k copies of `fill`."""
        return (self.fill,) * self.k

    def _smoothed(self, reward: Array, statistic: Any, width: Array | None) -> Any:
        """Insert `reward` into `statistic`, the k largest rewards in falling order, and keep k.

        Each comparison is smoothed within about `width` of a tie, unless `width` is None.
        """
        # Each place keeps its own, unless the new reward or the place above pushes it down.
        rivals = (reward, *(_smaller(reward, above, width) for above in statistic[:-1]))
        return tuple(
            _larger(rival, own, width) for rival, own in zip(rivals, statistic, strict=True)
        )

    def post(self, statistic: Any) -> Array:
        """Return the k-th largest reward, which is the last of the k largest in `statistic`."""
        return statistic[-1]


class LogSumExp(Aggregator):
    """log(exp(r_0) + exp(r_1) + ...): a smooth maximum."""

    init = -np.inf

    def update(self, reward: Array, statistic: Any) -> Any:
        return jnp.logaddexp(reward, statistic)
