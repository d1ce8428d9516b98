"""Likelihood-ratio tests, where the statistic has no plain chi-squared law.

A spread cannot be negative, and between clusters the statistic is larger than the model implies.
"""

import math

import numpy as np

from irlnx.estimation.diagnosis import FEW_CLUSTERS, Estimate


def p_with_spreads(statistic: float, df: int, spreads: int) -> float:
    """Return the p-value of a test of `df` parameters, of which so many are spreads of zero.

    Each spread is estimated at zero half the time, so the statistic has a binomial mixture of
    chi-squared laws (Self and Liang 1987).
    """
    from scipy import special

    laws = np.arange(spreads + 1)
    chances = np.array([math.comb(spreads, i) for i in laws]) / 2**spreads
    tails = np.nan_to_num(special.chdtrc(df - laws, statistic))
    return float(chances @ tails) if statistic > 0 else 1.0


def p_and_design_effect(
    found: Estimate, tested: np.ndarray, df: int, statistic: float
) -> tuple[float, float]:
    """Return the p-value of a test of the entries at `tested`, and their mean design effect.

    The statistic is divided by that, and referred to an F law (Thomas and Rao 1987).
    """
    from scipy import special

    effects = _design_effects(found, tested, statistic)
    # Unequal design effects widen the statistic's law, as fewer degrees of freedom would.
    effect, degrees = float(effects.mean()), found.degrees_of_freedom[tested].min()
    freedom, ratio = df * effect**2 / np.mean(effects**2), statistic / (df * effect)
    if np.isinf(degrees):
        return float(special.chdtrc(freedom, ratio * freedom)), effect
    return float(special.fdtrc(freedom, freedom * degrees, ratio)), effect


def _design_effects(found: Estimate, tested: np.ndarray, statistic: float) -> np.ndarray:
    """Return the variance over what the model implies, on each principal axis of some entries."""
    if found.covariance is None or (found.clusters is None and found.inflation is None):
        return np.ones(1)
    if not found.covered.all():
        return np.array([np.nan])
    block = np.ix_(tested, tested)
    covariance, values = found.covariance[block], found.params[tested]
    if not np.isfinite(covariance).all():
        unknown = found.model_covariance is None or FEW_CLUSTERS in found.status[tested]
        return np.array([np.nan if unknown else np.max(found.widening[tested]) ** 2])
    if found.model_covariance is None:  # Then it is what turns the statistic into Wald's.
        return np.array([statistic / (values @ np.linalg.lstsq(covariance, values)[0])])
    return np.linalg.eigvals(np.linalg.solve(found.model_covariance[block], covariance)).real
