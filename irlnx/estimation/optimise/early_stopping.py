"""First-order steps, on minibatches or on all the data, until they no longer help.

Progress is judged on the held-out episodes, or without any on the training loss. When it stalls,
the descent goes back to its best point and takes shorter steps. After the shortest it stops.

The stages here are not those of `annealing`, which end when the gradient is small and go on from
the last point. A minibatch's gradient never gets small, and the last point may have overfitted.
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
from irlnx.estimation.optimise import feasible, first_order
from irlnx.estimation.optimise.search import PATIENCE, Descent, begin
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.options import Settings
from irlnx.progress import Report
from irlnx.pytree import cast

T = TypeVar("T", bound=Objective)

_BETWEEN_CHECKS = 20
"""The number of steps between two checks of the progress."""

_CHECKS = 4
"""A stage ends after this many checks in a row with no progress."""

_STAGES = ((1.0, 0.1), (0.2, 0.02))
"""Each stage's multiplier of the optimiser's step, and its temperature for smoothing maxima."""

_LEARNING_RATE = 0.03
"""The learning rate of the default optimiser, Adam."""

_PROGRESS = 1e-4
"""The least fall in the loss per decision that counts as progress."""

_JUDGED = 20_000
"""With minibatches, progress is judged on a fixed sample of at most this many decisions."""


def holding_out(objective: T, by_episode: sparse.csr_array, settings: Settings) -> T:
    """Return the objective with a random share of its episodes marked as held out for validation.

    The share is `settings.held_out`. If that is None, the objective is returned unchanged.
    `by_episode` has a row of outcome counts for each episode. InputError is raised if there is only
    one episode.
    """
    if settings.held_out is None:
        return objective
    if (count := by_episode.shape[0]) < 2:
        raise InputError(
            "held_out= keeps whole episodes aside, and a fit here has only one. Drop it, or give "
            "each fit several."
        )
    order = np.random.default_rng(settings.seed).permutation(count)
    held = order < np.clip(round(settings.held_out * count), 1, count - 1)
    shares = by_episode.T @ held / by_episode.sum(0).clip(1e-300)
    return objective._with(held_out=shares.astype(settings.dtype))


def descend(objective: Objective, start: np.ndarray, settings: Settings, report: Report) -> Descent:
    """Minimise the objective from `start` by a first-order optimiser, with early stopping.

    Steps use minibatches if `settings.batch_size` is set. Progress is judged on the objective's
    held-out counts if it has any, and else on the training loss.

    Returns:
        A `Descent` at the best point by that measure, with its loss on all the data. It is marked
        as stalled if progress stopped before `settings.max_steps` ran out.
    """
    share = 0 if objective.held_out is None else objective.held_out
    fitted, held = objective.counts * (1 - share), objective.counts * share
    objective = cast(objective, settings.dtype)
    key = jax.random.key(settings.seed)
    learning = judge = objective.with_counts(cast(fitted, settings.dtype))
    measure = "per decision"
    if held.any():
        judge = objective._with(counts=cast(held, settings.dtype), penalty=None)
        measure = "per decision held out"
    if settings.batch_size and np.count_nonzero(judge.counts) > _JUDGED:
        judge = compiling.run(minibatch, judge, key, work=judge.counts.size, size=_JUDGED)
    # A step on a minibatch is never large enough to repay all of the compiler's effort.
    work = min(objective.hints.work, compiling.MEDIUM if settings.batch_size else np.inf)
    run = functools.partial(compiling.run, work=work, repeated=True)
    optimizer = settings.optimizer or _adam()
    take_steps = functools.partial(run, _steps, optimizer=optimizer, size=settings.batch_size)
    best = start.astype(settings.dtype)
    unit = np.ones_like(best)
    least = float(run(_loss, judge, best))
    if not np.isfinite(least):
        best = _feasible(lambda position: run(_loss, judge, position), best, objective)
        least = float(run(_loss, judge, best))
    steps = idle = 0
    for stage in np.array(_STAGES, best.dtype):
        if not np.isfinite(least):
            break
        idle = 0
        now = begin(best, first_order.memory(optimizer, best, unit), unit)
        while idle < _CHECKS and steps < settings.max_steps:
            until = min(steps + _BETWEEN_CHECKS, settings.max_steps)
            now, mean = take_steps(learning, now, key, np.array([steps, until]), stage)
            steps = until
            # A minibatch's noise hides slow progress, and the mean of the steps has less of it.
            # With held-out episodes the aim is to stop early, so that is not wanted.
            is_averaged = settings.batch_size and settings.held_out is None
            position = np.asarray(mean if is_averaged else now.position)
            loss = float(run(_loss, judge, position))
            idle = 0 if loss < least - _PROGRESS else idle + 1
            if loss < least:
                least, best = loss, position
            report(f"Fitting: step {steps:,}, {-least:.6f} {measure}")
    return begin(best, None, unit)._replace(
        loss=np.asarray(run(_loss, objective, best)),
        steps=np.array(steps),
        idle_steps=np.array(PATIENCE if idle >= _CHECKS else 0),
    )


def _feasible(loss: Any, start: np.ndarray, objective: Objective) -> np.ndarray:
    """Return `start` with other weights, if any are found at which `loss` is finite."""
    found, _ = feasible.with_finite_losses(
        lambda positions: np.array([loss(positions[0])]),
        start[None],
        np.ones(1, bool),
        objective.space.unbounded,
        np.ones_like(start)[None],
    )
    return found[0]


def minibatch(objective: Objective, key: Array, size: int) -> Objective:
    """Return an unbiased minibatch objective, of `size` observations drawn with replacement."""
    return _drawn(objective, jnp.cumsum(objective.counts), key, size)


def _drawn(objective: Objective, totals: Array, key: Array, size: int) -> Objective:
    """Draw `size` observations with replacement, and return the objective of that minibatch.

    `totals` is the cumulative sum of the objective's counts. The draws are weighted so that they
    stand for all the data.
    """
    places = (1 - jax.random.uniform(key, (size,), totals.dtype)) * totals[-1]
    return objective.minibatch(jnp.searchsorted(totals, places), totals[-1] / size)


@functools.cache
def _adam() -> Any:
    """Return the default optimiser, Adam.

    It is always the same object, so compiled code is reused.
    """
    import optax

    return optax.adam(_LEARNING_RATE)


def _loss(objective: Objective, position: Array) -> Array:
    """Return the objective's loss at `position`, as a top-level function that can be compiled."""
    return objective.loss(position)


def _steps(
    objective: Objective,
    now: Descent,
    key: Array,
    span: Array,
    stage: Array,
    optimizer: Any,
    size: int | None,
) -> tuple[Descent, Array]:
    """Take the optax steps numbered from `span[0]` up to `span[1]`.

    Return the new state, and the mean of the positions on the way.

    Args:
        objective: The training objective.
        now: The optimiser's state.
        key: The random key, which is folded with each step's number to draw its minibatch.
        span: The number of the first step, and one more than that of the last.
        stage: The multiplier of each step, and the temperature at which the loss is smoothed.
        optimizer: The optax optimiser.
        size: The size of a minibatch, or None to use all the data.
    """
    share, temperature = stage
    objective = objective if objective.hints.smooth else objective.smoothed(temperature)
    totals = jnp.cumsum(objective.counts)

    def step(number: Array, state: tuple[Descent, Array]) -> tuple[Descent, Array]:
        """Take step number `number`, on a fresh minibatch if there is a batch size."""
        now, mean = state
        some = objective
        if size is not None:
            some = _drawn(objective, totals, jax.random.fold_in(key, number), size)
        now = now._replace(search=now.search._replace(size=share))
        loss, gradient = jax.value_and_grad(some.loss)(now.trial)
        now = first_order.step(optimizer, some.loss, now, loss, gradient)
        return now, mean + (now.position - mean) / (number - span[0] + 1).astype(mean.dtype)

    return lax.fori_loop(span[0], span[1], step, (now, now.position))
