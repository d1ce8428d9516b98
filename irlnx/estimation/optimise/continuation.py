"""A start for a reward's weights, from fits with a shorter look-ahead.

A regression is reliable under policies like the one that made its data. Under others, an endless
look-ahead can have several fixed points, so the loss jumps and a line search sticks. A short
look-ahead has only one. Lengthening it by stages keeps the policy near the demonstrator's.
"""

import numpy as np

from irlnx.estimation.optimise import annealing
from irlnx.estimation.optimise.pool import Pool, Starts


def approach(pool: Pool, starts: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return `starts` [N, P] with the reward's weights roughly fitted to easier objectives first.

    Each of the pool's objectives lists its own `easier` versions, and each fit starts where the
    last one ended. The other parameters are held fixed. `units` [N, P] scales the coordinates. With
    no weights or no easier versions, `starts` is returned unchanged.
    """
    space = pool.first.space
    if not space.weights:
        return starts
    free = units * np.isin(np.arange(space.size), space.weights)
    for objectives in zip(*(x.easier() for x in pool.objectives), strict=True):
        stage = Pool(objectives, pool.settings, pool.report)
        plan = annealing.sketch(stage.first, pool.settings)
        found = stage.run(Starts(np.arange(len(starts)), starts, free), plan, "Starting")
        starts = np.where(np.isfinite(found.loss)[:, None] & (free > 0), found.position, starts)
    return starts
