"""An agent's Q and policy, and where a policy goes, what it earns and the episodes it makes."""

from irlnx.planning.evaluation import discounted_occupancy, evaluate, occupancy
from irlnx.planning.scores import Score, expected_score
from irlnx.planning.simulation import Rollout, rollout, simulate
from irlnx.planning.solution import Solution, policy, q_values, solve

__all__ = [
    "Rollout",
    "Score",
    "Solution",
    "discounted_occupancy",
    "evaluate",
    "expected_score",
    "occupancy",
    "policy",
    "q_values",
    "rollout",
    "simulate",
    "solve",
]
