"""Integrals over a subject's random effects, by adaptive quadrature.

A subject with many decisions has a narrow posterior, which points spread over the population would
miss. So each subject's log-likelihood is approximated by a quadratic, and the points are placed
on the normal posterior that follows from it (Pinheiro and Bates 1995). The quadratic is found from
the posterior's moments, as by Naylor and Smith (1982), so it needs no derivatives.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from irlnx.pytree import AnyArray

_INERTIA = 0.1
"""The share of a posterior's old covariance that is added to the new, lest it collapse."""


class Rule(NamedTuple):
    """Points and weights for the mean of a function of D standard normals."""

    points: Float[AnyArray, "D R"]
    log_weights: Float[AnyArray, " R"]

    @staticmethod
    def usual_size(dimensions: int) -> int:
        """How many points there are by default."""
        return {1: 31, 2: 150}.get(dimensions, 300)

    @classmethod
    def of(cls, dimensions: int, size: int, seed: int = 0) -> Self:
        """About `size` points: an even grid in one or two dimensions, and else a Halton sequence.

        Unlike Gauss-Hermite points, an even grid copes with a likelihood that has a cliff.
        """
        if dimensions == 0:
            return cls(np.zeros((0, 1)), np.zeros(1))
        if dimensions <= 2:
            side = size if dimensions == 1 else max(round(np.sqrt(4 * size / np.pi)), 2) + 1
            reach = min(np.sqrt(np.pi * side / 2), 8.5 - 1.5 * dimensions)
            axes = [np.linspace(-reach, reach, side)] * dimensions
            points = np.reshape(np.meshgrid(*axes), (dimensions, -1))
            points = points[:, (points**2).sum(0) <= reach**2 * (1 + 1e-9)]
            precision = 1.0
        else:
            from scipy import special
            from scipy.stats import qmc

            half = qmc.Halton(dimensions, rng=seed).random(max(size // 2, 2 * dimensions))
            # They are wider than the normal, since a posterior's tails may be too.
            variance = 1 + dimensions**-0.5
            points = np.sqrt(variance) * special.ndtri(np.vstack([half, 1 - half]).T)
            precision = 1 - 1 / variance
        log_weights = -precision * (points**2).sum(0) / 2
        log_weights -= np.log(np.exp(log_weights).sum())
        # With exact second moments, what error is left does not add up over subjects.
        moments = (points * np.exp(log_weights)) @ points.T
        return cls(np.linalg.solve(np.linalg.cholesky(moments), points), log_weights)


class Quadratic(NamedTuple):
    """linear' v - v' curvature v / 2, which stands in for a log-likelihood in the parameters v.

    `rotation` turns the rule's points, so that subjects' errors differ.
    """

    curvature: Float[AnyArray, "*N D D"]
    linear: Float[AnyArray, "*N D"]
    rotation: Float[AnyArray, "*N D D"]

    @classmethod
    def flat(cls, subjects: int, classes: int, dimensions: int) -> Self:
        """Those of subjects of whom nothing is known yet."""
        shape = (subjects, classes, dimensions, dimensions)
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=shape))[0]
        return cls(np.zeros(shape), np.zeros(shape[:-1]), rotation)

    def placed(self, rule: Rule, mean: Array, cholesky: Array) -> tuple[Array, Array]:
        """Points z [C, D, R] and log-weights [C, R] for the mean of f(mean + cholesky z)."""
        precision, pull = self._standardised(mean, cholesky)
        root = jnp.linalg.cholesky(precision)
        inverse = jnp.linalg.inv(root).mT
        centre = _times(inverse, _times(inverse.mT, pull))
        points = centre[..., None] + _product(_product(inverse, self.rotation), rule.points)
        ratio = ((rule.points**2).sum(0) - (points**2).sum(-2)) / 2
        shrinkage = jnp.log(jnp.diagonal(root, 0, -2, -1)).sum(-1, keepdims=True)
        return points, rule.log_weights + ratio - shrinkage

    def _standardised(self, mean: Any, cholesky: Any) -> tuple[Any, Any]:
        """The precision of z's posterior, and that times its mean."""
        eye = np.eye(mean.shape[-1], dtype=mean.dtype)
        precision = eye + _product(cholesky.mT, _product(self.curvature, cholesky))
        return precision, _times(cholesky.mT, self.linear - _times(self.curvature, mean))

    def matching(self, mean: Any, cholesky: Any, first: Any, second: Any) -> Self:
        """The quadratics under which z has about these means and covariances, in NumPy."""
        old = np.linalg.inv(self._standardised(mean, cholesky)[0])
        variances, axes = np.linalg.eigh(second + _INERTIA * old)
        precision = (axes / np.minimum(variances, 1)[..., None, :]) @ axes.mT
        # A random effect of no size shows nothing of the likelihood.
        sizes = np.linalg.norm(cholesky, axis=-1, keepdims=True)
        back = np.linalg.pinv(cholesky / sizes, 1e-3) / sizes.mT
        curvature = back.mT @ (precision - np.eye(mean.shape[-1])) @ back
        linear = _times(back.mT, _times(precision, first)) + _times(curvature, mean)
        return self._replace(curvature=curvature, linear=linear)


def _product(a: Any, b: Any) -> Any:
    return a @ b if isinstance(a, np.ndarray) else jnp.matmul(a, b, precision="highest")


def _times(matrix: Any, vector: Any) -> Any:
    return (matrix * vector[..., None, :]).sum(-1)
