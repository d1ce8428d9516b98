"""What follows from a model whose episodes each have a goal, averaged over a data set's trips."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from irlnx import compiling
from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.data.trips import Trips
from irlnx.discounts import Exponential
from irlnx.planning.arguments import as_expected_reward, dtype_of
from irlnx.planning.evaluation import discounted_occupancy, total_occupancy
from irlnx.planning.failures import raise_if_failed
from irlnx.planning.select import is_recursive_logit
from irlnx.planning.solution import policy
from irlnx.planning.solvers import routes
from irlnx.pytree import cast
from irlnx.worlds import MDP


def mean_over_trips(function: Callable[..., Any], demos: Any, *worlds: MDP) -> Any:
    """Return `function(*worlds)`, or if episodes have goals, its mean over the trips in `demos`.

    For each goal, the function gets the worlds as they are on the way there, with those trips'
    origins as the distribution of the first state.
    """
    if not getattr(demos, "_has_goals", False):
        return function(*worlds)
    by_world = [Trips.of(world, demos) for world in worlds]
    total: Any = 0
    for goal in range(len(by_world[0].goals)):
        views = [trips.towards(goal, world) for trips, world in zip(by_world, worlds, strict=True)]
        total = total + views[0][0] * function(*(view for _, view in views))
    return total


def visits(mdp: MDP, reward: Any, agent: Agent, demos: Demonstrations, steps: int | None) -> Array:
    """Return how often a trip is expected to take each action in each state, as [S, A].

    It is the mean over the origins and goals in `demos`. A trip is followed for `steps` decisions,
    or by default to its end.
    """
    trips = Trips.of(mdp, demos)
    table = as_expected_reward(mdp, reward) if agent.discount._weighs_delays else None
    is_exact = steps is None and agent.lapse is None and table is not None
    if is_exact and is_recursive_logit(trips.goals, agent, dtype_of(table), ()):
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

    return mean_over_trips(towards_one_goal, demos, mdp)
