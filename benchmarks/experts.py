"""Simple feedback rules that solve four Gymnasium tasks, from observations [n, D] to actions."""

import numpy as np


def cart_pole(obs: np.ndarray) -> np.ndarray:
    """Push the cart under the pole, and lean towards the middle of the track."""
    return obs @ [0.05, 0.15, 1.0, 0.4] > 0


def mountain_car(obs: np.ndarray) -> np.ndarray:
    """Push the way that the car is going."""
    return np.where(obs[:, 1] > 0, 2, 0)


def acrobot(obs: np.ndarray) -> np.ndarray:
    """Turn the joint against the swing of the upper link, and with that of the lower."""
    return np.where(obs[:, 5] - 2 * obs[:, 4] > 0, 2, 0)


def lunar_lander(obs: np.ndarray) -> np.ndarray:
    """The controller that comes with Gymnasium's environment."""
    from gymnasium.envs.box2d.lunar_lander import LunarLander, heuristic

    discrete = LunarLander.__new__(LunarLander)
    discrete.continuous = False
    return np.array([heuristic(discrete, x) for x in obs])


EXPERTS = {
    "CartPole-v1": cart_pole,
    "MountainCar-v0": mountain_car,
    "Acrobot-v1": acrobot,
    "LunarLander-v3": lunar_lander,
}
