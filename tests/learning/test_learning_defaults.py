"""The settings that `train` chooses."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest

import irlnx
from irlnx import InputError, envs
from irlnx.aggregators import Max, Min, Sum
from irlnx.learning import PPO, TD3, train
from irlnx.learning.loop import _defaults
from tests.conftest import ROOT
from tests.release import jobs


@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        (Sum(0.99).of("a") - 2 * Sum(0.5).of("b"), {"n_steps": 1, "pessimism": 1}),
        (Sum(), {"n_steps": 3, "pessimism": 0}),
        (Min(), {"n_steps": 3, "pessimism": 0}),
        (Sum(0.99) + Max(0.99), {"n_steps": 3, "pessimism": 0}),
    ],
)
def test_td3_is_pessimistic_only_under_a_discounted_sum(objective, settings):
    assert _defaults(envs.Wind(), objective, TD3()) == settings
    assert _defaults(envs.Wind(), objective, TD3(n_steps=5, pessimism=0.5)) == {}


def test_a_released_run_goes_on_with_the_defaults_that_it_had(tmp_path, monkeypatch):
    monkeypatch.setattr(TD3, "_defaults", lambda *_: {"n_steps": 3, "pessimism": 0.0})
    file = shutil.copy(ROOT / "tests/release/c7641f3/td3.irlnx", tmp_path)
    for _ in range(2):  # The second call reads the file that the first wrote.
        trained = jobs.train("td3", file, 40)
        assert (trained.learner.n_steps, trained.learner.pessimism) == (1, 1)
        assert trained.curve["steps"].tolist() == [8, 16, 24, 32, 40]
    other = dataclasses.replace(trained.learner, n_steps=3)
    with pytest.raises(InputError, match="another run: its learner"):
        train(0, envs.Wind(), Sum(0.9), other, 40, checkpoint=file)
    irlnx.save(tmp_path / "agents", trained)
    loaded = irlnx.load(tmp_path / "agents")
    assert loaded.learner == trained.learner
    np.testing.assert_array_equal(loaded.act([0.8, 0], 0), trained.act([0.8, 0], 0))


def test_ppo_does_not_trade_on_noise(tmp_path):
    """No day foretells another, so each trade is a loss."""
    env = envs.Portfolio(envs.Market().prices(seed=3, days=500), horizon=16)
    trained = train(0, env, Sum(), PPO(hidden=(16,), rollout=16), 25_600, keep_best=False)
    weights = jax.nn.softmax(trained.episodes(0, 10).actions[0])
    assert np.abs(np.diff(weights, axis=1)).sum(-1).mean() < 0.05
    irlnx.save(tmp_path / "agents", trained)
    played = (x.episodes(0, 10) for x in (irlnx.load(tmp_path / "agents"), trained))
    np.testing.assert_array_equal(*(x.rewards for x in played))
