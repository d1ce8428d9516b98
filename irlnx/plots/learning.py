"""Plots of the agents that `irlnx.learning` trains: their learning curves and their episodes."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from irlnx import learning
from irlnx.errors import InputError, check_choice, check_type
from irlnx.plots.style import FITTED, TRUE, canvas, literal

if TYPE_CHECKING:
    from irlnx.learning import Episodes, Trained

_MOST = 10
"""The most episodes that are drawn for each seed."""


def learning_curve(trained: "Trained", *, title: str = "", ax: Axes | None = None) -> Axes:
    """Plot the score against the steps of training, and return the axes.

    The critic's prediction of the score, and any validation score, are drawn too. Each has a line
    for its mean over seeds and a band for its range.

    Args:
        trained: What `irlnx.learning.train` returned.
        title: The plot's title.
        ax: The axes to draw on; by default new ones.

    >>> grid = irlnx.envs.aggregation_grid()
    >>> env = irlnx.learning.MDPSampler(grid.mdp, grid.reward)
    >>> learner = irlnx.learning.QLearning()
    >>> trained = irlnx.learning.train(0, env, irlnx.aggregators.Mean(), learner, steps=50_000)
    >>> ax = learning_curve(trained)
    """
    if not hasattr(trained, "curve"):
        raise InputError(
            f"This plot takes what irlnx.learning.train returns, not a {type(trained).__name__}."
        )
    ax = canvas(ax, xlabel="steps", ylabel="score", title=literal([title])[0])
    scored = trained.curve.query("episodes > 0")
    # An untrained critic can be so far off, as with a ratio, that nothing else would show.
    later = scored[scored["steps"] > trained.curve["steps"].min()]
    for known, column, colour, label in (
        (scored, "score", FITTED, "score"),
        (later, "predicted", TRUE, "critic's prediction"),
        (trained.curve, "validation", "C2", "validation"),
    ):
        if column not in known:
            continue
        values = known.groupby("steps")[column]
        ax.plot(values.mean(), color=colour, label=label)
        ax.fill_between(
            values.min().index, values.min(), values.max(), color=colour, alpha=0.2, lw=0
        )
    ax.ticklabel_format(axis="x", style="sci", scilimits=(0, 4))
    ax.legend(frameon=False)
    return ax


def trajectories(
    episodes: "Episodes",
    x: int | str = "time",
    y: int | str = "reward",
    *,
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Plot one quantity against another along a trained agent's episodes, and return the axes.

    Up to 10 episodes of each seed are drawn, in a colour for each seed, with a dot at each start.

    Args:
        episodes: The episodes of a trained agent.
        x: An entry of the observation by its position, `"time"`, `"reward"`, or the `"total"`
            reward so far. Where the reward has channels, the name of one replaces those two, as
            in `"speed"` and `"total speed"`.
        y: The quantity on the vertical axis, named as for `x`.
        title: The plot's title.
        ax: The axes to draw on; by default new ones.

    >>> grid = irlnx.envs.aggregation_grid()
    >>> env = irlnx.learning.MDPSampler(grid.mdp, grid.reward)
    >>> learner = irlnx.learning.QLearning()
    >>> trained = irlnx.learning.train(0, env, irlnx.aggregators.Mean(), learner, steps=50_000)
    >>> ax = trajectories(trained.episodes(0, count=1), "time", "total")
    """
    check_type("episodes", episodes, learning.Episodes, "the Episodes of a trained agent")
    rewards, shape = episodes.rewards, episodes.actions.shape[:3]
    seen = episodes.observations[:, :, :-1].reshape(*shape, -1)
    series: dict[Any, np.ndarray] = {"time": np.broadcast_to(np.arange(shape[-1]), shape)}
    if isinstance(rewards, dict):
        series |= rewards | {f"total {name}": x.cumsum(-1) for name, x in rewards.items()}
    else:
        series |= {"reward": rewards, "total": rewards.cumsum(-1)}
    series.update(enumerate(np.moveaxis(seen, -1, 0)))
    for axis in (x, y):
        check_choice("axis", axis, series)
    xlabel, ylabel = (
        {"total": "total reward"}.get(axis, axis)
        if isinstance(axis, str)
        else f"entry {axis} of the observation"
        for axis in (x, y)
    )
    ax = canvas(ax, xlabel=xlabel, ylabel=ylabel, title=literal([title])[0])
    for (seed, episode), length in np.ndenumerate(episodes.lengths[:, :_MOST]):
        across, up = (series[axis][seed, episode, :length] for axis in (x, y))
        ax.plot(across, up, ".-", markevery=[0], color=f"C{seed}", linewidth=0.8, alpha=0.7)
    return ax
