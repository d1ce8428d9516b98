"""Gymnasium environments that pay a fitted reward in place of their own."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from irlnx.errors import InputError
from irlnx.learning.simulators import Gymnasium
from irlnx.pytree import each_channel
from irlnx.rewards.fitted import FittedReward
from irlnx.worlds.sampled.functions import Reads


def with_reward(env: Any, reward: Callable[..., Any]) -> Any:
    """Return an environment of the same kind that pays `reward` in place of its own reward.

    The environment's own reward is in each step's `info["original_reward"]`.

    Args:
        env: A `gymnasium.Env`, as Stable-Baselines3 takes; a `gymnasium.vector.VectorEnv`; or a
            `Gymnasium` or its id, as `train` and `play` take.
        reward: A fit's `.reward`, or any function that a `SampledWorld` takes as a reward.

    >>> from irlnx.learning import play
    >>> upright = with_reward("CartPole-v1", lambda obs: -abs(obs[:, 2]))
    >>> (episode,) = play(upright, episodes=1)
    >>> bool(episode["rews"].max() <= 0)
    True
    """
    if not callable(reward):
        raise InputError(
            f"reward must be a function, such as the .reward of a fit in a SampledWorld, and not "
            f"{type(reward).__name__}. For an MDP use MDPSampler(mdp, reward)."
        )
    env = Gymnasium(env) if isinstance(env, str) else env
    payer = functools.partial(_of_transitions, reward)
    if isinstance(env, Gymnasium):
        make = functools.partial(_paid, env._make, payer)
        limits: Any = {"horizon": env.horizon, "time_limit": env.time_limit}
        return Gymnasium(make, info_channels=env._channels, **limits)
    return _paid(lambda: env, payer)


def _paid(make: Callable[[], Any], payer: Callable[..., Any]) -> Any:
    """Make an environment, or a vector of them, and wrap it so that `payer` gives its rewards."""
    from irlnx.learning import wrappers  # It needs Gymnasium, which is optional.

    return wrappers.wrapped(make(), payer)


def _of_transitions(
    reward: Callable[..., Any], obs: np.ndarray, acts: np.ndarray, next_obs: np.ndarray
) -> Any:
    """Return the reward [n] of each transition, or a dict of those by channel.

    If the function gives a column for each action, each row's own is picked.
    """
    if isinstance(reward, FittedReward):
        return reward(obs, acts, next_obs)
    is_continuous = acts.dtype.kind == "f"
    found = Reads.of(reward, is_continuous).call(reward, obs, acts, next_obs)

    def of_each(given: Any) -> np.ndarray:
        table = np.asarray(given)
        if table.shape in ((len(obs),), (len(obs), 1)):
            return table.reshape(-1)
        if is_continuous or acts.ndim > 1 or table.shape[:-1] != (len(obs),):
            raise InputError(
                f"The reward of {len(obs)} transitions has shape {table.shape}. Give one number "
                "for each."
            )
        return table[np.arange(len(obs)), acts]

    return each_channel(of_each, found)
