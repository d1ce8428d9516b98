"""The map from a parameter's range onto the whole line, such as log k or logit gamma.

Subjects differ on that scale, intervals are nearer to symmetric on it, and samplers move on it.
The optimiser has coordinates of its own, in `ParameterSpace`, since it must be able to reach a
bound.
"""

from typing import Any, NamedTuple

import numpy as np

from irlnx.pytree import array_module

FURTHEST, _FURTHEST_IN_JAX = 300.0, 60.0
"""Beyond this on the unbounded scale a parameter no longer moves, so that it cannot overflow. JAX
may compute in float32, and so has the lower limit."""


class Link(NamedTuple):
    """An invertible map from a parameter's range onto the whole line, or an array of such maps.

    It is the logit for a range with two ends, and the log of the distance for a range with one. It
    takes NumPy's or JAX's arrays.

    Attributes:
        low: The lower end of each range.
        high: The upper end.
        unit: If None, a range with no end is left as it is. Otherwise it gets the inverse sinh in
            this unit, which is a log far from zero.

    >>> print(Link(0, 1).unbounded(0.5), Link(low=0).bounded(0.0))
    0.0 1.0
    """

    low: Any = -np.inf
    high: Any = np.inf
    unit: Any = None

    @property
    def name(self) -> str:
        """The map's name, for a single range: `"logit"`, `"log"`, or `""` if it has no end."""
        return ("", "log", "logit")[int(np.isfinite([self.low, self.high]).sum())]

    @property
    def has_end(self) -> Any:
        """Whether each range has at least one finite end."""
        return np.isfinite(self.low) | np.isfinite(self.high)

    def only(self, at: Any) -> "Link":
        """Return the links at these positions, from an array of them."""
        return Link(self.low[at], self.high[at], None if self.unit is None else self.unit[at])

    def unbounded(self, value: Any) -> Any:
        """Map values in the range to the whole line."""
        xp = array_module(value)
        with np.errstate(divide="ignore", invalid="ignore"):
            above = xp.log(xp.where(np.isfinite(self.low), value - self.low, 1))
            below = xp.log(xp.where(np.isfinite(self.high), self.high - value, 1))
            inside = xp.clip(above - below, -FURTHEST, FURTHEST)  # NaN if the range is one point.
        free = value if self.unit is None else xp.arcsinh(value / self.unit)
        return xp.where(self.has_end, inside, free)

    def bounded(self, place: Any) -> Any:
        """Map places on the whole line back into the range. It is the inverse of `unbounded`."""
        xp = array_module(place)
        has_low = np.isfinite(self.low)
        has_high = np.isfinite(self.high)
        if self.unit is None and not self.has_end.any():
            return place
        limit = FURTHEST if xp is np else _FURTHEST_IN_JAX
        odds = xp.exp(xp.clip(place, -limit, limit))
        low, high = xp.where(has_low, self.low, 0), xp.where(has_high, self.high, 0)
        one_end = xp.where(has_low, low + odds, high - 1 / odds)
        inside = xp.where(has_low & has_high, low + (high - low) / (1 + 1 / odds), one_end)
        free = place if self.unit is None else self.unit * (odds - 1 / odds) / 2
        return xp.where(self.has_end, inside, free)

    def slope(self, value: Any) -> Any:
        """Return the derivative of `bounded` at the place where it takes this value."""
        xp = array_module(value)
        with np.errstate(divide="ignore"):
            inverse = xp.divide(1, value - self.low) + xp.divide(1, self.high - value)
            inside = 1 / xp.where(self.has_end, inverse, 1)
        return xp.where(
            self.has_end, inside, 1 if self.unit is None else xp.hypot(value, self.unit)
        )
