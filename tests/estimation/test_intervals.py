"""Default intervals, tests and diagnoses, where the textbook's laws do not hold."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import irlnx
from benchmarks import calibration
from benchmarks.calibration import DAYS, LATER, NOW, answers, arguments, log_odds
from irlnx import Agent, discounts, rewards


def person(waits, unit=1):
    rows = pd.DataFrame({"now": NOW * unit, "later": LATER * unit, "days": DAYS, "waits": waits})
    data = irlnx.read_choices(rows, ["now", "later"], [0, "days"], "waits")
    return irlnx.fit(*arguments(data), learn="k")


def profile_by_hand(waits, k):
    gaps = np.where(waits, 1, -1) * log_odds(k, 1)[0]
    return -optimize.minimize_scalar(
        lambda x: -special.log_expit(np.exp(x) * gaps).sum(), bounds=(-12, 14), method="bounded"
    ).fun


@pytest.mark.parametrize("k", [0.015735, 0.006])
def test_a_consistent_person_gets_an_exact_profile_and_a_wider_default(k):
    waits = log_odds(k, 1)[0] > 0
    result = person(waits)
    wanted = [
        optimize.brentq(lambda x: profile_by_hand(waits, x) + 1.9207, k, far)
        for far in (k / 9, k * 9)
    ]
    profile = result.intervals("profile").loc["k", ["low", "high"]].astype(float)
    assert_allclose(profile, wanted, rtol=1e-3)

    # The same posterior on a grid. A weight that has run off has its prior round its start.
    logs = np.linspace(-12, 12, 1201)
    ks, weights = (
        result.params["k"] * np.exp(logs / 4),
        np.exp(logs[::8]) * result._finding.study.unknowns["amount"].start,
    )
    odds = log_odds(*np.meshgrid(ks, weights)) * np.where(waits, 1, -1)
    heights = special.log_expit(odds).sum(1).reshape(len(weights), -1)
    density = np.exp(heights - logs[::8, None] ** 2 / 18 - (logs / 4) ** 2 / 18).sum(0)
    credible = np.interp([0.025, 0.975], density.cumsum() / density.sum(), ks)
    default = result.intervals().loc["k"]
    assert default["method"] == "profile and posterior"
    assert default["low"] == pytest.approx(min(credible[0], wanted[0]), rel=0.08)
    assert default["high"] == pytest.approx(max(credible[1], wanted[1]), rel=0.08)


@pytest.mark.parametrize("unit", [1e-3, 1, 1e7])
def test_whoever_waits_less_is_more_impatient_in_any_currency(unit):
    middling = (log_odds(0.01, 1)[0] > 0) ^ np.isin(np.arange(27), [1, 17])
    usual, once, never = (
        person(x, unit) for x in (middling, np.arange(27) == 0, np.zeros(27, int))
    )
    assert usual.table["status"].tolist() == ["ok", "ok"]
    assert usual.params["k"] == pytest.approx(0.0072191, rel=1e-4)
    assert once.params["amount"] > 0
    assert once.intervals().loc["k", "low"] > usual.intervals().loc["k", "high"]
    for result, waits in ((once, np.arange(27) == 0), (never, np.zeros(27, bool))):
        low, high = result.intervals("profile").loc["k", ["low", "high"]]
        assert result.log_likelihood - profile_by_hand(waits, low) == pytest.approx(1.92, abs=0.03)
        assert high == np.inf


def test_choices_that_are_coded_in_reverse_are_noted():
    waits = log_odds(0.01, 1)[0] > 0
    assert any("coded in the order" in note for note in person(~waits).notes)
    for plain in (waits, np.arange(27) == 0, np.zeros(27, bool)):
        assert not any("coded in the order" in note for note in person(plain).notes)


def test_walds_interval_is_the_default_only_where_the_likelihood_is_a_parabola():
    for people, method in ((400, "wald"), (1, "profile and posterior")):
        data = answers(np.random.default_rng(3), np.full(people, 0.01), 0.1)
        assert irlnx.fit(*arguments(data), learn="k").intervals().loc["k", "method"] == method


def test_a_fold_in_the_model_is_identified():
    """Three parameters for three chances, with no exact fit, so the Jacobian is singular."""
    keep = [[0.9, 0, 0.1], [0, 0.9, 0.1], [0, 1, 0]]
    moves = np.stack([keep, [[0.25, 0.25, 0.5], [0, 0.25, 0.75], [0.25, 0.25, 0.5]]], 1)
    features, chances = np.zeros((3, 2, 2)), np.array([0.5, 0.48, 0.1])
    features[:2, 1, 0] = features[2, 1, 1] = 1
    counts, mdp = np.round(1e5 * np.c_[1 - chances, chances]), irlnx.MDP.from_dense(moves)

    def loss(weights, gamma):
        values = np.zeros(3)
        for _ in range(200):
            q = features @ weights + gamma * moves @ values
            values = special.logsumexp(q, 1)
        return -np.sum(counts * (q - values[:, None])) / 1e5

    agent = Agent(discounts.Exponential(0.9), backup="soft")
    demos = irlnx.Demonstrations.from_counts(counts[None], mdp)
    result = irlnx.fit(mdp, demos, rewards.Linear(features), agent, learn="gamma")
    assert set(result.table["status"]) == {"ok"}
    for gamma in result.intervals("profile").loc["gamma", ["low", "high"]]:
        height = -1e5 * optimize.minimize(loss, [0, -2], (gamma,), tol=1e-10).fun
        assert result.log_likelihood - height == pytest.approx(1.92, abs=0.02)
    # With the same chance in the first two states, any gamma fits exactly as well.
    features = np.concatenate([features, np.eye(3)[:, :1, None] * [[0], [1]]], -1)
    free = irlnx.fit(mdp, demos, rewards.Linear(features), agent, learn="gamma")
    assert free.table.loc["gamma", "status"] == "not identified"


def test_optimal_demonstrations_get_advice_that_works():
    task, agent = irlnx.envs.gym(), Agent(discounts.Exponential(0.9), backup="soft")
    demos = irlnx.simulate(0, task.mdp, task.reward, agent, 500, greedy=True)
    model = rewards.Linear(task.reward[..., None])
    assert "penalty=1" in irlnx.fit(task.mdp, demos, model, agent).notes[0]
    assert irlnx.fit(task.mdp, demos, model, agent, penalty=1).table["status"].item() == "ok"


def test_a_spread_at_zero_has_a_mixture_for_its_test_and_a_profile_for_its_interval():
    def fits(seed):
        given = arguments(answers(np.random.default_rng(seed), np.full(30, 0.01), 0.3))
        return irlnx.fit_population(*given, learn="k", varying="k"), irlnx.fit(*given, learn="k")

    found = {x.table.loc["spread(k)", "status"]: (x, pooled) for x, pooled in map(fits, range(6))}
    test = found["ok"][0].likelihood_ratios(found["ok"][1]).iloc[0]
    assert test["p"] == pytest.approx(stats.chi2.sf(test["statistic"], 1) / 2)

    result = found["at bound"][0]
    low, high = result.intervals().loc["spread(k)", ["low", "high"]]
    waits = result.demos.to_frame()["action"].to_numpy().reshape(30, 27)
    z, chances = special.roots_hermitenorm(60)

    def loss(logs):
        odds = log_odds(np.exp(logs[0] + high * z), np.exp(logs[1]))
        heights = waits @ odds.T + special.log_expit(-odds).sum(1)
        return -special.logsumexp(heights, 1, chances / chances.sum()).sum()

    drop = result.log_likelihood + optimize.minimize(loss, np.log([0.01, 0.3])).fun
    assert low == 0
    assert drop == pytest.approx(stats.t.ppf(0.975, 29) ** 2 / 2, rel=0.1)


@pytest.mark.usefixtures("optimised")
def test_random_effects_whose_likelihood_has_cliffs_reach_their_optimum_with_true_errors():
    """People who are nearly consistent, and who differ in two parameters that trade off."""
    rng = np.random.default_rng(0)
    k, s = rng.lognormal(np.log([0.01, 1]), [1, 0.3], (60, 2)).T[..., None]
    waits = rng.logistic(size=(60, 27)) < 2 * (LATER / (1 + k * DAYS**s) - NOW)
    questions = {"now": np.tile(NOW, 60), "later": np.tile(LATER, 60), "days": np.tile(DAYS, 60)}
    rows = pd.DataFrame(questions | {"subject": np.arange(60).repeat(27), "waits": waits.ravel()})
    *given, _ = arguments(irlnx.read_choices(rows, ["now", "later"], [0, "days"], "waits"))
    result = irlnx.fit_population(
        *given,
        Agent(discounts.Rachlin(0.01, 1.0)),
        learn=["k", "s"],
        varying=["k", "s"],
        covariance="opg",
    )
    found = result.table["estimate"].to_numpy()
    z = np.reshape(np.meshgrid(*[np.linspace(-6, 6, 201)] * 2), (2, -1, 1))
    logs = np.log(found[1:3, None, None]) + found[3:, None, None] * z

    def each_subject(params):
        odds = params[0] * (LATER / (1 + np.exp(logs[0]) * DAYS ** np.exp(logs[1])) - NOW)
        prior = stats.norm.logpdf(logs[..., 0].T, np.log(params[1:3]), params[3:]).sum(1)
        return special.logsumexp(waits @ odds.T + special.log_expit(-odds).sum(1) + prior, 1)

    steps = 1e-5 * np.diag(found)
    scores = np.array([each_subject(found + h) - each_subject(found - h) for h in steps]) / (
        2e-5 * found[:, None]
    )
    covariance = np.linalg.inv(scores @ scores.T)
    assert scores.sum(1) @ covariance @ scores.sum(1) / 2 < 0.03
    assert_allclose(result.table["stderr"], np.sqrt(np.diag(covariance)), rtol=0.15)


@pytest.mark.parametrize(
    ("horizon", "agent"),
    [
        (None, Agent(discounts.QuasiHyperbolic(0.7, 0.9999))),
        (None, Agent(discounts.QuasiHyperbolic(0.7, 0.999), backup="soft")),
        (None, Agent(discounts.QuasiHyperbolic(0.7, 0.999), "naive")),
        (300, Agent(discounts.Hyperbolic(0.01))),
        (300, Agent(discounts.Hyperbolic(0.01), "naive")),
        (300, Agent(discounts.Hyperbolic(0.01), "resolute")),
    ],
)
def test_a_constant_in_the_reward_of_an_endless_world_changes_no_choice(horizon, agent):
    task = irlnx.envs.random_cyclic(seed=0)
    mdp, reward = task.mdp.with_horizon(horizon), np.round(task.reward * 1024) / 1024 + 1000
    with jax.enable_x64(True):
        exact = irlnx.solve(mdp, reward, agent)
    rounded = irlnx.solve(mdp, reward.astype(np.float32), agent)
    assert_allclose(rounded.policy, exact.policy, atol=2e-4)
    assert_allclose(rounded.q, exact.q, rtol=1e-3)


@pytest.mark.parametrize(
    ("design", "sets"), [("one_person", 100), ("subjects_8", 40), ("weighted", 40)]
)
def test_calibration(design, sets):
    """So few data sets show only gross faults: each bound is that of 3 standard errors."""
    found = calibration.shares(design, range(sets))
    errors = pd.Series(
        {name: 1 - x if name.startswith("covers") else x for name, x in found.items()}
    )
    assert errors.max() <= 0.05 + 3 * np.sqrt(0.05 * 0.95 / sets), found
