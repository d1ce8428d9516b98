"""What follows from a model whose episodes each have a goal, averaged over a data set's trips."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx import compiling
from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.data.trips import goals_of
from irlnx.discounts import Exponential
from irlnx.errors import InputError
from irlnx.planning.arguments import as_expected_reward, dtype_of
from irlnx.planning.evaluation import discounted_occupancy, total_occupancy
from irlnx.planning.failures import raise_if_failed
from irlnx.planning.select import is_recursive_logit
from irlnx.planning.solution import policy
from irlnx.planning.solvers import routes
from irlnx.pytree import cast
from irlnx.worlds import MDP
from irlnx.worlds.goals import Goals, Restricted, for_trips


class Trips(NamedTuple):
    """Where the episodes of a data set start, and where they are heading.

    Attributes:
        mdp: The world in which they are to be made.
        goals: The distinct goals.
        goal: The number of each trip's goal.
        origin: The state in which each trip starts.
        share: How much each trip counts in a mean. It may be traced.
    """

    mdp: MDP
    goals: Goals
    goal: np.ndarray
    origin: np.ndarray
    share: Any

    @classmethod
    def of(cls, mdp: MDP, demos: Demonstrations, multiples: Any) -> "Trips":
        """Return the trips of `demos` as they would be set in `mdp`, which may be a changed world.

        Each trip's share of the sampling weights is multiplied by its entry of `multiples`. Raise
        InputError if some trip can no longer be made.
        """
        seen, owners = demos._episodes()
        if (mdp._states, mdp._actions) != (demos._states, demos._actions):
            raise InputError(
                "This world has other states or actions than the trips. Change the fitted one with "
                "mdp.without(states), or build it with the fit's states= and actions=."
            )
        mdp = for_trips(mdp)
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
        return cls(mdp, goals, goal, origin, multiples * weights / weights.sum())

    def towards(self, goal: int) -> tuple[Array, Restricted]:
        """Return the share of trips that have this goal, and the world as it is for those trips."""
        own = self.goal == goal
        starts = jnp.zeros(self.mdp.n_states).at[self.origin[own]].add(self.share[own])
        total = starts.sum()
        initial = starts / jnp.where(total > 0, total, 1)
        return total, Restricted(self.mdp, self.goals.available(goal), initial)


def mean_over_trips(function: Callable[..., Any], demos: Any, multiples: Any, *worlds: MDP) -> Any:
    """Return `function(*worlds)`, or if episodes have goals, its mean over the trips in `demos`.

    For each goal, the function gets the worlds as they are on the way there, with those trips'
    origins as the distribution of the first state. `multiples` is as for `Trips.of`.
    """
    if not demos._has_goals:
        return function(*worlds)
    by_world = [Trips.of(world, demos, multiples) for world in worlds]
    total: Any = 0
    for goal in range(len(by_world[0].goals)):
        views = [trips.towards(goal) for trips in by_world]
        total = total + views[0][0] * function(*(view for _, view in views))
    return total


def visits(
    mdp: MDP, reward: Any, agent: Agent, demos: Demonstrations, multiples: Any, steps: int | None
) -> Array:
    """Return how often a trip is expected to take each action in each state, as [S, A].

    It is the mean over the origins and goals in `demos`, with `multiples` as for `Trips.of`. A trip
    is followed for `steps` decisions, or by default to its end.
    """
    trips = Trips.of(mdp, demos, multiples)
    table = as_expected_reward(mdp, reward) if agent.discount._weighs_delays else None
    is_exact = steps is None and agent.lapse is None and table is not None
    if (
        is_exact
        and mdp._planned_in is mdp
        and is_recursive_logit(trips.goals, agent, dtype_of(table), ())
    ):
        network, pair = routes.network_of(trips.goals)
        arguments = network, pair, agent.beta * table, trips.origin, trips.goal, trips.share
        work = len(pair) * len(trips.goals)
        found, status = compiling.run(routes.visits, *cast(arguments, np.float64), work=work)
        raise_if_failed(mdp, table, agent, status)
        return found

    def towards_one_goal(world: Any) -> Array:
        times = steps
        if times is None and world._most_decisions is None and agent.stance == "resolute":
            times = 4 * demos._steps  # Its policy is followed so far, and then stays as it is.
        chances = policy(world, reward, agent, steps=times)
        if steps is None and world._most_decisions is None:
            return discounted_occupancy(world, chances, Exponential(1.0))
        return total_occupancy(world, chances, steps)

    return mean_over_trips(towards_one_goal, demos, multiples, mdp)
