"""The benchmarks as one picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import Row
from irlnx.plots.style import FITTED, TRUE, canvas


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    """A panel for speed-ups, one for costs, and one for traffic. A tick marks each target."""
    rows = [row for row in rows if row.ratio is not None]
    panels = {
        "times faster": [row for row in rows if row.faster],
        "times the cost": [row for row in rows if not row.faster and row.unit != "GB/s"],
        "share of the memory's bandwidth": [row for row in rows if row.unit == "GB/s"],
    }
    if not (panels := {label: some for label, some in panels.items() if some}):
        return
    heights = [len(some) + 3 for some in panels.values()]
    figure = Figure(figsize=(12, 0.22 * sum(heights) + 0.5), layout="constrained")
    figure.suptitle(title)
    axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for ax, (label, some) in zip(axes, panels.items(), strict=True):
        at = range(len(some))
        colours = [TRUE if row.met is False else FITTED for row in some]
        canvas(ax, xlabel=label, xscale="log").barh(at, [row.ratio for row in some], color=colours)
        ax.plot([row.target or 1 for row in some], at, "|", color="black")
        ax.set_yticks(at, [f"{row.work} ({row.dtype}) / {row.against}" for row in some], size=8)
        ax.invert_yaxis()
    figure.savefig(path, dpi=110)
