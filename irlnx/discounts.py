"""Discounts: the weight d(t) that an agent gives to a reward t steps away.

Any d with d(0) = 1 and d(t) in [0, 1] will do. A new one is a small class:

>>> from irlnx import discounts
>>> class Gaussian(discounts.Discount):
...     width: float = discounts.parameter(0, open_low=True)
...     def log_weight(self, t):
...         return -((t / self.width) ** 2)
>>> print(Gaussian(width=2.0)([0, 2]))
[1.    0.368]
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from irlnx.criterion import Criterion
from irlnx.errors import InputError, check_count
from irlnx.parameters import Parameter, Range, parameter
from irlnx.pytree import (
    AnyArray,
    array_module,
    at_full_precision,
    cast,
    is_traced,
    keep_full_precision,
    static,
)

__all__ = [
    "Bounded",
    "ConstantSensitivity",
    "Discount",
    "Exponential",
    "GeneralizedHyperbolic",
    "Hyperbolic",
    "QuasiHyperbolic",
    "Rachlin",
    "Vector",
    "parameter",
]

_CHECKED_TIMES = 1000


def _known_at_zero(method: Callable[[Any, Array], Array], first: float) -> Any:
    """Wrap a discount's `method(self, t)` so that its result is `first` wherever t = 0.

    The method is given 1 in place of each 0, since a formula such as (k t)^p has a gradient of NaN
    at t = 0.
    """

    @functools.wraps(method)
    def guarded(self: Any, t: Array) -> Array:
        return jnp.where(t == 0, first, method(self, _positive(t)))

    return guarded


class Discount(Criterion):
    """Base class of discounts.

    A subclass defines `weight`, or `log_weight` if d can underflow, as if its parameters had no
    batch axes. The other members are optional: each tells the planner something that saves work
    or precision.
    """

    _weighs_delays: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        """Register the subclass as a pytree and, if a user wrote it, wrap its methods of time.

        The wrappers fix d(0) = 1 without evaluating the formula at t = 0, and compute matrix
        products at full precision. Raise InputError if it replaces a built-in discount's formula.
        """
        super().__init_subclass__()
        if cls.__module__ == __name__:
            return
        built_in = [x for x in cls.__mro__ if x.__module__ == __name__ and x is not Discount]
        if built_in and {"weight", "log_weight"} & vars(cls).keys():
            raise InputError(
                f"{cls.__name__} replaces the formula of {built_in[0].__name__}, whose shortcuts "
                "for the planner hold only for that formula. Subclass Discount instead, and "
                "declare its parameters with discounts.parameter."
            )
        for name, first in (("weight", 1), ("log_weight", 0)):
            if name in vars(cls):
                setattr(cls, name, _known_at_zero(vars(cls)[name], first))
        keep_full_precision(cls, "weight", "log_weight", "ratio", "tail_rate")

    def __post_init__(self) -> None:
        """Check the parameters' ranges and, for a user's subclass, its first 1,000 weights.

        InputError is raised unless d(0) = 1 and each of those d(t) lies in [0, 1].
        """
        super().__post_init__()
        if type(self).__module__ != __name__ and not is_traced(self):
            times = jnp.arange(_CHECKED_TIMES, dtype=float)
            self._check_weights(cast(self, float)._over_batch(lambda x: x._as_written(times)))

    @at_full_precision
    def _as_written(self, t: Array) -> Array:
        """Return d(t) from a user's own formula, without the wrapper that forces d(0) = 1.

        The constructor uses this to check that the formula really gives 1 at t = 0.
        """
        if type(self).weight is Discount.weight and self._has_log:
            return jnp.exp(inspect.unwrap(type(self).log_weight)(self, t))
        return inspect.unwrap(type(self).weight)(self, t)

    def __call__(self, t: Any) -> Array:
        """Return d(t), with the parameters' batch axes before the axes of `t`."""
        times = jnp.asarray(t, float)
        return cast(self, times.dtype)._over_batch(lambda discount: discount.weight(times))

    def weight(self, t: Array) -> Array:
        """Return d(t), the weight of a reward t steps away, for an array `t` of floats.

        The delays are whole numbers, except in choices between dated payments.
        """
        if not self._has_log:
            raise InputError(f"{type(self).__name__} must define weight or log_weight.")
        return jnp.exp(self.log_weight(t))

    def log_weight(self, t: Array) -> Array:
        """Return log d(t). By default a d(t) on the verge of underflow counts as zero."""
        return _log(self.weight(t))

    def ratio(self, t: Array) -> Array:
        """Return d(t + 1) / d(t). Where d(t) = 0 it may be any finite number."""
        now = self.log_weight(t)
        return jnp.exp(self.log_weight(t + 1) - jnp.where(now > -jnp.inf, now, 0))

    def tail_rate(self, t: Array) -> Array:
        """Return the rate of the geometric series that best approximates d from time `t` on."""
        ratio = self.ratio(t)
        return jnp.where(ratio > 1, 1, ratio)  # A minimum would halve the gradient at 1.

    @property
    def reach(self) -> int | None:
        """A time from which d is zero whatever the parameters, or None if there is none."""
        return None

    @property
    def geometric_from(self) -> int | None:
        """A time from which `ratio` is constant whatever the parameters, or else None."""
        return None

    @property
    def may_revive(self) -> bool:
        """Whether d can be zero and then positive again."""
        return True

    @property
    def summable(self) -> Any:
        """Whether d(0) + d(1) + ... is known to be finite: a bool, or one for each batch member."""
        return self.reach is not None

    def truncated(self, n: int) -> "Discount":
        """Return the discount that is d(t) for t <= n and then 0: a look-ahead of n steps.

        Args:
            n: The last delay that has any weight.

        >>> print(Hyperbolic(k=1.0).truncated(1)([0, 1, 2]))
        [1.  0.5 0. ]
        """
        return _Truncated(self, n)

    def _scores(self, rewards: Any, lengths: Array) -> Array:
        """Return sum_t d(t) * r_t for each sequence in `rewards` [..., T], up to its length.

        The parameters' batch axes come first in the result.
        """
        times = jnp.arange(rewards.shape[-1], dtype=rewards.dtype)
        counted = jnp.where(times < lengths[..., None], rewards, 0)
        return self._over_batch(lambda one: jnp.sum(one.weight(times) * counted, -1))

    def _read(self, reward: Any) -> Any:
        """Return `reward` unchanged, or raise InputError if it is a dict of named channels."""
        refuse_channels(reward)
        return reward

    def _as_discount(self) -> "Discount":
        return self

    def _long_run(self) -> "Discount":
        """Return the exponential discount whose rate is the eventual ratio d(t + 1) / d(t).

        InputError is raised unless `geometric_from` says that this ratio becomes constant.
        """
        if self.geometric_from is None:
            return super()._long_run()
        late: Any = np.array(self.geometric_from, float)
        return Exponential(self.ratio(late))

    @property
    def _has_log(self) -> bool:
        """Whether the class defines `log_weight` itself, so that log d(t) cannot underflow."""
        return type(self).log_weight is not Discount.log_weight

    def _summable_ranges(self, margin: float) -> dict[str, Range]:
        """Return each parameter's range by name, narrowed so that the sum of d(t) stays finite.

        A narrowed bound lies `margin` inside the value at which the sum diverges, as in gamma <= 1
        - margin. This default narrows nothing.
        """
        return self._ranges()

    def _check_weights(self, weights: Any) -> None:
        """Raise InputError unless `weights`, [..., T], start at 1 and all lie in [0, 1]."""
        weights = np.asarray(weights)
        bad = ~((weights >= 0) & (weights <= 1))
        bad[..., 0] = np.abs(weights[..., 0] - 1) > 1e-6
        if bad.any():
            raise InputError(
                f"{type(self).__name__} has d({np.argwhere(bad)[0, -1]}) = {weights[bad][0]:g}. "
                "A discount needs d(0) = 1 and every d(t) in [0, 1]; rescale it."
            )


class _Falling(Discount):
    """A discount that stays at zero once it gets there."""

    @property
    def may_revive(self) -> bool:
        return False


class _PowerLaw(_Falling):
    """A discount that falls as a power of t, so that d(t + 1) / d(t) tends to 1."""

    def _long_run(self) -> Discount:
        """Return `Exponential(1.0)`, since in the long run a power law discounts nothing more.

        A user's subclass is not assumed to be a power law, and is treated as any other `Discount`.
        """
        if type(self).__module__ != __name__:  # A user's subclass may fall in any way.
            return super()._long_run()
        return Exponential(1.0)


class _Geometric(_Falling):
    """A discount that ends as a geometric series at the rate `gamma`."""

    @property
    def summable(self) -> Any:
        """Whether the sum of d(t) is finite, which it is if gamma < 1, for each batch member."""
        return self.params["gamma"] < 1

    def _summable_ranges(self, margin: float) -> dict[str, Range]:
        """Return the parameters' ranges, with gamma <= 1 - `margin` so that d has a finite sum."""
        return self._ranges() | {"gamma": Range(0, 1 - margin)}

    def _long_run(self) -> Discount:
        """Return `Exponential(gamma)`, which is how this discount weighs the distant future."""
        if type(self).__module__ != __name__:  # A user's subclass may have another ratio.
            return super()._long_run()
        # A fixed gamma must stay untraced, since whether it is 1 decides how far a solve looks.
        return Exponential(self.params["gamma"])


class Exponential(_Geometric):
    """d(t) = gamma^t, the one discount under which an agent never changes its mind.

    Args:
        gamma: The factor for each step, in [0, 1].

    >>> print(Exponential(gamma=0.5)([0, 1, 2]))
    [1.   0.5  0.25]
    """

    gamma: Parameter = parameter(0, 1)

    def weight(self, t: Array) -> Array:
        return _power(self.gamma, t)

    def log_weight(self, t: Array) -> Array:
        return jnp.where(t == 0, 0, _positive(t) * _log(self.gamma))

    def ratio(self, t: Array) -> Array:
        return jnp.broadcast_to(self.gamma, t.shape)

    @property
    def geometric_from(self) -> int:
        return 0


class QuasiHyperbolic(_Geometric):
    """d(0) = 1, then present_bias * gamma^t: the beta-delta model.

    Args:
        present_bias: The weight of all that is not now, in [0, 1].
        gamma: The factor for each step, in [0, 1].

    >>> print(QuasiHyperbolic(present_bias=0.5, gamma=1.0)([0, 1, 2]))
    [1.  0.5 0.5]
    """

    present_bias: Parameter = parameter(0, 1)
    gamma: Parameter = parameter(0, 1)

    def weight(self, t: Array) -> Array:
        return jnp.where(t == 0, 1, self.present_bias * _power(self.gamma, t))

    def log_weight(self, t: Array) -> Array:
        return jnp.where(t == 0, 0, _log(self.present_bias) + _positive(t) * _log(self.gamma))

    def ratio(self, t: Array) -> Array:
        return jnp.where(t == 0, self.present_bias * self.gamma, self.gamma)

    @property
    def geometric_from(self) -> int:
        return 1


class Hyperbolic(_PowerLaw):
    """d(t) = 1 / (1 + kt). Its sum diverges, so it needs a world that ends, or `truncated`.

    Args:
        k: The rate, at least 0.

    >>> print(Hyperbolic(k=1.0)([0, 1, 3]))
    [1.   0.5  0.25]
    """

    k: Parameter = parameter(0)

    def weight(self, t: Array) -> Array:
        return 1 / (1 + self.k * t)

    def ratio(self, t: Array) -> Array:
        return (1 + self.k * t) / (1 + self.k * (t + 1))


class GeneralizedHyperbolic(_PowerLaw):
    """d(t) = (1 + kt)^-s. It is summable for s > 1.

    Args:
        k: The rate, at least 0.
        s: The exponent, at least 0.

    >>> print(GeneralizedHyperbolic(k=1.0, s=2.0)([0, 1]))
    [1.   0.25]
    """

    k: Parameter = parameter(0)
    s: Parameter = parameter(0)

    def log_weight(self, t: Array) -> Array:
        return -self.s * jnp.log1p(self.k * t)

    def ratio(self, t: Array) -> Array:
        return jnp.exp(-self.s * jnp.log1p(self.k / (1 + self.k * t)))

    def tail_rate(self, t: Array) -> Array:
        """Return the rate r for which d(t) * (1 + r + r^2 + ...) is the sum of d from `t` on.

        That sum is approximated by the Euler-Maclaurin formula. If s <= 1 it diverges, and the
        result is d(t + 1) / d(t) instead.
        """
        step, s = self.k / (1 + self.k * t), jnp.where(self.s > 1, self.s, 2)
        inverse_sum = step / (1 / (s - 1) + step / 2 + s * step**2 / 12)
        return jnp.where(self.s > 1, 1 - inverse_sum, self.ratio(t))

    @property
    def summable(self) -> Any:
        return (self.s > 1) & (self.k > 0)

    def _summable_ranges(self, margin: float) -> dict[str, Range]:
        """Return the ranges k >= `margin` and s >= 1 + `margin`, in which d has a finite sum."""
        return {"k": Range(margin), "s": Range(1 + margin)}


class ConstantSensitivity(_Falling):
    """d(t) = exp(-(kt)^s), of Ebert and Prelec (2007). It is exponential at s = 1.

    Args:
        k: The rate, above 0.
        s: The sensitivity to time, above 0.

    >>> print(ConstantSensitivity(k=1.0, s=0.5)([0, 4]))
    [1.    0.135]
    """

    k: Parameter = parameter(0, open_low=True)
    s: Parameter = parameter(0, open_low=True)

    def log_weight(self, t: Array) -> Array:
        return jnp.where(t == 0, 0, -_capped_exp(self.s * jnp.log(self.k * _positive(t))))

    @property
    def summable(self) -> Any:
        return self.k > 0

    def _long_run(self) -> Discount:
        """Return the discount that applies to the distant future: no discount if s < 1, or itself.

        An s above 1 raises InputError or, if it is traced, gives a gamma of NaN.
        """
        if not is_traced(self.s) and np.any(self.s > 1):
            return super()._long_run()
        xp = array_module(self.k, self.s)
        return Exponential(xp.select([self.s < 1, self.s == 1], [1.0, xp.exp(-self.k)], np.nan))


class Rachlin(_PowerLaw):
    """d(t) = 1 / (1 + k t^s), of Rachlin (2006). It is hyperbolic at s = 1, and summable above.

    Args:
        k: The rate, above 0.
        s: The sensitivity to time, above 0.

    >>> print(Rachlin(k=1.0, s=0.5)([0, 9]))
    [1.   0.25]
    """

    k: Parameter = parameter(0, open_low=True)
    s: Parameter = parameter(0, open_low=True)

    def log_weight(self, t: Array) -> Array:
        log_odds = jnp.log(self.k) + self.s * jnp.log(_positive(t))
        return jnp.where(t == 0, 0, -jnp.logaddexp(0, log_odds))

    @property
    def summable(self) -> Any:
        return self.s > 1

    def _summable_ranges(self, margin: float) -> dict[str, Range]:
        """Return the parameters' ranges, with s >= 1 + `margin` so that d has a finite sum."""
        return self._ranges() | {"s": Range(1 + margin)}


class Bounded(_Falling):
    """d(t) = 1 for t <= n, else 0: a planner who sees n steps ahead and discounts nothing.

    >>> print(Bounded(1)([0, 1, 2]))
    [1. 1. 0.]
    """

    n: int = static()

    def __post_init__(self) -> None:
        """Store `n` as an int, or raise InputError unless it is a whole number of at least 0."""
        vars(self)["n"] = check_count("Bounded's n", self.n, least=0)

    def weight(self, t: Array) -> Array:
        return (t <= self.n).astype(t.dtype)

    @property
    def reach(self) -> int:
        return self.n + 1


class Vector(Discount):
    """d(t) = weights[t], and 0 past the end. `fit` learns all but weights[0] = 1 as `"weights"`.

    It is NaN between whole times.

    >>> print(Vector([1, 0, 0.5])([1, 2, 3]))
    [0.  0.5 0. ]
    """

    weights: Float[AnyArray, "*batch T"] = parameter(0, 1, ndim=1)

    def __post_init__(self) -> None:
        """Raise InputError unless `weights` start at 1 and all lie in [0, 1], if not traced."""
        super().__post_init__()
        if not is_traced(self):
            self._check_weights(self.weights)

    def weight(self, t: Array) -> Array:
        """Return `weights[t]`, which is 0 past the end, and NaN where `t` is not a whole number."""
        weights = jnp.take(self.weights, t.astype(int), mode="fill", fill_value=0)
        return jnp.where(t % 1 == 0, weights, jnp.nan)

    @property
    def reach(self) -> int:
        return jnp.shape(self.weights)[-1]

    def _narrowed(self, limits: Range) -> Range:
        """Return the range in which `weights` are learnt, which holds weights[0] at 1."""
        return limits._replace(low=np.eye(1, self.reach)[0])


class _Truncated(Discount):
    """The discount `base` up to time `n`, and zero afterwards. `Discount.truncated` makes it."""

    base: Discount
    n: int = static()

    def __post_init__(self) -> None:
        """Store `n` as an int, or raise InputError unless it is a whole number of at least 0."""
        vars(self)["n"] = check_count("truncated's n", self.n, least=0)

    def __repr__(self) -> str:
        """Show the call that builds this discount, as in `Hyperbolic(k=1).truncated(5)`."""
        return f"{self.base!r}.truncated({self.n})"

    def weight(self, t: Array) -> Array:
        return jnp.where(t <= self.n, self.base.weight(t), 0)

    def log_weight(self, t: Array) -> Array:
        return jnp.where(t <= self.n, self.base.log_weight(t), -jnp.inf)

    def ratio(self, t: Array) -> Array:
        return jnp.where(t < self.n, self.base.ratio(t), 0)

    @property
    def reach(self) -> int:
        return min(self.n + 1, self.base.reach or self.n + 1)

    @property
    def may_revive(self) -> bool:
        return self.base.may_revive

    def _long_run(self) -> Discount:
        """Return the discount that `base` tends to in the distant future, truncated at `n` too."""
        return self.base._long_run().truncated(self.n)

    @property
    def _has_log(self) -> bool:
        """Whether `base` defines `log_weight` itself, so that log d(t) cannot underflow."""
        return self.base._has_log


def refuse_channels(reward: Any) -> None:
    """Raise InputError if `reward` is a dict of channels, since a discount sums one reward."""
    if isinstance(reward, Mapping):
        raise InputError(
            f"The reward has the channels {list(reward)}, and this agent sums one reward. Pass one "
            "of them, or give it an aggregator of each, as in Sum(0.9).of(name)."
        )


def _log(x: Array) -> Array:
    """Return log x, or -inf with a gradient of zero where x is zero or about to underflow."""
    real = x > jnp.finfo(x.dtype).tiny ** 0.4  # Below this, the second derivative overflows.
    return jnp.where(real, jnp.log(jnp.where(real, x, 1)), -jnp.inf)


def _capped_exp(x: Array) -> Array:
    """Return exp x, capped so that its square is finite and no derivative is 0 * inf."""
    return jnp.exp(jnp.minimum(x, 0.4 * np.log(jnp.finfo(x.dtype).max).item()))


def _power(gamma: Array, t: Array) -> Array:
    """Return gamma^t, with derivatives that are finite even at gamma = 0 and t = 0 or 1."""
    power = gamma ** jnp.where((t == 0) | (t == 1), 2, t)
    return jnp.where(t == 0, 1, jnp.where(t == 1, gamma, power))


def _positive(t: Array) -> Array:
    """Return `t` with 1 in place of 0, for a formula whose value at 0 is not used."""
    return jnp.where(t == 0, 1, t)
