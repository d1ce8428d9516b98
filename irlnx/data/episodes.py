"""Checks that observed episodes could have happened in a world."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Float

from irlnx.errors import InputError
from irlnx.tables.episodes import Place

if TYPE_CHECKING:
    from irlnx.worlds import MDP


def check_choices(
    mdp: MDP, time: np.ndarray, state: np.ndarray, action: np.ndarray, place: Place
) -> None:
    """Refuse a decision that the world does not offer."""
    for i in np.flatnonzero(~np.asarray(mdp.available)[state, action]):
        where = mdp._states.name(state[i])
        if mdp.terminal[state[i]]:
            raise InputError(f"{place(i)}: {where} is terminal and has no decision. Drop the row.")
        options = mdp.actions[np.asarray(mdp.available[state[i]])].tolist()
        raise InputError(
            f"{place(i)}: {mdp._actions.name(action[i])} is unavailable in {where}, which has "
            f"{options}. Correct the row, or the world."
        )
    for i in np.flatnonzero(time >= (mdp.horizon or np.inf)):
        raise InputError(
            f"{place(i)}: the episode is longer than the horizon of {mdp.horizon} decisions, "
            f"since this is its time {time[i]}. Raise the horizon, or split the episode."
        )


def nan_if_impossible(mdp: MDP, counts: Float[Array, "T S A"]) -> Float[Array, "T S A"]:
    """Traced counts, cut to the horizon, and all NaN if known ones would have been refused."""
    offered = mdp.available & (np.arange(len(counts)) < (mdp.horizon or np.inf))[:, None, None]
    valid = jnp.all(jnp.where(offered, jnp.isfinite(counts) & (counts >= 0), counts == 0))
    return jnp.where(valid, counts[: mdp.horizon], jnp.nan)


def check_steps(
    mdp: MDP, follows: np.ndarray, state: np.ndarray, action: np.ndarray, place: Place
) -> None:
    """Refuse a step of probability zero, from a row that the next one `follows` at once."""
    steps = (state[:-1].astype(np.int64) * mdp.n_actions + action[:-1]) * mdp.n_states + state[1:]
    possible = np.asarray(mdp._pair, np.int64) * mdp.n_states + np.asarray(mdp._target)
    possible = possible[np.asarray(mdp._probability) > 0]
    if (size := mdp.available.size * mdp.n_states) <= len(steps):
        seen = (np.bincount(possible, minlength=size) > 0)[steps]
    else:
        seen = pd.Index(steps).isin(possible)
    for i in np.flatnonzero(follows & ~seen):
        raise InputError(
            f"{place(i + 1)}: the step from {mdp._name(state[i], action[i])} to "
            f"{mdp._states.name(state[i + 1])} has probability zero. Check the order of the rows "
            "and the transitions, or pass allow_impossible=True."
        )
