"""Finding weights at which an objective has a finite loss, when its start has none.

For example, with no discount a soft agent's values are finite only if each step costs enough.
"""

from collections.abc import Callable, Iterator

import numpy as np

_GUESSES = 8
"""How many random directions are tried, each with both signs."""

_FAR = 10.0
"""How far a guess moves each weight, in its units."""


def with_finite_losses(
    losses: Callable[[np.ndarray], np.ndarray],
    starts: np.ndarray,
    lost: np.ndarray,
    weights: np.ndarray,
    units: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Try other weights for the objectives whose loss is not finite.

    Args:
        losses: From a position for each of N objectives, [N, P], to their losses.
        starts: Their positions.
        lost: A mask [N] of those whose loss is not finite there.
        weights: The indices of the reward's weights in a position.
        units: The scale of each coordinate, [N, P].

    Returns:
        `starts` with any weights that were found put in, and a mask [N] of where they were.
    """
    found = np.zeros_like(lost)
    starts = starts.copy()
    for move in _moves(len(weights)):
        if not weights.size or np.array_equal(found, lost):
            break
        guess = starts.copy()
        guess[:, weights] += _FAR * move * units[:, weights]
        new = lost & ~found & np.isfinite(losses(guess))
        starts[new] = guess[new]
        found |= new
    return starts, found


def _moves(size: int) -> Iterator[np.ndarray]:
    """Yield the directions to try. The first lowers every weight, as suits features of cost."""
    yield -np.ones(size)
    for move in np.random.default_rng(0).normal(size=(_GUESSES, size)):
        yield move
        yield -move
