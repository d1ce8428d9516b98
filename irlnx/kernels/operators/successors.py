"""Each state and action's successors, listed side by side."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer, Shaped

from irlnx.kernels.actions import MAX_UNROLL, Table, each, map_actions, split
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.operators.gathers import Gather
from irlnx.kernels.operators.storage import take, widen
from irlnx.pytree import AnyArray, member


class Successors(Expectation):
    """Up to K transitions for each state and action, padded with probability zero.

    It suits an augmented state, where what a step leads to depends on more than the next state.

    Attributes:
        edge: Each one's number among the world's stored transitions.
        target: The state that it leads to.
        probability: Its chance.
        gathers: For each action and each of its K transitions, a `Gather` by the targets.
    """

    edge: Integer[AnyArray, "S A K"]
    target: Integer[AnyArray, "S A K"]
    probability: Float[AnyArray, "S A K"]
    gathers: tuple[tuple[Gather, ...], ...] | None = None

    def with_gathers(self) -> "Successors":
        """The same, with operators by which a gradient gathers where it would scatter."""
        if self.target.shape[1] > MAX_UNROLL:
            return self
        # Padding stays in its own state, or all of it would lead to the first.
        here = np.arange(len(self.target), dtype=np.int32)
        targets = np.where(self.probability.T > 0, self.target.T, here).swapaxes(0, 1)
        return self._with(
            gathers=tuple(tuple(Gather.of(x, len(here)) for x in slots) for slots in targets)
        )

    def __getitem__(self, states: Integer[AnyArray, "..."]) -> "Successors":
        return member(self._with(gathers=None), states)

    def landed(self, values: Array) -> Any:
        """For each action, the `values` at its targets, as [K, S, ...]."""
        if self.gathers is None:
            return each(lambda x: take(values, x), by_action(self.target))
        return tuple([gather.rows(values) for gather in slots] for slots in self.gathers)

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        return self.expect_of(lambda value: value, self.landed(values))

    def expect_of(self, outcome: Callable[..., Array], *tables: Any) -> Table:
        """E[outcome(*entries)], from tables of [K, S, ...] with an entry for each transition."""

        def action(chances: Array, *entries: Any) -> Array:
            return self.average(list(chances), list(map(outcome, *entries)))

        return map_actions(action, by_action(self.probability), *tables)

    def average(self, chances: list[Array], outcomes: list[Array]) -> Array:
        """The mean of K outcomes."""
        terms = (widen(p, x.ndim) * x for p, x in zip(chances, outcomes, strict=True))
        return functools.reduce(jnp.add, terms)

    def rewards(self, reward: Float[Array, "..."]) -> Float[Array, "S A K"]:
        """Each transition's reward, from one for each pair [S, A] or for each stored transition."""
        paid = reward[..., None] if reward.ndim == 2 else reward[self.edge]
        return jnp.where(self.probability > 0, paid, 0)


def by_action(entries: Shaped[AnyArray, "S A K"]) -> Table:
    """A table of [K, S] arrays."""
    return split(entries.T, 1)
