"""Standard errors, and the parameters that have none because the data do not pin them down."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from irlnx.fitting.inference.curvature import Curvature

_INVOLVED = 1e-3
"""A parameter is part of a flat direction if it makes up this much of it."""


class Uncertainty(NamedTuple):
    """What the curvature at an optimum says.

    Attributes:
        covariance: That of the estimates: inf on the diagonal for those that are not pinned down.
        confounded: Which entries can move, alone or with others, and change no probability.
        unbounded: Which entries would fit better the further they went.
        step: The Newton step from here, by the Fisher information.
        gain: The log-likelihood that it would add.
        peaked: Whether the likelihood curves down in every other direction.
        rounded: Whether the Fisher information stands in for a Hessian that rounding would spoil.
        rank: The number of directions in which the parameters change some probability.
        clusters: The effective number of clusters that inform each entry, if there are clusters.
        influence: How the estimates move with the gradient: the inverse of the information.
    """

    covariance: np.ndarray
    confounded: np.ndarray
    unbounded: np.ndarray
    step: np.ndarray
    gain: float
    peaked: bool
    rounded: bool
    rank: int
    clusters: np.ndarray | None
    influence: np.ndarray


def assess(
    derivatives: Curvature,
    kind: str,
    estimated: np.ndarray,
    at_bound: np.ndarray,
    eps: float,
    by_cluster: sparse.csr_array | None,
) -> Uncertainty:
    """The covariance of the entries that are `estimated`, identified and not `at_bound`.

    Flat directions are set aside rather than inverted, so the other errors stay right. `by_cluster`
    has each cluster's counts, or is None.
    """
    curve: Any = Curvature._make(x if x is None else np.asarray(x, np.float64) for x in derivatives)
    size = np.sqrt(np.diag(curve.design))
    influential = estimated & (size > eps ** (2 / 3) * np.sqrt(curve.effect))
    unit = np.where(influential, size, 1)

    def seen_directions(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Directions that change the policy, scaled so that `design` is 1, and who is in others."""
        axes = (np.eye(len(mask)) / unit)[:, mask]
        values, vectors = np.linalg.eigh(axes.T @ curve.design @ axes)
        flat = values < eps ** (2 / 3)
        return axes @ (vectors[:, ~flat] / np.sqrt(values[~flat])), axes @ vectors[:, flat]

    def involved(directions: np.ndarray) -> np.ndarray:
        if not directions.size:
            return np.zeros(len(unit), bool)
        return np.linalg.norm(np.linalg.qr(directions * unit[:, None])[0], axis=1) > _INVOLVED

    basis, unseen = seen_directions(influential)
    confounded, rank = (estimated & ~influential) | involved(unseen), basis.shape[1]
    if at_bound.any():
        basis, _ = seen_directions(influential & ~at_bound)
    # Where choices are predicted with certainty, the likelihood rises for ever, ever more slowly.
    prior = 0 if curve.prior is None else curve.prior
    values, vectors = np.linalg.eigh(basis.T @ (curve.fisher + prior) @ basis)
    basis = basis @ vectors
    # A choice that is nearly certain but was seen to go the other way still has a large score.
    observed = np.sum(basis * (curve.outer @ basis), 0)
    saturated = (values < eps**0.45) & ((observed < 1e-3 * values) | (values < eps**0.8))
    unbounded = involved(basis[:, saturated]) & ~confounded
    basis = basis[:, ~saturated] / np.sqrt(values[~saturated])

    outer = basis.T @ curve.outer @ basis
    # A level that all actions share cancels in a score, but its square swamps the Hessian.
    rounded = kind != "opg" and bool(np.any(influential & (eps * curve.effect > 1e-3 * size**2)))
    second = curve.outer if kind == "opg" else curve.fisher if rounded else curve.hessian
    information = basis.T @ (second + prior) @ basis
    peaked = bool(
        np.isfinite(information).all() and (np.linalg.eigvalsh(information) > eps**0.5).all()
    )
    # A Hessian that rounding has ruined shows it by not being symmetric.
    peaked &= bool(np.all(np.abs(information - information.T) <= 1e-2 + 1e-5 * np.abs(information)))
    inverse = (
        np.linalg.inv((information + information.T) / 2)
        if peaked
        else np.full_like(information, np.nan)
    )
    clusters = None
    if by_cluster is not None:
        count, scores = by_cluster.shape[0], basis.T @ curve.scores
        totals = by_cluster @ scores.T
        outer = count / max(count - 1, 1) * totals.T @ totals
        shares = by_cluster @ (basis @ inverse @ scores).T ** 2
        with np.errstate(invalid="ignore"):
            clusters = shares.sum(0) ** 2 / np.sum(shares**2, 0)
    inner = inverse @ outer @ inverse if kind in ("sandwich", "cluster") else inverse
    covariance = basis @ inner @ basis.T
    flat = confounded | unbounded
    covariance[flat | at_bound] = covariance[:, flat | at_bound] = np.nan
    covariance[flat, flat] = np.inf
    slope = curve.gradient @ basis
    gain = float(slope @ slope / 2)
    found = covariance, confounded, unbounded, basis @ slope, gain, peaked, rounded, rank, clusters
    return Uncertainty(*found, basis @ inverse @ basis.T)
