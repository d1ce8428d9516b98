"""A finished fit, with Wald intervals and the helpers that all kinds of interval share."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from irlnx.errors import ConvergenceWarning, InputError
from irlnx.estimation.diagnosis import Estimate
from irlnx.likelihood.links import Link
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.options import Settings


def tails(level: float) -> list[float]:
    """Return the probabilities [(1 - level) / 2, (1 + level) / 2] at a central interval's ends.

    Raise InputError unless `level` is a number between 0 and 1.
    """
    if not hasattr(level, "__float__") or not 0 < level < 1:
        raise InputError(f"level is {level}; it must lie between 0 and 1, such as 0.95.")
    return [(1 - level) / 2, (1 + level) / 2]


def critical(level: float, degrees: Any = np.inf) -> Any:
    """Return the two-sided critical value of Student's t distribution at confidence `level`.

    `degrees` is the degrees of freedom, or an array of them. If it is infinite the distribution is
    the normal, so that `critical(0.95)` is 1.96.
    """
    from scipy import special

    tail = tails(level)[1]
    return np.where(np.isinf(degrees), special.ndtri(tail), special.stdtrit(degrees, tail))[()]


class Fitted(NamedTuple):
    """A finished fit: the objective, the settings with which it was maximised, and the estimate.

    Confidence intervals of every kind are computed from one of these. An entry is a position in the
    objective's vector of P parameters.
    """

    objective: Objective
    settings: Settings
    estimate: Estimate

    @property
    def scale(self) -> np.ndarray:
        """The typical size of a change in each parameter that affects the likelihood, [P]."""
        scale = self.objective.space.scale if self.estimate.scale is None else self.estimate.scale
        return np.asarray(scale, np.float64)

    @property
    def step_size(self) -> np.ndarray:
        """A step for each parameter, [P]: its standard error, if that is finite and positive.

        Otherwise the step is 5% of the size of the estimate or of its `scale`, whichever is larger.
        """
        stderr = self.estimate.stderr
        small = 0.05 * np.maximum(abs(self.estimate.params), self.scale)
        return np.where(np.isfinite(stderr) & (stderr > 0), stderr, small)

    def link(self, beyond: Any = 0.0) -> Link:
        """Return the `Link` that maps each parameter's range to an unbounded scale, as a log does.

        Each range is first extended by `beyond` at both ends, so that a bound itself can have a
        finite image. A parameter with no bound gets the inverse sinh in units of its `scale`.
        """
        space = self.objective.space
        return Link(np.asarray(space.low) - beyond, np.asarray(space.high) + beyond, self.scale)

    def half_widths(self, level: float) -> Float[np.ndarray, " P"]:
        """Return the half-width of each Wald interval at `level`, in standard errors."""
        return critical(level, self.estimate.degrees_of_freedom)

    def thresholds(self, level: float) -> Float[np.ndarray, " P"]:
        """Return each parameter's threshold for a likelihood-ratio test at confidence `level`.

        A value is rejected if its root deviance, sqrt(2 * (maximum - profile log-likelihood)),
        exceeds the threshold. That is 1.96 at 95% for independent decisions, and is adjusted for
        clusters and for estimated dynamics.
        """
        return self.half_widths(level) * self.estimate.widening

    def wald(self, level: float) -> Float[np.ndarray, "P 2"]:
        """Return each parameter's Wald interval: the estimate +/- a multiple of its standard error.

        The intervals have confidence `level`. They are extended for any bias, and clipped to the
        parameters' ranges.
        """
        found = self.estimate
        reach = np.outer(self.half_widths(level) * found.stderr, [-1, 1])
        return self.corrected(slice(None), found.params[:, None] + reach)

    def corrected(self, entries: Any, ends: Float[np.ndarray, "K 2"]) -> Float[np.ndarray, "K 2"]:
        """Extend K intervals to allow for the estimates' bias, and clip them to their ranges.

        `ends` has the lower and upper end for each of the parameters that `entries` indexes. If the
        estimate has a bias correction, the end on that side moves outwards by the correction.
        """
        space = self.objective.space
        if self.estimate.correction is not None:
            bias = self.estimate.correction[entries]
            ends = ends + np.stack([np.minimum(bias, 0), np.maximum(bias, 0)], 1)
        return np.clip(ends, space.low[entries, None], space.high[entries, None])

    def within_range(self, entries: Any, values: np.ndarray) -> np.ndarray:
        """Clip each row of `values` [K, N] to the range of the parameter that `entries` indexes.

        Values are kept a small margin above a lower bound that the range excludes.
        """
        space = self.objective.space
        with np.errstate(invalid="ignore"):
            room = np.minimum(self.estimate.params, space.start) - space.low
        low = space.low + np.where(space.open_low, self.settings.margin * room, 0)
        return np.clip(values, low[entries, None], space.high[entries, None])

    def check_refits(self) -> None:
        """Raise InputError if the fit used early stopping, since refits need true optima."""
        if self.settings.stops_early:
            raise InputError(
                "A profile or a bootstrap needs fits that reach their optimum, and with "
                "batch_size= or held_out= they stop short. Fit without those, or use the "
                "intervals 'wald' of a fit with standard errors."
            )


def warn_of_failures(good: np.ndarray, what: str) -> None:
    """Issue a ConvergenceWarning unless all the refits behind an interval converged.

    `good` marks the refits that converged, and `what` names them in the message, as in "bootstrap
    draws".
    """
    if not good.all():
        warnings.warn(
            f"The fit did not converge for {np.sum(~good)} of {len(good)} {what}.",
            ConvergenceWarning,
            stacklevel=5,
        )
