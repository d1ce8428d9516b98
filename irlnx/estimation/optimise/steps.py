"""A scan over a parameter in which the loss is piecewise constant. Each piece is called a step.

Under the max backup a belief matters only through the choices that it ascribes to later selves. Its
gradient is zero everywhere, so neither a descent nor the curvature says anything about it.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from irlnx.estimation.optimise.annealing import Stages
from irlnx.estimation.optimise.landscape import Landscape
from irlnx.estimation.optimise.pool import Pool, Starts
from irlnx.estimation.optimise.search import Descent

BEST = 6
"""How many of the steps with the lowest losses a scan keeps."""

_WORST = 3
"""How many of the steps with the highest losses a scan keeps."""

_POINTS = 256
"""How many points of the parameter's range a scan evaluates."""

_SAME = 1e-6
"""Log-likelihoods that differ by less than this lie on one step."""


class Scan(NamedTuple):
    """The flat pieces, or steps, of the loss along one parameter, with the others at an optimum.

    Attributes:
        centre: The parameter's coordinate in the middle of the optimum's own step.
        best: [K, P]: a position on each of the other steps with the lowest losses.
        worst: [K, P]: a position on each of the steps with the highest losses.
    """

    centre: float
    best: np.ndarray
    worst: np.ndarray


def scan(landscape: Landscape, optimum: Descent, entry: int, decisions: float) -> Scan:
    """Evaluate the loss across the range of parameter `entry`, and find its flat pieces, or steps.

    The other parameters are held at `optimum`. `decisions` is the number of decisions, which turns
    a difference in the loss into one in log-likelihood.
    """
    positions = np.tile(optimum.position, (_POINTS + 1, 1))
    shares = np.broadcast_to((np.arange(_POINTS)[:, None] + 0.5) / _POINTS, positions[1:].shape)
    positions[1:, entry] = landscape.positions(landscape.across(shares))[:, entry]
    losses = landscape.losses_at(positions)
    gaps = (losses[1:] - losses[0]) * decisions
    positions = positions[1:]
    same = max(_SAME, 10 * np.finfo(optimum.loss.dtype).eps * abs(losses[0]) * decisions)
    with np.errstate(invalid="ignore"):
        runs = np.split(np.arange(_POINTS), np.flatnonzero(abs(np.diff(gaps)) > same) + 1)
    middles = np.array([run[len(run) // 2] for run in runs])
    own = abs(gaps[middles]) <= same
    centre = optimum.position[entry]
    if own.any() and not own.all():
        lengths = np.array([len(run) for run in runs])
        centre = positions[middles[np.argmax(own * lengths)], entry]
    others = middles[~own & np.isfinite(gaps[middles])]
    others = others[np.argsort(gaps[others])]
    return Scan(centre, positions[others[:BEST]], positions[others[-_WORST:]])


def profile_maximum(
    pool: Pool, best: Descent, scans: Mapping[int, Scan], entry: int, plans: list[list[Stages]]
) -> np.ndarray:
    """Return each objective's highest profile loss over the worst steps of parameter `entry`.

    The parameter is held on each of the worst steps in the objective's scan, and the others are
    fitted again. On each step, the lowest loss that any of the `plans` reaches counts. An objective
    that is not in `scans` gets the loss of its optimum `best`.
    """
    highest = best.loss.copy()
    members = np.array([i for i, found in scans.items() for _ in found.worst], int)
    if members.size:
        held = best.unit[members]
        held[:, entry] = 0
        some = Starts(members, np.concatenate([found.worst for found in scans.values()]), held)
        losses = np.fmin.reduce([pool.run(some, plan, "Searching").loss for plan in plans])
        np.fmax.at(highest, members, losses)
    return highest
