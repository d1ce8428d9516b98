"""Grid worlds, built from maps that are drawn as text."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from irlnx.envs.task import Task, tabled_task
from irlnx.errors import InputError, check_chance, check_choice
from irlnx.worlds import MDP

MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
"""The change in (row, column) that each move makes. They go clockwise from up."""


_TOWN = """
    ####V#
    ###...
    ##D.#.
    ###.#.
    ###...
    ###.#N
    ...@##
    S##.##
"""
"""The map of the restaurant task."""

_MENU = {"D": "donut", "S": "donut", "V": "veg", "N": "noodle"}
"""The food that each restaurant serves, by its character on the map."""


def gridworld(
    layout: str | Sequence[str],
    rewards: Mapping[str, float] | None = None,
    *,
    terminal: str = "",
    slip: float = 0.0,
    step_reward: float = 0.0,
    horizon: int | None = None,
) -> Task:
    """Build a grid task from a map: `#` is a wall, `@` a start, and any other character a cell.

    States are labelled `"row,column"`, and the actions are up, right, down and left. A move into a
    wall or off the map stays put. With no `@`, episodes start anywhere.

    Args:
        layout: The map, as one string or a list of rows.
        rewards: The reward of a move that ends in a cell, by the cell's character. Each character
            is a feature.
        terminal: The characters of the cells that end an episode.
        slip: The probability of moving sideways instead, half to each side.
        step_reward: A reward added to every move. It is the weight of the feature `"step"`.
        horizon: The most decisions in an episode.

    >>> gridworld("@.G", {"G": 1.0}, terminal="G", slip=0.2).mdp
    MDP(3 states, 4 actions, 17 transitions, cyclic)
    """
    grid = _parse(layout)
    rewards = dict(rewards or {})
    check_chance("slip", slip)
    row, column = np.nonzero(grid != "#")
    cells = grid[row, column]
    count = len(row)
    for mark in (*rewards, *terminal):
        check_choice("cell", mark, np.unique(cells).tolist())
    number = np.full(np.add(grid.shape, 2), -1)
    number[row + 1, column + 1] = np.arange(count)
    ahead = np.stack([number[row + 1 + dy, column + 1 + dx] for dy, dx in MOVES.values()], 1)
    ahead = np.where(ahead < 0, np.arange(count)[:, None], ahead)
    lands = np.stack([np.roll(ahead, turn, 1) for turn in (0, 1, -1)], -1).ravel()
    chance = np.tile([1 - slip, slip / 2, slip / 2], ahead.size)
    starts = cells == "@"
    mdp = MDP.from_sparse(
        sparse.coo_array((chance, (np.arange(ahead.size).repeat(3), lands)), (ahead.size, count)),
        terminal=np.isin(cells, list(terminal)),
        initial=starts / starts.sum() if starts.any() else None,
        horizon=horizon,
        states=[f"{y},{x}" for y, x in zip(row.tolist(), column.tolist(), strict=True)],
        actions=MOVES,
    )
    entered = cells[mdp._target]
    earned = mdp.transition_reward([*(entered == mark for mark in rewards), entered != "#"])
    weights = {name: float(value) for name, value in (rewards | {"step": step_reward}).items()}
    reward = mdp.transition_reward(np.array(list(weights.values())) @ earned.values)
    return Task(mdp, np.moveaxis(earned.expected, 0, -1), weights, reward, earned.values.T)


def restaurants() -> Task:
    """Build the restaurant task of Evans, Stuhlmüller, Salvatier and Filan (agentmodels.org).

    ::

        ####V#    Start at @, with 11 decisions. A move costs 0.01, and may not go into a wall,
        ###...    nor straight back except from a dead end. A restaurant pays over two more steps:
        ##D.#.    donuts (D, S) 10 and then -10, vegetables (V) -10 and then 20, noodles nothing.
        ###.#.
        ###...    Under `Hyperbolic(k=1)` a naive agent heads for V and gives in at D, a
        ###.#N    sophisticated one takes the long way round, and a resolute one walks past D.
        ...@##
        S##.##

    A street state is labelled `"row,column"` and the move that led there, as in `"5,3 up"`.

    >>> restaurants().mdp.horizon
    11
    """
    grid = _parse(_TOWN)
    open_cells = {(int(y), int(x)) for y, x in np.argwhere(grid != "#")}
    y, x = np.argwhere(grid == "@")[0].tolist()
    start = f"{y},{x} start"
    rows: list[tuple[str, str, str, float, str | None]] = []
    places = [(start, (y, x), (y, x))]
    seen = {start}
    for label, (y, x), before in places:
        ways = {move: (y + dy, x + dx) for move, (dy, dx) in MOVES.items()}
        ways = {move: cell for move, cell in ways.items() if cell in open_cells}
        for move, cell in ways.items():
            if cell == before and len(ways) > 1:
                continue
            mark = str(grid[cell])
            following = mark if mark in _MENU else f"{cell[0]},{cell[1]} {move}"
            rows.append((label, move, following, 1, "move"))
            if mark not in _MENU and following not in seen:
                seen.add(following)
                places.append((following, cell, (y, x)))
    for mark, food in _MENU.items():
        rows.append((mark, "eat", f"after {mark}", 1, f"{food}_now"))
        rows.append((f"after {mark}", "eat", "end", 1, f"{food}_later"))
    weights = {
        "move": -0.01,
        "donut_now": 10.0,
        "donut_later": -10.0,
        "veg_now": -10.0,
        "veg_later": 20.0,
        "noodle_now": 0.0,
        "noodle_later": 0.0,
    }
    actions = [*MOVES, "eat"]
    return tabled_task(rows, weights, terminal=["end"], initial=start, horizon=11, actions=actions)


def aggregation_grid() -> Task:
    """Build the grid task of Tang et al. (2025), in which each aggregator prefers its own path.

    ::

        -5 -4 -1  -2     Start at the top left; the bottom right is terminal. A move pays the cell
        -3 -6 -7  -1     that it enters. One off the grid pays -10 and stays put.
        -2 -2 -2 +10

    States are labelled `"row,column"`. Each cell's payment is a feature, and so is `"wall"`.

    >>> aggregation_grid().mdp.n_states
    12
    """
    pays = np.array([[-5, -4, -1, -2], [-3, -6, -7, -1], [-2, -2, -2, 10]], float)
    label = {(y, x): f"{y},{x}" for y, x in np.ndindex(pays.shape)}
    rows = []
    for (y, x), (move, (dy, dx)) in itertools.product(label, MOVES.items()):
        entered = label.get((y + dy, x + dx))
        rows.append((label[y, x], move, entered or label[y, x], 1.0, entered or "wall"))
    weights = dict(zip(label.values(), pays.ravel().tolist(), strict=True)) | {"wall": -10.0}
    return tabled_task(rows, weights, terminal=["2,3"], initial="0,0")


def _parse(layout: str | Sequence[str]) -> np.ndarray:
    """Convert a map, one string or a list of rows, to a 2-D array of its characters.

    Raise InputError if it has only walls, or if its rows differ in length.
    """
    lines = layout.split() if isinstance(layout, str) else list(layout)
    if not "".join(lines).strip("#"):
        raise InputError("The map has no open cell. Draw one with '.', and walls with '#'.")
    for number, line in enumerate(lines):
        if len(line) != len(lines[0]):
            raise InputError(
                f"Row {number} of the map has {len(line)} cells, but row 0 has {len(lines[0])}. "
                "Fill it out with '#'."
            )
    return np.array([list(line) for line in lines])
