"""Wind, the portfolio and its prices, and `[train]` configs."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

from irlnx import InputError, experiments, plots
from irlnx.aggregators import Sum
from irlnx.envs import DifferentialSharpe, Market, Portfolio, Wind
from irlnx.experiments import config, training
from irlnx.experiments.periods import periods
from irlnx.learning import PPO, QLearning, train, validation
from tests.conftest import ROOT

PRICES = np.array([[10, 20], [11, 19], [12, 21], [9, 22.5], [10, 20]])
DATES = pd.bdate_range("2024-01-10", periods=5)


def test_wind_follows_its_formula():
    step = jax.jit(Wind().step)
    after, reward, _ = step(None, np.array([0.3, -0.4]), np.array([1.0, -0.5]))
    np.testing.assert_allclose(after, [0.3 + 0.5 + 0.12 + 0.24, -0.4 - 0.25 + 0.09 - 0.32], 1e-6)
    assert reward == pytest.approx(100 * np.exp(-0.5))
    assert step(None, np.array([0.01, 0.0]), np.zeros(2))[0][0] == 2
    assert step(None, np.zeros(2), np.zeros(2))[0].tolist() == [0, 0]


def test_portfolio_rewards_match_an_account_in_shares():
    earlier, later = Portfolio(PRICES, cost=0.01, lookback=1, horizon=1).split(0.5)
    np.testing.assert_allclose(earlier.returns, PRICES[1:3] / PRICES[:2] - 1)
    state, step = later.reset(jax.random.key(0)), jax.jit(Portfolio.step)
    shares = np.asarray(state[1]) / PRICES[2]
    for day, weights in ((2, np.array([0.8, 0.2])), (3, np.array([0.1, 0.9]))):
        held = shares * PRICES[day]
        seen = [*held / held.sum(), *PRICES[day] / PRICES[day - 1] - 1]
        np.testing.assert_allclose(later.observe(state), seen, 1e-5)
        fee = 0.01 * np.abs(weights * held.sum() - held).sum()
        shares = weights * (held.sum() - fee) / PRICES[day]
        state, reward, _ = step(later, None, state, np.log(weights))
        assert reward == pytest.approx(shares @ PRICES[day + 1] / held.sum() - 1, rel=1e-4)
    assert later.horizon == 2


def test_no_weights_beat_the_markets_best():
    market = Market()
    prices = market.prices(seed=1, days=200_000)
    returns = prices[1:] / prices[:-1] - 1
    means, covariance = returns.mean(0), np.cov(returns.T)
    found = optimize.minimize(
        lambda w: -w @ means / np.sqrt(w @ covariance @ w), np.ones(4), bounds=[(0, None)] * 4
    )
    assert -found.fun == pytest.approx(market.best_sharpe, abs=0.005)
    np.testing.assert_allclose(found.x / found.x.sum(), market.best_weights, atol=0.03)


def test_a_market_says_how_many_days_a_float_can_hold():
    market = Market(means=[1, 0], deviations=[1e-9, 1e-9])  # The first price doubles each day.
    with pytest.raises(InputError, match=r"Lower days to 102[34],") as refusal:
        market.prices(days=2000)
    most = int(re.search(r"to (\d+)", str(refusal.value))[1])
    assert len(Portfolio(market.prices(days=most)).returns) == most


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Portfolio(PRICES, cost="1%"), "write 0.001"),
        (lambda: Portfolio(PRICES, horizon=1).split("half"), "share between 0 and 1"),
        (lambda: Portfolio(PRICES, lookback=9, horizon=1), "lower lookback"),
        (lambda: DifferentialSharpe(PRICES), "plain Portfolio"),
        (lambda: Market(deviations=[3, 1, 1, 2]).prices(days=99), "write 0.02"),
        (lambda: read(pd.DataFrame(PRICES, DATES), max_gap="5D"), "number of days"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def write(path, dates, prices=PRICES, **options):
    table = pd.DataFrame(prices, pd.Index(dates, name="Date"), ["A", "B"])
    table.to_csv(path / "prices.csv", **options)
    return path / "prices.csv"


def read(source, **options):
    return Portfolio.from_table(source, lookback=0, horizon=1, **options).returns


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%b %d, %Y", "%Y%m%d", "%Y-%m-%dT16:00Z"],
)
def test_dates_are_read_in_any_clear_form_and_order(tmp_path, form):
    file = write(tmp_path, DATES.strftime(form)[::-1], PRICES[::-1], sep=";", decimal=",")
    np.testing.assert_allclose(read(file), PRICES[1:] / PRICES[:-1] - 1)


def test_options_settle_what_is_doubtful(tmp_path):
    expected, days = PRICES[1:] / PRICES[:-1] - 1, [f"0{day}/01/2024" for day in range(1, 6)]
    np.testing.assert_allclose(read(write(tmp_path, days), date_format="%d/%m/%Y"), expected)
    with pytest.raises(InputError, match="drop date_format"):
        read(write(tmp_path, DATES), date_format="%d/%m/%Y")
    np.testing.assert_allclose(read(write(tmp_path, DATES)), expected)
    closed = DATES[:4].append(DATES[4:] + pd.Timedelta(days=7))
    np.testing.assert_allclose(read(pd.DataFrame(PRICES, closed), max_gap=8), expected)


@pytest.mark.parametrize(
    ("dates", "price", "message"),
    [
        (DATES, np.nan, "line 4: 'B' is empty"),
        (DATES, 0, "line 4: 'B' is 0, but a price must be positive"),
        (
            [f"0{day}/01/2024" for day in range(1, 6)],
            1,
            "line 3: .* ambiguous: .*02 January.*01 Feb",
        ),
        ([*DATES[:4], pd.Timestamp("2024-01-26")], 1, "line 6: there is a gap of 11 days"),
        ([*DATES[:4], DATES[1]], 1, "line 6 repeats the date of .* line 3"),
        ([*DATES[:4].strftime("%F"), "soon"], 1, "line 6: cannot read 'date' 'soon'"),
    ],
)
def test_bad_prices_are_named(tmp_path, dates, price, message):
    prices = PRICES.copy()
    prices[2, 1] = price
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, dates, prices))


@pytest.mark.parametrize("name", ["grid", "wind", "portfolio", "pendulum"])
def test_shipped_configs_build_their_worlds_and_are_well_posed(name):
    tree = config.load(ROOT / f"configs/train_{name}.toml")[""]
    ((env, _, later),) = periods(config.validated(training.TrainConfig, tree))
    assert (later is not env) == (name == "portfolio")
    assert env.horizon or env.mdp.terminal.any()


def test_windows_follow_one_another_and_see_no_later_day():
    days = np.arange(1, 41)
    whole = Portfolio(np.cumprod(np.c_[1 + np.r_[0, days], np.ones(41)], 0), lookback=2, horizon=4)
    for window, last in zip(whole.windows(10, 3, 5, count=2), (35, 40), strict=True):
        spans = [(last - 19, last - 8), (last - 9, last - 5), (last - 6, last)]
        for period, (first, end) in zip(window, spans, strict=True):
            np.testing.assert_allclose(period.returns[:, 0], range(first, end + 1))
        assert [period.horizon for period in window] == [4, 3, 5]
    with pytest.raises(InputError, match=r"= 45\. Lower count"):
        whole.windows(10, 3, 5, count=6)


def test_the_differential_ratio_is_the_slope_of_the_moving_one():
    prices = Market().prices(days=20)
    env = DifferentialSharpe(Portfolio(prices, cost=0, lookback=19, horizon=1), rate=0.1)
    returns = (prices[1:] / prices[:-1] - 1).mean(1)
    state, paid, _ = env.step(None, env.reset(jax.random.key(0)), np.zeros(4))

    def ratio(rate):
        weights = np.r_[np.full(19, (1 - rate) / 19), rate]
        return weights @ returns / np.sqrt(weights @ returns**2 - (weights @ returns) ** 2)

    assert paid["return"] == pytest.approx(returns[-1], rel=1e-4)
    assert paid["differential"] == pytest.approx((ratio(1e-6) - ratio(-1e-6)) / 2e-6, rel=1e-3)
    assert env.observe(state)[-2] == pytest.approx(
        0.9 * returns[:-1].mean() + 0.1 * returns[-1], rel=1e-3
    )


def test_a_run_saved_without_pairs_resumes_as_it_began(tmp_path, monkeypatch):
    env, learner = Portfolio(PRICES, lookback=0, horizon=2), PPO(hidden=(), envs=4, rollout=2)

    def run(steps, name):
        return train(
            0, env, Sum(), learner, steps, keep_best=False, checkpoint=tmp_path / name
        ).curve

    with monkeypatch.context() as unpaired:
        unpaired.setattr(Portfolio, "_exogenous", False)
        run(8, "old"), run(8, "same")
        expected = run(80, "same")
    assert run(80, "old").equals(expected)


def test_a_config_picks_by_validation_in_each_window(tmp_path):
    changes = [
        "world.name = 'portfolio'\nworld.cost = 0\nworld.horizon = 4\nworld.market.days = 99",
        "world.windows = {train=60, validate=9, test=9, count=2}",
        "train={steps=640, learner={name='ppo', hidden=[], envs=4, rollout=4, learning_rate=0.1, "
        "noise=0.5, trace=0.9, weight_decay=0}}",
        "objectives={sum='Sum()'}",
    ]
    (tmp_path / "run.toml").write_text("\n".join(changes))
    scores = experiments.run(tmp_path / "run.toml", tmp_path / "out").set_index("agent")
    prices = Market().prices(days=99)
    equal = (prices[1:] / prices[:-1] - 1).mean(1)[-18:].reshape(2, 9).sum(1)
    np.testing.assert_allclose(scores["score"]["equal weights"], equal, rtol=1e-4)

    earlier, between, _ = Portfolio(prices, cost=0, horizon=4).windows(60, 9, 9, 2)[1]
    learner = PPO(
        hidden=(), envs=4, rollout=4, learning_rate=0.1, noise=0.5, trace=0.9, weight_decay=0
    )
    options = {"validation": between, "checkpoint": tmp_path / "out/checkpoints/1.irlnx"}
    trained = train(0, earlier, Sum(), learner, 640, **options)
    tried = trained.curve["validation"]
    kept, fresh = (trained.episodes(k, 10, env=between).scores() for k in (validation._KEY, 0))
    assert kept.mean() == pytest.approx(tried.max()) and kept.mean() > tried.iloc[-1]
    assert (kept != fresh).any()
    with pytest.raises(InputError, match="another run: its validation is Portfolio"):
        train(0, earlier, Sum(), learner, 640, checkpoint=options["checkpoint"])


def test_a_config_trains_resumes_and_is_not_replaced(tmp_path):
    (tmp_path / "grid.toml").write_text(
        '[world]\nname = "aggregation_grid"\n[train]\nlearner = { name = "q_learning" }\n'
        'steps = 50_000\nepisodes = 1\n[objectives]\nmean = "Mean()"\n'
    )
    run, out = (
        lambda *changes: experiments.run(tmp_path / "grid.toml", out, changes),
        tmp_path / "out",
    )
    assert run()["score"].tolist() == pytest.approx([0.4])
    files = {"curves.csv", "curves.png", "scores.csv", "summary.txt", "trajectories.png"}
    assert {path.name for path in out.iterdir()} == files | {
        ".irlnx.json",
        "checkpoints",
        "result.json",
    }
    first = pd.read_csv(out / "curves.csv")
    run("train.steps=51_000")
    assert pd.read_csv(out / "curves.csv")[:-1].equals(first)
    assert len(run("train.steps=51_000", "objectives.again='Mean()'")) == 4
    scored = run("train.steps=51_000", "objectives.again='Mean()'", "metrics.total='Sum()'")
    assert set(scored["agent"]) == {"mean", "again"}
    assert scored.query("objective == 'total'")["score"].tolist() == [2, 2]  # 5 steps of 0.4.
    with pytest.raises(InputError, match=r"already exists.* differs in objectives"):
        run("objectives.mean='Max()'")
    same = "train.steps=51_000", "objectives.again='Mean()'"
    assert len(run(*same, f"train.learner.envs={QLearning().envs}")) == 4
    run(*same, "train.episodes=2", "train.plot=['time', 'total']", "train.steps=2000")
    assert "mean: It had already trained for 5" in (out / "summary.txt").read_text()
    with pytest.raises(InputError, match="its learner"):
        run(*same, "train.learner.envs=3")
    with pytest.raises(InputError, match=r"drop train\.keep_best"):
        run(*same, "train.keep_best=true")


def test_a_run_that_overwrote_another_and_was_stopped_resumes(tmp_path, monkeypatch):
    (tmp_path / "grid.toml").write_text(
        'world.name = "aggregation_grid"\nobjectives.mean = "Mean()"\n'
        'train = { learner = { name = "q_learning" }, steps = 50_000, episodes = 1 }\n'
    )
    where = tmp_path / "grid.toml", tmp_path / "out"
    experiments.run(*where)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(training, "crossed", lambda table: 1 / 0)
        experiments.run(*where, ["seed=1"], overwrite=True)
    assert experiments.run(*where, ["seed=1"])["score"].tolist() == pytest.approx([0.4])


def test_a_config_keeps_each_seeds_best_policy(tmp_path):
    """Wind is deterministic, so the policy that is kept scores what it did in validation."""
    (tmp_path / "wind.toml").write_text(
        'world = { name = "wind", horizon = 8 }\nobjectives.mean = "Mean()"\n[train]\n'
        'learner = { name = "ppo", envs = 2, rollout = 8, hidden = [4], learning_rate = 0.1 }\n'
        "steps = 320\nseeds = 3\nkeep_best = true\n"
    )
    scores = experiments.run(tmp_path / "wind.toml", tmp_path / "out")["score"]
    seen = pd.read_csv(tmp_path / "out/curves.csv").groupby("seed")["validation"]
    np.testing.assert_allclose(scores, seen.max(), rtol=1e-4)
    assert (seen.last() < seen.max() - 0.1).any()


def test_the_curve_has_validation_where_no_episode_of_training_ended():
    rows = [(8, 0, 0, 0, 2), (8, 1, 5, -999, 4), (16, 1, 6, 1, 7)]
    curve = pd.DataFrame(rows, columns=["steps", "episodes", "score", "predicted", "validation"])
    lines = plots.learning_curve(SimpleNamespace(curve=curve)).lines
    assert [line.get_ydata().tolist() for line in lines] == [[5, 6], [1], [3, 7]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.learner.name=pop", "Did you mean 'ppo'"),
        ("train.learner.epoch=3", "Did you mean 'train.learner.epochs'"),
        ("train.learner.name=q_learning", "needs an MDPSampler"),
        ("train.plot=[0, 99]", "axis in train.plot"),
        ("world.costs=0.1", "Unknown config key 'world.costs'. Did you mean 'cost'"),
        ("world.date_format='%d'", "world.prices"),
        ("world.prices=absent.csv", "Cannot read absent.csv"),
        ("world.windows.count=2", "both world.windows and world.split"),
        ("world.differential_rate=0.1", "lookback of at least 10"),
        ("world.split=0.00001", "shorten the horizon"),
        ("objectives.sum=Summ()", "Did you mean 'Sum'"),
        ("metrics.sum=Mean()", "metrics.sum has the name of an objective"),
        ("metrics.fast=Max().of('speed')", "metrics.fast: .*channel"),
        ("objectives.sum=Max().of('speed')", "objectives.sum: .*channel"),
    ],
)
def test_bad_configs_are_named_before_any_work(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        experiments.run("train_portfolio", tmp_path / "out", [change])
    assert not (tmp_path / "out").exists()
