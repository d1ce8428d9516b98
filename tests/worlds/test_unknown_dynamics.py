"""Transition parameters and beliefs about them, against a likelihood written in NumPy."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

import irlnx
from irlnx import MDP, Agent, Demonstrations, InputError, ambiguity, discounts
from irlnx.rewards import Linear, Unknown

AGENT = Agent(discounts.Exponential(0.9), backup="soft")
HORIZON, TOP = 5, 3
WEIGHTS = {"effort": -1.0, "level": 1.2}


def step(x, action, params):
    up = params["luck"] * (action == "try")
    return [(up, {"level": np.minimum(x["level"] + 1, TOP)}), (1 - up, {})]


def features(x, action):
    return {"effort": action == "try", "level": x["level"]}


def ladder(luck, step=step, **keywords):
    unknowns = {"luck": Unknown(luck, low=0, high=1)}
    keywords = {"initial": {"level": 0}, "horizon": HORIZON} | keywords
    return MDP.from_function(
        step, {"level": range(TOP + 1)}, ["rest", "try"], unknowns=unknowns, **keywords
    )


def by_hand(table, effort, level, luck, believed):
    """The log-likelihood of the choices and of the moves between a table's rows."""
    q, value = np.zeros((HORIZON, TOP + 1, 2)), np.zeros(TOP + 1)
    for t in reversed(range(HORIZON)):
        above = value[np.minimum(np.arange(TOP + 1) + 1, TOP)]
        q[t] = level * np.arange(TOP + 1)[:, None] + 0.9 * value[:, None]
        q[t, :, 1] += effort + 0.9 * believed * (above - value)
        value = logsumexp(q[t], 1)
    tried = (table["action"] == "try").to_numpy()
    total = (q - logsumexp(q, 2, keepdims=True))[table["time"], table["level"], tried * 1].sum()
    rose = -table.groupby("episode")["level"].diff(-1)[tried & (table["level"] < TOP)].dropna()
    return total + np.log(np.where(rose, luck, 1 - luck)).sum()


@pytest.fixture(scope="module")
def table():
    mdp = ladder(0.4)
    reward = Linear.from_function(features, mdp)(WEIGHTS)
    return irlnx.simulate(0, mdp, reward, AGENT, 400, believed={"luck": 0.4}).to_frame()


def test_a_transition_parameter_is_learnt_with_the_reward_and_has_joint_errors(table, tmp_path):
    mdp = ladder(0.7)
    model = Linear.from_function(features, mdp)
    result = irlnx.fit(mdp, Demonstrations.from_table(table, mdp), model, AGENT, learn=["luck"])

    def loss(x):
        return -by_hand(table, *x, x[2])

    found = result.table["estimate"].to_numpy()
    best = minimize(loss, [-1, 1, 0.5], bounds=[(None, None), (None, None), (0.1, 0.9)], tol=1e-12)
    np.testing.assert_allclose(found, best.x, atol=1e-4)
    assert result.log_likelihood == pytest.approx(-best.fun)
    steps = 1e-3 * np.eye(3)
    hessian = [
        [
            loss(found + u + v) - loss(found + u - v) - loss(found - u + v) + loss(found - u - v)
            for u in steps
        ]
        for v in steps
    ]
    np.testing.assert_allclose(
        result.covariance, np.linalg.inv(np.array(hessian) / 4e-6), rtol=1e-3, atol=1e-8
    )

    irlnx.save(tmp_path / "fit.irlnx", result)
    loaded = irlnx.load(tmp_path / "fit.irlnx", own=[step])
    np.testing.assert_allclose(loaded.mdp.matrix.toarray(), ladder(found[2]).matrix.toarray())
    sure = loaded.what_if(params={"luck": 1.0}).groupby(["time", "level", "action"])["visits"].sum()
    assert sure[1, 1].sum() == pytest.approx(sure[0, 0, "try"])

    def other(x, action, params):
        return step(x, action, {"luck": params["luck"] ** 2})

    other.__name__ = "step"
    with pytest.raises(InputError, match="another world"):
        irlnx.load(tmp_path / "fit.irlnx", own=[other])


def test_a_belief_is_a_parameter_of_its_own(x64, table):
    mdp = ladder(0.5)
    demos = Demonstrations.from_table(table, mdp)
    model = Linear.from_function(features, mdp)
    problem = irlnx.Problem(mdp, demos, model, AGENT, learn=["luck", "believed_luck"])
    found = problem.log_likelihood(WEIGHTS | {"luck": 0.3, "believed_luck": 0.8})
    assert found == pytest.approx(by_hand(table, -1, 1.2, 0.3, 0.8))
    for world in (mdp.with_belief({"luck": 0.8}), mdp.with_belief(ladder(0.8))):
        held = irlnx.Problem(world, demos, model, AGENT, learn=["luck"])
        assert held.log_likelihood(WEIGHTS | {"luck": 0.3}) == pytest.approx(found)


def test_subjects_may_differ_in_their_luck(x64, table):
    mdp = ladder(0.5)
    table = table[table["episode"] < 40]
    demos = Demonstrations.from_table(table.assign(subject=table["episode"] % 2), mdp)
    reward = Linear.from_function(features, mdp)(WEIGHTS)
    subjects = pd.DataFrame({"subject": [0, 1], "sign": [-1.0, 1.0]})
    problem = irlnx.Problem(
        mdp, demos, reward, AGENT, learn=["luck"], covariates={"luck": "sign"}, subjects=subjects
    )
    lucks = 1 / (1 + np.exp([0.5, -0.5]))
    expected = sum(
        by_hand(table[table["episode"] % 2 == i], -1, 1.2, x, x) for i, x in enumerate(lucks)
    )
    assert problem.log_likelihood({"luck": 0.5, "luck:sign": 0.5}) == pytest.approx(expected)


def test_an_agent_plans_in_its_belief_and_acts_in_the_truth(x64):
    true, believed = ladder(0.2), ladder(0.9)
    reward = Linear.from_function(features, true)(WEIGHTS)
    both = true.with_belief(believed)
    policy = irlnx.policy(believed, reward, AGENT)
    np.testing.assert_allclose(irlnx.policy(both, reward, AGENT), policy)
    np.testing.assert_allclose(irlnx.occupancy(both, policy), irlnx.occupancy(true, policy))
    one = irlnx.simulate(3, true, reward, AGENT, 50, believed=believed).to_frame()
    pd.testing.assert_frame_equal(
        one, irlnx.simulate(3, true, policy=policy, episodes=50).to_frame()
    )
    shaped = ambiguity.shape(both, reward, AGENT, np.arange(true.n_states) % 3)
    np.testing.assert_allclose(irlnx.policy(both, shaped, AGENT), policy)


def test_the_chance_of_an_ending_needs_the_last_state(x64):
    mdp = ladder(0.3, terminal=lambda x: x["level"] == 1, horizon=None)
    reward = np.zeros(mdp.available.shape)
    table = irlnx.simulate(0, mdp, policy=[[0, 1.0]] * 2, episodes=50, steps=3).to_frame()
    problem = irlnx.Problem(
        mdp, Demonstrations.from_table(table, mdp), reward, AGENT, learn=["luck"]
    )
    ended = table["next_level"].sum()
    choices = irlnx.log_likelihood(mdp, reward, AGENT, Demonstrations.from_table(table, mdp))
    moves = ended * np.log(0.3) + (len(table) - ended) * np.log(0.7)
    assert problem.log_likelihood({"luck": 0.3}) == pytest.approx(choices + moves)
    without = Demonstrations.from_table(table.drop(columns="next_level"), mdp)
    with pytest.raises(InputError, match=r"may have ended or been cut short.*next_level"):
        irlnx.Problem(mdp, without, reward, AGENT, learn=["luck"])


def test_only_probabilities_may_depend_on_the_unknowns(table):
    with pytest.raises(InputError, match=r"next value of 'level'.*depends on params"):
        MDP.from_function(
            lambda x, action, params: {"level": x["level"] * params["kept"]},
            {"level": irlnx.Grid([0, 1])},
            ["go"],
            unknowns={"kept": Unknown(0.5)},
        )
    mdp = ladder(0.5, lambda x, action, params: step(x, action, {"luck": np.sqrt(params["luck"])}))
    demos = Demonstrations.from_table(table, mdp)
    with pytest.raises(InputError, match=r"must use jax\.numpy"):
        irlnx.fit(mdp, demos, np.zeros(mdp.available.shape), AGENT, learn=["luck"])


def test_a_changed_world_keeps_the_values_that_it_gives_its_unknowns(table):
    mdp = ladder(0.7)
    model = Linear.from_function(features, mdp)
    result = irlnx.fit(mdp, Demonstrations.from_table(table, mdp), model, AGENT, learn=["luck"])
    expected = irlnx.q_values(ladder(0.9), result.reward, AGENT)[mdp.available]
    for changed in (ladder(0.9), result.mdp.with_belief({"luck": 0.9})):
        np.testing.assert_allclose(result.what_if(changed)["q"], expected, atol=1e-5)
    pd.testing.assert_frame_equal(result.what_if(ladder(result.params["luck"])), result.what_if())
    with pytest.raises(InputError, match=r"as it was before the fit.*params=\{'luck': 0.7\}"):
        result.what_if(ladder(0.7))
    with pytest.raises(InputError, match=r"'luck' must lie in"):
        result.what_if(params={"luck": 1.5})


def test_unknowns_can_be_learnt_under_a_max_backup(table):
    mdp = ladder(0.7)
    agent = Agent(discounts.QuasiHyperbolic(0.8, 0.9), risk=irlnx.risk.Entropic(0.1))
    demos = Demonstrations.from_table(table, mdp)
    problem = irlnx.Problem(mdp, demos, Linear.from_function(features, mdp), agent, learn=["luck"])
    result = problem.fit()
    assert result.log_likelihood == pytest.approx(
        float(problem.log_likelihood(result.params)), 1e-5
    )
    assert result.params["luck"] == pytest.approx(0.4, abs=0.06)


def test_an_outcome_is_kept_if_it_can_occur_only_far_from_the_start():
    def saturating(x, action, params):
        return step(x, action, {"luck": jnp.minimum(params["luck"] * (1 + x["level"]), 1)})

    assert len(ladder(0.6, saturating).transitions) == len(ladder(0.1, saturating).transitions)
    with pytest.raises(InputError, match=r"step\(x, action, params\)"):
        ladder(0.5, lambda x, action: {})
