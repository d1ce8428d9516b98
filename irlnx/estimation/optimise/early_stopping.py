"""First-order steps, on minibatches or on all the data, until they no longer help.

Progress is judged on the held-out episodes, or failing those on the loss itself. When it stalls,
the descent goes back to its best point and takes shorter steps. After the shortest it stops.
"""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from irlnx import compiling
from irlnx.errors import InputError
from irlnx.estimation.optimise import first_order
from irlnx.estimation.optimise.search import PATIENCE, Descent, begin
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.options import Settings
from irlnx.progress import Report
from irlnx.pytree import cast

T = TypeVar("T", bound=Objective)

_BETWEEN_CHECKS, _CHECKS = 20, 4
"""Steps between two looks at the progress, and the looks without any that end a stage."""

_STAGES = ((1.0, 0.1), (0.2, 0.02))
"""Each stage's share of the optimiser's step, and the temperature at which maxima are smoothed."""

_LEARNING_RATE = 0.03

_PROGRESS = 1e-4
"""The least fall in the loss per decision that counts."""

_JUDGED = 20_000
"""With minibatches, progress is judged on a fixed sample of at most this many decisions."""


def holding_out(objective: T, by_episode: sparse.csr_array, settings: Settings) -> T:
    """The objective, with some of its episodes held out. `by_episode` has the counts of each."""
    if settings.held_out is None:
        return objective
    if (count := by_episode.shape[0]) < 2:
        raise InputError(
            "held_out= keeps whole episodes aside, and a fit here has only one. Drop it, or give "
            "each fit several."
        )
    order = np.random.default_rng(settings.seed).permutation(count)
    held = order < np.clip(round(settings.held_out * count), 1, count - 1)
    shares = by_episode.T @ held / by_episode.sum(0).clip(1)
    return objective._with(held_out=shares.astype(settings.dtype))


def descend(objective: Objective, start: np.ndarray, settings: Settings, report: Report) -> Descent:
    """The best point met, with its loss on all the data. It has `stalled` unless steps ran out."""
    share = 0 if objective.held_out is None else objective.held_out
    fitted, held = objective.counts * (1 - share), objective.counts * share
    objective, key = cast(objective, settings.dtype), jax.random.key(settings.seed)
    learning = objective.with_counts(cast(fitted, settings.dtype))
    judge = (
        objective._with(counts=cast(held, settings.dtype), penalty=None) if held.any() else learning
    )
    if settings.batch_size and np.count_nonzero(judge.counts) > _JUDGED:
        judge = compiling.run(minibatch, judge, key, work=judge.counts.size, size=_JUDGED)
    run = functools.partial(compiling.run, work=objective.work, repeated=True)
    optimizer, best = settings.optimizer or _adam(), start.astype(settings.dtype)
    least, steps, stalled = float(run(_loss, judge, best)), 0, False
    for stage in _STAGES if np.isfinite(least) else ():
        unit, idle = np.ones_like(best), 0
        now = begin(best, first_order.memory(optimizer, best, unit), unit)
        while idle < _CHECKS and steps < settings.max_steps:
            count = min(_BETWEEN_CHECKS, settings.max_steps - steps)
            arguments = (
                learning,
                now,
                key,
                np.array([steps, steps + count]),
                np.array(stage, best.dtype),
            )
            now = run(_steps, *arguments, optimizer=optimizer, size=settings.batch_size)
            loss, steps = float(run(_loss, judge, now.position)), steps + count
            idle = 0 if loss < least - _PROGRESS else idle + 1
            if loss < least:
                least, best = loss, np.asarray(now.position)
            report(
                f"Fitting: step {steps:,}, {-least:.6f} per decision"
                + " held out" * held.any().item()
            )
        stalled = idle >= _CHECKS
    end = begin(best, None, np.ones_like(best))
    return end._replace(
        loss=np.asarray(run(_loss, objective, best)),
        steps=np.array(steps),
        idle_steps=np.array(PATIENCE * stalled),
    )


def minibatch(objective: Objective, key: Array, size: int) -> Objective:
    """An unbiased stand-in for the objective, from this many observations drawn at random."""
    return _drawn(objective, jnp.cumsum(objective.counts), key, size)


def _drawn(objective: Objective, totals: Array, key: Array, size: int) -> Objective:
    places = (1 - jax.random.uniform(key, (size,), totals.dtype)) * totals[-1]
    return objective.minibatch(jnp.searchsorted(totals, places), totals[-1] / size)


@functools.cache
def _adam() -> Any:
    import optax

    return optax.adam(_LEARNING_RATE)


def _loss(objective: Objective, position: Array) -> Array:
    return objective.loss(position)


def _steps(
    objective: Objective,
    now: Descent,
    key: Array,
    span: Array,
    stage: Array,
    optimizer: Any,
    size: int | None,
) -> Descent:
    share, temperature = stage
    objective = objective if objective.smooth else objective.smoothed(temperature)
    totals = jnp.cumsum(objective.counts)

    def step(number: Array, now: Descent) -> Descent:
        some = (
            objective
            if size is None
            else _drawn(objective, totals, jax.random.fold_in(key, number), size)
        )
        now = now._replace(search=now.search._replace(size=share))
        return first_order.step(
            optimizer, some.loss, now, *jax.value_and_grad(some.loss)(now.trial)
        )

    return lax.fori_loop(span[0], span[1], step, now)
