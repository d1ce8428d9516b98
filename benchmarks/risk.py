"""Certainty equivalents against the expectation."""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import irlnx
from benchmarks.harness import compare, measure
from benchmarks.report import Row
from benchmarks.worlds import STEPS, WORLDS, noise
from irlnx import Agent, discounts

RISKS = irlnx.risk.Entropic(0.5), irlnx.risk.CVaR(0.5), irlnx.risk.Prospect(0.88, 2.25, 0.61, 0.69)


def risk() -> Iterator[Row]:
    """Q of an exponential agent in 4,096 states, which is one backup for each of 100 times."""
    for (name, world), backup in itertools.product(WORLDS.items(), ("max", "soft")):
        mdp, agent = world(64, STEPS), Agent(discounts.Exponential(0.95), backup=backup)
        reward = jnp.asarray(noise(*mdp.available.shape), jnp.float32)
        solve = jax.jit(functools.partial(irlnx.q_values, mdp))
        calls = (functools.partial(solve, reward, agent.replace(risk=x)) for x in (None, *RISKS))
        neutral, *others = measure(*calls)
        for attitude, ours in zip(RISKS, others, strict=True):
            work = f"{type(attitude).__name__}, {backup}, {name}"
            yield compare(work, "the expectation", ours, neutral, 4, faster=False)
