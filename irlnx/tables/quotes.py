"""Quoted cells that span several lines of a text file.

Such a cell is valid, and is common where a column holds a stimulus or a comment. But two stray
quotes also make one cell, of all the rows between them, and those rows must not be lost.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.tables.numerals import is_numeral
from irlnx.tables.table import MISSING


class _LongCell(NamedTuple):
    """A quoted cell that spans several lines: the `line` where it opens, from 0, and its `text`."""

    line: int
    text: str


class Column(NamedTuple):
    """A summary of a column's values, by which a line can be recognised as a row of the table.

    Attributes:
        cells: The distinct values, stripped, without empty cells and markers of missing values.
        numeric: Whether most of those values are numbers.
    """

    cells: set[str]
    numeric: bool

    @classmethod
    def of(cls, cells: pd.Series) -> "Column":
        """Summarise text `cells` by their distinct values, and whether most are numbers."""
        distinct = {x.strip() for x in cells.unique()} - MISSING - {""}
        return cls(distinct, 2 * sum(map(is_numeral, distinct)) > len(distinct))


def first_lines(
    body: str, delimiter: str, width: int, columns: Mapping[int, Column], origin: str, above: int
) -> np.ndarray:
    """Return the line, counted from 0, on which each row of a delimited text file starts.

    Rows and lines differ where a quoted cell has a line break in it.

    Args:
        body: The file's text, from the header down.
        delimiter: The character that separates cells.
        width: The number of cells in a row.
        columns: By position, summaries of the columns by which a row can be recognised.
        origin: The file's name, for messages.
        above: The number of lines above the header, for messages.

    Raises:
        InputError: A quoted cell holds lines that look like rows, so its quotes are probably stray.
    """
    lines = body.removesuffix("\n").split("\n")
    starts_row = np.ones(len(lines), bool)
    for cell in _long_cells(body, delimiter):
        last = cell.line + cell.text.count("\n")
        starts_row[cell.line + 1 : last + 1] = False
        # A cell that has swallowed rows holds their delimiters, and no program has doubled a quote
        # in it. The line on which it opens is a row, and so is a later one.
        if cell.text.count(delimiter) < max([1, *columns]) or '""' in cell.text:
            continue
        span = lines[cell.line : last + 1]
        rows = [_is_row(line.split(delimiter), width, columns) for line in span]
        if rows[0] and any(rows[1:]):
            raise InputError(
                f"{origin}: a quote opens on line {above + cell.line + 1} and closes on line "
                f"{above + last + 1}, which makes one cell of lines that look like rows. Remove "
                "the two quotes. If they are one cell, pass a DataFrame from pandas.read_csv."
            )
    return np.flatnonzero(starts_row)


def _long_cells(body: str, delimiter: str) -> Iterator[_LongCell]:
    """Yield each quoted cell in the delimited text `body` that has a line break in it."""
    spaces = "" if delimiter == "\t" else " *+"
    quoted = re.compile(rf'(?<![^\n{re.escape(delimiter)}]){spaces}"((?:[^"]++|"")*+)"')
    line, counted_to = 0, 0
    for cell in quoted.finditer(body):
        if "\n" in cell[1]:
            line += body.count("\n", counted_to, cell.start())
            counted_to = cell.start()
            yield _LongCell(line, cell[1])


def _is_row(cells: list[str], width: int, columns: Mapping[int, Column]) -> bool:
    """Return whether `cells`, one line split at the delimiter, look like a row of the table.

    `columns` summarises, by position, what some columns hold in other rows. A line is a row if it
    has no text where numbers belong, and either has a familiar value or has exactly `width` cells.
    """
    if len(cells) <= max(columns, default=0):
        return False
    familiar = False
    for i, column in columns.items():
        cell = cells[i].strip('" ')
        if column.numeric and cell and cell not in MISSING and not is_numeral(cell):
            return False
        familiar |= cell in column.cells or (column.numeric and is_numeral(cell))
    return familiar or len(cells) == width
