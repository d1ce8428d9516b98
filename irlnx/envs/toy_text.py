"""Converting Gymnasium's toy-text environments, which publish their transitions, to tasks."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.envs.task import Task
from irlnx.errors import InputError
from irlnx.worlds import MDP

_HARMLESS = {
    "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics",
    "HumanRendering", "RecordVideo", "RenderCollection",
}  # fmt: skip
"""Wrappers that change no state, action, reward or transition."""


def from_gymnasium(env: Any, *, horizon: int | None = None) -> Task:
    """Convert a tabular Gymnasium environment, such as FrozenLake, CliffWalking or Taxi, to a task.

    States and actions keep Gymnasium's numbers. A state is terminal if every step that can reach it
    ends the episode; steps that end it elsewhere lead to one extra terminal state. The one feature,
    `reward`, is Gymnasium's reward. Outcomes with the same next state are merged, at their mean
    reward. Gymnasium's time limit is not a horizon unless you pass it as one.

    A `RewardWrapper`, such as `TransformReward`, is applied. Other wrappers that may change the
    world are ignored, with a warning.

    Args:
        env: A Gymnasium environment with a table of transitions, or its id.
        horizon: The most decisions in an episode.

    >>> from_gymnasium("FrozenLake-v1").mdp.n_actions
    4
    """
    if isinstance(env, str):
        try:
            import gymnasium
        except ImportError as error:
            raise InputError("This needs Gymnasium: pip install 'irlnx[gymnasium]'.") from error
        try:
            env = gymnasium.make(env)
        except gymnasium.error.Error as error:
            raise InputError(f"Gymnasium cannot make {env!r}: {error}") from None
    inner = getattr(env, "unwrapped", env)
    if not isinstance(getattr(inner, "P", None), dict):
        raise InputError(
            f"{inner} has no table P of all its transitions, as FrozenLake, CliffWalking and Taxi "
            "have. For a world that can only be sampled, see irlnx.learning."
        )
    if getattr(inner, "fickle_passenger", False):
        raise InputError(
            "A fickle passenger's change of destination is not in Taxi's table. Make the "
            "environment with fickle_passenger=False."
        )
    count = len(inner.P)
    rows = pd.DataFrame(
        [(s, a, *x) for s, moves in inner.P.items() for a, each in moves.items() for x in each],
        columns=["state", "action", "probability", "next_state", "reward", "ends"],
    )
    rows = rows.query("probability > 0").astype({"ends": bool})
    for change in _reward_changes(env):
        rows["reward"] = rows["reward"].map(change).astype(float)
    initial = np.asarray(getattr(inner, "initial_state_distrib", np.ones(count) / count))

    onward = rows[~rows["ends"]]
    edges = onward["state"], onward["next_state"]
    graph = sparse.csr_array((np.ones(len(onward)), edges), (count, count))
    distances = sparse.csgraph.dijkstra(graph, indices=np.flatnonzero(initial), min_only=True)
    terminal = np.isin(np.arange(count), rows["next_state"][rows["ends"]]) & np.isinf(distances)
    elsewhere = rows["ends"] & ~terminal[rows["next_state"]]
    if elsewhere.any():
        rows.loc[elsewhere, "next_state"] = count
        terminal, initial = np.append(terminal, True), np.append(initial, 0)

    rows = rows[~terminal[rows["state"]]].assign(paid=rows["reward"] * rows["probability"])
    groups = rows.groupby(["state", "action", "next_state"], as_index=False)
    merged = groups[["probability", "paid"]].sum()
    mdp = MDP.from_table(merged, terminal, None, initial, horizon, states=range(len(terminal)))
    reward = mdp.transition_reward((merged["paid"] / merged["probability"]).to_numpy())
    return Task(mdp, reward.expected[..., None], {"reward": 1.0}, reward, reward.values[:, None])


def _reward_changes(env: Any) -> list[Callable[[float], float]]:
    """Return the reward function of each `RewardWrapper` around `env`, the innermost first.

    Warn of any other wrapper that may change states, actions, rewards or transitions.
    """
    changes: list[Any] = []
    ignored = []
    while env is not getattr(env, "unwrapped", env):
        import gymnasium

        wrapper, kind, env = env, type(env), env.env
        passive = kind.step is gymnasium.Wrapper.step and kind.reset is gymnasium.Wrapper.reset
        if kind.step is gymnasium.RewardWrapper.step:
            changes.insert(0, wrapper.reward)
        elif not passive and kind.__name__ not in _HARMLESS:
            ignored.append(kind.__name__)
    if ignored:
        warnings.warn(
            f"The table is that of the bare environment, without what {', '.join(ignored)} does to "
            "it. If that is what you want, pass env.unwrapped; else write the wrapped world's "
            "transitions for MDP.from_table.",
            stacklevel=3,
        )
    return changes
