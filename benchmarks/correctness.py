"""The kernels and some fits against oracles and the truth, on JAX's default device.

The worlds and batches are large enough for the storage and the layout that large jobs use.
"""

import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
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

AGENTS = {
    "exponential": Agent(discounts.Exponential(0.9), backup="soft"),
    "resolute": Agent(_HYPERBOLIC[0], "resolute", backup="boltzmann"),
    "naive": Agent(_HYPERBOLIC[0], "naive", lapse=0.05),
    "sophisticated": Agent(_BIASED[0]),
    "partly_naive": Agent(_BIASED[0], backup="soft", belief={"present_bias": 0.9}),
    "risk": Agent(_HYPERBOLIC[0], backup="soft", risk=irlnx.risk.Entropic(0.5)),
    "mean": Agent(aggregators.Mean(), backup="boltzmann"),
    "exact_max": Agent(aggregators.Max(), backup="boltzmann", expectation="exact"),
    "exact_mean": Agent(aggregators.Mean(), "naive", backup="boltzmann", expectation="exact"),
    "resolute_min": Agent(aggregators.Min(), "resolute", backup="boltzmann", expectation="exact"),
}
"""Each stance, a belief, a risk, and each way to plan under an aggregator."""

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


def agent_fit(name: str) -> Iterator[Row]:
    """Fit the reward to one kind of agent's decisions, which are read from a CSV file.

    The estimates must be within four standard errors of the true weights.
    """
    task, agent = random_acyclic(0, depth=3, width=2, actions=2, features=2), AGENTS[name]
    model = irlnx.rewards.Linear(task.features)
    with tempfile.TemporaryDirectory() as folder:
        simulated = irlnx.simulate(0, task.mdp, model(task.weights), agent, 4000)
        simulated.to_frame().to_csv(path := Path(folder, "decisions.csv"), index=False)
        demos = irlnx.Demonstrations.from_table(path, task.mdp)
    began = time.perf_counter()
    result = irlnx.fit(task.mdp, demos, model, agent, search=False)
    ours = Timed(result, time.perf_counter() - began)
    table = result.table.assign(truth=task.weights)
    errors = (table["estimate"] - table["truth"]).abs()
    if (
        not result.converged
        or not (errors < 4 * table["stderr"]).all()
        or table["stderr"].max() > 1
    ):
        raise AssertionError(f"The fit has missed the truth:\n{table}")
    work, other = f"first `fit`, {name}", Timed(None, None)
    yield compare(work, "the truth", ours, other, None, dtype="default", difference=errors.max())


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
