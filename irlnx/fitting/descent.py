"""Minimising one problem's loss or many, in compiled stretches between reports of progress."""

import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from irlnx.fitting import devices
from irlnx.fitting.problem import Problem
from irlnx.fitting.steps import Descent, begin, turn, where
from irlnx.pytree import cast, member

TEMPERATURES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001, 1e-4)
"""The stages by which later selves are cooled towards `"max"`."""

_WARM_TOLERANCE = 1e-5
"""The gradient at which a stage of cooling has gone far enough."""

_STRETCH = 0.5
"""Seconds that one compiled stretch of a single fit should take."""

_CPU_POOL = 64
_ACCELERATOR_POOL = 4096
"""How many problems are stepped together. One that finishes gives its place to the next."""

_FEW = 8
"""On a CPU, fewer problems than this are not worth compiling a pool for."""

_POOL_TURNS = 8
"""Turns between refills of the pool."""


class Settings(NamedTuple):
    """The optimiser (None for L-BFGS), and when it stops."""

    optimizer: optax.GradientTransformation | None
    tolerance: float
    max_steps: int


class _Run(NamedTuple):
    """A descent within its stages, with the steps that earlier stages took."""

    descent: Descent
    stage: Array
    earlier: Array


Report = Callable[[str], None]


def minimise(
    problems: Sequence[Problem], starts: np.ndarray, settings: Settings, report: Report
) -> Descent:
    """The lowest loss found for each problem from its row of `starts`, stacked in NumPy.

    The problems must have one shape. Under `"max"` the loss has kinks, and a sophisticated agent's
    has jumps, at which a line search sticks. So later selves start soft and are cooled, and then
    the true loss is minimised.
    """

    def some(at: np.ndarray) -> Descent:
        mine = [problems[i] for i in at]
        alone = len(at) == 1 or (devices.lone_cpu() and (len(at) < _FEW or mine[0].heavy))
        run = functools.partial(_run_each if alone else _run_many, mine, report)
        if mine[0].smooth:
            return run(starts[at], (), settings).descent._replace(memory=None)
        tolerance, steps = max(settings.tolerance, _WARM_TOLERANCE), settings.max_steps // 10 + 1
        warm = run(starts[at], TEMPERATURES, Settings(settings.optimizer, tolerance, steps))
        last = run(np.asarray(warm.descent.free), (), settings).descent
        return last._replace(steps=last.steps + warm.earlier, memory=None)

    return devices.over_hosts(some, len(problems))


def _run_each(
    problems: Sequence[Problem],
    report: Report,
    starts: np.ndarray,
    stages: tuple[float, ...],
    settings: Settings,
) -> _Run:
    runs: list[Any] = [None] * len(problems)

    def finish(share: np.ndarray, stop: threading.Event) -> None:
        for i in share:
            problem = cast(problems[i], starts.dtype)
            run, turns = _begin(starts[i], settings.optimizer), 8
            which = f" {i + 1:,} of {len(problems):,}" * (len(problems) > 1)
            while not stop.is_set():
                began = time.monotonic()
                run = _advance(problem, run, turns, *settings[1:], settings.optimizer, stages, None)
                if int(run.stage) >= max(len(stages), 1):
                    break
                steps, loss = int(run.earlier) + int(run.descent.steps), float(run.descent.loss)
                cooling = f", later selves at temperature {stages[run.stage]:g}" if stages else ""
                report(f"Fitting{which}: step {steps}, {-loss:.6f} per decision{cooling}")
                turns = int(np.clip(turns * _STRETCH / (time.monotonic() - began), 1, 16 * turns))
            runs[i] = jax.device_get(run)

    devices.over_cores(
        finish, len(problems), 2 if problems[0].fitting > 8 else len(problems), starts.dtype
    )
    return jax.tree.map(lambda *x: np.stack(x), *runs)


def _run_many(
    problems: Sequence[Problem],
    report: Report,
    starts: np.ndarray,
    stages: tuple[float, ...],
    settings: Settings,
) -> _Run:
    count, structure = len(problems), jax.tree.structure(problems[0])
    columns = list(zip(*map(jax.tree.leaves, problems), strict=True))
    # What all the problems share, such as a world, is held once.
    own = tuple(any(x is not c[0] and not np.array_equal(x, c[0]) for x in c) for c in columns)
    leaves = [
        np.stack(column) if differs else cast(column[0], starts.dtype)
        for column, differs in zip(columns, own, strict=True)
    ]
    blank = jax.device_get(_begin(starts[0], settings.optimizer))
    runs = jax.tree.map(lambda x: np.repeat(x[None], count, 0), blank)
    runs.descent.free[:] = starts
    mesh, last = devices.mesh(), max(len(stages), 1)
    width = mesh.size if mesh else 1
    most = _CPU_POOL if jax.default_backend() == "cpu" else _ACCELERATOR_POOL
    pool = width * min(most, problems[0].fitting, 4 ** math.ceil(math.log(-(-count // width), 4)))

    def drain(share: np.ndarray, stop: threading.Event) -> None:
        while (waiting := share[runs.stage[share] < last]).size and not stop.is_set():
            done = np.count_nonzero(runs.stage >= last)
            report(f"{'Cooling' if stages else 'Fitting'}: {done:,} of {count:,} done")
            at = np.resize(waiting[:pool], pool)
            chosen = [x[at] if differs else x for x, differs in zip(leaves, own, strict=True)]
            some = jax.tree.unflatten(structure, chosen), member(runs, at)
            moved = _advance(
                *some, _POOL_TURNS, *settings[1:], settings.optimizer, stages, own, mesh
            )
            for whole, part in zip(jax.tree.leaves(runs), jax.tree.leaves(moved), strict=True):
                whole[at] = part

    devices.over_cores(drain, count, 2 * pool, starts.dtype)
    return runs


@functools.partial(jax.jit, static_argnames="optimizer")
def _begin(free: Array, optimizer: Any) -> _Run:
    return _Run(begin(free, optimizer), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))


@functools.partial(jax.jit, static_argnames=("optimizer", "stages", "own", "mesh"))
def _advance(
    problem: Problem,
    run: _Run,
    turns: Any,
    tolerance: Any,
    max_steps: Any,
    optimizer: Any,
    stages: tuple[float, ...],
    own: tuple[bool, ...] | None,
    mesh: Any = None,
) -> _Run:
    """Up to `turns` turns. `own` marks the problem's leaves that have a batch axis, if any do.

    With a `mesh`, each device steps its part of the batch and waits for no other.
    """
    if mesh is not None and own is not None:
        split, whole = jax.P(devices.AXIS), jax.P()
        specs = jax.tree.unflatten(
            jax.tree.structure(problem), [split if x else whole for x in own]
        )
        return jax.shard_map(
            lambda *arguments: _advance(*arguments, optimizer, stages, own),
            mesh=mesh,
            in_specs=(specs, split, whole, whole, whole),
            out_specs=split,
            check_vma=False,
        )(problem, run, turns, tolerance, max_steps)
    last = max(len(stages), 1)

    def step(problem: Problem, run: _Run) -> _Run:
        temperature = jnp.array(stages, run.descent.free.dtype)[run.stage] if stages else None
        loss = functools.partial(problem.loss, temperature=temperature)
        now = turn(loss, run.descent, optimizer)
        done = (now.slope <= tolerance) | now.stalled | (now.steps >= max_steps)
        new = _Run(now, run.stage + done, run.earlier + done * jnp.maximum(now.steps, 0))
        if stages:
            new = new._replace(descent=where(done, begin(now.free, optimizer), now))
        return where(run.stage < last, new, run)

    if own is not None:
        axes = jax.tree.unflatten(jax.tree.structure(problem), [0 if x else None for x in own])
        step = jax.vmap(step, (axes, 0))

    def going(state: tuple[Any, _Run]) -> Array:
        return (state[0] < turns) & jnp.any(state[1].stage < last)

    return lax.while_loop(going, lambda s: (s[0] + 1, step(problem, s[1])), (0, run))[1]
