"""Subjects, estimated worlds, and other libraries' worlds and trajectories."""

import types

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import Demonstrations, InputError, envs
from irlnx import discounts as D
from irlnx.envs import from_gymnasium

GYM = envs.gym().mdp
ROWS = pd.DataFrame(
    {
        "subject": ["NA", "NA", "jb", "jb", "jb"],
        "episode": [1, 1, 1, 1, 2],
        "time": [0, 1, 0, 1, 0],
        "state": ["s0", "s1", "s0", "s1", "s0"],
        "action": ["buy", "home", "buy", "exercise", "home"],
    }
)


def test_subjects_number_their_episodes_afresh_and_rows_may_be_unsorted(tmp_path):
    ROWS.iloc[[1, 3, 0, 2, 4]].to_csv(tmp_path / "rows.csv", index=False)
    demos = Demonstrations.from_table(tmp_path / "rows.csv", GYM)
    pd.testing.assert_frame_equal(demos.to_frame(), ROWS, check_dtype=False)
    assert repr(demos) == "Demonstrations(5 decisions in 3 episodes by 2 subjects)"


def test_a_time_column_that_may_be_something_else_is_not_guessed_at():
    reactions = ROWS.assign(time=[0.9, 0.3, 0.5, 0.6, 0.2])
    with pytest.raises(InputError, match=r"row 1: 'time' is less.*time=False"):
        Demonstrations.from_table(reactions, GYM)
    assert Demonstrations.from_table(reactions, GYM, time=False).n_decisions == 5
    dated = ROWS.assign(day=["2024-01-31", "2024-02-01"] * 2 + ["2024-01-01"])[::-1]
    frame = Demonstrations.from_table(dated, GYM, time="day").to_frame()
    assert frame.action.tolist() == ["home", "buy", "exercise", "buy", "home"]


def test_estimated_transitions_approach_the_true_ones():
    task = envs.random_acyclic(0, depth=3, width=2)
    agent = irlnx.Agent(D.Exponential(0.9), beta=0.1)
    table = irlnx.simulate(0, task.mdp, task.reward, agent, 20_000).to_frame()
    world = irlnx.estimate_world(table, end=6)
    assert_allclose(world.mdp.matrix.toarray(), task.mdp.matrix.toarray(), atol=0.04)
    assert_allclose(world.mdp.initial, task.mdp.initial, atol=0.01)
    assert world.unseen.empty and world.demos.n_decisions == len(table)


def test_unseen_pairs_are_reported():
    with pytest.warns(UserWarning, match="2 pairs never occur"):
        world = irlnx.estimate_world(ROWS, end="out")
    assert world.unseen.values.tolist() == [["s0", "exercise", 0], ["s1", "buy", 0]]
    assert world.mdp.available.sum() == 4
    with pytest.raises(InputError, match="row 1: state 's1', action 'home' is only ever"):
        irlnx.estimate_world(ROWS)
    with pytest.raises(InputError, match="states 's0' and 'S0'"):
        irlnx.estimate_world(ROWS.assign(state=["s0", "s1", "S0", "s1", "s0"]), end="out")
    stays = irlnx.estimate_world(ROWS, unseen="stay")
    assert stays.mdp.available.all() and stays.unseen.chosen.sum() == 3
    told = ROWS.assign(next_state=["s1", "out", "s1", "out", "out"])
    partly = irlnx.estimate_world(
        told.assign(next_state=["s1", "out", "s1", "out", None]), terminal="out", unseen="stay"
    )
    assert partly.unseen.query("chosen > 0").values.tolist() == [["s0", "home", 1]]
    again = irlnx.estimate_world(told, terminal=["out"], unseen="unavailable")
    pd.testing.assert_frame_equal(again.mdp.transitions, world.mdp.transitions)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CliffWalking", "Taxi"])
def test_toy_text_values_against_value_iteration_on_gymnasiums_table(x64, name):
    gymnasium = pytest.importorskip("gymnasium")
    name = max(key for key in gymnasium.registry if key.startswith(name.split("-")[0] + "-"))
    table, task = gymnasium.make(name).unwrapped.P, from_gymnasium(name)
    v = np.zeros(len(table))
    for _ in range(40):
        v = [
            max(
                sum(p * (r + 0.5 * v[s] * (not end)) for p, s, r, end in each)
                for each in moves.values()
            )
            for moves in table.values()
        ]
    q = irlnx.q_values(task.mdp, task.reward, irlnx.Agent(D.Exponential(0.5)))
    first = np.flatnonzero(task.mdp.initial)
    assert_allclose(q[first].max(1), np.array(v)[first], atol=1e-9)
    with pytest.raises(InputError, match="no table P"):
        from_gymnasium("CartPole-v1")


def test_trajectories():
    whole = types.SimpleNamespace(obs=np.array([0, 1, 3]), acts=np.array([0, 3]))
    one_hot = {"obs": np.eye(4)[[0]], "acts": [3]}
    frame = Demonstrations.from_trajectories([whole, one_hot], GYM).to_frame()
    assert frame.action.tolist() == ["buy", "home", "home"] and frame.episode.tolist() == [0, 0, 1]
    for bad, message in [
        ({"obs": [0, 1.5], "acts": [0]}, "Trajectory 0, step 1: obs"),
        ({"obs": [0, 1, 2], "acts": [0]}, "3 obs and 1 acts"),
        ([0, 1], "needs `obs`"),
    ]:
        with pytest.raises(InputError, match=message):
            Demonstrations.from_trajectories([bad], GYM)
