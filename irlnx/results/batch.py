"""The fits of one model to each of many subjects or data sets."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from irlnx.data import Demonstrations
from irlnx.errors import InputError, check_choice, choices
from irlnx.estimation import batches, intervals
from irlnx.estimation.diagnosis import Estimate
from irlnx.estimation.fitted import Fitted
from irlnx.likelihood.options import as_names
from irlnx.likelihood.specification import Specification
from irlnx.progress import Progress
from irlnx.results.notes import notes_on
from irlnx.results.pooled import PooledMaximum
from irlnx.results.result import FitResult
from irlnx.tables.labels import spelling


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitBatch(Mapping[Any, FitResult]):
    """What `fit_many` returns: each member's `FitResult` by name, and a `table` of them all."""

    _spec: Specification
    _names: pd.Index
    _estimates: Sequence[Estimate]
    _demos: Sequence[Demonstrations] | None

    def __len__(self) -> int:
        """Return how many subjects or data sets were fitted."""
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the names of the subjects or data sets."""
        return iter(self._names)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        """The index of each subject or data set, by its name as text, so that 1 and "1" match."""
        return {spelling(name): i for i, name in enumerate(self._names)}

    def __getitem__(self, name: Any) -> FitResult:
        """Return the fit to the subject or data set of this name, or raise KeyError."""
        if (i := self._places.get(spelling(name))) is None:
            raise KeyError(f"There is no fit for {name!r}. {choices(name, self._names)}")
        (whole,) = self._spec.conditions
        if self._demos:
            demos = self._demos[i]
        else:
            demos = whole.evidence[whole.evidence._groups("subject") == i]
        spec = dataclasses.replace(self._spec, conditions=(whole._replace(evidence=demos),))
        return FitResult(PooledMaximum(spec, self._estimates[i]))

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """A row for each subject or data set: its estimates, each `se(name)`, and how it went."""
        shown = self._spec.space.estimated
        found = self._estimates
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
        """Return `estimate`, `low`, `high`, `method` and `status` for each member and parameter.

        A member whose fit did not converge has NaN for both ends.

        Args:
            method: `"wald"` or `"profile"`. The default is that of `FitResult.intervals`. All
                profiles are found as one batch.
            level: The coverage.
            names: Some of the parameters; by default all.

        >>> fits = irlnx.fit_many(task.mdp, demos, model, agent)
        >>> fits.intervals("wald").shape
        (60, 5)
        """
        spec = self._spec
        found = self._estimates
        check_choice("method", method or "wald", ("wald", "profile"))
        if method == "wald" and spec.settings.covariance is None:
            raise InputError("These fits have no standard errors. Use 'profile'.")
        wanted = spec.row_positions(None if names is None else as_names(names, "names"))
        own: dict[int, intervals.Intervals] = {}
        with Progress() as report:
            for some in batches.members(spec, self._demos):
                pairs = zip(some.objectives, some.positions, strict=True)
                fits = [Fitted(objective, spec.settings, found[i]) for objective, i in pairs]
                each = intervals.find(fits, wanted, method, level, report)
                own.update(zip(some.positions.tolist(), each, strict=True))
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
