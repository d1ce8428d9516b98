"""Each kernel's traffic against the memory's bandwidth.

A kernel's traffic is the least that its steps must read and write: the values in and out, the
reward, the transitions, and any Q that it returns. Caches let it pass the bandwidth.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import irlnx
from benchmarks.harness import Row, measure
from benchmarks.kernels import NAIVE
from benchmarks.worlds import STEPS, grid, noise, shuffled
from irlnx import Agent, aggregators, discounts

_STREAM = 2**26


def bandwidth() -> Iterator[Row]:
    """The bandwidth is that of x = 0.5 x + y, in place, on arrays of 268 MB."""
    triad = jax.jit(lambda x, y: jax.lax.fori_loop(0, 20, lambda _, x: 0.5 * x + y, x))
    (stream,) = measure(functools.partial(triad, jnp.ones(_STREAM), jnp.ones(_STREAM)))
    rate = 20 * 3 * 4 * _STREAM / stream.seconds / 1e9
    plain, timed = grid(100), grid(100, STEPS)
    biased = discounts.QuasiHyperbolic(0.7, 0.95)
    # For each: the world, the agent, and the numbers that each state carries from step to step.
    cases = {
        "max backup, diagonals": (plain, NAIVE, 1),
        "max backup, gathers": (shuffled(plain), NAIVE, 1),
        "soft backup": (plain, NAIVE.replace(backup="soft"), 1),
        "sophisticated, quasi-hyperbolic": (timed, Agent(biased), 2),
        "sophisticated, sum of exponentials": (timed, Agent(discounts.Hyperbolic(1.0)), 23),
        "statistic, variance": (timed, Agent(aggregators.Variance()), 3),
    }
    reward = jnp.asarray(noise(16, plain.n_states, 4), jnp.float32)
    for name, (mdp, agent, carried) in cases.items():
        (ours,) = measure(functools.partial(irlnx.q_values, mdp, reward, agent), budget=1.0)
        step = reward.size * (1 + 2 * carried / 4) + mdp.matrix.nnz * (1 + ("gathers" in name))
        moved = 4 * (STEPS * step + ours.answer.size) / ours.seconds / 1e9
        yield Row(
            f"{name}, 16 x 10,000 states",
            "bandwidth",
            "float32",
            moved,
            rate,
            None,
            False,
            unit="GB/s",
        )
