"""Reading decisions whose actions were not seen, and are known only by where they led."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from irlnx.data.states import last_time
from irlnx.errors import InputError
from irlnx.tables.episodes import Log

if TYPE_CHECKING:
    from irlnx.worlds import MDP

HIDDEN = -1
"""What stands in place of the index of an action that was not seen."""


def read_actions(log: Log, mdp: MDP, column: str | None, may_be_hidden: bool) -> np.ndarray:
    """Return the index of each row's action. It is `HIDDEN` if the row has none, and may not."""
    if column is None:
        return np.full(len(log.episode), HIDDEN)
    if not may_be_hidden:
        return log.positions(column, mdp._actions)
    is_seen = log.table.stated(column, mdp.actions)
    found = np.full(len(is_seen), HIDDEN)
    if is_seen.any():
        rows = log.table.only(is_seen)
        found[is_seen] = mdp._actions.find(rows.cells(column), rows.place)
    return found


def check_last_step(log: Log, mdp: MDP) -> None:
    """Raise InputError for a row after the last decision, in a world that has no state for it."""
    if mdp._times is None or mdp._states.has_final:
        return
    if (is_after := log.time == last_time(mdp)).any():
        raise InputError(
            f"{log.table.place(is_after.argmax())}: this is where the last decision led, and the "
            "world ends without saying. Build it with final=True, which keeps those states."
        )


def outcomes(
    log: Log,
    mdp: MDP,
    state: np.ndarray,
    action: np.ndarray,
    following: np.ndarray | None,
    goals: tuple[str, np.ndarray] | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Tell the rows that are decisions from those that only say where the row before led.

    The second kind have no action, and nothing is known of what came next.

    Args:
        log: The rows.
        mdp: The world.
        state: Each row's state.
        action: Each row's action, or `HIDDEN`.
        following: Any next states that the table gives in columns of their own, and else -1.
        goals: If episodes have goals, the variable that those are values of, and each row's.

    Returns:
        A mask of the decisions, and `following` with the states of the other rows added to it.
    """
    if (between := state >= len(mdp._states.on_grid)).any():
        raise InputError(
            f"{log.table.place(between.argmax())}: this state is between grid points, and the "
            "world has no probability of such a step. With hidden actions, round each state to a "
            "point of its Grid."
        )
    following = np.full(len(state), -1) if following is None else following.copy()
    is_followed = np.append((np.diff(log.episode) == 0) & (np.diff(log.time) == 1), False)
    is_decision = (action != HIDDEN) | is_followed | (following >= 0)
    before = np.flatnonzero(is_followed[:-1] & ~is_decision[1:])
    following[before] = state[before + 1]
    if not is_decision.any():
        raise InputError(
            f"{log.table.origin} has no two successive rows of one episode, so with hidden actions "
            "it shows no decision. Give each episode a row for every state that it passed through."
        )
    _check_endings(log, mdp, state, ~is_decision, following, goals)
    return is_decision, following


def _check_endings(
    log: Log,
    mdp: MDP,
    state: np.ndarray,
    is_unused: np.ndarray,
    following: np.ndarray,
    goals: tuple[str, np.ndarray] | None,
) -> None:
    """Raise InputError if the table seems to leave out the states in which episodes end.

    Only the decisions after which an episode went on would then count, and those that end it would
    seem never to be made. `is_unused` marks the rows that are no decisions.
    """
    is_over = mdp._is_over
    has_ended = is_over[state] | ((following >= 0) & is_over[following])
    if goals is not None:
        value, goal = mdp._states.having(goals[0])[1], goals[1]
        has_ended |= (value[state] == goal) | ((following >= 0) & (value[following] == goal))
    if has_ended.any():
        return
    is_last = np.diff(log.episode, append=-1) != 0
    doubtful = is_unused & is_last & ~log.truncated & (log.time < (last_time(mdp) or np.inf))
    if mdp._times is not None:  # At the horizon every action ends an episode.
        doubtful &= log.time + 1 < last_time(mdp)
    structure = mdp._structure_in_full
    may_end = structure.leading_to(is_over)[state].any(1)
    for code in () if goals is None else np.unique(goal[doubtful]):
        rows = goal == code
        may_end[rows] |= structure.leading_to(value == code)[state[rows]].any(1)
    doubtful &= may_end
    end = "a terminal state" if goals is None else "its goal"
    if doubtful.any():
        row = doubtful.argmax()
        raise InputError(
            f"{log.table.place(row)}: the episode stops in {mdp._states.name(state[row])}, from "
            f"which it may have ended, and no episode has a row for {end}. Add a last "
            "row with the state in which each one ended. If all were cut short, mark their last "
            "rows in a column 'truncated'."
        )
