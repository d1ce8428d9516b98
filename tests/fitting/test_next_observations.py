"""Rewards of the next observation in a sampled world, against a table of the same transitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import stats

import irlnx
from irlnx import Agent, InputError, SampledWorld, aggregators, discounts, rewards

SIZE = 7
AGENT = Agent(discounts.Exponential(0.9).truncated(12), "naive", backup="soft")


def arrives(obs, next_obs):
    return next_obs[:, -1:]


@pytest.fixture(scope="module")
def walks():
    """A slippery walk that pays 4 at its right end: the table's estimate, and the sampled world."""
    steps = np.eye(SIZE)[np.clip(np.arange(SIZE)[:, None] + [-1, 1], 0, SIZE - 1)]
    mdp = irlnx.MDP.from_dense(0.8 * steps + 0.2 * steps[:, ::-1], terminal=[0, SIZE - 1])
    pays = mdp.transition_reward(np.broadcast_to(4.0 * np.eye(SIZE)[-1], steps.shape))
    table = irlnx.simulate(0, mdp, pays, AGENT, 300, steps=300).to_frame()
    table["next_state"] = table.groupby("episode")["state"].shift(-1)
    table = table.fillna({"next_state": (table["state"] > 3) * (SIZE - 1)}).astype(int)
    episodes = [
        {"obs": np.eye(SIZE)[[*x["state"], x["next_state"].iloc[-1]]], "acts": x["action"]}
        for _, x in table.groupby("episode")
    ]
    world = SampledWorld.from_trajectories([x | {"terminal": True} for x in episodes])
    return irlnx.estimate_world(table, states=range(SIZE), terminal=[0, SIZE - 1]), world


def test_a_goals_weight_and_error_are_those_of_the_table(walks):
    counted, world = walks
    by_transition = np.broadcast_to(np.eye(SIZE)[:, -1:], (SIZE, 2, SIZE, 1))
    expected = irlnx.fit(counted.mdp, counted.demos, rewards.Linear(by_transition), AGENT)
    known = irlnx.fit(
        counted.mdp, counted.demos, rewards.Linear(by_transition), AGENT, dynamics="known"
    )
    found = irlnx.fit(world, world.demos, rewards.Linear(arrives), AGENT)
    assert found.params["w0"] == pytest.approx(expected.params["w0"], rel=1e-5)
    assert found.stderr["w0"] == pytest.approx(expected.stderr["w0"], rel=0.01)
    assert found.stderr["w0"] > 1.1 * known.stderr["w0"]

    states = np.eye(SIZE)
    assert_allclose(found.reward(states[1:-1]), np.asarray(expected.reward)[1:-1], atol=1e-4)
    paid = jax.jit(found.reward)(states[[5, 5]], jnp.array([0, 1]), states[[6, 4]])
    assert_allclose(paid, [found.params["w0"], 0], 1e-6)
    policy = irlnx.policy(counted.mdp, expected.reward, AGENT)
    assert_allclose(found.policy(states[1:-1]), policy[1:-1], atol=1e-4)
    assert_allclose(jax.jit(jax.vmap(found.policy))(states[1:-1]), policy[1:-1], atol=1e-4)


def test_a_feature_that_is_never_paid_names_the_remedy(walks):
    with pytest.raises(InputError, match=r"'goal' is zero except at terminal.*next_obs"):
        irlnx.fit(walks[1], walks[1].demos, rewards.Linear(lambda x: x[:, -1:], ["goal"]), AGENT)


def test_nonlinear_models_average_their_rewards_and_not_their_features(walks, x64):
    counted, world = walks
    places = np.arange(SIZE) / 2

    def place(obs, next_obs):
        return next_obs @ places[:, None]

    layer = nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), jnp.sin)
    models = [
        (rewards.Power(place), {"w0": 1.0, "exponent": 2.0}, places**2),
        (
            rewards.Network(layer, place),
            {"network": nnx.state(layer)},
            layer(places[:, None])[:, 0],
        ),
    ]
    for model, params, by_state in models:
        expected = counted.mdp.matrix @ np.asarray(by_state)
        found = model.bind(world)(params)
        assert_allclose(found, expected.reshape(SIZE, 2)[world.observations.argmax(1)], atol=1e-5)


def test_an_expected_reward_does_not_serve_an_aggregator(walks):
    with pytest.raises(InputError, match="only the expectation"):
        irlnx.policy(walks[1], lambda obs, next_obs: next_obs[:, -1], Agent(aggregators.Max()))


def test_an_episode_needs_its_last_observation():
    episode = {"obs": [[0.0], [1.0]], "acts": [0, 1], "terminal": True}
    with pytest.raises(InputError, match="one more observation"):
        irlnx.policy(SampledWorld.from_trajectories(episode), lambda obs, next_obs: obs, AGENT)


def test_noise_smooths_the_chance_of_passing_a_threshold():
    rng = np.random.default_rng(0)
    acts, obs = rng.integers(2, size=6000), [0.0]
    for action in acts:
        obs.append(0.5 * obs[-1] + action - 0.5 + rng.normal())
    walk = {"obs": np.c_[obs], "acts": acts, "terminal": False}
    x = np.c_[[-1, 0.99, 1.01, 2]]

    def features(obs, next_obs):
        return np.hstack([next_obs > 1, np.sin(30 * obs)])

    world = SampledWorld.from_trajectories(walk)
    found = rewards.Linear(features).bind(world._at(x)).features
    assert_allclose(found[..., 0], stats.norm.cdf(0.5 * x + [-1.5, -0.5]), atol=0.08)
    assert_allclose(found[..., 1], np.sin(30 * x).repeat(2, 1), atol=1e-9)


def test_the_last_step_before_a_horizon_is_paid():
    episodes = [
        {"obs": np.eye(4)[[0, 1, 2 + last]], "acts": [first, last], "terminal": True}
        for first, last in np.ndindex(2, 2)
    ]
    world = SampledWorld.from_trajectories(episodes, horizon=2)
    q = irlnx.q_values(world, lambda obs, next_obs: 2 * next_obs[:, 3], Agent(discounts.Bounded(1)))
    assert_allclose(q(np.eye(4)[1], 1), [0, 2], atol=1e-6)
