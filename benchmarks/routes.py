"""Route choice in Borlänge, to all 466 destinations and with errors, against plain SciPy."""

import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import irlnx
from benchmarks.harness import AbsentError, agreement, peak, process, report_peak
from benchmarks.report import Row


def fit(folder: Path) -> irlnx.FitResult:
    """The recursive logit, from the two files and from default starts."""
    mdp = irlnx.MDP.from_table(folder / "turns.csv", dead_ends=True)
    trips = folder / "trips.csv"
    demos = irlnx.Demonstrations.from_table(trips, mdp, episode="trip", goal="destination")
    driver = irlnx.Agent(irlnx.discounts.Exponential(1.0), backup="soft")
    return irlnx.fit(mdp, demos, irlnx.rewards.Linear.from_table(folder / "turns.csv", mdp), driver)


def route_choice() -> Iterator[Row]:
    """Whole processes in turns, five of each, with no compilation cache."""
    folder = Path(os.environ.get("IRLNX_DATA", ""), "routes")
    if not (folder / "trips.csv").is_file():
        raise AbsentError("route choice needs routes/trips.csv and turns.csv in IRLNX_DATA")
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.npz")
        for _ in range(5):
            ours.append(peak("benchmarks.routes", folder))
            theirs.append(process(sys.executable, "-m", "benchmarks.splu", folder, answer))
        with np.load(answer) as arrays:
            difference = agreement(
                fit(folder).table[["estimate", "stderr"]].T, arrays["table"], 1e-4
            )
    gigabytes, seconds = map(statistics.median, zip(*ours, strict=True))
    work = "route choice, whole process"
    yield Row(
        work, "SciPy", "float64", seconds, statistics.median(theirs), 1, difference=difference
    )
    yield Row(work, "2 GB", "float64", gigabytes, 2, 1, False, unit="GB")


if __name__ == "__main__":
    fit(Path(sys.argv[1]))
    report_peak()
