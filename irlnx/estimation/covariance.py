"""The covariance of estimates, and the detection of parameters that the data do not identify."""

from typing import Any, NamedTuple

import jax
import numpy as np

from irlnx.estimation.clusters import Clustered, Clusters, clustered
from irlnx.likelihood.curvature import Curvature

_INVOLVED = 1e-3
"""A parameter takes part in flat directions if its axis has a longer projection on them."""


_FOLDED = 1e3
"""How many times the remaining gradient a curvature must be, to count where Fisher's is zero.

Both are in units of standard errors. See `_with_fold_curvature`.
"""


class Uncertainty(NamedTuple):
    """The covariance of P estimates, and what the curvature at their optimum says of each.

    Attributes:
        covariance: The covariance of the estimates. A parameter that is confounded, unbounded or at
            a bound has NaN in its row and column, with inf on the diagonal in the first two cases.
        confounded: Which parameters can move, alone or with others, and change no probability.
        unbounded: Which parameters would fit ever better as they went towards infinity.
        saturates: Whether some direction would, even if only of parameters that are confounded.
        step: The Newton step from the estimate, by the Fisher information.
        gain: The log-likelihood that this step is predicted to add.
        peaked: Whether the log-likelihood curves down in every direction that is not flat.
        rounded: Whether the Fisher information stands in for a Hessian that rounding would spoil.
        rank: The number of directions in which the parameters change some probability.
        influence: The inverse of the information matrix, over the directions that are not flat. It
            maps a change in the gradient to the change in the estimates.
        design_effect: Each variance in `covariance` over that in `influence`. A parameter at a
            bound has the ratio that it would have if it were free.
        between: The cluster-robust results, if there are clusters.
    """

    covariance: np.ndarray
    confounded: np.ndarray
    unbounded: np.ndarray
    saturates: bool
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
    """Compute the estimates' covariance, and find the parameters that the data do not identify.

    Directions in which the log-likelihood is flat are set aside rather than inverted, so the other
    parameters' standard errors stay right.

    Args:
        derivatives: The derivatives of the log-likelihood at the optimum.
        kind: The estimator. `"opg"` inverts the outer product of the scores, `"sandwich"` puts that
            between two inverse Hessians, and any other inverts the Hessian.
        estimated: A mask [P] of the parameters that were fitted rather than held fixed.
        at_bound: A mask [P] of the parameters that ended on a bound. They are treated as fixed.
        eps: The machine epsilon of the dtype in which the derivatives were computed.
        clusters: The independent units, if any. The covariance is then cluster-robust, whatever the
            `kind`.
    """
    curve: Any = jax.tree.map(lambda x: np.asarray(x, np.float64), derivatives)
    if curve.prior is None and curve.hessian is not None:
        curve = _with_fold_curvature(curve, estimated & ~at_bound, eps)
    size = np.sqrt(np.diag(curve.design))
    influential = estimated & (size > eps ** (2 / 3) * np.sqrt(curve.effect))
    unit = np.where(influential, size, 1)

    def split_directions(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split the span of the masked parameters by whether a direction changes any probability.

        Return the directions that do, scaled so that `design` is the identity along them, and then
        the flat directions. Both are the columns of a matrix.
        """
        axes = (np.eye(len(mask)) / unit)[:, mask]
        values, vectors = np.linalg.eigh(axes.T @ curve.design @ axes)
        flat = values < eps ** (2 / 3)
        return axes @ (vectors[:, ~flat] / np.sqrt(values[~flat])), axes @ vectors[:, flat]

    def involved(directions: np.ndarray) -> np.ndarray:
        """Return a mask of the parameters that take part in any of these directions (columns)."""
        if not directions.size:
            return np.zeros(len(unit), bool)
        return np.linalg.norm(np.linalg.qr(directions * unit[:, None])[0], axis=1) > _INVOLVED

    basis, unseen = split_directions(influential)
    confounded, rank = (estimated & ~influential) | involved(unseen), basis.shape[1]
    with_bounds = basis
    if at_bound.any():
        basis, _ = split_directions(influential & ~at_bound)
    basis, saturated = _split_saturated(curve, basis, eps)
    unbounded = involved(saturated) & ~confounded
    outer = basis.T @ curve.outer @ basis
    # A level that all actions share cancels in a score, but its square swamps the Hessian.
    rounded = kind != "opg" and bool(np.any(influential & (eps * curve.effect > 1e-3 * size**2)))
    second = curve.outer if kind == "opg" else curve.fisher if rounded else curve.hessian
    prior = 0 if curve.prior is None else curve.prior
    inverse, peaked = _inverse(basis.T @ (second + prior) @ basis, eps)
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
        saturates=bool(saturated.size),
        step=basis @ slope,
        gain=float(slope @ slope / 2),
        peaked=peaked,
        rounded=rounded,
        rank=rank,
        influence=influence,
        design_effect=design_effect,
        between=between,
    )


def _split_saturated(curve: Any, basis: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Split the span of the columns of `basis` by whether the choices are saturated along it.

    A direction is saturated if the choices that it affects are predicted with certainty, so that
    the likelihood rises along it for ever, ever more slowly. `curve` is the `Curvature`, and `eps`
    its machine epsilon.

    Returns:
        The directions that are not saturated, scaled so that the Fisher information is the identity
        along them, and then the saturated directions. Both are the columns of a matrix.
    """
    prior = 0 if curve.prior is None else curve.prior
    values, vectors = np.linalg.eigh(basis.T @ (curve.fisher + prior) @ basis)
    basis = basis @ vectors
    # A choice that is nearly certain but was seen to go the other way still has a large score.
    observed = np.sum(basis * (curve.outer @ basis), 0)
    saturated = (values < eps**0.45) & ((observed < 1e-3 * values) | (values < eps**0.8))
    return basis[:, ~saturated] / np.sqrt(values[~saturated]), basis[:, saturated]


def _inverse(information: np.ndarray, eps: float) -> tuple[np.ndarray, bool]:
    """Return an information matrix's inverse, and whether it is symmetric and positive definite.

    If it is not, to within what the machine epsilon `eps` allows, the inverse is all NaN.
    """
    definite = np.isfinite(information).all() and (np.linalg.eigvalsh(information) > eps**0.5).all()
    # A Hessian that rounding has ruined shows it by not being symmetric.
    symmetric = np.all(np.abs(information - information.T) <= 1e-2 + 1e-5 * np.abs(information))
    if definite and symmetric:
        return np.linalg.inv((information + information.T) / 2), True
    return np.full_like(information, np.nan), False


def _design_effect(curve: Any, basis: np.ndarray, clusters: Clusters, eps: float) -> np.ndarray:
    """Return each parameter's cluster-robust variance over its inverse Fisher information, [P].

    Only the directions in the columns of `basis` count. `curve` is the `Curvature`, and `eps` its
    machine epsilon. This serves parameters at a bound, where the Hessian may have any sign.
    """
    prior = 0 if curve.prior is None else curve.prior
    values, vectors = np.linalg.eigh(basis.T @ (curve.fisher + prior) @ basis)
    informed = values > eps**0.45
    axes = basis @ vectors[:, informed] / np.sqrt(values[informed])
    between = clustered(axes, curve.scores, clusters, curve.prior, curve.pieces)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.diag(between.covariance) / np.sum(axes**2, 1)


def _with_fold_curvature(curve: Any, free: np.ndarray, eps: float) -> Any:
    """Add the Hessian's curvature to the Fisher information in directions where only that is zero.

    Where no parameters fit the data exactly, the best may lie on a fold: the edge of what the model
    can predict. No probability has a slope across that edge, so the Fisher information is singular,
    and yet the likelihood falls on both sides, so the parameters are identified. Along a true ridge
    the Hessian is singular too, but for a term in the gradient that the optimiser left.

    Args:
        curve: The `Curvature` at the optimum, with a Hessian.
        free: A mask [P] of the parameters that were fitted and are not at a bound.
        eps: The machine epsilon of the dtype in which `curve` was computed.

    Returns:
        `curve`, with the curvature across any fold added to its `fisher` and `design`.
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
