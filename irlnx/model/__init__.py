"""Worlds, agents and data, and all checking of input."""

from irlnx.model.agent import Agent
from irlnx.model.demonstrations import Demonstrations
from irlnx.model.estimation import EstimatedWorld, estimate_world
from irlnx.model.mdp import MDP
from irlnx.model.sampled.world import SampledWorld
from irlnx.model.transition_reward import TransitionReward

__all__ = [
    "MDP",
    "Agent",
    "Demonstrations",
    "EstimatedWorld",
    "SampledWorld",
    "TransitionReward",
    "estimate_world",
]
