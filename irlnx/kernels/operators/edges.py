"""Expectations of a function of each transition, which no matrix product can give."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Integer
from scipy import sparse

from irlnx.kernels.actions import MAX_UNROLL, Table, map_actions, split, total
from irlnx.kernels.aggregated.aggregation import Mean, Reward, Statistic
from irlnx.kernels.fusion import unfused
from irlnx.kernels.operators.expectation import Expectation, ExpectedUpdate, Listing
from irlnx.kernels.operators.gathers import Gather
from irlnx.kernels.operators.storage import BandedMatrix, Block, stored, take, widen
from irlnx.pytree import AnyArray, array_module, member, static

_MOST_TERMS = 64
"""The most successors that are unrolled over all actions, and the most states in a small world."""


def weighted(weight: AnyArray, x: Array, infinite: bool) -> Array:
    """Return `weight * x`, with `weight` broadcast along the leading axes of `x`.

    Set `infinite` if `x` may hold infinities. A zero weight times infinity is then zero and not
    NaN, in the gradient too.
    """
    weight = widen(weight, x.ndim)
    if not infinite:
        return weight * x
    is_infinite = jnp.isinf(x)
    return jnp.where(is_infinite & (weight > 0), x, weight * jnp.where(is_infinite, 0, x))


def mixture(weights: Table, statistics: Any, infinite: bool) -> Mean:
    """Return a function `mean(f, *rows)` that computes sum_k weights[k] * f(statistics[k], *rows).

    The alternatives k are listed in a tuple, or stacked on a first axis. Set `infinite` if `f` may
    return infinities, so that a zero weight cancels them.
    """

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
    """Return a function `mean(f, *rows)` that computes weighted sums of `f` within groups.

    There are N alternatives, each with a `weight` and a row of `statistics`, and `row` assigns each
    to a group. For group g, `mean` sums `weight[i] * f(statistics[i], *(x[g] for x in rows))` over
    the alternatives i in g. Set `infinite` if `f` may return infinities.
    """

    def mean(function: Callable[..., Any], *rows: Array) -> Any:
        values = function(statistics, *map(row.rows, rows))
        return jax.tree.map(lambda x: row.sums(weighted(weight, x, infinite)), values)

    return mean


class Edges(Expectation):
    """An expectation over a list of a world's N transitions, for aggregators' updates.

    Attributes:
        pair: Each transition's state and action, as s * A + a.
        target: Its next state.
        probability: Its probability.
        slots: If no pair has many successors, a sparse matrix for each action whose entries are the
            numbers of its transitions, from 1, with 0 for padding. Otherwise None.
        shape: The numbers of states and actions.
        stacks: Whether results are stacked over actions, and not given as tuples.
        gathers: The indices that `with_gathers` prepares, or None.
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
        """Build the expectation from each transition's pair s * A + a, next state and probability.

        `shape` is (S, A).
        """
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

    @property
    def listing(self) -> Listing:
        return Listing(self.pair.astype(np.int32), self.target.astype(np.int32), self.probability)

    def stopped(self, terminal: Bool[AnyArray, " S"]) -> Expectation:
        return self._with(probability=self.listing.stopped(terminal, self.shape[1]).probability)

    def with_gathers(self) -> "Edges":
        """Return a copy with inverse indices, so that its gradient gathers and does not scatter."""
        return self._with(gathers=self._gathers(Gather.of))

    def _gathers(self, gather: Callable[[Any, int], Gather]) -> Any:
        """Build the `Gather`s that fetch each transition's data, by calling `gather(index, count)`.

        Without `slots`, or if results are stacked, there are two: one by each transition's
        state-action pair and one by its next state. Otherwise each action has one by its next
        states, or None if its matrix is banded.
        """
        n_states, n_actions = self.shape
        if self.slots is None or self.stacks:
            return gather(self.pair, n_states * n_actions), gather(self.target, n_states)

        def successors(block: Block) -> Gather:
            # Padding stays in its own state, or all of it would lead to the first.
            xp = array_module(block.index)
            own_state = np.arange(n_states, dtype=np.uint32)
            return gather(xp.where(block.weight > 0, block.index, own_state), n_states)

        return tuple(successors(m) if isinstance(m, Block) else None for m in self.slots)

    def _by_slot(self, reward: Array) -> list[list[Array]]:
        """Rearrange a reward, [S, A] or by transition, as lists [action][slot] of [S] arrays.

        Slot k of an action holds that action's k-th transition from each state.
        """
        assert self.slots is not None
        if reward.ndim == 2:
            return [[r] * len(m.weight) for r, m in zip(split(reward, 1), self.slots, strict=True)]
        return [list(take(jnp.pad(reward, (1, 0)), m.weight)) for m in self.slots]

    def stacked(self) -> Expectation:
        """Return a copy that stacks its results over actions, or itself if the world is large."""
        return self._with(stacks=True) if self.shape[0] <= _MOST_TERMS else self

    def expected_update(self, reward: Reward, infinite: bool) -> ExpectedUpdate:
        """Return a function `(update, mix, tau)` that computes E[update(R, tau(S')) | s, a].

        The function returns a statistic for each action, in a tuple or stacked on a first axis.
        `reward` is [S, A] or by transition, and `infinite` says whether a statistic may be
        infinite.
        """
        shape, n_actions = self.shape, self.shape[1]
        # A stacked world is too small to gain from `gathers`. It keeps them only so that all forms
        # of a solver have the same leaves.
        gathers = self.gathers if self.gathers and not self.stacks else self._gathers(Gather)

        def listed(update: Any, mix: Any, later: Statistic) -> Any:
            """Update the statistic along every transition at once, and average within each pair."""
            pair, target = gathers
            paid = jax.tree.map(lambda x: pair.rows(x.ravel()) if x.ndim == 2 else x, reward)
            outcomes = update(paid, jax.tree.map(target.rows, later))
            mixed = mix(segments(self.probability, outcomes, pair, infinite))
            mixed = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]).swapaxes(0, 1), mixed)
            if n_actions > MAX_UNROLL or self.stacks:
                return mixed
            return tuple(member(mixed, a) for a in range(n_actions))

        if self.slots is None or self.stacks:
            return listed
        chances = [list(take(jnp.pad(self.probability, (1, 0)), m.weight)) for m in self.slots]
        paid = jax.tree.transpose(
            jax.tree.structure(reward), None, jax.tree.map(self._by_slot, reward)
        )

        def unrolled(update: Any, mix: Any, later: Statistic) -> Any:
            """Update the statistic for each action and slot in turn, and average over the slots."""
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
    """Return the per-state array `x` at one action's next states, as a list of arrays over states.

    Entry k has, for each state, `x` at that state's k-th successor. `slots` is the action's sparse
    matrix of transitions. If there is a `gather`, it fetches the rows instead.
    """
    if gather is None:
        return slots.rows(x, lax.stop_gradient(x.ravel()[0]))
    return jnp.unstack(gather.rows(x))
