"""Aggregators against the exponential sum, and the memory of the exact maximum."""

import functools
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import irlnx
from benchmarks.harness import agreement, compare, measure, peak, report_peak
from benchmarks.report import Row
from benchmarks.worlds import STEPS, grid, noise
from irlnx import Agent, aggregators, discounts


def statistics() -> Iterator[Row]:
    """`Sum` runs the discount kernel itself, so the first row is a user's own sum."""
    mdp, reward = grid(32, STEPS), jnp.asarray(noise(1024, 4), jnp.float32)
    cases = {
        "own sum": aggregators.Aggregator(0.0, lambda r, later: r + 0.95 * later),
        "max": aggregators.Max(0.95),
        "mean": aggregators.Mean(),
        "variance": aggregators.Variance(),
        "top 4": aggregators.TopK(4),
    }
    q = functools.partial(irlnx.q_values, mdp, reward)
    for name, aggregator in cases.items():
        size = len(jax.tree.leaves(aggregator.init))
        ours, plain = measure(
            *(functools.partial(q, Agent(x)) for x in (aggregator, discounts.Exponential(0.95)))
        )
        difference = agreement(ours.answer, plain.answer) if name == "own sum" else None
        work = f"Q under {name} (m = {size}), 1,024 states"
        yield compare(
            work, "exponential sum", ours, plain, 3 * size, faster=False, difference=difference
        )


def exact_max() -> Iterator[Row]:
    """The peak resident memory of a whole process that takes a likelihood and its gradient."""
    for stance, gamma in (("sophisticated", 1.0), ("sophisticated", 0.95), ("resolute", 0.95)):
        gigabytes, seconds = peak("benchmarks.aggregators", stance, gamma)
        work = f"exact Max({gamma}), {stance}, with gradient ({seconds:.0f} s in all)"
        yield Row(work, "2 GB", "float32", gigabytes, 2, 1, False, unit="GB")


def _peak(stance: str, gamma: str) -> None:
    mdp, reward = grid(10, 20), jnp.asarray(noise(100, 4), jnp.float32)
    demos = irlnx.simulate(0, mdp, reward, Agent(discounts.Exponential(0.9)), 100)
    agent = Agent(aggregators.Max(float(gamma)), stance, expectation="exact")
    _, gradient = jax.value_and_grad(irlnx.log_likelihood, 1)(mdp, reward, agent, demos)
    if not (np.isfinite(gradient).all() and np.any(gradient)):
        raise AssertionError("The gradient is zero or not finite.")
    report_peak()


if __name__ == "__main__":
    _peak(*sys.argv[1:3])
