"""Choosing the kind of confidence interval for each estimate, and computing its ends.

A Wald interval is right where the log-likelihood is a parabola, which is checked at the interval's
own ends. Elsewhere the default is the profile-likelihood interval. With few decisions that is
widened to cover a posterior interval too.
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
"""The kinds of interval that a user can ask for by name."""


MOST_REFITTED = 30
"""With more parameters than this, a weight that has a standard error gets Wald's interval."""

_PARABOLA = 0.08
"""The relative error allowed in the root deviance at the ends of a Wald interval."""


_WITHOUT_ERRORS = ("unchecked", "at bound", UNBOUNDED, BRACKETED, SEVERAL, NO_CURVATURE)
"""The statuses of parameters with no usable standard error, but perhaps a profile interval."""


class Intervals(NamedTuple):
    """The confidence intervals of K parameters of one fit.

    Attributes:
        ends: Each parameter's lowest and highest accepted value.
        methods: How each interval was found, such as "wald" or "profile and posterior".
        pieces: The (low, high) pairs of each confidence set that is a union of separate intervals,
            by the parameter's position among the K.
    """

    ends: Float[np.ndarray, "K 2"]
    methods: np.ndarray
    pieces: dict[int, profiles.Segments]


def find(
    fits: Sequence[Fitted], wanted: np.ndarray, method: str | None, level: float, report: Report
) -> list[Intervals]:
    """Compute confidence intervals for some parameters, and return an `Intervals` for each fit.

    Args:
        fits: Fits of one model to data of one shape, so that their refits can be batched.
        wanted: The indices [K] of the parameters.
        method: `"wald"`, `"profile"`, or None for the default. That is the Wald interval where the
            log-likelihood is close to a parabola, and elsewhere the profile-likelihood interval,
            which may be widened to cover a posterior or Wald interval too.
        level: The confidence level, such as 0.95.
        report: Takes reports of progress.
    """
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
    if not jobs:
        return found
    for i, unions in zip(rows, profiles.accepted(jobs, level, report), strict=True):
        at = np.flatnonzero(profiled[i])
        if method is None:
            name, others = _beside_profile(fits[i], level)
            for j, union, (low, high) in zip(at, unions, others[wanted[at]].tolist(), strict=True):
                if not np.isnan(low):
                    union[0] = min(low, union[0][0]), union[0][1]
                    union[-1] = union[-1][0], max(high, union[-1][1])
                    found[i].methods[j] = f"profile and {name}"
        found[i].ends[at] = [(union[0][0], union[-1][1]) for union in unions]
        pieces = zip(at.tolist(), unions, strict=True)
        found[i].pieces.update({j: union for j, union in pieces if len(union) > 1})
    return found


def _beside_profile(fitted: Fitted, level: float) -> tuple[str, Float[np.ndarray, "P 2"]]:
    """Return the name and ends of a second interval that a default profile interval must cover.

    With few independent decisions it is the `"posterior"` interval under a weak prior. Otherwise it
    is the `"wald"` interval, whose ends are NaN (so nothing is covered) unless the errors are
    clustered or the likelihood is not smooth.
    """
    if weak_prior.applies(fitted):
        return "posterior", weak_prior.credible(fitted, level)
    # A profile has the skew of independent decisions, which need not be that between clusters.
    # And with jumps, the maximum is on a step that noise has raised, so the profile falls too fast.
    doubtful = bool(fitted.estimate.clusters) or not fitted.objective.hints.smooth
    usable = doubtful & np.isfinite(fitted.estimate.stderr)
    return "wald", np.where(usable[:, None], fitted.wald(level), np.nan)


def _needs_profile(fits: Sequence[Fitted], wanted: np.ndarray, level: float) -> np.ndarray:
    """Return a mask [fits, K] of where the default interval must be a profile and not Wald's.

    `wanted` has the indices of K parameters. One needs a profile if it has no usable standard
    error, if any parameter is at a bound, or if its Wald interval at `level` leaves the range or
    has ends at which the log-likelihood is far from what a parabola predicts.
    """
    space, settings = fits[0].objective.space, fits[0].settings
    needed = np.array([np.isin(x.estimate.status[wanted], _WITHOUT_ERRORS) for x in fits])
    if settings.stops_early:
        return np.zeros_like(needed)
    if space.nuisance:
        return needed & np.array([~np.isfinite(x.estimate.stderr[wanted]) for x in fits])
    affordable = np.isfinite(space.low) | (space.estimated.sum() <= MOST_REFITTED)
    checks, objectives, positions, expected = [], [], [], []
    for i, fitted in enumerate(fits):
        found, thresholds = fitted.estimate, fitted.thresholds(level)
        doubtful = (found.status[wanted] == "ok") & affordable[wanted]
        if "at bound" in found.status:
            needed[i] |= doubtful  # The standard errors hold that entry fixed.
        elif found.model_covariance is not None:
            for j in np.flatnonzero(doubtful):
                ends = _ends_of_parabola(found, wanted[j], thresholds[wanted[j]])
                if np.all(((ends > space.low) & (ends < space.high)) | ~space.estimated):
                    checks += [(i, j)] * 2
                    objectives += [fitted.objective] * 2
                    positions += list(space.unconstrain(ends))
                    expected += [thresholds[wanted[j]]] * 2
                else:
                    needed[i, j] = True
    if checks:
        with settings.precision():
            means = losses(objectives, np.array(positions), settings)
        for (i, j), mean, threshold in zip(checks, means, expected, strict=True):
            found, objective = fits[i].estimate, fits[i].objective
            at_end = found.penalty - float(mean) * np.sum(objective.counts, dtype=np.float64)
            reached = np.sqrt(2 * max(found.log_likelihood - at_end, 0))
            needed[i, j] |= not abs(reached / threshold - 1) < _PARABOLA
    return needed


def _ends_of_parabola(found: Estimate, entry: int, threshold: float) -> Float[np.ndarray, "2 P"]:
    """Return the parameter vectors at both ends of one parameter's interval, under a parabola.

    The log-likelihood is taken to be quadratic around the estimate `found`. Parameter number
    `entry` moves down (row 0) and up (row 1), with the others at their best given its value, until
    the root deviance, sqrt(2 * the fall in log-likelihood), is `threshold`.
    """
    assert found.model_covariance is not None
    path = found.model_covariance[entry]
    return found.params + np.outer([-1, 1], path * threshold / np.sqrt(path[entry]))
