"""Each kind of agent's likelihood and gradient in each world, beside the released version."""

from collections.abc import Iterator

from benchmarks.harness import agreement
from benchmarks.release import RELEASE, job, medians, sources
from benchmarks.report import Row
from benchmarks.worlds import WORLDS

_CASES = [
    ("exponential", "soft", "float32", None),
    ("exponential", "soft", "float64", 1.7),
    ("sophisticated quasi-hyperbolic", "soft", "float32", 3),
    ("sophisticated quasi-hyperbolic", "boltzmann", "float32", 3),
    ("sophisticated hyperbolic", "soft", "float32", 3),
    ("naive hyperbolic", "soft", "float32", 2),
    ("naive hyperbolic", "max", "float32", 2),
    ("variance", "max", "float32", 2),
    ("variance", "boltzmann", "float32", 2),
    ("Sharpe", "max", "float32", 2),
    ("Sharpe", "boltzmann", "float32", 2),
]
"""The agent, its backup, the dtype, and the speed-up that it should reach."""


def likelihoods() -> Iterator[Row]:
    """4,096 states and a horizon of 100. The two versions must give the same likelihood."""
    with sources() as versions:
        for agent, backup, dtype, target in _CASES:
            for world in WORLDS:
                ours, theirs = medians(job("likelihood", world, agent, backup, dtype), versions)
                yield Row(
                    f"{agent} likelihood and gradient, {backup}, {world}",
                    RELEASE,
                    dtype,
                    ours["warm"],
                    theirs.get("warm"),
                    target,
                    compile_seconds=ours["compile"],
                    difference=agreement(ours["value"], theirs.get("value"), 1e-4),
                )
