"""Expectations of a function of each transition, which no matrix product can give."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer
from scipy import sparse

from irlnx.kernels.actions import MAX_UNROLL, Table, map_actions, split, total
from irlnx.kernels.aggregated.aggregation import Mean, Reward, Statistic
from irlnx.kernels.fusion import unfused
from irlnx.kernels.operators.expectation import Expectation, ExpectedUpdate
from irlnx.kernels.operators.gathers import Gather
from irlnx.kernels.operators.storage import BandedMatrix, Block, stored, take, widen
from irlnx.pytree import AnyArray, array_module, member, static

_MOST_TERMS = 64
"""Most successors, over all actions, that are written out one by one."""


def weighted(weight: AnyArray, x: Array, infinite: bool) -> Array:
    """weight * x. If `x` may be `infinite`, no chance of it counts as zero, gradient and all."""
    weight = widen(weight, x.ndim)
    if not infinite:
        return weight * x
    endless = jnp.isinf(x)
    return jnp.where(endless & (weight > 0), x, weight * jnp.where(endless, 0, x))


def mixture(weights: Table, statistics: Any, infinite: bool) -> Mean:
    """The expectation over a few alternatives, which are listed in a tuple or stacked."""

    def mean(function: Callable[..., Any], *rows: Array) -> Any:
        def term(weight: Array, statistic: Statistic) -> Any:
            return jax.tree.map(lambda x: weighted(weight, x, infinite), function(statistic, *rows))

        terms = map_actions(term, weights, statistics)
        if isinstance(weights, tuple):
            return jax.tree.map(lambda *leaves: total(leaves), *terms)
        return jax.tree.map(total, terms)

    return mean


def segments(
    weight: Float[AnyArray, " N"], statistics: Statistic, row: Gather, infinite: bool
) -> Mean:
    """The expectation over a list of alternatives, each of which belongs to a `row`."""

    def mean(function: Callable[..., Any], *rows: Array) -> Any:
        values = function(statistics, *map(row.rows, rows))
        return jax.tree.map(lambda x: row.sums(weighted(weight, x, infinite)), values)

    return mean


class Edges(Expectation):
    """The stored transitions: each one's pair s * A + a, target and probability.

    Where rows are short and even, `slots` has a matrix for each action whose entries number its
    transitions from 1, with 0 for padding. `with_gathers` sets `gathers`.
    """

    pair: Integer[AnyArray, " N"]
    target: Integer[AnyArray, " N"]
    probability: Float[AnyArray, " N"]
    slots: tuple[BandedMatrix | Block, ...] | None
    shape: tuple[int, int] = static()
    stacks: bool = static(default=False)
    gathers: Any = None

    @classmethod
    def of(
        cls, pair: np.ndarray, target: np.ndarray, probability: np.ndarray, shape: tuple[int, int]
    ) -> "Edges":
        """From the three lists, in a world of `shape` = (S, A)."""
        n_states, n_actions = shape
        numbers = sparse.csr_array(
            (np.arange(len(pair)) + 1.0, (pair, target)), (n_states * n_actions, n_states)
        )
        width = int(np.diff(numbers.indptr).max())
        if max(width, n_actions) > MAX_UNROLL or width * n_actions > _MOST_TERMS:
            return cls(pair, target, probability, None, shape)

        def slots(matrix: sparse.csr_array) -> Any:
            if n_states > _MOST_TERMS and isinstance(form := stored(matrix), BandedMatrix):
                return form.replace(weight=form.weight.astype(np.int32))
            block = Block.from_rows(matrix, np.arange(n_states), 0, width)
            return block.replace(weight=block.weight.astype(np.int32))

        by_action = tuple(slots(numbers[a::n_actions]) for a in range(n_actions))
        return cls(pair, target, probability, by_action, shape)

    def with_gathers(self) -> "Edges":
        """The same, with operators by which a gradient gathers where it would scatter."""
        return self._with(gathers=self._gathers(Gather.of))

    def _gathers(self, gather: Callable[[Any, int], Gather]) -> Any:
        """The gathers by pair and by target; or with slots, one of successors for each action."""
        n_states, n_actions = self.shape
        if self.slots is None or self.stacks:
            return gather(self.pair, n_states * n_actions), gather(self.target, n_states)

        def successors(block: Block) -> Gather:
            # Padding stays in its own state, or all of it would lead to the first.
            xp = array_module(block.index)
            return gather(
                xp.where(block.weight > 0, block.index, np.arange(n_states, dtype=np.uint32)),
                n_states,
            )

        return tuple(successors(m) if isinstance(m, Block) else None for m in self.slots)

    def _by_slot(self, reward: Array) -> list[list[Array]]:
        """For each action and each of its slots, the reward in every state."""
        assert self.slots is not None
        if reward.ndim == 2:
            return [[r] * len(m.weight) for r, m in zip(split(reward, 1), self.slots, strict=True)]
        return [list(take(jnp.pad(reward, (1, 0)), m.weight)) for m in self.slots]

    def stacked(self) -> Expectation:
        return self._with(stacks=True) if self.shape[0] <= _MOST_TERMS else self

    def expected_update(self, reward: Reward, infinite: bool) -> ExpectedUpdate:
        """It gives a tuple of statistics, or if tables are stacked one with the actions first."""
        shape, n_actions = self.shape, self.shape[1]
        # A stacked world is too small to gain from `gathers`. It keeps them only so that all forms
        # of a solver have the same leaves.
        gathers = self.gathers if self.gathers and not self.stacks else self._gathers(Gather)

        def listed(update: Any, mix: Any, later: Statistic) -> Any:
            pair, target = gathers
            paid = jax.tree.map(lambda x: pair.rows(x.ravel()) if x.ndim == 2 else x, reward)
            outcomes = update(paid, jax.tree.map(target.rows, later))
            mixed = mix(segments(self.probability, outcomes, pair, infinite))
            mixed = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]).swapaxes(0, 1), mixed)
            return (
                mixed
                if n_actions > MAX_UNROLL or self.stacks
                else tuple(member(mixed, a) for a in range(n_actions))
            )

        if self.slots is None or self.stacks:
            return listed
        chances = [list(take(jnp.pad(self.probability, (1, 0)), m.weight)) for m in self.slots]
        paid = jax.tree.transpose(
            jax.tree.structure(reward), None, jax.tree.map(self._by_slot, reward)
        )

        def unrolled(update: Any, mix: Any, later: Statistic) -> Any:
            leaves, structure = jax.tree.flatten(later)

            def one(slots: Any, gather: Gather | None, chances: Any, paid: list[Reward]) -> Any:
                landed = zip(*(_landed(slots, gather, x) for x in leaves), strict=True)
                outcomes = tuple(
                    update(r, jax.tree.unflatten(structure, x))
                    for r, x in zip(paid, landed, strict=True)
                )
                return mix(mixture(tuple(chances), outcomes, infinite))

            return tuple(map(one, self.slots or (), gathers, chances, paid))

        return lambda update, mix, later: unfused(functools.partial(unrolled, update, mix), later)


def _landed(slots: BandedMatrix | Block, gather: Gather | None, x: Array) -> Sequence[Array]:
    """`x` at the successor in each of an action's slots."""
    if gather is None:
        return slots.rows(x, lax.stop_gradient(x.ravel()[0]))
    return jnp.unstack(gather.rows(x))
