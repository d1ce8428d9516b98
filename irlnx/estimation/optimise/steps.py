"""A scan over a parameter of which the loss is a step function.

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

BEST, _WORST = 6, 3
"""How many of the best steps, and of the worst, a scan keeps."""

_POINTS = 256

_SAME = 1e-6
"""Log-likelihoods that differ by less than this lie on one step."""


class Scan(NamedTuple):
    """The steps of the loss along one entry, with the others held at an optimum.

    Attributes:
        centre: The entry's coordinate in the middle of the optimum's own step.
        best: [K, P]: a position on each of the best other steps.
        worst: [K, P]: a position on each of the worst.
    """

    centre: float
    best: np.ndarray
    worst: np.ndarray


def scan(landscape: Landscape, optimum: Descent, entry: int, decisions: float) -> Scan:
    """Evaluate the loss across the whole range of this entry, and group the points into steps."""
    positions = np.tile(optimum.position, (_POINTS + 1, 1))
    shares = np.broadcast_to((np.arange(_POINTS)[:, None] + 0.5) / _POINTS, positions[1:].shape)
    positions[1:, entry] = landscape.positions(landscape.across(shares))[:, entry]
    losses = landscape.losses_at(positions)
    gaps, positions = (losses[1:] - losses[0]) * decisions, positions[1:]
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


def starts(best: Descent, scans: Mapping[int, Scan]) -> tuple[np.ndarray, np.ndarray]:
    """The best steps of these members as positions [N, BEST, P], and which of those are real."""
    positions = np.repeat(best.position[:, None], BEST, 1)
    real = np.zeros(positions.shape[:2], bool)
    for i, found in scans.items():
        positions[i, : len(found.best)], real[i, : len(found.best)] = found.best, True
    return positions, real


def profile_maximum(
    pool: Pool, best: Descent, scans: Mapping[int, Scan], entry: int, plans: list[list[Stages]]
) -> np.ndarray:
    """Each member's highest loss on its worst steps, once the other entries are fitted again.

    On each step the lowest loss that any of the `plans` reaches counts.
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
