"""Matching a user's tables of subjects or trials to episodes, and building design matrices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from irlnx.errors import InputError, check_choice
from irlnx.likelihood.population.formulas import Design, Formula
from irlnx.tables.episodes import EpisodeLabels
from irlnx.tables.labels import coded, look_alikes, spelling
from irlnx.tables.reader import Source, read_table
from irlnx.tables.table import Table, column_key


class _Matched(NamedTuple):
    """A user's table of covariates, with its rows matched to the episodes.

    Rows and episodes are matched through a unit: a subject, or in a table of trials an episode.

    Attributes:
        table: The table.
        of_row: The index of each row's unit, or -1 if the data do not have that unit.
        of_episode: The index of each episode's unit.
        keyword: The argument that the table was passed as, `"subjects"` or `"trials"`.
    """

    table: Table
    of_row: np.ndarray
    of_episode: np.ndarray
    keyword: str

    def column(self, name: str) -> pd.Series:
        """Return the value of the covariate `name` for each episode, in the episodes' order.

        Raise InputError if a value is missing, differs between rows of one subject or trial, is a
        date or duration, or looks like a typing error.
        """
        table = self.table.only(self.of_row >= 0)
        unit = self.of_row[self.of_row >= 0]
        table.check_single(name)
        values = table.values(name)
        missing = (values.isna() | values.isin([np.inf, -np.inf])).to_numpy()
        if missing.any():
            raise InputError(
                f"{table.place(missing.argmax())}: the covariate {name!r} is missing. Fill it in, "
                "or drop those decisions from the data. If a level is called None or NA, rename it."
            )
        codes = pd.factorize(values)[0]
        first = np.unique(unit, return_index=True)[1]
        if (differs := codes != codes[first][unit]).any():
            row = differs.argmax()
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
    """Raise InputError if two levels of a text covariate differ only in case or spacing.

    Each would get its own coefficient. `values` is the column `name` of `table`.
    """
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
    episodes: EpisodeLabels,
    subjects: Source | None,
    trials: Source | None,
) -> dict[str, Design]:
    """Return the design matrix of each parameter's formula, with a row for each of `episodes`.

    Args:
        formulas: A formula by parameter's name, such as `{"k": "age + C(group)"}`, or None.
        episodes: The labels of the episodes, and of their subjects.
        subjects: A file or DataFrame of covariates with a row for each subject, or None.
        trials: Likewise with a row for each episode. A column in both is read from `subjects`.
    """
    if not formulas:
        return {}
    if not isinstance(formulas, Mapping) or not all(isinstance(x, str) for x in formulas.values()):
        raise InputError("covariates maps parameters to formulas, as in {'k': 'age + C(group)'}.")
    if subjects is None and trials is None:
        raise InputError("covariates= needs a table of their values, as subjects= or trials=.")
    parsed = {name: Formula.of(name, text) for name, text in formulas.items()}
    sources = []
    if subjects is not None:
        columns = [x for formula in parsed.values() for x in formula.columns]
        table = read_table(subjects, columns if trials is None else [])
        sources.append(_by_subject(table, episodes))
    if trials is not None:
        sources.append(_by_trial(read_table(trials, []), episodes))
    return {
        name: formula.design(pd.DataFrame({x: _column(x, sources) for x in formula.columns}))
        for name, formula in parsed.items()
    }


def patterns(matrices: list[np.ndarray], episodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the distinct combinations of covariates among a number of `episodes`.

    The design `matrices`, each with a row for every episode, are put side by side. Return the
    distinct rows of the result, and for each episode the index of its row. With no matrices there
    is one empty row.
    """
    rows = np.hstack([np.zeros((episodes, 0)), *matrices])
    if not rows.size:
        return rows[:1], np.zeros(episodes, int)
    distinct, pattern = np.unique(rows, axis=0, return_inverse=True)
    return distinct, pattern.ravel()


def _column(name: str, sources: list[_Matched]) -> pd.Series:
    """Return the covariate `name` for each episode, from the first of `sources` that has it.

    Raise InputError if none has it.
    """
    if not (having := [x for x in sources if name in x.table]):
        check_choice("covariate", name, [x for one in sources for x in one.table.other_columns()])
    return having[0].column(name)


def _keys(table: Table, wanted: list[str]) -> dict[str, pd.Series]:
    """Return the values of each of the `wanted` identifiers, such as "subject", that `table` has.

    Each is taken from the index level of that name, or failing that from the column.
    """
    index = table.frame.index
    levels = {column_key(x): pd.Series(index.get_level_values(x)) for x in index.names if x}
    columns = {x: table.cells(x) for x in wanted if x not in levels and x in table}
    return {x: levels[x] for x in wanted if x in levels} | columns


def _spelt(values: Any) -> np.ndarray:
    """Return labels as an array of their canonical spellings, so that 1 and "1" match."""
    codes, distinct = coded(values)
    return np.array([spelling(x) for x in distinct.tolist()], object)[codes]


def _by_subject(table: Table, episodes: EpisodeLabels) -> _Matched:
    """Match the rows of a table of subjects to the subjects of `episodes`.

    The subjects' labels are in the column or index named `subject`, or failing that in the only
    column or index that contains them all. Raise InputError if the episodes have no subjects, a
    subject has no row, or two columns could be the labels and disagree.
    """
    if episodes.subjects is None:
        raise InputError(
            "subjects= is for data that have subjects. Name that column with subject= where they "
            "are read, or pass the table as trials=."
        )
    keys = _keys(table, ["subject"])
    labels = pd.Index(_spelt(episodes.subjects))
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
    if len(lacking[best]):
        absent = labels[lacking[best][0]]
        raise InputError(f"{table.origin} has no row for the subject {absent!r}. {remedy}")
    if rivals := [x for x in found if not len(lacking[x]) and any(found[x] != found[best])]:
        raise InputError(
            f"{table.origin}: {best} and {rivals[0]} could both be the subjects. {remedy}"
        )
    return _Matched(table, found[best], episodes.owner, "subjects")


def _by_trial(table: Table, episodes: EpisodeLabels) -> _Matched:
    """Match the rows of a table of trials to `episodes`, by its `episode` and any `subject` label.

    Raise InputError if the table lacks one of those columns, or has no row for some episode.
    """
    own = episodes.frame()
    keys = _keys(table, list(own))
    if lacking := [key for key in own if key not in keys]:
        raise InputError(
            f"{table.origin} has no column {lacking[0]!r}. trials= needs a row for each episode, "
            "labelled as in demos.to_frame(), so rename your columns to 'subject' and 'episode'. "
            "After read_choices, pass its .table."
        )
    # Episodes of two sets of evidence may have one label, and then have one row.
    of_episode, labels = pd.MultiIndex.from_arrays([_spelt(own[key]) for key in own]).factorize()
    of_row = labels.get_indexer(pd.MultiIndex.from_arrays([_spelt(keys[key]) for key in own]))
    absent = ~np.isin(of_episode, of_row)
    if absent.any():
        episode = own.iloc[absent.argmax()].to_dict()
        raise InputError(f"{table.origin} has no row for {episode}. Add one.")
    return _Matched(table, of_row, of_episode, "trials")
