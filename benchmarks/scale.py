"""Long horizons, deep worlds, a million states, and a second run of a config."""

import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import irlnx
from benchmarks.harness import (
    Timed,
    agreement,
    compare,
    measure,
    needs_configs,
    peak,
    peer,
    process,
    report_peak,
)
from benchmarks.kernels import total_q
from benchmarks.report import Row
from benchmarks.worlds import WORLDS, for_peer, grid, noise
from irlnx import Agent, discounts

BIASED = discounts.QuasiHyperbolic(0.7, 0.95)

_PEER_SECONDS = 150
"""When each of mdpsolver's methods is cut off."""


def horizons() -> Iterator[Row]:
    """1,024 states. Linear in the horizon is a ratio of 10."""
    reward, hyperbolic = jnp.asarray(noise(1024, 4), jnp.float32), discounts.Hyperbolic(1.0)
    long, short = grid(32, 1000), grid(32, 100)
    agents = {"sophisticated hyperbolic": Agent(hyperbolic, backup="soft")}
    agents["exponential"] = Agent(discounts.Exponential(0.95), backup="soft")
    for stance in ("resolute", "naive", "sophisticated"):
        agents[f"{stance} quasi-hyperbolic"] = Agent(BIASED, stance, backup="soft")
    for name, agent in agents.items():
        timings = measure(
            *(functools.partial(irlnx.q_values, x, reward, agent) for x in (long, short))
        )
        target, difference = None, None
        if agent.discount is hyperbolic:
            exact = irlnx.q_values(long, reward, agent.replace(discount=hyperbolic.truncated(1000)))
            target, difference = 15, agreement(timings[0].answer, exact)
        work = f"{name} Q, horizon 1,000"
        yield compare(work, "horizon 100", *timings, target, faster=False, difference=difference)


def depths() -> Iterator[Row]:
    """Layers of 100 states. Visiting each transition once is a ratio of 10, and sweeps of 100."""
    tasks = [
        irlnx.envs.random_acyclic(depth=n, width=100, actions=4, successors=3) for n in (1000, 100)
    ]
    agent = Agent(discounts.Hyperbolic(1.0))

    def total(mdp: irlnx.MDP, reward: Any) -> Any:
        return irlnx.q_values(mdp, reward, agent).sum()

    for name, solve in {"Q": total, "gradient": jax.grad(total, 1)}.items():
        calls = (
            functools.partial(jax.jit(solve), x.mdp, jnp.asarray(x.reward, jnp.float32))
            for x in tasks
        )
        work = f"sophisticated hyperbolic {name}, acyclic, depth 1,000"
        yield compare(work, "depth 100", *measure(*calls), None, faster=False)


def _value_and_gradient(side: int) -> Any:
    mdp, reward = grid(side), jnp.asarray(noise(side * side, 4), jnp.float32)
    return functools.partial(jax.value_and_grad(functools.partial(total_q, mdp)), reward)


def million() -> Iterator[Row]:
    """The memory is the peak of a whole process, which also builds the world."""
    work = "naive Q and gradient, 1,000,000 states"
    yield Row(work, "3 GB", "float32", peak("benchmarks.scale")[0], 3, 1, False, unit="GB")
    timings = measure(*map(_value_and_gradient, (1000, 316)))
    yield compare(work, "99,856 states", *timings, 15, faster=False)


def endless() -> Iterator[Row]:
    """QuantEcon only solves, to within 1e-6. irlnx also differentiates."""
    mdp, reward, gamma = grid(316), noise(316 * 316, 4), 0.999
    theirs = peer("quantecon", **for_peer(mdp), reward=reward, gamma=gamma)

    def total(reward: Any) -> Any:
        values = irlnx.q_values(mdp, reward, Agent(discounts.Exponential(gamma))).max(-1)
        return values.sum(), values

    with jax.enable_x64(True):
        (ours,) = measure(functools.partial(jax.grad(total, has_aux=True), jnp.asarray(reward)))
        agreement(ours.answer[0].sum(), mdp.n_states / (1 - gamma), 1e-8)
    yield compare(
        "Q and gradient, 99,856 states, no horizon, gamma 0.999",
        f"QuantEcon's {theirs.get('method', 'fastest').replace('_', ' ')}",
        ours,
        Timed(None, theirs.get("seconds")),
        1,
        difference=agreement(ours.answer[1], theirs.get("v"), 1e-8),
    )


def patient() -> Iterator[Row]:
    """Q alone. mdpsolver stops within 1e-6 of the values, and irlnx must be as close."""
    agent, reward = Agent(discounts.Exponential(0.999)), noise(316 * 316, 4)
    for world, build in WORLDS.items():
        mdp, settings = build(316), {"gamma": 0.999, "tolerance": 1e-6, "limit": _PEER_SECONDS}
        theirs = peer("mdpsolver", **for_peer(mdp), reward=reward, **settings)
        with jax.enable_x64(True):
            (ours,) = measure(functools.partial(irlnx.q_values, mdp, reward, agent))
        values = np.asarray(ours.answer).max(1)
        backed_up = reward + 0.999 * (mdp.matrix @ values).reshape(reward.shape)
        error = np.abs(np.where(mdp.available, backed_up, -np.inf).max(1) - values).max() / 0.001
        if not error <= settings["tolerance"]:
            raise AssertionError(f"The Bellman residual bounds the error only by {error:.2g}.")
        yield compare(
            f"Q, 99,856 states, no horizon, gamma 0.999, {world}",
            f"mdpsolver: {theirs.get('method', 'fastest')}",
            ours,
            Timed(None, theirs.get("seconds")),
            1,
            difference=agreement(values, theirs.get("v"), 1e-8),
        )


def second_run() -> Iterator[Row]:
    """Whole processes. The second must add nothing to the cache of compiled code."""
    needs_configs()
    with tempfile.TemporaryDirectory() as scratch:
        cache, seconds, kept = Path(scratch, "cache"), [], []
        with mock.patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=str(cache)):
            for out in ("first", "second"):
                command = "-m", "irlnx", "run", "quickstart", "--out", Path(scratch, out)
                seconds.append(process(sys.executable, *command))
                kept.append(len(list(cache.iterdir())))
    work = f"second `irlnx run quickstart`, with {kept[1] - kept[0]} compilations"
    yield Row(work, f"the first, with {kept[0]}", "float64", seconds[1], seconds[0], None)


if __name__ == "__main__":
    jax.block_until_ready(_value_and_gradient(1000)())
    report_peak()
