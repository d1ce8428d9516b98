"""Reading a table with one decision in each row, and sorting it into episodes and time steps."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.tables import times
from irlnx.tables.labels import Labels, as_typed, coded, spelling, texts_of, whole_or_text
from irlnx.tables.reader import Source, read_table
from irlnx.tables.table import MISSING, NO, YES, Table, column_key
from irlnx.tables.times import Timing

Place = Callable[[Any], str]
"""A function from a decision's index to where it came from, such as "choices.csv, line 12"."""

TERMINATED = (
    "terminated",
    "terminal",
    "terminals",
    "termination",
    "terminations",
    "is_terminal",
    "done",
    "dones",
)
"""The names of yes-or-no columns that mark the step at which an episode terminates."""

TRUNCATED = ("truncated", "truncation", "truncations", "timeouts")
"""The names of yes-or-no columns that mark the step at which an episode is cut short."""

STARTS = ("episode_starts", "episode_start", "is_first")
"""The names of yes-or-no columns that mark an episode's first step."""

_MARKS = (*TERMINATED, *TRUNCATED, *STARTS)
"""The names of all the columns that mark where episodes start or end."""


@dataclasses.dataclass(frozen=True, eq=False)
class EpisodeLabels:
    """The label, the subject and the sampling weight of each episode in a data set.

    It is hashable, so that it can be a static field of a pytree.

    Attributes:
        names: Each episode's label, which is unique within its subject.
        subjects: The distinct labels of the subjects, or None if they are not known.
        owner: For each episode, the index of its subject in `subjects`, or None.
        weights: Each episode's sampling weight as the user gave it, or None.
    """

    names: pd.Index
    subjects: pd.Index | None = None
    owner: Any = None
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        """Return the number of episodes."""
        return len(self.names)

    def __hash__(self) -> int:
        return len(self)

    def __eq__(self, other: object) -> bool:
        """Return whether `other` has equal labels, subjects and weights, in the same order."""
        return self is other or (
            isinstance(other, EpisodeLabels)
            and self.frame().equals(other.frame())
            and np.array_equal(np.asarray(self.weights), np.asarray(other.weights))
        )

    def frame(self, at: Any = slice(None)) -> pd.DataFrame:
        """Return a DataFrame with the `subject`, if known, and `episode` label of some episodes.

        `at` selects the episodes by index, mask or slice. By default there is a row for each.
        """
        whose = {} if self.subjects is None else {"subject": self.subjects[self.owner[at]]}
        return pd.DataFrame(whose | {"episode": self.names[at]})

    def only(self, at: np.ndarray) -> "EpisodeLabels":
        """Return the labels and weights of the episodes that the indices or mask `at` select.

        Subjects who are left with no episode are dropped.
        """
        weights = None if self.weights is None else self.weights[at]
        if self.subjects is None:
            return EpisodeLabels(self.names[at], weights=weights)
        owner, kept = pd.factorize(self.owner[at])
        return EpisodeLabels(self.names[at], self.subjects[kept], owner, weights)

    def distinct(self) -> "EpisodeLabels":
        """Return labels in which no two episodes share both a subject and a name.

        If that holds already, these are returned. Otherwise all the episodes are renamed 0, 1, 2,
        ..., and keep their subjects and weights.
        """
        if not self.frame().astype(str).duplicated().any():
            return self
        return dataclasses.replace(self, names=pd.RangeIndex(len(self)))

    @classmethod
    def joined(cls, parts: list["EpisodeLabels"]) -> "EpisodeLabels":
        """Concatenate the episode labels of several data sets, merging subjects with equal labels.

        If two episodes would then share a label, all are renumbered from 0. Raise InputError if
        only some of the `parts` have subjects, or only some have weights.
        """
        if len({part.subjects is None for part in parts}) > 1:
            raise InputError(
                "Some of these demonstrations have subjects and some have none. Add a subject "
                "column to the to_frame() of those, and read them again with from_table."
            )
        weighted = [part.weights for part in parts if part.weights is not None]
        if 0 < len(weighted) < len(parts):
            raise InputError(
                "Some of these demonstrations have sampling weights and some have none. Add a "
                "column of weights to the to_frame() of those, and read them again with weight=."
            )
        weights = np.concatenate(weighted) if weighted else None
        both = pd.concat([part.frame() for part in parts])
        names = pd.Index(both["episode"]).rename(None)
        if "subject" not in both:
            return cls(names, weights=weights).distinct()
        owner = pd.factorize(both["subject"].map(spelling))[0]
        subjects = pd.Index(both["subject"])[np.unique(owner, return_index=True)[1]]
        return cls(names, subjects.rename(None), owner, weights).distinct()


class Log(NamedTuple):
    """A user's table of decisions, with its rows sorted by episode and then by time.

    Attributes:
        table: The sorted rows.
        episode: Each row's episode, numbered from 0.
        time: Each row's time step in the world.
        owners: The label, subject and weight of each episode.
        terminated: Which rows are marked as reaching a terminal state, or None if no column says.
        truncated: Which rows are marked as the last of an episode that was cut short.
    """

    table: Table
    episode: np.ndarray
    time: np.ndarray
    owners: EpisodeLabels
    terminated: Any
    truncated: np.ndarray

    def positions(self, column: str, labels: Labels) -> np.ndarray:
        """Return the index in `labels` of each cell of `column`, or raise InputError."""
        return labels.find(self.table.cells(column), self.table.place)

    def only(self, kept: np.ndarray) -> "Log":
        """Return the log of the rows where the mask `kept` is true.

        The rows keep their times. Episodes with no row left are dropped, and the rest renumbered.
        """
        if kept.all():
            return self
        episode, left = pd.factorize(self.episode[kept])
        terminated = None if self.terminated is None else self.terminated[kept]
        table = self.table.only(kept)
        owners = self.owners.only(left)
        return Log(table, episode, self.time[kept], owners, terminated, self.truncated[kept])

    def answered(
        self, action: str, actions: Any, skip_missing: bool, may_be_hidden: bool = False
    ) -> np.ndarray:
        """Return a mask of the rows whose column `action` is neither empty nor a marker such as NA.

        A marker counts as an action if it is among `actions`, the known labels, which may be None.
        Raise InputError if no row has an action, or if any lacks one and `skip_missing` is false.
        If the caller takes actions that `may_be_hidden`, the error says so.
        """
        answered = self.table.stated(action, actions)
        if not skip_missing and not answered.all():
            row = answered.argmin()
            remedy = (
                "Fill it in, or pass skip_missing=True, which leaves the episode's other rows at "
                "their times."
            )
            if may_be_hidden:
                remedy += " To infer it from the next state, pass hidden_actions=True."
            if actions is None and self.table.filled(action)[row]:
                remedy += " If it is an action, list all the actions in actions=."
            raise InputError(f"{self.table.absence(action, row)}. {remedy}")
        if not answered.any():
            raise InputError(f"{self.table.origin} has no decisions: every {action!r} is missing.")
        return answered


def read_log(
    source: Source,
    episode: str,
    state: str | list[str],
    action: str | list[str] | None,
    subject: str | None,
    timing: Timing,
    weight: str | None = None,
    goal: str | None = None,
) -> Log:
    """Read a table of decisions, and work out each row's episode, subject and time step.

    Args:
        source: A path or a DataFrame.
        episode: The column that labels episodes. If it is "episode" and is absent, columns such as
            `done` may mark where episodes end instead.
        state: The column of states, or a list of the columns that make up an observation.
        action: The column of actions, or a list of those of their entries, or None.
        subject: The column that says who decided. With None it is "subject", if there is one.
        timing: Which column holds the times, and how to interpret them.
        weight: The column of each episode's sampling weight, if any.
        goal: The column of each episode's goal, if any.

    Returns:
        The rows, sorted by episode and then by time.
    """
    states, later = ([state], ["state"]) if isinstance(state, str) else (state, state)
    named = [
        *([action] if isinstance(action, str) else action or []),
        *states,
        *filter(None, (timing.column, subject, weight, goal)),
    ]
    optional = [episode, "subject", "time", *(f"next_{x}" for x in later), *_MARKS]
    table = read_table(source, named if episode == "episode" else [*named, episode], optional)
    spare = {column_key(name) for name in table.other_columns(episode, *named)}
    subject = subject or ("subject" if "subject" in spare else None)
    marks = {x: flags for x in _MARKS if x in spare and (flags := _flags(table, x)) is not None}
    whose, subjects = (0, None) if subject is None else distinct_labels(table, subject)
    if marks and episode not in table:
        episodes = _numbered_by_marks(table, marks, whose, timing.column)
        names = pd.RangeIndex(episodes.max() + 1)
    else:
        episodes, names = distinct_labels(table, episode)
    episodes, pairs = pd.factorize(whose * len(names) + episodes)
    owner = None if subjects is None else pairs // len(names)
    weights = None if weight is None else sampling_weights(table, weight, episodes)
    owners = EpisodeLabels(names[pairs % len(names)], subjects, owner, weights)
    timing = timing if timing.column or "time" in spare else timing._replace(column=False)
    order, found = times.in_order(table, episodes, timing, subject is not None)
    if np.any(order[1:] < order[:-1]):
        table, episodes = table.only(order), episodes[order]
        marks = {name: flags[order] for name, flags in marks.items()}
    time = times.steps(found, episodes, owners.owner, timing, table.place)
    return Log(table, episodes, time, owners, *_ends(table, episodes, marks))


def sampling_weights(table: Table, column: str, episodes: np.ndarray) -> np.ndarray:
    """Return one sampling weight for each episode, from a `column` that repeats it in every row.

    `episodes` has each row's episode, numbered from 0. Raise InputError if a weight is not
    positive, or if it differs between the rows of one episode.
    """
    weights = table.numbers(column)
    invalid = ~(np.isfinite(weights) & (weights > 0))
    if invalid.any():
        row = invalid.argmax()
        raise InputError(
            f"{table.place(row)}: the weight {column!r} is {weights[row]:g}, and must be above "
            "zero. Correct it, or drop the rows that are not to count."
        )
    first = np.unique(episodes, return_index=True)[1]
    differs = weights != weights[first][episodes]
    if differs.any():
        row = differs.argmax()
        other = first[episodes[row]]
        raise InputError(
            f"{table.place(row)}: the weight {column!r} is {weights[row]:g}, but it is "
            f"{weights[other]:g} in {table.place(other)}, of the same episode. Episodes are "
            "sampled whole, so give each one weight."
        )
    return weights[first]


def _numbered_by_marks(
    table: Table, marks: dict[str, np.ndarray], whose: Any, time: Any
) -> np.ndarray:
    """Return each row's episode, numbered from 0 within its subject, from start and end flags.

    Args:
        table: The rows.
        marks: A flag for each row, by the name of its column, such as "done" or "is_first".
        whose: The index of each row's subject, or 0 if there are no subjects.
        time: The name of a column of times, or a false value. Rows are taken in order of time if no
            subject has a time twice, and otherwise in the table's order.
    """
    rows = pd.DataFrame({"whose": whose, "starts": False, "ends": False}, range(len(table)))
    for name, flags in marks.items():
        rows["starts" if name in STARTS else "ends"] |= flags
    if time:
        timed = rows.assign(time=times.read_times(table, time).values)
        rows = rows if timed.duplicated(["whose", "time"]).any() else timed.sort_values("time")
    starts = rows["starts"] | rows.groupby("whose")["ends"].shift(fill_value=True)
    return starts.groupby(rows["whose"]).cumsum().sort_index().to_numpy() - 1


def _flags(table: Table, column: str) -> np.ndarray | None:
    """Read a column of yes and no, such as 1 and 0, as a bool array. Missing values count as no.

    Return None if the column plainly holds something else, such as a count. Raise InputError if it
    looks like flags but has a word that is not recognised.
    """
    codes, distinct = coded(table.cells(column, optional=True))
    words = [spelling(x).lower() for x in distinct.tolist()]
    yes = np.isin(words, YES)
    known = (yes | np.isin(words, [*NO, "", *map(str.lower, MISSING)]))[codes]
    if known.all():
        return yes[codes]
    # It may be a mark with a slip in it, or one in another language, such as WAHR and FALSCH.
    unread = ~known & pd.to_numeric(pd.Series(words), errors="coerce").isna().to_numpy()[codes]
    if unread.any() and (known.mean() > 0.5 or len(np.unique(codes[~known])) <= 2):
        row = unread.argmax()
        raise InputError(
            f"{table.place(row)}: {column!r} is {spelling(distinct[codes[row]])!r}. If the column "
            "marks where episodes start or end, write 1 and 0 in it. If not, rename it."
        )
    return None


def _ends(table: Table, episodes: np.ndarray, marks: dict[str, np.ndarray]) -> tuple[Any, Any]:
    """Return masks of the rows that terminate an episode, and of the rows that truncate one.

    `marks` has a flag for each row, by the name of its column, and `episodes` has each sorted row's
    episode. The first mask is None if no column marks termination. Raise InputError if a start or
    an end is marked in the middle of an episode.
    """
    for name, flags in marks.items():
        divides = (flags[1:] if name in STARTS else flags[:-1]) & (np.diff(episodes) == 0)
        if divides.any():
            before, after = table.place(divides.argmax()), table.place(divides.argmax() + 1)
            if name in STARTS:
                cause = f"{after}: {name!r} marks the start of an episode, but it began by {before}"
            else:
                cause = f"{before}: {name!r} marks the end of an episode, but it goes on in {after}"
            raise InputError(
                f"{cause}. Give what follows an episode of its own, or drop it. If the column "
                "means something else, rename it."
            )
    cut = np.zeros(len(table), bool)
    for name in marks.keys() & TRUNCATED:
        cut |= marks[name]
    # Where both are given, "done" covers either kind of end and "terminated" only the one.
    given = [x for x in TERMINATED if x in marks]
    if not given:
        return None, cut
    ended = marks[given[0]]
    return (ended & ~cut if given[0].startswith("done") else ended), cut


def distinct_labels(table: Table, column: str) -> tuple[np.ndarray, pd.Index]:
    """Encode a `column` of labels, such as subjects' names, as (codes, distinct labels).

    Row i has the label `labels[codes[i]]`, and labels are in order of first appearance. Spellings
    of one label, such as "3" and "3.0", are merged. Raise InputError if a cell is empty or has a
    marker of a missing value.
    """
    codes, distinct = pd.factorize(table.cells(column))
    if pd.api.types.is_numeric_dtype(distinct):
        return codes, as_typed(distinct)
    texts = texts_of(distinct)
    missing = texts.isin(MISSING)
    if missing.any() and texts[~missing].str.fullmatch("[A-Za-z]{2,3}").any():
        missing &= texts != "NA"  # Among other people's initials, these are someone's too.
    if missing.any():
        raise InputError(
            f"{table.absence(column, missing[codes].argmax())}. Fill it in or drop the row. If it "
            "is a name, spell it in another way."
        )
    if table.unit == "line":
        distinct = distinct.astype(str)
        if distinct.str.fullmatch(r"0|[1-9][0-9]{0,17}").all():  # Plain numbers need no spelling.
            return codes, distinct.astype(np.int64)
        if distinct.str.fullmatch(r"[0-9A-Za-z][0-9A-Za-z_:/-]*").all():  # Nor do plain words.
            return codes, distinct
    merged, names = pd.factorize(pd.Index([spelling(name) for name in distinct.tolist()]))
    as_given = pd.Index(distinct.tolist(), tupleize_cols=False)[np.unique(merged, True)[1]]
    codes = codes if len(names) == len(distinct) else merged[codes]
    return codes, as_given if table.unit == "row" else whole_or_text(names)
