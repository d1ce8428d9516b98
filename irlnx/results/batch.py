"""The fits of one model to each of many subjects or data sets."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.data import Demonstrations
from irlnx.errors import InputError, check_choice, choices
from irlnx.estimation import intervals
from irlnx.estimation.clusters import Clusters
from irlnx.estimation.diagnosis import Estimate
from irlnx.estimation.fitted import Fitted
from irlnx.estimation.optimise.early_stopping import holding_out
from irlnx.likelihood import subsets
from irlnx.likelihood.specification import Specification
from irlnx.likelihood.units import Units, needs_clusters
from irlnx.progress import Progress, Report
from irlnx.results.fit import FitResult
from irlnx.results.notes import notes_on
from irlnx.results.sampled import result_of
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
            method: `"wald"` or `"profile"`. The default is that of `FitResult.intervals`. All
                profiles are found as one batch.
            level: The coverage.
            names: Some of the parameters; by default all.
        """
        spec, found = self._spec, self._estimates
        check_choice("method", method or "wald", ("wald", "profile"))
        if method == "wald" and spec.settings.covariance is None:
            raise InputError("These fits have no standard errors. Use 'profile'.")
        wanted, own = spec.entries(names), dict[int, intervals.Intervals]()
        with Progress() as report:
            for some in subsets.members(spec, _counts(spec, self._demos)):
                pairs = zip(some.objectives, some.rows, strict=True)
                fits = [Fitted(objective, spec.settings, found[i]) for objective, i in pairs]
                each = intervals.find(fits, wanted, method, level, report)
                own.update(zip(some.rows.tolist(), each, strict=True))
        ends = np.array([own[i].ends for i in range(len(found))])
        columns = {
            "estimate": np.array([x.params[wanted] for x in found]),
            "low": ends[..., 0],
            "high": ends[..., 1],
            "method": np.array([own[i].methods for i in range(len(found))]),
            "status": np.array([x.status[wanted] for x in found]),
        }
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
    clusters = _clusters(spec, demos)
    if spec.settings.held_out:
        episodes, owner = spec.units.counts("episode"), spec.conditions[0].demos._groups("subject")
    for at, objectives, columns in subsets.members(spec, _counts(spec, demos)):
        if spec.settings.held_out:
            pairs = zip(objectives, at, strict=True)
            objectives = [holding_out(x, episodes[owner == i], spec.settings) for x, i in pairs]
        own = [clusters.get(i) for i in at.tolist()]
        for j, one in enumerate(own):
            if one is not None and columns is not None:
                own[j] = one._replace(counts=one.counts[:, columns[j]])
        for i, estimate in zip(at, spec.estimate(report, objectives, own), strict=True):
            found[i] = estimate
    return FitBatch(spec, names, found, demos)


def _counts(spec: Specification, demos: Sequence[Demonstrations] | None) -> sparse.csr_array:
    """A row for each member, which sums to their decisions however those are weighted."""
    whole = spec.conditions[0].demos
    if demos is None or whole.subjects is not None:
        rows = spec.units.counts("subject")
        if not whole._weighted:
            return rows
        sizes = spec.units.counts("subject", weighted=False).sum(1)
        return sparse.diags_array(sizes / rows.sum(1), format="csr") @ rows
    (model,) = spec.objective.models
    each = [sparse.csr_array(model.flat(model.solver.counts(x))[None]) for x in demos]
    return sparse.vstack(each, "csr")


def _clusters(spec: Specification, demos: Sequence[Demonstrations] | None) -> dict[int, Clusters]:
    """The independent units of those members whose errors come from the variation between them."""
    whole, kind = spec.conditions[0].demos, spec.settings.covariance
    if demos is not None and whole.subjects is None:
        return {
            i: Units([one], spec.objective.models).clusters()
            for i, one in enumerate(demos)
            if needs_clusters(kind, [one])
        }
    owner = whole._groups("subject")
    if demos is not None:
        wanted = [i for i, one in enumerate(demos) if needs_clusters(kind, [one])]
    elif kind == "auto" and whole._weighted:
        distinct = pd.Series(whole._episodes()[1].weights).groupby(owner).nunique()
        wanted = np.flatnonzero(distinct > 1).tolist()
    else:
        wanted = list(range(owner.max() + 1)) if kind == "cluster" else []
    if not wanted:
        return {}
    weighted, plain = (spec.units.counts("episode", weighted=x) for x in (True, False))
    episodes, found = pd.Series(owner).groupby(owner).indices, {}
    for i in wanted:
        at = episodes[i]
        unit = np.arange(len(at)) if demos is None else demos[i]._groups(None)
        sums = sparse.csr_array((np.ones(len(at)), (unit, np.arange(len(at)))))
        counts, sizes = sums @ weighted[at], sums @ plain[at].sum(1)
        counts *= sizes.sum() / counts.sum()
        found[i] = Clusters(counts, counts.sum(1) / sizes)
    return found
