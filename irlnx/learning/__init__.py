"""Agents that learn from samples, under any aggregator (Tang et al. 2025).

`train` runs a learner in an environment, and gives a `Trained` whose `episodes` can be scored.
"""

from irlnx.learning.environment import Box, Environment, MDPSampler
from irlnx.learning.loop import train
from irlnx.learning.ppo import PPO
from irlnx.learning.simulators import Gymnasium
from irlnx.learning.tabular import QLearning
from irlnx.learning.td3 import TD3
from irlnx.learning.trained import Episodes, Trained

__all__ = [
    "PPO",
    "TD3",
    "Box",
    "Environment",
    "Episodes",
    "Gymnasium",
    "MDPSampler",
    "QLearning",
    "Trained",
    "train",
]
