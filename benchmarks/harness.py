"""Timing, memory, and peers in their own environments."""

import argparse
import contextlib
import dataclasses
import importlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.report import Row, skip

HERE = Path(__file__).parent
PEERS = Path(os.environ.get("IRLNX_PEERS", HERE.parent / ".peers"))


class AbsentError(Exception):
    """Data that a benchmark needs are not here."""


@contextlib.contextmanager
def noting_absence() -> Iterator[None]:
    """Skip the rest of the block, with a note, if data or a package that it needs is absent."""
    try:
        yield
    except (AbsentError, ModuleNotFoundError) as reason:
        skip(str(reason))


def needs_configs() -> None:
    """Raise here, and not in another process, if a package that `irlnx run` needs is absent."""
    for name in ("irlnx.cli", "irlnx.experiments.schema", "platformdirs"):
        importlib.import_module(name)


@dataclasses.dataclass
class Timed:
    """A call's answer, its median warm time, and what its first call took beyond that."""

    answer: Any
    seconds: float | None
    compile_seconds: float = 0.0


def compare(work: str, against: str, ours: Timed, other: Timed, target: Any, **more: Any) -> Row:
    """A row from two timings."""
    dtype = more.pop("dtype", None) or jax.tree.leaves(ours.answer)[0].dtype.name
    seconds = ours.seconds, other.seconds
    return Row(work, against, dtype, *seconds, target, compile_seconds=ours.compile_seconds, **more)


def measure(*calls: Callable[[], Any], budget: float = 3.0) -> list[Timed]:
    """Time the calls in turns for about `budget` seconds, so that they share any noise."""

    def once(call: Callable[[], Any]) -> tuple[Any, float]:
        began = time.perf_counter()
        answer = jax.block_until_ready(call())
        return answer, time.perf_counter() - began

    firsts = [once(call) for call in calls]
    rounds: list[list[float]] = []
    while len(rounds) < 3 or sum(map(sum, rounds)) < budget:
        rounds.append([once(call)[1] for call in calls])
    medians = map(statistics.median, zip(*rounds, strict=True))
    return [Timed(a, warm, max(t - warm, 0)) for (a, t), warm in zip(firsts, medians, strict=True)]


def command(module: str, about: str | None, known: Collection[str]) -> tuple[list[str], Path]:
    """The benchmarks that the command line names, by default all, and the folder for results."""
    parser = argparse.ArgumentParser(f"python -m {module}", description=about)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks"))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no benchmark {unknown.pop()!r}; choose from {', '.join(known)}")
    return arguments.names or list(known), arguments.out


def process(python: str | Path, *arguments: Any) -> float:
    """Run a whole Python process, and give its wall time."""
    began = time.perf_counter()
    done = subprocess.run([python, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{arguments} failed:\n{done.stderr}")
    return time.perf_counter() - began


def peak(module: str, *arguments: Any) -> tuple[float, float]:
    """The peak GB, and the seconds, of a process that ends by calling `report_peak`."""
    with tempfile.TemporaryDirectory() as scratch:
        seconds = process(sys.executable, "-m", module, *arguments, answer := Path(scratch, "peak"))
        return float(answer.read_text()), seconds


def device_peak() -> float:
    """The most GB that this process has held on its accelerator, or on a CPU in all."""
    if held := jax.devices()[0].memory_stats():
        return held["peak_bytes_in_use"] / 1e9
    if (status := Path("/proc/self/status")).exists():
        # On Linux ru_maxrss is inherited from the parent process.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9  # macOS counts bytes.


def report_peak() -> None:
    """Write this process's peak to the file that its last argument names."""
    Path(sys.argv[-1]).write_text(str(device_peak()))


def peer(name: str, script: str | None = None, **inputs: Any) -> dict[str, Any]:
    """What `peers/NAME_peer.py` gives for these arrays, with its wall time as `"process"`.

    A `script` stands for NAME there. If the peer is not installed that is noted, and the answer is
    empty.
    """
    python = PEERS / name / "bin" / "python"
    if not python.exists():
        skip(f"{name} is not installed: run `make peers`")
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        question, answer = Path(scratch, "question.npz"), Path(scratch, "answer.npz")
        np.savez(question, **inputs)
        seconds = process(python, HERE / "peers" / f"{script or name}_peer.py", question, answer)
        with np.load(answer) as arrays:
            return {key: x[()] for key, x in arrays.items()} | {"process": seconds}


def agreement(ours: Any, theirs: Any, tolerance: float | None = None) -> float | None:
    """The largest difference, relative to the largest value. Too large a one is an error."""
    if theirs is None:
        return None
    ours = np.asarray(ours)
    difference = float(np.abs(ours - theirs).max() / np.abs(theirs).max())
    if not difference <= (tolerance or (1e-4 if ours.dtype == np.float32 else 1e-10)):
        raise AssertionError(f"The answers differ by {difference:.2g}.")
    return difference
