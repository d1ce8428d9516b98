"""Descents along a ridge that leads to infinity.

As k grows, 1 / (1 + kt) tends to 1 / kt, and only weight / k matters. Where that limit fits best,
as it may for one subject, L-BFGS takes thousands of small steps because the ridge is curved. In the
logarithm of the weights it is straight.
"""

import numpy as np

from irlnx.estimation.optimise.annealing import Stages
from irlnx.estimation.optimise.pool import Pool, Starts, store_rows
from irlnx.estimation.optimise.search import PATIENCE, Descent

_FEW_PARAMETERS = 8
"""The most parameters for which a slow descent is taken to be on a ridge."""

_SLOW = 60
"""A descent counts as slow if it has not ended after this many steps."""


def descend(pool: Pool, starts: Starts, plan: list[Stages], negligible: np.ndarray) -> Descent:
    """Run descents as `pool.run` does, but continue slow ones with the weights on a log scale.

    This applies to L-BFGS with a few parameters and no annealing. A continued descent is marked as
    stalled once another `_SLOW` steps lower its loss by less than its entry of `negligible`. The
    ends are returned in the usual coordinates.
    """
    space, settings = pool.first.space, pool.settings
    # The weight of money is none of `space.weights`: it is positive, so its scale is a log already.
    unsearched = space.size - sum(end - first for first, end in space.searched)
    has_weights = space.weights or (unsearched and np.isfinite(space.low).all())
    may_have_ridge = has_weights and space.searched and space.size <= _FEW_PARAMETERS
    one_stage = sum(stages.length - stages.first for stages in plan) == 1
    if not (may_have_ridge and one_stage and settings.optimizer is None):
        return pool.run(starts, plan)

    def at_most(steps: int) -> list[Stages]:
        """Return the plan with each stage limited to `steps`, and to `_SLOW` at most."""
        return [x._replace(max_steps=x.max_steps.clip(max=min(steps, _SLOW))) for x in plan]

    found = pool.run(starts, at_most(_SLOW))
    weights = list(space.weights)
    for taken in range(_SLOW, settings.max_steps, _SLOW):
        if not (at := np.flatnonzero((found.steps == taken) & ~found.stalled)).size:
            break
        positions, units = found.position[at], found.unit[at]
        positions[:, weights] = np.arcsinh(positions[:, weights])
        units[:, weights] = 1
        some = Starts(starts.members[at], positions, units)
        rest = pool.logarithmic().run(some, at_most(settings.max_steps - taken))
        rest.unit[:, weights] = np.cosh(rest.position[:, weights])
        rest.position[:, weights] = np.sinh(rest.position[:, weights])
        rest.gradient[:, weights] /= rest.unit[:, weights]
        no_gain = (rest.steps == _SLOW) & (found.loss[at] - rest.loss < negligible[at])
        rest.idle_steps[no_gain] = PATIENCE
        rest.steps[:] += taken
        store_rows(found, at, rest)
    return found
