"""Rounds of evolution round each objective's best optimum, and when there have been enough."""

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

_QUIET_ROUNDS = 3
"""The most rounds in a row that find nothing better."""

_AGREEING = 2
"""How many populations must end at a rugged loss's best optimum, if the loss is smooth there."""

_FEW_DECISIONS = 500
"""With fewer decisions than this, many small jumps lie within a standard error of an optimum."""

_MOST_PARAMETERS, _MOST_WORK = 12, 2**16
"""The most parameters, and numbers updated by an evaluation, for which populations are evolved."""


def suit(objective: Objective) -> bool:
    """Whether this objective needs rounds of evolution, and is small enough for them."""
    small = objective.space.size <= _MOST_PARAMETERS and objective.work <= _MOST_WORK
    return small and (objective.rugged or objective.has_jumps)


def far_optima(pool: Pool, best: Descent, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Evolve a population with each parameter that has no upper bound held at a large value.

    With few decisions the likelihood may be highest in a limit, such as that of an infinite loss
    aversion. The way there is narrow, so a population that is free to move seldom finds it.

    Returns:
        Each population's best position, [N, K, P], and its loss, or inf where there is none.
    """
    space = pool.first.space
    entries = [
        first for first, end in space.searched if end == first + 1 and np.isinf(space.high[first])
    ]
    winners = np.repeat(best.position[:, None], len(entries), 1)
    losses = np.full(winners.shape[:2], np.inf)
    for i, loss in enumerate(best.loss):
        if not np.isfinite(loss):
            continue
        rng, own = np.random.default_rng(pool.settings.seed), member(best, i)
        own_space, tolerance = pool.objectives[i].space, 5 * NOTICEABLE / sizes[i]
        landscape = Landscape(own_space, own.unit, pool.losses(i))
        for j, entry in enumerate(entries):
            if own_space.estimated[entry]:
                points = landscape.held_far(own.position, entry, rng)
                point, losses[i, j] = evolution.evolve(
                    landscape.losses, points, rng, tolerance, own.loss, thorough=False
                )
                winners[i, j] = landscape.positions(point)
    return winners, losses


class Rounds:
    """The state of the rounds for N objectives, which have `sizes` decisions.

    A `rugged` objective gets populations near its best optimum, and one that is scattered. Any
    other gets only the first kind, and only if its loss jumps down near that optimum. If it has few
    decisions and its optimum is on the edge of a jump, it gets several rounds of them.

    Attributes:
        going: Which objectives need another round.
        doubtful: Which gained in the last round, or have an optimum that only one population found.
    """

    def __init__(self, pool: Pool, best: Descent, sizes: np.ndarray) -> None:
        self.pool, self.sizes, self.rugged = pool, sizes, pool.first.rugged
        self.going, self.doubtful = np.isfinite(best.loss), np.zeros(len(sizes), bool)
        self._improved = np.zeros(len(sizes), bool)
        self._agreeing, self._quiet = np.zeros(len(sizes)), np.zeros(len(sizes))

    def evolve(self, best: Descent, flat: np.ndarray, turn: int) -> tuple[np.ndarray, np.ndarray]:
        """Run one round, given which entries are `flat` at each objective's `best` optimum.

        Returns:
            Each population's best position, [N, K, P], and its loss, or inf where there is none.
        """
        pool, members = self.pool, np.flatnonzero(self.going)
        winners = np.repeat(best.position[:, None], MOST_POPULATIONS, 1)
        losses = np.full(winners.shape[:2], np.inf)
        axes = jumps.error_axes(pool, members, member(best, members), self.sizes[members])
        if not self.rugged:
            drops = jumps.drops_nearby(pool, members, member(best, members), axes)
            members, axes = members[drops], axes[drops]
        among_jumps = self._among_jumps(best)
        for i, own_axes in zip(members.tolist(), axes, strict=True):
            rng, own = np.random.default_rng([pool.settings.seed, turn]), member(best, i)
            landscape = Landscape(pool.objectives[i].space, own.unit, pool.losses(i))
            populations = landscape.near(own.position, own_axes, flat[i], rng)
            careful = self.rugged or among_jumps[i]
            if careful and jumps.on_kink(pool, own):
                populations = [landscape.blurred(points, rng) for points in populations]
            if self.rugged:
                populations.append(landscape.scattered(own.position, rng))
            # A rugged loss's populations are counted, so each must show where it ended.
            tolerance = (0.5 if careful else 2) * NOTICEABLE / self.sizes[i]
            for j, points in enumerate(populations):
                point, loss = evolution.evolve(
                    landscape.losses, points, rng, tolerance, own.loss, thorough=turn > 0
                )
                winners[i, j], losses[i, j] = landscape.positions(point), loss
        return winners, losses

    def record(self, before: Descent, best: Descent, flat: np.ndarray, losses: np.ndarray) -> None:
        """Decide who goes on, from the optima `before` and after a round and its final `losses`."""
        gained = (before.loss - best.loss) * self.sizes > NOTICEABLE
        self._quiet = np.where(gained, 0, self._quiet + 1)
        if not self.rugged:
            searched = np.isfinite(losses).any(1) & self._among_jumps(best)
            self.going, self.doubtful = gained | (searched & (self._quiet <= _QUIET_ROUNDS)), gained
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
        """Say which optima are likely to have others close by, on the edges of other jumps."""
        return jumps.on_kink(self.pool, best) & (self.sizes < _FEW_DECISIONS)
