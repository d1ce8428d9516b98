"""Standard errors that allow for the bias of a sampled world's regression.

`bias.measure` corrects for shrinkage and noise. What the basis cannot represent at all has no such
correction, but its size can be gauged, and the errors are widened by that much. If the bias is too
large or too uncertain, no error is reported.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from irlnx.estimation import bias
from irlnx.estimation.diagnosis import POOR_DYNAMICS, Estimate
from irlnx.estimation.fitted import Fitted

_BY_ANCHORS, _BY_CELLS = 2.0, 3.0
"""The bias from a poor basis, as a multiple of each of two standard deviations that reveal it.

One is over the choice of anchors, and the other is between the cells of the basis. The multiples
are rounded from simulations with irrelevant coordinates, and with rough dynamics.
"""


_BY_CHANCE = 1.2
"""Randomness alone can make the variance between cells this many times the regression's own."""


_MOST_MISFIT, _MOST_CORRECTION = 1.5, 3.0
"""The largest bias from a poor basis, and the largest correction, that still get an interval.

Both are in standard errors.
"""


_MOST_NOISE = 0.6
"""The largest share of the information on a parameter that may be the regression's noise."""

_COARSE = (
    "Poor dynamics: the basis is too coarse for {what}, so no parameter has an error or an "
    "interval. Leave out coordinates that do not matter, or let basis='learnt' find them. If all "
    "matter, raise basis_size, and log more transitions in extra= to go with it."
)

_NOISY = (
    "Poor dynamics: the logged transitions say too little for some parameters to have an error or "
    "an interval. Log many more in extra=, with every action, or hold the agent's parameters fixed."
)


def allowing_for_bias(
    fitted: Fitted,
    worlds: Sequence[Any],
    slopes: Sequence[tuple[Any, np.ndarray]],
    influence: Float[np.ndarray, "K P"],
) -> Estimate:
    """Return the fit's estimate, adjusted for the bias from any sampled world's regression.

    The estimate gains a bias `correction` and wider standard errors. A parameter whose bias is too
    large or too uncertain gets the status "poor dynamics" and no error. With only tabular worlds,
    the estimate is returned unchanged.

    Args:
        fitted: The fit, with errors that allow for the noise in the dynamics.
        worlds: The world of each of the objective's terms.
        slopes: Each estimated world, with the Jacobian of the K parameters in that world's
            estimated dynamics, from `FirstStage.slopes`.
        influence: The rows of the inverse information matrix for the K parameters that the
            covariance covers.
    """
    found = fitted.estimate
    if all(world._is_tabular for world, _ in slopes):
        return found
    assert found.covariance is not None and found.inflation is not None
    known = np.isfinite(found.stderr) & (found.stderr > 0) & fitted.objective.space.estimated
    if not known.any():
        return found
    rows, stderr = known[found.covered], found.stderr[known]

    by_anchors, by_cells = np.zeros((2, len(stderr)))
    for world, own in slopes:
        if not world._is_tabular:
            by_anchors += world._variance_by_anchors(own[rows])
            by_cells += world._variance_by_cells(own[rows])
    by_cells -= _BY_CHANCE * stderr**2 * (1 - found.inflation[known] ** -2)
    # A misfit that shows in one parameter biases the others too, so the worst stands for all.
    of_values = _BY_ANCHORS * np.sqrt(np.max(by_anchors / stderr**2))
    of_dynamics = _BY_CELLS * np.sqrt(np.max(by_cells / stderr**2, initial=0))
    misfit = np.hypot(of_values, of_dynamics)
    if misfit > _MOST_MISFIT:
        what = "the agent's values" if of_values > of_dynamics else "the transitions"
        return _withheld(found, fitted.objective.space.estimated, _COARSE.format(what=what))

    step, shares = bias.measure(fitted, worlds, influence[rows])
    correction, widening = np.zeros(len(known)), np.hypot(1, misfit)
    # The curvature that is only noise has made the step too short.
    correction[known] = step / (1 - shares.clip(0, _MOST_NOISE))
    trusted = (shares <= _MOST_NOISE) & (abs(correction[known]) <= _MOST_CORRECTION * stderr)
    found = found._replace(
        covariance=found.covariance * widening**2,
        inflation=found.inflation * widening,
        correction=correction,
    )
    poor = np.zeros(len(known), bool)
    poor[known] = ~trusted
    return _withheld(found, poor, _NOISY) if poor.any() else found


def _withheld(found: Estimate, poor: np.ndarray, note: str) -> Estimate:
    """Return `found` with no standard error or interval for the parameters in the mask `poor`.

    They get the status "poor dynamics", unless their error is already infinite or they have no row
    in the covariance. `note` is added to the estimate's notes.
    """
    assert found.covariance is not None
    poor = poor & found.covered & ~np.isinf(found.stderr)
    covariance, rows = found.covariance.copy(), poor[found.covered]
    covariance[rows] = covariance[:, rows] = np.nan
    # A correction of NaN leaves no ends to an interval of any kind.
    correction = np.where(poor, np.nan, 0 if found.correction is None else found.correction)
    return found._replace(
        covariance=covariance,
        status=np.where(poor, POOR_DYNAMICS, found.status),
        correction=correction,
        notes=(*found.notes, note),
    )
