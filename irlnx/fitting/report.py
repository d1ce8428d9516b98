"""From where an optimiser stopped to a `FitResult`, with notes on what it does not show."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from irlnx.fitting.descent import Settings
from irlnx.fitting.problem import Problem, margin
from irlnx.fitting.result import FitResult
from irlnx.fitting.space import entry_names
from irlnx.fitting.steps import Descent
from irlnx.fitting.uncertainty import Curvature, Uncertainty, assess
from irlnx.model import MDP, Agent
from irlnx.rewards import Unknown

_NEGLIGIBLE_GAIN = 1e-3
"""A log-likelihood gain too small to matter: that of moving 0.045 standard errors."""


def conclude(
    mdp: MDP,
    problem: Problem,
    unknowns: Mapping[str, Unknown],
    natural: np.ndarray,
    descent: Descent,
    settings: Settings,
    curve: Curvature | None,
    kind: str | None,
) -> FitResult:
    """The result of one fit. All arguments are on the host."""
    space, dtype = problem.space, natural.dtype
    natural = np.clip(natural.astype(np.float64), space.low, space.high)
    free, at_bound = space.low < space.high, space.at_bound(natural, margin(dtype))
    names = pd.Index(entry_names(unknowns), name="parameter")
    spread = None
    if curve is not None and kind is not None:
        spread = assess(curve, kind, free, at_bound, float(np.finfo(dtype).eps))
    converged, notes = verdict(problem, descent, settings, spread)
    status = np.where(at_bound, "at bound", "unchecked").astype(object)
    stderr, covariance = np.full(len(names), np.nan), None
    # Away from an optimum, curvature says nothing of the data.
    if spread is not None and converged:
        status[~at_bound] = "ok"
        status[spread.unbounded], status[spread.confounded] = "unbounded", "not identified"
        stderr = np.sqrt(np.diag(spread.covariance))
        covariance = pd.DataFrame(spread.covariance, names, names).loc[free, free]
    table = pd.DataFrame({"estimate": natural, "stderr": stderr, "status": status}, names)[free]
    params = _plain(space.unpack(natural))
    agent = problem.agent._with_params(params)
    if kind is not None and curve is None:
        notes.append(
            f"With {len(names):,} parameters in this world, standard errors and identification "
            "would take too much memory, and were skipped."
        )
    n_decisions = float(np.sum(np.asarray(problem.counts), dtype=np.float64))
    return FitResult(
        params=params,
        stderr=_plain(space.unpack(stderr)),
        table=table,
        covariance=covariance,
        log_likelihood=-float(descent.loss) * n_decisions,
        converged=converged,
        notes=(*notes, *_parameter_notes(table, agent)),
        steps=int(descent.steps),
        n_decisions=int(n_decisions) if n_decisions.is_integer() else n_decisions,
        reward=jax.tree.map(np.asarray, problem.model(params)),
        agent=agent,
        model=problem.model,
        mdp=mdp,
        _covariance_kind=None if covariance is None else kind,
    )


def _plain(params: dict[str, Any]) -> dict[str, Any]:
    return {k: float(v) if getattr(v, "shape", None) == () else v for k, v in params.items()}


def verdict(
    problem: Problem, descent: Descent, settings: Settings, spread: Uncertainty | None
) -> tuple[bool, list[str]]:
    """Whether this is an optimum, and what there is to say about that."""
    slope = np.max(np.abs(descent.gradient))
    level = slope <= max(settings.tolerance, margin(descent.free.dtype))
    if spread is not None and slope > settings.tolerance:
        level = spread.gain <= _NEGLIGIBLE_GAIN and slope <= 1e-3
    searched = settings.optimizer is None and bool(descent.stalled)
    notes = []
    if not level and searched and not problem.smooth:
        notes.append(
            "The best likelihood found is at a kink or a jump, where some comparison "
            "changes sides. Standard errors describe one side of it."
        )
    elif not level:
        if searched:
            cause = "no step improves the likelihood. Try other starting values"
        elif descent.stalled:
            cause = "the next step gave a value that is not finite. Lower the learning rate"
        else:
            cause = f"it ran out of steps. Raise max_steps above {settings.max_steps}"
        return False, [f"The fit stopped with a gradient of {slope:.2g} per decision: {cause}."]
    if spread is not None and not spread.peaked:
        notes.append(
            "The likelihood does not curve down in every direction here, or rounding hides it, so "
            "there are no standard errors. Try other starting values, more data, float64, or "
            "covariance='opg'."
        )
    return True, notes


def _parameter_notes(table: pd.DataFrame, agent: Agent) -> list[str]:
    def named(status: str) -> list[str]:
        return table.index[table["status"] == status].tolist()

    def listing(names: list[str]) -> str:
        own = [name for name in names if name.partition("[")[0] in agent.params]
        shown = names if len(names) <= 8 else list(dict.fromkeys([*own[:4], *names[:4]]))
        more = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
        return ", ".join(shown) + more

    notes = []
    if names := named("not identified"):
        stems = {name.partition("[")[0] for name in names}
        advice = []
        if "beta" in stems:
            advice.append("Choices show only beta times the reward, so fix beta.")
        if stems & agent.discount.params.keys():
            advice.append(
                "The discount is not identified: restrict the reward to fewer features, or observe "
                "the same rewards at other delays."
            )
        advice = advice or ["Drop redundant features, or observe more states."]
        notes.append(
            f"Not identified: {listing(names)}. Other values explain the data exactly as well. "
            + " ".join(advice)
        )
    if names := named("unbounded"):
        notes.append(
            f"Unbounded: {listing(names)}. Some choices are predicted with certainty, so larger "
            "values always fit better. Get more data, or use fewer parameters."
        )
    if names := named("at bound"):
        notes.append(
            f"At a bound: {listing(names)}. A standard error means nothing there; the others are "
            "computed with it held fixed."
        )
    return notes
