"""Tests and intervals for a population, where the usual laws do not hold.

A spread cannot be negative, and between clusters a likelihood ratio is no chi-squared.
"""

import math

import numpy as np

from irlnx.estimation.diagnosis import FEW_CLUSTERS, Estimate
from irlnx.estimation.fitted import Fitted
from irlnx.estimation.population.search import Found, refitted
from irlnx.likelihood.population.mixture import Mixture
from irlnx.likelihood.population.specification import Population
from irlnx.progress import Report

_REFITS, _CLOSE = 12, 0.01
"""The most refits that look for the end of a profile, and the share by which its depth may err."""


def likelihood_ratio(
    population: Population, found: Estimate, tested: np.ndarray, df: int, statistic: float
) -> tuple[float, float]:
    """The p-value of a test of some entries, and the design effect that divides its statistic.

    With m spreads among those that are `tested`, each is estimated at zero half the time, so the
    statistic has a binomial mixture of chi-squared laws (Self and Liang 1987). Otherwise it is
    referred to an F law (Thomas and Rao 1987).
    """
    from scipy import special

    if spreads := int(np.isin(tested, population.spreads).sum()):
        laws, effect = np.arange(spreads + 1), population.weighting_effect
        chances = np.array([math.comb(spreads, i) for i in laws]) / 2**spreads
        tails = np.nan_to_num(special.chdtrc(df - laws, statistic / effect))
        return float(chances @ tails) if statistic > 0 else 1.0, effect
    effects = _design_effects(population, found, tested, statistic)
    # Unequal design effects widen the statistic's law, as fewer degrees of freedom would.
    effect, degrees = float(effects.mean()), found.degrees_of_freedom[tested].min()
    freedom, ratio = df * effect**2 / np.mean(effects**2), statistic / (df * effect)
    if np.isinf(degrees):
        return float(special.chdtrc(freedom, ratio * freedom)), effect
    return float(special.fdtrc(freedom, freedom * degrees, ratio)), effect


def _design_effects(
    population: Population, found: Estimate, tested: np.ndarray, statistic: float
) -> np.ndarray:
    """How many times the model's the variance is, along each principal axis of these entries."""
    if found.covariance is None:
        # Nothing was measured of how subjects vary, so only a model of that has a test.
        modelled = population.varying or len(population.classes) > 1
        return np.array([1.0 if modelled else np.nan])
    if found.clusters is None and found.inflation is None:
        return np.ones(1)
    block = np.ix_(tested, tested)
    covariance, values = found.covariance[block], found.params[tested]
    if not np.isfinite(covariance).all():
        unknown = found.model_covariance is None or FEW_CLUSTERS in found.status[tested]
        return np.array([np.nan if unknown else np.max(found.widening[tested]) ** 2])
    if found.model_covariance is None:  # Then it is what turns the statistic into Wald's.
        return np.array([statistic / (values @ np.linalg.lstsq(covariance, values)[0])])
    return np.linalg.eigvals(np.linalg.solve(found.model_covariance[block], covariance)).real


def spread_interval(spread: float, stderr: float, subjects: float, level: float) -> np.ndarray:
    """The interval of a standard deviation, given how many `subjects` show it.

    Each subject's own estimate would vary by the random effect and by their noise. The sum of those
    two variances has a chi-squared law, and the standard error shows how much of it is noise.
    """
    from scipy import special

    degrees = max(subjects - 1, 1)
    total = max(2 * spread * stderr * np.sqrt(degrees / 2), spread**2)
    quantiles = special.chdtri(degrees, [(1 - level) / 2, (1 + level) / 2])
    return np.sqrt(np.maximum(total * (degrees + 1) / quantiles - (total - spread**2), 0))


def from_bound(
    population: Population, found: Found, entry: int, level: float, report: Report
) -> np.ndarray:
    """The profile interval of an entry of the vector that is at a bound, or is a spread of zero."""
    estimate = found.estimate
    fitted = Fitted(Mixture.of(population), population.settings, estimate)
    threshold, space = fitted.depths(level)[entry], population.space
    if entry in population.spreads:
        threshold = fitted.half_widths(level)[entry] * np.sqrt(population.weighting_effect)
        low, high, origin, guess = 0.0, np.inf, 0.0, 0.3
    else:
        low, high, origin = space.low[entry], space.high[entry], estimate.params[entry]
        guess = space.constrain(space.unconstrain(space.start))[entry]
    line = fitted.line().only(entry)._replace(low=np.array(low), high=np.array(high))
    side = 1.0 if guess > origin else -1.0
    # Places outwards from the bound that are accepted and rejected, each with its depth.
    near, far, place = None, None, side * float(line.place(guess))
    for _ in range(_REFITS):
        value = float(line.value(side * place))
        height = refitted(population, found, {entry: value}, report)
        depth = np.sqrt(2 * max(estimate.log_likelihood - height, 1e-12))
        if abs(depth / threshold - 1) < _CLOSE:
            break
        if depth < threshold:
            near = place, depth
        else:
            far = place, depth
        if near is None or far is None:
            place += np.clip(np.log(threshold / depth), -2, 2)
        else:
            share = np.log(threshold / near[1]) / np.log(far[1] / near[1])
            place = near[0] + np.clip(share, 0.05, 0.95) * (far[0] - near[0])
    else:
        endless = high if side > 0 else low
        value = endless if far is None else float(line.value(side * far[0]))
    return np.array([low, value] if side > 0 else [value, high])
