"""Comparisons of segments of behaviour: pairs, with ties, and rankings of several."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Integer

from irlnx.data import comparisons
from irlnx.data.comparisons import Stages
from irlnx.data.demonstrations import Demonstrations
from irlnx.data.grouping import Grouped
from irlnx.errors import InputError
from irlnx.pytree import AnyArray, Node, is_traced, static
from irlnx.tables.episodes import EpisodeLabels
from irlnx.tables.reader import Source

if TYPE_CHECKING:
    from irlnx.worlds import World


class Preferences(Grouped, Node):
    """Raters' comparisons of segments of behaviour, to which a reward and a rater are fitted.

    They go where demonstrations go, alone or in a list with them. The agent is then the rater. It
    gives each segment a score G by its discount or its aggregator, and

        P(second is preferred) = logistic(beta * (G_second - G_first))

    Build them with a `from_` method or `irlnx.simulate`. Each comparison counts as one episode, so
    indexing picks comparisons by position, as in `prefs[:100]`.

    Attributes:
        segments: What was compared. Each of its episodes is one segment.
    """

    segments: Demonstrations
    _shown: Integer[AnyArray, "N K"]  # The segments in each comparison, filled up with -1.
    _answers: Float[AnyArray, "N *K"]  # A pair's `choice`, or each segment's rank.
    _episode_labels: EpisodeLabels | None = static()

    @classmethod
    def from_table(
        cls,
        source: Source,
        segments: Demonstrations,
        first: str = "first",
        second: str = "second",
        choice: str = "choice",
        *,
        subject: str | None = None,
        weight: str | None = None,
    ) -> Self:
        """Read pairs from a file or DataFrame that has a row for each comparison.

        Args:
            source: A path or a DataFrame.
            segments: The segments. The table names each by the label of its episode.
            first: The name of the column with one segment of each pair.
            second: The name of the column with the other.
            choice: The name of the column that has 0 if the first was preferred, 1 if the second
                was, and 0.5 for a tie. Any other number between is the share of raters who
                preferred the second.
            subject: The name of the column that says who rated; by default `subject`, if there is
                one.
            weight: The name of a column with each comparison's sampling weight.

        >>> from irlnx import envs
        >>> visits = [[("s0", "buy"), ("s1", "home")], [("s0", "home")]]
        >>> segments = Demonstrations.from_episodes(visits, envs.gym().mdp)
        >>> pairs = pd.DataFrame({"first": [0, 1], "second": [1, 0], "choice": [1, 0.5]})
        >>> Preferences.from_table(pairs, segments)
        Preferences(2 pairs of 2 segments)
        """
        columns = first, second, choice
        return cls(segments, *comparisons.read_pairs(source, segments, columns, subject, weight))

    @classmethod
    def from_rankings(
        cls,
        source: Source,
        segments: Demonstrations,
        episode: str = "episode",
        segment: str = "segment",
        rank: str = "rank",
        *,
        subject: str | None = None,
        weight: str | None = None,
    ) -> Self:
        """Read rankings from a file or DataFrame that has a row for each segment in each of them.

        A ranking is a choice of the best segment, then of the best of the rest, and so on, which is
        the model of Plackett and Luce.

        Args:
            source: A path or a DataFrame.
            segments: As for `from_table`.
            episode: The name of the column that tells rankings apart.
            segment: The name of the column of segments.
            rank: The name of the column of ranks, in which the lowest number is the best. Segments
                of equal rank are tied. An empty cell is below all others, in no known order, so a
                choice of the best of several has one rank filled in.
            subject: As for `from_table`. Each rater may number their rankings afresh.
            weight: As for `from_table`.

        >>> segments = irlnx.simulate(0, task.mdp, task.reward, agent, episodes=3)
        >>> rows = pd.DataFrame({"episode": 0, "segment": [2, 0, 1], "rank": [1, 2, 3]})
        >>> Preferences.from_rankings(rows, segments).n_episodes
        1
        """
        columns = episode, segment, rank
        return cls(segments, *comparisons.read_rankings(source, segments, columns, subject, weight))

    @classmethod
    def from_fragments(cls, dataset: Any, mdp: World) -> Self:
        """Build pairs from imitation's `PreferenceDataset`, or from anything with its attributes.

        Args:
            dataset: It has the trajectories `fragments1` and `fragments2`, and for each pair the
                chance that the first is preferred, as `preferences`.
            mdp: A tabular world, or `SampledWorld.from_trajectories(dataset)`.

        >>> from types import SimpleNamespace
        >>> first, second = ([{"obs": [0, x], "acts": [a]}] for x, a in [(1, 0), (3, 3)])
        >>> dataset = SimpleNamespace(fragments1=first, fragments2=second, preferences=[1.0])
        >>> Preferences.from_fragments(dataset, irlnx.envs.gym().mdp).to_frame()["choice"].tolist()
        [0.0]
        """
        return cls(*comparisons.read_fragments(dataset, mdp))

    @property
    def _are_pairs(self) -> bool:
        """Whether these are pairs, and not rankings."""
        return self._answers.ndim == 1

    @functools.cached_property
    def _stages(self) -> Stages:
        """The choices of one segment among several, of which the comparisons consist."""
        stages_of = Stages.of_pairs if self._are_pairs else Stages.of_rankings
        return stages_of(np.asarray(self._shown), np.asarray(self._answers))

    @functools.cached_property
    def _chosen(self) -> tuple[np.ndarray, np.ndarray]:
        """The stage and the place of each observation: a segment that got some of a choice."""
        stage, place = np.nonzero(self._stages.shares)
        return stage, place

    @property
    def n_decisions(self) -> int:
        """How many choices there are: one for a pair, and up to K - 1 for a ranking of K."""
        return round(float(self._stages.shares.sum()))

    @property
    def _episode_of(self) -> np.ndarray:
        """The comparison to which each observation belongs."""
        return self._stages.comparison[self._chosen[0]]

    @property
    def _shares(self) -> np.ndarray:
        return self._stages.shares[self._chosen]

    @property
    def _observed(self) -> Any:
        """The segments that were compared, and the answers."""
        return self.segments._observed, self._shown, self._answers

    @property
    def _visits(self) -> Demonstrations:
        return self.segments

    @property
    def _steps(self) -> int:
        """The latest time in any segment, plus 1."""
        return self.segments._steps

    def _check_world(self, mdp: World) -> None:
        """Raise InputError unless these preferences can be used in the world `mdp`."""
        if is_traced(self):
            raise InputError(
                "Preferences are laid out before tracing. Close over them rather than passing them "
                "as an argument to jit."
            )
        self.segments._check_world(mdp)

    def __getitem__(self, picked: Any) -> Self:
        """Return the comparisons that an index, a slice, a list of indices or a mask selects."""
        labels = self._labels()
        at = np.atleast_1d(np.arange(len(labels))[picked])
        if at.ndim > 1 or not at.size:
            raise InputError(f"Pick a list of at least one of the {len(labels):,} comparisons.")
        owners = labels.only(at).distinct()
        return type(self)(self.segments, self._shown[at], self._answers[at], owners)

    @classmethod
    def _in_common(cls, parts: list[Self]) -> list[Self]:
        """Return sets of preferences as they are, since `_joined` gives them common segments."""
        return parts

    @classmethod
    def _joined(cls, parts: Sequence[Self], owners: EpisodeLabels) -> Self:
        """Join the comparisons of `parts` in order, and give them the labels `owners`."""
        if len({part._are_pairs for part in parts}) > 1:
            raise InputError("Some of these preferences are pairs, and some rankings. Keep to one.")
        distinct = list({id(part.segments): part.segments for part in parts}.values())
        firsts = np.cumsum([0, *(len(x._labels()) for x in distinct)])
        first_of = {id(x): first for x, first in zip(distinct, firsts, strict=False)}
        width = max(part._shown.shape[1] for part in parts)
        shown, answers = [], []
        for part in parts:
            padding = (0, 0), (0, width - part._shown.shape[1])
            moved = np.where(part._shown < 0, -1, part._shown + first_of[id(part.segments)])
            shown.append(np.pad(moved, padding, constant_values=-1))
            answers.append(part._answers if part._are_pairs else np.pad(part._answers, padding))
        numbered = EpisodeLabels(pd.RangeIndex(firsts[-1]))
        segments = Demonstrations._joined(Demonstrations._in_common(distinct), numbered)
        return cls(segments, np.concatenate(shown), np.concatenate(answers), owners)

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame that `from_table`, or for rankings `from_rankings`, can read.

        Any sampling weights are in a column that `weight="weight"` reads.

        >>> prefs = irlnx.simulate(0, task.mdp, task.reward, agent, episodes=10, pairs=3)
        >>> prefs.to_frame().columns.tolist()
        ['episode', 'first', 'second', 'choice']
        """
        labels = self._labels()
        names = self.segments._labels().names
        rows: Any = np.arange(len(labels))
        if self._are_pairs:
            first, second = self._shown.T
            columns = {"first": names[first], "second": names[second], "choice": self._answers}
        else:
            rows, place = np.nonzero(self._shown >= 0)
            ranks = self._answers[rows, place]
            columns = {"segment": names[self._shown[rows, place]]}
            columns["rank"] = np.where(ranks < np.inf, ranks, np.nan)
        if labels.weights is not None:
            columns["weight"] = labels.weights[rows]
        return labels.frame(rows).assign(**columns)

    def __repr__(self) -> str:
        count = len(self._shown)
        noun = ("pair" if self._are_pairs else "ranking") + ("" if count == 1 else "s")
        raters = "" if self.subjects is None else f", by {len(self.subjects):,} raters"
        return f"Preferences({count:,} {noun} of {self.segments.n_episodes:,} segments{raters})"
