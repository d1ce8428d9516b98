"""Reading delimited text files, such as CSV: finding the header, and checking the rows below it."""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.tables import quotes
from irlnx.tables.table import Table, column_key, is_empty

HEADER_SEARCH = 50
"""How many lines at the top of a file are searched for its header."""

_DELIMITERS = ",;\t| "
"""The characters that may separate cells."""


_ENCODINGS = ["utf_16", "utf_8", "cp1252"]
"""The encodings tried, in order of preference. Nearly any bytes are valid cp1252, so it is last."""

_SHORT = 8
"""The most characters in a cell of a column that is read as categories."""

_WORD = re.compile(r"(?!inf|nan|true|false)[a-z]", re.IGNORECASE)
"""Matches the start of text that pandas cannot take for a number or a bool."""

_ADVICE = "Quote cells that hold the delimiter, and close every quote."
"""The remedy in messages about rows that cannot be split into cells."""


_TOO_MANY_CELLS = (
    f"has more cells than the header. {_ADVICE} If the first is a row name, give it a header cell."
)
"""The message about a row that is wider than the header, to follow its line number."""


class _Header(NamedTuple):
    """The header line of a delimited file.

    Attributes:
        skipped: The number of lines above it.
        delimiter: The character that separates its cells.
        names: Its cells, which are the names of the columns.
    """

    skipped: int
    delimiter: str
    names: list[str]


def read(raw: bytes, path: Path, columns: Sequence[str], optional: Sequence[str] | None) -> Table:
    """Parse the bytes of a delimited text file into a `Table` whose cells are text.

    The encoding, the delimiter and the header's line are detected. Blank rows are dropped.

    Args:
        raw: The file's content.
        path: The file's path, for messages.
        columns: The columns that the caller needs, by which the header is recognised.
        optional: The other columns that the caller may ask for, or None for all. The remaining
            columns keep their names, but their cells are not read.

    Raises:
        InputError: The file is empty or is not text, or a row does not fit the header.
    """
    text = _as_utf8(raw, path)
    head = [line.decode() for line in itertools.islice(io.BytesIO(text), 2 * HEADER_SEARCH)]
    header = _find_header(head, columns, path)
    start = len("".join(head[: header.skipped]).encode())
    names = header.names
    lines = head[header.skipped : header.skipped + HEADER_SEARCH]
    sample = _first_rows(lines, header.delimiter, HEADER_SEARCH)[1:]
    if _has_row_names(sample, lines, header):
        names = ["", *names]
    keys = list(map(column_key, names))
    needed = set(map(column_key, columns))
    wanted = set(keys) if optional is None else needed | set(map(column_key, optional))
    used = {i for i, key in enumerate(keys) if key and key in wanted}
    body = io.BytesIO(text)
    body.seek(start)
    frame = _parse(body, header, _dtypes(sample, header, len(names), used), path)
    if b'"' in text and len(frame) < text.count(b"\n", start) + (not text.endswith(b"\n")):
        # Of the columns that may never be asked for, only those of numbers say what a row is.
        known = {i: quotes.Column.of(frame[i][1:]) for i in used}
        known = {i: x for i, x in known.items() if keys[i] in needed or x.numeric}
        frame.index = quotes.first_lines(
            text[start:].decode(), header.delimiter, len(names), known, str(path), header.skipped
        )
    frame = frame.set_axis(frame.index + header.skipped + 1).iloc[1:]
    empty = {i: is_empty(frame[i]) if i in used else _is_blank(frame[i]) for i in frame}
    blank = np.logical_and.reduce(list(empty.values()))
    too_long, too_short = ~empty[len(names)], empty[len(names) - 1] & ~blank
    if too_long.any():
        raise InputError(f"{path}: line {frame.index[too_long.argmax()]} {_TOO_MANY_CELLS}")
    if header.delimiter == " " and too_short.any():
        raise InputError(
            f"{path}: line {frame.index[too_short.argmax()]} has fewer cells than the header. "
            "Where spaces split the cells, write NA for an empty one."
        )
    named = [i for i, name in enumerate(names) if name]
    frame = frame[named].set_axis([names[i] for i in named], axis=1)
    return Table(
        frame[~blank] if blank.any() else frame,
        str(path),
        unit="line",
        delimiter=header.delimiter,
        sample={x: [row[i] for row in sample if i < len(row)] for i, x in enumerate(names)},
        _empty={keys[i]: empty[i][~blank] for i in used},
    )


def _as_utf8(raw: bytes, path: Path) -> bytes:
    """Convert a text file's bytes from their detected encoding to UTF-8 with Unix line ends.

    Raise InputError, naming `path`, if they are not text in UTF-8, UTF-16 or Windows-1252.
    """
    # A table is not prose, so no reading is ruled out, or ranked, by how much it looks like prose.
    readings = charset_normalizer.from_bytes(
        raw, cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False
    )
    reading = min(readings, key=lambda x: _ENCODINGS.index(x.encoding), default=None)
    if reading is None or "\0" in str(reading):
        cause = "has NUL bytes"
        if reading is None:
            cause = "is in none of UTF-8, UTF-16 and Windows-1252"
        raise InputError(
            f"{path} {cause}, so it is no text that irlnx reads. Save it as CSV in UTF-8."
        )
    return reading.output().replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _first_rows(lines: list[str], delimiter: str, count: int) -> list[list[str]]:
    """Split `lines` at `delimiter`, and return up to `count` rows that are not blank.

    Each row is a list of stripped cells. A cell too long for the `csv` module ends the list early.
    """
    if delimiter == " ":
        lines = [line.rstrip(" \n") + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            if "".join(row).strip():
                rows.append([cell.strip() for cell in row])
            if len(rows) == count:
                break
    except csv.Error:
        pass
    return rows


def _find_header(lines: list[str], columns: Sequence[str], path: Path) -> _Header:
    """Find which of a file's first `lines` is its header, and which delimiter the file uses.

    The header is the first line that names the most of the wanted `columns`. A space is the
    delimiter of last resort, since it would split a title too. Raise InputError, naming `path`, if
    the lines are all blank.
    """
    wanted = set(map(column_key, columns))
    candidates = [
        _Header(skipped, delimiter, names)
        for skipped, line in enumerate(lines[:HEADER_SEARCH])
        for delimiter in _DELIMITERS
        if line.replace(delimiter, "").replace('"', "").strip()
        for names in _first_rows(lines[skipped:], delimiter, 1)
    ]
    if not candidates:
        raise InputError(f"{path} is empty. It needs a header with {', '.join(columns)}.")

    def merit(header: _Header) -> tuple[int, bool, int]:
        """Rank a candidate by the wanted columns that it names, and then by its delimiter."""
        found = len(wanted & set(map(column_key, header.names)))
        spaces = header.delimiter == " "
        if spaces and found < len(wanted) - (len(wanted) > 2):
            return 0, False, 0
        if spaces:
            return found, False, -len(header.names)
        return found, len(header.names) > 1, 0

    return max(candidates, key=merit)


def _has_row_names(rows: list[list[str]], lines: list[str], header: _Header) -> bool:
    """Return whether each row starts with a row name that has no cell in the header.

    R's `write.table` writes such files. `rows` are the first rows below `header`, split into cells,
    and `lines` is their raw text, from the header down.
    """
    if not rows or not all(len(row) == len(header.names) + 1 and row[-1] for row in rows):
        return False
    names = [row[0] for row in rows]
    quoted = sum(line.lstrip().startswith('"') for line in lines[1:]) >= len(rows)
    quoted &= len(set(names)) == len(names)
    # Decimal commas give a comma's rows one cell too many as well.
    counted = header.delimiter in " \t" and names == [str(i + 1) for i in range(len(names))]
    return counted or (quoted and (header.delimiter != "," or all(map(str.isdigit, names))))


def _dtypes(rows: list[list[str]], header: _Header, width: int, used: set[int]) -> list[Any]:
    """Return the dtype in which pandas reads each column as text fastest, for `width` + 1 columns.

    The extra column catches a trailing delimiter. A column whose position is not in `used` keeps
    one byte of each cell. A column whose sample `rows` are short, such as labels, is categorical.
    One with long cells gets None if its name in `header` is a word: pandas is fastest when it
    infers the type, and the name keeps the column text. Any other gets `str`.
    """
    long = {i for row in rows for i, cell in enumerate(row) if len(cell) > _SHORT}
    words = {i for i, name in enumerate(header.names) if _WORD.match(name)}
    kinds = {i: "category" if i not in long else None if i in words else str for i in used}
    return [kinds.get(i, "S1") for i in range(width + 1)]


def _parse(body: io.BytesIO, header: _Header, dtypes: list[Any], path: Path) -> pd.DataFrame:
    """Read `body`, a file's text from its header down, into a DataFrame with columns 0, 1, ....

    The header is the first row, and blank lines are kept. `dtypes` has each column's dtype, or None
    to infer it. An error of the parser becomes an InputError that names `path` and the line.
    """
    try:
        return pd.read_csv(
            body,
            sep=header.delimiter,
            header=None,
            names=range(len(dtypes)),
            dtype={i: dtype for i, dtype in enumerate(dtypes) if dtype},
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=header.delimiter != "\t",
            low_memory=all(dtypes),  # In pieces, each would be given a type of its own.
        )
    except pd.errors.ParserError as error:
        if line := re.search(r"in line (\d+)", str(error)):
            number = int(line[1]) + header.skipped
            raise InputError(f"{path}: line {number} {_TOO_MANY_CELLS}") from None
        cause = re.sub(r"row (\d+)", lambda m: f"line {int(m[1]) + 1 + header.skipped}", str(error))
        raise InputError(f"{path}: {cause.strip()}. {_ADVICE}") from None


def _is_blank(first_bytes: pd.Series) -> np.ndarray:
    """Return which cells are empty or start with white space, given only the first byte of each."""
    return np.asarray(first_bytes, "S1").view(np.uint8) <= ord(" ")
