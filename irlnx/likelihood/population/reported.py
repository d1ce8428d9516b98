"""A population's parameters as a paper reports them, with errors by the delta method."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from irlnx.estimation.diagnosis import Estimate
from irlnx.estimation.fitted import critical
from irlnx.likelihood.population.links import FURTHEST_REPORTED, Clipped, Link
from irlnx.likelihood.population.specification import SHARE, Population

_STEP = 1e-30
"""f(x + ih) / h has the derivative as its imaginary part, with no rounding however small h is."""


class Derived(NamedTuple):
    """Functions of the estimates: their values, covariance, status, ranges and freedom."""

    values: pd.Series
    covariance: np.ndarray
    status: np.ndarray
    links: list[Link]
    degrees: np.ndarray

    @classmethod
    def of(cls, function: Any, found: Estimate) -> "Derived":
        """From a function of the vector that gives each name's value and range."""
        rows = function(found.params)
        moves = found.params + _STEP * 1j * np.eye(len(found.params))
        slopes = np.array([[x.imag for x, _ in function(at).values()] for at in moves]).T / _STEP
        # A value has the status of the first entry in doubt that it depends on.
        doubts = (slopes != 0) & (found.status != "ok")
        status = np.where(doubts.any(1), found.status[doubts.argmax(1)], "ok").astype(object)
        covariance = np.full((len(rows), len(rows)), np.nan)
        if found.covariance is not None:
            variances = np.diag(found.covariance)
            known = np.where(np.isfinite(found.covariance), found.covariance, 0)
            covariance, unknown = slopes @ known @ slopes.T, (slopes != 0) @ ~np.isfinite(variances)
            covariance[unknown] = covariance[:, unknown] = np.nan
            free = (slopes != 0) @ np.isinf(variances)
            covariance[free, free] = np.inf
        values, links = zip(*rows.values(), strict=True)
        degrees = np.where(slopes != 0, found.degrees_of_freedom, np.inf).min(1)
        return cls(pd.Series(values, list(rows), float), covariance, status, list(links), degrees)

    @property
    def stderr(self) -> np.ndarray:
        """The standard errors."""
        return np.sqrt(np.maximum(np.diag(self.covariance), 0))

    def intervals(self, level: float) -> pd.DataFrame:
        """Wald's, which are even on the unbounded scale."""
        ends = []
        for value, stderr, link, half_width in zip(
            self.values.to_numpy(),
            self.stderr,
            self.links,
            critical(level, self.degrees),
            strict=True,
        ):
            with np.errstate(all="ignore"):
                reach = half_width * stderr / link.slope(value) * np.array([-1, 1])
                ends.append(
                    link if np.isinf(stderr) else link.bounded(link.unbounded(value) + reach)
                )
        low, high = np.array(ends).T
        return pd.DataFrame({"estimate": self.values, "low": low, "high": high})


def reported(population: Population, params: np.ndarray) -> dict[str, tuple[Any, Link]]:
    """Each number that a table shows, with its range. `params` may be complex."""
    entries, estimated = population.entries, population.space.estimated
    zero = -np.concatenate(
        [np.zeros(0), *(x.matrix.mean() for k, x in population.designs.items() if k != SHARE)]
    )
    rows = {i: (params[i], x.link) for i, x in enumerate(entries) if estimated[i]}
    for group in population.groups:
        # The vector has the subject with average covariates, and a formula's intercept has none.
        for one, centres in zip(group.moved, group.centres(params, zero), strict=True):
            at = group.places.entries[:, one.entry]
            lost = (abs(centres.real) > FURTHEST_REPORTED) & bool(one.link.name)
            values = one.link.bounded(centres) * np.where(lost, np.nan, 1)
            rows |= {i: (x, one.link) for i, x in zip(at, values, strict=True)}
        spreads, roots = group.spreads(params), group.correlation_root(params)
        below = np.tril_indices(len(group.units), -1)
        signs = np.where(spreads.real < 0, -1, 1)
        for at, values in zip(group.places.spreads, signs * spreads, strict=True):
            rows |= {i: (x, Clipped(0.0)) for i, x in zip(at, values, strict=True)}
        for at, root in zip(group.places.correlations, signs[..., None] * roots, strict=True):
            rows |= {
                i: (x, Link(-1.0, 1.0)) for i, x in zip(at, (root @ root.T)[below], strict=False)
            }
    named = {entries[i].name: row for i, row in rows.items() if i not in population.shares.places}
    return named | _shares(population, params)


def _shares(population: Population, params: np.ndarray) -> dict[str, tuple[Any, Link]]:
    """The mean share of each class, and with covariates the log-odds against the first."""
    if len(population.classes) < 2:
        return {}
    means = np.exp(population.shares.log_priors(params)).mean(0)
    rows = {
        f"{SHARE}[{k}]": (x, Link(0.0, 1.0)) for k, x in zip(population.classes, means, strict=True)
    }
    for first, *rest in population.shares.places if SHARE in population.designs else ():
        intercept = (
            params[first] - params[rest] @ population.designs[SHARE].matrix.mean().to_numpy()
        )
        rows[f"{population.entries[first].name}:Intercept"] = intercept, Link()
        rows |= {population.entries[i].name: (params[i], Link()) for i in rest}
    return rows


def by_subject(
    population: Population, params: np.ndarray, chances: np.ndarray, posteriors: Any
) -> pd.DataFrame:
    """Each subject's class, and their own value of each parameter that differs between them."""
    columns: dict[str, Any] = {}
    if len(labels := list(population.classes)) > 1:
        columns["class"] = np.array(labels, object)[chances.argmax(1)]
        columns |= {f"p({label})": x for label, x in zip(labels, chances.T, strict=True)}
    specs, own = list(population.classes.values()), dict[str, list[Any]]()
    for group, found in zip(population.groups, posteriors, strict=True):
        spec, cholesky = specs[group.classes[0]], group.cholesky(params)
        weights = chances[:, list(group.classes)]
        shifts = (cholesky @ found.first[..., None])[..., 0]
        spreads = np.sqrt(np.diagonal(cholesky @ found.second @ cholesky.mT, 0, -2, -1))
        values = {
            i: (np.broadcast_to(params[at], weights.shape), 0 * weights)
            for i, at in enumerate(group.places.entries.T)
            if population.entries[at[0]].name != spec.names[i] and population.space.estimated[at[0]]
        }
        for one, centre in zip(
            group.moved, group.centres(params, population.average_covariates), strict=True
        ):
            shift, spread = (
                (0, 0) if one.effect is None else (x[..., one.effect] for x in (shifts, spreads))
            )
            value = one.link.bounded(centre + shift)
            with np.errstate(divide="ignore"):
                values[one.entry] = value, spread * one.link.slope(value)
        for i, pair in sorted(values.items()):
            own.setdefault(spec.names[i], []).append((weights, *pair))
    for name, parts in own.items():
        weights, value, spread = map(np.hstack, zip(*parts, strict=True))
        with np.errstate(invalid="ignore"):
            weights = weights / weights.sum(1, keepdims=True)
        columns[name] = mean = (weights * value).sum(1)
        columns[f"sd({name})"] = np.sqrt(
            (weights * (spread**2 + (value - mean[:, None]) ** 2)).sum(1)
        )
    assert population.demos.subjects is not None
    return pd.DataFrame(columns, population.demos.subjects.rename("subject"))
