"""The maximum of a likelihood in which all subjects are alike."""

# The base class declares plain attributes, and some are computed here when first needed.
# mypy: disable-error-code="override"

import functools
import itertools
from typing import Any

import numpy as np
import pandas as pd

from irlnx.estimation import bootstrap, intervals, profiles
from irlnx.estimation.diagnosis import FEW_CLUSTERS, UNBOUNDED, Estimate
from irlnx.estimation.draws import Draws
from irlnx.estimation.dynamics import FirstStage
from irlnx.estimation.fitted import Fitted
from irlnx.estimation.maximum import estimate
from irlnx.likelihood.specification import Specification
from irlnx.likelihood.units import all_episodes, needs_clusters
from irlnx.progress import Progress, Report
from irlnx.results.maximum import Maximum
from irlnx.results.notes import notes_on

_MOST_CORNERS = 8
"""The most parameters for which a band tries every corner of the box of their intervals."""


class PooledMaximum(Maximum):
    """The maximum-likelihood estimate of a model whose subjects are all alike, from `fit`."""

    study: Specification

    def __init__(self, study: Specification, found: Estimate) -> None:
        """Hold the estimate that was `found` for `study`. It is reported with no conversion."""
        self.study = study
        self.estimate = found
        self.reported = found
        super().__init__()

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """Messages on what to doubt in the estimate, such as other optima, and what would help."""
        return tuple(notes_on(self.estimate, self.study))

    @functools.cached_property
    def subjects(self) -> pd.DataFrame:
        """A row for each subject, with the `log_likelihood` of their data at the estimate.

        It raises InputError if the data name no subjects.
        """
        spec = self.study
        counts = spec.units.counts("subject", weighted=False)
        with spec.settings.precision():
            found = spec.objective.by_unit(self.estimate.params, counts)
        return pd.DataFrame(
            {"log_likelihood": found},
            pd.Index(all_episodes(spec.evidence).subjects, name="subject"),
        )

    @property
    def effective_sizes(self) -> tuple[float | None, float]:
        spec = self.study
        found = self.estimate
        units: float | None = found.clusters
        if spec.settings.covariance is None and needs_clusters("auto", spec.evidence):
            units = spec.units.clusters().size
        return found.effective_parameters, units or found.n_decisions

    def facts(self) -> dict[str, str]:
        found = self.estimate
        mean = found.log_likelihood / found.n_decisions
        facts = {
            "Log-likelihood": f"{found.log_likelihood:.3f} ({mean:.4f} per decision)",
            "Converged": f"{'yes' if found.converged else 'NO'}, after {found.steps} steps",
            **super().facts(),
        }
        if share := self.study.settings.held_out:
            facts["Stopped"] = f"where {share:.0%} of the episodes, held out, were predicted best"
        return facts

    def intervals(
        self, method: str | None, level: float, names: Any, draws: int, by: str | None
    ) -> pd.DataFrame:
        found = self.estimate
        wanted = self.wanted(names, method)
        resampled = self._bootstrapped(method)[wanted]
        fitted = self._with_its_noise
        ends = fitted.wald(level)[wanted]
        methods = np.full(len(wanted), "bootstrap", object)
        pieces = {}
        if (at := np.flatnonzero(~resampled)).size:
            with Progress() as report:
                (own,) = intervals.find([fitted], wanted[at], method, level, report)
            ends[at] = own.ends
            methods[at] = own.methods
            pieces = {at[i]: x for i, x in own.pieces.items()}
        if (at := resampled & (found.status[wanted] != UNBOUNDED)).any():
            drawn = self.refits(draws, by)
            ends[at] = bootstrap.percentiles(fitted, drawn, level, self.n_units(by))[wanted[at]]
        columns = {"estimate": found.params[wanted], "low": ends[:, 0], "high": ends[:, 1]}
        columns["method"] = methods
        if pieces:
            columns["pieces"] = [pieces.get(i, [tuple(x)]) for i, x in enumerate(ends.tolist())]
        return pd.DataFrame(columns, self.study.names[wanted])

    @functools.cached_property
    def _with_its_noise(self) -> Fitted:
        """The fit, with the factors by which clusters and estimated dynamics widen its intervals.

        A fit with `covariance=None` has not measured those, so it is run again from its estimate to
        get them. Any other is returned as `fitted` has it.
        """
        spec = self.study
        fitted = self.fitted
        if spec.settings.covariance is not None or spec.settings.stops_early:
            return fitted
        clustered = needs_clusters("auto", spec.evidence)
        if not (clustered or spec.allows_for_dynamics):
            return fitted
        settings = spec.settings._replace(covariance="auto", restarts=0, search=False, anneal=False)
        clusters = [spec.units.clusters() if clustered else None]
        start = self.estimate.params
        with Progress() as report:
            stage = FirstStage.of(spec)
            (again,) = estimate([spec.objective], settings, report, clusters, start, stage)
        names = ("clusters", "degrees", "design_effect", "inflation")
        noise = {name: getattr(again, name) for name in names}
        return fitted._replace(estimate=self.estimate._replace(**noise))

    def _bootstrapped(self, method: str | None) -> np.ndarray:
        """Return a mask of the parameters whose interval comes from the bootstrap under `method`.

        A named method applies to all. With None, the bootstrap is for those with no standard error,
        if the data are clustered and the fit could not measure how the clusters vary.
        """
        spec = self.study
        if method is not None or spec.settings.stops_early:
            return np.full(spec.layout.size, method == "bootstrap")
        found = self._with_its_noise.estimate
        clustered = needs_clusters(spec.settings.covariance or "auto", spec.evidence)
        unmeasured = clustered and found.degrees is None and self.n_units() > 0
        return unmeasured & np.isnan(found.stderr) & (found.status != FEW_CLUSTERS)

    def profile(self, row: int, values: np.ndarray, report: Report) -> np.ndarray:
        return profiles.curve(self.fitted, row, values, report)

    def n_units(self, by: str | None = None) -> int:
        if any(x.n_episodes is None for x in self.study.evidence):
            return 0
        return int(np.concatenate(self.study.units.groups(by)).max()) + 1

    def _refitted(self, count: int, by: str | None, report: Report) -> np.ndarray:
        return bootstrap.resample(self.fitted, count, self.study.units.counts(by), report)

    def _ends_to_match(self, at: np.ndarray, level: float) -> np.ndarray:
        table = self.intervals(None, level, self.study.names[at], 200, None)
        return table[["low", "high"]].to_numpy(float)

    def draws(
        self, method: bool | str, level: float, count: int, refits: int, entries: Any = None
    ) -> Draws:
        """Return draws of the vector of parameters, from which predictions get their intervals.

        With no `entries` it is `Maximum.draws`. Otherwise only those positions vary. If there is
        one, or their joint law is unknown, or `method` is `"profile"`, the draws are the corners of
        the box of their intervals. Those bound a quantity that is monotone in each, as a discount
        is.
        """
        if entries is None:
            return super().draws(method, level, count, refits)
        kind = None if method is True else str(method)
        self.wanted(self.study.names[entries], kind)
        if len(entries) > 1 and np.all(self.estimate.status[entries] == "ok") and kind != "profile":
            drawn = super().draws(method, level, count, refits, entries)
            if np.isfinite(drawn.params).all():
                return drawn
        ends = self.intervals(kind, level, self.study.names[entries], refits, None)[["low", "high"]]
        ranges = np.stack([self.study.space.low, self.study.space.high], 1)[entries]
        ends = np.clip(ends.where(ends.notna(), ranges).to_numpy(), -1e12, 1e12)
        if len(entries) > _MOST_CORNERS:
            corners = ends.T
        else:
            corners = np.array(list(itertools.product(*ends)))
        vectors = np.tile(self.estimate.params, (len(corners), 1))
        vectors[:, entries] = self.fitted.within_range(entries, corners.T).T
        return Draws(vectors, [], are_extremes=True)
