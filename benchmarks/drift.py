"""A point that drifts through continuous space, between a peak of reward and a pit.

Its agent is resolute, with a hyperbolic discount and the soft backup. It is simulated without
irlnx, by backward induction on a fine grid, so that intervals can be held against the truth.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage, special

import irlnx

HORIZON = 8

NAMES = ["peak", "pit", "effort"]

TRUTH = {"peak": 3.0, "pit": -2.0, "effort": -0.4, "k": 0.5}

Params = tuple[float, ...]
"""The weights and k, in the order of `TRUTH`."""

_PUSHES = 0.4 * np.array([[0, 0], [1, 0], [-0.5, 0.87], [-0.5, -0.87]])
"""The first action rests. On a line the others push right and left, and in a plane three ways."""

_EDGE, _SPACING = 4.0, 0.05
"""The grid's."""


class Design(NamedTuple):
    """A world, and how much of it is seen.

    Attributes:
        dimensions: 1 or 2.
        noise: The standard deviation of each step's randomness.
        ripples: The frequency of a ripple in the drift, in radians for each unit of distance.
        irrelevant: How many more coordinates are observed, on which nothing depends.
        episodes: How many are demonstrated.
    """

    dimensions: int = 2
    noise: float = 0.15
    ripples: float = 6.0
    irrelevant: int = 0
    episodes: int = 1000


DESIGNS = {
    "plane": Design(),
    "line": Design(dimensions=1, ripples=0),
    "few episodes": Design(ripples=0, episodes=200),
    "noisy": Design(noise=0.4, ripples=0),
    "one irrelevant coordinate": Design(ripples=0, irrelevant=1),
    "six irrelevant coordinates": Design(ripples=0, irrelevant=6),
    "fine ripples": Design(ripples=12),
}


def study(seed: int, design: Design = DESIGNS["plane"]) -> tuple[Any, dict[str, float]]:
    """Return a default fit to freshly simulated episodes, and the true parameters."""
    world = irlnx.SampledWorld.from_trajectories(trajectories(seed, design), horizon=HORIZON)
    return fit(world, design), dict(TRUTH)


def fit(world: irlnx.SampledWorld, design: Design, **options: Any) -> Any:
    """Fit the weights and k to a world's own demonstrations."""
    model = irlnx.rewards.Linear(lambda obs: features(obs[:, : design.dimensions]), NAMES)
    agent = irlnx.Agent(irlnx.discounts.Hyperbolic(0.3), "resolute", backup="soft")
    return irlnx.fit(world, world.demos, model, agent, learn=["k"], **options)


def trajectories(seed: int, design: Design) -> list[dict[str, Any]]:
    """Simulate the agent's episodes."""
    truth = tuple(TRUTH.values())
    rng, count = np.random.default_rng(seed), design.episodes
    observations, actions = (
        [0.7 * rng.normal(size=(count, design.dimensions + design.irrelevant))],
        [],
    )
    for future in _futures(design, truth):
        place, others = np.hsplit(observations[-1], [design.dimensions])
        q = _q(place, future, design, truth)
        actions.append(np.argmax(q + rng.gumbel(size=q.shape), 1))
        aim = _aims(place, design)[np.arange(count), actions[-1]]
        place = aim + design.noise * rng.normal(size=place.shape)
        others = 0.8 * others + 0.4 * rng.normal(size=others.shape)
        observations.append(np.hstack([place, others]))
    pairs = zip(np.stack(observations, 1), np.stack(actions, 1), strict=True)
    return [{"obs": obs, "acts": acts, "terminal": False} for obs, acts in pairs]


def q_values(places: np.ndarray, time: int, design: Design, params: Params) -> np.ndarray:
    """Return Q at places [n, D] under the true dynamics, for any agent."""
    return _q(places, _futures(design, params)[time], design, params)


def _pushes(dimensions: int) -> np.ndarray:
    return _PUSHES if dimensions == 2 else np.array([[0.0], [0.4], [-0.4]])


def features(places: np.ndarray) -> np.ndarray:
    """Return [n, A, 3]: the heights of two bumps, and whether the action pushes."""
    bumps = [np.exp(-np.sum((places - at) ** 2, 1) / (2 * 0.4**2))[:, None] for at in (0.6, -0.2)]
    return np.stack(np.broadcast_arrays(*bumps, _pushes(places.shape[1]).any(1)), -1)


def _aims(places: np.ndarray, design: Design) -> np.ndarray:
    """Return [n, A, D]: the mean of the next place under each action."""
    across = places[:, ::-1]
    swirl = 0.2 * np.sin(2 * across) * [1, -1][: design.dimensions]
    drifted = 0.8 * places + swirl + 0.3 * np.sin(design.ripples * across)
    return drifted[:, None] + _pushes(design.dimensions)


def _q(places: np.ndarray, future: np.ndarray, design: Design, params: Params) -> np.ndarray:
    """Return Q, given the discounted value of aiming at each point of the grid."""
    cells = np.moveaxis((_aims(places, design) + _EDGE) / _SPACING, -1, 0)
    return features(places) @ params[:-1] + ndimage.map_coordinates(future, cells, mode="mirror")


@functools.lru_cache(8)
def _futures(design: Design, params: Params) -> list[np.ndarray]:
    """Return the `future` that `_q` takes, for each time."""
    axis = np.arange(-_EDGE, _EDGE + _SPACING / 2, _SPACING)
    grid = np.stack(np.meshgrid(*[axis] * design.dimensions, indexing="ij"), -1)
    discount = 1 / (1 + params[-1] * np.arange(HORIZON))
    futures = [np.zeros(grid.shape[:-1])]
    for time in range(HORIZON - 1, 0, -1):
        q = _q(grid.reshape(-1, design.dimensions), futures[0], design, params)
        values = special.logsumexp(q, 1).reshape(grid.shape[:-1])
        expected = ndimage.gaussian_filter(values, design.noise / _SPACING)
        futures.insert(0, discount[time] / discount[time - 1] * expected)
    return futures
