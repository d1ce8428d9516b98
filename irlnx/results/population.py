"""The maximum of a population's marginal likelihood."""

# The base class declares plain attributes, and some are computed here when first needed.
# mypy: disable-error-code="override"

import contextlib
import functools
import itertools
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from irlnx.errors import ConvergenceError, InputError, check_count
from irlnx.estimation import bootstrap, delta, ratios
from irlnx.estimation.diagnosis import Estimate
from irlnx.estimation.dynamics import FirstStage
from irlnx.estimation.fitted import Fitted, warn_of_failures
from irlnx.estimation.population import intervals, search
from irlnx.likelihood.links import Link
from irlnx.likelihood.population.population import Population
from irlnx.progress import Progress, Report
from irlnx.results import modes
from irlnx.results.maximum import Maximum
from irlnx.results.notes import on_statuses
from irlnx.results.subjects import own_values, subject_table

_FAR = 15.0
"""An intercept this far from the average subject, on the unbounded scale, describes nobody."""

_EMPTY = 0.5
"""A class that expects fewer members than this is empty, as is a mode with fewer decisions."""

_ALIKE = 0.01
"""Two classes are identical if they give subjects log-likelihoods this close, on average."""


class PopulationMaximum(Maximum):
    """The maximum-likelihood estimate of a population whose subjects differ.

    It is what `fit_population` finds.

    Attributes:
        found: The estimate, with what it says of each subject.
    """

    study: Population

    def __init__(self, study: Population, found: search.Found) -> None:
        """Hold what the search `found` for `study`: the estimate, and each subject's posterior."""
        self.study = study
        self.found = found
        self.estimate = found.estimate
        super().__init__()

    @functools.cached_property
    def reported(self) -> Estimate:
        """The estimate converted to the numbers of a result's table, with delta-method errors."""
        return delta.transformed(self.estimate, self.study.report)

    @functools.cached_property
    def fitted(self) -> Fitted:
        """The objective, its settings and its estimate, as the code for intervals takes them.

        The objective integrates over the random effects only if the errors allow for estimated
        transitions, whose derivative needs that. Otherwise its random effects are zero.
        """
        study = self.study
        objective = study.objective
        if self.found.draws is None or FirstStage.of(study) is None:
            return Fitted(objective, study.settings, self.estimate)
        with study.settings.precision(), Progress() as report:
            integral = search.integral(study, self.found.draws, study.settings, report)
            return Fitted(
                integral.adapted(self.estimate.params).smoothed, study.settings, self.estimate
            )

    @property
    def integration_error(self) -> float:
        """How far the log-likelihood moves with four times the quadrature points for each subject.

        Any error of the integral over actions is added.
        """
        return self.found.error + self.action_error

    @property
    def _models_differences(self) -> bool:
        """Whether the model has random effects or several latent classes, not only covariates."""
        return bool(self.study.varying) or len(self.study.classes) > 1

    @property
    def effective_sizes(self) -> tuple[float | None, float]:
        study = self.study
        effective = self.estimate.effective_parameters
        if self._models_differences and not any(x._weighted for x in study.evidence):
            effective = self.n_parameters  # The two counts then differ only by noise.
        if study.settings.covariance in ("auto", "cluster", None):
            return effective, len(study.weights)
        return effective, sum(x.n_decisions for x in study.evidence)

    @functools.cached_property
    def subjects(self) -> pd.DataFrame:
        """A row for each subject, with what their decisions say of them at the estimate.

        It has any likeliest `class` and the chance of each, the shrunken estimate and `sd(name)` of
        each parameter that differs between subjects, and their marginal `log_likelihood`. If modes
        switch, the chances are the shares of their decisions, and there are no estimates.
        """
        study = self.study
        params = self.estimate.params
        joint = study.shares.log_priors(params) + search.by_class(study, self.found)
        totals = {"log_likelihood": special.logsumexp(joint, 1)}
        if study.switching is not None:
            return subject_table(study, modes.by_subject(study, self.modes), totals)
        chances = special.softmax(joint, 1)
        columns = {}
        spreads = self._spreads_within_classes()
        offsets = [x.first for x in self.found.posteriors]
        for name, values in own_values(study, params, offsets).items():
            weights = np.where(np.isnan(values), 0, chances)
            values = np.nan_to_num(values)
            with np.errstate(invalid="ignore"):
                weights = weights / weights.sum(1, keepdims=True)
            columns[name] = mean = (weights * values).sum(1)
            squares = (values - mean[:, None]) ** 2
            if name in spreads:
                deviations, link = spreads[name]
                squares = squares + (deviations * link.slope(values)) ** 2
            columns[f"sd({name})"] = np.sqrt((weights * squares).sum(1))
        return subject_table(study, chances, columns | totals)

    def _spreads_within_classes(self) -> dict[str, tuple[np.ndarray, Link]]:
        """Return how uncertain each subject's random effects are, were they of each latent class.

        By parameter's name, it gives the posterior standard deviation [N, C] on the unbounded
        scale, and the `Link` to that scale.
        """
        study = self.study
        found = dict[str, Any]()
        shape = len(study.weights), len(study.classes)
        for group, posteriors in zip(study.groups, self.found.posteriors, strict=True):
            root = group.cholesky(self.estimate.params)
            names = study.specs[group.classes[0]].names
            deviations = np.sqrt(np.diagonal(root @ posteriors.second @ root.mT, 0, -2, -1))
            for one in (one for one in group.moved if one.effect is not None):
                own, _ = found.setdefault(names[one.entry], (np.zeros(shape), one.link))
                own[:, group.classes] = deviations[..., one.effect]
        return found

    def intervals(
        self, method: str | None, level: float, names: Any, draws: int, by: str | None
    ) -> pd.DataFrame:
        study = self.study
        wanted = self.wanted(names, method)
        if method is None and self.estimate.covariance is None:
            raise InputError("This fit has no standard errors. Use 'bootstrap', or a covariance=.")
        ends = delta.wald(self.reported, study.links, level)
        methods = np.full(len(study.labels), "wald", object)
        if method == "bootstrap":
            ends = self._percentiles(level, draws, by)
            methods[:] = method
        elif method != "wald":
            for row in wanted.tolist():
                if row < study.space.size and (own := self._special(row, level, method)):
                    methods[row] = own[0]
                    ends[row] = own[1] * study.entries[row].unit
                elif self.reported.status[row] == "at bound":
                    methods[row] = "range"
                    ends[row] = study.links.only(row)[:2]
        low, high = np.where(self._is_spread, np.maximum(ends.T, 0), ends.T)
        columns = {"estimate": self.reported.params, "low": low, "high": high, "method": methods}
        return pd.DataFrame(columns, study.labels).iloc[wanted]

    @property
    def _is_spread(self) -> np.ndarray:
        """A mask of the reported numbers that are standard deviations of random effects."""
        return self.study.labels.isin(self.study.names[self.study.is_spread])

    def _special(
        self, entry: int, level: float, method: str | None
    ) -> tuple[str, np.ndarray] | None:
        """Return the method's name and the interval of one parameter, or None if Wald's will do.

        It is a `"profile"` interval if `method` asks for one or the estimate is at a bound, and
        otherwise `"chi-squared"` for a random effect's standard deviation. Any other entry gets
        None, as does one that is unidentified or is not reported as it is. `entry` is a position in
        the vector. The ends are in the vector's units, and a spread's are positive.
        """
        study = self.study
        found = self.estimate
        if not study.is_reported_as_it_is[entry] or np.isinf(found.stderr[entry]):
            return None
        if method == "profile" or found.status[entry] == "at bound":
            with Progress() as report:
                return "profile", intervals.profile_interval(
                    study, self.found, entry, level, report
                )
        if study.is_spread[entry] and np.isfinite(found.stderr[entry]):
            value = abs(found.params[entry])
            stderr = found.stderr[entry]
            return "chi-squared", intervals.spread_interval(
                value, stderr, self._members(entry), level
            )
        return None

    def _members(self, spread: int) -> float:
        """Return the effective number of subjects who inform one random effect's spread.

        `spread` is its position in the vector. The count is the total share of the latent classes
        that have it, times the sample size adjusted for sampling weights.
        """
        weights = self.study.weights
        shares = self.study.mean_shares(self.estimate.params)
        own = [
            shares[position]
            for group in self.study.groups
            for position, places in zip(group.classes, group.places.spreads, strict=True)
            if spread in places
        ]
        return sum(own) * weights.sum() ** 2 / (weights @ weights)

    def _percentiles(self, level: float, count: int, by: str | None) -> np.ndarray:
        """Return each reported number's percentile interval [R, 2], from `count` bootstrap fits."""
        study = self.study
        drawn = self.refits(count, by)
        space = study.space._with(low=study.links.low, high=study.links.high)
        widening = None
        if self.estimate.inflation is not None:
            widening = np.full(space.size, self.estimate.inflation.max())
        found = self.reported._replace(inflation=widening)
        drawn = np.where(
            np.isinf(found.stderr), np.inf, np.apply_along_axis(study.report, 1, drawn)
        )
        fitted = Fitted(study.objective._with(space=space), study.settings, found)
        return bootstrap.percentiles(fitted, drawn, level, self.n_units(by))

    def _ends_to_match(self, at: np.ndarray, level: float) -> np.ndarray:
        found = self.estimate
        link = self.study.links.only(slice(self.study.space.size))
        ends = delta.wald(found, link, level)
        for entry in at.tolist():
            if own := self._special(entry, level, None):
                is_negative = self.study.is_spread[entry] and found.params[entry] < 0
                ends[entry] = -own[1][::-1] if is_negative else own[1]
            elif found.status[entry] == "at bound":
                ends[entry] = link.only(entry)[:2]
        return ends[at]

    def _bootstraps_by_default(self, at_bound: bool) -> bool:
        """Return False: a population's predictions use the bootstrap only if the caller asks."""
        return False  # A spread of zero is common, and a population is slow to refit.

    def profile(self, row: int, values: np.ndarray, report: Report) -> np.ndarray:
        study = self.study
        if row >= study.space.size or not study.is_reported_as_it_is[row]:
            raise InputError(
                f"{study.labels[row]!r} follows from several of the numbers that are fitted, so it "
                "cannot be held by itself. Use intervals('bootstrap')."
            )
        sign = np.copysign(1, self.estimate.params[row]) if study.is_spread[row] else 1
        held = sign * values / study.entries[row].unit
        ends = [search.refitted(study, self.found, {row: x}, report) for x in held]
        warn_of_failures(np.array([end.converged for end in ends]), "points of the profile")
        return np.array([end.value for end in ends])

    def n_units(self, by: str | None = None) -> int:
        """Return the number of subjects, whom a bootstrap resamples. Any other `by` raises."""
        if by not in (None, self.study.unit):
            raise InputError("A population is resampled by whole subjects. Drop by=.")
        return len(self.study.weights)

    def _refitted(self, count: int, by: str | None, report: Report) -> np.ndarray:
        study = self.study
        units = self.n_units(by)
        rng = np.random.default_rng(study.settings.seed)
        found = np.full((check_count("draws", count, 2, 10**6), study.space.size), np.nan)
        for row in found:
            repeats = np.bincount(rng.integers(0, units, units), minlength=units)
            with contextlib.suppress(ConvergenceError):
                end = search.refitted(study, self.found, {}, report, repeats)
                if end.converged:
                    row[:] = study.in_order(end.params)
        warn_of_failures(~np.isnan(found).any(1), "bootstrap draws, which are left out")
        return found

    def without_each_term(self) -> dict[str, tuple[float, int, np.ndarray]]:
        study = self.study
        found = {}
        terms = np.where(study.space.estimated, [x.term for x in study.entries], "")
        with Progress() as report:
            for term in filter(None, dict.fromkeys(terms.tolist())):
                at = np.flatnonzero(terms == term)
                end = search.refitted(study, self.found, dict.fromkeys(at.tolist(), 0.0), report)
                warn_of_failures(np.array([end.converged]), f"refits without {term}")
                found[term] = end.value, len(at), at
        return found or super().without_each_term()

    def test(self, tested: np.ndarray, df: int, statistic: float) -> tuple[float, float]:
        """Return the p-value and the design effect of a likelihood-ratio test.

        `statistic` is twice the gain in log-likelihood from freeing the parameters at the positions
        `tested`, with `df` degrees of freedom. If those include random effects' spreads, which
        cannot be negative, it is referred to a mixture of chi-squared laws.
        """
        if spreads := int(self.study.is_spread[tested].sum()):
            effect = intervals.weighting_effect(self.study)
            return ratios.p_with_spreads(statistic / effect, df, spreads), effect
        if self._models_differences:
            return ratios.p_and_design_effect(self.estimate, tested, df, statistic)
        return super().test(tested, df, statistic)

    def facts(self) -> dict[str, str]:
        facts = {"Log-likelihood": f"{self.estimate.log_likelihood:.3f}"}
        if self.found.draws:
            facts["Integral"] = f"{self.found.draws:,} points, error {self.found.error:.2g}"
        return facts | {"Converged": "yes" if self.converged else "NO"} | super().facts()

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """Messages on what to doubt in the estimate, such as an empty class, with advice."""
        study = self.study
        status = self.estimate.status
        notes = [*self.estimate.notes, *self.doubts(), *self._on_covariates()]
        if any("at bound" in status[group.places.correlations] for group in study.groups):
            notes.append(
                "The random effects' covariance is singular: one of them follows from the others. "
                "Drop correlated=, or let fewer parameters vary."
            )
        agents = [spec.conditions[0].agent for spec in study.specs]
        table = self.shown
        return *notes, *on_statuses(table.index.tolist(), table["status"].to_numpy(), agents)

    def _on_covariates(self) -> list[str]:
        """Return advice to centre the covariates, for each intercept far from any real subject.

        That is a bounded parameter whose value at covariates of zero is 15 or more from its value
        at their mean, on its unbounded scale.
        """
        study = self.study
        link = study.links.only(slice(study.space.size))
        own = np.isin(np.arange(study.space.size), np.concatenate(study.places))
        intercepts = self.reported.params[: study.space.size]
        gaps = abs(link.unbounded(intercepts) - link.unbounded(self.estimate.params))
        return [
            f"{name} is the value where all covariates are zero, far from any subject. Centre "
            "them, as in center(age)."
            for name in study.names[
                own & link.has_end & ~study.is_reported_as_it_is & ~(gaps < _FAR)
            ]
        ]

    def doubts(self) -> list[str]:
        """Return a warning's text for each latent class that is empty, and each identical pair.

        There is one more if the integral over the random effects has too large an error.
        """
        study = self.study
        by_class = search.by_class(study, self.found)
        names = list(study.classes)
        members = study.mean_shares(self.estimate.params) * len(by_class)
        one, several, unit = "class", "classes", "subject"
        if study.switching is not None:
            by_class, members = self.modes["emission"], self.modes["smoothed"].sum(0)
            one, several, unit = "mode", "modes", "decision"
        notes = [
            f"The {one} {name!r} is empty, so its parameters mean nothing. Drop it."
            for name, count in zip(names, members, strict=True)
            if count < _EMPTY
        ]
        notes += [
            f"The {several} {names[i]!r} and {names[j]!r} are identical: they fit every {unit} "
            "alike, so their shares mean nothing. Drop one."
            for i, j in itertools.combinations(range(len(names)), 2)
            if abs(by_class[:, i] - by_class[:, j]).mean() < _ALIKE
        ]
        if self.found.error > search.allowed_error(study):
            notes.append(
                f"The integral is rough: with more points the log-likelihood moves by "
                f"{self.found.error:.2g}. Raise draws= above {self.found.draws}."
            )
        return notes
