"""Intervals for a population's parameters where Wald's do not hold.

Those are the standard deviations of random effects, called spreads, and estimates at a bound.
"""

import numpy as np

from irlnx.estimation.fitted import Fitted
from irlnx.estimation.population.search import Found, refitted
from irlnx.likelihood.population.population import Population
from irlnx.progress import Report

_REFITS, _CLOSE = 12, 0.01
"""The most refits that look for the end of a profile, and the share by which its depth may err."""


def weighting_effect(population: Population) -> float:
    """Return the mean factor by which sampling weights inflate a likelihood-ratio statistic.

    It is sum(w^2) / sum(w), which is 1 if there are no weights.
    """
    weights = population.weights
    return float(weights @ weights / weights.sum())


def spread_interval(spread: float, stderr: float, subjects: float, level: float) -> np.ndarray:
    """Return the interval (low, high) at `level` for a random effect's standard deviation.

    `spread` is its estimate, `stderr` its standard error, and `subjects` the effective number of
    subjects. Each subject's own estimate would vary by the random effect and by their noise. The
    sum of those two variances is scaled chi-squared, and the standard error shows how much is
    noise.
    """
    from scipy import special

    degrees = max(subjects - 1, 1)
    total = max(2 * spread * stderr * np.sqrt(degrees / 2), spread**2)
    quantiles = special.chdtri(degrees, [(1 - level) / 2, (1 + level) / 2])
    return np.sqrt(np.maximum(total * (degrees + 1) / quantiles - (total - spread**2), 0))


def profile_interval(
    population: Population, found: Found, entry: int, level: float, report: Report
) -> np.ndarray:
    """Return the profile-likelihood interval (low, high) at `level` of a population's parameter.

    `entry` is the parameter's index in the vector, and `found` is the fit. The ends for a random
    effect's standard deviation are never negative, whatever its sign in the vector. Refits are
    costly and cannot be batched, so each end is found by a short secant search. If that meets no
    rejected value, the end is the range's bound.
    """
    estimate, space = found.estimate, population.space
    fitted = Fitted(population.objective, population.settings, estimate)
    threshold, link = fitted.thresholds(level)[entry], fitted.link().only(entry)
    origin, sign = estimate.params[entry], 1.0
    guess = space.constrain(space.unconstrain(space.start))[entry]
    if population.is_spread[entry]:
        threshold = fitted.half_widths(level)[entry] * np.sqrt(weighting_effect(population))
        link, guess = link._replace(low=0.0), 0.3
        origin, sign = abs(origin), np.copysign(1, origin)

    def depth_at(value: float) -> float:
        """Refit with the parameter held at `value`; return sqrt(2 * the fall in log-likelihood)."""
        end = refitted(population, found, {entry: sign * value}, report)
        return np.sqrt(2 * max(estimate.log_likelihood - end.value, 1e-12))

    def end_from(place: float, side: float) -> float:
        """Return the interval's lower end if `side` is -1, or its upper end if it is 1.

        The search starts at `place`: a position on the parameter's unbounded scale, times `side`.
        """
        near = far = None  # Places that are accepted and rejected, each with its depth.
        if not at_bound:
            near = side * float(link.unbounded(origin)), 0.0
        for attempt in range(_REFITS):
            value = float(link.bounded(side * place))
            depth = depth_at(value)
            if abs(depth / threshold - 1) < _CLOSE:
                return value
            if depth < threshold:
                near = place, depth
            else:
                far = place, depth
            if near is None or far is None:
                # Where the profile flattens, steps in proportion to the shortfall would stall.
                shortfall = np.log(threshold / depth)
                place += np.sign(shortfall) * min(max(abs(shortfall), 0.05 * 2**attempt), 2)
                continue
            # From a bound the depth grows as a power of the distance, and else about linearly.
            scale = np.log if at_bound else np.positive
            share = (scale(threshold) - scale(near[1])) / (scale(far[1]) - scale(near[1]))
            place = near[0] + np.clip(share, 0.05, 0.95) * (far[0] - near[0])
        if far is None:
            return link.high if side > 0 else link.low
        return float(link.bounded(side * far[0]))

    at_bound = estimate.status[entry] == "at bound"
    if at_bound and guess > origin:
        return np.array([link.low, end_from(float(link.unbounded(guess)), 1)])
    if at_bound:
        return np.array([end_from(-float(link.unbounded(guess)), -1), link.high])
    step = min(fitted.half_widths(level)[entry] * fitted.step_size[entry] / link.slope(origin), 2)
    return np.array([end_from(x * float(link.unbounded(origin)) + step, x) for x in (-1, 1)])
