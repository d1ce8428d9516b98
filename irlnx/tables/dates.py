"""Parsing a column of dates in whichever one format fits all of it. Ambiguous dates are refused."""

import re

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.tables.table import Table

_NUMERIC = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%y %m %d", "%d %m %y", "%m %d %y")
"""The formats of a day whose month is a number."""

_NAMED = ("%d {} %Y", "{} %d %Y", "%d {} %y", "%y {} %d", "{} %Y")
"""The formats of a day whose month is a name, with `{}` in the place of the month."""

_DAYS = (*_NUMERIC, *(x.format(month) for x in _NAMED for month in ("%b", "%B")), "%Y%m%d")
"""Every format of a day without a time."""

_FORMATS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M:%S %p")]
"""Every format of a date that is tried, once each separator has been replaced by a space."""


def read_dates(
    table: Table, column: str, date_format: str | None = None, remedy: str = ""
) -> pd.DatetimeIndex:
    """Parse a `column` of `table` as dates. Text with a time zone is converted to UTC.

    Args:
        table: The user's table.
        column: The column's name.
        date_format: A `strptime` format. By default, whichever common format fits every cell.
        remedy: A clause to end error messages with, which offers another way out than ISO dates.

    Raises:
        InputError: No format fits every cell, or two formats fit and give different dates.
    """
    cells = table.cells(column)
    if pd.api.types.is_datetime64_any_dtype(cells):
        return pd.DatetimeIndex(cells)
    texts = pd.Index(cells.astype(str)).str.strip()

    def read(texts: pd.Index, form: str) -> pd.DatetimeIndex:
        """Parse `texts` in the format `form`, with NaT for each one that does not fit."""
        try:
            return pd.to_datetime(
                texts, format=form, errors="coerce", utc=True, cache=False
            ).tz_localize(None)
        except ValueError as error:
            raise InputError(f"date_format is {form!r}: {error}. Write it as '%d/%m/%Y'.") from None

    if date_format is not None:
        readings = [read(texts, date_format)]
    elif not (iso := read(texts, "ISO8601")).hasnans and re.match(r"\d{4}-", texts[0]):
        return iso
    else:
        spaced = texts.str.replace(r"[-/.,\s]+", " ", regex=True)
        fitting = (form for form in _FORMATS if read(spaced[:2], form).notna().any())
        readings = [iso, *(read(spaced, form) for form in fitting)]
    whole = [dates for dates in readings if not dates.hasnans]
    if not whole:
        row = min(readings, key=lambda dates: dates.isna().sum()).isna().argmax()
        raise InputError(
            f"{table.place(row)}: cannot read {column!r} {texts[row]!r} as a date in the form of "
            f"the others. Write dates as 2024-12-31{remedy}."
        )
    for other in whole[1:]:
        if (other != whole[0]).any():
            row = np.argmax(other != whole[0])
            raise InputError(
                f"{table.place(row)}: the date {texts[row]!r} is ambiguous: it may be "
                f"{whole[0][row]:%d %B %Y} or {other[row]:%d %B %Y}. Write dates as 2024-12-31"
                f"{remedy}."
            )
    return whole[0]
