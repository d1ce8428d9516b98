"""The bias that a sampled world's regression gives to the estimates.

It has two causes. The ridge penalty shrinks the dynamics. And the noise in the regression acts as
noise in a regressor does: it lowers the likelihood most where it matters most, which pushes the
estimates away from there. Both are removed from the log-likelihood L by

    L*(C) = 2 L(C) - (L(C + E) + L(C - E)) / 2,

where C is the unsmoothed coefficients, and E is a draw of their error. The terms of first order in
E cancel, and those of second order are what the noise in C has added once already. One Newton step
on L* then gives the correction.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from irlnx.estimation.fitted import Fitted
from irlnx.estimation.optimise.pool import Pool
from irlnx.worlds import SampledWorld

_MOST_PARAMETERS = 32
"""With more parameters than this, their shares of noise are not measured."""

_LITTLE_NOISE = 0.1
"""A share under this is not worth measuring with a further draw."""

_OFF_KINK = 1e-3
"""How far from the estimate the gradients are taken, in standard errors."""

Gradient = Callable[[np.ndarray], np.ndarray]
"""From parameters to the gradient of a log-likelihood."""


class Bias(NamedTuple):
    """What the regression does to K of the estimates.

    Attributes:
        step: The Newton step on L*, by the curvature of L.
        noise_share: The share of that curvature, along each one's profile, which is only noise.
    """

    step: Float[np.ndarray, " K"]
    noise_share: Float[np.ndarray, " K"]


def measure(fitted: Fitted, worlds: Sequence[Any], influence: Float[np.ndarray, "K P"]) -> Bias:
    """Return the bias of the estimates that move with the gradient by the rows of `influence`.

    `worlds` has the world of each of the objective's models.
    """
    # An optimum may sit on a kink, where a difference of gradients says nothing of the curvature.
    params = fitted.estimate.params + _OFF_KINK * _scaled(fitted, influence[0])
    length = float(np.finfo(fitted.settings.dtype).eps) ** (1 / 3)
    draws = next(len(x._variations.errors) for x in worlds if isinstance(x, SampledWorld))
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
    """Return the objective with unsmoothed coefficients, plus `sign` times a draw of error."""
    models = []
    for world, model in zip(worlds, objective.models, strict=True):
        if isinstance(world, SampledWorld):
            unsmoothed, errors, *_ = world._variations
            regression = model.solver.regression.with_coefficients(unsmoothed + sign * errors[draw])
            models.append(model._with(solver=model.solver.with_regression(regression)))
        else:
            models.append(model)
    return objective._with(models=tuple(models))


def _gradient(fitted: Fitted, objective: Any) -> Gradient:
    """Return the objective's gradient as a function. It runs the code that the fit compiled."""
    space, total = objective.space, np.sum(objective.counts, dtype=np.float64)
    pool = Pool([objective], fitted.settings._replace(optimizer=None), lambda *_: None)

    def gradient(params: np.ndarray) -> np.ndarray:
        position = space.unconstrain(params)
        (of_loss,) = pool.evaluate(position[None], [objective.counts]).gradient
        slope = (space.constrain(position + 1e-6) - space.constrain(position - 1e-6)) / 2e-6
        return -total * of_loss / np.where(slope == 0, np.inf, slope)

    return gradient


def _scaled(fitted: Fitted, direction: np.ndarray) -> np.ndarray:
    """Return `direction`, scaled so that the entry that moves most does so by a standard error."""
    return direction / np.max(abs(direction) / fitted.step_size)
