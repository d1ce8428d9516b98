"""Checks on a policy that a caller brings, and on how long it is followed."""

from typing import Any

import numpy as np

from irlnx.errors import InputError, check_count
from irlnx.model import MDP
from irlnx.model.checks import SUM_TOLERANCE
from irlnx.pytree import is_traced


def episode_length(mdp: MDP, steps: int | None) -> int:
    """The most decisions to follow: `steps`, or all that the world allows."""
    if steps is not None:
        return min(check_count("steps", steps), mdp.horizon or steps)
    if (longest := mdp.horizon or mdp.depth) is None:
        raise InputError(
            "This world has cycles and no horizon. Pass steps= to say when episodes are cut off."
        )
    return longest


def as_policy(mdp: MDP, policy: Any) -> Any:
    """A checked policy, [T, S, A]."""
    table = mdp._aligned(policy)
    if table.ndim not in (2, 3) or table.shape[-2:] != (mdp.n_states, mdp.n_actions):
        raise InputError(
            f"The policy has shape {table.shape}; it must be [S, A] or [T, S, A] with S = "
            f"{mdp.n_states} and A = {mdp.n_actions}. For a batch of policies use jax.vmap."
        )
    needed = min(filter(None, (mdp.horizon, mdp.depth)), default=1)
    if table.ndim == 3 and len(table) < needed:
        raise InputError(
            f"The policy covers {len(table)} times, but an episode can have {needed} decisions. "
            "Give it a row for each, or no time axis."
        )
    check_policy(mdp, table)
    return table.reshape(-1, *table.shape[-2:])


def check_policy(mdp: MDP, policy: Any, positive: bool = False) -> None:
    """Refuse a policy [..., S, A] that is no distribution over available actions, or has a zero."""
    if is_traced((policy, mdp.available)):
        return
    rows, available = np.asarray(policy), np.asarray(mdp.available)
    ones, idle = np.ones(mdp.n_actions, rows.dtype), np.asarray(mdp.terminal)
    valid = np.where(available, rows > 0 if positive else rows >= 0, rows == 0)
    if not (valid | idle[:, None]).all():
        wrong = ~valid.all(-1)
    else:
        wrong = ~(np.abs(rows @ ones - 1) <= SUM_TOLERANCE)
    for at in np.argwhere(wrong & ~idle):
        row = rows[tuple(at)]
        problem = f"The policy in {mdp._states.name(at[-1])} is {row.tolist()}."
        if positive and (row[available[at[-1]]] == 0).any():
            raise InputError(
                f"{problem} No finite reward gives an available action probability zero. Mix in a "
                "little of the uniform policy, or mark the action unavailable."
            )
        raise InputError(f"{problem} It must be a distribution over the actions available there.")
