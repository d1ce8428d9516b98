"""Features that are a function of a world's variables, and rewards between the points of a grid."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from irlnx import compiling, memory
from irlnx.errors import InputError
from irlnx.planning.between import interpolated, interpolation
from irlnx.pytree import array_module, each_channel, static
from irlnx.rewards.base import Params, RewardModel, Unknown
from irlnx.worlds import MDP
from irlnx.worlds.variables.functions import Call

MOST_DENSE = 2**24
"""The most numbers in an array of features [S, A, F] that is formed where it need not be."""

_AT_ONCE = 2**19
"""The most states on which a user's function is called at once."""

Column = tuple[int, str]
"""An action's position and a feature's name."""


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureFunctions:
    """The user's functions that give a model's features, which `Linear.from_function` describes.

    Attributes:
        available: The mask [S, A] of the world in which the features were last computed.
        states: That world's labels of states.
        are_saved: Whether a file that holds the model is to name these functions.
    """

    features: Callable[..., Any]
    final: Callable[..., Any] | None
    available: Any = None
    states: Any = None
    are_saved: bool = False

    def suit(self, mdp: MDP) -> bool:
        """Return whether the features that were last computed are those of this world too."""
        same_states = mdp._states is self.states or mdp._states == self.states
        if not same_states or mdp.available.shape != self.available.shape:
            return False
        return mdp.available is self.available or not (mdp.available & ~self.available).any()

    def made_for(self, mdp: MDP) -> Self:
        """Return these functions with a record that they were last computed in this world."""
        return dataclasses.replace(self, available=mdp.available, states=mdp._states)

    def columns(self, mdp: MDP) -> tuple[tuple[str, ...], dict[Column, np.ndarray]]:
        """Return the features' names, and the values [S] of each that an action has.

        A feature that is zero throughout for an action has no column for it. Each column has the
        narrowest dtype that holds it exactly.
        """
        names: dict[str, None] = {}
        found: dict[Column, np.ndarray] = {}
        for action, positions, features in self._calls(mdp):
            for name, values in features.items():
                names[name] = None
                if values.any():
                    values = _narrowest(values)
                    column = found.get((action, name))
                    if column is None:
                        column = np.zeros(mdp.n_states, values.dtype)
                    column = column.astype(np.result_type(column, values), copy=False)
                    column[positions] = values
                    found[action, name] = column
        if not names:
            raise InputError("The function gives no features. Return a dict with at least one.")
        return tuple(names), found

    def _calls(self, mdp: MDP) -> Iterator[tuple[int, np.ndarray, dict[str, np.ndarray]]]:
        """Yield an action, some states in which it is available, and its checked features there."""
        if self.final is not None and not mdp._states.has_final:
            raise InputError(
                "final= needs a world with final payments. Pass final=True where it is built."
            )
        for action in range(mdp.n_actions):
            is_final = mdp._states.has_final and action == mdp.n_actions - 1
            function = self.final if is_final else self.features
            if function is None:
                continue
            offered = np.flatnonzero(mdp.available[:, action])
            for first in range(0, len(offered), _AT_ONCE):
                positions = offered[first : first + _AT_ONCE]
                call = Call("final", mdp._states, positions)
                if not is_final:
                    call = Call(
                        "The function of features", mdp._states, positions, mdp._actions, action
                    )
                yield action, positions, _checked(call, call.run(function))


def _checked(call: Call, features: Any) -> dict[str, np.ndarray]:
    """Return what a function of features gave, or raise InputError unless it is finite numbers."""
    if not isinstance(features, Mapping):
        raise InputError(
            f"{call.name} gives {type(features).__name__} for the states that start with "
            f"{call.place(0)}. Return a dict of features by name, which is {{}} if all are zero."
        )
    found = {str(name): call.numbers(f"feature {name!r}", x) for name, x in features.items()}
    for name, values in found.items():
        if not np.isfinite(values).all():
            place = call.place(np.isfinite(values).argmin())
            raise InputError(
                f"Feature {name!r} of {place} is not finite. Give it a value there, or rule the "
                "action out with available=."
            )
    return found


def _narrowest(values: np.ndarray) -> np.ndarray:
    """Return the values in the first of int8, float32 and float64 that holds them exactly."""
    for dtype in (np.int8, np.float32):
        with np.errstate(all="ignore"):
            narrow = values.astype(dtype)
        if np.array_equal(narrow, values):
            return narrow
    return values.astype(np.float64)


def as_array(mdp: MDP, names: tuple[str, ...], columns: Mapping[Column, np.ndarray]) -> np.ndarray:
    """Return the features as one array [S, A, F]."""
    what = f"An array of {len(names)} features in {mdp.n_states:,} states"
    remedy = "Use rewards.Linear, which stores only those that are not zero."
    memory.require(16.0 * mdp.available.size * len(names), what, remedy, host=True)
    found = np.zeros((*mdp.available.shape, len(names)))
    for (action, name), column in columns.items():
        found[:, action, names.index(name)] = column
    return found


class LinearByAction(RewardModel):
    """A linear reward in a large world, which stores only the features that each action has.

    Attributes:
        columns: The distinct arrays [S] of one feature's values for one action.
        places: For each feature that an action has, the action's position, the feature's name, and
            the position of its column.
        names: The names of all the features.
        n_actions: The number of actions.
        _functions: What computes the features in another world, if it is known.
    """

    columns: tuple[Any, ...]
    places: tuple[tuple[int, str, int], ...] = static()
    names: tuple[str, ...] = static()
    n_actions: int = static()
    _functions: FeatureFunctions | None = static(default=None)

    @classmethod
    def of(cls, mdp: MDP, functions: FeatureFunctions, names: Any, columns: Any) -> Self:
        """Build the model from what `functions.columns(mdp)` gave."""
        distinct: dict[Any, tuple[int, np.ndarray]] = {}
        places = []
        for (action, name), column in columns.items():
            key = column.dtype, hashlib.sha256(column).digest()
            places.append((action, name, distinct.setdefault(key, (len(distinct), column))[0]))
        stored = tuple(column for _, column in distinct.values())
        return cls(stored, tuple(places), names, mdp.n_actions, functions)

    def bind(self, mdp: MDP) -> Self:
        """Return the model with the features of this world, which are computed if they must be."""
        if self._functions is not None and not self._functions.suit(mdp):
            _, columns = self._functions.columns(mdp)
            return self.of(mdp, self._functions.made_for(mdp), self.names, columns)
        if mdp.n_actions != self.n_actions or any(len(x) != mdp.n_states for x in self.columns):
            raise InputError("These features are another world's. Use Linear.from_function again.")
        return self

    def _carries_over(self) -> bool:
        return self._functions is not None

    def _between(self, mdp: MDP, wider: MDP) -> RewardModel:
        return super()._between(mdp, wider) if self._functions is None else self.bind(wider)

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        """Return a weight for each feature, scaled by the inverse of its root mean square."""
        model = self.bind(mdp)
        squares = dict.fromkeys(self.names, 0.0)
        for _, name, column in model.places:
            squares[name] += np.square(model.columns[column], dtype=np.float64).sum()
        count = np.count_nonzero(mdp.available)
        return {name: Unknown(0.0, np.sqrt(count / x) if x else 1.0) for name, x in squares.items()}

    def _linear_weights(self) -> list[str]:
        return list(self.names)

    def __call__(self, params: Params) -> Any:
        """Return the reward [S, A], where `params` has each weight by name."""
        weights = [params[name] for name in self.names]
        xp = array_module(*self.columns, *weights)
        vector = xp.stack([xp.asarray(weight) for weight in weights]) * 1.0
        if xp is np:
            return _weighted_sum(self._with(_functions=None), vector)
        # As one program it needs no array for each product.
        work = len(self.columns[0]) * len(self.places)
        return compiling.run(_weighted_sum, self._with(_functions=None), vector, work=work)


def _weighted_sum(model: LinearByAction, weights: Any) -> Any:
    """Return the model's reward [S, A], given its weights as a vector."""
    xp = array_module(weights)
    by_action = [xp.zeros(len(model.columns[0]), weights.dtype)] * model.n_actions
    for action, name, column in model.places:
        feature = xp.asarray(model.columns[column], weights.dtype)
        by_action[action] = by_action[action] + weights[model.names.index(name)] * feature
    return xp.stack(by_action, -1)


class Interpolated(RewardModel):
    """A bound model that has a reward only at grid points, extended linearly to states between.

    Attributes:
        model: The model.
        weights: What `planning.between.interpolation` gives.
    """

    model: RewardModel
    weights: Any

    @classmethod
    def of(cls, model: RewardModel, mdp: MDP, wider: MDP) -> Self:
        """Extend a model in `mdp` to `wider`, which also has states between its grid's points."""
        return cls(model.bind(mdp), interpolation(mdp, wider))

    def __call__(self, params: Params) -> Any:
        """Return the model's reward, followed by its rows for the states between grid points."""
        return each_channel(lambda x: interpolated(x, self.weights), self.model(params))
