"""An approximation of 1 / z by a short sum of exponentials, for hyperbolic discounts."""

import functools

import numpy as np

TOLERANCES = {4: 1e-7, 8: 1e-14}
"""The relative error that is allowed, by the bytes in a float."""


@functools.cache
def reciprocal(longest: int, itemsize: int) -> tuple[np.ndarray, np.ndarray]:
    """Return weights c and rates a such that sum(c * exp(-a * z)) = 1 / z for z in [1, longest].

    The relative error is within the tolerance for floats of `itemsize` bytes.

    The sum is the trapezoid rule on the integral of exp(-a * z) over a. Substituting
    `a = exp(x - exp(-x)) / scale` thins out the slow rates. Terms are added until the error,
    checked on a grid far finer than its ripple, is within the tolerance.
    """
    tolerance = TOLERANCES[itemsize]
    z = np.geomspace(1, longest, 4096)
    scale = longest / 2
    depth = -np.log(tolerance / 8)
    first, last = -np.log(depth), np.log(depth * scale)
    for count in range(8, 256):
        x, step = np.linspace(first, last, count, retstep=True)
        rates = np.exp(x - np.exp(-x)) / scale
        weights = step * (1 + np.exp(-x)) * rates
        if np.abs(z * (np.exp(-np.outer(z, rates)) @ weights) - 1).max() <= tolerance:
            return weights, rates
    raise ArithmeticError(f"No sum of exponentials is accurate over {longest} steps.")
