"""Minimising objectives of one shape in a pool, where one that ends makes room for the next."""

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

_CPU_WIDTH, _CPU_WIDEST = 64, 256
"""How many objectives a CPU evaluates together, and how many if they are tiny, smooth and fill
several such pools. An accelerator takes as many as fit."""

_FEW = 8
"""On a CPU, fewer objectives than this are taken one by one."""

_HOST_PARAMETERS = 4096
_HOST_MEMBERS = 256
"""The most parameters, and objectives in a batch, for which the optimiser runs on the host."""

_IN_TURN = 16
"""How many small objectives the host evaluates in turn, for one step of them all."""

_BETWEEN_CHECKS = 4
"""Evaluations between looks at which descents have ended."""

_REFILL_SHARE = 0.25
"""The share of a pool that must have ended before it is refilled. Until then the optimisers' state
stays on the device, so each one's is copied a few times at most."""

_BETWEEN_REPORTS = 0.5
"""Seconds for which a lone fit runs before it reports."""


class Starts(NamedTuple):
    """Where descents begin, a row to each.

    Attributes:
        members: Which of a pool's objectives each minimises.
        positions: Its unconstrained coordinates.
        units: As in `Descent`.
        best: As in `Run`.
    """

    members: np.ndarray
    positions: np.ndarray
    units: np.ndarray
    best: Any = np.nan


class _Job(NamedTuple):
    """Descents under way, which are updated in place, and what to call them in a report."""

    members: np.ndarray
    runs: Run
    stages: Stages
    doing: str


class Pool:
    """This process's objectives, and how many are evaluated at a time, and where.

    All the descents and evaluations of one pool run the same compiled code.
    """

    def __init__(self, objectives: Sequence[Objective], settings: Settings, report: Report) -> None:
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
            self.in_turn = _IN_TURN if self.first.work <= compiling.MEDIUM else 1
        else:
            self.in_turn = 1
            self.advance = functools.partial(
                placement.on_device, optimizer=settings.optimizer, mesh=self.mesh
            )

    def run(self, starts: Starts, plan: list[Stages], doing: str = "Fitting") -> Descent:
        """Take each start through all the stages, and give their ends, stacked in NumPy."""
        dtype, count = self.settings.dtype, len(starts.members)
        positions, units = starts.positions.astype(dtype), starts.units.astype(dtype)
        zeros, best = np.zeros(count, np.int32), np.full(count, starts.best, dtype)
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
        """Each objective's loss and gradient at its row of `positions`, with other `counts`."""
        other = copy.copy(self)
        other.columns = [counts if i == self.counts_at else x for i, x in enumerate(self.columns)]
        other.report = lambda *_: None
        starts = Starts(np.arange(len(positions)), positions, np.ones_like(positions))
        return other.run(starts, annealing.evaluation(self.first, self.settings, exact))

    def probe(self, members: np.ndarray, positions: np.ndarray) -> Descent:
        """The loss and gradient of each of these objectives at its K `positions`, [N, K, P]."""
        count, each, size = positions.shape
        rows = positions.reshape(-1, size)
        starts = Starts(members.repeat(each), rows, np.ones_like(rows))
        found = self.run(starts, annealing.evaluation(self.first, self.settings), "Searching")
        return jax.tree.map(lambda x: x.reshape(count, each, *x.shape[1:]), found)

    def loss_and_gradient(self, member: int) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        """A function from one position to one objective's loss and gradient."""
        objective, dtype = self._alone(member, 1), self.settings.dtype
        (stages,) = annealing.evaluation(objective, self.settings)
        temperature = None if stages.temperature is None else np.zeros(1, dtype)
        return placement.one_at_a_time(objective, temperature, dtype)

    def losses(self, member: int) -> Callable[[np.ndarray], np.ndarray]:
        """A function from positions [N, P] to one objective's losses. It has its own program."""
        return functools.partial(self._many_at_a_time, self._leaves(member))

    @functools.cached_property
    def _many_at_a_time(self) -> Callable[[list[Any], np.ndarray], np.ndarray]:
        return placement.many_at_a_time(self._alone(0, placement.POINTS), self.settings.dtype)

    def _alone(self, member: int, width: int) -> Objective:
        """One objective, in the form that suits evaluating `width` positions at once."""
        structure = jax.tree.structure(self.objectives[0].sized(width))
        return jax.tree.unflatten(structure, self._leaves(member))

    def _leaves(self, member: int) -> list[Any]:
        return [
            cast(column[member], self.settings.dtype, place=False) if differs else column
            for column, differs in zip(self.columns, self.differs, strict=True)
        ]

    def logarithmic(self) -> "Pool":
        """The same pool, in the coordinates that `ParameterSpace.logarithmic` gives."""
        other, space = copy.copy(self), self.first.space._with(logarithmic=np.True_)
        leaves = jax.tree.leaves(self.first._with(space=space))
        other.columns = [
            new if new is np.True_ else old for new, old in zip(leaves, self.columns, strict=True)
        ]
        return other

    def _optax_memory(self, descent: Descent) -> Any:
        if self.settings.optimizer is None:
            return None
        first = functools.partial(first_order.memory, self.settings.optimizer)
        return jax.vmap(first)(descent.position, descent.unit)

    def _least_share(self, count: int) -> int:
        """The fewest of `count` descents that are worth a core of their own."""
        if self.width > 1:
            return 2 * self.width
        small = self.first.work <= compiling.SMALL and self.first.gains_from_batching
        return count if small or self.first.largest_batch <= _FEW else 2

    def _stacked(self, at: np.ndarray) -> Stacked:
        def chosen(column: Any) -> Any:
            leaf = column[at[0]] if self.width == 1 else np.stack([column[i] for i in at])
            return devices.split(cast(leaf, self.settings.dtype, place=False), self.mesh)

        columns = zip(self.columns, self.differs, strict=True)
        leaves = [chosen(column) if differs else column for column, differs in columns]
        batched = None if self.width == 1 else self.differs
        return Stacked(
            jax.tree.unflatten(self.structure, leaves), batched, self.first.work * self.width
        )

    def _together(self, job: _Job, share: np.ndarray, stop: threading.Event) -> None:
        members, runs, stages, doing = job
        count = len(members)
        single = functools.lru_cache(_IN_TURN)(lambda i: self._stacked(np.array([i])))
        while (waiting := share[runs.stage[share] < stages.length]).size and not stop.is_set():
            if self.width == 1:
                at = waiting[: self.in_turn]
                stacked = [single(i) for i in members[at].tolist()]
            else:
                at = np.resize(waiting[: self.width], self.width)
                stacked = [self._stacked(members[at])]
            some, enough = member(runs, at), _REFILL_SHARE if len(waiting) > len(at) else 1
            while np.mean(runs.stage[at] == stages.length) < enough and not stop.is_set():
                done = count - np.count_nonzero(stages.unfinished(runs))
                self.report(f"{doing}: {done:,} of {count:,} done", done / count)
                some = self.advance(stacked, some, stages, _BETWEEN_CHECKS)
                runs.stage[at] = some.stage
            _store(runs, at, jax.device_get(some))

    def _one_by_one(self, job: _Job, share: np.ndarray, stop: threading.Event) -> None:
        members, runs, stages, doing = job
        for at in share[:, None]:
            stacked, run, evaluations = self._stacked(members[at]), member(runs, at), 8
            which = f" {at[0] + 1:,} of {len(members):,}" * (len(members) > 1)
            while not stop.is_set():
                began = time.monotonic()
                run = jax.device_get(self.advance([stacked], run, stages, evaluations))
                if not stages.unfinished(run)[0]:
                    break
                self.report(f"{doing}{which}: {_described(run, stages)}")
                speedup = _BETWEEN_REPORTS / max(time.monotonic() - began, 1e-6)
                evaluations = int(np.clip(evaluations * speedup, 1, 16 * evaluations))
            _store(runs, at, run)


def _width(objective: Objective, count: int) -> tuple[int, Any]:
    """How many of `count` objectives to evaluate together, and the mesh if they span devices."""
    if count == 1 or (devices.lone_cpu() and (count < _FEW or not objective.gains_from_batching)):
        return 1, None
    mesh = devices.mesh()
    n_devices = mesh.size if mesh else 1
    most = objective.largest_batch
    if jax.default_backend() == "cpu":
        tiny = objective.smooth and objective.work * _CPU_WIDEST <= compiling.MEDIUM
        many = count > 3 * _CPU_WIDEST * n_devices
        most = min(most, _CPU_WIDEST if tiny and many else _CPU_WIDTH)
    # A power of four, so that batches of similar sizes share compiled code.
    enough = 4 ** math.ceil(math.log(-(-count // n_devices), 4))
    return n_devices * min(most, enough), mesh


def _described(run: Run, stages: Stages) -> str:
    """How one fit is going."""
    temperature = np.max(0 if stages.temperature is None else stages.temperature[run.stage])
    text = f"step {run.steps[0]}, {-run.descent.loss[0]:.6f} per decision"
    return f"{text}, at temperature {temperature:g}" if temperature else text


def _store(runs: Run, at: np.ndarray, some: Run) -> None:
    for whole, part in zip(jax.tree.leaves(runs), jax.tree.leaves(some), strict=True):
        whole[at] = part
