"""One objective's loss in coordinates that suit differential evolution, and first populations.

The weights are on the scale of arcsinh, and a parameter with one bound is on the scale of the
logarithm of its distance from the bound. Ridges on which only a product or a ratio matters are then
straight. A "point" is in these coordinates, and a "position" is in the optimiser's.
"""

import numpy as np

from irlnx.estimation.optimise.pool import Pool

SIZE = 64
"""The number of points in a population. They are evaluated together."""

_WIDE = 7.0
"""Random starts lie within this distance of zero on a logarithmic scale: from 0.001 to 1,000."""

_LIMIT = 14.0
"""No point goes further than this on a logarithmic scale."""

_LINEAR = 0.3
"""The size of a weight, in its unit, below which its scale is linear and not logarithmic."""

_BANDS = ((0, 1), (0, 0.03), (0.97, 1))
"""The whole of a range and its two ends, as shares of the way across it."""

MOST_POPULATIONS = len(_BANDS) + 1
"""How many populations `near` and `scattered` give at most."""

_BLUR = 0.5
"""The largest standard deviation of the noise that `blurred` adds to a point."""

_CANDIDATES = 8
"""Each point of a scattered population is the best of this many random ones."""


class Landscape:
    """One objective's loss in the roughly logarithmic coordinates of differential evolution.

    A "point" is in those coordinates, and a "position" is in the optimiser's unconstrained ones.
    The class converts between them, evaluates the loss, and draws first populations.

    Args:
        pool: The objectives.
        member: The index of the one whose loss this is.
        unit: The unit of each unconstrained coordinate.

    Attributes:
        space: The objective's parameters.
        losses_at: A function from positions [N, P] to their losses.
    """

    def __init__(self, pool: Pool, member: int, unit: np.ndarray) -> None:
        """Set up the coordinates of the pool's objective number `member`, scaled by `unit`."""
        self.space = space = pool.objectives[member].space
        self.losses_at = pool.losses(member)
        self._knee = _LINEAR * unit
        has_low, has_high = np.isfinite(space.low), np.isfinite(space.high)
        self._between = has_low & has_high
        self._free = ~has_low & ~has_high

    def positions(self, points: np.ndarray) -> np.ndarray:
        """Convert points in evolution's logarithmic coordinates to the optimiser's positions."""
        logs = points.clip(-_LIMIT, _LIMIT)
        on_half_line = np.where(self.space.open_low, logs, np.arcsinh(np.exp(logs / 2)))
        unbounded = np.where(self._free, self._knee * np.sinh(logs), on_half_line)
        return np.where(self._between, points, unbounded)

    def points(self, positions: np.ndarray) -> np.ndarray:
        """Convert the optimiser's positions to points in evolution's logarithmic coordinates.

        Positions that give the same parameter values are mapped to the same point.
        """
        with np.errstate(divide="ignore", over="ignore"):
            distance = 2 * np.log(abs(np.sinh(positions)))
        on_half_line = np.where(self.space.open_low, positions, distance)
        unbounded = np.where(self._free, np.arcsinh(positions / self._knee), on_half_line)
        angles = np.arcsin(abs(np.sin(positions)))
        return np.where(self._between, angles, unbounded.clip(-_LIMIT, _LIMIT))

    def losses(self, points: np.ndarray) -> np.ndarray:
        """Return the loss at each of `points` [N, P], with inf in place of NaN."""
        found = self.losses_at(self.positions(points))
        return np.where(np.isnan(found), np.inf, found)

    def across(self, shares: np.ndarray) -> np.ndarray:
        """Map numbers from 0 to 1, one for each parameter, to points of the landscape.

        0 is the low end of a parameter's range and 1 the high end. A range with no end is cut to
        the span in which random starts lie, and is crossed evenly on its logarithmic scale.
        """
        reach = np.where(self._free, _WIDE / 2, _WIDE)
        return np.where(self._between, np.arcsin(np.sqrt(shares)), reach * (2 * shares - 1))

    def near(
        self, best: np.ndarray, axes: np.ndarray, flat: np.ndarray, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Draw populations [SIZE, P] within a few standard errors of the position `best`.

        `axes` has a row for each move of one standard error. If no entry is `flat`, there is one
        population. Flat entries have no standard error, so then there are three: one spreads those
        entries over their whole range, and two hold them near the ends of that range, where a later
        self is nearest to changing its mind.
        """
        bands = _BANDS if flat.any() else _BANDS[:1]
        populations = []
        for low, high in bands:
            sizes = rng.uniform(0.5, 2.5, (SIZE, 1))
            points = self.points(best + sizes * rng.normal(size=(SIZE, len(axes))) @ axes)
            spread = self.across(rng.uniform(low, high, points.shape))
            populations.append(np.where(flat, spread, points))
        return populations

    def blurred(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the population `points` with Gaussian noise of a random size added to each.

        This widens a population around a kink, where standard errors are no guide to the spread.
        """
        return points + rng.uniform(0, _BLUR, (SIZE, 1)) * rng.normal(size=points.shape)

    def held_far(self, best: np.ndarray, entry: int, rng: np.random.Generator) -> np.ndarray:
        """Draw a population over the whole space, with parameter `entry` large in every point.

        Evolution moves points by their differences, so that parameter stays where it is. The others
        are drawn as `scattered` draws them, partly from the position `best`.
        """
        points = self.scattered(best, rng)
        points[:, entry] = self.across(np.ones(len(best)))[entry]
        return points

    def scattered(self, best: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw a population [SIZE, P] over the whole space. Each point is the best of a few draws.

        Half of the time a coordinate is drawn from anywhere in its range. Otherwise it is of about
        the same size as at the position `best`, though a weight may have either sign.
        """
        shape = _CANDIDATES, SIZE, len(best)
        signs = np.where(self._free & (rng.random(shape) < 0.25), -1, 1)
        spread = np.where(self._between, 0.3, 1)
        similar = signs * self.points(best).clip(-_WIDE, _WIDE) + spread * rng.normal(size=shape)
        candidates = np.where(rng.random(shape) < 0.5, similar, self.across(rng.random(shape)))
        winners = np.argmin([self.losses(x) for x in candidates], 0)
        return candidates[winners, np.arange(SIZE)]
