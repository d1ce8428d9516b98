"""The fits of one model to each of many subjects or data sets."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.errors import InputError, check_choice, choices
from irlnx.fitting import subsets
from irlnx.fitting.inference import intervals
from irlnx.fitting.inference.diagnosis import NOT_IDENTIFIED, Estimate
from irlnx.fitting.optimise.early_stopping import holding_out
from irlnx.fitting.results.fit import FitResult
from irlnx.fitting.results.notes import notes_on
from irlnx.fitting.results.sampled import result_of
from irlnx.fitting.specification import Specification
from irlnx.model import Demonstrations
from irlnx.progress import Progress, Report
from irlnx.tables.labels import spelling


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitBatch(Mapping[Any, FitResult]):
    """What `fit_many` returns: each member's `FitResult` by name, and a `table` of them all."""

    _spec: Specification
    _names: pd.Index
    _estimates: Sequence[Estimate]
    _demos: Sequence[Demonstrations] | None

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {spelling(name): i for i, name in enumerate(self._names)}

    def __getitem__(self, name: Any) -> FitResult:
        if (i := self._places.get(spelling(name))) is None:
            raise KeyError(f"There is no fit for {name!r}. {choices(name, self._names)}")
        (whole,) = self._spec.conditions
        demos = self._demos[i] if self._demos else whole.demos[whole.demos._groups("subject") == i]
        spec = dataclasses.replace(self._spec, conditions=(whole._replace(demos=demos),))
        return result_of(spec, self._estimates[i])

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """A row for each member: its estimates, `se(name)` for each, and how the fit went."""
        shown, found = self._spec.objective.space.estimated, self._estimates
        names = self._spec.names[shown].tolist()
        numbers = np.array([[*x.params[shown], *x.stderr[shown]] for x in found])
        table = pd.DataFrame(numbers, self._names, names + [f"se({name})" for name in names])
        facts = {
            name: [getattr(x, name) for x in found]
            for name in ("log_likelihood", "n_decisions", "converged")
        }
        notes = [" ".join(notes_on(x, self._spec)) for x in found]
        return pd.concat([table, pd.DataFrame(facts | {"notes": notes}, self._names)], axis=1)

    def intervals(
        self, method: str | None = None, *, level: float = 0.95, names: Iterable[str] | None = None
    ) -> pd.DataFrame:
        """A row for each member and parameter: `estimate`, `low`, `high`, `method` and `status`.

        A member whose fit did not converge has NaN for both ends.

        Args:
            method: `"wald"` or `"profile"`. The default is Wald's where there is a standard error
                and one optimum, and elsewhere the profile. All profiles are found as one batch.
            level: The coverage.
            names: Some of the parameters; by default all.
        """
        spec, found = self._spec, self._estimates
        check_choice("method", method or "wald", ("wald", "profile"))
        if method == "wald" and spec.settings.covariance is None:
            raise InputError("These fits have no standard errors. Use 'profile'.")
        wanted, columns = spec.entries(names), dict[str, Any]()
        status = np.array([x.status[wanted] for x in found])
        methods = np.array([intervals.methods(x, method, "profile")[wanted] for x in found])
        fits = [intervals.Fitted(spec.objective, spec.settings, x) for x in found]
        ends = np.array([intervals.wald(x, level)[wanted] for x in fits])
        profiled = (methods == "profile") & (status != NOT_IDENTIFIED)
        rows = np.flatnonzero(profiled.any(1) & [x.converged for x in found])
        with Progress() as report:
            for some in (
                subsets.members(spec, _counts(spec, self._demos)[rows]) if rows.size else ()
            ):
                at = rows[some.rows]
                jobs = [
                    (fits[i]._replace(objective=x), wanted[profiled[i]])
                    for i, x in zip(at, some.objectives, strict=True)
                ]
                for i, unions in zip(
                    at, intervals.profile_pieces(jobs, level, report), strict=True
                ):
                    ends[i, profiled[i]] = intervals.widened(
                        fits[i],
                        wanted[profiled[i]],
                        np.array([(x[0][0], x[-1][1]) for x in unions]),
                    )
        columns["estimate"] = np.array([x.params[wanted] for x in found])
        columns |= {"low": ends[..., 0], "high": ends[..., 1], "method": methods, "status": status}
        index = pd.MultiIndex.from_product([self._names, spec.names[wanted]])
        return pd.DataFrame({name: x.ravel() for name, x in columns.items()}, index)

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table.to_html(max_rows=20)


def estimate_each(
    spec: Specification, names: pd.Index, demos: Sequence[Demonstrations] | None, report: Report
) -> FitBatch:
    """The fit of each subject in `spec`, or of each of `demos` if they were given apart."""
    found: list[Any] = [None] * len(names)
    clustered = spec.settings.covariance == "cluster"
    if clustered or spec.settings.held_out:
        episodes, owner = spec.counts_by("episode"), spec.conditions[0].demos._groups("subject")
    for at, objectives, columns in subsets.members(spec, _counts(spec, demos)):
        if spec.settings.held_out:
            pairs = zip(objectives, at, strict=True)
            objectives = [holding_out(x, episodes[owner == i], spec.settings) for x, i in pairs]
        clusters = [episodes[owner == i] for i in at] if clustered else None
        if clusters and columns is not None:
            clusters = [x[:, kept] for x, kept in zip(clusters, columns, strict=True)]
        for i, one in zip(at, spec.estimate(report, objectives, clusters), strict=True):
            found[i] = one
    return FitBatch(spec, names, found, demos)


def _counts(spec: Specification, demos: Sequence[Demonstrations] | None) -> sparse.csr_array:
    """A row for each member."""
    if demos is None or spec.conditions[0].demos.subjects is not None:
        return spec.counts_by("subject")
    (model,) = spec.objective.models
    rows = [sparse.csr_array(model.flat(model.solver.counts(x))[None]) for x in demos]
    return sparse.vstack(rows, "csr")
