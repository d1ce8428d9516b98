"""From where an optimiser stopped to a finding, with notes on what it does not show."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from irlnx.fitting.descent import Settings
from irlnx.fitting.inputs import Inputs
from irlnx.fitting.problem import Problem, margin
from irlnx.fitting.steps import Descent
from irlnx.fitting.uncertainty import Curvature, Uncertainty, assess
from irlnx.model import Agent

FLAT = ("not identified", "unbounded")
"""The statuses of estimates that the data do not pin down."""

_NEGLIGIBLE_GAIN = 1e-3
"""A log-likelihood gain too small to matter: that of moving 0.045 standard errors."""

_SAME_OPTIMUM = 0.05
"""Starts that end this close in log-likelihood count as agreeing."""

_LEAST_CLUSTERS, _FEW_CLUSTERS = 2.5, 25
"""With fewer effective clusters than these, a standard error is withheld, or is called rough."""


class Finding(NamedTuple):
    """One fit's outcome. Its arrays cover every entry of the space, pinned ones too.

    `rank` is the number of identified parameters, and `clusters` that of clusters, if known.
    """

    natural: np.ndarray
    status: np.ndarray
    covariance: np.ndarray | None
    log_likelihood: float
    n_decisions: float
    converged: bool
    steps: int
    notes: tuple[str, ...]
    rank: int | None
    clusters: int | None

    @property
    def stderr(self) -> np.ndarray:
        """The standard errors."""
        if self.covariance is None:
            return np.full(len(self.natural), np.nan)
        return np.sqrt(np.maximum(np.diag(self.covariance), 0))


def conclude(
    inputs: Inputs,
    problem: Problem,
    natural: np.ndarray,
    descent: Descent,
    gaps: np.ndarray,
    curve: Curvature | None,
    tallies: Any,
) -> Finding:
    """The finding of one fit. `gaps` are how far below its log-likelihood each start ended."""
    space, kind, failed = problem.space, inputs.covariance, np.isnan(descent.loss)
    natural = np.clip(natural.astype(np.float64), space.low, space.high) + np.where(
        failed, np.nan, 0
    )
    at_bound, spread, covariance = space.at_bound(natural, margin(inputs.dtype)), None, None
    skipped = None
    if curve is None and kind is not None:
        skipped = f"with {len(natural):,} parameters in this world they would take too much memory"
    elif curve is not None and kind is not None and not failed:
        if np.isfinite(curve.design).all() and np.isfinite(curve.fisher).all():
            spread = assess(
                curve, kind, space.loose, at_bound, float(np.finfo(inputs.dtype).eps), tallies
            )
        else:
            skipped = "the policy's derivatives are not finite here"
    converged, notes = verdict(problem, descent, inputs.settings, spread)
    status = np.where(at_bound, "at bound", "unchecked").astype(object)
    # Away from an optimum, curvature says nothing of the data.
    if spread is not None and converged:
        status[~at_bound], covariance = "ok", spread.covariance
        status[spread.unbounded], status[spread.confounded] = FLAT[::-1]
        if spread.clusters is not None:
            lone = (status == "ok") & (spread.clusters < _LEAST_CLUSTERS)
            status[lone], covariance[lone], covariance[:, lone] = "few clusters", np.nan, np.nan
            fewest = np.fmin.reduce(spread.clusters[status == "ok"], initial=np.inf)
            if fewest < _FEW_CLUSTERS:
                notes.append(f"Some errors rest on about {fewest:.0f} clusters, so they are rough.")
    if skipped:
        notes.append(f"Standard errors and identification were skipped: {skipped}.")
    if (agreeing := np.sum(gaps <= _SAME_OPTIMUM)) < len(gaps) and not failed:
        notes.append(
            f"{agreeing} of {len(gaps)} starts reached this likelihood; the rest ended lower."
        )
    total = float(np.sum(problem.counts, dtype=np.float64))
    return Finding(
        natural,
        status,
        covariance,
        -float(descent.loss) * total,
        int(total) if total.is_integer() else total,
        converged,
        int(descent.steps),
        tuple(notes),
        spread.rank if spread else None,
        None if tallies is None else tallies.shape[0],
    )


def verdict(
    problem: Problem, descent: Descent, settings: Settings, spread: Uncertainty | None
) -> tuple[bool, list[str]]:
    """Whether this is an optimum, and what there is to say about that."""
    if np.isnan(descent.loss):
        return False, [
            "The likelihood or its gradient is not finite where the fit starts. Check that "
            "irlnx.solve works for this agent, or pass other values in start=."
        ]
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


def parameter_notes(rows: Sequence[str], status: np.ndarray, agents: Iterable[Agent]) -> list[str]:
    """What the status of these rows of a table means, and what would help."""
    agents = list(agents)

    def named(wanted: str) -> list[str]:
        return [rows[i] for i in np.flatnonzero(status == wanted).tolist()]

    def listing(names: list[str]) -> str:
        own = [name for name in names if any(name.partition("[")[0] in x.params for x in agents)]
        shown = names if len(names) <= 8 else list(dict.fromkeys([*own[:4], *names[:4]]))
        more = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
        return ", ".join(shown) + more

    notes = []
    if names := named("not identified"):
        stems = {name.partition("[")[0] for name in names}
        advice = []
        if "beta" in stems:
            advice.append("Choices show only beta times the reward, so fix beta.")
        if any(stems & (agent.params.keys() - {"beta"}) for agent in agents):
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
    if names := named("few clusters"):
        notes.append(
            f"Too few clusters: {listing(names)}. One or two supply nearly all that is known of "
            "it, so a clustered error would be far too small. Pool it, or use 'sandwich'."
        )
    if names := named("at bound"):
        notes.append(
            f"At a bound: {listing(names)}. A standard error means nothing there; the others are "
            "computed with it held fixed."
        )
    return notes
