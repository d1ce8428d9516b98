"""Reading a table from a DataFrame or a file. Every table that irlnx takes comes through here."""

import importlib
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from irlnx.errors import InputError
from irlnx.tables import delimited, headers, stata
from irlnx.tables.table import Table, column_key

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
"""A table as a user gives it: the path of a file, or a DataFrame."""


_USUAL_LEVELS = ("state", "action", "next_state")
"""The levels of a DataFrame's index that become columns, if the caller names no optional ones."""


_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
"""By file suffix, the module of the standard library that decompresses the file."""

_WORKBOOKS = {".xlsx": "openpyxl", ".xlsm": "openpyxl", ".xls": "xlrd", ".ods": "odfpy"}
"""By file suffix, the package that pandas needs to read such a workbook."""


def read_table(
    source: Source, columns: Sequence[str], optional: Sequence[str] | None = None
) -> Table:
    """Read a DataFrame or a file into a `Table`, dropping any extra rows of headers.

    A file may be delimited text, Parquet, Stata or a workbook, and may be compressed.

    Args:
        source: A DataFrame, or the path of a file.
        columns: The columns that the table must have. Their cells may still be empty.
        optional: All the other columns that the caller may ask for. By default any may be.

    Raises:
        InputError: The source cannot be read, lacks one of `columns`, or has no rows.
    """
    if isinstance(source, pd.DataFrame):
        table = _of_frame(source, [*columns, *(optional or _USUAL_LEVELS)], "The table")
    elif isinstance(source, str | os.PathLike):
        table = _read_file(Path(source), columns, optional)
    else:
        raise InputError(f"Expected a path or a DataFrame, not {type(source).__name__}.")
    for column in columns:
        table.check_single(column)
    table = headers.without_qualtrics_rows(table, columns)
    if len(table) and columns:
        table = headers.without_repeats(table, columns)
    if not len(table):
        raise InputError(f"{table.origin} has no rows; it needs at least one.")
    return table


def _of_frame(frame: pd.DataFrame, wanted: Sequence[str], origin: str) -> Table:
    """Wrap a DataFrame in a `Table`, which messages will call `origin`.

    A level of the index becomes a column if its name is in `wanted` and no column has that name.
    Columns backed by Arrow are converted to pandas' own dtypes.
    """
    missing = set(map(column_key, wanted)) - set(map(column_key, frame.columns))
    levels = [name for name in frame.index.names if column_key(name) in missing]
    frame = frame.assign(**{str(name): frame.index.get_level_values(name) for name in levels})
    if any(isinstance(dtype, pd.ArrowDtype) for dtype in frame.dtypes):
        columns = {i: _without_arrow(cells) for i, (_, cells) in enumerate(frame.items())}
        frame = pd.DataFrame(columns, frame.index).set_axis(frame.columns, axis=1)
    return Table(frame, origin)


def _without_arrow(cells: pd.Series) -> Any:
    """Return the array of `cells`, converted to one of pandas' own dtypes if Arrow backs it."""
    if not isinstance(cells.dtype, pd.ArrowDtype):
        return cells.array
    import pyarrow

    values = pyarrow.array(cells.array)
    return values.to_pandas(date_as_object=False, integer_object_nulls=True).array


def _read_file(path: Path, columns: Sequence[str], optional: Sequence[str] | None) -> Table:
    """Read the file at `path` into a `Table`, choosing a reader by its suffix and content.

    `columns` are the columns that the caller needs, by which the header is found. `optional` lists
    the others that it may ask for, or is None for all. Raise InputError if the file is missing or
    damaged, or needs a package that is not installed.
    """
    try:
        raw = path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    suffix = path.suffix.lower()
    package = "pyarrow"
    try:
        if suffix in _COMPRESSIONS:
            raw = importlib.import_module(_COMPRESSIONS[suffix]).decompress(raw)
            suffix = Path(path.stem).suffix.lower()
        if raw.startswith(b"PAR1"):
            frame = pd.read_parquet(io.BytesIO(raw))
            return _of_frame(frame, [*columns, *(optional or _USUAL_LEVELS)], str(path))
        if suffix == ".dta":
            return stata.read(raw, path)
        if package := _WORKBOOKS.get(suffix, ""):
            book = io.BytesIO(raw)
            sheets = pd.read_excel(book, None, header=None, dtype=object, na_filter=False)
            return _sheet(sheets, columns, path)
    except InputError:
        raise
    except ImportError:
        raise InputError(f"To read {path}, pip install {package}.") from None
    except (
        OSError,
        EOFError,
        ValueError,
        LookupError,
        lzma.LZMAError,
        zlib.error,
        zipfile.BadZipFile,
    ) as error:
        raise InputError(f"{path} is damaged ({error}); export it again.") from None
    if optional is not None:
        optional = [*optional, headers.QUALTRICS_ID]
    return delimited.read(raw, path, columns, optional)


def _sheet(sheets: dict[Any, pd.DataFrame], columns: Sequence[str], path: Path) -> Table:
    """Find the workbook's sheet and header row that name the most `columns`; return its rows.

    `sheets` has each sheet's raw cells, by name. Blank rows and unnamed columns are dropped. Raise
    InputError, naming `path`, if the workbook is empty or another sheet has all the columns too.
    """
    wanted = set(map(column_key, columns))
    found = {
        (name, row): len(wanted & set(map(column_key, cells)))
        for name, sheet in sheets.items()
        for row, *cells in sheet.head(delimited.HEADER_SEARCH).itertuples()
    }
    if not found:
        raise InputError(f"{path} is empty. It needs a header with {', '.join(columns)}.")
    name, row = max(found, key=found.__getitem__)
    for (other, _), count in found.items():
        if other != name and count == len(wanted):
            raise InputError(
                f"{path} has these columns in the sheets {name!r} and {other!r}. Keep one, or pass "
                f"pandas.read_excel(path, {name!r})."
            )
    frame = sheets[name].iloc[row + 1 :]
    frame = frame.set_axis(frame.index + 1).set_axis(sheets[name].iloc[row].tolist(), axis=1)
    frame = frame.loc[(frame != "").any(axis=1), frame.columns != ""]
    return Table(frame.infer_objects(), f"{path}, sheet {name!r}")
