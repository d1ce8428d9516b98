"""Probes of the loss around an optimum, which tell whether a better one may lie beyond a jump."""

import numpy as np

from irlnx.estimation.optimise.pool import Pool
from irlnx.estimation.optimise.search import Descent

_STEP_ON_KINK = 0.03
"""The step of a finite difference at a kink, where a short one would see infinite curvature."""

_RADII = np.geomspace(0.2, 2.6, 8)
"""The distances from the optimum at which each axis is probed, in standard errors."""

_DROP = 0.7
"""A probe lies beyond a jump if the loss has risen by less than this share of what was expected."""

_BACK = 1e-4
"""The most log-likelihood that a step back from a jump may cost, and its longest move in units."""

_AROUND = 64
"""How many random points are tried around an optimum from which no step leads back."""

_NEAR = 1e-7
"""The standard deviation of those points, in units."""

_FEW = 8
"""For fewer objectives than this, probes are too few to repay compiling a program of their own."""


def error_axes(pool: Pool, members: np.ndarray, best: Descent, sizes: np.ndarray) -> np.ndarray:
    """Return each optimum's principal axes of uncertainty, as moves of one standard error.

    The Hessian is taken by differences of the gradient, so that nothing new is compiled. No move is
    much longer than a coordinate's unit, or than the coordinate itself.

    Args:
        pool: The objectives.
        members: The indices of N of them.
        best: Each member's optimum.
        sizes: Each member's number of decisions.

    Returns:
        An array [N, P, P], in which row [i, j] is member i's move along its j-th axis.
    """
    scale = np.maximum(best.unit, abs(best.position)).astype(np.float64)
    short = np.finfo(pool.settings.dtype).eps ** (1 / 3)
    step = np.where(on_kink(pool, best), _STEP_ON_KINK, short)[:, None, None]
    moved = best.position[:, None] + step * scale[:, None] * np.eye(scale.shape[1])
    changes = pool.probe(members, moved).gradient - best.gradient[:, None]
    hessian = np.nan_to_num(changes * scale[:, None] * sizes[:, None, None] / step)
    # A step across a kink spoils its row. Of two entries that should agree, the smaller is kept.
    hessian = np.where(abs(hessian) < abs(hessian.mT), hessian, hessian.mT)
    values, vectors = np.linalg.eigh(hessian)
    errors = np.maximum(abs(values), 1) ** -0.5
    return errors[..., None] * vectors.mT * scale[:, None]


def drops_nearby(pool: Pool, members: np.ndarray, best: Descent, axes: np.ndarray) -> np.ndarray:
    """Tell, for each of the pool's `members`, whether its loss jumps down near its optimum `best`.

    Such a jump may hide a better optimum. The loss is probed in both directions along `axes`
    [N, P, P], whose rows are moves of one standard error. A smooth loss rises about as the square
    of the distance, so a probe that rises much less than the one before it predicts lies beyond a
    jump.
    """
    moves = _RADII[:, None, None] * np.concatenate([axes, -axes], 1)[:, None]
    positions = best.position[:, None] + moves.reshape(len(members), -1, axes.shape[-1])
    if len(members) < _FEW:
        losses = pool.probe(members, positions).loss
    else:
        losses = np.array([pool.losses(i)(x) for i, x in zip(members, positions, strict=True)])
    rises = (losses - best.loss[:, None]).reshape(moves.shape[:-1]) / _RADII[:, None] ** 2
    # Along an axis that changes no choice, a rise is only rounding.
    rounding = pool.settings.tolerance / _RADII[0] ** 2
    expected = np.concatenate([np.zeros_like(rises[:, :1]), rises[:, :-1]], 1)
    return (rises < _DROP * expected - rounding).any((1, 2))


def stepped_back(
    pool: Pool, owners: np.ndarray, best: Descent, sizes: np.ndarray, real_tie: float
) -> Descent:
    """Move each optimum that may lie on the edge of a jump a little way back from that edge.

    A descent ends within rounding of the edge, so another program, or another dtype, could put the
    same parameters on the worse side. The descent was heading over the edge, so a short step up the
    gradient leads back.

    If that step raises the loss too much, either two jumps meet, or the optimum is on the edge
    itself, where a later self is indifferent and mixes. That line is no wider than rounding, so the
    best of some random points around the optimum is taken.

    Args:
        pool: The objectives.
        owners: The index of each optimum's objective.
        best: The optima.
        sizes: The number of decisions behind each.
        real_tie: An optimum stays where it is if it beats every point around it by this much in
            log-likelihood, since the data then show that the agent was indifferent.

    Returns:
        `best`, with the new positions and their losses.
    """
    members = np.flatnonzero(on_kink(pool, best))
    if not members.size:
        return best
    slope = (best.gradient * best.unit)[members]
    norm = np.linalg.norm(slope, axis=1)
    length = np.minimum(_BACK / (norm * sizes[members]), _BACK)
    moved = best.position[members] + (length / norm)[:, None] * slope * best.unit[members]
    found = pool.probe(owners[members], moved[:, None]).loss[:, 0]
    same_side = (found - best.loss[members]) * sizes[members] <= 2 * _BACK
    position, loss = best.position.copy(), best.loss.copy()
    position[members[same_side]], loss[members[same_side]] = moved[same_side], found[same_side]
    if (cornered := members[~same_side]).size:
        moves = _NEAR * np.random.default_rng(0).normal(size=(_AROUND, position.shape[1]))
        around = position[cornered, None] + moves * best.unit[cornered, None]
        losses = np.nan_to_num(pool.probe(owners[cornered], around).loss, nan=np.inf)
        for i, points, own in zip(cornered, around, losses, strict=True):
            if (own.min() - loss[i]) * sizes[i] < real_tie:
                position[i], loss[i] = points[own.argmin()], own.min()
    return best._replace(position=position, loss=loss)


def on_kink(pool: Pool, ends: Descent) -> np.ndarray:
    """Tell which descents ended with a clearly non-zero gradient, as at a kink or a jump."""
    return ends.gradient_norm > max(pool.settings.tolerance, pool.settings.margin)
