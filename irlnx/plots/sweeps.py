"""The plot of a sweep: how the results of simulated fits change with a setting."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from irlnx.errors import check_choice, check_type
from irlnx.plots.style import canvas, literal
from irlnx.results.display import labelled

_IN_WORDS = {
    "log_likelihood": "log-likelihood per decision",
    "held_out": "held-out log-likelihood per decision",
    "held_out_truth": "the true agent's held-out log-likelihood",
    "classical": "classical shaping",
    "further": "further shaping",
    "error": "error that changes behaviour",
    "distance": "distance from the true reward",
    "shaping_distance": "distance, modulo shaping",
    "shaping_effect": "effect of classical shaping",
    "epic": "EPIC distance",
    "starc": "STARC distance",
    "null_per_state": "unseen directions per state",
    "unidentified": "unknown directions of the reward",
    "times_per_state": "times at which a state can be met",
    "steps": "steps of the optimiser",
}
"""The axis labels of those columns of a sweep's table whose names do not explain themselves."""


def in_words(column: str) -> str:
    """Return a readable axis label for a column of a sweep's table.

    For example, "fit_k" gives "fitted k", and "epic" gives "EPIC distance".
    """
    kind, _, name = str(column).partition("_")
    if kind in ("fit", "true") and name not in ("", "agent"):
        return f"{'fitted' if kind == 'fit' else 'true'} {labelled(name).replace('_', ' ')}"
    return _IN_WORDS.get(column, str(column).replace("_", " "))


def sweep(
    table: pd.DataFrame,
    x: str,
    y: str | Sequence[str],
    *,
    by: str | None = None,
    log: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot the median and quartiles of some columns of a sweep's table against another column.

    A fitted parameter, or the held-out likelihood, has its true value drawn beside it.

    Args:
        table: The sweep's results, with a row for each fit, as in its `cells.csv`.
        x: The column along the horizontal axis.
        y: The column, or columns, to summarise.
        by: A column with a series for each of its values.
        log: Whether the vertical axis is logarithmic.
        ax: The axes to draw on; by default new ones.

    Returns:
        The axes.

    >>> cells = pd.DataFrame({"episodes": [10, 10, 1000, 1000], "starc": [0.3, 0.4, 0.02, 0.04]})
    >>> ax = sweep(cells, "episodes", "starc", log=True)
    """
    check_type("table", table, pd.DataFrame, "a DataFrame, such as pd.read_csv('cells.csv')")
    names = [y] if isinstance(y, str) else list(y)
    for column in (x, *names, by or x):
        check_choice("column", column, table.columns)
    xlabel, ylabel = literal([in_words(x), in_words(names[0]) if len(names) == 1 else "value"])
    ax = canvas(ax, xlabel=xlabel, ylabel=ylabel, title="Median and quartiles")
    numeric = pd.api.types.is_numeric_dtype(table[x]) and np.isfinite(table[x].dropna()).all()
    places = pd.Index(table[x].unique())
    parts = list(table.groupby(by, sort=False)) if by else [("", table)]
    series = [(name, key, part) for name in names for key, part in parts]
    # An agent that lacks a parameter has no series for it.
    series = [x for x in series if x[2][x[0]].notna().any()] or series
    handles, truths = [], []
    for i, (name, _, part) in enumerate(series):
        spread = part[name].astype(float).groupby(part[x]).quantile([0.25, 0.5, 0.75]).unstack()
        low, middle, high = spread.reindex(columns=[0.25, 0.5, 0.75]).to_numpy().T
        aside = 0.6 * (i - (len(series) - 1) / 2) / len(series)
        at = spread.index if numeric else places.get_indexer(spread.index) + aside
        style = "o-" if numeric else "o"
        handles.append(ax.errorbar(at, middle, [middle - low, high - middle], fmt=style, capsize=3))
        true = "held_out_truth" if name == "held_out" else re.sub("^fit_", "true_", name)
        if true != name and true in part and part[true].notna().any():
            middle = part[true].astype(float).groupby(part[x]).median().reindex(spread.index)
            line = "x--" if numeric else "x"
            truths = ax.plot(at, middle, line, color="0.2", linewidth=1, zorder=3)
    if not numeric:
        ax.set_xticks(range(len(places)), literal(places), rotation=20, ha="right")
        ax.set_xlim(-0.5, len(places) - 0.5)
    elif x in ("episodes", "pairs") and table[x].min() > 0:
        ax.set_xscale("log")
    elif x in ("episodes", "pairs"):
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xlim(left=-0.3)
    if log and (table[names] > 0).any(axis=None):
        ax.set_yscale("log")
    if len(series) > 1 or truths:
        labels = []
        for name, key, _ in series:
            words = [in_words(name), str(key)] if len(names) > 1 else [str(key)]
            labels.append(", ".join(filter(None, words)) or "fit")
        title = literal([in_words(by)])[0] if by else None
        # Among dots with no lines, a legend's own would pass for data.
        beside: Any = {} if numeric else {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        labels = literal(labels + ["truth"] * len(truths))
        ax.legend(handles + truths, labels, title=title, frameon=False, **beside)
    return ax
