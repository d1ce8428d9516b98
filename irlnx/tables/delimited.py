"""Text files of cells split by a delimiter: finding the header, and checking the rows below it."""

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
"""Lines that may stand above the header."""

_DELIMITERS = ",;\t| "

_ENCODINGS = ["utf_16", "utf_8", "cp1252"]
"""In order of preference. Nearly any bytes are valid Windows-1252, so it comes last."""

_SHORT = 8
_WORD = re.compile(r"(?!inf|nan|true|false)[a-z]", re.IGNORECASE)
_ADVICE = "Quote cells that hold the delimiter, and close every quote."


class _Header(NamedTuple):
    skipped: int
    delimiter: str
    names: list[str]


def read(raw: bytes, path: Path, columns: Sequence[str], optional: Sequence[str] | None) -> Table:
    """The file's cells as text. Of columns that will not be asked for, only the names are kept."""
    text = _as_utf8(raw, path)
    head = [line.decode() for line in itertools.islice(io.BytesIO(text), 2 * HEADER_SEARCH)]
    header = _find_header(head, columns, path)
    start, names = len("".join(head[: header.skipped]).encode()), header.names
    lines = head[header.skipped : header.skipped + HEADER_SEARCH]
    sample = _first_rows(lines, header.delimiter, HEADER_SEARCH)[1:]
    if _has_row_names(sample, lines, header):
        names = ["", *names]
    keys, needed = list(map(column_key, names)), set(map(column_key, columns))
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
        line = frame.index[too_long.argmax()]
        raise InputError(f"{path}: line {line} has more cells than the header. {_more(header)}")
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
    """Return the file in UTF-8, with Unix line ends."""
    # A table is not prose, so no reading is ruled out, or ranked, by how much it looks like prose.
    readings = charset_normalizer.from_bytes(
        raw, cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False
    )
    reading = min(readings, key=lambda x: _ENCODINGS.index(x.encoding), default=None)
    if reading is None or "\0" in str(reading):
        cause = (
            "is in none of UTF-8, UTF-16 and Windows-1252" if reading is None else "has NUL bytes"
        )
        raise InputError(
            f"{path} {cause}, so it is no text that irlnx reads. Save it as CSV in UTF-8."
        )
    return reading.output().replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _first_rows(lines: list[str], delimiter: str, count: int) -> list[list[str]]:
    """Split the first rows that are not blank. A cell too long for `csv` ends them early."""
    if delimiter == " ":
        lines = [line.rstrip(" \n") + "\n" for line in lines]
    reader, rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), []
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
    """The first line that names the most columns. Spaces split a title too, so they come last."""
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
        found, spaces = len(wanted & set(map(column_key, header.names))), header.delimiter == " "
        if spaces and found < len(wanted) - (len(wanted) > 2):
            return 0, False, 0
        return found, not spaces and len(header.names) > 1, -len(header.names) * spaces

    return max(candidates, key=merit)


def _has_row_names(rows: list[list[str]], lines: list[str], header: _Header) -> bool:
    """Whether rows begin with a name that has no header cell, as R's write.table has them."""
    if not rows or not all(len(row) == len(header.names) + 1 and row[-1] for row in rows):
        return False
    names = [row[0] for row in rows]
    quoted = sum(line.lstrip().startswith('"') for line in lines[1:]) >= len(rows)
    quoted &= len(set(names)) == len(names)
    # Decimal commas give a comma's rows one cell too many as well.
    counted = header.delimiter in " \t" and names == [str(i + 1) for i in range(len(names))]
    return counted or (quoted and (header.delimiter != "," or all(map(str.isdigit, names))))


def _more(header: _Header) -> str:
    return f"{_ADVICE} If the first is a row name, give it a header cell."


def _dtypes(rows: list[list[str]], header: _Header, width: int, used: set[int]) -> list[Any]:
    """The quickest way to read each column as text, and a spare one for a trailing delimiter.

    An unused cell keeps one byte. Short cells, such as labels, make few categories. For long ones
    it is None, since pandas is quickest left to itself, and the word at their head keeps them text.
    """
    long = {i for row in rows for i, cell in enumerate(row) if len(cell) > _SHORT}
    words = {i for i, name in enumerate(header.names) if _WORD.match(name)}
    kinds = {i: "category" if i not in long else None if i in words else str for i in used}
    return [kinds.get(i, "S1") for i in range(width + 1)]


def _parse(body: io.BytesIO, header: _Header, dtypes: list[Any], path: Path) -> pd.DataFrame:
    """The header and the rows."""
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
            cause = f"line {int(line[1]) + header.skipped} has more cells than the header"
            raise InputError(f"{path}: {cause}. {_more(header)}") from None
        cause = re.sub(r"row (\d+)", lambda m: f"line {int(m[1]) + 1 + header.skipped}", str(error))
        raise InputError(f"{path}: {cause.strip()}. {_ADVICE}") from None


def _is_blank(first_bytes: pd.Series) -> np.ndarray:
    return np.asarray(first_bytes, "S1").view(np.uint8) <= ord(" ")
