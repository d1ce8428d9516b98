"""Theorems 1 to 9 of Skalse and Abate (2025), numbered as in its main text."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, ambiguity, envs
from irlnx import discounts as D
from tests.oracle import Oracle
from tests.small_worlds import BACKUPS, STANCES, world

SEEDS = st.integers(0, 10_000)
WEIGHTS = st.lists(st.floats(0.05, 1), min_size=3, max_size=3).map(lambda w: [1.0, *w])


@pytest.fixture(autouse=True, scope="module")
def _x64():
    with jax.enable_x64(True):
        yield


def setting(seed, weights, stance, backup="max"):
    mdp, reward = world("acyclic", seed)
    agent = Agent(D.Vector(weights), stance, 1.3, backup)
    return (
        mdp,
        reward,
        agent,
        Oracle(mdp, reward, lambda t: weights[t] if t < 4 else 0, backup, 1.3),
    )


def first_best(solution):
    """A deterministic policy among the best actions."""
    return np.eye(3)[np.argmax(solution.greedy, -1)]


@given(SEEDS, st.floats(0.1, 1))
def test_1_exponential_stances_are_all_optimal(seed, gamma):
    task = envs.random_acyclic(seed, depth=3, width=1, actions=2)
    best = Oracle(task.mdp, task.reward, lambda t: gamma**t).best_of_all_plans(3)
    for stance in STANCES:
        q = irlnx.q_values(task.mdp, task.reward, Agent(D.Vector(gamma ** np.arange(6)), stance))
        assert_allclose(q, np.broadcast_to(best, q.shape), atol=1e-12)


@given(SEEDS, WEIGHTS)
def test_2_and_3_deterministic_resolute_and_naive_policies(seed, weights):
    task = envs.random_acyclic(seed, depth=3, width=1, actions=2)
    oracle = Oracle(task.mdp, task.reward, weights.__getitem__)
    best = oracle.best_of_all_plans(3)
    resolute, naive = (
        np.eye(2)[irlnx.solve(task.mdp, task.reward, Agent(D.Vector(weights), s)).greedy.argmax(-1)]
        for s in ("resolute", "naive")
    )
    earned = (resolute[0] * oracle.q_under([(rule, 0) for rule in resolute[1:]])).sum(1)
    assert_allclose(earned, best.max(1), atol=1e-12)
    assert naive.shape == best.shape
    assert_allclose((naive * best).sum(1), best.max(1), atol=1e-12)


@given(SEEDS, WEIGHTS)
def test_4_a_stationary_deterministic_sophisticated_policy(seed, weights):
    mdp, reward, agent, oracle = setting(seed, weights, "sophisticated")
    policy = first_best(irlnx.solve(mdp, reward, agent))
    q = oracle.finish(oracle.q_under([(policy, 0)] * 3))
    assert_allclose(q[policy > 0], q.max(1), atol=1e-12)


@pytest.mark.parametrize("backup", BACKUPS)
@pytest.mark.parametrize("stance", ["naive", "sophisticated"])
class TestShaping:
    @given(SEEDS, WEIGHTS)
    def test_5_every_potential_has_its_reward(self, stance, backup, seed, weights):
        mdp, reward, agent, oracle = setting(seed, weights, stance, backup)
        potential = 3 * np.random.default_rng(seed).normal(size=mdp.n_states) * ~mdp.terminal
        shaped = Oracle(mdp, ambiguity.shape(mdp, reward, agent, potential), oracle.d, backup, 1.3)
        before, after = (getattr(o, stance)(4) for o in (oracle, shaped))
        assert_allclose(after, before - potential[:, None], atol=1e-10)

    @given(SEEDS, WEIGHTS)
    def test_6_and_7_policy_determines_reward_up_to_shaping(self, stance, backup, seed, weights):
        mdp, reward, agent, _ = setting(seed, weights, stance, backup)
        policy = irlnx.policy(mdp, reward, agent)
        twin = ambiguity.invert(mdp, policy, agent)
        assert_allclose(irlnx.policy(mdp, twin, agent), policy, atol=1e-10)
        relation = ambiguity.shaping_between(mdp, reward, twin, agent)
        assert relation.equivalent
        assert_allclose(ambiguity.shape(mdp, reward, agent, relation.potential), twin, atol=1e-9)
        other = reward + np.random.default_rng(seed).normal(size=reward.shape)
        differs = np.abs(irlnx.policy(mdp, other, agent) - policy).max() > 1e-9
        assert ambiguity.shaping_between(mdp, reward, other, agent).equivalent != differs


def check_witness(mdp, reward, observed, target):
    found = ambiguity.witness(mdp, reward, observed, target)
    assert found.found, found.message
    for agent, same in ((observed, True), (target, False)):
        before, after = (np.asarray(irlnx.policy(mdp, r, agent)) for r in (reward, found.reward))
        visits = irlnx.occupancy(mdp, before).sum(-1) > 0
        gap = np.abs(np.broadcast_to(after - before, (*visits.shape, mdp.n_actions))[visits]).max()
        assert (gap < 1e-8) if same else (gap > 0.01)
    return found


@pytest.mark.parametrize(("observed", "target"), list(itertools.product(STANCES, repeat=2)))
def test_8_discounts_that_differ_only_late(observed, target):
    task = envs.chain(3)
    agents = (
        Agent(D.Vector([1, 0.8, 0.5, 0.4]), observed),
        Agent(D.Vector([1, 0.8, 0.5, 0.1]), target),
    )
    assert check_witness(task.mdp, task.reward, *agents).changes_best
    shorter = envs.chain(2)
    assert not ambiguity.witness(shorter.mdp, shorter.reward, *agents).found


@pytest.mark.parametrize("stance", ["naive", "sophisticated"])
@given(SEEDS)
def test_9_any_world_with_a_choice(stance, seed):
    task = envs.random_acyclic(seed, depth=4, width=2)
    check_witness(
        task.mdp, task.reward, Agent(D.Hyperbolic(1.0), stance), Agent(D.Exponential(0.9))
    )


def test_9_the_papers_construction_fails_for_a_late_resolute_choice():
    """+x into s4 and -x / d(1) out of it cancel at time 0, but not when s2 is met at time 2."""
    task, agent = envs.delay(), Agent(D.Hyperbolic(1.0), "resolute")
    shaped = task.reward.copy()
    shaped[2, 1] += 1
    shaped[4] -= 2
    before, after = (irlnx.policy(task.mdp, r, agent)[:, 2] for r in (task.reward, shaped))
    assert_allclose(after[0], before[0])
    assert np.abs(after[2] - before[2]).max() > 0.1
    outcome = ambiguity.witness(task.mdp, task.reward, agent, Agent(D.Exponential(0.9)))
    assert not outcome.found and "There is no witness" in outcome.message


def test_9_a_resolute_agent_that_meets_each_state_at_one_time():
    task = envs.random_acyclic(0, depth=3, width=2, skip=0, anywhere=False)
    agent = Agent(D.Hyperbolic(1.0), "resolute")
    check_witness(task.mdp, task.reward, agent, Agent(D.Exponential(0.9)))


@given(WEIGHTS)
def test_proposition_1_only_an_exponential_discount_never_changes_its_mind(weights):
    """1 at time t, or a little more or less than it is then worth, a step later."""
    ratios = np.divide(weights[1:], weights[:-1])
    t = int(np.argmax(abs(np.log(ratios / ratios[0]))))
    moves, reward = np.zeros((t + 3, 2, t + 3)), np.zeros((t + 3, 2))
    moves[np.arange(t + 2), :, np.arange(t + 2) + 1] = 1
    moves[t, 0], reward[t, 0] = np.eye(t + 3)[-1], 1
    reward[t + 1] = 1 / np.sqrt(ratios[0] * ratios[t]) * (1 + 1e-9)
    mdp = irlnx.MDP.from_dense(moves, terminal=[t + 2], initial=0)
    for discount, reverses in (
        (D.Vector(weights), t > 0),
        (D.Exponential(ratios.min().clip(max=1)), False),
    ):
        planned = irlnx.solve(mdp, reward, Agent(discount, "resolute")).q[t, t]
        done = irlnx.solve(mdp, reward, Agent(discount, "naive")).q[t]
        clear = abs(np.log(ratios[t] / ratios[0])) > 1e-6
        assert not clear or (planned.argmax() != done.argmax()) == reverses


@given(SEEDS)
def test_the_patient_limit_is_the_undiscounted_value(seed):
    """The appendix: seen from far enough, a hyperbolic discount is none, as is gamma near 1."""
    mdp, reward = world("ending", seed)
    policy = np.random.default_rng(seed).random(reward.shape) * mdp.available
    policy /= policy.sum(1, keepdims=True).clip(1e-9)
    moves = np.einsum("sa,sat->st", policy, mdp.matrix.toarray().reshape(*reward.shape, -1))
    plain = np.linalg.solve(np.eye(len(moves)) - moves, (policy * reward).sum(1))
    n = 10.0 ** np.arange(2, 7, 2)
    # (1 + kn) h(t + n) is hyperbolic again, at the rate k / (1 + kn).
    for discount in (D.Hyperbolic(1 / (1 + n)), D.Exponential(1 - 1 / n)):
        gaps = abs(irlnx.evaluate(mdp, reward, policy, discount) - plain).max(1)
        assert (np.diff(gaps) < 0).all() and gaps[-1] < 1e-4
