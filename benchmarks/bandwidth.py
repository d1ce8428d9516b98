"""Each kernel's traffic against the device's copy bandwidth.

A kernel's traffic is the least that its steps must read and write: the values in and out, the
reward, the transitions, and the counts that it scores. A gradient moves as much again. Caches
let a kernel pass the bandwidth.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import irlnx
from benchmarks.harness import measure
from benchmarks.kernels import NAIVE
from benchmarks.report import Row
from benchmarks.worlds import STEPS, WORLDS, wandering
from irlnx import Agent, aggregators, discounts, memory

_STREAM = 2**26
_BIASED = Agent(discounts.QuasiHyperbolic(0.7, 0.95), backup="soft")

_HOST_BYTES = 2200
"""About what building a world takes for each state."""


class Kernel(NamedTuple):
    """An agent, and how many numbers each state carries from step to step.

    Without a `horizon` its Q is timed, and with one its likelihood, perhaps with the `gradient`.
    """

    agent: Agent
    carried: int
    horizon: int | None = STEPS
    gradient: bool = False


KERNELS = {
    "naive Q, max": Kernel(NAIVE, 1, None),
    "naive Q, soft": Kernel(NAIVE.replace(backup="soft"), 1, None),
    "quasi-hyperbolic likelihood": Kernel(_BIASED, 1),
    "quasi-hyperbolic gradient": Kernel(_BIASED, 1, gradient=True),
    "hyperbolic likelihood": Kernel(Agent(discounts.Hyperbolic(1.0), backup="soft"), 23),
    "variance likelihood": Kernel(Agent(aggregators.Variance()), 3),
}


@functools.cache
def copy_rate() -> float:
    """The GB read and written each second by x = 0.5 x + y, in place, on arrays of 268 MB."""
    triad = jax.jit(lambda x, y: jax.lax.fori_loop(0, 20, lambda _, x: 0.5 * x + y, x))
    (stream,) = measure(functools.partial(triad, jnp.ones(_STREAM), jnp.ones(_STREAM)), budget=1)
    return 20 * 3 * 4 * _STREAM / stream.seconds / 1e9


def traffic(name: str, world: str, side: int, count: int) -> Row:
    """One kernel on `count` rewards. Its memory is what its program holds on the device."""
    agent, carried, horizon, gradient = KERNELS[name]
    memory.require(_HOST_BYTES * side**2, "Building the world", "Use a larger host.", host=True)
    mdp = WORLDS[world](side, horizon)
    reward = jax.random.normal(jax.random.key(0), (count, *mdp.available.shape), jnp.float32)
    counts = jnp.asarray(wandering(mdp).counts(horizon), jnp.float32) if horizon else None

    def solve(mdp: irlnx.MDP, reward: Any, counts: Any) -> Any:
        if counts is None:
            return irlnx.q_values(mdp, reward, agent)
        demos = irlnx.Demonstrations.from_counts(counts, mdp)
        return irlnx.log_likelihood(mdp, reward, agent, demos).sum()

    # As arguments, or the world would be compiled in.
    arguments = jax.device_put((mdp, reward, counts))
    jitted = jax.jit(jax.grad(solve, 1) if gradient else solve)
    (ours,) = measure(functools.partial(jitted, *arguments), budget=0.5)
    if jnp.isnan(ours.answer).any():
        raise AssertionError(f"{name} gave NaN.")
    held = jitted.lower(*arguments).compile().memory_analysis()
    fixed = mdp.matrix.nnz * (1 + (world != "grid")) + bool(horizon) * mdp.available.size
    moved = 4 * STEPS * (1 + gradient) * (reward.size + 2 * carried * count * mdp.n_states + fixed)
    return Row(
        f"{name}, {count:,} x {mdp.n_states:,} states, {world}: {ours.seconds * 1e3:,.1f} ms",
        "copy bandwidth",
        "float32",
        moved / ours.seconds / 1e9,
        copy_rate(),
        None,
        faster=False,
        compile_seconds=ours.compile_seconds,
        unit="GB/s",
        device_gb=sum(getattr(held, f"{x}_size_in_bytes") for x in ("argument", "output", "temp"))
        / 1e9,
    )


def bandwidth() -> Iterator[Row]:
    """16 rewards in 10,000 states."""
    for name in KERNELS:
        for world in ("grid", "maze"):
            yield traffic(name, world, 100, 16)
