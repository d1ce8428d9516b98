"""The search for a population's best fit: everyone pooled, then classes, then random effects."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from irlnx import compiling
from irlnx.errors import ConvergenceError
from irlnx.estimation.diagnosis import NOT_IDENTIFIED, UNBOUNDED, Estimate
from irlnx.estimation.maximum import estimate, maximise
from irlnx.estimation.population.integral import Integral
from irlnx.likelihood.options import Settings
from irlnx.likelihood.population.mixture import Marginal, Mixture
from irlnx.likelihood.population.random_effects import Posteriors, RandomEffects
from irlnx.likelihood.population.specification import SHARE, Population
from irlnx.progress import Report
from irlnx.pytree import cast

_STARTS = 10
"""Random starts for each class."""

_RIVALS = 3
"""How many optima of the classes are tried again with random effects."""

_SAME = 0.01
"""Log-likelihoods this close are one optimum."""

_REFINEMENT, _REFINEMENTS = 4, 2
"""An integral is checked with this many times its points, and takes them at most this often."""

_SEPARATED = 100.0
"""A standard error of log-odds beyond which the likelihood is flat: the classes are separated."""

SMOOTHING = (1.0, 0.3, 0.1, 0.03)
"""Temperatures for a likelihood with jumps. Its integral is smooth, but the gradient at each point
says nothing of a jump between points. So the last of these is kept while the fit climbs."""


class Found(NamedTuple):
    """A population's fit.

    Attributes:
        estimate: That of the vector, with a subject for a decision.
        posteriors: For each group, what is known of each subject.
        draws: The points for each subject, if there are random effects.
        error: How far the log-likelihood moves with more of them.
    """

    estimate: Estimate
    posteriors: list[Posteriors]
    draws: int | None = None
    error: float = 0.0


def estimate_population(
    population: Population,
    report: Report,
    counts: np.ndarray | None = None,
    draws: int | None = None,
) -> Found:
    """The best fit found, of all subjects or of those with `counts`, at `draws` if given."""
    settings = population.settings
    settings = settings if counts is None else settings._replace(covariance=None)
    with settings.precision():
        start, unidentified = _pooled(population, settings, report, counts)
        ends, notes = [start], list[str]()
        if len(population.classes) > 1 or not population.varying:
            mixture = _counting(Mixture.of(population), counts)
            ends, notes = _optima(population, mixture, start, settings, report)
        if population.varying:
            found = _with_random_effects(population, ends, settings, report, counts, draws)
        else:
            best = _diagnosed(population, mixture, _in_order(population, ends[0]), settings, report)
            found = Found(best, _known(mixture, best.params))
    best = _marked(found.estimate, _separating(population, found.estimate), UNBOUNDED)
    best = _marked(best, unidentified, NOT_IDENTIFIED)
    return found._replace(estimate=best._replace(notes=(*best.notes, *notes)))


def refitted(
    population: Population, found: Found, held: Mapping[int, float], report: Report
) -> float:
    """The highest log-likelihood near an estimate, with these entries held at these values."""
    space, start, settings = population.space, found.estimate.params.copy(), population.settings
    for entry, value in held.items():
        space, start[entry] = space.holding(entry, value), value
    with settings.precision():
        if found.draws is None:
            objective = Mixture.of(population)._with(space=space)
            return _climbed(objective, [start], settings._replace(restarts=0), report)[0][0]
        integral = _integral(population, found.draws, settings, report)
        integral = integral.replace(objective=integral.objective._with(space=space))
        _, params, integral = integral.settled(start)
        _, params, _, integral = integral.polished(params, 1e-4)
        return integral.total(integral.replace(temperature=None).at(params))


def _counting(objective: Any, kept: np.ndarray | None) -> Any:
    """The objective of those subjects whom the mask keeps, or given None of all."""
    return objective if kept is None else objective.with_counts(objective.counts * kept)


def _pooled(
    population: Population, settings: Settings, report: Report, counts: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The vector at which each class fits everyone best, and the entries that none identifies."""
    space, specs = population.space, list(population.classes.values())
    start, identified = np.array(space.start), np.zeros(space.size, bool)
    # Quadrature blurs a flat direction, so with random effects it is looked for here.
    checked = bool(population.varying) and settings.covariance is not None
    settings = settings._replace(covariance="opg" if checked else None, restarts=0)
    for group in population.groups[::-1]:
        spec, objective = specs[group.classes[0]], specs[group.classes[0]].objective
        if counts is not None:
            kept = spec.units.counts("subject").T @ counts
            objective = objective.with_counts(kept.astype(settings.dtype))
        (found,) = estimate([objective], settings, report)
        if np.isnan(found.log_likelihood):
            raise ConvergenceError(found.notes[0])
        for at in group.places.entries:
            start[at] = np.where(found.status == "at bound", start[at], found.params)
            identified[at] |= found.status != NOT_IDENTIFIED
        for one in (one for one in group.moved if one.effect is not None and not one.link.name):
            size = max(abs(found.params[one.entry]) / group.units[one.effect], 1)
            start[group.places.spreads[:, one.effect]] = size / 2
    own = np.isin(
        np.arange(space.size), [i for x in population.groups for i in x.places.entries.flat]
    )
    # A weight that must be positive starts at its size, whatever its sign.
    start = np.where(space.open_low & (space.low == 0), abs(start), start)
    return np.clip(start, space.low, space.high), own & ~identified


def _climbed(
    objective: Marginal, starts: list[np.ndarray], settings: Settings, report: Report
) -> list[tuple[float, np.ndarray]]:
    """The log-likelihood and the parameters at which each start ends."""
    # Under a small exponent a weight is far larger than its feature's size suggests.
    space = objective.space._with(scale=np.maximum(objective.space.scale, abs(starts[0])))
    objective, total = objective._with(space=space), float(np.sum(objective.counts))
    ends = maximise(
        [objective] * len(starts), space.unconstrain(np.array(starts)), settings, report
    )
    return [
        (
            float(np.nan_to_num(-x.best.loss * total, nan=-np.inf)),
            np.clip(space.constrain(x.best.position.astype(np.float64)), space.low, space.high),
        )
        for x in ends
    ]


def _optima(
    population: Population, mixture: Mixture, start: np.ndarray, settings: Settings, report: Report
) -> tuple[list[np.ndarray], list[str]]:
    """The distinct optima of a mixture, best first, and a note on how hard the best was to find."""
    once, classes = settings._replace(restarts=0, search=False), len(population.classes)
    count = settings.restarts or (_STARTS * classes if classes > 1 and settings.search else 0)
    count = max(count, classes > 1)  # Classes that start alike would stay so.
    rng = np.random.default_rng(settings.seed)
    starts = [start, *(_scattered(population, start, rng) for _ in range(count))]
    ends = _climbed(mixture, starts, once, report)
    best = max(ends, key=lambda end: end[0])
    agreeing = sum(height > best[0] - 5 * _SAME for height, _ in ends)
    if settings.search:
        ends += _climbed(mixture, [best[1]], once._replace(search=True), report)
    distinct: list[tuple[float, np.ndarray]] = []
    for end in sorted(ends, key=lambda end: -end[0]):
        distinct += [end] if not distinct or end[0] < distinct[-1][0] - _SAME else []
    note = (
        f"Only {agreeing} of {len(starts)} starts reached the best optimum of the classes, so "
        "there may be a better one. Raise restarts=."
    )
    return [params for _, params in distinct], [note] * (classes > 1 and agreeing < 2)


def _scattered(population: Population, start: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`start` with each class's own parameters, and the shares, moved at random."""
    found, space, width = start.copy(), population.space, rng.choice([0.5, 1.0, 2.0])
    own = np.concatenate([x.places.entries.ravel() for x in population.groups])
    at, uses = np.unique(own, return_counts=True)
    for i in at[(uses == 1) & space.estimated[at]]:
        link, step = population.entries[i].link, width * rng.normal()
        if link.name:
            with np.errstate(divide="ignore"):
                found[i] = link.bounded(np.clip(link.unbounded(start[i]), -12, 12) + step)
        else:
            found[i] += step * max(abs(start[i]), space.scale[i]) / 2
    found[population.shares.places[:, 0]] = rng.normal(size=len(population.shares.places)) / 2
    return np.clip(found, space.low, space.high)


def _in_order(population: Population, params: np.ndarray) -> np.ndarray:
    """The same fit, with classes of one model in rising order of their first own parameter."""
    found, shares = params.copy(), population.shares.places
    logits = np.vstack([np.zeros(shares.shape[1]), params[shares]])
    for group in population.groups:
        order = np.lexsort(params[group.places.entries].T[::-1])
        entries, coefficients, *rest = group.places
        for at in (entries, *coefficients, *rest):
            found[at] = params[at[order]]
        logits[list(group.classes)] = logits[np.array(group.classes)[order]]
    found[shares] = (logits - logits[0])[1:]
    return found


def _diagnosed(
    population: Population,
    objective: Marginal,
    params: np.ndarray,
    settings: Settings,
    report: Report,
) -> Estimate:
    clusters = [population.clusters if settings.covariance else None]
    settings = settings._replace(restarts=0, search=False, anneal=False)
    (found,) = estimate([objective], settings, report, clusters, params, population.first_stage)
    if np.isnan(found.log_likelihood):
        raise ConvergenceError(found.notes[0])
    return found


def _known(mixture: Mixture, params: np.ndarray) -> list[Posteriors]:
    """Posteriors in which there is nothing to integrate over."""
    arguments = cast((mixture.sized(1), params), mixture.counts.dtype)
    found = np.asarray(compiling.run(_by_class, *arguments, work=mixture.work), np.float64)
    by_group = (found[:, list(group.classes)] for group in mixture.groups)
    return [Posteriors(x, np.zeros((*x.shape, 0)), np.zeros((*x.shape, 0, 0))) for x in by_group]


def _by_class(mixture: Mixture, params: Any) -> Any:
    return mixture.by_class(params)


def joint(
    population: Population | Marginal, params: np.ndarray, posteriors: list[Posteriors]
) -> np.ndarray:
    """[subjects, classes]: the log of the chance of being of that class and deciding so."""
    found = population.shares.log_priors(params)
    for group, one in zip(population.groups, posteriors, strict=True):
        found[:, list(group.classes)] += one.log_likelihood
    return found


def _integral(population: Population, draws: int, settings: Settings, report: Report) -> Integral:
    objective = RandomEffects.of(population, min(draws, _block(population)))
    return Integral(objective, draws, None if objective.smooth else SMOOTHING[-1], settings, report)


def _dimensions(population: Population) -> int:
    return max(len(group.units) for group in population.groups)


def _block(population: Population) -> int:
    """The points of a rough integral, with which a fit goes most of the way."""
    return 31 if _dimensions(population) == 1 else 150


def allowed_error(population: Population) -> float:
    """How far an integral's log-likelihood may be out. A grid gets there far sooner than draws."""
    dimensions, subjects = _dimensions(population), len(population.weights)
    if dimensions < 3:
        return 0.1
    return max(0.1, 0.001 * subjects) if dimensions == 3 else max(0.5, 0.003 * subjects)


def _first_draws(population: Population, rough: Integral, params: np.ndarray) -> int:
    """How many points to try first. Jumps and cliffs need more, and so do many dimensions."""
    draws = _block(population)
    if _dimensions(population) >= 3:
        draws *= _REFINEMENT
    if rough.temperature is not None:
        return draws if _dimensions(population) >= 3 else draws * _REFINEMENT
    usual = rough if draws == rough.draws else rough.replace(draws=draws)
    has_cliffs = usual.steadied(params).objective.is_pinned
    return draws * _REFINEMENT if has_cliffs else draws


def _with_random_effects(
    population: Population,
    starts: list[np.ndarray],
    settings: Settings,
    report: Report,
    counts: np.ndarray | None,
    draws: int | None,
) -> Found:
    chosen, block = draws or population.draws, _block(population)
    rough = _integral(population, min(chosen or block, block), settings, report)
    rough, ends = rough.replace(objective=_counting(rough.objective, counts)), []
    for params in starts[:_RIVALS]:
        integral = rough
        for temperature in [None] if rough.temperature is None else SMOOTHING:
            height, params, integral = integral.replace(temperature=temperature).settled(params)
        ends.append((height, params, integral))
    _, params, integral = max(ends, key=lambda end: end[0])
    if not np.array_equal(ordered := _in_order(population, params), params):
        integral, params = integral.adapted(ordered), ordered
    draws = chosen or _first_draws(population, integral, params)
    for refinement in range(_REFINEMENTS + 1):
        if draws != integral.draws:
            _, params, integral = integral.replace(draws=draws).settled(params)
        report("Checking the integral", None)
        exact = integral if integral.temperature is None else integral.replace(temperature=None)
        finer = exact.replace(draws=_REFINEMENT * draws)
        moves = exact.objective.counts * (finer.at(params).values - exact.at(params).values)
        # Subjects' errors may cancel here by chance, and yet they would mislead the climb.
        error = float(max(abs(moves.sum()), np.linalg.norm(moves)))
        if chosen or error <= allowed_error(population) or refinement == _REFINEMENTS:
            break
        draws *= _REFINEMENT
    best, found = integral.estimate(
        params,
        draws if _dimensions(population) <= 3 else max(2 * block, draws // 2),
        population.clusters if settings.covariance else None,
        population.first_stage,
    )
    if integral.temperature is not None:
        found = exact.at(best.params)
        best = best._replace(log_likelihood=exact.total(found))
    return Found(best, found.posteriors, integral.draws, error)


def _separating(population: Population, found: Estimate) -> np.ndarray:
    """The entries of shares that some covariate predicts with certainty."""
    places, entries = population.shares.places, np.zeros(len(found.params), bool)
    if SHARE in population.designs:
        errors = found.stderr[places] / population.space.scale[places]
        entries[places] = (errors > _SEPARATED) & np.isfinite(errors)
    return entries


def _marked(found: Estimate, free: np.ndarray, why: str) -> Estimate:
    """The estimate, with this status and an infinite error for the `free` entries."""
    if found.covariance is None:
        return found
    status, covariance = np.where(free, why, found.status), found.covariance.copy()
    covariance[free] = covariance[:, free] = np.nan
    covariance[free, free] = np.inf
    return found._replace(status=status, covariance=covariance)
