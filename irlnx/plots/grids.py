"""Paths through a grid."""

import re
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from irlnx.errors import InputError
from irlnx.model import MDP
from irlnx.plots.style import canvas, literal


def path(
    mdp: MDP, episode: pd.DataFrame, reward: Any, *, title: str = "", ax: Axes | None = None
) -> Axes:
    """One episode, from `demos.to_frame()`, in a world whose states are labelled `"row,column"`.

    Each cell shows the mean reward of the actions that most likely move into it. The last step is
    drawn to its most likely end.
    """
    places = [re.fullmatch(r"(\d+),(\d+)", str(label)) for label in mdp.states]
    if not all(places):
        raise InputError("A path needs a grid, whose states are labelled 'row,column'.")
    y, x = np.array([place.groups() for place in places if place], int).T
    likeliest = np.reshape(mdp.matrix.argmax(1), mdp.available.shape)
    moves = mdp.available & (likeliest != np.arange(mdp.n_states)[:, None])
    pays = pd.Series(np.asarray(reward)[moves]).groupby(likeliest[moves]).mean()
    cells = np.full((y.max() + 1, x.max() + 1), np.nan)
    cells[y[pays.index], x[pays.index]] = pays

    ax = canvas(ax, title=literal([title])[0])
    limit = 1.6 * (np.nanmax(np.abs(cells)) or 1)
    ax.imshow(cells, cmap="RdBu", vmin=-limit, vmax=limit)
    if cells.size <= 100:
        for state, value in pays.items():
            ax.text(x[state] - 0.44, y[state] - 0.44, f"{value:.3g}", va="top")
    states = mdp.states.get_indexer(episode["state"])
    states = np.append(
        states, likeliest[states[-1], mdp.actions.get_loc(episode["action"].iloc[-1])]
    )
    ax.plot(x[states], y[states], color="0.15", linewidth=2.5)
    ax.plot(x[states[0]], y[states[0]], "o", x[states[-1]], y[states[-1]], "s", color="0.15")
    ax.set_axis_off()
    return ax
