"""What every maximum-likelihood finding offers, whether or not its subjects differ."""

import functools
import warnings
from typing import Any

import numpy as np
import pandas as pd

from irlnx.errors import ConvergenceWarning, InputError, check_choice
from irlnx.estimation import bootstrap, delta, ratios
from irlnx.estimation.diagnosis import BRACKETED, NOT_IDENTIFIED, UNBOUNDED
from irlnx.estimation.draws import Draws, normal, resampled
from irlnx.estimation.dynamics import FirstStage
from irlnx.estimation.fitted import Fitted
from irlnx.estimation.intervals import METHODS
from irlnx.likelihood.links import Link
from irlnx.likelihood.options import as_names
from irlnx.likelihood.units import needs_clusters
from irlnx.progress import Progress, Report
from irlnx.results.finding import Finding, Function

_ADDED_AT_EDGE = {"present_bias", "gamma", "k", "lapse"}
"""A built-in agent that lacks one of these parameters is the same as one that has it at a bound."""


class Maximum(Finding):
    """A maximum-likelihood estimate, with the intervals and tests that follow from it.

    A subclass defines `intervals`, `profile`, and the other methods that raise NotImplementedError.
    """

    def __init__(self) -> None:
        """Set `converged` from `estimate`, which a subclass sets first, and cache no refits yet."""
        self.converged = self.estimate.converged
        self._refits: dict[Any, np.ndarray] = {}

    @property
    def fitted(self) -> Fitted:
        """The objective, its settings and its estimate, as the code for intervals takes them."""
        return Fitted(self.study.objective, self.study.settings, self.estimate)

    @property
    def n_parameters(self) -> int:
        """How many parameters the data identify, or if that was not checked how many there are."""
        rank = self.estimate.rank
        return int(self.study.space.estimated.sum()) if rank is None else rank

    @property
    def effective_sizes(self) -> tuple[float | None, float]:
        """The effective number of parameters, or None if unmeasured, and the sample size for BIC.

        The sample size counts independent units: clusters if there are any, and else decisions.
        """
        raise NotImplementedError

    def criteria(self, design_effect: float = 1.0) -> dict[str, Any]:
        """Return the fit's numbers of parameters, its log-likelihood, its AIC and its BIC.

        Where clusters differ, a useless parameter raises the likelihood by more than it would with
        independent decisions. So it is the effective parameters that are charged for, as by
        Takeuchi (1976) and by Gao and Song (2010), and BIC's sample size is the number of clusters.
        A fit that has not measured its effective parameters has `design_effect` times its count.
        """
        measured, units = self.effective_sizes
        count = self.n_parameters
        # With few clusters the measure is noisy, and their differences cannot lessen the noise.
        effective = max(measured or design_effect * count, count)
        sizes = {"parameters": count, "effective_parameters": effective}
        return sizes | information_criteria(self.estimate.log_likelihood, effective, units)

    @property
    def errors(self) -> str:
        """The kind of the standard errors, such as `"cluster"`, or `"none"`."""
        if self.estimate.covariance is None:
            return "none"
        if self.estimate.clusters:
            return "cluster"
        if self.study.space.nuisance:
            return "opg"
        return str(self.study.settings.covariance).replace("auto", "hessian")

    def facts(self) -> dict[str, str]:
        found = self.estimate
        errors = self.errors
        if errors == "cluster":
            errors += f" ({found.clusters:,} clusters)"
        if found.inflation is not None:
            errors += ", allowing for the estimated dynamics"
        facts = {"Standard errors": errors}
        if found.penalty:
            facts["Penalty"] = f"{found.penalty:.3f}, which is not in the log-likelihood"
        return facts

    def doubts(self) -> list[str]:
        """Return the notes that a fit issues as warnings even if it converged; by default none."""
        return []

    def caution(self, changed: bool) -> None:
        status = self.estimate.status[self.study.space.estimated]
        if not self.converged:
            text = f"This prediction is from a fit that did not converge. {self.notes[0]}"
            warnings.warn(text, ConvergenceWarning, stacklevel=4)
        elif changed and np.isin(status, (NOT_IDENTIFIED, UNBOUNDED, BRACKETED, "unchecked")).any():
            cause = "may not" if "unchecked" in status else "do not"
            warnings.warn(
                f"The data {cause} pin down this fit (see its table), and other estimates that fit "
                "as well can predict other behaviour after this change.",
                stacklevel=4,
            )

    def check_converged(self) -> None:
        """Raise InputError unless the fit converged, as any interval or test needs."""
        if not self.converged:
            raise InputError(
                f"The fit did not converge, so it has no intervals or tests. {self.notes[0]}"
            )

    def wanted(self, names: Any, method: str | None = None) -> np.ndarray:
        """Check a request for intervals, and return the positions of the parameters in `names`.

        None stands for all but a network's weights. Raise InputError if the fit did not converge, a
        name or the `method` is unknown, or `"wald"` is asked of a fit with no standard errors.
        """
        self.check_converged()
        check_choice("method", method or "wald", METHODS)
        if method == "wald" and self.estimate.covariance is None:
            raise InputError("This fit has no standard errors. Use 'profile' or 'bootstrap'.")
        return self.study.row_positions(None if names is None else as_names(names, "names"))

    def summarised(self, function: Function, link: Link, level: float) -> pd.DataFrame:
        """Estimate each number that `function` of the parameters returns, by the delta method.

        There is a row for each, with `estimate`, `stderr`, `low`, `high`, and the `p` of a test
        against zero. The interval at `level` is Wald's, on the unbounded scale of `link`.
        """
        from scipy import special

        self.check_converged()
        if self.estimate.covariance is None:
            raise InputError("This fit has no standard errors. Fit it with a covariance=.")
        found = delta.transformed(self.estimate, function)
        low, high = delta.wald(found, link, level).T
        with np.errstate(all="ignore"):
            p = 2 * special.stdtr(found.degrees_of_freedom, -abs(found.params) / found.stderr)
        columns = {"estimate": found.params, "stderr": found.stderr, "low": low, "high": high}
        return pd.DataFrame(columns | {"p": p})

    def profile(self, row: int, values: np.ndarray, report: Report) -> np.ndarray:
        """Return the profile log-likelihood of the parameter at position `row`, at these `values`.

        The other parameters are fitted again at each value. `report` takes reports of progress.
        """
        raise NotImplementedError

    def values_around(self, row: int) -> np.ndarray:
        """Return a sorted grid of values at which to profile the parameter at position `row`.

        It has 33 values round each optimum that the data do not reject, which span four standard
        errors either side and are clipped to the parameter's range.
        """
        found = self.reported
        study = self.study
        # Failing a standard error, the step is a quarter of the value or of its scale.
        scale = self.fitted.scale[row] if row < study.space.size else 1.0
        step = found.stderr[row]
        if not 0 < step < np.inf:
            step = max(abs(found.params[row]), scale) / 4
        centres = [study.report(params)[row] for _, params in self.estimate.accepted]
        around = np.add.outer(centres, step * np.linspace(-4, 4, 33)).ravel()
        return np.unique(self._allowed(row, around))

    def _allowed(self, row: int, values: np.ndarray) -> np.ndarray:
        """Clip `values` to the range of the reported parameter at position `row`."""
        if row >= self.study.space.size:
            return values.clip(0, 1)
        values = self.fitted.within_range([row], values)
        return values.clip(0) if self.study.labels[row].startswith("spread(") else values

    def n_units(self, by: str | None = None) -> int:
        """Return how many subjects or episodes a bootstrap resamples, or 0 if there are none."""
        raise NotImplementedError

    def _refitted(self, count: int, by: str | None, report: Report) -> np.ndarray:
        """Fit `count` bootstrap resamples of the subjects or episodes, and return [count, P].

        `by` says which are resampled. A row is NaN where its fit failed. Nothing is cached.
        """
        raise NotImplementedError

    def refits(self, count: int, by: str | None) -> np.ndarray:
        """Return the estimates [count, P] from `count` bootstrap resamples, which are cached.

        `by` is `"subject"`, `"episode"`, or None for the default. A row is NaN where its fit
        failed, and in a pooled fit an entry is inf where that resample does not identify it.
        """
        self.check_converged()
        if (count, by) not in self._refits:
            with Progress() as report:
                self._refits[count, by] = self._refitted(count, by, report)
        return self._refits[count, by]

    def _ends_to_match(self, at: np.ndarray, level: float) -> np.ndarray:
        """Return the default interval at `level` of the K entries `at` of the vector, as [K, 2].

        Draws of the parameters are stretched so that their percentiles match these.
        """
        raise NotImplementedError

    def _bootstraps_by_default(self, at_bound: bool) -> bool:
        """Tell whether the intervals of predictions use the bootstrap unless the caller chooses.

        They do if some estimate is `at_bound` or there are no standard errors, provided that there
        are several subjects or episodes to resample.
        """
        return (at_bound or self.estimate.covariance is None) and self.n_units() > 1

    def draws(
        self, method: bool | str, level: float, count: int, refits: int, entries: Any = None
    ) -> Draws:
        """Return draws of the vector of parameters, from which predictions get their intervals.

        With `"wald"` they are `count` draws from the estimates' normal law. With True those are
        stretched to match each parameter's default interval at `level`. With `"bootstrap"`, or True
        where a normal law will not do, they are `refits` bootstrap estimates. If `entries` is
        given, only those positions are drawn. The draws are NaN if the data do not pin the fit
        down.
        """
        self.check_converged()
        if method is not True:
            check_choice("intervals", method, ("wald", "bootstrap"))
        study = self.study
        found = self.estimate
        at = np.flatnonzero(study.space.estimated) if entries is None else entries
        at_bound = at[found.status[at] == "at bound"]
        stage = FirstStage.of(study)
        if method == "bootstrap" or (
            method is True and self._bootstraps_by_default(at_bound.size > 0)
        ):
            refitted = self.refits(refits, None)[:, at]
            expansion = bootstrap.expansion(level, self.n_units())
            return resampled(self.fitted, at, refitted, expansion, stage)
        if found.covariance is None:
            other = "'bootstrap'" if self.n_units() > 1 else "False"
            raise InputError(f"This fit has no standard errors. Pass intervals={other}.")
        if method == "wald" and at_bound.size:
            warnings.warn(
                f"Wald's intervals take {study.names[at_bound[0]]!r} as known, since it is at a "
                "bound, and so are too narrow. Drop intervals='wald'.",
                stacklevel=5,
            )
            at = np.setdiff1d(at, at_bound)
        fitted = self.fitted
        if np.isinf(found.stderr[at]).any() or not found.covered[at].all():
            return Draws.none(fitted)
        reach = np.outer(fitted.half_widths(level) * found.stderr, [-1, 1])
        if method is True:
            ends = self._ends_to_match(at, level)
        else:
            ends = (found.params[:, None] + reach)[at]
        stage = stage if entries is None else None
        return normal(fitted, at, ends, level, count, stage, skewed=method is True)

    @functools.cached_property
    def optima(self) -> pd.DataFrame:
        """A row for each maximum that the data do not reject: estimates and `log_likelihood`."""
        study = self.study
        rows = [[*study.report(x)[study.rows], value] for value, x in self.estimate.accepted]
        return pd.DataFrame(rows, columns=[*self.table.index, "log_likelihood"])

    def without_each_term(self) -> dict[str, tuple[float, int, np.ndarray]]:
        """Refit without each term of the covariates' formulas in turn, for likelihood-ratio tests.

        Return, by the term's name, the log-likelihood without it, the degrees of freedom, and the
        positions of its coefficients. Raise InputError if the fit has no covariates.
        """
        raise InputError("This fit has no covariates to drop. Pass a simpler fit to test.")

    def beside(self, simpler: "Maximum") -> tuple[float, int, np.ndarray]:
        """Prepare a likelihood-ratio test of this fit against a `simpler` one that it contains.

        Return the simpler fit's log-likelihood, the degrees of freedom, and the positions of the
        parameters that only this fit estimates. Raise InputError if the simpler fit did not
        converge, has a parameter that this one lacks, or does not have fewer.
        """
        own, theirs = ({x.partition("[")[0] for x in fit.table.index} for fit in (self, simpler))
        if lacking := sorted(theirs - own):
            raise InputError(
                f"This fit has no {lacking[0]!r}, so it does not contain simpler. Use "
                "irlnx.compare."
            )
        if not simpler.converged:
            raise InputError(f"simpler did not converge, so it is no test. {simpler.notes[0]}")
        if (df := self.n_parameters - simpler.n_parameters) < 1:
            raise InputError("simpler must have fewer parameters than this fit. Swap the two.")
        # What the classes share in the simpler fit is tested too, by its name in each class.
        has = simpler.study.names[simpler.study.space.estimated]
        tested = ~self.study.names.isin(has) & self.study.space.estimated
        return simpler.estimate.log_likelihood, df, np.flatnonzero(tested)

    def test(self, tested: np.ndarray, df: int, statistic: float) -> tuple[float, float]:
        """Return the p-value and the design effect of a likelihood-ratio test.

        `statistic` is twice the gain in log-likelihood from freeing the parameters at the positions
        `tested`, with `df` degrees of freedom. The design effect is the factor by which clustering
        inflates it. Both are NaN if clustered errors are needed and were not computed.
        """
        if self.estimate.covariance is None and needs_clusters("auto", self.study.evidence):
            return np.nan, np.nan  # Nothing was measured of how the subjects vary.
        return ratios.p_and_design_effect(self.estimate, tested, df, statistic)

    def likelihood_ratios(self, simpler: "Maximum | None") -> pd.DataFrame:
        """Test this fit against `simpler`, or given None against dropping each covariate term.

        Each test is a row, with the smaller model's `log_likelihood`, and the `statistic`, `df`,
        `design_effect` and `p`. There is no `p` if the numbers of latent classes differ.
        """
        self.check_converged()
        rows = self.without_each_term() if simpler is None else {"simpler": self.beside(simpler)}
        table = {}
        for name, (log_likelihood, df, tested) in rows.items():
            gap = self.estimate.log_likelihood - log_likelihood
            if gap < -0.05 - self.integration_error:
                which = "given" if simpler else f"without {name}"
                raise InputError(
                    f"The model {which} fits better than this one. Either this one does not "
                    "contain it, or it needs a fit with more restarts=."
                )
            statistic = 2 * max(gap, 0)
            p, effect = self.test(tested, df, statistic)
            if simpler is not None and df == 1 and statistic > 0 and self._at_edge(simpler, tested):
                p /= 2  # Under the null, half of all estimates are at the edge.
            if simpler is not None and len(simpler.study.classes) != len(self.study.classes):
                p = np.nan
            table[name] = log_likelihood, statistic, df, effect, p
        columns = ["log_likelihood", "statistic", "df", "design_effect", "p"]
        return pd.DataFrame.from_dict(table, "index", columns=columns).rename_axis("without")

    def _at_edge(self, simpler: "Maximum", tested: np.ndarray) -> bool:
        """Tell whether `simpler` holds the one `tested` parameter at an end of its range."""
        if len(tested) != 1:
            return False
        name, space = self.study.names[tested[0]], self.study.space
        held = simpler.study.conditions[0].agent.params | dict(simpler.study.fixed)
        if name not in held:
            return name in _ADDED_AT_EDGE and name in self.study.conditions[0].agent.params
        # In a world that need not end, gamma's range stops just short of 1.
        ends = np.array([space.low[tested[0]], space.high[tested[0]]])
        return bool(np.isclose(ends, held[name], rtol=2e-6, atol=0).any())

    @property
    def integration_error(self) -> float:
        """The error of the log-likelihood's integrals, or 0 if it has none."""
        return self.action_error


def information_criteria(log_likelihood: Any, parameters: float, units: Any) -> dict[str, Any]:
    """Return the log-likelihood, AIC and BIC of a fit to so many independent units."""
    # With under eight units, the logarithm would make BIC more lenient than AIC.
    return {
        "log_likelihood": log_likelihood,
        "aic": 2 * parameters - 2 * log_likelihood,
        "bic": np.maximum(np.log(units), 2) * parameters - 2 * log_likelihood,
    }
