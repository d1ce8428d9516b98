"""A box of continuous actions, and the evenly spaced nodes that stand for it in every recursion.

Each node is one action of a table. A sum over the nodes, with their weights, is an integral over
the box, and a value between nodes is interpolated. Both rules have an error of order h^4 in the
spacing h. The integral of a peak that lies inside the box converges much faster than that.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Integer

from irlnx.pytree import AnyArray, array_module

MOST_DIMENSIONS = 3

FEWEST_POINTS = 6
"""The fewest nodes along a dimension that leave room for the weights at both of its ends."""

_END_WEIGHTS = (3 / 8, 7 / 6, 23 / 24)
"""Gregory's weights for the three nodes next to a bound, in spacings. All other nodes have 1."""


@dataclasses.dataclass(frozen=True)
class ActionBox:
    """The continuous actions between two corners, with a lattice of nodes that includes the bounds.

    The A = points^M nodes are in row-major order. A box is hashable, so it can be a static field.

    Attributes:
        low: The lower bound of each of the M dimensions.
        high: The upper bound of each.
        points: How many nodes lie along each dimension.
        clipped: For each dimension's lower and upper bound, the share of the range within which an
            action counts as clipped to it, or 0 if none was. It is empty if all are 0.
        may_refine: Whether a fit may raise `points`.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    points: int
    clipped: tuple[tuple[float, float], ...] = ()
    may_refine: bool = True

    @property
    def dimensions(self) -> int:
        """The number M of entries in an action."""
        return len(self.low)

    @property
    def size(self) -> int:
        """The number A of nodes."""
        return self.points**self.dimensions

    @property
    def widths(self) -> Float[np.ndarray, " M"]:
        """The range of each dimension."""
        return np.subtract(self.high, self.low)

    @property
    def spacing(self) -> Float[np.ndarray, " M"]:
        """The distance between neighbouring nodes along each dimension."""
        return self.widths / (self.points - 1)

    @property
    def clipped_sides(self) -> Bool[np.ndarray, "M 2"]:
        """Which bounds are `clipped`, with a row for every dimension."""
        return np.array(self.clipped or [(0, 0)] * self.dimensions) > 0

    @property
    def clipped_dimensions(self) -> list[int]:
        """The positions of the action's entries that are clipped at either of their bounds."""
        return [i for i, sides in enumerate(self.clipped_sides) if sides.any()]

    @functools.cached_property
    def nodes(self) -> Float[np.ndarray, "A M"]:
        """The action at each node."""
        axes = np.linspace(self.low, self.high, self.points).T
        return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(self.size, -1)

    @functools.cached_property
    def log_weights_along(self) -> Float[np.ndarray, "M points"]:
        """The log of the length for which each node stands, along each dimension."""
        inner = np.ones(self.points - 2 * len(_END_WEIGHTS))
        return np.log(np.outer(self.spacing, np.r_[_END_WEIGHTS, inner, _END_WEIGHTS[::-1]]))

    @functools.cached_property
    def log_weights(self) -> Float[np.ndarray, " A"]:
        """The log of the volume for which each node stands. The volumes add up to the box's."""
        return functools.reduce(np.add.outer, self.log_weights_along).ravel()

    def finer(self) -> "ActionBox":
        """Return the box with half the spacing, or two thirds of it in several dimensions."""
        gaps = self.points - 1
        more = 2 * gaps if self.dimensions == 1 else -(-3 * gaps // 2)
        return dataclasses.replace(self, points=more + 1)

    def scaled(self, actions: Float[AnyArray, "... M"]) -> Float[AnyArray, "... M"]:
        """Return `actions` [..., M] with each entry rescaled by its own bounds.

        An entry at its lower bound becomes -1, one at its upper bound becomes 1, and the rest are
        in proportion.
        """
        low, widths = (np.asarray(x, actions.dtype) for x in (self.low, self.widths))
        return 2 * (actions - low) / widths - 1

    def sides(self, actions: Float[AnyArray, "... M"]) -> Integer[AnyArray, "... M"]:
        """Return -1 or 1 for each entry at a lower or upper bound that is `clipped`, and else 0."""
        scaled = self.scaled(actions)
        lower, upper = np.array(self.clipped or [(0, 0)] * self.dimensions, actions.dtype).T
        is_low, is_high = scaled <= 2 * lower - 1, scaled >= 1 - 2 * upper
        return ((upper > 0) & is_high) * 1 - ((lower > 0) & is_low) * 1

    def stencil(self, actions: Float[AnyArray, "n M"]) -> tuple[Any, Any]:
        """Return the 4^M nodes around each action, and their weights in a cubic interpolation.

        Both are [4^M, n]. The weights of an action sum to 1, and some are negative.
        """
        xp = array_module(actions)
        places = (self.scaled(actions) + 1) * ((self.points - 1) / 2)
        nodes = xp.zeros((1, len(actions)), np.int32)
        weights = xp.ones((1, len(actions)), actions.dtype)
        for place in places.T:
            first = xp.clip(xp.floor(place) - 1, 0, self.points - 4)
            a, b, c, d = (place - first - i for i in range(4))
            lagrange = xp.stack([-b * c * d / 6, a * c * d / 2, -a * b * d / 2, a * b * c / 6])
            along = first.astype(np.int32) + np.arange(4, dtype=np.int32)[:, None]
            nodes = (self.points * nodes[:, None] + along).reshape(-1, len(actions))
            weights = (weights[:, None] * lagrange).reshape(-1, len(actions))
        return nodes, weights
