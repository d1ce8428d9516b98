"""Reward models: the families of rewards that `fit` searches."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Float

from irlnx.errors import InputError, check_choice
from irlnx.model import MDP, Demonstrations
from irlnx.model.checks import as_numbers
from irlnx.pytree import AnyArray, Node, static
from irlnx.tables.labels import Labels
from irlnx.tables.reader import Source, read_table

__all__ = ["Linear", "Network", "RewardModel", "Tabular", "Unknown"]

Params = Mapping[str, Any]


class Unknown(NamedTuple):
    """One named parameter of a reward model.

    Attributes:
        start: Where a fit starts: a number, an array or a pytree of arrays.
        scale: The change in it that changes the reward by about 1, or None to leave it unscaled.
        used: A mask of the entries that have any meaning. The others stay where they start.
        labels: For an array, the labels along each axis.
    """

    start: Any
    scale: float | None = None
    used: Any = True
    labels: Sequence[pd.Index] | None = None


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


class Linear(RewardModel):
    """features @ weights, with each weight a parameter under its feature's name.

    Args:
        features: [S, A, F], or [S, F] for features of the state alone.
        names: F names, by default `"w0"`, `"w1"`, ...

    >>> print(Linear([[[1, 0], [0, 1]]], names=["tea", "cake"])({"tea": 2.0, "cake": 3.0}))
    [[2. 3.]]
    """

    features: Float[AnyArray, "S *A F"]
    names: Any = static(default=None)

    def __post_init__(self) -> None:
        features = as_numbers("features", self.features)
        if features.ndim not in (2, 3) or not features.size:
            raise InputError(f"features has shape {features.shape}; it must be [S, A, F].")
        count = features.shape[-1]
        given = [self.names] if isinstance(self.names, str) else self.names
        names = tuple((f"w{i}" for i in range(count)) if given is None else map(str, given))
        if len(names) != count or len(set(names)) != count:
            raise InputError(f"{count} features need {count} different names, not {list(names)}.")
        vars(self).update(features=features, names=names)

    @classmethod
    def from_table(cls, source: Source, mdp: MDP, names: Iterable[str] | None = None) -> Self:
        """Features from a table.

        Args:
            source: A file or DataFrame with a `state` column, perhaps an `action` one, and one for
                each feature. Every available pair needs a row.
            mdp: The world.
            names: The columns that are features; by default all the others.
        """
        names = list(names or ())
        table = read_table(source, ["state", *names])
        names = names or table.other_columns("state", "action")
        if not names:
            raise InputError(f"{table.origin} has no features. Add a column for each.")
        at = [mdp._states.find(table.cells("state"), table.place)]
        if "action" in table:
            at.append(mdp._actions.find(table.cells("action"), table.place))
        for row in np.flatnonzero(pd.MultiIndex.from_arrays(at).duplicated()):
            raise InputError(f"{table.place(row)} is a duplicate of an earlier row; keep one.")
        features = np.full((mdp.n_states, mdp.n_actions, len(names)), np.nan)
        values = np.stack([table.numbers(name) for name in names], -1)
        features[tuple(at)] = values if len(at) == 2 else values[:, None]
        for pair in np.argwhere(np.isnan(features[..., 0]) & mdp.available):
            raise InputError(f"{table.origin} has no row for {mdp._name(*pair)}. Add one.")
        return cls(np.nan_to_num(features), names)

    def bind(self, mdp: MDP) -> Self:
        shape, features = mdp.available.shape, self.features
        if features.shape[:-1] != shape[: features.ndim - 1]:
            raise InputError(
                f"features has shape {features.shape}; this world needs "
                f"[S, A, F] = [{shape[0]}, {shape[1]}, F]."
            )
        features = features.reshape(len(features), -1, len(self.names))
        features = np.where(mdp.available[..., None], features, 0)
        for state, action, index in np.argwhere(~np.isfinite(features)):
            raise InputError(
                f"Feature {self.names[index]!r} of {mdp._name(state, action)} is not finite. "
                "Fill it in."
            )
        return self._with(features=features)

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        sizes = np.sqrt(np.mean(self.bind(mdp).features[mdp.available] ** 2, 0))
        return {n: Unknown(0.0, 1 / (size or 1)) for n, size in zip(self.names, sizes, strict=True)}

    def __call__(self, params: Params) -> Any:
        weights = [params[name] for name in self.names]
        on_host = not any(isinstance(x, jax.Array) for x in (self.features, *weights))
        return (self.features * (np.array(weights) if on_host else jnp.stack(weights))).sum(-1)


class Network(RewardModel):
    """Any Flax NNX module of the features. Its weights are `params["network"]`.

    Args:
        module: Maps all the features at once to [S, A], [S, A, 1], [S] or [S, 1]. It is run in
            evaluation mode, and is left unchanged: `trained` gives a copy with fitted weights.
        features: Whatever array the module takes, such as [S, A, F].
    """

    features: Any
    _weights: Any
    _rest: Any
    _graph: Any = static()
    _shape: tuple[int, ...] = static()

    def __init__(self, module: Any, features: Any) -> None:
        from flax import nnx

        if not isinstance(module, nnx.Module):
            raise InputError(f"Network takes a flax.nnx.Module, not {type(module).__name__}.")
        features = np.asarray(features)
        for index in np.argwhere(~np.isfinite(features)):
            raise InputError(f"features{index.tolist()} is not finite. Fill it in.")
        module = nnx.clone(module)
        module.eval()
        parts: Any = nnx.split(module, nnx.Param, ...)
        graph, weights, rest = parts
        vars(self).update(features=features, _weights=weights, _rest=rest, _graph=graph, _shape=())

    def trained(self, params: Params) -> Any:
        """A copy of the module with these weights."""
        from flax import nnx

        return nnx.merge(self._graph, params["network"], self._rest, copy=True)

    def bind(self, mdp: MDP) -> Self:
        shape = (mdp.n_states, mdp.n_actions)
        output = jax.eval_shape(lambda: self.trained({"network": self._weights})(self.features))
        if output.shape not in (shape, (*shape, 1), shape[:1], (shape[0], 1)):
            raise InputError(
                f"The module's output has shape {output.shape}; it must be [S, A] = {shape}, or "
                "[S], with or without a last axis of 1."
            )
        return self._with(_shape=shape)

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        return {"network": Unknown(self._weights)}

    def __call__(self, params: Params) -> Any:
        output = self.trained(params)(self.features)
        output = output.reshape(len(output), -1)
        return jnp.broadcast_to(output, self._shape or output.shape)
