"""Time in the data is time in the model, and marks of an episode's end count."""

from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import irlnx
from irlnx import MDP, Agent, Demonstrations, InputError, estimate_world
from irlnx import discounts as D
from tests.oracle import Oracle

OPEN = MDP.from_dense(np.full((2, 2, 2), 0.5))
SIX = OPEN.with_horizon(6)
BACKEND = "pyarrow" if find_spec("pyarrow") else "numpy_nullable"


def rows(time, episode=1, **more):
    return pd.DataFrame({"episode": episode, "time": time, "state": 0, "action": 1} | more)


def times(table, mdp=SIX, **options):
    return Demonstrations.from_table(table, mdp, **options).to_frame().time.tolist()


@given(st.lists(st.sets(st.integers(0, 5), min_size=1), min_size=1, max_size=4), st.integers(0, 9))
def test_each_decision_is_scored_at_its_own_step(episodes, seed):
    mdp, rng = (
        irlnx.envs.random_cyclic(states=2, actions=2, horizon=6).mdp,
        np.random.default_rng(seed),
    )
    table = pd.DataFrame(
        [(e, t) for e, x in enumerate(episodes) for t in x], columns=["episode", "week"]
    )
    table = table.assign(
        state=rng.integers(0, 2, len(table)), action=rng.integers(0, 2, len(table))
    )
    reward = rng.normal(size=(2, 2))
    q = Oracle(mdp, reward, lambda t: 0.9**t, "soft").resolute(6)
    log_policy = q - np.log(np.exp(q).sum(-1, keepdims=True))
    dated = table.assign(week=table.week + 2000).sample(frac=1, random_state=seed)
    demos = Demonstrations.from_table(
        dated, mdp, time="week", time_origin=2000, allow_impossible=True
    )
    total = irlnx.log_likelihood(mdp, reward, Agent(D.Exponential(0.9), backup="soft"), demos)
    assert_allclose(total, log_policy[table.week, table.state, table.action].sum(), rtol=1e-4)


@pytest.mark.parametrize(
    ("table", "mdp", "expected"),
    [
        (rows([0, 2, 3]), SIX, [0, 2, 3]),
        (rows([3, 0, 2]), OPEN, [0, 2, 3]),
        (rows([1, 2, 6]), SIX, [0, 1, 5]),
        (rows([0, 1, 2, 1, 2], [1, 1, 1, 2, 2]), OPEN, [0, 1, 2, 1, 2]),
        (rows([2001, 2002, 2004]), SIX, [0, 1, 3]),
        (rows([0, 1, 2, 3, 6, 7], [1, 1, 1, 1, 2, 2]), SIX, [0, 1, 2, 3, 0, 1]),
        (rows([310, 922, 1350]), SIX, [0, 1, 2]),
        (rows(["30/01/2024", "31/01/2024", "01/02/2024"]), SIX, [0, 1, 2]),
        (
            rows(pd.date_range("2024", periods=2)).convert_dtypes(dtype_backend=BACKEND),
            SIX,
            [0, 1],
        ),
        (rows(["9:59", "10:00", "10:01"]), SIX, [0, 1, 2]),
        (rows(pd.PeriodIndex(["2024-01", "2024-02", "2024-04"], freq="M")), SIX, [0, 1, 3]),
    ],
)
def test_steps_are_read_from_the_column(table, mdp, expected):
    assert times(table, mdp) == times(table, mdp, time="time") == expected


@pytest.mark.parametrize(
    ("table", "message", "origin", "expected"),
    [
        (rows([2, 3]), "taken as the step", 0, [2, 3]),
        (rows([0, 2, 4]), "taken as the step", 0, [0, 2, 4]),
        (rows([2001, 2002, 2003], [1, 1, 2]), "starts later", 2001, [0, 1, 2]),
        (rows([1, 2, 3]), "count from 1", 0, [1, 2, 3]),
        (rows([2001, 2002, 2002], [1, 1, 2]), "row 2: .* starts later", 2001, [0, 1, 1]),
        (rows([0, 1, 2, 3], [1, 1, 2, 2]), "row 2: .* taken as the step", "episode", [0, 1, 0, 1]),
    ],
)
def test_an_ambiguous_origin_warns_until_it_is_given(table, message, origin, expected):
    with pytest.warns(UserWarning, match=message):
        times(table)
    assert times(table, time_origin=origin) == expected


def test_a_missed_date_is_named():
    with pytest.warns(UserWarning, match="row 3: the time is 2 usual intervals"):
        times(rows(["2024-01-01", "2024-01-08", "2024-01-15", "2024-01-29"]))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (rows([0, 1, 1]), "row 2 has the same episode and 'time' as The table, row 1"),
        (rows([0, 0, 1, 1]), "name that column in subject="),
        (rows(["10:05", "9:30 am", "10:06"]), "row 1: 'time' is less"),
        (rows([2, None, 0]), "row 1: 'time' is empty"),
    ],
)
def test_a_time_column_that_nobody_named_is_not_ignored(table, message):
    with pytest.raises(InputError, match=message):
        times(table)
    assert times(table, time=False) == list(range(len(table)))


def test_a_missing_answer_leaves_the_rest_in_place():
    table = rows(0, action=[1, None, "NA", 0]).drop(columns="time")
    with pytest.raises(InputError, match=r"row 1: 'action' is empty.*skip_missing=True"):
        times(table)
    assert times(table, skip_missing=True) == [0, 3]
    listed = Demonstrations.from_episodes([[(0, 1), None, None, (0, 0)]], SIX)
    assert listed.to_frame().time.tolist() == [0, 3]


def test_rows_either_side_of_a_gap_are_no_transition():
    ring = MDP.from_dense(np.roll(np.eye(3), 1, 1)[:, None])
    table = rows([0, 1, 3, 4, 5, 6], state=[0, 1, 0, 1, 2, 0], action=0)
    assert times(table, ring) == [0, 1, 3, 4, 5, 6]
    assert (estimate_world(table).mdp.matrix != ring.matrix).nnz == 0
    unanswered = rows(range(4), state=[0, 1, 2, 0], action=[0, 0, 0, None])
    assert (estimate_world(unanswered, skip_missing=True).mdp.matrix != ring.matrix).nnz == 0
    remembering = Agent(irlnx.aggregators.Max(), "resolute", expectation="exact")
    with pytest.raises(InputError, match="no decision at time 1"):
        irlnx.log_likelihood(
            SIX, np.eye(2), remembering, Demonstrations.from_table(rows([0, 2]), SIX, time_origin=0)
        )


def test_marks_of_an_end():
    table = pd.DataFrame({"state": 0, "action": 0, "done": [0, 1, 0, 0, 1, 0, 1]})
    assert times(table) == [0, 1, 0, 1, 2, 0, 1]
    with pytest.raises(InputError, match="row 1: 'done' marks the end of an episode"):
        times(table.assign(episode=1), OPEN)
    # Four steps stay, two end, and of the one that was cut off nothing is known.
    cut = table.assign(truncated=[False] * 6 + [True])
    assert_allclose(estimate_world(cut).mdp.transitions.probability, [4 / 6, 2 / 6])
    assert_allclose(estimate_world(cut, end="out").mdp.transitions.probability, [4 / 6, 2 / 6])
    told = estimate_world(table.assign(next_state=table.done)).mdp
    assert told.terminal.tolist() == [False, True]
    with pytest.raises(InputError, match=r"row 1 is marked .* not terminal"):
        estimate_world(table.assign(next_state=0))
    log = {"obs": [0] * 7, "acts": [0] * 7, "done": table.done}
    assert Demonstrations.from_trajectories([log], SIX).n_episodes == 3
    shuffled = table.assign(time=range(7)).iloc[[1, 0, 4, 2, 6, 5, 3]]
    assert sorted(times(shuffled, time="time", time_origin="episode")) == [0, 0, 0, 1, 1, 1, 2]
