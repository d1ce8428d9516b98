"""The interface through which every recursion looks one step ahead."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int32

from irlnx.kernels.actions import Table
from irlnx.kernels.aggregated.aggregation import Mean, Reward, Statistic
from irlnx.kernels.fusion import unfused
from irlnx.pytree import AnyArray, Node

Update = Callable[[Reward, Statistic], Statistic]
"""An aggregator's `update(reward, statistic)`, mapped over a first axis of transitions."""

ExpectedUpdate = Callable[[Update, Callable[[Mean], Statistic], Statistic], Any]
"""A function of (update, mix, tau) that returns E[update(R, tau(S')) | s, a] for each action.

`tau` is each state's statistic, and `mix` is the aggregator's rule for averaging statistics.
"""


class Listing(Node):
    """A world's transitions as a plain list in any order, which is how compiled kernels take them.

    Attributes:
        pair: Each transition's state and action, as s * A + a.
        target: Its next state.
        probability: Its probability, which may be zero.
    """

    pair: Int32[AnyArray, " N"]
    target: Int32[AnyArray, " N"]
    probability: Float[AnyArray, " N"]

    def stopped(self, terminal: Bool[AnyArray, " S"], n_actions: int) -> "Listing":
        """Return the list with a probability of zero on each transition from a `terminal` state."""
        leaves = ~jnp.asarray(terminal)[self.pair // n_actions]
        return self._with(probability=self.probability * leaves)


class Expectation(Node):
    """The operator that takes E[. | s, a] over the next state S'.

    No recursion sees transition probabilities except through this interface. So a subclass can put
    a certainty equivalent, or a regression on samples, in the expectation's place.

    Attributes:
        linear: Whether `expect` is linear in the values. Only then is a policy's geometric tail a
            linear system, Newton's method sure to converge, and a discount the same as a sum of
            exponentials.
    """

    linear: ClassVar[bool] = True

    @property
    def translation_invariant(self) -> bool:
        """Whether `expect(values + c)` equals `expect(values) + c` for a constant c."""
        return True

    @property
    def width(self) -> float:
        """About how many intermediate numbers `expect` holds per result, to estimate memory."""
        return 1.0

    def facing(self, stakes: Any) -> "Expectation":
        """Return the operator bound to one solve's rewards and attitude to risk, its `Stakes`.

        Only a certainty equivalent needs them. A plain expectation returns itself.
        """
        return self

    def at_weight(self, weight: Array | None) -> "Expectation":
        """Return the operator for values in which this step's reward has the discount `weight`.

        Only a certainty equivalent needs the weight. A plain expectation returns itself.
        """
        return self

    @property
    def stacks(self) -> bool:
        """Whether results are one array with the actions first, however few the actions are.

        Otherwise they are a tuple with an array for each action.
        """
        return False

    def stacked(self) -> "Expectation":
        """Return a form of the operator that stacks its results over actions, or itself if none.

        A stacked form compiles faster, which suits a small job.
        """
        return self

    def padded(self, n_states: int) -> "Expectation | None":
        """Return the operator with unreachable states added up to `n_states`, or else None."""
        return None

    def stopped(self, terminal: Bool[AnyArray, " S"]) -> "Expectation":
        """Return the operator in which nothing follows the `terminal` states, a traced mask."""
        raise NotImplementedError

    @property
    def layers(self) -> Any:
        """The world's `Layers`, if it is acyclic and has been cut into layers; or else None."""
        return None

    @property
    def is_banded(self) -> bool:
        """Whether the transition matrices have so few diagonals that `expect` needs no gather."""
        return False

    @property
    def listing(self) -> Listing | None:
        """The transitions, if this is their plain expectation and a list suits the world."""
        return None

    @property
    def elimination(self) -> Any:
        """The world's `Elimination`, if its linear systems are to be factorised sparsely."""
        return None

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        """Return E[values(S') | s, a], as a table with an array over the states for each action."""
        raise NotImplementedError

    def stored(self, values: Float[Array, "states *batch"]) -> Table:
        """Return E[values(S') | s, a], computed once in memory however many fused loops read it."""
        return self.expect(values) if self.stacks else unfused(self.expect, values)

    def expected_update(self, reward: Reward, infinite: bool) -> ExpectedUpdate:
        """Return a function `(update, mix, tau)` that computes E[update(R, tau(S')) | s, a].

        `update` is an aggregator's fold step, `mix` its rule for averaging statistics, and `tau`
        each state's statistic. The function returns a statistic for each action.

        Args:
            reward: [S, A], or one for each transition; or such an array for each channel.
            infinite: Whether a statistic may be infinite.
        """
        raise NotImplementedError
