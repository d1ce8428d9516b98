"""Recording the trajectories of a given policy, in the form that `SampledWorld` reads."""

import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from irlnx.errors import InputError, check_count
from irlnx.learning.environment import Environment
from irlnx.learning.keys import GENERATOR
from irlnx.learning.simulators import Gymnasium
from irlnx.learning.spaces import FLOAT, Spaces, Step, View
from irlnx.planning.acting import Plan
from irlnx.planning.distributions import ActionDistribution
from irlnx.pytree import member
from irlnx.worlds import SampledWorld
from irlnx.worlds.checks import SUM_TOLERANCE
from irlnx.worlds.sampled.actions import values_of

_COPIES = 32
"""The most copies of an environment that step together, and so share one call of the policy."""


class _TimeLimitedGymnasium(Gymnasium):
    """A Gymnasium environment that is truncated at 10,000 steps if it has no other time limit."""

    _last_resort = 10_000


def play(
    env: str | Gymnasium | Environment,
    policy: Callable[..., Any] | None = None,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int = 0,
) -> list[dict[str, Any]]:
    """Run `policy` in an environment, and return the trajectories as a list of dicts.

    A trajectory of n steps has `obs` [n + 1, D], `acts` [n] or [n, M], `rews` [n] and `terminal`,
    which is false if the episode was truncated. A Gymnasium id with no registered time limit is
    given one of 10,000 steps.

    Args:
        env: A Gymnasium id, a `Gymnasium` or an `Environment`.
        policy: Maps a batch of observations [n, D] to actions [n], or to action probabilities
            [n, A]. If it has an argument `time`, that gets each observation's step in its episode.
            By default actions are uniformly random. Continuous or MultiDiscrete actions are [n, M];
            the first are clipped to their box, and may come as the distribution that a fit gives.
        episodes: How many whole episodes to play. Pass either this or `steps`.
        steps: How many transitions to play in all. The last episodes are truncated.
        seed: The random seed of the environment and of the draws from the policy.

    >>> (episode,) = play("CartPole-v1", lambda obs: obs[:, 3] > 0, episodes=1)
    >>> episode["obs"].shape[1], episode["terminal"]
    (4, True)
    """
    if (episodes is None) == (steps is None):
        raise InputError("Pass either episodes= or steps=, to say how much to play.")
    count = check_count("steps", steps) if episodes is None else check_count("episodes", episodes)
    if policy is not None and not callable(policy):
        raise InputError(f"policy must be a function of observations, not {type(policy).__name__}.")
    env = _TimeLimitedGymnasium(env) if isinstance(env, str) else env
    if not isinstance(env, Gymnasium | Environment):
        raise InputError(
            f"env is a {type(env).__name__}. Pass a Gymnasium id, an irlnx.learning.Environment, "
            "or irlnx.learning.Gymnasium(a function that makes the environment)."
        )
    pool: Any = env._pool()
    copies = min(count, _COPIES)
    # Each copy has a quota of its own, or the episodes that end first would be favoured.
    quotas = (count + np.arange(copies)) // copies
    rng = np.random.default_rng(check_count("seed", seed, 0))
    done = np.zeros_like(quotas)
    taken = []
    advance = jax.jit(pool.step) if isinstance(env, Environment) else pool.step
    try:
        keys = jax.random.split(jax.random.key(seed, impl=GENERATOR), (1, copies))
        state = pool.start(jax.random.key_data(keys))
        while (going := done < quotas).any():
            view = member(jax.device_get(pool.view(state)), 0)
            given = _asked(policy, view)
            if pool.spaces.discrete:
                given = _in_environments_order(given, policy, pool.spaces)
                actions = _discrete(given, pool.spaces, view, rng)
            else:
                actions = _continuous(given, pool.spaces, view, rng)
            state, step = advance(state, actions[None])
            step = member(jax.device_get(step), 0)
            taken.append((going, step))
            done += going if episodes is None else going & step.ended
    finally:
        pool.close()
    kept, history = jax.tree.map(lambda *x: np.stack(x, 1), *taken)
    history = history._replace(action=pool.spaces.played(history.action))
    return [x for i in range(copies) for x in _split(member(history, (i, kept[i])))]


def _asked(policy: Callable[..., Any] | None, view: View) -> Any:
    """Return what a user's `policy` gives for the observations in `view`, if there is one."""
    if policy is None:
        return None
    timed = {"time": view.time} if "time" in inspect.signature(policy).parameters else {}
    given = policy(view.observation.reshape(len(view.time), -1), **timed)
    if isinstance(given, tuple) or given is None:
        raise InputError(
            "The policy gave nothing. Have it return its actions."
            if given is None
            else "The policy gave a tuple. Pass lambda obs: policy(obs)[0]."
        )
    return given


def _in_environments_order(given: Any, policy: Any, spaces: Spaces) -> Any:
    """Put what a policy has `given` in the order of the environment's actions, if it is a fit's.

    Such a policy has a column for each of its world's actions, which may be only some of them.
    """
    owner = getattr(policy, "__self__", None)
    world = owner.world if isinstance(owner, Plan) else getattr(owner, "mdp", None)
    if not isinstance(world, SampledWorld) or world._box is not None:
        return given
    own = values_of(world._actions).reshape(world.n_actions, 1, -1)
    theirs = spaces.played(np.arange(spaces.n_actions)).reshape(spaces.n_actions, -1)
    matches = (own == theirs).all(-1) if own.shape[2] == theirs.shape[1] else np.zeros((1, 1), bool)
    if not matches.any(1).all():
        raise InputError(
            f"The policy's actions are {world.actions.tolist()}, and the environment's are "
            f"{theirs.squeeze().tolist()}. Pass a function that gives the environment's actions."
        )
    return given @ matches


def _continuous(given: Any, spaces: Spaces, view: View, rng: np.random.Generator) -> np.ndarray:
    """Return the actions [n, M] that a policy has `given`, scaled to [-1, 1], or random ones."""
    shape = len(view.time), spaces.n_actions
    if given is None:
        return rng.uniform(-1, 1, shape).astype(FLOAT)
    if isinstance(given, ActionDistribution):
        given = given.sample(int(rng.integers(2**31)))
    found = np.asarray(given, float)
    if found.shape[:1] != shape[:1] or found.size != math.prod(shape) or np.isnan(found).any():
        raise InputError(
            f"The policy gave an array of shape {found.shape} that starts with "
            f"{found.ravel()[:4]}. It must give numbers of shape {shape}."
        )
    return spaces.scaled(found.reshape(shape))


def _discrete(given: Any, spaces: Spaces, view: View, rng: np.random.Generator) -> np.ndarray:
    """Return the position [n] of each action that a policy has `given`, checked to be available."""
    actions = _drawn(given, spaces, view, rng)
    _check_available(view, actions)
    return actions


def _drawn(given: Any, spaces: Spaces, view: View, rng: np.random.Generator) -> np.ndarray:
    """Return the position [n] of each discrete action, from what a policy has `given`.

    If that is probabilities, actions are drawn from them with `rng`. If it is None they are uniform
    over the available actions. Raise InputError unless it is valid actions or probabilities.
    """
    count, n_actions = view.available.shape
    if given is None:
        given = view.available / view.available.sum(1, keepdims=True)
    found = np.asarray(given, float)
    if spaces.parts is not None and found.shape == (count, len(spaces.parts)):
        if not np.all((found >= 0) & (found < spaces.parts) & (found % 1 == 0)):
            raise InputError(
                f"The policy gave actions that start with {found[0]}. Each entry must be a whole "
                f"number from 0, and below its entry of {list(spaces.parts)}."
            )
        return np.ravel_multi_index(tuple(found.astype(int).T), spaces.parts).astype(np.int32)
    if found.shape == (count,) and np.isin(found, range(n_actions)).all():
        return found.astype(np.int32)
    if found.shape != (count, n_actions) or not np.all(
        (found >= 0) & (abs(found.sum(1, keepdims=True) - 1) <= SUM_TOLERANCE)
    ):
        raise InputError(
            f"The policy gave an array of shape {found.shape} that starts with "
            f"{found.ravel()[:4]}. It must give {count} actions from 0 to {n_actions - 1}, or as "
            f"many rows of {n_actions} probabilities."
        )
    return (found.cumsum(1)[:, :-1] <= rng.random((count, 1))).sum(1).astype(np.int32)


def _check_available(view: View, actions: np.ndarray) -> None:
    """Raise InputError if any of `actions` [n] is ruled out by its row of `view.available`."""
    allowed = view.available[np.arange(len(actions)), actions]
    if not allowed.all():
        i = allowed.argmin()
        raise InputError(
            f"The policy took action {actions[i]} at the observation {view.observation[i]}, where "
            f"it is not available. Choose among {np.flatnonzero(view.available[i]).tolist()} there."
        )


def _split(steps: Step) -> list[dict[str, Any]]:
    """Split the consecutive `steps` of one copy of an environment into a dict for each episode.

    Each dict has `obs` [n + 1, D], `acts` [n], `rews` [n] and `terminal`. Steps after the last
    episode's end make a final, truncated trajectory.
    """
    ends = np.union1d(np.flatnonzero(steps.ended) + 1, [len(steps.ended)])
    found = []
    for start, end in itertools.pairwise([0, *ends]):
        x = member(steps, slice(start, end))
        seen = np.concatenate([x.before.observation, x.after.observation[-1:]])
        obs = seen.reshape(len(seen), -1)
        found.append({"obs": obs, "acts": x.action, "rews": x.reward, "terminal": bool(x.over[-1])})
    return found
