"""The search for an objective's best optimum, and for others that are nearly as good."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from irlnx.estimation.optimise import (
    annealing,
    devices,
    early_stopping,
    jumps,
    kinks,
    profiles,
    ridges,
    rounds,
    scaling,
    steps,
)
from irlnx.estimation.optimise.continuation import approach
from irlnx.estimation.optimise.landscape import MOST_POPULATIONS, Landscape
from irlnx.estimation.optimise.pool import Pool, Starts
from irlnx.estimation.optimise.search import Descent
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.options import Settings
from irlnx.progress import Report
from irlnx.pytree import member, where

NEGLIGIBLE_GAIN = 1e-3
"""A log-likelihood gain too small to matter: that of moving 0.045 standard errors."""

PLAUSIBLE = 6.0
"""How far below the best, in log-likelihood, an optimum is still looked for: p = 0.0005."""

_DIPS = 2
"""The most dips in one parameter's profile that are followed."""

_LITTLE = 0.05
"""The share of a reward at which the slope towards it is judged."""

NOT_REJECTED = 1.92
"""How far below the best in log-likelihood a 95% likelihood-ratio test accepts a value."""

_RESCALINGS, _GUESSES, _ESCAPES = 2, 8, 6


class Optima(NamedTuple):
    """Where the descents of one objective ended; or of several, along a first axis.

    Attributes:
        best: The best of them.
        ends: All of them: from the given start, from the restarts, and then those of the search.
            The loss is NaN where there was none.
        unit: The units in which the search began.
        falls_away: Which entries of the agent's are known to fit worse as they go to infinity.
        rejects: Which entries of the agent's fit more than `NOT_REJECTED` worse somewhere in their
            range, with the rest fitted again. An entry that has `no_slope` at the best optimum is
            checked by full descents, even with no search. Any other is judged by the rough profile
            of the search.
        doubtful: Whether the search may have missed the best optimum. It was still finding better
            points when it had to stop, or it could not find its best one a second time.
    """

    best: Descent
    ends: Descent
    unit: np.ndarray
    falls_away: np.ndarray
    rejects: np.ndarray | np.bool_ = np.False_
    doubtful: np.ndarray | np.bool_ = np.False_


def minimise(
    objectives: Sequence[Objective], starts: np.ndarray, settings: Settings, report: Report
) -> Optima:
    """The optima of each objective, found from its row of unconstrained `starts`."""

    def share(at: np.ndarray) -> Optima:
        if not settings.stops_early:
            return _Search([objectives[i] for i in at], settings, report).run(starts[at])
        ends = [early_stopping.descend(objectives[i], starts[i], settings, report) for i in at]
        best = jax.tree.map(lambda *x: np.stack(x), *ends)
        none = np.zeros(best.unit.shape, bool)
        return Optima(best, member(best, np.s_[:, None]), best.unit, none, none, none.any(1))

    with settings.precision():
        return devices.over_hosts(share, len(objectives))


def losses(objectives: Sequence[Objective], positions: np.ndarray, settings: Settings) -> Any:
    """Each objective's loss at its row of `positions`, by the program that `minimise` compiles."""

    def share(at: np.ndarray) -> np.ndarray:
        pool = Pool([objectives[i] for i in at], settings, lambda *_: None)
        return pool.evaluate(positions[at], [x.counts for x in pool.objectives]).loss

    return devices.over_hosts(share, len(objectives))


class _Search:
    """This process's objectives, and the best descent of each so far."""

    best: Descent

    def __init__(self, objectives: Sequence[Objective], settings: Settings, report: Report) -> None:
        self.pool, self.settings = Pool(objectives, settings, report), settings
        self.plan, self.space = annealing.plan(self.pool.first, settings), objectives[0].space
        self.defaults = self.space.defaults / np.asarray(self.space.scale)[list(self.space.weights)]
        self.sizes = np.array([np.sum(x.counts) for x in objectives], np.float64)
        self.estimated = np.array([x.space.estimated for x in objectives])
        self.exact = annealing.plan(self.pool.first, settings._replace(anneal=False))
        self.ends: list[Descent] = []
        self.rejects = np.zeros((len(objectives), self.space.size), bool)
        self.doubtful = np.zeros(len(objectives), bool)

    def run(self, starts: np.ndarray) -> Optima:
        size, settings = starts.shape[1], self.settings
        units = scaling.units_at(self.pool, self._neutral(starts), np.ones(starts.shape), False)
        starts = self._approached(starts, units)
        noise = np.random.default_rng(settings.seed).normal(size=(settings.restarts, size))
        tries = starts[:, None] + np.pad(noise, ((1, 0), (0, 0))) * units[:, None]
        self._descend(tries, units, np.ones(tries.shape[:2], bool))
        self._keep_start(starts, units)
        falls_away = np.zeros(starts.shape, bool)
        if settings.search:
            falls_away = self._search(starts, units)
            self._mirrored(units)
        else:
            self._escaped(self._neutral(starts), units)
        for _ in range(_RESCALINGS):
            larger = scaling.units_at(self.pool, self.best.position, self.best.unit, True)
            if not (changed := (larger != self.best.unit).any(1)).any():
                break
            before = self.best.loss
            self._descend(self.best.position[:, None], larger, changed[:, None])
            if np.array_equal(before, self.best.loss, equal_nan=True):
                break
        if settings.max_steps and settings.optimizer is None:
            if settings.search:
                self._try_steps()
                self._evolve()
            self._follow_kinks()
            self._bracket_steps()
        padding = self._most_ends - len(self.ends)
        ends = self.ends + [self.best._replace(loss=np.nan * self.best.loss)] * padding
        stacked = jax.tree.map(lambda *x: np.stack(x, 1), *ends)
        return Optima(self.best, stacked, units, falls_away, self.rejects, self.doubtful)

    @property
    def _most_ends(self) -> int:
        """All hosts must give arrays of one shape."""
        dips = _DIPS * len(self.space.searched) * (1 + self.pool.first.two_sided)
        rugged = MOST_POPULATIONS * rounds.MOST_ROUNDS
        rugged += (1 + steps.BEST) * len(self.space.searched)
        if not (self.pool.first.rugged or self.pool.first.has_jumps):
            rugged = 0
        return self.settings.restarts + 6 + dips + rugged + _RESCALINGS + _ESCAPES

    @property
    def _flat(self) -> np.ndarray:
        """[N, P]: which of the entries that are estimated have no slope at the best optimum."""
        return self.estimated & self.best.no_slope & np.isfinite(self.best.loss)[:, None]

    def _neutral(self, starts: np.ndarray) -> np.ndarray:
        """`starts`, with the reward's weights where its model would have them start."""
        neutral, weights = starts.copy(), list(self.space.weights)
        neutral[:, weights] = self.defaults
        return neutral

    def _approached(self, starts: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Fit the neutral weights to any easier objectives, and move the starts that had them."""
        neutral = self._neutral(starts)
        fresh = (starts == neutral).all(1, keepdims=True)
        if not fresh.any() and not self.settings.search:
            return starts
        moved = approach(self.pool, neutral, units)
        self.defaults = moved[:, list(self.space.weights)]
        return np.where(fresh, moved, starts)

    def _keep_start(self, starts: np.ndarray, units: np.ndarray) -> None:
        """Where annealing has ended below the weights that a caller gave, descend without it."""
        given = np.flatnonzero((self._neutral(starts) != starts).any(1))
        if not (given.size and self.pool.first.anneals and self.settings.anneal):
            return
        lost = np.zeros((len(starts), 1), bool)
        lost[given] = self.pool.probe(given, starts[given, None]).loss < self.best.loss[given, None]
        self._descend(starts[:, None], units, lost, self.exact)

    def _feasible(self, starts: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Where there is no likelihood yet, look for weights that have one, and descend from them.

        With no discount, a soft agent's values are finite only once each step costs enough.
        """
        lost, weights = np.isnan(self.best.loss), list(self.space.weights)
        found, rng, starts = np.zeros_like(lost), np.random.default_rng(0), starts.copy()
        for _ in range(_GUESSES if weights and lost.any() else 0):
            for move in np.outer([1, -1], 10 * rng.normal(size=len(weights))):
                guess = starts.copy()
                guess[:, weights] += move * units[:, weights]
                losses = self.pool.evaluate(guess, [x.counts for x in self.pool.objectives]).loss
                new = lost & ~found & np.isfinite(losses)
                starts[new], found = guess[new], found | new
            if np.array_equal(found, lost):
                break
        self._descend(starts[:, None], units, found[:, None])
        return starts

    def _escaped(self, starts: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Where a descent has not left these weights, try random ones, and start from the best.

        A variance or a range is the same for r and -r, so a reward of zero has no gradient.
        """
        weights = list(self.space.weights)
        stuck = np.zeros(len(starts), bool)
        for end in self.ends if weights and self.settings.max_steps else ():
            near = abs(end.position - starts) <= self.settings.tolerance * units
            stuck |= near[:, weights].all(1) & np.isfinite(end.loss)
        moves = np.zeros((_ESCAPES // 2, starts.shape[1]))
        moves[:, weights] = np.random.default_rng(0).normal(size=(len(moves), len(weights)))
        tries = starts[:, None] + np.concatenate([moves, -moves]) * units[:, None]
        self._descend(tries, units, stuck[:, None].repeat(_ESCAPES, 1))
        return np.where(stuck[:, None], self.best.position, starts)

    def _search(self, starts: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Search from neutral weights, and say which profiles rise towards infinity."""
        neutral = self._neutral(starts)
        self._descend(neutral[:, None], units, (neutral != starts).any(1, keepdims=True))
        neutral = self._feasible(self._escaped(neutral, units), units)
        falls_away, self.rejects = self._profiled(neutral, units)
        if self.pool.first.two_sided and (weights := list(self.space.weights)):
            # All the profiles left zero on one side. On the other, gains are losses.
            opposite = neutral.copy()
            opposite[:, weights] = -self.best.position[:, weights]
            also_falls_away, also_rejects = self._profiled(opposite, units)
            falls_away &= also_falls_away
            self.rejects &= also_rejects
        return falls_away

    def _profiled(self, neutral: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Descend from the dips of each profile, and return `falls_away` and `rejects`."""
        pool = self.pool
        falls_away, rejects = np.zeros((2, *neutral.shape), bool)
        if self.settings.optimizer is not None:
            pool = Pool(pool.objectives, self.settings._replace(optimizer=None), pool.report)
        for entries in (slice(*ends) for ends in self.space.searched):
            found = profiles.profile(pool, entries, neutral, self.best, units)
            lowest = np.argsort(np.where(found.promise < np.inf, found.losses, np.inf), 1)[
                :, :_DIPS
            ]
            promise = np.take_along_axis(found.promise, lowest, 1)
            limit = np.nan_to_num(self.best.loss + PLAUSIBLE / self.sizes, nan=np.inf)
            positions = np.take_along_axis(found.positions, lowest[..., None], 1)
            self._descend(positions, units, promise < limit[:, None])
            drops = (found.losses - self.best.loss[:, None]) * self.sizes[:, None]
            rejects[:, entries] = (np.isfinite(drops) & (drops > NOT_REJECTED)).any(1)[:, None]
            worse = drops[:, [0, -1]] > 0.1
            bounded = np.isfinite([self.space.low[entries.start], self.space.high[entries.start]])
            falls_away[:, entries] = (worse | bounded).all(1, keepdims=True)
        return falls_away, rejects

    def _mirrored(self, units: np.ndarray) -> None:
        """Descend from the opposite of the best reward too, if a little of that beats none.

        Under a maximum, r and -r make later selves choose otherwise however small r is. So the loss
        can fall on both sides of zero. Smoothing would hide that, and lead back to the first side.
        """
        weights = np.isin(np.arange(self.space.size), self.space.weights)
        if self.pool.first.smooth or not weights.any() or not self.settings.max_steps:
            return
        zero, near = (np.where(weights, x, 1) * self.best.position for x in (0, -_LITTLE))
        before, after = self.pool.probe(np.arange(len(zero)), np.stack([zero, near], 1)).loss.T
        self._descend(near[:, None], units, (after < before)[:, None], self.exact)

    def _evolve(self) -> None:
        """Evolve populations in rounds, and descend from the best point of each."""
        if not (self.settings.evolve and rounds.suit(self.pool.first)):
            return
        if self.pool.first.rugged:
            winners, losses = rounds.far_optima(self.pool, self.best, self.sizes)
            gaps = (losses - self.best.loss[:, None]) * self.sizes[:, None]
            self._descend(winners, self.best.unit, gaps < NOT_REJECTED, self.exact)
        state = rounds.Rounds(self.pool, self.best, self.sizes)
        for turn in range(rounds.MOST_ROUNDS):
            if not state.going.any():
                break
            before = self.best
            winners, losses = state.evolve(before, self._flat, turn)
            # A point that is only a little worse than the best is that optimum again.
            gaps = (losses - before.loss[:, None]) * self.sizes[:, None]
            rivals = state.rugged & (gaps > rounds.NOTICEABLE) & (gaps < NOT_REJECTED)
            ends = self._descend(winners, before.unit, (gaps < 0) | rivals, self.exact)
            state.record(before, self.best, self._flat, np.fmin(losses, ends))
        self.doubtful |= state.doubtful

    def _landscape(self, i: int) -> Landscape:
        return Landscape(self.pool.objectives[i].space, self.best.unit[i], self.pool.losses(i))

    def _scans(self) -> Iterator[tuple[int, dict[int, steps.Scan]]]:
        """Yield each single number that has a range, with its scans where it has no slope."""
        if not (self.pool.first.rugged or self.pool.first.has_jumps):
            return
        for entry in [first for first, end in self.space.searched if end == first + 1]:
            scans = {
                i: steps.scan(self._landscape(i), member(self.best, i), entry, self.sizes[i])
                for i in np.flatnonzero(self._flat[:, entry]).tolist()
            }
            yield entry, scans

    def _try_steps(self) -> None:
        """Descend from the best other steps of each parameter that has no slope."""
        for _, scans in self._scans():
            positions, real = steps.starts(self.best, scans)
            self._descend(positions, self.best.unit, real, self.exact)

    def _bracket_steps(self) -> None:
        """Move each parameter with no slope to the middle of its step, and see if it `rejects`."""
        for entry, scans in self._scans():
            plans = [self.exact, self.plan]
            highest = steps.profile_maximum(self.pool, self.best, scans, entry, plans)
            rejects = (highest - self.best.loss) * self.sizes > NOT_REJECTED
            position = self.best.position.copy()
            for i, scan in scans.items():
                position[i, entry], self.rejects[i, entry] = scan.centre, rejects[i]
            self.best = self.best._replace(position=position)

    def _follow_kinks(self) -> None:
        """Where L-BFGS has stopped on kinks that annealing leaves, go on by full BFGS."""
        best, settings = self.best, self.settings
        if not self.pool.first.keeps_kinks or self.space.nuisance:
            return
        stuck = jumps.on_kink(self.pool, best)
        if self.space.size > kinks.MOST_PARAMETERS:
            self.doubtful |= stuck
            return
        positions = best.position.astype(np.float64)
        for i in np.flatnonzero(stuck).tolist():
            positions[i], ended = kinks.descend(
                self.pool.loss_and_gradient(i),
                positions[i],
                best.unit[i].astype(np.float64),
                negligible=0.01 * NEGLIGIBLE_GAIN / self.sizes[i],
                max_steps=settings.max_steps * (1 + self.space.size // 100),
            )
            self.doubtful[i] |= not ended
        self._descend(positions[:, None], best.unit, stuck[:, None], self.exact)

    def _descend(
        self, positions: np.ndarray, units: np.ndarray, wanted: np.ndarray, plan: Any = None
    ) -> np.ndarray:
        """Descend from those of `positions`, [N, K, P], that are `wanted`, and keep the best.

        Returns:
            [N, K]: the loss at which each descent ended, and NaN where there was none.
        """
        if not wanted.any():
            return np.full(wanted.shape, np.nan)
        members, place = np.nonzero(wanted)[0], np.cumsum(wanted).reshape(wanted.shape) - 1
        starts = Starts(members, positions[wanted], units[members])
        negligible = NEGLIGIBLE_GAIN / self.sizes[members]
        found = ridges.descend(self.pool, starts, plan or self.plan, negligible)
        if self.pool.first.has_jumps and self.settings.max_steps and not self.settings.optimizer:
            found = jumps.stepped_back(self.pool, members, found, self.sizes[members], NOT_REJECTED)
        # Where optima are equally good the earlier stays, as does a start along a flat direction.
        margin = np.minimum(10 * self.settings.tolerance, NEGLIGIBLE_GAIN / self.sizes)
        for at, real in zip(place.T, wanted.T, strict=True):
            end = member(found, at)._replace(loss=np.where(real, found.loss[at], np.nan))
            if not self.ends:
                self.best = end
            better = end.loss < np.nan_to_num(self.best.loss, nan=np.inf) - margin
            self.best = where(better, end, self.best)
            self.ends.append(end)
        return np.where(wanted, found.loss[place], np.nan)
