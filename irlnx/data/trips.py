"""Episodes that each have a goal: reading the goals, and checking the episodes against them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from irlnx.errors import InputError
from irlnx.tables.episodes import Log, Place
from irlnx.tables.variables import TIME
from irlnx.worlds.goals import Goals, TowardsGoal

if TYPE_CHECKING:
    from irlnx.data.demonstrations import Decisions, Demonstrations
    from irlnx.worlds import MDP


def goal_column(mdp: MDP, goal: Any) -> tuple[str, str]:
    """Check the `goal=` of `from_table`, and return the variable that it is about and its column."""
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
    return Goals.of(mdp, seen.goal_variable, codes), number


def check_on_the_way(mdp: MDP, seen: Decisions, place: Place) -> None:
    """Raise InputError if a decision is made at its goal, or is sure to put that out of reach."""
    goals, number = goals_of(mdp, seen)
    wrong = ~goals.available_in(number, seen.state)[np.arange(len(number)), seen.action]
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


class Trips(NamedTuple):
    """Where the episodes of a data set start, and where they are heading.

    Attributes:
        goals: The distinct goals, in the world in which the trips are to be made.
        goal: The number of each trip's goal.
        origin: The state in which each trip starts.
        share: Each trip's sampling weight. They sum to 1.
    """

    goals: Goals
    goal: np.ndarray
    origin: np.ndarray
    share: np.ndarray

    @classmethod
    def of(cls, mdp: MDP, demos: Demonstrations) -> Trips:
        """Return the trips of `demos` as they would be set in `mdp`, which may be a changed world.

        Raise InputError if some trip can no longer be made.
        """
        seen, owners = demos._episodes()
        if (mdp._states, mdp._actions) != (demos._states, demos._actions):
            raise InputError(
                "This world has other states or actions than the trips. Change the fitted one with "
                "mdp.without(states), or build it with the fit's states= and actions=."
            )
        goals, number = goals_of(mdp, seen)
        first = np.flatnonzero(np.diff(seen.episode, prepend=-1))
        goal, origin = number[first], seen.state[first]
        if (cut_off := ~goals.available_in(goal, origin).any(1)).any():
            i = cut_off.argmax()
            wanted = mdp._states.having(seen.goal_variable)[0].name(seen.goal[first[i]])
            raise InputError(
                f"In this world {cut_off.sum():,} of the trips cannot be made, such as "
                f"{owners.names[i]}, from {mdp._states.name(origin[i])} to {wanted}. Leave them a "
                "way through."
            )
        weights = np.ones(len(first)) if owners.weights is None else owners.weights
        return cls(goals, goal, origin, weights / weights.sum())

    def towards(self, goal: int, mdp: MDP) -> tuple[float, TowardsGoal]:
        """Return the share of trips that have this goal, and `mdp` as it is for those trips."""
        own = self.goal == goal
        starts = np.bincount(self.origin[own], self.share[own], mdp.n_states)
        return starts.sum(), TowardsGoal(mdp, self.goals.available(goal), starts / starts.sum())
