"""The state of an optimiser, and its update after each evaluation of the loss.

optax's line searches loop inside a step. In a batch, every member would then wait at every step for
the longest search. Here the line search is part of the state, so no member waits, and the loss is
compiled once. Arrays may be NumPy's or JAX's, and may have leading batch axes.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Integer

from irlnx.estimation.optimise import lbfgs
from irlnx.estimation.optimise.lbfgs import Vector
from irlnx.pytree import AnyArray, array_module, where

PATIENCE = 12
"""L-BFGS has stalled after this many steps without a better loss or a smaller gradient."""

_TRIES = 24
"""The most evaluations in one line search."""

Scalar = Float[AnyArray, "*batch"]
"""One number for each descent in a batch."""

Count = Integer[AnyArray, "*batch"]
"""One integer for each descent in a batch."""


class LineSearch(NamedTuple):
    """The state of a line search, which brackets an acceptable step size.

    Attributes:
        direction: The direction of the search.
        size: The multiple of `direction` to try next.
        short: The largest size known to be too short, or 0.
        long: The least size known to be too long, or inf.
        tries: How many sizes have been tried.
    """

    direction: Vector
    size: Scalar
    short: Scalar
    long: Scalar
    tries: Count


class Descent(NamedTuple):
    """The state of an optimiser, or of a batch of them. The caller evaluates the loss at `trial`.

    Attributes:
        position: The last point that was accepted, in unconstrained coordinates.
        loss: The loss there, or NaN until the start has been evaluated.
        gradient: The gradient of the loss there.
        memory: The history of L-BFGS, or an optax optimiser's state.
        search: The line search under way.
        steps: How many steps were taken, or -1 until the start has been evaluated.
        idle_steps: How many steps in a row have not helped.
        least_norm: The least `gradient_norm` so far.
        unit: The distance along each coordinate that counts as 1. A unit of 0 holds it fixed.
        gain: How much further L-BFGS expects the loss to fall: inf until it has seen some
            curvature.
    """

    position: Vector
    loss: Scalar
    gradient: Vector
    memory: Any
    search: LineSearch
    steps: Count
    idle_steps: Count
    least_norm: Scalar
    unit: Vector
    gain: Scalar

    @property
    def trial(self) -> Vector:
        """The point at which to evaluate the loss next: the position plus the trial step."""
        return self.position + self.search.size[..., None] * self.search.direction

    @property
    def gradient_norm(self) -> Scalar:
        """The largest absolute entry of the gradient, after scaling each entry by its `unit`."""
        return abs(self.gradient * self.unit).max(-1)

    @property
    def no_slope(self) -> AnyArray:
        """Which entries have a gradient of exactly zero, as on a step function."""
        return self.gradient == 0

    @property
    def stalled(self) -> AnyArray:
        """Whether the optimiser has given up, since too many steps in a row have not helped."""
        return self.idle_steps >= PATIENCE


def begin(position: Vector, memory: Any, unit: Vector) -> Descent:
    """Return the initial state of an optimiser, whose first evaluation will be at `position`.

    `memory` is an L-BFGS history or an optax state. `unit` is the scale of each coordinate, with 0
    for one that is held fixed.
    """
    xp = array_module(position)
    nan = xp.full(position.shape[:-1], np.nan, position.dtype)
    zero = xp.zeros(position.shape[:-1], np.int32)
    nowhere = xp.zeros_like(position)
    line = _along(nowhere)
    return Descent(position, nan, nowhere, memory, line, zero - 1, zero, nan, unit, nan)


def first_order_step(
    old: Descent, loss: Scalar, gradient: Vector, change: Vector, memory: Any
) -> Descent:
    """Accept `old.trial`, where `loss` and `gradient` were evaluated, and return the new state.

    `change` is the optax optimiser's next step, and `memory` its new state. If the loss or the
    gradient is not finite, the descent stays where it was and is marked as stalled.
    """
    new, valid = _evaluated(old, loss, gradient)
    new = new._replace(memory=memory, search=_along(change), gain=0 * loss)
    return where(valid, new, _stuck(old))


def lbfgs_step(old: Descent, loss: Scalar, gradient: Vector) -> Descent:
    """Advance L-BFGS by one evaluation, given the `loss` and `gradient` at `old.trial`.

    If the line search accepts the trial, the returned state has moved there and has a new
    direction. Otherwise it has another step size to try. A start at which the loss or the gradient
    is not finite is marked as stalled.
    """
    xp = array_module(loss)
    new, valid = _evaluated(old, loss, gradient)
    noise = 100 * jnp.finfo(loss.dtype).eps * abs(old.loss)
    first = old.steps < 0
    accepted, search = _bisect(old, new, valid, noise)
    accepted |= first
    # A search that finds nothing starts again downhill, with the curvature forgotten.
    failed = ~accepted & ((search.size == 0) | (old.search.tries >= _TRIES))
    at = where(accepted, new, old._replace(steps=new.steps))
    fresh = lbfgs.empty(gradient)
    unit = old.unit
    slope = at.gradient * unit
    step = (at.position - old.position) / xp.where(unit > 0, unit, 1)
    history = lbfgs.remember(old.memory, step, slope - old.gradient * unit)
    history = where(failed, fresh, history)
    uphill = lbfgs.newton_step(history, slope)
    gain = (uphill * slope).sum(-1) / 2
    norm = at.gradient_norm
    history, uphill = where(gain > 0, (history, uphill), (fresh, slope))
    helped = first | (at.loss < old.loss - 100 * noise) | (norm < 0.9 * old.least_norm)
    # A line search that used all its tries counts as half of the patience, and any other as 1.
    wasted = 1 + (PATIENCE // 2 - 1) * (old.search.tries >= _TRIES - 1).astype(np.int32)
    moved = at._replace(
        memory=history,
        search=_along(-uphill * unit),
        idle_steps=~helped * (old.idle_steps + wasted),
        least_norm=xp.fmin(old.least_norm, norm),
        gain=xp.where((history.scale > 0) | (norm == 0), gain, np.inf),
    )
    moved = where(accepted | failed, moved, old._replace(search=search))
    return where(valid | ~first, moved, _stuck(old))


def _bisect(old: Descent, new: Descent, valid: Any, noise: Scalar) -> tuple[Any, LineSearch]:
    """Judge a line search's trial, and return whether it is accepted and the search's next state.

    The test is the weak Wolfe conditions, which unlike the strong ones can hold at a kink.

    Args:
        old: The state at the start of the line.
        new: The state at the trial point.
        valid: Whether the trial's loss and gradient are finite.
        noise: The rounding error of the loss.
    """
    xp = array_module(noise)
    direction, size, short, long, tries = old.search
    before, after = (old.gradient * direction).sum(-1), (new.gradient * direction).sum(-1)
    # Near the optimum the fall in the loss is lost in rounding, and the slope has to tell.
    lower = (new.loss <= old.loss + 1e-4 * size * before) | (
        (new.loss <= old.loss + 1e3 * noise) & (abs(after) <= -0.9 * before)
    )
    lower &= valid
    accepted = lower & ((after >= 0.9 * before) | (tries >= _TRIES))
    short, long = xp.where(lower, size, short), xp.where(lower, long, size)
    parabola = -before * size / (2 * (new.loss - old.loss - size * before))
    share = xp.where(short > 0, 0.5, xp.fmin(xp.fmax(parabola, 0.1), 0.5))
    size = xp.where(xp.isinf(long), 4 * size, short + share * (long - short))
    size = xp.where(tries + 1 >= _TRIES, short, size)
    return accepted, LineSearch(direction, size, short, long, tries + 1)


def _evaluated(old: Descent, loss: Scalar, gradient: Vector) -> tuple[Descent, Any]:
    """Return the state moved to `old.trial`, and whether its `loss` and `gradient` are finite."""
    xp = array_module(loss)
    new = old._replace(position=old.trial, loss=loss, gradient=gradient, steps=old.steps + 1)
    return new, xp.isfinite(loss) & xp.isfinite(gradient).all(-1)


def _stuck(old: Descent) -> Descent:
    """Return the state marked as stalled, so that the descent ends where it is."""
    return old._replace(idle_steps=old.idle_steps + PATIENCE)


def _along(direction: Vector) -> LineSearch:
    """Return a new line search along `direction`, whose first trial is the full step."""
    xp = array_module(direction)
    batch = direction.shape[:-1]
    one = xp.ones(batch, direction.dtype)
    return LineSearch(direction, one, 0 * one, np.inf * one, xp.zeros(batch, np.int32))
