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
    """Raise InputError if any decision takes an unavailable action, or is past the horizon.

    `time`, `state` and `action` have an index for each decision. `place(i)` describes where
    decision i is in the user's data, for the message.
    """
    unavailable = ~np.asarray(mdp.available)[state, action]
    if unavailable.any():
        i = unavailable.argmax()
        where = mdp._states.name(state[i])
        if mdp.terminal[state[i]]:
            raise InputError(f"{place(i)}: {where} is terminal and has no decision. Drop the row.")
        options = mdp.actions[np.asarray(mdp.available[state[i]])].tolist()
        raise InputError(
            f"{place(i)}: {mdp._actions.name(action[i])} is unavailable in {where}, which has "
            f"{options}. Correct the row, or the world."
        )
    too_late = time >= (mdp.horizon or np.inf)
    if too_late.any():
        i = too_late.argmax()
        raise InputError(
            f"{place(i)}: the episode is longer than the horizon of {mdp.horizon} decisions, "
            f"since this is its time {time[i]}. Raise the horizon, or split the episode."
        )


def nan_if_impossible(mdp: MDP, counts: Float[Array, "T S A"]) -> Float[Array, "T S A"]:
    """Return `counts` cut to the world's horizon, or all NaN if any count is invalid.

    A count is invalid if it is negative or not finite, or is nonzero for an unavailable action or a
    time past the horizon. This replaces raising an error where the counts are traced by JAX.
    """
    offered = mdp.available & (np.arange(len(counts)) < (mdp.horizon or np.inf))[:, None, None]
    valid = jnp.all(jnp.where(offered, jnp.isfinite(counts) & (counts >= 0), counts == 0))
    return jnp.where(valid, counts[: mdp.horizon], jnp.nan)


def check_steps(
    mdp: MDP, follows: np.ndarray, state: np.ndarray, action: np.ndarray, place: Place
) -> None:
    """Raise InputError if any observed transition has probability zero in `mdp`.

    `state` and `action` have an index for each of N decisions. `follows` [N - 1] is true at i if
    decision i + 1 is the very next step of the same episode, and only those pairs are checked.
    `place(i)` describes where decision i is in the user's data, for the message.
    """
    steps = (state[:-1].astype(np.int64) * mdp.n_actions + action[:-1]) * mdp.n_states + state[1:]
    possible = np.asarray(mdp._pair, np.int64) * mdp.n_states + np.asarray(mdp._target)
    possible = possible[np.asarray(mdp._probability) > 0]
    if (size := mdp.available.size * mdp.n_states) <= len(steps):
        seen = (np.bincount(possible, minlength=size) > 0)[steps]
    else:
        seen = pd.Index(steps).isin(possible)
    impossible = follows & ~seen
    if impossible.any():
        i = impossible.argmax()
        raise InputError(
            f"{place(i + 1)}: the step from {mdp._name(state[i], action[i])} to "
            f"{mdp._states.name(state[i + 1])} has probability zero. Check the order of the rows "
            "and the transitions, or pass allow_impossible=True."
        )
