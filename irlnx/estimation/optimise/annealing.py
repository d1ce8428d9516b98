"""Annealing: a loss is minimised in stages, smoothed less at each, and at last exactly.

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
"""The temperatures of the smoothed stages, in order."""

_ROUGH_TOLERANCE = 1e-5
"""The size of the gradient at which a smoothed stage ends."""

_SKETCH_TEMPERATURE = 0.3
"""The temperature of the one smoothed stage of a `sketch`."""

_SKETCH_STEPS = 30
"""The most steps in each stage of a `sketch`."""

_SHARE_OF_GAP = 0.01
"""A stage ends early if its expected gain is under this share of its loss's gap to `Run.best`."""

_LEAST_STEPS = 3
"""The steps that L-BFGS needs before its expected gain can be trusted to end a stage early."""

_SHORT_STEP = 0.1
"""A stage ends early only if the next step is under this share of the distance from zero.

Where a few large features predict their choices ever more surely, the gain looks spent before the
other features count.
"""

Row = tuple[float, float, int]
"""A stage's temperature, tolerance and most steps."""


class Run(NamedTuple):
    """The state of one descent as it goes through the stages of annealing, or of a batch of them.

    Attributes:
        descent: The optimiser's state in the current stage.
        stage: The index of that stage.
        earlier_steps: The steps that were taken in earlier stages.
        best: A loss to compare with, or NaN. If there is one, a stage ends as soon as the descent
            is clearly not going to reach it.
    """

    descent: Descent
    stage: Count
    earlier_steps: Count
    best: Scalar

    @property
    def steps(self) -> Count:
        """The total number of optimiser steps taken so far, over all stages."""
        return self.earlier_steps + self.descent.steps.clip(0)


class Stages(NamedTuple):
    """A sequence of annealing stages that share one compiled loss, and when each stage ends.

    Attributes:
        temperature: Each stage's temperature, or None if the loss is not smoothed.
        tolerance: The size of the gradient at which each stage ends.
        max_steps: The most steps in each stage.
        first: The index of the stage to begin with. Any before it are padding.
    """

    temperature: Float[AnyArray, " stages"] | None
    tolerance: Float[AnyArray, " stages"]
    max_steps: Integer[AnyArray, " stages"]
    first: Any

    @property
    def length(self) -> int:
        """The number of stages, padding included.

        A run whose stage has reached this is finished.
        """
        return len(self.tolerance)

    def unfinished(self, run: Run) -> AnyArray:
        """Tell, for each descent in `run`, whether it has yet to finish the last stage."""
        return run.stage < self.length

    def temperature_of(self, run: Run) -> Scalar | None:
        """Return the temperature of the run's stage, or None if the loss is not smoothed."""
        return None if self.temperature is None else self.temperature[self._current(run)]

    def after(self, run: Run, now: Descent, memory: Any = None) -> Run:
        """Put the optimiser's new state `now` in `run`, and start the next stage if one is due.

        A stage ends when the descent converges, stalls, runs out of steps, or is clearly not going
        to reach `run.best`. A run that had already finished is unchanged. `memory`, if given, is a
        fresh optax state with which to start the next stage.
        """
        at = self._current(run)
        steps = run.earlier_steps + now.steps
        step = abs(now.search.direction).sum(-1)
        reached = abs(now.position * (now.unit > 0)).sum(-1)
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
        """Return the index of the run's stage, or of the last stage if the run has finished."""
        return array_module(run.stage).minimum(run.stage, self.length - 1)


def restarted(run: Run, memory: Any = None) -> Run:
    """Restart the run's descent from its current position, for the start of an annealing stage.

    The loss has changed, so it will be evaluated again. L-BFGS keeps what it has learnt of the
    curvature. An optax optimiser is given a new state, `memory`, since its learning rate may have
    decayed.
    """
    memory = run.descent.memory if memory is None else memory
    descent = begin(run.descent.position, memory, run.descent.unit)
    return Run(descent, run.stage, run.steps, run.best)


def plan(objective: Objective, settings: Settings) -> list[Stages]:
    """Return the stages of a full fit: smoothed at falling temperatures, and then exact.

    The smoothed stages are left out if the objective needs no annealing, or `settings` turn it off.
    Each item of the list holds the stages that one compiled program runs.
    """
    tolerance = max(settings.tolerance, _ROUGH_TOLERANCE)
    rough = [(x, tolerance, settings.max_steps // 10 + 1) for x in TEMPERATURES]
    exact = 0.0, settings.tolerance, settings.max_steps
    return _grouped(objective, settings, rough if settings.anneal else [], exact)


def sketch(objective: Objective, settings: Settings) -> list[Stages]:
    """Return the stages of a quick, rough fit, which shows about how low the loss can get.

    There is one smoothed stage if the objective anneals, and then an exact one. Both are short.
    """
    limits = max(settings.tolerance, _ROUGH_TOLERANCE), min(_SKETCH_STEPS, settings.max_steps)
    return _grouped(objective, settings, [(_SKETCH_TEMPERATURE, *limits)], (0.0, *limits))


def evaluation(objective: Objective, settings: Settings, exact: bool = True) -> list[Stages]:
    """Return a plan with one stage of no steps, which only evaluates the loss and its gradient.

    Unless `exact` is set, an objective that anneals is smoothed at the highest temperature.
    """
    if exact or not objective.hints.anneals:
        return _grouped(objective, settings, [], (0.0, 0.0, 0))
    return [_stages([(TEMPERATURES[0], 0.0, 0)], settings, True)]


def _grouped(
    objective: Objective, settings: Settings, rough: list[Row], exact: Row
) -> list[Stages]:
    """Group the smoothed stages `rough` and the final stage `exact` by the program that runs them.

    Each row is (temperature, tolerance, most steps). If the objective's smoothed loss is exact at a
    temperature of zero, all form one group. If it does not anneal, `rough` is dropped.
    """
    if objective.hints.exact_at_zero and objective.hints.anneals:
        return [_stages([*rough, exact], settings, True)]
    smoothed = [_stages(rough, settings, True)] if rough and objective.hints.anneals else []
    return [*smoothed, _stages([exact], settings, False)]


def _stages(rows: list[Row], settings: Settings, smoothed: bool) -> Stages:
    """Build `Stages` from rows of (temperature, tolerance, most steps).

    `smoothed` stages are padded at the front to one length, so that all plans run the same compiled
    code. Otherwise the temperatures are dropped.
    """
    padding = len(TEMPERATURES) + 1 - len(rows) if smoothed else 0
    temperature, tolerance, steps = np.array(rows[:1] * padding + rows).T
    temperatures = temperature.astype(settings.dtype) if smoothed else None
    steps = steps.clip(max=np.iinfo(np.int32).max).astype(np.int32)
    return Stages(temperatures, tolerance.astype(settings.dtype), steps, np.int32(padding))
