"""A fitted discount, over the delays in the data."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from irlnx.aggregators import Aggregator
from irlnx.data import Demonstrations
from irlnx.discounts import Discount, Vector
from irlnx.errors import InputError, check_type
from irlnx.likelihood.population.population import Population
from irlnx.plots.style import FITTED, TRUE, canvas, check_result, literal
from irlnx.results.display import in_words
from irlnx.results.predictions import as_delays
from irlnx.results.result import FitResult
from irlnx.worlds import MDP

_MOST_MARKS = 40
"""With more delays than this a curve has no markers, and the data are binned."""

_RATIOS = 25
"""Observed choices are pooled within this many bands of height."""

_HAVE_INTERVALS = ("ok", "bracketed", "unbounded", "at bound", "several optima")
"""The statuses under which the interval of a discount's parameter says something."""


def discount(
    result: FitResult,
    truth: Discount | None = None,
    *,
    steps: int | None = None,
    band: bool | pd.DataFrame = True,
    ax: Axes | None = None,
) -> Axes:
    """Plot a fit's discount d(t) against the delay t, beside any true one, and return the axes.

    If each trial is a choice between two dated payments, a dot marks the d(t) at which its options
    would tie, and its colour how often the later was taken. Below the curve, the fit expects people
    to wait. A population has a curve for the median member of each class.

    Args:
        result: A fit.
        truth: The true discount.
        steps: The last t; by default the longest delay, or episode, in the data.
        band: Whether to shade a 95% band, if the fit has errors and is identified. Or a band
            from `discount_band`.
        ax: The axes to draw on; by default new ones.

    >>> ax = discount(result, truth=agent.discount, steps=4)
    """
    check_result(result, FitResult)
    # A true aggregator has no curve, so only the fit is drawn.
    check_type("truth", truth, Discount | Aggregator | None, "a discount, such as agent.discount")
    agents = result.agents
    if not all(isinstance(agent.discount, Discount) for agent in agents.values()):
        raise InputError(
            "This agent has an aggregator, and no discount to draw. See plots.weights."
        )
    ax = canvas(ax, xlabel="delay t", ylabel="discount d(t)")
    first: Any = next(iter(agents.values())).discount
    t = delays_of(result.mdp, result.demos, first) if steps is None else as_delays(steps)
    style = "o-" if len(t) <= _MOST_MARKS else "-"
    if isinstance(result._finding.study, Population):
        _classes(ax, result, t, style, band is not False)
    else:
        ax.plot(t, first(t), style, color=FITTED, label=_label("fit", first))
        _band(ax, result, t, band)
        if result.agent.belief is not None:
            ax.plot(
                t, result.agent._believed(t), ":", color=FITTED, label="expected of later selves"
            )
    if isinstance(truth, Discount):
        ax.plot(t, truth(t), "--", color=TRUE, label=_label("truth", truth))
    has_pairs = result.mdp._is_dated and result.mdp.n_actions == 2
    if has_pairs and len(agents) == 1 and isinstance(result.demos, Demonstrations):
        _observed(ax, result.mdp, result.demos, np.asarray(result.reward), first, t[-1])
    lowest = ax.get_ylim()[0]  # Where little is discounted, the whole range would hide it.
    ax.set_ylim((0, 1.05) if not 0.6 < lowest < 0.999 else (lowest, 1 + (1 - lowest) / 20))
    ax.xaxis.set_major_locator(MaxNLocator(integer=t[-1] >= 4, steps=[1, 2, 5, 10]))
    ax.legend(
        frameon=False, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0.2, fontsize="small"
    )
    return ax


def delays_of(mdp: MDP, demos: Demonstrations, discount: Discount) -> np.ndarray:
    """Return the delays, from 0 up, at which to draw a discount that was fitted to `demos`.

    With dated payments they are 201 points up to the longest delay in the data, or each whole delay
    if `discount` is a `Vector` of weights. Otherwise they are whole steps, up to the world's
    horizon or depth, or else the longest episode but at least 10. Those stop at 1,000.
    """
    if mdp.delays is None:
        return np.arange(
            min(mdp.horizon or mdp.depth or max(getattr(demos, "_steps", 0), 10), 1000) + 1
        )
    seen = demos._visited if isinstance(demos, Demonstrations) else slice(None)
    longest = mdp.delays[seen].max() or 1
    if isinstance(getattr(discount, "base", discount), Vector):
        return np.arange(longest + 1)
    return longest * np.linspace(0, 1, 201) ** 2  # Curves are steepest near 0.


def _label(name: str, discount: Discount) -> str:
    """Return a legend's label, such as "fit: hyperbolic, k = 0.8", wrapped to 48 columns."""
    return literal([textwrap.fill(f"{name}: {in_words(discount)}", 48)])[0]


def _band(ax: Axes, result: FitResult, t: np.ndarray, band: Any) -> None:
    """Shade the 95% confidence band of the fitted discount curve on `ax`, at the delays `t`.

    `band` is a table with the columns `low` and `high` by delay, True to compute one, or False for
    none. Nothing is computed if no parameter of the discount was learnt. If those parameters have
    no usable intervals, the legend says so instead.
    """
    learnt = result.table[
        [x.partition("[")[0] in result.agent.discount.params for x in result.table.index]
    ]
    if band is True and len(learnt):
        if result.covariance is None or not learnt["status"].isin(_HAVE_INTERVALS).all():
            ax.plot([], [], " ", label="no standard errors, so no band")
            return
        band = result.discount_band(t)
    if isinstance(band, pd.DataFrame) and (band["high"] > band["low"]).any():
        ends = band.index, band["low"], band["high"]
        ax.fill_between(*ends, color=FITTED, alpha=0.25, linewidth=0, label="95% band")


def _classes(ax: Axes, result: FitResult, t: np.ndarray, style: str, band: bool) -> None:
    """Draw the discount curve of each latent class of a population on `ax`, at the delays `t`.

    Each curve is that of the class's median subject, in the Matplotlib format `style`. If `band` is
    true and the subjects' discounts differ within a class, the middle 80% of their own curves is
    shaded.
    """
    for i, (name, agent) in enumerate(result.agents.items()):
        own: Any = agent.discount
        colour = f"C{i}"
        who = f"class {name} ({result.shares[name]:.0%})" if name else "median subject"
        if result._finding.study.switching is not None:
            who = f"mode {name}"
        ax.plot(t, own(t), style, color=colour, label=_label(who, own))
        members: Any = result.subjects
        members = members[members["class"] == name] if len(result.agents) > 1 else members
        differing = [x for x in own.params if x in members and members[x].round(9).nunique() > 1]
        if band and differing and result._finding.study.scales:
            curves = own._with_params({x: members[x].to_numpy() for x in differing})(t)
            label = "middle 80% of shrunken estimates" if i == len(result.agents) - 1 else None
            ends = np.quantile(curves, [0.1, 0.9], 0)
            ax.fill_between(t, *ends, color=colour, alpha=0.2, linewidth=0, label=label)


def _observed(
    ax: Axes, mdp: MDP, demos: Demonstrations, reward: np.ndarray, discount: Discount, last: float
) -> None:
    """Draw choices between a sooner and a later payment as dots on a plot of the discount.

    A dot's x is the later delay t, up to `last`. Its y is the d(t) at which the two options would
    tie, given `reward` [S, 2] and the `discount` of the sooner one. Nearby trials are pooled. The
    colour shows the share who took the later payment, and the size how many trials there were.
    """
    assert mdp.delays is not None
    counts, rows, later = demos.counts(), np.arange(mdp.n_states), mdp.delays.argmax(1)
    sooner = np.asarray(discount(mdp.delays[rows, 1 - later])) * reward[rows, 1 - later]
    with np.errstate(all="ignore"):
        ties = sooner / reward[rows, later]
    trials = pd.DataFrame(
        {"t": mdp.delays.max(1), "tie": ties, "n": counts.sum(1), "waited": counts[rows, later]}
    )
    trials = trials[(trials["n"] > 0) & trials["tie"].between(0, 1.05) & (trials["t"] <= last)]
    if not len(trials):
        return
    across = (
        trials["t"]
        if trials["t"].nunique() <= _MOST_MARKS
        else (trials["t"] / last * _RATIOS).round()
    )
    weighted = trials.assign(t=trials["t"] * trials["n"], tie=trials["tie"] * trials["n"])
    dots = weighted.groupby([across, pd.cut(trials["tie"], _RATIOS, labels=False)]).sum()
    drawn = ax.scatter(
        dots["t"] / dots["n"],
        dots["tie"] / dots["n"],
        s=12 + 45 * np.sqrt(dots["n"] / dots["n"].max()),
        c=dots["waited"] / dots["n"],
        cmap="PuOr",
        vmin=0,
        vmax=1,
        edgecolors="0.45",
        linewidths=0.5,
    )
    ax.figure.colorbar(
        drawn, ax=ax, label="took the later option", format=PercentFormatter(1), shrink=0.8
    )
