"""Intervals for few decisions, from the posterior under a weak prior.

A likelihood-ratio test takes its threshold from the limit of many noisy decisions. Someone
who answers a few questions with perfect consistency is fitted best with no noise at all, and the
test then rejects all but a sliver of values, although an ordinary amount of noise would often give
the same answers. A posterior averages over the noise instead of taking its best value.

The prior is normal on each parameter's unbounded scale. The posterior is integrated by adaptive
multiple importance sampling (Cornuet, Marin, Mira and Robert 2012), from fixed Sobol' points.
"""

import functools

import numpy as np
from jax import Array, lax
from jaxtyping import Float

from irlnx import compiling
from irlnx.estimation.diagnosis import BRACKETED, SEVERAL
from irlnx.estimation.fitted import Fitted, tails
from irlnx.likelihood.objective import Objective
from irlnx.pytree import cast

_PRIOR = 3.0
"""The prior's standard deviation. For a rate such as k it spans a factor of 400 either way."""

_POINTS, _ADAPTATIONS = 512, 4
"""The points in each round of sampling, and the number of rounds with an adapted proposal.

Two rounds come before those: one as wide as the prior, and one near the estimate.
"""


_TAILS = 4
"""The degrees of freedom of the Student's t distributions from which the points are drawn."""


_FEW_DECISIONS, _FEW_PARAMETERS, _LITTLE_WORK = 500, 6, 10**6
"""The most decisions, fitted parameters and work per likelihood for which the posterior is used."""


def applies(fitted: Fitted) -> bool:
    """Tell whether a fit's default intervals should also cover its posterior under a weak prior.

    They should if the decisions are few and independent, the dynamics are known, and the model is
    small enough to integrate.
    """
    found, objective = fitted.estimate, fitted.objective
    independent = found.clusters is None and found.inflation is None
    small = objective.space.estimated.sum() <= _FEW_PARAMETERS
    cheap = objective.hints.work <= _LITTLE_WORK
    return independent and found.n_decisions <= _FEW_DECISIONS and bool(small and cheap)


def credible(fitted: Fitted, level: float) -> Float[np.ndarray, "P 2"]:
    """Return each parameter's central credible interval at `level`, under a weak prior.

    The prior is a wide normal on each parameter's unbounded scale, centred on the estimate, or on
    the start if the data do not pin the estimate down. The posterior is integrated by importance
    sampling. A parameter that was held fixed has NaN.
    """
    found, space = fitted.estimate, fitted.objective.space
    free = np.flatnonzero(space.estimated)
    link = fitted.link()._replace(unit=np.asarray(space.scale)).only(free)
    # An estimate that has run off says nothing of where the prior should lie.
    settled = np.isfinite(found.stderr) | np.isin(found.status, (BRACKETED, SEVERAL))
    start = space.constrain(space.unconstrain(space.start))
    centre = link.unbounded(np.where(settled, found.params, start)[free])
    spread = np.fmin(found.stderr[free] / link.slope(found.params[free]), 1)
    proposals = [(centre, _PRIOR * np.eye(len(free))), (centre, np.diag(spread))]

    points, log_posteriors = np.zeros((0, len(free))), np.zeros(0)
    with fitted.settings.precision():
        objective = cast(fitted.objective, fitted.settings.dtype)
        for i, standard in enumerate(_student_points(len(free))):
            if i == len(proposals):
                weights = _weights(points, log_posteriors, proposals)
                proposals.append(_moments(points, weights, proposals[-1][1]))
            new = proposals[i][0] + standard @ proposals[i][1].T
            params = np.tile(found.params, (_POINTS, 1))
            params[:, free] = fitted.within_range(free, link.bounded(new).T).T
            params = params.astype(fitted.settings.dtype)
            work = objective.hints.work * _POINTS
            fits = np.asarray(compiling.run(_log_likelihoods, objective, params, work=work))
            prior = np.sum((new - centre) ** 2, 1) / (2 * _PRIOR**2)
            points = np.vstack([points, new])
            log_posteriors = np.append(log_posteriors, fits - prior)
    weights = _weights(points, log_posteriors, proposals)
    ends = np.full((space.size, 2), np.nan)
    quantiles = np.quantile(points, tails(level), 0, weights=weights, method="inverted_cdf")
    ends[free] = link.bounded(quantiles).T
    return ends


def _log_likelihoods(objective: Objective, params: Float[Array, "N P"]) -> Float[Array, " N"]:
    """Return the objective's penalised log-likelihood at each of N vectors of parameters."""
    hints = objective.hints
    at_once = min(hints.largest_batch, _POINTS) if hints.gains_from_batching else None
    return lax.map(objective.penalised, params, batch_size=at_once)


@functools.cache
def _student_points(size: int) -> Float[np.ndarray, "rounds N D"]:
    """Return fixed quasi-random draws from a standard Student's t in `size` dimensions.

    There are N points for each round of importance sampling, made from a Sobol' sequence.
    """
    from scipy import special
    from scipy.stats import qmc

    uniform = qmc.Sobol(size + 1, rng=0).random(8 * _POINTS)[: (2 + _ADAPTATIONS) * _POINTS]
    stretch = np.sqrt(_TAILS / special.chdtri(_TAILS, uniform[:, -1:]))
    return (special.ndtri(uniform[:, :-1]) * stretch).reshape(-1, _POINTS, size)


def _weights(
    points: np.ndarray, log_posteriors: np.ndarray, proposals: list[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Return the importance weights [N], which sum to 1, of `points` [N, D] in the posterior.

    `log_posteriors` has the unnormalised log posterior density at each point. The points are taken
    as draws from an equal mixture of the `proposals`. Each of those is a Student's t distribution,
    given by its mean and the Cholesky factor of its scale matrix.
    """
    density = np.zeros(len(points))
    for mean, root in proposals:
        distance = np.sum(((points - mean) @ np.linalg.inv(root).T) ** 2, 1)
        density += (1 + distance / _TAILS) ** (-(_TAILS + len(mean)) / 2) / np.prod(np.diag(root))
    logs = np.where(np.isfinite(log_posteriors), log_posteriors - np.log(density), -1e300)
    weights = np.exp(logs - logs.max())
    return weights / weights.sum()


def _moments(
    points: np.ndarray, weights: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and Cholesky factor of the next proposal, fitted to weighted `points` [N, D].

    `root` is the Cholesky factor of the last proposal. A little of that spread is added, so that
    one point with nearly all the weight cannot collapse the proposal.
    """
    mean = weights @ points
    covariance = ((points - mean).T * weights) @ (points - mean)
    return mean, np.linalg.cholesky(covariance + 0.02 * root @ root.T)
