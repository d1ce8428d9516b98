"""Descents along a ridge that leads to infinity.

As k grows, 1 / (1 + kt) tends to 1 / kt, and only weight / k matters. Where that limit fits best,
as it may for one subject, L-BFGS crawls for thousands of steps because the ridge is curved. In the
logarithm of the weights it is straight.
"""

import jax
import numpy as np

from irlnx.estimation.optimise.annealing import Stages
from irlnx.estimation.optimise.pool import Pool, Starts
from irlnx.estimation.optimise.search import PATIENCE, Descent

_FEW_PARAMETERS, _SLOW = 8, 60
"""A descent in at most this many parameters is taken to crawl after this many steps."""


def descend(pool: Pool, starts: Starts, plan: list[Stages], negligible: np.ndarray) -> Descent:
    """`pool.run`, but a descent that crawls goes on in the logarithm of the weights.

    It has stalled once as many steps again lower its loss by a `negligible` amount.
    """
    space, settings = pool.first.space, pool.settings
    # The weight of money is none of `space.weights`: it is positive, so its scale is a log already.
    unsearched = space.size - sum(end - first for first, end in space.searched)
    has_weights = space.weights or (unsearched and np.isfinite(space.low).all())
    may_crawl = has_weights and space.searched and space.size <= _FEW_PARAMETERS
    one_stage = sum(stages.length - stages.first for stages in plan) == 1
    if not (may_crawl and one_stage and settings.optimizer is None):
        return pool.run(starts, plan)

    def at_most(steps: int) -> list[Stages]:
        return [x._replace(max_steps=x.max_steps.clip(max=min(steps, _SLOW))) for x in plan]

    found, weights = pool.run(starts, at_most(_SLOW)), list(space.weights)
    for taken in range(_SLOW, settings.max_steps, _SLOW):
        if not (at := np.flatnonzero((found.steps == taken) & ~found.stalled)).size:
            break
        positions, units = found.position[at], found.unit[at]
        positions[:, weights], units[:, weights] = np.arcsinh(positions[:, weights]), 1
        some = Starts(starts.members[at], positions, units)
        rest = pool.logarithmic().run(some, at_most(settings.max_steps - taken))
        rest.unit[:, weights] = np.cosh(rest.position[:, weights])
        rest.position[:, weights] = np.sinh(rest.position[:, weights])
        rest.gradient[:, weights] /= rest.unit[:, weights]
        rest.idle_steps[(rest.steps == _SLOW) & (found.loss[at] - rest.loss < negligible[at])] = (
            PATIENCE
        )
        rest.steps[:] += taken
        for whole, part in zip(jax.tree.leaves(found), jax.tree.leaves(rest), strict=True):
            whole[at] = part
    return found
