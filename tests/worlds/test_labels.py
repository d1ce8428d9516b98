"""Whatever has labels is matched by them, and a sparse matrix is as good as its array."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import irlnx
from irlnx import MDP, Agent, Demonstrations, InputError, envs
from irlnx.planning.arguments import as_expected_reward
from irlnx.rewards import Linear, Tabular

TASK = envs.gridworld(["@.a", "b.G"], {"G": 5, "a": 2, "b": 1}, terminal="G", slip=0.2, horizon=3)
WORLD, REWARD = TASK.mdp, np.random.default_rng(0).normal(size=(6, 4)) * TASK.mdp.available
FRAME = pd.DataFrame(REWARD, WORLD.states, WORLD.actions)
KEYS = ["state", "action", "next_state"]


@given(st.integers(0, 10**6))
def test_no_order_of_rows_or_columns_matters(seed):
    def mixed(x):
        x = x.sample(frac=1, random_state=seed)
        return x.sample(frac=1, axis=1, random_state=seed) if x.ndim == 2 else x

    by_pair = mixed(FRAME.stack().rename_axis(KEYS[:2]))
    for reward in (mixed(FRAME), by_pair, by_pair.swaplevel(), sparse.csr_array(REWARD)):
        assert_array_equal(as_expected_reward(WORLD, reward), REWARD)
    assert_array_equal(as_expected_reward(WORLD, [FRAME, mixed(FRAME)])[1], REWARD)
    assert_array_equal(
        WORLD.state_reward(mixed(FRAME.T.reset_index(drop=True).T).sort_index(axis=1).T)[..., 0],
        REWARD.T,
    )
    counts = Demonstrations.from_counts([mixed(FRAME.abs())], WORLD).counts()
    assert_array_equal(counts, abs(REWARD))
    model = Linear(mixed(FRAME)).bind(WORLD)
    assert_allclose(model({"up": 1, "right": 0, "down": 0, "left": 2})[:, 0], REWARD @ [1, 0, 0, 2])
    assert_array_equal(Linear(by_pair.to_frame("pay")).bind(WORLD)({"pay": 1.0}), REWARD)
    table = WORLD.transitions.assign(pay=TASK.reward.values)
    for pay in (mixed(table).pay, mixed(table).set_index(KEYS).pay):
        assert_array_equal(WORLD.transition_reward(pay).values, table.pay)
    ends = mixed(pd.Series(WORLD.terminal.astype(int), WORLD.states))
    assert_array_equal(MDP.from_table(table, ends, states=WORLD.states).terminal, WORLD.terminal)


def test_a_column_of_the_table_that_a_world_was_read_from():
    table = WORLD.transitions.assign(pay=TASK.reward.values).sample(frac=1, random_state=0)
    mdp = MDP.from_table(table, ["1,2"])
    assert_array_equal(mdp.transition_reward(table.pay).values, table.pay)
    with pytest.raises(InputError, match="does not say which transition"):
        mdp.transition_reward(table.pay[::-1])
    with pytest.warns(UserWarning, match="taken to be in the order"):
        mdp.transition_reward(table.pay.sort_index())


def test_the_names_of_levels_and_axes_count():
    mdp, square = MDP.from_dense(np.full((2, 2, 2), 0.5)), pd.DataFrame([[0.0, 1], [2, 3]])
    for reward in (square.rename_axis("action"), square.rename_axis("action").stack()):
        assert_array_equal(as_expected_reward(mdp, reward), square.T)
    with pytest.raises(InputError, match="is indexed by"):
        as_expected_reward(mdp, square.stack().rename_axis(["state", "next_state"]))


def test_starts_and_changes_by_label():
    agent, backwards = (
        Agent(irlnx.discounts.Exponential(0.9), backup="soft"),
        FRAME.iloc[::-1, ::-1],
    )
    demos = Demonstrations.from_episodes([[("0,0", "up")], [("0,0", "down")]], WORLD)
    result = irlnx.fit(
        WORLD, demos, Tabular(), agent, start={"reward": backwards}, tolerance=10, covariance=None
    )
    assert np.corrcoef(result.reward.ravel(), REWARD.ravel())[0, 1] > 0.9
    with pytest.warns(UserWarning, match="may not pin down"):
        changed = result.what_if(params={"reward": backwards}), result.what_if(reward=REWARD)
    pd.testing.assert_frame_equal(*changed)


def test_names_that_are_only_partly_columns_are_refused():
    with pytest.raises(InputError, match=r"'lft'. Did you mean 'left'"):
        Linear(FRAME, ["up", "lft"])
    assert Linear(FRAME, ["up", "right", "down", "west"]).names[-1] == "west"


@pytest.mark.parametrize(("world", "data"), [("f4", "f4"), ("f4", "f8"), ("f8", "f4")])
def test_float32_labels_are_the_decimals_that_they_stand_for(world, data):
    mdp = MDP.from_dense(np.full((2, 1, 2), 0.5), states=np.array([0.1, 0.7], world))
    table = pd.DataFrame({"episode": 0, "state": np.array([0.7, 0.7, 0.1], data), "action": 0})
    assert Demonstrations.from_table(table, mdp).counts().tolist() == [[1], [2]]
    assert irlnx.estimate_world(table, unseen="stay").mdp.states.tolist() == ["0.7", "0.1"]
