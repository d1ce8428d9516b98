"""A task: a world together with a reward that is linear in features."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.worlds import MDP
from irlnx.worlds.expected_features import ExpectedFeatures


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A world with a true reward, which is linear in named features.

    Attributes:
        mdp: The world.
        features: [S, A, F]. Where features depend on the next state, this is their expectation, but
            `Linear` and `features @ weights` still pay each transition its own reward.
        weights: The true weight of each feature, by name.
        reward: The true reward that the features and weights give: [S, A], or a `TransitionReward`.
    """

    mdp: MDP
    features: np.ndarray = dataclasses.field(repr=False)
    weights: dict[str, float]
    reward: Any = dataclasses.field(repr=False)
    _by_transition: np.ndarray | None = dataclasses.field(default=None, repr=False)
    """The features [N, F] of each of the world's N transitions, if they depend on the next state.
    """

    def __post_init__(self) -> None:
        """Make `features` carry each transition's own features, if an action has several outcomes.

        This is done only if `features` equals their expectation over next states, so features that
        a user has replaced are left alone.
        """
        if self._by_transition is not None and len(self.mdp._pair) > self.mdp.available.sum():
            features = ExpectedFeatures.of(self.mdp, self._by_transition)
            if features.shape == np.shape(self.features) and np.allclose(features, self.features):
                vars(self)["features"] = features

    @property
    def transition_features(self) -> pd.DataFrame:
        """A DataFrame of each transition's features, indexed by state, action and next state.

        `Linear` takes it. An agent with an aggregator needs it, since that agent cares what each
        step pays, and not only what it pays on average.
        """
        values = self._by_transition
        if values is None:
            values = self.features.reshape(-1, len(self.weights))[self.mdp._pair]
            paid = values @ np.array(list(self.weights.values()))
            if not np.allclose(getattr(self.reward, "values", paid), paid):
                raise InputError(
                    "This task's reward depends on the next state, and it has only the expectation "
                    "of its features. Build it again, or use Linear.from_table."
                )
        index = pd.MultiIndex.from_frame(self.mdp.transitions.drop(columns="probability"))
        return pd.DataFrame(values, index, self.names)

    @property
    def names(self) -> list[str]:
        """The names of the features, in the order of the last axis of `features`."""
        return list(self.weights)


def linear_task(mdp: MDP, features: np.ndarray, weights: Mapping[str, float]) -> Task:
    """Return the task in `mdp` whose reward is `features` [S, A, F] times the named `weights`."""
    return Task(mdp, features, dict(weights), features @ np.array(list(weights.values()), float))


def tabled_task(
    rows: Sequence[tuple[Any, str, Any, float, str | None]],
    weights: Mapping[str, float],
    **options: Any,
) -> Task:
    """Build a task from a list of transitions, in which each action earns at most one feature.

    Args:
        rows: Tuples of (state, action, next state, probability, feature). The named feature is 1
            for that state and action, and the others are 0. None names no feature.
        weights: The reward of each feature, by name.
        options: Passed to `MDP.from_table`, such as `terminal` and `initial`.
    """
    table = pd.DataFrame(rows, columns=["state", "action", "next_state", "probability", "earns"])
    mdp = MDP.from_table(table, **options)
    features = np.zeros((mdp.n_states, mdp.n_actions, len(weights)))
    paid = table.dropna()
    features[
        mdp.states.get_indexer(paid["state"]),
        mdp.actions.get_indexer(paid["action"]),
        pd.Index(list(weights)).get_indexer(paid["earns"]),
    ] = 1
    return linear_task(mdp, features, weights)
