"""The p-values of likelihood-ratio tests whose statistic is not plainly chi-squared.

The statistic is twice the gain in log-likelihood. Its distribution changes if a tested parameter is
a standard deviation, which cannot be negative, or if decisions are clustered.
"""

import math

import numpy as np

from irlnx.estimation.diagnosis import FEW_CLUSTERS, Estimate


def p_with_spreads(statistic: float, df: int, spreads: int) -> float:
    """Return the p-value of a likelihood-ratio test that sets some random effects to zero.

    `statistic` is twice the gain in log-likelihood from `df` parameters, and `spreads` is how many
    of those are standard deviations of random effects. Under the null hypothesis each is estimated
    at zero half the time, so the statistic is a binomial mixture of chi-squared variables (Self and
    Liang 1987).
    """
    from scipy import special

    laws = np.arange(spreads + 1)
    chances = np.array([math.comb(spreads, i) for i in laws]) / 2**spreads
    tails = np.nan_to_num(special.chdtrc(df - laws, statistic))
    return float(chances @ tails) if statistic > 0 else 1.0


def p_and_design_effect(
    found: Estimate, tested: np.ndarray, df: int, statistic: float
) -> tuple[float, float]:
    """Return the p-value of a likelihood-ratio test, and the design effect that it allows for.

    The design effect is the mean factor by which clusters or estimated dynamics enlarge the tested
    parameters' variances. The statistic is divided by it, and compared with an F distribution, or
    with a chi-squared one if there are no clusters (Thomas and Rao 1987).

    Args:
        found: The fit of the larger model.
        tested: The indices of the parameters that the simpler model lacks.
        df: The test's degrees of freedom.
        statistic: Twice the larger model's gain in log-likelihood.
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
    """Return the factors by which clusters or estimated dynamics enlarge some variances.

    They are the eigenvalues of the covariance in `found` relative to the inverse information, for
    the parameters with the indices `tested`. Where those are not available there is one factor: 1
    if nothing enlarges the variances, NaN if it is unknown, or else an approximation, such as the
    likelihood-ratio `statistic` over Wald's.
    """
    is_plain = found.clusters is None and np.allclose(found.widening, 1)
    if found.covariance is None or is_plain:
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
