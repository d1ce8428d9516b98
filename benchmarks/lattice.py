"""A hidden 15 by 15 lattice, whose agents are simulated exactly and seen only as coordinates."""

from typing import Any

import numpy as np
from scipy import signal

import irlnx

SIDE, HORIZON, SLIP = 15, 12, 0.2
NAMES, WEIGHTS = ["far", "near", "saddle", "north"], np.array([6.0, 3.0, -1.0, -0.3])

PLACES = np.stack(np.divmod(np.arange(SIDE**2), SIDE), 1)
_MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


def features(obs: np.ndarray) -> np.ndarray:
    """Two bumps and a saddle in the first two coordinates, and whether the action is the first."""
    place = obs[:, :2] / (SIDE // 2) - 1
    bumps = [np.exp(-((place - x) ** 2).sum(1) / (2 * 0.35**2)) for x in ([0.6, 0.6], [-0.4, -0.2])]
    own = np.stack([*bumps, place.prod(1)], 1)[:, None].repeat(len(_MOVES), 1)
    return np.concatenate([own, np.broadcast_to(np.eye(4, 1), (len(obs), 4, 1))], 2)


def table(horizon: int | None = HORIZON) -> irlnx.MDP:
    """The true world. With the chance `SLIP` a move is drawn at random, and walls block it."""
    lands = np.eye(SIDE**2)[np.clip(PLACES[:, None] + _MOVES, 0, SIDE - 1) @ [SIDE, 1]]
    return irlnx.MDP.from_dense(
        (1 - SLIP) * lands + SLIP * lands.mean(1, keepdims=True), horizon=horizon
    )


def trajectories(
    demos: irlnx.Demonstrations, seed: int, irrelevant: int = 0
) -> list[dict[str, Any]]:
    """The episodes as coordinates. Irrelevant ones drift, each keeping 0.8 of its last value."""
    frame = demos.to_frame()
    states, actions = (frame[x].to_numpy().reshape(-1, HORIZON) for x in ("state", "action"))
    shocks = np.random.default_rng(seed).normal(size=(*states.shape, irrelevant))
    drift = signal.lfilter([1], [1, -0.8], shocks, 1) if irrelevant else shocks
    seen = np.concatenate([PLACES[states], drift], -1)
    return [{"obs": x, "acts": a, "terminal": False} for x, a in zip(seen, actions, strict=True)]


def simulated(
    agent: irlnx.Agent, seed: int, decisions: int = 200_000, horizon: int | None = HORIZON
) -> irlnx.Demonstrations:
    """Episodes of `HORIZON` decisions, from anywhere."""
    reward = features(PLACES) @ WEIGHTS
    return irlnx.simulate(
        seed, table(horizon), reward, agent, episodes=-(-decisions // HORIZON), steps=HORIZON
    )
