"""How often a comparison of models finds the true stance.

Run `python -m benchmarks.accuracy`. It prints a Markdown table, and saves it as JSON.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import irlnx
from benchmarks.harness import command
from irlnx import Agent, discounts
from irlnx.io.files import write_json

TELLING = irlnx.envs.random_acyclic(27)
"""Of the seeds 0 to 99, the world in which either stance is worst at imitating the other."""

SETS = 100
GUESS = discounts.Hyperbolic(0.3)


def stances(sets: int) -> Iterator[dict[str, Any]]:
    """The share of seeds in which the true stance ranks first."""
    rivals = {stance: Agent(GUESS, stance) for stance in ("naive", "sophisticated")}
    model = irlnx.rewards.Linear(TELLING.features)
    for stance in rivals:
        agent, wins = Agent(discounts.Hyperbolic(1.0), stance), []
        for seed in range(sets):
            demos = irlnx.simulate(seed, TELLING.mdp, TELLING.reward, agent, 10_000)
            found = irlnx.compare(TELLING.mdp, demos, model, rivals, learn="k")
            wins.append([found.best == stance, found.table["bic"].idxmin() == stance])
        yield {"truth": stance, **dict(zip(("held_out", "bic"), np.mean(wins, 0), strict=True))}


def main() -> None:
    studies = {"stances": stances}
    names, out = command("benchmarks.accuracy", __doc__, studies)
    for name in names:
        rows: list[dict[str, Any]] = []
        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            for row in studies[name](SETS):
                if not rows:
                    print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
                print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
                rows.append(row)
        write_json(out / f"{name}.json", {"format_version": 1, "rows": rows})


if __name__ == "__main__":
    main()
