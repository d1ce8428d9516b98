"""Each state and action's successors, listed side by side."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer, Shaped

from irlnx.kernels.actions import MAX_UNROLL, Table, each, map_actions, split
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.operators.gathers import Gather
from irlnx.kernels.operators.storage import take, weighted_sum
from irlnx.pytree import AnyArray, member


class Successors(Expectation):
    """An expectation that lists K transitions for each state and action, padded with zero chances.

    It suits an augmented state, where what a step leads to depends on more than the next state.

    Attributes:
        edge: Each transition's index among the world's stored transitions.
        target: Its next state.
        probability: Its probability.
        gathers: For each action and each of its K transitions, a `Gather` by the targets; or None.
    """

    edge: Integer[AnyArray, "S A K"]
    target: Integer[AnyArray, "S A K"]
    probability: Float[AnyArray, "S A K"]
    gathers: tuple[tuple[Gather, ...], ...] | None = None

    def with_gathers(self) -> "Successors":
        """Return a copy with inverse indices, so that its gradient gathers and does not scatter.

        With more than `MAX_UNROLL` actions it is returned unchanged.
        """
        if self.target.shape[1] > MAX_UNROLL:
            return self
        # Padding stays in its own state, or all of it would lead to the first.
        here = np.arange(len(self.target), dtype=np.int32)
        targets = np.where(self.probability.T > 0, self.target.T, here).swapaxes(0, 1)
        return self._with(
            gathers=tuple(tuple(Gather.of(x, len(here)) for x in slots) for slots in targets)
        )

    def __getitem__(self, states: Integer[AnyArray, "..."]) -> "Successors":
        """Return the transitions out of the given `states` only."""
        return member(self._with(gathers=None), states)

    def landed(self, values: Array) -> Any:
        """Gather the per-state `values` at every successor, as [K, S, ...] for each action."""
        if self.gathers is None:
            return each(lambda x: take(values, x), by_action(self.target))
        return tuple([gather.rows(values) for gather in slots] for slots in self.gathers)

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        """Return E[values(S') | s, a], as a table with an array over the states for each action."""
        return self.expect_of(lambda value: value, self.landed(values))

    def expect_of(self, outcome: Callable[..., Array], *tables: Any) -> Table:
        """Return the mean of `outcome(*entries)` over the successors of each state and action.

        Each of `tables` has a [K, S, ...] array for each action, with an entry for each transition.
        """

        def action(chances: Array, *entries: Any) -> Array:
            return self.average(list(chances), list(map(outcome, *entries)))

        return map_actions(action, by_action(self.probability), *tables)

    def average(self, chances: list[Array], outcomes: list[Array]) -> Array:
        """Return sum_k chances[k] * outcomes[k], the expectation over K outcomes."""
        return weighted_sum(chances, outcomes)

    def rewards(self, reward: Float[Array, "..."]) -> Float[Array, "S A K"]:
        """Return the reward of each listed transition, with zero for padding.

        `reward` is [S, A], or has one entry for each of the world's stored transitions.
        """
        paid = reward[..., None] if reward.ndim == 2 else reward[self.edge]
        return jnp.where(self.probability > 0, paid, 0)


def by_action(entries: Shaped[AnyArray, "S A K"]) -> Table:
    """Rearrange an array [S, A, K] as a table with a [K, S] array for each action."""
    return split(entries.T, 1)
