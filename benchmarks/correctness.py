"""The kernels and a pooled fit against the tests' oracles, in float32 on JAX's default device.

The worlds and batches are large enough for the storage and the layout that large jobs use.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import irlnx
from benchmarks.harness import Timed, agreement, compare, measure
from benchmarks.report import Row
from benchmarks.worlds import grid, noise, roads
from irlnx import Agent, aggregators, discounts
from irlnx.envs import random_acyclic
from tests.brute_force import DEPTH, Problem
from tests.oracle import Oracle

_HYPERBOLIC = discounts.Hyperbolic(1.0), lambda t: 1 / (1 + t)
_BIASED = discounts.QuasiHyperbolic(0.7, 0.5), lambda t: 0.7 * 0.5**t if t else 1
_OWN_SUM = aggregators.Aggregator(0.0, lambda r, later: r + 0.9 * later), lambda t: 0.9**t

CASES = {
    "diagonals": (lambda: grid(10, 6), _BIASED, "sophisticated", "soft"),
    "gathers": (lambda: roads(10, 6), _HYPERBOLIC, "naive", "max"),
    "layers": (lambda: random_acyclic(width=30).mdp, _HYPERBOLIC, "sophisticated", "boltzmann"),
    "dense": (lambda: grid(7, 6), _HYPERBOLIC, "resolute", "soft"),
    "no_horizon": (lambda: roads(24), _BIASED, "naive", "soft"),
    "statistic": (lambda: roads(10, 6), _OWN_SUM, "sophisticated", "boltzmann"),
}
"""For each kind of storage: a world, an objective with its d(t), a stance and a backup."""

_FAR = 40
"""Steps after which `_BIASED` gives no weight that matters."""


def kernel(name: str) -> Iterator[Row]:
    """The first Q of 16 rewards, and its gradient. The oracle checks the first and the last."""
    world, (objective, d), stance, backup = CASES[name]
    mdp, agent = world(), Agent(objective, stance, backup=backup)
    direction, *rewards = noise(17, *mdp.available.shape)
    both = jax.jit(jax.grad(functools.partial(_probe, mdp, agent), has_aux=True))
    (ours,) = measure(functools.partial(both, jnp.asarray(rewards, jnp.float32)), budget=0)
    for i in (0, -1):
        gradient, q = (np.asarray(x[i]) for x in ours.answer)
        step = 1e-6 * np.abs(direction) * np.where(gradient < 0, -1, 1)  # So that nothing cancels.
        down, exact, up = (_oracle(mdp, agent, d, rewards[i] + x * step) for x in (-1, 0, 1))
        agreement(np.sum(gradient * step), np.sum(up**2 - down**2) / 2, 1e-4)
        difference = agreement(q, exact)
    work = f"{stance} {type(objective).__name__}, {backup}, {name}"
    yield compare(work, "oracle", ours, Timed(None, None), None, difference=difference)


def _probe(mdp: irlnx.MDP, agent: Agent, rewards: Any) -> Any:
    q = irlnx.q_values(mdp, rewards, agent)
    q = jnp.where(mdp.available, q[:, 0] if q.ndim == 4 else q, 0)
    return jnp.sum(q**2), q


def _oracle(mdp: irlnx.MDP, agent: Agent, d: Any, reward: np.ndarray) -> np.ndarray:
    oracle, left = Oracle(mdp, reward, d, agent.backup), mdp.horizon or mdp.depth or _FAR
    q = oracle.sophisticated(left) if agent.stance == "sophisticated" else oracle.naive(left)
    return np.where(mdp.available, q, 0)


def pooled_fit(subjects: int) -> Iterator[Row]:
    """Many subjects as one batch. The first and the last must reach a global search's maximum."""
    task = random_acyclic(0, depth=DEPTH, width=3, actions=2, features=2)
    agent = Agent(discounts.Hyperbolic(1.0), backup="soft")
    table = irlnx.simulate(0, task.mdp, task.reward, agent, 300 * subjects).to_frame()
    table["subject"] = table["episode"] // 300
    demos, model = (
        irlnx.Demonstrations.from_table(table, task.mdp),
        irlnx.rewards.Linear(task.features),
    )
    (ours,) = measure(lambda: irlnx.fit_many(task.mdp, demos, model, agent, learn="k").table)

    def maximum(rows: pd.DataFrame) -> float:
        alone = irlnx.Demonstrations.from_table(rows, task.mdp)
        return Problem(("k", "sophisticated", "soft"), task, alone, None, None, None).maximum()

    ends = [0, subjects - 1]
    best = [maximum(table[table["subject"] == i]) for i in ends]
    difference = agreement(ours.answer["log_likelihood"].iloc[ends], best, 1e-4)
    if failed := (~ours.answer["converged"]).sum():
        raise AssertionError(f"{failed:,} fits did not converge.")
    work = f"`fit_many` of {subjects:,} subjects"
    other = Timed(None, None)
    yield compare(work, "global search", ours, other, None, dtype="default", difference=difference)
