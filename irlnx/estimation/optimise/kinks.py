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
"""A function from a position to the loss and its gradient."""


def descend(
    function: Function, position: np.ndarray, unit: np.ndarray, negligible: float, max_steps: int
) -> tuple[np.ndarray, bool]:
    """Minimise `function` from `position` by full-matrix BFGS, which copes with kinks.

    The descent ends when a line search fails, or when the loss falls by no more than `negligible`
    over many steps. `function` returns the loss and its gradient, and `unit` is the typical scale
    of each coordinate.

    Returns:
        The last position, and whether the descent ended before `max_steps`.
    """
    loss, gradient = function(position)
    inverse = np.diag(unit**2)
    losses = [loss]
    window = _LEAST_WINDOW + len(position)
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
    """Search from `position` along `direction` for a point that meets the weak Wolfe conditions.

    `loss` and `gradient` are the values of `function` at `position`.

    Returns:
        That point, with its loss and its gradient; or None if the direction is not downhill or no
        such point is found.
    """
    slope = gradient @ direction
    if not slope < 0:
        return None
    short, size, long = 0.0, 1.0, np.inf
    for _ in range(_TRIES):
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
