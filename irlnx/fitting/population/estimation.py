"""The search for a population's best fit: everyone pooled, then classes, then random effects."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from irlnx import compiling
from irlnx.errors import ConvergenceError
from irlnx.fitting.estimation import estimate, maximise
from irlnx.fitting.inference.diagnosis import NOT_IDENTIFIED, Estimate
from irlnx.fitting.options import Settings
from irlnx.fitting.population.mixture import Marginal, Mixture
from irlnx.fitting.population.quadrature import Rule
from irlnx.fitting.population.random_effects import Posteriors, RandomEffects
from irlnx.fitting.population.specification import MOST_DRAWS, Population
from irlnx.progress import Report
from irlnx.pytree import cast

_STARTS = 10
"""Random starts for each class."""

_RIVALS = 3
"""How many optima of the classes are tried again with random effects."""

_SAME = 0.01
"""Log-likelihoods this close are one optimum, and the points of an integral have settled."""

_ADAPTATIONS, _ROUNDS = 25, 12
"""The most times that points are moved at one set of parameters, and that those are refitted."""

ACCURATE, _REFINEMENT, _REFINEMENTS = 0.1, 4, 2
"""While this many times the points change the log-likelihood by more than that, they are used."""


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
            best = _diagnosed(mixture, _in_order(population, ends[0]), settings, report)
            found = Found(best, _known(mixture, best.params))
    return found._replace(estimate=_with_notes(found.estimate, notes, unidentified))


def refitted(population: Population, found: Found, held: np.ndarray, report: Report) -> float:
    """The highest log-likelihood near an estimate, with these entries held at zero."""
    objective: Any = (
        Mixture.of(population) if found.draws is None else RandomEffects.of(population, found.draws)
    )
    for entry in held:
        objective = objective._with(space=objective.space.holding(entry, 0.0))
    start, settings = found.estimate.params.copy(), population.settings._replace(restarts=0)
    start[held] = 0
    with settings.precision():
        if found.draws is None:
            return _climbed(objective, [start], settings, report)[0][0]
        return _settled(objective, start, _for_integrals(settings), report)[0]


def _counting(objective: Any, counts: np.ndarray | None) -> Any:
    return (
        objective
        if counts is None
        else objective.with_counts(counts.astype(objective.counts.dtype))
    )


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
            objective = _counting(objective, spec.counts_by("subject").T @ counts)
        (found,) = estimate([objective], settings, report)
        if np.isnan(found.log_likelihood):
            raise ConvergenceError(found.notes[0])
        for at in group.places.entries:
            start[at] = np.where(found.status == "at bound", start[at], found.params)
            identified[at] |= found.status != NOT_IDENTIFIED
        for one in (one for one in group.moved if one.effect is not None and not one.link.name):
            size = max(abs(found.params[one.entry]) / group.units[one.effect], 1)
            start[group.places.variances[:, one.effect]] = size**2 / 4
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
    space, total = objective.space, float(np.sum(objective.counts))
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
    objective: Marginal, params: np.ndarray, settings: Settings, report: Report
) -> Estimate:
    clustered = settings.covariance == "cluster"
    clusters = [sparse.eye_array(len(objective.counts), format="csr")] if clustered else None
    settings = settings._replace(restarts=0, search=False, anneal=False)
    (found,) = estimate([objective], settings, report, clusters, params)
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


def _height(objective: RandomEffects, params: np.ndarray, posteriors: list[Posteriors]) -> float:
    return float(objective.counts @ np.logaddexp.reduce(joint(objective, params, posteriors), 1))


def _for_integrals(settings: Settings) -> Settings:
    """No integral is exact enough to repay a finer tolerance."""
    return settings._replace(restarts=0, search=False, tolerance=max(settings.tolerance, 1e-6))


def _adapted(objective: RandomEffects, params: np.ndarray) -> tuple[RandomEffects, float]:
    """The objective with its points on the posteriors at `params`, and its log-likelihood there."""
    before: Any = np.inf
    for _ in range(_ADAPTATIONS):
        posteriors = objective.posteriors(params)
        now = np.logaddexp.reduce(joint(objective, params, posteriors), 1)
        if not np.isfinite(now).all():
            raise ConvergenceError(
                "Some subject's likelihood is not finite at a value that their random effects can "
                "take. Check that irlnx.solve works over the whole range of those parameters."
            )
        if abs(now - before).max() < _SAME * 5 and abs(np.sum(now - before)) < _SAME * 5:
            break
        objective, before = objective.adapted(params, posteriors), now
    return objective, float(objective.counts @ now)


def _settled(
    objective: RandomEffects, params: np.ndarray, settings: Settings, report: Report
) -> tuple[float, np.ndarray, RandomEffects]:
    """Place the points and climb, in turns, until a climb gains nothing."""
    settings = settings._replace(search=False)
    for _ in range(_ROUNDS):
        objective, before = _adapted(objective, params)
        rough = settings._replace(tolerance=max(settings.tolerance, 1e-4))
        ((height, params),) = _climbed(objective, [params], rough, report)
        if height - before < 5 * _SAME:
            break
        settings = settings._replace(anneal=False)
    return height, params, objective


def _with_random_effects(
    population: Population,
    starts: list[np.ndarray],
    settings: Settings,
    report: Report,
    counts: np.ndarray | None,
    draws: int | None,
) -> Found:
    settings, chosen = _for_integrals(settings), draws or population.draws
    draws = chosen or Rule.usual_size(max(len(x.units) for x in population.groups))
    objective = _counting(RandomEffects.of(population, draws), counts)
    ends = [_settled(objective, x, settings, report) for x in starts[:_RIVALS]]
    height, params, objective = max(ends, key=lambda end: end[0])
    for refinement in range(_REFINEMENTS + 1):
        report("Checking the integral", None)
        finer = objective.with_draws(min(_REFINEMENT * draws, MOST_DRAWS), seed=1)
        error = _height(finer, params, finer.posteriors(params)) - height
        if chosen or abs(error) <= ACCURATE or refinement == _REFINEMENTS:
            break
        draws *= _REFINEMENT
        height, params, objective = _settled(
            finer.with_draws(draws), params, settings._replace(anneal=False), report
        )
    if not np.array_equal(ordered := _in_order(population, params), params):
        objective, params = _adapted(objective, ordered)[0], ordered
    best = _diagnosed(objective, params, settings, report)
    return Found(best, objective.posteriors(best.params), draws, abs(error))


def _with_notes(found: Estimate, notes: list[str], unidentified: np.ndarray) -> Estimate:
    status, covariance = found.status.copy(), found.covariance
    if covariance is not None and unidentified.any():
        status[unidentified], covariance = NOT_IDENTIFIED, covariance.copy()
        covariance[unidentified] = covariance[:, unidentified] = np.nan
        covariance[unidentified, unidentified] = np.inf
    return found._replace(status=status, covariance=covariance, notes=(*found.notes, *notes))
