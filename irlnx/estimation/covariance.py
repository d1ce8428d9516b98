"""Standard errors, and the parameters that have none because the data do not pin them down."""

from typing import Any, NamedTuple

import jax
import numpy as np

from irlnx.estimation.clusters import Clustered, Clusters, clustered
from irlnx.likelihood.curvature import Curvature

_INVOLVED = 1e-3
"""A parameter is part of a flat direction if it makes up this much of it."""

_FOLDED = 1e3
"""Curvature bounds a direction in which no probability has a slope if it is this many times the
gradient that is left, with both in units of standard errors."""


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
        influence: How the estimates move with the gradient: the inverse of the information.
        design_effect: How many times as large each variance is as `influence` says. An entry at a
            bound has that which it would have if it were free.
        between: What the variation between clusters says, if there are clusters.
    """

    covariance: np.ndarray
    confounded: np.ndarray
    unbounded: np.ndarray
    step: np.ndarray
    gain: float
    peaked: bool
    rounded: bool
    rank: int
    influence: np.ndarray
    design_effect: np.ndarray
    between: Clustered | None


def assess(
    derivatives: Curvature,
    kind: str,
    estimated: np.ndarray,
    at_bound: np.ndarray,
    eps: float,
    clusters: Clusters | None,
) -> Uncertainty:
    """The covariance of the entries that are `estimated`, identified and not `at_bound`.

    Flat directions are set aside rather than inverted, so the other errors stay right. With
    `clusters` the errors are those between clusters, whatever the `kind`.
    """
    curve: Any = jax.tree.map(lambda x: np.asarray(x, np.float64), derivatives)
    if curve.prior is None and curve.hessian is not None:
        curve = _unfolded(curve, estimated & ~at_bound, eps)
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
    with_bounds = basis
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
    influence, between = basis @ inverse @ basis.T, None
    covariance = basis @ inverse @ outer @ inverse @ basis.T if kind == "sandwich" else influence
    if clusters is not None and peaked:
        axes = basis @ np.linalg.cholesky(inverse)
        between = clustered(axes, curve.scores, clusters, curve.prior, curve.pieces)
        covariance = between.covariance
        # Entries at a bound count too, each as much as the others do on average.
        mean = between.effective_parameters / axes.shape[1] if axes.size else 1.0
        between = between._replace(effective_parameters=rank * mean)
    with np.errstate(invalid="ignore", divide="ignore"):
        design_effect = np.diag(covariance) / np.diag(influence)
    if clusters is not None and at_bound.any():
        design_effect[at_bound] = _design_effect(curve, with_bounds, clusters, eps)[at_bound]
    flat, covariance = confounded | unbounded, covariance.copy()
    covariance[flat | at_bound] = covariance[:, flat | at_bound] = np.nan
    covariance[flat, flat] = np.inf
    # An entry that has no error is taken to vary between clusters as much as any that has one.
    unknown = flat | ~np.isfinite(design_effect)
    design_effect[unknown] = np.max(design_effect[~unknown], initial=1)
    slope = curve.gradient @ basis
    return Uncertainty(
        covariance=covariance,
        confounded=confounded,
        unbounded=unbounded,
        step=basis @ slope,
        gain=float(slope @ slope / 2),
        peaked=peaked,
        rounded=rounded,
        rank=rank,
        influence=influence,
        design_effect=design_effect,
        between=between,
    )


def _design_effect(curve: Any, basis: np.ndarray, clusters: Clusters, eps: float) -> np.ndarray:
    """By the Fisher information along `basis`, since at a bound the Hessian may have any sign."""
    prior = 0 if curve.prior is None else curve.prior
    values, vectors = np.linalg.eigh(basis.T @ (curve.fisher + prior) @ basis)
    informed = values > eps**0.45
    axes = basis @ vectors[:, informed] / np.sqrt(values[informed])
    between = clustered(axes, curve.scores, clusters, curve.prior, curve.pieces)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.diag(between.covariance) / np.sum(axes**2, 1)


def _unfolded(curve: Any, free: np.ndarray, eps: float) -> Any:
    """The curvature, with the Hessian's in any direction in which the model folds back on itself.

    Where no parameters fit the data exactly, the best may lie on the edge of what the model can
    predict. No probability has a slope across that edge, so the Fisher information is singular, and
    yet the likelihood falls on both sides. Along a ridge it does not, and the Hessian is singular
    too, but for a term in the gradient that the optimiser left.
    """
    at = np.ix_(free, free)
    hessian, fisher = (curve.hessian[at] + curve.hessian[at].T) / 2, curve.fisher[at]
    unit = np.sqrt(np.maximum(np.diag(fisher), np.diag(hessian)).clip(0))
    # A level that all actions share leaves rounding error in the Hessian, which is no curvature.
    sound = unit**2 > eps**0.5 * curve.effect[free]
    if not (np.isfinite(hessian).all() and sound.any()):
        return curve
    hessian, fisher, design = (
        x[np.ix_(sound, sound)] / np.outer(unit[sound], unit[sound])
        for x in (hessian, fisher, curve.design[at])
    )
    values, vectors = np.linalg.eigh(design)
    flat = values < eps**0.5
    if not flat.any():
        return curve
    across, along = vectors[:, flat], vectors[:, ~flat]
    coupling = along.T @ hessian @ across
    refitted = np.linalg.lstsq(along.T @ hessian @ along, coupling, eps**0.5)[0]
    bends, axes = np.linalg.eigh(across.T @ hessian @ across - coupling.T @ refitted)
    left = np.linalg.norm(curve.gradient[free][sound] / unit[sound])
    folded = bends > max(_FOLDED * left, eps**0.5)
    added = np.zeros((len(free), folded.sum()))
    scaled = across @ axes[:, folded] * np.sqrt(bends[folded])
    added[np.flatnonzero(free)[sound]] = scaled * unit[sound, None]
    return curve._replace(
        fisher=curve.fisher + added @ added.T, design=curve.design + added @ added.T
    )
