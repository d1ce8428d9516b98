"""Intervals for few decisions, from the posterior under a weak prior.

A likelihood-ratio test takes its threshold from a law that holds for many noisy decisions. Someone
who answers a few questions with perfect consistency is fitted best with no noise at all, and the
test then rejects all but a sliver of values, although an ordinary amount of noise would often give
the same answers. A posterior averages over the noise instead of taking its best value.

The prior is normal along each parameter's `Line`. The posterior is integrated by adaptive multiple
importance sampling (Cornuet, Marin, Mira and Robert 2012), from fixed Sobol' points.
"""

import functools

import numpy as np
from jax import Array, lax
from jaxtyping import Float

from irlnx import compiling
from irlnx.estimation.diagnosis import BRACKETED, SEVERAL
from irlnx.estimation.fitted import Fitted
from irlnx.likelihood.objective import Objective
from irlnx.pytree import cast

_PRIOR = 3.0
"""The prior's standard deviation. For a rate such as k it spans a factor of 400 either way."""

_POINTS, _ADAPTATIONS = 512, 4
"""Points are drawn so many at a time: from the prior, near the estimate, and so often again."""

_TAILS = 4
"""The degrees of freedom of the Student's laws from which they are drawn."""

_FEW_DECISIONS, _FEW_PARAMETERS, _LITTLE_WORK = 500, 6, 10**6


def applies(fitted: Fitted) -> bool:
    """Whether the decisions are independent and few, and the model is small enough to integrate."""
    found, objective = fitted.estimate, fitted.objective
    independent = found.clusters is None and found.inflation is None
    small = objective.space.estimated.sum() <= _FEW_PARAMETERS and objective.work <= _LITTLE_WORK
    return independent and found.n_decisions <= _FEW_DECISIONS and bool(small)


def credible(fitted: Fitted, level: float) -> Float[np.ndarray, "P 2"]:
    """The central interval of each entry's posterior, or NaN for one that is held fixed."""
    found, space = fitted.estimate, fitted.objective.space
    free = np.flatnonzero(space.estimated)
    line = fitted.line()._replace(unit=np.asarray(space.scale)).only(free)
    # An estimate that has run off says nothing of where the prior should lie.
    settled = np.isfinite(found.stderr) | np.isin(found.status, (BRACKETED, SEVERAL))
    centre = line.place(
        np.where(settled, found.params, space.constrain(space.unconstrain(space.start)))[free]
    )
    spread = np.fmin(found.stderr[free] * line.slope(found.params[free]), 1)
    proposals = [(centre, _PRIOR * np.eye(len(free))), (centre, np.diag(spread))]

    places, heights = np.zeros((0, len(free))), np.zeros(0)
    with fitted.settings.precision():
        objective = cast(fitted.objective, fitted.settings.dtype)
        for i, standard in enumerate(_student_points(len(free))):
            if i == len(proposals):
                proposals.append(
                    _moments(places, _weights(places, heights, proposals), proposals[-1][1])
                )
            new = proposals[i][0] + standard @ proposals[i][1].T
            params = np.tile(found.params, (_POINTS, 1))
            params[:, free] = fitted.within_range(free, line.value(new).T).T
            params = params.astype(fitted.settings.dtype)
            fits = np.asarray(
                compiling.run(_heights, objective, params, work=objective.work * _POINTS)
            )
            prior = np.sum((new - centre) ** 2, 1) / (2 * _PRIOR**2)
            places, heights = np.vstack([places, new]), np.append(heights, fits - prior)
    weights, tails = _weights(places, heights, proposals), [(1 - level) / 2, (1 + level) / 2]
    ends = np.full((space.size, 2), np.nan)
    ends[free] = line.value(np.quantile(places, tails, 0, weights=weights, method="inverted_cdf")).T
    return ends


def _heights(objective: Objective, params: Float[Array, "N P"]) -> Float[Array, " N"]:
    def height(params: Array) -> Array:
        total = objective.log_likelihood(params)
        return total if objective.penalty is None else total - objective.penalty(params)

    at_once = min(objective.largest_batch, _POINTS) if objective.gains_from_batching else None
    return lax.map(height, params, batch_size=at_once)


@functools.cache
def _student_points(size: int) -> Float[np.ndarray, "rounds N D"]:
    from scipy import special
    from scipy.stats import qmc

    uniform = qmc.Sobol(size + 1, rng=0).random(8 * _POINTS)[: (2 + _ADAPTATIONS) * _POINTS]
    stretch = np.sqrt(_TAILS / special.chdtri(_TAILS, uniform[:, -1:]))
    return (special.ndtri(uniform[:, :-1]) * stretch).reshape(-1, _POINTS, size)


def _weights(
    places: np.ndarray, heights: np.ndarray, proposals: list[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Each point's share of the posterior, as a draw from the mixture of all the proposals."""
    density = np.zeros(len(places))
    for mean, root in proposals:
        distance = np.sum(((places - mean) @ np.linalg.inv(root).T) ** 2, 1)
        density += (1 + distance / _TAILS) ** (-(_TAILS + len(mean)) / 2) / np.prod(np.diag(root))
    logs = np.where(np.isfinite(heights), heights - np.log(density), -1e300)
    weights = np.exp(logs - logs.max())
    return weights / weights.sum()


def _moments(
    places: np.ndarray, weights: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The next proposal. It keeps some of the last one's spread, or one point could collapse it."""
    mean = weights @ places
    covariance = ((places - mean).T * weights) @ (places - mean)
    return mean, np.linalg.cholesky(covariance + 0.02 * root @ root.T)
