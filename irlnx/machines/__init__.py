"""Memory: a finite machine that follows an episode, and its product with a world.

The product is a world whose states are pairs (state, memory), so every agent and fit works there.

>>> import irlnx
>>> line = irlnx.envs.gridworld("@..").mdp
>>> product(line, HasVisited([line.states[2]])).states["memory"].tolist()
[False, True, False, True, True]
"""

from irlnx.machines.automata import HasVisited, Machine, PreviousState
from irlnx.machines.products import Product, product
from irlnx.machines.reward_machines import RewardMachine

__all__ = ["HasVisited", "Machine", "PreviousState", "Product", "RewardMachine", "product"]
