"""Which kind of confidence interval each estimate gets, and its ends.

Wald's interval is right where the log-likelihood is a parabola, and that is checked at the
interval's own ends. Elsewhere the default is the profile, widened for few decisions by a posterior.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from irlnx.estimation import profiles, weak_prior
from irlnx.estimation.diagnosis import (
    BRACKETED,
    NO_CURVATURE,
    NOT_IDENTIFIED,
    SEVERAL,
    UNBOUNDED,
    Estimate,
)
from irlnx.estimation.fitted import Fitted
from irlnx.estimation.optimise.multistart import losses
from irlnx.progress import Report

METHODS = ("wald", "profile", "bootstrap")

MOST_REFITTED = 30
"""With more parameters than this, a weight that has a standard error gets Wald's interval."""

_PARABOLA = 0.08
"""The share by which the root of the deviance at the end of Wald's interval may be out."""

_WITHOUT_ERRORS = ("unchecked", "at bound", UNBOUNDED, BRACKETED, SEVERAL, NO_CURVATURE)
"""The statuses under which a profile can say what a standard error cannot."""


class Intervals(NamedTuple):
    """The intervals of K entries of one fit.

    Attributes:
        ends: Their outermost ends.
        methods: How each was found.
        pieces: For each that is in several, by its position among the K, those.
    """

    ends: Float[np.ndarray, "K 2"]
    methods: np.ndarray
    pieces: dict[int, profiles.Pieces]


def find(
    fits: Sequence[Fitted], wanted: np.ndarray, method: str | None, level: float, report: Report
) -> list[Intervals]:
    """Wald's or the profile's intervals, or by default the right one, for fits of one shape."""
    if method is None:
        profiled = _needs_profile(fits, wanted, level)
    else:
        profiled = np.full((len(fits), len(wanted)), method == "profile")
    found = [
        Intervals(x.wald(level)[wanted], np.where(own, "profile", "wald").astype(object), {})
        for x, own in zip(fits, profiled, strict=True)
    ]
    for fitted, own in zip(fits, profiled, strict=True):
        own &= fitted.estimate.converged & (fitted.estimate.status[wanted] != NOT_IDENTIFIED)
    rows = np.flatnonzero(profiled.any(1)).tolist()
    jobs = [(fits[i], wanted[profiled[i]]) for i in rows]
    for i, unions in zip(rows, profiles.accepted(jobs, level, report) if jobs else (), strict=True):
        at = np.flatnonzero(profiled[i])
        if method is None:
            name, others = _beside_profile(fits[i], level)
            for j, union, (low, high) in zip(at, unions, others[wanted[at]].tolist(), strict=True):
                if not np.isnan(low):
                    union[0] = min(low, union[0][0]), union[0][1]
                    union[-1] = union[-1][0], max(high, union[-1][1])
                    found[i].methods[j] = f"profile and {name}"
        found[i].ends[at] = [(union[0][0], union[-1][1]) for union in unions]
        found[i].pieces.update({j: x for j, x in zip(at.tolist(), unions, strict=True) if x[1:]})
    return found


def _beside_profile(fitted: Fitted, level: float) -> tuple[str, Float[np.ndarray, "P 2"]]:
    """The other kind of interval that a default one spans, and its ends, or NaN if none."""
    if weak_prior.applies(fitted):
        return "posterior", weak_prior.credible(fitted, level)
    # A profile has the skew of independent decisions, which need not be that between clusters.
    # And a fit rises to the top of whichever jump noise has raised, so it falls too fast there.
    doubtful = bool(fitted.estimate.clusters) or not fitted.objective.smooth
    usable = doubtful & np.isfinite(fitted.estimate.stderr)
    return "wald", np.where(usable[:, None], fitted.wald(level), np.nan)


def _needs_profile(fits: Sequence[Fitted], wanted: np.ndarray, level: float) -> np.ndarray:
    """[fits, K]: where Wald's interval does not exist, or is not borne out by the likelihood."""
    space, settings = fits[0].objective.space, fits[0].settings
    needed = np.array([np.isin(x.estimate.status[wanted], _WITHOUT_ERRORS) for x in fits])
    if settings.stops_early:
        return np.zeros_like(needed)
    if space.nuisance:
        return needed & np.array([~np.isfinite(x.estimate.stderr[wanted]) for x in fits])
    affordable = np.isfinite(space.low) | (space.estimated.sum() <= MOST_REFITTED)
    checks, objectives, positions, expected = [], [], [], []
    for i, fitted in enumerate(fits):
        found, depths = fitted.estimate, fitted.depths(level)
        doubtful = (found.status[wanted] == "ok") & affordable[wanted]
        if "at bound" in found.status:
            needed[i] |= doubtful  # The standard errors hold that entry fixed.
        elif found.model_covariance is not None:
            for j in np.flatnonzero(doubtful):
                ends = _ends_of_parabola(found, wanted[j], depths[wanted[j]])
                if np.all(((ends > space.low) & (ends < space.high)) | ~space.estimated):
                    checks += [(i, j)] * 2
                    objectives += [fitted.objective] * 2
                    positions += list(space.unconstrain(ends))
                    expected += [depths[wanted[j]]] * 2
                else:
                    needed[i, j] = True
    if checks:
        with settings.precision():
            means = losses(objectives, np.array(positions), settings)
        for (i, j), objective, mean, depth in zip(checks, objectives, means, expected, strict=True):
            found = fits[i].estimate
            height = found.penalty - float(mean) * np.sum(objective.counts, dtype=np.float64)
            reached = np.sqrt(2 * max(found.log_likelihood - height, 0))
            needed[i, j] |= not abs(reached / depth - 1) < _PARABOLA
    return needed


def _ends_of_parabola(found: Estimate, entry: int, depth: float) -> Float[np.ndarray, "2 P"]:
    """The parameters at which one entry's profile would reach this root of the deviance.

    There is a row for each side of the estimate. The other entries move with this one as they would
    if the log-likelihood were a parabola.
    """
    assert found.model_covariance is not None
    path = found.model_covariance[entry]
    return found.params + np.outer([-1, 1], path * depth / np.sqrt(path[entry]))
