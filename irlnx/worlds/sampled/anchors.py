"""A sampled world at its anchors, in the terms in which a solver is chosen for an `MDP`."""

from typing import Any, NamedTuple

import numpy as np

from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.operators.regression import Frequencies, Regression
from irlnx.pytree import cast
from irlnx.worlds.sampled.bases import Approximation


class _NeedNotEnd:
    """The `Structure` of a world in which samples cannot show that every policy ends."""

    endless_state = 0

    def lifetime(self, itemsize: int) -> None:
        return None


class Anchors(NamedTuple):
    """The anchors are its states, with a terminal one after them.

    Attributes:
        approximation: The basis and the anchors.
        coefficients: The regression's.
        horizon: The world's.
        depth: How many steps ahead every episode is taken to have ended, if it is.
    """

    approximation: Approximation
    coefficients: np.ndarray
    horizon: int | None
    depth: int | None

    @property
    def delays(self) -> None:
        """It has no dated payments."""
        return None

    @property
    def terminal(self) -> np.ndarray:
        """Bool [M + 1]."""
        count = len(self.approximation.anchors)
        return np.arange(count + 1) == count

    @property
    def _structure(self) -> _NeedNotEnd:
        return _NeedNotEnd()

    def _world(self, dtype: Any) -> Dynamics:
        basis, anchors, projection, _ = self.approximation
        allowed = ~self.terminal | (np.arange(len(self.coefficients)) == 0)[:, None]
        regression = Regression(
            np.pad(basis(anchors), ((0, 1), (0, 0))), self.coefficients, projection
        )
        if self.approximation.is_exact:
            regression = Frequencies.of(regression)
        return cast(Dynamics(allowed, self.terminal, regression), dtype)
