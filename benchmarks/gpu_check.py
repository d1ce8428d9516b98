"""Check irlnx on JAX's default device in under ten minutes, offline: `make gpu-check`.

It tests the kernels, a fit of each kind of agent and a pooled fit, and then times ever wider
batches and larger worlds. On a CPU the sizes are small. The exit status is 1 if anything fails, or
has no time.
"""

import faulthandler
import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax

from benchmarks import bandwidth, correctness
from benchmarks.harness import command, device_peak
from benchmarks.report import Report, Row, skip

_LAST_START, _LIMIT = 480, 590
"""Seconds after which nothing new is begun, and after which the process is ended."""


class Sizes(NamedTuple):
    """The subjects of the pooled fit, rewards in a world of 1,024 states, and sides of grids."""

    subjects: int
    rewards: tuple[int, ...]
    sides: tuple[int, ...]


_ACCELERATOR = Sizes(4096, (1, 64, 1024, 16_384), (316, 1000, 3163))
_CPU = Sizes(300, (1, 16), (100,))

Check = Callable[[], Iterable[Row]]


def checks(sizes: Sizes) -> dict[str, Check]:
    """Each check by name, with the slowest last."""

    def traffic(kernel: str, world: str, side: int, count: int) -> Check:
        return lambda: [bandwidth.traffic(kernel, world, side, count)]

    found: dict[str, Check] = {
        x: functools.partial(correctness.kernel, x) for x in correctness.CASES
    }
    for name in correctness.AGENTS:
        found[f"fit_{name}"] = functools.partial(correctness.agent_fit, name)
    found["pooled_fit"] = functools.partial(correctness.pooled_fit, sizes.subjects)
    for count in sizes.rewards:
        found[f"q_{count}"] = traffic("naive Q, max", "grid", 32, count)
        found[f"gradient_{count}"] = traffic("quasi-hyperbolic gradient", "maze", 32, count)
    for side in sizes.sides:
        found[f"side_{side}"] = traffic("naive Q, max", "grid", side, 1)
    return found


def main() -> None:
    began, failed = time.monotonic(), False
    faulthandler.dump_traceback_later(_LIMIT, exit=True)
    known = checks(_CPU if jax.default_backend() == "cpu" else _ACCELERATOR)
    names, out = command("benchmarks.gpu_check", __doc__, known)
    report = Report(out / "gpu_check.json")
    for name in names:
        if time.monotonic() - began > _LAST_START:
            skip(f"no time for {name}: run `python -m benchmarks.gpu_check {name}`")
            failed = True
            continue
        try:
            for row in known[name]():
                report.add(row)
        except Exception as error:  # A device is seldom to be had, so the other checks go on.
            traceback.print_exc()
            skip(f"{name} failed: {error!r}")
            failed = True
    report.add(Row("peak memory", "", "", device_peak(), None, None, unit="GB"))
    sys.exit(failed)


if __name__ == "__main__":
    main()
