"""The benchmarks' world: an n x n slippery grid with 4 actions and 3 successors."""

from typing import Any

import numpy as np

import irlnx

STEPS = 100


def grid(side: int, horizon: int | None = None) -> irlnx.MDP:
    """The grid, with no terminal state."""
    return irlnx.envs.gridworld(["." * side] * side, slip=0.2, horizon=horizon).mdp


def noise(*shape: int) -> np.ndarray:
    """Seeded rewards that float32 holds exactly, so that both dtypes solve the same problem."""
    return np.random.default_rng(0).normal(size=shape).astype(np.float32).astype(np.float64)


def for_peer(mdp: irlnx.MDP) -> dict[str, Any]:
    """The transitions, as `peers/common.py` reads them."""
    return {"data": mdp.matrix.data, "indices": mdp.matrix.indices, "indptr": mdp.matrix.indptr}
