"""Fits in worlds known only by samples: how right they are, and what they cost.

Each benchmark prints a table, and saves its rows as CSV.
"""

import itertools
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import irlnx
from benchmarks import control, drift, lattice
from benchmarks.harness import command, noting_absence, peak, report_peak
from irlnx import Agent, SampledWorld, discounts, rewards
from irlnx.agent import STANCES
from irlnx.io.files import write_csv

Rows = Iterator[dict[str, Any]]

MODEL = rewards.Linear(lattice.features, lattice.NAMES)


def _agent(stance: str, k: float, backup: str = "max") -> Agent:
    return Agent(discounts.Hyperbolic(k), stance, backup=backup)


def _world(stance: str, seed: int, irrelevant: int = 0, backup: str = "max") -> SampledWorld:
    demos = lattice.simulated(_agent(stance, 1.0, backup), seed)
    episodes = lattice.trajectories(demos, seed, irrelevant)
    return SampledWorld.from_trajectories(episodes, horizon=lattice.HORIZON)


def _recovered(seeds: int, irrelevant: int) -> Rows:
    for seed, stance in ((seed, stance) for seed in range(seeds) for stance in STANCES):
        world = _world(stance, seed, irrelevant)
        for search in (False, True):  # The default search takes long, so a climb comes first.
            guess = _agent(stance, 0.3)
            found = irlnx.fit(world, world.demos, MODEL, guess, learn=["k"], search=search)
            if np.isfinite(found.stderr["k"]):
                break
        low, high = found.intervals("wald", names="k").iloc[0, 1:3] if found.converged else (0, 0)
        row = {"k": found.params["k"], "stderr": found.stderr["k"], "covered": low <= 1 <= high}
        yield {"case": stance, "seed": seed, "converged": found.converged, "search": search} | row


def hidden_lattice(_: Path) -> Rows:
    """k = 1 from 200,000 decisions, and whether its 95% interval covers that."""
    return _recovered(100, 0)


def irrelevant_coordinates(_: Path) -> Rows:
    """The same with 20 more coordinates."""
    return _recovered(5, 20)


def drifting(_: Path) -> Rows:
    """How often default 95% intervals cover in continuous worlds, and how often there is none."""
    for case, design in drift.DESIGNS.items():
        for seed in range(1000, 1030):
            found, truth = drift.study(seed, design)
            ends, row = found.intervals(), {"case": case, "seed": seed}
            row |= {name: ends["low"][name] <= x <= ends["high"][name] for name, x in truth.items()}
            yield row | {"no interval": ends["low"].isna().mean()}


def stances(_: Path) -> Rows:
    """Whether the true stance has the least BIC. Under max, two of the three nearly agree."""
    options = {"folds": None, "search": False, "covariance": None}
    for backup, seed, stance in itertools.product(("boltzmann", "max"), range(10), STANCES):
        world = _world(stance, seed, backup=backup)
        agents = {x: _agent(x, 0.3, backup) for x in STANCES}
        ranked = irlnx.compare(world, world.demos, MODEL, agents, learn=["k"], **options)
        heights = ranked.table["log_likelihood"]
        lead = heights[stance] - heights.drop(stance).max()
        case = f"{stance}, {backup}"
        yield {"case": case, "seed": seed, "first": ranked.best == stance, "lead": lead}


def buses(_: Path) -> Rows:
    """Rust's Table IX from raw mileage. His states are 5,000 miles each."""

    def costs(obs: np.ndarray) -> np.ndarray:
        return -np.stack([np.ones(len(obs)), 0.001 * obs[:, 0] / 5000], 1)[:, None] * [
            [0, 1],
            [1, 0],
        ]

    for case, groups in {"group 4": [4], "groups 1-4": [1, 2, 3, 4]}.items():
        table = irlnx.datasets.rust_bus(groups).table.query("month > 0")
        world = SampledWorld.from_table(table, "mileage", "bus", "replace", terminal=False)
        agent = Agent(discounts.Exponential(0.9999), backup="soft")
        model = rewards.Linear(costs, ["RC", "theta11"])
        found = irlnx.fit(world, world.demos, model, agent)
        errors = {f"se({name})": x for name, x in found.stderr.items()}
        yield {"case": case, "log_likelihood": found.log_likelihood} | found.params | errors


def scale(_: Path) -> Rows:
    """A whole process that builds a world of 8 coordinates and fits it, with standard errors."""
    for transitions in (250_000, 500_000, 1_000_000):
        gigabytes, seconds = peak("benchmarks.samples", "--fit", transitions)
        yield {"case": f"{transitions:,}", "GB": gigabytes, "seconds": seconds}


def _fit_at_scale(transitions: int) -> None:
    rng, pushes = np.random.default_rng(0), 0.3 * np.vstack([np.eye(2, 8), -np.eye(2, 8)])
    obs, acts = [rng.normal(size=(transitions // 100, 8))], []
    for _ in range(100):
        acts.append((rng.gumbel(size=(len(obs[0]), 4)) - 3 * obs[-1] @ pushes.T).argmax(1))
        obs.append(0.9 * obs[-1] + pushes[acts[-1]] + 0.3 * rng.normal(size=obs[0].shape))
    pairs = zip(np.stack(obs, 1), np.stack(acts, 1), strict=True)
    world = SampledWorld.from_trajectories(
        {"obs": x, "acts": a, "terminal": False} for x, a in pairs
    )
    agent = Agent(discounts.Hyperbolic(1.0).truncated(12), "naive", backup="soft")
    model = rewards.Linear(lambda obs: np.hstack([obs[:, :2], obs[:, :2] ** 2]))
    found = irlnx.fit(world, world.demos, model, agent)
    assert found.converged and found.summary()
    report_peak()


BENCHMARKS = {
    f.__name__: f
    for f in (
        hidden_lattice,
        irrelevant_coordinates,
        stances,
        drifting,
        buses,
        control.control,
        scale,
    )
}


def main() -> None:
    names, out = command("benchmarks.samples", __doc__, BENCHMARKS)
    out.mkdir(parents=True, exist_ok=True)
    for name in names:
        began, rows = time.perf_counter(), []
        with noting_absence():
            for row in BENCHMARKS[name](out):
                rows.append(row)
                write_csv(out / f"samples_{name}.csv", pd.DataFrame(rows))
            cases = (
                pd.DataFrame(rows).drop(columns="seed", errors="ignore").groupby("case", sort=False)
            )
            table = cases.agg(["mean", "std"]).dropna(axis=1, how="all").round(3).to_string()
            print(f"{name}, {time.perf_counter() - began:.0f} s\n{table}\n", flush=True)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore", category=irlnx.ConvergenceWarning):
        _fit_at_scale(int(sys.argv[2])) if sys.argv[1:2] == ["--fit"] else main()
