"""Rust's group 4, fitted with standard errors from the Hessian, against econirl's NFXP."""

import functools
import statistics
import sys
from collections.abc import Iterator

import irlnx
from benchmarks.harness import AbsentError, Timed, agreement, compare, measure, peer, process
from benchmarks.report import Row
from benchmarks.worlds import for_peer


def fit(bus: irlnx.datasets.Dataset) -> irlnx.FitResult:
    """Rust's model."""
    agent = irlnx.Agent(irlnx.discounts.Exponential(0.9999), backup="soft")
    return irlnx.fit(bus.mdp, bus.demos, irlnx.rewards.Linear(bus.features, bus.names), agent)


def bus_fit() -> Iterator[Row]:
    """A whole process imports, loads the data and fits once, with no compilation cache."""
    try:
        bus = irlnx.datasets.rust_bus(4)
    except irlnx.InputError as error:
        raise AbsentError(str(error)) from None
    rows = bus.table[bus.table["month"] > 0]
    inputs = for_peer(bus.mdp) | {
        name: rows[name].to_numpy() for name in ("bus", "state", "replace")
    }
    colds = [peer("econirl", **inputs, features=bus.features, fits=1) for _ in range(3)]
    warm = peer("econirl", **inputs, features=bus.features, fits=2)
    (ours,) = measure(functools.partial(fit, bus))
    # econirl's estimates are up to 1e-3 from Rust's, and its standard errors up to 2% from exact.
    estimates, errors = warm.get("table", (None, None))
    agreement(ours.answer.table["stderr"], errors, 3e-2)
    difference = agreement(ours.answer.table["estimate"], estimates, 1e-3)
    shared = {"dtype": "float64", "difference": difference}
    yield compare("bus fit, warm", "econirl", ours, Timed(None, warm.get("seconds")), 100, **shared)
    whole = statistics.median(process(sys.executable, "-m", "benchmarks.buses") for _ in range(3))
    theirs = statistics.median(cold["process"] for cold in colds) if warm else None
    yield compare(
        "bus fit, whole process", "econirl", Timed(None, whole), Timed(None, theirs), 8, **shared
    )


if __name__ == "__main__":
    fit(irlnx.datasets.rust_bus(4))
