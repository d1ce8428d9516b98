"""A reward model as a function of a fit's vector of parameters, in all states or only in some."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer

from irlnx.likelihood.parameters import Layout, ParameterSpace
from irlnx.planning.arguments import Reward, expected_reward
from irlnx.pytree import AnyArray, Node, each_channel, static
from irlnx.rewards import RewardModel
from irlnx.worlds import MDP, TransitionReward


class RewardFunction(Node):
    """A function from a vector of parameters, or a batch of them, to a reward."""

    def __call__(self, params: Float[Array, "*B P"]) -> Reward:
        raise NotImplementedError

    def in_states(self, states: Integer[AnyArray, " K"]) -> Self:
        """Return the function that gives only these rows of the reward."""
        raise NotImplementedError

    def probed(self, space: ParameterSpace) -> Self:
        """Return the same function, having found out how cheaply `in_states` can be done."""
        return self


class Weighted(RewardFunction):
    """A linear reward that knows its weights by position, so that no name is compiled in.

    Attributes:
        features: The features.
        entries: The position of each feature's weight in the vector.
    """

    features: Float[AnyArray, "S A F"]
    entries: tuple[int, ...] = static()

    def __call__(self, params: Float[Array, "*B P"]) -> Reward:
        count = len(self.entries)
        leading = self.entries == tuple(range(count))
        weights = params[..., slice(count) if leading else np.array(self.entries)]
        if params.ndim == 1:
            return jnp.sum(self.features * weights, -1)
        # With the batch last, as the kernels have it, so that no transpose is left.
        return jnp.einsum("saf,fb->asb", self.features, weights.T, precision="highest").T

    def in_states(self, states: Integer[AnyArray, " K"]) -> Self:
        return self._with(features=self.features[states])


class ByName(RewardFunction):
    """Any bound reward model, which is called with the parameters by name.

    Attributes:
        model: The model.
        layout: Where each named parameter lies in the vector.
        states: The rows of the model's reward that are wanted, or None for all.
        state_axis: The number of states, if the model is known to give the reward of some states
            when each of its arrays is cut down to those along its first axis of that length.
    """

    model: RewardModel
    layout: Layout = static()
    states: Integer[AnyArray, " K"] | None = None
    state_axis: int | None = static(default=None)

    def __call__(self, params: Float[Array, "*B P"]) -> Reward:
        if params.ndim > 1:
            return jax.vmap(self)(params)
        reward = self.model(self.layout.unpack(params))
        if self.states is None:
            return reward
        return each_channel(lambda x: jnp.asarray(expected_reward(x))[self.states], reward)

    def in_states(self, states: Integer[AnyArray, " K"]) -> Self:
        if self.state_axis is not None:
            return self._with(model=_cut_down(self.model, self.state_axis, states))
        model = self.model._in_states(states)
        return self._with(states=states) if model is None else self._with(model=model)

    def probed(self, space: ParameterSpace) -> Self:
        """Return the function with its `state_axis` set, if cutting the model's arrays down works.

        A user's model seldom mixes the data of different states, but nothing says so. It is tried
        with the states shuffled, which shows any use of their positions, and with a few of them,
        which shows any use of the others.
        """
        if self.model._in_states(np.zeros(1, int)) is not None:
            return self
        rng = np.random.default_rng(0)
        params = space.constrain(space.unconstrain(space.start) + rng.normal(size=space.size) / 2)

        def tables(model: RewardModel) -> np.ndarray:
            reward = each_channel(expected_reward, model(self.layout.unpack(params)))
            return np.stack(jax.tree.leaves(reward), -1)

        whole = tables(self.model)
        order = rng.permutation(len(whole))
        for states in (order, order[: len(order) // 2 + 1], order[-1:]):
            try:
                some = tables(_cut_down(self.model, len(whole), states))
            except Exception:  # The user's code may fail in any way on arrays of another shape.
                return self
            tolerance = 1e3 * np.finfo(some.dtype).eps
            if some.shape != whole[states].shape or not np.allclose(
                some, whole[states], tolerance, tolerance * np.median(abs(whole))
            ):
                return self
        return self._with(state_axis=len(whole))


class PaidIn(RewardFunction):
    """Another reward function, with what it pays by transition averaged over a world's outcomes."""

    function: RewardFunction
    world: MDP

    def __call__(self, params: Float[Array, "*B P"]) -> Reward:
        return paid_in(self.world, self.function(params))


def paid_in(world: MDP, reward: Any) -> Any:
    """Return the reward, with any payments by transition averaged under this world's chances."""

    def averaged(channel: Any) -> Any:
        if isinstance(channel, TransitionReward):
            return world.transition_reward(channel.values)
        return channel

    return each_channel(averaged, reward)


def _cut_down(model: Any, n_states: int, states: Integer[AnyArray, " K"]) -> Any:
    """Return the model with each array cut to `states` on its first axis of length `n_states`."""

    def cut(array: Any) -> Any:
        if n_states not in np.shape(array):
            return array
        return array[(slice(None),) * array.shape.index(n_states) + (states,)]

    return jax.tree.map(cut, model)
