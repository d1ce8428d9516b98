"""The canonical forms of EPIC and STARC in a sampled world, where rewards are functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from irlnx.errors import InputError
from irlnx.planning.arguments import as_sampled_reward
from irlnx.pytree import array_module, at_full_precision
from irlnx.worlds import SampledWorld
from irlnx.worlds.sampled import outcomes

_MOST_COVERED = 4096
"""The most logged transitions over which two rewards are compared."""

_AVERAGED = 256
"""How many pairs of an action and a next observation EPIC averages a reward over."""

_MOST_PAIRS = 2**21
"""The most pairs of an observation and an action at which STARC compares advantages."""


def epic_form(world: SampledWorld, reward: Any, gamma: float) -> tuple[Any, Any]:
    """Return a reward's centred EPIC canonical form on some logged transitions, and its own values.

    The action and the next observation that canonicalisation averages over are drawn independently
    from the log. Every reward gets the same draws, so potential shaping cancels exactly.
    """
    rng = np.random.default_rng(0)
    log = world._log.only(~np.isnan(world._log.following[:, 0]))
    if not len(log.action):
        raise InputError("EPIC needs next observations, and this world logged none.")
    covered = log.only(rng.permutation(len(log.action))[:_MOST_COVERED])
    actions, followers = (rng.choice(x, _AVERAGED) for x in (log.action, log.following))

    def paid(obs: np.ndarray, acts: np.ndarray, next_obs: np.ndarray) -> Any:
        table = _table(world._at(obs, acts if world._box else None, next_obs), reward)
        return outcomes.of_action_taken(table, acts)

    def mean_from(obs: np.ndarray) -> Any:
        draw = np.tile(np.arange(_AVERAGED), len(obs))
        return (
            paid(obs.repeat(_AVERAGED, 0), actions[draw], followers[draw])
            .reshape(len(obs), -1)
            .mean(1)
        )

    values = paid(covered.observation, covered.action, covered.following)
    shaped = values + gamma * mean_from(covered.following) - mean_from(covered.observation)
    return shaped - shaped.mean(), values


@at_full_precision
def starc_form(world: SampledWorld, reward: Any, gamma: float) -> tuple[Any, Any]:
    """Return a reward's advantage under the uniform policy, flat, and the Q that it comes from.

    It is at some logged observations, for every action. Values come from the world's regression.
    """
    if world.n_actions == 1:
        raise InputError("STARC compares actions, and these segments have none. Use epic.")
    basis, anchors, projection, _ = world._approximation
    chances = np.ones(world.n_actions) if world._box is None else np.exp(world._box.log_weights)
    chances = chances / chances.sum()
    loadings = world._ridge.loadings(world._each_action[0])
    blocks = world._ridge.blocks[..., :-1]
    step = gamma * projection @ basis(anchors) @ np.tensordot(chances @ loadings, blocks, 1)
    if np.abs(np.linalg.eigvals(step)).max() > 1 - 1e-6:
        raise InputError(
            f"With gamma = {gamma:g}, the uniform policy's values diverge under this world's "
            "regression. Lower gamma, or log more random play in extra=."
        )
    count = min(_MOST_COVERED, _MOST_PAIRS // world.n_actions)
    logged = np.random.default_rng(0).permutation(world._log.observation)[:count]
    table = _table(world._at(np.concatenate([anchors, logged])), reward)
    xp = array_module(table)
    solved = np.linalg.solve(np.eye(len(step)) - step, projection)
    weights = xp.asarray(solved) @ (table[: len(anchors)] @ chances)
    q = (
        table[len(anchors) :]
        + gamma * xp.asarray(basis(logged)) @ (loadings @ (blocks @ weights)).T
    )
    return ((q - (q @ chances)[:, None]) * np.sqrt(chances)).ravel(), q.ravel()


def _table(world: SampledWorld, reward: Callable[..., Any]) -> Any:
    """Return a user's reward at the world's observations, or raise InputError if it is not one."""
    table = as_sampled_reward(world, reward) if callable(reward) else None
    if table is None or isinstance(table, dict):
        raise InputError(
            "In a sampled world each reward must be a function with one channel, such as a fit's "
            ".reward, or one of (obs, acts, next_obs)."
        )
    return table
