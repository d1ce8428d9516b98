import json
import zipfile

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import irlnx
from irlnx import Agent, InputError, aggregators, envs, rewards
from irlnx import discounts as D
from tests.conftest import ROOT
from tests.fitting.test_inference import AGENT, DEMOS, FEATURES, MDP, MODEL


@pytest.fixture
def again(tmp_path):
    def round_trip(value, **options):
        irlnx.save(tmp_path / "file", value, overwrite=True)
        return irlnx.load(tmp_path / "file", **options)

    return round_trip


def assert_same(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(assert_array_equal, first, second)


def test_worlds_data_agents_and_rewards_come_back_bit_for_bit(again):
    grid = envs.aggregation_grid()
    labels = [(0, "a"), pd.Timestamp("2024-01-31"), "=1+1", 2.5]
    values = [
        grid.mdp,
        grid.reward,
        envs.random_cyclic(3, ending=0.1, horizon=7).mdp,
        irlnx.MDP.from_dense(np.full((4, 1, 4), 0.25), states=labels),
        DEMOS,
        irlnx.Demonstrations.from_counts(DEMOS.counts(1) / 3, MDP),
        MODEL,
        Agent(D.Vector([1, 0.5]).truncated(1), "resolute", [1.0, 2.0], rescale=False),
        Agent(D.QuasiHyperbolic(0.5, 0.9), belief={"present_bias": 0.7}),
        Agent(
            aggregators.TopK(2) - 0.5 * aggregators.Sharpe() + aggregators.Discounted(D.Bounded(2))
        ),
    ]
    for saved, loaded in zip(values, again({"all": values})["all"], strict=True):
        assert_same(saved, loaded)


def test_results_come_back_and_still_work(again):
    result = irlnx.fit(MDP, DEMOS, MODEL, AGENT, learn="k")
    fits = irlnx.fit_many(MDP, DEMOS, MODEL, AGENT)
    ranked = irlnx.compare(MDP, DEMOS, MODEL, {"h": AGENT}, folds=None)
    loaded = again([result, fits, ranked])
    assert loaded[0].summary() == result.summary() and loaded[0].mdp is loaded[1][3].mdp
    profile = result.profile("a", [0.0])
    pd.testing.assert_series_equal(again(profile), profile)
    times = pd.DataFrame(
        {"day": pd.to_datetime(["2024-01-31", None]), "wait": pd.to_timedelta([1, 2], "s")}
    )
    pd.testing.assert_frame_equal(again(times), times, check_dtype=False)
    for old, new in zip([result, fits, ranked], loaded, strict=True):
        pd.testing.assert_frame_equal(old.table, new.table)
    pd.testing.assert_frame_equal(loaded[0].predict(), result.predict())


def test_your_own_code_is_passed_again(again):
    class Gaussian(D.Discount):
        width: float = D.parameter(0, open_low=True)

        def log_weight(self, t):
            return -((t / self.width) ** 2)

    def network(seed):
        return rewards.Network(nnx.Linear(2, 1, use_bias=False, rngs=nnx.Rngs(seed)), FEATURES)

    result = irlnx.fit(MDP, DEMOS, network(0), Agent(Gaussian(3.0), backup="soft"), covariance=None)
    with pytest.raises(InputError, match=r"Network of your own.*own=\["):
        again(result)
    loaded = again(result, own=[Gaussian(1.0), network(1)])
    assert loaded.agent.discount.width == 3
    assert_array_equal(loaded.reward, result.reward)


def test_damage_newer_versions_and_existing_files(tmp_path):
    irlnx.save(path := tmp_path / "file", DEMOS)
    whole = path.read_bytes()
    with pytest.raises(InputError, match="already exists"):
        irlnx.save(path, MDP)
    with pytest.raises(InputError, match="Cannot save a function"):
        irlnx.save(path, [MDP, lambda: 0], overwrite=True)
    assert path.read_bytes() == whole and len(list(tmp_path.iterdir())) == 1
    flipped = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    for damaged in (b"", whole[: len(whole) // 2], whole[:-9], flipped):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="cut short, damaged"):
            irlnx.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("irlnx.json", json.dumps({"format_version": 5}))
    with pytest.raises(InputError, match=r"format version 5.*Upgrade"):
        irlnx.load(path)


def test_a_file_of_format_version_1_opens(x64):
    """The file is never written again: it stands for what users have saved."""
    saved = irlnx.load(ROOT / "tests" / "saved" / "version_1.irlnx")
    result = saved["fit"]
    total = irlnx.log_likelihood(result.mdp, result.reward, result.agent, result.demos)
    assert_allclose(total, result.log_likelihood, rtol=1e-10)
    pd.testing.assert_frame_equal(result.table, saved["table"])
    pd.testing.assert_frame_equal(saved["batch"].table, saved["batch table"])
    assert [repr(x) for x in saved["others"]] == saved["reprs"]


def test_a_file_of_format_version_2_opens():
    saved = irlnx.load(ROOT / "tests" / "saved" / "version_2.irlnx")
    pd.testing.assert_frame_equal(saved["fit"].optima, saved["optima"])
    assert_allclose(saved["optima"]["gamma"], [0.336426, 0.947640], atol=1e-5)
    task, world = saved["task"], saved["reweighted"]
    for model in (*saved["models"], rewards.Linear(task.transition_features)):
        assert_array_equal(model.bind(task.mdp)(task.weights).values, task.reward.values)
        assert_array_equal(model.bind(world)(task.weights).values, task.reward.values[::-1])
