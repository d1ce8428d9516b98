"""Draws of what a fit estimated, from which anything that follows from it gets an interval."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from irlnx.estimation.dynamics import FirstStage, is_estimated, paid_in
from irlnx.estimation.fitted import Fitted, critical
from irlnx.worlds import MDP

_SHARED = 0.99
"""A changed world's transitions from a state and action are the estimated ones if they contain this
share of those. Otherwise they were set by hand, and so are known."""

_ENDLESS = 14.0
"""Where an interval has no end, its draws reach e to this power standard errors there."""


class WorldDraws(NamedTuple):
    """N other estimates that a world from `estimate_world` might have had.

    Attributes:
        world: The world as it was estimated.
        probabilities: Those of its transitions in each draw.
        initial: Its initial distribution in each draw.
    """

    world: MDP
    probabilities: Float[np.ndarray, "N transitions"]
    initial: Float[np.ndarray, "N S"]

    @classmethod
    def of(cls, world: MDP, count: int, rng: Any) -> "WorldDraws":
        """Draws by the Bayesian bootstrap (Rubin 1981)."""
        assert world._structure.observed is not None
        seen = world._probability * world._structure.observed[world._pair]
        initial = np.tile(world.initial, (count, 1))
        if episodes := world._structure.started:
            initial = _dirichlet(
                world.initial * episodes, np.zeros(world.n_states, int), count, rng
            )
        return cls(world, _dirichlet(seen, np.asarray(world._pair), count, rng), initial)

    def applied(self, other: MDP, reward: Any, draw: int) -> tuple[MDP, Any]:
        """A world and its reward, with what it shares with the estimated one as in this draw."""
        own = self.world
        if (other._states, other._actions) != (own._states, own._actions):
            return other, reward
        keys, wanted = (
            np.asarray(x._pair, np.int64) * own.n_states + x._target for x in (own, other)
        )
        order = np.argsort(keys)
        at = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        matched = keys[at] == wanted
        common = np.minimum(own._probability[at], other._probability) * matched
        shared = matched & (np.bincount(other._pair, common)[other._pair] >= _SHARED)
        ratios = np.where(shared, self.probabilities[draw, at] / own._probability[at], 1)
        chances = other._probability * ratios
        drawn = other.with_probabilities(chances / np.bincount(other._pair, chances)[other._pair])
        if np.allclose(other.initial, own.initial, 1e-6, 0):
            drawn = drawn._with(initial=self.initial[draw])
        return drawn, paid_in(drawn, reward)


def _dirichlet(counts: np.ndarray, group: np.ndarray, size: int, rng: Any) -> np.ndarray:
    """Shares within each group. They are a Latin hypercube, whose percentiles settle sooner."""
    from scipy import special

    strata = rng.permuted(np.tile(np.arange(size), (len(counts), 1)), axis=1)
    gammas = np.zeros(strata.shape)
    gammas[counts > 0] = special.gammaincinv(
        counts[counts > 0, None], (strata[counts > 0] + 0.5) / size
    )
    totals = np.zeros((group.max() + 1, size))
    np.add.at(totals, group, gammas)
    return (gammas / totals[group]).T


class Draws(NamedTuple):
    """N draws of the parameters, and of the worlds that were estimated with them.

    A parameter that the data do not pin down is not finite.
    """

    params: Float[np.ndarray, "N P"]
    worlds: list[WorldDraws]

    @classmethod
    def none(cls, fitted: Fitted) -> "Draws":
        """Those of a fit that the data do not pin down."""
        return cls(np.full((1, fitted.objective.space.size), np.nan), [])


def _with_worlds(
    fitted: Fitted, stage: FirstStage | None, count: int
) -> tuple[list[WorldDraws], np.ndarray, np.ndarray]:
    """Draws of the estimated tables, how far each moves the estimates, and its covariance."""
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
    for world in {id(x): x for x in stage.worlds if isinstance(x, MDP)}.values():
        if not is_estimated(world):
            continue
        worlds.append(WorldDraws.of(world, count, rng))
        if id(world) in slopes:
            moves += (worlds[-1].probabilities - world._probability) @ slopes[id(world)].T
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
    parameter with a range is normal along its `Line`, on which ridges are straighter. They are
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
            line, end = fitted.line().only(at), np.where(scores < 0, *ends.T)
            centre = line.place(found.params[at])
            inside = (end > line.low) & (end < line.high) & (found.status[at] == "ok")
            along = line.value(centre + shares * (line.place(end) - centre))
            points[:, at] = np.where(inside & np.isfinite(line.low), along, points[:, at])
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
