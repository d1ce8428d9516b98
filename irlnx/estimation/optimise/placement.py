"""Where the optimiser's own arithmetic runs: in NumPy on the host, or compiled with the loss.

On the host only the loss is compiled, so the first answer comes soonest. On the device nothing
waits for Python, which pays for a wide batch or a long vector. Both take the same steps.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from irlnx import compiling
from irlnx.estimation.optimise import devices, first_order
from irlnx.estimation.optimise.annealing import Run, Stages
from irlnx.estimation.optimise.search import lbfgs_step
from irlnx.likelihood.objective import Objective
from irlnx.pytree import member

POINTS = 64
"""How many positions are evaluated in one call, where no gradient is wanted."""


class Stacked(NamedTuple):
    """Several objectives of one shape, combined into one pytree that is evaluated as a batch.

    Attributes:
        objective: Their leaves, stacked where they differ and held once where they do not.
        batched: Which leaves are stacked, or None if there is one objective and none are.
        work: About how many numbers an evaluation of them all updates.
    """

    objective: Objective
    batched: tuple[bool, ...] | None
    work: float


def leaves_of(objectives: Sequence[Objective]) -> tuple[list[Any], tuple[bool, ...]]:
    """Group the pytree leaves of objectives of one shape, and find which leaves differ among them.

    Returns:
        For each leaf, a tuple of its value in every objective; and for each leaf, whether those
        values differ. The counts are always marked as differing.
    """
    first = objectives[0]
    shared = [field.name for field in dataclasses.fields(first) if field.name != "counts"]
    if all(getattr(x, name) is getattr(first, name) for x in objectives for name in shared):
        # Subjects and draws differ only in their counts, so one walk of the tree serves them all.
        leaves = jax.tree.leaves(first)
        counts = tuple(x.counts for x in objectives)
        differs = tuple(leaf is first.counts for leaf in leaves)
        return [counts if x is first.counts else (x,) * len(counts) for x in leaves], differs
    columns = list(zip(*map(jax.tree.leaves, objectives), strict=True))
    return columns, tuple(
        column[0] is objectives[0].counts
        or any(x is not column[0] and not np.array_equal(x, column[0]) for x in column)
        for column in columns
    )


def on_host(stacked: Sequence[Stacked], runs: Run, stages: Stages, evaluations: int) -> Run:
    """Advance a batch of L-BFGS `runs` through their `stages`, with the optimiser in NumPy.

    Each run gets up to `evaluations` more evaluations of its compiled loss, and the updated runs
    are returned. `stacked` has either one batch of objectives for all the runs, or one objective
    for each. Either way the runs step as one batch, since for a small loss the optimiser's Python
    costs more than an evaluation.
    """
    width = len(runs.stage) // len(stacked)
    example = member((runs.descent.position, stages.temperature_of(runs)), slice(width))
    program = _losses_program(stacked[0], *example)
    distinct = {id(x): x.objective for x in stacked}
    leaves = {key: jax.tree.leaves(objective) for key, objective in distinct.items()}
    calls = [functools.partial(program, *leaves[id(x)]) for x in stacked]
    found = np.zeros((len(calls), width, 1 + example[0].shape[1]), example[0].dtype)
    with np.errstate(all="ignore"):
        for _ in range(evaluations):
            going = np.flatnonzero(stages.unfinished(runs).reshape(-1, width).any(1))
            if not going.size:
                break
            varying = runs.descent.trial, stages.temperature_of(runs)
            parts = [x.reshape(-1, width, *x.shape[1:]) for x in varying if x is not None]
            found = found.copy()
            found[going] = [calls[i](*(x[i] for x in parts)) for i in going]
            rows = found.reshape(-1, found.shape[-1])
            runs = stages.after(runs, lbfgs_step(runs.descent, rows[:, 0], rows[:, 1:]))
    return runs


def on_device(
    stacked: Sequence[Stacked],
    runs: Run,
    stages: Stages,
    evaluations: int,
    optimizer: Any,
    mesh: Any,
) -> Run:
    """Advance a batch of `runs` through their `stages`, with the optimiser and loss in one program.

    Each run gets up to `evaluations` more evaluations, and the updated runs are returned on the
    device. `stacked` holds exactly one batch of objectives. `optimizer` is an optax optimiser, or
    None for L-BFGS. With a `mesh`, each device steps its part of the batch and waits for no other.
    """
    ((objective, batched, work),) = stacked
    if mesh is not None:
        runs = devices.split(runs, mesh)
    arguments = objective, runs, stages, np.int32(evaluations)
    static = {"batched": batched, "optimizer": optimizer, "mesh": mesh}
    return compiling.run(_descend, *arguments, work=work, repeated=True, **static)


def one_at_a_time(
    objective: Objective, temperature: np.ndarray | None, dtype: Any
) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    """Return a function from one position [P] to the objective's loss and gradient, in float64.

    It computes in `dtype`, by the same compiled program as a single fit. `temperature` is an array
    [1] at which the loss is smoothed, or None for no smoothing.
    """
    example = np.zeros((1, objective.space.size), dtype)
    program = _losses_program(Stacked(objective, None, objective.hints.work), example, temperature)
    own_leaves = jax.tree.leaves(objective)

    def function(position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and its gradient [P] at `position`."""
        varying = jax.tree.leaves((position[None].astype(dtype), temperature))
        (found,) = np.asarray(program(*own_leaves, *varying), np.float64)
        return found[0], found[1:]

    return function


def many_at_a_time(like: Objective, dtype: Any) -> Callable[[list[Any], np.ndarray], np.ndarray]:
    """Return a function `(leaves, positions)` that gives one objective's loss at positions [N, P].

    `leaves` are the pytree leaves of any objective with the same shape as `like`. The function
    computes in `dtype`, in compiled calls of `POINTS` positions each, and takes no gradient.
    """
    example = np.zeros((POINTS, like.space.size), dtype)
    leaves, structure = jax.tree.flatten((like, example))
    program = compiling.program(_values, structure, leaves, like.hints.work * POINTS, repeated=True)

    def function(own_leaves: list[Any], positions: np.ndarray) -> np.ndarray:
        """Return the loss [N] at `positions`, of the objective that has the leaves `own_leaves`."""
        padded = np.resize(positions, (math.ceil(len(positions) / POINTS), *example.shape))
        found = [np.asarray(program(*own_leaves, some)) for some in padded.astype(dtype)]
        return np.concatenate(found, dtype=np.float64)[: len(positions)]

    return function


def over_members(function: Any, objective: Objective, batched: Any, *rest: Any) -> Any:
    """Apply `function(objective, *rest)` to each member of a batch, and stack the results.

    `batched` flags the leaves of `objective` that have a leading batch axis, or is None for a batch
    of one with no such leaf. All of `rest` have a leading batch axis.
    """
    if batched is None:
        return member(function(objective, *member(rest, 0)), None)
    axes = _by_leaf(objective, batched, 0, None)
    return jax.vmap(function, (axes, *[0] * len(rest)))(objective, *rest)


def _by_leaf(objective: Objective, batched: tuple[bool, ...], yes: Any, no: Any) -> Any:
    """Return a pytree shaped as `objective`, with `yes` for each `batched` leaf and else `no`."""
    return jax.tree.unflatten(jax.tree.structure(objective), [yes if x else no for x in batched])


def _loss(objective: Objective, temperature: Array | None) -> Any:
    """Return the objective's loss function, smoothed at `temperature` unless that is None."""
    return (objective if temperature is None else objective.smoothed(temperature)).loss


def _losses_program(stacked: Stacked, positions: np.ndarray, temperatures: Any) -> Any:
    """Return the compiled program that gives the loss and gradient of each objective in `stacked`.

    It is called with the flat leaves of (objective, positions, temperatures). The `positions` and
    `temperatures` given here are examples, which fix the shapes and dtypes.
    """
    objective, batched, work = stacked
    leaves, structure = jax.tree.flatten((objective, positions, temperatures))
    return compiling.program(_losses, structure, leaves, work, repeated=True, batched=batched)


def _losses(objective: Objective, positions: Array, temperatures: Any, batched: Any) -> Array:
    """Return an array [N, 1 + P] with each member's loss and then its gradient, at its position.

    They share one array so that they are fetched from the device once. `batched` flags the stacked
    leaves of `objective`, and `temperatures` is None for no smoothing.
    """

    def one(objective: Objective, position: Array, temperature: Array | None) -> Array:
        """Return one objective's loss and then its gradient, as a vector [1 + P]."""
        loss, gradient = jax.value_and_grad(_loss(objective, temperature))(position)
        return jnp.concatenate([loss[None], gradient])

    return over_members(one, objective, batched, positions, temperatures)


def _values(objective: Objective, positions: Array) -> Array:
    """Return one objective's loss at each of `positions`, by `vmap` or in a loop."""
    if objective.hints.gains_from_batching and objective.hints.largest_batch >= POINTS:
        return jax.vmap(objective.loss)(positions)
    return lax.map(objective.loss, positions)


def _descend(
    objective: Objective,
    runs: Run,
    stages: Stages,
    evaluations: Array,
    batched: Any,
    optimizer: Any,
    mesh: Any,
) -> Run:
    """Step a batch of `runs` in a JAX loop until all have finished, or for `evaluations` at most.

    `batched` flags the stacked leaves of `objective`. `optimizer` is an optax optimiser, or None
    for L-BFGS. With a `mesh`, each device runs the loop on its own part of the batch.
    """
    if mesh is not None:
        split, whole = jax.P(devices.AXIS), jax.P()
        return jax.shard_map(
            functools.partial(_descend, batched=batched, optimizer=optimizer, mesh=None),
            mesh=mesh,
            in_specs=(_by_leaf(objective, batched, split, whole), split, whole, whole),
            out_specs=split,
            check_vma=False,
        )(objective, runs, stages, evaluations)

    def step(objective: Objective, run: Run) -> Run:
        """Evaluate one run's loss at its trial point, and update its optimiser and its stage."""
        loss = _loss(objective, stages.temperature_of(run))
        found = jax.value_and_grad(loss)(run.descent.trial)
        if optimizer is None:
            return stages.after(run, lbfgs_step(run.descent, *found))
        now = first_order.step(optimizer, loss, run.descent, *found)
        return stages.after(run, now, first_order.memory(optimizer, now.position, now.unit))

    def going(state: tuple[Array, Run]) -> Array:
        """Tell whether any evaluations are left, and any run is unfinished."""
        left, runs = state
        return (left > 0) & stages.unfinished(runs).any()

    def advance(state: tuple[Array, Run]) -> tuple[Array, Run]:
        """Step every run once, and count one evaluation off."""
        left, runs = state
        return left - 1, over_members(step, objective, batched, runs)

    return lax.while_loop(going, advance, (evaluations, runs))[1]
