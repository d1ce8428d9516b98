"""The profile likelihood, and the values of a parameter that a likelihood-ratio test accepts."""

import warnings
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Integer

from irlnx.errors import ConvergenceWarning
from irlnx.estimation.diagnosis import verdict
from irlnx.estimation.fitted import Fitted, warn_of_failures
from irlnx.estimation.optimise.multistart import NEGLIGIBLE_GAIN, minimise
from irlnx.progress import Report
from irlnx.pytree import member

_LADDER = np.array([0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 4])
"""Where a profile is first taken, as multiples of the distance at which its end is expected.
Every other one will do for a profile that has no jumps."""

_QUICK_STEPS = 100
"""The most steps of a fit that only climbs from its neighbour."""

_MISSED = 0.02
"""The share by which a full search must lessen the depth at an end, to show that a climb failed."""

_STRETCH, _REACH = 8, 14.0
"""The ladder grows by this factor, until it is this far along the line beyond the estimate and the
start. That is a factor of a million, and an interval that gets there is endless."""

_ZOOMS = 16
"""The most rounds in which the two sides of an end are drawn together."""

_CLOSE, _NARROW = 2e-3, 2e-4
"""An end is found once its depth is this close to the threshold, as a share of that; or, at a jump,
once its sides are this near along the line, as a share of the distance from the optimum."""

_SWEEPS = 4
"""The most times that the points of a curve start again from their neighbours."""

_BETTER = 0.05
"""A gain in log-likelihood that shows the estimate not to be the optimum."""

Pieces = list[tuple[float, float]]
"""The intervals of one entry."""


class Probe(NamedTuple):
    """K fits of one objective, each with an entry held at a value, and where each starts.

    They search for the best optimum as the fit did if they are `thorough`, and else only climb.
    """

    fitted: Fitted
    entries: Integer[np.ndarray, " K"]
    values: Float[np.ndarray, " K"]
    starts: Float[np.ndarray, "K P"]
    thorough: bool = True


class Points(NamedTuple):
    """What a `Probe` found: each fit's log-likelihood and parameters, and whether it converged."""

    heights: Float[np.ndarray, " K"]
    params: Float[np.ndarray, "K P"]
    converged: Bool[np.ndarray, " K"]


def _probed(probes: Sequence[Probe], report: Report) -> list[Points]:
    """The points of several probes that are equally thorough, fitted as one batch."""
    objectives, starts, settings = [], [], probes[0].fitted.settings._replace(evolve=False)
    probes[0].fitted.check_refits()
    if not probes[0].thorough:
        steps = (
            min(settings.max_steps, _QUICK_STEPS)
            if settings.optimizer is None
            else settings.max_steps
        )
        settings = settings._replace(search=False, restarts=0, max_steps=steps)
    for fitted, entries, values, near, _ in probes:
        for entry, value, start in zip(entries, values, near, strict=True):
            space = fitted.objective.space.holding(entry, value)
            objectives.append(fitted.objective._with(space=space))
            starts.append(space.unconstrain(np.clip(start, space.low, space.high)))
    ends = minimise(objectives, np.array(starts), settings, report).best
    positions = np.asarray(ends.position, np.float64)
    params = np.array([x.space.constrain(at) for x, at in zip(objectives, positions, strict=True)])
    good = np.array(
        [verdict(x, member(ends, i), settings, None)[0] for i, x in enumerate(objectives)]
    )
    found, first = [], 0
    for probe in probes:
        at, estimate = slice(first, first + len(probe.entries)), probe.fitted.estimate
        total = np.sum(probe.fitted.objective.counts, dtype=np.float64)
        heights = estimate.penalty - ends.loss[at].astype(np.float64) * total
        found.append(Points(heights, params[at], good[at]))
        first = at.stop
    return found


def curve(fitted: Fitted, entry: int, values: np.ndarray, report: Report) -> np.ndarray:
    """The highest log-likelihood with this entry held at each of the values.

    Each fit starts from the nearest optimum. One that lies off a flat ridge can end far too low, so
    each starts again from where its neighbours ended, for as long as that helps.
    """
    distinct, position = np.unique(values, return_inverse=True)
    optima = np.array([fitted.estimate.params, *(params for _, params in fitted.estimate.rivals)])
    starts = optima[abs(optima[:, entry] - distinct[:, None]).argmin(1)]
    (best,) = _probed([Probe(fitted, np.full(len(distinct), entry), distinct, starts)], report)
    moved = np.arange(len(distinct))
    for _ in range(_SWEEPS):
        source, at = np.tile(moved, 2), np.concatenate([moved - 1, moved + 1])
        inside = (at >= 0) & (at < len(distinct))
        source, at = source[inside], at[inside]
        if not at.size:
            break
        # A ridge goes on as it came, so the line through two neighbours is a start as well.
        behind = np.clip(2 * source - at, 0, len(distinct) - 1)
        run = (distinct[source] - distinct[behind])[:, None]
        slope = (best.params[source] - best.params[behind]) / np.where(run == 0, 1, run)
        ahead = best.params[source] + slope * (distinct[at] - distinct[source])[:, None]
        starts = fitted.within_range(slice(None), np.vstack([best.params[source], ahead]).T).T
        at = np.tile(at, 2)
        (again,) = _probed([Probe(fitted, np.full(len(at), entry), distinct[at], starts)], report)
        before = np.nan_to_num(best.heights, nan=-np.inf)
        for i, point in zip(at, zip(*again, strict=True), strict=True):
            if point[0] > np.nan_to_num(best.heights[i], nan=-np.inf):
                best.heights[i], best.params[i], best.converged[i] = point
        moved = np.flatnonzero(best.heights > before + NEGLIGIBLE_GAIN)
    warn_of_failures(best.converged, "points of the profile, which may be too low there")
    return best.heights[position]


def accepted(
    jobs: Sequence[tuple[Fitted, np.ndarray]], level: float, report: Report
) -> list[list[Pieces]]:
    """For each fit and each of its entries, the intervals that a likelihood-ratio test accepts.

    The fits must have one shape. Their searches go in step, so that each round is one batch.
    """
    searches = [_Ends(*job, level) for job in jobs]
    running = {i: search.rounds() for i, search in enumerate(searches)}
    answers: dict[int, Any] = dict.fromkeys(running)
    while answers:
        probes = {}
        for i, points in answers.items():
            try:
                probes[i] = running[i].send(points)
            except StopIteration:
                continue
        answers = {}
        for thorough in (False, True):
            if some := {i: x for i, x in probes.items() if x.thorough == thorough}:
                answers.update(zip(some, _probed(list(some.values()), report), strict=True))
    if (gain := max(search.gain for search in searches)) > _BETTER:
        warnings.warn(
            f"The profile reaches a log-likelihood {gain:.3g} above the fit's, so the intervals "
            "are too wide. Fit again with restarts=.",
            ConvergenceWarning,
            stacklevel=4,
        )
    sound = np.concatenate([search.sound for search in searches])
    warn_of_failures(sound, "ends of the profile, which may be too near")
    return [search.pieces() for search in searches]


class _Ends:
    """The search for how far either side of each optimum each entry goes before it is rejected.

    Its arrays have an element for each entry, optimum and side. Each end lies between `near`, which
    is accepted, and `far`, which is not. Those are places on the entry's `Line`, and their depths
    are roots of the deviance. The outermost crossing that is met is kept, since a profile with
    jumps can cross the threshold twice. A search that gets halfway to the next optimum stops.
    """

    def __init__(self, fitted: Fitted, wanted: np.ndarray, level: float) -> None:
        found, space, depths = fitted.estimate, fitted.objective.space, fitted.depths(level)
        least = found.log_likelihood - depths[wanted].max() ** 2 / 2
        optima = [(found.log_likelihood, found.params), *(x for x in found.rivals if x[0] > least)]
        heights, params = (np.array(x) for x in zip(*optima, strict=True))
        self.fitted, self.shape, self.gain = fitted, (len(wanted), len(optima), 2), 0.0
        which, optimum, side = (x.ravel() for x in np.indices(self.shape))
        self.entries, self.sides = wanted[which], 2.0 * side - 1
        self.threshold = depths[self.entries]

        # The line reaches a little beyond a closed bound, which then has a place on it.
        room = np.asarray(space.start) - space.low
        beyond = fitted.settings.margin * np.where(
            room > 0, np.minimum(room, space.scale), space.scale
        )
        self.line = fitted.line(np.where(space.open_low, 0, beyond)).only(self.entries)
        self.starts = params[optimum]
        self.centre = self.line.place(params[optimum, self.entries])
        self.near, self.far = self.centre.copy(), np.full(len(side), np.nan)
        self.near_depth = self._depth(heights[optimum])
        self.far_depth, self.sound = np.full(len(side), np.nan), np.ones(len(side), bool)

        # Distances outwards, on the side that each search takes.
        own = self.sides * self.centre
        others = self.sides * self.line.place(params[:, self.entries])
        following = np.where(others > own, others, np.inf).min(0)
        bound = fitted.within_range(self.entries, self.sides[:, None] * np.inf)[:, 0]
        start = self.sides * self.line.place(np.asarray(space.start)[self.entries])
        furthest = np.maximum(own, start) + _REACH
        outermost = np.where(np.isfinite(bound), self.sides * self.line.place(bound), furthest)
        self.meets = np.isfinite(following)
        self.limit = self.sides * np.where(self.meets, (own + following) / 2, outermost)

        reach = (fitted.half_widths(level) * found.stderr)[self.entries]
        reach = reach * self.line.slope(params[optimum, self.entries])
        self.step = np.where(reach > 0, np.clip(reach, 1e-9, 1), 0.2)

    def _depth(self, heights: np.ndarray) -> np.ndarray:
        return np.sqrt(2 * np.maximum(self.fitted.estimate.log_likelihood - heights, 0))

    def rounds(self) -> Generator[Probe, Points, None]:
        """Find the ends by quick climbs, and check each by a full search.

        Where that finds a better optimum, the end is looked for again with full searches.
        """
        yield from self._find(thorough=False)
        if not (at := np.flatnonzero(~np.isnan(self.far))).size:
            return
        ends = np.where(self._gap() > _CLOSE * self.threshold, self.far, self._crossing())[at]
        points = yield self._at(at, ends[:, None], thorough=True)
        depths, self.sound[at] = self._depth(points.heights), points.converged
        missed = depths < (1 - _MISSED) * self.threshold[at]
        again = at[missed]
        self.near[again], self.near_depth[again] = ends[missed], depths[missed]
        self.starts[again], self.far[again] = points.params[missed], np.nan
        self.far_depth[again] = np.nan
        yield from self._find(thorough=True)

    def _find(self, thorough: bool) -> Generator[Probe, Points, None]:
        """Step outwards until each end is passed, and then close in on it."""
        step = self.sides * self.step
        ladder = _LADDER if self.fitted.objective.has_jumps else _LADDER[1::2]
        while (at := np.flatnonzero(np.isnan(self.far) & self._has_room())).size:
            span = np.sort([self.near[at], self.limit[at]], 0)[..., None]
            places = np.clip(self.near[at, None] + step[at, None] * ladder, *span)
            yield from self._probe(at, places, thorough)
            step *= _STRETCH
        for _ in range(_ZOOMS):
            distance = np.minimum(abs(self.far - self.centre), 1)
            wide = abs(self.far - self.near) > _NARROW * distance
            if not (at := np.flatnonzero(wide & (self._gap() > _CLOSE * self.threshold))).size:
                break
            # The two others make sure of progress where the profile is far from a parabola.
            shares = np.sort(np.stack(np.broadcast_arrays(1 / 3, 2 / 3, self._share()[at]), 1))
            places = self.near[at, None] + shares * (self.far - self.near)[at, None]
            yield from self._probe(at, places, thorough)

    def _gap(self) -> np.ndarray:
        """How far from the threshold the depth is, on whichever side is nearer to it."""
        return np.fmin(self.threshold - self.near_depth, self.far_depth - self.threshold)

    def _crossing(self) -> np.ndarray:
        return self.near + self._share() * (self.far - self.near)

    def _has_room(self) -> np.ndarray:
        """Which searches have not yet reached their limit."""
        return self.sides * (self.limit - self.near) > 0

    def _share(self) -> np.ndarray:
        """How far from `near` to `far` the depth would reach the threshold, were it straight."""
        with np.errstate(all="ignore"):
            share = (self.threshold - self.near_depth) / (self.far_depth - self.near_depth)
        return np.clip(np.nan_to_num(share, nan=0.5), 0, 1)

    def _at(self, at: np.ndarray, places: np.ndarray, thorough: bool) -> Probe:
        """The fits at a row of places for each of these ends."""
        entries, count = self.entries[at], places.shape[1]
        values = self.fitted.within_range(entries, self.line.only(at).value(places.T).T)
        starts = self.starts[at].repeat(count, 0)
        return Probe(self.fitted, entries.repeat(count), values.ravel(), starts, thorough)

    def _probe(
        self, at: np.ndarray, places: np.ndarray, thorough: bool
    ) -> Generator[Probe, Points, None]:
        """Fit at a row of places, in outward order, for each of these ends, and move its sides."""
        points, count = (yield self._at(at, places, thorough)), places.shape[1]
        gains = points.heights - self.fitted.estimate.log_likelihood
        self.gain = np.fmax.reduce(gains, initial=self.gain)
        depths = self._depth(points.heights).reshape(places.shape)
        for row, i in enumerate(at):
            last = max(np.flatnonzero(depths[row] <= self.threshold[i]), default=-1)
            if last >= 0:
                self.near[i], self.near_depth[i] = places[row, last], depths[row, last]
                self.starts[i] = points.params[row * count + last]
            if last + 1 < count:
                self.far[i], self.far_depth[i] = places[row, last + 1], depths[row, last + 1]
                self.sound[i] = points.converged[row * count + last + 1]

    def pieces(self) -> list[Pieces]:
        """For each entry, an interval round each optimum that is accepted, unless they overlap."""
        space = self.fitted.objective.space
        endless = np.where(self.sides < 0, space.low[self.entries], space.high[self.entries])
        endless = np.where(self.meets, self.line.value(self.limit), endless)
        crossing = self.line.value(self._crossing())
        ends = np.where(np.isnan(self.far), endless, crossing).reshape(-1, 2)
        ends = self.fitted.corrected(self.entries[::2], ends).reshape(self.shape)
        found: list[Pieces] = []
        for each in ends.tolist():
            merged: Pieces = []
            for low, high in sorted(each):
                if merged and (low <= merged[-1][1] or np.isclose(low, merged[-1][1], 1e-9, 0)):
                    low, high = merged[-1][0], max(high, merged.pop()[1])
                merged.append((low, high))
            found.append(merged)
        return found
