"""Continuous actions beside the other features, where a normal policy gives each answer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, SampledWorld, aggregators, discounts, experiments, rewards

MYOPIC = Agent(discounts.Bounded(0))
MODEL = rewards.Linear(lambda obs, acts: -((acts - obs) ** 2).sum(1, keepdims=True), ["miss"])


@pytest.fixture(scope="module")
def rows():
    """Four steady people and four unsteady ones, who each follow a point 60 times."""
    rng, subject = np.random.default_rng(0), np.arange(8).repeat(60)
    x = rng.uniform(-1, 1, len(subject))
    action = rng.normal(x, np.where(subject < 4, 0.2, 0.6))
    episode = np.arange(len(x)) // 6
    return pd.DataFrame({"subject": subject, "episode": episode, "x": x, "action": action})


@pytest.fixture(scope="module")
def world(rows):
    options = {"terminal": False, "action_bounds": (-4, 4), "basis_size": 4}
    return SampledWorld.from_table(rows, ["x"], subject="subject", **options)


def weights(rows, by):
    return 0.5 / ((rows["action"] - rows["x"]) ** 2).groupby(by).mean()


def test_each_subject_has_their_own_precision(rows, world):
    fits = irlnx.fit_many(world, world.demos, MODEL, MYOPIC)
    assert_allclose(fits.table["miss"], weights(rows, rows["subject"]), 2e-3)


def test_latent_classes_find_the_two_kinds(rows, world):
    models, agents = dict.fromkeys("ab", MODEL), dict.fromkeys("ab", MYOPIC)
    found = irlnx.fit_population(world, world.demos, models, agents, covariance=None)
    estimates = sorted(found.params[f"miss[{x}]"] for x in "ab")
    assert_allclose(estimates, weights(rows, rows["subject"] < 4), 5e-3)


def test_a_posterior_is_the_gamma_law(rows, world):
    found = irlnx.posterior(0, world, world.demos, MODEL, MYOPIC, draws=600, warmup=200, chains=1)
    exact = weights(rows, np.zeros(len(rows))).item()
    assert_allclose(found.params["miss"], exact, 0.03)
    assert_allclose(found.stderr["miss"], exact * (2 / len(rows)) ** 0.5, 0.25)


def test_welfare_is_minus_a_half_for_each_entry_and_step(world):
    agent = Agent(discounts.Exponential(0.5).truncated(2), "naive", backup="soft")
    result = irlnx.fit(world, world.demos, MODEL, agent, dynamics="known")
    assert result.welfare().loc["fitted", "estimate"] == pytest.approx(-0.5 * 1.75, abs=0.01)


def test_a_sum_as_an_aggregator_is_the_exponential_discount(x64):
    rng = np.random.default_rng(0)
    acts = rng.normal(0, 0.5, (40, 3, 1))
    obs = np.cumsum(np.concatenate([rng.normal(size=(40, 1, 1)), acts], 1), 1)
    played = [{"obs": x, "acts": u, "terminal": False} for x, u in zip(obs, acts, strict=True)]
    world = SampledWorld.from_trajectories(played, horizon=3, action_bounds=(-3, 3), basis_size=4)
    by_discount, by_statistic = (
        irlnx.log_likelihood(
            world,
            lambda obs, acts: -(obs**2 + acts**2)[:, 0],
            Agent(criterion, backup="boltzmann"),
            world.demos,
        )
        for criterion in (discounts.Exponential(0.8), aggregators.Sum(0.8) + 0 * aggregators.Max())
    )
    assert_allclose(by_statistic, by_discount, atol=0.5)


def test_three_dimensions():
    rng = np.random.default_rng(0)
    obs = rng.uniform(-0.5, 0.5, (201, 3))
    episode = {"obs": obs, "acts": rng.normal(obs[:-1], 0.5), "terminal": False}
    world = SampledWorld.from_trajectories(episode, action_bounds=(-2.5, 2.5), basis_size=4)
    found = irlnx.fit(world, world.demos, MODEL, MYOPIC, covariance=None)
    assert_allclose(found.params["miss"], 0.5 / np.mean((episode["acts"] - obs[:-1]) ** 2), 5e-3)


def test_a_config_fits_a_quadratic_in_the_action(rows, tmp_path):
    rows.drop(columns="subject").to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "study.toml").write_text(
        """
        world = { observations = ["x"], terminal = false, action_bounds = [-4, 4], basis_size = 4 }
        data.decisions = "rows.csv"
        reward = { model = "linear", per = "state_action" }
        agent = { discount = { name = "exponential", gamma = 0.0 }, backup = "soft" }
        """
    )
    experiments.run(tmp_path / "study.toml", tmp_path / "out")
    table = pd.read_csv(tmp_path / "out" / "predictions.csv")
    line = np.polyval(np.polyfit(rows["x"], rows["action"], 1), rows["x"])
    assert_allclose(table["mean[action]"], line, atol=0.01)


@pytest.mark.parametrize("is_tabular", [False, True])
def test_counterfactuals_keep_the_probability_of_a_clipped_bound(is_tabular):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"episode": range(500), "x": 0, "action": rng.normal(size=500).clip(0)})
    if is_tabular:
        world = irlnx.MDP.from_function(
            lambda x, u: {}, {"x": [0]}, action_bounds=(0, 5), horizon=1
        )
        demos = irlnx.Demonstrations.from_table(rows, world)
        model = rewards.Linear.from_function(lambda x, u: {"w0": -(u**2)}, world)
    else:
        rows["x"] = rows["next_x"] = rng.normal(size=500)
        world = SampledWorld.from_table(
            rows, "x", terminal=False, action_bounds=(0, 5), basis_size=4
        )
        demos, model = world.demos, rewards.Linear(lambda obs, acts: -(acts**2))
    result = irlnx.fit(world, demos, model, MYOPIC, dynamics="known")
    table = result.what_if()
    mean = np.average(table["action"], weights=table["probability"])
    assert mean == pytest.approx((4 * np.pi * result.params["w0"]) ** -0.5, rel=0.01)
    assert result.welfare().loc["fitted", "estimate"] == pytest.approx(-0.25, abs=0.005)
