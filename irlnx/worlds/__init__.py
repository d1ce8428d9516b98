"""Worlds: tables of transitions, choices between dated payments, and logged samples."""

from irlnx.worlds.base import World as World
from irlnx.worlds.estimation import EstimatedWorld, estimate_world
from irlnx.worlds.sampled.world import SampledWorld
from irlnx.worlds.tabular import MDP
from irlnx.worlds.transition_reward import TransitionReward
from irlnx.worlds.variables.declarations import Grid, Markov

__all__ = [
    "MDP",
    "EstimatedWorld",
    "Grid",
    "Markov",
    "SampledWorld",
    "TransitionReward",
    "estimate_world",
]
