"""Estimates from resamplings of whole subjects or episodes, and intervals from those."""

import numpy as np
from scipy import sparse

from irlnx.errors import InputError, check_count
from irlnx.estimation.diagnosis import NOT_IDENTIFIED, Estimate
from irlnx.estimation.fitted import Fitted, critical, warn_of_failures
from irlnx.estimation.maximum import estimate, in_groups
from irlnx.progress import Report


def resample(fitted: Fitted, draws: int, by_unit: sparse.csr_array, report: Report) -> np.ndarray:
    """[draws, P]: estimates from resampled data; NaN if a fit failed, inf if not identified.

    `by_unit` has a row of counts for each subject or episode that is resampled.
    """
    fitted.check_refits()
    rng = np.random.default_rng(fitted.settings.seed)
    if (units := by_unit.shape[0]) < 2:
        raise InputError(
            "A bootstrap resamples subjects or episodes, and there is only one. Use the default "
            "intervals instead."
        )

    def counts(at: slice) -> np.ndarray:
        picks = (rng.integers(0, units, units) for _ in range(at.start, at.stop))
        return np.array([by_unit.T @ np.bincount(pick, minlength=units) for pick in picks])

    once, members = fitted.settings._replace(restarts=0, covariance="opg"), list[Estimate]()
    for objectives in in_groups(
        fitted.objective, once, counts, check_count("draws", draws, 2, 10**6)
    ):
        members += estimate(objectives, once, report, None, fitted.estimate.params)
    good = np.array([x.converged for x in members])
    warn_of_failures(good, "bootstrap draws, which are left out")
    unidentified = np.array([x.status == NOT_IDENTIFIED for x in members])
    return np.where(
        good[:, None], np.where(unidentified, np.inf, [x.params for x in members]), np.nan
    )


def percentiles(fitted: Fitted, drawn: np.ndarray, level: float, units: int) -> np.ndarray:
    """[P, 2] from resamplings of so many units. A draw that frees an entry counts at both ends."""
    space, drawn = fitted.objective.space, drawn[~np.isnan(drawn).any(1)]
    if not len(drawn):
        return np.full((len(space.low), 2), np.nan)
    ends = (
        np.quantile(np.where(np.isinf(drawn), limit, drawn), tail, 0, method="inverted_cdf")
        for limit, tail in ((space.low, (1 - level) / 2), (space.high, (1 + level) / 2))
    )
    found, everything = fitted.estimate, slice(None)
    wider = np.full(space.size, expansion(level, units))
    if found.inflation is not None:
        wider *= found.inflation  # The refits hold the dynamics fixed.
    centre = found.params[:, None]
    return fitted.corrected(
        everything, centre + (np.stack(list(ends), 1) - centre) * wider[:, None]
    )


def expansion(level: float, units: int) -> float:
    """How many times too narrow a bootstrap of so few units is (Hesterberg 2015)."""
    return float(critical(level, units - 1) / critical(level) * np.sqrt(units / (units - 1)))
