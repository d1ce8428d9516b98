"""Minimising a problem's loss with optax, in compiled stretches between reports of progress."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from irlnx.fitting.problem import Problem

TEMPERATURES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001, 1e-4)
"""The stages by which later selves are cooled towards `"max"`."""

_PATIENCE = 12
"""L-BFGS has stalled after this many steps without a better loss or a smaller gradient."""

_STRETCH = 0.5
"""Seconds that one compiled stretch should take."""

_LBFGS = optax.lbfgs(
    memory_size=20,
    linesearch=optax.scale_by_zoom_linesearch(
        25, initial_guess_strategy="one", approx_dec_rtol=1e-9
    ),
)


class Descent(NamedTuple):
    """Where an optimiser stands. `idle` counts steps that achieved nothing."""

    free: Array
    loss: Array
    gradient: Array
    memory: Any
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
        return self.idle >= _PATIENCE


class Settings(NamedTuple):
    """The optimiser (None for L-BFGS), and when it stops."""

    optimizer: optax.GradientTransformation | None
    tolerance: float
    max_steps: int


Report = Callable[[str], None]


def minimise(problem: Problem, free: Array, settings: Settings, report: Report) -> Descent:
    """The lowest loss found from `free`.

    Under `"max"` the loss has kinks, and a sophisticated agent's has jumps, at which a line search
    sticks. So later selves start soft and are cooled, and then the true loss is minimised.
    """
    if problem.smooth:
        return _descend(problem, free, None, settings, report)
    warm = settings._replace(
        tolerance=max(settings.tolerance, 1e-6), max_steps=max(settings.max_steps // 10, 1)
    )
    steps: Any = 0
    for temperature in TEMPERATURES:
        stage = _descend(problem, free, temperature, warm, report)
        free, steps = stage.free, steps + stage.steps
    last = _descend(problem, free, None, settings, report)
    return last._replace(steps=last.steps + steps)


def _descend(
    problem: Problem, free: Array, temperature: float | None, settings: Settings, report: Report
) -> Descent:
    optimizer, tolerance, max_steps = settings
    state, stretch, limit = _begin(free, optimizer), 8, 0
    while True:
        limit, began = min(limit + stretch, max_steps), time.monotonic()
        state, going = _advance(problem, state, temperature, optimizer, tolerance, limit)
        if not np.any(going) or limit == max_steps:
            return state
        cooling = "" if temperature is None else f", later selves at temperature {temperature:g}"
        report(f"Fitting: step {limit}, {-np.mean(state.loss):.6f} per decision{cooling}")
        stretch = int(np.clip(stretch * _STRETCH / (time.monotonic() - began), 1, 8 * stretch))


@functools.partial(jax.jit, static_argnames="optimizer")
def _begin(free: Array, optimizer: Any) -> Descent:
    """Step -1, with no gradient: the first step stays put and only evaluates the loss.

    That way the loss is compiled once, inside the loop, rather than again before it.
    """
    unknown = jnp.array(jnp.finfo(free.dtype).max / 2, free.dtype)
    # optax starts with weakly typed scalars, which would compile the loop a second time.
    memory = jax.tree.map(
        lambda x: jnp.array(x, jnp.result_type(x)), (optimizer or _LBFGS).init(free)
    )
    zero = jnp.zeros((), jnp.int32)
    return Descent(free, unknown, jnp.zeros_like(free), memory, zero - 1, zero, unknown)


@functools.partial(jax.jit, static_argnames="optimizer")
def _advance(
    problem: Problem, state: Descent, temperature: Any, optimizer: Any, tolerance: Any, limit: Any
) -> tuple[Descent, Array]:
    """Steps up to `limit`, and whether more are wanted."""
    loss = functools.partial(problem.loss, temperature=temperature)
    transform = optax.with_extra_args_support(optimizer or _LBFGS)
    fresh = transform.init(state.free)
    noise = 100 * jnp.finfo(state.free.dtype).eps

    def going(state: Descent) -> Array:
        return ((state.steps < 0) | (state.slope > tolerance)) & ~state.stalled

    def step(old: Descent) -> Descent:
        first = old.steps < 0
        change, memory = transform.update(
            old.gradient, old.memory, old.free, value=old.loss, grad=old.gradient, value_fn=loss
        )
        free = jnp.where(first, old.free, old.free + change)
        if optimizer is None:
            value, gradient = (optax.tree.get(memory, name) for name in ("value", "grad"))
            # A line search that fails may end anywhere. Then stay, and forget the curvature.
            taken = value <= old.loss * (1 + noise)
        else:
            value, gradient = jax.value_and_grad(loss)(free)
            taken = jnp.isfinite(value)
        taken &= jnp.isfinite(gradient).all()
        new = Descent(free, value, gradient, memory, old.steps + 1, old.idle, old.flattest)
        helped = (value < old.loss * (1 - 100 * noise)) | (new.slope < 0.9 * old.flattest)
        new = new._replace(
            memory=_where(first, fresh, memory),
            idle=jnp.where(helped | (optimizer is not None), 0, old.idle + 1),
            flattest=jnp.minimum(old.flattest, new.slope),
        )
        hopeless = first | (optimizer is not None)
        idle = jnp.where(hopeless, _PATIENCE, old.idle + _PATIENCE // 2)
        kept = old._replace(loss=jnp.where(first, jnp.nan, old.loss), memory=fresh, idle=idle)
        return _where(taken, new, kept._replace(steps=new.steps))

    state = lax.while_loop(lambda state: going(state) & (state.steps < limit), step, state)
    return state, going(state)


def _where(condition: Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(jnp.result_type(b)), yes, no)
