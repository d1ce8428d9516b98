"""Programs written for a release keep working, and the files that it saved keep opening.

Each folder in tests/release was written by that commit, with `python -m tests.release.record`.
"""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import irlnx
from irlnx.experiments import config
from tests.release import interface, jobs

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("release/*/interface.json"))
CHANGED_DEFAULTS = {
    "covariance": ("'hessian'", "'auto'"),
    "positive": ("()", "None"),
    "trace": ("0.9", "None"),
    "noise": ("0.5", "None"),
    "n_steps": ("1", "None"),
    "pessimism": ("1.0", "None"),
}
"""Each keyword whose default has changed, from what to what. CHANGELOG.md has the upgrade steps."""

MERGED = ("irlnx.PopulationResult", "irlnx.SampledResult", "irlnx.Posterior")
"""The classes whose members `FitResult` now has. CHANGELOG.md has the upgrade steps."""

STUDIES = sorted(Path(__file__).parent.glob("release/*/studies.irlnx"))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def promised(release):
    return json.loads((release / "interface.json").read_text())


def still_accepts(old, new):
    """Whether every call that the `old` arguments allowed means the same with the `new` ones."""
    by_position = [[x[0] for x in side if x[1].startswith("POSITIONAL")] for side in (old, new)]
    now = {name: (kind, default) for name, kind, default in new}
    kept = all(
        name in now
        and now[name][0] in (kind, "POSITIONAL_OR_KEYWORD")
        and (
            default in (None, now[name][1]) or CHANGED_DEFAULTS.get(name) == (default, now[name][1])
        )
        for name, kind, default in old
    )
    added = [x for x in new if x[0] not in {name for name, *_ in old}]
    optional = all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    return kept and optional and by_position[1][: len(by_position[0])] == by_position[0]


@pytest.mark.parametrize(
    ("changed", "accepted"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: None, True),
        (lambda a, b=1, d=3: None, True),
        (lambda a, b=2, *, d=3: None, False),
        (lambda a, c=2, b=1, *, d=3: None, False),
        (lambda a, *, b=1, d=3: None, False),
        (lambda a, b=1, *, d=3, e: None, False),
        (lambda x, b=1, *, d=3: None, False),
    ],
)
def test_the_check_of_arguments_catches_breaks(changed, accepted):
    old = interface.arguments(lambda a, b=1, *, d=3: None)
    assert still_accepts(old, interface.arguments(changed)) == accepted


def test_names_and_arguments(promised):
    now = interface.names()
    for name in [x for x in now if x.startswith("irlnx.FitResult.")]:
        now |= {name.replace("irlnx.FitResult", merged): now[name] for merged in MERGED}
    then = {name: old for name, old in promised["names"].items() if name not in MERGED}
    assert then.keys() - now.keys() == set()
    called = {name: old for name, old in then.items() if old is not None}
    assert [
        x for x, old in called.items() if now[x] is None or not still_accepts(old, now[x])
    ] == []


def test_configs_and_flags(promised):
    old, now = promised["config keys"], interface.config_keys()
    assert old.keys() - now.keys() == set()
    for key, facts in old.items():
        assert set(facts["words"]) <= set(now[key]["words"]), key
        defaults = facts["default"], now[key]["default"]
        announced = CHANGED_DEFAULTS.get(key.rpartition(".")[2]) == defaults
        assert facts["required"] or defaults[0] == defaults[1] or announced, key
    required = (key for key in now.keys() - old.keys() if now[key]["required"])
    assert [key for key in required if "." not in (x := key.rpartition(".")[0]) or x in old] == []
    assert set(promised["config names"]) <= set(interface.config_names())
    assert set(promised["flags"]) <= set(interface.flags())
    assert all(config.locate(name).is_file() for name in promised["shipped configs"])


def assert_has_columns(old, now):
    assert old.keys() - now.keys() == set()
    for name, columns in old.items():
        assert [column for column in now[name] if column in columns] == columns, name


@pytest.mark.parametrize("name", [name for name in jobs.CONFIGS if name != "sweep"])
def test_the_files_and_columns_of_a_run(name, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        jobs.run_config(name, tmp_path)
    for release in RELEASES:
        promised = json.loads((release / "interface.json").read_text())
        assert_has_columns(promised["outputs"][name], interface.outputs(tmp_path / name))


def test_a_half_finished_sweep_goes_on(release, promised, tmp_path):
    shutil.copytree(release / "sweep", tmp_path / "sweep")
    saved = {path: path.read_bytes() for path in tmp_path.glob("sweep/cells/*.json")}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was begun with")
        jobs.run_config("sweep", tmp_path)
    assert all(path.read_bytes() == content for path, content in saved.items())
    batches = [json.loads(x.read_text())["cells"] for x in tmp_path.glob("sweep/cells/*.json")]
    old, now = pd.read_csv(release / "sweep.csv"), pd.read_csv(tmp_path / "sweep/cells.csv")
    assert sum(map(len, batches)) == len(old) == len(now)
    assert_has_columns(promised["outputs"]["sweep"], interface.outputs(tmp_path / "sweep"))
    same = ["world", "true_agent", "assumed_agent", "episodes", "seed", "decisions", "converged"]
    pd.testing.assert_frame_equal(now[same], old[same])
    # A binomial draw at a chance of one half turns on its last bit, so samples may differ a little.
    likelihoods, infinite = ["log_likelihood", "held_out"], np.isinf(old.episodes)
    assert_allclose(now[likelihoods][infinite], old[likelihoods][infinite], atol=1e-7)
    assert_allclose(now[likelihoods], old[likelihoods], atol=2e-3)


def assert_table_is_as_saved(table, path):
    old = pd.read_csv(path, index_col=0)
    if "r_hat" in old:  # A posterior's columns now have the names that a fit's have.
        old = old.rename(columns={"mean": "estimate", "sd": "stderr"})
    assert table.index.astype(str).tolist() == old.index.astype(str).tolist()
    numbers = old.select_dtypes("number").dropna(axis=1, how="all").columns
    assert_allclose(table[numbers].astype(float), old[numbers], rtol=1e-12)


def test_saved_results_open_whole(release, promised):
    results = irlnx.load(release / "results.irlnx")
    assert results.keys() == {"fit", "sharp", "shared", "batch", "comparison", "posterior"}
    for name, result in results.items():
        table = (result[0] if isinstance(result, list) else result).table
        assert_table_is_as_saved(table, release / f"{name}.csv")
    assert_has_columns(promised["columns"], interface.columns(results))
    member = next(iter(results["batch"].values()))
    for fit in (results["fit"], results["sharp"], member, results["comparison"].fits["mean"]):
        assert np.log(fit.predict().probability).sum() == pytest.approx(fit.log_likelihood)


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.parent.name)
def test_saved_studies_open_whole(path):
    studies = irlnx.load(path, own=[jobs.place])
    assert len(studies) == 8
    for name, result in studies.items():
        assert_table_is_as_saved(result.table, path.with_name(f"{name}.csv"))
    for name in ("pooled", "backwards", "estimated", "sampled"):
        fit = studies[name]
        assert np.log(fit.predict().probability).sum() == pytest.approx(fit.log_likelihood)
    for name in studies.keys() - {"each"}:
        ends = studies[name].intervals()
        assert np.all((ends["low"] <= ends["estimate"]) & (ends["estimate"] <= ends["high"]))


@pytest.mark.parametrize("learner", ["q_learning", "ppo", "td3"])
def test_training_resumes_from_a_checkpoint(release, learner, tmp_path):
    checkpoint = Path(shutil.copy(release / f"{learner}.irlnx", tmp_path))
    old = pd.read_csv(release / f"{learner}.csv", index_col=0)
    curve = jobs.train(learner, checkpoint, 32).curve
    assert len(curve) == len(old)
    assert_allclose(curve[old.columns].astype(float), old, rtol=1e-6)
