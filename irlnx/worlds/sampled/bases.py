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
    """Some functions of coordinates, mixed so that they are orthonormal over the anchors.

    The first is constant, and the others grow rougher. It computes in NumPy or in JAX.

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
        """Return the observations in units in which they spread about equally along each axis."""
        return _matmul(observations - self.origin, self.axes)

    def nearest(self, coordinates: Float[AnyArray, "n C"]) -> Integer[AnyArray, " n"]:
        """Return the position of the centre that is nearest to each point."""
        return _nearest(coordinates, self.centres)

    def functions(self, coordinates: Float[AnyArray, "n C"]) -> Float[AnyArray, "n functions"]:
        """Return the value at each point of each function, before the functions are mixed."""
        raise NotImplementedError

    def weighted(self, observations: Float[AnyArray, "n D"], weights: Any) -> Any:
        """Return `self(observations) @ weights`, without forming the basis."""
        return self._mixed(observations, _matmul(self.mixing, weights))

    def __call__(self, observations: Float[AnyArray, "n D"]) -> Float[AnyArray, "n K"]:
        """Return the value of each of the K basis functions at each observation."""
        return self._mixed(observations, self.mixing)

    def _mixed(self, observations: Float[AnyArray, "n D"], mixing: Any) -> Any:
        """Return a constant and the functions at each observation, times the matrix `mixing`."""
        return mixing[0] + _matmul(self.functions(self.coordinates(observations)), mixing[1:])


class Gaussians(Basis):
    """A Gaussian at each centre, wider where the data are sparser, and the coordinates."""

    widths: Float[AnyArray, " centres"]

    def functions(self, coordinates: Float[AnyArray, "n C"]) -> Float[AnyArray, "n functions"]:
        xp = array_module(coordinates)
        bumps = xp.exp(squared_distances(coordinates, self.centres) / (-2 * self.widths**2))
        return xp.concatenate([bumps, coordinates], 1)


class OneHot(Basis):
    """An indicator of each centre. An observation that was never seen counts as the nearest."""

    def functions(self, coordinates: Float[AnyArray, "n C"]) -> Float[AnyArray, "n functions"]:
        is_nearest = self.nearest(coordinates)[:, None] == np.arange(len(self.centres))
        return is_nearest.astype(coordinates.dtype)

    def _mixed(self, observations: Float[AnyArray, "n D"], mixing: Any) -> Any:
        nearest = self.nearest(self.coordinates(observations))
        return mixing[0] + array_module(nearest).asarray(mixing)[1 + nearest]


class Approximation(NamedTuple):
    """A basis, and where values are held.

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
        """Whether the basis spans every function of the observations."""
        return self.roughness is None

    def variance(self, slopes: Float[np.ndarray, "P K M"]) -> Float[np.ndarray, " P"]:
        """Return the variances that the choice of anchors gives to P functions of `projection`.

        Where the basis cannot follow the values, other anchors would give it other weights. This is
        the jackknife's estimate of that, which leaves out one anchor at a time.
        """
        if self.is_exact:
            return np.zeros(len(slopes))
        at_anchors = self.basis(self.anchors)
        leverage = np.vecdot(at_anchors, self.projection.T)
        residuals = slopes - (slopes @ self.projection.T) @ at_anchors.T
        effects = np.sum(self.projection * residuals, 1) / (1 - leverage).clip(_LEAST_LEFT)
        return np.sum(effects**2, 1)


def gaussians(sample: Float[np.ndarray, "n D"], axes: np.ndarray, size: int) -> list[Approximation]:
    """Return a basis of broad Gaussians, and one of narrow ones, for a sample of observations.

    Each has up to `size` Gaussians, centred on the sample's k-means in the coordinates that `axes`
    give.
    """
    rng = np.random.default_rng(0)
    origin = sample.mean(0)
    sample, positions = distinct(sample)
    points = (sample - origin) @ axes
    times = np.bincount(positions)
    chosen = _spread(points, times, _ANCHORS_EACH * size, rng)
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
    for width in _WIDTHS:
        unmixed = Gaussians(origin, axes, centres, None, width * spacing)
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
    """Return the index at which each of 0, 1, 2, ... first occurs. They must do so in order."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(positions), prepend=-1))


def _orthonormal(
    basis: Basis, anchors: np.ndarray, weights: np.ndarray
) -> tuple[Basis, np.ndarray, np.ndarray]:
    """Mix the functions of `basis` to be orthonormal over the anchors, under these `weights`.

    Return the basis with its `mixing`, and the `projection` and `roughness` of an `Approximation`.
    """
    weights = weights / weights.sum()
    values = basis.functions(basis.coordinates(anchors))
    mean = weights @ values
    _, sizes, directions = np.linalg.svd(np.sqrt(weights)[:, None] * (values - mean), False)
    kept = sizes > _NEGLIGIBLE * max(sizes[0], 1e-3)
    spare = -(1 + kept.sum()) % _MULTIPLE
    mixing = np.pad(directions[kept].T / sizes[kept], ((1, 0), (1, spare)))
    mixing[0] = np.r_[1, -mean @ mixing[1:, 1:]]
    basis = basis._with(mixing=mixing)
    roughness = np.r_[0, (sizes[0] / sizes[kept]) ** 2, np.ones(spare)]
    return basis, basis(anchors).T * weights, roughness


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
