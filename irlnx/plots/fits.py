"""A fit's discount, reward and predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from irlnx.discounts import Discount
from irlnx.errors import InputError
from irlnx.fitting import FitResult
from irlnx.fitting.inference.intervals import critical
from irlnx.model import Demonstrations
from irlnx.planning import policy
from irlnx.planning.select import remembers
from irlnx.plots.style import FITTED, TRUE, canvas, literal

_MOST_TICKS = 30


def discount(
    result: FitResult,
    truth: Discount | None = None,
    *,
    steps: int | None = None,
    band: bool | pd.DataFrame = True,
    ax: Axes | None = None,
) -> Axes:
    """The agent's d(t), beside the true one if it is known.

    Args:
        result: A fit.
        truth: The true discount.
        steps: The last t.
        band: Whether to shade the 95% band of a learnt discount, or a band from `discount_band`.
        ax: The axes to draw on; by default new ones.
    """
    if not isinstance(result.agent.discount, Discount):
        raise InputError(
            "This agent has an aggregator, and no discount to draw. See plots.weights."
        )
    ax = canvas(ax, xlabel="delay t", ylabel="weight d(t)", title="Discount")
    t = np.arange((steps or min(result.mdp.horizon or result.mdp.depth or 30, 30)) + 1)
    ax.plot(t, result.agent.discount(t), "o-", color=FITTED, label=f"fit: {result.agent.discount}")
    if band is True and result.converged:
        band = result.discount_band(t[-1])
    if isinstance(band, pd.DataFrame) and (band["high"] > band["low"]).any():
        ax.fill_between(band.index, band["low"], band["high"], color=FITTED, alpha=0.2, linewidth=0)
    if result.agent.belief is not None:
        ax.plot(t, result.agent._believed(t), ":", color=FITTED, label="expected of later selves")
    if isinstance(truth, Discount):
        ax.plot(t, truth(t), "x--", color=TRUE, label=f"truth: {truth}")
    ax.set_ylim(0, 1.05)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax


def weights(
    result: FitResult,
    truth: Mapping[str, float] | None = None,
    *,
    intervals: pd.DataFrame | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each estimate with its interval, beside any true value.

    Args:
        result: A fit.
        truth: True values by name.
        intervals: By default `result.intervals()`.
        ax: The axes to draw on; by default new ones.
    """
    table = result.table[-_MOST_TICKS:]
    if intervals is None and result.covariance is not None:
        intervals = result.intervals(names=table.index)
    ax = canvas(
        ax, xlabel="value", title="Estimates" + ", with intervals" * (intervals is not None)
    )
    rows = np.arange(len(table))
    ax.axvline(0, color="0.85", linewidth=1)
    ax.plot(table["estimate"], rows, "o", color=FITTED, label="fit")
    if intervals is not None:
        ends = intervals.reindex(table.index)[["low", "high"]].replace([-np.inf, np.inf], np.nan)
        ax.plot(ends.T, [rows, rows], "|-", color=FITTED)
    if truth is not None:
        ax.plot(
            [truth.get(name, np.nan) for name in table.index],
            rows,
            "x",
            color=TRUE,
            label="truth",
            zorder=3,
        )
        ax.legend(frameon=False)
    flags = [f" ({status})" * (status not in ("ok", "unchecked")) for status in table["status"]]
    ax.set_yticks(rows, literal(table.index + flags))
    ax.set_ylim(len(table) - 0.5, -0.5)
    return ax


def reward(result: FitResult, truth: Any = None, *, ax: Axes | None = None) -> Axes:
    """The fitted reward against the true one if it is known, and else state by state.

    Args:
        result: A fit.
        truth: The true reward.
        ax: The axes to draw on; by default new ones.
    """
    mdp, fitted = result.mdp, np.asarray(result.reward)
    if truth is not None:
        ax = canvas(ax, xlabel="true reward", ylabel="fitted reward", title="Reward of each action")
        ax.axline((0, 0), slope=1, color=TRUE, linestyle="--", linewidth=1)
        ax.scatter(
            np.asarray(mdp._aligned(truth))[mdp.available],
            fitted[mdp.available],
            s=16,
            color=FITTED,
        )
        return ax
    ax = canvas(ax, xlabel="state", ylabel="reward", title="Fitted reward")
    lines = ax.plot(np.where(mdp.available, fitted, np.nan), "o", markersize=4)
    if mdp.n_states <= _MOST_TICKS:
        ax.set_xticks(range(mdp.n_states), literal(mdp.states), rotation=90)
    if mdp.n_actions <= _MOST_TICKS:
        ax.legend(lines, literal(mdp.actions), title="action", frameon=False)
    return ax


def profile(
    result: FitResult, name: str, values: Any = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """`result.profile`, less the fit's log-likelihood. Values above the line are not rejected.

    Args:
        result: A fit.
        name: A row of the fit's table.
        values: As for `FitResult.profile`.
        level: The coverage that the line marks.
        ax: The axes to draw on; by default new ones.
    """
    heights = result.profile(name, values) - result.log_likelihood
    heights[estimate := result.table["estimate"][name]] = 0
    heights = heights.sort_index()
    ax = canvas(
        ax, xlabel=literal([name])[0], ylabel="log-likelihood, less the fit's", title="Profile"
    )
    # Nothing is known of the stretch between the values round two optima.
    steps = np.diff(heights.index)
    gaps = np.flatnonzero((steps > 3 * np.median(steps)) & (len(result.optima) > 1)) + 1
    ax.plot(
        *(np.insert(np.asarray(x), gaps, np.nan) for x in (heights.index, heights)), color=FITTED
    )
    ax.plot(estimate, 0, "o", color=FITTED)
    ax.axhline(-(critical(level) ** 2) / 2, color="0.6", linestyle="--", label=f"{level:.0%} level")
    ax.legend(frameon=False)
    return ax


def choices(
    result: FitResult, demos: Demonstrations | None = None, *, ax: Axes | None = None
) -> Axes:
    """How often each action was taken in each state, against how often the fit expects it.

    Args:
        result: A fit.
        demos: The decisions; by default those that were fitted.
        ax: The axes to draw on; by default new ones.
    """
    demos = demos or result.demos
    if remembers(result.agent):
        raise InputError(
            "This agent's choices depend on its past, so they cannot be drawn by state."
        )
    ax = canvas(ax, xlabel="predicted share", ylabel="observed share", title="Choices")
    chances = np.asarray(policy(result.mdp, result.reward, result.agent, steps=demos._steps))
    counts = demos.counts(len(chances) if chances.ndim == 3 else None)
    expected = (counts.sum(-1, keepdims=True) * chances).reshape(-1, *counts.shape[-2:]).sum(0)
    visits = demos.counts().sum(1, keepdims=True) * result.mdp.available
    seen = visits > 0
    ax.axline((0, 0), slope=1, color="0.6", linestyle="--", linewidth=1)
    ax.scatter(
        expected[seen] / visits[seen],
        demos.counts()[seen] / visits[seen],
        s=4 + 60 * visits[seen] / visits.max(),
        color=FITTED,
        alpha=0.6,
        linewidths=0,
        label="an action in a state, sized by visits",
    )
    ax.legend(frameon=False)
    return ax
