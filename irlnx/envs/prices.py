"""Reading a table of asset prices. Nothing is guessed: an ambiguous date or a gap is refused."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from irlnx.errors import InputError, is_number
from irlnx.tables.dates import read_dates
from irlnx.tables.reader import Source, read_table
from irlnx.tables.table import Table

_HOLIDAY = 5
"""Days from one price to the next over the longest usual closure: Thursday to Tuesday at Easter."""


def read_prices(
    source: Source,
    date: str,
    assets: Sequence[str] | None,
    date_format: str | None,
    max_gap: float | None,
) -> pd.DataFrame:
    """Read a table of prices into a DataFrame with a column for each asset, sorted by its dates.

    Args:
        source: A path or a DataFrame.
        date: The name of the column of dates. A DataFrame's index of dates will do instead.
        assets: The names of the columns of prices, or None for all the other columns.
        date_format: A `strptime` format, or None to detect it.
        max_gap: The most days allowed between rows, or None to infer it from their usual spacing.

    Raises:
        InputError: There are fewer than two assets, a price is not positive, or a date is
            ambiguous, is repeated or follows a gap.
    """
    if isinstance(source, pd.DataFrame) and isinstance(source.index, pd.DatetimeIndex):
        source = source if date in source else source.rename_axis(date).reset_index()
    if not (max_gap is None or (is_number(max_gap) and max_gap > 0)):
        raise InputError(f"max_gap is {max_gap!r}. Give it as a number of days, such as 7.")
    assets = [assets] if isinstance(assets, str) else list(assets or ())
    table = read_table(source, [date, *assets])
    assets = assets or table.other_columns(date)
    if len(assets) < 2:
        raise InputError(
            f"A portfolio needs the prices of 2 or more assets, and has only {assets} from "
            f"{table.origin}. Add a column, and name it if you give assets. A column of ones is "
            "cash."
        )
    prices = np.stack([table.numbers(name) for name in assets], 1)
    if (prices <= 0).any():
        row, column = np.argwhere(prices <= 0)[0]
        raise InputError(
            f"{table.place(row)}: {assets[column]!r} is {prices[row, column]:g}, but a price must "
            "be positive. Correct it, or leave the asset out."
        )
    remedy = ", or give date_format, such as '%d/%m/%Y'"
    if date_format is not None:
        remedy = f" and drop date_format, or correct it: it is {date_format!r}"
    dates = read_dates(table, date, date_format, remedy)
    order = np.argsort(dates, kind="stable")
    _check_spacing(table, dates, order, max_gap)
    return pd.DataFrame(prices, dates, assets).iloc[order]


def _check_spacing(
    table: Table, dates: pd.DatetimeIndex, order: np.ndarray, max_gap: float | None
) -> None:
    """Raise InputError if two `dates` are equal, or consecutive ones over `max_gap` days apart.

    `order` sorts the dates, and `table` names their rows. With None, `max_gap` is 1.5 times the
    median spacing, and at least 5 if some day of the week never occurs.
    """
    days = np.diff(dates[order].to_numpy("datetime64[s]")) / np.timedelta64(1, "D")
    if max_gap is None and days.size:
        usual = np.quantile(days[days > 0], 0.5, method="lower") if days.any() else 0
        closes = dates.day_of_week.nunique() < 7
        max_gap = max(1.5 * usual, _HOLIDAY if closes else 0)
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
