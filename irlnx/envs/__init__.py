"""Ready-made tasks, each a world with a reward and its features, and environments to learn in."""

from irlnx.envs.grids import aggregation_grid, gridworld, restaurants
from irlnx.envs.paper import chain, crossroads, delay, gym, tempt
from irlnx.envs.portfolio import DifferentialSharpe, Market, Portfolio
from irlnx.envs.random_worlds import random_acyclic, random_cyclic
from irlnx.envs.task import Task
from irlnx.envs.towns import roads
from irlnx.envs.toy_text import from_gymnasium
from irlnx.envs.wind import Wind

__all__ = [
    "DifferentialSharpe",
    "Market",
    "Portfolio",
    "Task",
    "Wind",
    "aggregation_grid",
    "chain",
    "crossroads",
    "delay",
    "from_gymnasium",
    "gridworld",
    "gym",
    "random_acyclic",
    "random_cyclic",
    "restaurants",
    "roads",
    "tempt",
]
