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
from irlnx.tables.numerals import is_number
from irlnx.tables.table import MISSING


class _LongCell(NamedTuple):
    """A cell of several lines: the line on which it opens, counted from 0, and its text."""

    line: int
    text: str


class Column(NamedTuple):
    """The distinct cells that a column is known to have, and whether they are mostly numbers."""

    cells: set[str]
    numeric: bool

    @classmethod
    def of(cls, cells: pd.Series) -> "Column":
        """Describe a column of text."""
        distinct = {x.strip() for x in cells.unique()} - MISSING - {""}
        return cls(distinct, 2 * sum(map(is_number, distinct)) > len(distinct))


def first_lines(
    body: str, delimiter: str, width: int, columns: Mapping[int, Column], origin: str, above: int
) -> np.ndarray:
    """Return the line on which each row starts, counted from 0, or refuse a stray quote.

    Args:
        body: The text, from the header down.
        delimiter: What splits its cells.
        width: How many cells a row has.
        columns: By position, those by which a row is recognised.
        origin: How a message names the file.
        above: How many lines stand above the header.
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
    spaces = "" if delimiter == "\t" else " *+"
    quoted = re.compile(rf'(?<![^\n{re.escape(delimiter)}]){spaces}"((?:[^"]++|"")*+)"')
    line, counted_to = 0, 0
    for cell in quoted.finditer(body):
        if "\n" in cell[1]:
            line += body.count("\n", counted_to, cell.start())
            counted_to = cell.start()
            yield _LongCell(line, cell[1])


def _is_row(cells: list[str], width: int, columns: Mapping[int, Column]) -> bool:
    """Say whether a line's cells could be a row, by what these columns hold elsewhere."""
    if len(cells) <= max(columns, default=0):
        return False
    familiar = False
    for i, column in columns.items():
        cell = cells[i].strip('" ')
        if column.numeric and cell and cell not in MISSING and not is_number(cell):
            return False
        familiar |= cell in column.cells or (column.numeric and is_number(cell))
    return familiar or len(cells) == width
