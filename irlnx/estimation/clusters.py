"""Cluster-robust standard errors, which take whole subjects or episodes as the independent units.

The covariance is the sandwich estimator from the clusters' total scores. With few clusters that is
too small, and noisy as well, so it has two corrections:

- The estimate is drawn towards each cluster, which shrinks that cluster's score. The score is
  enlarged again according to the cluster's leverage, as by Bell and McCaffrey (2002).
- Intervals use Student's t distribution. Its degrees of freedom come from the effective number of
  clusters of Carter, Schnepel and Steigerwald (2017), which is smaller where a few clusters hold
  most of the information on a parameter.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from irlnx.likelihood.curvature import Pieces
from irlnx.likelihood.units import Clusters

_SINGULAR = 1e-6
"""A share of the information, in some direction, that is smaller than this counts as zero."""


_MOST_CLAIMED = 2.0
"""The clusters' expected information is taken to be at most this many times the fit's own."""


_MOST_ENTRIES, _MOST_WORK = 2 * 10**7, 2 * 10**9
"""The most entries in all clusters' leverage matrices, and the most work to decompose them."""


class Clustered(NamedTuple):
    """The cluster-robust covariance of P estimates, with what is needed to form their intervals.

    Attributes:
        covariance: The covariance of the estimates.
        degrees: The degrees of freedom of each standard error.
        alone: Which estimates a single cluster all but determines, so that the variation between
            clusters cannot give them a standard error.
        effective_parameters: The trace of the covariance times the information. It replaces the
            number of parameters in an information criterion.
    """

    covariance: Float[np.ndarray, "P P"]
    degrees: Float[np.ndarray, " P"]
    alone: Bool[np.ndarray, " P"]
    effective_parameters: float


def clustered(
    axes: Float[np.ndarray, "P K"],
    scores: Float[np.ndarray, "P N"],
    clusters: Clusters,
    prior: Float[np.ndarray, "P P"] | None = None,
    pieces: Pieces | None = None,
) -> Clustered:
    """Compute the cluster-robust (sandwich) covariance of P estimates, corrected for few clusters.

    The work is done in the coordinates of `axes`, in which the information matrix is the identity.

    Args:
        axes: A square root of the covariance under independent decisions, which is `axes @ axes.T`.
        scores: The gradient of the log-probability of each of N outcomes.
        clusters: How often each cluster had each outcome.
        prior: The Hessian of the penalty, which counts as information from outside the clusters.
        pieces: The expected information of each outcome, from which the clusters' leverages are
            found. By default an outcome's information is the outer product of its score.
    """
    scores, size = axes.T @ scores, axes.shape[1]
    outside = np.zeros((size, size)) if prior is None else axes.T @ prior @ axes
    if clusters.loose is not None:
        outside = outside + (scores * clusters.loose) @ scores.T
    parts, owners = scores, clusters.counts
    if pieces is not None:
        parts = scores if pieces.scores is None else axes.T @ pieces.scores
        owners = clusters.counts @ _by_outcome(pieces)
        parts = _within_the_whole(parts, owners.sum(0))

    # Under a penalty, or at a bound, the totals do not sum to zero.
    totals, sizes = clusters.counts @ scores.T, clusters.counts.sum(1)
    totals -= np.outer(sizes / sizes.sum(), totals.sum(0))

    # In a direction in which no score varies, only the likelihood's own curvature is known.
    values, vectors = np.linalg.eigh((parts * owners.sum(0)) @ parts.T + outside)
    seen = values > _SINGULAR
    root, whitening = (vectors[:, seen] * values[seen] ** power for power in (0.5, -0.5))
    totals, unchecked = _unshrunk(totals @ whitening, whitening.T @ parts, owners)
    unchecked = root @ unchecked @ root.T
    meat = root @ totals.T @ totals @ root.T + unchecked + outside
    meat += vectors[:, ~seen] @ vectors[:, ~seen].T

    own, covariance = np.sum(axes**2, 1), axes @ meat @ axes.T
    # Clusters that all chose exactly alike show no noise, which does not mean that there is none.
    covariance += np.diag(np.where(np.diag(covariance) < _SINGULAR * own, own, 0))
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = owners @ (axes @ parts).T ** 2
        degrees = _degrees(shares / shares.sum(0), clusters.weights, np.diag(covariance) / own)
    alone = np.sum(axes @ unchecked * axes, 1) > own / 2
    return Clustered(covariance, degrees, alone, float(np.trace(meat)))


def _within_the_whole(parts: Float[np.ndarray, "K M"], weights: np.ndarray) -> np.ndarray:
    """Shrink the pieces of information along any direction in which they add up to too much.

    `parts` has M vectors, in coordinates in which the fit's information is the identity. Their
    outer products, with these `weights`, should add up to about that. Where they are estimated from
    what was observed, they may far exceed it in a direction that the data barely inform. The
    correction for leverage would then carry noise from other directions into that one.
    """
    values, vectors = np.linalg.eigh((parts * weights) @ parts.T)
    if not np.any(values > _MOST_CLAIMED):
        return parts
    factors = np.sqrt(_MOST_CLAIMED / np.maximum(values, _MOST_CLAIMED))
    return (vectors * factors) @ (vectors.T @ parts)


def _by_outcome(pieces: Pieces) -> sparse.csr_array:
    """Return a sparse matrix [N, M] that shares the Fisher information out among N outcomes.

    The information is a weighted sum of M rank-one `pieces`. Entry (n, m) is piece m's weight if it
    belongs to the situation, such as a state and time, in which outcome n occurs, and is otherwise
    zero.
    """
    situation, of_outcome = (np.asarray(x, int) for x in (pieces.situation, pieces.of_outcome))
    places = np.arange(len(situation))
    shape = int(of_outcome.max()) + 1, len(places)
    return sparse.csr_array((pieces.weight, (situation, places)), shape)[of_outcome]


def _unshrunk(
    totals: Float[np.ndarray, "G K"], parts: Float[np.ndarray, "K M"], owners: sparse.csr_array
) -> tuple[Float[np.ndarray, "G K"], Float[np.ndarray, "K K"]]:
    """Undo the shrinkage that fitting causes in each cluster's total score (Bell and McCaffrey).

    Each total is multiplied by (I - H)^(-1/2), where the leverage matrix H is the cluster's share
    of the information. In a direction in which the leverage is 1, the total is set to zero.

    Args:
        totals: Each of G clusters' total score, in coordinates in which the information is I.
        parts: M vectors, whose weighted outer products add up to the clusters' information.
        owners: The weight of each of those vectors in each cluster, [G, M].

    Returns:
        The corrected totals, and the sum of the outer products of the directions on which a single
        cluster has all the information.
    """
    count, size = totals.shape
    if not size or count * size**2 > _MOST_ENTRIES or count * size**3 > _MOST_WORK:
        # Each axis is then judged by itself, which takes no matrix for each cluster.
        leverage = owners @ parts.T**2
        lone = leverage > 1 - _SINGULAR
        return totals / np.sqrt(np.where(lone, np.inf, 1 - leverage)), np.diag(lone.sum(0))
    matrices = np.stack([owners @ (parts * row).T for row in parts], 1)
    leverage, directions = np.linalg.eigh(matrices)
    lone = leverage > 1 - _SINGULAR
    along = np.einsum("gk,gkj->gj", totals, directions)
    along /= np.sqrt(np.where(lone, np.inf, 1 - leverage))
    unchecked = directions.mT[lone]
    return np.einsum("gj,gkj->gk", along, directions), unchecked.T @ unchecked


def _degrees(
    shares: Float[np.ndarray, "G P"], weights: np.ndarray, design_effect: np.ndarray
) -> Float[np.ndarray, " P"]:
    """Return the degrees of freedom of each of P cluster-robust standard errors.

    They are the effective number of clusters less one, and at least 1. The effective number is (sum
    v)^2 / sum v^2, where v is the variance that each cluster adds. Part of v is proportional to the
    cluster's share and weight. The rest, from differences between clusters, is proportional to its
    squared share.

    Args:
        shares: Each of G clusters' share of the information on each parameter.
        weights: Each cluster's mean sampling weight, [G].
        design_effect: Each clustered variance over the variance with independent decisions, [P].
    """
    within = shares * weights[:, None]
    excess = np.maximum(design_effect - within.sum(0), 0)
    variances = within + excess * shares**2 / np.sum(shares**2, 0)
    effective = variances.sum(0) ** 2 / np.sum(variances**2, 0)
    return np.where(np.isfinite(effective), np.maximum(effective - 1, 1), max(len(shares) - 1, 1))
