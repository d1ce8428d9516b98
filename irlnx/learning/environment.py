"""Environments written in JAX, and the pool that steps many copies of one in parallel."""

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
    """Base class of environments written in JAX, in which a learner can be trained.

    A subclass is a frozen dataclass whose fields are arrays. It sets `actions` to a `Box` or to a
    number of discrete actions, and defines `reset` and `step` for a single copy of the environment.
    An instance needs a `horizon` or a `time_limit`.

    Attributes:
        horizon: The most steps in an episode, as part of the task. No reward follows the last step,
            and the learner observes the time.
        time_limit: The number of steps after which an episode is truncated. The learner bootstraps
            there: its estimate of the later rewards stands in for them.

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
    """Whether rewards are mostly noise that no action affects, as a market's returns are."""

    def __init_subclass__(cls) -> None:
        """Make a subclass's `reset`, `step` and `observe` use full-precision matrix products."""
        super().__init_subclass__()
        keep_full_precision(cls, "reset", "step", "observe")

    def __post_init__(self) -> None:
        """Raise InputError unless the environment has a valid `horizon` or `time_limit`."""
        vars(self).update(check_limits(type(self).__name__, self.horizon, self.time_limit))

    @property
    def actions(self) -> Box | int:
        """The action space: a `Box` of continuous actions, or the number of discrete actions."""
        raise InputError(f"{type(self).__name__} must set actions, to a Box or to a count.")

    def reset(self, key: Array) -> Any:
        """Draw an episode's first state, any pytree of arrays, with the random `key`."""
        raise InputError(f"{type(self).__name__} must define reset(self, key).")

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Any, Any]:
        """Take `action` in `state`, and return (next state, reward, terminated).

        The reward is a scalar, or a dict of scalars by channel. `terminated` is a scalar bool that
        says whether the next state ends the episode. `key` is for any random draws.
        """
        raise InputError(f"{type(self).__name__} must define step(self, key, state, action).")

    def observe(self, state: Any) -> Array:
        """Return the array that the learner observes in `state`. By default it is the state."""
        return state

    def available(self, state: Any) -> Array:
        """Return a mask [A] of the discrete actions allowed in `state`. By default all are."""
        return jnp.ones(self.actions, bool)

    @property
    def _states(self) -> int | None:
        """The number of states if observations are state indices, as in an MDP, or else None."""
        return None

    def _spaces(self) -> Spaces:
        """Return the environment's observation shape, action space and limits on episodes.

        The shapes are found by tracing `reset`, `observe` and `step`. Raise InputError if the
        action space is unsupported, or if one of those methods returns the wrong shapes.
        """
        name = type(self).__name__
        actions = self.actions
        if not isinstance(actions, Box | int | np.integer):
            raise InputError(
                f"Unsupported action space: {name}'s actions are {actions!r}. Set them to an "
                "irlnx.learning.Box, or to a count."
            )
        actions = actions if isinstance(actions, Box) else check_count("actions", actions)
        action = np.array(actions.low, FLOAT) if isinstance(actions, Box) else np.int32(0)

        def probe(env: Environment, key: Array, action: Array) -> Any:
            """Reset `env` and step it once. Return the first observation, state and step result."""
            state = env.reset(key)
            return env.observe(state), state, env.step(key, state, action)

        seen, state, result = jax.eval_shape(probe, self, jax.random.key(0), action)
        shapes, first = jax.tree.map(np.shape, (result, state))
        paid = ()
        if isinstance(shapes, tuple) and len(shapes) > 1:
            paid = each_channel(lambda _: (), shapes[1])
        if shapes != (first, paid, ()):
            raise InputError(
                f"{name}.step must give (state, reward, terminated) with shapes "
                f"{(first, (), ())}, but it gave {shapes}."
            )
        if not hasattr(seen, "shape"):
            raise InputError(f"{name}'s state is not one array, so define observe(self, state).")
        return Spaces(seen.shape, self._states, actions, self.horizon, self.time_limit)

    def _identity(self) -> str:
        """Return the class name with a hash of all fields, as text that is equal in every process.

        A saved file uses it to recognise the environment that it was made in.
        """
        leaves = jax.tree.leaves(self)
        fields = dataclasses.fields(self)
        fixed = [getattr(self, field.name) for field in fields if field.metadata.get("static")]
        digest = hashlib.sha256(re.sub(r" at 0x\w+", "", repr(fixed)).encode())
        digest.update(b"".join(np.asarray(x).tobytes() for x in leaves))
        return f"{type(self).__name__} with data {digest.hexdigest()[:8]}"

    def _pool(self) -> "JaxPool":
        """Return a pool that steps parallel copies of this environment, in single precision."""
        return JaxPool(cast(self, FLOAT), self._spaces())


def check_limits(name: str, horizon: Any, time_limit: Any) -> dict[str, int | None]:
    """Return `{"horizon": ..., "time_limit": ...}`, with each limit as an int or None.

    Raise InputError if both are None, or if one is not a positive whole number. `name` is the
    environment's class, for the message.
    """
    if horizon is None and time_limit is None:
        raise InputError(
            f"This environment needs a bound on its episodes. Pass {name}(..., horizon=n) if that "
            f"is part of the task, or else {name}(..., time_limit=n). In a config those are "
            "world.horizon and world.time_limit."
        )
    limits = {"horizon": horizon, "time_limit": time_limit}
    return {key: None if n is None else check_count(key, n) for key, n in limits.items()}


class MDPSampler(Environment):
    """An environment that samples the transitions of a tabular `MDP`.

    Observations are indices into `mdp.states`, and actions are indices into `mdp.actions`.

    Args:
        mdp: The world. Its horizon, if it has one, is part of the task.
        reward: An array [S, A], or the result of `mdp.transition_reward`; or a dict of either kind,
            by channel.
        time_limit: The number of steps after which an episode is truncated. By default it is 100,
            unless the world has a horizon or is acyclic.
    """

    mdp: MDP
    _sampler: Sampler
    _rewards: Any
    _expected: Any

    def __init__(self, mdp: MDP, reward: Any, *, time_limit: int | None = None) -> None:
        """Check `reward` against `mdp`, and lay out both for sampling one transition at a time."""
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
        """Return the class's name with the MDP and the time limit."""
        return f"MDPSampler({self.mdp!r}, time_limit={self.time_limit})"

    @property
    def actions(self) -> int:
        """The number of actions in the MDP."""
        return self.mdp.n_actions

    def reset(self, key: Array) -> Array:
        """Draw the index of a first state from the MDP's initial distribution."""
        return self._sampler.start(key, 1)[0]

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Any, Array]:
        """Sample a transition, and return (next state's index, reward, whether it is terminal)."""
        edge = self._sampler.step(key, state * self.actions + action)
        landed = self._sampler.target[edge].astype(jnp.int32)
        return landed, member(self._rewards, edge), self._sampler.terminal[landed]

    def available(self, state: Array) -> Array:
        """Return a mask [A] of the actions that the MDP allows in the state with this index."""
        return self.mdp.available[state]

    @property
    def _states(self) -> int:
        """The number of states in the MDP."""
        return self.mdp.n_states


def _by_transition(mdp: MDP, reward: Any) -> np.ndarray:
    """Return the reward [N] of each of the MDP's N transitions, in the order a `Sampler` uses.

    That order is by state, action and next state. `reward` is an array [S, A] or a
    `TransitionReward`. Raise InputError if a transition's reward is not finite.
    """
    pair = np.asarray(mdp._pair)
    paid = reward.values if isinstance(reward, TransitionReward) else np.ravel(reward)[pair]
    if not np.isfinite(paid).all():
        i = np.isfinite(paid).argmin()
        place = mdp._name(*divmod(pair[i], mdp.n_actions))
        raise InputError(f"The reward of {place} is {paid[i]}. Make it a finite number.")
    return np.asarray(paid)[np.lexsort((mdp._target, pair))]


class _Copy(NamedTuple):
    """The running state of one copy of an environment, or of a batch of copies.

    Attributes:
        state: The environment's own state.
        time: The number of steps taken in the current episode.
        key: The raw data of the random key for the copy's next step.
    """

    state: Any
    time: Array
    key: Array


class JaxPool(Node):
    """Steps a batch [seeds, envs] of copies of a JAX environment, and resets each as it ends.

    The pool holds no running state: `start` returns the copies, and `step` returns new ones.
    """

    env: Environment
    spaces: Spaces = static()

    scan = staticmethod(lax.scan)
    """The loop over steps or rounds that suits this pool: a compiled one."""

    @jax.jit
    def start(self, keys: Array) -> _Copy:
        """Return a newly reset copy for each raw random key in `keys` [seeds, envs, 2]."""

        def one(key: Array) -> _Copy:
            """Reset one copy of the environment with the random `key`."""
            first, rest = jax.random.split(key)
            state = self.env.reset(first)
            # A weakly typed state would change its type in the first step, and compile twice.
            state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)
            return _Copy(state, jnp.int32(0), jax.random.key_data(rest))

        return jax.vmap(jax.vmap(one))(typed(keys))

    def view(self, copies: _Copy) -> View:
        """Return the observation, time and available actions of each of `copies` [seeds, envs]."""
        return jax.vmap(jax.vmap(self._view))(copies.state, copies.time)

    def step(self, copies: _Copy, actions: Array) -> tuple[_Copy, Step]:
        """Take one action in each of `copies` [seeds, envs]. Return the new copies and transitions.

        Continuous `actions` are scaled to [-1, 1]. A copy whose episode ends is reset.
        """
        return jax.vmap(jax.vmap(self._step))(copies, actions)

    def close(self) -> None:
        """Do nothing. Unlike a pool of Gymnasium environments, this one has nothing to release."""

    def _view(self, state: Any, time: Array) -> View:
        """Return what the learner observes of one copy that is in `state` after `time` steps."""
        available = self.env.available(state) if self.spaces.discrete else None
        return View(self.env.observe(state), time, available)

    def _step(self, copy: _Copy, action: Array) -> tuple[_Copy, Step]:
        """Take `action` in one copy. Return the copy, reset if its episode ended, and the step."""
        move, restart, key = jax.random.split(typed(copy.key), 3)
        state, reward, terminated = self.env.step(move, copy.state, self.spaces.played(action))
        state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, copy.state)
        time = copy.time + 1
        over, ended = self.spaces.endings(time, jnp.asarray(terminated, bool))
        before, after = self._view(copy.state, copy.time), self._view(state, time)
        fresh = self.env.reset(restart), 0
        state, time = jax.tree.map(lambda a, b: jnp.where(ended, a, b), fresh, (state, time))
        reward = each_channel(lambda x: jnp.asarray(x, FLOAT), reward)
        step = Step(before, action, reward, after, over, ended)
        return _Copy(state, time, jax.random.key_data(key)), step
