"""Standard errors and Wald's intervals for smooth functions of the parameters: the delta method."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from irlnx.estimation.diagnosis import Estimate
from irlnx.estimation.fitted import critical
from irlnx.likelihood.links import Link

_STEP = 1e-30
"""f(x + ih) / h has the derivative as its imaginary part, with no rounding however small h is."""


def transformed(found: Estimate, function: Callable[[np.ndarray], np.ndarray]) -> Estimate:
    """Return the `Estimate` of `function(params)`, given the estimate `found` of the parameters.

    The covariance comes from the delta method. Each output takes the first status other than "ok",
    and the fewest degrees of freedom, among the parameters that it depends on. `function` maps a
    NumPy vector to a vector, and must accept complex numbers, by which it is differentiated.
    """
    moved = (
        found.params + _STEP * 1j * np.eye(1, len(found.params), i)[0]
        for i in range(len(found.params))
    )
    slopes = np.array([function(at).imag for at in moved]).T / _STEP
    depends = slopes != 0
    # A value has the status of the first entry in doubt that it depends on.
    doubts = depends & (found.status != "ok")
    status = np.where(doubts.any(1), found.status[doubts.argmax(1)], "ok").astype(object)
    covariance = None
    if found.covariance is not None:
        own = slopes[:, found.covered]
        covariance = own @ np.where(np.isfinite(found.covariance), found.covariance, 0) @ own.T
        unknown, free = depends @ ~np.isfinite(found.stderr), depends @ np.isinf(found.stderr)
        covariance[unknown] = covariance[:, unknown] = np.nan
        covariance[free, free] = np.inf
    correction = found.correction
    if correction is not None:
        correction = np.where(
            depends @ np.isnan(correction), np.nan, slopes @ np.nan_to_num(correction)
        )
    return found._replace(
        params=function(found.params),
        status=status,
        covariance=covariance,
        has_error=None,
        degrees=np.where(depends, found.degrees_of_freedom, np.inf).min(1),
        correction=correction,
    )


def wald(found: Estimate, link: Link, level: float) -> Float[np.ndarray, "P 2"]:
    """Return each parameter's Wald interval at `level`, formed on the unbounded scale of `link`.

    An interval is symmetric on that scale, such as a log or a logit, and so stays within the range.
    It is extended on one side by any bias `correction` in `found`. An infinite standard error gives
    the whole range.
    """
    sides = np.array([[-1.0], [1.0]])
    with np.errstate(all="ignore"):
        reach = sides * critical(level, found.degrees_of_freedom) * found.stderr
        if found.correction is not None:
            reach += sides * np.maximum(sides * found.correction, 0)
        ends = link.bounded(link.unbounded(found.params) + reach / link.slope(found.params))
    whole = np.broadcast_arrays(link.low, link.high, found.params)[:2]
    return np.where(np.isinf(found.stderr), whole, ends).T
