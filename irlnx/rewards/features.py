"""The base class of reward models with features, and ways to make features of observations."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.pytree import Node, array_module, is_traced, static
from irlnx.rewards.base import Params, RewardModel
from irlnx.tables.labels import RowLabels
from irlnx.worlds import MDP, SampledWorld, labelled
from irlnx.worlds.checks import as_numbers
from irlnx.worlds.sampled import outcomes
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
        xp = array_module(chosen)
        with_one = xp.pad(chosen, ((0, 0), (1, 0)), constant_values=1)
        return xp.kron(xp.eye(self.n_actions), with_one[:, None])[..., 1:]


@dataclasses.dataclass(frozen=True)
class WithActions:
    """A feature function of the coordinates `columns`, and of a continuous action to second order.

    Its features are the coordinates, the action's entries, and each entry times each coordinate
    and each entry from itself on.
    """

    columns: tuple[int, ...]

    def __call__(self, observations: np.ndarray, acts: np.ndarray) -> np.ndarray:
        """Return the features [n, F] of observations [n, D] and actions [n, M]."""
        chosen = observations[:, list(self.columns)]
        xp = array_module(chosen, acts)
        products = [acts[:, [i]] * xp.hstack([chosen, acts[:, i:]]) for i in range(acts.shape[1])]
        return xp.hstack([chosen, acts, *products])

    @staticmethod
    def names(coordinates: list[str], entries: list[str]) -> list[str]:
        """Return the features' names, given those of the coordinates and the action's entries."""
        products = [f"{u}*{x}" for i, u in enumerate(entries) for x in coordinates + entries[i:]]
        return [*coordinates, *entries, *products]


class Moved(Node):
    """What averages a nonlinear model's reward over where a transition leads.

    `worlds.sampled.outcomes` has the method. It is regressed anew for each value of the parameters.

    Attributes:
        after: The model, bound to the logged transitions.
        before: The same, as if each had stayed where it was.
        actions: The position of each transition's action, if they are discrete.
        smoother: What regresses the rewards of the transitions.
        predictor: What evaluates that regression at the world's observations.
    """

    after: RewardModel
    before: RewardModel
    actions: Any
    smoother: outcomes.Smoother
    predictor: outcomes.Predictor

    @classmethod
    def of(cls, model: Any, world: SampledWorld) -> Self:
        """Bind an unbound `model` to the transitions that `world` logged."""
        log, gain = outcomes.known_transitions(world)
        after, before = map(model.bind, outcomes.at_transitions(world, log))
        maps = outcomes.Smoother.of(world, log, gain), outcomes.Predictor.of(world)
        return cls(after, before, None if world._box else log.action, *maps)

    def in_states(self, states: Any) -> Self:
        """Return the same for only some of the world's observations."""
        return self._with(predictor=self.predictor.in_states(states))

    def __call__(self, staying: Any, params: Params) -> Any:
        """Return the reward [S, A] at the world's observations, averaged over next observations.

        `staying` is the reward [S, A] that each action would pay if the next observation were the
        same as the present one. It is a regressor, so that whatever part of the reward does not
        depend on the next observation stays exact. `params` are the reward model's parameters.
        """
        after, before = (
            outcomes.of_action_taken(x(params), self.actions) for x in (self.after, self.before)
        )
        averaging = outcomes.Averaging.of(lambda: [(self.smoother, after, before)])
        return averaging(self.predictor, staying)


class OfFeatures(RewardModel):
    """Base class of reward models of features, which puts the features in a world's order.

    The features may be a plain array, have labelled rows, have a row for each transition, or be a
    function of observations.

    Attributes:
        features: The array of features. If they are a function, it is None until `bind`.
        _rows: The index of a DataFrame of features, until the model is bound.
        _mdp: The world, if the features have a row for each of its transitions.
        _function: For a sampled world, the function from observations to their features.
        _moved: What averages over next observations, once a model that is not linear in the
            features is bound.
    """

    features: Any
    _rows: RowLabels | None = static(init=False, repr=False, default=None, kw_only=True)
    _mdp: MDP | None = dataclasses.field(init=False, repr=False, default=None, kw_only=True)
    _function: Any = static(init=False, repr=False, default=None, kw_only=True)
    _moved: Moved | None = dataclasses.field(init=False, repr=False, default=None, kw_only=True)

    def _reads_next(self, world: SampledWorld) -> bool:
        return self._function is not None and bool(world._reads(self._function).next_obs)

    def _bound_on_average(self, world: Any) -> Self | None:
        """Return the model bound so as to average its reward over next observations, if it must."""
        if world._is_tabular or not world._averages(self._function):
            return None
        unbound = self._with(_moved=None)
        return unbound.bind(world._staying)._with(_moved=Moved.of(unbound, world))

    def _on_average(self, reward: Any, params: Params) -> Any:
        """Return the `reward` of the features, or if they read it its mean over `next_obs`."""
        return reward if self._moved is None else self._moved(reward, params)

    def _cut_to(self, states: Any, **fields: Any) -> Self:
        """Return the bound model for only the states with these indices, with other `fields`."""
        moved = self._moved and self._moved.in_states(states)
        return self._with(features=self.features[states], _moved=moved, **fields)

    def _ordered(self, mdp: MDP) -> Self:
        """Return the model with its features as an array in the order of the world `mdp`.

        Labelled rows are matched to the world's states, actions or transitions, and a feature
        function is evaluated at a sampled world's observations. A plain array is left as it is.
        """
        if not mdp._is_tabular or self._function is not None:
            return self._with(features=self._evaluated(mdp), _moved=None)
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
        features = world._evaluated(self._function, "The features", 1)
        features = features if is_traced(features) else as_numbers("features", features)
        count, n_actions = world.available.shape
        if world._reads(self._function).acts and features.ndim != 3:
            raise InputError(
                "The features of n observations and actions must have the shape [n, F], even if F "
                "is 1."
            )
        if features.shape[:-1] not in ((count,), (count, n_actions)) or not features.size:
            raise InputError(
                f"The features of {count} observations have shape {features.shape}; it must be "
                f"[n, A, F] = [{count}, {n_actions}, F], or [n, F] if no action bears on them."
            )
        return features
