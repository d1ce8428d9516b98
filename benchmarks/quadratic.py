"""Linear dynamics with a quadratic cost, where a present-biased agent's policy has a closed form.

    x' = a x + u + noise        r = -q x^2 - c u^2

The agent discounts by 1, b g, b g^2, ..., and has the soft backup with beta = 1. Its policy at time
t is normal, with a mean of -K_t x. The closed form does not use irlnx.
"""

from typing import Any

import numpy as np
from scipy import optimize, stats

import irlnx

A, NOISE, GAMMA, HORIZON, BOUND = 1.0, 0.3, 0.9, 6, 8.0

TRUTH = {"state": 1.0, "effort": 1.0, "present_bias": 0.6}


def features(obs: Any, acts: Any) -> Any:
    """Minus the squares of the state and of the action."""
    return -(np.hstack([obs, acts]) ** 2)


MODEL = irlnx.rewards.Linear(features, ["state", "effort"])


def policy(stance: str, state: float, effort: float, present_bias: float) -> np.ndarray:
    """The gain K and the standard deviation of the action at each time, as [2, HORIZON]."""
    later, found = 0.0, []
    for _ in range(HORIZON):
        felt = present_bias * GAMMA * later
        found.append((A * felt / (effort + felt), (2 * (effort + felt)) ** -0.5))
        expected = felt if stance == "sophisticated" else GAMMA * later
        gain = A * expected / (effort + expected)
        later = state + effort * gain**2 + GAMMA * later * (A - gain) ** 2
    return np.array(found[::-1]).T


def episodes(seed: int, stance: str, count: int, bound: float = BOUND) -> list[dict[str, Any]]:
    """Episodes of the true agent, whose actions are clipped to `bound`."""
    rng = np.random.default_rng(seed)
    obs, acts = [1.5 * rng.normal(size=count)], []
    for gain, deviation in policy(stance, **TRUTH).T:
        acts.append(np.clip(rng.normal(-gain * obs[-1], deviation), -bound, bound))
        obs.append(A * obs[-1] + acts[-1] + NOISE * rng.normal(size=count))
    pairs = zip(np.transpose(obs), np.transpose(acts), strict=True)
    return [{"obs": x[:, None], "acts": u[:, None], "terminal": False} for x, u in pairs]


def exact_fit(played: list[dict[str, Any]], stance: str, **fixed: float) -> dict[str, float]:
    """The maximum of the closed form's likelihood, with any parameters held `fixed`."""
    obs = np.array([x["obs"][:-1, 0] for x in played])
    acts = np.array([x["acts"][:, 0] for x in played])
    names = [name for name in TRUTH if name not in fixed]

    def loss(logs: np.ndarray) -> float:
        gain, deviation = policy(stance, **fixed, **dict(zip(names, np.exp(logs), strict=True)))
        return -stats.norm.logpdf(acts, -gain * obs, deviation).sum()

    options = {"xatol": 1e-6, "fatol": 1e-8}
    found = optimize.minimize(loss, np.zeros(len(names)), method="Nelder-Mead", options=options)
    return dict(zip(names, np.exp(found.x).tolist(), strict=True)) | {"log_likelihood": -found.fun}


def agent(stance: str, present_bias: float = 0.9) -> irlnx.Agent:
    """The agent, by default with the present bias at which a fit starts."""
    discount = irlnx.discounts.QuasiHyperbolic(present_bias, GAMMA)
    return irlnx.Agent(discount, stance, backup="soft")


def world_of(played: list[dict[str, Any]]) -> irlnx.SampledWorld:
    """The default world of some episodes."""
    return irlnx.SampledWorld.from_trajectories(
        played, horizon=HORIZON, action_bounds=(-BOUND, BOUND)
    )


def study(played: list[dict[str, Any]], stance: str) -> Any:
    """A default fit of both weights and the present bias to some episodes."""
    world = world_of(played)
    return irlnx.fit(world, world.demos, MODEL, agent(stance), learn=["present_bias"])
