"""The bootstrap: refits to resampled subjects or episodes, and their percentile intervals."""

import numpy as np
from scipy import sparse

from irlnx.errors import InputError, check_count
from irlnx.estimation.diagnosis import NOT_IDENTIFIED, Estimate
from irlnx.estimation.fitted import Fitted, critical, warn_of_failures
from irlnx.estimation.maximum import estimate, in_groups
from irlnx.progress import Report


def resample(fitted: Fitted, draws: int, by_unit: sparse.csr_array, report: Report) -> np.ndarray:
    """Refit the model to `draws` bootstrap resamples, and return the estimates as [draws, P].

    `by_unit` has a row of outcome counts for each subject or episode, and its rows are drawn with
    replacement. Each refit starts from the original estimate, and sends its progress to `report`. A
    row of the result is NaN if its fit did not converge, and an entry is inf if its resample does
    not identify that parameter.
    """
    fitted.check_refits()
    rng = np.random.default_rng(fitted.settings.seed)
    if (units := by_unit.shape[0]) < 2:
        raise InputError(
            "A bootstrap resamples subjects or episodes, and there is only one. Use the default "
            "intervals instead."
        )

    def counts(at: slice) -> np.ndarray:
        """Draw a resample for each position in `at`, and return their counts as rows."""
        picks = (rng.integers(0, units, units) for _ in range(at.start, at.stop))
        return np.array([by_unit.T @ np.bincount(pick, minlength=units) for pick in picks])

    once = fitted.settings._replace(restarts=0, covariance="opg")
    draws = check_count("draws", draws, 2, 10**6)
    members: list[Estimate] = []
    for objectives in in_groups(fitted.objective, once, counts, draws):
        members += estimate(objectives, once, report, None, fitted.estimate.params)
    good = np.array([x.converged for x in members])
    warn_of_failures(good, "bootstrap draws, which are left out")
    unidentified = np.array([x.status == NOT_IDENTIFIED for x in members])
    return np.where(
        good[:, None], np.where(unidentified, np.inf, [x.params for x in members]), np.nan
    )


def percentiles(fitted: Fitted, drawn: np.ndarray, level: float, units: int) -> np.ndarray:
    """Return each parameter's bootstrap percentile interval, as [P, 2].

    The intervals are widened for a small number of units, for estimated dynamics and for any bias.

    Args:
        fitted: The original fit.
        drawn: The refitted parameters [draws, P]. Rows with NaN are dropped. An inf means that the
            parameter was not identified, and counts as its lower bound for the lower end and as its
            upper bound for the upper end.
        level: The confidence level, such as 0.95.
        units: How many subjects or episodes were resampled.
    """
    space, drawn = fitted.objective.space, drawn[~np.isnan(drawn).any(1)]
    if not len(drawn):
        return np.full((len(space.low), 2), np.nan)
    ends = (
        np.quantile(np.where(np.isinf(drawn), limit, drawn), tail, 0, method="inverted_cdf")
        for limit, tail in ((space.low, (1 - level) / 2), (space.high, (1 + level) / 2))
    )
    found = fitted.estimate
    wider = np.full(space.size, expansion(level, units))
    if found.inflation is not None:
        wider *= found.inflation  # The refits hold the dynamics fixed.
    centre = found.params[:, None]
    widened = centre + (np.stack(list(ends), 1) - centre) * wider[:, None]
    return fitted.corrected(slice(None), widened)


def expansion(level: float, units: int) -> float:
    """Return the factor by which to widen a percentile interval from few resampled units.

    With n `units` it is sqrt(n / (n - 1)) t / z, where t and z are the critical values at `level`
    of Student's distribution with n - 1 degrees of freedom and of the normal (Hesterberg 2015).
    """
    return float(critical(level, units - 1) / critical(level) * np.sqrt(units / (units - 1)))
