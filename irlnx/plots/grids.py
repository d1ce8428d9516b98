"""Maps of a world: its reward, a policy, and the path of an episode.

States labelled `"row,column"`, as in `envs.gridworld`, are drawn as a grid. For other worlds give
`positions`, an (x, y) for each state.
"""

import re
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, ListedColormap, to_rgba_array

from irlnx.errors import InputError
from irlnx.planning.arguments import as_batch, as_policy, as_table, is_by_transition
from irlnx.plots.style import canvas, literal
from irlnx.worlds import MDP
from irlnx.worlds.checks import as_numbers, check_shape

_INK, _WALL = "0.1", "0.35"
"""The grey of arrows and paths, and the grey of a grid's walls."""


_COLOURS = ListedColormap(colormaps["RdBu"](np.linspace(0.18, 0.82, 255)))
"""The colours of rewards, from red to blue, pale enough for arrows and text to show on them."""


_RARE = 0.02
"""A move less likely than this has no arrow."""


def reward_map(
    mdp: MDP,
    reward: Any,
    *,
    positions: Any = None,
    limit: float | None = None,
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draw a map of the world, with each state coloured by the reward for entering it.

    That reward is the mean over the actions, taken in other states, whose most likely next state it
    is. But a reward of the state alone is drawn on that state. Return the axes.

    Args:
        mdp: The world.
        reward: An array [S, A], or a `TransitionReward`.
        positions: Each state's x and y, [S, 2]. By default its label is read as `"row,column"`.
        limit: The colours run from -limit to limit. Plots with one limit share a scale.
        title: The plot's title.
        ax: The axes to draw on; by default new ones.

    >>> grid = irlnx.envs.aggregation_grid()
    >>> ax = reward_map(grid.mdp, grid.reward)
    """
    by_transition = is_by_transition(as_batch(mdp, reward))
    reward, (x, y) = np.asarray(as_table(mdp, reward)), _places(mdp, positions)
    check_shape("The reward", reward, mdp.available.shape, "[S, A]")
    if limit is not None and not 0 < limit < np.inf:
        raise InputError(f"limit is {limit}; it must be a size of reward, above 0.")
    likeliest = _likeliest(mdp)
    moves = mdp.available & (likeliest != np.arange(mdp.n_states)[:, None])
    pays = pd.Series(reward[moves]).groupby(likeliest[moves]).mean()
    label = "reward on entering"
    by_state = pd.Series(reward[mdp.available]).groupby(np.nonzero(mdp.available)[0])
    if not by_transition and by_state.nunique().eq(1).all():
        pays, label = by_state.first(), "reward in the state"
    ax = _floor(ax, x, y, positions is None, title)
    colours: Any = {"cmap": _COLOURS, "norm": CenteredNorm(0, limit or pays.abs().max() or 1)}
    if positions is None:
        cells = np.full((y.max() + 1, x.max() + 1), np.nan)
        cells[y[pays.index], x[pays.index]] = pays
        drawn: Any = ax.imshow(cells, **colours)
    else:
        drawn = ax.scatter(x[pays.index], y[pays.index], 70, pays, edgecolors="0.7", **colours)
    if positions is None and max(x.max(), y.max()) < 8:
        for state, value in pays.items():
            ax.text(x[state] - 0.46, y[state] - 0.46, f"{value:.3g}", va="top", fontsize="small")
    else:
        ax.figure.colorbar(drawn, ax=ax, label=label, shrink=0.8)
    return ax


def policy_map(
    mdp: MDP,
    policy: Any,
    reward: Any = None,
    *,
    time: int = 0,
    positions: Any = None,
    limit: float | None = None,
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draw a policy on a map of the world, with an arrow to each action's most likely next state.

    A likelier move has a longer and darker arrow, and a dot stands for staying put. With `reward`,
    the arrows lie over its map. Return the axes.

    Args:
        mdp: The world.
        policy: [S, A], or [T, S, A].
        reward: The reward to colour the map by, if any.
        time: Which time of the policy to draw.
        positions: Each state's x and y, [S, 2]. By default its label is read as `"row,column"`.
        limit: As for `reward_map`.
        title: The plot's title.
        ax: The axes to draw on; by default new ones.

    >>> grid = irlnx.envs.aggregation_grid()
    >>> policy = irlnx.policy(grid.mdp, grid.reward, irlnx.Agent(irlnx.aggregators.Sum(0.9)))
    >>> ax = policy_map(grid.mdp, policy, grid.reward)
    """
    table, (x, y) = np.asarray(as_policy(mdp, policy)), _places(mdp, positions)
    if reward is not None:
        ax = reward_map(mdp, reward, positions=positions, limit=limit, title=title, ax=ax)
    else:
        ax = _floor(ax, x, y, positions is None, title)
    state, action = np.nonzero(mdp.available)
    moves = pd.Series(table[min(time, len(table) - 1), state, action])
    moves = moves.groupby([state, _likeliest(mdp)[state, action]]).sum()
    moves = moves[moves >= _RARE]
    (here, there), chance = np.array(moves.index.tolist()).T, moves.to_numpy()
    # By the root of its chance, so that even an unlikely move's arrow has room for its head.
    steps = (0.5 * np.sqrt(chance) * (z[there] - z[here]) for z in (x, y))
    inks = to_rgba_array([_INK] * len(chance), np.clip(0.3 + chance, 0, 1))
    width: Any = {"units": "xy", "width": 0.04} if positions is None else {"width": 0.004}
    shape: Any = {"headwidth": 4, "headlength": 3.5, "headaxislength": 3.2, "minlength": 0}
    ax.quiver(
        x[here],
        y[here],
        *steps,
        color=inks,
        angles="xy",
        scale_units="xy",
        scale=1,
        **width,
        **shape,
    )
    size = min(60, 6000 / mdp.n_states)
    ax.scatter(x[here], y[here], size * chance * (here == there), _INK, linewidths=0)
    return ax


def _floor(ax: Axes | None, x: np.ndarray, y: np.ndarray, grid: bool, title: str) -> Axes:
    """Draw the background of a map on `ax`, or on new axes, and return the axes.

    `x` and `y` are the states' coordinates. If `grid` is true, the background is the lines between
    cells, with a wall wherever there is no state. Otherwise it is a dot for each state.
    """
    ax = canvas(ax, title=literal([title])[0])
    ax.set_axis_off()
    if not grid:
        ax.scatter(x, y, 4, "0.8")
        return ax
    walls = np.ones((y.max() + 1, x.max() + 1))
    walls[y, x] = 0
    ax.imshow(walls, cmap=ListedColormap(["white", _WALL]), vmin=0, vmax=1)
    rows, columns = (np.arange(n + 1) - 0.5 for n in walls.shape)
    lines: Any = {"color": "0.7", "linewidth": min(0.6, 10 / max(walls.shape)), "clip_on": False}
    ax.hlines(rows, columns[0], columns[-1], **lines)
    ax.vlines(columns, rows[0], rows[-1], **lines)
    return ax


def path(
    mdp: MDP,
    episode: pd.DataFrame,
    reward: Any,
    *,
    positions: Any = None,
    limit: float | None = None,
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draw the path of one episode over a map of the reward, and return the axes.

    A circle marks the start. The last action is drawn to its most likely next state, which a square
    marks.

    Args:
        mdp: The world.
        episode: The episode's rows of `demos.to_frame()`, with the columns `state` and `action`.
        reward: An array [S, A], a `TransitionReward`, or None for a map with no shading.
        positions: Each state's x and y, [S, 2]. By default its label is read as `"row,column"`.
        limit: As for `reward_map`.
        title: The plot's title.
        ax: The axes to draw on; by default new ones.

    >>> grid = irlnx.envs.aggregation_grid()
    >>> planner = irlnx.Agent(irlnx.aggregators.Sum(0.9))
    >>> walk = irlnx.simulate(0, grid.mdp, grid.reward, planner, 1, steps=10, greedy=True)
    >>> ax = path(grid.mdp, walk.to_frame(), grid.reward)
    """
    if not isinstance(episode, pd.DataFrame) or {"state", "action"} - set(episode) or episode.empty:
        raise InputError(
            "episode must be a table of one episode's decisions, with the columns state and "
            "action, such as demos[:1].to_frame()."
        )
    x, y = _places(mdp, positions)
    if reward is None:
        ax = _floor(ax, x, y, positions is None, title)
    else:
        ax = reward_map(mdp, reward, positions=positions, limit=limit, title=title, ax=ax)
    states = mdp._states.find(episode["state"], lambda _: "The episode")
    (last,) = mdp._actions.find(episode["action"].iloc[-1:], lambda _: "The episode")
    states = np.append(states, _likeliest(mdp)[states[-1], last])
    ax.plot(x[states], y[states], color=_INK, linewidth=2.5)
    ax.plot(x[states[0]], y[states[0]], "o", x[states[-1]], y[states[-1]], "s", color=_INK)
    return ax


def is_grid(mdp: MDP) -> bool:
    """Tell whether every state has a label of the form "row,column", such as "2,3"."""
    return all(re.fullmatch(r"\d+,\d+", str(label)) for label in mdp.states)


def _places(mdp: MDP, positions: Any) -> np.ndarray:
    """Return the x and y at which to draw each state, as [2, S].

    They are `positions` [S, 2] if given, and otherwise the column and row in each state's label.
    Raise InputError if there are neither positions nor such labels.
    """
    if positions is not None:
        places = as_numbers("positions", mdp._states.aligned(positions))
        check_shape("positions", places, (mdp.n_states, 2), "[S, 2]")
        return places.T
    if not is_grid(mdp):
        raise InputError(
            "A map needs a grid, whose states are labelled 'row,column', or positions=."
        )
    return np.array([label.split(",")[::-1] for label in mdp.states], int).T


def _likeliest(mdp: MDP) -> np.ndarray:
    """Return the index of the most likely next state for each state and action, as [S, A]."""
    return np.reshape(mdp.matrix.argmax(1), mdp.available.shape)
