"""Reading pairs and rankings of segments, and splitting them into choices among several."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Integer

from irlnx.data.demonstrations import Demonstrations
from irlnx.data.hidden import HIDDEN
from irlnx.data.trajectories import each_trajectory, field, last_states
from irlnx.errors import InputError, check_type
from irlnx.tables.episodes import EpisodeLabels, distinct_labels, sampling_weights
from irlnx.tables.labels import Labels
from irlnx.tables.reader import Source, read_table
from irlnx.tables.table import Table

if TYPE_CHECKING:
    from irlnx.worlds import World

MOST_RANKED = 100
"""The most segments in one ranking."""

MOST_TIED = 8
"""The most segments that may share a rank. The cost doubles with each."""

Comparisons = tuple[np.ndarray, np.ndarray, EpisodeLabels]
"""The segments in each comparison, the answers, and the comparisons' labels."""


class Stages(NamedTuple):
    """M choices of one segment among up to K. A pair is one such stage, and a ranking several.

    Attributes:
        options: The segments on offer, with -1 in a place that is empty.
        shares: How much of a choice went to each. A tie is shared out.
        comparison: The pair or ranking to which each stage belongs, in rising order.
    """

    options: Integer[np.ndarray, "M K"]
    shares: Float[np.ndarray, "M K"]
    comparison: Integer[np.ndarray, " M"]

    @classmethod
    def of_pairs(cls, shown: np.ndarray, choice: np.ndarray) -> Stages:
        """Return a stage for each pair."""
        return cls(shown, np.column_stack([1 - choice, choice]), np.arange(len(shown)))

    @classmethod
    def of_rankings(cls, shown: np.ndarray, ranks: np.ndarray) -> Stages:
        """Return the successive choices of the best that is left, in each ranking.

        A tie counts evenly as each of the orders in which it could be broken. So there is a stage
        for every subset of the tied segments that may have been chosen already.
        """
        left, shares, comparison = [], [], []
        for number, (segments, own) in enumerate(zip(shown, ranks, strict=True)):
            for rank in np.unique(own[(segments >= 0) & (own < np.inf)]):
                tied = np.flatnonzero((segments >= 0) & (own == rank))
                for count in range(len(tied)):
                    for taken in itertools.combinations(tied, count):
                        remains = (segments >= 0) & (own >= rank)
                        remains[list(taken)] = False
                        if remains.sum() > 1:
                            each = 1 / math.comb(len(tied), count) / (len(tied) - count)
                            left.append(remains)
                            shares.append(each * (remains & (own == rank)))
                            comparison.append(number)
        return cls(np.where(left, shown[comparison], -1), np.array(shares), np.array(comparison))


def checked_segments(segments: Any) -> Labels:
    """Return the labels of the segments, or raise InputError if they cannot be rated."""
    check_type("segments", segments, Demonstrations, "Demonstrations, with an episode for each")
    seen, owners = segments._episodes()
    if (hidden := seen.action == HIDDEN).any():
        raise InputError(
            f"{segments._place(hidden.argmax())} of the segments has a hidden action, so its "
            "reward is unknown. Fill it in, or drop the segment."
        )
    if (gaps := (np.diff(seen.episode) == 0) & (np.diff(seen.time) > 1)).any():
        raise InputError(
            f"{segments._place(gaps.argmax())} of the segments is followed by a gap, and a rater "
            "scores every step. Add the missing rows, or pass time=False if there are none."
        )
    if (twice := owners.names.astype(str).duplicated()).any():
        raise InputError(
            f"Several subjects have a segment called {owners.names[twice].tolist()[0]!r}. Give "
            "each segment a label of its own."
        )
    return Labels("segment", owners.names, len(owners))


def read_pairs(
    source: Source,
    segments: Demonstrations,
    columns: tuple[str, str, str | None],
    subject: str | None,
    weight: str | None,
) -> Comparisons:
    """Read a table with a row for each pair. See `Preferences.from_table`.

    `columns` names those of the first segment, the second, and the choice. With no column for the
    choice, the pairs are questions that have not been answered, and each is given a tie.
    """
    labels = checked_segments(segments)
    table = read_table(source, list(filter(None, (*columns, subject, weight))), _LABELS)
    shown = np.column_stack([labels.find(table.cells(name), table.place) for name in columns[:2]])
    coding = "Write 0 if the first segment was preferred, 1 if the second was, and 0.5 for a tie."
    try:
        choice = np.full(len(table), 0.5) if columns[2] is None else table.numbers(columns[2])
    except InputError as error:
        raise InputError(f"{error} {coding}") from None
    if (outside := (choice < 0) | (choice > 1)).any():
        raise InputError(
            f"{table.place(outside.argmax())}: {columns[2]!r} is {choice[outside][0]:g}. {coding}"
        )
    rows = np.arange(len(table))
    names = pd.RangeIndex(len(table))
    if "episode" in table and "episode" not in columns:
        codes, distinct = distinct_labels(table, "episode")
        names = distinct[codes]
    return shown, choice, _owners(table, names, rows, subject, weight).distinct()


def read_rankings(
    source: Source,
    segments: Demonstrations,
    columns: tuple[str, str, str],
    subject: str | None,
    weight: str | None,
) -> Comparisons:
    """Read a table with a row for each segment in each ranking. See `Preferences.from_rankings`.

    A segment with no rank gets one of infinity.
    """
    labels = checked_segments(segments)
    episode, segment, rank = columns
    table = read_table(source, list(filter(None, (*columns, subject, weight))), _LABELS)
    ranking, names = distinct_labels(table, episode)
    whose = np.zeros(len(table), int)
    if subject is not None or "subject" in table:
        whose = distinct_labels(table, subject or "subject")[0]
    number, keys = pd.factorize(whose * len(names) + ranking)
    rows = pd.DataFrame({"number": number, "rank": np.inf})
    rows["segment"] = labels.find(table.cells(segment), table.place)
    if (is_ranked := table.stated(rank)).any():
        rows.loc[is_ranked, "rank"] = table.only(is_ranked).numbers(rank)
    _check_rankings(table, rows)

    place = rows.groupby("number").cumcount()
    shown = np.full((len(keys), place.max() + 1), -1)
    ranks = np.zeros(shown.shape)
    shown[number, place] = rows["segment"]
    ranks[number, place] = rows["rank"]
    return shown, ranks, _owners(table, names[keys % len(names)], number, subject, weight)


_LABELS = ["episode", "subject"]
"""The columns that a table of comparisons may have without naming them."""


def _check_rankings(table: Table, rows: pd.DataFrame) -> None:
    """Raise InputError, naming a row, for a ranking that shows no choice or is past a limit."""
    rankings = rows.groupby("number")["rank"]
    sizes = rankings.transform("size")
    tied = rows.groupby(["number", "rank"]).cumcount().where(rows["rank"] < np.inf, 0)
    faults = {
        "this segment is in its ranking twice. If each rater numbers their rankings afresh, name "
        "the raters' column with subject=. Otherwise keep one row.": rows.duplicated(
            ["number", "segment"]
        ),
        "this ranking has only one segment. Add the others, or drop it.": sizes < 2,
        "no segment of this ranking has a rank. Fill one in, or drop it.": (
            rankings.transform("min") == np.inf
        ),
        f"this ranking has over {MOST_RANKED} segments. Split it.": sizes > MOST_RANKED,
        f"over {MOST_TIED} segments share this rank. If they are the worst, leave it empty.": (
            tied >= MOST_TIED
        ),
    }
    for cause, is_faulty in faults.items():
        if is_faulty.any():
            raise InputError(f"{table.place(is_faulty.argmax())}: {cause}")


def _owners(
    table: Table, names: pd.Index, comparison: np.ndarray, subject: str | None, weight: str | None
) -> EpisodeLabels:
    """Return the label, rater and weight of each comparison, given the one that each row is in."""
    weights = None if weight is None else sampling_weights(table, weight, comparison)
    if subject is None and "subject" not in table:
        return EpisodeLabels(names, weights=weights)
    whose, subjects = distinct_labels(table, subject or "subject")
    first_rows = np.unique(comparison, return_index=True)[1]
    return EpisodeLabels(names, subjects, whose[first_rows], weights)


def read_fragments(dataset: Any, mdp: World) -> tuple[Demonstrations, *Comparisons]:
    """Return the segments and the pairs of imitation's data. See `Preferences.from_fragments`."""
    firsts, seconds, chances = (
        field(dataset, [name]) for name in ("fragments1", "fragments2", "preferences")
    )
    if firsts is None or seconds is None or chances is None:
        raise InputError("The data set needs `fragments1`, `fragments2` and `preferences`.")
    chances = np.asarray(chances, float)
    if not len(firsts) == len(seconds) == chances.size > 0:
        raise InputError(
            f"The data set has {len(firsts)} `fragments1`, {len(seconds)} `fragments2` and "
            f"{chances.size} `preferences`. It needs one of each for every pair."
        )
    if not (is_chance := (chances >= 0) & (chances <= 1)).all():
        pair = is_chance.argmin()
        raise InputError(f"The preference of pair {pair} is {chances[pair]}; it must be in [0, 1].")
    segments = _in_table(dataset, mdp) if mdp._is_tabular else _among_samples(dataset, mdp)
    if segments.n_episodes != 2 * len(firsts):
        raise InputError("Some fragment holds the end of one episode and the start of another.")
    shown = np.arange(2 * len(firsts)).reshape(2, -1).T
    return segments, shown, 1 - chances.ravel(), EpisodeLabels(pd.RangeIndex(len(firsts)))


def _in_table(dataset: Any, mdp: Any) -> Demonstrations:
    """Return the fragments as episodes of a tabular world, with the states in which they end."""
    seen, owners = Demonstrations.from_trajectories(dataset, mdp)._episodes()
    following = np.full_like(seen.state, -1)
    is_last = np.diff(seen.episode, append=-1) != 0
    ends = last_states(dataset, mdp)
    if len(ends) == is_last.sum():
        following[is_last] = ends
    return Demonstrations._counted(
        mdp._states, mdp._actions, seen._with(following=following), owners
    )


def _among_samples(dataset: Any, world: Any) -> Demonstrations:
    """Return a sampled world's episodes, or raise InputError unless they are the fragments."""
    given = [np.asarray(obs)[: len(acts)] for _, _, obs, acts in each_trajectory(dataset)]
    observed = np.concatenate(given).reshape(sum(map(len, given)), -1)
    own = world.observations[world.demos._episodes()[0].state]
    if own.shape != observed.shape or not np.allclose(own, observed):
        raise InputError(
            "This world's episodes are not the data set's fragments. Build it with "
            "SampledWorld.from_trajectories(dataset)."
        )
    return world.demos
