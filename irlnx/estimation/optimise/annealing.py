"""Graduated optimisation: a loss is minimised smoothed, then ever less so, and at last as it is.

Under a maximum the loss has kinks, and a sophisticated agent's has jumps, at which a line search
would stick far from the optimum.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from irlnx.estimation.optimise.search import Count, Descent, Scalar, begin
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.options import Settings
from irlnx.pytree import AnyArray, array_module, where

TEMPERATURES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001, 1e-4)

_ROUGH_TOLERANCE = 1e-5
"""The gradient at which a smoothed stage has gone far enough."""

_SKETCH_TEMPERATURE, _SKETCH_STEPS = 0.3, 30

_SHARE_OF_GAP, _LEAST_STEPS = 0.01, 3
"""A loss that is only to be ranked is known well enough to this share of its gap to the best.
L-BFGS needs a few steps before it can tell."""

_SHORT_STEP = 0.1
"""Its next step must also be under this share of its distance from zero. Where a few large
features predict their choices ever more surely, the gain looks spent before the others count."""

Row = tuple[float, float, int]
"""A stage's temperature, tolerance and most steps."""


class Run(NamedTuple):
    """A descent, the stage that it is in, and the steps that it took in earlier stages.

    If `best` is a number, the loss is wanted only well enough to compare with that.
    """

    descent: Descent
    stage: Count
    earlier_steps: Count
    best: Scalar

    @property
    def steps(self) -> Count:
        """The steps in all stages."""
        return self.earlier_steps + self.descent.steps.clip(0)


class Stages(NamedTuple):
    """Stages that share one compiled loss, and when each of them ends.

    Attributes:
        temperature: That of each stage, or None if the loss is not smoothed.
        tolerance: The gradient at which each ends.
        max_steps: The most steps in each.
        first: The stage to begin with.
    """

    temperature: Float[AnyArray, " stages"] | None
    tolerance: Float[AnyArray, " stages"]
    max_steps: Integer[AnyArray, " stages"]
    first: Any

    @property
    def length(self) -> int:
        """How many there are."""
        return len(self.tolerance)

    def unfinished(self, run: Run) -> AnyArray:
        """Whether a stage is left."""
        return run.stage < self.length

    def temperature_of(self, run: Run) -> Scalar | None:
        """The temperature at which to evaluate the loss."""
        return None if self.temperature is None else self.temperature[self._current(run)]

    def after(self, run: Run, now: Descent, memory: Any = None) -> Run:
        """The run once its descent has moved to `now`. `memory` is as for `restarted`."""
        at, steps = self._current(run), run.earlier_steps + now.steps
        step, reached = (
            abs(x).sum(-1) for x in (now.search.direction, now.position * (now.unit > 0))
        )
        ranked = (now.gain <= _SHARE_OF_GAP * (now.loss - run.best)) & (steps >= _LEAST_STEPS)
        done = (
            ((now.gradient_norm <= self.tolerance[at]) & (now.gain <= self.tolerance[at]))
            | (ranked & (step <= _SHORT_STEP * reached))
            | now.stalled
            | (now.steps >= self.max_steps[at])
        )
        new = run._replace(descent=now, stage=run.stage + done)
        if self.length > 1:
            new = where(done & self.unfinished(new), restarted(new, memory), new)
        return where(self.unfinished(run), new, run)

    def _current(self, run: Run) -> Count:
        return array_module(run.stage).minimum(run.stage, self.length - 1)


def restarted(run: Run, memory: Any = None) -> Run:
    """The run, about to evaluate another loss where it stands.

    L-BFGS keeps what it has learnt of the curvature. An optax optimiser is given a new `memory`,
    since its learning rate may have run down.
    """
    memory = run.descent.memory if memory is None else memory
    return Run(
        begin(run.descent.position, memory, run.descent.unit), run.stage, run.steps, run.best
    )


def plan(objective: Objective, settings: Settings) -> list[Stages]:
    """All the stages for this objective, grouped by the program that runs them."""
    tolerance = max(settings.tolerance, _ROUGH_TOLERANCE)
    rough = [(x, tolerance, settings.max_steps // 10 + 1) for x in TEMPERATURES]
    exact = 0.0, settings.tolerance, settings.max_steps
    return _grouped(objective, settings, rough if settings.anneal else [], exact)


def sketch(objective: Objective, settings: Settings) -> list[Stages]:
    """A short plan, which shows about how low the loss gets."""
    limits = max(settings.tolerance, _ROUGH_TOLERANCE), min(_SKETCH_STEPS, settings.max_steps)
    return _grouped(objective, settings, [(_SKETCH_TEMPERATURE, *limits)], (0.0, *limits))


def evaluation(objective: Objective, settings: Settings, exact: bool = True) -> list[Stages]:
    """The plan that takes no step. It finds the loss and gradient, `exact` or fully smoothed."""
    if exact or not objective.anneals:
        return _grouped(objective, settings, [], (0.0, 0.0, 0))
    return [_stages([(TEMPERATURES[0], 0.0, 0)], settings, True)]


def _grouped(
    objective: Objective, settings: Settings, rough: list[Row], exact: Row
) -> list[Stages]:
    if objective.exact_at_zero and objective.anneals:
        return [_stages([*rough, exact], settings, True)]
    smoothed = [_stages(rough, settings, True)] if rough and objective.anneals else []
    return [*smoothed, _stages([exact], settings, False)]


def _stages(rows: list[Row], settings: Settings, smoothed: bool) -> Stages:
    """Smoothed stages are padded to one length, so that all plans run the same compiled code."""
    padding = len(TEMPERATURES) + 1 - len(rows) if smoothed else 0
    temperature, tolerance, steps = np.array(rows[:1] * padding + rows).T
    temperatures = temperature.astype(settings.dtype) if smoothed else None
    steps = steps.clip(max=np.iinfo(np.int32).max).astype(np.int32)
    return Stages(temperatures, tolerance.astype(settings.dtype), steps, np.int32(padding))
