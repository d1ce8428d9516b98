"""A plane with two hills and a pit, in which a trained agent's aggregator is to be recovered."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import irlnx
from irlnx import learning
from irlnx.aggregators import Max, Min, Sum, Variance

HORIZON = 6
OBJECTIVES = {"sum": Sum(), "max": Max(), "min": Min(), "sum - 4 variance": Sum() - 4 * Variance()}
NAMES, WEIGHTS = ["peak", "hill", "pit"], np.array([3.0, 1.5, -2.0])

_CENTRES = np.array([[0.6, 0.6], [-0.5, -0.4], [0.2, 0.1]])
_WIDTHS = np.array([0.3, 0.6, 0.35])
_MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


def features(obs: Any) -> Any:
    """The height of each bump, [..., 3], at places [..., 2]."""
    return np.e ** (-((obs[..., None, :] - _CENTRES) ** 2).sum(-1) / (2 * _WIDTHS**2))


class Hills(learning.Environment):
    """A walk in [-1, 1]^2 from anywhere, by noisy moves of 0.3. Each place pays its height."""

    actions = len(_MOVES)

    def reset(self, key: Array) -> Array:
        return jax.random.uniform(key, (2,), minval=-1)

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array, bool]:
        move = 0.3 * jnp.asarray(_MOVES)[action] + 0.05 * jax.random.normal(key, (2,))
        return (state + move).clip(-1, 1), features(state) @ WEIGHTS, False


MODELS = {
    "weights learnt": irlnx.rewards.Linear(features, NAMES),
    "reward known": irlnx.rewards.Linear(lambda obs: features(obs) @ WEIGHTS[:, None], ["scale"]),
}


def observed(objective: str, key: int) -> irlnx.SampledWorld:
    """The places and moves in 500 episodes of an agent that PPO trained for an objective.

    Its bonus for entropy keeps it trying every move, so its own episodes show the dynamics.
    """
    env, learner = Hills(horizon=HORIZON), learning.PPO(envs=64, rollout=48, entropy=0.3)
    options = {"keep_best": False, "progress": False}
    trained = learning.train(key, env, OBJECTIVES[objective], learner, 300_000, **options)
    episodes = trained.episodes(key + 1, 500, greedy=False).trajectories()
    return irlnx.SampledWorld.from_trajectories(episodes, horizon=HORIZON)


def compared(world: irlnx.SampledWorld, model: Any) -> Any:
    """The objectives, ranked by BIC."""
    agents = {name: irlnx.Agent(x, backup="boltzmann") for name, x in OBJECTIVES.items()}
    # The others scale with the reward, so their beta is not identified. A variance does not.
    learn = {name: ["beta"] if "variance" in name else [] for name in agents}
    quick = {"folds": None, "search": False, "max_steps": 50, "covariance": None}
    return irlnx.compare(world, world.demos, model, agents, learn=learn, progress=False, **quick)
