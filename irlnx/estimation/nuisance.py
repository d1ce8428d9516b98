"""Errors for a few parameters beside many that get none, such as a network's weights.

What the data say of a parameter is the part of its score that no change in the weights can mimic:
its efficient score. That takes one Jacobian, and no Hessian.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from irlnx import compiling
from irlnx.estimation.clusters import Clusters, clustered
from irlnx.estimation.diagnosis import FEW_CLUSTERS, NOT_IDENTIFIED, Estimate
from irlnx.estimation.optimise.early_stopping import minibatch
from irlnx.likelihood.objective import Objective
from irlnx.pytree import cast

_MOST_DIRECTIONS = 512
"""With more weights than this, as many random mixtures of them stand for all."""

_MOST_OUTCOMES = 20_000
"""With more outcomes observed than this, as many are drawn."""

_AT_ONCE = 16

_MIMICKED = 1e-4
"""A parameter is not identified if no more than this share of its information is its own."""


class Efficient(NamedTuple):
    """What the data say of the K parameters that have errors.

    Attributes:
        covariance: Theirs, with inf on the diagonal for those that are not identified.
        influence: How each moves with the gradient of the log-likelihood in all P.
    """

    covariance: Float[np.ndarray, "K K"]
    influence: Float[np.ndarray, "K P"]


def efficient(objective: Objective, params: np.ndarray, free: np.ndarray) -> Efficient:
    """The errors at `params`, by the outer product of scores. Only entries that are `free` move."""
    wanted, dtype = objective.space.has_error, objective.counts.dtype
    own, weights = np.flatnonzero(wanted & free), np.flatnonzero(~wanted & free)
    count = min(len(weights), _MOST_DIRECTIONS)
    directions = np.zeros((len(own) + count, len(params)))
    directions[np.arange(len(own)), own] = 1
    directions[len(own) :, weights] = (
        np.eye(count)
        if count == len(weights)
        else np.random.default_rng(0).normal(size=(count, len(weights)))
    )
    objective = cast(objective, dtype)
    if np.count_nonzero(objective.counts) > _MOST_OUTCOMES:
        key = jax.random.key(0)
        objective = compiling.run(
            minibatch, objective, key, work=objective.counts.size, size=_MOST_OUTCOMES
        )
    counts = np.asarray(objective.counts, np.float64)
    arguments = cast((params, directions, seen := np.flatnonzero(counts)), dtype)
    scores = np.asarray(compiling.run(_scores, objective, *arguments, work=objective.work * count))
    scores = scores.T * np.sqrt(counts[seen])[:, None]
    size = int(wanted.sum())
    covariance, influence = np.full((size, size), np.nan), np.zeros((size, len(params)))
    if not np.isfinite(scores).all():
        return Efficient(covariance, influence)
    # Regressing each score on all the others gives a row of the inverse information.
    places, eps = np.searchsorted(np.flatnonzero(wanted), own), float(np.finfo(dtype).eps)
    square: Any = np.linalg.qr(scores, "r")
    rows = np.zeros((len(own), len(directions)))
    for i, score in enumerate(square.T[: len(own)]):
        others = np.arange(len(directions)) != i
        mimic = np.linalg.lstsq(square[:, others], score, eps**0.5)[0]
        left = np.sum((score - square[:, others] @ mimic) ** 2)
        if left > max(_MIMICKED * score @ score, eps):
            rows[i] = np.insert(-mimic, i, 1) / left
    known = rows.any(1)
    covariance[np.ix_(places[known], places[known])] = rows[known][:, : len(own)][:, known]
    covariance[places[~known], places[~known]] = np.inf
    influence[places] = rows @ directions
    return Efficient(covariance, influence)


def between_clusters(
    found: Estimate, objective: Objective, influence: Float[np.ndarray, "K P"], clusters: Clusters
) -> Estimate:
    """The estimate, with the errors of `efficient` replaced by those between clusters."""
    assert found.covariance is not None
    known = np.flatnonzero(np.isfinite(np.diag(found.covariance)))
    if not known.size:
        return found
    block, entries = np.ix_(known, known), np.flatnonzero(found.covered)[known]
    model, outcomes = found.covariance[block], np.arange(objective.counts.size)
    arguments = cast((objective, found.params, influence[known], outcomes), objective.counts.dtype)
    moves = np.asarray(compiling.run(_scores, *arguments, work=objective.work * len(known)))
    between = clustered(np.linalg.cholesky(model), np.linalg.solve(model, moves), clusters)
    covariance, status = found.covariance.copy(), found.status.copy()
    covariance[block] = np.where(between.alone | between.alone[:, None], np.nan, between.covariance)
    status[entries[between.alone]] = FEW_CLUSTERS
    degrees = np.full(len(status), clusters.size - 1.0)
    degrees[entries] = between.degrees
    return found._replace(covariance=covariance, status=status, degrees=degrees)


def as_unidentified(found: Estimate, entries: np.ndarray) -> Estimate:
    """The estimate, with the entries in this mask known not to be identified."""
    if found.covariance is not None:
        at, covariance = entries[found.covered], found.covariance.copy()
        covariance[at] = covariance[:, at] = np.nan
        covariance[at, at] = np.inf
        found = found._replace(covariance=covariance)
    return found._replace(status=np.where(entries, NOT_IDENTIFIED, found.status))


def _scores(objective: Objective, params: Array, directions: Array, seen: Array) -> Array:
    def along(direction: Array) -> Array:
        return jax.jvp(objective.log_probabilities, (params,), (direction,))[1][seen]

    padded = directions[np.arange(-(-len(directions) // _AT_ONCE) * _AT_ONCE) % len(directions)]
    return lax.map(along, padded, batch_size=_AT_ONCE)[: len(directions)]
