"""Checks that observed episodes could have happened in a world."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from irlnx.data.hidden import HIDDEN
from irlnx.data.states import too_late
from irlnx.errors import InputError
from irlnx.tables.episodes import Place

if TYPE_CHECKING:
    from irlnx.data.demonstrations import Decisions
    from irlnx.worlds import MDP


def check_choices(
    mdp: MDP, time: np.ndarray, state: np.ndarray, action: np.ndarray, place: Place
) -> None:
    """Raise InputError if any decision takes an unavailable action, or is past the horizon.

    `time`, `state` and `action` have an index for each decision. `place(i)` describes where
    decision i is in the user's data, for the message.
    """
    unavailable = ~np.asarray(mdp.available)[state, action]
    if (is_hidden := action == HIDDEN).any():
        unavailable = np.where(is_hidden, mdp._is_over[state], unavailable)
    if unavailable.any():
        i = unavailable.argmax()
        where = mdp._states.name(state[i])
        if mdp.terminal[state[i]] or action[i] == HIDDEN:
            raise InputError(f"{place(i)}: {where} is terminal and has no decision. Drop the row.")
        options = mdp.actions[np.asarray(mdp.available[state[i]])].tolist()
        raise InputError(
            f"{place(i)}: {mdp._actions.name(action[i])} is unavailable in {where}, which has "
            f"{options}. Correct the row, or the world."
        )
    if (late := time >= (mdp.horizon or np.inf)).any():
        raise too_late(place(late.argmax()), mdp.horizon, time[late.argmax()])


def nan_if_impossible(mdp: MDP, counts: Float[Array, "T S A"]) -> Float[Array, "T S A"]:
    """Return `counts` cut to the world's horizon, or all NaN if any count is invalid.

    A count is invalid if it is negative or not finite, or is nonzero for an unavailable action or a
    time past the horizon. This replaces raising an error where the counts are traced by JAX.
    """
    offered = mdp.available & (np.arange(len(counts)) < (mdp.horizon or np.inf))[:, None, None]
    valid = jnp.all(jnp.where(offered, jnp.isfinite(counts) & (counts >= 0), counts == 0))
    return jnp.where(valid, counts[: mdp.horizon], jnp.nan)


def check_steps(mdp: MDP, seen: Decisions, place: Place) -> None:
    """Raise InputError if any observed transition has probability zero in `mdp`.

    A step to a state between grid points is not checked, since the world has only the points.
    `place(i)` describes where decision i is in the user's data, for the message.
    """
    following = seen.next_states()
    is_on_grid = (following >= 0) & (following < len(mdp._states.on_grid))
    rows = np.flatnonzero(is_on_grid & (seen.action != HIDDEN))
    pair = seen.state[rows].astype(np.int64) * mdp.n_actions + seen.action[rows]
    impossible = rows[~mdp._can_follow(pair, following[rows])] if rows.size else rows
    if impossible.size:
        i = impossible[0]
        is_own_row = seen.following is not None and seen.following[i] >= 0
        raise InputError(
            f"{place(i if is_own_row else i + 1)}: the step from "
            f"{mdp._name(seen.state[i], seen.action[i])} to {mdp._states.name(following[i])} has "
            "probability zero. Check the order of the rows and the transitions, or pass "
            "allow_impossible=True."
        )


def check_hidden_steps(mdp: MDP, seen: Decisions, place: Place) -> None:
    """Raise InputError if no action leads where some decision with a hidden action led."""
    rows = np.flatnonzero(seen.action == HIDDEN)
    if not rows.size:
        return
    following = seen.next_states()[rows]
    steps, step_of_row = np.unique([seen.state[rows], following], axis=1, return_inverse=True)
    step, action = np.nonzero(mdp.available[steps[0]])
    pair = steps[0, step].astype(np.int64) * mdp.n_actions + action
    is_joined = np.bincount(step, mdp._can_follow(pair, steps[1, step]), steps.shape[1]) > 0
    if not (possible := is_joined[step_of_row.ravel()]).all():
        i = possible.argmin()
        raise InputError(
            f"{place(rows[i])}: no action leads from {mdp._states.name(seen.state[rows[i]])} to "
            f"{mdp._states.name(following[i])}, which comes next. Check the order of the rows and "
            "the transitions. If steps were missed between them, give the rows their times."
        )
