"""Small awkward worlds: stochastic, with terminal states and unavailable actions."""

import numpy as np
from scipy import sparse

import irlnx
from irlnx import envs

STANCES = ("resolute", "naive", "sophisticated")
BACKUPS = ("max", "boltzmann", "soft")


def world(time, seed=0):
    """(mdp, reward) for "acyclic", "horizon", "ending" (with chance 1) or "endless"."""
    if time == "acyclic":
        task = envs.random_acyclic(seed, depth=4, width=2)
    else:
        ending = {"horizon": 0.1, "ending": 0.45, "endless": 0.0}[time]
        task = envs.random_cyclic(seed, states=5, ending=ending)
    mdp, rng = task.mdp, np.random.default_rng(seed)
    available = rng.random(mdp.available.shape) < 0.75
    available[:, 1] = True
    horizon = 5 if time == "horizon" else None
    return irlnx.MDP.from_sparse(mdp.matrix, mdp.terminal, available, horizon=horizon), task.reward


def skewed(states=150, actions=3, seed=0, horizon=4):
    """A sparse world with a state that all others reach and one very wide row."""
    rng = np.random.default_rng(seed)
    p = np.zeros((states * actions, states))
    p[np.arange(len(p)), rng.integers(0, states, len(p))] = 1
    p[:, 0] += 0.3
    p[7] = rng.random(states)
    p[11, :9] = 1
    matrix = sparse.csr_array(p / p.sum(1, keepdims=True))
    return irlnx.MDP.from_sparse(matrix, horizon=horizon), rng.normal(size=(states, actions))


def grid(n=9, **options):
    """A slippery grid large enough to be stored sparse."""
    layout = ["." * n] * (n - 1) + ["." * (n - 1) + "G"]
    return envs.gridworld(layout, {"G": 1.0}, slip=0.2, step_reward=-0.1, **options)
