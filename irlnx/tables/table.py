"""A user's table, with checked access to its columns and messages that name the row at fault."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from irlnx.errors import InputError, choices
from irlnx.tables import numerals
from irlnx.tables.labels import coded, spelling, texts_of

MISSING = frozenset([
    "NA", "N/A", "n/a", "<NA>", "NaN", "nan", ".", "None", "null", "NULL", "undefined",
    "#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!",
])  # fmt: skip
"""The markers of a missing value in R, pandas, Stata, PsychoPy, SQL, jsPsych and spreadsheets."""

YES = ("1", "true", "t", "yes", "y")
"""The words, in lower case, that mean true in a yes-or-no column."""

NO = ("0", "false", "f", "no", "n")
"""The words, in lower case, that mean false in a yes-or-no column."""


class NoColumnError(InputError):
    """The error for a table that lacks the `column` that was asked for."""

    column: str


def column_key(name: Any) -> str:
    """Return the normalised form of a column's `name`, by which column names are matched.

    It is in lower case, with an underscore for each run of spaces, hyphens and underscores. Quotes
    and a byte-order mark are stripped, since a header may keep them where files were joined.
    """
    return re.sub(r"[\s_-]+", "_", str(name).strip().strip('\N{BYTE ORDER MARK}"').lower())


@dataclasses.dataclass(frozen=True)
class Table:
    """A user's table, which knows the file and line of each row so that errors can name them.

    Columns are looked up by name, whatever their case and separators. The cells of a text file stay
    text until they are asked for as numbers.

    Attributes:
        frame: The cells. Its index has the line number or label by which a message names each row.
        origin: The table's name in messages, such as its path.
        unit: What messages call a row: `"line"` for a text file, and otherwise `"row"`.
        delimiter: The character that separated the cells of a text file.
        sample: By column name, the cells of a text file's first rows, even in columns not read.
        codes: By `column_key`, the numbers of a Stata column in which only some values have labels.
    """

    frame: pd.DataFrame
    origin: str
    unit: str = "row"
    delimiter: str = ","
    sample: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    codes: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    _empty: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """By `column_key`, a cached mask of the column's empty cells."""
    _whole: "Table | None" = None
    """The table that this one is a subset of, whose other rows may show the decimal mark."""

    def __len__(self) -> int:
        """Return the number of rows."""
        return len(self.frame)

    def __contains__(self, column: str) -> bool:
        """Return whether a column has this name, whatever its case and separators."""
        return column_key(column) in self._positions

    @functools.cached_property
    def _positions(self) -> dict[str, list[int]]:
        """The positions of the columns, by normalised name. A name that is repeated has several."""
        positions: dict[str, list[int]] = {}
        for i, name in enumerate(self.frame.columns):
            positions.setdefault(column_key(name), []).append(i)
        return positions

    def place(self, row: Any) -> str:
        """Return where the row at position `row` came from, such as `choices.csv, line 12`."""
        (label,) = self.frame.index[[int(row)]].tolist()
        return f"{self.origin}, {self.unit} {label}"

    def other_columns(self, *known: str) -> list[str]:
        """Return the names of all the table's columns, except the columns named in `known`."""
        skip = set(map(column_key, known))
        return [str(name) for name in self.frame.columns if column_key(name) not in skip]

    def only(self, rows: np.ndarray) -> "Table":
        """Return a table of the `rows`, given as positions or a mask, with their line numbers."""
        return dataclasses.replace(
            self,
            frame=self.frame.iloc[rows],
            codes={key: values[rows] for key, values in self.codes.items()},
            _empty={},
            _whole=self if self._whole is None else self._whole,
        )

    def cells(self, column: str, optional: bool = False) -> pd.Series:
        """Return the cells of the column with this name, as they were read.

        Raise InputError if the name matches no column or several, or if a cell is empty and
        `optional` is false.
        """
        matches = self._positions.get(column_key(column), [])
        if not matches:
            error = NoColumnError(
                f"{self.origin} has no column {column!r}. {choices(column, self.frame.columns)}"
            )
            error.column = column
            raise error
        if len(matches) > 1:
            raise InputError(f"{self.origin} has {len(matches)} columns {column!r}; keep one.")
        if not optional and not self.filled(column).all():
            place = self.place(self.filled(column).argmin())
            raise InputError(f"{place}: {column!r} is empty. Fill it in or drop the row.")
        return self.frame.iloc[:, matches[0]]

    def check_single(self, column: str) -> None:
        """Raise InputError if the first cell of `column` is a list or a record, not one value.

        A `column` that is missing or repeated is refused too, unless the table has no rows.
        """
        if len(self) and not pd.api.types.is_hashable(self.cells(column, optional=True).iloc[0]):
            raise InputError(
                f"{self.place(0)}: {column!r} holds several values. Give each a column of its own."
            )

    def filled(self, column: str) -> np.ndarray:
        """Return a mask of the cells of `column` that are not empty. "NA" counts as filled."""
        if (key := column_key(column)) not in self._empty:
            self._empty[key] = is_empty(self.cells(column, optional=True))
        return ~self._empty[key]

    def stated(self, column: str, labels: Any = None) -> np.ndarray:
        """Return a mask of the cells of `column` that are neither empty nor a marker such as "NA".

        A marker of a missing value does count as a value if it is among the known `labels`.
        """
        cells = self.cells(column, optional=True)
        if pd.api.types.is_numeric_dtype(cells):
            return self.filled(column)
        codes, distinct = coded(cells)
        marks = MISSING - {spelling(x) for x in (() if labels is None else labels)}
        return self.filled(column) & ~texts_of(distinct).isin(marks)[codes]

    def absence(self, column: str, row: Any) -> str:
        """Return the start of an error message about the missing cell of `column` in `row`.

        It says where the cell is, and whether it is empty or holds a marker such as "NA".
        """
        if not self.filled(column)[row]:
            return f"{self.place(row)}: {column!r} is empty"
        mark = spelling(self.cells(column, optional=True).iloc[row])
        return f"{self.place(row)}: {column!r} is {mark!r}, which marks a missing value"

    def values(self, column: str) -> pd.Series:
        """Return `column` as numbers if every value in it is a number, and otherwise as text.

        Empty cells and markers such as "NA" become missing values. Whole numbers with none missing
        are integers. A column that already has a type, such as a DataFrame's dates or categories,
        is returned as it is.
        """
        cells = self._cells_of_numbers(column)
        is_text = isinstance(cells.dtype, pd.StringDtype) or (
            cells.dtype == object and all(map(pd.api.types.is_hashable, cells))
        )
        if self.unit == "row" and not is_text:
            return cells
        values = np.full(len(self), np.nan)
        stated = self.stated(column)
        try:
            values[stated] = self._numbers(column, np.flatnonzero(stated))
        except InputError:
            codes, distinct = coded(cells)
            texts = np.array(list(map(spelling, distinct)), object)[codes]
            return pd.Series(np.where(stated, texts, None), cells.index)
        whole = stated.all() and np.all((values % 1 == 0) & (abs(values) < 2**53))
        return pd.Series(values.astype(np.int64) if whole else values, cells.index)

    def typed(self) -> pd.DataFrame:
        """Return the table as a DataFrame, with columns of text as numbers where they can be.

        Markers such as "NA" become missing values. Columns that share a name are left out.
        """
        names = [x for x in self.frame.columns if len(self._positions[column_key(x)]) == 1]
        return pd.DataFrame({name: self.values(name).array for name in names})

    def numbers(self, column: str) -> np.ndarray:
        """Return `column` as an array of floats. Raise InputError if a cell is no finite number."""
        self.cells(column)  # It refuses an empty cell.
        return self._numbers(column, slice(None))

    def _cells_of_numbers(self, column: str) -> pd.Series:
        """Return the cells of `column` that are to be parsed when it is wanted as numbers.

        They are its ordinary cells, except in a Stata column where only some values have text
        labels. There they are the numeric codes behind the labels.
        """
        if column_key(column) in self.codes:
            return pd.Series(self.codes[column_key(column)], self.frame.index)
        return self.cells(column, optional=True)

    def _numbers(self, column: str, rows: np.ndarray | slice) -> np.ndarray:
        """Convert the non-empty cells of `column` at positions `rows` to an array of floats.

        Text may have a decimal point or a decimal comma. Raise InputError if a cell is no finite
        number, or is ambiguous as "1.200" may be.
        """
        codes, distinct = pd.factorize(self._cells_of_numbers(column).iloc[rows])
        cells = np.asarray(distinct)

        def describe(i: Any) -> str:
            """Return the place and the text of the first cell with the i-th distinct value."""
            row = np.arange(len(self))[rows][np.argmax(codes == i)]
            return f"{self.place(row)}: {column!r} is {str(cells[i]).strip()!r}"

        if cells.dtype.kind in "biuf":
            values = cells.astype(np.float64)
        else:
            # A column of a workbook may mix numbers with text. Only the text can be misread.
            exact = np.array([isinstance(cell, Number) for cell in cells], bool)
            texts = [str(x).strip().replace("\N{MINUS SIGN}", "-") for x in cells[~exact]]
            values = np.empty(len(cells))
            values[exact] = cells[exact]
            values[~exact] = numerals.parse(texts, self._decimal_mark(texts))
        bad = ~np.isfinite(values)
        if bad.any():
            first = bad.argmax()
            if numerals.is_ambiguous(str(cells[first]).strip()):
                raise InputError(
                    f"{describe(first)}, which may be a decimal or a thousand. Save the column "
                    "with no thousands separator, or with one more decimal place."
                )
            remedy = "Write a finite number, with no unit, and with the others' decimal mark."
            if ".dta" in self.origin.lower():
                remedy = (
                    "If that is a value's label, and the value is the number that you mean, pass "
                    "pandas.read_stata(path, convert_categoricals=False). If not, drop the row."
                )
            raise InputError(f"{describe(first)}. {remedy}")
        return values[codes]

    def _decimal_mark(self, texts: list[str]) -> str | None:
        """Return the decimal mark of a column with the cells `texts`: ".", ",", or None.

        If the column's own cells are ambiguous, the rest of the table and the delimiter decide.
        """
        if own := numerals.decimal_marks(texts):
            return own[0]
        if not any(map(numerals.is_ambiguous, texts)):
            return "."
        whole = self if self._whole is None else self._whole
        return numerals.assumed_mark(texts, whole._decimal_marks, self.delimiter)

    @functools.cached_property
    def _decimal_marks(self) -> list[str]:
        """The decimal marks, "." or ",", that unambiguous numbers anywhere in the table show.

        Columns of states are skipped, since a label such as "0,3" is no decimal.
        """
        texts: set[str] = set()
        for name, cells in [*self.sample.items(), *self.frame.items()]:
            if "state" not in column_key(name):
                texts.update(x.strip() for x in list(cells) if isinstance(x, str))
        return numerals.decimal_marks(filter(numerals.is_plain_decimal, texts))


def is_empty(cells: pd.Series) -> np.ndarray:
    """Return a mask of the `cells` that are NaN, None, or text with only white space."""
    if pd.api.types.is_numeric_dtype(cells) or cells.dtype.kind in "mM":
        return cells.isna().to_numpy()
    if isinstance(cells.dtype, pd.StringDtype):
        return (cells.isna() | (cells == "") | cells.str.isspace()).to_numpy(bool)
    codes, distinct = coded(cells)
    if isinstance(distinct.dtype, pd.StringDtype):
        return is_empty(pd.Series(distinct))[codes]
    texts = np.asarray(distinct, object)
    blank = np.array([isinstance(x, str) and not x.strip() for x in texts], bool)
    return (blank | pd.isna(texts))[codes]
