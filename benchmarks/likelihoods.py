"""Each kind of agent's likelihood and gradient in each world, beside the released version."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.harness import agreement
from benchmarks.release import RELEASE, job, medians, sources
from benchmarks.report import Row


class Case(NamedTuple):
    """An agent, as `jobs.likelihood` names it, and the speed-up that it should reach."""

    agent: str
    backup: str
    target: float | None
    dtype: str = "float32"


_ONE_REWARD = [
    Case("exponential", "soft", 2),
    Case("exponential", "soft", None, "float64"),
    Case("sophisticated quasi-hyperbolic", "soft", 4),
    Case("sophisticated hyperbolic", "soft", 5),
    Case("naive hyperbolic", "soft", 3.5),
    Case("naive hyperbolic", "max", 3.5),
    Case("variance", "max", 4),
    Case("variance", "boltzmann", 4),
    Case("Sharpe", "max", 4),
    Case("Sharpe", "boltzmann", 4),
]

_BATCHED = [
    Case("sophisticated quasi-hyperbolic", "soft", 6),
    Case("sophisticated hyperbolic", "soft", 6),
]


def likelihoods() -> Iterator[Row]:
    """One reward in 4,096 states, with a horizon of 100."""
    return _rows(_ONE_REWARD, 1)


def batched_likelihoods() -> Iterator[Row]:
    """16 rewards at once, in the same worlds."""
    return _rows(_BATCHED, 16)


def no_horizon() -> Iterator[Row]:
    """A soft exponential agent in worlds that never end, in float64."""
    with sources() as versions:
        for world, side in (("grid", 16), ("roads", 64)):
            for gamma in (0.9, 0.999):
                ours, theirs = medians(job("no_horizon", world, str(side), str(gamma)), versions)
                yield Row(
                    f"likelihood and gradient, {side**2:,} states, {world}, gamma {gamma}",
                    RELEASE,
                    "float64",
                    ours["warm"],
                    theirs.get("warm"),
                    None,
                    compile_seconds=ours["compile"],
                    difference=agreement(ours["value"], theirs.get("value"), 1e-8),
                )


def _rows(cases: Sequence[Case], rewards: int) -> Iterator[Row]:
    """The time and the process's peak memory. The two versions must give the same likelihood."""
    with sources() as versions:
        for agent, backup, target, dtype in cases:
            for world in ("maze", "roads"):
                run = job("likelihood", world, agent, backup, dtype, str(rewards))
                ours, theirs = medians(run, versions)
                work = f"{agent} likelihood and gradient, {backup}, {rewards} x {world}"
                yield Row(
                    work,
                    RELEASE,
                    dtype,
                    ours["warm"],
                    theirs.get("warm"),
                    target,
                    compile_seconds=ours["compile"],
                    difference=agreement(ours["value"], theirs.get("value"), 1e-4),
                )
                peaks = ours["peak"], theirs.get("peak")
                yield Row(f"memory of the {work}", RELEASE, dtype, *peaks, 1, False, unit="GB")
