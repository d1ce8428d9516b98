import html.parser
import json
import os
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx import Agent, InputError, ambiguity, envs, experiments
from irlnx import discounts as D
from irlnx.experiments import cells, config, schema
from irlnx.experiments.train_schema import TrainConfig
from irlnx.planning.sampling import count_sampler
from tests.conftest import ROOT
from tests.small_worlds import world

SMALL = """
title = "<script>alert(1)</script>"
[sweep]
episodes = [500, "infinite"]
seeds = 4
batch = 4
measures = ["split"]
[worlds]
"<b>one</b> $x^$" = { name = "random_acyclic", depth = 3, width = 2 }
"=two" = { name = "random_acyclic", depth = 3, width = 2, seed = 1 }
[true_agents.h]
discount = { name = "hyperbolic", k = 1 }
backup = "soft"
[assumed_agents.h]
discount = { name = "hyperbolic", k = 0.5 }
backup = "soft"
learn = ["k"]
[[plots]]
x = "episodes"
y = "error"
by = "world"
"""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The config, the folder of an unbroken run, and its table."""
    path = tmp_path_factory.mktemp("sweep") / "small.toml"
    path.write_text(SMALL)
    return path, path.parent / "out", experiments.run(path, path.parent / "out")


def test_a_cell_equals_a_fit_by_itself(small, x64):
    path, _, table = small
    assert len(table) == 16 and table.converged.all()
    assert_allclose(table.query("episodes == inf").fit_k, 1, rtol=1e-5)
    sweep = cells.Experiment(config.validated(schema.SweepConfig, config.load(path)[""]))
    objective = sweep._draw(cells.Cell("h", "=two", "h", 500, 3))[0]
    task = envs.random_acyclic(1, depth=3, width=2)
    counts = objective.counts.reshape(task.mdp.n_actions, -1).T[None, : task.mdp.n_states]
    demos = irlnx.Demonstrations.from_counts(counts, task.mdp)
    agent = Agent(D.Hyperbolic(1.0), backup="soft")
    alone = irlnx.fit(
        task.mdp, demos, irlnx.rewards.Linear(task.features), agent, learn="k", covariance=None
    )
    row = table.query("world == '=two' and episodes == 500 and seed == 3").iloc[0]
    assert_allclose([row.fit_k, row.fit_w0], [alone.params["k"], alone.params["w0"]], rtol=1e-5)
    assert_allclose(row.log_likelihood * row.decisions, alone.log_likelihood)
    error = ambiguity.split(task.mdp, alone.reward, task.reward, agent).sizes["error"]
    assert_allclose(row.error, error, rtol=1e-4)


def test_a_killed_run_resumes_to_the_same_table(small, tmp_path):
    path, whole, table = small
    # The second batch never ends, so the kill always comes midway.
    script = f"""
import time
from irlnx.experiments import cells, run
real = cells.Experiment.run
cells.Experiment.run = lambda s, c, r: real(s, c, r) if c[0].episodes == 500 else time.sleep(300)
run({str(path)!r}, {str(tmp_path / "out")!r})
"""
    first = tmp_path / "out/cells/00000.json"
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ) as process:
        deadline = time.monotonic() + 240
        while not first.exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        process.kill()
    saved = first.stat().st_mtime_ns
    assert not (tmp_path / "out/cells.csv").exists()
    pd.testing.assert_frame_equal(experiments.run(path, tmp_path / "out"), table, check_exact=True)
    assert (tmp_path / "out/cells.csv").read_bytes() == (whole / "cells.csv").read_bytes()
    assert first.stat().st_mtime_ns == saved


def test_another_sweep_is_not_resumed(small):
    path, out, _ = small
    with pytest.raises(InputError, match=r"other config.*--overwrite"):
        experiments.run(path, out, ["seed=1"])
    record = json.loads((out / "sweep.json").read_text())
    assert record["config"]["sweep"]["seeds"] == 4 and record["versions"]["jax"] == jax.__version__


def test_a_failed_cell_is_recorded_and_the_rest_go_on(small, tmp_path):
    path, _, whole = small
    table = experiments.run(path, tmp_path, ["worlds.loop.name=random_cyclic", "sweep.steps=3"])
    assert table.failed.tolist() == (table.world == "loop").tolist()
    assert table[table.failed].cause.str.contains("InputError: The value diverges").all()
    assert_allclose(table[~table.failed].fit_k, whole.fit_k)
    assert "value diverges" in (tmp_path / "report.html").read_text()


def test_cells_that_failed_for_want_of_room_are_fitted_by_the_next_run(
    small, tmp_path, monkeypatch
):
    path, whole, table = small
    real, fitted = cells.Experiment.run, []

    def recorded(experiment, some, report):
        fitted.extend(some)
        return real(experiment, some, report)

    def without_room(*_):
        raise MemoryError

    shutil.copytree(whole, out := tmp_path / "out")
    first, second = sorted(out.glob("cells/*.json"))[:2]
    first.unlink()
    # A release saved its failures among the other cells.
    record = json.loads(second.read_text())
    failure = {"failed": True, "converged": False, "cause": "OSError: No space left on device"}
    record["cells"] = [{k: row[k] for k in cells.Cell._fields} | failure for row in record["cells"]]
    second.write_text(json.dumps(record))
    monkeypatch.setattr(cells.Experiment, "run", without_room)
    assert experiments.run(path, out).cause.str.startswith("MemoryError").sum() == 8
    monkeypatch.setattr(cells.Experiment, "run", recorded)
    pd.testing.assert_frame_equal(experiments.run(path, out), table)
    assert len(fitted) == 8


def test_the_report_is_self_contained_and_labels_stay_text(small):
    tags, text = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed((small[1] / "report.html").read_text())
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    assert [a["src"][:15] for _, a in tags if "src" in a] == ["data:image/png;"]
    assert "<b>one</b> $x^$" in text
    assert "'=two" in (small[1] / "cells.csv").read_text()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("assumed_agents.h.lern=[]", "'assumed_agents.h.lern'. Did you mean 'learn'"),
        ("plots=[{x='episodes', y='eror'}]", "Did you mean 'error'"),
        ("plots=[{x='episodes', y='error', bye='world'}]", "Did you mean 'by'"),
        ("assumed_agents.h.learn=['gamma']", "learn= 'gamma'"),
    ],
)
def test_mistakes_are_named_before_any_work(small, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        experiments.run(small[0], tmp_path / "out", [override])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda p: p.stem)
def test_shipped_configs_are_valid(path):
    for tree in config.load(path).values():
        kind = {"sweep": schema.SweepConfig, "paths": schema.PathsConfig, "train": TrainConfig}
        assert config.validated(next((kind[k] for k in kind if k in tree), schema.Config), tree)


def test_sampled_counts_match_occupancy(x64):
    mdp, reward = world("horizon")
    policy = np.asarray(irlnx.policy(mdp, reward, Agent(D.Hyperbolic(1.0), "naive")))
    expected = 1e8 * np.asarray(irlnx.occupancy(mdp, policy))
    counts = count_sampler(mdp, policy)(np.random.default_rng(0), 10**8)
    assert np.all(np.abs(counts - expected) <= 5 * np.sqrt(expected))


@pytest.mark.parametrize("stance", ["naive", "sophisticated"])
def test_fits_lie_far_apart_but_agree_modulo_their_own_shaping(x64, stance):
    task, agent = envs.random_acyclic(0, depth=4, width=3), Agent(D.Hyperbolic(1.0), stance)
    mdp, truth = task.mdp, task.reward
    visits = irlnx.occupancy(mdp, irlnx.policy(mdp, truth, agent))

    def fitted(counts, start):
        demos = irlnx.Demonstrations.from_counts(counts, mdp)
        model, start = irlnx.rewards.Tabular(), {"reward": start}
        return irlnx.fit(mdp, demos, model, agent, start=start, covariance=None).reward

    rng = np.random.default_rng(0)
    fits = np.array([fitted(visits, rng.normal(size=truth.shape)) for _ in range(20)])
    apart = np.abs(fits[:, None] - fits)[..., mdp.available].max(-1)
    assert apart[np.triu_indices(20, 1)].min() > 0.5
    assert ambiguity.shaping_distance(mdp, fits, truth, agent).max() < 1e-5
    assert np.abs(ambiguity.split(mdp, fits, truth, agent).error).max() < 1e-5
    for gamma in (0.3, 0.5, 0.7, 0.9, 1.0):
        assert ambiguity.split(mdp, fits, truth, agent, gamma=gamma).sizes["further"].min() > 1e-3

    sample = count_sampler(mdp, np.broadcast_to(irlnx.policy(mdp, truth, agent), visits.shape))
    sizes = 10 ** np.arange(4, 9)
    sampled = np.array([fitted(sample(rng, n), 0 * truth) for n in sizes for _ in range(4)])
    errors = ambiguity.shaping_distance(mdp, sampled, truth, agent)
    assert_allclose(np.polyfit(np.log(sizes).repeat(4), np.log(errors), 1)[0], -0.5, atol=0.07)
