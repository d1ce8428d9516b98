"""Configs and sweeps with preferences, hidden actions and modes."""

import pandas as pd
import pytest

import irlnx
from irlnx.experiments import run

SHARED = """
world = { name = "random_cyclic", states = 6, features = 2 }
agent = { discount = { name = "exponential", gamma = 0.5 }, backup = "soft" }
fit = { intervals = "none" }
"""
TASK = irlnx.envs.random_cyclic(states=6, features=2)
AGENT = irlnx.Agent(irlnx.discounts.Exponential(0.5), backup="soft")
MODEL = irlnx.rewards.Linear(TASK.features)


def test_a_config_fits_pairs_beside_states_alone(tmp_path):
    prefs = irlnx.simulate(0, TASK.mdp, TASK.reward, AGENT, 40, steps=4, pairs=200)
    states = irlnx.simulate(1, TASK.mdp, TASK.reward, AGENT, 50, steps=5).to_frame()
    states.drop(columns="action").to_csv(tmp_path / "states.csv", index=False)
    prefs.segments.to_frame().to_csv(tmp_path / "segments.csv", index=False)
    prefs.to_frame().rename(columns={"choice": "won"}).to_csv(tmp_path / "pairs.csv", index=False)
    (tmp_path / "fit.toml").write_text(
        SHARED
        + 'data = { decisions = "states.csv", action = false }\n'
        + '[preferences]\npairs = "pairs.csv"\nchoice = "won"\nsegments.decisions = "segments.csv"'
    )
    run(tmp_path / "fit.toml", tmp_path / "out")
    demos = irlnx.Demonstrations.from_table(states, TASK.mdp, action=None)
    expected = irlnx.fit(TASK.mdp, [demos, prefs], MODEL, AGENT).log_likelihood
    assert irlnx.load(tmp_path / "out/fit.irlnx").log_likelihood == pytest.approx(expected)
    assert "posterior[0]" in pd.read_csv(tmp_path / "out/predictions.csv")
    assert len(pd.read_csv(tmp_path / "out/predicted_preferences.csv")) == 200


def test_a_config_finds_the_mode_of_each_decision(tmp_path):
    early, late = (
        irlnx.simulate(x + 2, TASK.mdp, x * TASK.reward, AGENT, 40, steps=10).to_frame()
        for x in (-2, 2)
    )
    rows = pd.concat([early, late.assign(time=late["time"] + 10)])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "fit.toml").write_text(
        SHARED
        + 'data = { decisions = "rows.csv", allow_impossible = true }\n'
        + "populations.two = { classes = 2, own_rewards = true, switching = true }"
    )
    run(tmp_path / "fit.toml", tmp_path / "out")
    modes = pd.read_csv(tmp_path / "out/modes.csv")
    assert abs(modes["mode"].corr(modes["time"] >= 10)) > 0.8
    assert (tmp_path / "out/population1_modes.png").exists()


def test_the_sweep_of_raters_shows_the_cost_of_a_plain_sum(tmp_path):
    cells = run("raters", tmp_path, ["sweep.seeds=4", "sweep.pairs=[1000]"])
    errors = cells.groupby(["true_agent", "assumed_agent"])["starc"].median()
    for rater in "hyperbolic", "peak_end":
        assert errors[rater, "sum"] > errors[rater, rater]


def test_the_sweep_of_comparisons_shows_each_removing_one_direction(tmp_path):
    cells = run("comparisons", tmp_path, ["sweep.seeds=1", "sweep.pairs=[0, 2, 1000]"])
    left = cells[cells["true_agent"] == "exponential"].sort_values("pairs")["unidentified"]
    assert left.tolist() == [10, 8, 1]
