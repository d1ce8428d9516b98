"""Shaping against solving, and a sweep against a loop of fits."""

import functools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import irlnx
from benchmarks.harness import agreement, compare, measure, peak, report_peak
from benchmarks.jobs import SWEEP
from benchmarks.report import Row
from benchmarks.worlds import grid, noise
from irlnx import Agent, ambiguity, discounts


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


def projection() -> Iterator[Row]:
    """The dimension, and a projection of noise. The check is that it behaves as the reward does."""
    for name in _SETS:
        with jax.enable_x64(True):
            mdp, reward, agent, other = _large_set(name)
            forward, ours = measure(
                functools.partial(irlnx.q_values, mdp, reward, agent),
                functools.partial(_projected, mdp, reward, agent, other),
            )
            near = (irlnx.policy(mdp, x, agent) for x in (ours.answer, reward))
            difference = agreement(*near, tolerance=1e-4)
        work = f"projection, 100,000 states, {name}"
        yield compare(
            work, "forward solve", ours, forward, 200, faster=False, difference=difference
        )
        gigabytes, _ = peak("benchmarks.ambiguity", name)
        yield Row("its memory", "2 GB", "float64", gigabytes, 2, 1, faster=False, unit="GB")


_SETS = {
    "layers, sophisticated hyperbolic": Agent(discounts.Hyperbolic(1.0), backup="soft"),
    "layers, exponential": Agent(discounts.Exponential(0.95)),
    "grid, exponential": Agent(discounts.Exponential(0.95), backup="soft"),
}


def _large_set(name: str) -> tuple[irlnx.MDP, Any, Agent, Any]:
    if name.startswith("grid"):
        mdp = grid(317)
    else:
        mdp = irlnx.envs.random_acyclic(0, depth=50, width=2000, actions=4, successors=3).mdp
    reward, other = noise(2, *mdp.available.shape)
    return mdp, reward, _SETS[name], other


def _projected(mdp: irlnx.MDP, reward: Any, agent: Agent, other: Any) -> Any:
    alike = ambiguity.identified_set(mdp, reward, agent)
    assert alike.dimension == (~mdp.terminal).sum()
    return alike.project(other)


def sweep() -> Iterator[Row]:
    """The sweep also samples, measures each fit and writes its files.

    The loop only fits. It takes every tenth data set, and its time is multiplied by ten.
    """
    for backup in ("soft", "max"):
        with tempfile.TemporaryDirectory() as scratch:
            yield _sweep(Path(scratch), backup)


def _sweep(scratch: Path, backup: str) -> Row:
    from irlnx.experiments import cells, config, run, schema

    path = scratch / "sweep.toml"
    path.write_text(SWEEP.format(backup))
    with jax.enable_x64(True):
        sweep = cells.Experiment(config.validated(schema.SweepConfig, config.load(path)[""]))
        drawn = [sweep._draw(cells.Cell("h", "random", "h", 300, seed))[0] for seed in range(1000)]
    mdp, model, agent = sweep.mdps["random"], sweep.models["random"], drawn[0].terms[0].agent
    tables = (x.counts.reshape(mdp.n_actions, -1).T[None, : mdp.n_states] for x in drawn)
    data = [irlnx.Demonstrations.from_counts(counts, mdp) for counts in tables][::10]

    def loop() -> list[Any]:
        fits = (irlnx.fit(mdp, demos, model, agent, learn="k", covariance=None) for demos in data)
        return [fit.log_likelihood / fit.n_decisions for fit in fits]

    ours, theirs = measure(lambda: run(path, scratch / "out", overwrite=True), loop)
    theirs.seconds *= 10
    # At a jump, rounding decides exactly where a line search ends.
    difference = agreement(
        ours.answer.log_likelihood[::10], theirs.answer, 1e-9 if backup == "soft" else 1e-2
    )
    work = f"sweep of 1,000 sophisticated fits, {backup}"
    return compare(work, "loop of fits", ours, theirs, 15, dtype="float64", difference=difference)


if __name__ == "__main__":
    _projected(*_large_set(sys.argv[1]))
    report_peak()
