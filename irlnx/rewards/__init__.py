"""Reward models: the families of rewards that `fit` searches."""

from irlnx.rewards.base import RewardModel, Tabular, Unknown
from irlnx.rewards.composite import Channels
from irlnx.rewards.linear import Linear, Power
from irlnx.rewards.networks import Network

__all__ = ["Channels", "Linear", "Network", "Power", "RewardModel", "Tabular", "Unknown"]
