"""A few weighted members who stand for a whole population, when a quantity is averaged over it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from irlnx.likelihood.population.covariates import patterns
from irlnx.likelihood.population.quadrature import Rule
from irlnx.likelihood.study import People

if TYPE_CHECKING:
    from irlnx.likelihood.population.population import Population

_POINTS = {0: 1, 1: 31, 2: 150, 3: 600}
"""The points of a grid over this many random effects. Over more, a grid is not used."""


def representatives(
    population: Population, vectors: Float[np.ndarray, "N P"], most: int, every_kind: bool
) -> list[People]:
    """Return up to `most` weighted subjects for each latent class, with their own parameters.

    A weighted sum over them gives a population mean, under each of the N `vectors`. They cover the
    covariates of the sample, in which each subject counts for their sampling weight, and the
    distribution of the random effects. The same subjects serve every vector. `every_kind` is as
    for `Study.people`.
    """
    distinct, pattern = population.covariates
    owner = population.owner
    found = []
    rows, kind = patterns([distinct[pattern], population.shares.x[owner]], len(owner))
    frequency = np.bincount(kind, (population.weights / np.bincount(owner))[owner])
    frequency = frequency / frequency.sum()
    of_episodes = (kind, frequency) if len(rows) > 1 else (None, None)
    for group in population.groups:
        at, z, weights = _nodes(frequency, len(group.units), most, every_kind)
        x, of_shares = np.split(rows[at], [distinct.shape[1]], 1)
        shares = population.shares._with(x=of_shares)
        params = np.stack([group.members(vector, x, z[:, None]) for vector in vectors])
        chances = np.exp([shares.log_priors(vector) for vector in vectors])
        for i, position in enumerate(group.classes):
            spec = population.specs[position]
            own = np.clip(params[:, :, i], spec.space.low, spec.space.high)
            found.append(People(spec, own, weights * chances[..., position], at, *of_episodes))
    return found


def _nodes(
    frequency: np.ndarray, dimensions: int, most: int, every_kind: bool
) -> tuple[np.ndarray, Float[np.ndarray, "M D"], np.ndarray]:
    """Choose at most `most` weighted points that cover the covariates and the random effects.

    `frequency` has the share of subjects with each distinct row of covariates. If `most` allows,
    each row gets a whole grid over the `dimensions` effects. Otherwise the points are Sobol'
    points, whose first coordinate picks a row. With `every_kind` they are dealt out evenly among
    the rows, and there is at least one for each.

    Returns:
        Each point's row of covariates [M], its standard normal effects [M, D], and its weight [M].
    """
    from scipy import special
    from scipy.stats import qmc

    if dimensions in _POINTS and len(frequency) * _POINTS[dimensions] <= most:
        points, log_weights = Rule.of(dimensions, _POINTS[dimensions])
        kinds = np.arange(len(frequency)).repeat(len(log_weights))
        weights = np.outer(frequency, np.exp(log_weights)).ravel()
        return kinds, np.tile(points.T, (len(frequency), 1)), weights
    if every_kind:
        each = max(most // len(frequency), 1)
        kinds = np.arange(len(frequency)).repeat(each)
        sobol = qmc.Sobol(1 + dimensions, rng=0).random_base2((len(kinds) - 1).bit_length())
        return kinds, special.ndtri(sobol[: len(kinds), 1:]), frequency[kinds] / each
    uniform = qmc.Sobol(1 + dimensions, rng=0).random(most)
    kinds = np.searchsorted(np.cumsum(frequency), uniform[:, 0]).clip(max=len(frequency) - 1)
    return kinds, special.ndtri(uniform[:, 1:]), np.full(most, 1 / most)
