"""Descents of a network's weights, which end once the loss has levelled off.

With ReLUs the gradient never gets small. L-BFGS would take all its steps, for gains that are far
below the noise in the data.
"""

import numpy as np

from irlnx.estimation.optimise.annealing import Stages
from irlnx.estimation.optimise.pool import Pool, Starts, store_rows
from irlnx.estimation.optimise.search import PATIENCE, Descent

_ROUND = 100
"""The number of steps between two looks at the loss."""

_LEAST_GAIN = 1.0
"""A round must raise the penalised log-likelihood by this much for another to follow."""


def applies(pool: Pool, plan: list[Stages]) -> bool:
    """Tell whether these are descents by L-BFGS of a penalised network alone, with no annealing.

    Any other parameter has an error to report, and so needs the optimum itself.
    """
    objective = pool.first
    is_alone = not objective.space.has_error.any()
    one_stage = sum(stages.length - stages.first for stages in plan) == 1
    by_lbfgs = pool.settings.optimizer is None
    return is_alone and objective.penalty is not None and one_stage and by_lbfgs


def descend(pool: Pool, starts: Starts, plan: list[Stages], sizes: np.ndarray) -> Descent:
    """Run descents as `pool.run` does, and mark each as stalled once a round gains too little.

    `sizes` has the number of decisions that each descent's loss is a mean over.
    """

    def one_round(taken: int) -> list[Stages]:
        steps = min(pool.settings.max_steps - taken, _ROUND)
        return [x._replace(max_steps=x.max_steps.clip(max=steps)) for x in plan]

    found = pool.run(starts, one_round(0))
    for taken in range(_ROUND, pool.settings.max_steps, _ROUND):
        if not (at := np.flatnonzero((found.steps == taken) & ~found.stalled)).size:
            break
        some = Starts(starts.members[at], found.position[at], found.unit[at])
        rest = pool.run(some, one_round(taken))
        gain = (found.loss[at] - rest.loss) * sizes[at]
        rest.idle_steps[(rest.steps == _ROUND) & (gain < _LEAST_GAIN)] = PATIENCE
        rest.steps[:] += taken
        store_rows(found, at, rest)
    return found
