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

_MOST_FUSED = 2**20
"""With more features than this in all, a matrix product is faster than a fused sum."""


class RewardFunction(Node):
    """A function from a vector of parameters, or a batch of them, to a reward."""

    def __call__(self, params: Float[Array, "*B P"]) -> Reward:
        """Return the reward at a vector of parameters, or a batch of rewards for a batch."""
        raise NotImplementedError

    def in_states(self, states: Integer[AnyArray, " K"]) -> Self:
        """Return the function that gives the reward [K, A] of only these K states."""
        raise NotImplementedError

    def probed(self, space: ParameterSpace) -> Self:
        """Return an equal function, prepared so that `in_states` skips other states if it can.

        A subclass may try the reward model at parameters from `space`. By default nothing changes.
        """
        return self


class Weighted(RewardFunction):
    """A linear reward, whose weights are read from the vector by position and not by name.

    Models that differ only in their names therefore share compiled code.

    Attributes:
        features: The features.
        entries: The position of each feature's weight in the vector.
    """

    features: Float[AnyArray, "S A F"]
    entries: tuple[int, ...] = static()

    def __call__(self, params: Float[Array, "*B P"]) -> Reward:
        """Return the reward [*B, S, A]: the features times the weights that `params` holds."""
        count = len(self.entries)
        leading = self.entries == tuple(range(count))
        weights = params[..., slice(count) if leading else np.array(self.entries)]
        if params.ndim == 1 and self.features.size > _MOST_FUSED:
            return jnp.matmul(self.features, weights, precision="highest")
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
        """Split `params` by name, and return the model's reward, in only `states` if given."""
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
        """Test whether slicing the model's arrays by state gives those states' reward.

        If so, return the function with its `state_axis` set, which makes `in_states` cheap.
        Otherwise, or if the model can slice itself, return it unchanged. The test uses random
        parameters from `space`. It shuffles the states, which shows any use of their positions, and
        takes a few of them, which shows any use of the others.
        """
        if self.model._in_states(np.zeros(1, int)) is not None:
            return self
        rng = np.random.default_rng(0)
        params = space.constrain(space.unconstrain(space.start) + rng.normal(size=space.size) / 2)

        def tables(model: RewardModel) -> np.ndarray:
            """Return a model's expected reward at the test's parameters, as [S, A, channels]."""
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
        """Return the wrapped function's reward, with `world`'s probabilities for any averages."""
        return paid_in(self.world, self.function(params))


class Shifted(RewardFunction):
    """Another reward function, plus a table [S, A] that does not depend on the parameters."""

    function: RewardFunction
    table: Float[AnyArray, "S A"]

    def __call__(self, params: Float[Array, "*B P"]) -> Reward:
        return self.function(params) + self.table

    def in_states(self, states: Integer[AnyArray, " K"]) -> Self:
        return self._with(function=self.function.in_states(states), table=self.table[states])


def paid_in(world: MDP, reward: Any) -> Any:
    """Return the reward, with any part that is paid by transition tied to this world.

    Such a part keeps its payments, and its expected value is recomputed from the world's transition
    probabilities. A reward by state and action is unchanged.
    """

    def averaged(channel: Any) -> Any:
        """Recompute one channel's expected reward in `world`, if it is paid by transition."""
        if isinstance(channel, TransitionReward):
            return world.transition_reward(channel.values)
        return channel

    return each_channel(averaged, reward)


def _cut_down(model: Any, n_states: int, states: Integer[AnyArray, " K"]) -> Any:
    """Return a copy of a reward model whose arrays keep only the given `states`.

    An array's axis of states is taken to be its first of length `n_states`. An array with no such
    axis is left whole.
    """

    def cut(array: Any) -> Any:
        """Index an array by `states` on its first axis of length `n_states`, if it has one."""
        if n_states not in np.shape(array):
            return array
        return array[(slice(None),) * array.shape.index(n_states) + (states,)]

    return jax.tree.map(cut, model)
