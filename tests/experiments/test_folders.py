"""A run replaces only what irlnx wrote, and never an input."""

import json
import os
import subprocess
import sys

import pytest

from irlnx import InputError, experiments
from irlnx.experiments import folder
from tests.experiments.test_cli import SMALL

PATHS = 'world.name = "aggregation_grid"\n[paths."\u03b2"]\naggregator = "Max(0.9)"'


def write(path, files, inputs=(), overwrite=True):
    with folder.locked(path, overwrite, inputs) as out:
        out.check_unused()
        with out.staged({}) as draft:
            for name, text in files.items():
                (draft / name).write_text(text)


def test_a_runs_own_input_is_kept(tmp_path):
    (config := tmp_path / "first.toml").write_text(SMALL)
    experiments.run(config, out := tmp_path / "out")
    before = (out / "decisions.csv").read_bytes()
    simulated = SMALL[SMALL.index("[simulate]") : SMALL.index("[agent]")]
    config.write_text(SMALL.replace(simulated, '[data]\ndecisions = "out/decisions.csv"\n'))
    experiments.run(config, out, overwrite=True)
    assert (out / "decisions.csv").read_bytes() == before


@pytest.mark.parametrize("name", ["summary.txt", "result.json"])
def test_a_file_that_no_run_wrote_is_refused_at_once(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} was not written by irlnx"):
        write(tmp_path, {})
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [(name, "mine")]


def test_edited_results_stay_and_so_do_the_new_ones(tmp_path):
    write(tmp_path, {"a.csv": "1", "b.csv": "1", "c.csv": "1"})
    (tmp_path / "a.csv").write_text("edited")
    with pytest.raises(InputError, match=r"a\.csv has been changed.* results are in"):
        write(tmp_path, {"a.csv": "2"})
    assert [x.read_text() for x in tmp_path.glob("results-*/a.csv")] == ["2"]
    write(tmp_path, {"b.csv": "3"})
    assert {x.name: x.read_text() for x in tmp_path.glob("*.csv")} == {
        "a.csv": "edited",
        "b.csv": "3",
    }


def test_a_folder_with_no_manifest_goes_by_its_result_json(tmp_path):
    (out := tmp_path / "out").mkdir()
    for name in ("summary.txt", "old.csv", "mine.csv", "../outside.csv"):
        (out / name).write_text("old")
    listed = ["summary.txt", "old.csv", "../outside.csv"]
    (out / "result.json").write_text(json.dumps({"format_version": 1, "files": listed}))
    write(out, {"summary.txt": "new"})
    assert sorted(x.name for x in tmp_path.rglob("*.csv")) == ["mine.csv", "outside.csv"]
    assert (out / "summary.txt").read_text() == "new"


HOLDER = """
import sys, pathlib
from irlnx.experiments import folder
with folder.locked(pathlib.Path(sys.argv[1]), False, ()) as out, out.staged({}) as draft:
    (draft / "half.csv").write_text("1")
    print(flush=True)
    input()
"""


def test_one_run_at_a_time_and_a_killed_one_blocks_none(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as first:
        first.stdout.readline()
        with pytest.raises(InputError, match="Another run is using"):
            write(tmp_path, {})
        first.kill()
    (tmp_path / ".draftab12_xyz").mkdir()
    write(tmp_path, {"a.csv": "1"}, overwrite=False)
    assert [x.name for x in tmp_path.rglob("*.csv")] == ["a.csv"]


def test_a_console_that_lacks_a_letter(tmp_path):
    (tmp_path / "paths.toml").write_text(PATHS, "utf-8")
    command = [
        sys.executable,
        "-m",
        "irlnx",
        "run",
        tmp_path / "paths.toml",
        "--out",
        tmp_path / "out",
    ]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True
    )
    assert done.returncode == 0 and rb"\u03b2: " in done.stdout
