"""Gymnasium environments, which step in Python between the compiled parts of training."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax
import numpy as np

from irlnx.errors import InputError, check_choice, check_count
from irlnx.learning.environment import check_limits
from irlnx.learning.spaces import FLOAT, Box, Spaces, Step, View
from irlnx.pytree import member

_MOST_COMBINATIONS = 1024


class NoMoreCopies(InputError):
    """Raised when a Gymnasium environment that was made once cannot be made again.

    Some simulators allow only a few instances to be open at a time.
    """


class Gymnasium:
    """A recipe for making copies of a Gymnasium environment, to pass to `train` or `play`.

    Its actions must be a bounded `Box`, or for PPO `Discrete`, `MultiDiscrete` or `MultiBinary`.
    Observations and actions are flattened to vectors. A reward is a number, or a dict of channels
    by name.

    Args:
        source: A registered id, or a function that makes a new environment at each call.
        horizon: The most steps in an episode, as part of the task. It replaces an id's time limit.
        time_limit: The number of steps after which an episode is truncated, by default the
            registered one. The learner bootstraps from its own estimate at any truncation.
        info_channels: Keys of a step's `info`, such as `"x_velocity"`. The reward is then a dict of
            those entries, with the environment's own reward as `"reward"`.
        options: Passed to `gymnasium.make`, or to the function. With an id, `max_episode_steps` is
            another name for `time_limit`.
    """

    _exogenous: ClassVar[bool] = False
    """Whether rewards are mostly noise that no action affects. That is never assumed here."""

    _last_resort: ClassVar[int | None] = None
    """The time limit to use if none is given or registered. With None, that case is an error."""

    def __init__(
        self,
        source: str | Callable[..., Any],
        *,
        horizon: int | None = None,
        time_limit: int | None = None,
        info_channels: Iterable[str] = (),
        **options: Any,
    ) -> None:
        """Make the environment once, to check it and to read its spaces and time limit."""
        try:
            import gymnasium
        except ImportError as error:
            raise InputError(
                "Gymnasium is not installed: pip install 'irlnx[gymnasium]'."
            ) from error
        if isinstance(source, str):
            time_limit = _one_limit(time_limit, options.pop("max_episode_steps", None))
            # The pool keeps the time itself.
            self._make = functools.partial(gymnasium.make, source, max_episode_steps=-1, **options)
        elif callable(source):
            self._make = functools.partial(source, **options)
        else:
            raise InputError(
                "Training needs many copies of an environment, so pass its id or a function that "
                f"makes one, such as lambda: gymnasium.make(...), not {source!r}."
            )
        self._name = source if isinstance(source, str) else getattr(source, "__name__", "function")
        self._channels = (info_channels,) if isinstance(info_channels, str) else (*info_channels,)
        self._source, self._options = source, options
        try:
            env = self._make()
        except (gymnasium.error.Error, ImportError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"Gymnasium cannot make {self!r}: {error}") from error
        if not isinstance(env, gymnasium.Env):
            raise InputError(
                f"{self._name!r} gave a {type(env).__name__}. It must give one gymnasium.Env, as "
                "gymnasium.make does, and not a vector of them: the learner's envs= makes copies."
            )
        with env:
            spec = gymnasium.spec(env.spec.id) if isinstance(source, str) and env.spec else env.spec
            if horizon is None and time_limit is None and spec is not None:
                time_limit = spec.max_episode_steps
            if horizon is None and time_limit is None:
                time_limit = self._last_resort
            limits = check_limits("Gymnasium", horizon, time_limit)
            self.horizon, self.time_limit = limits.values()
            self.actions, self._parts = _actions(self._name, env.action_space)
            if not env.observation_space.is_np_flattenable:
                raise InputError(
                    f"{self._name!r} has observations of no fixed size, {env.observation_space}. "
                    "Wrap it so that they are one array."
                )
            self._size = int(gymnasium.spaces.flatdim(env.observation_space))

    def __repr__(self) -> str:
        """Return the class's name with the environment's id or function, and its options."""
        given = self._options | ({"info_channels": self._channels} if self._channels else {})
        options = "".join(f", {name}={value!r}" for name, value in given.items())
        return f"Gymnasium({self._name!r}{options})"

    def _identity(self) -> str:
        """Return the repr without memory addresses, so that a saved file can recognise it."""
        return re.sub(r" at 0x\w+", "", repr(self))

    def _pool(self) -> "HostPool":
        """Return an empty pool that makes and steps copies of this environment until closed."""
        spaces = Spaces(
            (self._size,), None, self.actions, self.horizon, self.time_limit, parts=self._parts
        )
        return HostPool(self._make, spaces, self._channels)


def _one_limit(time_limit: int | None, max_episode_steps: int | None) -> int | None:
    """Return an episode's time limit, which a user may give by either of these two arguments.

    `max_episode_steps` is Gymnasium's name for it, and counts as not given if it is -1. Two
    different limits are refused. If neither is given, the result is None.
    """
    if max_episode_steps in (None, -1):
        return time_limit
    if time_limit not in (None, max_episode_steps):
        raise InputError(
            f"time_limit is {time_limit} and max_episode_steps is {max_episode_steps}, but they "
            "are two names for one limit. Drop one."
        )
    return check_count("max_episode_steps", max_episode_steps)


def _actions(name: str, space: Any) -> tuple[Box | int, tuple[int, ...] | None]:
    """Convert a Gymnasium action `space` to the `actions` and the `parts` of `Spaces`.

    Raise InputError, naming the environment `name`, unless the space is a Box of floats, or is
    discrete from 0 with few enough combinations.
    """
    from gymnasium import spaces

    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return Box(space.low, space.high), None
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return int(space.n), None
    parts = None
    if isinstance(space, spaces.MultiBinary):
        parts = (2,) * math.prod(space.shape)
    elif isinstance(space, spaces.MultiDiscrete) and not np.any(space.start):
        parts = tuple(space.nvec.ravel().tolist())
    if parts is not None and math.prod(parts) <= _MOST_COMBINATIONS:
        return math.prod(parts), parts
    raise InputError(
        f"Unsupported action space: {name!r} has {space}. Wrap it so that actions are a Box of "
        f"floats, Discrete from 0, or MultiDiscrete from 0 with up to {_MOST_COMBINATIONS:,} "
        "combinations."
    )


def _checked(result: Any, method: str, *names: str) -> tuple[Any, ...]:
    """Return the `result` of an environment's `method` as a tuple as long as `names`.

    Raise InputError if it has another length, as it has in environments written for the old Gym.
    """
    if not (isinstance(result, tuple | list) and len(result) == len(names)):
        raise InputError(
            f"The environment's {method} must return ({', '.join(names)}), as Gymnasium's do. "
            "One that was written for Gym needs that change."
        )
    return tuple(result)


def _reset(env: Any, **options: Any) -> Any:
    """Call `env.reset(**options)` on a Gymnasium environment, and return only the observation."""
    return _checked(env.reset(**options), "reset", "observation", "info")[0]


def _step(env: Any, action: Any) -> tuple[Any, ...]:
    """Call `env.step(action)`, and return (observation, reward, terminated, truncated, info).

    Raise InputError if the environment returns anything but five values.
    """
    names = "observation", "reward", "terminated", "truncated", "info"
    return _checked(env.step(action), "step", *names)


def _as_rewards(paid: tuple[Any, ...], shape: tuple[int, ...]) -> np.ndarray:
    """Stack `paid`, a reward from each copy of an environment, into a float32 array of `shape`.

    Raise InputError if a reward is a vector rather than one number.
    """
    if np.size(paid[0]) != 1:
        raise InputError(
            "The environment's reward is a vector. Wrap it to give a dict of named channels, as "
            "TransformReward(env, lambda r: dict(zip(names, r))) does."
        )
    return np.array(paid, FLOAT).reshape(shape)


def _is_one_number(value: Any) -> bool:
    """Return whether `value` is a Python number or an array with exactly one entry."""
    return isinstance(value, int | float) or getattr(value, "size", None) == 1


class HostPool:
    """Holds a batch [seeds, envs] of Gymnasium environments, and steps them one by one in Python.

    It has the methods of the pool of JAX environments. But the state stays inside the environments,
    so the `copies` that the methods pass around are only their latest observations.

    Args:
        make: Makes one new environment.
        spaces: The observation shape, action space and limits on episodes.
        channels: Keys of a step's `info` to report as channels of the reward.
    """

    def __init__(self, make: Callable[[], Any], spaces: Spaces, channels: tuple[str, ...]) -> None:
        """Start with no environments. The method `start` makes them by calling `make`."""
        self.make, self.spaces, self.channels = make, spaces, channels
        self.envs: list[Any] = []

    @staticmethod
    def scan(function: Callable[..., Any], carry: Any, inputs: Any) -> tuple[Any, Any]:
        """Do what `lax.scan` does, as a Python loop, and return (last carry, stacked outputs)."""
        inputs = jax.device_get(inputs)
        outputs = []
        for i in range(len(jax.tree.leaves(inputs)[0])):
            carry, output = function(carry, member(inputs, i))
            outputs.append(output)
        return carry, jax.tree.map(lambda *rows: np.array(rows), *outputs)

    def start(self, keys: Any) -> View:
        """Make and reset an environment for each raw key in `keys` [seeds, envs, 2].

        Return their first observations.
        Raise NoMoreCopies if one cannot be made, and InputError if two are the same object.
        """
        seeds = np.asarray(keys)[..., 0]
        seen = []
        for seed in seeds.ravel().tolist():
            try:
                env = self.make()
            except Exception as error:  # It is the user's code, and has worked once before.
                raise NoMoreCopies(
                    f"Another copy of the environment could not be made ({error!r}). If only a few "
                    "can be open at once, lower the learner's envs, or seeds, or the episodes."
                ) from error
            self.envs.append(env)
            seen.append(_reset(env, seed=seed))
        if len({id(env.unwrapped) for env in self.envs}) < len(self.envs):
            raise InputError(
                "The function gave the same environment twice, so its copies would share one "
                "state. Make a new one inside it, as lambda: gymnasium.make(...) does."
            )
        return self._view(seen, np.zeros(seeds.shape, np.int32))

    def view(self, copies: View) -> View:
        """Return `copies` unchanged, since in this pool they already are the observations."""
        return copies

    def step(self, before: View, actions: Any) -> tuple[View, Step]:
        """Take one action in each environment, and reset those whose episodes end.

        `before` has the current observations, and `actions` is [seeds, envs, ...], with continuous
        actions scaled to [-1, 1]. Return the observations to act on next, and the transitions.
        """
        actions = np.asarray(actions)
        time = before.time + 1
        space = self.envs[0].action_space
        # Simulators can crash on NaN. The step keeps it, so that training stops with the cause.
        played = self.spaces.played(np.where(np.isnan(actions), 0, actions)).astype(space.dtype)
        played = played.reshape(-1, *space.shape)
        if not self.spaces.discrete:  # No float32 lies in an entry that is fixed at, say, 0.1.
            played = played.clip(space.low, space.high)
        results = [_step(env, action) for env, action in zip(self.envs, played, strict=True)]
        seen, paid, *signals, infos = map(list, zip(*results, strict=True))
        if self.channels:
            paid = [self._with_channels(*pair) for pair in zip(paid, infos, strict=True)]
        terminated, truncated = (np.array(x, bool).reshape(time.shape) for x in signals)
        reward = jax.tree.map(lambda *x: _as_rewards(x, time.shape), *paid)
        over, ended = self.spaces.endings(time, terminated)
        ended = ended | truncated
        after = self._view(seen, time)
        for i in np.flatnonzero(ended):
            seen[i] = _reset(self.envs[i])
        now = self._view(seen, np.where(ended, 0, time)) if ended.any() else after
        return now, Step(before, actions, reward, after, over, ended)

    def close(self) -> None:
        """Close every environment that the pool has made."""
        while self.envs:
            self.envs.pop().close()

    def _with_channels(self, reward: Any, info: dict[str, Any]) -> dict[str, Any]:
        """Return one step's reward as a dict of channels, with chosen entries of `info` added.

        A plain `reward` goes under the key "reward". Raise InputError if a requested entry is not a
        number in `info`.
        """
        own = reward if isinstance(reward, dict) else {"reward": reward}
        numbers = [name for name, x in info.items() if _is_one_number(x) and name not in own]
        if not numbers:
            raise InputError(
                "This environment's step gives no number in its info. Drop info_channels."
            )
        for name in self.channels:
            check_choice("number in the step's info", name, numbers)
        return own | {name: info[name] for name in self.channels}

    def _view(self, seen: list[Any], time: np.ndarray) -> View:
        """Flatten and stack `seen`, a raw observation from each environment, into a `View`.

        `time` [seeds, envs] has each episode's steps so far. All discrete actions are available.
        """
        from gymnasium import spaces

        if not isinstance(space := self.envs[0].observation_space, spaces.Box):
            seen = [spaces.flatten(space, x) for x in seen]
        flat = np.array(seen, FLOAT).reshape(*time.shape, -1)
        every = np.ones((*time.shape, self.spaces.n_actions), bool)
        return View(flat, time, every if self.spaces.discrete else None)
