"""A world together with its reward."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from irlnx.model import MDP


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A world whose reward is linear in named features.

    Attributes:
        mdp: The world.
        features: [S, A, F].
        weights: The true weight of each feature, by name.
        reward: The reward that they give.
    """

    mdp: MDP
    features: np.ndarray = dataclasses.field(repr=False)
    weights: dict[str, float]
    reward: Any = dataclasses.field(repr=False)

    @property
    def names(self) -> list[str]:
        """The features' names."""
        return list(self.weights)


def linear_task(mdp: MDP, features: np.ndarray, weights: Mapping[str, float]) -> Task:
    """The task whose reward is features @ weights."""
    return Task(mdp, features, dict(weights), features @ np.array(list(weights.values()), float))


def tabled_task(
    rows: Sequence[tuple[Any, str, Any, float, str | None]],
    weights: Mapping[str, float],
    **options: Any,
) -> Task:
    """From rows (state, action, next state, probability, the feature that the action earns)."""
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
