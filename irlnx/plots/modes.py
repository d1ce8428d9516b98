"""A plot of the modes along one episode."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from irlnx.errors import InputError
from irlnx.plots.style import canvas, check_result, literal
from irlnx.results.result import FitResult
from irlnx.tables.labels import Labels

_STRIP = (-0.12, -0.04)
"""The bottom and the top of the strip that shows the likeliest path, below a probability of 0."""


def modes(
    result: FitResult, episode: Any = None, *, subject: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot the chance of each mode along one episode, above the likeliest path. Return the axes.

    Args:
        result: A fit with `switching`.
        episode: The episode's label; by default the first.
        subject: Whose it is, if several subjects have an episode of that label.
        ax: The axes to draw on; by default new ones.

    >>> agents = {"calm": agent.replace(beta=2.0), "wild": agent}
    >>> switching = irlnx.fit_population(task.mdp, demos, model, agents, switching=True)
    >>> ax = modes(switching, episode=0, subject=0)
    """
    check_result(result, FitResult)
    rows = _of_one(_of_one(result.modes, "subject", subject), "episode", episode)
    whose = [name for name in ("subject", "episode") if name in rows]
    rows = rows[(rows[whose] == rows[whose].iloc[0]).all(axis=1)]
    (title,) = literal([", ".join(f"{name} {rows[name].iloc[0]}" for name in whose)])
    ax = canvas(ax, (7, 3), xlabel="time", ylabel="probability", title=f"Modes in {title}")

    names = list(result.shares.index)
    # Each decision gets a bar of width 1, and the last row is repeated to close its own.
    edges = np.append(rows["time"], rows["time"].iloc[-1] + 1) - 0.5
    rows = pd.concat([rows, rows.tail(1)])
    chances = [rows[f"p({name})"] for name in names]
    areas = ax.stackplot(edges, chances, step="post", linewidth=0)
    for name, area in zip(names, areas, strict=True):
        is_own = (rows["mode"] == name).to_numpy()[:-1]
        spans = list(zip(edges[:-1][is_own], np.diff(edges)[is_own], strict=True))
        colour = area.get_facecolor()
        ax.broken_barh(spans, (_STRIP[0], np.ptp(_STRIP)), facecolor=colour, antialiased=False)
    ax.set_yticks([sum(_STRIP) / 2, 0, 0.5, 1], ["likeliest path", "", "0.5", "1"])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlim=(edges[0], edges[-1]), ylim=(_STRIP[0], 1))
    ax.legend(areas, literal(names), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _of_one(rows: pd.DataFrame, column: str, label: Any) -> pd.DataFrame:
    """Return the rows that have this `label` in a column, or all of them if it is None."""
    if label is None:
        return rows
    if column not in rows:
        raise InputError(f"These decisions have no {column}s. Drop {column}=.")
    codes, distinct = pd.factorize(rows[column])
    return rows[codes == Labels(column, distinct, len(distinct)).find([label], lambda _: column)]
