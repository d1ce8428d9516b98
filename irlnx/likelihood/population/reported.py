"""Between a population's vector and the numbers that a paper reports.

The reported numbers follow the order of the vector, and then comes the mean share of each class,
and the chance of any switch. They differ from it in three ways. An intercept is for a subject whose
covariates are zero, and not average. A spread is positive and in its parameter's units. A
correlation is not a partial one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from irlnx.errors import InputError, check_choice, is_number
from irlnx.likelihood.links import FURTHEST
from irlnx.likelihood.parameters import ParameterSpace, with_entries
from irlnx.likelihood.population.vector import SHARE
from irlnx.pytree import array_module

if TYPE_CHECKING:
    from irlnx.likelihood.population.population import Population


def values(population: Population, params: Any) -> Any:
    """Convert a population's fitted vector into the numbers that a result's table reports.

    Intercepts are moved to covariates of zero, spreads are made positive, partial correlations
    become plain ones, and any classes' mean shares are appended. `params` may be a JAX array, or a
    complex NumPy one, as the delta method needs.
    """
    xp = array_module(params)
    found = _with_intercepts(population, params, -1)
    for group in population.groups:
        spreads = group.spreads(params)
        signs = xp.where(spreads.real < 0, -1, 1)
        found = with_entries(found, group.places.spreads, signs * spreads)
        if group.places.correlations.size:
            root = signs[..., None] * group.correlation_root(params)
            rows, columns = np.tril_indices(len(group.units), -1)
            products = (root[:, rows] * root[:, columns]).sum(-1)
            found = with_entries(found, group.places.correlations, products)
    if len(population.classes) == 1:
        return found
    parts = [found, population.mean_shares(params)]
    if population.switching is not None:
        parts.append(population.switches.chances(params))
    return xp.concatenate(parts)


def vector(population: Population, reported: Any) -> Any:
    """Convert the numbers that a result reports into the fitted vector. It inverts `values`."""
    xp = array_module(reported)
    size = len(population.entries)
    found = _with_intercepts(population, reported[:size], 1)
    for group in population.groups:
        spreads = group.places.spreads
        pairs = group.places.correlations
        found = with_entries(found, spreads, reported[spreads] / group.units)
        if pairs.size:
            rows, columns = np.tril_indices(len(group.units), -1)
            index = np.zeros((len(group.units),) * 2, int)
            index[rows, columns] = index[columns, rows] = np.arange(len(rows))
            matrix = xp.where(np.eye(len(index), dtype=bool), 1, reported[pairs][:, index])
            root = xp.linalg.cholesky(matrix)
            # A partial correlation is an entry's share of the length that its row has left.
            left = (1 - xp.cumsum(root**2, -1) + root**2)[:, rows, columns]
            found = with_entries(found, pairs, root[:, rows, columns] / xp.sqrt(left))
    end = size + len(population.classes)
    if len(population.classes) > 1 and SHARE not in population.designs:
        log_odds = xp.log(reported[size + 1 : end] / reported[size])
        found = with_entries(found, population.shares.places[:, 0], log_odds)
    if population.switching is not None:
        log_odds = population.switches.intercepts(reported[end:]).ravel()
        found = with_entries(found, population.switch_intercepts, log_odds)
    return found


def _with_intercepts(population: Population, params: Any, sign: int) -> Any:
    """Return the vector with each regression's intercept moved by `sign` times mean(x)'b.

    The move is on the unbounded scale. A `sign` of -1 goes from the subject with average covariates
    to one whose covariates are zero, and 1 goes back. An intercept that would overflow is NaN.
    """
    xp = array_module(params)
    designs = population.designs
    found = params
    means = np.concatenate([[], *(x.matrix.mean() for k, x in designs.items() if k != SHARE)])
    for group in population.groups:
        for one, centres in zip(group.moved, group.centres(params, sign * means), strict=True):
            if one.formula is not None:
                lost = (abs(centres.real) > FURTHEST) & one.link.has_end
                intercepts = one.link.bounded(centres) * xp.where(lost, np.nan, 1)
                found = with_entries(found, group.places.entries[:, one.entry], intercepts)
    if SHARE in designs:
        first, rest = population.shares.places[:, 0], population.shares.places[:, 1:]
        move = (params[rest] * designs[SHARE].matrix.mean().to_numpy()).sum(1)
        found = with_entries(found, first, params[first] + sign * move)
    return found


def held_entries(population: Population, space: ParameterSpace) -> dict[int, float]:
    """Return the value of each entry of the vector that `population.fixed` holds, by its position.

    Reported values, such as spreads and shares, are converted to the vector's terms. Raise
    InputError if a name is unknown or cannot be held by itself, or a value is outside `space`.
    """
    held = {}
    shares = {}
    switches = {}
    for name, value in population.fixed.items():
        check_choice("parameter in fixed=", name, population.labels)
        at = population.labels.get_loc(name)
        if name in population.switch_names:
            switches[name] = value
        elif at >= space.size:
            shares[at - space.size] = value
        elif population.is_reported_as_it_is[at]:
            if population.is_spread[at] and not (is_number(value) and value >= 0):
                raise InputError(f"fixed[{name!r}] is {value!r}; it must be a number from 0.")
            unit = population.entries[at].unit
            held[at] = space.checked_value(at, value, f"fixed[{name!r}]") / unit
        else:
            raise InputError(
                f"{name!r} cannot be held by itself: it follows from several of the numbers that "
                "are fitted. Hold a coefficient or a spread instead, or drop the covariates or "
                "correlated=."
            )
    if switches:
        held |= _held_switches(population, switches)
    return held | (_held_log_odds(population, shares) if shares else {})


def _held_switches(population: Population, given: dict[str, float]) -> dict[int, float]:
    """Convert fixed chances of switching into log-odds, by their positions in the vector.

    Raise InputError unless all are given, are above 0, and leave some chance of staying.
    """
    values = [given.get(name) for name in population.switch_names]
    chances = np.array([x if is_number(x) else 0 for x in values])
    with np.errstate(all="ignore"):
        found = population.switches.intercepts(chances)
    if not np.isfinite(found).all() or not (chances > 0).all():
        raise InputError(
            f"The chances of switching can only be held together. Give all of "
            f"{population.switch_names} in fixed=, each above 0, and with a sum below 1 from each "
            "mode."
        )
    return dict(zip(population.switch_intercepts.tolist(), found.ravel(), strict=True))


def _held_log_odds(population: Population, given: dict[int, float]) -> dict[int, float]:
    """Convert fixed shares of the latent classes into log-odds, by their positions in the vector.

    `given` has a share by class's index, for all classes or all but one. Raise InputError if it has
    fewer, if they are not positive with a sum of 1, or if the shares have covariates.
    """
    count = len(population.classes)
    if SHARE in population.designs or len(given) < count - 1:
        raise InputError(
            "The shares can only be held together. Give all of them, or all but one, in fixed=, "
            "and give them no covariates."
        )
    valid = all(map(is_number, given.values()))
    rest = 1 - sum(given.values()) if valid else 0
    shares = np.array([given.get(i, rest) for i in range(count)])
    if not valid or shares.min() <= 0 or not np.isclose(shares.sum(), 1):
        raise InputError("The shares in fixed= must be numbers above 0 that sum to 1.")
    entries = population.shares.places[:, 0].tolist()
    return dict(zip(entries, np.log(shares[1:] / shares[0]), strict=True))
