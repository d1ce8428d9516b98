"""Interpreting a column of times: the order of each episode's rows, and the time step of each."""

import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.tables.dates import read_dates
from irlnx.tables.table import Table

_CLOCK = r"(\d{1,2}):(\d\d)(?::(\d\d(?:\.\d*)?))?\s*(?:([AaPp])\.?[Mm]\.?)?"
"""The pattern of a time of day. Its groups are hours, minutes, seconds, and A or P."""

_DATE = r"\d{4}-\d\d|\w+[-/. ]+\w+[-/., ]+\d\d"
"""The pattern of the start of a cell that looks like a date."""

_HALF_A_DAY = 12 * 3600
"""In seconds. A longer gap between times of day suggests that an episode ran past midnight."""


_IGNORE = "To go by the order of the rows instead, pass time=False."
"""The remedy that ends messages about a column of times."""


class Times(NamedTuple):
    """A column of times, converted to numbers that can be sorted.

    Attributes:
        values: A number for each row.
        kind: `"numbers"` for plain numbers, `"dates"` for timestamps or durations, or `"clock"` for
            times of day, whose values are seconds since midnight.
    """

    values: np.ndarray
    kind: str


class Timing(NamedTuple):
    """The user's options and the world's limits, which decide how a column of times is interpreted.

    Attributes:
        column: The name of the column of times, None for "time" if there is one, or False for none.
        origin: The value in that column that is the world's time 0, `"episode"` for each episode's
            first value, or None to infer it.
        horizon: The world's horizon, or None.
        depth: The number of steps on the world's longest path if it is acyclic, or else None.
    """

    column: Any
    origin: Any
    horizon: int | None
    depth: int | None


def read_times(table: Table, column: str) -> Times:
    """Parse `column` as numbers, dates or times of day, whichever its first cell looks like.

    Raise InputError if a cell is empty, unreadable or ambiguous.
    """
    cells = table.cells(column, optional=True)
    if not table.filled(column).all():
        place = table.place(table.filled(column).argmin())
        raise InputError(f"{place}: {column!r} is empty. Fill it in. {_IGNORE}")
    if isinstance(cells.dtype, pd.PeriodDtype):
        return Times(cells.array.asi8, "numbers")
    if cells.dtype.kind in "mM":
        return Times(pd.Index(cells.to_numpy()).asi8, "dates")
    first = str(cells.iloc[0]).strip()
    if re.match(_DATE, first):
        return Times(read_dates(table, column).asi8, "dates")
    if not re.fullmatch(_CLOCK, first):
        return Times(table.numbers(column), "numbers")
    parts = cells.astype(str).str.strip().str.extract(f"^{_CLOCK}$")
    hours, minutes, seconds = (parts[i].astype(float) for i in range(3))
    hours = hours.where(parts[3].isna(), hours % 12 + 12 * parts[3].isin(["p", "P"]))
    if hours.hasnans:
        place = table.place(hours.isna().argmax())
        raise InputError(f"{place}: {column!r} is no time of day. Write it as 14:05:30.")
    return Times((3600 * hours + 60 * minutes + seconds.fillna(0)).to_numpy(), "clock")


def in_order(
    table: Table, episodes: np.ndarray, timing: Timing, has_subjects: bool
) -> tuple[np.ndarray, Times | None]:
    """Sort the rows of `table` by episode, and within an episode by time.

    With no column of times, an episode's rows keep the table's order.

    Args:
        table: The rows.
        episodes: Each row's episode, as an integer.
        timing: Says which column holds the times.
        has_subjects: Whether the table names subjects, which changes the advice in messages.

    Returns:
        The rows' positions in sorted order, and their times in that order, or None for no times.

    Raises:
        InputError: Two rows of an episode share a time, or the order is in doubt.
    """
    order = np.argsort(episodes, kind="stable")
    column = timing.column or "time"
    within = np.diff(episodes[order]) == 0
    if has_subjects:
        apart = "If these are two episodes, give each a label of its own."
    else:
        apart = "If episodes are numbered within subjects, name that column in subject=."
    if not timing.column and (timing.column is False or "time" not in table):
        _warn_of_blocks(table, order, within, apart)
        return order, None
    try:
        times = read_times(table, column)
    except InputError as error:
        if timing.column or not table.filled(column).all():
            raise
        warnings.warn(f"{error} So it is ignored. To be quiet, pass time=False.", stacklevel=4)
        return order, None
    back = within & (np.diff(times.values[order]) < 0)
    by_time = np.lexsort((times.values, episodes)) if back.any() else order
    times = times._replace(values=times.values[by_time])
    gaps = np.diff(times.values)
    counts_steps = _are_whole(times) and _mostly_one(gaps[within])
    # A column that nobody named may be a reaction time.
    if back.any() and not timing.column and not counts_steps:
        raise InputError(
            f"{table.place(order[back.argmax() + 1])}: 'time' is less than in the episode's row "
            f"before. Pass time='time' to sort by it, or time=False to ignore it. {apart}"
        )
    tied = within & (gaps == 0)
    if tied.any():
        i = tied.argmax()
        raise InputError(
            f"{table.place(by_time[i + 1])} has the same episode and {column!r} as "
            f"{table.place(by_time[i])}. Drop one, or give each decision its own time. {apart} "
            f"{_IGNORE}"
        )
    if times.kind == "clock" and back.any() and (wraps := within & (gaps > _HALF_A_DAY)).any():
        raise InputError(
            f"{table.place(by_time[wraps.argmax()])}: the episode may run past midnight. Add the "
            f"date, as in 2024-01-31 23:59. {_IGNORE}"
        )
    return by_time, times


def _warn_of_blocks(table: Table, order: np.ndarray, within: np.ndarray, apart: str) -> None:
    """Warn if an episode's rows come in separate blocks, as if two episodes shared a label.

    Episodes that take turns row by row get no warning. `order` has the rows' positions sorted by
    episode, `within` says which neighbours in that order share an episode, and `apart` is the
    warning's advice.
    """
    jumps = within & (np.diff(order) > 1)
    if 0 < 2 * jumps.sum() < within.sum():
        warnings.warn(
            f"{table.place(order[jumps.argmax() + 1])} is taken to go on with the episode that "
            f"stopped in {table.place(order[jumps.argmax()])}. {apart} If it does go on, sort "
            "the rows by episode.",
            stacklevel=5,
        )


def steps(
    times: Times | None,
    episode: np.ndarray,
    owner: Any,
    timing: Timing,
    place: Callable[[Any], str],
) -> np.ndarray:
    """Return each row's time step in the world, as integers, for rows sorted by episode and time.

    Times that count steps keep their gaps. They are shifted if they count from 1, or do not fit the
    world's clock, as years do not. Other times, or none, give 0, 1, 2, ... in each episode. Where
    the origin is in doubt, this warns.

    Args:
        times: The rows' times, or None if the table has none.
        episode: Each row's episode, numbered from 0.
        owner: The index of each episode's subject, or None.
        timing: The user's origin of time, if any, and the world's horizon and depth.
        place: Says where the row at a position came from, for messages.
    """
    lengths = np.bincount(episode)
    firsts = np.cumsum(lengths) - lengths
    origin = timing.origin
    counted = np.arange(len(episode)) - firsts[episode]
    if origin is not None:
        return _from_origin(times, firsts[episode], origin, place)
    if times is None:
        return counted
    values = times.values
    within = counted[1:] > 0
    whole = _are_whole(times)
    least = values.min()
    counts_steps = whole and _mostly_one(np.diff(values)[within])
    given = values - 1 if least == 1 else values
    fits = whole and least >= 0 and given.max() < (timing.horizon or timing.depth or np.inf)
    if not counts_steps and not (fits and timing.horizon):
        _warn_of_gaps(times, within, place)
        return counted
    own = values - values[firsts][episode]
    running = _runs_on(values, firsts, lengths, owner)
    if not timing.horizon:
        shared = fits and not running and (timing.depth or least <= 1)
        return _whole_numbers(given if shared else own, place)
    late = np.flatnonzero(values[firsts] > least)
    if not fits:
        if late.size and not (running and least <= 1):
            _warn(
                f"{place(firsts[late[0]])}: this episode starts later than others, and is taken to "
                f"start at time 0 all the same. If it joined late, pass time_origin={least:.0f}; "
                "if not, time_origin='episode'."
            )
        return _whole_numbers(own, place)
    if (running or not counts_steps or least > 1) and np.any(given != counted):
        _warn(
            f"{place(np.argmax(given != counted))}: the time is taken as the step within the "
            f"horizon. If it is, pass time_origin={int(least == 1)}. {_IGNORE}"
        )
    elif least == 1 and values.max() < timing.horizon:
        _warn(
            f"{place(values.argmin())}: the earliest time is 1, so steps are taken to count from "
            "1. If they do, pass time_origin=1; if step 0 is missing, time_origin=0."
        )
    return _whole_numbers(given, place)


def _from_origin(
    times: Times | None, first: np.ndarray, origin: Any, place: Callable[[Any], str]
) -> np.ndarray:
    """Return each row's time step: its value in `times` minus the `origin` that the user gave.

    `origin` is a whole number, or "episode" for the time in each episode's first row, whose
    position `first` has for each row. Raise InputError if the times are not whole numbers, or if
    one is before the origin. `place(i)` names row i in a message.
    """
    if origin != "episode" and (isinstance(origin, bool) or not hasattr(origin, "__index__")):
        raise InputError(f"time_origin must be a whole number or 'episode', not {origin!r}.")
    if times is None:
        raise InputError("time_origin= needs a column of whole numbers. Name one with time=.")
    if not _are_whole(times):
        raise InputError(
            "time_origin= needs times that are whole numbers, and these are not. Number the steps "
            "in that column, or drop time_origin=."
        )
    found = times.values - (times.values[first] if origin == "episode" else origin)
    if (found < 0).any():
        row = np.argmax(found < 0)
        raise InputError(f"{place(row)}: the time is before time_origin={origin}. Lower that.")
    return _whole_numbers(found, place)


def _whole_numbers(found: np.ndarray, place: Callable[[Any], str]) -> np.ndarray:
    """Return the time steps `found` as int64. Raise InputError if one is 2^31 or more.

    `place(i)` names row i, for the message.
    """
    if (found >= 2**31).any():
        row = np.argmax(found >= 2**31)
        raise InputError(f"{place(row)}: this is step {found[row]:,.0f}. Correct it. {_IGNORE}")
    return found.astype(np.int64)


def _are_whole(times: Times) -> bool:
    """Return whether `times` are all whole numbers, and not dates or times of day."""
    return times.kind == "numbers" and np.array_equal(times.values, times.values.round())


def _mostly_one(gaps: np.ndarray) -> bool:
    """Return whether the `gaps` between successive times suggest that the times count steps.

    That is so if some gap equals 1, and at least half of the nonzero ones do.
    """
    return 2 * int(np.sum(gaps == 1)) >= max(int(np.sum(gaps != 0)), 1)


def _runs_on(values: np.ndarray, firsts: np.ndarray, lengths: np.ndarray, owner: Any) -> bool:
    """Return whether times run on across episodes, rather than starting afresh in each.

    That is so if some subject has several episodes, and each starts after that subject's previous
    one ends. `values` has each row's time. `firsts`, `lengths` and `owner` have each episode's
    first row, number of rows and subject; `owner` may be None.
    """
    owner = np.zeros(len(firsts), int) if owner is None else owner
    order = np.lexsort((values[firsts], owner))
    same = np.diff(owner[order]) == 0
    follows = values[firsts][order][1:] > values[firsts + lengths - 1][order][:-1]
    return bool(same.any() and follows[same].all())


def _warn_of_gaps(times: Times, within: np.ndarray, place: Callable[[Any], str]) -> None:
    """Warn of a missed step if `times` are mostly evenly spaced, but one gap is much longer.

    `within` says which neighbouring rows share an episode, and `place(i)` names row i.
    """
    gaps = np.diff(times.values)
    if not within.any():
        return
    usual = np.quantile(gaps[within], 0.5, method="lower")
    if _are_whole(times) and gaps[within].min() == 1:
        usual = 1
    elif np.mean(abs(gaps[within] - usual) <= 0.15 * usual) < 0.5 or within.sum() < 2:
        return
    missed = within & (gaps > 1.5 * usual)
    if missed.any():
        i = missed.argmax()
        warnings.warn(
            f"{place(i + 1)}: the time is {gaps[i] / usual:.3g} usual intervals after the row "
            "before, and is taken as the next step. If steps were missed, number them in a column "
            "of whole numbers, and pass time_origin=. If not, sort the rows and pass time=False.",
            stacklevel=5,
        )


def _warn(text: str) -> None:
    """Issue `text` as a warning from `steps`, attributed to the user's line that read the table."""
    warnings.warn(text, stacklevel=5)
