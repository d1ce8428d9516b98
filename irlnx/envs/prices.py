"""Reading a table of prices. Nothing is guessed: a doubtful date or a gap is refused."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.tables.reader import Source, read_table
from irlnx.tables.table import Table

_NUMERIC = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%y %m %d", "%d %m %y", "%m %d %y")
_NAMED = ("%d {} %Y", "{} %d %Y", "%d {} %y", "%y {} %d", "{} %Y")
_DAYS = (*_NUMERIC, *(x.format(month) for x in _NAMED for month in ("%b", "%B")), "%Y%m%d")
_FORMATS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M:%S %p")]
"""Ways to write a date, once every separator is a space."""

_HOLIDAY = 5
"""Days from one price to the next over the longest usual closure: Thursday to Tuesday at Easter."""


def read_prices(
    source: Source,
    date: str,
    assets: Sequence[str] | None,
    date_format: str | None,
    max_gap: float | None,
) -> pd.DataFrame:
    """Positive prices with a column for each asset, by date from the earliest."""
    if isinstance(source, pd.DataFrame) and isinstance(source.index, pd.DatetimeIndex):
        source = source if date in source else source.rename_axis(date).reset_index()
    assets = [assets] if isinstance(assets, str) else list(assets or ())
    table = read_table(source, [date, *assets])
    assets = assets or table.other_columns(date)
    if len(assets) < 2:
        raise InputError(f"{table.origin} needs a column of prices for each of 2 or more assets.")
    prices = np.stack([table.numbers(name) for name in assets], 1)
    for row, column in np.argwhere(prices <= 0):
        raise InputError(
            f"{table.place(row)}: {assets[column]!r} is {prices[row, column]:g}, but a price must "
            "be positive. Correct it, or leave the asset out."
        )
    dates = _dates(table, date, date_format)
    order = np.argsort(dates, kind="stable")
    _check_spacing(table, dates, order, max_gap)
    return pd.DataFrame(prices, dates, assets).iloc[order]


def _dates(table: Table, column: str, date_format: str | None) -> pd.DatetimeIndex:
    """The column, by the one format that fits all of it."""
    cells = table.cells(column)
    if pd.api.types.is_datetime64_any_dtype(cells):
        return pd.DatetimeIndex(cells)
    texts = pd.Index(cells.astype(str)).str.strip()

    def read(texts: pd.Index, form: str) -> pd.DatetimeIndex:
        try:
            return pd.to_datetime(texts, format=form, errors="coerce", utc=True).tz_localize(None)
        except ValueError as error:
            raise InputError(f"date_format is {form!r}: {error}. Write it as '%d/%m/%Y'.") from None

    if date_format is not None:
        readings = [read(texts, date_format)]
    else:
        spaced = texts.str.replace(r"[-/.,\s]+", " ", regex=True)
        fitting = (form for form in _FORMATS if read(spaced[:2], form).notna().any())
        readings = [read(texts, "ISO8601"), *(read(spaced, form) for form in fitting)]
    whole = [dates for dates in readings if not dates.hasnans]
    if not whole:
        row = min(readings, key=lambda dates: dates.isna().sum()).isna().argmax()
        raise InputError(
            f"{table.place(row)}: cannot read {column!r} {texts[row]!r} as a date in the form of "
            "the others. Write dates as 2024-12-31, or give date_format."
        )
    for other in whole[1:]:
        for row in np.flatnonzero(other != whole[0]):
            raise InputError(
                f"{table.place(row)}: the date {texts[row]!r} is ambiguous: it may be "
                f"{whole[0][row]:%d %B %Y} or {other[row]:%d %B %Y}. Write dates as 2024-12-31, or "
                "give date_format, such as '%d/%m/%Y'."
            )
    return whole[0]


def _check_spacing(
    table: Table, dates: pd.DatetimeIndex, order: np.ndarray, max_gap: float | None
) -> None:
    """Refuse a date that repeats, or that follows a gap."""
    days = np.diff(dates[order].to_numpy("datetime64[s]")) / np.timedelta64(1, "D")
    if max_gap is None and days.size:
        usual = np.quantile(days[days > 0], 0.5, method="lower") if days.any() else 0
        closes = dates.day_of_week.nunique() < 7
        max_gap = max(1.5 * usual, _HOLIDAY * closes)
    for (early, late), apart in zip(itertools.pairwise(order), days, strict=True):
        if not apart:
            raise InputError(
                f"{table.place(late)} repeats the date of {table.place(early)}; keep one."
            )
        if not apart <= max_gap:
            raise InputError(
                f"{table.place(late)}: there is a gap of {apart:g} days after "
                f"{dates[early]:%Y-%m-%d}. Add the missing rows, or if the market was closed, "
                f"give max_gap={np.ceil(apart):g}."
            )
