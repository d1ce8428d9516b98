"""Differential evolution: a search that only compares losses, so that no kink or jump stops it.

A line search ends at the first jump in its way, and cannot move a parameter of which the loss is a
step function. A population of points slides along a jump, and spreads over the steps.
"""

from collections.abc import Callable

import numpy as np

SIZE = 64
"""The number of points in a population. They are evaluated together."""

_MOST_GENERATIONS = 200

_CROSSOVER = 0.9
"""The chance that each coordinate of a trial point comes from the proposed move. Otherwise it keeps
the value of the point that the trial challenges."""

_SHARE_OF_GAP = 0.1
"""A population has settled on a worse optimum once its losses agree to this share of the gap."""

_FINER = 0.1
"""The share of the tolerance that is allowed once a population has beaten the best known loss."""


def evolve(
    losses_at: Callable[[np.ndarray], np.ndarray],
    points: np.ndarray,
    rng: np.random.Generator,
    tolerance: float,
    best: float,
    thorough: bool,
) -> tuple[np.ndarray, float]:
    """Evolve a population until its losses agree, and return its best point and that point's loss.

    Each point is challenged by a trial: another point, moved by a random share of the difference
    between two more. The trial takes its place unless it is worse.

    Args:
        losses_at: From points [SIZE, P] to their losses, with inf where there is none.
        points: The first population.
        rng: The source of the moves.
        tolerance: How closely the better half of the losses must agree.
        best: The lowest loss that is already known.
        thorough: Whether trials start from any point. If not, they start from the better half,
            which converges sooner and overlooks more.
    """
    losses = losses_at(points)
    for _ in range(_MOST_GENERATIONS):
        order = np.argsort(losses)
        lowest, median = losses[order[0]], losses[order[SIZE // 2]]
        allowed = _FINER * tolerance if lowest < best else tolerance
        if np.isinf(lowest) or median - lowest <= max(allowed, _SHARE_OF_GAP * (lowest - best)):
            break
        leaders = points[order[rng.integers(SIZE if thorough else SIZE // 2, size=SIZE)]]
        differences = points[rng.permutation(SIZE)] - points[rng.permutation(SIZE)]
        moved = leaders + rng.uniform(0.3, 1, (SIZE, 1)) * differences
        trials = np.where(rng.random(points.shape) < _CROSSOVER, moved, points)
        found = losses_at(trials)
        accepted = found <= losses
        points, losses = np.where(accepted[:, None], trials, points), np.minimum(found, losses)
    return points[np.argmin(losses)], float(losses.min())
