"""Turning an optimiser's result into an `Estimate`, with each parameter's status and any notes."""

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
"""The statuses of a parameter that can move with no change in the likelihood, or to infinity."""

BRACKETED, SEVERAL = "bracketed", "several optima"
"""The statuses of a parameter on a flat stretch that has an end, or that differs between optima."""


FEW_CLUSTERS, NO_CURVATURE, POOR_DYNAMICS = "few clusters", "no curvature", "poor dynamics"
"""The statuses of estimates that have no standard error for another reason."""

_SAME_OPTIMUM = 0.05
"""Starts that end this close in log-likelihood count as agreeing."""

_STEEP = 100.0
"""A gradient per decision that no ordinary kink has. An optimum with a larger one is on a cusp."""


_APART, _FAR = 0.02, 1e4
"""A parameter is the same in two optima if it differs by less than the share `_APART`.

It is also the same if it is over `_FAR` times its scale in both, on its way to infinity.
"""


class Estimate(NamedTuple):
    """The outcome of one fit: the parameters, their uncertainty, and what to beware of.

    Arrays have an entry for each of the P parameters, including any that were held fixed.

    Attributes:
        params: The estimates.
        status: Each parameter's status, such as "ok", "at bound" or "not identified".
        covariance: The covariance of the parameters in `has_error`, or None if there is none.
        log_likelihood: The log-likelihood at `params`, without the penalty.
        n_decisions: The sum of the counts that were fitted.
        converged: Whether the optimiser reached an optimum.
        steps: The number of steps in the best descent.
        notes: Messages for the user about the fit.
        rank: The number of identified directions in the parameters, if known.
        clusters: The number of clusters, if errors are clustered.
        rivals: The log-likelihood and parameters of each other plausible optimum, best first. A
            rival's log-likelihood is reduced by however much its penalty exceeds `penalty`.
        scale: The size of a change in each parameter that affects the likelihood.
        penalty: The value of the penalty at `params`.
        has_error: A mask of the parameters that `covariance` covers, or None if it covers all.
        inflation: The factor by which estimated dynamics enlarge each standard error.
        model_covariance: The inverse of the information matrix: the covariance if decisions were
            independent and the dynamics known.
        design_effect: The factor by which clustering, or a sandwich, enlarges each variance.
        degrees: The degrees of freedom of each cluster-robust standard error.
        effective_parameters: The sum of the design effects over the identified directions. It
            replaces the number of parameters in an information criterion.
        correction: An uncertain correction for each estimate's bias, which intervals must cover.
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
        """A mask [P] of the parameters that have a row in `covariance`."""
        return np.ones(len(self.params), bool) if self.has_error is None else self.has_error

    @property
    def accepted(self) -> list[tuple[float, np.ndarray]]:
        """The (log-likelihood, parameters) of the best optimum, and of each that is nearly as good.

        An optimum is listed if a 95% likelihood-ratio test against the best does not reject it.
        """
        noise = 1.0 if self.design_effect is None else max(self.design_effect.max(), 1)
        least = self.log_likelihood - NOT_REJECTED * noise
        return [(self.log_likelihood, self.params), *(x for x in self.rivals if x[0] >= least)]

    @property
    def degrees_of_freedom(self) -> np.ndarray:
        """The degrees of freedom of each standard error, [P]. Without clusters they are inf."""
        if self.degrees is not None:
            return self.degrees
        return np.full(len(self.params), self.clusters - 1.0 if self.clusters else np.inf)

    @property
    def widening(self) -> np.ndarray:
        """Each standard error over the one that the likelihood's curvature alone would give, [P].

        The ratio combines the effects of clustering and of estimated dynamics.
        """
        found = np.ones(len(self.params))
        if self.design_effect is not None:
            found *= np.sqrt(self.design_effect)
        return found if self.inflation is None else found * self.inflation

    @property
    def stderr(self) -> np.ndarray:
        """Each parameter's standard error, [P]: inf if it is not identified, NaN if it has none."""
        found = np.full(len(self.params), np.nan)
        if self.covariance is not None:
            found[self.covered] = np.sqrt(np.maximum(np.diag(self.covariance), 0))
        return found

    def marked(self, entries: np.ndarray, status: str) -> "Estimate":
        """Return a copy in which the parameters in the mask `entries` [P] have this `status`.

        Their variances become inf, and their covariances with other parameters NaN.
        """
        covariance = self.covariance
        if covariance is not None:
            at, covariance = entries[self.covered], covariance.copy()
            covariance[at] = covariance[:, at] = np.nan
            covariance[at, at] = np.inf
        return self._replace(covariance=covariance, status=np.where(entries, status, self.status))


class Diagnosis:
    """The checks of one search's result: whether it converged, and which parameters it identifies.

    `estimate()` turns them into an `Estimate`.

    Args:
        settings: The settings of the fit.
        objective: What was maximised.
        optima: What the search found.
        curve: The log-likelihood's derivatives at the best optimum, or None if not computed.
        clusters: The independent units, if standard errors are to be clustered.

    Attributes:
        params: The parameters at the best optimum, or NaN if its loss is NaN.
        uncertainty: The covariance and the flat directions, if they were computed.
        skipped: Why they were not computed, if that needs a note.
        converged: Whether the best descent ended at an optimum.
        notes: Messages for the user about convergence.
    """

    def __init__(
        self,
        settings: Settings,
        objective: Objective,
        optima: Optima,
        curve: Curvature | None,
        clusters: Clusters | None,
    ) -> None:
        """Find the best optimum's parameters, assess its curvature, and judge its convergence."""
        self.settings, self.objective, self.optima = settings, objective, optima
        self.space, self.clusters = objective.space, clusters
        self.total = float(np.sum(objective.counts, dtype=np.float64))
        self.failed = np.isnan(optima.best.loss)
        kind = settings.covariance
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
            estimated = self.space.estimated
            self.uncertainty = assess(curve, kind, estimated, self.at_bound, eps, clusters)
        else:
            self.skipped = "the policy's derivatives are not finite here"
        self.converged, self.notes = verdict(objective, optima.best, settings, self.uncertainty)

    @property
    def newton_start(self) -> np.ndarray | None:
        """The point one Newton step on, in unconstrained coordinates, from which to resume the fit.

        It is None unless L-BFGS stopped as if it had converged, while the curvature shows that the
        log-likelihood can still rise.
        """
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
        """Return the `Estimate` at the best optimum, with its statuses, covariance and notes."""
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
            tuple((paid + penalised, params) for penalised, params, _ in rivals),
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
        """Return the parameters at which `descent` ended, mapped back into their ranges."""
        return np.clip(self.space.constrain(descent.position), self.space.low, self.space.high)

    def _statuses(self) -> tuple[np.ndarray, np.ndarray | None, list[str]]:
        """Return each parameter's status, the covariance, and notes for the user on the errors.

        A status is a word such as "ok", "at bound" or "not identified". The covariance is None if
        the fit did not converge, or if its curvature was not computed.
        """
        status = np.where(self.at_bound, "at bound", "unchecked").astype(object)
        found = self.uncertainty
        if self.on_cusp and self.settings.covariance is not None:
            status[~self.at_bound & self.space.estimated] = NO_CURVATURE
        # Away from an optimum, curvature says nothing of the data.
        if found is None or not self.converged:
            return status, None, []
        covariance, notes = found.covariance, []
        status[~self.at_bound] = "ok"
        status[found.unbounded], status[found.confounded] = UNBOUNDED, NOT_IDENTIFIED
        status[found.unbounded & self.optima.falls_away] = BRACKETED
        # A step function has no slope anywhere, and may still bound its parameter.
        status[found.confounded & self.optima.best.no_slope & self.optima.rejects] = BRACKETED
        if found.saturates and not found.unbounded.any():
            notes.append(
                "Unbounded too: some choices are predicted with certainty, so some of the values "
                "that are not identified fit ever better further out, and their order means "
                "little. For a finite reward, pass penalty=1."
            )
        if found.rounded:
            notes.append(
                "Standard errors use the Fisher information, since a feature's level dwarfs its "
                "differences between actions, and would round the Hessian away."
            )
        if found.between is not None:
            alone = (status == "ok") & found.between.alone
            status[alone] = FEW_CLUSTERS
            covariance[alone] = covariance[:, alone] = np.nan
        if not found.peaked:
            status[(status == "ok") & self.space.estimated] = NO_CURVATURE
        return status, covariance, notes

    def _rivals(self, status: np.ndarray, covariance: np.ndarray | None) -> list[Any]:
        """List the other optima that the search found and that fit nearly as well, best first.

        Each is a tuple of its penalised log-likelihood, its parameters, and a mask of the
        parameters that differ from the best optimum's. A difference does not count if it is within
        a standard error by `covariance`, or if `status` says that the data do not pin that
        parameter down.
        """
        ends, kept = self.optima.ends, list[Any]()
        plausible = np.flatnonzero((ends.loss - self.optima.best.loss) * self.total <= PLAUSIBLE)
        if len(plausible) < 2:
            return kept
        judged = ~np.isin(status, (NOT_IDENTIFIED, UNBOUNDED, BRACKETED)) & self.space.has_error
        stderr = 0 if covariance is None else np.sqrt(np.nan_to_num(np.diag(covariance)).clip(0))
        floor = np.where(np.isinf(self.space.low), self.space.scale * self.optima.unit, 1e-3)

        def differs(one: np.ndarray, other: np.ndarray) -> np.ndarray:
            """Return a mask of the identified parameters that clearly differ between two optima."""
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
    """Return a sum of counts as an int if it is whole up to rounding in `dtype`, else unchanged."""
    whole = round(total)
    return whole if abs(total - whole) <= 8 * np.finfo(dtype).eps * total else total


def _on_cusp(objective: Objective, descent: Descent, settings: Settings) -> bool:
    """Tell whether `descent` ended on a cusp: a peak of the likelihood with an infinite slope.

    The signs are a stalled line search and an enormous gradient, in an objective that can have one.
    """
    searched = settings.optimizer is None and not settings.stops_early and bool(descent.stalled)
    return searched and objective.hints.rugged and bool(descent.gradient_norm > _STEEP)


def verdict(
    objective: Objective, descent: Descent, settings: Settings, uncertainty: Uncertainty | None
) -> tuple[bool, list[str]]:
    """Decide whether `descent` ended at an optimum, and return that with messages for the user.

    The test is a small gradient and, if `uncertainty` is given, a negligible gain from a further
    Newton step. A line search that stalls at a kink or a cusp also counts as converged, as does a
    fit with early stopping that stopped improving. The messages give the cause and a remedy for a
    failure, or caveats on a success.
    """
    if np.isnan(descent.loss):
        return False, [
            "The likelihood or its gradient is not finite where the fit starts. Check that "
            "irlnx.policy works for this agent, and that it can make every choice in the data: "
            "TopK needs a finite fill= for short episodes. Or start from other values: with no "
            "discount, those must make each step cost enough."
        ]
    if settings.stops_early:
        if descent.stalled:
            return True, []
        return False, [f"The fit was still improving. Raise max_steps above {settings.max_steps}."]
    slope = descent.gradient_norm / objective.decisions_per_outcome
    searched = settings.optimizer is None and bool(descent.stalled)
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
    elif searched and not objective.space.has_error.any():
        pass  # A network's weights have no errors that a kink or a plateau could spoil.
    elif not flat and searched and objective.hints.has_kinks:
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
        remedy = "" if settings.dtype == np.float64 else " Or fit in float64."
        notes.append(
            "The likelihood does not curve down in every direction here, or rounding hides it, so "
            "there are no standard errors. Try other starting values, more data, or "
            f"covariance='opg'.{remedy}"
        )
    return True, notes
