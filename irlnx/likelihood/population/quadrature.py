"""Integrals over a subject's random effects, by adaptive quadrature.

A subject with many decisions has a narrow posterior, which points spread over the population would
miss. So each subject's log-likelihood is approximated by a quadratic, and the points are placed
on the normal posterior that follows from it (Pinheiro and Bates 1995). The quadratic is found from
the posterior's moments, as by Naylor and Smith (1982), so it needs no derivatives.
"""

import functools
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from irlnx.pytree import AnyArray

_INERTIA = 0.1
"""The share of a posterior's old covariance that is added to the new, lest it collapse."""

_FILLS_A_BALL = 500
"""The fewest points with which a grid beats spheres in three dimensions."""

_REACH, _STRETCH = 8.0, 0.7
"""How many standard deviations such a grid reaches, and how fast its spacing grows on the way."""


class Rule(NamedTuple):
    """Points and weights for the mean of a function of D standard normals."""

    points: Float[AnyArray, "D R"]
    log_weights: Float[AnyArray, " R"]

    @classmethod
    @functools.lru_cache(8)
    def of(cls, dimensions: int, size: int) -> Self:
        """About `size` points: a grid in up to three dimensions, and else on spheres.

        Unlike Gauss-Hermite points, an even grid copes with a likelihood that has a cliff.
        """
        if dimensions == 0:
            return cls(np.zeros((0, 1)), np.zeros(1))
        if dimensions < 3:
            points, log_weights = _grid(dimensions, size)
        elif dimensions == 3 and size >= _FILLS_A_BALL:
            points, log_weights = _stretched_grid(size)
        else:
            points, log_weights = _shells(dimensions, size)
        log_weights -= np.logaddexp.reduce(log_weights)
        # With an exact variance, a small random effect has no error to first order.
        variance = np.mean(points**2 @ np.exp(log_weights))
        return cls(points / np.sqrt(variance), log_weights)

    def block(self, index: int, size: int) -> "Rule":
        """Its `index`-th run of `size` points, filled up with some that have no weight."""
        at = slice(index * size, (index + 1) * size)
        padding = 0, size - len(self.log_weights[at])
        log_weights = np.pad(self.log_weights[at], padding, constant_values=-1e30)
        return Rule(np.pad(self.points[:, at], ((0, 0), padding)), log_weights)


def _grid(dimensions: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    side = size if dimensions == 1 else max(round(np.sqrt(4 * size / np.pi)), 2) + 1
    reach = min(np.sqrt(np.pi * side / 2), 8.5 - 1.5 * dimensions)
    axes = [np.linspace(-reach, reach, side)] * dimensions
    points = np.reshape(np.meshgrid(*axes), (dimensions, -1))
    points = points[:, (points**2).sum(0) <= reach**2 * (1 + 1e-9)]
    return points, -(points**2).sum(0) / 2


def _stretched_grid(size: int) -> tuple[np.ndarray, np.ndarray]:
    """An even grid in a ball, stretched outwards so that few points reach far into the tails.

    Where parameters trade off along a curve, a posterior has much wider tails than a normal's.
    """
    radius = np.arcsinh(_STRETCH * _REACH)
    axis = np.linspace(-radius, radius, round(np.cbrt(6 * size / np.pi)) + 1)
    even = np.reshape(np.meshgrid(axis, axis, axis), (3, -1))
    even = even[:, (even**2).sum(0) <= radius**2]
    lengths = np.maximum(np.linalg.norm(even, axis=0), 1e-9)
    factors = np.sinh(lengths) / lengths
    points = even * factors / _STRETCH
    return points, np.log(factors**2 * np.cosh(lengths)) - (points**2).sum(0) / 2


def _shells(dimensions: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A spherical-radial rule (Genz and Monahan 1998): pairs of opposite points on a few spheres.

    Each subject has the points turned another way, but an error in their lengths would add up over
    subjects. So the radii are Gauss-Laguerre's. Outer spheres get more than their share of points,
    since a posterior's tails may be wider than a normal's.
    """
    from scipy import special

    rng, points, log_weights = np.random.default_rng(0), [], []
    nodes, weights = special.roots_genlaguerre(max(int(np.log2(size)) - 2, 2), dimensions / 2 - 1)
    counts = np.ceil(size / 2 * np.sqrt(weights) / np.sqrt(weights).sum() - 0.5).clip(1).astype(int)
    for node, weight, count in zip(nodes, weights, counts, strict=True):
        directions = _spread_out(rng.normal(size=(dimensions, count)))
        points.append(np.sqrt(2 * node) * np.hstack([directions, -directions]))
        log_weights.append(np.full(2 * count, np.log(weight / count)))
    return np.hstack(points), np.concatenate(log_weights)


def _spread_out(vectors: np.ndarray) -> np.ndarray:
    """Unit vectors near these, whose second moments are nearly the sphere's."""
    for _ in range(10):
        left, _, right = np.linalg.svd(vectors, full_matrices=False)
        vectors = left @ right
        vectors /= np.linalg.norm(vectors, axis=0)
    return vectors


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
        # Effects that are perfectly correlated show nothing of the likelihood across their line.
        sizes = np.linalg.norm(cholesky, axis=-1, keepdims=True)
        back = np.linalg.pinv(cholesky / sizes, 1e-3) / sizes.mT
        curvature = back.mT @ (precision - np.eye(mean.shape[-1])) @ back
        linear = _times(back.mT, _times(precision, first)) + _times(curvature, mean)
        return self._replace(curvature=curvature, linear=linear)


def _product(a: Any, b: Any) -> Any:
    return a @ b if isinstance(a, np.ndarray) else jnp.matmul(a, b, precision="highest")


def _times(matrix: Any, vector: Any) -> Any:
    return (matrix * vector[..., None, :]).sum(-1)
