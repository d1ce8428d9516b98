"""Many subjects against a loop of fits, and ten million decisions against ten thousand."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import irlnx
from benchmarks.harness import Timed, agreement, compare, measure
from benchmarks.report import Row
from benchmarks.worlds import STEPS, grid, noise
from irlnx import Agent, Demonstrations, discounts


def subjects() -> Iterator[Row]:
    """Each has 300 episodes, and four estimates with standard errors."""
    task = irlnx.envs.random_acyclic(0, depth=4, width=3)
    agent, model = (
        Agent(discounts.Hyperbolic(1.0), backup="soft"),
        irlnx.rewards.Linear(task.features),
    )
    table = irlnx.simulate(0, task.mdp, task.reward, agent, 300_000).to_frame()
    table["subject"] = table["episode"] // 300
    together = Demonstrations.from_table(table, task.mdp)
    apart = [Demonstrations.from_table(rows, task.mdp) for _, rows in table.groupby("subject")]
    ours, theirs = measure(
        lambda: irlnx.fit_many(task.mdp, together, model, agent, learn="k").table,
        lambda: [
            irlnx.fit(task.mdp, demos, model, agent, learn="k").stderr["k"] for demos in apart
        ],
    )
    errors = ours.answer["se(k)"].to_numpy(), np.array(theirs.answer)
    difference = agreement(*(np.nan_to_num(1 / x) for x in errors), 1e-5)
    work = "1,000 subjects fitted together"
    yield compare(work, "loop of fits", ours, theirs, 10, dtype="float64", difference=difference)


def wide_file() -> Iterator[Row]:
    """A million rows with text ids, timestamps, and four unused columns of floats."""
    rng, rows = np.random.default_rng(0), np.arange(10**6)
    mdp = irlnx.MDP.from_dense(
        np.full((3, 2, 3), 1 / 3), states=["a", "b", "c"], actions=["x", "y"]
    )
    table = pd.DataFrame(rng.random((len(rows), 4))).assign(
        subject=[f"user-{x:06x}" for x in rows // 200],
        episode=[f"visit-{x:08x}" for x in rows // 10],
        time=pd.date_range("2024", periods=len(rows), freq="7s"),
        state=rng.choice(mdp.states, len(rows)),
        action=rng.choice(mdp.actions, len(rows)),
    )
    with tempfile.TemporaryDirectory() as scratch:
        table.to_csv(path := Path(scratch, "decisions.csv"), index=False)
        timings = measure(
            lambda: Demonstrations.from_table(path, mdp).n_decisions, lambda: len(pd.read_csv(path))
        )
    work = "loading a million decisions with text ids and timestamps"
    yield compare(work, "pandas.read_csv", *timings, 3, faster=False, dtype="text")


def large_data() -> Iterator[Row]:
    """100,000 episodes of 100 steps in the 1,024-state grid, with every check on."""
    mdp, reward = grid(32, STEPS), jnp.asarray(noise(1024, 4), jnp.float32)
    agent = Agent(discounts.Exponential(0.9), backup="soft")
    drawn = irlnx.simulate(0, mdp, reward, agent, 100_000)
    with tempfile.TemporaryDirectory() as scratch:
        drawn.to_frame().to_csv(path := Path(scratch, "decisions.csv"), index=False)
        ours, theirs = measure(
            lambda: Demonstrations.from_table(path, mdp), lambda: len(pd.read_csv(path))
        )
    large, difference = ours.answer, agreement(ours.answer.counts(STEPS), drawn.counts(STEPS))
    yield compare(
        "loading ten million decisions",
        "pandas.read_csv",
        Timed(None, ours.seconds),
        theirs,
        3,
        faster=False,
        dtype="text",
        difference=difference,
    )
    small = irlnx.simulate(0, mdp, reward, agent, 100)
    steps = (
        jax.jit(jax.value_and_grad(lambda r, x=x: irlnx.log_likelihood(mdp, r, agent, x)))
        for x in (large, small)
    )
    timings = measure(*(functools.partial(step, reward) for step in steps))
    # The two run the same program on counts of one shape, so only noise parts them.
    yield compare(
        "likelihood step, ten million decisions", "ten thousand", *timings, None, faster=False
    )
