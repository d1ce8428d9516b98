"""Configs with a Python file beside them, with goals, and the examples that use those."""

import pandas as pd
import pytest

import irlnx
from irlnx import InputError
from irlnx.experiments import run
from irlnx.experiments.build import build_study
from irlnx.experiments.config import load, locate, validated
from irlnx.experiments.scenarios import build_change
from irlnx.experiments.schema import Config

LADDER = """
import numpy as np
from irlnx.rewards import Unknown

variables = {"level": range(4)}
actions = ["rest", "try"]
unknowns = {"luck": Unknown(0.5, low=0, high=1)}

def step(x, action, params):
    up = params["luck"] * (action == "try")
    return [(up, {"level": np.minimum(x["level"] + 1, 3)}), (1 - up, {})]

def features(x, action):
    return {"effort": action == "try"}

def final(x):
    return {"prize": x["level"]}
"""

CONFIG = """
[world]
functions = "ladder.py"
initial = "starts.csv"
horizon = 4
[simulate]
agent = { discount = { name = "exponential", gamma = 0.9 }, backup = "soft" }
weights = { effort = -1.0, prize = 3.0 }
unknowns = { luck = 0.3 }
[agent]
discount = { name = "exponential", gamma = 0.9 }
backup = "soft"
[fit]
learn = ["luck"]
intervals = "none"
[what_if.longer]
horizon = 6
[what_if.same]
horizon = 4
[welfare]
"""


def test_a_config_fits_the_world_in_the_python_file_beside_it(tmp_path):
    (tmp_path / "ladder.py").write_text(LADDER)
    (tmp_path / "starts.csv").write_text("level\n0\n")
    (tmp_path / "fit.toml").write_text(CONFIG)
    run(tmp_path / "fit.toml", tmp_path / "out")
    found = pd.read_csv(tmp_path / "out" / "estimates.csv", index_col=0)
    assert found["truth"].to_dict() == {"effort": -1.0, "prize": 3.0, "luck": 0.3}
    assert (abs(found["estimate"] - found["truth"]) < 3 * found["stderr"]).all()
    longer = pd.read_csv(tmp_path / "out" / "what_if.csv").query("scenario == 'longer'")
    assert longer.groupby("time")["visits"].sum().round(6).to_dict() == dict.fromkeys(range(7), 1)
    welfare = pd.read_csv(tmp_path / "out" / "welfare.csv", index_col=[0, 1])
    assert welfare.loc[("same", "gain"), "estimate"] == pytest.approx(0, abs=1e-9)

    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "fit.toml").write_text(CONFIG.replace("ladder.py", "../ladder.py"))
    with pytest.raises(InputError, match="in the config's own folder"):
        run(tmp_path / "inner" / "fit.toml", tmp_path / "other")


def built(name, *overrides):
    config = validated(Config, load(locate(name), overrides)[""])
    return config, build_study(config)


def test_the_shipped_examples_describe_their_worlds():
    config, routes = built("routes", "simulate.episodes=12")
    assert routes.demos.to_frame().groupby("goal")["episode"].nunique().tolist() == [2] * 6
    assert 36 not in set(build_change("roadworks", config, routes)["mdp"].transitions["next_state"])
    _, saving = built("saving", "world.horizon=3", "simulate.episodes=5")
    assert saving.model.names == ("consumption", "bequest")
    assert list(saving.demos.to_frame())[:4] == ["episode", "time", "wealth", "wage"]


def test_the_career_example_is_the_data_set(data, monkeypatch):
    monkeypatch.setenv("IRLNX_DATA", str(data))
    _, study = built("careers", "world.horizon=12")
    assert study.world.mdp.states.equals(irlnx.datasets.careers(12).mdp.states)
    assert len(study.model.names) == 17
