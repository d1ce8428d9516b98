"""The search for a population's best fit: everyone pooled, then classes, then random effects."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from irlnx import compiling
from irlnx.errors import ConvergenceError
from irlnx.estimation.diagnosis import NOT_IDENTIFIED, UNBOUNDED, Estimate, verdict
from irlnx.estimation.dynamics import FirstStage
from irlnx.estimation.maximum import estimate, maximise
from irlnx.estimation.optimise.annealing import TEMPERATURES
from irlnx.estimation.population.integral import Integral
from irlnx.likelihood.evidence import Evidence
from irlnx.likelihood.options import Settings
from irlnx.likelihood.population.mixture import Marginal, Mixture
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.population.random_effects import Posteriors, RandomEffects, block_size
from irlnx.likelihood.population.vector import SHARE
from irlnx.progress import Report
from irlnx.pytree import cast

_STARTS = 10
"""Random starts for each class."""

_RIVALS = 3
"""How many of the classes' best optima, or best trials, are taken further."""

_MANY_PARAMETERS, _TRIAL_STEPS = 100, 80
"""With over so many parameters a descent is long, so each start first gets a trial of so many
steps."""

_SAME = 0.01
"""Log-likelihoods this close are one optimum."""

_REFINEMENT, _REFINEMENTS = 4, 2
"""An integral is checked with this many times its points, and takes them at most this often."""

_SEPARATED = 100.0
"""A standard error of log-odds beyond which the likelihood is flat: the classes are separated."""

_FLAT = 30.0
"""A standard error this many times a parameter's size is taken for a flat direction that the
quadrature has blurred."""

_SMOOTHING = TEMPERATURES[:4]
"""Temperatures for a likelihood with jumps. Its integral is smooth, but the gradient at each point
says nothing of a jump between points. So the last of these is kept to the end of the search."""


class Found(NamedTuple):
    """The maximum-likelihood fit of a population, with what it implies for each subject.

    Attributes:
        estimate: The estimate of the parameter vector. Each subject counts as one observation.
        posteriors: For each group of latent classes, each subject's likelihood and the posterior
            moments of their random effects.
        draws: The number of quadrature points for each subject, or None without random effects.
        error: How much the log-likelihood changes with four times as many points.
    """

    estimate: Estimate
    posteriors: list[Posteriors]
    draws: int | None = None
    error: float = 0.0


class End(NamedTuple):
    """The end of a maximisation: its penalised log-likelihood and vector, and if it converged."""

    value: float
    params: np.ndarray
    converged: bool


def estimate_population(
    population: Population,
    report: Report,
    kept: np.ndarray | None = None,
    draws: int | None = None,
    start: np.ndarray | None = None,
) -> Found:
    """Fit a population of subjects by maximum marginal likelihood, and return the best fit found.

    The search first fits everyone as if they were alike, then any covariates or latent classes, and
    last any random effects.

    Args:
        population: The model and its data.
        report: Takes reports of progress.
        kept: A mask of the subjects to fit, as for a fold. If given, no standard errors are
            computed.
        draws: The number of quadrature points for each subject, in place of the population's own.
        start: A vector from which to go to the nearest maximum, with no search for other classes.
    """
    settings = population.settings
    settings = settings if kept is None else settings._replace(covariance=None)
    with settings.precision():
        pooled, unidentified = _pooled(population, settings, report, kept)
        ends, notes = [pooled if start is None else start], list[str]()
        if start is None and (len(population.classes) > 1 or not population.varying):
            mixture = _counting(population.objective, kept)
            ends, notes = local_maxima(population, mixture, pooled, settings, report)
        if population.varying:
            found = _with_random_effects(population, ends, settings, report, kept, draws)
        else:
            found = _without_random_effects(population, ends[0], settings, report, kept)
    best = found.estimate
    if best.covariance is not None:
        best = best.marked(_separating(population, best), UNBOUNDED)
        if any(isinstance(x, Evidence) for x in population.evidence):
            # A rating's slope on a random effect, for one, shows only because subjects differ.
            size = np.maximum(abs(best.params), population.space.scale)
            unidentified &= ~(best.stderr < _FLAT * size)
        best = best.marked(unidentified, NOT_IDENTIFIED)
    return found._replace(estimate=best._replace(notes=(*best.notes, *notes)))


def refitted(
    population: Population,
    found: Found,
    held: Mapping[int, float],
    report: Report,
    repeats: np.ndarray | None = None,
) -> End:
    """Fit a population again from the estimate in `found`, as a profile or a bootstrap needs.

    `held` maps indices in the parameter vector to the values at which they are fixed. If `repeats`
    is given, each subject counts that many times.

    Returns:
        The log-likelihood, the new parameters, and whether the fit converged. Any rise in the fit's
        `penalty=` is taken from the log-likelihood, so that it can be compared with the estimate's.
    """
    start, settings = found.estimate.params.copy(), population.settings
    start[list(held)] = list(held.values())
    space = population.space.holding(list(held), start[list(held)])
    with settings.precision():
        if found.draws is None:
            objective = _counting(population.objective, repeats)._with(space=space)
            settings = settings._replace(restarts=0, search=settings.search and repeats is None)
            ((value, params, converged),) = _maximised(objective, [start], settings, report)
        else:
            now = integral(population, found.draws, settings, report)
            now = now.replace(objective=_counting(now.objective, repeats)._with(space=space))
            _, params, now = now.settled(start)
            descent, params, _, now = now.polished(params, 1e-4)
            value = now.total(now.replace(temperature=None).at(params))
            converged = bool(np.isfinite(value) and descent.steps < settings.max_steps)
    return End(value + found.estimate.penalty, params, converged)


def _counting(objective: Any, repeats: np.ndarray | None) -> Any:
    """Return a population's objective with each subject's weight multiplied by their `repeats`.

    A mask leaves subjects out, and whole numbers give a bootstrap resample. None changes nothing.
    """
    if repeats is None:
        return objective
    return objective.with_counts((objective.counts * repeats).astype(objective.counts.dtype))


def _pooled(
    population: Population, settings: Settings, report: Report, kept: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Find a population's starting values, by fitting each latent class to all the subjects.

    Covariates and random effects are ignored. `kept` is a mask of the subjects to use, or None for
    all. Raise ConvergenceError if a likelihood is not finite.

    Returns:
        The population's parameter vector with those estimates, and a mask of the entries that no
        class identifies. That is checked only with random effects and standard errors, and is
        otherwise all False.
    """
    space = population.space
    start, identified = np.array(space.start), np.zeros(space.size, bool)
    # Quadrature blurs a flat direction, so with random effects it is looked for here.
    checked = bool(population.varying) and settings.covariance is not None
    settings = settings._replace(covariance="opg" if checked else None, restarts=0)
    for group in population.groups[::-1]:
        spec, at = population.specs[group.classes[0]], group.places.entries[0]
        objective = spec.objective
        if kept is not None:
            counts = spec.units.counts(population.unit).T @ kept
            objective = objective.with_counts(counts.astype(settings.dtype))
        if len(group.classes) == 1:
            held = np.flatnonzero(~space.estimated[at])
            objective = objective._with(space=objective.space.holding(held, space.start[at[held]]))
        (found,) = estimate([objective], settings, report)
        if np.isnan(found.log_likelihood):
            raise ConvergenceError(found.notes[0])
        for at in group.places.entries:
            start[at] = np.where(found.status == "at bound", start[at], found.params)
            identified[at] |= found.status != NOT_IDENTIFIED
        for one in group.moved:
            if one.effect is not None and not one.link.name:
                size = max(abs(found.params[one.entry]) / group.units[one.effect], 1)
                start[group.places.spreads[:, one.effect]] = size / 2
    own = np.isin(np.arange(space.size), np.concatenate(population.places))
    return np.clip(start, space.low, space.high), own & space.estimated & ~identified


def _maximised(
    objective: Marginal, starts: list[np.ndarray], settings: Settings, report: Report
) -> list[End]:
    """Maximise a population's likelihood from each parameter vector in `starts`, and list the ends.

    Each `End` has the penalised log-likelihood, which is -inf if the fit failed, and the
    parameters.
    """
    # Under a small exponent a weight is far larger than its feature's size suggests.
    space = objective.space._with(scale=np.maximum(objective.space.scale, abs(starts[0])))
    objective, total = objective._with(space=space), float(np.sum(objective.counts))
    positions, found = space.unconstrain(np.array(starts)), []
    settings = settings._replace(tolerance=settings.tolerance * objective.decisions_per_outcome)
    for optima in maximise([objective] * len(starts), positions, settings, report):
        params = space.constrain(optima.best.position.astype(np.float64))
        value = float(np.nan_to_num(-optima.best.loss * total, nan=-np.inf))
        converged, _ = verdict(objective, optima.best, settings, None)
        found.append(End(value, np.clip(params, space.low, space.high), converged))
    return found


def local_maxima(
    population: Population, mixture: Mixture, start: np.ndarray, settings: Settings, report: Report
) -> tuple[list[np.ndarray], list[str]]:
    """Find the local maxima of a latent-class likelihood, from `start` and from random restarts.

    `mixture` is the population's likelihood without random effects.

    Returns:
        The parameter vector at each distinct maximum, best first; and a list with a note for the
        user if there are several classes and only one start reached the best.
    """
    once, classes = settings._replace(restarts=0, search=False), len(population.classes)
    count = settings.restarts
    if classes > 1 and not count:
        count = _STARTS * classes if settings.search else 1  # Classes that start alike stay so.
    rng = np.random.default_rng(settings.seed)
    starts = [start, *(_scattered(population, start, rng) for _ in range(count))]
    if mixture.space.size > _MANY_PARAMETERS and len(starts) > _RIVALS:
        trials = _maximised(mixture, starts, once._replace(max_steps=_TRIAL_STEPS), report)
        starts = [end.params for end in sorted(trials, key=lambda end: -end.value)[:_RIVALS]]
    ends = _maximised(mixture, starts, once, report)
    best = max(ends, key=lambda end: end.value)
    agreeing = sum(end.value > best.value - 5 * _SAME for end in ends)
    if settings.search:
        ends += _maximised(mixture, [best.params], once._replace(search=True), report)
    distinct: list[End] = []
    for end in sorted(ends, key=lambda end: -end.value):
        if not distinct or end.value < distinct[-1].value - _SAME:
            distinct.append(end)
    notes = []
    if classes > 1 and agreeing < 2:
        notes.append(
            f"Only {agreeing} of {count + 1} starts reached the best optimum of the classes, so "
            "there may be a better one. Raise restarts=."
        )
    return [end.params for end in distinct], notes


def _scattered(population: Population, start: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random restart near the parameter vector `start`, for a fit with latent classes.

    Noise is added to each parameter that belongs to one class alone, and the log-odds of the
    classes are drawn afresh. Those of any switches get noise too.
    """
    found, space, width = start.copy(), population.space, rng.choice([0.5, 1.0, 2.0])
    at, uses = np.unique(np.concatenate(population.places), return_counts=True)
    for i in at[(uses == 1) & space.estimated[at]]:
        link, step = population.entries[i].link, width * rng.normal()
        if link.name:
            found[i] = link.bounded(np.clip(link.unbounded(start[i]), -12, 12) + step)
        else:
            found[i] += step * max(abs(start[i]), space.scale[i]) / 2
    found[population.shares.places[:, 0]] = rng.normal(size=len(population.shares.places)) / 2
    switching = population.switch_intercepts
    found[switching] += rng.normal(size=len(switching))
    return np.clip(found, space.low, space.high)


def _without_random_effects(
    population: Population,
    params: np.ndarray,
    settings: Settings,
    report: Report,
    kept: np.ndarray | None,
) -> Found:
    """Finish the fit of a population with covariates or latent classes but no random effects.

    It goes to the maximum nearest to `params`, and computes the standard errors and each subject's
    log-likelihood in each class. `kept` is a mask of the subjects to fit, or None for all.
    """
    mixture, start = _counting(population.objective, kept), population.in_order(params)
    clusters = [population.clusters() if settings.covariance else None]
    settings = settings._replace(restarts=0, search=False, anneal=False)
    (best,) = estimate([mixture], settings, report, clusters, start, FirstStage.of(population))
    if np.isnan(best.log_likelihood):
        raise ConvergenceError(best.notes[0])
    arguments = cast((mixture.sized(1), best.params), settings.dtype)
    work = mixture.hints.work
    found = np.asarray(compiling.run(type(mixture).by_class, *arguments, work=work), float)
    by_group = (found[:, list(group.classes)] for group in mixture.groups)
    return Found(
        best, [Posteriors(x, np.zeros((*x.shape, 0)), np.zeros((*x.shape, 0, 0))) for x in by_group]
    )


def by_class(population: Population, found: Found) -> np.ndarray:
    """Return each of N subjects' log-likelihood under each of C latent classes, as [N, C].

    The values are those at the fit `found`, with any random effects integrated out.
    """
    result = np.zeros((len(population.weights), len(population.classes)))
    for group, posteriors in zip(population.groups, found.posteriors, strict=True):
        result[:, list(group.classes)] = posteriors.log_likelihood
    return result


def integral(population: Population, draws: int, settings: Settings, report: Report) -> Integral:
    """Build a population's marginal likelihood, with about `draws` quadrature points a subject.

    The points are not yet adapted to the subjects' posteriors. A likelihood with kinks or jumps is
    smoothed at a low temperature.
    """
    objective = RandomEffects.of(population, min(draws, block_size(population)))
    temperature = None if objective.hints.smooth else _SMOOTHING[-1]
    return Integral(objective, draws, temperature, settings, report)


def allowed_error(population: Population) -> float:
    """Return how much error from numerical integration a population's log-likelihood may have.

    It is 0.1 for one or two random effects. With more it is larger, and grows with the subjects.
    """
    dimensions, subjects = population.dimensions, len(population.weights)
    if dimensions < 3:
        return 0.1
    return max(0.1, 0.001 * subjects) if dimensions == 3 else max(0.5, 0.003 * subjects)


def _first_draws(population: Population, rough: Integral, params: np.ndarray) -> int:
    """Choose how many quadrature points to try first, for an accurate integral over random effects.

    It is the number in the coarse integral `rough`, or a multiple of that if there are three or
    more random effects, or if the likelihood jumps or drops abruptly in them near `params`.
    """
    draws = block_size(population)
    if population.dimensions >= 3:
        draws *= _REFINEMENT
    if rough.temperature is not None:
        return draws if population.dimensions >= 3 else draws * _REFINEMENT
    usual = rough if draws == rough.draws else rough.replace(draws=draws)
    has_cliffs = usual.steadied(params).objective.is_pinned
    return draws * _REFINEMENT if has_cliffs else draws


def _with_random_effects(
    population: Population,
    starts: list[np.ndarray],
    settings: Settings,
    report: Report,
    kept: np.ndarray | None,
    draws: int | None,
) -> Found:
    """Fit a population with random effects, from the best few parameter vectors in `starts`.

    The likelihood is first maximised with a coarse integral over the random effects. The best
    result is refitted with more quadrature points until the integral is accurate, at most a few
    times. `draws`, if given, fixes the number of points. `kept` is a mask of the subjects to fit,
    or None for all.
    """
    chosen, block = draws or population.draws, block_size(population)
    rough = integral(population, min(chosen or block, block), settings, report)
    rough, ends = rough.replace(objective=_counting(rough.objective, kept)), []
    for params in starts[:_RIVALS]:
        now = rough
        for temperature in [None] if rough.temperature is None else _SMOOTHING:
            value, params, now = now.replace(temperature=temperature).settled(params)
        ends.append((value, params, now))
    _, params, now = max(ends, key=lambda end: end[0])
    if not np.array_equal(ordered := population.in_order(params), params):
        now, params = now.adapted(ordered), ordered
    draws = chosen or _first_draws(population, now, params)
    for refinement in range(_REFINEMENTS + 1):
        if draws != now.draws:
            _, params, now = now.replace(draws=draws).settled(params)
        report("Checking the integral", None)
        exact = now if now.temperature is None else now.replace(temperature=None)
        finer = exact.replace(draws=_REFINEMENT * draws)
        moves = exact.objective.counts * (finer.at(params).values - exact.at(params).values)
        # Subjects' errors may cancel here by chance, and yet they would mislead the search.
        error = float(max(abs(moves.sum()), np.linalg.norm(moves)))
        if chosen or error <= allowed_error(population) or refinement == _REFINEMENTS:
            break
        draws *= _REFINEMENT
    best, found = now.estimate(
        params,
        draws if population.dimensions <= 3 else max(2 * block, draws // 2),
        population.clusters() if settings.covariance else None,
        FirstStage.of(population),
    )
    if now.temperature is not None:
        found = exact.at(best.params)
        best = best._replace(log_likelihood=exact.log_likelihood(found))
    return Found(best, found.posteriors, now.draws, error)


def _separating(population: Population, found: Estimate) -> np.ndarray:
    """Return a mask [P] of the latent classes' log-odds coefficients that show complete separation.

    A covariate then predicts a subject's class with certainty, so the coefficients would run to
    infinity. The sign of that is an enormous but finite standard error in `found`.
    """
    places, entries = population.shares.places, np.zeros(len(found.params), bool)
    if SHARE in population.designs:
        errors = found.stderr[places] / population.space.scale[places]
        entries[places] = (errors > _SEPARATED) & np.isfinite(errors)
    return entries
