"""Rounds of differential evolution around each objective's best optimum, and when to stop them."""

import numpy as np

from irlnx.estimation.optimise import evolution, jumps
from irlnx.estimation.optimise.landscape import MOST_POPULATIONS, Landscape
from irlnx.estimation.optimise.pool import Pool
from irlnx.estimation.optimise.search import Descent
from irlnx.likelihood.objective import Objective
from irlnx.pytree import member

NOTICEABLE = 0.01
"""A difference in log-likelihood that shows two optima to be different ones."""

MOST_ROUNDS = 6
"""The most rounds of evolution in one search."""

_QUIET_ROUNDS = 3
"""The most rounds in a row that find nothing better."""

_AGREEING = 2
"""How many populations must end at a rugged loss's best optimum, if the loss is smooth there."""

_FEW_DECISIONS = 500
"""With fewer decisions than this, many small jumps lie within a standard error of an optimum."""

_MOST_PARAMETERS = 12
"""The most parameters for which populations are evolved."""

_MOST_WORK = 2**16
"""The most numbers that an evaluation may update, for populations to be evolved."""


def suit(objective: Objective) -> bool:
    """Tell whether an objective suits differential evolution as a search for its best optimum.

    It must have few parameters and be cheap to evaluate, and its loss must have jumps or be rugged,
    with many local optima.
    """
    small = objective.space.size <= _MOST_PARAMETERS and objective.hints.work <= _MOST_WORK
    return small and (objective.hints.rugged or objective.hints.has_jumps)


def far_optima(pool: Pool, best: Descent, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Look for optima near infinity, by evolution with each parameter in turn held large.

    There is a population for each of the K ranged scalar parameters that have no upper bound. With
    few decisions the likelihood may be highest in a limit, such as that of an infinite loss
    aversion. The way there is narrow, so a population that is free to move seldom finds it. `best`
    has each objective's best optimum so far, and `sizes` its number of decisions.

    Returns:
        Each population's best position, [N, K, P], and its loss, or inf where none was evolved.
    """
    space = pool.first.space
    entries = [
        first for first, end in space.searched if end == first + 1 and np.isinf(space.high[first])
    ]
    winners, losses = _no_winners(best, len(entries))
    for i in np.flatnonzero(np.isfinite(best.loss)).tolist():
        rng = np.random.default_rng(pool.settings.seed)
        landscape = Landscape(pool, i, best.unit[i])
        tolerance = 5 * NOTICEABLE / sizes[i]
        for j, entry in enumerate(entries):
            if landscape.space.estimated[entry]:
                points = landscape.held_far(best.position[i], entry, rng)
                winners[i, j], losses[i, j] = evolution.evolve(
                    landscape, points, rng, tolerance, best.loss[i], thorough=False
                )
    return winners, losses


def _no_winners(best: Descent, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return placeholders for `count` runs of differential evolution on each of N objectives.

    They are the positions of `best` repeated as [N, count, P], and losses [N, count] of inf.
    """
    return np.repeat(best.position[:, None], count, 1), np.full((len(best.loss), count), np.inf)


class Rounds:
    """The state of the rounds of differential evolution for a pool's N objectives.

    A `rugged` objective gets populations near its best optimum, and one that is scattered. Any
    other gets only the first kind, and only if its loss jumps down near that optimum. If it has few
    decisions and its optimum is on the edge of a jump, it gets several rounds of them.

    Args:
        pool: The objectives.
        best: Each one's best optimum before the first round.
        sizes: Each one's number of decisions.

    Attributes:
        going: Which objectives need another round.
        doubtful: Which gained in the last round, or have an optimum that only one population found.
    """

    def __init__(self, pool: Pool, best: Descent, sizes: np.ndarray) -> None:
        """Start with a round due for each objective whose optimum in `best` has a finite loss."""
        self.pool, self.sizes = pool, sizes
        self.rugged = pool.first.hints.rugged
        self.going = np.isfinite(best.loss)
        self.doubtful = np.zeros(len(sizes), bool)
        self._improved = np.zeros(len(sizes), bool)
        self._agreeing, self._quiet = np.zeros(len(sizes)), np.zeros(len(sizes))

    def evolve(self, best: Descent, flat: np.ndarray, turn: int) -> tuple[np.ndarray, np.ndarray]:
        """Run round number `turn` of differential evolution, for the objectives that need it.

        The populations start around each objective's `best` optimum. `flat` [N, P] marks the
        entries whose gradient is zero there.

        Returns:
            Each population's best position, [N, K, P], and its loss, or inf where none was evolved.
        """
        pool = self.pool
        members = np.flatnonzero(self.going)
        winners, losses = _no_winners(best, MOST_POPULATIONS)
        axes = jumps.error_axes(pool, members, member(best, members), self.sizes[members])
        if not self.rugged:
            drops = jumps.drops_nearby(pool, members, member(best, members), axes)
            members, axes = members[drops], axes[drops]
        among_jumps = self._among_jumps(best)
        for i, own_axes in zip(members.tolist(), axes, strict=True):
            rng = np.random.default_rng([pool.settings.seed, turn])
            own = member(best, i)
            landscape = Landscape(pool, i, own.unit)
            populations = landscape.near(own.position, own_axes, flat[i], rng)
            careful = self.rugged or among_jumps[i]
            if careful and jumps.on_kink(pool, own):
                populations = [landscape.blurred(points, rng) for points in populations]
            if self.rugged:
                populations.append(landscape.scattered(own.position, rng))
            # A rugged loss's populations are counted, so each must show where it ended.
            tolerance = (0.5 if careful else 2) * NOTICEABLE / self.sizes[i]
            for j, points in enumerate(populations):
                winners[i, j], losses[i, j] = evolution.evolve(
                    landscape, points, rng, tolerance, own.loss, thorough=turn > 0
                )
        return winners, losses

    def record(self, before: Descent, best: Descent, flat: np.ndarray, losses: np.ndarray) -> None:
        """Update `going`, which objectives need another round, and `doubtful`, after a round.

        Args:
            before: Each objective's best optimum before the round.
            best: Its best optimum after the round.
            flat: [N, P]: the entries whose gradient is zero at `best`.
            losses: [N, K]: the loss at which each population ended, or inf where there was none.
        """
        gained = (before.loss - best.loss) * self.sizes > NOTICEABLE
        self._quiet = np.where(gained, 0, self._quiet + 1)
        if not self.rugged:
            searched = np.isfinite(losses).any(1) & self._among_jumps(best)
            self.going = gained | (searched & (self._quiet <= _QUIET_ROUNDS))
            self.doubtful = gained
            return
        at_best = np.sum((losses - best.loss[:, None]) * self.sizes[:, None] <= NOTICEABLE, 1)
        # The population that found an optimum does not count as confirming it.
        self._agreeing = np.where(gained, np.maximum(at_best - 1, 0), self._agreeing + at_best)
        self._improved |= gained
        # Round a step or a kink there are many optima, and agreement comes too easily.
        crowded = flat.any(1) | jumps.on_kink(self.pool, best)
        self.going &= (crowded | (self._agreeing < _AGREEING)) & (self._quiet < _QUIET_ROUNDS)
        self.doubtful = gained | (self._improved & (self._agreeing == 0))

    def _among_jumps(self, best: Descent) -> np.ndarray:
        """Return a mask [N] of the objectives whose optimum in `best` probably has others nearby.

        They are those that ended on a kink or a jump of the loss, and that have few decisions.
        """
        return jumps.on_kink(self.pool, best) & (self.sizes < _FEW_DECISIONS)
