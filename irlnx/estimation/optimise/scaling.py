"""Units for a reward's weights, from how much the observed choices depend on each.

A model scales a weight by the size of its feature, which says too little. A level that all actions
share changes no choice, and nor does a huge value where the choice is already certain. The gradient
in that weight is then tiny, and would pass for convergence.
"""

import numpy as np

from irlnx.estimation.optimise.pool import Pool

_PROBES = 2
"""How many random gradients estimate the typical score."""

_TOO_SMALL = 0.01
"""A unit is kept unless it changes a decision's log-probability by less than this."""


def units_at(pool: Pool, positions: np.ndarray, units: np.ndarray, exact: bool) -> np.ndarray:
    """Return `units` [N, P], enlarged for each reward weight that barely affects the likelihood.

    A unit is the distance along a coordinate that the optimiser treats as 1. If a move of one unit
    from `positions` changes a typical decision's log-probability by less than `_TOO_SMALL`, the
    unit grows until that change is 1. Unless `exact` is set, the loss is smoothed for this.
    """
    weights = list(pool.first.space.weights)
    if not weights:
        return units
    scores = _typical_scores(pool, positions, exact)[:, weights]
    # Below this a score is rounding error, in a weight that no choice depends on.
    real = scores > np.finfo(pool.settings.dtype).eps ** (2 / 3)
    small = real & (scores * units[:, weights] < _TOO_SMALL)
    units = units.copy()
    units[:, weights] = np.where(small, 1 / np.where(small, scores, 1), units[:, weights])
    return units


def _typical_scores(pool: Pool, positions: np.ndarray, exact: bool) -> np.ndarray:
    """Estimate the root mean square, over decisions, of the gradient of their log-probability.

    The result is [N, P], for each of the pool's objectives at its row of `positions`. Unless
    `exact` is set, the loss is smoothed.

    The gradient is linear in the counts. With a normal multiple of each count's square root in its
    place, its variance is the sum of the squared scores. So no Jacobian has to be compiled.
    """
    rng = np.random.default_rng(0)
    squares = np.zeros(positions.shape)
    counts = np.stack([x.counts for x in pool.objectives])
    for _ in range(_PROBES):
        noise = np.sqrt(counts) * rng.normal(size=counts.shape[1])
        found = pool.evaluate(positions, noise, exact)
        squares += (found.gradient * noise.sum(1, keepdims=True)) ** 2
    return np.sqrt(squares / _PROBES / counts.sum(1, keepdims=True))
