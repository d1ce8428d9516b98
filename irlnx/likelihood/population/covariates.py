"""From tables of subjects or trials to a row of covariates for each episode."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from irlnx.data import Demonstrations
from irlnx.errors import InputError, check_choice
from irlnx.likelihood.population.formulas import Design, Formula
from irlnx.tables.labels import coded, look_alikes, spelling
from irlnx.tables.reader import Source, read_table
from irlnx.tables.table import Table, column_key


class _Matched(NamedTuple):
    """A user's table, the subject or episode of each row (-1 if none), and that of each episode."""

    table: Table
    of_row: np.ndarray
    of_episode: np.ndarray
    keyword: str

    def column(self, name: str) -> pd.Series:
        """A column's value for each episode."""
        table, unit = self.table.only(self.of_row >= 0), self.of_row[self.of_row >= 0]
        table.check_single(name)
        values = table.values(name)
        missing = (values.isna() | values.isin([np.inf, -np.inf])).to_numpy()
        if missing.any():
            raise InputError(
                f"{table.place(missing.argmax())}: the covariate {name!r} is missing. Fill it in, "
                "or drop those decisions from the data. If a level is called None or NA, rename it."
            )
        codes, first = pd.factorize(values)[0], np.unique(unit, return_index=True)[1]
        for row in np.flatnonzero(codes != codes[first][unit]):
            remedy = "Pass it as trials=." if self.keyword == "subjects" else "Keep one value."
            raise InputError(
                f"{table.place(row)}: {name!r} differs from that in {table.place(first[unit[row]])}"
                f", for one of the {self.keyword}. {remedy}"
            )
        if values.dtype.kind in "mM":
            raise InputError(f"The covariate {name!r} holds times. Turn it into a number of days.")
        if not pd.api.types.is_numeric_dtype(values) and values.dtype != "category":
            is_text = pd.to_numeric(values.str.replace(",", "."), errors="coerce").isna()
            if is_text.mean() < 0.5:
                table.numbers(name)  # It names the cell that spoils a column of numbers.
            _check_levels(table, name, values)
        values = values.iloc[first[self.of_episode]].reset_index(drop=True)
        return values.cat.remove_unused_categories() if values.dtype == "category" else values


def _check_levels(table: Table, name: str, values: pd.Series) -> None:
    """Refuse levels that differ only in case or spacing: each would get its own coefficient."""
    firsts = np.flatnonzero(~values.duplicated())
    if pair := look_alikes(values.iloc[firsts]):
        other, row = firsts[list(pair)]
        raise InputError(
            f"{table.place(row)}: {name!r} is {values.iloc[row]!r}, and elsewhere "
            f"{values.iloc[other]!r}. Spell them alike. If they are two levels, rename one, or "
            "give the column the dtype 'category'."
        )


def designs(
    formulas: Mapping[str, str] | None,
    demos: Demonstrations,
    subjects: Source | None,
    trials: Source | None,
) -> dict[str, Design]:
    """The design of each parameter's formula. A column is looked for in `subjects` first."""
    if not formulas:
        return {}
    if not isinstance(formulas, Mapping) or not all(isinstance(x, str) for x in formulas.values()):
        raise InputError("covariates maps parameters to formulas, as in {'k': 'age + C(group)'}.")
    if subjects is None and trials is None:
        raise InputError("covariates= needs a table of their values, as subjects= or trials=.")
    parsed = {name: Formula.of(name, text) for name, text in formulas.items()}
    columns = [x for formula in parsed.values() for x in formula.columns] * (trials is None)
    sources = [] if subjects is None else [_by_subject(read_table(subjects, columns), demos)]
    sources += [] if trials is None else [_by_trial(read_table(trials, []), demos)]
    return {
        name: formula.design(pd.DataFrame({x: _column(x, sources) for x in formula.columns}))
        for name, formula in parsed.items()
    }


def patterns(matrices: list[np.ndarray], episodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of these matrices side by side, and which of them each episode has."""
    rows = np.hstack([np.zeros((episodes, 0)), *matrices])
    if not rows.size:
        return rows[:1], np.zeros(episodes, int)
    distinct, pattern = np.unique(rows, axis=0, return_inverse=True)
    return distinct, pattern.ravel()


def _column(name: str, sources: list[_Matched]) -> pd.Series:
    if not (having := [x for x in sources if name in x.table]):
        check_choice("covariate", name, [x for one in sources for x in one.table.other_columns()])
    return having[0].column(name)


def _keys(table: Table, wanted: list[str]) -> dict[str, pd.Series]:
    """Those of the `wanted` keys that a table has, in its index or else as columns."""
    index = table.frame.index
    levels = {column_key(x): pd.Series(index.get_level_values(x)) for x in index.names if x}
    columns = {x: table.cells(x) for x in wanted if x not in levels and x in table}
    return {x: levels[x] for x in wanted if x in levels} | columns


def _spelt(values: Any) -> np.ndarray:
    codes, distinct = coded(values)
    return np.array([spelling(x) for x in distinct.tolist()], object)[codes]


def _by_subject(table: Table, demos: Demonstrations) -> _Matched:
    keys = _keys(table, ["subject"])
    owner, labels = demos._groups("subject"), pd.Index(_spelt(demos.subjects))
    guesses: dict[str, Any] = dict(keys)
    if not keys:
        index = table.frame.index
        guesses = {
            f"the column {name!r}": x
            for name, x in table.typed().items()
            if pd.api.types.is_hashable(x.iloc[0])
        }
        # Rows that pandas merely numbered are subjects only if there is one for each.
        numbered = index.dtype.kind == "i" and len(index) != len(labels)
        if table.unit == "row" and index.nlevels == 1 and (index.name or not numbered):
            guesses = ({} if index.name else guesses) | {"the index": index}
    found = {name: labels.get_indexer(_spelt(x)) for name, x in guesses.items()}
    lacking = {name: np.setdiff1d(np.arange(len(labels)), x) for name, x in found.items()}
    best = min(lacking, key=lambda name: len(lacking[name]))
    remedy = "Give subjects= a column, or an index, that is named 'subject' and has them all."
    for absent in labels[lacking[best]]:
        raise InputError(f"{table.origin} has no row for the subject {absent!r}. {remedy}")
    for other in (x for x in found if not len(lacking[x]) and any(found[x] != found[best])):
        raise InputError(f"{table.origin}: {best} and {other} could both be the subjects. {remedy}")
    return _Matched(table, found[best], owner, "subjects")


def _by_trial(table: Table, demos: Demonstrations) -> _Matched:
    own = demos._episodes()[1].frame()
    keys = _keys(table, list(own))
    for key in (key for key in own if key not in keys):
        raise InputError(
            f"{table.origin} has no column {key!r}. trials= needs a row for each episode, labelled "
            "as in demos.to_frame(). After read_choices, pass its .table."
        )
    labels = pd.MultiIndex.from_arrays([_spelt(own[key]) for key in own])
    of_row = labels.get_indexer(pd.MultiIndex.from_arrays([_spelt(keys[key]) for key in own]))
    for absent in np.setdiff1d(np.arange(len(own)), of_row):
        raise InputError(f"{table.origin} has no row for {own.iloc[absent].to_dict()}. Add one.")
    return _Matched(table, of_row, np.arange(len(own)), "trials")
