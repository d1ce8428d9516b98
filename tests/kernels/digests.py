"""Saves the compiled kernels' answers to a file, so that processes can be compared.

Usage: `python -m tests.kernels.digests THREADS FILE`.
"""

import sys

import jax
import numpy as np

import irlnx
from irlnx.kernels.native import library
from tests.small_worlds import grid

if __name__ == "__main__":
    library.cores = lambda: int(sys.argv[1])
    jax.config.update("jax_enable_x64", True)
    mdp = grid(45, horizon=20).mdp
    rng = np.random.default_rng(0)
    demos = irlnx.Demonstrations.from_counts(rng.poisson(1, (20, 1, 1)) * mdp.available, mdp)

    def total(reward, k):
        agent = irlnx.Agent(irlnx.discounts.Hyperbolic(k), backup="soft")
        return irlnx.log_likelihood(mdp, reward, agent, demos).sum()

    # Threads share the states of one reward, and the members of a batch.
    rewards = rng.normal(size=mdp.available.shape), rng.normal(size=(9, *mdp.available.shape))
    both = jax.jit(jax.value_and_grad(total, (0, 1)))
    answers = both(rewards[0], 0.5), both(rewards[1].astype(np.float32), np.float32(0.5))
    np.savez(sys.argv[2], *jax.tree.leaves(answers), kernels=library.kernels().name)
