"""Draws of what a fit estimated, from which anything that follows from it gets an interval."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from irlnx.estimation.dynamics import FirstStage
from irlnx.estimation.fitted import Fitted, critical
from irlnx.estimation.world_draws import WorldDraws, world_draws

_ENDLESS = 14.0
"""Where an interval has no end, its draws reach e to this power standard errors there."""


class Draws(NamedTuple):
    """N draws of the parameters, and of the worlds that were estimated with them.

    Attributes:
        params: The vector in each draw. A parameter that the data do not pin down is not finite.
        worlds: The draws of each world that was estimated.
        are_extremes: Whether they are the corners of the parameters' intervals, and no sample. An
            interval then spans them all.
    """

    params: Float[np.ndarray, "N P"]
    worlds: list[WorldDraws]
    are_extremes: bool = False

    @classmethod
    def none(cls, fitted: Fitted) -> "Draws":
        """Those of a fit that the data do not pin down."""
        return cls(np.full((1, fitted.objective.space.size), np.nan), [])


def _with_worlds(
    fitted: Fitted, stage: FirstStage | None, count: int
) -> tuple[list[WorldDraws], np.ndarray, np.ndarray]:
    """Draw each estimated world of a fit `count` times.

    Returns:
        The draws; how far each would have moved the parameters, [N, P]; and the covariance that
        those moves add to the parameters.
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
    """Draws of some entries, with the estimates' correlations and these central intervals.

    For Wald's ends they are those of Krinsky and Robb (1986). If they are `skewed`, each side of a
    parameter with a range is normal along its `Link`, on which ridges are straighter. They are
    Sobol' points, whose percentiles settle sooner than random ones'.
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
    """A bootstrap's `refits` of some entries, spread by its `expansion`, and moved by the world."""
    refits, centre = refits[~np.isnan(refits).any(1)], fitted.estimate.params
    if not (refits.size and np.isfinite(refits).all()):
        return Draws.none(fitted)
    worlds, moves, _ = _with_worlds(fitted, stage, len(refits))
    points = np.tile(centre, (len(refits), 1))
    points[:, at] += (refits - centre[at]) * expansion + moves[:, at]
    return Draws(fitted.within_range(slice(None), points.T).T, worlds)
