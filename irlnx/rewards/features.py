"""The base class of reward models with features, and two ways to make features of observations."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.pytree import static
from irlnx.rewards.base import RewardModel
from irlnx.tables.labels import RowLabels
from irlnx.worlds import MDP, SampledWorld, labelled
from irlnx.worlds.checks import as_numbers
from irlnx.worlds.sampled.bases import standard_scales


@dataclasses.dataclass(frozen=True, eq=False)
class Standardised:
    """A feature function that picks some coordinates of each observation and standardises them.

    It maps observations [n, D] to `(observations[:, columns] - mean) * scales`.
    """

    columns: tuple[int, ...]
    mean: np.ndarray
    scales: np.ndarray

    @classmethod
    def over(cls, world: SampledWorld, columns: tuple[int, ...] | None = None) -> Self:
        """Return the function that standardises these `columns` over a sampled world's anchors.

        The anchors are the observations at which the world computes values. Over them each feature
        has a mean of 0 and a standard deviation of 1. By default every coordinate is used.
        """
        columns = columns or tuple(range(len(world.coordinates)))
        anchors = world._approximation.anchors[:, list(columns)]
        return cls(columns, anchors.mean(0), standard_scales(anchors))

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """Return the standardised features [n, F] of observations [n, D]."""
        return (observations[:, list(self.columns)] - self.mean) * self.scales


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """A feature function that picks the coordinates `columns` of each observation.

    With `n_actions` of None the features do not depend on the action. Otherwise each action has its
    own copy of them, which is zero for other actions, and each action but the first has a constant.
    """

    columns: tuple[int, ...]
    n_actions: int | None

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """Return the features of observations [n, D]: [n, F], or [n, A, F] given `n_actions`."""
        chosen = observations[:, list(self.columns)]
        if self.n_actions is None:
            return chosen
        with_one = np.pad(chosen, ((0, 0), (1, 0)), constant_values=1)
        return np.kron(np.eye(self.n_actions), with_one[:, None])[..., 1:]


class OfFeatures(RewardModel):
    """Base class of reward models of features, which puts the features in a world's order.

    The features may be a plain array, have labelled rows, have a row for each transition, or be a
    function of observations.

    Attributes:
        features: The array of features. If they are a function, it is None until `bind`.
        _rows: The index of a DataFrame of features, until the model is bound.
        _mdp: The world, if the features have a row for each of its transitions.
        _function: For a sampled world, the function from observations to their features.
    """

    features: Any
    _rows: RowLabels | None = static(init=False, repr=False, default=None, kw_only=True)
    _mdp: MDP | None = dataclasses.field(init=False, repr=False, default=None, kw_only=True)
    _function: Any = static(init=False, repr=False, default=None, kw_only=True)

    def _ordered(self, mdp: MDP) -> Self:
        """Return the model with its features as an array in the order of the world `mdp`.

        Labelled rows are matched to the world's states, actions or transitions, and a feature
        function is evaluated at a sampled world's observations. A plain array is left as it is.
        """
        if not mdp._is_tabular or self._function is not None:
            return self._with(features=self._evaluated(mdp))
        if self._mdp is not None and self._mdp._pair is not mdp._pair and self.features.ndim == 2:
            index = pd.MultiIndex.from_frame(self._mdp.transitions[list(labelled.KEYS)])
        elif self._rows is not None:
            index = self._rows.index
        else:
            return self if self._mdp is None else self._with(_mdp=mdp)
        try:
            values, by_transition = labelled.from_index(mdp, index, self.features, "features")
        except InputError as error:
            if self._mdp is None:
                raise
            raise InputError(
                f"These features are by transition, and were made for another world: {error} To "
                "use a task's expected features in any world of its size, pass "
                "np.array(task.features)."
            ) from None
        return self._with(features=values, _rows=None, _mdp=mdp if by_transition else None)

    def _evaluated(self, world: Any) -> np.ndarray:
        """Return the feature function's values at a sampled world's observations.

        They are [n, A, F] or [n, F]. Raise InputError if they have another shape, if the model's
        features are not a function, or if `world` is tabular.
        """
        if self._function is None:
            raise InputError(
                "In a SampledWorld the features must be a function, from observations [n, D] to "
                "[n, A, F] or [n, F], so that the reward is known at new observations too."
            )
        if world._is_tabular:
            raise InputError(
                "Features that are a function are for a SampledWorld. For an MDP, pass an array "
                "[S, A, F]."
            )
        features = as_numbers("features", world._evaluated(self._function, "The features"))
        count, n_actions = world.available.shape
        if features.shape[:-1] not in ((count,), (count, n_actions)) or not features.size:
            raise InputError(
                f"The features of {count} observations have shape {features.shape}; it must be "
                f"[n, A, F] = [{count}, {n_actions}, F], or [n, F] if no action bears on them."
            )
        return features
