"""A coarse profile of the loss over the whole range of each of an agent's parameters.

The likelihood is often concave in a reward's weights, and seldom in a discount's parameters. So
each of the latter is held in turn at the points of a grid, and the rest are fitted roughly. Each
local minimum of that profile is a place from which to start a descent.
"""

from typing import Any, NamedTuple

import numpy as np

from irlnx.estimation.optimise import annealing
from irlnx.estimation.optimise.pool import Pool, Starts
from irlnx.estimation.optimise.search import Descent
from irlnx.likelihood.parameters import ParameterSpace

_SHARES = np.array([0.02, 0.15, 0.35, 0.55, 0.72, 0.85, 0.94, 0.985, 0.999])
"""The grid in a bounded range, as shares of the way across it.

It is finest at the top, where a discount factor matters most.
"""

_DISTANCES = np.array([1e-4, 1e-3, 0.008, 0.04, 0.17, 0.6, 2.5, 15, 1000])
"""The grid in a range with one bound, as distances from that bound."""

_VALUES = np.array([-30, -3, -0.7, -0.15, 0.01, 0.15, 0.7, 3, 30])
"""The grid in a range with no bound."""

_SCATTERED = 2 * len(_SHARES)
"""How many starts `scattered` has. Each point of each parameter's grid is in two of them."""

_HELD = 2**22
"""About how many numbers the optimisers of a profile hold at once."""


class Profile(NamedTuple):
    """One parameter's profile of the loss for each of N objectives, at the G points of a grid.

    Attributes:
        losses: [N, G]: the loss with the other parameters roughly fitted, or inf if there is none.
        positions: [N, G, P]: the coordinates at which each loss was reached.
        promise: [N, G]: at a local minimum other than the best fit's own, the lowest loss that may
            lie near it; and elsewhere inf.
    """

    losses: np.ndarray
    positions: np.ndarray
    promise: np.ndarray


def profile(pool: Pool, entries: slice, starts: np.ndarray, best: Descent, units: Any) -> Profile:
    """Hold one parameter at each point of a grid over its range, and roughly fit the others.

    Args:
        pool: The N objectives. Any in which the parameter is fixed gets losses of inf.
        entries: The parameter's place in a position. Several entries move together.
        starts: The positions [N, P] from which the other parameters start.
        best: Each objective's best optimum so far, with which the profile is compared.
        units: The scale of each coordinate, [N, P].
    """
    positions = np.repeat(starts[:, None], len(_SHARES), 1)
    free = np.zeros(len(starts), bool)
    for space, sharing in _by_space(pool):
        positions[sharing, :, entries] = _grid(space, entries)
        free[sharing] = space.estimated[entries].any()
    held = units.copy()
    held[:, entries] = 0
    losses, positions = _sketched(pool, positions, held, free, best.loss)
    return Profile(losses, positions, _promise(pool, entries, losses, positions, best))


def scattered(pool: Pool, starts: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Descend roughly from starts all over the space, and return the ends [N, K, P], best first.

    A profile moves one parameter at a time, and gives up on a point whose loss falls slowly. That
    fails where the way to the best optimum leads across a plateau. So here all parameters with a
    range are spread over their grids together, the weights of `starts` [N, P] move by a few
    `units`, and no descent is given up.
    """
    rng, weights = np.random.default_rng(0), list(pool.first.space.weights)
    positions = np.repeat(starts[:, None], _SCATTERED, 1)
    moves = 2 * rng.normal(size=(_SCATTERED, len(weights)))
    positions[..., weights] += moves * units[:, None, weights]
    for entries in (slice(*ends) for ends in pool.first.space.searched):
        points = rng.permutation(_SCATTERED) % len(_SHARES)
        for space, sharing in _by_space(pool):
            positions[sharing, :, entries] = _grid(space, entries)[points]
    everyone = np.ones(len(starts), bool)
    losses, positions = _sketched(pool, positions, units, everyone, np.full(len(starts), np.nan))
    return np.take_along_axis(positions, np.argsort(losses, 1)[..., None], 1)


def _sketched(
    pool: Pool, starts: np.ndarray, units: np.ndarray, wanted: np.ndarray, to_beat: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Descend roughly from K starts for each objective, and return the losses and the positions.

    Args:
        pool: The N objectives.
        starts: The positions [N, K, P].
        units: The scale of each coordinate, [N, P]. One of 0 is held.
        wanted: A mask of the objectives to descend. The others get losses of inf.
        to_beat: For each objective, a loss such that a descent which will clearly not reach it is
            given up; or NaN.
    """
    positions, losses = starts.copy(), np.full(starts.shape[:2], np.inf)
    members, points = np.nonzero(np.broadcast_to(wanted[:, None], losses.shape))
    plan = annealing.sketch(pool.first, pool.settings)
    chunk = max(_HELD // (starts.shape[2] + 10) // 40, 1)
    for first in range(0, len(members), chunk):
        rows, columns = members[first : first + chunk], points[first : first + chunk]
        some = Starts(rows, starts[rows, columns], units[rows], to_beat[rows])
        found = pool.run(some, plan, "Searching")
        losses[rows, columns] = np.nan_to_num(found.loss, nan=np.inf)
        positions[rows, columns] = found.position
    return losses, positions


def _by_space(pool: Pool) -> list[tuple[ParameterSpace, list[int]]]:
    """Return each distinct space of parameters, with the indices of the objectives that have it."""
    groups: dict[int, tuple[ParameterSpace, list[int]]] = {}
    for i, objective in enumerate(pool.objectives):
        groups.setdefault(id(objective.space), (objective.space, []))[1].append(i)
    return list(groups.values())


def _grid(space: ParameterSpace, entries: slice) -> np.ndarray:
    """Return a grid over the range of the parameter at `entries`, in unconstrained coordinates.

    It has a row for each point, in rising order of the parameter's value.
    """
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
    """Return a lower bound on the loss near each local minimum of a profile, and inf elsewhere.

    The profile over the parameter at `entries` has `losses` [N, G] at `positions` [N, G, P], and
    the result is [N, G]. The optimum `best` is inserted as one more point, so a minimum that it
    already occupies does not count. If the profile is convex there, the true minimum lies no
    further below a grid point than the higher neighbour lies above it.
    """
    everywhere = np.concatenate([positions, best.position[:, None]], 1)
    values = np.empty(everywhere.shape)
    for space, members in _by_space(pool):
        values[members] = space.constrain(everywhere[members])
    order = np.argsort(values[..., entries].mean(-1), 1)
    curve = np.column_stack([losses, np.nan_to_num(best.loss, nan=np.inf)])
    curve = np.take_along_axis(curve, order, 1)
    padded = np.pad(curve, ((0, 0), (1, 1)), mode="reflect")
    left, right = padded[:, :-2], padded[:, 2:]
    rounding = pool.settings.tolerance
    with np.errstate(invalid="ignore"):
        rise = np.maximum(left, right) - curve
        minima = (curve <= np.minimum(left, right)) & (rise > rounding)
        promise = np.where(minima, curve - rise, np.inf)
    return np.take_along_axis(promise, np.argsort(order, 1), 1)[:, :-1]
