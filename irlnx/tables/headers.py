"""Removing extra header rows from a table, so that they are not read as data.

Qualtrics writes two more rows of headers under the column names. Files that were joined end to end
repeat their column names further down.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.tables.labels import texts_of
from irlnx.tables.table import Table, column_key

QUALTRICS_ID = "ResponseId"
"""A column of every export from Qualtrics. In the row of questions it holds "Response ID"."""


def without_qualtrics_rows(table: Table, columns: Sequence[str]) -> Table:
    """Return `table` without the rows of question texts and import ids that Qualtrics adds.

    Its CSV files have both rows under the header, and its workbooks only the first. `columns` are
    the columns that the caller needs, of which the first is searched for an import id.
    """
    extra = np.zeros(len(table), bool)
    names = columns or table.other_columns()
    if len(table) and names:
        extra = _starts_with(table.cells(names[0], optional=True), '{"ImportId"')
        extra[:-1] |= extra[1:].copy()
        if QUALTRICS_ID in table:
            extra |= _starts_with(table.cells(QUALTRICS_ID, optional=True), "Response ID")
    return table.only(~extra) if extra.any() else table


def _starts_with(cells: pd.Series, text: str) -> np.ndarray:
    """Return a mask of the `cells` that are strings and, once stripped, start with `text`."""
    if cells.dtype.kind != "O":
        return np.zeros(len(cells), bool)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        categories = cells.cat.categories
        return cells.isin(categories[texts_of(categories).str.startswith(text)]).to_numpy(copy=True)
    return np.array(texts_of(pd.Index(cells)).str.startswith(text), bool)


def without_repeats(table: Table, columns: Sequence[str]) -> Table:
    """Return `table` without rows that repeat its header, as files joined end to end have.

    Such rows are looked for in `columns`. Raise InputError if one has the names in another order.
    """
    names = set(map(column_key, table.frame.columns))
    repeats = np.ones(len(table), bool)
    cells = [table.cells(name, optional=True) for name in columns]
    if any(map(pd.api.types.is_numeric_dtype, cells)):
        return table
    # Other columns may be called 1, 2 and 3, which data may hold too.
    words = {x for x in names if not x.isdigit()} | set(map(column_key, columns))
    for column in cells:
        codes, distinct = pd.factorize(column[repeats], use_na_sentinel=False)
        repeats[repeats] = np.array([column_key(x) in words for x in distinct], bool)[codes]
    for row in np.flatnonzero(repeats):
        texts = [x for x in table.frame.iloc[row].items() if isinstance(x[1], str)]
        own, found = ([column_key(x) for x in side] for side in zip(*texts, strict=True))
        repeats[row] = own == found
        if own != found and len(names.intersection(found)) == len(found):
            raise InputError(
                f"{table.place(row)} is a header with its columns in another order. Give the "
                "joined files one order, or join them with pandas.concat."
            )
    return table.only(~repeats) if repeats.any() else table
