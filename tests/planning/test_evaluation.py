"""Occupancy, the value of a policy, simulation and the likelihood."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, Demonstrations, InputError, envs
from irlnx import discounts as D
from tests.oracle import Oracle
from tests.small_worlds import STANCES, skewed, world

pytestmark = pytest.mark.usefixtures("x64")


def random_policy(mdp, steps):
    odds = np.random.default_rng(0).random((steps, *mdp.available.shape)) * mdp.available
    return odds / np.maximum(odds.sum(-1, keepdims=True), 1e-300)


@pytest.mark.parametrize("time", ["acyclic", "horizon", "ending", "endless"])
def test_evaluation_and_discounted_occupancy(time):
    mdp, reward = world(time)
    policy = random_policy(mdp, 5)
    discount = D.QuasiHyperbolic([0.5, 1], 0.8) if time == "endless" else D.Hyperbolic([1, 2])
    oracle = Oracle(mdp, reward, np.asarray(discount(np.arange(200)))[0].item)
    later = [(policy[min(t, 4)], 0) for t in range(1, mdp.horizon or 200)]
    expected = (policy[0] * oracle.q_under(later)).sum(1)
    assert_allclose(irlnx.evaluate(mdp, reward, policy, discount)[0], expected, atol=1e-11)
    visits = irlnx.occupancy(mdp, policy, steps=200)
    weighted = np.einsum("bt,tsa->bsa", discount(np.arange(len(visits))), visits)
    assert_allclose(irlnx.discounted_occupancy(mdp, policy, discount), weighted, atol=1e-11)
    assert_allclose((weighted[0] * reward).sum(), mdp.initial @ expected)


@pytest.mark.parametrize("kind", ["horizon", "ending", "skewed"])
def test_simulation_matches_occupancy(kind):
    mdp, reward = skewed() if kind == "skewed" else world(kind)
    agent, episodes = Agent(D.Hyperbolic(1.0), "naive"), 40_000
    demos = irlnx.simulate(jax.random.key(0), mdp, reward, agent, episodes)
    expected = episodes * irlnx.occupancy(mdp, irlnx.policy(mdp, reward, agent), steps=demos._steps)
    assert demos.n_episodes == episodes
    assert np.all(np.abs(demos.counts(len(expected)) - expected) <= 5 * np.sqrt(expected) + 2)
    again = Demonstrations.from_table(demos.to_frame(), mdp)
    assert_allclose(again.counts(), demos.counts())


@pytest.mark.parametrize("time", ["acyclic", "horizon", "endless"])
@pytest.mark.parametrize("stance", STANCES)
def test_likelihood_is_the_sum_over_decisions(stance, time):
    mdp, reward = world(time)
    agent = Agent(D.QuasiHyperbolic(0.6, 0.8), stance, 1.7)
    demos = irlnx.simulate(1, mdp, reward, agent, 30, steps=3)
    rows = demos.to_frame()
    policy = np.asarray(irlnx.solve(mdp, reward, agent, steps=3).policy)
    at = (rows.time, rows.state, rows.action)[3 - policy.ndim :]
    assert_allclose(irlnx.log_likelihood(mdp, reward, agent, demos), np.log(policy[at]).sum())


def test_with_infinite_data_the_truth_is_the_optimum():
    mdp, reward = world("horizon")
    agent = Agent(D.Hyperbolic(1.0), backup="soft")
    demos = Demonstrations.from_counts(irlnx.occupancy(mdp, irlnx.policy(mdp, reward, agent)), mdp)
    gradients = jax.grad(irlnx.log_likelihood, (1, 2))(mdp, reward, agent, demos)
    assert all(np.abs(x).max() < 1e-12 for x in jax.tree.leaves(gradients))


def test_bad_policies_and_data_are_named():
    gym, agent = envs.gym(), Agent(D.Hyperbolic(1.0))
    with pytest.raises(InputError, match=r"policy in state 's0'.*available"):
        irlnx.occupancy(gym.mdp, np.full((4, 4), 0.25))
    with pytest.raises(InputError, match="covers 2 times"):
        irlnx.occupancy(gym.mdp, random_policy(gym.mdp, 2))
    with pytest.raises(InputError, match="steps="):
        irlnx.simulate(0, *world("endless"), Agent(D.Exponential(0.9)))
    with pytest.raises(InputError, match="not a batch"):
        irlnx.simulate(0, gym.mdp, gym.reward, agent.replace(beta=[1, 2]))
    demos = irlnx.simulate(0, gym.mdp, gym.reward, agent, 100)
    with pytest.raises(InputError, match="other states or actions"):
        irlnx.log_likelihood(*world("acyclic"), agent, demos)
    with pytest.raises(InputError, match="longest episode has 3"):
        irlnx.log_likelihood(gym.mdp.with_horizon(2), gym.reward, agent, demos)
    with pytest.raises(InputError, match="from_counts"):
        irlnx.log_likelihood(gym.mdp, gym.reward, agent, np.ones((4, 4)))
