"""Draws of what a fit estimated, from which anything that follows from it gets an interval."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from irlnx.fitting.inference.dynamics import FirstStage, paid_in
from irlnx.fitting.inference.fitted import Fitted, critical
from irlnx.model import MDP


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
    def of(cls, world: MDP, episodes: float | None, count: int, rng: Any) -> "WorldDraws":
        """Draws by the Bayesian bootstrap (Rubin 1981), given how many `episodes` were begun."""
        assert world._structure.observed is not None
        seen = world._probability * world._structure.observed[world._pair]
        initial = np.tile(world.initial, (count, 1))
        if episodes:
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
        same = (keys[at] == wanted) & np.isclose(own._probability[at], other._probability, 1e-9, 0)
        changed = np.bincount(other._pair, ~same)[other._pair] > 0
        drawn = other.with_probabilities(
            np.where(changed, other._probability, self.probabilities[draw, at])
        )
        if np.allclose(other.initial, own.initial, 1e-9, 0):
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


def _with_worlds(
    fitted: Fitted, stage: FirstStage | None, episodes: list[Any], count: int
) -> tuple[list[WorldDraws], np.ndarray, np.ndarray]:
    """Draws of the estimated tables, how far each moves the estimates, and its covariance."""
    found, size = fitted.estimate, fitted.objective.space.size
    worlds: list[WorldDraws] = []
    moves, covariance = np.zeros((count, size)), np.zeros((size, size))
    if stage is None:
        return worlds, moves, covariance
    slopes, rng = {}, np.random.default_rng(fitted.settings.seed)
    if found.model_covariance is not None:
        with fitted.settings.precision():
            pairs = stage.slopes(
                fitted.objective, found.params, np.nan_to_num(found.model_covariance)
            )
        slopes = {id(world): x for world, x in pairs}
    for world in {id(x): x for x in stage.worlds if isinstance(x, MDP)}.values():
        if world._structure.observed is None:
            continue
        begun = sum(n or 0 for x, n in zip(stage.worlds, episodes, strict=True) if x is world)
        worlds.append(WorldDraws.of(world, begun, count, rng))
        if id(world) in slopes:
            moves += (worlds[-1].probabilities - world._probability) @ slopes[id(world)].T
            covariance += world._variance(slopes[id(world)])
    return worlds, moves, covariance


def normal(
    fitted: Fitted,
    ends: Float[np.ndarray, "P 2"],
    level: float,
    count: int,
    stage: FirstStage | None,
    episodes: list[Any],
) -> Draws:
    """Draws with the estimates' correlations, whose central intervals have these `ends`.

    For Wald's ends they are those of Krinsky and Robb (1986). Otherwise each side of each parameter
    is stretched to suit. They are Sobol' points, whose percentiles settle sooner than random ones'.
    """
    from scipy import special
    from scipy.stats import qmc

    found = fitted.estimate
    assert found.covariance is not None
    at = np.flatnonzero(fitted.objective.space.estimated & (ends[:, 0] != ends[:, 1]))
    points = np.tile(found.params, (count, 1))
    if not np.isfinite(ends[at]).all() or np.isinf(found.stderr[at]).any():
        return Draws(np.nan * points, [])
    worlds, moves, added = _with_worlds(fitted, stage, episodes, count)
    if at.size:
        # An entry that has no standard error, as at a bound, is drawn by itself.
        stderr = np.nan_to_num(found.stderr[at], nan=np.inf)
        own = np.nan_to_num((found.covariance - added)[np.ix_(at, at)]) / np.outer(stderr, stderr)
        values, axes = np.linalg.eigh(own + np.diag(np.isinf(stderr)))
        standard = special.ndtri(qmc.Sobol(len(at), rng=0).random(count))
        scores = standard @ (axes * np.sqrt(values.clip(0))).T[::-1] + moves[:, at] / stderr
        reach = np.where(scores < 0, *abs(ends[at] - found.params[at, None]).T)
        points[:, at] += scores * reach / critical(level)
    return Draws(fitted.within_range(slice(None), points.T).T, worlds)


def resampled(
    fitted: Fitted,
    refits: np.ndarray,
    expansion: float,
    stage: FirstStage | None,
    episodes: list[Any],
) -> Draws:
    """A bootstrap's `refits`, spread out by its `expansion`, and moved with the worlds' draws."""
    refits, centre = refits[~np.isnan(refits).any(1)], fitted.estimate.params
    if not (refits.size and np.isfinite(refits).all()):
        return Draws(np.full((1, len(centre)), np.nan), [])
    worlds, moves, _ = _with_worlds(fitted, stage, episodes, len(refits))
    points = centre + (refits - centre) * expansion + moves
    return Draws(fitted.within_range(slice(None), points.T).T, worlds)
