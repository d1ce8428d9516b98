"""A reward model at fixed parameters in a sampled world, as a function of observations."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from irlnx import compiling
from irlnx.errors import InputError
from irlnx.pytree import array_module, each_channel
from irlnx.rewards.base import Params, RewardModel
from irlnx.rewards.networks import Network
from irlnx.worlds import SampledWorld
from irlnx.worlds.sampled.functions import Reads


class FittedReward:
    """The reward that a fit in a sampled world has found, as a plain function.

    It works under `jit`, `vmap` and `grad` if the model's features are computed with `jax.numpy`.
    Outside those it gives NumPy arrays.

    Args:
        world: The world of the fit.
        model: The reward model.
        params: Its parameters by name.
        dtype: The precision in which it is computed, outside JAX's transformations.
    """

    def __init__(self, world: SampledWorld, model: RewardModel, params: Params, dtype: Any) -> None:
        self._world = world._remembering()
        self._model: Any = model
        self._params = params
        self._dtype = dtype
        following = "next_obs" if model._reads_next(world) else None
        self._reads = Reads(world._box is not None, following)

    def __call__(self, obs: Any, acts: Any = None, next_obs: Any = None) -> Any:
        """Return the reward [n] of each observation's action; or with no `acts`, of all, [n, A].

        A reward with channels gives a dict of such arrays.

        Args:
            obs: Observations [n, D]. For one observation, the result has no axis n.
            acts: An action for each, as the demonstrations have them. Without it, continuous
                actions are taken at the nodes in the world's `actions`.
            next_obs: What followed each. If the reward depends on that and it is not given, the
                result is the expectation under the fit's dynamics.
        """
        return self._in_own_precision(self._paid, obs, acts, next_obs)

    def _in_own_precision(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function, and outside JAX's transformations return NumPy arrays of the dtype."""
        if compiling.is_transformed():
            return function(*arguments)
        with jax.enable_x64(self._dtype == np.float64):
            return jax.tree.map(np.asarray, function(*arguments))

    def _table_in(self, view: SampledWorld) -> Any:
        """Return the reward [S, A] at a world's observations, if the model can give it at once.

        That shares work between actions, and averages over next observations just as the fit did.
        Otherwise the result is None, and the world calls this as it would any function.
        """
        own = self._world
        if view._log is not own._log:
            if view._box is None or view._box != own._box or view._averages(self):
                return None
            view = own._at(view.observations, view._acts, view._following)
        elif view._averages(self) and isinstance(self._model, Network):
            return None  # The world regresses it once, where the model would at every call.

        def table() -> Any:
            model = self._model.bind(view)
            return compiling.run(_reward_of, model, self._params, work=view.available.size)

        return self._in_own_precision(table)

    def _paid(self, obs: Any, acts: Any, next_obs: Any) -> Any:
        """Compute the reward, in whatever precision is set."""
        world = self._world
        here = world._at(obs, None if world._box is None else acts, next_obs)
        table = here._evaluated(self, "The reward", 0)
        if acts is not None:
            column = 0 if world._box is not None else world._checked_acts(acts, here.n_states)
            table = each_channel(lambda x: _picked(x, column), table)
        return each_channel(lambda x: x[0], table) if world._is_one(obs) else table

    def __repr__(self) -> str:
        return (
            f"<the fitted reward, a {type(self._model).__name__} function of (obs, acts, next_obs)>"
        )


def _reward_of(model: RewardModel, params: Params) -> Any:
    """Return a bound model's reward, as a top-level function that can be compiled."""
    return model(params)


def _picked(table: Any, column: Any) -> Any:
    """Return one entry of each row of a table [n, A], given its column."""
    if np.ndim(table) != 2:
        raise InputError(f"The model gives a reward of shape {np.shape(table)}; it must be [S, A].")
    return array_module(table, column).asarray(table)[np.arange(len(table)), column]
