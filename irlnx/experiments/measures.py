"""What a sweep measures of its fitted rewards. Shaping is always the true agent's."""

from typing import Any

import numpy as np

from irlnx import ambiguity
from irlnx.agent import Agent
from irlnx.ambiguity.linear import is_a_table
from irlnx.ambiguity.observed import reachable
from irlnx.discounts import Exponential
from irlnx.experiments.schema import SweepConfig
from irlnx.planning.arguments import episode_length
from irlnx.worlds import MDP

COLUMNS = {
    "split": ("classical", "further", "error"),
    "distances": ("distance", "shaping_distance", "epic", "starc"),
    "regret": ("regret",),
    "shaping": ("shaping_effect",),
    "null_space": ("null_per_state", "times_per_state"),
    "unidentified": ("unidentified",),
}


def measure(
    config: SweepConfig, mdp: MDP, truth: Any, agent: Agent, rewards: Any
) -> dict[str, Any]:
    """Measure how far a batch of fitted rewards are from the true one, and return columns by name.

    `config.sweep.measures` picks the measures, such as EPIC distance and regret. Each column has
    one value for each reward, or one for them all. A measure that is not defined for `agent` is
    left out.

    Args:
        config: The sweep.
        mdp: The world.
        truth: The true reward.
        agent: The true agent, to whose choices the rewards were fitted.
        rewards: The fitted rewards, [batch, S, A] or by transition.
    """
    wanted = config.sweep.measures
    gamma = config.sweep.gamma
    steps = config.sweep.steps
    table, fitted = np.asarray(truth), np.asarray(rewards)
    # Ambiguity is over tables, which to this agent are not the whole reward.
    by_transition = agent._tells_outcomes_apart and not is_a_table(mdp, truth)
    columns: dict[str, Any] = {}
    if "split" in wanted and not by_transition:
        columns |= ambiguity.split(mdp, fitted, truth, agent, steps=steps).sizes
    if "distances" in wanted:
        columns |= {
            "distance": np.sqrt(np.mean((fitted - table)[:, mdp.available] ** 2, 1)),
            "shaping_distance": ambiguity.shaping_distance(mdp, rewards, truth, agent, steps=steps),
            "epic": ambiguity.epic(mdp, fitted, table, gamma),
            "starc": ambiguity.starc(mdp, fitted, table, gamma),
        }
    if "regret" in wanted:
        columns["regret"] = ambiguity.regret(mdp, table, fitted, Agent(Exponential(gamma)))
    if "shaping" in wanted:
        potential = np.random.default_rng(config.seed).normal(size=mdp.n_states)
        shaped = ambiguity.shape_classically(mdp, table, gamma, potential)
        columns["shaping_effect"] = ambiguity.shaping_distance(
            mdp, table, shaped, agent, steps=steps
        )
    if "null_space" in wanted and not by_transition:
        times = reachable(mdp, episode_length(mdp, steps)).sum(0)
        basis = ambiguity.null_space(mdp, truth, agent, steps=steps)
        unseen = basis[:, mdp.available & (times > 0)[:, None]]
        rank = np.linalg.matrix_rank(unseen, 1e-6) if unseen.size else 0
        columns["null_per_state"] = rank / np.count_nonzero(times)
        columns["times_per_state"] = times[times > 0].mean()
    return columns
