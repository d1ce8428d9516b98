"""The Gymnasium wrappers behind `with_reward`."""

from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces, vector

from irlnx.errors import InputError

ORIGINAL = "original_reward"
"""The key of a step's `info` that has the environment's own reward."""

Pay = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]
"""Gives the rewards of a batch of observations, actions and next observations."""


def wrapped(env: Any, pay: Pay) -> Any:
    """Wrap an environment, or a vector of them, so that `pay` gives its rewards."""
    if isinstance(env, gymnasium.Env):
        _check_order(env.observation_space)
        return Paid(env, pay)
    if isinstance(env, vector.VectorEnv):
        _check_order(env.single_observation_space)
        return PaidVector(env, pay)
    raise InputError(
        f"env is a {type(env).__name__}. Pass a gymnasium.Env or a gymnasium.vector.VectorEnv. For "
        "a VecEnv of Stable-Baselines3, wrap each copy: make_vec_env(id, wrapper_class=lambda env: "
        "with_reward(env, reward))."
    )


def _check_order(space: Any) -> None:
    """Raise InputError if a `Dict` observation could have been logged in either of two orders."""
    if not isinstance(space, spaces.Dict):
        return
    if (keys := list(space.spaces)) != sorted(keys):
        raise InputError(
            f"The observation's parts are in the order {keys}. `play` keeps that, and a world that "
            "is given dicts sorts them. If the episodes came from play, wrap the environment in "
            "gymnasium.wrappers.FlattenObservation. Otherwise sort the space's keys."
        )
    for part in space.spaces.values():
        _check_order(part)


def _flat(space: Any, observation: Any) -> np.ndarray:
    """Return a copy of one observation as a vector, as `play` records it."""
    return np.array(spaces.flatten(space, observation), np.float64)


def _as_rows(space: Any, actions: Any, count: int) -> np.ndarray:
    """Return `count` actions as a reward takes them. Continuous ones are clipped to their box."""
    rows = np.asarray(actions).reshape(count, -1)
    if isinstance(space, spaces.Box):
        return rows.astype(np.float64).clip(space.low.ravel(), space.high.ravel())
    return rows.astype(int).reshape(count, *([-1] if space.shape else []))


class Paid(gymnasium.Wrapper):
    """One environment whose rewards come from a function of its transitions."""

    def __init__(self, env: gymnasium.Env, pay: Pay) -> None:
        super().__init__(env)
        self._pay = pay
        self._before: Any = None

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        """Start an episode, as the wrapped environment does."""
        observation, info = self.env.reset(**options)
        self._before = _flat(self.observation_space, observation)[None]
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Take a step, and return it with the new reward."""
        observation, own, terminated, truncated, info = self.env.step(action)
        after = _flat(self.observation_space, observation)[None]
        paid = self._pay(self._before, _as_rows(self.action_space, action, 1), after)
        self._before = after
        reward = jax.tree.map(lambda x: float(x[0]), paid)
        return observation, reward, terminated, truncated, {**info, ORIGINAL: own}


class PaidVector(vector.VectorWrapper):
    """A vector of environments whose rewards come from one call of a function of their transitions.

    It allows for each of Gymnasium's ways of resetting a copy whose episode has ended.
    """

    def __init__(self, env: vector.VectorEnv, pay: Pay) -> None:
        super().__init__(env)
        self._pay = pay
        self._before: Any = None
        self._is_resetting = np.zeros(env.num_envs, bool)
        mode = env.metadata.get("autoreset_mode", "NextStep")
        self._resets_later = getattr(mode, "value", mode) == "NextStep"

    def _rows(self, observations: Any) -> np.ndarray:
        """Return a batch of observations as [n, D]."""
        each = vector.utils.iterate(self.observation_space, observations)
        return np.stack([_flat(self.single_observation_space, x) for x in each])

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        """Start episodes, as the wrapped environments do."""
        mask = (options.get("options") or {}).get("reset_mask", slice(None))
        observations, info = self.env.reset(**options)
        self._before = self._rows(observations)
        self._is_resetting[mask] = False
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Take a step in each copy, and return it with the new rewards."""
        observations, own, terminated, truncated, info = self.env.step(actions)
        now = self._rows(observations)
        after = now.copy()
        # A copy that was reset within this step has its episode's last observation in `info`.
        if "_final_obs" in info:
            for i, was_reset in enumerate(info["_final_obs"]):
                if was_reset:
                    after[i] = _flat(self.single_observation_space, info["final_obs"][i])
        acts = _as_rows(self.single_action_space, actions, self.num_envs)
        paid = self._pay(self._before, acts, after)
        # A step that only resets a copy is no transition, and pays nothing.
        rewards = jax.tree.map(lambda x: np.where(self._is_resetting, 0.0, x), paid)
        self._before = now
        self._is_resetting = (terminated | truncated) & self._resets_later
        more = {ORIGINAL: own, f"_{ORIGINAL}": np.ones(self.num_envs, bool)}
        return observations, rewards, terminated, truncated, info | more
