"""Running a job in fresh processes, with today's source and the released one in turns."""

import compileall
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

from benchmarks.harness import HERE, process
from benchmarks.report import skip

RELEASE = "c7641f3"
_REPEATS, _PATIENCE = 3, 20
"""A job is run three times, but is not begun again after this many seconds."""

Figures = dict[str, float]


@contextlib.contextmanager
def sources() -> Iterator[list[Path]]:
    """Today's source, and then if possible the released one, from git or `$IRLNX_RELEASE`."""
    with tempfile.TemporaryDirectory() as scratch:
        found = [HERE.parent]
        if folder := os.environ.get("IRLNX_RELEASE"):
            found.append(Path(folder).resolve())
        elif archive := _archive():
            subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
            found.append(Path(scratch))
        else:
            skip(f"git has no commit {RELEASE}: fetch it, or set IRLNX_RELEASE")
        for source in found:
            compileall.compile_dir(source / "irlnx", quiet=1)
        yield found


def _archive() -> bytes:
    if not shutil.which("git"):
        return b""
    return subprocess.run(["git", "archive", RELEASE], cwd=HERE.parent, capture_output=True).stdout


def medians(run: Callable[[], Figures], sources: Sequence[Path]) -> tuple[Figures, Figures]:
    """What `run` gives in an empty folder with each source. With one, the second is empty."""

    def once(source: Path) -> Figures:
        settings = {"PYTHONPATH": str(source), "JAX_ENABLE_COMPILATION_CACHE": "false"}
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.chdir(scratch),
            mock.patch.dict(os.environ, settings),
        ):
            return run()

    rounds, began = list[list[Figures]](), time.monotonic()
    while len(rounds) < _REPEATS and time.monotonic() - began < _PATIENCE:
        rounds.append([once(source) for source in sources])
    ours, *theirs = (
        {key: statistics.median(x[key] for x in side) for key in side[0]}
        for side in zip(*rounds, strict=True)
    )
    return ours, theirs[0] if theirs else {}


def job(*arguments: str) -> Callable[[], Figures]:
    """A `run` for one of `jobs.py`."""

    def run() -> Figures:
        process(sys.executable, "-P", HERE / "jobs.py", *arguments, "answer.json")
        return json.loads(Path("answer.json").read_text())

    return run
