"""The planning kernels against imitation and QuantEcon, and gradients against forward passes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import irlnx
from benchmarks.harness import Row, Timed, agreement, compare, measure, peer
from benchmarks.worlds import STEPS, for_peer, grid, noise
from irlnx import Agent, discounts

DTYPES = (np.float32, np.float64)
NAIVE = Agent(discounts.Hyperbolic(k=1.0).truncated(STEPS), stance="naive")


def soft_likelihood() -> Iterator[Row]:
    """The gradient is the data's state visits less the model's, which imitation computes."""
    agent = Agent(discounts.Exponential(1.0), backup="soft")
    for side, target in ((32, 25), (64, 100)):
        mdp, reward = grid(side, STEPS), noise(side * side)
        theirs = peer("imitation", **for_peer(mdp), reward=reward, steps=STEPS)
        with jax.enable_x64(True):
            visits = np.asarray(irlnx.occupancy(mdp, np.full((side * side, 4), 0.25)))
        demos = irlnx.Demonstrations.from_counts(visits, mdp)

        def score(reward: Any, mdp: Any = mdp, demos: Any = demos) -> Any:
            return irlnx.log_likelihood(mdp, mdp.state_reward(reward), agent, demos)

        for dtype in DTYPES:
            with jax.enable_x64(dtype == np.float64):
                step = jax.jit(jax.value_and_grad(score))
                (ours,) = measure(functools.partial(step, jnp.asarray(reward, dtype)))
            yield compare(
                f"soft likelihood and gradient, {side * side:,} states",
                "imitation",
                ours,
                Timed(None, float(theirs["seconds"])),
                target,
                difference=agreement(ours.answer[1], visits.sum((0, 2)) - theirs["visits"]),
            )


def naive_q() -> Iterator[Row]:
    """`q_values` is called as a user would call it: not under `jit`, with its checks."""
    mdp = grid(32)
    for count, target in ((1, 2), (64, 10)):
        rewards = noise(count, mdp.n_states, 4)
        theirs = peer("quantecon", **for_peer(mdp), rewards=rewards, steps=STEPS)
        for dtype in DTYPES:
            with jax.enable_x64(dtype == np.float64):
                (ours,) = measure(
                    functools.partial(irlnx.q_values, mdp, jnp.asarray(rewards, dtype), NAIVE)
                )
            yield compare(
                f"naive hyperbolic Q, {count} x 1,024 states",
                "QuantEcon",
                ours,
                Timed(None, float(theirs["seconds"])),
                target,
                difference=agreement(ours.answer, theirs["q"]),
            )


def gradient() -> Iterator[Row]:
    """Both passes are under `jit`. The gradient is checked against forward mode."""
    mdp = grid(32)

    def total(reward: Any) -> Any:
        return irlnx.q_values(mdp, reward, NAIVE).sum()

    for count in (1, 64):
        for dtype in DTYPES:
            with jax.enable_x64(dtype == np.float64):
                reward = jnp.asarray(noise(count, mdp.n_states, 4), dtype)
                passes = jax.jit(jax.value_and_grad(total)), jax.jit(total)
                both, forward = measure(*(functools.partial(f, reward) for f in passes))
                slope = jax.jvp(total, (reward,), (reward,))[1]
                difference = agreement(jnp.sum(both.answer[1] * reward), slope)
            work = f"its value and gradient, {count} x 1,024 states"
            yield compare(
                work, "forward pass", both, forward, 6, faster=False, difference=difference
            )
