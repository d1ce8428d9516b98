"""Environments written in JAX, and many copies of one stepping together."""

import dataclasses
import functools
import hashlib
import re
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from irlnx.errors import InputError, check_count
from irlnx.learning.keys import typed
from irlnx.learning.spaces import FLOAT, Box, Spaces, Step, View
from irlnx.planning.arguments import as_reward, expected_reward
from irlnx.planning.sampling import Sampler
from irlnx.pytree import Node, cast, each_channel, keep_full_precision, member, static
from irlnx.worlds import MDP, TransitionReward


class Environment(Node):
    """A world that can be sampled. A subclass is a frozen dataclass, whose fields are arrays.

    It sets `actions` to a `Box` or to a count, and defines `reset` and `step` for one copy of the
    world. It needs a `horizon` or a `time_limit`.

    Attributes:
        horizon: The most steps in an episode, as part of the task. Nothing follows the last, and
            the learner sees the time.
        time_limit: Steps after which an episode is cut short. The learner's estimate of what
            would have followed stands in for the rest.

    >>> class Line(Environment):
    ...     actions = Box(-1, 1)
    ...     def reset(self, key):
    ...         return jax.random.normal(key, (1,))
    ...     def step(self, key, state, action):
    ...         return state + action, -jnp.abs(state[0]), False
    >>> Line(horizon=10)
    Line(horizon=10, time_limit=None)
    """

    horizon: int | None = static(default=None, kw_only=True)
    time_limit: int | None = static(default=None, kw_only=True)

    _exogenous: ClassVar[bool] = False
    """Whether rewards are mostly luck that no action affects, as a market's are."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        keep_full_precision(cls, "reset", "step", "observe")

    def __post_init__(self) -> None:
        vars(self).update(check_limits(type(self).__name__, self.horizon, self.time_limit))

    @property
    def actions(self) -> Box | int:
        """A `Box`, or how many actions there are."""
        raise InputError(f"{type(self).__name__} must set actions, to a Box or to a count.")

    def reset(self, key: Array) -> Any:
        """A first state: any pytree of arrays."""
        raise InputError(f"{type(self).__name__} must define reset(self, key).")

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Any, Any]:
        """The next state, the reward or a dict of its channels, and whether it has terminated."""
        raise InputError(f"{type(self).__name__} must define step(self, key, state, action).")

    def observe(self, state: Any) -> Array:
        """The array that the learner sees. By default it is the state."""
        return state

    def available(self, state: Any) -> Array:
        """Which of a discrete set of actions may be taken. By default all may."""
        return jnp.ones(self.actions, bool)

    @property
    def _states(self) -> int | None:
        return None

    def _spaces(self) -> Spaces:
        name, actions = type(self).__name__, self.actions
        if not isinstance(actions, Box | int | np.integer):
            raise InputError(
                f"Unsupported action space: {name}'s actions are {actions!r}. Set them to an "
                "irlnx.learning.Box, or to a count."
            )
        actions = actions if isinstance(actions, Box) else check_count("actions", actions)
        action = np.array(actions.low, FLOAT) if isinstance(actions, Box) else np.int32(0)

        def probe(env: Environment, key: Array, action: Array) -> Any:
            state = env.reset(key)
            return env.observe(state), state, env.step(key, state, action)

        seen, state, result = jax.eval_shape(probe, self, jax.random.key(0), action)
        shapes, first = jax.tree.map(np.shape, (result, state))
        paid = (
            each_channel(lambda _: (), shapes[1])
            if isinstance(shapes, tuple) and shapes[1:]
            else ()
        )
        if shapes != (first, paid, ()):
            raise InputError(
                f"{name}.step must give (state, reward, terminated) with shapes "
                f"{(first, (), ())}, but it gave {shapes}."
            )
        if not hasattr(seen, "shape"):
            raise InputError(f"{name}'s state is not one array, so define observe(self, state).")
        return Spaces(seen.shape, self._states, actions, self.horizon, self.time_limit)

    def _identity(self) -> str:
        """What tells it from another, in any process."""
        leaves, fields = jax.tree.leaves(self), dataclasses.fields(self)
        fixed = [getattr(self, field.name) for field in fields if field.metadata.get("static")]
        digest = hashlib.sha256(re.sub(r" at 0x\w+", "", repr(fixed)).encode())
        digest.update(b"".join(np.asarray(x).tobytes() for x in leaves))
        return f"{type(self).__name__} with data {digest.hexdigest()[:8]}"

    def _pool(self) -> "Pool":
        return Pool(cast(self, FLOAT), self._spaces())


def check_limits(name: str, horizon: Any, time_limit: Any) -> dict[str, int | None]:
    """Return the two limits on an episode by name, if the class `name` was given at least one."""
    if horizon is None and time_limit is None:
        raise InputError(
            f"This environment needs a bound on its episodes. Pass {name}(..., horizon=n) if that "
            f"is part of the task, or else {name}(..., time_limit=n). In a config those are "
            "world.horizon and world.time_limit."
        )
    limits = {"horizon": horizon, "time_limit": time_limit}
    return {key: None if n is None else check_count(key, n) for key, n in limits.items()}


class MDPSampler(Environment):
    """Any `MDP` as an environment. Observations and actions are positions in its labels.

    Args:
        mdp: The world. Its horizon is part of the task.
        reward: [S, A], or from `mdp.transition_reward`; or a dict of those, by channel.
        time_limit: By default 100 steps, if nothing else bounds an episode.
    """

    mdp: MDP
    _sampler: Sampler
    _rewards: Any
    _expected: Any

    def __init__(self, mdp: MDP, reward: Any, *, time_limit: int | None = None) -> None:
        if not isinstance(mdp, MDP):
            raise InputError(f"MDPSampler takes an MDP and a reward, not {type(mdp).__name__}.")
        if mdp.delays is not None:
            raise InputError(
                "A learner sees steps, and this world has dated payments. Plan in it with "
                "irlnx.policy(mdp, reward, agent) instead."
            )
        reward = as_reward(mdp, reward)
        table = each_channel(lambda x: np.asarray(expected_reward(x)), reward)
        if batch := expected_reward(table).shape[:-2]:
            raise InputError(f"MDPSampler takes one reward, not a batch {batch}. Pick one.")
        if time_limit is None and mdp.horizon is None:
            time_limit = mdp.depth or 100
        paid = each_channel(functools.partial(_by_transition, mdp), reward)
        vars(self).update(mdp=mdp, _sampler=Sampler.of(mdp), _rewards=paid, _expected=table)
        vars(self).update(check_limits("MDPSampler", mdp.horizon, time_limit))

    def __repr__(self) -> str:
        return f"MDPSampler({self.mdp!r}, time_limit={self.time_limit})"

    @property
    def actions(self) -> int:
        return self.mdp.n_actions

    def reset(self, key: Array) -> Array:
        return self._sampler.start(key, 1)[0]

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Any, Array]:
        edge = self._sampler.step(key, state * self.actions + action)
        landed = self._sampler.target[edge].astype(jnp.int32)
        return landed, member(self._rewards, edge), self._sampler.terminal[landed]

    def available(self, state: Array) -> Array:
        return self.mdp.available[state]

    @property
    def _states(self) -> int:
        return self.mdp.n_states


def _by_transition(mdp: MDP, reward: Any) -> np.ndarray:
    """The reward of each transition, in the order in which a `Sampler` has them."""
    pair = np.asarray(mdp._pair)
    paid = reward.values if isinstance(reward, TransitionReward) else np.ravel(reward)[pair]
    if not np.isfinite(paid).all():
        i = np.isfinite(paid).argmin()
        place = mdp._name(*divmod(pair[i], mdp.n_actions))
        raise InputError(f"The reward of {place} is {paid[i]}. Make it a finite number.")
    return np.asarray(paid)[np.lexsort((mdp._target, pair))]


class _Copy(NamedTuple):
    state: Any
    time: Array
    key: Array


class Pool(Node):
    """Copies of an environment, [seeds, envs], each of which begins again when its episode ends."""

    env: Environment
    spaces: Spaces = static()

    scan = staticmethod(lax.scan)

    @jax.jit
    def start(self, keys: Array) -> _Copy:
        """A fresh copy for each key."""

        def one(key: Array) -> _Copy:
            first, rest = jax.random.split(key)
            state = self.env.reset(first)
            # A weakly typed state would change its type in the first step, and compile twice.
            state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)
            return _Copy(state, jnp.int32(0), jax.random.key_data(rest))

        return jax.vmap(jax.vmap(one))(typed(keys))

    def view(self, copies: _Copy) -> View:
        """What the learner sees of each."""
        return jax.vmap(jax.vmap(self._view))(copies.state, copies.time)

    def step(self, copies: _Copy, actions: Array) -> tuple[_Copy, Step]:
        """One step of each."""
        return jax.vmap(jax.vmap(self._step))(copies, actions)

    def close(self) -> None:
        """There is nothing to release."""

    def _view(self, state: Any, time: Array) -> View:
        available = self.env.available(state) if self.spaces.discrete else None
        return View(self.env.observe(state), time, available)

    def _step(self, copy: _Copy, action: Array) -> tuple[_Copy, Step]:
        move, restart, key = jax.random.split(typed(copy.key), 3)
        state, reward, terminated = self.env.step(move, copy.state, self.spaces.played(action))
        state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, copy.state)
        time = copy.time + 1
        over, ended = self.spaces.endings(time, jnp.asarray(terminated, bool))
        before, after = self._view(copy.state, copy.time), self._view(state, time)
        fresh = self.env.reset(restart), 0
        state, time = jax.tree.map(lambda a, b: jnp.where(ended, a, b), fresh, (state, time))
        step = Step(
            before,
            action,
            each_channel(lambda x: jnp.asarray(x, FLOAT), reward),
            after,
            over,
            ended,
        )
        return _Copy(state, time, jax.random.key_data(key)), step
