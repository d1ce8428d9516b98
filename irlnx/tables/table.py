"""A user's table, whose rows remember where they came from."""

import dataclasses
import re
from typing import Any

import numpy as np
import pandas as pd

from irlnx.errors import InputError, choices
from irlnx.tables.labels import coded, spelling

_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
"""1.234 or 1,234: a decimal in one country and a thousand in another."""

_MISSING = {"NA", "N/A", "NaN", "nan", "."}

YES, NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")


def column_key(name: Any) -> str:
    """Column names match whatever their case, and with spaces or hyphens for underscores."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows that remember where they came from. A file's cells are text until they are asked for."""

    frame: pd.DataFrame
    origin: str
    unit: str = "row"
    delimiter: str = ","
    _empty: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, column: str) -> bool:
        return column_key(column) in map(column_key, self.frame.columns)

    def place(self, row: Any) -> str:
        """Such as `choices.csv, line 12`."""
        (label,) = self.frame.index[[int(row)]].tolist()
        return f"{self.origin}, {self.unit} {label}"

    def other_columns(self, *known: str) -> list[str]:
        """The names of all columns but `known`."""
        skip = set(map(column_key, known))
        return [str(name) for name in self.frame.columns if column_key(name) not in skip]

    def filled(self, column: str) -> np.ndarray:
        """Which of a column's cells are not empty."""
        if (key := column_key(column)) not in self._empty:
            self._empty[key] = is_empty(self.cells(column, optional=True))
        return ~self._empty[key]

    def stated(self, column: str, labels: Any = None) -> np.ndarray:
        """Which of a column's cells are neither empty nor, unless it is among `labels`, NA."""
        cells = self.cells(column, optional=True)
        if pd.api.types.is_numeric_dtype(cells):
            return self.filled(column)
        codes, distinct = coded(cells)
        absent = _MISSING - {spelling(x) for x in (() if labels is None else labels)}
        return self.filled(column) & ~np.isin(list(map(spelling, distinct)), list(absent))[codes]

    def values(self, column: str) -> pd.Series:
        """A column as numbers if all that it states are, and else as it is. The rest is NaN."""
        cells = self.cells(column, optional=True)
        is_text = isinstance(cells.dtype, pd.StringDtype) or (
            cells.dtype == object and all(map(pd.api.types.is_hashable, cells))
        )
        if self.unit == "row" and not is_text:
            return cells
        values, stated = np.full(len(self), np.nan), self.stated(column)
        try:
            values[stated] = self.only(stated).numbers(column)
        except InputError:
            codes, distinct = coded(cells)
            texts = np.array(list(map(spelling, distinct)), object)[codes]
            return pd.Series(np.where(stated, texts, None), cells.index)
        whole = stated.all() and np.all((values % 1 == 0) & (abs(values) < 2**53))
        return pd.Series(values.astype(np.int64) if whole else values, cells.index)

    def typed(self) -> pd.DataFrame:
        """The `values` of every column that has a name of its own."""
        keys = pd.Index(map(column_key, self.frame.columns))
        names = self.frame.columns[~keys.duplicated(keep=False)]
        return pd.DataFrame({name: self.values(name).array for name in names})

    def only(self, rows: np.ndarray) -> "Table":
        """These rows, given by position or by a mask."""
        return dataclasses.replace(self, frame=self.frame.iloc[rows], _empty={})

    def cells(self, column: str, optional: bool = False) -> pd.Series:
        """A column, none of whose cells may be empty unless they are `optional`."""
        matches = [
            i for i, name in enumerate(self.frame.columns) if column_key(name) == column_key(column)
        ]
        if not matches:
            raise InputError(
                f"{self.origin} has no column {column!r}. {choices(column, self.frame.columns)}"
            )
        if len(matches) > 1:
            raise InputError(f"{self.origin} has {len(matches)} columns {column!r}; keep one.")
        for row in () if optional else np.flatnonzero(~self.filled(column)):
            raise InputError(f"{self.place(row)}: {column!r} is empty. Fill it in or drop the row.")
        return self.frame.iloc[:, matches[0]]

    def numbers(self, column: str) -> np.ndarray:
        """A column of finite numbers."""
        codes, distinct = pd.factorize(self.cells(column))
        if pd.api.types.is_numeric_dtype(distinct) or np.asarray(distinct).dtype.kind in "biuf":
            values = np.asarray(distinct, np.float64)
        else:
            texts = [
                str(cell).strip().replace("\N{MINUS SIGN}", "-") for cell in np.asarray(distinct)
            ]
            mark = self._decimal_mark(column, texts, codes)
            values = np.array([_number(text, mark) for text in texts])
        bad = ~np.isfinite(values)[codes]
        if bad.any():
            row = bad.argmax()
            raise InputError(
                f"{self.place(row)}: {column!r} is {str(distinct[codes[row]])!r}. "
                "Write a finite number, with no unit or thousands separator."
            )
        return values[codes]

    def _decimal_mark(self, column: str, texts: list[str], codes: np.ndarray) -> str:
        """The mark that some cell shows to be decimal; else the usual one, if that is no guess."""
        marked = [i for i, text in enumerate(texts) if "." in text or "," in text]
        for i in marked:
            if not _GROUPED.fullmatch(texts[i]):
                return "," if texts[i].rfind(",") > texts[i].rfind(".") else "."
        usual = {",": ".", ";": ","}.get(self.delimiter, ".")
        for i in marked:
            if usual not in texts[i]:
                raise InputError(
                    f"{self.place(np.argmax(codes == i))}: {column!r} is {texts[i]!r}, which may "
                    "be a decimal or a thousand. Drop the separator, or add a decimal place."
                )
        return usual


def _number(text: str, mark: str) -> float:
    if ("." if mark == "," else ",") in text or "_" in text:
        return np.nan
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return np.nan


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
