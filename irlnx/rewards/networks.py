"""Rewards that a neural network computes."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.sparse import issparse

from irlnx.errors import InputError
from irlnx.pytree import static
from irlnx.rewards.base import Params, Unknown
from irlnx.rewards.features import OfFeatures, Standardised
from irlnx.tables.labels import RowLabels
from irlnx.worlds import MDP, SampledWorld
from irlnx.worlds.expected_features import has_transitions
from irlnx.worlds.sampled.bases import distinct


class Network(OfFeatures):
    """Any Flax NNX module of the features. Its weights are `params["network"]`.

    Args:
        module: Maps all the features at once to [S, A], [S] or [S, A, S'], with or without a last
            axis of 1. It is run in evaluation mode, and is left unchanged: `trained` gives a copy
            with fitted weights.
        features: Whatever array the module takes, such as [S, A, F]; or a DataFrame, as for
            `Linear`. For one by transition, the module maps [N, F] to [N]. For a `SampledWorld`, a
            function of observations [n, D]; by default they are standardised and passed as they
            are.
        errors: Whether the weights get standard errors. That is slow, and in a network with hidden
            layers no weight is identified.
    """

    _weights: Any
    _rest: Any
    _graph: Any = static()
    _shape: tuple[int, ...] = static()
    _errors: bool = static()
    _layers: tuple[int, ...] | None = static()

    def __init__(self, module: Any, features: Any = None, *, errors: bool = False) -> None:
        from flax import nnx

        if not isinstance(module, nnx.Module):
            raise InputError(f"Network takes a flax.nnx.Module, not {type(module).__name__}.")
        rows = RowLabels(features.index) if isinstance(features, pd.DataFrame) else None
        function = features if callable(features) else None
        module, mdp = nnx.clone(module), None
        module.eval()
        if features is None or function is not None:
            features = None
        elif (
            has_transitions(features)
            and features.ndim == 3
            and _maps_rows(module, features.by_transition)
        ):
            features, mdp = _finite(features.by_transition), features.mdp
        else:
            features = _finite(np.asarray(features.toarray() if issparse(features) else features))
        parts: Any = nnx.split(module, nnx.Param, ...)
        graph, weights, rest = parts
        vars(self).update(features=features, _weights=weights, _rest=rest, _graph=graph, _shape=())
        vars(self).update(_rows=rows, _mdp=mdp, _function=function)
        vars(self).update(_errors=bool(errors), _layers=None)

    @classmethod
    def _perceptron(cls, layers: Sequence[int], features: Any, seed: int = 0) -> Self:
        """One with layers of these widths and tanh between them, which a file can hold whole."""
        from irlnx.perceptrons import perceptron

        return cls(perceptron(seed, layers, jnp.tanh), features)._with(_layers=tuple(layers))

    def trained(self, params: Params) -> Any:
        """A copy of the module with these weights."""
        from flax import nnx

        return nnx.merge(self._graph, params["network"], self._rest, copy=True)

    def bind(self, mdp: MDP) -> Self:
        model, pairs = self._with_inputs(mdp), (mdp.n_states, mdp.n_actions)
        output = model._output()
        by_row = model._mdp is not None and model.features.ndim == 2
        shapes = [(len(mdp._pair),)] if by_row else [pairs, pairs[:1], (*pairs, mdp.n_states)]
        for shape in (x for x in shapes if output.shape in (x, (*x, 1))):
            by_transition = by_row or len(shape) == 3
            return model._with(
                _shape=shape if by_transition else pairs, _mdp=mdp if by_transition else None
            )
        if isinstance(mdp, SampledWorld):
            raise InputError(
                f"The module gives shape {output.shape[1:]} for an observation. Give it 1 output, "
                f"or {mdp.n_actions}: one for each action."
            )
        raise InputError(
            f"The module's output has shape {output.shape}; it must be "
            + (f"[N] = {shapes[0]}" if by_row else f"[S, A] = {pairs}, [S] or [S, A, S']")
            + ", with or without a last axis of 1."
        )

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        return {"network": Unknown(self._weights, errors=self._errors)}

    def _pinned(self, world: SampledWorld) -> Self:
        plain = self.features is None and self._function is None
        return self._with(_function=Standardised.over(world)) if plain else self

    def _with_inputs(self, mdp: MDP) -> Self:
        if isinstance(mdp, SampledWorld):
            model = self._pinned(mdp)._ordered(mdp)
            return model._with(features=_finite(model.features))
        if self.features is None and self._function is None:
            raise InputError("In an MDP a network needs features: Network(module, features).")
        return self._ordered(mdp)

    def _in_states(self, states: Any) -> Self | None:
        if self._function is None:  # A module of a whole table may look across its states.
            return None
        return self._with(features=self.features[states], _shape=(len(states), self._shape[1]))

    @property
    def _has_hidden_layer(self) -> bool:
        return sum(np.ndim(x) > 1 for x in jax.tree.leaves(self._weights)) > 1

    def _penalised(self) -> list[str]:
        return ["network"] * self._has_hidden_layer

    def _is_free(self, mdp: MDP) -> bool:
        model = self.bind(mdp)
        if (
            not self._has_hidden_layer
            or model._mdp is not None
            or len(model.features) != mdp.n_states
        ):
            return False
        # An anchor may be an observation at which a decision was made, too.
        first = len(mdp._approximation.anchors) if isinstance(mdp, SampledWorld) else 0
        inputs, available = model.features[first:], mdp.available[first:]
        if inputs.ndim > 2 and inputs.shape[:2] == available.shape:
            inputs = inputs[available]
        elif model._output().size == model._shape[0]:
            return False
        else:
            inputs = inputs[available.any(1)]
        return len(distinct(inputs.reshape(len(inputs), -1))[0]) == len(inputs)

    def _output(self) -> Any:
        """The shape and dtype of what the module makes of the features."""
        try:
            return jax.eval_shape(lambda: self.trained({"network": self._weights})(self.features))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The module cannot take features of shape {self.features.shape} ({error}). Give "
                f"its first layer {self.features.shape[-1]} inputs."
            ) from error

    def __call__(self, params: Params) -> Any:
        output = self.trained(params)(self.features)
        if self._mdp is not None:
            return self._mdp.transition_reward(output.reshape(self._shape))
        output = output.reshape(len(output), -1)
        return jnp.broadcast_to(output, self._shape or output.shape)


def _maps_rows(module: Any, rows: np.ndarray) -> bool:
    """Say whether a module gives a number for each row. If not, it was built for a whole table."""
    from flax import nnx

    try:
        return nnx.eval_shape(lambda m: m(rows), module).shape in ((len(rows),), (len(rows), 1))
    except (TypeError, ValueError):
        return False


def _finite(features: np.ndarray) -> np.ndarray:
    for index in np.argwhere(~np.isfinite(features)):
        raise InputError(f"features{index.tolist()} is not finite. Fill it in.")
    return features
