"""Standard errors, and the parameters that have none because the data do not pin them down."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from irlnx.fitting.problem import Part, Problem
from irlnx.fitting.space import Space

_MAX_PARAMETERS = 2000
_MAX_JACOBIAN = 10**8
"""Most entries in the Jacobian of log pi."""

_AT_ONCE = 10**6
"""Entries of that Jacobian to compute in one pass."""

_INVOLVED = 1e-3
"""A parameter is part of a flat direction if it makes up this much of it."""


class Curvature(NamedTuple):
    """Derivatives of the log-likelihood in the natural parameters.

    Attributes:
        gradient: Its gradient.
        hessian: Minus its Hessian, if that was asked for.
        outer: The sum over decisions of the outer product of their scores.
        fisher: What `outer` is expected to be, given the states that were visited.
        design: `fisher` as if every action were equally likely. It is singular exactly along the
            directions that leave every visited state's policy unchanged.
        effect: The diagonal of `design` before the mean over actions is taken out, against which
            rounding error is judged.
        scores: The gradient of each log pi, [P, counts], if errors are to be clustered.
    """

    gradient: Any
    hessian: Any
    outer: Any
    fisher: Any
    design: Any
    effect: Any
    scores: Any = None


class Uncertainty(NamedTuple):
    """A covariance, masks of the entries that it leaves out, and the gain from a Newton step.

    `rank` is the number of directions in which the parameters change the policy. `clusters`
    is the effective number of those that inform each entry, if errors are clustered.
    """

    covariance: np.ndarray
    confounded: np.ndarray
    unbounded: np.ndarray
    gain: float
    peaked: bool
    rank: int
    clusters: np.ndarray | None


def affordable(problem: Problem) -> bool:
    """Whether the curvature fits in memory."""
    count = problem.space.start.size
    return count <= _MAX_PARAMETERS and count * problem.counts.size <= _MAX_JACOBIAN


def curvature(problem: Problem, natural: Array, kind: str) -> Curvature:
    """All of `Curvature` that this kind of covariance needs."""
    curves = [_of_part(x, problem.space, n, natural, kind != "opg") for x, n in problem.tables()]
    scores = jnp.concatenate([curve.scores for curve in curves], 1) if kind == "cluster" else None
    whole = jax.tree.map(lambda *x: sum(x), *(curve._replace(scores=None) for curve in curves))
    return whole._replace(scores=scores)


def _of_part(part: Part, space: Space, counts: Array, natural: Array, hessian: bool) -> Curvature:
    """From one forward-mode pass for each parameter."""

    def total(natural: Array) -> tuple[Array, tuple[Array, Array]]:
        log_policy, logits = part.predict(space, natural)
        return -jnp.sum(counts * log_policy), (log_policy, logits)

    function = jax.grad(total, has_aux=True) if hessian else total
    (_, (log_policy, _)), linear = jax.linearize(function, natural)
    allowed = part.stage.allowed.astype(counts.dtype)
    visits = counts.sum(-2, keepdims=True) * allowed
    even = visits / allowed.sum(-2, keepdims=True)

    def column(direction: Array) -> tuple[Array, Array, Array]:
        row, (score, effect) = linear(direction)
        return row, score, jnp.sum(even * effect**2)

    count = len(natural)
    chunk = max(_AT_ONCE // counts.size, 1)
    directions = jnp.eye(count, dtype=natural.dtype)
    rows, scores, effect = (
        jax.vmap(column)(directions)
        if chunk >= count
        else lax.map(column, directions, batch_size=chunk)
    )

    def gram(scores: Array, weights: Array) -> Array:
        flat = (scores * jnp.sqrt(weights)).reshape(count, -1)
        return jnp.matmul(flat, flat.T, precision=lax.Precision.HIGHEST)

    centred = scores - (scores * allowed).sum(-2, keepdims=True) / allowed.sum(-2, keepdims=True)
    return Curvature(
        (scores * counts).reshape(count, -1).sum(1),
        rows if hessian else None,
        gram(scores, counts),
        gram(scores, visits * jnp.exp(log_policy)),
        gram(centred, even),
        effect,
        scores.reshape(count, -1),
    )


def assess(
    curve: Curvature, kind: str, free: np.ndarray, at_bound: np.ndarray, eps: float, tallies: Any
) -> Uncertainty:
    """The covariance of the entries that are `free`, identified and not `at_bound`.

    Flat directions are set aside rather than inverted, so the other errors stay right. `tallies`
    has each cluster's counts, or is None.
    """
    curve = Curvature._make(x if x is None else np.asarray(x, np.float64) for x in curve)
    size = np.sqrt(np.diag(curve.design))
    felt = free & (size > eps ** (2 / 3) * np.sqrt(curve.effect))
    unit = np.where(felt, size, 1)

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

    basis, unseen = seen_directions(felt)
    confounded, rank = (free & ~felt) | involved(unseen), basis.shape[1]
    if at_bound.any():
        basis, _ = seen_directions(felt & ~at_bound)
    # Where choices are predicted with certainty, the likelihood rises for ever, ever more slowly.
    values, vectors = np.linalg.eigh(basis.T @ curve.fisher @ basis)
    saturated = values < eps**0.45
    unbounded = involved(basis @ vectors[:, saturated]) & ~confounded
    basis = basis @ (vectors[:, ~saturated] / np.sqrt(values[~saturated]))

    outer = basis.T @ curve.outer @ basis
    information = outer if kind == "opg" else basis.T @ curve.hessian @ basis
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
    if tallies is not None:
        count, scores = tallies.shape[0], basis.T @ curve.scores
        totals = tallies @ scores.T
        outer = count / max(count - 1, 1) * totals.T @ totals
        shares = tallies @ (basis @ inverse @ scores).T ** 2
        with np.errstate(invalid="ignore"):
            clusters = shares.sum(0) ** 2 / np.sum(shares**2, 0)
    inner = inverse @ outer @ inverse if kind in ("sandwich", "cluster") else inverse
    covariance = basis @ inner @ basis.T
    flat = confounded | unbounded
    covariance[flat | at_bound] = covariance[:, flat | at_bound] = np.nan
    covariance[flat, flat] = np.inf
    gain = float(np.sum((curve.gradient @ basis) ** 2) / 2)
    return Uncertainty(covariance, confounded, unbounded, gain, peaked, rank, clusters)
