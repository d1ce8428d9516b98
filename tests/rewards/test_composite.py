"""Known rewards, sums of models, upper bounds, and a user's model cut down to some states."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import irlnx
from irlnx import Agent, InputError, aggregators, rewards
from irlnx import discounts as D
from irlnx.likelihood.parameters import Layout, ParameterSpace
from irlnx.likelihood.reward_functions import ByName

TASK = irlnx.envs.random_acyclic(seed=0)
FEATURES = np.array(TASK.features)
AGENT = Agent(D.Hyperbolic(1.0), backup="soft")
DEMOS = irlnx.simulate(0, TASK.mdp, TASK.reward, AGENT, 2000)


def test_a_known_reward_leaves_only_the_agent_to_fit(x64, tmp_path):
    def loss(k):
        return -irlnx.log_likelihood(
            TASK.mdp, TASK.reward, AGENT.replace(discount=D.Hyperbolic(k)), DEMOS
        )

    irlnx.save(tmp_path / "file", irlnx.fit(TASK.mdp, DEMOS, TASK.reward, AGENT, learn="k"))
    result = irlnx.load(tmp_path / "file")
    best = optimize.minimize_scalar(loss, bounds=(0.1, 5), options={"xatol": 1e-8})
    assert result.params == pytest.approx({"k": float(best.x)}, rel=1e-5)
    assert_allclose(result.reward, TASK.reward)


def test_a_sum_is_one_model_with_a_weight_held_at_one():
    whole = irlnx.fit(TASK.mdp, DEMOS, rewards.Linear(FEATURES, list("abc")), AGENT, fixed={"c": 1})
    a, b = (rewards.Linear(FEATURES[..., [i]], [name]) for i, name in enumerate("ab"))
    known = FEATURES[..., 2]
    for model in (
        a + b + known,
        known + a + b,
        a + (jnp.asarray(known) + b),
        pd.DataFrame(known) + a + b,
    ):
        pd.testing.assert_frame_equal(irlnx.fit(TASK.mdp, DEMOS, model, AGENT).table, whole.table)


def test_a_sum_keeps_what_each_transition_pays(x64):
    mdp, agent = TASK.mdp, Agent(aggregators.Max(), backup="boltzmann")
    known = mdp.transition_reward(np.random.default_rng(0).normal(size=len(mdp.transitions)))
    for model in (rewards.Linear(FEATURES) + known, known + rewards.Linear(FEATURES)):
        problem = irlnx.Problem(mdp, DEMOS, model, agent)
        expected = irlnx.log_likelihood(mdp, known + FEATURES @ [1, 2, 3], agent, DEMOS)
        assert problem.log_likelihood({"w0": 1, "w1": 2, "w2": 3}) == pytest.approx(expected)


class Scaled(rewards.RewardModel):
    def __init__(self, reward, **bounds):
        self.reward, self.bounds = reward, tuple(bounds.items())

    def unknowns(self, mdp):
        return {"size": rewards.Unknown(0.2, **dict(self.bounds))}

    def __call__(self, params):
        return params["size"] * self.reward


@pytest.mark.parametrize("low", [{}, {"low": 0.0}])
def test_an_upper_bound_binds_only_if_the_maximum_is_beyond_it(low):
    def fitted(**bounds):
        return irlnx.fit(
            TASK.mdp, DEMOS, Scaled(np.array(TASK.reward), **bounds), AGENT
        ).table.iloc[0]

    assert fitted(high=3.0, **low)["estimate"] == pytest.approx(fitted()["estimate"], rel=1e-6)
    row = fitted(high=0.5, **low)
    assert row["status"] == "at bound" and row["estimate"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("reward", "is_rowwise"),
    [
        (lambda x, size: jnp.tanh(size * x), True),
        (lambda x, size: size * (x - x.mean(1, keepdims=True)), True),
        (lambda x, size: size * (x - x.mean(0)), False),
        (lambda x, size: size * x / x.max(), False),
        (lambda x, size: (size * jnp.asarray(x)).at[3].set(0), False),
        (lambda x, size: size * x.reshape(9, 2), False),
        (lambda x, size: size * jnp.cumsum(x, 0), False),
    ],
)
def test_a_model_is_cut_down_to_some_states_only_where_that_changes_nothing(reward, is_rowwise):
    class Own(Scaled):
        def __call__(self, params):
            return reward(self.reward, params["size"])

    x, states = np.random.default_rng(0).normal(size=(9, 2)), np.array([4, 0, 3])
    unknowns = Own(x).unknowns(None)
    function = ByName(Own(x), Layout.of(unknowns)).probed(ParameterSpace.of(unknowns, {}))
    assert (function.state_axis is not None) == is_rowwise
    assert_allclose(function.in_states(states)(np.array([0.7])), reward(x, 0.7)[states], rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: rewards.Linear(FEATURES) + rewards.Linear(FEATURES), "Two parts .* 'w0'"),
        (lambda: rewards.Linear(FEATURES) + np.ones(3), r"must be \[..., S, A\]"),
        (lambda: rewards.Channels({"a": rewards.Linear(FEATURES)}) + FEATURES[..., 0], "channels"),
        (lambda: FEATURES[..., 0] * np.nan, "state 0, action 0 is not a number"),
        (lambda: np.cos, "in a SampledWorld"),
    ],
)
def test_mistakes_are_named(model, message):
    with pytest.raises(InputError, match=message):
        irlnx.fit(TASK.mdp, DEMOS, model(), AGENT, learn="k")


def test_a_sum_that_is_not_bound_adds_a_states_reward_to_each_of_its_actions():
    model = rewards.Linear(np.array([[1.0], [2.0]])) + np.array([[10.0, 20.0], [30.0, 40.0]])
    assert_allclose(model({"w0": 1.0}), [[11, 21], [32, 42]])
