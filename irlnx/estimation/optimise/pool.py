"""Running many descents in batches, where a descent that ends makes room for the next."""

import copy
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from irlnx import compiling
from irlnx.estimation.optimise import annealing, devices, first_order, lbfgs, placement
from irlnx.estimation.optimise.annealing import Run, Stages
from irlnx.estimation.optimise.placement import Stacked
from irlnx.estimation.optimise.search import Descent, begin
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.options import Settings
from irlnx.progress import Report
from irlnx.pytree import cast, member

_CPU_WIDTH = 64
"""How many objectives a CPU evaluates together. An accelerator takes as many as fit in memory."""

_CPU_WIDEST = 256
"""How many a CPU evaluates together if they are tiny and smooth, and fill several such batches."""

_FEW = 8
"""On a CPU, fewer objectives than this are taken one by one."""

_HOST_PARAMETERS = 4096
"""The most parameters for which the optimiser runs in NumPy on the host."""

_HOST_MEMBERS = 256
"""The most batched descents for which the optimiser runs in NumPy on the host."""

_IN_TURN = 16
"""How many small objectives the host evaluates in turn, for one step of them all."""

_TINY_WORK = 4096
"""An objective is tiny if an evaluation updates at most this many numbers."""

_TINY_IN_TURN = 128
"""How many tiny objectives the host evaluates in turn. Each costs less than a step of L-BFGS."""

_BETWEEN_CHECKS = 4
"""The number of evaluations between two checks of which descents have ended."""

_REFILL_SHARE = 0.25
"""The share of a batch that must have ended before it is refilled.

Until then the optimisers' state stays on the device, so each one's is copied a few times at most.
"""

_BETWEEN_REPORTS = 0.5
"""Seconds for which a lone fit runs before it reports."""


class Starts(NamedTuple):
    """The starting points of some descents, with a row for each descent.

    Attributes:
        members: The index in the pool of the objective that each descent minimises.
        positions: Its start, in unconstrained coordinates.
        units: The scale of each coordinate, with 0 for one that is held fixed.
        best: A loss to compare with, or NaN. If there is one, the descent ends as soon as it is
            clearly not going to reach it.
    """

    members: np.ndarray
    positions: np.ndarray
    units: np.ndarray
    best: Any = np.nan


class _Job(NamedTuple):
    """Some descents under way through one group of stages.

    Attributes:
        members: The index in the pool of each descent's objective.
        runs: The descents' states, in NumPy arrays that are updated in place.
        stages: The stages to go through.
        doing: The label for progress reports, such as "Fitting".
    """

    members: np.ndarray
    runs: Run
    stages: Stages
    doing: str


class Pool:
    """A set of objectives of one shape, with the means to run descents on them in batches.

    The pool chooses the size of a batch, and whether the optimiser runs on the host or on the
    device. All its descents and evaluations of the gradient then run the same compiled code.

    Attributes:
        first: The first objective, which stands for all in matters of shape and smoothness.
        width: How many objectives are evaluated in one call.
        mesh: The devices among which a batch is divided, or None.
        columns: For each pytree leaf, its value in every objective, or the one value they share.
        differs: For each leaf, whether it differs among the objectives.
        advance: The function that steps a batch: `placement.on_host` or `placement.on_device`.
        in_turn: With a width of 1, how many descents the host steps together.
    """

    def __init__(self, objectives: Sequence[Objective], settings: Settings, report: Report) -> None:
        """Gather the objectives' leaves, and choose the batch size and where the optimiser runs."""
        self.objectives, self.settings, self.report = objectives, settings, report
        count = len(objectives) * (settings.restarts + 1)
        self.width, self.mesh = _width(objectives[0], count)
        self.first = objectives[0].sized(self.width)
        self.structure = jax.tree.structure(self.first)
        # What all the objectives share, such as a world, is held once.
        columns, self.differs = placement.leaves_of(objectives)
        self.counts_at = [column[0] is self.first.counts for column in columns].index(True)
        self.columns = [
            column if differs else cast(column[0], settings.dtype)
            for column, differs in zip(columns, self.differs, strict=True)
        ]
        host = self.width == 1 or (devices.lone_cpu() and count <= _HOST_MEMBERS)
        if host and settings.optimizer is None and self.first.space.size <= _HOST_PARAMETERS:
            self.advance: Any = placement.on_host
            self.in_turn = _in_turn(self.first.hints.work)
        else:
            self.in_turn = 1
            self.advance = functools.partial(
                placement.on_device, optimizer=settings.optimizer, mesh=self.mesh
            )

    def run(self, starts: Starts, plan: list[Stages], doing: str = "Fitting") -> Descent:
        """Descend from each start through all the stages of `plan`, and return the final states.

        The result holds NumPy arrays with a row for each start, and no optimiser's memory. `doing`
        labels the progress reports.
        """
        dtype = self.settings.dtype
        count = len(starts.members)
        positions, units = starts.positions.astype(dtype), starts.units.astype(dtype)
        zeros = np.zeros(count, np.int32)
        best = np.full(count, starts.best, dtype)
        runs = Run(begin(positions, lbfgs.empty(positions), units), zeros, zeros, best)
        for stages in plan:
            runs = annealing.restarted(runs, self._optax_memory(runs.descent))
            runs = jax.tree.map(np.array, runs._replace(stage=zeros + stages.first))
            alone = self.width == 1 and min(count, self.in_turn) == 1
            drain = self._one_by_one if alone else self._together
            work = functools.partial(drain, _Job(starts.members, runs, stages, doing))
            devices.over_cores(work, count, self._least_share(count), dtype)
        return runs.descent._replace(steps=runs.steps, memory=None)

    def evaluate(self, positions: np.ndarray, counts: Any, exact: bool = True) -> Descent:
        """Evaluate each objective at its row of `positions` [N, P], on its row of `counts`.

        The loss and the gradient are returned in a `Descent`, and no step is taken. Unless `exact`
        is set, a loss that anneals is smoothed at the highest temperature.
        """
        other = copy.copy(self)
        other.columns = [counts if i == self.counts_at else x for i, x in enumerate(self.columns)]
        other.report = lambda *_: None
        starts = Starts(np.arange(len(positions)), positions, np.ones_like(positions))
        return other.run(starts, annealing.evaluation(self.first, self.settings, exact))

    def probe(self, members: np.ndarray, positions: np.ndarray) -> Descent:
        """Evaluate the objectives with the indices `members`, each at its K `positions` [N, K, P].

        The result is a `Descent` that took no step, with `loss` [N, K] and `gradient` [N, K, P].
        """
        count, each, size = positions.shape
        rows = positions.reshape(-1, size)
        starts = Starts(members.repeat(each), rows, np.ones_like(rows))
        found = self.run(starts, annealing.evaluation(self.first, self.settings), "Searching")
        return jax.tree.map(lambda x: x.reshape(count, each, *x.shape[1:]), found)

    def loss_and_gradient(self, member: int) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        """Return a function from one position to the loss and gradient of objective `member`."""
        objective = self._alone(member, 1)
        dtype = self.settings.dtype
        (stages,) = annealing.evaluation(objective, self.settings)
        temperature = None if stages.temperature is None else np.zeros(1, dtype)
        return placement.one_at_a_time(objective, temperature, dtype)

    def losses(self, member: int) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from positions [N, P] to the losses of the objective `member` there.

        It compiles a program of its own, which takes no gradient.
        """
        return functools.partial(self._many_at_a_time, self._leaves(member))

    @functools.cached_property
    def _many_at_a_time(self) -> Callable[[list[Any], np.ndarray], np.ndarray]:
        """A compiled function from any member's pytree leaves and positions to its losses."""
        return placement.many_at_a_time(self._alone(0, placement.POINTS), self.settings.dtype)

    def _alone(self, member: int, width: int) -> Objective:
        """Return objective `member`, in the form that suits evaluating `width` points at once."""
        structure = jax.tree.structure(self.objectives[0].sized(width))
        return jax.tree.unflatten(structure, self._leaves(member))

    def _leaves(self, member: int) -> list[Any]:
        """Return the pytree leaves of the objective with the index `member`, in the fit's dtype."""
        return [
            cast(column[member], self.settings.dtype, place=False) if differs else column
            for column, differs in zip(self.columns, self.differs, strict=True)
        ]

    def logarithmic(self) -> "Pool":
        """Return a copy of the pool that optimises the reward's weights on an arcsinh scale.

        That scale is logarithmic for large weights. The copy runs the same compiled code.
        """
        other = copy.copy(self)
        space = self.first.space._with(logarithmic=np.True_)
        leaves = jax.tree.leaves(self.first._with(space=space))
        other.columns = [
            new if new is np.True_ else old for new, old in zip(leaves, self.columns, strict=True)
        ]
        return other

    def _optax_memory(self, descent: Descent) -> Any:
        """Return a fresh optax state for each row of `descent`, or None under L-BFGS."""
        if self.settings.optimizer is None:
            return None
        first = functools.partial(first_order.memory, self.settings.optimizer)
        return jax.vmap(first)(descent.position, descent.unit)

    def _least_share(self, count: int) -> int:
        """Return the fewest descents, out of `count`, that are worth a thread of their own."""
        if self.width > 1:
            return 2 * self.width
        small = self.first.hints.work <= compiling.SMALL and self.first.hints.gains_from_batching
        return count if small or self.first.hints.largest_batch <= _FEW else 2

    def _stacked(self, at: np.ndarray) -> Stacked:
        """Combine the objectives with the indices `at` into one batch, placed on the devices."""
        stays_on_host = self.in_turn == _TINY_IN_TURN and devices.lone_cpu()

        def chosen(column: Any) -> Any:
            """Return one leaf's values for the objectives `at`, stacked and put on devices."""
            leaf = column[at[0]] if self.width == 1 else np.stack([column[i] for i in at])
            leaf = cast(leaf, self.settings.dtype, place=False)
            # A call copies a tiny array in less time than it takes to place one.
            return leaf if stays_on_host else devices.split(leaf, self.mesh)

        columns = zip(self.columns, self.differs, strict=True)
        leaves = [chosen(column) if differs else column for column, differs in columns]
        batched = None if self.width == 1 else self.differs
        objective = jax.tree.unflatten(self.structure, leaves)
        return Stacked(objective, batched, self.first.hints.work * self.width)

    def _together(self, job: _Job, share: np.ndarray, stop: threading.Event) -> None:
        """Run the job's descents with the indices `share` to their end, a batch at a time.

        Finished descents are replaced in the batch by waiting ones. `job.runs` is updated in place,
        and the work ends early if `stop` is set.
        """
        members, runs, stages, doing = job
        count = len(members)
        single = functools.lru_cache(self.in_turn)(lambda i: self._stacked(np.array([i])))
        while (waiting := share[runs.stage[share] < stages.length]).size and not stop.is_set():
            if self.width == 1:
                at = waiting[: self.in_turn]
                stacked = [single(i) for i in members[at].tolist()]
            else:
                at = np.resize(waiting[: self.width], self.width)
                stacked = [self._stacked(members[at])]
            some = member(runs, at)
            enough = _REFILL_SHARE if len(waiting) > len(at) else 1
            while np.mean(runs.stage[at] == stages.length) < enough and not stop.is_set():
                done = count - np.count_nonzero(stages.unfinished(runs))
                self.report(f"{doing}: {done:,} of {count:,} done", done / count)
                some = self.advance(stacked, some, stages, _BETWEEN_CHECKS)
                runs.stage[at] = some.stage
            store_rows(runs, at, jax.device_get(some))

    def _one_by_one(self, job: _Job, share: np.ndarray, stop: threading.Event) -> None:
        """Run the job's descents with the indices `share` to their end, one after another.

        Each reports its step and loss as it goes. `job.runs` is updated in place, and the work ends
        early if `stop` is set.
        """
        members, runs, stages, doing = job
        for at in share[:, None]:
            stacked = self._stacked(members[at])
            run = member(runs, at)
            evaluations = 8
            which = f" {at[0] + 1:,} of {len(members):,}" if len(members) > 1 else ""
            while not stop.is_set():
                began = time.monotonic()
                run = jax.device_get(self.advance([stacked], run, stages, evaluations))
                if not stages.unfinished(run)[0]:
                    break
                self.report(f"{doing}{which}: {_described(run, stages, self.first)}")
                speedup = _BETWEEN_REPORTS / max(time.monotonic() - began, 1e-6)
                evaluations = int(np.clip(evaluations * speedup, 1, 16 * evaluations))
            store_rows(runs, at, run)


def _width(objective: Objective, count: int) -> tuple[int, Any]:
    """Choose how many of `count` descents on objectives like this one to evaluate in one batch.

    Returns:
        The size of a batch, and the mesh of devices that it spans, or None for one device.
    """
    if count == 1 or (
        devices.lone_cpu() and (count < _FEW or not objective.hints.gains_from_batching)
    ):
        return 1, None
    mesh = devices.mesh()
    n_devices = mesh.size if mesh else 1
    most = objective.hints.largest_batch
    if jax.default_backend() == "cpu":
        tiny = objective.hints.smooth and objective.hints.work * _CPU_WIDEST <= compiling.MEDIUM
        many = count > 3 * _CPU_WIDEST * n_devices
        most = min(most, _CPU_WIDEST if tiny and many else _CPU_WIDTH)
    # A power of four, so that batches of similar sizes share compiled code.
    enough = 4 ** math.ceil(math.log(-(-count // n_devices), 4))
    return n_devices * min(most, enough), mesh


def _in_turn(work: float) -> int:
    """Return how many descents the host steps together, if an evaluation updates `work` numbers."""
    if work <= _TINY_WORK:
        return _TINY_IN_TURN
    return _IN_TURN if work <= compiling.MEDIUM else 1


def _described(run: Run, stages: Stages, objective: Objective) -> str:
    """Describe one run for a progress report: its step, negated loss, and any temperature."""
    temperature = np.max(0 if stages.temperature is None else stages.temperature[run.stage])
    mean = -run.descent.loss[0] / objective.decisions_per_outcome
    text = f"step {run.steps[0]}, {mean:.6f} per decision"
    return f"{text}, at temperature {temperature:g}" if temperature else text


def store_rows(tree: Any, at: np.ndarray, rows: Any) -> None:
    """Write each leaf of `rows`, in place, into the rows `at` of the matching leaf of `tree`."""
    for whole, part in zip(jax.tree.leaves(tree), jax.tree.leaves(rows), strict=True):
        whole[at] = part
