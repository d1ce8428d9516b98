"""A coarse profile of the loss over the whole range of each of an agent's parameters.

The likelihood is often concave in a reward's weights, and seldom in a discount's parameters. So
each of those is held in turn at the points of a grid, and the rest are fitted roughly. Each dip in
that profile is a place to start from.
"""

from typing import Any, NamedTuple

import numpy as np

from irlnx.estimation.optimise import annealing
from irlnx.estimation.optimise.pool import Pool, Starts
from irlnx.estimation.optimise.search import Descent
from irlnx.likelihood.parameters import ParameterSpace

_SHARES = np.array([0.02, 0.15, 0.35, 0.55, 0.72, 0.85, 0.94, 0.985, 0.999])
"""The grid in a bounded range. It is finest at the top, where a discount factor matters most."""

_DISTANCES = np.array([1e-4, 1e-3, 0.008, 0.04, 0.17, 0.6, 2.5, 15, 1000])
"""The grid in a range with one end, by distance from that."""

_VALUES = np.array([-30, -3, -0.7, -0.15, 0.01, 0.15, 0.7, 3, 30])
"""The grid in a range with no end."""

_HELD = 2**22
"""About how many numbers the optimisers of a profile hold at once."""


class Profile(NamedTuple):
    """One parameter's profile for each of N objectives, at the G points of its grid.

    Attributes:
        losses: [N, G], and inf where there is none.
        positions: [N, G, P], the coordinates at which each was reached.
        promise: [N, G]. At a dip other than the best fit's own, the lowest loss that may lie near
            it; elsewhere inf.
    """

    losses: np.ndarray
    positions: np.ndarray
    promise: np.ndarray


def profile(pool: Pool, entries: slice, starts: np.ndarray, best: Descent, units: Any) -> Profile:
    """The profile over these `entries` of the vector, which move together."""
    spaces = [x.space for x in pool.objectives]
    distinct = {id(space): space for space in spaces}
    grids = {key: _grid(space, entries) for key, space in distinct.items()}
    positions = np.repeat(starts[:, None], len(_SHARES), 1)
    positions[..., entries] = [grids[id(space)] for space in spaces]
    losses, held = np.full(positions.shape[:2], np.inf), units.copy()
    held[:, entries] = 0
    free = np.array([space.estimated[entries].any() for space in spaces])
    members, points = np.nonzero(np.broadcast_to(free[:, None], losses.shape))
    plan, step = annealing.sketch(pool.first, pool.settings), _HELD // (starts.shape[1] + 10) // 40
    for first in range(0, len(members), max(step, 1)):
        at = tuple(x[first : first + max(step, 1)] for x in (members, points))
        some = Starts(at[0], positions[at], held[at[0]], best.loss[at[0]])
        found = pool.run(some, plan, "Searching")
        losses[at], positions[at] = np.nan_to_num(found.loss, nan=np.inf), found.position
    return Profile(losses, positions, _promise(pool, entries, losses, positions, best))


def _grid(space: ParameterSpace, entries: slice) -> np.ndarray:
    """The coordinates of these entries at each point, in rising order of the parameter."""
    low, high = np.asarray(space.low), np.asarray(space.high)
    with np.errstate(invalid="ignore"):
        values = np.select(
            [np.isfinite(low) & np.isfinite(high), np.isfinite(low), np.isfinite(high)],
            [
                low + _SHARES[:, None] * (high - low),
                low + _DISTANCES[:, None],
                high - _DISTANCES[::-1, None],
            ],
            _VALUES[:, None],
        )
    return space.unconstrain(values)[:, entries]


def _promise(
    pool: Pool, entries: slice, losses: np.ndarray, positions: np.ndarray, best: Descent
) -> np.ndarray:
    """A convex dip lies no further below a point than its higher neighbour lies above it."""
    everywhere = np.concatenate([positions, best.position[:, None]], 1)
    values = np.array(
        [x.space.constrain(at) for x, at in zip(pool.objectives, everywhere, strict=True)]
    )
    order = np.argsort(values[..., entries].mean(-1), 1)
    heights = np.column_stack([losses, np.nan_to_num(best.loss, nan=np.inf)])
    heights = np.take_along_axis(heights, order, 1)
    padded = np.pad(heights, ((0, 0), (1, 1)), mode="reflect")
    left, right = padded[:, :-2], padded[:, 2:]
    rounding = pool.settings.tolerance
    with np.errstate(invalid="ignore"):
        rise = np.maximum(left, right) - heights
        dips = (heights <= np.minimum(left, right)) & (rise > rounding)
        promise = np.where(dips, heights - rise, np.inf)
    return np.take_along_axis(promise, np.argsort(order, 1), 1)[:, :-1]
