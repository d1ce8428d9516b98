"""Draws that represent a fit's uncertainty, from which derived quantities get their intervals."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from irlnx.estimation.dynamics import FirstStage
from irlnx.estimation.fitted import Fitted, critical
from irlnx.estimation.world_draws import WorldDraws, world_draws

_ENDLESS = 14.0
"""Where an interval has no end, its draws reach e to this power standard errors there."""


class Draws(NamedTuple):
    """N draws of a fit's P parameters, and of any estimated dynamics, that show their uncertainty.

    Attributes:
        params: The parameters in each draw. They are not finite if the data do not pin them down.
        worlds: The matching draws of each world whose dynamics were estimated.
        are_extremes: Whether the rows are the corners of the parameters' intervals, and not a
            sample. An interval then spans them all.
    """

    params: Float[np.ndarray, "N P"]
    worlds: list[WorldDraws]
    are_extremes: bool = False

    @classmethod
    def none(cls, fitted: Fitted) -> "Draws":
        """Return a single draw of all NaN, which marks `fitted` as having no usable draws."""
        return cls(np.full((1, fitted.objective.space.size), np.nan), [])


def _with_worlds(
    fitted: Fitted, stage: FirstStage | None, count: int
) -> tuple[list[WorldDraws], np.ndarray, np.ndarray]:
    """Draw `count` versions of each estimated world's dynamics, and find how they move the fit.

    `stage` has the fit's worlds. Nothing is drawn if it is None, or if the fit has standard errors
    whose share from the dynamics cannot be separated. The moves and their covariance are zero
    unless the fit has an inverse information matrix.

    Returns:
        The draws of each world; the first-order change in the P estimates under each draw, [count,
        P]; and the covariance [P, P] that the noise in the dynamics adds to the estimates.
    """
    found, size = fitted.estimate, fitted.objective.space.size
    worlds: list[WorldDraws] = []
    moves, covariance = np.zeros((count, size)), np.zeros((size, size))
    # If the errors have the world's noise in them and it cannot be taken out, it is not drawn too.
    if stage is None or (found.model_covariance is None and found.covariance is not None):
        return worlds, moves, covariance
    slopes, rng = {}, np.random.default_rng(fitted.settings.seed)
    if found.model_covariance is not None:
        with fitted.settings.precision():
            pairs = stage.slopes(
                fitted.objective, found.params, np.nan_to_num(found.model_covariance)
            )
        slopes = {id(world): x for world, x in pairs}
    for world in stage.estimated_worlds:
        worlds.append(world_draws(world, count, rng))
        if id(world) in slopes:
            moves += worlds[-1].moves(slopes[id(world)])
            covariance += world._variance(slopes[id(world)])
    return worlds, moves, covariance


def normal(
    fitted: Fitted,
    at: Integer[np.ndarray, " K"],
    ends: Float[np.ndarray, "K 2"],
    level: float,
    count: int,
    stage: FirstStage | None,
    skewed: bool,
) -> Draws:
    """Draw parameter vectors around a fit's estimate, with percentiles that match given intervals.

    The draws are quasi-random normal ones with the estimates' correlations, stretched on each side
    to reach the interval's end. For Wald intervals this is the method of Krinsky and Robb (1986).

    Args:
        fitted: The fit, which must have a covariance.
        at: The indices of the K parameters to draw. The others stay at their estimates.
        ends: Each one's central interval. If any end is NaN, the result is `Draws.none`.
        level: The confidence level of those intervals.
        count: How many draws to make.
        stage: The fit's worlds, if their estimated dynamics are to be drawn too.
        skewed: Whether a parameter with a lower bound is stretched on its unbounded scale, such as
            its log, on which ridges are straighter.
    """
    from scipy import special
    from scipy.stats import qmc

    found = fitted.estimate
    assert found.covariance is not None
    if np.isnan(ends).any():
        return Draws.none(fitted)
    points = np.tile(found.params, (count, 1))
    worlds, moves, added = _with_worlds(fitted, stage, count)
    if at.size:
        rows = np.searchsorted(np.flatnonzero(found.covered), at)
        own = np.nan_to_num(found.covariance[np.ix_(rows, rows)] - added[np.ix_(at, at)])
        # An entry that has no standard error, as at a bound, is drawn by itself.
        stderr = np.nan_to_num(found.stderr[at], nan=np.inf)
        values, axes = np.linalg.eigh(own / np.outer(stderr, stderr) + np.diag(np.isinf(stderr)))
        standard = special.ndtri(qmc.Sobol(len(at), rng=0).random(count))
        scores = standard @ (axes * np.sqrt(values.clip(0))).T[::-1] + moves[:, at] / stderr
        shares = abs(scores) / critical(level)
        reach = np.where(scores < 0, *abs(ends - found.params[at, None]).T)
        endless = fitted.step_size[at] * np.expm1(_ENDLESS * np.minimum(shares, 1))
        points[:, at] += np.sign(scores) * np.where(np.isinf(reach), endless, shares * reach)
        if skewed:
            link, end = fitted.link().only(at), np.where(scores < 0, *ends.T)
            centre = link.unbounded(found.params[at])
            inside = (end > link.low) & (end < link.high) & (found.status[at] == "ok")
            along = link.bounded(centre + shares * (link.unbounded(end) - centre))
            points[:, at] = np.where(inside & np.isfinite(link.low), along, points[:, at])
    return Draws(fitted.within_range(slice(None), points.T).T, worlds)


def resampled(
    fitted: Fitted,
    at: Integer[np.ndarray, " K"],
    refits: Float[np.ndarray, "N K"],
    expansion: float,
    stage: FirstStage | None,
) -> Draws:
    """Turn a bootstrap's estimates into `Draws` of the whole parameter vector.

    Args:
        fitted: The original fit.
        at: The indices of the K parameters to draw. The others stay at their estimates.
        refits: Their estimates in each resample. Rows with NaN are dropped. If none is left, or any
            entry is infinite, the result is `Draws.none`.
        expansion: The factor by which each refit's distance from the estimate is enlarged.
        stage: The fit's worlds, if noise in their estimated dynamics is to be added to the draws.
    """
    refits, centre = refits[~np.isnan(refits).any(1)], fitted.estimate.params
    if not (refits.size and np.isfinite(refits).all()):
        return Draws.none(fitted)
    worlds, moves, _ = _with_worlds(fitted, stage, len(refits))
    points = np.tile(centre, (len(refits), 1))
    points[:, at] += (refits - centre[at]) * expansion + moves[:, at]
    return Draws(fitted.within_range(slice(None), points.T).T, worlds)
