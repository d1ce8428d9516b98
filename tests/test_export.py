"""The kernels and their gradients lower for GPUs and TPUs, with every product at full precision."""

import jax
import numpy as np
import pytest

import irlnx
from irlnx import Agent, aggregators, envs
from irlnx import discounts as D
from tests.worlds import grid, skewed, world

CASES = {
    "banded": lambda: (grid(horizon=3).mdp, Agent(D.Hyperbolic(1.0), "naive")),
    "ragged": lambda: (skewed()[0], Agent(D.Hyperbolic(1.0), "resolute", backup="soft")),
    "layers": lambda: (envs.random_acyclic(width=30).mdp, Agent(D.Hyperbolic(1.0))),
    "newton": lambda: (world("endless")[0], Agent(D.QuasiHyperbolic(0.5, 0.9))),
    "krylov": lambda: (grid(24).mdp, Agent(D.Exponential(0.9))),
    "statistic": lambda: (world("ending")[0], Agent(aggregators.Variance())),
    "extreme": lambda: (world("horizon")[0], Agent(aggregators.Max(0.9), expectation="exact")),
    "histories": lambda: (world("acyclic")[0], Agent(aggregators.Mean(), expectation="exact")),
}


@pytest.mark.parametrize("name", CASES)
def test_export(name):
    mdp, agent = CASES[name]()
    gradient = jax.jit(jax.grad(lambda reward: (irlnx.policy(mdp, reward, agent) ** 2).sum()))
    for platform in ("cuda", "tpu"):
        exported = jax.export.export(gradient, platforms=[platform])
        text = exported(np.zeros(mdp.available.shape, np.float32)).mlir_module()
        products = [line for line in text.splitlines() if "stablehlo.dot" in line]
        assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []
