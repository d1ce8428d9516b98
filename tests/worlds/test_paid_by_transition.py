"""What depends on where a step lands is never replaced by its expectation, or the reverse."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import irlnx
from irlnx import MDP, Agent, InputError, aggregators, discounts, envs, machines, rewards, risk

RNG = np.random.default_rng(0)
WORLD = MDP.from_dense(RNG.dirichlet(np.ones(3), (3, 2)), horizon=3)
PAID, OTHER, FEE = RNG.normal(size=(3, 2, 3)), RNG.normal(size=(3, 2, 3)), RNG.normal(size=(3, 2))
CAUTIOUS = Agent(discounts.Exponential(1.0), risk=risk.CVaR(0.3))


@pytest.mark.parametrize(
    "change",
    [
        lambda r, fee, other: r + fee,
        lambda r, fee, other: fee - 2 * r / 3,
        lambda r, fee, other: jnp.asarray(fee) * -r + other,
        lambda r, fee, other: np.float64(2) * abs(r) ** 0.5 * other,
        lambda r, fee, other: np.maximum(r, fee) + np.tanh(r),
        lambda r, fee, other: np.where(fee > 0, r, np.clip(other, -0.5, 0.5)),
        lambda r, fee, other: np.where(r < fee, 2 * r, r) + other * (other >= 0),
        lambda r, fee, other: np.concatenate([np.stack([r, other], 0)] * 2)[3] + fee,
        lambda r, fee, other: r + np.stack([fee, 2 * fee]),
    ],
)
def test_arithmetic_acts_on_each_transition(change):
    found = change(WORLD.transition_reward(PAID), FEE, WORLD.transition_reward(OTHER))
    right = WORLD.transition_reward(change(PAID, FEE[..., None], OTHER))
    for part, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(right), strict=True):
        assert_allclose(part, wanted, atol=1e-6)


def test_a_bet_less_a_fee_by_hand():
    coin = MDP.from_dense([[[0, 0.5, 0.5]], [[0, 0, 0]], [[0, 0, 0]]], terminal=[1, 2])
    bet, fee = coin.transition_reward([10.0, -10.0]), np.array([[1.0], [0], [0]])

    def worth(stake):
        return irlnx.q_values(coin, stake * bet - fee, CAUTIOUS)[0, 0]

    assert_allclose(jax.jit(jax.value_and_grad(worth))(1.0), [-11, -10], rtol=1e-6)
    assert_allclose(irlnx.q_values(coin, [[bet, fee]], CAUTIOUS)[0, :, 0, 0], [-10, 1], rtol=1e-6)
    assert np.max(bet) == 0 and np.isfinite(bet).shape == (3, 1)


def test_arithmetic_that_cannot_be_done_by_transition_is_refused():
    reward, table = WORLD.transition_reward(PAID), FEE.copy()
    with pytest.raises(InputError, match="in place of"):
        table += reward
    with pytest.raises(InputError, match="to_numpy"):
        pd.DataFrame(FEE) + reward
    with pytest.raises(InputError, match="state_reward"):
        reward + np.ones(3)
    with pytest.raises(InputError, match="different transitions"):
        reward + MDP.from_table(WORLD.transitions[::-1]).transition_reward(PAID)
    with pytest.raises(InputError, match=r"mdp\.transition_reward\(reward\.values\)"):
        jax.jit(lambda r: r + FEE)(reward)
    found = jax.jit(lambda r: WORLD.transition_reward(r.values) + FEE)(reward)
    assert_allclose(found.values, (PAID + FEE[..., None]).ravel(), atol=1e-6)


def test_classical_shaping_is_neutral_for_an_agent_with_a_risk(x64):
    mdp, potential = WORLD.with_horizon(None), np.array([1.0, -2.0, 0.5])
    agent, reward = (
        CAUTIOUS.replace(discount=discounts.Exponential(0.5)),
        mdp.transition_reward(PAID),
    )
    shaped = irlnx.ambiguity.shape_classically(mdp, reward, 0.5, potential)
    q, lowered = irlnx.q_values(mdp, [reward, shaped], agent)
    assert_allclose(lowered, q - potential[:, None], atol=1e-6)


GRID = envs.gridworld(["@.a", ".bG"], {"G": 6.0, "a": 3.0, "b": 2.0}, terminal="G", slip=0.2)


def test_a_tasks_features_fit_an_agent_with_an_aggregator(x64):
    mdp, agent = GRID.mdp.with_horizon(4), Agent(aggregators.Max(), backup="boltzmann")
    visits = irlnx.occupancy(mdp, irlnx.policy(mdp, GRID.reward, agent))
    demos = irlnx.Demonstrations.from_counts(500 * visits, mdp)
    result = irlnx.fit(mdp, demos, rewards.Linear(GRID.features[..., :3]), agent, covariance=None)
    assert_allclose(list(result.params.values()), [6, 3, 2], atol=0.01)


def test_a_tasks_features_stay_by_transition_through_common_steps(tmp_path):
    rows, plain = GRID.transition_features.to_numpy(), np.asarray(GRID.features)
    irlnx.save(tmp_path / "task.irlnx", GRID)
    for features, right in [
        (irlnx.load(tmp_path / "task.irlnx").features, rows),
        (pickle.loads(pickle.dumps(copy.deepcopy(GRID.features))), rows),
        (GRID.features[:, :, [2, 0]], rows[:, [2, 0]]),
        (1 - GRID.features / [1, 2, 3, 4], 1 - rows / [1, 2, 3, 4]),
        (np.concatenate([plain[..., 3:], GRID.features], -1), np.c_[rows[:, 3], rows]),
    ]:
        weights = np.arange(1.0, right.shape[1] + 1)
        params = {f"w{i}": x for i, x in enumerate(weights)}
        assert_allclose(rewards.Linear(features).bind(GRID.mdp)(params).values, right @ weights)
        assert_allclose((features @ jnp.asarray(weights)).values, right @ weights, atol=1e-5)
    f, w, mdp = GRID.features, np.array(list(GRID.weights.values())), GRID.mdp.with_horizon(3)
    by_hand = 6 * f[..., 0] + 3 * f[..., 1] + f[:, :, 2] * 2
    rejoined = np.stack([f[..., i] for i in range(4)], -1) @ w
    ways = [f @ w, f.dot(w), np.matmul(f, w), (f * w).sum(-1), by_hand, rejoined]
    right = irlnx.q_values(mdp, GRID.reward, CAUTIOUS)
    for reward in (*ways, 2 * GRID.reward - f @ w, 2 * by_hand - GRID.reward):
        assert_allclose(irlnx.q_values(mdp, reward, CAUTIOUS), right, atol=1e-5)
    assert_allclose(ways, [plain @ w] * len(ways))
    assert_array_equal(dataclasses.replace(GRID, features=2 * plain).features, 2 * plain)
    with pytest.raises(InputError, match=r"np\.array\(task\.features\)"):
        rewards.Linear(f).bind(MDP.from_dense(np.full((6, 4, 6), 1 / 6)))
    for change in (np.square, lambda x: x[1:], lambda x: x[..., 0], lambda x: x.sum(-1)):
        assert_array_equal(change(GRID.features), change(plain))


def test_a_network_of_a_tasks_features_pays_by_transition():
    from flax import nnx

    module = nnx.Sequential(nnx.Linear(4, 1, rngs=nnx.Rngs(0)), jnp.tanh)
    model = rewards.Network(module, GRID.features).bind(GRID.mdp)
    paid = model({"network": model.unknowns(GRID.mdp)["network"].start})
    assert_allclose(paid.values, module(GRID.transition_features.to_numpy())[:, 0], atol=1e-6)


def test_features_by_transition_are_lifted_to_a_world_with_memory():
    world = machines.product(GRID.mdp, machines.PreviousState())
    right, weights = world.lift(GRID.reward).values, list(GRID.weights.values())
    dense = np.zeros((6, 4, 6, 4))
    dense[*np.divmod(GRID.mdp._pair, 4), GRID.mdp._target] = GRID.transition_features
    for features in (GRID.features, GRID.transition_features[::-1], dense):
        model = rewards.Linear(world.lift(features), GRID.names).bind(world.mdp)
        assert_allclose(model(GRID.weights).values, right)
    assert_allclose(world.lift(GRID.transition_features @ weights).values, right)


BET = pd.DataFrame(
    [["in", "bet", "win", 0.5, 30], ["in", "bet", "lose", 0.5, 0], ["in", "pass", "out", 1, 10]],
    columns=["state", "action", "next_state", "probability", "money"],
)


def test_a_column_of_next_states_always_says_where_a_payment_is_made():
    mdp = MDP.from_table(BET, terminal=["win", "lose", "out"])
    with pytest.raises(InputError, match=r"no row for .* next state 'lose'. Add one, with zeros"):
        rewards.Linear.from_table(BET[BET.money > 0], mdp)
    assert rewards.Linear.from_table(BET, mdp)({"money": 1.0})[0].tolist() == [15, 10]
    sure = pd.DataFrame({"state": 0, "action": [0, 1], "next_state": 1, "probability": 1, "x": 2})
    assert rewards.Linear.from_table(sure, MDP.from_table(sure, terminal=[1])).names == ("x",)


@pytest.mark.parametrize(
    "names", [["time", "state", "action"], ["state", "action", "age"], ["t", "s", "a"]]
)
def test_no_other_level_is_taken_for_the_next_state(names):
    mdp = MDP.from_dense(np.full((3, 3, 3), 1 / 3), horizon=3)
    table = pd.DataFrame({"x": range(27)}, pd.MultiIndex.from_product([range(3)] * 3, names=names))
    with pytest.raises(InputError, match="give the levels those names"):
        rewards.Linear(table).bind(mdp)
    named = table.rename_axis(["mileage", "choice", "next_mileage"])
    assert_array_equal(rewards.Linear(named).bind(mdp)({"x": 1.0}).values, range(27))
