"""A reward that is known at the points of a grid, extended to decisions made between them."""

from typing import Any, NamedTuple

import numpy as np

from irlnx.errors import InputError
from irlnx.pytree import array_module
from irlnx.worlds import MDP, TransitionReward


class Interpolation(NamedTuple):
    """For each of n states between grid points, the K points around it.

    Attributes:
        points: Their positions among the world's states, [n, K].
        weights: Their weights for each action, [n, K, A]. One that lacks the action has none.
    """

    points: np.ndarray
    weights: np.ndarray


def interpolation(mdp: MDP, wider: MDP) -> Interpolation:
    """Return the interpolation from `mdp` to the further states of the world `wider`."""
    states: Any = wider._states
    rows, keys, shares = states.encoding.interpolation(states.between)
    order = np.argsort(rows, kind="stable")
    rows, keys, shares = rows[order], keys[order], shares[order]
    column = np.arange(len(rows)) - np.searchsorted(rows, rows)
    points = np.zeros((rows.max() + 1, column.max() + 1), np.int32)
    weights = np.zeros((*points.shape, mdp.n_actions))
    points[rows, column] = states.positions(keys)
    weights[rows, column] = shares[:, None] * mdp.available[points[rows, column]]
    total = weights.sum(1)
    if (unknown := wider.available[mdp.n_states :] & (total == 0)).any():
        state, action = np.argwhere(unknown)[0]
        raise InputError(
            f"No grid point next to {wider._name(mdp.n_states + state, action)} has that action, "
            "so the reward there cannot be interpolated. Use rewards.Linear.from_function, or a "
            "finer grid."
        )
    return Interpolation(points, weights / np.where(total > 0, total, 1)[:, None])


def interpolated(reward: Any, between: Interpolation) -> Any:
    """Return a reward [..., S, A] with a row added for each state between grid points."""
    if isinstance(reward, TransitionReward):
        raise InputError(
            "A reward by transition has no value between grid points. Use its .expected, or "
            "rewards.Linear.from_function."
        )
    xp = array_module(reward, between.weights)
    around = xp.where(between.weights > 0, reward[..., between.points, :], 0)
    added = (around * xp.asarray(between.weights, around.dtype)).sum(-2)
    return xp.concatenate([reward, added], -2)
