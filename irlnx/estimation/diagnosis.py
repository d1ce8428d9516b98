"""From where an optimiser stopped to an estimate, with notes on what it does not show."""

from typing import Any, NamedTuple

import numpy as np

from irlnx.estimation.clusters import Clusters
from irlnx.estimation.covariance import Uncertainty, assess
from irlnx.estimation.optimise.multistart import NEGLIGIBLE_GAIN, NOT_REJECTED, PLAUSIBLE, Optima
from irlnx.estimation.optimise.search import Descent
from irlnx.likelihood.curvature import Curvature
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.options import Settings
from irlnx.pytree import member

NOT_IDENTIFIED, UNBOUNDED = "not identified", "unbounded"
BRACKETED, SEVERAL = "bracketed", "several optima"
"""The statuses of estimates that the data do not pin down."""

FEW_CLUSTERS, NO_CURVATURE, POOR_DYNAMICS = "few clusters", "no curvature", "poor dynamics"
"""The statuses of estimates that have no standard error for another reason."""

_SAME_OPTIMUM = 0.05
"""Starts that end this close in log-likelihood count as agreeing."""

_STEEP = 100.0
"""A slope for each decision that no ordinary kink has. An optimum with more is on a cusp."""

_APART, _FAR = 0.02, 1e4
"""Optima are one if they differ by less than this share, or have both run off this far."""


class Estimate(NamedTuple):
    """One fit's outcome. Its arrays cover every entry of the space, those held fixed too.

    `rank` is the number of identified parameters, and `clusters` that of clusters, if known.
    `rivals` has the log-likelihood and parameters of each other plausible optimum, best first.
    `scale` is each entry's, enlarged where the choices depend on it far less than its model said.
    `penalty` is that at the estimate, and a rival's log-likelihood is less any more of it.
    `has_error` marks the entries that `covariance` covers, unless it covers all. `inflation` is how
    many times as large each standard error is for the estimated dynamics.

    `model_covariance` is what the likelihood's curvature implies, with independent decisions and
    known dynamics. `design_effect` is how many times as large each variance is between clusters,
    `degrees` the degrees of freedom of each error, and `effective_parameters` the design effects'
    sum over directions. `correction` is an uncertain bias that intervals must reach over too.
    """

    params: np.ndarray
    status: np.ndarray
    covariance: np.ndarray | None
    log_likelihood: float
    n_decisions: float
    converged: bool
    steps: int
    notes: tuple[str, ...]
    rank: int | None
    clusters: int | None
    rivals: tuple[tuple[float, np.ndarray], ...] = ()
    scale: np.ndarray | None = None
    penalty: float = 0.0
    has_error: np.ndarray | None = None
    inflation: np.ndarray | None = None
    model_covariance: np.ndarray | None = None
    design_effect: np.ndarray | None = None
    degrees: np.ndarray | None = None
    effective_parameters: float | None = None
    correction: np.ndarray | None = None

    @property
    def covered(self) -> np.ndarray:
        """Which entries `covariance` has a row for."""
        return np.ones(len(self.params), bool) if self.has_error is None else self.has_error

    @property
    def accepted(self) -> list[tuple[float, np.ndarray]]:
        """This optimum, and the rivals that a 95% likelihood-ratio test does not reject."""
        noise = 1.0 if self.design_effect is None else max(self.design_effect.max(), 1)
        least = self.log_likelihood - NOT_REJECTED * noise
        return [(self.log_likelihood, self.params), *(x for x in self.rivals if x[0] >= least)]

    @property
    def degrees_of_freedom(self) -> np.ndarray:
        """Those of each standard error, which are infinite unless it comes from clusters."""
        if self.degrees is not None:
            return self.degrees
        return np.full(len(self.params), self.clusters - 1.0 if self.clusters else np.inf)

    @property
    def widening(self) -> np.ndarray:
        """How many times as large each error is as the likelihood's own shape says."""
        found = np.ones(len(self.params))
        if self.design_effect is not None:
            found *= np.sqrt(self.design_effect)
        return found if self.inflation is None else found * self.inflation

    @property
    def stderr(self) -> np.ndarray:
        """The standard errors."""
        found = np.full(len(self.params), np.nan)
        if self.covariance is not None:
            found[self.covered] = np.sqrt(np.maximum(np.diag(self.covariance), 0))
        return found


class Diagnosis:
    """What is to be said of an objective's optima, given the curvature at the best of them."""

    def __init__(
        self,
        settings: Settings,
        objective: Objective,
        optima: Optima,
        curve: Curvature | None,
        clusters: Clusters | None,
    ) -> None:
        self.settings, self.objective, self.optima = settings, objective, optima
        self.space, self.clusters = objective.space, clusters
        self.total = float(np.sum(objective.counts, dtype=np.float64))
        self.failed, kind = np.isnan(optima.best.loss), settings.covariance
        self.params = self._params(optima.best) * (np.nan if self.failed else 1)
        self.at_bound = self.space.at_bound(self.params, settings.margin)
        self.uncertainty: Uncertainty | None = None
        self.skipped = None
        # On a cusp one decision's slope dwarfs the others, which would all seem to be zero.
        self.on_cusp = _on_cusp(objective, optima.best, settings)
        if kind is None or self.failed or self.space.nuisance or self.on_cusp:
            pass
        elif curve is None:
            self.skipped = (
                f"with {self.space.size:,} parameters in this world they would take too much memory"
            )
        elif np.isfinite(curve.design).all() and np.isfinite(curve.fisher).all():
            eps = float(np.finfo(settings.dtype).eps)
            masks = self.space.estimated, self.at_bound
            self.uncertainty = assess(curve, kind, *masks, eps, clusters)
        else:
            self.skipped = "the policy's derivatives are not finite here"
        self.converged, self.notes = verdict(objective, optima.best, settings, self.uncertainty)

    @property
    def newton_start(self) -> np.ndarray | None:
        """Where to go on from, if L-BFGS took itself to be done and the curvature disagrees."""
        best, settings = self.optima.best, self.settings
        if self.converged or self.uncertainty is None or settings.optimizer is not None:
            return None
        if settings.stops_early:
            return None
        if not best.stalled and best.gradient_norm > settings.tolerance:
            return None
        moved = np.clip(self.params + self.uncertainty.step, self.space.low, self.space.high)
        return self.space.unconstrain(moved)

    def estimate(self) -> Estimate:
        """The estimate at the best optimum."""
        status, covariance, notes = self._statuses()
        rivals = self._rivals(status, covariance) if self.converged else []
        best, total = self.optima.best, self.total
        noise = 1.0 if self.uncertainty is None else max(self.uncertainty.design_effect.max(), 1)
        for log_likelihood, _, differs in rivals:
            if log_likelihood >= -best.loss * total - NOT_REJECTED * noise:
                status[differs] = SEVERAL
        if self.optima.doubtful and not self.on_cusp:
            notes.append(
                "The search may have missed the best optimum: it found this one late, or only "
                "once. To search on from here, fit again with start=result.params and a new seed=."
            )
        if self.skipped:
            notes.append(f"Standard errors and identification were skipped: {self.skipped}.")
        gaps = (self.optima.ends.loss[: self.settings.restarts + 1] - best.loss) * total
        agreeing = np.sum(gaps <= _SAME_OPTIMUM)
        if self.settings.restarts and agreeing < len(gaps) and not self.failed:
            notes.append(
                f"{agreeing} of {len(gaps)} starts reached this likelihood; the rest ended lower."
            )
        penalty = self.objective.penalty
        paid = 0.0 if penalty is None else float(penalty(self.params.astype(self.settings.dtype)))
        found = Estimate(
            self.params,
            status,
            covariance,
            paid - float(best.loss) * total,
            as_count(total, self.settings.dtype),
            self.converged,
            int(best.steps),
            (*self.notes, *notes),
            self.uncertainty.rank if self.uncertainty else None,
            None if self.clusters is None else self.clusters.size,
            tuple((paid + height, params) for height, params, _ in rivals),
            self.space.scale * self.optima.unit,
            paid,
        )
        if covariance is None or (known := self.uncertainty) is None:
            return found
        found = found._replace(model_covariance=known.influence, design_effect=known.design_effect)
        if known.between is None:
            return found
        return found._replace(
            degrees=known.between.degrees, effective_parameters=known.between.effective_parameters
        )

    def _params(self, descent: Descent) -> np.ndarray:
        return np.clip(self.space.constrain(descent.position), self.space.low, self.space.high)

    def _statuses(self) -> tuple[np.ndarray, np.ndarray | None, list[str]]:
        """Each entry's status, the covariance, and notes on that."""
        status, found = (
            np.where(self.at_bound, "at bound", "unchecked").astype(object),
            self.uncertainty,
        )
        if self.on_cusp and self.settings.covariance is not None:
            status[~self.at_bound & self.space.estimated] = NO_CURVATURE
        # Away from an optimum, curvature says nothing of the data.
        if found is None or not self.converged:
            return status, None, []
        status[~self.at_bound], covariance, notes = "ok", found.covariance, []
        status[found.unbounded], status[found.confounded] = UNBOUNDED, NOT_IDENTIFIED
        status[found.unbounded & self.optima.falls_away] = BRACKETED
        # A step function has no slope anywhere, and may still bound its parameter.
        status[found.confounded & self.optima.best.no_slope & self.optima.rejects] = BRACKETED
        if found.rounded:
            notes.append(
                "Standard errors use the Fisher information, since a feature's level dwarfs its "
                "differences between actions, and would round the Hessian away."
            )
        if found.between is not None:
            alone = (status == "ok") & found.between.alone
            status[alone], covariance[alone], covariance[:, alone] = FEW_CLUSTERS, np.nan, np.nan
        if not found.peaked:
            status[(status == "ok") & self.space.estimated] = NO_CURVATURE
        return status, covariance, notes

    def _rivals(self, status: np.ndarray, covariance: np.ndarray | None) -> list[Any]:
        """Other plausible optima: the log-likelihood, the parameters, and which of those differ.

        Entries that are free to move anyway do not count, nor moves within a standard error.
        """
        ends, kept = self.optima.ends, list[Any]()
        plausible = np.flatnonzero((ends.loss - self.optima.best.loss) * self.total <= PLAUSIBLE)
        if len(plausible) < 2:
            return kept
        judged = ~np.isin(status, (NOT_IDENTIFIED, UNBOUNDED, BRACKETED)) & self.space.has_error
        stderr = 0 if covariance is None else np.sqrt(np.nan_to_num(np.diag(covariance)).clip(0))
        floor = np.where(np.isinf(self.space.low), self.space.scale * self.optima.unit, 1e-3)

        def differs(one: np.ndarray, other: np.ndarray) -> np.ndarray:
            size = np.maximum(np.maximum(abs(one), abs(other)), floor)
            run_off = np.minimum(one, other) > _FAR * np.maximum(self.space.scale, floor)
            return judged & ~run_off & (abs(one - other) > np.maximum(stderr, _APART * size))

        for i in plausible[np.argsort(ends.loss[plausible])]:
            end, known = member(ends, i), [self.params, *(x[1] for x in kept)]
            params = self._params(end)
            new = all(differs(params, other).any() for other in known)
            if new and verdict(self.objective, end, self.settings, None)[0]:
                kept.append((-float(end.loss) * self.total, params, differs(params, self.params)))
        return kept


def as_count(total: float, dtype: Any) -> float:
    """A sum of counts, as an int if it is whole. Weighted counts are whole but for rounding."""
    whole = round(total)
    return whole if abs(total - whole) <= 8 * np.finfo(dtype).eps * total else total


def _on_cusp(objective: Objective, descent: Descent, settings: Settings) -> bool:
    """Say whether a line search could go no further, at a point where the slope is enormous."""
    searched = settings.optimizer is None and not settings.stops_early and bool(descent.stalled)
    return searched and objective.rugged and bool(descent.gradient_norm > _STEEP)


def verdict(
    objective: Objective, descent: Descent, settings: Settings, uncertainty: Uncertainty | None
) -> tuple[bool, list[str]]:
    """Whether this is an optimum, and what there is to say about that."""
    if np.isnan(descent.loss):
        return False, [
            "The likelihood or its gradient is not finite where the fit starts. Check that "
            "irlnx.policy works for this agent, and that it can make every choice in the data: "
            "TopK needs a finite fill= for short episodes. Or start from other values."
        ]
    if settings.stops_early:
        remedy = f"Raise max_steps above {settings.max_steps}."
        return bool(descent.stalled), [f"The fit was still improving. {remedy}"] * (
            not descent.stalled
        )
    slope, searched = descent.gradient_norm, settings.optimizer is None and bool(descent.stalled)
    flat = level = slope <= max(settings.tolerance, settings.margin)
    if uncertainty is not None:
        allowed = max(NEGLIGIBLE_GAIN, settings.tolerance * np.sum(objective.counts))
        flat = uncertainty.gain <= allowed and slope <= max(settings.tolerance, 1e-3)
    notes = []
    if not flat and level and uncertainty is not None:
        return False, [
            f"The fit stopped where a Newton step would still gain {uncertainty.gain:.2g} in "
            "log-likelihood. Give the features like sizes, and drop those that nearly agree."
        ]
    if _on_cusp(objective, descent, settings):
        notes.append(
            "The search may have missed the best optimum: this one is on a cusp, where an "
            "outcome's slope is infinite, as under Prospect with a curvature above 1 for a gamble "
            "that is worth nothing. Such a likelihood has many small peaks, and no standard "
            "errors. Use .intervals(), and search on with start=result.params and a new seed=."
        )
    elif not flat and searched and objective.has_kinks:
        notes.append(
            "The best likelihood found is at a kink or a jump, where some comparison "
            "changes sides. Standard errors describe one side of it."
        )
    elif not flat:
        if searched:
            cause = "no step improves the likelihood. Try other starting values"
        elif descent.stalled:
            cause = "the next step gave a value that is not finite. Lower the learning rate"
        else:
            cause = f"it ran out of steps. Raise max_steps above {settings.max_steps}"
        return False, [f"The fit stopped with a gradient of {slope:.2g} per decision: {cause}."]
    if uncertainty is not None and not uncertainty.peaked:
        notes.append(
            "The likelihood does not curve down in every direction here, or rounding hides it, so "
            "there are no standard errors. Try other starting values, more data, or "
            "covariance='opg'." + " Or fit in float64." * (settings.dtype != np.float64)
        )
    return True, notes
