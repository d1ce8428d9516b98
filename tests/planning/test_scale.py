"""Sums of exponentials, memory, and several devices and hosts."""

import json
import socket
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import spsolve

import irlnx
from irlnx import Agent, InputError, aggregators, envs
from irlnx import discounts as D
from irlnx.kernels.discounted.exponentials import TOLERANCES
from irlnx.planning.batching import Batch
from irlnx.planning.running import prepare
from irlnx.planning.solvers.discounted import DiscountSolver
from irlnx.planning.solvers.offsets import hyperbolic_terms
from tests.conftest import finished, python
from tests.small_worlds import grid, world

H = Agent(D.Hyperbolic(1.0))


@pytest.mark.parametrize("look", [100, 5000])
def test_the_exponentials_stay_within_their_bound_for_every_k(x64, look):
    k, t = np.array([0, 1e-9, 1e-3, 0.4, 7, 1e6]), np.arange(1, look + 1)[:, None]
    weight, decay = map(np.asarray, hyperbolic_terms(jax.numpy.asarray(k), look))
    d = np.sum(weight * np.exp(np.log1p(-np.minimum(decay, 1 - 1e-16)) * (t[..., None] - 1)), 1)
    assert np.abs(d * (1 + k * t) - 1).max() < 1.5 * TOLERANCES[8]


@pytest.mark.parametrize(("backup", "dtype"), [("max", np.float64), ("soft", np.float32)])
def test_the_exponentials_equal_the_exact_recursion(x64, backup, dtype):
    mdp, reward = world("endless")
    mdp, reward = mdp.with_horizon(300), reward.astype(dtype)
    assert prepare(mdp, reward, H)[0].offsets.count < 50

    def q(k, exact):
        discount = D.Hyperbolic(k).truncated(300) if exact else D.Hyperbolic(k)
        return irlnx.q_values(mdp, reward, Agent(discount, backup=backup))[:, mdp.available]

    fast, exact = (jax.jvp(lambda k, x=x: q(k, x), (0.3,), (1.0,)) for x in (False, True))
    for a, b in zip(fast, exact, strict=True):
        assert_allclose(a, b, atol=np.abs(b).max() * (1e-12 if dtype == np.float64 else 1e-5))


@pytest.mark.parametrize("stance", ["naive", "sophisticated"])
def test_geometric_discounts_go_by_layers(x64, stance):
    task = envs.random_acyclic(1, depth=8, width=30)
    assert task.mdp._dynamics.expectation.layers is not None
    for discount in (D.Exponential(0.8), D.QuasiHyperbolic(0.5, 0.9)):
        layered = irlnx.q_values(task.mdp, task.reward, Agent(discount, stance))
        swept = irlnx.q_values(task.mdp.with_horizon(8), task.reward, Agent(discount, stance))
        assert_allclose(layered, swept[0], atol=1e-12)


@pytest.mark.parametrize(
    "objective", [D.Hyperbolic([[0.5], [2.0]]), aggregators.Max([[0.5], [0.9]])]
)
def test_a_batch_in_pieces_equals_the_whole(x64, monkeypatch, objective):
    mdp, agent = grid(horizon=4).mdp, Agent(objective, backup="boltzmann")
    reward = np.random.default_rng(0).normal(size=(5, 81, 4))
    demos = irlnx.simulate(0, mdp, reward[0], H, 20)

    def answers():
        gradient = jax.grad(lambda r: (irlnx.log_likelihood(mdp, r, agent, demos) ** 2).sum())
        return irlnx.q_values(mdp, reward, agent), gradient(reward)

    whole = answers()
    monkeypatch.setenv("IRLNX_MEMORY_GB", "0.001")
    assert prepare(mdp, reward, agent)[0].chunk in (2, 4, 8)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-9), answers(), whole)


def test_vmap_becomes_a_batch_axis(x64, in_jax, monkeypatch):
    mdp, reward = world("acyclic")
    rewards, weights = (
        reward * np.array([1, -2])[:, None, None],
        np.array([[1, 0.5, 0.2], [1, 0.1, 0.9]]),
    )

    def q(reward, weights):
        return irlnx.q_values(mdp, reward, Agent(D.Vector(weights), beta=[1.0, 2.0], backup="soft"))

    # Values alone cannot tell the rule from JAX's own vmap, so the solver's batch is watched too.
    batches, solve = [], DiscountSolver.solve

    def watched(solver, reward, agent, observe):
        batches.append(Batch.of(reward, agent).shape)
        return solve(solver, reward, agent, observe)

    monkeypatch.setattr(DiscountSolver, "solve", watched)
    jax.clear_caches()
    nested = jax.vmap(jax.vmap(q, (None, 0)), (0, None))(rewards, weights)
    assert batches[-1] == (2, 2, 2)
    assert_allclose(nested, [[q(r, w) for w in weights] for r in rewards])


@pytest.mark.parametrize("slip", [0.0, 0.3])
@pytest.mark.usefixtures("in_jax")
def test_a_large_ring_in_float32_against_policy_evaluation(slip):
    step = sparse.csr_array(np.roll(np.eye(2000), 1, 1))
    moves = [(1 - slip) * step + slip * step.T, slip * step + (1 - slip) * step.T]
    mdp = irlnx.MDP.from_sparse(sparse.hstack(moves).reshape(4000, 2000))
    reward = np.random.default_rng(0).normal(size=(2000, 2)).astype(np.float32)
    q = np.asarray(irlnx.q_values(mdp, reward, Agent(D.Exponential(0.9999))))
    chosen = 2 * np.arange(2000) + q.argmax(1)
    gamma, paid = float(np.float32(0.9999)), reward.ravel()[chosen].astype(float)
    values = spsolve(sparse.eye_array(2000).tocsr() - gamma * mdp.matrix[chosen], paid)
    assert_allclose(q.max(1), values, rtol=2e-3)


def test_a_horizon_of_a_billion_is_refused_at_once():
    mdp, reward = world("endless")
    demos, mdp = (
        irlnx.simulate(0, mdp, reward, Agent(D.Bounded(1)), 5, steps=3),
        mdp.with_horizon(10**9),
    )
    uniform = mdp.available / mdp.available.sum(1, keepdims=True)
    for call in (
        lambda: irlnx.q_values(mdp, reward, H),
        lambda: irlnx.solve(mdp, reward, Agent(aggregators.Mean())),
        lambda: irlnx.log_likelihood(mdp, reward, H.replace(stance="resolute"), demos),
        lambda: irlnx.fit(mdp, demos, irlnx.rewards.Tabular(), H),
        lambda: irlnx.simulate(0, mdp, reward, H),
        lambda: irlnx.occupancy(mdp.with_horizon(10**12), uniform),
        lambda: irlnx.evaluate(mdp.with_horizon(10**12), reward, uniform, H.discount),
    ):
        with pytest.raises(InputError, match=r"would take about [\d,.]+ GB, and there are"):
            call()


def test_a_huge_state_id_is_only_a_label():
    rows = pd.DataFrame({"state": [3], "action": [0], "next_state": [10**12]})
    assert irlnx.MDP.from_table(rows, terminal=[10**12]).states.tolist() == [3, 10**12]
    with pytest.raises(InputError, match=r"1,000,000,000,000 states.*from_table"):
        irlnx.MDP.from_sparse(sparse.coo_array(([1.0], ([3], [10**12 - 1])), (10**12, 10**12)))


@pytest.mark.skipif(sys.platform != "linux", reason="it sets a limit that only Linux enforces")
def test_a_memory_cap_is_respected():
    script = """
import resource; resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9,) * 2)
import irlnx
task = irlnx.envs.gridworld(["." * 30] * 30, horizon=10**6)
try: irlnx.q_values(task.mdp, task.reward, irlnx.Agent(irlnx.discounts.Exponential(0.9)))
except irlnx.InputError as error: print(error)
"""
    assert "there are 3 GB. Shorten the horizon" in finished(
        python("-c", script, JAX_PLATFORMS="cpu")
    )


SWEEP = """
sweep = { episodes = [100], seeds = 11, measures = [] }
worlds.w = { name = "random_acyclic", depth = 2, width = 3 }
true_agents.h = { discount = { name = "hyperbolic", k = 1 }, backup = "soft" }
assumed_agents.h = { discount = { name = "hyperbolic", k = 1 }, backup = "soft" }
"""
HOST = """
import sys, jax
config, out, *place = sys.argv[1:]
if place:
    jax.distributed.initialize(place[0], 2, int(place[1]), coordinator_bind_address=place[0])
import irlnx
table = irlnx.experiments.run(config, out)
print(table.assign(devices=jax.device_count()).to_json(double_precision=15))
"""


def test_devices_and_hosts_give_one_devices_answers(tmp_path):
    """Eleven cells divide evenly over neither four devices nor two processes."""
    pytest.importorskip("pydantic")
    (config := tmp_path / "sweep.toml").write_text(SWEEP)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    cpu = {"JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1"}
    processes = [
        python("-c", HOST, config, tmp_path / "four", JAX_NUM_CPU_DEVICES="4", **cpu),
        *(python("-c", HOST, config, tmp_path / "two", address, i, **cpu) for i in range(2)),
    ]
    try:
        alone = irlnx.experiments.run(config, tmp_path / "one")
        tables = [pd.DataFrame(json.loads(finished(x).splitlines()[-1])) for x in processes]
    finally:
        for process in processes:
            process.kill()
    assert [table.devices.iloc[0] for table in tables] == [4, 2, 2]
    for table in (*tables, pd.read_csv(tmp_path / "two" / "cells.csv")):
        columns = ["fit_w0", "fit_w1", "log_likelihood", "held_out"]
        assert_allclose(table[columns], alone[columns], atol=1e-7)
