"""Run the benchmarks on JAX's default device, print a Markdown table, and save JSON and a plot."""

import dataclasses

from benchmarks import (
    aggregators,
    ambiguity,
    bandwidth,
    buses,
    data,
    first_calls,
    kernels,
    picture,
    scale,
)
from benchmarks.harness import SKIPPED, Row, command, machine, noting_absence
from irlnx.io.files import write_json

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        kernels.soft_likelihood,
        kernels.naive_q,
        kernels.gradient,
        kernels.vmapped,
        kernels.skewed,
        kernels.dense,
        scale.horizons,
        scale.depths,
        scale.million,
        scale.endless,
        scale.second_run,
        first_calls.first_calls,
        first_calls.many_worlds,
        buses.bus_fit,
        ambiguity.shaping,
        ambiguity.sweep,
        aggregators.statistics,
        aggregators.exact_max,
        data.subjects,
        data.large_data,
        data.wide_file,
        bandwidth.bandwidth,
    )
}
HEADER = "work | against | dtype | irlnx | other | ratio | target | compile | difference"


def amount(value: float, unit: str) -> str:
    """Such as `4.2 ms`."""
    return f"{value * 1e3:.3g} ms" if unit == "s" and value < 0.9995 else f"{value:.3g} {unit}"


def line(row: Row) -> str:
    """One row of the table."""
    target = f"{'at least' if row.faster else 'at most'} {row.target}" if row.target else ""
    cells = [
        row.work,
        row.against,
        row.dtype,
        amount(row.seconds, row.unit),
        amount(row.reference, row.unit),
        f"{row.ratio:.3g}x",
        target + ": **missed**" * (row.met is False),
        f"{row.compile_seconds:.1f} s" if row.compile_seconds else "",
        "" if row.difference is None else f"{row.difference:.0e}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    names, out = command("benchmarks", __doc__, BENCHMARKS)
    print(f"{machine()}\n\n| {HEADER} |\n{'|---' * 9}|")
    rows = []
    for name in names:
        with noting_absence():
            for row in BENCHMARKS[name]():
                print(line(row), flush=True)
                rows.append(row)
    records = [dataclasses.asdict(row) | {"ratio": row.ratio, "met": row.met} for row in rows]
    content = {"format_version": 1, "machine": machine(), "rows": records, "skipped": SKIPPED}
    write_json(out / "benchmarks.json", content)
    picture.draw(rows, f"irlnx on {machine()['device']}", out / "benchmarks.png")


if __name__ == "__main__":
    main()
