"""The benchmarks' worlds, each with up to 4 actions and 3 successors."""

from typing import Any

import numpy as np
from scipy import sparse, spatial
from scipy.sparse.csgraph import minimum_spanning_tree

import irlnx

STEPS = 100


def grid(side: int, horizon: int | None = None) -> irlnx.MDP:
    """An open slippery grid, with no terminal state."""
    return irlnx.envs.gridworld(["." * side] * side, slip=0.2, horizon=horizon).mdp


def maze(side: int, horizon: int | None = None) -> irlnx.MDP:
    """A slippery maze of side^2 cells: a random spanning tree of rooms, and a few more doors."""
    rng, rooms = np.random.default_rng(0), int(side / 2**0.5)
    number = np.arange(rooms * rooms).reshape(rooms, rooms)
    doors = np.hstack([[x[:-1].ravel(), x[1:].ravel()] for x in (number, number.T)])
    order = _tree_first(doors, 1 + rng.random(doors.shape[1]))[: side * side - number.size]
    layout = np.full((2 * rooms - 1, 2 * rooms - 1), "#")
    layout[::2, ::2] = layout[*(x.sum(0) for x in np.divmod(doors[:, order], rooms))] = "."
    return irlnx.envs.gridworld(list(map("".join, layout)), slip=0.2, horizon=horizon).mdp


def roads(side: int, horizon: int | None = None) -> irlnx.MDP:
    """side^2 junctions in no order, joined by short roads that never cross, up to four at each.

    A driver takes the chosen road with chance 0.8, and else another road or none.
    """
    count, points = side * side, np.random.default_rng(0).random((side * side, 2))
    starts, neighbours = spatial.Delaunay(points).vertex_neighbor_vertices
    pairs = np.array([np.repeat(np.arange(count), np.diff(starts)), neighbours])
    pairs = pairs[:, pairs[0] < pairs[1]]
    order = _tree_first(pairs, np.linalg.norm(points[pairs[0]] - points[pairs[1]], axis=1))
    exits: list[list[int]] = [[] for _ in range(count)]
    for a, b in pairs[:, order[: 2 * count]].T.tolist():
        if len(exits[a]) < 4 and len(exits[b]) < 4:
            exits[a].append(b)
            exits[b].append(a)
    pair, target, chance = zip(
        *(
            (4 * state + action, target, chance)
            for state, ways in enumerate(exits)
            for action, way in enumerate(ways)
            for target, chance in ((way, 0.8), (ways[action - 1], 0.1), (state, 0.1))
        ),
        strict=True,
    )
    available = np.arange(4) < np.array(list(map(len, exits)))[:, None]
    matrix = sparse.csr_array((chance, (pair, target)), (4 * count, count))
    return irlnx.MDP.from_sparse(matrix, available=available, horizon=horizon)


def _tree_first(edges: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The order of edges [2, N] with their shortest spanning tree first, and then by length."""
    graph = sparse.csr_matrix((lengths, tuple(edges)), (edges.max() + 1,) * 2)
    in_tree = np.isin(lengths, minimum_spanning_tree(graph).data)
    return np.lexsort((lengths, ~in_tree))


WORLDS = {"grid": grid, "maze": maze, "roads": roads}


def with_hub(mdp: irlnx.MDP) -> irlnx.MDP:
    """The world with a chance of 0.01 that any step resets, and one row of 1,000 successors."""
    rng, matrix = np.random.default_rng(0), (0.99 * mdp.matrix).tolil()
    matrix[:, 0] = matrix[:, [0]].toarray() + 0.01
    matrix[7] = 0.001 * np.isin(np.arange(mdp.n_states), rng.choice(mdp.n_states, 1000, False))
    return irlnx.MDP.from_sparse(matrix)


def noise(*shape: int) -> np.ndarray:
    """Seeded rewards that float32 holds exactly, so that both dtypes solve the same problem."""
    return np.random.default_rng(0).normal(size=shape).astype(np.float32).astype(np.float64)


def wandering(mdp: irlnx.MDP) -> irlnx.Demonstrations:
    """The expected counts of an agent that acts at random, in a world with a horizon."""
    policy = mdp.available / mdp.available.sum(1, keepdims=True)
    return irlnx.Demonstrations.from_counts(np.asarray(irlnx.occupancy(mdp, policy)), mdp)


def for_peer(mdp: irlnx.MDP) -> dict[str, Any]:
    """The transitions, as `peers/common.py` reads them."""
    return {"data": mdp.matrix.data, "indices": mdp.matrix.indices, "indptr": mdp.matrix.indptr}
