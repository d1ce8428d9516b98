"""Reward models: the families of rewards that `fit` searches."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.sparse import issparse

from irlnx.errors import InputError, check_choice
from irlnx.model import MDP, Demonstrations, labelled
from irlnx.model.checks import as_numbers
from irlnx.parameters import Range
from irlnx.planning.arguments import as_reward
from irlnx.pytree import Node, array_module, static
from irlnx.tables.labels import Labels, RowLabels
from irlnx.tables.reader import Source, read_table

__all__ = ["Channels", "Linear", "Network", "Power", "RewardModel", "Tabular", "Unknown"]

Params = Mapping[str, Any]

_SUSPECT = 1000
"""A feature this many times larger than where decisions were made may be out of their reach."""


class Unknown(NamedTuple):
    """One named parameter of a reward model.

    Attributes:
        start: Where a fit starts: a number, an array or a pytree of arrays.
        scale: The change in it that changes the reward by about 1, or None to leave it unscaled.
        used: A mask of the entries that have any meaning. The others stay where they start.
        labels: For an array, the labels along each axis.
        low: The value that it must stay above.
    """

    start: Any
    scale: float | None = None
    used: Any = True
    labels: Sequence[pd.Index] | None = None
    low: float = -np.inf

    @property
    def _range(self) -> Range | None:
        return Range(self.low, open_low=True) if self.low > -np.inf else None


class RewardModel(Node):
    """Base class of reward models. A subclass defines `unknowns` and `__call__`."""

    def bind(self, mdp: MDP) -> Self:
        """This model, checked against a world and ready to be called."""
        return self

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        """The parameters by name."""
        raise NotImplementedError

    def __call__(self, params: Params) -> Any:
        """The reward, [S, A] or a `TransitionReward`, for these parameters."""
        raise NotImplementedError

    def _unknowns_given(self, mdp: MDP, demos: Demonstrations) -> dict[str, Unknown]:
        """`unknowns`, scaled by the part of the world that these decisions can depend on."""
        return self.unknowns(mdp)

    def _in_states(self, states: Any) -> Self | None:
        """The bound model for these states alone, if it can be evaluated without the others."""
        return None


class Tabular(RewardModel):
    """A free number, `params["reward"]`, for each `"state_action"`, `"state"` or `"next_state"`.

    Behaviour never pins down a whole table, and the fit says so.
    """

    per: str = static(default="state_action")
    _mdp: MDP | None = None

    def __post_init__(self) -> None:
        if isinstance(self.per, MDP):
            raise InputError("Tabular() takes no world: fit passes it the one being fitted.")
        check_choice("per", self.per, ("state_action", "state", "next_state"))

    def bind(self, mdp: MDP) -> Self:
        return self if self.per == "state_action" else self._with(_mdp=mdp)

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        used = {
            "state_action": mdp.available,
            "state": ~mdp.terminal,
            "next_state": np.isin(np.arange(mdp.n_states), mdp._target),
        }[self.per]
        labels = (mdp.states, mdp.actions)[: used.ndim]
        return {"reward": Unknown(np.zeros(used.shape), 1.0, used, labels)}

    def _unlabelled(self) -> Self:
        """The bound model with its world's labels dropped, so that none is compiled in."""
        if (mdp := self._mdp) is None:
            return self
        states, actions = Labels("state", None, mdp.n_states), Labels("action", None, mdp.n_actions)
        return self._with(_mdp=mdp._with(_states=states, _actions=actions))

    def __call__(self, params: Params) -> Any:
        if self.per == "state_action":
            return params["reward"]
        if self._mdp is None:
            raise InputError("This reward depends on the world; call model.bind(mdp) first.")
        if self.per == "state":
            return self._mdp.state_reward(params["reward"])
        return self._mdp.transition_reward(params["reward"][..., self._mdp._target])


class Channels(RewardModel):
    """A reward with several channels, for an aggregator such as `Sum().of("a") - Max().of("b")`.

    Args:
        channels: By name, each one's model, or its reward if that is known. A model's parameters
            are named after their channel, as in `"speed.w0"`.
    """

    channels: Any

    def __post_init__(self) -> None:
        if not isinstance(self.channels, Mapping) or not self.channels:
            raise InputError("Channels takes a dict, as in {'gain': Linear(...), 'speed': speeds}.")
        vars(self)["channels"] = dict(self.channels)

    def bind(self, mdp: MDP) -> Self:
        def bound(name: str, channel: Any) -> Any:
            if isinstance(channel, RewardModel):
                return channel.bind(mdp)
            known: Any = as_reward(mdp, channel)
            if len(known.shape) > 2:
                raise InputError(f"The channel {name!r} is a batch of rewards. Pick one.")
            return known

        return self._with(channels={k: bound(k, x) for k, x in self.channels.items()})

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        models = {k: x for k, x in self.channels.items() if isinstance(x, RewardModel)}
        return {f"{k}.{name}": x for k in models for name, x in models[k].unknowns(mdp).items()}

    def __call__(self, params: Params) -> Any:
        def own(channel: str) -> Params:
            prefix = f"{channel}."
            return {k.removeprefix(prefix): x for k, x in params.items() if k.startswith(prefix)}

        return {k: x(own(k)) if isinstance(x, RewardModel) else x for k, x in self.channels.items()}


class _OfFeatures(RewardModel):
    """A model whose features may have labels, and may be by transition.

    Attributes:
        _rows: The index of a DataFrame of features, until the model is bound.
        _mdp: The world, if the features have a row for each of its transitions.
    """

    features: Any
    _rows: RowLabels | None = static(init=False, repr=False, default=None, kw_only=True)
    _mdp: MDP | None = dataclasses.field(init=False, repr=False, default=None, kw_only=True)

    def _ordered(self, mdp: MDP) -> Self:
        """The model, with its features in this world's order."""
        if self._mdp is not None and self._mdp._pair is not mdp._pair and self.features.ndim == 2:
            index = pd.MultiIndex.from_frame(self._mdp.transitions[list(labelled.KEYS)])
        elif self._rows is not None:
            index = self._rows.index
        else:
            return self if self._mdp is None else self._with(_mdp=mdp)
        values, by_transition = labelled.from_index(mdp, index, self.features, "features")
        return self._with(features=values, _rows=None, _mdp=mdp if by_transition else None)


class Linear(_OfFeatures):
    """features @ weights, with each weight a parameter under its feature's name.

    Args:
        features: [S, A, F]; [S, F] for features of the state alone; or [S, A, S', F] for those of
            a transition. Or a DataFrame with a column for each, indexed by state, by state and
            action, or by state, action and next state.
        names: F names; by default a DataFrame's own, or else `"w0"`, `"w1"`, ... If they are some
            of a DataFrame's columns, they select those.

    >>> print(Linear([[[1, 0], [0, 1]]], names=["tea", "cake"])({"tea": 2.0, "cake": 3.0}))
    [[2. 3.]]
    """

    features: Any
    names: Any = static(default=None)

    def __post_init__(self) -> None:
        features = self.features
        given = [self.names] if isinstance(self.names, str) else self.names
        given = None if given is None else list(map(str, given))
        if isinstance(features, pd.DataFrame):
            features, given = _named_columns(features, given)
            vars(self)["_rows"] = RowLabels(features.index)
        features = as_numbers("features", features.toarray() if issparse(features) else features)
        if features.ndim not in (2, 3, 4) or not features.size:
            raise InputError(f"features has shape {features.shape}; it must be [S, A, F].")
        count = features.shape[-1]
        names = tuple((f"w{i}" for i in range(count)) if given is None else given)
        if len(names) != count or len(set(names)) != count:
            raise InputError(f"{count} features need {count} different names, not {list(names)}.")
        vars(self).update(features=features, names=names)

    def replace(self, **changes: Any) -> Self:
        new = super().replace(**changes)
        return new if "features" in changes else new._with(_rows=self._rows, _mdp=self._mdp)

    @classmethod
    def from_table(cls, source: Source, mdp: MDP, names: Iterable[str] | None = None) -> Self:
        """Features from a table.

        Args:
            source: A file or DataFrame with a `state` column, perhaps an `action` one, and one for
                each feature. Every available pair needs a row; or, with a `next_state` column,
                every transition may have its own.
            mdp: The world.
            names: The columns that are features; by default all the others.
        """
        names = [names] if isinstance(names, str) else [] if names is None else list(names)
        table = read_table(source, ["state", *names], labelled.KEYS if names else None)
        keys = [key for key in labelled.KEYS[:2] if key in table]
        pairs = pd.DataFrame({key: table.cells(key).to_numpy() for key in keys})
        if len(keys) == 2 and "next_state" in table and pairs.duplicated().any():
            keys.append("next_state")
        names = names or table.other_columns(*keys, *["probability"] * (len(keys) == 3))
        if not names:
            raise InputError(f"{table.origin} has no features. Add a column for each.")
        rows = np.stack([table.numbers(name) for name in names], -1)
        cells = list(map(table.cells, keys))
        values, by_transition = labelled.from_keys(mdp, cells, rows, table.origin, table.place)
        if by_transition:
            return cls(values, names)._with(_mdp=mdp)
        return cls(values if len(keys) == 2 else values[:, None].repeat(mdp.n_actions, 1), names)

    def bind(self, mdp: MDP) -> Self:
        model = self._ordered(mdp)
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
            features = features.reshape(len(features), -1, len(self.names))
            features = np.where(mdp.available[..., None], features, 0)
        for *at, index in np.argwhere(~np.isfinite(features)):
            pair = at if model._mdp is None else divmod(mdp._pair[at[0]], mdp.n_actions)
            raise InputError(
                f"Feature {self.names[index]!r} of {mdp._name(*pair)} is not finite. Fill it in."
            )
        return model._with(features=features)

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        return self._scaled_by(self._rows_in(mdp, ~mdp.terminal))

    def _unknowns_given(self, mdp: MDP, demos: Demonstrations) -> dict[str, Unknown]:
        if type(self).unknowns is not Linear.unknowns:
            return self.unknowns(mdp)
        rows, visited = self._rows_in(mdp, ~mdp.terminal), demos.counts().any(1)
        if np.any(abs(rows).max(0) > _SUSPECT * abs(self._rows_in(mdp, visited)).max(0)):
            rows = self._rows_in(mdp, mdp._structure.reachable(visited))
        return self._scaled_by(rows)

    def _rows_in(self, mdp: MDP, states: np.ndarray) -> Float[np.ndarray, "rows F"]:
        """The features of all that can be done in these states."""
        model, usable = self.bind(mdp), mdp.available & states[:, None]
        return model.features[usable if model._mdp is None else usable.ravel()[mdp._pair]]

    def _scaled_by(self, rows: np.ndarray) -> dict[str, Unknown]:
        largest = abs(rows).max(0)
        sizes = largest * np.sqrt(np.mean((rows / np.where(largest > 0, largest, 1)) ** 2, 0))
        return {n: Unknown(0.0, 1 / (size or 1)) for n, size in zip(self.names, sizes, strict=True)}

    def _in_states(self, states: Any) -> Self | None:
        plain = self._mdp is None and type(self) in (Linear, Power)
        return self._with(features=self.features[states]) if plain else None

    def __call__(self, params: Params) -> Any:
        weights = [params[name] for name in self.names]
        on_host = not any(isinstance(x, jax.Array) for x in (self.features, *weights))
        total = (self.features * (np.array(weights) if on_host else jnp.stack(weights))).sum(-1)
        if self._rows is not None and not isinstance(self._rows.index, pd.RangeIndex):
            if not on_host:
                raise InputError("These features have labels; call model.bind(mdp) first.")
            return pd.Series(total, self._rows.index)
        return total if self._mdp is None else self._mdp.transition_reward(total)


class Power(Linear):
    """A power utility: `Linear` in sign(x) |x|^exponent, for each feature x.

    The arguments are `Linear`'s. Beside the weights it has one parameter, `"exponent"`, above 0.

    >>> print(Power([[[4.0], [-9.0]]], names=["amount"])({"amount": 2.0, "exponent": 0.5}))
    [[ 4. -6.]]
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if "exponent" in self.names:
            raise InputError("Power has a parameter 'exponent' of its own. Rename that feature.")

    def _scaled_by(self, rows: np.ndarray) -> dict[str, Unknown]:
        return super()._scaled_by(rows) | {"exponent": Unknown(1.0, low=0.0)}

    def __call__(self, params: Params) -> Any:
        x, xp = self.features, array_module(self.features, params["exponent"])
        powers = xp.sign(x) * xp.exp(params["exponent"] * xp.log(xp.where(x == 0, 1, abs(x))))
        return Linear.__call__(self._with(features=powers), params)


def _named_columns(table: pd.DataFrame, names: list[str] | None) -> tuple[pd.DataFrame, Any]:
    """The columns that are features, and their names."""
    own = list(map(str, table.columns))
    if names is None:
        return table, None if table.columns.equals(pd.RangeIndex(len(own))) else own
    in_place = all(new == old or new not in own for new, old in zip(names, own, strict=False))
    if set(names).isdisjoint(own) or (in_place and len(names) == len(own)):
        return table, names
    for name in names:
        check_choice("column of features", name, own)
    return table.set_axis(own, axis=1)[names], names


class Network(_OfFeatures):
    """Any Flax NNX module of the features. Its weights are `params["network"]`.

    Args:
        module: Maps all the features at once to [S, A], [S] or [S, A, S'], with or without a last
            axis of 1. It is run in evaluation mode, and is left unchanged: `trained` gives a copy
            with fitted weights.
        features: Whatever array the module takes, such as [S, A, F]; or a DataFrame, as for
            `Linear`. For one by transition, the module maps [N, F] to [N].
    """

    _weights: Any
    _rest: Any
    _graph: Any = static()
    _shape: tuple[int, ...] = static()

    def __init__(self, module: Any, features: Any) -> None:
        from flax import nnx

        if not isinstance(module, nnx.Module):
            raise InputError(f"Network takes a flax.nnx.Module, not {type(module).__name__}.")
        rows = RowLabels(features.index) if isinstance(features, pd.DataFrame) else None
        features = np.asarray(features.toarray() if issparse(features) else features)
        for index in np.argwhere(~np.isfinite(features)):
            raise InputError(f"features{index.tolist()} is not finite. Fill it in.")
        module = nnx.clone(module)
        module.eval()
        parts: Any = nnx.split(module, nnx.Param, ...)
        graph, weights, rest = parts
        vars(self).update(features=features, _weights=weights, _rest=rest, _graph=graph, _shape=())
        vars(self).update(_rows=rows, _mdp=None)

    def trained(self, params: Params) -> Any:
        """A copy of the module with these weights."""
        from flax import nnx

        return nnx.merge(self._graph, params["network"], self._rest, copy=True)

    def bind(self, mdp: MDP) -> Self:
        model, pairs = self._ordered(mdp), (mdp.n_states, mdp.n_actions)
        output = jax.eval_shape(lambda: self.trained({"network": self._weights})(model.features))
        by_row = model._mdp is not None and model.features.ndim == 2
        shapes = [(len(mdp._pair),)] if by_row else [pairs, pairs[:1], (*pairs, mdp.n_states)]
        for shape in (x for x in shapes if output.shape in (x, (*x, 1))):
            by_transition = by_row or len(shape) == 3
            return model._with(
                _shape=shape if by_transition else pairs, _mdp=mdp if by_transition else None
            )
        raise InputError(
            f"The module's output has shape {output.shape}; it must be "
            + (f"[N] = {shapes[0]}" if by_row else f"[S, A] = {pairs}, [S] or [S, A, S']")
            + ", with or without a last axis of 1."
        )

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        return {"network": Unknown(self._weights)}

    def __call__(self, params: Params) -> Any:
        with jax.default_matmul_precision("highest"):  # Accelerators round products by default.
            output = self.trained(params)(self.features)
        if self._mdp is not None:
            return self._mdp.transition_reward(output.reshape(self._shape))
        output = output.reshape(len(output), -1)
        return jnp.broadcast_to(output, self._shape or output.shape)
