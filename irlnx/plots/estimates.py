"""Plots of estimates with their intervals, and of how they differ between subjects."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from irlnx.errors import InputError, check_choice
from irlnx.likelihood.options import by_name
from irlnx.plots.style import FITTED, TRUE, canvas, check_result, literal
from irlnx.results.batch import FitBatch
from irlnx.results.display import labelled
from irlnx.results.result import FitResult

_MOST_ROWS = 30
"""The most estimates that `weights` draws. It takes the last ones in the table."""


_GAP = 0.9
"""The room, in rows, for an axis between two panels."""

_MOST_NAMED = 30
"""The most subjects whose labels fit along an axis."""


def weights(
    result: FitResult,
    truth: Mapping[str, float] | None = None,
    *,
    intervals: pd.DataFrame | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each of a fit's estimates with its interval, beside any true value, and return the axes.

    Estimates share a panel only if they have one unit, as the entries of a table or the classes'
    values of one parameter do. The panels are the `child_axes` of the axes that are returned.

    Args:
        result: A fit.
        truth: True values by name.
        intervals: A table with the columns `low` and `high`, by name. By default it is the result's
            own intervals, if it has standard errors.
        ax: The axes to draw on; by default new ones.

    >>> ax = weights(result, truth=task.weights)
    """
    check_result(result, FitResult)
    shown = result._finding.shown
    every = shown if len(shown) else result.table
    table = every[-_MOST_ROWS:]
    if intervals is None and result.covariance is not None:
        intervals = result.intervals(names=table.index if len(shown) else None)
    ends = pd.DataFrame(np.nan, table.index, ["low", "high"]) if intervals is None else intervals
    table = table[["estimate", "status"]].join(ends[["low", "high"]])
    truth = by_name("truth", truth)
    table["truth"] = [truth.get(name, np.nan) for name in table.index]
    panels = _panels(table)
    height = len(table) + _GAP * len(panels)
    title = "Estimates" if intervals is None or intervals.empty else "Estimates, with 95% intervals"
    if len(every) > len(table):
        title += f": the last {len(table)} of {len(every):,}"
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
    """Return the height in inches of the figure in which `weights` draws a table of estimates."""
    shown = table[-_MOST_ROWS:]
    return 1 + 0.27 * (len(shown) + _GAP * len(_panels(shown)))


def _panels(table: pd.DataFrame) -> list[pd.DataFrame]:
    """Split a table of estimates into groups of rows that have one unit, and so can share an axis.

    Names that differ only between square brackets form a group, as do all of a network's weights.
    """
    stems = table.index.str.replace(r"\[.*?\]", "", regex=True)
    stems = stems.where(~stems.str.startswith("network/"), "network")
    return [rows for _, rows in table.groupby(stems, sort=False)]


def _panel(ax: Axes, rows: pd.DataFrame) -> None:
    """Draw each of `rows` on its own line of `ax`: a dot, its interval, and a cross at the truth.

    `rows` has the columns `estimate`, `status`, `low`, `high` and `truth`. An infinite end is drawn
    as an arrow at the edge, and a status that needs attention is added to the row's label.
    """
    at = np.arange(len(rows))
    ends = rows[["low", "high"]].to_numpy(float).T
    ax.plot(np.where(np.isinf(ends), np.nan, ends), [at, at], "|-", color=FITTED)
    ax.plot(rows["estimate"].where(rows["estimate"].abs() < 1e100), at, "o", color=FITTED)
    ax.plot(rows["truth"], at, "x", color=TRUE, zorder=3)
    ax.margins(x=0.25)
    if (rows["status"] == "at bound").all() and rows[["low", "high"]].isna().all(axis=None):
        ax.update_datalim([(0, 0), (1, 0)])  # Or the axis would magnify a rounding error.
    left, right = ax.get_xlim()
    if min(abs(left), abs(right)) < 3 * (right - left):  # Zero is shown, unless it dwarfs the rest.
        ax.axvline(0, color="0.8", linewidth=1, zorder=0)
    edges = np.array(ax.get_xlim())
    for row in np.flatnonzero(np.isinf(ends).any(0)):
        ax.plot(np.clip(ends[:, row], *edges), [row, row], "-", color=FITTED, scalex=False)
        for edge, arrow, endless in zip(edges, "<>", np.isinf(ends[:, row]), strict=True):
            if endless:
                ax.plot(edge, row, arrow, color=FITTED, clip_on=False, scalex=False)
    ax.set_xlim(*edges)
    flags = ["" if status in ("ok", "unchecked") else f" ({status})" for status in rows["status"]]
    ax.set_yticks(at, literal(rows.index.map(labelled) + flags))
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.tick_params("y", length=0)
    ax.tick_params("x", labelsize="small", pad=1)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    ax.xaxis.set_major_formatter("{x:.6g}")


def subjects(result: FitResult | FitBatch, name: str, *, ax: Axes | None = None) -> Axes:
    """Plot each subject's estimate of one parameter with its uncertainty, and return the axes.

    The subjects are sorted by their estimates.

    Args:
        result: A population's fit or posterior, whose estimates are shrunken; or separate fits,
            which have their 95% intervals. An estimate that the data do not pin down has its
            interval alone.
        name: The parameter.
        ax: The axes to draw on; by default new ones.

    >>> ax = subjects(irlnx.fit_many(task.mdp, demos, model, agent), "w0")
    """
    check_result(result, FitResult, FitBatch)
    if isinstance(result, FitResult):
        shown, title = _shrunken(result, name), "Shrunken estimates, with one SD"
    else:
        shown, title = _separate(result, name), "Separate fits, with 95% intervals"
    ax = canvas(ax, xlabel="subjects in order", ylabel=literal([labelled(name)])[0], title=title)
    value, ends = shown["estimate"].to_numpy(), shown[["low", "high"]].to_numpy().T
    known, finite = value[np.isfinite(value)], ends[np.isfinite(ends)]
    # An interval that reaches zero runs off the foot of a log scale, but a negative end has none.
    nonnegative = finite.min(initial=0) >= 0
    if known.size and nonnegative and _spans_decades(np.append(known, finite[finite > 0])):
        ax.set_yscale("log")
        ax.set_ylim(known.min() / 5, known.max() * 10)
    elif finite.size and np.ptp(finite):
        # A few very wide intervals must not flatten the rest.
        low, high = np.quantile(finite, [0.02, 0.98], method="nearest")
        low, high = known.min(initial=low), known.max(initial=high)
        # Intervals that reach less than that range again beyond it are shown whole.
        low, high = max(finite.min(), 2 * low - high), min(finite.max(), 2 * high - low)
        low, high = known.min(initial=low), known.max(initial=high)
        ax.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
    ends = np.clip(ends, *ax.get_ylim())
    groups = shown["class"].to_numpy() if "class" in shown else np.full(len(shown), "")
    rank, many = np.arange(1, len(shown) + 1), len(shown) > 100
    labels = list(result.shares.index) if isinstance(result, FitResult) else [""]
    handles = []
    for i, label in enumerate(labels):
        at = groups == label
        ax.vlines(rank[at], *ends[:, at], color=f"C{i}", alpha=0.15 if many else 0.5)
        handles += ax.plot(rank[at], value[at], "o", color=f"C{i}", markersize=2 if many else 4)
    if len(labels) > 1:
        ax.legend(handles, literal(labels), title="likeliest class", frameon=False)
    if len(shown) <= _MOST_NAMED:
        ax.set_xticks(rank, literal(shown.index.get_level_values(0)), rotation=90, size="small")
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def _spans_decades(values: np.ndarray) -> bool:
    """Tell whether all values are positive, with the largest over 20 times the smallest."""
    return bool(values.min() > 0 and values.max() > 20 * values.min())


def _shrunken(result: FitResult, name: str) -> pd.DataFrame:
    """Return each subject's posterior estimate of the parameter `name`, sorted in rising order.

    The table is `result.subjects` with the columns `estimate`, `low` and `high` added, less any
    subject with no finite SD. The ends are one posterior SD away, on a log scale if the estimates
    span a wide range. Raise InputError if the parameter does not differ between subjects.
    """
    table = result.subjects
    differing = [] if table is None else [x for x in table if f"sd({x})" in table]
    if table is None or not differing:
        raise InputError(
            "This result takes all subjects to be alike. Name what differs in varying=, or draw "
            "the result of irlnx.fit_many."
        )
    check_choice("parameter", name, differing)
    table = table[np.isfinite(table[f"sd({name})"])].sort_values(name)
    value, moves = table[name].to_numpy(), np.outer([-1, 1], table[f"sd({name})"])
    low, high = value + moves
    if len(table) and _spans_decades(value):
        low, high = value * np.exp(np.clip(moves / value, -30, 30))
    return table.assign(estimate=value, low=low, high=high)


def _separate(result: FitBatch, name: str) -> pd.DataFrame:
    """Return each subject's own estimate of the parameter `name`, with its 95% interval.

    The table has the columns `estimate`, `low` and `high`, and is in rising order. Where the data
    do not pin an estimate down, it is NaN, so that only its interval is drawn. That subject is
    still sorted by the value at which their fit stopped, clipped to their interval.
    """
    check_choice("parameter", name, [x for x in result.table if f"se({x})" in result.table])
    table = result.intervals(names=[name])
    arbitrary = table["status"].isin(["unbounded", "bracketed", "not identified", "at bound"])
    order = table["estimate"].clip(table["low"], table["high"]).to_numpy().argsort()
    return table.assign(estimate=table["estimate"].mask(arbitrary)).iloc[order]
