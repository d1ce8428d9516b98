"""The profile likelihood, and the values of a parameter that a likelihood-ratio test accepts.

A parameter's profile at a value is the highest log-likelihood with the parameter held there. The
root deviance is sqrt(2 * (maximum log-likelihood - profile)). An interval ends where the root
deviance crosses a threshold, such as 1.96.
"""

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

_FIRST_STEPS = np.array([0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 4])
"""Where a profile is first evaluated, as multiples of the expected distance to an interval's end.

Only every second one is used if the likelihood has no jumps.
"""


_QUICK_STEPS = 100
"""The most L-BFGS steps in a local search that starts from a neighbouring point of the profile."""


_MISSED = 0.02
"""A local search missed the optimum if a full one is this share below the threshold at its end."""


_STRETCH, _REACH = 8, 14.0
"""The factor by which outward steps grow each round, and how far they go on the unbounded scale.

The distance is counted beyond both the estimate and the start. On a log scale it is a factor of a
million, and an interval that gets so far is taken to be infinite.
"""


_ZOOMS = 16
"""The most rounds in which the bracket around an interval's end is narrowed."""


_CLOSE, _NARROW = 2e-3, 2e-4
"""The two tolerances for an interval's end, either of which is enough.

`_CLOSE` is the relative difference between the root deviance and the threshold. `_NARROW`, which
serves at a jump, is the bracket's width as a share of its distance from the optimum.
"""


_SWEEPS = 4
"""The most times that the points of a profile curve are refitted from their neighbours' optima."""


_BETTER = 0.05
"""A gain in log-likelihood that shows the estimate not to be the optimum."""

Segments = list[tuple[float, float]]
"""One parameter's confidence set, as separate (low, high) intervals in rising order."""


class Probe(NamedTuple):
    """A request for K points of a profile likelihood: refits that each hold one parameter fixed.

    Attributes:
        fitted: The original fit.
        entries: The index of the parameter that each refit holds fixed.
        values: The value at which that parameter is held.
        starts: The parameters from which each refit starts.
        thorough: Whether the refits use the original fit's multistart search. If not, each is one
            local search from its start.
    """

    fitted: Fitted
    entries: Integer[np.ndarray, " K"]
    values: Float[np.ndarray, " K"]
    starts: Float[np.ndarray, "K P"]
    thorough: bool = True


class Points(NamedTuple):
    """K points of a profile likelihood: each refit's log-likelihood, parameters and convergence."""

    log_likelihoods: Float[np.ndarray, " K"]
    params: Float[np.ndarray, "K P"]
    converged: Bool[np.ndarray, " K"]


def _run_probes(probes: Sequence[Probe], report: Report) -> list[Points]:
    """Run the refits that `probes` ask for as one batch, and return each probe's results.

    All the probes must have the same value of `thorough`, and objectives of one shape.
    """
    settings = probes[0].fitted.settings._replace(evolve=False)
    probes[0].fitted.check_refits()
    if not probes[0].thorough:
        steps = settings.max_steps
        if settings.optimizer is None:
            steps = min(steps, _QUICK_STEPS)
        settings = settings._replace(search=False, restarts=0, max_steps=steps)
    objectives, starts = [], []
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
        log_likelihoods = estimate.penalty - ends.loss[at].astype(np.float64) * total
        found.append(Points(log_likelihoods, params[at], good[at]))
        first = at.stop
    return found


def curve(fitted: Fitted, entry: int, values: np.ndarray, report: Report) -> np.ndarray:
    """Return the profile log-likelihood of parameter number `entry` at each of `values`.

    The profile is the highest log-likelihood with that parameter held fixed and the rest refitted.
    Each refit starts from the nearest known optimum. One that starts off a flat ridge can end far
    too low, so each starts again from where its neighbours ended, for as long as that helps.
    """
    distinct, position = np.unique(values, return_inverse=True)
    optima = np.array([fitted.estimate.params, *(params for _, params in fitted.estimate.rivals)])
    starts = optima[abs(optima[:, entry] - distinct[:, None]).argmin(1)]
    (best,) = _run_probes([Probe(fitted, np.full(len(distinct), entry), distinct, starts)], report)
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
        (again,) = _run_probes(
            [Probe(fitted, np.full(len(at), entry), distinct[at], starts)], report
        )
        before = np.nan_to_num(best.log_likelihoods, nan=-np.inf)
        for i, point in zip(at, zip(*again, strict=True), strict=True):
            if point[0] > np.nan_to_num(best.log_likelihoods[i], nan=-np.inf):
                best.log_likelihoods[i], best.params[i], best.converged[i] = point
        moved = np.flatnonzero(best.log_likelihoods > before + NEGLIGIBLE_GAIN)
    warn_of_failures(best.converged, "points of the profile, which may be too low there")
    return best.log_likelihoods[position]


def accepted(
    jobs: Sequence[tuple[Fitted, np.ndarray]], level: float, report: Report
) -> list[list[Segments]]:
    """Compute profile-likelihood confidence sets: the values that a likelihood-ratio test accepts.

    A ConvergenceWarning is issued if a refit fails, or finds a better optimum than the original.

    Args:
        jobs: Pairs of a fit and the indices of its wanted parameters. The fits must have one shape,
            since each round of their searches runs as one batch.
        level: The confidence level, such as 0.95.
        report: Takes reports of progress.

    Returns:
        For each job and each of its parameters, a list of separate (low, high) intervals.
    """
    searches = [_IntervalSearch(*job, level) for job in jobs]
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
                answers.update(zip(some, _run_probes(list(some.values()), report), strict=True))
    if (gain := max(search.gain for search in searches)) > _BETTER:
        warnings.warn(
            f"The profile reaches a log-likelihood {gain:.3g} above the fit's, so the intervals "
            "are too wide. Fit again with restarts=.",
            ConvergenceWarning,
            stacklevel=4,
        )
    converged = np.concatenate([search.converged for search in searches])
    warn_of_failures(converged, "ends of the profile, which may be too near")
    return [search.pieces() for search in searches]


class _IntervalSearch:
    """The search for the ends of profile-likelihood intervals, for some parameters of one fit.

    There is an end to find for each `wanted` parameter, each plausible optimum and each side, and
    every array has an element for each end. An end is where the root deviance, sqrt(2 * the fall in
    the profile log-likelihood), crosses the threshold for confidence `level`. A profile with jumps
    can cross twice, and the outermost crossing that is met is kept. Positions are on the
    parameter's unbounded scale, such as its log.

    Attributes:
        entries: The index of each end's parameter.
        sides: -1 for a lower end, and 1 for an upper end.
        centre: The position of the optimum from which the search goes outwards.
        near: The outermost position that is known to be accepted. `near_root` is its root deviance.
        far: A rejected position beyond `near`, or NaN. `far_root` is its root deviance.
        limit: Where the search stops: at a bound, very far out, or halfway to the next optimum.
        meets: Whether `limit` is halfway to another optimum.
        starts: The parameters from which the next refits start.
        converged: Whether the last refit that placed the end converged.
        gain: The most by which any refit exceeded the fit's log-likelihood. It is one number.
    """

    def __init__(self, fitted: Fitted, wanted: np.ndarray, level: float) -> None:
        """Set up a search outwards from each plausible optimum, for each `wanted` parameter.

        `wanted` has the parameters' indices, and `level` is the confidence level. Nothing is
        refitted.
        """
        found, space = fitted.estimate, fitted.objective.space
        thresholds = fitted.thresholds(level)
        least = found.log_likelihood - thresholds[wanted].max() ** 2 / 2
        optima = [(found.log_likelihood, found.params), *(x for x in found.rivals if x[0] > least)]
        log_likelihoods, params = (np.array(x) for x in zip(*optima, strict=True))
        self.fitted, self.gain = fitted, 0.0
        self.shape = (len(wanted), len(optima), 2)
        which, optimum, side = (x.ravel() for x in np.indices(self.shape))
        self.entries, self.sides = wanted[which], 2.0 * side - 1
        self.threshold = thresholds[self.entries]

        # Each range is extended a little, so that a closed bound is finite on the unbounded scale.
        room = np.asarray(space.start) - space.low
        beyond = fitted.settings.margin * np.where(
            room > 0, np.minimum(room, space.scale), space.scale
        )
        self.link = fitted.link(np.where(space.open_low, 0, beyond)).only(self.entries)
        self.starts = params[optimum]
        self.centre = self.link.unbounded(params[optimum, self.entries])
        self.near, self.far = self.centre.copy(), np.full(len(side), np.nan)
        self.near_root = self._root_deviance(log_likelihoods[optimum])
        self.far_root = np.full(len(side), np.nan)
        self.converged = np.ones(len(side), bool)

        # Distances outwards, on the side that each search takes.
        own = self.sides * self.centre
        others = self.sides * self.link.unbounded(params[:, self.entries])
        following = np.where(others > own, others, np.inf).min(0)
        bound = fitted.within_range(self.entries, self.sides[:, None] * np.inf)[:, 0]
        start = self.sides * self.link.unbounded(np.asarray(space.start)[self.entries])
        furthest = np.maximum(own, start) + _REACH
        outermost = np.where(np.isfinite(bound), self.sides * self.link.unbounded(bound), furthest)
        self.meets = np.isfinite(following)
        self.limit = self.sides * np.where(self.meets, (own + following) / 2, outermost)

        reach = (fitted.half_widths(level) * found.stderr)[self.entries]
        reach = reach / self.link.slope(params[optimum, self.entries])
        self.step = np.where(reach > 0, np.clip(reach, 1e-9, 1), 0.2)

    def _root_deviance(self, log_likelihoods: np.ndarray) -> np.ndarray:
        """Return sqrt(2 * (the fit's log-likelihood - each of these)), or 0 for a higher one."""
        return np.sqrt(2 * np.maximum(self.fitted.estimate.log_likelihood - log_likelihoods, 0))

    def rounds(self) -> Generator[Probe, Points, None]:
        """Find the intervals' ends, as a generator that yields refits and is sent their results.

        The ends are found by quick local searches, and each is then checked by a full search. Where
        that finds a better optimum, the end is looked for again with full searches. Afterwards,
        `pieces()` gives the intervals.
        """
        yield from self._find(thorough=False)
        if not (at := np.flatnonzero(~np.isnan(self.far))).size:
            return
        ends = np.where(self._gap() > _CLOSE * self.threshold, self.far, self._crossing())[at]
        points = yield self._request(at, ends[:, None], thorough=True)
        roots = self._root_deviance(points.log_likelihoods)
        self.converged[at] = points.converged
        missed = roots < (1 - _MISSED) * self.threshold[at]
        again = at[missed]
        self.near[again], self.near_root[again] = ends[missed], roots[missed]
        self.starts[again] = points.params[missed]
        self.far[again] = self.far_root[again] = np.nan
        yield from self._find(thorough=True)

    def _find(self, thorough: bool) -> Generator[Probe, Points, None]:
        """Step outwards until each interval's end is bracketed, and then narrow the brackets.

        The generator yields requests for refits, and must be sent their results. The refits are
        full searches if `thorough`, and otherwise local ones.
        """
        step = self.sides * self.step
        multiples = _FIRST_STEPS if self.fitted.objective.hints.has_jumps else _FIRST_STEPS[1::2]
        while (at := np.flatnonzero(np.isnan(self.far) & self._has_room())).size:
            span = np.sort([self.near[at], self.limit[at]], 0)[..., None]
            positions = np.clip(self.near[at, None] + step[at, None] * multiples, *span)
            yield from self._narrow(at, positions, thorough)
            step *= _STRETCH
        for _ in range(_ZOOMS):
            distance = np.minimum(abs(self.far - self.centre), 1)
            wide = abs(self.far - self.near) > _NARROW * distance
            if not (at := np.flatnonzero(wide & (self._gap() > _CLOSE * self.threshold))).size:
                break
            # Points at the thirds ensure progress where interpolation is a poor guide.
            shares = np.sort(np.stack(np.broadcast_arrays(1 / 3, 2 / 3, self._share()[at]), 1))
            positions = self.near[at, None] + shares * (self.far - self.near)[at, None]
            yield from self._narrow(at, positions, thorough)

    def _gap(self) -> np.ndarray:
        """Return how far each interval end's bracket is from the likelihood-ratio threshold.

        It is the distance of the root deviance, sqrt(2 * the fall in log-likelihood), from the
        threshold, on whichever side of the bracket is closer.
        """
        return np.fmin(self.threshold - self.near_root, self.far_root - self.threshold)

    def _crossing(self) -> np.ndarray:
        """Return each end's position on the unbounded scale, interpolated within its bracket."""
        return self.near + self._share() * (self.far - self.near)

    def _has_room(self) -> np.ndarray:
        """Return a mask of the ends whose outward search has not yet reached its limit."""
        return self.sides * (self.limit - self.near) > 0

    def _share(self) -> np.ndarray:
        """Return where each interval's end lies in its bracket, as a fraction from 0 to 1.

        0 is the outermost accepted position, and 1 the rejected one beyond it. The root deviance is
        interpolated linearly to the test's threshold. If it is unknown, the fraction is 0.5.
        """
        with np.errstate(all="ignore"):
            share = (self.threshold - self.near_root) / (self.far_root - self.near_root)
        return np.clip(np.nan_to_num(share, nan=0.5), 0, 1)

    def _request(self, at: np.ndarray, positions: np.ndarray, thorough: bool) -> Probe:
        """Build the request for refits at `positions` [n, m], for the n interval ends in `at`.

        Each row has m values on the unbounded scale, at which that end's parameter is held fixed.
        `thorough` asks for full searches rather than local ones.
        """
        entries, count = self.entries[at], positions.shape[1]
        values = self.fitted.within_range(entries, self.link.only(at).bounded(positions.T).T)
        starts = self.starts[at].repeat(count, 0)
        return Probe(self.fitted, entries.repeat(count), values.ravel(), starts, thorough)

    def _narrow(
        self, at: np.ndarray, positions: np.ndarray, thorough: bool
    ) -> Generator[Probe, Points, None]:
        """Evaluate the profile at `positions` [n, m], and update the brackets of the n ends `at`.

        Each row is in outward order, on the unbounded scale. Its outermost accepted position
        becomes `near`, and the next one `far`. The generator yields one request for refits, which
        are full searches if `thorough`, and must be sent the results.
        """
        points = yield self._request(at, positions, thorough)
        count = positions.shape[1]
        gains = points.log_likelihoods - self.fitted.estimate.log_likelihood
        self.gain = np.fmax.reduce(gains, initial=self.gain)
        roots = self._root_deviance(points.log_likelihoods).reshape(positions.shape)
        for row, i in enumerate(at):
            last = max(np.flatnonzero(roots[row] <= self.threshold[i]), default=-1)
            if last >= 0:
                self.near[i], self.near_root[i] = positions[row, last], roots[row, last]
                self.starts[i] = points.params[row * count + last]
            if last + 1 < count:
                self.far[i], self.far_root[i] = positions[row, last + 1], roots[row, last + 1]
                self.converged[i] = points.converged[row * count + last + 1]

    def pieces(self) -> list[Segments]:
        """Return each parameter's confidence set, as a sorted list of (low, high) intervals.

        Call this once `rounds` has finished. There is an interval around each accepted optimum, and
        intervals that overlap are merged. An end that was never rejected is the range's bound.
        """
        space = self.fitted.objective.space
        endless = np.where(self.sides < 0, space.low[self.entries], space.high[self.entries])
        endless = np.where(self.meets, self.link.bounded(self.limit), endless)
        crossing = self.link.bounded(self._crossing())
        ends = np.where(np.isnan(self.far), endless, crossing).reshape(-1, 2)
        ends = self.fitted.corrected(self.entries[::2], ends).reshape(self.shape)
        found: list[Segments] = []
        for each in ends.tolist():
            merged: Segments = []
            for low, high in sorted(each):
                if merged and (low <= merged[-1][1] or np.isclose(low, merged[-1][1], 1e-9, 0)):
                    low, high = merged[-1][0], max(high, merged.pop()[1])
                merged.append((low, high))
            found.append(merged)
        return found
