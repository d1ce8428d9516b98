"""An optimiser as a machine that evaluates the loss exactly once for each turn.

optax's line searches loop inside a step. In a batch, every member would then wait at every step
for the longest search. Here the search is part of the state, so no member waits, and the loss is
compiled once. The directions are optax's.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

PATIENCE = 12
"""L-BFGS has stalled after this many steps without a better loss or a smaller gradient."""

_TRIES = 24
"""Most evaluations in one line search."""

_LBFGS = optax.scale_by_lbfgs(memory_size=20)


class Search(NamedTuple):
    """A line search: the step size to try next, between one too short and one too long."""

    direction: Array
    size: Array
    short: Array
    long: Array
    tries: Array


class Descent(NamedTuple):
    """Where an optimiser stands. `steps` is -1, and `loss` NaN, until the start is evaluated."""

    free: Array
    loss: Array
    gradient: Array
    memory: Any
    search: Search
    steps: Array
    idle: Array
    flattest: Array

    @property
    def slope(self) -> Array:
        """The gradient's largest entry."""
        return jnp.max(jnp.abs(self.gradient), -1)

    @property
    def stalled(self) -> Array:
        """Whether no step helps any more."""
        return self.idle >= PATIENCE


def begin(free: Array, optimizer: Any) -> Descent:
    """The state before the first turn, which stays put and evaluates `free`."""
    memory = (optimizer or _LBFGS).init(free)
    # Weakly typed scalars would compile the loop a second time.
    memory = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), memory)
    nan, zero = jnp.array(jnp.nan, free.dtype), jnp.zeros((), jnp.int32)
    nowhere = jnp.zeros_like(free)
    return Descent(free, nan, nowhere, memory, _along(nowhere), zero - 1, zero, nan)


def turn(loss: Any, old: Descent, optimizer: Any) -> Descent:
    """One evaluation of `loss`, and what follows from it."""
    free = old.free + old.search.size * old.search.direction
    value, gradient = jax.value_and_grad(loss)(free)
    sound = jnp.isfinite(value) & jnp.isfinite(gradient).all()
    new = old._replace(free=free, loss=value, gradient=gradient, steps=old.steps + 1)
    stuck = old._replace(idle=jnp.full_like(old.idle, PATIENCE))
    if optimizer is not None:
        change, memory = optax.with_extra_args_support(optimizer).update(
            gradient, old.memory, free, value=value, grad=gradient, value_fn=loss
        )
        return where(sound, new._replace(memory=memory, search=_along(change)), stuck)
    return where(sound | (old.steps >= 0), _lbfgs(old, new, sound), stuck)


def _lbfgs(old: Descent, new: Descent, sound: Array) -> Descent:
    """Bisect for the weak Wolfe conditions, which unlike the strong ones can hold at a kink."""
    direction, size, short, long, tries = old.search
    first, noise = old.steps < 0, 100 * jnp.finfo(size.dtype).eps * jnp.abs(old.loss)
    before, after = jnp.sum(old.gradient * direction), jnp.sum(new.gradient * direction)
    # Near the optimum the fall in the loss is lost in rounding, and the slope has to tell.
    lower = (new.loss <= old.loss + 1e-4 * size * before) | (
        (new.loss <= old.loss + 1e3 * noise) & (jnp.abs(after) <= -0.9 * before)
    )
    lower &= sound
    taken = first | (lower & ((after >= 0.9 * before) | (tries >= _TRIES)))

    short, long = jnp.where(lower, size, short), jnp.where(lower, long, size)
    parabola = -before * size / (2 * (new.loss - old.loss - size * before))
    share = jnp.where(short > 0, 0.5, jnp.clip(jnp.nan_to_num(parabola, nan=0.1), 0.1, 0.5))
    size = jnp.where(jnp.isinf(long), 4 * size, short + share * (long - short))
    size = jnp.where(tries + 1 >= _TRIES, short, size)
    searching = old._replace(search=Search(direction, size, short, long, tries + 1))

    # A search that finds nothing starts again downhill, with the curvature forgotten.
    failed = ~taken & ((size == 0) | (tries >= _TRIES))
    at = where(taken, new, old._replace(steps=new.steps))
    fresh = begin(at.free, None).memory
    uphill, memory = _LBFGS.update(at.gradient, where(failed, fresh, old.memory), at.free)
    useful = jnp.sum(uphill * at.gradient) > 0
    helped = first | (at.loss < old.loss - 100 * noise) | (at.slope < 0.9 * old.flattest)
    moved = at._replace(
        memory=where(useful, memory, fresh),
        search=_along(-jnp.where(useful, uphill, at.gradient)),
        idle=jnp.where(helped, 0, old.idle + jnp.where(tries >= _TRIES - 1, PATIENCE // 2, 1)),
        flattest=jnp.fmin(old.flattest, at.slope),
    )
    return where(taken | failed, moved, searching)


def _along(direction: Array) -> Search:
    one = jnp.ones((), direction.dtype)
    return Search(direction, one, 0 * one, jnp.inf * one, jnp.zeros((), jnp.int32))


def where(condition: Array, yes: Any, no: Any) -> Any:
    """One pytree or the other, in the dtypes of the second."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(jnp.result_type(b)), yes, no)
