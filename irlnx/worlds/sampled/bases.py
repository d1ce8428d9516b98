"""Functions of an observation on which values are regressed, and the anchors that hold values."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax
from jaxtyping import Float, Integer

from irlnx.errors import InputError
from irlnx.pytree import AnyArray, Node, array_module

MOST_FUNCTIONS = 2048

NO_POLYNOMIAL = 99
"""What stands for the degree of a basis function that is no polynomial."""

_ANCHORS_EACH = 4
"""Anchors for each Gaussian. With as many anchors as functions, a projection would overshoot."""

_WIDTHS = (2.0, 1.0)
"""The standard deviations that Gaussians may have, in distances to the neighbouring centres."""

_NEGLIGIBLE = 1e-5
"""A combination of functions is dropped if, at the anchors, it is this small beside the largest."""

_DAMPING = 1e-6
"""The ridge penalty of the projection, for each unit of roughness."""

_LEAST_LEFT = 0.25
"""The least share of its residual that an anchor is taken to keep after the fit."""

_MULTIPLE = 16
"""A basis is padded with zeros to a multiple of this size, so that worlds share compiled code."""


class Basis(Node):
    """Basis functions of a vector observation, on which a `SampledWorld` regresses values.

    A subclass defines raw functions, such as Gaussians. They are mixed linearly to be orthonormal
    over the anchors, the logged observations at which values are held. The first basis function is
    constant, and the others grow rougher. It computes in NumPy or in JAX.

    Attributes:
        origin: The mean observation.
        axes: The matrix that takes an observation, less `origin`, to its coordinates.
        centres: Where the functions are centred, in those coordinates.
        mixing: The matrix that takes a constant and the functions to the basis.
    """

    origin: Float[AnyArray, " D"]
    axes: Float[AnyArray, "D C"]
    centres: Float[AnyArray, "centres C"]
    mixing: Any

    def coordinates(self, observations: Float[AnyArray, "n D"]) -> Float[AnyArray, "n C"]:
        """Centre the observations and project them on `axes`, which also standardise them."""
        return _matmul(observations - self.origin, self.axes)

    def nearest(self, coordinates: Float[AnyArray, "n C"]) -> Integer[AnyArray, " n"]:
        """Return the index of the nearest of `centres` to each row of standardised coordinates."""
        return _nearest(coordinates, self.centres)

    def functions(self, coordinates: Float[AnyArray, "n C"]) -> Float[AnyArray, "n functions"]:
        """Evaluate each raw function, such as a Gaussian, at each row of standardised coordinates.

        The orthonormal basis is a linear mix of these and a constant. A subclass defines them.
        """
        raise NotImplementedError

    def weighted(self, observations: Float[AnyArray, "n D"], weights: Any) -> Any:
        """Return the sum of the basis functions, weighted by `weights`, at each observation.

        It equals `self(observations) @ weights`, but never forms that array [n, K].
        """
        return self._mixed(observations, _matmul(self.mixing, weights))

    def __call__(self, observations: Float[AnyArray, "n D"]) -> Float[AnyArray, "n K"]:
        """Return the value of each of the K basis functions at each observation."""
        return self._mixed(observations, self.mixing)

    def _mixed(self, observations: Float[AnyArray, "n D"], mixing: Any) -> Any:
        """Return `[1, f(x)] @ mixing` for each observation x, where f is the raw `functions`."""
        return mixing[0] + _matmul(self.functions(self.coordinates(observations)), mixing[1:])


class Gaussians(Basis):
    """A basis of Gaussian radial functions, wider where data are sparser, and of linear terms."""

    widths: Float[AnyArray, " centres"]

    def functions(self, coordinates: Float[AnyArray, "n C"]) -> Float[AnyArray, "n functions"]:
        """Return, for each row, the height of each centre's Gaussian, and then the row itself."""
        xp = array_module(coordinates)
        bumps = xp.exp(squared_distances(coordinates, self.centres) / (-2 * self.widths**2))
        return xp.concatenate([bumps, coordinates], 1)


class Quadratics(Gaussians):
    """A basis of all polynomials up to the second degree, and then of Gaussians.

    It is for continuous actions. Those can reach far from what was logged, and only a polynomial
    says anything of what happens there. Near an optimum of control, values are about quadratic too.

    Attributes:
        degrees: Each basis function's degree, or `NO_POLYNOMIAL`.
    """

    degrees: Any = None

    def functions(self, coordinates: Float[AnyArray, "n C"]) -> Float[AnyArray, "n functions"]:
        """Return, for each row, the Gaussians' heights, the row, and its entries' products."""
        first, second = np.triu_indices(coordinates.shape[1])
        products = coordinates[:, first] * coordinates[:, second]
        return array_module(coordinates).concatenate([super().functions(coordinates), products], 1)


class OneHot(Basis):
    """A basis with an indicator for each distinct logged observation, called a centre.

    An observation that was never seen counts as the nearest centre.
    """

    def functions(self, coordinates: Float[AnyArray, "n C"]) -> Float[AnyArray, "n functions"]:
        """Return, for each row of coordinates, a one-hot row that marks its nearest centre."""
        is_nearest = self.nearest(coordinates)[:, None] == np.arange(len(self.centres))
        return is_nearest.astype(coordinates.dtype)

    def _mixed(self, observations: Float[AnyArray, "n D"], mixing: Any) -> Any:
        """Return `[1, one_hot(x)] @ mixing` for each observation x, by indexing `mixing`'s rows."""
        nearest = self.nearest(self.coordinates(observations))
        return mixing[0] + array_module(nearest).asarray(mixing)[1 + nearest]


class Approximation(NamedTuple):
    """A value function's approximation: a basis, and the anchor observations that hold values.

    Attributes:
        basis: The basis.
        anchors: Logged observations, spread over all that was seen.
        projection: From values at the anchors to their weights on the basis.
        roughness: How large a weight on each basis function makes those of the Gaussians, squared.
            It is None if the basis is exact, so that nothing is to be smoothed.
    """

    basis: Basis
    anchors: Float[np.ndarray, "M D"]
    projection: Float[np.ndarray, "K M"]
    roughness: Float[np.ndarray, " K"] | None

    @property
    def is_exact(self) -> bool:
        """Whether the basis is one-hot, and so spans every function of the logged observations."""
        return self.roughness is None

    def variance(self, slopes: Float[np.ndarray, "P K M"]) -> Float[np.ndarray, " P"]:
        """Estimate how much each of P quantities would vary if other anchors had been chosen.

        `slopes` has each one's gradient in `projection`, the map from values at the anchors to
        weights on the basis. The estimate is the jackknife's, which leaves out one anchor at a
        time. It is large where the basis cannot follow the values, and zero for a one-hot basis.
        """
        if self.is_exact:
            return np.zeros(len(slopes))
        at_anchors = self.basis(self.anchors)
        leverage = np.vecdot(at_anchors, self.projection.T)
        residuals = slopes - (slopes @ self.projection.T) @ at_anchors.T
        effects = np.sum(self.projection * residuals, 1) / (1 - leverage).clip(_LEAST_LEFT)
        return np.sum(effects**2, 1)


def gaussians(
    sample: Float[np.ndarray, "n D"], axes: np.ndarray, size: int, quadratic: bool = False
) -> list[Approximation]:
    """Build two candidate bases for a `sample` of observations: broad Gaussians, and narrow ones.

    Each has up to `size` Gaussians, centred on the sample's k-means after projecting it on `axes`.
    The two share their anchors, the sampled observations at which values are held. If they are to
    be `quadratic`, they are of the class `Quadratics`.
    """
    rng = np.random.default_rng(0)
    origin = sample.mean(0)
    sample, positions = distinct(sample)
    points = (sample - origin) @ axes
    times = np.bincount(positions)
    width = axes.shape[1]
    polynomials = quadratic * (width + 1) * (width + 2) // 2
    chosen = _spread(points, times, _ANCHORS_EACH * max(size, polynomials), rng)
    centres = points[chosen[:size]]
    for _ in range(10):
        nearest = _nearest(points, centres)
        counts = np.bincount(nearest, times, len(centres))[:, None]
        totals = np.stack([np.bincount(nearest, times * x, len(centres)) for x in points.T], 1)
        centres = np.where(counts > 0, totals / counts.clip(1), centres)
    neighbours = np.sort(squared_distances(centres, centres), 1)[:, 1:4]
    spacing = np.sqrt(neighbours.mean(1)) if neighbours.size else np.full(1, 0.5)
    # An anchor that stands for more data weighs more, but rare places must be fitted too.
    weights = np.sqrt(np.bincount(_nearest(points, points[chosen]), times, len(chosen)))
    anchors = sample[chosen]
    found = []
    for breadth in _WIDTHS:
        kind = Quadratics if quadratic else Gaussians
        unmixed = kind(origin, axes, centres, None, breadth * spacing)
        basis, projection, roughness = _orthonormal(unmixed, anchors, weights)
        damping = 1 + _DAMPING * (roughness - 1).clip(0)
        found.append(Approximation(basis, anchors, projection / damping[:, None], roughness))
    return found


def one_hot(observations: Float[np.ndarray, "n D"], axes: np.ndarray) -> Approximation:
    """Return a basis with an indicator of each distinct observation, so regression is counting.

    Observations that differ only where `axes` is zero count as one.
    """
    positions = distinct(observations[:, axes.any(1)])[1]
    anchors = observations[_firsts(positions)]
    origin = observations.mean(0)
    if len(anchors) > MOST_FUNCTIONS:
        raise InputError(
            f"There are {len(anchors):,} distinct observations, and a one-hot basis takes at most "
            f"{MOST_FUNCTIONS:,}. Use basis='gaussian', or irlnx.estimate_world."
        )
    unmixed = OneHot(origin, axes, (anchors - origin) @ axes, None)
    basis, projection, _ = _orthonormal(unmixed, anchors, np.ones(len(anchors)))
    return Approximation(basis, anchors, projection, None)


def standard_scales(observations: np.ndarray) -> np.ndarray:
    """Return one over each coordinate's standard deviation, or zero if it never changes."""
    varies = np.ptp(observations, axis=0) > 0
    return varies / np.where(varies, observations.std(0), 1)


def distinct(rows: Float[np.ndarray, "n D"]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows in the order that they appear, and each row's place among them."""
    positions = np.zeros(len(rows), np.int64)
    for column in rows.T:
        # Adding zero turns -0.0 into 0.0.
        codes, values = pd.factorize(column + 0.0, use_na_sentinel=False)
        positions, found = pd.factorize(positions * len(values) + codes)
        if len(found) == len(rows):
            break
    return rows[_firsts(positions)], positions


def _firsts(positions: np.ndarray) -> np.ndarray:
    """Return the index at which each of 0, 1, 2, ... first occurs in the integers `positions`.

    Their first occurrences must come in that order, as they do in the codes of `pandas.factorize`.
    """
    return np.flatnonzero(np.diff(np.maximum.accumulate(positions), prepend=-1))


def _orthonormal(
    basis: Basis, anchors: np.ndarray, weights: np.ndarray
) -> tuple[Basis, np.ndarray, np.ndarray]:
    """Mix the raw functions of `basis` to be orthonormal over the observations `anchors`.

    `weights` weighs the anchors. Nearly dependent combinations are dropped, and zeros pad the rest.
    Return the mixed basis; the least-squares projection [K, M] from values at the anchors to
    weights on it; and each basis function's roughness [K], which scales its ridge penalty.
    """
    weights = weights / weights.sum()
    values = basis.functions(basis.coordinates(anchors))
    mean = weights @ values
    centred = np.sqrt(weights)[:, None] * (values - mean)
    raw_degrees = np.full(values.shape[1], NO_POLYNOMIAL)
    if isinstance(basis, Quadratics):
        raw_degrees[len(basis.centres) :] = 2
        raw_degrees[len(basis.centres) :][: basis.axes.shape[1]] = 1
    # The functions of each degree are made orthogonal to those of the lower ones.
    mixing = np.zeros((len(raw_degrees), 0))
    degrees, roughness = [0], [0.0]
    for degree in np.unique(raw_degrees):
        own = np.eye(len(raw_degrees))[:, raw_degrees == degree]
        largest = max(float(np.linalg.norm(centred @ own, 2)), 1e-3)
        own = own - mixing @ ((centred @ mixing).T @ (centred @ own))
        _, sizes, directions = np.linalg.svd(centred @ own, False)
        kept = sizes > _NEGLIGIBLE * largest
        mixing = np.hstack([mixing, own @ directions[kept].T / sizes[kept]])
        degrees += [degree] * kept.sum()
        roughness += (
            (sizes[0] / sizes[kept]) ** 2 if degree == NO_POLYNOMIAL else np.ones(kept.sum())
        ).tolist()
    spare = -len(degrees) % _MULTIPLE
    mixing = np.pad(mixing, ((1, 0), (1, spare)))
    mixing[0] = np.r_[1, -mean @ mixing[1:, 1:]]
    basis = basis._with(mixing=mixing)
    if isinstance(basis, Quadratics):
        basis = basis._with(degrees=np.r_[degrees, np.full(spare, NO_POLYNOMIAL)])
    return basis, basis(anchors).T * weights, np.r_[roughness, np.ones(spare)]


def _spread(
    points: np.ndarray, times: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the positions of up to `count` points that are far apart, drawn as by k-means++.

    `times` says how often each point was seen.
    """
    chosen: list[int] = []
    gaps = np.full(len(points), 1e100)
    while len(chosen) < count and gaps.max() > 1e-12:
        totals = np.cumsum(times * gaps)
        chosen.append(int(np.searchsorted(totals, rng.random() * totals[-1], "right")))
        moves = points - points[chosen[-1]]
        gaps = np.minimum(gaps, np.einsum("nc,nc->n", moves, moves))
    return np.array(chosen)


def _nearest(points: Any, centres: Any) -> Any:
    """Return the position of the centre that is nearest to each of the points."""
    distances = _matmul(points, -2 * centres.T)
    distances += (centres**2).sum(1)
    return distances.argmin(1)


def squared_distances(points: Any, centres: Any) -> Any:
    """Return the squared distance from each point to each centre, as [points, centres]."""
    return (points**2).sum(1)[:, None] + (centres**2).sum(1) - 2 * _matmul(points, centres.T)


def _matmul(left: Any, right: Any) -> Any:
    """Return `left @ right`, in NumPy if both are NumPy's, and else in JAX at full precision."""
    if array_module(left, right) is np:
        return left @ right
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)
