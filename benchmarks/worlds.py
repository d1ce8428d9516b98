"""The benchmarks' world: an n x n slippery grid with 4 actions and 3 successors."""

from typing import Any

import numpy as np

import irlnx

STEPS = 100


def grid(side: int, horizon: int | None = None) -> irlnx.MDP:
    """The grid, with no terminal state."""
    return irlnx.envs.gridworld(["." * side] * side, slip=0.2, horizon=horizon).mdp


def shuffled(mdp: irlnx.MDP) -> irlnx.MDP:
    """The same world with its states in a random order."""
    order = np.random.default_rng(0).permutation(mdp.n_states)
    rows = (order[:, None] * mdp.n_actions + np.arange(mdp.n_actions)).ravel()
    return irlnx.MDP.from_sparse(mdp.matrix[rows][:, order])


def with_hub(mdp: irlnx.MDP) -> irlnx.MDP:
    """The world with a chance of 0.01 that any step resets, and one row of 1,000 successors."""
    rng, matrix = np.random.default_rng(0), (0.99 * mdp.matrix).tolil()
    matrix[:, 0] = matrix[:, [0]].toarray() + 0.01
    matrix[7] = 0.001 * np.isin(np.arange(mdp.n_states), rng.choice(mdp.n_states, 1000, False))
    return irlnx.MDP.from_sparse(matrix)


def noise(*shape: int) -> np.ndarray:
    """Seeded rewards that float32 holds exactly, so that both dtypes solve the same problem."""
    return np.random.default_rng(0).normal(size=shape).astype(np.float32).astype(np.float64)


def for_peer(mdp: irlnx.MDP) -> dict[str, Any]:
    """The transitions, as `peers/common.py` reads them."""
    return {"data": mdp.matrix.data, "indices": mdp.matrix.indices, "indptr": mdp.matrix.indptr}
