"""BFGS with a full matrix, to go on from where L-BFGS has stalled on kinks.

An optimum under an L1 penalty lies on many kinks at once. Each of them acts as a direction of
enormous curvature, and the short memory of L-BFGS cannot hold them all. Full BFGS with the weak
Wolfe conditions does converge there in practice (Lewis and Overton 2013).
"""

from collections.abc import Callable

import numpy as np

MOST_PARAMETERS = 1024
"""With more parameters than this, the matrix costs too much to update."""

_TRIES = 50
"""The most evaluations in one line search."""

_LEAST_WINDOW = 20
"""Progress is judged over this many steps, and one more for each parameter."""

Function = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""From a position to the loss and its gradient."""


def descend(
    function: Function, position: np.ndarray, unit: np.ndarray, negligible: float, max_steps: int
) -> tuple[np.ndarray, bool]:
    """Descend until the loss falls only by a `negligible` amount over many steps.

    Returns:
        The last position, and whether the descent ended before `max_steps`.
    """
    loss, gradient = function(position)
    inverse, losses, window = np.diag(unit**2), [loss], _LEAST_WINDOW + len(position)
    for _ in range(max_steps):
        found = _line_search(function, position, loss, gradient, -inverse @ gradient)
        if found is None:
            return position, True
        step, change = found[0] - position, found[2] - gradient
        position, loss, gradient = found
        losses.append(loss)
        if len(losses) > window and losses[-window] - loss <= negligible:
            return position, True
        if (product := step @ change) > 0:
            image = inverse @ change / product
            half = np.outer(step, (1 + change @ image) / (2 * product) * step - image)
            inverse += half + half.T
    return position, False


def _line_search(
    function: Function,
    position: np.ndarray,
    loss: float,
    gradient: np.ndarray,
    direction: np.ndarray,
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """Find a point that meets the weak Wolfe conditions, and return its loss and gradient too."""
    slope, short, long, size = gradient @ direction, 0.0, np.inf, 1.0
    for _ in range(_TRIES if slope < 0 else 0):
        trial = position + size * direction
        new_loss, new_gradient = function(trial)
        if not new_loss <= loss + 1e-4 * size * slope:
            long = size
        elif new_gradient @ direction >= 0.9 * slope:
            return trial, new_loss, new_gradient
        else:
            short = size
        size = 2 * size if np.isinf(long) else (short + long) / 2
    return None
