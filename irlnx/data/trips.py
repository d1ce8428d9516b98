"""Episodes that each have a goal: reading the goals, and checking the episodes against them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from irlnx.errors import InputError
from irlnx.pytree import is_traced
from irlnx.tables.episodes import Log, Place
from irlnx.tables.variables import TIME

if TYPE_CHECKING:
    from irlnx.data.demonstrations import Decisions
    from irlnx.worlds import MDP
    from irlnx.worlds.goals import Goals


def goal_column(mdp: MDP, goal: Any) -> tuple[str, str]:
    """Check the `goal=` of `from_table`, and return the goal's variable and its column."""
    names = [name for name in mdp._states.names if name != TIME]
    if isinstance(goal, str) and len(names) == 1:
        return names[0], goal
    if not isinstance(goal, Mapping) or len(goal) != 1:
        raise InputError(
            "goal= names the column of each episode's goal. In a world with several variables, say "
            f"which one the goal is a value of, as in goal={{{names[0]!r}: 'destination'}}."
        )
    ((variable, column),) = goal.items()
    mdp._states.having(variable)  # It raises if there is no such variable.
    return variable, column


def read_goals(log: Log, mdp: MDP, variable: str, column: str) -> np.ndarray:
    """Return each row's goal, as a position among the values of `variable`.

    Raise InputError if the rows of one episode name different goals.
    """
    goals = log.positions(column, mdp._states.having(variable)[0])
    changes = (np.diff(goals) != 0) & (np.diff(log.episode) == 0)
    if changes.any():
        row = changes.argmax()
        raise InputError(
            f"{log.table.place(row + 1)}: {column!r} is not what it is in {log.table.place(row)}, "
            "of the same episode. Give each episode one goal, or split it in two."
        )
    return goals


def goals_of(mdp: MDP, seen: Decisions) -> tuple[Goals, np.ndarray]:
    """Return the distinct goals of some decisions, and the number among them of each one's goal."""
    codes, number = np.unique(seen.goal, return_inverse=True)
    return mdp._goals(seen.goal_variable, codes), number


def check_no_final_payment(mdp: MDP, reward: Any) -> None:
    """Raise InputError if a reward [..., S, A] has a final payment, which no trip is ever paid."""
    if not mdp._states.has_final or is_traced(reward):
        return
    for channel in jax.tree.leaves(reward):
        if np.shape(channel)[-2:] != mdp.available.shape:
            continue
        if np.any((np.abs(channel[..., -1]) > 0) & mdp.available[:, -1]):
            raise InputError(
                "An episode with a goal ends there, with no final payment. Drop final= from the "
                "reward, and make the payment a feature of the moves that lead to the goal."
            )


def check_on_the_way(mdp: MDP, seen: Decisions, place: Place) -> None:
    """Raise InputError if a decision is made at its goal, or is sure to put that out of reach."""
    goals, number = goals_of(mdp, seen)
    available = goals.available_in(number, seen.state)
    wrong = ~np.where(
        seen.action < 0, available.any(1), available[np.arange(len(number)), seen.action]
    )
    if not wrong.any():
        return
    i = wrong.argmax()
    goal = mdp._states.having(seen.goal_variable)[0].name(seen.goal[i])
    if goals.is_goal[number[i], seen.state[i]]:
        raise InputError(
            f"{place(i)}: the episode is at its goal, {goal}, where it ends. Drop this row and any "
            "later ones, or make them an episode of their own."
        )
    raise InputError(
        f"{place(i)}: after {mdp._name(seen.state[i], seen.action[i])}, the goal, {goal}, cannot "
        "be reached. Correct the row or the goal, or add the missing moves to the world."
    )
