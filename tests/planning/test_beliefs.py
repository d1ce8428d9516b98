"""Partial naivety."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, InputError, ambiguity, envs
from irlnx import discounts as D
from tests.oracle import Oracle
from tests.small_worlds import BACKUPS, world

BIASED = D.QuasiHyperbolic(0.4, 0.9)


@pytest.mark.parametrize(
    ("time", "backup"),
    [("acyclic", "max"), ("horizon", "boltzmann"), ("endless", "soft"), ("endless", "max")],
)
def test_its_two_ends_are_the_naive_and_the_sophisticated_stance(x64, time, backup):
    mdp, reward = world(time, seed=2)
    agent = Agent(BIASED, backup=backup, belief={"present_bias": [1.0, 0.4]})
    ends = [
        irlnx.q_values(mdp, reward, Agent(BIASED, x, backup=backup))
        for x in ("naive", "sophisticated")
    ]
    assert_allclose(irlnx.q_values(mdp, reward, agent), ends, rtol=1e-8)


@pytest.mark.parametrize("backup", BACKUPS)
def test_against_the_oracle(x64, backup):
    mdp, reward = world("horizon")
    own = Oracle(mdp, reward, lambda t: 1 / (1 + 3 * t), backup)
    believed = Oracle(mdp, reward, lambda t: 0.9**t * (0.7 if t else 1), backup)
    plays = [believed.play(believed.sophisticated(n)) for n in range(4, 0, -1)]
    expected = [own.finish(own.q_under(plays[t:])) for t in range(5)]
    agent = Agent(D.Hyperbolic(3.0), backup=backup, belief=D.QuasiHyperbolic(0.7, 0.9))
    assert_allclose(irlnx.q_values(mdp, reward, agent), expected, rtol=1e-10)


def test_the_belief_is_learnt_and_shares_the_other_parameters(x64):
    task = envs.random_acyclic(1, depth=4, width=2)
    truth = Agent(BIASED, backup="soft", belief={"present_bias": 0.7})
    visits = irlnx.occupancy(task.mdp, irlnx.policy(task.mdp, task.reward, truth))
    guess = Agent(D.QuasiHyperbolic(0.8, 0.5), backup="soft", belief={"present_bias": 0.9})
    data, learn = (
        irlnx.Demonstrations.from_counts(visits, task.mdp),
        ["present_bias", "gamma", "belief_present_bias"],
    )
    model = irlnx.rewards.Linear(task.features)
    result = irlnx.fit(task.mdp, data, model, guess, learn=learn, covariance=None)
    assert_allclose([result.params[name] for name in learn], [0.4, 0.9, 0.7], atol=1e-3)
    assert "partially naive" in result.summary()
    shaped = ambiguity.shape(task.mdp, task.reward, truth, np.arange(task.mdp.n_states))
    assert_allclose(*(irlnx.policy(task.mdp, r, truth) for r in (shaped, task.reward)), atol=1e-12)
    assert jax.jit(lambda x: x)(truth).params.keys() == truth.params.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"belief": {"k": 1}}, "belief= 'k'"),
        ({"belief": {"present_bias": 2}}, "present_bias is 2"),
        ({"belief": 0.9}, "must be a discount"),
        ({"belief": BIASED, "stance": "naive"}, "Leave stance"),
    ],
)
def test_bad_beliefs(options, message):
    with pytest.raises(InputError, match=message):
        Agent(BIASED, **options)
