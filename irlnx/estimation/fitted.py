"""A finished fit as every kind of interval sees it, and the intervals that need no other fit."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from irlnx.errors import ConvergenceWarning, InputError
from irlnx.estimation.diagnosis import Estimate
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.options import Settings

_FURTHEST = 300.0
"""Beyond this on a `Line`, a parameter no longer moves, so that it cannot overflow."""


def critical(level: float, degrees: Any = np.inf) -> Any:
    """Half the width of an interval in standard errors, by Student's law."""
    from scipy import special

    if not hasattr(level, "__float__") or not 0 < level < 1:
        raise InputError(f"level is {level}; it must lie between 0 and 1, such as 0.95.")
    tail = (1 + level) / 2
    return np.where(np.isinf(degrees), special.ndtri(tail), special.stdtrit(degrees, tail))[()]


class Line(NamedTuple):
    """A map of each of some ranges onto the whole line, along which a likelihood is less skewed.

    It is the logit for a range with two ends, the log for one with one, and for the whole line the
    inverse sinh in `unit`s, which is a log far from zero.
    """

    low: np.ndarray
    high: np.ndarray
    unit: np.ndarray

    def only(self, at: Any) -> "Line":
        """The map of some of the ranges."""
        return Line(self.low[at], self.high[at], self.unit[at])

    def place(self, values: Any) -> np.ndarray:
        """Where these values lie on the line."""
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        with np.errstate(divide="ignore", invalid="ignore"):
            above = np.log(np.where(has_low, values - self.low, 1))
            below = np.log(np.where(has_high, self.high - values, 1))
        places = np.where(has_low | has_high, above - below, np.arcsinh(values / self.unit))
        return np.clip(places, -_FURTHEST, _FURTHEST)

    def value(self, places: Any) -> np.ndarray:
        """The inverse of `place`."""
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        odds = np.exp(np.clip(places, -_FURTHEST, _FURTHEST))
        with np.errstate(invalid="ignore"):
            between = self.low + (self.high - self.low) / (1 + 1 / odds)
        one_end = np.where(has_low, self.low + odds, self.high - 1 / odds)
        bounded = np.where(has_low & has_high, between, one_end)
        return np.where(has_low | has_high, bounded, self.unit * (odds - 1 / odds) / 2)

    def slope(self, values: Any) -> np.ndarray:
        """The derivative of `place`."""
        with np.errstate(divide="ignore"):
            bounded = 1 / (values - self.low) + 1 / (self.high - values)
        free = np.isinf(self.low) & np.isinf(self.high)
        return np.where(free, 1 / np.hypot(values, self.unit), bounded)


class Fitted(NamedTuple):
    """An objective, how it was maximised, and the result."""

    objective: Objective
    settings: Settings
    estimate: Estimate

    @property
    def scale(self) -> np.ndarray:
        """The change in each entry that matters."""
        scale = self.objective.space.scale if self.estimate.scale is None else self.estimate.scale
        return np.asarray(scale, np.float64)

    @property
    def step_size(self) -> np.ndarray:
        """Each entry's standard error, or failing that a small step."""
        stderr, small = (
            self.estimate.stderr,
            0.05 * np.maximum(abs(self.estimate.params), self.scale),
        )
        return np.where(np.isfinite(stderr) & (stderr > 0), stderr, small)

    def line(self, beyond: Any = 0.0) -> Line:
        """The line of each entry, for a range that reaches so far `beyond` its own."""
        space = self.objective.space
        return Line(np.asarray(space.low) - beyond, np.asarray(space.high) + beyond, self.scale)

    def half_widths(self, level: float) -> Float[np.ndarray, " P"]:
        """How many standard errors each entry's interval reaches."""
        return critical(level, self.estimate.degrees_of_freedom)

    def depths(self, level: float) -> Float[np.ndarray, " P"]:
        """The root of the deviance at which each entry is rejected, given all sources of noise."""
        return self.half_widths(level) * self.estimate.widening

    def wald(self, level: float) -> Float[np.ndarray, "P 2"]:
        """The estimate give or take its standard error, cut to its range."""
        found = self.estimate
        reach = np.outer(self.half_widths(level) * found.stderr, [-1, 1])
        return self.corrected(slice(None), found.params[:, None] + reach)

    def corrected(self, entries: Any, ends: Float[np.ndarray, "K 2"]) -> Float[np.ndarray, "K 2"]:
        """The ends of intervals, reaching over any bias that the estimate may have."""
        space = self.objective.space
        if self.estimate.correction is not None:
            bias = self.estimate.correction[entries]
            ends = ends + np.stack([np.minimum(bias, 0), np.maximum(bias, 0)], 1)
        return np.clip(ends, space.low[entries, None], space.high[entries, None])

    def within_range(self, entries: Any, values: np.ndarray) -> np.ndarray:
        """`values`, [K, N], cut to the ranges of `entries` and kept off an open end."""
        space = self.objective.space
        with np.errstate(invalid="ignore"):
            room = np.minimum(self.estimate.params, space.start) - space.low
        low = space.low + np.where(space.open_low, self.settings.margin * room, 0)
        return np.clip(values, low[entries, None], space.high[entries, None])

    def check_refits(self) -> None:
        """Refuse to fit again what never reaches an optimum."""
        if self.settings.stops_early:
            raise InputError(
                "A profile or a bootstrap needs fits that reach their optimum, and with "
                "batch_size= or held_out= they stop short. Fit without those, or use the "
                "intervals 'wald' of a fit with standard errors."
            )


def warn_of_failures(good: np.ndarray, what: str) -> None:
    """Warn if some of the fits behind an interval did not converge."""
    if not good.all():
        warnings.warn(
            f"The fit did not converge for {np.sum(~good)} of {len(good)} {what}.",
            ConvergenceWarning,
            stacklevel=5,
        )
