"""Shaping against solving, and a sweep against a loop of fits."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import irlnx
from benchmarks.harness import Row, agreement, compare, measure
from benchmarks.worlds import noise
from irlnx import Agent, ambiguity, discounts

SWEEP = """
sweep = {{ episodes = [300], seeds = 1000 }}
worlds.random = {{ name = "random_acyclic", depth = 4, width = 3 }}
true_agents.h = {{ discount = {{ name = "hyperbolic", k = 1 }}, backup = "{0}" }}
assumed_agents.h = {{ discount = {{ name = "hyperbolic", k = 2 }}, backup = "{0}", learn = ["k"] }}
"""


def shaping() -> Iterator[Row]:
    """50 layers of 2,000 states. The check is that the new reward gives the old policy."""
    task = irlnx.envs.random_acyclic(0, depth=50, width=2000, actions=4, successors=3)
    mdp, reward = task.mdp, jnp.asarray(task.reward, jnp.float32)
    potential = jnp.asarray(noise(mdp.n_states), jnp.float32)
    for stance in ("naive", "sophisticated"):
        agent = Agent(discounts.Hyperbolic(k=1.0), stance, backup="soft")
        policy = irlnx.policy(mdp, reward, agent)
        forward, *others = measure(
            functools.partial(irlnx.q_values, mdp, reward, agent),
            functools.partial(ambiguity.shape, mdp, reward, agent, potential),
            functools.partial(ambiguity.invert, mdp, policy, agent),
        )
        for name, ours in zip(("shaping", "inversion"), others, strict=True):
            difference = agreement(irlnx.policy(mdp, ours.answer, agent), policy)
            work = f"{stance} {name}, 100,000 states"
            yield compare(
                work, "forward solve", ours, forward, 5, faster=False, difference=difference
            )


def sweep() -> Iterator[Row]:
    """The sweep also samples, measures each fit and writes its files. The loop only fits."""
    for backup in ("soft", "max"):
        with tempfile.TemporaryDirectory() as scratch:
            yield _sweep(Path(scratch), backup)


def _sweep(scratch: Path, backup: str) -> Row:
    from irlnx.experiments import cells, config, run, schema

    path = scratch / "sweep.toml"
    path.write_text(SWEEP.format(backup))
    with jax.enable_x64(True):
        lab = cells.Lab(config.validated(schema.SweepConfig, config.load(path)[""]))
        drawn = [lab._draw(cells.Cell("h", "random", "h", 300, seed))[0] for seed in range(1000)]
    mdp, model, agent = lab.mdps["random"], lab.models["random"], drawn[0].parts[0].agent
    data = [
        irlnx.Demonstrations.from_counts(problem.tables()[0][1].T[None], mdp) for problem in drawn
    ]

    def loop() -> list[Any]:
        fits = (irlnx.fit(mdp, demos, model, agent, learn="k", covariance=None) for demos in data)
        return [fit.log_likelihood / fit.n_decisions for fit in fits]

    ours, theirs = measure(lambda: run(path, scratch / "out", overwrite=True), loop)
    # At a jump, rounding decides exactly where a line search ends.
    difference = agreement(
        ours.answer.log_likelihood, theirs.answer, 1e-9 if backup == "soft" else 1e-2
    )
    work = f"sweep of 1,000 sophisticated fits, {backup}"
    return compare(work, "loop of fits", ours, theirs, 10, dtype="float64", difference=difference)
