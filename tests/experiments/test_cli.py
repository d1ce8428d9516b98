import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import irlnx
from irlnx.cli import app
from irlnx.experiments import config
from irlnx.prediction import state_table
from tests.conftest import ROOT

SMALL = """
[world]
name = "random_acyclic"
[simulate]
episodes = 200
agent.discount = { name = "hyperbolic", k = 1 }
[agent]
discount = { name = "hyperbolic", k = 1 }
backup = "soft"
"""


def run(config, out, *more):
    return CliRunner().invoke(
        app, ["run", str(config), "--out", str(out), *more], catch_exceptions=False
    )


def fits(out):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    record = json.loads((out / "result.json").read_text(), parse_constant=refuse)
    assert record["format_version"] == 1
    assert all((out / file).stat().st_size for file in record["files"])
    return record["fits"]


@pytest.fixture
def small(tmp_path):
    (tmp_path / "small.toml").write_text(SMALL)
    return tmp_path / "small.toml"


def test_rust_table_ix(data, tmp_path):
    result = run(ROOT / "configs/rust_bus.toml", tmp_path, "--set", f"world.folder={data}")
    assert result.exit_code == 0
    table = [
        (4292, [10.0750, 2.2930], [1.582, 0.639], -163.584),
        (8156, [9.7558, 2.6275], [1.227, 0.618], -300.250),
    ]
    for fit, (decisions, estimates, errors, likelihood) in zip(fits(tmp_path), table, strict=True):
        assert fit["n_decisions"] == decisions and fit["converged"]
        assert_allclose(
            [fit["params"]["RC"], fit["params"]["theta11"]], estimates, atol=2e-4, rtol=0
        )
        assert_allclose([fit["stderr"]["RC"], fit["stderr"]["theta11"]], errors, rtol=5e-3)
        assert_allclose(fit["log_likelihood"], likelihood, atol=1e-3, rtol=0)


def test_the_quickstart_recovers_the_truth(tmp_path):
    result = run("quickstart", tmp_path / "out")
    assert result.exit_code == 0 and "Log-likelihood" in result.stdout
    table = pd.read_csv(tmp_path / "out/estimates.csv")
    assert table.parameter.iloc[-1] == "k"
    assert ((table.estimate - table.truth).abs() < 3 * table.stderr).all()
    assert (tmp_path / "out/discount.png").read_bytes().startswith(b"\x89PNG")
    assert fits(tmp_path / "out")[0]["config"]["simulate"]["episodes"] == 5000


def test_own_files_equal_the_python_fit(tmp_path):
    task = irlnx.envs.random_acyclic(0)
    labels = [f"={i}$^$" for i in range(task.mdp.n_states)]
    mdp = irlnx.MDP.from_sparse(task.mdp.matrix, task.mdp.terminal, states=labels)
    agent = irlnx.Agent(irlnx.discounts.Hyperbolic(1.0), backup="soft")
    demos = irlnx.simulate(0, mdp, task.reward, agent, 200)
    pairs = pd.MultiIndex.from_product([mdp.states, mdp.actions], names=["state", "action"])
    pd.DataFrame(task.features.reshape(-1, 3), pairs, task.names).to_csv(tmp_path / "features.csv")
    mdp.transitions.to_csv(tmp_path / "world.csv", index=False)
    demos.to_frame().rename(columns={"episode": "subject"}).to_csv(tmp_path / "choices.csv")
    (tmp_path / "own.toml").write_text(
        f'world = {{ transitions = "world.csv", terminal = ["{labels[-1]}"] }}\n'
        'data = { decisions = "choices.csv", episode = "subject" }\n'
        'reward.features = "features.csv"\n' + SMALL[SMALL.index("[agent]") :]
    )
    assert run(tmp_path / "own.toml", tmp_path / "out").exit_code == 0
    expected = irlnx.fit(mdp, demos, irlnx.rewards.Linear(task.features), agent)
    assert fits(tmp_path / "out")[0]["params"] == pytest.approx(expected.params)
    assert pd.read_csv(tmp_path / "out/reward.csv").state.iloc[0] == "'=0$^$"
    again = irlnx.rewards.Linear.from_table(tmp_path / "out/reward.csv", mdp)
    assert_allclose(again.features[..., 0], expected.reward, atol=1e-7)


def test_a_whole_study_from_one_table(tmp_path):
    task = irlnx.envs.gridworld(["..", ".G"], {"G": 1.0}, terminal="G", slip=0.2, step_reward=-0.5)
    agent = irlnx.Agent(irlnx.discounts.Exponential(0.9), backup="soft")
    table = irlnx.simulate(0, task.mdp, task.reward, agent, 400, steps=200).to_frame()
    table.assign(who=table.episode % 4).to_csv(tmp_path / "choices.csv", index=False)
    features = state_table(task.mdp, {"worth": task.reward})
    features.to_csv(tmp_path / "features.csv", index=False)
    (tmp_path / "study.toml").write_text("""
        world = { estimate = true, end = "1,1" }
        data = { decisions = "choices.csv", subject = "who" }
        reward.features = "features.csv"
        agent = { discount = { name = "exponential", gamma = 0.9 }, backup = "soft" }
        fit = { covariance = "cluster", per_subject = true }
        compare.folds = 2
        compare.rivals.myopic = { discount = { name = "exponential", gamma = 0 }, backup = "soft" }
        what_if.indifferent.params = { worth = 0, gamma = 0 }
    """)
    result = run(tmp_path / "study.toml", out := tmp_path / "out")
    assert result.exit_code == 0 and "Best            agent" in result.stdout
    estimate = pd.read_csv(out / "estimates.csv").iloc[0]
    assert (
        estimate.low
        < 1
        < estimate.high
        == pytest.approx(fits(out)[0]["intervals"]["worth"]["high"])
    )
    assert_allclose(pd.read_csv(out / "what_if.csv").probability, 0.25)
    assert len(pd.read_csv(out / "subjects.csv")) == 4 and (out / "map.png").exists()
    predicted = pd.read_csv(out / "predictions.csv").probability
    assert_allclose(np.log(predicted).sum(), irlnx.load(out / "fit.irlnx").log_likelihood)


def test_results_are_replaced_only_when_asked(small, tmp_path):
    out = tmp_path / "out"
    assert run(small, out).exit_code == 0
    (out / "mine.txt").write_text("notes")
    before = (out / "result.json").read_bytes()
    refused = run(small, out, "--set", "seed=1")
    assert refused.exit_code == 2 and "--overwrite" in refused.stderr
    assert run(small, out, "--overwrite", "--set", "fit.learn=['x']").exit_code == 2
    assert (out / "result.json").read_bytes() == before
    small.write_text(SMALL + "[cases.only]\nseed = 1")
    assert run(small, out, "--overwrite").exit_code == 0
    assert {path.name for path in out.iterdir()} == {
        ".irlnx.json",
        "mine.txt",
        "only",
        "result.json",
        "summary.txt",
    }


def test_an_unconverged_fit_is_written_and_fails(small, tmp_path):
    result = run(small, tmp_path / "out", "--set", "fit.max_steps=1")
    assert result.exit_code == 1 and "ran out of steps" in " ".join(result.stdout.split())
    assert fits(tmp_path / "out")[0]["converged"] is False


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("agent.stanse=naive", "Unknown config key 'agent.stanse'. Did you mean 'stance'?"),
        ("simulate.agent.betta=2", "'simulate.agent.betta'. Did you mean 'beta'?"),
        ("fitt.learn=[]", "'fitt'. Did you mean 'fit'?"),
        ("world.dept=3", "'world.dept'. Did you mean 'world.depth'?"),
        ("world.depth=deep", "'world.depth' is 'deep'"),
        ("world.name=gim", "Did you mean 'gym'?"),
        ("agent.discount.gamma=0.9", "Unknown config key 'agent.discount.gamma'"),
        ("agent.discount.name=exponential", "needs the key 'agent.discount.gamma'"),
        ("agent.discount.k=-1", "k is -1"),
        ("simulate.episodes=many", "'simulate.episodes' is 'many'"),
        ("simulate.weights.w7=1", "simulate.weights 'w7'"),
        ("data.decisions=x.csv", "both [data] and [simulate]"),
        ("agent.aggregator=Mean()", "either 'agent.discount' or 'agent.aggregator'"),
        ("fit.start.w0=a", "start['w0'] must be an array of numbers"),
        ("fit.optimizer={name='adam',learning_rate='x'}", "'fit.optimizer.learning_rate"),
        ("seed", "--set takes key=value"),
    ],
)
def test_bad_configs_are_named(small, tmp_path, override, message):
    result = run(small, tmp_path / "out", "--set", override)
    assert result.exit_code == 2 and message in result.stderr
    assert not (tmp_path / "out").exists()


def test_one_path_for_each_aggregator(tmp_path):
    assert run("aggregation_grid", tmp_path).exit_code == 0
    table = pd.read_csv(tmp_path / "paths.csv")
    walks = table.groupby("agent").action.agg(lambda moves: "".join(move[0] for move in moves))
    assert walks["sum, gamma 0.9"] == walks["mean"] == "rrrdd"
    assert walks["min, gamma 0.9"] == walks["0.7 min + 0.3 max"] == "ddrrr"
    assert len(walks["max, gamma 0.9"]) == 5


def test_a_formula_is_fitted_and_never_executed(small, tmp_path):
    agent = "[agent]\naggregator = 'Mean() - 0.5 * Variance()'\nbackup = 'boltzmann'\n"
    small.write_text(SMALL[: SMALL.index("[agent]")] + agent + "[fit]\ncovariance = 'none'")
    assert run(small, tmp_path / "out", "--set", "fit.learn=['weight']").exit_code == 0
    assert fits(tmp_path / "out")[0]["params"]["weight"] != 0.5
    for formula, message in [("Meen()", "Did you mean 'Mean'"), ("os.getcwd()", "cannot use")]:
        assert message in run(small, tmp_path / "no", "--set", f"agent.aggregator={formula}").stderr


def test_the_folder_for_the_results_must_be_named():
    result = CliRunner().invoke(app, ["run", "quickstart"], catch_exceptions=False)
    assert result.exit_code == 2 and "Missing option" in result.output


def test_imports_stay_light():
    script = """
import sys
from irlnx.cli import app
app(["--help"], standalone_mode=False)
assert "jax" not in sys.modules
import irlnx
irlnx.fit, irlnx.envs.gym(), irlnx.datasets
assert not {"pydantic", "flax", "matplotlib", "pooch"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_users_own_names_in_a_config_are_only_names(tmp_path):
    (tmp_path / "config.toml").write_text(
        """
        world.name = "aggregation_grid"
        reward.channels = { a = { model = "known" }, b = { model = "known" } }
        train = { learner = { name = "q_learning" }, steps = 200 }
        objectives.features = 'Sum(0.9).of("a")'
        """
    )
    irlnx.experiments.run(tmp_path / "config.toml", tmp_path / "out")
    assert list((tmp_path / "out").glob("*.png"))
    before = {"compare": {"name": "first", "folds": 3}}
    after = config.merged(before, {"compare": {"name": "second"}})
    assert after == {"compare": {"name": "second", "folds": 3}}
