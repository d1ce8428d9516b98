"""The interface through which every recursion looks one step ahead."""

from collections.abc import Callable
from typing import Any, ClassVar

from jax import Array
from jaxtyping import Float

from irlnx.kernels.actions import Table
from irlnx.kernels.aggregated.aggregation import Mean, Reward, Statistic
from irlnx.kernels.fusion import unfused
from irlnx.pytree import Node

Update = Callable[[Reward, Statistic], Statistic]
"""An aggregator's `update(reward, statistic)`, mapped over a first axis of transitions."""

ExpectedUpdate = Callable[[Update, Callable[[Mean], Statistic], Statistic], Any]
"""From (update, mix, tau) to E[update(R, tau(S')) | s, a], a statistic for each action."""


class Expectation(Node):
    """E[. | s, a] over the next state S'.

    No recursion sees transition probabilities except through this interface. So a subclass can
    put a certainty equivalent, or a regression on samples, in the expectation's place.

    Attributes:
        linear: Only then is a policy's geometric tail a linear system, Newton's method sure to
            converge, and a discount the same as a sum of exponentials.
    """

    linear: ClassVar[bool] = True

    @property
    def translation_invariant(self) -> bool:
        """Whether a constant added to the values comes out as it went in."""
        return True

    @property
    def width(self) -> float:
        """About how many numbers it holds for each that it gives."""
        return 1.0

    def facing(self, stakes: Any) -> "Expectation":
        """The same for one solve's `Stakes`, which matter only if it is not linear."""
        return self

    def at_weight(self, weight: Array | None) -> "Expectation":
        """The same for present values, to which this step adds `weight` times its reward."""
        return self

    @property
    def stacks(self) -> bool:
        """Whether its tables are stacked, however few the actions are."""
        return False

    def stacked(self) -> "Expectation":
        """The same expectation with stacked tables, if it has such a form."""
        return self

    def padded(self, n_states: int) -> "Expectation | None":
        """The same expectation with states added that nothing reaches, if it has such a form."""
        return None

    @property
    def layers(self) -> Any:
        """If it is cut into the layers of an acyclic world, those `Layers`."""
        return None

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        """E[values(S') | s, a]."""
        raise NotImplementedError

    def stored(self, values: Float[Array, "states *batch"]) -> Table:
        """`expect`, computed once however many loops read it."""
        return self.expect(values) if self.stacks else unfused(self.expect, values)

    def expected_update(self, reward: Reward, infinite: bool) -> ExpectedUpdate:
        """The expectation of a function of each transition's reward and next state.

        Args:
            reward: [S, A], or one for each transition; or such an array for each channel.
            infinite: Whether a statistic may be infinite.
        """
        raise NotImplementedError
