"""Decisions that are known only by where they led, against sums over actions in NumPy."""

import math

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies
from scipy import optimize, special

import irlnx
from irlnx import MDP, Agent, Demonstrations, InputError, discounts, envs
from irlnx.rewards import Linear, Unknown
from tests.oracle import Oracle

TASK = envs.random_cyclic(1, states=5, successors=3, horizon=4)
WORLD = TASK.mdp
MOVES = WORLD.matrix.toarray().reshape(5, 3, 5)


def record(seed, episodes, hidden):
    """A table in which about the share `hidden` of the actions is missing."""
    agent = Agent(discounts.Hyperbolic(0.5), backup="soft")
    table = irlnx.simulate(seed, WORLD, TASK.reward, agent, episodes).to_frame()
    is_hidden = np.random.default_rng(seed).random(len(table)) < hidden
    return table.assign(action=table["action"].astype("Int64").mask(is_hidden))


def joint(table, reward, stance="sophisticated"):
    """For each row that is a decision, the chance of each action together with what was seen."""
    oracle = Oracle(WORLD, reward, lambda t: 1 / (1 + 0.5 * t), "soft")
    q = (
        oracle.resolute(4)
        if stance == "resolute"
        else [getattr(oracle, stance)(4 - t) for t in range(4)]
    )
    rows = table.assign(after=table.groupby("episode")["state"].shift(-1))
    rows = rows.dropna(subset=["action", "after"], how="all")
    by_move = MOVES[rows["state"], :, rows["after"].fillna(0).astype(int)]
    action = rows["action"].fillna(-1).to_numpy(int)[:, None]
    seen = np.where(action < 0, by_move, action == np.arange(3))
    return special.softmax(q, -1)[rows["time"], rows["state"]] * seen


@pytest.mark.parametrize(
    ("stance", "hidden"), [("naive", 1), ("sophisticated", 0.5), ("resolute", 0.5)]
)
@hypothesis.settings(max_examples=5)
@hypothesis.given(strategies.integers(0, 1000))
def test_the_likelihood_against_brute_force(stance, hidden, seed):
    table, reward = record(0, 20, hidden), np.random.default_rng(seed).normal(size=(5, 3))
    given = {"action": None} if hidden == 1 else {"hidden_actions": True}
    demos = Demonstrations.from_table(table, WORLD, **given)
    agent = Agent(discounts.Hyperbolic(0.5), stance, backup="soft")
    expected = np.log(joint(table, reward, stance).sum(1)).sum()
    assert irlnx.log_likelihood(WORLD, reward, agent, demos) == pytest.approx(expected, rel=1e-5)


def test_a_fit_finds_the_maximum_and_the_posterior_of_each_action(tmp_path):
    table = record(1, 150, 0.8)
    demos = Demonstrations.from_table(table, WORLD, hidden_actions=True)
    agent = Agent(discounts.Hyperbolic(0.5), "resolute", backup="soft")
    irlnx.save(tmp_path / "fit.irlnx", irlnx.fit(WORLD, demos, Linear(TASK.features), agent))
    result = irlnx.load(tmp_path / "fit.irlnx")
    best = optimize.minimize(
        lambda x: -np.log(joint(table, TASK.features @ x, "resolute").sum(1)).sum(), np.zeros(3)
    )
    np.testing.assert_allclose(result.table["estimate"], best.x, atol=1e-3)
    assert result.log_likelihood == pytest.approx(-best.fun)

    expected, found = joint(table, result.reward, "resolute"), result.predict()
    np.testing.assert_allclose(found["probability"], expected.sum(1), rtol=1e-5)
    posterior = found[[f"posterior[{action}]" for action in range(3)]]
    np.testing.assert_allclose(posterior, expected / expected.sum(1, keepdims=True), atol=1e-6)
    again = Demonstrations.from_table(result.demos.to_frame(), WORLD, hidden_actions=True)
    pd.testing.assert_frame_equal(again.to_frame(), demos.to_frame())


def test_two_states_that_no_action_joins_are_refused_with_their_row(tmp_path):
    (tmp_path / "seen.csv").write_text("episode,state\n0,0\n0,1\n1,0\n1,2\n")
    ring = MDP.from_dense(np.stack([np.eye(3), np.roll(np.eye(3), 1, 1)], 1))
    with pytest.raises(InputError, match=r"line [45].*state 0.*state 2"):
        Demonstrations.from_table(tmp_path / "seen.csv", ring, action=None)


def test_a_record_that_leaves_out_the_ends_of_episodes_is_refused():
    table = pd.DataFrame({"episode": [0, 0, 1], "state": ["s0", "s1", "s0"]})
    with pytest.raises(InputError, match="Add a last row with the state in which each one ended"):
        Demonstrations.from_table(table, envs.gym().mdp, action=None)


def semester():
    """The world and the model of students who must earn 14 units in 16 weeks."""

    def step(x, tried, params):
        p = params["efficacy"]
        return [
            (math.comb(tried, n) * p**n * (1 - p) ** (tried - n), {"units": x["units"] + n})
            for n in range(tried + 1)
        ]

    mdp = MDP.from_function(
        step,
        {"units": range(23)},
        range(23),
        available=lambda x, tried: x["units"] + tried <= 22,
        initial={"units": 0},
        horizon=16,
        final=True,
        unknowns={"efficacy": Unknown(0.5, low=0, high=1)},
    )
    model = Linear.from_function(
        lambda x, tried: {"effort": tried},
        mdp,
        final=lambda x: {"credit": (x["units"] >= 14) * (42 + x["units"])},
    )
    return mdp, model


@pytest.fixture(scope="module")
def students(data):
    mdp, model = semester()
    weeks = pd.read_csv(data / "procrastination" / "weeks.csv")
    demos = [
        Demonstrations.from_table(own.rename(columns={"subject": "episode"}), mdp, action=None)
        for _, own in weeks.groupby("cluster")
    ]
    return mdp, model, demos


def test_procrastination_has_the_published_likelihoods(students, data, x64):
    mdp, model, demos = students
    for own, row in zip(
        demos, pd.read_csv(data / "procrastination/published.csv").itertuples(), strict=True
    ):
        world = mdp._with_params({"efficacy": row.efficacy})
        reward = model({"effort": row.effort, "credit": 1.0})
        found = irlnx.log_likelihood(
            world, reward, Agent(discounts.Exponential(row.gamma), beta=5), own
        )
        assert -found == pytest.approx(row.nll, abs=1e-3)


def test_procrastination_is_fitted_from_default_starts(students):
    mdp, model, demos = students
    agent, options = Agent(discounts.Exponential(0.9), beta=5), {"fixed": {"credit": 1.0}}
    fits = [irlnx.fit(mdp, x, model, agent, learn=["gamma", "efficacy"], **options) for x in demos]
    assert -sum(fit.log_likelihood for fit in fits) <= 3141.59


def test_the_search_crosses_the_plateau_where_effort_costs_nothing(students):
    mdp, model, demos = students
    agent, options = Agent(discounts.Exponential(0.9), beta=5), {"fixed": {"credit": 1.0}}
    found = irlnx.fit(mdp, demos[1], model, agent, learn=["gamma", "efficacy"], **options)
    assert -found.log_likelihood <= 264.389


def test_trips_with_hidden_actions_need_the_rows_of_their_arrivals():
    line = MDP.from_dense(np.eye(4)[np.clip(np.arange(4)[:, None] + [-1, 1], 0, 3)])
    rows = pd.DataFrame({"episode": [0, 0, 0, 1, 1], "state": [1, 2, 3, 1, 0]})
    rows["goal"] = [3, 3, 3, 0, 0]
    assert Demonstrations.from_table(rows, line, action=None, goal="goal").n_decisions == 3
    with pytest.raises(InputError, match="no episode has a row for its goal"):
        Demonstrations.from_table(rows.iloc[[0, 1, 3]], line, action=None, goal="goal")


def test_errors_about_missing_actions_say_how_to_hide_them():
    rows = record(0, 3, 1.0)
    with pytest.raises(InputError, match="hidden_actions=True"):
        Demonstrations.from_table(rows, WORLD)
    with pytest.raises(InputError, match="action=None"):
        Demonstrations.from_table(rows.drop(columns="action"), WORLD)
    with pytest.raises(InputError, match="unknowns="):
        irlnx.estimate_world(rows, action=None)
