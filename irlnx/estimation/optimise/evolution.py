"""Differential evolution: a search that only compares losses, so that no kink or jump stops it.

A line search ends at the first jump in its way, and cannot move a parameter of which the loss is a
step function. A population of points slides along a jump, and spreads over the steps.
"""

import numpy as np

from irlnx.estimation.optimise.landscape import SIZE, Landscape

_MOST_GENERATIONS = 200
"""The most generations for which one population evolves."""

_CROSSOVER = 0.9
"""The chance that each coordinate of a trial point comes from the proposed move. Otherwise it keeps
the value of the point that the trial challenges."""

_SHARE_OF_GAP = 0.1
"""A population is given up once its losses agree to this share of their gap to the best loss."""

_FINER = 0.1
"""The share of the tolerance that is allowed once a population has beaten the best known loss."""


def evolve(
    landscape: Landscape,
    points: np.ndarray,
    rng: np.random.Generator,
    tolerance: float,
    best: float,
    thorough: bool,
) -> tuple[np.ndarray, float]:
    """Minimise a loss by differential evolution, and return the best position found and its loss.

    In each generation every point is challenged by a trial: another point, moved by a random share
    of the difference between two more. The trial takes its place unless it is worse. Evolution
    stops when the population's losses agree.

    Args:
        landscape: The loss, in the coordinates of the points. The result is converted from those to
            the optimiser's unconstrained coordinates.
        points: The first population, [SIZE, P].
        rng: The source of the moves.
        tolerance: How closely the better half of the losses must agree.
        best: The lowest loss that is already known. A population far above it stops sooner.
        thorough: Whether trials start from any point. If not, they start from the better half,
            which converges sooner and overlooks more.
    """
    losses = landscape.losses(points)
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
        found = landscape.losses(trials)
        accepted = found <= losses
        points = np.where(accepted[:, None], trials, points)
        losses = np.minimum(found, losses)
    return landscape.positions(points[np.argmin(losses)]), float(losses.min())
