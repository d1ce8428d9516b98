"""The search for an objective's best optimum, and for others that are nearly as good."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from irlnx.estimation.optimise import (
    annealing,
    devices,
    early_stopping,
    feasible,
    jumps,
    kinks,
    plateaus,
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

_PROFILE_MINIMA = 2
"""The most local minima of one parameter's profile from which descents start."""

_LITTLE = 0.05
"""The multiple of the negated best reward that is compared with a reward of zero."""

NOT_REJECTED = 1.92
"""How far below the best in log-likelihood a 95% likelihood-ratio test accepts a value."""

_RESCALINGS = 2
"""The most times that the units are enlarged at the optimum, for another descent from it."""

_ESCAPES = 6
"""How many random starts are tried when a descent has not moved the weights at all."""


class Optima(NamedTuple):
    """The result of the search for one objective's optimum; or for several, along a first axis.

    Attributes:
        best: The end of the best descent.
        ends: The ends of all the descents: from the given start, from the restarts, and then from
            the search. The loss is NaN in a place that was not used.
        unit: The units in which the search began.
        falls_away: Which of the agent's parameters are known to fit worse towards infinity.
        rejects: Which of the agent's parameters fit more than `NOT_REJECTED` worse somewhere in
            their range, with the rest fitted again. An entry that has `no_slope` at the best
            optimum is checked by full descents, even with no search. Any other is judged by the
            rough profile of the search.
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
    """Search for the lowest loss of each objective, and return the optima stacked by objective.

    The objectives have one shape, and `starts` [N, P] has a row of unconstrained coordinates for
    each. They are shared among JAX's processes. With minibatches or held-out episodes in
    `settings`, each gets one descent with early stopping in place of the search.
    """

    def share(at: np.ndarray) -> Optima:
        """Return the optima of the objectives with the indices `at`, which this process handles."""
        if not settings.stops_early:
            return _Multistart([objectives[i] for i in at], settings, report).run(starts[at])
        ends = [early_stopping.descend(objectives[i], starts[i], settings, report) for i in at]
        best = jax.tree.map(lambda *x: np.stack(x), *ends)
        none = np.zeros(best.unit.shape, bool)
        return Optima(best, member(best, np.s_[:, None]), best.unit, none, none, none.any(1))

    with settings.precision():
        return devices.over_hosts(share, len(objectives))


def losses(objectives: Sequence[Objective], positions: np.ndarray, settings: Settings) -> Any:
    """Return each objective's loss at its own row of the unconstrained `positions` [N, P].

    It reuses the program that `minimise` compiles.
    """

    def share(at: np.ndarray) -> np.ndarray:
        """Return the losses of the objectives with the indices `at`, which this process handles."""
        pool = Pool([objectives[i] for i in at], settings, lambda *_: None)
        return pool.evaluate(positions[at], [x.counts for x in pool.objectives]).loss

    return devices.over_hosts(share, len(objectives))


class _Multistart:
    """A search by descents from many starts, for this process's N objectives at once.

    Attributes:
        best: Each objective's best descent so far.
        ends: The ends of all descents so far, each stacked over the objectives.
        weights: The indices of the reward's weights in a position.
        defaults: The neutral values of those weights, where the reward model would start them.
        sizes: Each objective's number of decisions.
        estimated: [N, P]: which entries are not held fixed.
        plan: The stages of a descent with annealing.
        exact: The stages of a descent without annealing.
        rejects: As in `Optima`.
        doubtful: As in `Optima`.
    """

    best: Descent

    def __init__(self, objectives: Sequence[Objective], settings: Settings, report: Report) -> None:
        """Set up the pool of objectives and the stages of annealing. No descent is run yet."""
        self.pool = Pool(objectives, settings, report)
        self.settings = settings
        self.space = objectives[0].space
        self.weights = list(self.space.weights)
        self.defaults = self.space.defaults / np.asarray(self.space.scale)[self.weights]
        self.sizes = np.array([np.sum(x.counts) for x in objectives], np.float64)
        self.estimated = np.array([x.space.estimated for x in objectives])
        self.plan = annealing.plan(self.pool.first, settings)
        self.exact = annealing.plan(self.pool.first, settings._replace(anneal=False))
        self.ends: list[Descent] = []
        self.rejects = np.zeros((len(objectives), self.space.size), bool)
        self.doubtful = np.zeros(len(objectives), bool)

    def run(self, starts: np.ndarray) -> Optima:
        """Run the whole search from `starts` [N, P], and return each objective's optima.

        It descends from the starts and any random restarts. With `settings.search` it then descends
        from the local minima of each ranged parameter's profile. Last, it refines the best optimum
        where the units were too small, or where the loss has kinks, jumps or flat steps.
        """
        settings = self.settings
        units = scaling.units_at(self.pool, self._neutral(starts), np.ones(starts.shape), False)
        starts = self._approached(starts, units)
        rng = np.random.default_rng(settings.seed)
        noise = rng.normal(size=(settings.restarts, self.space.size))
        tries = starts[:, None] + np.pad(noise, ((1, 0), (0, 0))) * units[:, None]
        self._descend(tries, units, np.ones(tries.shape[:2], bool))
        self._keep_start(starts, units)
        falls_away = np.zeros(starts.shape, bool)
        if settings.search:
            falls_away = self._search(starts, units)
            self._mirrored(units)
        else:
            self._feasible(self._escaped(self._neutral(starts), units), units)
        for _ in range(_RESCALINGS):
            larger = scaling.units_at(self.pool, self.best.position, self.best.unit, True)
            if not (changed := (larger != self.best.unit).any(1)).any():
                break
            before = self.best.loss
            self._descend(self.best.position[:, None], larger, changed[:, None])
            if np.array_equal(before, self.best.loss, equal_nan=True):
                break
        if settings.optimizer is None:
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
        """An upper bound on the number of descents of one objective in the whole search.

        The list of ends is padded to this length, since all hosts must give arrays of one shape.
        """
        objective = self.pool.first
        searched = len(self.space.searched)
        profiled = _PROFILE_MINIMA * searched * (2 if objective.hints.two_sided else 1)
        most = self.settings.restarts + 6 + profiled + _RESCALINGS + _ESCAPES
        if objective.hints.mixes_actions:
            most += _PROFILE_MINIMA
        if objective.hints.rugged or objective.hints.has_jumps:
            most += MOST_POPULATIONS * rounds.MOST_ROUNDS + (1 + steps.BEST) * searched
        return most

    @property
    def _searching_pool(self) -> Pool:
        """The pool for rough descents, which takes L-BFGS's steps whatever the optimiser is."""
        if self.settings.optimizer is None:
            return self.pool
        return Pool(self.pool.objectives, self.settings._replace(optimizer=None), self.pool.report)

    @property
    def _flat(self) -> np.ndarray:
        """A bool [N, P] of the estimated entries with exactly zero gradient at the optimum."""
        return self.estimated & self.best.no_slope & np.isfinite(self.best.loss)[:, None]

    def _neutral(self, starts: np.ndarray) -> np.ndarray:
        """Return a copy of `starts` [N, P] with the reward's weights reset to their defaults."""
        neutral = starts.copy()
        neutral[:, self.weights] = self.defaults
        return neutral

    def _approached(self, starts: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Return `starts` with the reward's weights warm-started by fits that look less far ahead.

        Those fits exist only in a sampled world. Their weights become the defaults, and replace
        those in each row of `starts` [N, P] whose weights the caller did not choose. `units` [N, P]
        scales the coordinates.
        """
        neutral = self._neutral(starts)
        fresh = (starts == neutral).all(1, keepdims=True)
        if not fresh.any() and not self.settings.search:
            return starts
        moved = approach(self.pool, neutral, units)
        self.defaults = moved[:, self.weights]
        return np.where(fresh, moved, starts)

    def _keep_start(self, starts: np.ndarray, units: np.ndarray) -> None:
        """Descend from `starts` without annealing, wherever annealing ended worse than it began.

        This applies only to objectives for which the caller chose the starting weights.
        """
        given = np.flatnonzero((self._neutral(starts) != starts).any(1))
        if not (given.size and self.pool.first.hints.anneals and self.settings.anneal):
            return
        lost = np.zeros((len(starts), 1), bool)
        lost[given] = self.pool.probe(given, starts[given, None]).loss < self.best.loss[given, None]
        self._descend(starts[:, None], units, lost, self.exact)

    def _feasible(self, starts: np.ndarray, units: np.ndarray) -> np.ndarray:
        """For objectives with no finite loss yet, look for weights with one, and descend.

        The result is `starts` [N, P], with any weights that were found put in.
        """

        def losses(positions: np.ndarray) -> np.ndarray:
            return self.pool.evaluate(positions, [x.counts for x in self.pool.objectives]).loss

        lost = np.isnan(self.best.loss)
        weights = self.space.unbounded
        starts, found = feasible.with_finite_losses(losses, starts, lost, weights, units)
        self._descend(starts[:, None], units, found[:, None])
        return starts

    def _escaped(self, starts: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Descend from random weights wherever a descent left the weights of `starts` unmoved.

        A variance or a range is the same for r and -r, so a reward of zero has no gradient. The
        result is `starts` [N, P], with each such objective's row replaced by its best position.
        """
        weights = self.weights
        if not weights:
            return starts
        stuck = np.zeros(len(starts), bool)
        for end in self.ends:
            near = abs(end.position - starts) <= self.settings.tolerance * units
            stuck |= near[:, weights].all(1) & np.isfinite(end.loss)
        moves = np.zeros((_ESCAPES // 2, starts.shape[1]))
        moves[:, weights] = np.random.default_rng(0).normal(size=(len(moves), len(weights)))
        tries = starts[:, None] + np.concatenate([moves, -moves]) * units[:, None]
        self._descend(tries, units, stuck[:, None].repeat(_ESCAPES, 1))
        return np.where(stuck[:, None], self.best.position, starts)

    def _search(self, starts: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Search globally for each objective's best optimum, and update `best` and `rejects`.

        It descends from `starts` [N, P] with the reward's weights at their defaults, and from the
        local minima of a coarse profile of the loss over each parameter that has a range. `units`
        [N, P] scales the coordinates.

        Returns:
            A bool [N, P] of the parameters with a range that fit worse towards every infinite end
            of it.
        """
        neutral = self._neutral(starts)
        self._descend(neutral[:, None], units, (neutral != starts).any(1, keepdims=True))
        neutral = self._feasible(self._escaped(neutral, units), units)
        if self.pool.first.hints.mixes_actions and not self.space.nuisance:
            ends = profiles.scattered(self._searching_pool, neutral, units)[:, :_PROFILE_MINIMA]
            self._descend(ends, units, np.ones(ends.shape[:2], bool))
        falls_away, self.rejects = self._profiled(neutral, units)
        if self.pool.first.hints.two_sided and self.weights:
            # All the profiles left zero on one side. On the other, gains are losses.
            opposite = neutral.copy()
            opposite[:, self.weights] = -self.best.position[:, self.weights]
            also_falls_away, also_rejects = self._profiled(opposite, units)
            falls_away &= also_falls_away
            self.rejects &= also_rejects
        return falls_away

    def _profiled(self, neutral: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Profile the loss over each ranged parameter, and descend from the promising local minima.

        The other parameters start each point of a profile at their values in `neutral` [N, P].

        Returns:
            Two bool arrays [N, P]. The first marks the parameters that fit worse than the best
            optimum towards every infinite end of their range. The second marks those for which a
            likelihood-ratio test rejects some value in the profile.
        """
        pool = self._searching_pool
        falls_away, rejects = np.zeros((2, *neutral.shape), bool)
        for entries in (slice(*ends) for ends in self.space.searched):
            found = profiles.profile(pool, entries, neutral, self.best, units)
            at_minima = np.where(found.promise < np.inf, found.losses, np.inf)
            lowest = np.argsort(at_minima, 1)[:, :_PROFILE_MINIMA]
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
        """Descend from a small negative multiple of the best reward, if that fits better than zero.

        Under a maximum, r and -r make later selves choose differently however small r is. So the
        loss can fall on both sides of zero. Smoothing would hide that and lead back to the first
        side, so this descent does not anneal.
        """
        if self.pool.first.hints.smooth or not self.weights:
            return
        is_weight = np.isin(np.arange(self.space.size), self.weights)
        zero, near = (np.where(is_weight, x, 1) * self.best.position for x in (0, -_LITTLE))
        before, after = self.pool.probe(np.arange(len(zero)), np.stack([zero, near], 1)).loss.T
        self._descend(near[:, None], units, (after < before)[:, None], self.exact)

    def _evolve(self) -> None:
        """Look for better optima by rounds of differential evolution, and descend from the winners.

        This updates `best` and `doubtful`. It runs only for small objectives with a rugged or
        discontinuous loss.
        """
        if not (self.settings.evolve and rounds.suit(self.pool.first)):
            return
        if self.pool.first.hints.rugged:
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

    def _scans(self) -> Iterator[tuple[int, dict[int, steps.Scan]]]:
        """Scan the loss along each ranged scalar parameter that has zero gradient at the optimum.

        Nothing is yielded unless the loss is rugged or has jumps.

        Yields:
            Each ranged scalar parameter's index, and a dict from an objective's index to its
            `Scan`. The dict has only the objectives in which that parameter's gradient is zero.
        """
        if not (self.pool.first.hints.rugged or self.pool.first.hints.has_jumps):
            return
        for entry in [first for first, end in self.space.searched if end == first + 1]:
            scans = {}
            for i in np.flatnonzero(self._flat[:, entry]).tolist():
                own = member(self.best, i)
                landscape = Landscape(self.pool, i, own.unit)
                scans[i] = steps.scan(landscape, own, entry, self.sizes[i])
            yield entry, scans

    def _try_steps(self) -> None:
        """For each parameter in which the loss is piecewise constant, descend from its best pieces.

        The piece that holds the current optimum is left out. Any better optimum replaces `best`.
        """
        for _, scans in self._scans():
            positions = np.repeat(self.best.position[:, None], steps.BEST, 1)
            wanted = np.zeros(positions.shape[:2], bool)
            for i, scan in scans.items():
                positions[i, : len(scan.best)] = scan.best
                wanted[i, : len(scan.best)] = True
            self._descend(positions, self.best.unit, wanted, self.exact)

    def _bracket_steps(self) -> None:
        """Centre each parameter in which the loss is piecewise constant within its optimal piece.

        This also records in `rejects` whether a likelihood-ratio test rejects one of its worst
        pieces, once the other parameters are fitted again.
        """
        for entry, scans in self._scans():
            plans = [self.exact, self.plan]
            highest = steps.profile_maximum(self.pool, self.best, scans, entry, plans)
            rejects = (highest - self.best.loss) * self.sizes > NOT_REJECTED
            position = self.best.position.copy()
            for i, scan in scans.items():
                position[i, entry] = scan.centre
                self.rejects[i, entry] = rejects[i]
            self.best = self.best._replace(position=position)

    def _follow_kinks(self) -> None:
        """Continue by full BFGS wherever L-BFGS stopped on kinks that annealing cannot smooth.

        An objective is marked `doubtful` if it has too many parameters for that, or runs out of
        steps.
        """
        best, settings = self.best, self.settings
        if not self.pool.first.hints.keeps_kinks or self.space.nuisance:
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
        """Descend from up to K starts for each objective, and update `ends` and `best`.

        Args:
            positions: The starts, [N, K, P].
            units: The scale of each objective's coordinates, [N, P].
            wanted: A bool [N, K] of the starts to use.
            plan: The stages of each descent. By default they include annealing.

        Returns:
            The loss at which each descent ended, [N, K], with NaN where a start was not wanted.
        """
        if not wanted.any():
            return np.full(wanted.shape, np.nan)
        members = np.nonzero(wanted)[0]
        place = np.cumsum(wanted).reshape(wanted.shape) - 1
        starts = Starts(members, positions[wanted], units[members])
        plan = plan or self.plan
        if plateaus.applies(self.pool, plan):
            found = plateaus.descend(self.pool, starts, plan, self.sizes[members])
        else:
            found = ridges.descend(self.pool, starts, plan, NEGLIGIBLE_GAIN / self.sizes[members])
        if self.pool.first.hints.has_jumps and self.settings.optimizer is None:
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
