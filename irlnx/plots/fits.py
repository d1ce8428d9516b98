"""A fit's discount, reward and predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from irlnx.discounts import Discount
from irlnx.errors import InputError
from irlnx.fitting import FitResult
from irlnx.model import Demonstrations
from irlnx.planning import policy
from irlnx.planning.staging import remembers
from irlnx.plots.style import FITTED, TRUE, canvas, literal

_MOST_TICKS = 30


def discount(
    result: FitResult,
    truth: Discount | None = None,
    *,
    steps: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The agent's d(t) up to `steps`, beside the true one if it is known."""
    if not isinstance(result.agent.discount, Discount):
        raise InputError(
            "This agent has an aggregator, and no discount to draw. See plots.weights."
        )
    ax = canvas(ax, xlabel="delay t", ylabel="weight d(t)", title="Discount")
    t = np.arange((steps or min(result.mdp.horizon or result.mdp.depth or 30, 30)) + 1)
    ax.plot(t, result.agent.discount(t), "o-", color=FITTED, label=f"fit: {result.agent.discount}")
    if isinstance(truth, Discount):
        ax.plot(t, truth(t), "x--", color=TRUE, label=f"truth: {truth}")
    ax.set_ylim(0, 1.05)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax


def weights(
    result: FitResult, truth: Mapping[str, float] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Each estimate with 1.96 standard errors either side, beside its true value if it is known."""
    ax = canvas(ax, xlabel="value", title="Estimates, with 95% intervals")
    table = result.table[-_MOST_TICKS:]
    rows = np.arange(len(table))
    spread = 1.96 * table["stderr"].where(np.isfinite(table["stderr"]))
    ax.axvline(0, color="0.85", linewidth=1)
    ax.errorbar(table["estimate"], rows, xerr=spread, fmt="o", color=FITTED, capsize=4, label="fit")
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
    """The fitted reward against the true one if it is known, and else state by state."""
    mdp, fitted = result.mdp, np.asarray(result.reward)
    if truth is not None:
        ax = canvas(ax, xlabel="true reward", ylabel="fitted reward", title="Reward of each action")
        ax.axline((0, 0), slope=1, color=TRUE, linestyle="--", linewidth=1)
        ax.scatter(np.asarray(truth)[mdp.available], fitted[mdp.available], s=16, color=FITTED)
        return ax
    ax = canvas(ax, xlabel="state", ylabel="reward", title="Fitted reward")
    lines = ax.plot(np.where(mdp.available, fitted, np.nan), "o", markersize=4)
    if mdp.n_states <= _MOST_TICKS:
        ax.set_xticks(range(mdp.n_states), literal(mdp.states), rotation=90)
    if mdp.n_actions <= _MOST_TICKS:
        ax.legend(lines, literal(mdp.actions), title="action", frameon=False)
    return ax


def choices(result: FitResult, demos: Demonstrations, *, ax: Axes | None = None) -> Axes:
    """How often each action was taken in each state, against how often the fit expects it."""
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
