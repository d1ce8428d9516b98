"""Sums of rewards, fixed parameters, posteriors and what-ifs of any fit, through a config."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import irlnx
from tests.experiments.test_rewards import AGENT, SOFT, TASK, WORLD, run, write_pairs

SIMULATED = f"""
    world = {{ {WORLD} }}
    simulate = {{ episodes = 300, agent = {{ {AGENT} }} }}
    agent = {{ {AGENT} }}
"""
ONE_CHOICE = f"""
    world = {{ transitions = "world.csv", terminal = ["end"] }}
    data.decisions = "choices.csv"
    reward.features = "features.csv"
    agent = {{ {AGENT} }}
    what_if.bland.params.sweet = 0
    welfare = {{}}
"""


def write_choices(folder, cakes):
    """Subjects choose 20 times between tea and cake, and each takes so many `cakes`."""
    (folder / "world.csv").write_text("state,action,next_state\na,tea,end\na,cake,end\n")
    (folder / "features.csv").write_text("state,action,sweet\na,tea,0\na,cake,1\n")
    rows = [
        (subject, episode, "a", "cake" if episode < count else "tea")
        for subject, count in enumerate(cakes)
        for episode in range(20)
    ]
    table = pd.DataFrame(rows, columns=["subject", "episode", "state", "action"])
    table.to_csv(folder / "choices.csv", index=False)


def test_a_fixed_weight_is_a_known_term(tmp_path):
    (tmp_path / "fixed").mkdir()
    more = "fit.fixed.w2 = -1.0\nwhat_if.patient.params.gamma = 1"
    fixed = run(tmp_path / "fixed", SIMULATED + more)[""]
    assert "probability_low" in pd.read_csv(tmp_path / "fixed/out/what_if.csv")

    fixed.demos.to_frame().to_csv(tmp_path / "choices.csv", index=False)
    write_pairs(tmp_path / "cost.csv", TASK.mdp, reward=-TASK.features[..., 2])
    text = f"""
        world = {{ {WORLD} }}
        data.decisions = "choices.csv"
        agent = {{ {AGENT} }}
        reward.terms = [
            {{ model = "known", features = "cost.csv" }}, {{ names = ["w0"] }}, {{ names = ["w1"] }}
        ]
    """
    summed = run(tmp_path, text)[""]
    weights = [summed.params["w0"], summed.params["w1"], -1.0]
    assert_allclose([fixed.params["w0"], fixed.params["w1"]], weights[:2], rtol=1e-5)
    by_hand = irlnx.log_likelihood(TASK.mdp, TASK.features @ weights, SOFT, fixed.demos)
    assert_allclose([fixed.log_likelihood, summed.log_likelihood], by_hand, rtol=1e-5)


def test_a_sum_is_simulated_at_the_worlds_weights(tmp_path):
    more = 'reward.terms = [{ names = ["w0"] }, { model = "known", names = ["w1"] }]'
    run(tmp_path, SIMULATED + more)
    truth = TASK.features @ [TASK.weights["w0"], 1, 0]
    assert_allclose(pd.read_csv(tmp_path / "out/reward.csv").truth, np.ravel(truth), atol=1e-6)


def test_the_discount_alone_is_fitted_beside_a_known_reward(tmp_path):
    result = run(tmp_path, SIMULATED + 'reward.model = "known"\nfit.learn = ["gamma"]')[""]
    assert result.table.index.tolist() == ["gamma"]
    by_hand = irlnx.log_likelihood(TASK.mdp, TASK.reward, result.agent, result.demos)
    assert_allclose(result.log_likelihood, by_hand, rtol=1e-5)
    assert result.log_likelihood >= irlnx.log_likelihood(TASK.mdp, TASK.reward, SOFT, result.demos)


def test_a_posterior_is_sampled_reported_and_saved(tmp_path):
    write_choices(tmp_path, [15])
    more = """
        [posterior]
        draws = 600
        warmup = 200
        chains = 2
        priors.sweet = { name = "Normal", loc = -1, scale = 0.5 }
    """
    fits = run(tmp_path, ONE_CHOICE + more)
    out = tmp_path / "out"
    grid = np.linspace(-4, 4, 2001)
    density = stats.norm.pdf(grid, -1, 0.5) * stats.binom.pmf(15, 20, special.expit(grid))
    row = pd.read_csv(out / "posterior.csv").iloc[0]
    assert row.estimate == pytest.approx(np.average(grid, weights=density), abs=0.06)
    assert row.low < row.estimate < row.high and row.r_hat < 1.05
    assert pd.read_csv(out / "posterior_draws.csv").sweet.mean() == pytest.approx(row.estimate)
    assert irlnx.load(out / "posterior.irlnx").table.equals(fits["posterior"].table)
    record = json.loads((out / "result.json").read_text())["fits"][0]["posterior"]
    assert record["params"]["sweet"] == pytest.approx(row.estimate) and record["converged"]
    assert "\nPosterior\n" in (out / "summary.txt").read_text()
    assert 'alt="posterior_estimates"' in (out / "report.html").read_text()
    assert_allclose(pd.read_csv(out / "posterior_what_if.csv").probability, 0.5)
    assert "gain" in pd.read_csv(out / "posterior_welfare.csv").quantity.tolist()


def test_the_shipped_posterior_covers_the_truth(tmp_path):
    table = irlnx.experiments.run("posterior", tmp_path)["posterior"].table
    assert abs(table.estimate["present_bias"] - 0.6) < 3 * table.stderr["present_bias"]


def test_each_population_has_what_ifs_and_welfare(tmp_path):
    write_choices(tmp_path, [4, 8, 10, 12, 14, 16, 18, 19])
    fits = run(tmp_path, ONE_CHOICE + 'populations.tastes.varying = ["sweet"]')
    written = pd.read_csv(tmp_path / "out/population_what_if.csv")
    assert set(zip(written.population, written.scenario, strict=True)) == {("tastes", "bland")}
    expected = fits["tastes"].what_if(params={"sweet": 0})
    assert_allclose(written.probability, expected.probability)
    welfare = pd.read_csv(tmp_path / "out/population_welfare.csv")
    assert_allclose(welfare.estimate, fits["tastes"].welfare(params={"sweet": 0}).estimate)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_population_that_lacks_a_scenarios_parameter_gets_a_note(tmp_path):
    write_choices(tmp_path, [2, 3, 4, 16, 17, 18])
    more = """
        what_if.patient.params.gamma = 1
        populations.other.classes.a.discount = { name = "hyperbolic", k = 1 }
        populations.other.classes.b = { discount = { name = "hyperbolic", k = 1 }, beta = 0.1 }
    """
    run(tmp_path, ONE_CHOICE + more)
    assert "other has no what-ifs or welfare" in (tmp_path / "out/summary.txt").read_text()
    assert set(pd.read_csv(tmp_path / "out/what_if.csv").scenario) == {"bland", "patient"}


def test_a_sampled_world_has_what_ifs_and_welfare(tmp_path):
    rng = np.random.default_rng(0)
    actions = rng.random((100, 6)) < 0.7
    moves = actions - 0.5 + rng.normal(0, 0.1, actions.shape)
    places = np.cumsum(np.c_[rng.normal(size=100), moves], 1)[:, :-1]
    columns = {"episode": np.arange(100).repeat(6), "x": places.ravel(), "action": actions.ravel()}
    pd.DataFrame(columns).to_csv(tmp_path / "log.csv", index=False)
    text = f"""
        world = {{ observations = ["x"], terminal = false, horizon = 6 }}
        data.decisions = "log.csv"
        reward.per = "state"
        agent = {{ {AGENT} }}
        fit.intervals = "none"
        what_if.indifferent.params.x = 0
        welfare = {{}}
    """
    with pytest.raises(irlnx.InputError, match=r"what_if\.short\.horizon needs a tabular world"):
        run(tmp_path, text, "what_if.short.horizon=2")
    run(tmp_path, text)
    assert_allclose(pd.read_csv(tmp_path / "out/what_if.csv").probability, 0.5, atol=1e-3)
    assert "gain" in pd.read_csv(tmp_path / "out/welfare.csv").quantity.tolist()
