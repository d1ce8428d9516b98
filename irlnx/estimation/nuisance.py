"""Standard errors for a few parameters beside many nuisance ones, such as a network's weights.

The information on a parameter comes from its efficient score: the part of its score that no change
in the weights can mimic. That takes one Jacobian, and no Hessian.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from irlnx import compiling
from irlnx.estimation.clusters import Clusters, clustered
from irlnx.estimation.diagnosis import FEW_CLUSTERS, Estimate
from irlnx.estimation.optimise.early_stopping import minibatch
from irlnx.likelihood.objective import Objective
from irlnx.pytree import cast

_MOST_DIRECTIONS = 512
"""With more nuisance weights than this, so many random combinations of them stand for all."""


_MOST_OUTCOMES = 20_000
"""With more distinct outcomes observed than this, a random sample of this size stands for all."""


_AT_ONCE = 16
"""How many directional derivatives are computed in one batch."""


_MIMICKED = 1e-4
"""A parameter is not identified if the others can mimic all but this share of its information."""


class Efficient(NamedTuple):
    """The uncertainty of K parameters of interest, when the rest of the P are nuisance parameters.

    Attributes:
        covariance: The covariance of the K, with inf on the diagonal for any not identified.
        influence: Their rows of the inverse information matrix, which map a change in the
            log-likelihood's gradient to the change in their estimates.
    """

    covariance: Float[np.ndarray, "K K"]
    influence: Float[np.ndarray, "K P"]


def efficient(objective: Objective, params: np.ndarray, free: np.ndarray) -> Efficient:
    """Compute the covariance of the parameters of interest, allowing for the nuisance parameters.

    The parameters of interest are those in `objective.space.has_error`. The information matrix is
    the outer product of the scores at the estimate `params` [P]. Parameters outside the mask `free`
    [P] are treated as fixed, and have a covariance of NaN.
    """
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
    seen = np.flatnonzero(counts)
    arguments = cast((params, directions, seen), dtype)
    scores = np.asarray(
        compiling.run(_scores, objective, *arguments, work=objective.hints.work * count)
    )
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
    """Return `found` with cluster-robust standard errors, for a fit with nuisance parameters.

    `found.covariance` and `influence` are what `efficient` computed for `objective`, as if
    decisions were independent. A parameter that a single one of the `clusters` determines gets the
    status "few clusters", and no error.
    """
    assert found.covariance is not None
    known = np.flatnonzero(np.isfinite(np.diag(found.covariance)))
    if not known.size:
        return found
    block, entries = np.ix_(known, known), np.flatnonzero(found.covered)[known]
    model, outcomes = found.covariance[block], np.arange(objective.counts.size)
    arguments = cast((objective, found.params, influence[known], outcomes), objective.counts.dtype)
    moves = np.asarray(compiling.run(_scores, *arguments, work=objective.hints.work * len(known)))
    between = clustered(np.linalg.cholesky(model), np.linalg.solve(model, moves), clusters)
    covariance, status = found.covariance.copy(), found.status.copy()
    covariance[block] = np.where(between.alone | between.alone[:, None], np.nan, between.covariance)
    status[entries[between.alone]] = FEW_CLUSTERS
    degrees = np.full(len(status), clusters.size - 1.0)
    degrees[entries] = between.degrees
    effects = np.diag(between.covariance) / np.diag(model)
    design_effect = np.full(len(status), max(effects.max(), 1))
    design_effect[entries] = effects
    return found._replace(
        covariance=covariance, status=status, degrees=degrees, design_effect=design_effect
    )


def _scores(objective: Objective, params: Array, directions: Array, seen: Array) -> Array:
    """Differentiate the log-probabilities of some outcomes along each of `directions` [D, P].

    The derivatives are taken at `params` [P]. `seen` has the indices of n outcomes, and the result
    is [D, n].
    """

    def along(direction: Array) -> Array:
        """Return the derivative of each seen outcome's log-probability along `direction`."""
        return jax.jvp(objective.log_probabilities, (params,), (direction,))[1][seen]

    batches = math.ceil(len(directions) / _AT_ONCE)
    padded = directions[np.arange(batches * _AT_ONCE) % len(directions)]
    return lax.map(along, padded, batch_size=_AT_ONCE)[: len(directions)]
