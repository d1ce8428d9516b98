"""The forms that accelerators use, which hold no scatter, against those of a CPU."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import irlnx
from irlnx import Agent, aggregators, envs
from irlnx import discounts as D
from irlnx.kernels.operators.gathers import Gather
from irlnx.pytree import cast
from tests.planning.test_oracle import probe
from tests.small_worlds import skewed, world

pytestmark = pytest.mark.usefixtures("x64")

CASES = {
    "layers": lambda k: (
        envs.random_acyclic(depth=5, width=20).mdp,
        Agent(D.Hyperbolic(k), backup="soft"),
    ),
    "listed statistic": lambda k: (
        skewed(70)[0],
        Agent(aggregators.Max(k) - aggregators.Variance(), backup="boltzmann"),
    ),
    "statistic in slots": lambda k: (
        envs.random_cyclic(states=70, actions=2, horizon=3).mdp,
        Agent(aggregators.Max(k) - aggregators.Mean(), backup="boltzmann"),
    ),
    "extreme": lambda k: (
        world("horizon")[0],
        Agent(aggregators.Max(k), backup="boltzmann", expectation="exact"),
    ),
}


def widest_scatter(function, *arguments):
    """The most places that one scatter writes to. With one place it is a plain update."""
    text = jax.jit(function).lower(*arguments).as_text()
    pattern = r'"stablehlo.scatter".*?\n\s*\}\).*?: \(tensor<[^>]*>, tensor<((?:\d+x)*)'
    shapes = re.findall(pattern, text, re.DOTALL)
    return max((math.prod(map(int, x.split("x")[:-2])) for x in shapes), default=0)


@pytest.mark.parametrize("name", CASES)
def test_no_gradient_scatters_on_an_accelerator(name, in_jax, monkeypatch):
    def measured():
        mdp = CASES[name](0.8)[0]
        reward = np.random.default_rng(0).normal(size=(2, *mdp.available.shape))
        gradient = jax.grad(lambda r, k: probe(irlnx.q_values(mdp, r, CASES[name](k)[1])), (0, 1))

        def both(reward):
            return jax.jvp(gradient, (reward, 0.8), (jnp.cos(reward), 1.0))

        return widest_scatter(both, reward), jax.tree.leaves(jax.jit(both)(reward))

    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    scattered, expected = measured()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    gathered, found = measured()
    assert gathered <= 1 < scattered
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, atol=1e-10, equal_nan=False)


def test_layers_on_an_accelerator_fit_in_batches_and_invert(monkeypatch):
    def measured():
        task, agent = envs.random_acyclic(depth=4, width=20), Agent(D.Hyperbolic(1.0), "naive")
        solver = irlnx.planning.select.acyclic_solver(task.mdp, agent, np.dtype(float))
        rewards = np.array([task.reward, -task.reward])

        def inverted(q):
            return irlnx.ambiguity.invert(task.mdp, jax.nn.softmax(q), agent)

        solved = jax.vmap(lambda r: solver.solve(r, agent, lambda now: now.q.table)[0][0])
        return [jax.grad(lambda r, f=f: probe(f(r)))(rewards) for f in (solved, inverted)]

    expected = measured()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_allclose(measured(), expected, atol=1e-12, equal_nan=False)


def test_a_small_aggregator_fit_on_an_accelerator(monkeypatch):
    """With one step and a sure outcome, the mean is the reward, and the fit is a plain logit."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    mdp = irlnx.MDP.from_dense(np.broadcast_to([0.0, 1.0], (2, 2, 2)), terminal=[1])
    demos = irlnx.Demonstrations.from_episodes([[(0, 0)]] * 10 + [[(0, 1)]] * 30, mdp)
    model = irlnx.rewards.Linear(np.array([[[0.0], [1.0]]] * 2), ["w"])
    result = irlnx.fit(mdp, demos, model, Agent(aggregators.Mean(), backup="boltzmann"))
    assert_allclose([result.params["w"], result.stderr["w"]], [np.log(3), (1 / 10 + 1 / 30) ** 0.5])


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40))
def test_a_gather_and_its_sums_keep_infinities(index):
    gather, x = cast(Gather.of(np.array(index), 4), float), np.array([-np.inf, 1, np.inf, 2])
    assert_array_equal(gather.rows(jnp.asarray(x)), x[index])
    assert_array_equal(gather.sums(jnp.asarray(x[index])), np.bincount(index, x[index], 4))
