"""An agent's Q and choices as labelled tables."""

from typing import Any

import numpy as np
import pandas as pd

from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.kernels.actions import stack
from irlnx.kernels.status import Status
from irlnx.planning import occupancy, solve
from irlnx.planning.arguments import Reward
from irlnx.planning.likelihood import check_data
from irlnx.planning.running import prepare, run
from irlnx.planning.select import remembers
from irlnx.planning.solvers.base import QAtTime, Solver
from irlnx.worlds import MDP


def by_pair(mdp: MDP, **arrays: Any) -> pd.DataFrame:
    """Arrays [(T,) S, A] as columns, with a row for each available action."""
    shape = np.shape(next(iter(arrays.values())))
    *time, state, action = at = np.nonzero(np.broadcast_to(mdp.available, shape))
    labels = {"time": time[0]} if time else {}
    labels |= {"state": mdp.states[state], "action": mdp.actions[action]}
    return pd.DataFrame(labels | {name: np.asarray(array)[at] for name, array in arrays.items()})


def by_state(mdp: MDP, reward: Any, agent: Agent, steps: int | None) -> pd.DataFrame:
    """Q, the policy, and how often an episode makes each decision."""
    solution = solve(mdp, reward, agent, steps=steps)
    if remembers(agent):
        # It has other policies later on, one for each past.
        first = mdp.initial[:, None] * np.asarray(solution.policy)
        return by_pair(
            mdp, q=solution.q[None], probability=solution.policy[None], visits=first[None]
        )
    visits = np.asarray(occupancy(mdp, solution.policy, steps=steps))
    if solution.q.ndim == 2:
        return by_pair(mdp, q=solution.q, probability=solution.policy, visits=visits.sum(0))
    q, policy = solution.q[: len(visits)], solution.policy[: len(visits)]
    return by_pair(mdp, q=q, probability=policy, visits=visits[: len(q)])


def by_decision(mdp: MDP, reward: Any, agent: Agent, demos: Demonstrations) -> pd.DataFrame:
    """The decisions, with the probability and Q of the action taken and of every action."""
    check_data(mdp, demos)
    solver, reward = prepare(mdp, reward, agent, demos=demos)
    tables = run(_tables, mdp, solver, None, reward, agent)
    *time, _, column = solver.indices(demos)
    return with_decisions(demos, {k: np.asarray(x)[*time, column] for k, x in tables.items()})


def with_decisions(demos: Demonstrations, found: dict[str, np.ndarray]) -> pd.DataFrame:
    """The decisions, with each array [decisions, A] at the action taken and at every action."""
    frame, taken = demos.to_frame(), demos._episodes()[0].action
    chosen = {name: x[np.arange(len(taken)), taken] for name, x in found.items()}
    every = {
        f"{name}[{a}]": x[:, i]
        for name, x in found.items()
        for i, a in enumerate(demos._actions.index)
    }
    return pd.concat([frame, pd.DataFrame(chosen | every)], axis=1)


def _tables(solver: Solver, _: None, reward: Reward, agent: Agent) -> tuple[dict[str, Any], Status]:
    def observe(now: QAtTime) -> dict[str, Any]:
        return {"probability": stack(now.choices.policy, 1), "q": stack(now.full_q(), 1)}

    return solver.solve(reward, agent, observe)
