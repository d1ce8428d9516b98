"""Confidence intervals: from standard errors, from the profile likelihood, and by the bootstrap."""

import warnings
from typing import Any

import numpy as np
from scipy import special

from irlnx.errors import ConvergenceWarning, InputError, check_count
from irlnx.fitting.descent import Report
from irlnx.fitting.inputs import Inputs
from irlnx.fitting.problem import margin
from irlnx.fitting.report import FLAT, Finding, verdict
from irlnx.fitting.search import findings, in_turns, maximise

METHODS = ("wald", "profile", "bootstrap")

_LADDER = np.array([0.5, 1, 1.5, 2, 2.5, 3, 4, 8])
"""Distances from the estimate, in standard errors, at which a profile is first taken."""

_REACHES = 5
"""How many times the ladder is stretched, 16-fold, before an interval is called endless."""

_ZOOMS = 2

_BETTER = 0.05
"""A gain in log-likelihood that shows the estimate not to be the optimum."""


def critical(level: float, clusters: int | None = None) -> float:
    """Half the width of an interval in standard errors: normal, or Student's for clusters."""
    if not 0 < level < 1:
        raise InputError(f"level is {level}; it must lie between 0 and 1, such as 0.95.")
    return float(special.stdtrit(clusters - 1 if clusters else np.inf, (1 + level) / 2))


def wald(inputs: Inputs, found: Finding, level: float) -> np.ndarray:
    """[P, 2]: the estimate give or take its standard error, cut to its range."""
    space = inputs.problem.space
    ends = found.natural + critical(level, found.clusters) * np.outer([-1, 1], found.stderr)
    return np.clip(ends, space.low, space.high).T


def profile(
    inputs: Inputs, found: Finding, entries: Any, values: Any, report: Report
) -> np.ndarray:
    """The highest log-likelihood with each of `entries` held at its one of `values`."""
    problems, starts, space = [], [], inputs.problem.space
    for entry, value in zip(entries, values, strict=True):
        held = np.arange(len(space.low)) == entry
        pinned = space._with(
            low=np.where(held, value, space.low), high=np.where(held, value, space.high)
        )
        problems.append(inputs.problem._with(space=pinned))
        starts.append(pinned.free(np.where(held, value, found.natural)))
    optima = maximise(inputs, problems, np.array(starts), report)
    good = np.array([verdict(inputs.problem, x.descent, inputs.settings, None)[0] for x in optima])
    _warn_of_failures(good, "points of the profile, which may be too low there")
    return np.array([-x.descent.loss for x in optima], np.float64) * found.n_decisions


def inside(inputs: Inputs, found: Finding, entries: Any, values: np.ndarray) -> np.ndarray:
    """`values`, [N, K], cut to the ranges of `entries` and kept off an open end."""
    space = inputs.problem.space
    with np.errstate(invalid="ignore"):
        gap = np.where(space.open_low, margin(inputs.dtype) * (found.natural - space.low), 0)
    return np.clip(values, (space.low + gap)[entries, None], space.high[entries, None])


def stride(inputs: Inputs, found: Finding) -> np.ndarray:
    """Each entry's standard error, or failing that a small step."""
    small = 0.05 * np.maximum(np.abs(found.natural), inputs.problem.space.scale)
    return np.where(np.isfinite(found.stderr) & (found.stderr > 0), found.stderr, small)


def profile_ends(
    inputs: Inputs, found: Finding, wanted: np.ndarray, level: float, report: Report
) -> np.ndarray:
    """[N, 2]: the outermost values of each entry that a likelihood-ratio test does not reject.

    All ends are searched together. The outermost is kept since a profile with jumps can cross the
    threshold more than once.
    """
    entries, sides = wanted.repeat(2), np.tile([-1.0, 1.0], len(wanted))
    threshold, best = critical(level), found.log_likelihood
    # Each end lies between `near`, which is accepted, and `far`. Their depths are sqrt(deviance).
    near, far = found.natural[entries], np.full(len(entries), np.nan)
    near_depth, far_depth = np.zeros(len(entries)), np.zeros(len(entries))

    def probe(at: np.ndarray, values: np.ndarray) -> None:
        nonlocal best
        heights = profile(
            inputs, found, entries[at].repeat(values.shape[1]), values.ravel(), report
        )
        best = np.fmax.reduce(heights, initial=best)
        depths = np.sqrt(2 * np.maximum(found.log_likelihood - heights, 0)).reshape(values.shape)
        for i, row, depth in zip(at, values, depths, strict=True):
            last = max(np.flatnonzero(depth <= threshold), default=-1)
            if last >= 0:
                near[i], near_depth[i] = row[last], depth[last]
            if last + 1 < len(row):
                far[i], far_depth[i] = row[last + 1], depth[last + 1]

    limits = inside(inputs, found, entries, sides[:, None] * np.inf)[:, 0]
    steps = (sides * stride(inputs, found)[entries])[:, None] * _LADDER
    for reach in range(_REACHES):
        if (at := np.flatnonzero(np.isnan(far) & (near != limits))).size:
            probe(at, inside(inputs, found, entries[at], near[at, None] + 16**reach * steps[at]))
    bracketed = np.flatnonzero(~np.isnan(far))
    for _ in range(_ZOOMS if bracketed.size else 0):
        probe(bracketed, np.linspace(near, far, 5)[1:-1].T[bracketed])
    if best > found.log_likelihood + _BETTER:
        warnings.warn(
            f"The profile reaches a log-likelihood {best - found.log_likelihood:.3g} above the "
            "fit's, so the intervals are too wide. Fit again with restarts=.",
            ConvergenceWarning,
            stacklevel=3,
        )
    space = inputs.problem.space
    with np.errstate(all="ignore"):
        share = np.nan_to_num((threshold - near_depth) / (far_depth - near_depth))
    endless = np.where(sides < 0, space.low[entries], space.high[entries])
    return np.where(np.isnan(far), endless, near + share * (far - near)).reshape(-1, 2)


def bootstrap(
    inputs: Inputs, found: Finding, draws: int, by: str | None, report: Report
) -> np.ndarray:
    """[draws, P]: estimates from resampled data; NaN if a fit failed, inf if not identified."""
    tallies, rng = inputs.tallies(by), np.random.default_rng(inputs.seed)
    if (units := tallies.shape[0]) < 2:
        raise InputError("A bootstrap resamples subjects or episodes, and there is only one.")

    def counts(at: slice) -> np.ndarray:
        picks = (rng.integers(0, units, units) for _ in range(at.start, at.stop))
        return np.array([tallies.T @ np.bincount(pick, minlength=units) for pick in picks])

    once, members = inputs.searching(restarts=0, covariance="opg"), list[Finding]()
    for problems in in_turns(once, counts, check_count("draws", draws, 2)):
        members += findings(once, problems, report, None, found.natural)
    good = np.array([x.converged for x in members])
    _warn_of_failures(good, "bootstrap draws, which are left out")
    loose = np.array([x.status == FLAT[0] for x in members])
    return np.where(good[:, None], np.where(loose, np.inf, [x.natural for x in members]), np.nan)


def percentiles(inputs: Inputs, drawn: np.ndarray, level: float) -> np.ndarray:
    """[P, 2] from the bootstrap. A draw that leaves an entry free counts at both ends of it."""
    space, drawn = inputs.problem.space, drawn[~np.isnan(drawn).any(1)]
    if not len(drawn):
        return np.full((len(space.low), 2), np.nan)
    ends = (
        np.quantile(np.where(np.isinf(drawn), limit, drawn), tail, 0, method="inverted_cdf")
        for limit, tail in ((space.low, (1 - level) / 2), (space.high, (1 + level) / 2))
    )
    return np.stack(list(ends), 1)


def _warn_of_failures(good: np.ndarray, what: str) -> None:
    if not good.all():
        warnings.warn(
            f"The fit did not converge for {np.sum(~good)} of {len(good)} {what}.",
            ConvergenceWarning,
            stacklevel=4,
        )
