"""Recording the trajectories of a given policy, in the form that `SampledWorld` reads."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from irlnx.errors import InputError, check_count
from irlnx.learning.environment import Environment
from irlnx.learning.keys import GENERATOR
from irlnx.learning.simulators import Gymnasium
from irlnx.learning.spaces import Step, View
from irlnx.pytree import member
from irlnx.worlds.checks import SUM_TOLERANCE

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

    A trajectory of n steps has `obs` [n + 1, D], `acts` [n], `rews` [n] and `terminal`, which is
    false if the episode was truncated. A Gymnasium id with no registered time limit is given one of
    10,000 steps.

    Args:
        env: A Gymnasium id, a `Gymnasium` or an `Environment`. Its actions must be discrete.
        policy: Maps a batch of observations [n, D] to actions [n], or to action probabilities
            [n, A]. If it has an argument `time`, that gets each observation's step in its episode.
            By default actions are uniformly random.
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
    if not pool.spaces.discrete:
        raise InputError(
            f"{env!r} has continuous actions, and play needs discrete ones. Wrap it so that a "
            "number picks one of a few, as gymnasium.wrappers.DiscretizeAction does."
        )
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
            actions = _chosen(policy, view, rng)
            _check_available(view, actions)
            state, step = advance(state, actions[None])
            step = member(jax.device_get(step), 0)
            taken.append((going, step))
            done += going if episodes is None else going & step.ended
    finally:
        pool.close()
    kept, history = jax.tree.map(lambda *x: np.stack(x, 1), *taken)
    return [x for i in range(copies) for x in _split(member(history, (i, kept[i])))]


def _chosen(policy: Callable[..., Any] | None, view: View, rng: np.random.Generator) -> np.ndarray:
    """Return the action [n] that a user's `policy` takes on each of the n observations in `view`.

    If the policy gives probabilities, actions are drawn from them with `rng`. With no policy they
    are uniform over the available actions. Raise InputError if the policy's output is neither valid
    actions nor valid probabilities.
    """
    count, n_actions = view.available.shape
    if policy is None:
        found = view.available / view.available.sum(1, keepdims=True)
    else:
        timed = {"time": view.time} if "time" in inspect.signature(policy).parameters else {}
        given = policy(view.observation.reshape(count, -1), **timed)
        if isinstance(given, tuple):
            raise InputError("The policy gave a tuple. Pass lambda obs: policy(obs)[0].")
        found = np.asarray(given, float)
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
