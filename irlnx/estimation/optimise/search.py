"""An optimiser's step, taken after each evaluation of the loss.

optax's line searches loop inside a step. In a batch, every member would then wait at every step
for the longest search. Here the search is part of the state, so no member waits, and the loss is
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
"""Most evaluations in one line search."""

Scalar = Float[AnyArray, "*batch"]
Count = Integer[AnyArray, "*batch"]


class LineSearch(NamedTuple):
    """The step size to try next along a direction, between one too short and one too long."""

    direction: Vector
    size: Scalar
    short: Scalar
    long: Scalar
    tries: Count


class Descent(NamedTuple):
    """Where an optimiser stands.

    Attributes:
        position: The last point that was accepted, in unconstrained coordinates.
        loss: The loss there, or NaN until the start has been evaluated.
        gradient: Its gradient.
        memory: The history of L-BFGS, or an optax optimiser's state.
        search: The line search under way.
        steps: How many steps were taken, or -1 until the start has been evaluated.
        idle_steps: How many of them in a row have not helped.
        least_norm: The least `gradient_norm` so far.
        unit: The distance along each coordinate that counts as 1. At 0 it is held where it is.
        gain: How far L-BFGS expects the loss to fall yet: inf until it has seen some curvature.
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
        """The point to evaluate next."""
        return self.position + self.search.size[..., None] * self.search.direction

    @property
    def gradient_norm(self) -> Scalar:
        """The gradient's largest entry, by `unit`."""
        return abs(self.gradient * self.unit).max(-1)

    @property
    def no_slope(self) -> AnyArray:
        """Which entries have a gradient of exactly zero, as on a step function."""
        return self.gradient == 0

    @property
    def stalled(self) -> AnyArray:
        """Whether no step helps any more."""
        return self.idle_steps >= PATIENCE


def begin(position: Vector, memory: Any, unit: Vector) -> Descent:
    """The state whose first trial is `position` itself."""
    xp, batch = array_module(position), position.shape[:-1]
    nan, zero = xp.full(batch, np.nan, position.dtype), xp.zeros(batch, np.int32)
    nowhere = xp.zeros_like(position)
    line = _along(nowhere)
    return Descent(position, nan, nowhere, memory, line, zero - 1, zero, nan, unit, nan)


def first_order_step(
    old: Descent, loss: Scalar, gradient: Vector, change: Vector, memory: Any
) -> Descent:
    """The state after the loss was evaluated at `old.trial`, and optax proposed a `change`."""
    new, valid = _evaluated(old, loss, gradient)
    new = new._replace(memory=memory, search=_along(change), gain=0 * loss)
    return where(valid, new, _stuck(old))


def lbfgs_step(old: Descent, loss: Scalar, gradient: Vector) -> Descent:
    """The state of L-BFGS after the loss was evaluated at `old.trial`."""
    xp, (new, valid) = array_module(loss), _evaluated(old, loss, gradient)
    noise, first = 100 * jnp.finfo(loss.dtype).eps * abs(old.loss), old.steps < 0
    accepted, search = _bisect(old, new, valid, noise)
    accepted |= first
    # A search that finds nothing starts again downhill, with the curvature forgotten.
    failed = ~accepted & ((search.size == 0) | (old.search.tries >= _TRIES))
    at, fresh = where(accepted, new, old._replace(steps=new.steps)), lbfgs.empty(gradient)
    unit, slope = old.unit, at.gradient * old.unit
    step = (at.position - old.position) / xp.where(unit > 0, unit, 1)
    history = lbfgs.remember(old.memory, step, slope - old.gradient * unit)
    history = where(failed, fresh, history)
    uphill = lbfgs.newton_step(history, slope)
    gain, norm = (uphill * slope).sum(-1) / 2, at.gradient_norm
    history, uphill = where(gain > 0, (history, uphill), (fresh, slope))
    helped = first | (at.loss < old.loss - 100 * noise) | (norm < 0.9 * old.least_norm)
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
    """Whether the trial is accepted, and the search that goes on if it is not.

    It asks for the weak Wolfe conditions, which unlike the strong ones can hold at a kink.
    """
    xp, (direction, size, short, long, tries) = array_module(noise), old.search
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
    """The state if the trial were accepted, and whether its numbers are finite."""
    xp = array_module(loss)
    new = old._replace(position=old.trial, loss=loss, gradient=gradient, steps=old.steps + 1)
    return new, xp.isfinite(loss) & xp.isfinite(gradient).all(-1)


def _stuck(old: Descent) -> Descent:
    return old._replace(idle_steps=old.idle_steps + PATIENCE)


def _along(direction: Vector) -> LineSearch:
    xp, batch = array_module(direction), direction.shape[:-1]
    one = xp.ones(batch, direction.dtype)
    return LineSearch(direction, one, 0 * one, np.inf * one, xp.zeros(batch, np.int32))
