"""The fits of one model to each of many subjects or data sets."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from irlnx.errors import choices
from irlnx.fitting.inference.diagnosis import Estimate
from irlnx.fitting.results.fit import FitResult
from irlnx.fitting.results.notes import notes_on
from irlnx.fitting.specification import Specification
from irlnx.model import Demonstrations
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
        return FitResult(spec, self._estimates[i])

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

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table.to_html(max_rows=20)
