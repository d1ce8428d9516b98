"""Resolute and cyclic shaping, sets that are never formed, and the choice of what to observe."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg

import irlnx
from irlnx import MDP, Agent, InputError, ambiguity, envs, rewards, risk
from irlnx import discounts as D
from irlnx.ambiguity import identified
from tests.small_worlds import BACKUPS, STANCES, world

H = D.Hyperbolic(1.0)
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def _x64():
    with jax.enable_x64(True):
        yield


def dense(mdp):
    return mdp.matrix.toarray().reshape(*mdp.available.shape, -1)


def by_the_theorem(mdp, d):
    """The (delta, Phi) with d(t) delta(s, a) = Phi(s, t) - E[Phi(S', t + 1)] where reachable."""
    p, times, here = dense(mdp), mdp.horizon or mdp.depth, mdp.initial > 0
    rows = []
    for t in range(times):
        for s, a in np.argwhere(here[:, None] & mdp.available):
            delta, phi = np.zeros(mdp.available.shape), np.zeros((times + 1, mdp.n_states))
            delta[s, a], phi[t, s], phi[t + 1] = d(t), -1, p[s, a] * ~mdp.terminal
            rows.append(np.r_[delta[mdp.available], phi[:-1].ravel()])
        here = p[here].any((0, 1))
    found = linalg.null_space(np.array(rows))[: mdp.available.sum()]
    vectors, values, _ = np.linalg.svd(found, full_matrices=False)
    return vectors[:, values > 1e-9]


@given(st.integers(0, 1000), st.sampled_from(BACKUPS), st.booleans(), st.sampled_from([None, 2]))
def test_a_resolute_agents_set_is_the_theorems(seed, backup, rescale, horizon):
    task = envs.random_acyclic(seed, depth=4, width=2, actions=2, anywhere=False)
    mdp, agent = task.mdp.with_horizon(horizon), Agent(H, "resolute", 2.0, backup, rescale)
    basis, expected = (
        ambiguity.null_space(mdp, task.reward, agent),
        by_the_theorem(mdp, lambda t: 1 / (1 + t)),
    )
    flat = basis[:, mdp.available]
    assert not basis.local
    assert_allclose(flat.T @ flat, expected @ expected.T, atol=1e-8)
    twin = task.reward + 30 * basis.sum(0)
    relation = ambiguity.shaping_between(mdp, task.reward, twin, agent)
    assert (
        relation.equivalent and not ambiguity.shaping_between(mdp, twin, 2 * twin, agent).equivalent
    )
    reached = np.asarray(irlnx.occupancy(mdp, np.full(twin.shape, 0.5))).any(0)
    shaped = ambiguity.shape(mdp, task.reward, agent, relation.potential)
    assert_allclose(shaped[reached], twin[reached], atol=1e-9)
    assert_allclose(*ambiguity.canonical(mdp, np.stack([task.reward, twin]), agent), atol=1e-9)


def test_a_potential_with_no_reward_is_not_a_number_under_jit():
    task, agent = envs.delay(), Agent(H, "resolute")
    shaped = jax.jit(lambda x: ambiguity.shape(task.mdp, task.reward, agent, x))
    assert np.isnan(shaped(np.arange(task.mdp.n_states) ** 2.0)).any()
    assert_allclose(shaped(np.zeros(task.mdp.n_states)), task.reward * task.mdp.available)


@pytest.mark.parametrize(
    ("time", "agent"),
    [
        ("endless", Agent(D.Exponential(0.999))),
        ("endless", Agent(D.QuasiHyperbolic(0.6, 0.9), "naive", backup="soft")),
        ("endless", Agent(D.QuasiHyperbolic(0.6, 0.9), backup="boltzmann")),
        ("endless", Agent(H.truncated(8), "naive")),
        ("ending", Agent(H)),
        ("ending", Agent(D.Exponential(1.0), backup="soft")),
        ("endless", Agent(D.QuasiHyperbolic(0.6, 0.9), "naive", risk=risk.Entropic(0.5))),
        ("acyclic", Agent(H, backup="soft", risk=risk.CVaR(0.7))),
    ],
)
def test_shaping_and_inversion_on_cycles_and_under_risk(time, agent):
    mdp, reward = world(time)
    potentials = RNG.normal(size=(2, mdp.n_states)) * ~mdp.terminal
    twins = ambiguity.shape(mdp, reward, agent, potentials)
    expected = irlnx.q_values(mdp, reward, agent) - potentials[..., None]
    assert_allclose(irlnx.q_values(mdp, twins, agent), expected, atol=1e-7)
    inverse = ambiguity.invert(mdp, irlnx.policy(mdp, reward, agent), agent)
    assert_allclose(ambiguity.canonical(mdp, twins[0], agent), inverse, atol=1e-7)


def test_shaping_on_cycles_is_classical_if_exponential_and_can_be_differentiated():
    mdp, reward = world("endless")
    potential = RNG.normal(size=mdp.n_states)
    shaped = ambiguity.shape(mdp, reward, Agent(D.Exponential(0.9)), potential)
    assert_allclose(shaped, ambiguity.shape_classically(mdp, reward, 0.9, potential), atol=1e-10)

    def size(bias):
        agent = Agent(D.QuasiHyperbolic(bias, 0.9), backup="soft")
        return (ambiguity.shape(mdp, reward, agent, potential) ** 2).sum()

    both = jax.jit(jax.value_and_grad(size))
    assert_allclose(both(0.6)[1], (both(0.6 + 1e-6)[0] - both(0.6 - 1e-6)[0]) / 2e-6, 1e-6)


def test_under_risk_the_null_space_is_local_and_prospects_have_no_shaping():
    mdp, reward = world("acyclic")
    agent = Agent(H, backup="soft", risk=risk.Prospect(0.9, 2.0))
    basis = ambiguity.null_space(mdp, reward, agent)
    moved = [
        ambiguity.shaping_distance(mdp, reward, reward + h * basis.sum(0), agent)
        for h in (1e-6, 1e-5)
    ]
    assert basis.local and moved[1] / moved[0] == pytest.approx(100, rel=0.05)
    with pytest.raises(InputError, match=r"Prospect.*null_space"):
        ambiguity.shape(mdp, reward, agent, np.ones(mdp.n_states))
    paid = mdp.transition_reward(RNG.normal(size=len(mdp._pair)))
    with pytest.raises(InputError, match="tells this reward from its expectation"):
        ambiguity.null_space(mdp, paid, agent)
    consistent = agent.replace(discount=D.Exponential(0.9), backup="max")
    losses = ambiguity.regret(mdp, paid, RNG.normal(size=(5, *reward.shape)), consistent)
    assert (losses > 0).all() and ambiguity.regret(mdp, paid, paid, consistent) == 0


@pytest.mark.parametrize(
    ("stance", "time"), list(itertools.product([*STANCES, "exponential"], ["acyclic", "endless"]))
)
def test_a_set_that_is_never_formed_is_the_null_space(monkeypatch, stance, time):
    mdp, reward = world(time)
    if stance == "resolute" and time == "acyclic":
        mdp = envs.random_acyclic(0, depth=4, width=2, skip=0, anywhere=False).mdp
    discount = D.Exponential(0.8) if stance == "exponential" else D.QuasiHyperbolic(0.5, 0.8)
    agent = Agent(discount, stance.replace("exponential", "naive"), backup="soft")
    others = RNG.normal(size=(2, *reward.shape))
    basis = ambiguity.null_space(mdp, reward, agent, steps=3)
    moves = np.einsum("bsa,nsa,ntu->btu", others - reward, basis, basis)
    monkeypatch.setattr(identified, "MOST_ENTRIES", 0)
    found = ambiguity.identified_set(mdp, reward, agent, steps=3)
    assert_allclose(found.project(others), reward * mdp.available + moves, atol=1e-4)
    gaps = (others - reward - moves)[:, mdp.available]
    assert_allclose(found.distance(others), np.sqrt(np.mean(gaps**2, 1)), rtol=1e-5)
    assert ("basis" in vars(found._set), found.local) == (False, basis.local)
    assert found.dimension == len(basis)


@pytest.mark.parametrize("case", ["two discounts", "an exogenous bit", "two worlds"])
def test_two_agents_one_reward(case):
    """Cao, Cohen and Szpruch (2021), and Rolland et al. (2022)."""
    one, other = RNG.dirichlet(np.ones(6), (2, 6, 3))
    if case == "an exogenous bit":
        bit, rest = RNG.dirichlet(np.ones(2), 2), RNG.dirichlet(np.ones(3), (2, 3, 3))
        one = np.einsum("bc,bsat->bsact", bit, rest).reshape(6, 3, 6)
    other = other if case == "two worlds" else one
    blocks = [np.c_[np.eye(6) - 0.9 * one[:, a], 0.6 * other[:, a] - np.eye(6)] for a in range(3)]
    agents = [Agent(D.Exponential(gamma), backup="soft") for gamma in (0.9, 0.6)]
    basis = ambiguity.null_space(
        [MDP.from_dense(one), MDP.from_dense(other)], RNG.normal(size=(6, 3)), agents
    )
    assert len(basis) == 12 - np.linalg.matrix_rank(np.vstack(blocks)) == 1 + ("bit" in case)


def test_designs_are_ranked_by_the_ambiguity_that_they_remove():
    task, agent = envs.random_cyclic(0, states=5), Agent(D.Exponential(0.9), backup="soft")
    other, hasty = envs.random_cyclic(1, states=5).mdp, agent.replace(discount=D.Exponential(0.5))
    candidates = {
        "noisier": agent.replace(beta=0.5),
        "hasty": hasty,
        "elsewhere": other,
        "short": 2,
    }
    table = ambiguity.rank_designs(
        task.mdp, rewards.Tabular(), {"reward": task.reward}, agent, candidates, steps=10
    )
    pairs = {
        "noisier": (task.mdp, agent),
        "hasty": (task.mdp, hasty),
        "elsewhere": (other, agent),
        "short": (task.mdp.with_horizon(2), agent),
    }
    for name, (mdp, who) in pairs.items():
        left = len(ambiguity.null_space([task.mdp, mdp], task.reward, [agent, who]))
        assert table.loc[name].tolist() == [left, 5 - left]
    assert table.removed.tolist() == [4, 4, 4, 0, 0]


def test_the_design_that_is_picked_tells_naive_from_sophisticated():
    """The gym is among random worlds, all with its features' names and weights."""
    gym, truth = envs.gym(), Agent(H, "naive")
    tasks = {
        f"random {i}": envs.random_acyclic(i, depth=3, width=2, features=len(gym.names))
        for i in range(4)
    }
    scale = np.abs(list(gym.weights.values()))
    designs = {k: (x.mdp, rewards.Linear(x.features / scale, gym.names)) for k, x in tasks.items()}
    (mdp, model), rival = designs.pop("random 0"), truth.replace(stance="sophisticated")
    designs["gym"] = gym.mdp, rewards.Linear(gym.features, gym.names)
    table = ambiguity.rank_designs(
        mdp, model, gym.weights, truth, designs, learn="k", parameter="k", rival=rival
    )
    assert table.index[0] == "gym" and table.evidence["gym"] > 20 > 2 > table.evidence.median()

    mdps, models = zip((mdp, model), designs["gym"], strict=True)
    data = [
        irlnx.simulate(i, x, m(gym.weights), truth, 1000)
        for i, (x, m) in enumerate(zip(mdps, models, strict=True))
    ]
    right, wrong = (irlnx.fit_shared(mdps, data, models, x, learn="k")[0] for x in (truth, rival))
    assert right.log_likelihood - wrong.log_likelihood == pytest.approx(
        table.evidence["gym"], rel=0.5
    )
    assert right.stderr["k"] == pytest.approx(table.stderr["gym"], rel=0.3)


def test_a_mixed_equilibrium_hides_one_more_direction():
    task, agent = envs.random_cyclic(2, states=5), Agent(D.QuasiHyperbolic(0.3, 0.95))
    found = ambiguity.identified_set(task.mdp, task.reward, agent)
    assert found.dimension == len(ambiguity.null_space(task.mdp, task.reward, agent)) == 6
