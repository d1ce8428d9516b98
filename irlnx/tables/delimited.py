"""Text files of cells split by a delimiter: finding the header, and checking the rows below it."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.tables.table import Table, column_key, is_empty

HEADER_SEARCH = 50
"""Lines that may stand above the header."""

_DELIMITERS = ",;\t| "
_ENCODINGS = ("utf-8", "cp1252", "utf-16le", "utf-16be")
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
    header = _find_header(text, columns, path)
    body, names = io.BytesIO(text), header.names
    start = sum(map(len, itertools.islice(body, header.skipped)))
    sample = [x.strip() for x in itertools.islice(body, 1, HEADER_SEARCH) if x.strip()]
    if _has_row_names(sample, header):
        names = ["", *names]
    wanted = set(map(column_key, names if optional is None else [*columns, *optional]))
    used = [i for i, name in enumerate(names) if name and column_key(name) in wanted]
    body.seek(start)
    frame = _parse(body, header, _dtypes(sample, header, len(names), used), path)
    lines = text.count(b"\n", start) + (not text.endswith(b"\n")) if b'"' in text else 0
    if len(frame) < lines:
        needed = set(map(column_key, columns))
        seen = {i: set(frame[i][1:]) for i in used if column_key(names[i]) in needed}
        frame.index = _first_lines(text[start:], header, seen, path)
    frame = frame.set_axis(frame.index + header.skipped + 1).iloc[1:]
    empty = {i: is_empty(frame[i]) if i in used else _is_blank(frame[i]) for i in frame}
    blank = np.logical_and.reduce(list(empty.values()))
    for line in frame.index[~empty[len(names)]]:
        raise InputError(f"{path}: line {line} has more cells than the header. {_more(header)}")
    for line in frame.index[empty[len(names) - 1] & ~blank] if header.delimiter == " " else ():
        raise InputError(
            f"{path}: line {line} has fewer cells than the header. Where spaces split the cells, "
            "write NA for an empty one."
        )
    named = [i for i, name in enumerate(names) if name]
    frame = frame[named].set_axis([names[i] for i in named], axis=1)
    known = {column_key(names[i]): empty[i][~blank] for i in used}
    return Table(
        frame[~blank] if blank.any() else frame, str(path), "line", header.delimiter, known
    )


def _as_utf8(raw: bytes, path: Path) -> bytes:
    """The file in UTF-8, with no byte-order marks and with Unix line ends."""
    from bs4 import UnicodeDammit

    found = UnicodeDammit(raw or b"\n", user_encodings=_ENCODINGS[:2])
    text = raw if found.original_encoding == "utf-8" else (found.unicode_markup or "").encode()
    if found.original_encoding not in _ENCODINGS or b"\0" in text:
        raise InputError(f"{path} is not text that irlnx can read. Save it as CSV in UTF-8.")
    text = text if text.isascii() else text.replace(codecs.BOM_UTF8, b"")
    text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text
    return text.removesuffix(b"\x1a")


def _split(line: bytes, delimiter: str) -> list[str]:
    text = line[:100_000].decode(errors="replace").rstrip(" \n")
    return [x.strip() for x in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]


def _find_header(text: bytes, columns: Sequence[str], path: Path) -> _Header:
    """The first line that names the most columns. Spaces split a title too, so they come last."""
    wanted = set(map(column_key, columns))
    candidates = [
        _Header(skipped, delimiter, _split(line, delimiter))
        for skipped, line in enumerate(itertools.islice(io.BytesIO(text), HEADER_SEARCH))
        if line.strip()
        for delimiter in _DELIMITERS
    ]
    if not candidates:
        raise InputError(f"{path} is empty. It needs a header with {', '.join(columns)}.")

    def merit(header: _Header) -> tuple[int, bool, int]:
        found, spaces = len(wanted & set(map(column_key, header.names))), header.delimiter == " "
        if spaces and found < len(wanted) - (len(wanted) > 2):
            return 0, False, 0
        return found, not spaces and len(header.names) > 1, -len(header.names) * spaces

    return max(candidates, key=merit)


def _has_row_names(lines: list[bytes], header: _Header) -> bool:
    """Whether rows begin with a name that has no header cell, as R's write.table has them."""
    rows = [_split(line, header.delimiter) for line in lines]
    if not rows or not all(len(row) == len(header.names) + 1 and row[-1] for row in rows):
        return False
    names = [row[0] for row in rows]
    quoted = all(line.startswith(b'"') for line in lines) and len(set(names)) == len(names)
    # Decimal commas give a comma's rows one cell too many as well.
    counted = header.delimiter in " \t" and names == [str(i + 1) for i in range(len(names))]
    return counted or (quoted and (header.delimiter != "," or all(map(str.isdigit, names))))


def _more(header: _Header) -> str:
    return f"{_ADVICE} If the first is a row name, give it a header cell."


def _dtypes(sample: list[bytes], header: _Header, width: int, used: list[int]) -> list[Any]:
    """The quickest way to read each column as text, and a spare one for a trailing delimiter.

    An unused cell keeps one byte. Short cells, such as labels, make few categories. For long ones
    it is None, since pandas is quickest left to itself, and the word at their head keeps them text.
    """
    rows = [_split(line, header.delimiter) for line in sample]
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


def _first_lines(body: bytes, header: _Header, seen: dict[int, set[str]], path: Path) -> np.ndarray:
    """The line on which each row starts, from the header's, where some cells span several.

    Two stray quotes make one cell of all between them, and its lines then look like rows: each has
    the header's width, or one has labels that other rows have, as `seen` gives them by column.
    """
    lines, (skipped, delimiter, names) = body.decode().removesuffix("\n").split("\n"), header
    rows, ends = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t"), [0]

    def look_like_rows(span: list[list[str]]) -> bool:
        long = (cells for cells in span[1:] if len(cells) > max(seen, default=0))
        known = any(cells[i].strip('" ') in labels for cells in long for i, labels in seen.items())
        return known or all(len(cells) == len(names) for cells in span)

    try:
        for _ in rows:
            span = lines[ends[-1] : rows.line_num]
            if len(span) > 1 and look_like_rows([x.split(delimiter) for x in span if x.strip()]):
                raise csv.Error
            ends.append(rows.line_num)
    except csv.Error:
        raise InputError(
            f"{path}: a quote opens on line {skipped + 1 + ends[-1]} and is not closed there, "
            "which makes one cell of the rows that follow. Remove it."
        ) from None
    return np.array(ends[:-1])
