"""Choices between dated payments: reading them, and every verb on the result."""

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special

import irlnx
from irlnx import Agent, InputError, ambiguity, discounts, rewards
from irlnx.estimation import batches

COLUMNS = {"amounts": ["x1", "x2"], "delays": ["t1", "t2"], "choice": "chose"}
GUESS = Agent(discounts.Hyperbolic(1.0))

CURVES = [
    (discounts.Exponential(0.9), lambda t: 0.9**t),
    (discounts.QuasiHyperbolic(0.7, 0.9), lambda t: np.where(t > 0, 0.7 * 0.9**t, 1)),
    (discounts.Hyperbolic(0.3), lambda t: 1 / (1 + 0.3 * t)),
    (discounts.Rachlin(0.3, 0.6), lambda t: 1 / (1 + 0.3 * t**0.6)),
    (discounts.ConstantSensitivity(0.3, 0.6), lambda t: np.exp(-((0.3 * t) ** 0.6))),
]


def trials(subjects=6, each=40, seed=0):
    """Every trial is different, and delays are not whole."""
    rng, n = np.random.default_rng(seed), subjects * each
    t1 = rng.uniform(0, 3, n) * (rng.random(n) < 0.5)
    rows = pd.DataFrame(
        {"subject": np.arange(n) // each + 1, "x1": rng.uniform(5, 10, n), "t1": t1}
    )
    rows = rows.assign(x2=rows.x1 * rng.uniform(1, 3, n), t2=t1 + rng.uniform(0.2, 20, n)).round(4)
    gap = rows.x2 / (1 + 0.1 * rows.t2) - rows.x1 / (1 + 0.1 * rows.t1)
    return rows.assign(chose=(rng.random(n) < special.expit(0.5 * gap)).astype(int))


def read(rows, **changes):
    return irlnx.read_choices(rows, **COLUMNS | changes)


def arguments(data, agent=GUESS, kind=rewards.Linear):
    return data.mdp, data.demos, kind(data.features, data.names), agent


def by_hand(rows, weight, curve, utility=lambda x: x, lapse=0):
    gap = weight * (utility(rows.x2) * curve(rows.t2) - utility(rows.x1) * curve(rows.t1))
    return np.log((1 - lapse) * special.expit(gap * (2 * rows.chose - 1)) + lapse / 2).sum()


def hbayesdm(data):
    amounts, delays = ["amount_sooner", "amount_later"], ["delay_sooner", "delay_later"]
    path = data / "hbayesdm/dd_exampleData.txt"
    return irlnx.read_choices(path, amounts, delays, "choice", "subjID")


@pytest.mark.parametrize(("discount", "curve"), CURVES)
def test_the_likelihood_at_real_delays_under_every_stance(discount, curve, x64):
    rows = trials()
    data = read(rows)
    assert data.mdp.n_states == len(rows) + 1
    for stance in ("resolute", "naive", "sophisticated"):
        agent = Agent(discount, stance)
        found = irlnx.log_likelihood(data.mdp, 0.4 * data.features[..., 0], agent, data.demos)
        assert found == pytest.approx(by_hand(rows, 0.4, curve), rel=1e-12)
    times = np.array([0, 0.5, 1.5])
    assert_allclose(discount(times), curve(times))


@pytest.mark.parametrize(("discount", "curve"), CURVES[3:])
def test_the_new_discounts_in_a_sequential_world(discount, curve, x64):
    task = irlnx.envs.random_acyclic(0)
    table = discounts.Vector(curve(np.arange(20.0)))
    for stance in ("resolute", "sophisticated"):
        one, other = (
            irlnx.q_values(task.mdp, task.reward, Agent(d, stance)) for d in (discount, table)
        )
        assert_allclose(one, other, atol=1e-12)


def test_a_power_utility_and_a_lapse_rate_against_scipy():
    rows = trials(10, 200)
    lapses = np.random.default_rng(1).random(len(rows)) < 0.1
    rows["chose"] ^= lapses

    def loss(x):
        return -by_hand(rows, x[0], lambda t: 1 / (1 + x[2] * t), lambda v: v ** x[1], x[3])

    best = optimize.minimize(
        loss, [0.5, 1, 0.1, 0.2], bounds=[(1e-3, 9)] * 3 + [(0, 0.9)], tol=1e-14
    )
    agent = GUESS.replace(lapse=0.02)
    found = irlnx.fit(*arguments(read(rows), agent, rewards.Power), learn=["k", "lapse"])
    assert found.log_likelihood == pytest.approx(-best.fun, abs=1e-5)
    assert_allclose(found.table.estimate, best.x, rtol=2e-3)
    assert np.log(found.predict().probability).sum() == pytest.approx(found.log_likelihood)


@pytest.mark.parametrize("discount", [discounts.Hyperbolic(1.0), irlnx.aggregators.Max()])
def test_lapses_mix_in_the_available_actions(discount):
    gym = irlnx.envs.gym()
    agent = Agent(discount)
    plain, lapsing = (
        irlnx.policy(gym.mdp, gym.reward, agent.replace(lapse=x)) for x in (None, 0.2)
    )
    live = gym.mdp.available[:-1]
    assert_allclose(
        lapsing[:-1], 0.8 * plain[:-1] + 0.2 * live / live.sum(1, keepdims=True), atol=1e-6
    )
    assert "lapse" not in agent.params


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (("FALSE", "TRUE"), None),
        ((False, True), None),
        (("0.0", "1.0"), None),
        (("no", "Yes "), None),
        (("SS", "LL"), None),
        (("x1", "X2"), None),
        ((1, 2), [1, 2]),
        (("B", "NA"), ["B", "NA"]),
    ],
)
def test_ways_of_writing_a_choice(words, options, tmp_path):
    rows = trials()
    written = rows.assign(chose=np.array(words, object)[rows.chose])
    written.loc[[3, 50], "chose"] = None
    written.to_csv(tmp_path / "rows.csv", sep=";", decimal=",", index=False)
    for source in (written, tmp_path / "rows.csv"):
        data, clean = read(source, options=options), read(rows.drop([3, 50]))
        assert data.unanswered == 2 and data.mdp.states.equals(clean.mdp.states)
        assert_allclose(data.demos.counts(), clean.demos.counts())
        assert_allclose(data.table.x2, rows.x2.drop([3, 50]))


def test_sooner_and_later_follow_the_delays_when_sides_change():
    rows = trials()
    words = rows.assign(chose=np.where(rows.chose, "later", "sooner"))
    words.loc[::2, ["x1", "t1", "x2", "t2"]] = rows.loc[::2, ["x2", "t2", "x1", "t1"]].to_numpy()
    fits = [irlnx.fit(*arguments(read(x)), learn="k") for x in (rows, words)]
    assert fits[0].params == pytest.approx(fits[1].params)


def test_three_options_of_which_one_may_be_absent(x64):
    rows = pd.DataFrame({"b": [12, 14], "c": [20, None], "when": [9.5, None], "chose": [2, 0]})
    data = irlnx.read_choices(rows, [10, "b", "c"], [0, 1.5, "when"], "chose")
    first, second = np.array([10, 12 / 2.5, 20 / 10.5]), np.array([10, 14 / 2.5])
    expected = special.log_softmax(first)[2] + special.log_softmax(second)[0]
    found = irlnx.log_likelihood(data.mdp, data.features[..., 0], GUESS, data.demos)
    assert found == pytest.approx(expected)
    with pytest.raises(InputError, match="row 1: option 2 was chosen, but its cells are empty"):
        irlnx.read_choices(rows.assign(chose=2), [10, "b", "c"], [0, 1.5, "when"], "chose")


@pytest.mark.parametrize(
    ("cell", "changes", "message"),
    [
        (("t2", -1), {}, "line 9: the delay 't2' is -1"),
        (("t2", 1e9), {}, "line 9: .* larger unit"),
        (("chose", 2), {}, r"line 9: 'chose' is '2', which is no option.*options=\[1, 2\]"),
        (("x2", None), {}, "line 9: 'x2' is empty"),
        (None, {"amounts": ["t1", "t2"], "delays": ["x1", "x2"]}, r"line \d+: .* swapped"),
        (None, {"amounts": ["x2", "x1"]}, "line 2: the sooner payment is the larger"),
        (None, {"delays": ["t1", "x2"]}, "'x2' is named for two things"),
        (None, {"amounts": ["x1", "X3"]}, "no column 'X3'"),
        (None, {"amounts": "x1"}, "two or more options"),
    ],
)
def test_bad_tables_are_refused_with_the_line(cell, changes, message, tmp_path):
    rows = trials()
    if cell:
        rows.loc[7, cell[0]] = cell[1]
    rows.to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "rows.csv", **changes)


def test_a_row_with_no_payment_is_not_an_unanswered_trial(tmp_path):
    path = tmp_path / "trials.csv"
    path.write_text("screen,x,t,y\nwelcome,,,\ntrial,12,7,1\ntrial,15,9,\nThank you\n")
    data = irlnx.read_choices(path, [10, "x"], [0, "t"], "y")
    assert (data.demos.n_decisions, data.unanswered) == (1, 1)


def test_choices_coded_the_other_way_are_noted():
    rows = trials()
    assert "order of amounts=" in irlnx.fit(
        *arguments(read(rows.assign(chose=1 - rows.chose))), learn="k"
    ).summary().replace("\n ", "")
    assert len(read(rows, amounts=["x2", "x1"], check=False).table) == len(rows)


@hypothesis.given(st.integers(0, 10**6), st.sampled_from([1e-3, 1, 1000]))
def test_the_order_of_rows_and_the_unit_of_time_change_nothing(seed, unit):
    rows = trials(seed=seed)
    other = rows.sample(frac=1, random_state=0).assign(t1=rows.t1 * unit, t2=rows.t2 * unit)
    one, two = (irlnx.fit(*arguments(read(x)), learn="k") for x in (rows, other))
    assert two.log_likelihood == pytest.approx(one.log_likelihood, abs=1e-6)
    assert two.params["k"] * unit == pytest.approx(one.params["k"], rel=1e-4)


def test_the_other_verbs_respect_the_delays(x64, tmp_path):
    data = read(trials(1))
    mdp, reward = data.mdp, data.features[..., 0]
    q, policy = reward / (1 + mdp.delays), irlnx.policy(mdp, reward, GUESS)
    assert_allclose(irlnx.evaluate(mdp, reward, policy, GUESS.discount), (policy * q).sum(1))
    shaped = ambiguity.shape(mdp, reward, GUESS, np.arange(mdp.n_states))
    assert_allclose(irlnx.policy(mdp, shaped, GUESS), policy, atol=1e-10)
    assert len(ambiguity.null_space(mdp, reward, GUESS)) == mdp.n_states - 1
    demos = irlnx.simulate(0, mdp, reward, GUESS, 20_000)
    assert demos.counts()[:, 1].sum() / 20_000 == pytest.approx(
        float(mdp.initial @ policy[:, 1]), abs=0.01
    )
    irlnx.save(tmp_path / "data", [data, GUESS.replace(lapse=0.1)])
    loaded, agent = irlnx.load(tmp_path / "data")
    assert_allclose(irlnx.q_values(loaded.mdp, reward, agent), q)
    assert agent.lapse == 0.1 and loaded.table.equals(data.table)
    for refused in (
        lambda: irlnx.policy(mdp, reward, Agent(irlnx.aggregators.Sum(0.9))),
        lambda: irlnx.policy(mdp, reward, Agent(discounts.Vector([1, 0.5]))),
        lambda: irlnx.expected_score(mdp, reward, policy, irlnx.aggregators.Max()),
        lambda: irlnx.learning.MDPSampler(mdp, reward),
        lambda: mdp.with_horizon(3),
    ):
        with pytest.raises(InputError, match=r"delay|dated"):
            refused()


@pytest.fixture(scope="module")
def uneven():
    """Subject 1 has four times the trials of the others."""
    rows = trials(13, 30)
    rows["subject"] = (rows.subject - 3).clip(1)
    return rows, read(rows)


@pytest.mark.parametrize("covariance", ["hessian", "cluster"])
def test_a_subject_costs_their_own_trials_and_gets_their_own_fit(uneven, covariance):
    rows, data = uneven
    batch = irlnx.fit_many(*arguments(data), learn="k", covariance=covariance)
    members = batches.members(batch._spec, None)
    assert sorted(x.objectives[0].counts.size for x in members) == [60, 240]
    for name in (1, 5):
        alone = irlnx.fit(
            *arguments(read(rows[rows.subject == name])), learn="k", covariance=covariance
        )
        pd.testing.assert_frame_equal(batch[name].table, alone.table, rtol=1e-5)


def test_intervals_by_subject_are_where_the_profile_falls(uneven):
    rows, data = uneven
    batch = irlnx.fit_many(*arguments(data), learn="k")
    ends = batch.intervals("profile", names="k").droplevel("parameter")
    for name in (1, 4):
        for k in ends.loc[name, ["low", "high"]]:
            own = rows[rows.subject == name]
            best = optimize.minimize_scalar(
                lambda b, k=k, own=own: -by_hand(own, b, lambda t: 1 / (1 + k * t)), (0, 1)
            )
            assert batch[name].log_likelihood + best.fun == pytest.approx(1.92, abs=0.03)
    assert_allclose(
        batch.intervals("wald").loc[4, ["low", "high"]], batch[4].intervals("wald")[["low", "high"]]
    )


def test_the_best_model_for_each_subject():
    rows = trials(2, 400)
    second = rows.subject == 2
    gap = rows.x2 * 0.93**rows.t2 - rows.x1 * 0.93**rows.t1
    rows.loc[second, "chose"] = (
        np.random.default_rng(0).random(len(rows)) < special.expit(3 * gap)
    )[second] * 1
    agents = {"hyperbolic": GUESS, "exponential": Agent(discounts.Exponential(0.9))}
    data = read(rows)
    found = irlnx.compare(*arguments(data, agents), learn=["k", "gamma"], folds=None).by_subject()
    assert found.best.tolist() == ["hyperbolic", "exponential"]
    alone = irlnx.fit(*arguments(read(rows[second])), learn="k")
    assert found["bic(hyperbolic)"][2] == pytest.approx(2 * np.log(400) - 2 * alone.log_likelihood)


def test_a_ridge_to_infinity_is_followed_in_few_steps():
    """These choices are best fitted by amount / delay, the limit of a growing k."""
    rows = trials(1, 200).assign(t1=lambda x: x.t1 + 1, t2=lambda x: x.t1 + x.t2 / 8)
    gap = (rows.x2 / rows.t2**1.5 - rows.x1 / rows.t1**1.5) / 2
    rows["chose"] = (np.random.default_rng(0).random(len(rows)) < special.expit(gap)) * 1
    found = irlnx.fit(*arguments(read(rows)), learn="k")
    limit = optimize.minimize_scalar(lambda b: -by_hand(rows, b, lambda t: 1 / t), (0, 1))
    assert found.log_likelihood == pytest.approx(-limit.fun, abs=1e-4)
    assert found.steps < 200 and found.table.status["k"] != "ok"


@pytest.mark.parametrize(
    ("discount", "estimates", "log_likelihood"),
    [
        (discounts.Hyperbolic(1.0), {"amount": 0.303380, "k": 0.0161814}, -1048.97124),
        (discounts.Exponential(0.9), {"amount": 0.232268, "r": 0.0083180}, -1074.28705),
        (
            discounts.QuasiHyperbolic(0.9, 0.9),
            {"amount": 0.258777, "r": 0.0078284, "present_bias": 0.940324},
            -1072.49704,
        ),
    ],
)
def test_hbayesdm_pooled(data, discount, estimates, log_likelihood):
    found = irlnx.fit(*arguments(hbayesdm(data), Agent(discount)), learn=list(discount.params))
    params = found.params | {"r": -np.log(found.params.get("gamma", 1))}
    assert {name: params[name] for name in estimates} == pytest.approx(estimates, rel=2e-5)
    assert found.log_likelihood == pytest.approx(log_likelihood, abs=1e-5)


def test_hbayesdm_subject_1(data):
    found = irlnx.fit_many(*arguments(hbayesdm(data)), learn="k")[1]
    assert found.params == pytest.approx({"amount": 0.875479, "k": 0.0034349}, rel=2e-5)
    assert found.log_likelihood == pytest.approx(-18.81263, abs=1e-5)


def test_hbayesdm_classes(data):
    two, three = (
        irlnx.fit_population(*arguments(hbayesdm(data), dict.fromkeys(names, GUESS)), learn=["k"])
        for names in ("ab", "abc")
    )
    expected = {"amount": 0.342340, "k[a]": 0.0090500, "k[b]": 0.0251482, "share[a]": 0.45433}
    assert {name: two.params[name] for name in expected} == pytest.approx(expected, rel=2e-5)
    assert [two.log_likelihood, three.log_likelihood] == pytest.approx(
        [-967.28665, -955.92460], abs=1e-5
    )


def test_hbayesdm_random_effect(data):
    found = irlnx.fit_population(*arguments(hbayesdm(data)), learn=["k"], varying=["k"])
    amount, k, spread = found.params.values()
    assert [amount, np.log(k), spread] == pytest.approx([0.354716, -4.17497, 0.64299], rel=2e-5)
    assert found.log_likelihood == pytest.approx(-958.74802, abs=1e-5)


def test_ericson(data):
    found = irlnx.datasets.delay_choices(folder=data)
    assert (found.demos.n_decisions, found.unanswered, len(found.demos.subjects)) == (
        23_131,
        369,
        939,
    )
    pooled = irlnx.fit(*arguments(found), learn=["k"])
    assert pooled.params == pytest.approx({"amount": 0.00025419, "k": 0.062326}, rel=2e-5)
    assert pooled.log_likelihood == pytest.approx(-15865.07161, abs=1e-5)
    formula = {"covariates": {"k": "C(Condition)"}, "subjects": found.table}
    split = irlnx.fit_population(*arguments(found), learn=["k"], **formula)
    expected = [0.085010, 0.074795, 0.083210, 0.016137, 0.058622]
    assert_allclose(split.by_covariates("k").estimate, expected, rtol=5e-5)
    assert split.log_likelihood == pytest.approx(-15835.78340, abs=1e-5)


def test_a_few_large_amounts_do_not_hide_the_optimum(data):
    """This subject's amounts run from cents to tens of thousands."""
    rows = irlnx.datasets.delay_choices(folder=data).table.query("Subject == 47")
    rows = rows.dropna(subset="LaterOptionChosen")
    found = irlnx.read_choices(rows, ["X1", "X2"], ["T1", "T2"], "LaterOptionChosen")
    fitted = irlnx.fit(*arguments(found, Agent(discounts.Hyperbolic(0.1))), learn=["k"])
    x1, x2, t1, t2, later = rows[["X1", "X2", "T1", "T2", "LaterOptionChosen"]].to_numpy(float).T
    k, size = np.logspace(-4, 6, 400)[:, None], np.logspace(-6, 6, 400)
    weight = np.r_[-size, size][:, None, None]
    gap = x2 / (1 + k * t2) - x1 / (1 + k * t1)
    best = special.log_expit(weight * gap * (2 * later - 1)).sum(-1).max()
    assert fitted.log_likelihood == pytest.approx(best, abs=0.01)
