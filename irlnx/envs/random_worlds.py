"""Random tasks drawn from a seed, with standard normal features and weights."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from irlnx import memory
from irlnx.envs.task import Task, linear_task
from irlnx.errors import check_chance, check_count
from irlnx.worlds import MDP

_BYTES_PER_TRANSITION = 250
"""About how much memory it takes, for each transition, to build a world."""


def random_acyclic(
    seed: int = 0,
    *,
    depth: int = 6,
    width: int = 4,
    actions: int = 3,
    successors: int = 2,
    features: int = 3,
    skip: float = 0.3,
    anywhere: bool = True,
) -> Task:
    """Draw a random task whose world has layers of states, followed by one terminal state.

    Every transition goes to a later layer. The reward is linear in standard normal features.

    Args:
        seed: The seed of the random draws.
        depth: The number of layers.
        width: The number of states in each layer.
        actions: The number of actions in each state.
        successors: How many next states are drawn at random for each action.
        features: The number of features.
        skip: An action's first successor lies in the next layer. With this probability each other
            one lies in any later layer, so that a state can be met at several times.
        anywhere: Whether episodes start in any state, or only in the first layer.

    >>> random_acyclic(0).mdp.depth
    6
    """
    _check_sizes(
        depth=depth, width=width, actions=actions, successors=successors, features=features
    )
    rng = np.random.default_rng(check_count("seed", seed, least=0))
    shape = (depth * width, actions, successors)
    following = np.arange(depth).repeat(width)[:, None, None] + 1
    skips = (rng.random(shape) < check_chance("skip", skip)) & (np.arange(successors) > 0)
    layer = np.where(skips, rng.integers(following, depth + 1, shape), following)
    targets = np.minimum(layer * width + rng.integers(0, width, shape), depth * width)
    initial = None if anywhere else (np.arange(depth * width + 1) < width) / width
    chances = rng.dirichlet(np.ones(successors), shape[:2])
    return _task(rng, targets, chances, features, True, initial=initial)


def random_cyclic(
    seed: int = 0,
    *,
    states: int = 12,
    actions: int = 3,
    successors: int = 2,
    features: int = 3,
    ending: float = 0.0,
    horizon: int | None = None,
) -> Task:
    """Draw a random task in which an action may lead to any state, and episodes start anywhere.

    The reward is linear in standard normal features.

    Args:
        seed: The seed of the random draws.
        states: The number of states, apart from any terminal one.
        actions: The number of actions in each state.
        successors: How many next states are drawn at random for each action.
        features: The number of features.
        ending: If above zero there is also a terminal state, which every step enters with this
            probability.
        horizon: The most decisions in an episode.

    >>> random_cyclic(seed=0, states=5).features.shape
    (5, 3, 3)
    """
    _check_sizes(states=states, actions=actions, successors=successors, features=features)
    rng = np.random.default_rng(check_count("seed", seed, least=0))
    targets = rng.integers(0, states, (states, actions, successors))
    chances = rng.dirichlet(np.ones(successors), (states, actions))
    if check_chance("ending", ending):
        last = ((0, 0), (0, 0), (0, 1))
        targets = np.pad(targets, last, constant_values=states)
        chances = np.pad(chances * (1 - ending), last, constant_values=ending)
    return _task(rng, targets, chances, features, ending > 0, horizon=horizon)


def _task(
    rng: np.random.Generator,
    targets: np.ndarray,
    chances: np.ndarray,
    n_features: int,
    ends: bool,
    **options: Any,
) -> Task:
    """Build a task with the given transitions, and with standard normal features and weights.

    Args:
        rng: Draws the features and the weights.
        targets: [S, A, K], the K next states of each state and action.
        chances: [S, A, K], the probability of each of those next states.
        n_features: The number of features.
        ends: Whether to add a terminal state, whose index is S.
        options: Passed to `MDP.from_sparse`.
    """
    live, n_actions, width = targets.shape
    count = live + ends
    rows = np.arange(live * n_actions).repeat(width)
    matrix = sparse.coo_array(
        (chances.ravel(), (rows, targets.ravel())), (count * n_actions, count)
    )
    mdp = MDP.from_sparse(matrix, terminal=np.arange(count) >= live, **options)
    features = rng.normal(size=(count, n_actions, n_features)) * mdp.available[..., None]
    weights = {f"w{i}": weight for i, weight in enumerate(rng.normal(size=n_features).tolist())}
    return linear_task(mdp, features, weights)


def _check_sizes(**sizes: int) -> None:
    """Raise InputError unless all `sizes` are positive whole numbers and the world fits in memory.

    They must include `successors` and `features`. The others multiply to the number of state-action
    pairs.
    """
    for name, size in sizes.items():
        check_count(name, size)
    per_pair = _BYTES_PER_TRANSITION * sizes.pop("successors") + 24 * sizes.pop("features")
    pairs = math.prod(map(int, sizes.values()))
    remedy = f"Lower {', '.join(sizes)}, successors or features."
    memory.require(float(pairs) * per_pair, "This random world", remedy, host=True)
