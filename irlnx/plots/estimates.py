"""Estimates with their intervals, and how they differ between subjects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from irlnx.errors import check_choice
from irlnx.fitting import FitBatch, FitResult, PopulationResult
from irlnx.fitting.results.display import labelled, reported
from irlnx.plots.style import FITTED, TRUE, canvas, check_result, literal

_MOST_ROWS = 30

_GAP = 0.9
"""The room, in rows, for an axis between two panels."""


def weights(
    result: FitResult | PopulationResult,
    truth: Mapping[str, float] | None = None,
    *,
    intervals: pd.DataFrame | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each estimate with its interval, beside any true value.

    Estimates share an axis only if they have one unit, as the entries of a table or the classes'
    values of one parameter do. Those axes are the `child_axes` of the one returned.

    Args:
        result: A fit.
        truth: True values by name.
        intervals: By default the result's own, if it has standard errors.
        ax: The axes to draw on; by default new ones.
    """
    check_result(result, FitResult, PopulationResult)
    table = (shown if len(shown := reported(result)) else result.table)[-_MOST_ROWS:]
    if intervals is None and result.covariance is not None:
        names = {"names": table.index} if isinstance(result, FitResult) and len(shown) else {}
        intervals = result.intervals(**names)
    ends = pd.DataFrame(np.nan, table.index, ["low", "high"]) if intervals is None else intervals
    table = table.join(ends[["low", "high"]].replace([-np.inf, np.inf], np.nan))
    table["truth"] = [(truth or {}).get(name, np.nan) for name in table.index]
    panels = _panels(table)
    height = len(table) + _GAP * len(panels)
    title = "Estimates" + ", with 95% intervals" * (intervals is not None)
    ax = canvas(ax, size=(5.5, height_for(table)), title=title)
    ax.set_axis_off()
    top = height
    for rows in panels:
        top -= len(rows)
        _panel(ax.inset_axes((0, top / height, 1, len(rows) / height)), rows)
        top -= _GAP
    if table["truth"].notna().any():
        ax.plot([], [], "o", color=FITTED, label="fit")
        ax.plot([], [], "x", color=TRUE, label="truth")
        ax.legend(frameon=False, ncols=2, loc="upper right", bbox_to_anchor=(1, 0))
    return ax


def height_for(table: pd.DataFrame) -> float:
    """The inches that `weights` needs for a fit's table."""
    shown = table[-_MOST_ROWS:]
    return 1 + 0.27 * (len(shown) + _GAP * len(_panels(shown)))


def _panels(table: pd.DataFrame) -> list[pd.DataFrame]:
    """The rows that have one unit: those whose names differ only between square brackets."""
    stems = table.index.str.replace(r"\[.*?\]", "", regex=True)
    stems = stems.where(~stems.str.startswith("network/"), "network")
    return [rows for _, rows in table.groupby(stems, sort=False)]


def _panel(ax: Axes, rows: pd.DataFrame) -> None:
    at = np.arange(len(rows))
    ax.plot(rows[["low", "high"]].T, [at, at], "|-", color=FITTED)
    ax.plot(rows["estimate"].where(rows["estimate"].abs() < 1e100), at, "o", color=FITTED)
    ax.plot(rows["truth"], at, "x", color=TRUE, zorder=3)
    ax.margins(x=0.25)
    if (rows["status"] == "at bound").all() and rows[["low", "high"]].isna().all(axis=None):
        ax.update_datalim([(0, 0), (1, 0)])  # Or the axis would magnify a rounding error.
    left, right = ax.get_xlim()
    if min(abs(left), abs(right)) < 3 * (right - left):  # Zero is shown, unless it dwarfs the rest.
        ax.axvline(0, color="0.8", linewidth=1, zorder=0)
    flags = [f" ({status})" * (status not in ("ok", "unchecked")) for status in rows["status"]]
    ax.set_yticks(at, literal(rows.index.map(labelled) + flags))
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.tick_params("y", length=0)
    ax.tick_params("x", labelsize="small", pad=1)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    ax.xaxis.set_major_formatter("{x:.6g}")


def subjects(result: PopulationResult | FitBatch, name: str, *, ax: Axes | None = None) -> Axes:
    """Each subject's estimate of one parameter, in rising order, give or take its error.

    Args:
        result: A population's fit, whose estimates are shrunken; or separate fits, of which those
            with no standard error are left out and counted.
        name: The parameter.
        ax: The axes to draw on; by default new ones.
    """
    check_result(result, PopulationResult, FitBatch)
    shrunken = isinstance(result, PopulationResult)
    table: Any = result.subjects if isinstance(result, PopulationResult) else result.table
    error = "sd({})" if shrunken else "se({})"
    check_choice("parameter", name, [x for x in table if error.format(x) in table])
    shown = table[np.isfinite(table[error.format(name)])].sort_values(name)
    value, spread = shown[name].to_numpy(), shown[error.format(name)].to_numpy()
    left_out = f" ({len(table) - len(shown):,} with no standard error left out)" * (
        len(shown) < len(table)
    )
    kind = "Shrunken estimates, with one SD" if shrunken else "Separate fits, with one SE"
    ax = canvas(
        ax, xlabel=f"subjects in order{left_out}", ylabel=literal([labelled(name)])[0], title=kind
    )
    ends = value + np.outer([-1, 1], spread)
    if len(shown) and value.min() > 0 and value.max() > 20 * value.min():
        ax.set_yscale("log")
        ax.set_ylim(value.min() / 3, value.max() * 3)
        ends = value * np.exp(np.outer([-1, 1], np.minimum(spread / value, 30)))
    groups = shown["class"].to_numpy() if "class" in shown else np.full(len(shown), "")
    rank, many = np.arange(1, len(shown) + 1), len(shown) > 100
    labels = list(result.shares.index) if isinstance(result, PopulationResult) else [""]
    handles = []
    for i, label in enumerate(labels):
        at = groups == label
        ax.vlines(rank[at], *ends[:, at], color=f"C{i}", alpha=0.15 if many else 0.5)
        handles += ax.plot(rank[at], value[at], "o", color=f"C{i}", markersize=2 if many else 4)
    if len(labels) > 1:
        ax.legend(handles, literal(labels), title="likeliest class", frameon=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
