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

from irlnx.pytree import AnyArray, array_module

_INERTIA = 0.1
"""The share of a posterior's old covariance that is added to the new, to prevent collapse."""


_FILLS_A_BALL = 500
"""The fewest points with which a grid is more accurate than spheres, in three dimensions."""


_REACH, _STRETCH = 8.0, 0.7
"""How many standard deviations the 3-D grid reaches, and how fast its spacing grows outwards."""


class Rule(NamedTuple):
    """A quadrature rule of R points, for the expectation of a function of D standard normals.

    E[f(z)] is approximated by sum_r exp(log_weights[r]) * f(points[:, r]).
    """

    points: Float[AnyArray, "D R"]
    log_weights: Float[AnyArray, " R"]

    @classmethod
    @functools.lru_cache(8)
    def of(cls, dimensions: int, size: int) -> Self:
        """Build a rule of about `size` points for a standard normal in so many `dimensions`.

        It is a grid in one or two dimensions, or in three if `size` is large. Otherwise the points
        lie on spheres. Unlike Gauss-Hermite points, an even grid copes with a likelihood that drops
        abruptly. The weights sum to 1, and the points are scaled to have a variance of 1.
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
        """Return block number `index` of the rule, when it is cut into blocks of `size` points.

        A short block is padded to `size` with points of zero weight.
        """
        at = slice(index * size, (index + 1) * size)
        padding = 0, size - len(self.log_weights[at])
        log_weights = np.pad(self.log_weights[at], padding, constant_values=-1e30)
        return Rule(np.pad(self.points[:, at], ((0, 0), padding)), log_weights)


def _grid(dimensions: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an evenly spaced quadrature rule for a standard normal in one or two dimensions.

    The result is about `size` points [D, R], on an interval or within a disc, and their
    unnormalised log-weights [R].
    """
    side = size if dimensions == 1 else max(round(np.sqrt(4 * size / np.pi)), 2) + 1
    reach = min(np.sqrt(np.pi * side / 2), 8.5 - 1.5 * dimensions)
    axes = [np.linspace(-reach, reach, side)] * dimensions
    points = np.reshape(np.meshgrid(*axes), (dimensions, -1))
    points = points[:, (points**2).sum(0) <= reach**2 * (1 + 1e-9)]
    return points, -(points**2).sum(0) / 2


def _stretched_grid(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a quadrature rule for a standard normal in three dimensions, with long reach.

    The result is about `size` points [3, R] and their unnormalised log-weights [R]. They are an
    even grid in a ball, stretched outwards by sinh so that a few points reach far into the tails.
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
    """Return a spherical-radial quadrature rule for a standard normal (Genz and Monahan 1998).

    The result is about `size` points [D, R], in opposite pairs on a few spheres, and their
    unnormalised log-weights [R]. Each subject gets a different rotation of the points, but an error
    in their radii would add up over subjects, so the radii are Gauss-Laguerre nodes. Outer spheres
    get more than their share of points, since a posterior's tails may be wider than a normal's.
    """
    from scipy import special

    rng = np.random.default_rng(0)
    points = []
    log_weights = []
    nodes, weights = special.roots_genlaguerre(max(int(np.log2(size)) - 2, 2), dimensions / 2 - 1)
    counts = np.ceil(size / 2 * np.sqrt(weights) / np.sqrt(weights).sum() - 0.5).clip(1).astype(int)
    for node, weight, count in zip(nodes, weights, counts, strict=True):
        directions = _spread_out(rng.normal(size=(dimensions, count)))
        points.append(np.sqrt(2 * node) * np.hstack([directions, -directions]))
        log_weights.append(np.full(2 * count, np.log(weight / count)))
    return np.hstack(points), np.concatenate(log_weights)


def _spread_out(vectors: np.ndarray) -> np.ndarray:
    """Return unit vectors near the columns of `vectors` [D, n], but spread more evenly.

    Their second moments are made close to the second moments of the uniform law on the sphere.
    """
    for _ in range(10):
        left, _, right = np.linalg.svd(vectors, full_matrices=False)
        vectors = left @ right
        vectors /= np.linalg.norm(vectors, axis=0)
    return vectors


class Quadratic(NamedTuple):
    """Quadratic approximations to subjects' log-likelihoods, used to place quadrature points.

    In the D parameters v that vary between subjects, an approximation is `linear @ v - v @
    curvature @ v / 2`. The leading axes are over subjects and latent classes.

    Attributes:
        curvature: Minus the Hessian of each approximation.
        linear: Its gradient at v = 0.
        rotation: A fixed random rotation of the rule's points, so that subjects' integration errors
            differ and tend to cancel.
    """

    curvature: Float[AnyArray, "*N D D"]
    linear: Float[AnyArray, "*N D"]
    rotation: Float[AnyArray, "*N D D"]

    @classmethod
    def flat(cls, subjects: int, classes: int, dimensions: int) -> Self:
        """Return an approximation of zero for each subject and class, with random rotations.

        With no curvature and no slope, the quadrature points follow the population's distribution.
        """
        shape = (subjects, classes, dimensions, dimensions)
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=shape))[0]
        return cls(np.zeros(shape), np.zeros(shape[:-1]), rotation)

    def placed(self, rule: Rule, mean: Array, cholesky: Array) -> tuple[Array, Array]:
        """Move a rule's R points onto one subject's approximate posterior, for each of C classes.

        The subject's parameters are `mean + cholesky @ z`, with `mean` [C, D], `cholesky` [C, D, D]
        and z standard normal.

        Returns:
            Points z [C, D, R] and log-weights [C, R]. The weights include the importance ratio, so
            that the weighted sum of f(z) approximates E[f(z)] under the standard normal.
        """
        precision, pull = self._standardised(mean, cholesky)
        root = jnp.linalg.cholesky(precision)
        inverse = jnp.linalg.inv(root).mT
        centre = _times(inverse, _times(inverse.mT, pull))
        points = centre[..., None] + _product(_product(inverse, self.rotation), rule.points)
        ratio = ((rule.points**2).sum(0) - (points**2).sum(-2)) / 2
        shrinkage = jnp.log(jnp.diagonal(root, 0, -2, -1)).sum(-1, keepdims=True)
        return points, rule.log_weights + ratio - shrinkage

    def _standardised(self, mean: Any, cholesky: Any) -> tuple[Any, Any]:
        """Return the precision matrix of z's normal posterior, and that matrix times z's mean.

        The parameters are `mean + cholesky @ z`, z has a standard normal prior, and this quadratic
        is the log-likelihood.
        """
        eye = np.eye(mean.shape[-1], dtype=mean.dtype)
        precision = eye + _product(cholesky.mT, _product(self.curvature, cholesky))
        return precision, _times(cholesky.mT, self.linear - _times(self.curvature, mean))

    def matching(self, mean: Any, cholesky: Any, first: Any, second: Any) -> Self:
        """Return updated quadratics, whose normal posteriors have about the measured moments.

        The parameters are `mean + cholesky @ z`, with a standard normal prior on z. `first` [...,
        D] and `second` [..., D, D] are the mean and covariance of z's posterior, as quadrature
        found them. A little of the old covariance is added, and no variance may exceed the prior's.
        The arrays may be NumPy's or JAX's.
        """
        xp = array_module(first)
        old = xp.linalg.inv(self._standardised(mean, cholesky)[0])
        variances, axes = xp.linalg.eigh(second + _INERTIA * old)
        precision = (axes / xp.minimum(variances, 1)[..., None, :]) @ axes.mT
        # Effects that are perfectly correlated show nothing of the likelihood across their line.
        sizes = xp.linalg.norm(cholesky, axis=-1, keepdims=True)
        back = xp.linalg.pinv(cholesky / sizes, 1e-3) / sizes.mT
        curvature = back.mT @ (precision - np.eye(mean.shape[-1], dtype=mean.dtype)) @ back
        linear = _times(back.mT, _times(precision, first)) + _times(curvature, mean)
        return self._replace(curvature=curvature, linear=linear)


def _product(a: Any, b: Any) -> Any:
    """Return the matrix product `a @ b`, at full precision if `a` is a JAX array."""
    return a @ b if isinstance(a, np.ndarray) else jnp.matmul(a, b, precision="highest")


def _times(matrix: Any, vector: Any) -> Any:
    """Multiply matrices [..., M, N] by vectors [..., N], to give [..., M]."""
    return (matrix * vector[..., None, :]).sum(-1)
