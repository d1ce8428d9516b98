"""The planning kernels against imitation and QuantEcon, and gradients against forward passes."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import irlnx
from benchmarks.harness import Timed, agreement, compare, measure, peer
from benchmarks.report import Row
from benchmarks.worlds import STEPS, WORLDS, for_peer, grid, noise, wandering, with_hub
from irlnx import Agent, discounts

DTYPES = (np.float32, np.float64)
NAIVE = Agent(discounts.Hyperbolic(k=1.0).truncated(STEPS), stance="naive")


def soft_likelihood() -> Iterator[Row]:
    """The gradient is the data's state visits less the model's, which imitation computes."""
    agent = Agent(discounts.Exponential(1.0), backup="soft")
    for side, target in ((32, 150), (64, 600)):
        mdp, reward = grid(side, STEPS), noise(side * side)
        theirs = peer("imitation", **for_peer(mdp), reward=reward, steps=STEPS)
        with jax.enable_x64(True):
            visits = np.asarray(irlnx.occupancy(mdp, np.full((side * side, 4), 0.25)))
        demos = irlnx.Demonstrations.from_counts(visits, mdp)
        gradient = visits.sum((0, 2)) - theirs["visits"] if theirs else None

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
                Timed(None, theirs.get("seconds")),
                target,
                difference=agreement(ours.answer[1], gradient),
            )


def naive_q() -> Iterator[Row]:
    """`q_values` is called as a user would call it: not under `jit`, with its checks."""
    mdp = grid(32)
    for count, target in ((1, 2), (64, 20)):
        rewards = noise(count, mdp.n_states, 4)
        question = for_peer(mdp) | {"rewards": rewards, "steps": STEPS}
        theirs = {"QuantEcon": peer("quantecon", **question)}
        if count > 1:
            theirs["mdpax"] = peer("mdpax", **question)
        for dtype in DTYPES:
            with jax.enable_x64(dtype == np.float64):
                (ours,) = measure(
                    functools.partial(irlnx.q_values, mdp, jnp.asarray(rewards, dtype), NAIVE)
                )
            for name, other in theirs.items():
                yield compare(
                    f"naive hyperbolic Q, {count} x 1,024 states",
                    name,
                    ours,
                    Timed(None, other.get("seconds")),
                    target,
                    difference=agreement(ours.answer, other.get("q")),
                )


def gradient() -> Iterator[Row]:
    """Both passes are under `jit`. The gradient is checked against forward mode."""
    for world, side, count in itertools.product(WORLDS, (32, 100), (1, 64)):
        total = functools.partial(total_q, mdp := WORLDS[world](side))
        reward = jnp.asarray(noise(count, mdp.n_states, 4), jnp.float32)
        passes = jax.jit(jax.value_and_grad(total)), jax.jit(total)
        both, forward = measure(*(functools.partial(f, reward) for f in passes))
        slope = jax.jvp(total, (reward,), (reward,))[1]
        difference = agreement(jnp.sum(both.answer[1] * reward), slope)
        work = f"naive Q and gradient, {count} x {mdp.n_states:,} states, {world}"
        yield compare(work, "forward pass", both, forward, 4, faster=False, difference=difference)


def total_q(mdp: irlnx.MDP, reward: Any) -> Any:
    """A number that depends on every Q of the naive agent."""
    return jnp.where(mdp.available, irlnx.q_values(mdp, reward, NAIVE), 0).sum()


def vmapped() -> Iterator[Row]:
    """The likelihood of 64 rewards in 1,024 states, with the whole of each side under `jit`."""
    agent = Agent(discounts.QuasiHyperbolic(0.7, 0.95), backup="soft")
    reward = jnp.asarray(noise(64, 1024, 4), jnp.float32)
    for world, build in WORLDS.items():
        mdp = build(32, STEPS)
        score = functools.partial(irlnx.log_likelihood, mdp, agent=agent, demos=wandering(mdp))
        pairs = {
            "vmap(f)": (score, score),
            "vmap(jit(f))": (jax.jit(score), score),
            "vmap(grad(f))": (jax.grad(score), jax.grad(lambda x, f=score: f(x).sum())),
        }
        for name, (one, batched) in pairs.items():
            calls = (functools.partial(jax.jit(f), reward) for f in (jax.vmap(one), batched))
            ours, other = measure(*calls)
            yield compare(
                f"{name} over 64 rewards, {world}",
                "leading axis",
                ours,
                other,
                1.3,
                faster=False,
                difference=agreement(ours.answer, other.answer),
            )


def skewed() -> Iterator[Row]:
    """10,000 states. The grid's time is scaled to the same number of transitions."""
    plain, odd = grid(100), with_hub(grid(100))
    for count in (1, 64):
        reward = jnp.asarray(noise(count, plain.n_states, 4), jnp.float32)
        ours, even = measure(
            *(functools.partial(irlnx.q_values, x, reward, NAIVE) for x in (odd, plain))
        )
        even.seconds *= odd.matrix.nnz / plain.matrix.nnz
        value = np.zeros(odd.n_states)
        for t in range(STEPS, -1, -1):
            q = np.asarray(reward[0]) + (1 + t) / (2 + t) * (odd.matrix @ value).reshape(-1, 4)
            value = q.max(1)
        work, difference = (
            f"Q with a hub and a wide row, {count} x 10,000 states",
            agreement(ours.answer[0], q),
        )
        yield compare(
            work, "grid, per transition", ours, even, 3, faster=False, difference=difference
        )


def dense() -> Iterator[Row]:
    """The products alone are [4000, 1000] by [1000, 64], each feeding the next."""
    p = np.random.default_rng(0).dirichlet(np.ones(1000), (1000, 4))
    mdp, reward = irlnx.MDP.from_dense(p), jnp.asarray(noise(64, 1000, 4), jnp.float32)

    @jax.jit
    def products(matrix: Any, first: Any) -> Any:
        def step(_: Any, x: Any) -> Any:
            return jnp.matmul(matrix, x[:1000], precision=jax.lax.Precision.HIGHEST)

        return jax.lax.fori_loop(0, STEPS, step, first)

    matrix = jnp.asarray(p.reshape(-1, 1000), jnp.float32)
    ours, alone = measure(
        functools.partial(irlnx.q_values, mdp, reward, NAIVE),
        functools.partial(products, matrix, reward.reshape(64, -1).T),
    )
    yield compare(
        "Q, dense world, 64 x 1,000 states", "its products", ours, alone, 1.5, faster=False
    )
