"""From a column of times to the order of an episode's rows, and the step of each."""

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
_DATE = r"\d{4}-\d\d|\w+[-/. ]+\w+[-/., ]+\d\d"
_HALF_A_DAY = 12 * 3600

_IGNORE = "To go by the order of the rows instead, pass time=False."


class Times(NamedTuple):
    """A column's values, and whether they are `"numbers"`, `"dates"` or times on a `"clock"`."""

    values: np.ndarray
    kind: str


class Timing(NamedTuple):
    """What the caller and the world say of time.

    Attributes:
        column: As `time=`.
        origin: As `time_origin=`.
        horizon: The world's.
        depth: Its longest path, if it is acyclic.
    """

    column: Any
    origin: Any
    horizon: int | None
    depth: int | None


def read_times(table: Table, column: str) -> Times:
    """A column of numbers, or of dates or times of day that cannot be misread."""
    cells = table.cells(column, optional=True)
    for row in np.flatnonzero(~table.filled(column)):
        raise InputError(f"{table.place(row)}: {column!r} is empty. Fill it in. {_IGNORE}")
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
    for row in np.flatnonzero(hours.isna()):
        raise InputError(f"{table.place(row)}: {column!r} is no time of day. Write it as 14:05:30.")
    return Times((3600 * hours + 60 * minutes + seconds.fillna(0)).to_numpy(), "clock")


def in_order(
    table: Table, episodes: np.ndarray, timing: Timing, has_subjects: bool
) -> tuple[np.ndarray, Times | None]:
    """The rows in order of episode and then of time, and their times in that order, if any."""
    order, column = np.argsort(episodes, kind="stable"), timing.column or "time"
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
    for i in np.flatnonzero(within & (gaps == 0)):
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
    """Episodes may take turns, row by row. One that comes back after a block is likelier two."""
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
    """Each row's time in the world. Rows are in order, and `owner` has each episode's subject."""
    lengths = np.bincount(episode)
    firsts, origin = np.cumsum(lengths) - lengths, timing.origin
    counted = np.arange(len(episode)) - firsts[episode]
    if origin is not None:
        return _from_origin(times, firsts[episode], origin, place)
    if times is None:
        return counted
    values, within = times.values, counted[1:] > 0
    whole, least = _are_whole(times), values.min()
    counts_steps, given = whole and _mostly_one(np.diff(values)[within]), values - (least == 1)
    fits = whole and least >= 0 and given.max() < (timing.horizon or timing.depth or np.inf)
    if not counts_steps and not (fits and timing.horizon):
        _warn_of_gaps(times, within, place)
        return counted
    own, running = values - values[firsts][episode], _runs_on(values, firsts, lengths, owner)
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
    for row in np.flatnonzero(found < 0):
        raise InputError(f"{place(row)}: the time is before time_origin={origin}. Lower that.")
    return _whole_numbers(found, place)


def _whole_numbers(found: np.ndarray, place: Callable[[Any], str]) -> np.ndarray:
    for row in np.flatnonzero(found >= 2**31):
        raise InputError(f"{place(row)}: this is step {found[row]:,.0f}. Correct it. {_IGNORE}")
    return found.astype(np.int64)


def _are_whole(times: Times) -> bool:
    return times.kind == "numbers" and np.array_equal(times.values, times.values.round())


def _mostly_one(gaps: np.ndarray) -> bool:
    """Whether at least half of the moves from one time to another are by 1, and some are."""
    return 2 * int(np.sum(gaps == 1)) >= max(int(np.sum(gaps != 0)), 1)


def _runs_on(values: np.ndarray, firsts: np.ndarray, lengths: np.ndarray, owner: Any) -> bool:
    """Whether the count goes on from each of a subject's episodes to the next."""
    owner = np.zeros(len(firsts), int) if owner is None else owner
    order = np.lexsort((values[firsts], owner))
    same = np.diff(owner[order]) == 0
    follows = values[firsts][order][1:] > values[firsts + lengths - 1][order][:-1]
    return bool(same.any() and follows[same].all())


def _warn_of_gaps(times: Times, within: np.ndarray, place: Callable[[Any], str]) -> None:
    """Times that only order the rows may still keep a beat, and miss one."""
    gaps = np.diff(times.values)
    if not within.any():
        return
    usual = np.quantile(gaps[within], 0.5, method="lower")
    if _are_whole(times) and gaps[within].min() == 1:
        usual = 1
    elif np.mean(abs(gaps[within] - usual) <= 0.15 * usual) < 0.5 or within.sum() < 2:
        return
    for i in np.flatnonzero(within & (gaps > 1.5 * usual))[:1]:
        _warn(
            f"{place(i + 1)}: the time is {gaps[i] / usual:.3g} usual intervals after the row "
            "before, and is taken as the next step. If steps were missed, number them in a column "
            "of whole numbers, and pass time_origin=. If not, sort the rows and pass time=False.",
            1,
        )


def _warn(text: str, deeper: int = 0) -> None:
    warnings.warn(text, stacklevel=5 + deeper)
