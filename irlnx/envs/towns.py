"""A generated road network, for route choice."""

import numpy as np
import pandas as pd

from irlnx.envs.task import Task
from irlnx.errors import check_count
from irlnx.rewards import Linear
from irlnx.worlds import MDP

_HEADINGS = {"north": (-1, 0), "east": (0, 1), "south": (1, 0), "west": (0, -1)}

_EVERY = 3
"""One street in this many is a main road."""


def roads(size: int = 8, seed: int = 0) -> Task:
    """Generate a square town of two-way streets, whose states are the crossings 0, 1, 2, ....

    The actions are the four headings. A block of a street takes from 0.5 to 1.5 `minutes`, drawn at
    random. Every third street is a main road, and the others are a `side_street`. The true weights
    are -2.5 and -0.5. No state is terminal, so each trip needs a goal.

    Args:
        size: The number of crossings along each side.
        seed: For the travel times.

    >>> roads(size=3).mdp
    MDP(9 states, 4 actions, 24 transitions, cyclic)
    """
    size = check_count("size", size, least=2, most=1000)
    rng = np.random.default_rng(check_count("seed", seed, least=0))
    row, column = np.divmod(np.arange(size**2), size)
    parts = []
    for heading, (down, right) in _HEADINGS.items():
        moves = pd.DataFrame({"state": row * size + column, "action": heading})
        moves["next_state"] = moves["state"] + down * size + right
        moves["minutes"] = rng.uniform(0.5, 1.5, len(moves))
        moves["side_street"] = (column if down else row) % _EVERY != 1
        ahead = row + down if down else column + right
        parts.append(moves[(ahead >= 0) & (ahead < size)])
    table = pd.concat(parts, ignore_index=True)
    mdp = MDP.from_table(table)
    model = Linear.from_table(table.drop(columns="next_state"), mdp).bind(mdp)
    weights = {"minutes": -2.5, "side_street": -0.5}
    return Task(mdp, model.features, weights, model(weights))
