"""Rewards that are a weighted sum of features."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.sparse import issparse

from irlnx.data import Demonstrations
from irlnx.errors import InputError, check_choice
from irlnx.planning.arguments import check_tabular
from irlnx.pytree import array_module, is_traced, static
from irlnx.rewards.base import Params, RewardModel, Unknown
from irlnx.rewards.features import OfFeatures
from irlnx.rewards.of_variables import MOST_DENSE, FeatureFunctions, LinearByAction, as_array
from irlnx.tables.labels import RowLabels
from irlnx.tables.reader import Source, read_table
from irlnx.worlds import MDP, labelled, timed
from irlnx.worlds.checks import as_numbers
from irlnx.worlds.expected_features import has_transitions
from irlnx.worlds.sampled import bases

_SUSPECT = 1000
"""A feature that is this many times larger than in any visited state may be out of reach there."""

_MOST_ENDS = 1000
"""At how many terminal observations an unused feature is looked for."""


class Linear(OfFeatures):
    """A reward model that is a weighted sum of features: `features @ weights`.

    Each weight is a parameter, under its feature's name.

    Args:
        features: [S, A, F]; [S, F] for features of the state alone; or [S, A, S', F] for those of a
            transition. In a world from `with_time` they may be [T, S, A, F]. Or a DataFrame with a
            column for each, indexed by state, by state and action, or by state, action and next
            state. For a `SampledWorld`, a function from observations [n, D] to [n, A, F] or [n, F].
            With continuous actions it is `features(obs, acts)`, to [n, F]. If it has a parameter
            `next_obs`, the reward depends on the observation that follows.
        names: F names; by default a DataFrame's own, or else `"w0"`, `"w1"`, ... If they are some
            of a DataFrame's columns, they select those.

    >>> print(Linear([[[1, 0], [0, 1]]], names=["tea", "cake"])({"tea": 2.0, "cake": 3.0}))
    [[2. 3.]]
    """

    features: Any
    names: Any = static(default=None)
    _functions: Any = static(init=False, repr=False, default=None, kw_only=True)

    def __post_init__(self) -> None:
        """Convert the features to an array, or keep them as a function, and check the names."""
        features = self.features
        given = [self.names] if isinstance(self.names, str) else self.names
        given = None if given is None else list(map(str, given))
        if callable(features):
            vars(self).update(features=None, names=given and tuple(given), _function=features)
            return
        if has_transitions(features) and features.ndim == 3:
            vars(self)["_mdp"] = features.mdp
            features = features.by_transition
        elif isinstance(features, pd.DataFrame):
            features, given = _named_columns(features, given)
            vars(self)["_rows"] = RowLabels(features.index)
        features = as_numbers("features", features.toarray() if issparse(features) else features)
        if features.ndim not in (2, 3, 4) or not features.size:
            raise InputError(f"features has shape {features.shape}; it must be [S, A, F].")
        vars(self).update(features=features, names=_names(given, features.shape[-1]))

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other `features` or `names`.

        Unless the features are replaced, they keep their labels, their world or their function.

        Args:
            **changes: The new `features` or `names`.

        >>> model.replace(names=["a", "b", "c"]).names
        ('a', 'b', 'c')
        """
        if self._function is not None:
            changes = {"features": self._function} | changes
        new = super().replace(**changes)
        return new if "features" in changes else new._with(_rows=self._rows, _mdp=self._mdp)

    @classmethod
    def from_function(
        cls, features: Callable[..., Any], mdp: MDP, *, final: Callable[..., Any] | None = None
    ) -> RewardModel:
        """Build the model from a function of the world's variables.

        The model keeps the function. So it gives exact features at decisions between grid points,
        and carries over to a world with other states, such as one with a longer horizon.

        Args:
            features: `features(x, action)` returns a dict of features by name. As for
                `MDP.from_function`, `x` has an array for each variable, and `action` is one label.
                A feature that an action's dict leaves out is zero for that action.
            mdp: The world.
            final: `final(x)` returns the features of the final payment, in a world that has one.

        >>> shop = MDP.from_function(lambda x, action: {}, {"price": [1, 2]}, ["hold", "sell"])
        >>> model = Linear.from_function(lambda x, a: {"money": x["price"] * (a == "sell")}, shop)
        >>> model({"money": 3.0}).tolist()
        [[0.0, 3.0], [0.0, 6.0]]
        """
        check_tabular(mdp, "Linear.from_function")
        if not callable(features) or not (final is None or callable(final)):
            raise InputError("from_function takes a function of (x, action) first, then the world.")
        functions = FeatureFunctions(features, final).made_for(mdp)
        names, columns = functions.columns(mdp)
        if cls is Linear and columns and mdp.available.size * len(names) > MOST_DENSE:
            return LinearByAction.of(mdp, functions, names, columns)
        return cls(as_array(mdp, names, columns), names)._with(_functions=functions)

    @classmethod
    def from_table(cls, source: Source, mdp: MDP, names: Iterable[str] | None = None) -> Self:
        """Build the model from a table of features, whose rows have the labels of the world `mdp`.

        Args:
            source: A file or DataFrame with a `state` column, perhaps an `action` one, and one for
                each feature. Every available pair needs a row; or, with a `next_state` column,
                every transition does. In a world with variables, columns for some of those take
                the place of `state`, and a row holds for every state that has its values.
            mdp: The world.
            names: The columns that are features. By default all the others are, except the
                `probability` of a transition.

        >>> rows = irlnx.envs.gym().mdp.transitions[["state", "action"]]
        >>> rows = rows.assign(stays_home=rows["action"] == "home")
        >>> Linear.from_table(rows, irlnx.envs.gym().mdp).names
        ('stays_home',)
        """
        names = [names] if isinstance(names, str) else [] if names is None else list(names)
        if mdp._states.has_variables:
            return cls(*labelled.from_variables(mdp, source, names))
        table = read_table(source, ["state", *names], labelled.KEYS if names else None)
        keys = [key for key in labelled.KEYS if key in table]
        if keys == ["state", "next_state"]:
            raise InputError(
                f"{table.origin} has a column 'next_state' and no column 'action'. Add that, or "
                "drop 'next_state' if the features are of the state alone."
            )
        not_features = [*keys, "probability"] if len(keys) == 3 else keys
        names = names or table.other_columns(*not_features)
        if not names:
            raise InputError(f"{table.origin} has no features. Add a column for each.")
        rows = np.stack([table.numbers(name) for name in names], -1)
        cells = list(map(table.cells, keys or ["state"]))
        values, by_transition = labelled.from_keys(mdp, cells, rows, table.origin, table.place)
        if by_transition:
            return cls(values, names)._with(_mdp=mdp)
        return cls(values if len(keys) == 2 else values[:, None].repeat(mdp.n_actions, 1), names)

    def bind(self, mdp: MDP) -> Self:
        """Return the model with its features in the order of `mdp`, checked and ready to call.

        Features of unavailable actions become zero. Raise InputError if the features do not have
        the world's shape, or if one is not finite.
        """
        if type(self) is not Linear and (averaging := self._bound_on_average(mdp)) is not None:
            return averaging
        model = self._for_variables(mdp)._ordered(mdp)
        model = model._with(names=_names(self.names, model.features.shape[-1]))
        shape, features = (*mdp.available.shape, mdp.n_states), model.features
        if model._mdp is None and features.shape[:-1] != shape[: features.ndim - 1]:
            raise InputError(
                f"features has shape {features.shape}; this world needs "
                f"[S, A, F] = [{shape[0]}, {shape[1]}, F]."
            )
        if features.ndim == 4:
            features = features.reshape(-1, *features.shape[2:])[mdp._pair, mdp._target]
            model = model._with(_mdp=mdp)
        if model._mdp is None:
            features = features.reshape(len(features), -1, len(model.names))
            if features.shape[1] != mdp.n_actions or not mdp.available.all():
                features = array_module(features).where(mdp.available[..., None], features, 0)
        if not is_traced(features) and not np.isfinite(features).all():
            *at, index = np.argwhere(~np.isfinite(features))[0]
            pair = at if model._mdp is None else divmod(mdp._pair[at[0]], mdp.n_actions)
            raise InputError(
                f"Feature {model.names[index]!r} of {mdp._name(*pair)} is not finite. Fill it in."
            )
        return model._with(features=features)

    def _for_variables(self, mdp: MDP) -> Self:
        """Return the model with features for each state of a world with variables, if it lacks any.

        They are computed by its function, or those of the original states are spread over time.
        """
        if not mdp._is_tabular or self.features is None:
            return self
        if self._functions is not None and not self._functions.suit(mdp):
            names, columns = self._functions.columns(mdp)
            for name in names:
                check_choice("feature", name, self.names)
            features = as_array(mdp, self.names, columns)
            return self._with(features=features, _functions=self._functions.made_for(mdp))
        states = mdp._states
        if states.has_variables and self._rows and not states.says_nothing(self._rows.index):
            names = _names(self.names, self.features.shape[-1])
            table = pd.DataFrame(self.features, self._rows.index, names).reset_index()
            return self._with(features=labelled.from_variables(mdp, table, names)[0], _rows=None)
        shape = timed.base_shape(mdp)
        if shape is None or self._mdp is not None or self._functions is not None:
            return self
        features = self.features
        if features.shape[:-1] == mdp.available.shape or features.shape[:-1] not in (
            shape,
            shape[1:],
            shape[1:2],
        ):
            return self
        features = features[:, None] if features.ndim == 2 else features
        by_feature = np.moveaxis(np.broadcast_to(features, (*shape, features.shape[-1])), -1, 0)
        return self._with(features=np.moveaxis(mdp.timed_reward(by_feature), 0, -1), _rows=None)

    def _carries_over(self) -> bool:
        return self._functions is not None

    def _between(self, mdp: MDP, wider: MDP) -> RewardModel:
        return super()._between(mdp, wider) if self._functions is None else self.bind(wider)

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        """Return a weight for each feature, by name, which starts at 0.

        A weight's scale is the inverse of its feature's root mean square in this world.
        """
        model = self.bind(mdp)
        return model._scaled_by(model._rows_in(mdp, ~mdp.terminal))

    def _unknowns_given(self, mdp: MDP, demos: Demonstrations) -> dict[str, Unknown]:
        """Return the weights by name, scaled by the features of states that `demos` can reach.

        Unreachable states are left out only if some feature is far larger elsewhere than in the
        visited states. A subclass's own `unknowns` is used unchanged.
        """
        if self._function is not None:
            self._check_paid(mdp)
        if type(self).unknowns is not Linear.unknowns or self._function is not None:
            return self.unknowns(mdp)
        model = self.bind(mdp)
        rows, visited = model._rows_in(mdp, ~mdp.terminal), demos._visited[: mdp.n_states]
        if visited.any() and np.any(
            abs(rows).max(0) > _SUSPECT * abs(model._rows_in(mdp, visited)).max(0)
        ):
            rows = model._rows_in(mdp, mdp._structure.reachable(visited))
        return self._scaled_by(rows)

    def _check_paid(self, world: Any) -> None:
        """Raise InputError if a feature is zero at every decision, but not where episodes end."""
        if world._is_tabular or self._reads_next(world):
            return
        log = world._log
        ends = log.following[log.terminated & ~np.isnan(log.following[:, 0])]
        if not len(ends):
            return
        model = self.bind(world)
        if not (is_idle := ~model.features.any((0, 1))).any():
            return
        at_ends = self._evaluated(world._at(bases.distinct(ends)[0][:_MOST_ENDS]))
        is_lost = is_idle & (np.nan_to_num(at_ends).reshape(-1, len(is_idle)) != 0).any(0)
        if is_lost.any():
            arguments = "obs, acts, next_obs" if world._box else "obs, next_obs"
            raise InputError(
                f"Feature {model.names[is_lost.argmax()]!r} is zero except at terminal "
                "observations, where no decision is made, so it would never be paid. To pay it on "
                f"arrival, write features({arguments}), and compute it from next_obs."
            )

    def _rows_in(self, mdp: MDP, states: np.ndarray) -> Float[np.ndarray, "rows F"]:
        """Return a row of features for each available action in the states of the mask `states`.

        With features by transition there is a row for each transition. The model must be bound.
        """
        usable = mdp.available & states[:, None]
        return self.features[usable if self._mdp is None else usable.ravel()[mdp._pair]]

    def _scaled_by(self, rows: np.ndarray) -> dict[str, Unknown]:
        """Return an `Unknown` for each weight, scaled by a sample of the features, `rows` [n, F].

        A weight starts at 0. Its scale is the inverse of its feature's root mean square, or 1 if
        that feature is always zero.
        """
        largest = abs(rows).max(0)
        sizes = largest * np.sqrt(np.mean((rows / np.where(largest > 0, largest, 1)) ** 2, 0))
        return {n: Unknown(0.0, 1 / (size or 1)) for n, size in zip(self.names, sizes, strict=True)}

    def _linear_weights(self) -> list[str]:
        """Return the names of all the weights, or none for a subclass, which may not be linear."""
        return list(self.names) if type(self) is Linear else []

    def _in_states(self, states: Any) -> Self | None:
        """Return the bound model for only the states with these indices.

        Return None if the features are by transition, or if the class is a user's subclass.
        """
        plain = self._mdp is None and type(self) in (Linear, Power)
        return self._cut_to(states) if plain else None

    def __call__(self, params: Params) -> Any:
        """Return the reward `features @ weights`, where `params` has each weight by name.

        It is an array such as [S, A], or a `TransitionReward` for features by transition. Labelled
        features that are not yet bound to a world give a Series.
        """
        if self.features is None:
            raise InputError("These features are a function; call model.bind(world) first.")
        weights = [params[name] for name in self.names]
        on_host = not any(isinstance(x, jax.Array) for x in (self.features, *weights))
        total = (self.features * (np.array(weights) if on_host else jnp.stack(weights))).sum(-1)
        if self._rows is not None and not isinstance(self._rows.index, pd.RangeIndex):
            if not on_host:
                raise InputError("These features have labels; call model.bind(mdp) first.")
            return pd.Series(total, self._rows.index)
        return (
            self._on_average(total, params)
            if self._mdp is None
            else self._mdp.transition_reward(total)
        )


class Power(Linear):
    """A reward model with power utility: the weighted sum of sign(x) |x|^exponent over features x.

    It takes the arguments of `Linear`. Beside the weights it has one parameter, `"exponent"`, which
    is above 0.

    >>> print(Power([[[4.0], [-9.0]]], names=["amount"])({"amount": 2.0, "exponent": 0.5}))
    [[ 4. -6.]]
    """

    def __post_init__(self) -> None:
        """Check the features as `Linear` does, and raise InputError if one is named "exponent"."""
        super().__post_init__()
        if "exponent" in (self.names or ()):
            raise InputError("Power has a parameter 'exponent' of its own. Rename that feature.")

    def _scaled_by(self, rows: np.ndarray) -> dict[str, Unknown]:
        """Return an `Unknown` for each weight, scaled by features `rows`, and for the exponent."""
        return super()._scaled_by(rows) | {"exponent": Unknown(1.0, low=0.0)}

    def __call__(self, params: Params) -> Any:
        """Return the reward, where `params` has each feature's weight and the `"exponent"`."""
        if self.features is None:
            return super().__call__(params)  # It raises, since the model is not yet bound.
        x, xp = self.features, array_module(self.features, params["exponent"])
        powers = xp.sign(x) * xp.exp(params["exponent"] * xp.log(xp.where(x == 0, 1, abs(x))))
        return Linear.__call__(self._with(features=powers), params)


def _names(given: Sequence[str] | None, count: int) -> tuple[str, ...]:
    """Return the `given` names of `count` features, or "w0", "w1", ... if there are none.

    Raise InputError unless there are `count` different names.
    """
    names = tuple((f"w{i}" for i in range(count)) if given is None else given)
    if len(names) != count or len(set(names)) != count:
        raise InputError(f"{count} features need {count} different names, not {list(names)}.")
    return names


def _named_columns(table: pd.DataFrame, names: list[str] | None) -> tuple[pd.DataFrame, Any]:
    """Return the columns of `table` that are features, and a list of the features' names.

    With no `names`, all columns are used under their own names, or with names of None if pandas
    only numbered them. `names` renames the columns in order if none of them is a column's name, or
    if there is one for each column and those that are columns' names are in their own places.
    Otherwise it selects columns.
    """
    own = list(map(str, table.columns))
    if names is None:
        return table, None if table.columns.equals(pd.RangeIndex(len(own))) else own
    in_place = all(new == old or new not in own for new, old in zip(names, own, strict=False))
    if set(names).isdisjoint(own) or (in_place and len(names) == len(own)):
        return table, names
    for name in names:
        check_choice("column of features", name, own)
    return table.set_axis(own, axis=1)[names], names
