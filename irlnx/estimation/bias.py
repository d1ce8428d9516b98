"""The bias that a sampled world's regression gives to the estimates.

The bias has two causes. The ridge penalty shrinks the dynamics. And the noise in the regression
acts as measurement error in a regressor does: it lowers the likelihood most at the parameters that
depend most on the dynamics, and so pushes the estimates away from them. Both causes are removed
from the log-likelihood L by

    L*(C) = 2 L(C) - (L(C + E) + L(C - E)) / 2,

where C is the unsmoothed coefficients, and E is a draw of their error. The terms of first order in
E cancel, and the terms of second order are what the noise in C has added once already. One Newton
step on L* then gives the correction.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from irlnx.estimation.fitted import Fitted
from irlnx.estimation.optimise.pool import Pool

_MOST_PARAMETERS = 32
"""With more parameters than this, `Bias.noise_share` is not measured and is left at zero."""


_LITTLE_NOISE = 0.1
"""A parameter's noise share gets no further draws of error once its mean is below this."""


_OFF_KINK = 1e-3
"""How far from the estimate the gradients are taken, in standard errors."""

Gradient = Callable[[np.ndarray], np.ndarray]
"""A function from parameters [P] to the gradient of a log-likelihood [P]."""


class Bias(NamedTuple):
    """The bias that a sampled world's regression gives to K estimates.

    Attributes:
        step: The correction to add to each estimate. It is one Newton step on the debiased
            log-likelihood, taken with the curvature of the ordinary log-likelihood.
        noise_share: The share of that curvature, along each estimate's profile, that is due only to
            noise in the regression.
    """

    step: Float[np.ndarray, " K"]
    noise_share: Float[np.ndarray, " K"]


def measure(fitted: Fitted, worlds: Sequence[Any], influence: Float[np.ndarray, "K P"]) -> Bias:
    """Estimate the bias that sampled worlds' regressions give to K of a fit's P parameters.

    The log-likelihood's gradient is evaluated with the regressions' shrinkage undone, and with
    draws of their error added and subtracted.

    Args:
        fitted: The fit.
        worlds: The world of each of the objective's terms. At least one is a sampled world.
        influence: The K parameters' rows of the inverse information matrix.

    Returns:
        Each parameter's correction, and the share of its information that is only noise.
    """
    # An optimum may sit on a kink, where a difference of gradients says nothing of the curvature.
    params = fitted.estimate.params + _OFF_KINK * _scaled(fitted, influence[0])
    length = float(np.finfo(fitted.settings.dtype).eps) ** (1 / 3)
    draws = next(len(x._variations.errors) for x in worlds if not x._is_tabular)
    unsmoothed = _gradient(fitted, _varied(fitted.objective, worlds, 0, 0))
    noisy = [
        _gradient(fitted, _varied(fitted.objective, worlds, draw, sign))
        for draw in range(draws)
        for sign in (1, -1)
    ]
    centre, around = unsmoothed(params), np.array([x(params) for x in noisy])
    # The fit's own gradient is not zero here, least of all if it stopped early.
    own = _gradient(fitted, fitted.objective)(params)
    step = influence @ (2 * centre - around.mean(0) - own)
    shares = np.zeros(len(influence))
    if len(influence) > _MOST_PARAMETERS:
        return Bias(step, shares)
    for i, direction in enumerate(influence):
        moved = params + length * _scaled(fitted, direction)
        clean, added = (unsmoothed(moved) - centre) @ direction, []
        for draw in range(draws):
            pair = slice(2 * draw, 2 * draw + 2)
            change = np.mean([x(moved) for x in noisy[pair]] - around[pair], 0)
            added.append(change @ direction / clean - 1)
            if abs(np.mean(added)) < _LITTLE_NOISE:
                break
        shares[i] = np.mean(added)
    return Bias(step, shares)


def _varied(objective: Any, worlds: Sequence[Any], draw: int, sign: int) -> Any:
    """Return a copy of `objective` with other coefficients in each sampled world's regression.

    The new coefficients have their shrinkage undone, and `sign` (-1, 0 or 1) times the world's
    draw of error number `draw` added. `worlds` has the world of each of the objective's terms.
    """
    terms = []
    for world, term in zip(worlds, objective.terms, strict=True):
        if term.regression is not None:
            unsmoothed, errors, *_ = world._variations
            coefficients = unsmoothed + sign * errors[draw]
            term = term.with_regression(term.regression.with_coefficients(coefficients))
        terms.append(term)
    return objective._with(terms=tuple(terms))


def _gradient(fitted: Fitted, objective: Any) -> Gradient:
    """Return a function from parameters [P] to the gradient of `objective`'s log-likelihood.

    The log-likelihood includes any penalty. The function reuses the code that was compiled for
    `fitted`, and converts its gradient from the optimiser's coordinates to the parameters' own.
    """
    space, total = objective.space, np.sum(objective.counts, dtype=np.float64)
    pool = Pool([objective], fitted.settings._replace(optimizer=None), lambda *_: None)

    def gradient(params: np.ndarray) -> np.ndarray:
        """Return the gradient [P] of the penalised log-likelihood at `params`."""
        position = space.unconstrain(params)
        (of_loss,) = pool.evaluate(position[None], [objective.counts]).gradient
        slope = (space.constrain(position + 1e-6) - space.constrain(position - 1e-6)) / 2e-6
        return -total * of_loss / np.where(slope == 0, np.inf, slope)

    return gradient


def _scaled(fitted: Fitted, direction: np.ndarray) -> np.ndarray:
    """Rescale `direction` [P] so that its largest entry, in units of standard errors, is 1 in size.

    A parameter of `fitted` that has no standard error is measured in a small step instead.
    """
    return direction / np.max(abs(direction) / fitted.step_size)
