"""Confidence intervals: from standard errors, from the profile likelihood, and by the bootstrap."""

import statistics
import warnings
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from irlnx.errors import ConvergenceWarning, InputError, check_count
from irlnx.fitting.estimation import estimate, in_groups
from irlnx.fitting.inference.diagnosis import NOT_IDENTIFIED, SEVERAL, Estimate, verdict
from irlnx.fitting.objective import Objective
from irlnx.fitting.optimise.multistart import minimise
from irlnx.fitting.options import Settings
from irlnx.progress import Report
from irlnx.pytree import member

METHODS = ("wald", "profile", "bootstrap")

_LADDER = np.array([0.5, 1, 1.5, 2, 2.5, 3, 4, 8])
"""Distances from the estimate, in standard errors, at which a profile is first taken."""

_REACHES = 5
"""How many times the ladder is stretched, 16-fold, before an interval is called endless."""

_ZOOMS = 2

_BETTER = 0.05
"""A gain in log-likelihood that shows the estimate not to be the optimum."""


class Fitted(NamedTuple):
    """An objective, how it was maximised, and the result."""

    objective: Objective
    settings: Settings
    estimate: Estimate


Probe = tuple[Fitted, Any, Any]
"""A fit, some of its entries, and a value at which to hold each."""

Pieces = list[list[tuple[float, float]]]
"""For each entry, its intervals."""


def critical(level: float, clusters: int | None = None) -> float:
    """Half the width of an interval in standard errors: normal, or Student's for clusters."""
    if not 0 < level < 1:
        raise InputError(f"level is {level}; it must lie between 0 and 1, such as 0.95.")
    if not clusters:
        return statistics.NormalDist().inv_cdf((1 + level) / 2)
    from scipy import special

    return float(special.stdtrit(clusters - 1, (1 + level) / 2))


def wald(fitted: Fitted, level: float) -> np.ndarray:
    """[P, 2]: the estimate give or take its standard error, cut to its range."""
    space = fitted.objective.space
    ends = fitted.estimate.params + critical(level, fitted.estimate.clusters) * np.outer(
        [-1, 1], fitted.estimate.stderr
    )
    if (correction := fitted.estimate.correction) is not None:
        ends += [np.minimum(correction, 0), np.maximum(correction, 0)]
    return np.clip(ends, space.low, space.high).T


def widened(fitted: Fitted, entries: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """`ends`, [N, 2], from refits that hold the dynamics fixed, allowing for their estimation."""
    found, space = fitted.estimate, fitted.objective.space
    if found.inflation is None:
        return ends
    centre = found.params[entries, None]
    wider = centre + (ends - centre) * found.inflation[entries, None]
    return np.clip(wider, space.low[entries, None], space.high[entries, None])


def normal_draws(fitted: Fitted, level: float, count: int = 256) -> np.ndarray:
    """[count, P] from the estimates' normal law, as Krinsky and Robb (1986) draw them.

    They are Sobol' points, whose percentiles settle sooner than random ones'. An entry at a bound
    stays there, and one that has no standard error is not finite.
    """
    from scipy import special
    from scipy.stats import qmc

    found, everything = fitted.estimate, np.arange(fitted.objective.space.size)
    assert found.covariance is not None
    at = np.flatnonzero(fitted.objective.space.estimated & (found.status != "at bound"))
    points, stderr = np.tile(found.params, (count, 1)), found.stderr[at]
    if not np.isfinite(stderr).all():
        return np.nan * points
    if at.size:
        values, axes = np.linalg.eigh(found.covariance[np.ix_(at, at)] / np.outer(stderr, stderr))
        normal = special.ndtri(qmc.Sobol(len(at), rng=0).random(count))
        moves = normal @ (axes * np.sqrt(values.clip(0))).T[::-1] * stderr
        points[:, at] += moves * critical(level, found.clusters) / critical(level)
    return within_range(fitted, everything, points.T).T


def methods(found: Estimate, method: str | None, otherwise: str) -> np.ndarray:
    """Each entry's `method`; by default Wald's where that can be trusted, and else `otherwise`."""
    usable = np.isfinite(found.stderr) | np.isin(found.status, (NOT_IDENTIFIED, "few clusters"))
    chosen = np.where(usable & (found.status != SEVERAL), "wald", otherwise)
    return chosen if method is None else np.full(len(chosen), method)


def profile(probes: Sequence[Probe], report: Report) -> list[np.ndarray]:
    """For each probe, the highest log-likelihood with each entry held at its one of the values."""
    objectives, starts, (example, settings, _) = [], [], probes[0][0]
    _check_refits(settings)
    for (objective, _, found), entries, values in probes:
        optima = [found.params, *(params for _, params in found.rivals)]
        for entry, value in zip(entries, values, strict=True):
            space = objective.space.holding(entry, value)
            objectives.append(objective._with(space=space))
            nearest = optima[np.argmin([abs(params[entry] - value) for params in optima])]
            starts.append(space.unconstrain(np.clip(nearest, space.low, space.high)))
    ends = minimise(objectives, np.array(starts), settings, report).best
    good = [verdict(example, member(ends, i), settings, None)[0] for i in range(len(starts))]
    _warn_of_failures(np.array(good), "points of the profile, which may be too low there")
    losses = np.split(ends.loss.astype(np.float64), np.cumsum([len(x[1]) for x in probes])[:-1])
    fits = (probe[0].estimate for probe in probes)
    return [at.penalty - x * at.n_decisions for x, at in zip(losses, fits, strict=True)]


def within_range(fitted: Fitted, entries: Any, values: np.ndarray) -> np.ndarray:
    """`values`, [N, K], cut to the ranges of `entries` and kept off an open end."""
    space = fitted.objective.space
    with np.errstate(invalid="ignore"):
        gap = np.where(
            space.open_low, fitted.settings.margin * (fitted.estimate.params - space.low), 0
        )
    return np.clip(values, (space.low + gap)[entries, None], space.high[entries, None])


def step_size(fitted: Fitted) -> np.ndarray:
    """Each entry's standard error, or failing that a small step."""
    found = fitted.estimate
    scale = fitted.objective.space.scale if found.scale is None else found.scale
    small = 0.05 * np.maximum(np.abs(found.params), scale)
    return np.where(np.isfinite(found.stderr) & (found.stderr > 0), found.stderr, small)


def profile_pieces(
    jobs: Sequence[tuple[Fitted, np.ndarray]], level: float, report: Report
) -> list[Pieces]:
    """For each fit and each of its entries, the intervals that a likelihood-ratio test accepts.

    The fits must have one shape. Their searches go in step, so that each round is one batch.
    """
    searches, found = [_pieces(*job, level) for job in jobs], dict[int, Pieces]()
    answers: dict[int, Any] = dict.fromkeys(range(len(jobs)))
    while answers:
        probes = {}
        for i, heights in answers.items():
            try:
                probes[i] = searches[i].send(heights)
            except StopIteration as end:
                found[i] = end.value
        heights = profile(list(probes.values()), report) if probes else []
        answers = dict(zip(probes, heights, strict=True))
    return [found[i] for i in range(len(jobs))]


def _pieces(fitted: Fitted, wanted: np.ndarray, level: float) -> Generator[Probe, Any, Pieces]:
    """There is an interval round each optimum that the test accepts, unless they overlap."""
    found = fitted.estimate
    least = found.log_likelihood - critical(level) ** 2 / 2
    optima = [(found.log_likelihood, found.params), *(x for x in found.rivals if x[0] > least)]
    heights, centres = (np.array(x) for x in zip(*optima, strict=True))
    ends = yield from _profile_ends(fitted, wanted, heights, centres[:, wanted].T, level)
    pieces: Pieces = [[] for _ in wanted]
    for merged, each in zip(pieces, ends.tolist(), strict=True):
        for low, high in sorted(each):
            if merged and low <= merged[-1][1]:
                low, high = merged[-1][0], max(high, merged.pop()[1])
            merged.append((low, high))
    return pieces


def _profile_ends(
    fitted: Fitted, wanted: np.ndarray, heights: np.ndarray, centres: np.ndarray, level: float
) -> Generator[Probe, Any, np.ndarray]:
    """[N, K, 2]: how far either side of K optima each entry goes before it is rejected.

    All ends are searched together. The outermost is kept, since a profile with jumps can cross the
    threshold more than once. A search that gets halfway to the next optimum stops there.
    """
    entries, sides = wanted.repeat(2 * len(heights)), np.tile([-1.0, 1.0], centres.size)
    threshold, best = critical(level), fitted.estimate.log_likelihood
    # Each end lies between `near`, which is accepted, and `far`. Their depths are sqrt(deviance).
    near, far = centres.repeat(2), np.full(len(entries), np.nan)
    near_depth = np.resize(np.sqrt(2 * np.maximum(best - heights, 0)).repeat(2), len(entries))
    far_depth = np.zeros(len(entries))

    def probe(at: np.ndarray, values: np.ndarray) -> Generator[Probe, Any, None]:
        nonlocal best
        heights = yield fitted, entries[at].repeat(values.shape[1]), values.ravel()
        best = np.fmax.reduce(heights, initial=best)
        depths = np.sqrt(2 * np.maximum(fitted.estimate.log_likelihood - heights, 0)).reshape(
            values.shape
        )
        for i, row, depth in zip(at, values, depths, strict=True):
            last = max(np.flatnonzero(depth <= threshold), default=-1)
            if last >= 0:
                near[i], near_depth[i] = row[last], depth[last]
            if last + 1 < len(row):
                far[i], far_depth[i] = row[last + 1], depth[last + 1]

    limits = within_range(fitted, entries, sides[:, None] * np.inf)[:, 0]
    outward = sides[:, None] * centres.repeat(2 * len(heights), 0)
    following = sides * np.where(outward > (sides * near)[:, None], outward, np.inf).min(1)
    limits = np.where(np.isfinite(following), (near + following) / 2, limits)
    steps = (sides * step_size(fitted)[entries])[:, None] * _LADDER
    for reach in range(_REACHES):
        if (at := np.flatnonzero(np.isnan(far) & (near != limits))).size:
            span = np.sort([near[at], limits[at]], 0)[..., None]
            yield from probe(at, np.clip(near[at, None] + 16**reach * steps[at], *span))
    bracketed = np.flatnonzero(~np.isnan(far))
    for _ in range(_ZOOMS if bracketed.size else 0):
        yield from probe(bracketed, np.linspace(near, far, 5)[1:-1].T[bracketed])
    if (gain := best - fitted.estimate.log_likelihood) > _BETTER:
        warnings.warn(
            f"The profile reaches a log-likelihood {gain:.3g} above the "
            "fit's, so the intervals are too wide. Fit again with restarts=.",
            ConvergenceWarning,
            stacklevel=5,
        )
    space = fitted.objective.space
    with np.errstate(all="ignore"):
        share = np.nan_to_num((threshold - near_depth) / (far_depth - near_depth))
    endless = np.where(sides < 0, space.low[entries], space.high[entries])
    endless = np.where(np.isfinite(following), limits, endless)
    return np.where(np.isnan(far), endless, near + share * (far - near)).reshape(*centres.shape, 2)


def bootstrap(fitted: Fitted, draws: int, by_unit: sparse.csr_array, report: Report) -> np.ndarray:
    """[draws, P]: estimates from resampled data; NaN if a fit failed, inf if not identified.

    `by_unit` has a row of counts for each subject or episode that is resampled.
    """
    _check_refits(fitted.settings)
    rng = np.random.default_rng(fitted.settings.seed)
    if (units := by_unit.shape[0]) < 2:
        raise InputError("A bootstrap resamples subjects or episodes, and there is only one.")

    def counts(at: slice) -> np.ndarray:
        picks = (rng.integers(0, units, units) for _ in range(at.start, at.stop))
        return np.array([by_unit.T @ np.bincount(pick, minlength=units) for pick in picks])

    once, members = fitted.settings._replace(restarts=0, covariance="opg"), list[Estimate]()
    for objectives in in_groups(
        fitted.objective, once, counts, check_count("draws", draws, 2, 10**6)
    ):
        members += estimate(objectives, once, report, None, fitted.estimate.params)
    good = np.array([x.converged for x in members])
    _warn_of_failures(good, "bootstrap draws, which are left out")
    unidentified = np.array([x.status == NOT_IDENTIFIED for x in members])
    return np.where(
        good[:, None], np.where(unidentified, np.inf, [x.params for x in members]), np.nan
    )


def percentiles(fitted: Fitted, drawn: np.ndarray, level: float) -> np.ndarray:
    """[P, 2] from the bootstrap. A draw that leaves an entry free counts at both ends of it."""
    space, drawn = fitted.objective.space, drawn[~np.isnan(drawn).any(1)]
    if not len(drawn):
        return np.full((len(space.low), 2), np.nan)
    ends = (
        np.quantile(np.where(np.isinf(drawn), limit, drawn), tail, 0, method="inverted_cdf")
        for limit, tail in ((space.low, (1 - level) / 2), (space.high, (1 + level) / 2))
    )
    return np.stack(list(ends), 1)


def _check_refits(settings: Settings) -> None:
    if settings.stops_early:
        raise InputError(
            "A profile or a bootstrap needs fits that reach their optimum, and with batch_size= or "
            "held_out= they stop short. Use 'wald', or fit without those."
        )


def _warn_of_failures(good: np.ndarray, what: str) -> None:
    if not good.all():
        warnings.warn(
            f"The fit did not converge for {np.sum(~good)} of {len(good)} {what}.",
            ConvergenceWarning,
            stacklevel=4,
        )
