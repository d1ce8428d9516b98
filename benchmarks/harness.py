"""Timing, peers in their own environments, and the rows of the report."""

import argparse
import contextlib
import dataclasses
import os
import platform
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

HERE = Path(__file__).parent
PEERS = Path(os.environ.get("IRLNX_PEERS", HERE.parent / ".peers"))


class AbsentError(Exception):
    """A peer, or data, that a benchmark needs is not here."""


SKIPPED: list[str] = []


@contextlib.contextmanager
def noting_absence() -> Iterator[None]:
    """Skip the rest of the block, with a note, if something that it needs is absent."""
    try:
        yield
    except AbsentError as reason:
        SKIPPED.append(str(reason))
        print(f"Skipped: {reason}", file=sys.stderr)


@dataclasses.dataclass
class Timed:
    """A call's answer, its median warm time, and what its first call took beyond that."""

    answer: Any
    seconds: float
    compile_seconds: float = 0.0


@dataclasses.dataclass
class Row:
    """One ratio: `reference` / `seconds` if `faster`, and else `seconds` / `reference`."""

    work: str
    against: str
    dtype: str
    seconds: float
    reference: float
    target: float | None
    faster: bool = True
    compile_seconds: float = 0.0
    difference: float | None = None
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.reference / self.seconds if self.faster else self.seconds / self.reference

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.ratio >= self.target if self.faster else self.ratio <= self.target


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


def machine() -> dict[str, Any]:
    """What the figures were measured on."""
    versions = {"jax": jax.__version__, "python": platform.python_version()}
    return {"device": jax.devices()[0].device_kind, "cores": os.cpu_count()} | versions


def process(python: str | Path, *arguments: Any) -> float:
    """Run a whole Python process, and give its wall time."""
    began = time.perf_counter()
    done = subprocess.run([python, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{arguments} failed:\n{done.stderr}")
    return time.perf_counter() - began


def peak(module: str, *arguments: Any) -> tuple[float, float]:
    """The peak resident GB, and the seconds, of a process that ends by calling `report_peak`."""
    with tempfile.TemporaryDirectory() as scratch:
        seconds = process(sys.executable, "-m", module, *arguments, answer := Path(scratch, "peak"))
        return float(answer.read_text()), seconds


def report_peak() -> None:
    """Write this process's peak to the file that its last argument names."""
    unit = 1 if sys.platform == "darwin" else 1024
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    if (status := Path("/proc/self/status")).exists():
        # On Linux ru_maxrss is inherited from the parent process.
        gigabytes = int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    Path(sys.argv[-1]).write_text(str(gigabytes))


def peer(name: str, **inputs: Any) -> dict[str, np.ndarray]:
    """What `peers/NAME_peer.py` gives for these arrays, with its wall time as `"process"`."""
    python = PEERS / name / "bin" / "python"
    if not python.exists():
        raise AbsentError(f"{name} is not installed: run `make peers`")
    with tempfile.TemporaryDirectory() as scratch:
        question, answer = Path(scratch, "question.npz"), Path(scratch, "answer.npz")
        np.savez(question, **inputs)
        seconds = process(python, HERE / "peers" / f"{name}_peer.py", question, answer)
        with np.load(answer) as arrays:
            return {**arrays, "process": np.array(seconds)}


def agreement(ours: Any, theirs: Any, tolerance: float | None = None) -> float:
    """The largest difference, relative to the largest value. Too large a one is an error."""
    ours = np.asarray(ours)
    difference = float(np.abs(ours - theirs).max() / np.abs(theirs).max())
    if not difference <= (tolerance or (1e-4 if ours.dtype == np.float32 else 1e-10)):
        raise AssertionError(f"The answers differ by {difference:.2g}.")
    return difference
