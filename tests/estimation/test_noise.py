"""Default errors count every source of noise: subjects, sampling weights and estimated dynamics."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, special, stats

import irlnx
from benchmarks.calibration import answers, arguments
from irlnx import Agent, InputError, discounts, rewards

STATES = 12
X = np.random.default_rng(0).normal(size=(STATES, 2))
MOVES = np.zeros((STATES + 1, 2, STATES + 1))
MOVES[..., STATES] = 1
WORLD = irlnx.MDP.from_dense(MOVES, [STATES])
MODEL = rewards.Linear(np.pad(X[:, None], ((0, 1), (1, 0), (0, 0))), ["a", "b"])
AGENT = Agent(discounts.Exponential(1.0))


def choices(seed, people, each=40):
    """Logit choices of people who differ in both weights, and who each have a sampling weight."""
    rng = np.random.default_rng(seed)
    subject, state = np.arange(people).repeat(each), rng.integers(STATES, size=people * each)
    odds = np.sum(X[state] * rng.normal([1, -0.5], 0.7, (people, 2))[subject], 1)
    action = (rng.logistic(size=len(odds)) < odds).astype(int)
    weight = rng.choice([0.5, 1, 4], people)[subject]
    columns = {"subject": subject, "state": state, "action": action, "w": weight}
    return pd.DataFrame(columns).rename_axis("episode").reset_index()


def fitted(rows, weight=None, **options):
    demos = irlnx.Demonstrations.from_table(rows, WORLD, weight=weight)
    return irlnx.fit(WORLD, demos, MODEL, AGENT, **options)


def by_hand(rows, weights, unit):
    """A weighted logit's estimate, inverse Hessian and leverage-corrected sandwich, in SciPy."""
    x, y = X[rows["state"]], rows["action"].to_numpy()
    best = optimize.root(
        lambda b: x.T @ (weights * (y - special.expit(x @ b))), [0, 0], tol=1e-12
    ).x
    p = special.expit(x @ best)
    scores, bread = x * (y - p)[:, None], np.linalg.inv(x.T * weights * p * (1 - p) @ x)
    information, totals = x.T * weights * p * (1 - p), []
    for own in (unit == label for label in np.unique(unit)):
        leverage = information[:, own] @ x[own] @ bread
        totals.append(
            np.linalg.solve(linalg.sqrtm(np.eye(2) - leverage), weights[own] @ scores[own])
        )
    return best, bread, bread @ np.transpose(totals) @ totals @ bread


@pytest.mark.parametrize("people", [2, 7, 40])
def test_subjects_are_the_independent_units_by_default(people):
    rows = choices(people, people)
    result = fitted(rows)
    best, bread, sandwich = by_hand(rows, np.ones(len(rows)), rows["subject"].to_numpy())
    assert_allclose(result.table["estimate"], best, atol=1e-6)
    assert_allclose(result.covariance, sandwich, rtol=1e-5)
    assert f"cluster ({people} clusters)" in result.summary()
    reach = (result.intervals("wald")["high"] - best) / result.table["stderr"]
    assert np.all(reach >= stats.t.ppf(0.975, people - 1) - 1e-4)
    assert np.all(reach <= stats.t.ppf(0.975, max(people / 3, 1)) + 1e-4)
    assert_allclose(fitted(rows, covariance="hessian").covariance, bread, rtol=1e-5)
    assert_allclose(fitted(rows.assign(subject="one")).covariance, bread, rtol=1e-5)


def test_a_population_has_the_errors_of_the_pooled_fit_that_it_equals():
    rows = choices(8, 9).assign(x=lambda x: (x["subject"] < 2).astype(float))
    people = rows.groupby("subject")[["x"]].first()
    demos = irlnx.Demonstrations.from_table(rows, WORLD)
    result = irlnx.fit_population(
        WORLD, demos, MODEL, AGENT, covariates={"a": "x"}, subjects=people
    )
    # Two copies of the world, with a feature in the second alone, state the same model.
    both = irlnx.MDP.from_dense(np.eye(25)[[[24, 24]] * 25], [24])
    features = np.zeros((25, 2, 3))
    features[:24, 1, :2], features[12:24, 1, 2] = np.tile(X, (2, 1)), X[:, 0]
    demos = irlnx.Demonstrations.from_table(rows.eval("state = state + 12 * x"), both)
    pooled = irlnx.fit(both, demos, rewards.Linear(features, ["a", "b", "a:x"]), AGENT)
    assert_allclose(result.table["stderr"][pooled.table.index], pooled.table["stderr"], rtol=1e-5)
    # With two subjects in one group, their difference has little more than one degree of freedom.
    test = result.contrast({"a:x": 1})
    assert (test["high"] - test["estimate"]) / test["stderr"] > stats.t.ppf(0.975, 3)


def test_criteria_charge_for_effective_parameters_and_count_subjects():
    rows = choices(0, 40)
    _, bread, sandwich = by_hand(rows, np.ones(len(rows)), rows["subject"].to_numpy())
    effective, demos = np.trace(np.linalg.solve(bread, sandwich)), fitted(rows).demos
    assert effective > 4
    row = irlnx.compare(WORLD, demos, MODEL, {"one": AGENT}, folds=None).table.iloc[0]
    assert row["bic"] == pytest.approx(effective * np.log(40) - 2 * row["log_likelihood"])
    assert row["aic"] == pytest.approx(2 * effective - 2 * row["log_likelihood"])
    old = irlnx.compare(WORLD, demos, MODEL, {"one": AGENT}, folds=None, covariance="hessian")
    assert old.table["bic"].item() == pytest.approx(2 * np.log(1600) - 2 * row["log_likelihood"])


def test_a_weight_that_one_subject_alone_informs_has_no_error():
    rows = choices(1, 10)
    rows = rows[(rows["state"] > 0) | (rows["subject"] == 3)]
    features = np.concatenate([MODEL.features, np.zeros((STATES + 1, 2, 1))], -1)
    features[0, 1, 2] = 1
    rows = pd.concat(
        [rows, pd.DataFrame({"episode": [-1, -2], "subject": 3, "state": 0, "action": [0, 1]})]
    )
    demos = irlnx.Demonstrations.from_table(rows, WORLD)
    result = irlnx.fit(WORLD, demos, rewards.Linear(features), AGENT)
    assert result.table["status"].tolist() == ["ok", "ok", "few clusters"]
    assert result.intervals().loc["w2", ["low", "high"]].isna().all()


@pytest.mark.parametrize("unit", ["subject", "episode"])
def test_sampling_weights_get_the_errors_that_they_need(unit, tmp_path):
    rows = choices(2, 30)
    rows = rows if unit == "subject" else rows.drop(columns="subject")
    result = fitted(rows, "w")
    best, _, sandwich = by_hand(rows, rows["w"].to_numpy(), rows[unit].to_numpy())
    assert_allclose(result.table["estimate"], best, atol=1e-6)
    assert_allclose(result.covariance, sandwich, rtol=1e-5)
    assert result.n_decisions == 1200
    rescaled = fitted(rows.assign(w=1000 * rows["w"]), "w")
    assert_allclose(
        rescaled.intervals()[["low", "high"]], result.intervals()[["low", "high"]], 1e-5
    )
    irlnx.save(tmp_path / "fit.irlnx", result)
    again = irlnx.load(tmp_path / "fit.irlnx")
    pd.testing.assert_frame_equal(again.intervals(), result.intervals())
    halves = [again.demos[:500], again.demos[500:]]
    assert irlnx.Demonstrations.concatenate(halves).to_frame()["weight"].equals(rows["w"])


def test_weights_act_as_repeats_in_populations_and_in_agents_who_remember():
    rows = choices(3, 12, 20).assign(w=lambda x: 1 + x["subject"] % 2)
    twice = pd.concat([rows, rows[rows["w"] == 2].assign(subject=lambda x: x["subject"] + 100)])
    weighted = irlnx.Demonstrations.from_table(rows, WORLD, weight="w")
    repeated = irlnx.Demonstrations.from_table(twice, WORLD)
    one, two = (
        irlnx.fit_population(WORLD, x, MODEL, AGENT, varying="a") for x in (weighted, repeated)
    )
    assert_allclose(one.table["estimate"], two.table["estimate"], atol=2e-3)
    assert np.all(one.table["stderr"] > two.table["stderr"])

    task, agent = irlnx.envs.gym(), Agent(irlnx.aggregators.Max(), "resolute", expectation="exact")
    log = irlnx.simulate(0, task.mdp, task.reward, agent, 30).to_frame()
    log["w"] = 1 + log["episode"] % 2
    twice = pd.concat([log, log[log["w"] == 2].assign(episode=lambda x: x["episode"] + 100)])
    means = [
        irlnx.log_likelihood(task.mdp, task.reward, agent, x) / x.n_decisions
        for x in (
            irlnx.Demonstrations.from_table(log, task.mdp, weight="w"),
            irlnx.Demonstrations.from_table(twice, task.mdp),
        )
    ]
    assert_allclose(*means, rtol=1e-5)


def test_each_member_of_a_batch_has_the_errors_that_it_would_have_alone():
    parts = [choices(4, 9), choices(5, 1, 200), choices(6, 5)]
    alone = [fitted(rows, weight) for rows, weight in zip(parts, [None, None, "w"], strict=True)]
    batch = irlnx.fit_many(WORLD, [x.demos for x in alone], MODEL, AGENT)
    for i, result in enumerate(alone):
        assert_allclose(batch[i].covariance, result.covariance, rtol=1e-5)
        assert_allclose(batch.intervals().loc[i, "low"], result.intervals()["low"], rtol=1e-4)
    own = irlnx.fit_many(WORLD, alone[2].demos, MODEL, AGENT)
    assert_allclose(own[0].covariance, fitted(parts[2].query("subject == 0")).covariance, rtol=1e-5)


def test_bad_weights_are_refused_with_their_place():
    rows = choices(7, 4, 5)
    with pytest.raises(InputError, match=r"row 3.*'w' is 0, and must be above zero"):
        fitted(rows.assign(w=rows["w"].mask(rows.index == 3, 0)), "w")
    with pytest.raises(InputError, match=r"row 1.*'w' is 2, but it is 1 in .*row 0.*same episode"):
        fitted(rows.assign(episode=0, w=rows.index + 1), "w")
    uneven = irlnx.Demonstrations.from_table(rows.assign(w=rows.index + 1), WORLD, weight="w")
    with pytest.raises(InputError, match="Subject 0 has several sampling weights"):
        irlnx.fit_population(WORLD, uneven, MODEL, AGENT, varying="a")
    with pytest.raises(InputError, match="too small"):
        irlnx.fit(WORLD, uneven, MODEL, AGENT, covariance="hessian")


def lottery(seed, episodes=2000):
    """Pass, or play for a prize of 10 that comes one time in ten. It gives the two shares too."""
    rng = np.random.default_rng(seed)
    plays = rng.random(episodes) < special.expit(1)
    wins = plays & (rng.random(episodes) < 0.1)
    rows = [(i, "offer", "play" if x else "pass") for i, x in enumerate(plays)]
    rows += [(i, "won", "collect") for i in np.flatnonzero(wins)]
    table = pd.DataFrame(rows, columns=["episode", "state", "action"]).sort_values(
        ["episode", "state"]
    )
    features = np.zeros((3, 3, 1))
    features[1, 2] = 10
    return table, rewards.Linear(features, ["prize"]), plays.mean(), wins.sum() / plays.sum()


LABELS = {"states": ["offer", "won", "out"], "actions": ["pass", "play", "collect"]}


def test_an_estimated_world_adds_its_noise_to_errors_and_to_welfare():
    table, model, q, p = lottery(0)
    world = irlnx.estimate_world(table, end="out", unseen="unavailable", **LABELS)
    result = irlnx.fit(world.mdp, world.demos, model, AGENT)
    # The weight is logit(q) / (10 p), so its error follows from the two binomial counts.
    of_choices = 1 / (2000 * q * (1 - q)) / (10 * p) ** 2
    of_world = result.params["prize"] ** 2 * (1 - p) / (p * 2000 * q)
    assert result.stderr["prize"] ** 2 == pytest.approx(of_choices + of_world)
    known = irlnx.fit(world.mdp, world.demos, model, AGENT, dynamics="known")
    assert known.stderr["prize"] ** 2 == pytest.approx(of_choices)

    # In money, welfare is 10 times the share of all episodes that win.
    ends = result.welfare(money="prize").loc["fitted"]
    wanted = 2 * 1.96 * 10 * np.sqrt(q * p * (1 - q * p) / 2000)
    assert ends["high"] - ends["low"] == pytest.approx(wanted, rel=0.1)
    # A world that differs only by rounding shares its noise, so the gain has none.
    nearly = world.mdp.with_probabilities(world.mdp.transitions["probability"].to_numpy("float32"))
    assert abs(result.welfare(nearly).loc["gain"]).max() < 1e-5
    single = irlnx.fit(world.mdp, world.demos, model, AGENT, dtype="float32")
    assert single.stderr["prize"] == pytest.approx(result.stderr["prize"], rel=1e-3)
    # The world's noise moves the weight so as to leave the chance of playing as it was seen.
    playing = result.what_if(intervals=True).query("state == 'offer' and action == 'play'").iloc[0]
    wanted = 2 * 1.96 * np.sqrt(q * (1 - q) / 2000)
    assert playing["probability_high"] - playing["probability_low"] == pytest.approx(
        wanted, rel=0.2
    )


def test_a_population_in_an_estimated_world_has_its_noise_too():
    table, model, q, p = lottery(1)
    table["subject"] = table["episode"] % 50
    world = irlnx.estimate_world(table, end="out", unseen="unavailable", **LABELS)
    people = pd.DataFrame({"x": [-1, 1] * 25}).rename_axis("subject")
    for how in ({"covariates": {"prize": "x"}, "subjects": people}, {"varying": "prize"}):
        both, known = (
            irlnx.fit_population(world.mdp, world.demos, model, AGENT, dynamics=x, **how)
            for x in (None, "known")
        )
        of_world = both.params["prize"] ** 2 * (1 - p) / (p * 2000 * q)
        added = both.stderr["prize"] ** 2 - known.stderr["prize"] ** 2
        assert added == pytest.approx(of_world, rel=0.01)


@pytest.mark.parametrize(
    "agent",
    [
        Agent(discounts.Hyperbolic(1.0), backup="soft", risk=irlnx.risk.Entropic(0.5)),
        Agent(irlnx.aggregators.Max(), backup="boltzmann", expectation="exact"),
    ],
    ids=["risk", "exact"],
)
def test_the_noise_of_the_dynamics_is_that_of_refits_in_nearby_worlds(agent):
    moves = np.zeros((4, 2, 4))
    moves[0, 0, 1:3], moves[0, 1, 3], moves[1:, :, 3] = (0.4, 0.6), 1, 1
    true = irlnx.MDP.from_dense(moves, [3], initial=0)
    paid = np.zeros((4, 2, 4, 1))
    paid[0, 0, 1], paid[0, 1, 3], paid[1:3, :, 3, 0] = 0.5, 0.2, [[3, 1], [0.4, 1]]
    model = rewards.Linear(paid)
    rows = irlnx.simulate(0, true, model.bind(true)({"w0": 1.0}), agent, 500).to_frame()
    world = irlnx.estimate_world(rows, end=3, states=range(4), actions=range(2))
    chances, move = world.mdp.transitions["probability"].to_numpy(), np.eye(7)[0] - np.eye(7)[1]
    with jax.enable_x64(True):
        nearby = [world.mdp.with_probabilities(chances + x * move) for x in (0.01, -0.01)]
    above, below = (irlnx.fit(x, world.demos, model, agent) for x in nearby)
    slope = (above.params["w0"] - below.params["w0"]) / 0.02
    added = slope**2 * chances[0] * chances[1] / world.demos.counts()[0, 0]
    found = irlnx.fit(world.mdp, world.demos, model, agent).stderr["w0"] ** 2
    assert found - above.stderr["w0"] * below.stderr["w0"] == pytest.approx(added, rel=0.02)


def test_a_population_and_a_pooled_fit_weigh_subjects_of_unequal_size_alike():
    rows = choices(9, 12).query("w > 1 or episode % 4 == 0")
    pooled, people = (
        fitted(rows, "w"),
        pd.DataFrame({"x": np.arange(12) % 3}).rename_axis("subject"),
    )
    result = irlnx.fit_population(
        WORLD, pooled.demos, MODEL, AGENT, covariates={"a": "x"}, subjects=people
    )
    assert_allclose(result.likelihood_ratios(pooled), result.likelihood_ratios(), rtol=1e-5)


def test_weights_hold_between_the_sets_of_a_shared_fit():
    rows = choices(10, 10).assign(w=lambda x: np.where(x["subject"] < 4, 10.0, 1.0))
    whole = fitted(rows, "w")
    parts = [whole.demos[:160], whole.demos[160:]]
    shared = irlnx.fit_shared(WORLD, parts, MODEL, AGENT)[0]
    assert_allclose(shared.table[["estimate", "stderr"]], whole.table[["estimate", "stderr"]], 1e-5)


def test_a_profile_allows_for_subjects_even_if_no_errors_were_asked_for():
    rows = choices(11, 12)
    ends = [
        fitted(rows, covariance=x).intervals("profile")[["low", "high"]] for x in ("auto", None)
    ]
    assert_allclose(*ends, rtol=1e-3)


def test_what_follows_from_an_endless_interval_still_has_one():
    given = arguments(answers(np.random.default_rng(0), [0.003, 0.05], 0.3))
    result = irlnx.fit(*given, learn="k")
    assert result.intervals().loc["k", "high"] == np.inf
    ends = result.welfare().loc["fitted"]
    assert ends["low"] < ends["estimate"] < ends["high"]


def test_a_band_needs_errors_for_the_discount_alone():
    data = answers(np.random.default_rng(0), np.full(30, 0.01), 0.3)
    model = rewards.Linear(np.pad(data.features, ((0, 0), (0, 0), (0, 1))), ["amount", "idle"])
    agent = Agent(discounts.Rachlin(0.01, 1.0))
    bands = [
        irlnx.fit(data.mdp, data.demos, x, agent, learn=["k", "s"]).discount_band([50], "wald")
        for x in (model, arguments(data)[2])
    ]
    assert_allclose(*bands, rtol=1e-3)
