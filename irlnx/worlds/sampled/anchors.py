"""The finite world on which a sampled world's recursions run."""

import dataclasses
from typing import Any

import numpy as np

from irlnx.errors import InputError
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.operators.regression import Frequencies, Regression, SmoothRegression
from irlnx.pytree import cast
from irlnx.tables.labels import Labels
from irlnx.worlds.base import FiniteWorld
from irlnx.worlds.sampled.bases import Approximation
from irlnx.worlds.sampled.ridge import Ridge


@dataclasses.dataclass(eq=False)
class Anchors(FiniteWorld):
    """A finite stand-in for a `SampledWorld`, whose states are a few logged observations.

    Those M observations are the anchors, and they are followed by one terminal state. The
    expectation over next states is the sampled world's regression.

    Attributes:
        approximation: The basis and the anchors.
        ridge: The regression.
        offered: Bool [A]: which actions can be taken. They are the same at every anchor.
        horizon: The sampled world's horizon.
        assumed_depth: A number of steps within which every episode is taken to end, or None.
    """

    approximation: Approximation
    ridge: Ridge
    offered: np.ndarray
    _actions: Labels
    horizon: int | None
    assumed_depth: int | None

    def __post_init__(self) -> None:
        """Set up the states: the M anchors, which offer the same actions, and a terminal one."""
        count = len(self.approximation.anchors)
        self._states = Labels.numbered("state", count + 1, None)
        self.terminal = np.arange(count + 1) == count
        self.available = ~self.terminal[:, None] & self.offered

    @property
    def depth(self) -> int | None:
        """The number of steps within which every episode is assumed to end, or None."""
        return self.assumed_depth

    @property
    def is_table(self) -> bool:
        """Whether the regression amounts to a table of transition frequencies."""
        return self.approximation.is_exact and self._box is None

    @property
    def _is_estimated(self) -> bool:
        return True

    @property
    def _n_transitions(self) -> int:
        """S * A * S, since the regression lets every state follow every state and action."""
        return self.available.size * self.n_states

    @property
    def _endless_state(self) -> int:
        """Always 0: the first state is reported as one from which an episode may never end.

        Logged samples cannot show that every policy ends.
        """
        return 0

    def _lifetime(self, itemsize: int) -> None:
        """Return None, since logged samples put no bound on how long an episode may last."""
        return None

    def _world(self, dtype: Any) -> Dynamics:
        """Return the planning kernels' view of this world, with NumPy floats in `dtype`.

        Its expectation over next states is the fitted regression, evaluated at the anchors. With a
        one-hot basis that is a table of transition frequencies.
        """
        basis, anchors, projection, _ = self.approximation
        allowed = self.available.T.copy()
        allowed[0] |= self.terminal
        at_anchors = np.pad(basis(anchors), ((0, 1), (0, 0)))
        fields = at_anchors, self.ridge.coefficients, projection
        regression = Regression(*fields)
        if self._box is not None:
            regression = SmoothRegression(*fields, self.ridge.loadings(self._box.nodes))
        elif self.is_table:
            regression = Frequencies.of(regression)
        # The arrays stay NumPy's, so that a solver can be laid out from them inside `jit`.
        return cast(Dynamics(allowed, self.terminal, regression), dtype, place=False)

    def _world_under_risk(self, translation_invariant: bool, dtype: Any) -> Dynamics:
        """Raise InputError: risk needs the next state's distribution, which a regression lacks."""
        raise needs_distribution("risk=")


def needs_distribution(option: str) -> InputError:
    """Return the InputError that says a `SampledWorld` does not support the named `option`.

    Such an option needs the next state's whole distribution, and a regression gives only means.
    """
    return InputError(
        f"A sampled world gives expectations, and not the whole distribution that {option} needs. "
        "Drop that, or bin the states and use irlnx.estimate_world."
    )
