"""Errors that take whole subjects, or episodes, as the independent units.

The covariance is the sandwich of the clusters' total scores. With few clusters that is too small,
and noisy as well, so it has two corrections:

- The estimate is drawn towards each cluster, which shrinks that cluster's score. The score is
  enlarged again by the cluster's leverage, as by Bell and McCaffrey (2002).
- Intervals use Student's law. Its degrees of freedom come from the effective number of clusters of
  Carter, Schnepel and Steigerwald (2017), which is smaller where a few say most of a parameter.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from irlnx.likelihood.curvature import Pieces

_SINGULAR = 1e-6
"""A share of the information below which there is none, in some direction."""

_MOST_ENTRIES, _MOST_WORK = 2 * 10**7, 2 * 10**9
"""The most entries in all clusters' matrices of leverage, and the most work to decompose them."""


class Clusters(NamedTuple):
    """An objective's counts, split among G independent units.

    Attributes:
        counts: A row for each cluster, with its sampling weight multiplied in.
        weights: The mean sampling weight in each.
        loose: The counts that belong to no cluster, if there are any. Each is independent.
    """

    counts: sparse.csr_array
    weights: Float[np.ndarray, " G"]
    loose: Float[np.ndarray, " N"] | None = None

    @classmethod
    def of_subjects(cls, weights: np.ndarray) -> "Clusters":
        """One cluster for each subject of a population, given each subject's sampling weight.

        A population's likelihood has one term for each subject, so each cluster holds one term.
        """
        weights = np.asarray(weights, np.float64)
        return cls(sparse.diags_array(weights, format="csr"), weights)

    @property
    def size(self) -> int:
        """G."""
        return self.counts.shape[0]


class Clustered(NamedTuple):
    """What the variation between clusters says of P estimates.

    Attributes:
        covariance: Theirs.
        degrees: The degrees of freedom of each one's error.
        alone: Which of them one cluster all but determines, so that no other can check it.
        effective_parameters: How many parameters would overfit as much, were decisions independent.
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
    """The clustered errors of estimates whose covariance would otherwise be `axes @ axes.T`.

    All the work is along those K axes, in which the information is the identity.

    Args:
        axes: The directions in which the estimates move, each one standard error long.
        scores: The gradient of each outcome's log-probability.
        clusters: Whose the outcomes are.
        prior: The Hessian of the penalty, which counts as information from outside the clusters.
        pieces: The information that is expected of an outcome. By default it is that of its score.
    """
    scores, size = axes.T @ scores, axes.shape[1]
    outside = np.zeros((size, size)) if prior is None else axes.T @ prior @ axes
    if clusters.loose is not None:
        outside = outside + (scores * clusters.loose) @ scores.T
    parts, owners = scores, clusters.counts
    if pieces is not None:
        parts = scores if pieces.scores is None else axes.T @ pieces.scores
        owners = clusters.counts @ _by_outcome(pieces)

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


def _by_outcome(pieces: Pieces) -> sparse.csr_array:
    """[N, M]: how much of each piece one observation of each outcome brings."""
    situation, of_outcome = (np.asarray(x, int) for x in (pieces.situation, pieces.of_outcome))
    places = np.arange(len(situation))
    shape = int(of_outcome.max()) + 1, len(places)
    return sparse.csr_array((pieces.weight, (situation, places)), shape)[of_outcome]


def _unshrunk(
    totals: Float[np.ndarray, "G K"], parts: Float[np.ndarray, "K M"], owners: sparse.csr_array
) -> tuple[Float[np.ndarray, "G K"], Float[np.ndarray, "K K"]]:
    """The totals as they would be at the truth, and the directions that one cluster alone informs.

    A cluster's leverage is its share of the information. Where that is 1, its total is zero.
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
    """The effective number of clusters, less one, given each one's share of the information.

    A cluster adds variance in proportion to its share and its weight. What clusters add by
    differing from each other is the rest of the design effect, and goes by the squared share.
    """
    within = shares * weights[:, None]
    excess = np.maximum(design_effect - within.sum(0), 0)
    variances = within + excess * shares**2 / np.sum(shares**2, 0)
    effective = variances.sum(0) ** 2 / np.sum(variances**2, 0)
    return np.where(np.isfinite(effective), np.maximum(effective - 1, 1), max(len(shares) - 1, 1))
