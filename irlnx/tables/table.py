"""A user's table, whose rows remember where they came from."""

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

MISSING = frozenset(
    [
        *("NA", "N/A", "n/a", "<NA>", "NaN", "nan", ".", "None", "null", "NULL", "undefined"),
        *("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"),
    ]
)
"""What R, pandas, Stata, PsychoPy, databases, jsPsych and spreadsheets write for no value."""

YES, NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")


def column_key(name: Any) -> str:
    """Column names match whatever their case, and with spaces or hyphens for underscores.

    Where files were joined end to end, a later header may keep its byte-order mark and its quotes.
    """
    return re.sub(r"[\s_-]+", "_", str(name).strip().strip('\N{BYTE ORDER MARK}"').lower())


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows that remember where they came from. A file's cells are text until they are asked for.

    Attributes:
        frame: The cells. Its index has the label by which a message names each row.
        origin: How a message names the table.
        unit: `"line"` for a text file, and otherwise `"row"`.
        delimiter: What split the cells of a text file.
        sample: By column, the cells of a text file's first rows, also in those that were not read.
        codes: By `column_key`, the numbers behind a column in which only some of them have a label.
    """

    frame: pd.DataFrame
    origin: str
    unit: str = "row"
    delimiter: str = ","
    sample: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    codes: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    _empty: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    _whole: "Table | None" = None

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, column: str) -> bool:
        return column_key(column) in self._positions

    @functools.cached_property
    def _positions(self) -> dict[str, list[int]]:
        """Where the columns of each `column_key` are."""
        positions: dict[str, list[int]] = {}
        for i, name in enumerate(self.frame.columns):
            positions.setdefault(column_key(name), []).append(i)
        return positions

    def place(self, row: Any) -> str:
        """Such as `choices.csv, line 12`."""
        (label,) = self.frame.index[[int(row)]].tolist()
        return f"{self.origin}, {self.unit} {label}"

    def other_columns(self, *known: str) -> list[str]:
        """The names of all columns but `known`."""
        skip = set(map(column_key, known))
        return [str(name) for name in self.frame.columns if column_key(name) not in skip]

    def only(self, rows: np.ndarray) -> "Table":
        """These rows, given by position or by a mask."""
        return dataclasses.replace(
            self,
            frame=self.frame.iloc[rows],
            codes={key: values[rows] for key, values in self.codes.items()},
            _empty={},
            _whole=self if self._whole is None else self._whole,
        )

    def cells(self, column: str, optional: bool = False) -> pd.Series:
        """Return the cells of the column with this name, as they were read.

        A name that matches no column, or several, is refused. So is an empty cell, unless
        `optional` is true.
        """
        matches = self._positions.get(column_key(column), [])
        if not matches:
            raise InputError(
                f"{self.origin} has no column {column!r}. {choices(column, self.frame.columns)}"
            )
        if len(matches) > 1:
            raise InputError(f"{self.origin} has {len(matches)} columns {column!r}; keep one.")
        if not optional and not self.filled(column).all():
            place = self.place(self.filled(column).argmin())
            raise InputError(f"{place}: {column!r} is empty. Fill it in or drop the row.")
        return self.frame.iloc[:, matches[0]]

    def check_single(self, column: str) -> None:
        """Refuse a column whose cells are lists or records."""
        if len(self) and not pd.api.types.is_hashable(self.cells(column, optional=True).iloc[0]):
            raise InputError(
                f"{self.place(0)}: {column!r} holds several values. Give each a column of its own."
            )

    def filled(self, column: str) -> np.ndarray:
        """Which of a column's cells are not empty."""
        if (key := column_key(column)) not in self._empty:
            self._empty[key] = is_empty(self.cells(column, optional=True))
        return ~self._empty[key]

    def stated(self, column: str, labels: Any = None) -> np.ndarray:
        """Which of a column's cells have a value.

        A mark such as NA means that there is none, unless it is among `labels`.
        """
        cells = self.cells(column, optional=True)
        if pd.api.types.is_numeric_dtype(cells):
            return self.filled(column)
        codes, distinct = coded(cells)
        marks = MISSING - {spelling(x) for x in (() if labels is None else labels)}
        return self.filled(column) & ~texts_of(distinct).isin(marks)[codes]

    def absence(self, column: str, row: Any) -> str:
        """Begin a message about a cell that is not `stated`."""
        if not self.filled(column)[row]:
            return f"{self.place(row)}: {column!r} is empty"
        mark = spelling(self.cells(column, optional=True).iloc[row])
        return f"{self.place(row)}: {column!r} is {mark!r}, which marks a missing value"

    def values(self, column: str) -> pd.Series:
        """A column as numbers if all that it states are, and else as it is. The rest is NaN."""
        cells = self._cells_of_numbers(column)
        is_text = isinstance(cells.dtype, pd.StringDtype) or (
            cells.dtype == object and all(map(pd.api.types.is_hashable, cells))
        )
        if self.unit == "row" and not is_text:
            return cells
        values, stated = np.full(len(self), np.nan), self.stated(column)
        try:
            values[stated] = self._numbers(column, np.flatnonzero(stated))
        except InputError:
            codes, distinct = coded(cells)
            texts = np.array(list(map(spelling, distinct)), object)[codes]
            return pd.Series(np.where(stated, texts, None), cells.index)
        whole = stated.all() and np.all((values % 1 == 0) & (abs(values) < 2**53))
        return pd.Series(values.astype(np.int64) if whole else values, cells.index)

    def typed(self) -> pd.DataFrame:
        """The `values` of every column that has a name of its own."""
        names = [x for x in self.frame.columns if len(self._positions[column_key(x)]) == 1]
        return pd.DataFrame({name: self.values(name).array for name in names})

    def numbers(self, column: str) -> np.ndarray:
        """A column of finite numbers."""
        self.cells(column)  # It refuses an empty cell.
        return self._numbers(column, slice(None))

    def _cells_of_numbers(self, column: str) -> pd.Series:
        """A column, with any labels that only some of its numbers have taken off."""
        if column_key(column) in self.codes:
            return pd.Series(self.codes[column_key(column)], self.frame.index)
        return self.cells(column, optional=True)

    def _numbers(self, column: str, rows: np.ndarray | slice) -> np.ndarray:
        """Read these rows of a column, which are not empty, as finite numbers."""
        codes, distinct = pd.factorize(self._cells_of_numbers(column).iloc[rows])
        cells = np.asarray(distinct)

        def describe(i: Any) -> str:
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
        """Return the decimal mark of a column that has these cells, or None if nothing shows it."""
        if own := numerals.decimal_marks(texts):
            return own[0]
        if not any(map(numerals.is_ambiguous, texts)):
            return "."
        whole = self if self._whole is None else self._whole
        return numerals.assumed_mark(texts, whole._decimal_marks, self.delimiter)

    @functools.cached_property
    def _decimal_marks(self) -> list[str]:
        """The marks of the decimals anywhere in the table. A state such as "0,3" is no decimal."""
        texts: set[str] = set()
        for name, cells in [*self.sample.items(), *self.frame.items()]:
            if "state" not in column_key(name):
                texts.update(x.strip() for x in list(cells) if isinstance(x, str))
        return numerals.decimal_marks(filter(numerals.is_plain_decimal, texts))


def is_empty(cells: pd.Series) -> np.ndarray:
    """Which cells are missing, or hold only spaces."""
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
