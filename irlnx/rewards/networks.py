"""Rewards that a neural network computes."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax
from scipy.sparse import issparse

from irlnx.errors import InputError
from irlnx.pytree import is_traced, static
from irlnx.rewards.base import Params, Unknown
from irlnx.rewards.features import OfFeatures, Standardised
from irlnx.tables.labels import RowLabels
from irlnx.worlds import MDP, SampledWorld
from irlnx.worlds.expected_features import has_transitions
from irlnx.worlds.sampled.bases import distinct

_PAIRS_AT_ONCE = 2**15
"""About how many pairs of an observation and a continuous action a module is applied to at once."""


class Network(OfFeatures):
    """A reward model that applies a Flax NNX module to the features.

    The module's weights are one parameter, `params["network"]`.

    Args:
        module: Maps all the features at once to [S, A], [S] or [S, A, S'], with or without a last
            axis of 1. It is run in evaluation mode, and is left unchanged: `trained` gives a copy
            with fitted weights.
        features: Whatever array the module takes, such as [S, A, F]; or a DataFrame, as for
            `Linear`. For one by transition, the module maps [N, F] to [N]. For a `SampledWorld`, a
            function of observations [n, D]; by default they are standardised and passed as they
            are. Continuous actions are scaled to [-1, 1] and appended to each row, or passed as a
            second argument if the module takes one, unless the function takes them itself.
        errors: Whether the weights get standard errors. That is slow, and in a network with hidden
            layers no weight is identified.
    """

    _weights: Any
    _rest: Any
    _graph: Any = static()
    _shape: tuple[int, ...] = static()
    _errors: bool = static()
    _layers: tuple[int, ...] | None = static()
    _in_box: bool = static()  # Whether it is bound to a sampled world with continuous actions.
    _acts: Any  # Scaled continuous actions [S or 1, A, M], if the module takes them.

    def __init__(self, module: Any, features: Any = None, *, errors: bool = False) -> None:
        """Split a copy of `module` into its weights and the rest, and store the features.

        Raise InputError if it is not a Flax NNX module, or if an array of features is not finite.
        """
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
        vars(self).update(
            _errors=bool(errors), _layers=None, _in_box=False, _acts=None, _moved=None
        )

    @classmethod
    def _perceptron(cls, layers: Sequence[int], features: Any, seed: int = 0) -> Self:
        """Return a model of `features` whose module is a multilayer perceptron with tanh.

        `layers` has the widths, from input to output, and `seed` sets the initial weights. Unlike a
        user's module, this one can be loaded from a file without its code.
        """
        from irlnx.perceptrons import perceptron

        return cls(perceptron(seed, layers, jnp.tanh), features)._with(_layers=tuple(layers))

    def trained(self, params: Params) -> Any:
        """Return a copy of the Flax module, with the weights in `params["network"]`.

        Args:
            params: A fit's `params`.

        >>> from flax import nnx
        >>> network = Network(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), task.features)
        >>> fitted = irlnx.fit(task.mdp, demos, network, agent)
        >>> network.trained(fitted.params).kernel.shape
        (3, 1)
        """
        from flax import nnx

        # A result's `params` has a weight of no dimensions as a float, which a module cannot index.
        weights = jax.tree.map(
            lambda x: np.asarray(x) if isinstance(x, float) else x, params["network"]
        )
        return nnx.merge(self._graph, weights, self._rest, copy=True)

    def bind(self, mdp: MDP) -> Self:
        """Return the model with its features in the order of `mdp`, checked and ready to call.

        Raise InputError unless the module gives a reward for each state, each state and action, or
        each transition.
        """
        if (averaging := self._bound_on_average(mdp)) is not None:
            return averaging
        model, pairs = self._with_inputs(mdp), (mdp.n_states, mdp.n_actions)
        if mdp._box is not None and not mdp._is_tabular:
            return model._with(_shape=pairs, _in_box=True)._taking_actions(mdp)
        model = model._with(_in_box=False, _acts=None)
        output = model._output()
        by_row = model._mdp is not None and model.features.ndim == 2
        shapes = [(len(mdp._pair),)] if by_row else [pairs, pairs[:1], (*pairs, mdp.n_states)]
        for shape in shapes:
            if output.shape in (shape, (*shape, 1)):
                if by_row or len(shape) == 3:
                    return model._with(_shape=shape, _mdp=mdp)
                return model._with(_shape=pairs, _mdp=None)
        if not mdp._is_tabular:
            raise InputError(
                f"The module gives shape {output.shape[1:]} for an observation. Give it 1 output, "
                f"or {mdp.n_actions}: one for each action."
            )
        raise InputError(
            f"The module's output has shape {output.shape}; it must be "
            + (f"[N] = {shapes[0]}" if by_row else f"[S, A] = {pairs}, [S] or [S, A, S']")
            + ", with or without a last axis of 1."
        )

    def _taking_actions(self, world: Any) -> Self:
        """Return the model with a world's continuous actions, if its module takes those.

        Raise InputError unless the module then gives one number for each row.
        """
        acts = world._box.scaled(world._each_action)
        candidates = [acts, None] if self.features.ndim == 2 else [None]
        for model in (self._with(_acts=x) for x in candidates):
            try:
                shape = _own_output.eval_shape(model).shape
            except (TypeError, ValueError):
                continue
            if shape[2:] == (1,):
                return model
        width = self.features.shape[-1]
        wanted = (
            f"{width + acts.shape[-1]} inputs, for an observation's {width} and then the action"
        )
        raise InputError(
            f"The module must give 1 output for each row. Give its first layer "
            f"{wanted if self.features.ndim == 2 else f'{width} inputs'}."
        )

    def _on_rows(self, params: Params) -> Any:
        """Apply the module to each pair of an observation and a continuous action, [S, A or 1, _].

        A few observations are taken at a time, and again for a gradient, to bound memory.
        """
        module = self.trained(params)
        takes_two = _takes_two(module)

        def of_pair(x: Any, u: Any) -> Any:
            return module(x[None], u[None]) if takes_two else module(jnp.append(x, u)[None])

        def of_observation(row: tuple[Any, Any]) -> Any:
            x, own = row
            if self._acts is None:
                return module(x.reshape(-1, x.shape[-1])).reshape(x.size // x.shape[-1], -1)
            # What depends on the observation alone is computed once, and not for each action.
            acts = self._acts[0] if own is None else own
            return jax.vmap(of_pair, (None, 0))(x, acts.astype(x.dtype)).reshape(len(acts), -1)

        has_own = self._acts is not None and len(self._acts) > 1
        rows = self.features, self._acts if has_own else None
        together = max(_PAIRS_AT_ONCE // self._shape[1], 1)
        if len(self.features) <= together:
            return jax.vmap(of_observation)(rows)
        return lax.map(jax.checkpoint(of_observation), rows, batch_size=together)

    def unknowns(self, mdp: MDP) -> dict[str, Unknown]:
        """Return the one parameter, `"network"`, which starts at the module's own weights."""
        return {"network": Unknown(self._weights, errors=self._errors)}

    def _pinned(self, world: SampledWorld) -> Self:
        """Return the model with its default features, the observations, standardised by `world`.

        A model that was given features is returned unchanged.
        """
        plain = self.features is None and self._function is None
        return self._with(_function=Standardised.over(world)) if plain else self

    def _with_inputs(self, mdp: Any) -> Self:
        """Return the model with `features` set to the array that the module takes in this world.

        In a sampled world the default is the standardised observations. In an MDP, raise InputError
        if the model has no features.
        """
        if not mdp._is_tabular:
            model = self._pinned(mdp)._ordered(mdp)
            return (
                model
                if is_traced(model.features)
                else model._with(features=_finite(model.features))
            )
        if self.features is None and self._function is None:
            raise InputError("In an MDP a network needs features: Network(module, features).")
        return self._ordered(mdp)

    def _in_states(self, states: Any) -> Self | None:
        """Return the bound model for only the states with these indices, in a sampled world.

        Return None if the features are an array, since the module may then mix different states.
        """
        if self._function is None:
            return None
        return self._cut_to(states, _shape=(len(states), self._shape[1]))

    @property
    def _has_hidden_layer(self) -> bool:
        """Whether the module has more than one weight matrix, and so is taken to be nonlinear."""
        return sum(np.ndim(x) > 1 for x in jax.tree.leaves(self._weights)) > 1

    def _penalised(self) -> list[str]:
        """Return the parameters with a default ridge penalty: the weights, given a hidden layer."""
        return ["network"] if self._has_hidden_layer else []

    def _is_free(self, mdp: Any) -> bool:
        """Tell whether a large enough network could give every state and action its own reward.

        That takes a hidden layer, and distinct inputs for all the states and actions that the
        output must tell apart. A reward by state alone, or by transition, does not count.
        """
        model = self.bind(mdp)
        by_state = model._mdp is None and len(model.features) == mdp.n_states
        if not (self._has_hidden_layer and by_state):
            return False
        if model._acts is not None:
            return True
        if mdp._box is not None and model.features.ndim == 2:
            return False
        # An anchor may be an observation at which a decision was made, too.
        first = 0 if mdp._is_tabular else mdp._n_anchors
        inputs, available = model.features[first:], mdp.available[first:]
        if inputs.ndim > 2 and inputs.shape[:2] == available.shape:
            inputs = inputs[available]
        elif model._output().size == model._shape[0]:
            return False
        else:
            inputs = inputs[available.any(1)]
        return len(distinct(inputs.reshape(len(inputs), -1))[0]) == len(inputs)

    def _output(self) -> Any:
        """Return the shape and dtype of the module's output for the features, without running it.

        Raise InputError if the module cannot take the features.
        """
        try:
            return _own_output.eval_shape(self._with(_in_box=False, _mdp=None))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The module cannot take features of shape {self.features.shape} ({error}). Give "
                f"its first layer {self.features.shape[-1]} inputs."
            ) from error

    def _applied(self, params: Params) -> Any:
        """Return the module's output for the features, in whatever shape it has."""
        return self._on_rows(params) if self._in_box else self.trained(params)(self.features)

    def __call__(self, params: Params) -> Any:
        """Return the reward, [S, A] or a `TransitionReward`, at the weights `params["network"]`."""
        output = self._applied(params)
        if self._mdp is not None:
            return self._mdp.transition_reward(output.reshape(self._shape))
        output = output.reshape(len(output), -1)
        return self._on_average(jnp.broadcast_to(output, self._shape or output.shape), params)


@jax.jit
def _own_output(model: Network) -> Any:
    """Return the output at the module's own weights. Under `jit`, its shape is traced only once."""
    return model._applied({"network": model._weights})


def _takes_two(module: Any) -> bool:
    """Tell whether a module needs two arguments, which are then observations and actions."""
    parameters = inspect.signature(module.__call__).parameters.values()
    return sum(x.kind <= x.POSITIONAL_OR_KEYWORD and x.default is x.empty for x in parameters) == 2


def _maps_rows(module: Any, rows: np.ndarray) -> bool:
    """Tell whether `module` maps the features `rows` [N, F] to one number for each row.

    If it does not, it was built for a whole table of features, such as [S, A, F].
    """
    from flax import nnx

    try:
        return nnx.eval_shape(lambda m: m(rows), module).shape in ((len(rows),), (len(rows), 1))
    except (TypeError, ValueError):
        return False


def _finite(features: np.ndarray) -> np.ndarray:
    """Return `features` unchanged, or raise InputError if any entry is not finite."""
    if not np.isfinite(features).all():
        index = np.argwhere(~np.isfinite(features))[0]
        raise InputError(f"features{index.tolist()} is not finite. Fill it in.")
    return features
