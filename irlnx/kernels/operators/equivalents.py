"""A certainty equivalent in place of the expectation over next states."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Integer
from scipy import sparse

from irlnx.kernels.actions import Table, each, split, stack
from irlnx.kernels.backups import finite
from irlnx.kernels.fusion import unfused
from irlnx.kernels.operators.edges import Edges
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.operators.gathers import Gather
from irlnx.kernels.operators.storage import Block, take, widen
from irlnx.pytree import AnyArray, Node, array_module, is_traced, static

_MOST_LISTED = 6
"""Up to this many outcomes are unrolled, and ranked by comparing each two. More are sorted."""


class Gambles(Node):
    """The gambles over next states at n state-action pairs, each padded to K transitions.

    Padding repeats a real transition with probability zero, so it adds no outcome.

    Attributes:
        pair: Each pair's index a * S + s, or None if these are all the pairs in order.
        edge: Each transition's index among the world's stored transitions.
        target: The gather of the transitions' next states.
        probability: The transitions' probabilities.
    """

    pair: Integer[AnyArray, " n"] | None
    edge: Integer[AnyArray, "K n"]
    target: Gather
    probability: Float[AnyArray, "K n"]

    @classmethod
    def of(cls, edges: Edges, pair: np.ndarray | None, numbers: Any) -> "Gambles":
        """Build the gambles of the state-action pairs `pair` from a world's transitions, `edges`.

        `numbers` [K, n] lists each pair's transitions, numbered from 1, with 0 for padding.
        """
        xp = array_module(numbers)
        last = numbers.max(0)
        edge = xp.maximum(xp.where(numbers > 0, numbers, last) - 1, 0).astype(np.int32)
        chances = edges.probability[edge] * (numbers > 0) + (last == 0) / len(numbers)
        return cls(pair, edge, Gather(edges.target[edge], edges.shape[0]), chances)

    def rows(self, by_pair: Array) -> Array:
        """Select these gambles' rows from `by_pair`, which has one for every state and action."""
        return by_pair if self.pair is None else take(by_pair, self.pair)


class Stakes(NamedTuple):
    """The rewards and the attitude to risk that a certainty equivalent needs for one solve.

    Any batch is on each array's last axis.

    Attributes:
        risk: The attitude to risk, from `irlnx.risk`.
        reward: The expected reward of each state and action.
        by_transition: The reward of each transition, or None if it depends only on the pair.
    """

    risk: Any
    reward: Table
    by_transition: Float[Array, "N *B"] | None


class CertaintyEquivalent(Expectation):
    """A risk-sensitive certainty equivalent rho, with the interface of an expectation.

    The recursions compute Q as E[R] + `expect(v)`, so `expect(v)` is rho[R + v(S')] - E[R]. Call
    `facing` first, to supply R and the attitude to risk.

    Attributes:
        groups: All state-action pairs, grouped by about how many transitions they have.
        position: Each pair's place in the groups laid end to end, or None if they are in order.
        real: Which pairs have any transition.
        translation_invariant: Whether rho[c + X] = c + rho[X].
        stacks: Whether results are stacked over actions, and not given as tuples.
        batched: Whether values have a batch axis. `facing` sets it.
        equivalents: For each group, rho as a function of the outcomes. `facing` sets it.
        paid: For each group, R [K, n, B] and E[R] [n, B], or None if they cancel. `facing` sets it.
        weight: The discount weight of this step's reward, or None for 1. `at_weight` sets it.
    """

    groups: tuple[Gambles, ...]
    position: Integer[AnyArray, " pairs"] | None
    real: Bool[AnyArray, "A S"]
    translation_invariant: bool = static(default=False)
    stacks: bool = static(default=False)
    batched: bool = static(default=False)
    equivalents: Any = None
    paid: Any = None
    weight: Any = None

    linear: ClassVar[bool] = False

    @classmethod
    def of(cls, edges: Edges) -> "CertaintyEquivalent":
        """Build the operator from a world's transitions, grouping pairs by their successor counts.

        If `edges` is traced, it must have `slots`.
        """
        n_states, n_actions = edges.shape
        count = len(edges.pair)
        if is_traced(edges.pair):
            slots: Any = [x.weight for x in edges.slots or ()]
            width = max(map(len, slots))
            numbers = jnp.hstack([jnp.pad(x, ((0, width - len(x)), (0, 0))) for x in slots])
            everything = Gambles.of(edges, None, numbers)
            return cls((everything,), None, numbers.any(0).reshape(-1, n_states))
        pair = edges.pair % n_actions * n_states + edges.pair // n_actions
        size = n_states * n_actions
        matrix = sparse.csr_array((np.arange(count) + 1.0, (pair, edges.target)), (size, n_states))
        lengths = np.diff(matrix.indptr)
        real = lengths.reshape(-1, n_states) > 0
        even = lengths.max() * size <= 4 * max(count, size)
        # One long row must not pad the others, so uneven rows are grouped by powers of two.
        kinds = np.zeros(size) if even else np.ceil(np.log2(lengths.clip(1)))
        rows = [np.flatnonzero(kinds == kind).astype(np.int32) for kind in np.unique(kinds)]
        groups = []
        for at in rows:
            block = Block.from_rows(matrix, at, 0, max(int(lengths[at].max()), 1))
            groups.append(Gambles.of(edges, None if even else at, block.weight.astype(np.int32)))
        position = None if even else np.argsort(np.concatenate(rows)).astype(np.int32)
        return cls(tuple(groups), position, real)

    def with_gathers(self) -> "CertaintyEquivalent":
        """Return a copy with inverse indices, so that its gradient gathers and does not scatter."""
        groups = (x._with(target=Gather.of(x.target.index, x.target.count)) for x in self.groups)
        return self._with(groups=tuple(groups))

    @property
    def width(self) -> float:
        """The mean number of outcomes, padding included, that is stored for a state-action pair."""
        return sum(group.edge.size for group in self.groups) / self.real.size

    def stacked(self) -> Expectation:
        """Return a copy whose results are stacked over actions, and not given as tuples."""
        return self._with(stacks=True)

    def stopped(self, terminal: Bool[AnyArray, " S"]) -> Expectation:
        return self._with(real=self.real & ~terminal)

    def facing(self, stakes: Stakes) -> Expectation:
        """Return a copy that is bound to one solve's rewards and attitude to risk, for `expect`."""
        reward = finite(stack(stakes.reward))
        reward = reward.reshape(-1, *reward.shape[2:])

        def paid(group: Gambles) -> tuple[Array, Array] | None:
            mean = group.rows(reward)
            if stakes.by_transition is not None:
                return take(stakes.by_transition, group.edge), mean
            if self.translation_invariant:
                return None
            return jnp.broadcast_to(mean, (len(group.edge), *mean.shape)), mean

        chances = (widen(group.probability, 1 + reward.ndim) for group in self.groups)
        equivalents = tuple(stakes.risk._given(_by_outcome(x)) for x in chances)
        every = tuple(map(paid, self.groups))
        return self._with(equivalents=equivalents, paid=every, batched=reward.ndim > 1)

    def at_weight(self, weight: Array | None) -> Expectation:
        """Return a copy for values in which this step's reward has the discount `weight`.

        Its `expect(v)` is weight * (rho[R + v(S') / weight] - E[R]). None stands for a weight of 1.
        """
        return self._with(weight=weight)

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        """Return rho[R + values(S')] - E[R] by state and action: what the future adds to Q."""
        found = self._all(values) if self.stacks else unfused(type(self)._all, self, values)
        return split(found, 0, self.stacks)

    def stored(self, values: Float[Array, "states *batch"]) -> Table:
        """Return `expect(values)`, which already keeps its result from being recomputed."""
        return self.expect(values)

    def _all(self, values: Array) -> Float[Array, "A S ..."]:
        """Return rho[R + values(S')] - E[R] as one array, with zero for pairs with no transition.

        If a discount `weight` is set, values are divided by it first and the result is scaled back.
        """
        if values.ndim > 1 + self.batched:  # There is an axis of offsets, or of plans.
            over_axis = jax.vmap(lambda w, x: self._with(weight=w)._all(x), (0, 1), 2)
            return over_axis(self.weight, values)
        counts: Any = True
        unit: Any = 1.0
        if self.weight is not None:
            counts = self.weight > jnp.finfo(values.dtype).tiny ** 0.4
            unit = jnp.where(counts, self.weight, 1)

        def one(group: Gambles, equivalent: Any, paid: Any) -> Array:
            later = _by_outcome(group.target.rows(values / unit))
            if paid is None:
                return equivalent(later)
            rewards, mean = _by_outcome(paid[0]), paid[1]
            return equivalent(each(lambda r, v: counts * r + v, rewards, later)) - counts * mean

        parts = list(map(one, self.groups, self.equivalents, self.paid))
        found = parts[0] if self.position is None else take(jnp.concatenate(parts), self.position)
        found = (unit * found).reshape(len(self.real), *values.shape)
        return jnp.where(widen(self.real, found.ndim), found, 0)


def _by_outcome(array: AnyArray) -> Table:
    """Split an array [K, ...] into a tuple of its K outcomes, or leave it stacked if K is large."""
    return split(array, 0, len(array) > _MOST_LISTED)
