"""The rows that benchmarks give, printed as a Markdown table and saved as each one ends."""

import dataclasses
import platform
import sys
from pathlib import Path
from typing import Any

import jax

from irlnx.io.files import write_json
from irlnx.kernels.native import library

SKIPPED: list[str] = []
"""What could not be measured, and why."""

_HEADER = "work | against | dtype | irlnx | other | ratio | target | compile | memory | difference"


def skip(reason: str) -> None:
    """Note that something was left out."""
    if reason not in SKIPPED:
        SKIPPED.append(reason)
        print(f"Skipped: {reason}", file=sys.stderr)


@dataclasses.dataclass
class Row:
    """One ratio: `reference` / `seconds` if `faster`, and else `seconds` / `reference`.

    With no `reference`, as when a peer is absent, it is irlnx's figure alone.
    """

    work: str
    against: str
    dtype: str
    seconds: float
    reference: float | None
    target: float | None
    faster: bool = True
    compile_seconds: float = 0.0
    difference: float | None = None
    unit: str = "s"
    device_gb: float | None = None

    @property
    def ratio(self) -> float | None:
        if self.reference is None:
            return None
        return self.reference / self.seconds if self.faster else self.seconds / self.reference

    @property
    def met(self) -> bool | None:
        if self.target is None or self.ratio is None:
            return None
        return bool(self.ratio >= self.target if self.faster else self.ratio <= self.target)

    def __str__(self) -> str:
        target = f"{'at least' if self.faster else 'at most'} {self.target}" if self.target else ""
        cells = [
            self.work,
            self.against,
            self.dtype,
            _amount(self.seconds, self.unit),
            _amount(self.reference, self.unit),
            "" if self.ratio is None else f"{self.ratio:.3g}x",
            target + ": **missed**" * (self.met is False),
            f"{self.compile_seconds:.1f} s" if self.compile_seconds else "",
            _amount(self.device_gb, "GB"),
            "" if self.difference is None else f"{self.difference:.0e}",
        ]
        return f"| {' | '.join(cells)} |"


def _amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    return f"{value * 1e3:.3g} ms" if unit == "s" and value < 0.9995 else f"{value:.3g} {unit}"


def machine() -> dict[str, Any]:
    """What the figures were measured on."""
    versions = {"jax": jax.__version__, "python": platform.python_version()}
    hardware = {"device": jax.devices()[0].device_kind, "cores": library.cores()}
    return hardware | {"kernels": library.kernels().name} | versions


class Report:
    """A table on the standard output, and the same rows in a JSON file."""

    def __init__(self, path: Path) -> None:
        self.path, self.rows = path, list[Row]()
        print(f"{machine()}\n\n| {_HEADER} |\n{'|---' * len(_HEADER.split('|'))}|", flush=True)

    def add(self, row: Row) -> None:
        """Print a row and save it, so that a run that is cut short keeps what it has."""
        print(row, flush=True)
        self.rows.append(row)
        self.save()

    def save(self) -> None:
        """Write the file."""
        rows = [dataclasses.asdict(x) | {"ratio": x.ratio, "met": x.met} for x in self.rows]
        content = {"format_version": 1, "machine": machine(), "rows": rows, "skipped": SKIPPED}
        write_json(self.path, content)
