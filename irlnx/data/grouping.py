"""What every kind of evidence knows of its observations: whose they are, and what they weigh."""

from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Integer

from irlnx.errors import InputError, check_choice
from irlnx.tables.episodes import EpisodeLabels


class Grouped:
    """Base class of data sets whose observations belong to episodes, and those to subjects.

    An observation is one decision, or one row of other evidence. A subclass has `_episode_labels`,
    which is None if only counts of observations are known, and defines `n_decisions`, `_episode_of`
    and `_observed`.
    """

    _episode_labels: EpisodeLabels | None
    _is_choices: ClassVar[bool] = False
    """Whether the observations are an agent's choices of actions."""
    _truth: ClassVar[dict[str, Any] | None] = None  # It is no field, so a copy by JAX forgets it.

    @property
    def n_decisions(self) -> float:
        """How many observations there are."""
        raise NotImplementedError

    @property
    def _episode_of(self) -> Integer[np.ndarray, " observations"]:
        """The position of each observation's episode."""
        raise NotImplementedError

    @property
    def _has_goals(self) -> bool:
        """Whether each episode is heading for a goal of its own."""
        return False

    @property
    def _shares(self) -> Float[np.ndarray, " observations"]:
        """How much of a decision each observation is. It is 1, unless a choice was shared out."""
        return np.ones(len(self._episode_of))

    @property
    def _visits(self) -> Any:
        """The `Demonstrations` whose states the observations are about, or None if none are."""
        return None

    @property
    def _observed(self) -> Any:
        """The observed data as a pytree of arrays, compared to tell if two fits share data."""
        raise NotImplementedError

    @property
    def n_episodes(self) -> int | None:
        """How many episodes there are, or None if only counts are known."""
        return None if self._episode_labels is None else len(self._episode_labels)

    @property
    def subjects(self) -> pd.Index | None:
        """The subjects' labels, or None if they are not known."""
        return None if self._episode_labels is None else self._episode_labels.subjects

    @property
    def _weighted(self) -> bool:
        """Whether some episodes have a larger sampling weight than others."""
        weights = None if self._episode_labels is None else self._episode_labels.weights
        return weights is not None and bool(np.ptp(weights))

    def _simulated_by(self, truth: dict[str, Any] | None) -> Self:
        """Record in place what simulated these data, and return them.

        `truth` has the true `reward`, and the agent's `params` and `kind` of discount; or is None.
        """
        vars(self)["_truth"] = truth
        return self

    def _labels(self) -> EpisodeLabels:
        """Return each episode's label, subject and weight. Raise if only counts are known."""
        if self._episode_labels is None:
            raise InputError(
                "These demonstrations are counts, with no episodes. Build them from a table, or "
                "use .counts()."
            )
        return self._episode_labels

    def _weights(self) -> Float[np.ndarray, " observations"]:
        """Return each observation's share times its sampling weight, which is 1 on average."""
        shares = self._shares
        weights = observation_weights(self._episode_of, self._labels())
        return shares if weights is None else shares * weights / np.average(weights, weights=shares)

    def _groups(self, by: str | None) -> Integer[np.ndarray, " episodes"]:
        """Return each episode's cluster, numbered from 0: its subject, or the episode itself.

        `by` is "subject" or "episode". None means subjects if there are several, and else episodes.
        Raise InputError if subjects are asked for and the data have none.
        """
        labels = self._labels()
        check_choice("by", by or "episode", ("subject", "episode"))
        if by == "subject" and labels.subjects is None:
            raise InputError(
                "These data have no subjects. Name that column with subject= where they are read, "
                "as in Demonstrations.from_table. If each subject has one episode, pass that "
                "column as both episode= and subject=."
            )
        if by is None and (labels.subjects is None or len(labels.subjects) < 2):
            by = "episode"
        return np.arange(len(labels)) if by == "episode" else labels.owner


def observation_weights(episode: np.ndarray, labels: EpisodeLabels) -> np.ndarray | None:
    """Return each observation's sampling weight, which is its episode's, divided by their mean.

    `episode` has each observation's index into `labels`. Return None if there are no weights, or if
    all are equal.
    """
    if labels.weights is None or not np.ptp(labels.weights):
        return None
    weights = labels.weights[episode]
    return weights / weights.mean()
