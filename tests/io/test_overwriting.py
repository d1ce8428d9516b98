"""Replacing a file keeps its permissions and its links, and writers do not disturb each other."""

import os
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
from jax.experimental.compilation_cache import compilation_cache
from typer.testing import CliRunner

import irlnx
from irlnx import InputError, cli
from irlnx.io.files import write_csv, write_text

WRITERS = {
    "save": (lambda path, x: irlnx.save(path, x, overwrite=True), irlnx.load),
    "text": (write_text, lambda path: path.read_text()),
    "csv": (
        lambda path, x: write_csv(path, pd.DataFrame({"x": [x]})),
        lambda path: pd.read_csv(path).x[0],
    ),
}

posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes or links")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@posix
@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_keeps_its_mode_and_a_link_its_target(kind, tmp_path):
    write, read = WRITERS[kind]
    (ordinary := tmp_path / "ordinary").touch()
    write(target := tmp_path / "elsewhere" / "target", "old")
    assert mode(target) == mode(ordinary)
    target.chmod(0o640)
    os.utime(target, (0, 0))
    (link := tmp_path / "link").symlink_to("elsewhere/target")
    write(link, "new")
    assert link.is_symlink() and read(target) == "new" and mode(target) == 0o640
    assert target.stat().st_mtime > 0 and list(target.parent.iterdir()) == [target]


@posix
def test_the_results_of_a_run_keep_their_modes_and_stay_in_their_folder(tmp_path):
    from tests.experiments.test_folders import write

    write(out := tmp_path / "out", {"private.csv": "1", "shared.csv": "1"})
    (out / "private.csv").chmod(0o600)
    write(out, {"private.csv": "2", "shared.csv": "1"})
    assert (out / "private.csv").read_text() == "2" and mode(out / "private.csv") == 0o600
    (out / "shared.csv").symlink_to((out / "shared.csv").rename(tmp_path / "shared.csv"))
    with pytest.raises(InputError, match="link to a file outside"):
        write(out, {"shared.csv": "2"})
    assert (tmp_path / "shared.csv").read_text() == "1"


def test_a_file_is_replaced_where_modes_cannot_be_set(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    irlnx.save(tmp_path / "a", 1)
    monkeypatch.setattr(os, "chmod", refuse)
    irlnx.save(tmp_path / "a", 2, overwrite=True)
    assert irlnx.load(tmp_path / "a") == 2


@posix
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(InputError, match="a device or a pipe"):
        irlnx.save(pipe, 1)
    assert pipe.is_fifo()


@pytest.mark.parametrize("overwrite", [True, False])
def test_two_threads_save_to_one_path(overwrite, tmp_path, monkeypatch):
    # Each thread waits in the middle of its file until the other is there too.
    both_are_writing, save = threading.Barrier(2, timeout=60), np.save

    def save_together(*arguments, **options):
        both_are_writing.wait()
        save(*arguments, **options)

    monkeypatch.setattr(np, "save", save_together)
    path, values = tmp_path / "file", [np.arange(3), np.arange(5000)]
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(irlnx.save, path, x, overwrite=overwrite) for x in values]
    saved = [x.tolist() for x, call in zip(values, calls, strict=True) if not call.exception()]
    assert len(saved) == (2 if overwrite else 1) and irlnx.load(path).tolist() in saved
    assert all("already exists" in str(x.exception()) for x in calls if x.exception())
    assert list(tmp_path.iterdir()) == [path]


@pytest.fixture
def cache(tmp_path):
    """A folder that is JAX's persistent cache for one test."""
    wanted = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": str(tmp_path / "c"),
    }
    before = {name: jax.config.values[name] for name in wanted}

    def use(settings):
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    use(wanted)
    yield tmp_path / "c"
    use(before)


def test_a_run_replaces_a_damaged_entry_of_the_compilation_cache(cache, tmp_path, monkeypatch):
    def compile_one_program(*_, **__):
        (tmp_path / "summary.txt").write_text(str(jax.jit(lambda x: 2 * x)(np.float32(21))))
        return {}

    def run():
        return CliRunner().invoke(cli.app, ["run", "config", "--out", str(tmp_path)]).output

    monkeypatch.setattr("irlnx.experiments.runner.run", compile_one_program)
    first = run()
    (entry,) = cache.glob("*-cache")
    (other := cache / "jit_another-0-cache").write_text("of another program")
    entry.write_bytes(entry.read_bytes()[:20])
    assert run() == first and first.startswith("42.0")
    healed = entry.stat()
    assert healed.st_size > 20 and other.exists()
    assert run() == first and entry.stat().st_mtime_ns == healed.st_mtime_ns
