"""Read a table of choices between payments at different delays, such as $10 now or $12 in a week.

Each choice becomes a decision in an MDP whose episodes end after one step.
"""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.data import Demonstrations
from irlnx.datasets.dataset import Dataset
from irlnx.errors import InputError
from irlnx.tables.episodes import EpisodeLabels, distinct_labels, sampling_weights
from irlnx.tables.labels import Labels, as_list, coded, spelling
from irlnx.tables.reader import Source, read_table
from irlnx.tables.table import NO, YES, Table, column_key
from irlnx.worlds import MDP
from irlnx.worlds.dated import DatedWorld

Columns = Sequence[str | float]
"""For each option, the name of a column, or a number that holds in every trial."""


_SOONER = ("sooner", "smaller sooner", "earlier", "now", "immediate", "ss")
"""The values in the column of choices that mean that the sooner payment was chosen."""

_LATER = ("later", "larger later", "delayed", "ll")
"""The values in the column of choices that mean that the later payment was chosen."""


LONGEST_DELAY = 200_000
"""The longest delay allowed. Beyond it, a discount rate per unit of time is too small to fit."""


def read_choices(
    source: Source,
    amounts: Columns,
    delays: Columns,
    choice: str,
    subject: str | None = None,
    *,
    weight: str | None = None,
    options: Iterable[Any] | None = None,
    check: bool = True,
) -> Dataset:
    """Read trials of choice between dated payments, one to a row, into a `Dataset` ready to fit.

    An option that pays x after a delay t has Q = d(t) * weight * x, where d is the discount. The
    world has a state for each distinct trial and an action for each option, and the one feature is
    `"amount"`. The result's `table` has the answered rows, indexed by subject and episode, for use
    as covariates.

    Args:
        source: A path or a DataFrame.
        amounts: For each option, the column of what it pays, or a number. Where a trial lacks an
            option, the option's cells are empty.
        delays: For each option, the column of when it pays, or a number. A delay is any real number
            from 0, in a unit of your choice.
        choice: The column of what was chosen: the option's position from 0, its label, or the name
            of its amount's column. With two options, it may be a yes or no for the second, or
            "sooner" or "later". Trials in which it is empty, NA, None or null are counted, and
            skipped.
        subject: The column that says who chose; by default `subject`, if there is one.
        weight: A column with each trial's positive sampling weight. Only their ratios matter.
        options: The label that `choice` has for each option, such as `[1, 2]` or `["A", "B"]`.
        check: Whether to refuse amounts and delays that look swapped or out of order.

    >>> rows = pd.DataFrame({"x": [12, 30, 30], "days": [7.5, 90, 14], "waits": [0, None, 1]})
    >>> data = read_choices(rows, amounts=[10, "x"], delays=[0, "days"], choice="waits")
    >>> data.mdp.states.tolist(), data.unanswered
    (['10 at 0 or 12 at 7.5', '10 at 0 or 30 at 14', 'end'], 1)
    """
    amounts, delays = _checked_columns(amounts, delays, choice, subject, weight)
    named = [x for x in (choice, *amounts, *delays, subject, weight) if isinstance(x, str)]
    whole = read_table(source, named)
    if subject is None and "subject" in whole:
        subject = "subject"
    given = None if options is None else as_list("option", options)
    labels = Labels("option", given, len(amounts))
    answered = whole.stated(choice, given)
    if not answered.any():
        raise InputError(f"{whole.origin} has no decisions: every {choice!r} is missing.")
    table = whole.only(answered)
    paid, wait = _payments(table, amounts, delays)
    if check:
        _check_not_mixed_up(table, paid, wait)
    if given is None:
        taken = _positions(table, choice, amounts, wait)
    else:
        taken = labels.find(table.cells(choice), table.place)
    absent = np.isnan(paid[np.arange(len(table)), taken])
    if absent.any():
        row = absent.argmax()
        raise InputError(
            f"{table.place(row)}: {labels.name(taken[row])} was chosen, but its cells are empty. "
            "Fill them in, or correct the choice."
        )
    weights = None if weight is None else sampling_weights(table, weight, np.arange(len(table)))
    mdp, features, state = _world(paid, wait, given, weights)
    whose, subjects = (None, None) if subject is None else distinct_labels(table, subject)
    owners = EpisodeLabels(pd.Index(np.flatnonzero(answered)), subjects, whose, weights)
    demos = Demonstrations._checked(
        mdp, np.arange(len(table)), state, taken, table.place, True, owners
    )
    frame = table.typed().set_axis(pd.MultiIndex.from_frame(owners.frame()))
    # A row with no payment in it, such as a screen of instructions or a footnote, is no trial.
    offers = [whole.stated(x) for x in (*amounts, *delays) if isinstance(x, str)]
    unanswered = np.sum(~answered & np.any(offers or [~answered], 0))
    return Dataset(mdp, demos, features, ["amount"], frame, int(unanswered))


def _checked_columns(amounts: Any, delays: Any, *others: Any) -> tuple[Columns, Columns]:
    """Return a user's `amounts` and `delays` as two lists, each with an entry for every option.

    Raise InputError unless they have the same length of at least 2, and hold only column names and
    finite numbers. A column may not serve as two of: an amount, a delay, and any of `others`.
    """
    lists = [
        list(x) if np.iterable(x) and not isinstance(x, str) else [] for x in (amounts, delays)
    ]
    if len(lists[0]) < 2 or len(lists[0]) != len(lists[1]):
        raise InputError(
            "amounts and delays each need an entry for each of two or more options, as in "
            f"amounts=[10, 'later'], delays=[0, 'days'], not {amounts!r} and {delays!r}."
        )
    for x in (*lists[0], *lists[1]):
        if not (isinstance(x, str) or (isinstance(x, numbers.Real) and np.isfinite(float(x)))):
            raise InputError(f"amounts and delays take names of columns and numbers, not {x!r}.")
    # Options may share an amount or a delay, but a column cannot be two kinds of thing.
    kinds = [*lists, *([x] for x in others)]
    keys = [k for x in kinds for k in {column_key(name) for name in x if isinstance(name, str)}]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"The column {twice[0]!r} is named for two things. Check the arguments.")
    return lists[0], lists[1]


def _payments(table: Table, amounts: Columns, delays: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Read what each option pays and when, as two arrays [trials, options]: amounts and delays.

    Each entry of `amounts` and `delays` is a column of `table` or a constant. With three or more
    options, one that a trial lacks has NaN. Raise InputError if a trial has under two options, or a
    delay is out of range.
    """
    paid, wait = np.full((2, len(table), len(amounts)), np.nan)
    for option, pair in enumerate(zip(amounts, delays, strict=True)):
        stated = [table.stated(x) for x in pair if isinstance(x, str)]
        offered = np.any(stated or [np.ones(len(table), bool)], 0) | (len(amounts) == 2)
        rows = table.only(offered)
        for values, x in zip((paid, wait), pair, strict=True):
            values[offered, option] = rows.numbers(x) if isinstance(x, str) else x
    too_few = np.isfinite(paid).sum(1) < 2
    if too_few.any():
        place = table.place(too_few.argmax())
        raise InputError(f"{place} has fewer than two options. Fill it in or drop it.")
    out_of_range = (wait < 0) | (wait > LONGEST_DELAY)
    if out_of_range.any():
        row, option = np.argwhere(out_of_range)[0]
        remedy = "Give delays in a larger unit." if wait[row, option] > 0 else "Correct the row."
        raise InputError(
            f"{table.place(row)}: the delay {delays[option]!r} is {wait[row, option]:g}, and must "
            f"be from 0 to {LONGEST_DELAY:,}. {remedy}"
        )
    return paid, wait


def _check_not_mixed_up(table: Table, paid: np.ndarray, wait: np.ndarray) -> None:
    """Raise InputError if the amounts `paid` and delays `wait` [trials, options] look mixed up.

    They look swapped if amounts are often 0 and no delay is. They look out of order if the sooner
    payment is mostly the larger, and rarely the smaller. `table` names the row in the message.
    """
    remedy = "If the table is meant so, pass check=False."
    nothing = (paid == 0).any(1)
    if nothing.mean() > 0.2 and not (wait == 0).any():
        raise InputError(
            f"{table.place(nothing.argmax())}: an option pays 0, as in {nothing.mean():.0%} of "
            f"trials, and no delay is 0. Are amounts= and delays= swapped? {remedy}"
        )
    rows = np.arange(len(paid))
    first, last = np.nanargmin(wait, 1), np.nanargmax(wait, 1)
    gain = abs(paid[rows, last]) - abs(paid[rows, first])
    if np.mean(gain < 0) > 0.5 and np.mean(gain > 0) < 0.1:
        raise InputError(
            f"{table.place(np.argmax(gain < 0))}: the sooner payment is the larger, as in "
            f"{np.mean(gain < 0):.0%} of trials. List amounts= and delays= in the same order of "
            f"options. {remedy}"
        )


def _positions(table: Table, choice: str, amounts: Columns, wait: np.ndarray) -> np.ndarray:
    """Return the index of the option chosen in each trial, from the column `choice` of `table`.

    The column may hold indices, yes or no, the names of the columns in `amounts`, or words such as
    "sooner", which the delays `wait` [trials, options] resolve. The notation that fits the most
    rows is used. Raise InputError if a row does not fit it, or if the numbering is in doubt.
    """
    codes, distinct = coded(table.cells(choice))
    words = [column_key(spelling(x)) for x in distinct.tolist()]
    count = len(amounts)
    ways = [{str(i): i for i in range(count)}]
    if count == 2:
        ways[0] |= dict.fromkeys(NO, 0) | dict.fromkeys(YES, 1)
        ways.append({column_key(x): i for i, names in enumerate((_SOONER, _LATER)) for x in names})
    if len(set(amounts)) == count:
        ways.append({column_key(x): i for i, x in enumerate(amounts) if isinstance(x, str)})
    found = [np.array([way.get(word, -1) for word in words])[codes] for way in ways]
    best = int(np.argmax([np.sum(x >= 0) for x in found]))
    seen = sorted(map(spelling, distinct.tolist()))
    example = seen if len(seen) == count and not seen[0].isdigit() else list(range(1, count + 1))
    if (found[best] < 0).any():
        row = np.argmax(found[best] < 0)
        raise InputError(
            f"{table.place(row)}: {choice!r} is {spelling(distinct[codes[row]])!r}, which is no "
            f"option. They are numbered from 0 to {count - 1}. If yours have other labels, list "
            f"them in the order of amounts=, as in options={example}."
        )
    if count > 2 and best == 0 and len(table) > 10 * count and found[0].min() > 0:
        raise InputError(
            f"{choice!r} is never 0, so the options may be numbered from 1. Say which, as in "
            f"options={list(range(1, count + 1))} or options={list(range(count))}."
        )
    if count > 2 or best != 1:
        return found[best]
    tied = wait[:, 0] == wait[:, 1]
    if tied.any():
        raise InputError(
            f"{table.place(tied.argmax())}: the delays are equal, so neither option is sooner. "
            "List the labels in the order of amounts=, as in options=['sooner', 'later']."
        )
    return found[best] ^ (wait[:, 0] > wait[:, 1])


def _world(
    paid: np.ndarray, wait: np.ndarray, options: Any, weights: np.ndarray | None
) -> tuple[MDP, np.ndarray, np.ndarray]:
    """Build the one-step MDP that has a state for each distinct trial, and one terminal state.

    Args:
        paid: [trials, options], the amounts, with NaN where a trial lacks an option.
        wait: [trials, options], the delays.
        options: The actions' labels, or None.
        weights: Each trial's sampling weight, or None. A state's initial probability is the
            weighted share of the trials that it stands for.

    Returns:
        The MDP, its features [S, A, 1], which are the amounts, and the state of each trial.
    """
    rows = pd.DataFrame(np.hstack([paid, wait]) + 0.0)
    state = rows.groupby(list(rows), dropna=False).ngroup().to_numpy()
    first = np.unique(state, return_index=True)[1]
    paid, wait = (np.pad(x[first], ((0, 1), (0, 0)), constant_values=np.nan) for x in (paid, wait))
    available = np.isfinite(paid)
    pairs = np.flatnonzero(available)
    end = len(first)
    moves = np.ones(len(pairs)), (pairs, np.full(len(pairs), end))
    starts = np.bincount(state, weights, end + 1)
    mdp = MDP.from_sparse(
        sparse.coo_array(moves, (available.size, end + 1)),
        ~available.any(1),
        available,
        starts / starts.sum(),
        states=[*map(_described, paid[:-1].tolist(), wait[:-1].tolist()), "end"],
        actions=options,
    )
    return DatedWorld._of(mdp, np.nan_to_num(wait)), np.nan_to_num(paid)[..., None], state


def _described(paid: list[float], wait: list[float]) -> str:
    """Return the state label of a trial's amounts and delays, such as "10 at 0 or 12 at 7.5".

    An absent option is "-". Every digit is kept, so that worlds with equal labels are equal.
    """
    payments = zip(*([repr(x).removesuffix(".0") for x in xs] for xs in (paid, wait)), strict=True)
    return " or ".join("-" if x == "nan" else f"{x} at {t}" for x, t in payments)
