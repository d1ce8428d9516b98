"""The unbounded scale on which a parameter differs between subjects: log k, or logit gamma."""

from typing import Any, NamedTuple

import numpy as np

from irlnx.pytree import array_module

_FURTHEST, FURTHEST_REPORTED = 60.0, 300.0
"""Beyond this on the unbounded scale, a parameter no longer moves, so that it cannot overflow: in
a solve, and in NumPy."""


class Link(NamedTuple):
    """The map from a range onto the whole line. It takes NumPy's or JAX's arrays."""

    low: float = -np.inf
    high: float = np.inf

    @property
    def name(self) -> str:
        """`"logit"`, `"log"`, or `""` for a parameter that has no bounds."""
        return ("", "log", "logit")[int(np.isfinite(self).sum())]

    def unbounded(self, value: Any) -> Any:
        """The value on the unbounded scale."""
        xp = array_module(value)
        above = xp.log(value - self.low) if self.low > -np.inf else 0
        below = xp.log(self.high - value) if self.high < np.inf else 0
        return above - below if self.name else value

    def bounded(self, value: Any) -> Any:
        """The inverse of `unbounded`."""
        if not self.name:
            return value
        xp = array_module(value)
        limit = FURTHEST_REPORTED if xp is np else _FURTHEST
        odds = xp.exp(xp.clip(value, -limit, limit))
        if self.name == "logit":
            return self.low + (self.high - self.low) / (1 + 1 / odds)
        return self.low + odds if self.low > -np.inf else self.high - 1 / odds

    def slope(self, value: Any) -> Any:
        """The derivative of `bounded`, where it takes this value."""
        inverse = 1 / (value - self.low) + 1 / (self.high - value)
        return 1 / inverse if self.name else np.ones_like(value)


class Clipped(Link):
    """A range whose ends are values like any other, as zero is for a spread. The scale is kept."""

    def unbounded(self, value: Any) -> Any:
        return value

    def bounded(self, value: Any) -> Any:
        return np.clip(value, self.low, self.high)

    def slope(self, value: Any) -> Any:
        return np.ones_like(value)
