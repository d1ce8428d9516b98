"""Predictions and welfare: under vmap in every kind of world, and from samples as from a table."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import irlnx
from irlnx import Agent, InputError, SampledWorld, prediction, risk, welfare
from irlnx import aggregators as G
from irlnx import discounts as D
from tests.fitting.test_sampled import HIDDEN, LOG, REWARD, SOFT, both, looked_up

LOOP = irlnx.MDP.from_dense(np.random.default_rng(0).dirichlet(np.ones(7), (7, 3)))
SHORT = HIDDEN.with_horizon(3)
TRIALS = pd.DataFrame({"x": [12, 20, 30], "t": [1.5, 7, 30], "waits": [0, 1, 1]})
DATED = irlnx.read_choices(TRIALS, amounts=[10, "x"], delays=[0, "t"], choice="waits")
BY_TRANSITION = np.random.default_rng(1).normal(size=len(HIDDEN.transitions))

CASES = {
    "no end": (LOOP, lambda x: Agent(D.Exponential(x), backup="soft", lapse=x / 9), "first", True),
    "a goal": (HIDDEN, lambda x: Agent(D.QuasiHyperbolic(0.7, x), "naive"), "long_run", True),
    "hyperbolic": (HIDDEN, lambda x: Agent(D.Hyperbolic(x), backup="soft"), "long_run", False),
    "risk": (SHORT, lambda x: Agent(D.Exponential(x), risk=risk.Entropic(x)), "first", False),
    "belief": (
        LOOP,
        lambda x: Agent(D.QuasiHyperbolic(0.6, x), backup="boltzmann", belief={"present_bias": x}),
        "long_run",
        False,
    ),
    "resolute": (SHORT, lambda x: Agent(D.ConstantSensitivity(1, x), "resolute"), "long_run", True),
    "sum": (LOOP, lambda x: Agent(G.Sum(x)), "first", True),
    "statistic": (SHORT, lambda x: Agent(G.Max(x), backup="boltzmann"), "first", False),
    "exact": (SHORT, lambda x: Agent(G.Min(x), "naive", expectation="exact"), "first", False),
    "dated": (DATED.mdp, lambda x: Agent(D.Hyperbolic(x), beta=x), "first", True),
}


def assert_same(found, expected, atol=1e-7):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=atol), found, expected)


def derived(world, bound, demos, reward, agent, preferences, surplus):
    by = welfare.judge(agent, preferences)
    found = {
        "states": prediction.by_state(world, reward, agent, 4),
        "decisions": prediction.by_decision(world, reward, agent, demos),
        "welfare": welfare.welfare(world, reward, agent, by, surplus),
    }
    if agent.discount._as_discount() is not None:
        found["commitment"] = welfare.commitment((world, bound), reward, agent, by, surplus)
    return found


def assert_vmap_agrees(function):
    batch = jax.vmap(function)(np.array([0.6, 0.8]))
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(batch))
    assert_same(jax.tree.map(lambda x: x[1], batch), function(0.8))


@pytest.mark.parametrize("case", CASES)
def test_vmap_gives_what_one_call_gives_in_a_table(case, x64):
    world, agent_at, *options = CASES[case]
    bound = welfare.without(world, world.actions[:1].tolist())
    uniform = Agent(D.Bounded(0))
    demos = irlnx.simulate(0, world, np.zeros(world.available.shape), uniform, 5, steps=3)

    def at(x):
        reward = x * (DATED.features[..., 0] if case == "dated" else REWARD)
        if case == "risk":
            reward = world.transition_reward(x * BY_TRANSITION)
        return derived(world, bound, demos, reward, agent_at(x), *options)

    assert_vmap_agrees(at)


def test_a_solve_that_fails_under_vmap_gives_nan(x64):
    demos = irlnx.Demonstrations.from_episodes([[(0, 0)]], LOOP)
    bound = welfare.without(LOOP, [0])
    found = jax.vmap(
        lambda x: derived(LOOP, bound, demos, REWARD, Agent(D.Exponential(x)), "first", False)
    )(np.array([0.5, 1.0]))
    for x in jax.tree.leaves(found):
        assert np.isfinite(x[0]).all()
        assert np.isnan(x[1]).all()


@pytest.mark.parametrize(
    ("horizon", "agent_at", "preferences", "surplus"),
    [
        (5, lambda x: Agent(D.Hyperbolic(x), backup="boltzmann", lapse=0.1), "first", True),
        (5, lambda x: Agent(D.Hyperbolic(x), "resolute"), "long_run", False),
        (None, lambda x: Agent(D.QuasiHyperbolic(0.6, x), backup="soft"), "long_run", True),
        (5, lambda x: Agent(G.Max(x), backup="boltzmann"), D.Exponential(0.9), False),
    ],
    ids=["sophisticated", "resolute", "endless", "aggregator"],
)
def test_a_one_hot_basis_agrees_with_the_table(horizon, agent_at, preferences, surplus, x64):
    table, world = both(LOG, horizon)
    bounds = [welfare.without(x, [1]) for x in (table.mdp, world)]
    reward = looked_up(REWARD)(world.observations)

    def at(x):
        return derived(world, bounds[1], world.demos, x * reward, agent_at(x), preferences, surplus)

    assert_vmap_agrees(at)
    found, agent = at(0.8), agent_at(0.8)
    expected = derived(table.mdp, bounds[0], table.demos, 0.8 * REWARD, agent, preferences, surplus)
    del found["states"], expected["states"]
    assert_same(found, expected)
    rows = prediction.state_table(bounds[1], prediction.by_state(bounds[1], reward, agent, None))
    whole = prediction.state_table(bounds[0], prediction.by_state(bounds[0], REWARD, agent, 5))
    keys = ["time", "state", "action"] if horizon else ["state", "action"]
    assert rows.columns.tolist() == [*keys, "q", "probability"]
    rows["state"] = world.observations[rows.state, 0].astype(int)
    merged = rows.merge(whole, on=keys, validate="one_to_one")
    assert len(merged) == len(rows) == 2 * len(LOG[keys[:-1]].drop_duplicates())
    assert_allclose(merged[["q_x", "probability_x"]], merged[["q_y", "probability_y"]], atol=1e-7)


@pytest.fixture(scope="module")
def smooth():
    noise = 0.05 * np.random.default_rng(0).random(len(LOG))
    log = LOG[["episode", "time", "action", "terminated"]].assign(x=LOG.state + noise)
    return SampledWorld.from_table(log, "x", basis="gaussian", basis_size=6), log


def test_on_gaussians_a_soft_agents_welfare_is_its_value(smooth, x64):
    world, log = smooth
    agent, reward = Agent(D.Exponential(0.8), beta=2.0, backup="soft"), looked_up(REWARD)
    q = irlnx.q_values(world, reward, agent)(log.x[log.time == 0].to_numpy()[:, None])
    expected = special.logsumexp(2 * q, 1).mean() / 2
    assert_allclose(welfare.welfare(world, reward, agent, agent, True), expected, rtol=1e-6)
    worlds = world, welfare.without(world, [0])
    pays, gains = welfare.commitment(worlds, reward, agent, agent, True)
    assert_allclose(pays, gains, rtol=1e-3)
    assert pays < 0


def test_a_fixed_gamma_of_one_looks_as_far_under_vmap(x64):
    world = both(LOG[LOG.groupby("episode").terminated.transform("any")])[1]

    def at(bias):
        agent = Agent(D.QuasiHyperbolic(bias, 1.0), backup="soft")
        by = welfare.judge(agent, "long_run")
        return welfare.welfare(world, looked_up(REWARD), agent, by, False)

    assert_vmap_agrees(at)


def test_a_sampled_table_has_the_coordinates(smooth):
    world, log = smooth
    table = prediction.state_table(world, {"reward": looked_up(REWARD)(world.observations)})
    assert table.columns.tolist() == ["state", "action", "x", "reward"]
    assert_allclose(table.x[::3], log.x)
    assert_allclose(table.reward, REWARD[table.x.astype(int), table.action])


def test_what_samples_cannot_give_is_refused(smooth):
    world, reward = smooth[0], looked_up(REWARD)
    best = Agent(G.Max())
    risky = Agent(D.Exponential(0.9), risk=risk.CVaR(0.5))
    for call, message in [
        (lambda: welfare.welfare(world, reward, best, best, False), "whole distribution"),
        (lambda: welfare.welfare(world, reward, SOFT, risky, False), "whole distribution"),
        (lambda: welfare.without(world, [(30, 0)]), "only everywhere"),
        (lambda: welfare.without(world, [0, 1, 2]), "every action"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
