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
"""Up to this many outcomes are written out, and ranked by comparing each pair. More are sorted."""


class Gambles(Node):
    """Some pairs of a state and an action, each with up to K transitions.

    Padding repeats a real transition with probability zero, so it adds no outcome.

    Attributes:
        pair: Each one's a * S + s, or None if these are all of them in order.
        edge: Each transition's number among the world's.
        target: The gather of the states that they lead to.
        probability: Their chances.
    """

    pair: Integer[AnyArray, " n"] | None
    edge: Integer[AnyArray, "K n"]
    target: Gather
    probability: Float[AnyArray, "K n"]

    @classmethod
    def of(cls, edges: Edges, pair: np.ndarray | None, numbers: Any) -> "Gambles":
        """From the transitions' `numbers` [K, n], which start at 1 and are 0 for padding."""
        xp, last = array_module(numbers), numbers.max(0)
        edge = xp.maximum(xp.where(numbers > 0, numbers, last) - 1, 0).astype(np.int32)
        chances = edges.probability[edge] * (numbers > 0) + (last == 0) / len(numbers)
        return cls(pair, edge, Gather(edges.target[edge], edges.shape[0]), chances)

    def rows(self, by_pair: Array) -> Array:
        """Their rows of an array that has one for every pair."""
        return by_pair if self.pair is None else take(by_pair, self.pair)


class Stakes(NamedTuple):
    """What a solve brings to a certainty equivalent. Any batch is on each array's last axis.

    Attributes:
        risk: The attitude: one of `irlnx.risk`.
        reward: The expected reward, as a table.
        by_transition: The reward of each transition, if that is not the same.
    """

    risk: Any
    reward: Table
    by_transition: Float[Array, "N *B"] | None


class CertaintyEquivalent(Expectation):
    """A certainty equivalent rho, laid out so that the recursions can use it as an expectation.

    They compute Q as E[R] + `expect(v)`, so `expect(v)` is rho[R + v(S')] - E[R].

    Attributes:
        groups: All pairs, with those of about as many transitions together.
        position: Each pair's place in the groups laid end to end, if there are several.
        real: Which pairs have any transition.
        translation_invariant: Whether rho[c + X] = c + rho[X].
        batched: From `facing`: whether values have a batch axis.
        equivalents: From `facing`: for each group, rho as a function of the outcomes.
        paid: From `facing`: for each group, R [K, n, B] and E[R] [n, B], unless they cancel.
        weight: From `at_weight`.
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
        """For a world's transitions. If those are traced, they must have `slots`."""
        (n_states, n_actions), count = edges.shape, len(edges.pair)
        if is_traced(edges.pair):
            slots: Any = [x.weight for x in edges.slots or ()]
            width = max(map(len, slots))
            numbers = jnp.hstack([jnp.pad(x, ((0, width - len(x)), (0, 0))) for x in slots])
            return cls(
                (Gambles.of(edges, None, numbers),), None, numbers.any(0).reshape(-1, n_states)
            )
        pair, size = (
            edges.pair % n_actions * n_states + edges.pair // n_actions,
            n_states * n_actions,
        )
        matrix = sparse.csr_array((np.arange(count) + 1.0, (pair, edges.target)), (size, n_states))
        lengths = np.diff(matrix.indptr)
        real, even = lengths.reshape(-1, n_states) > 0, lengths.max() * size <= 4 * max(count, size)
        # One long row must not pad the others, so uneven rows are grouped by powers of two.
        kinds = np.zeros(size) if even else np.ceil(np.log2(lengths.clip(1)))
        rows = [np.flatnonzero(kinds == kind).astype(np.int32) for kind in np.unique(kinds)]
        groups = tuple(
            Gambles.of(
                edges,
                None if even else at,
                Block.from_rows(matrix, at, 0, max(int(lengths[at].max()), 1)).weight.astype(
                    np.int32
                ),
            )
            for at in rows
        )
        return cls(
            groups, None if even else np.argsort(np.concatenate(rows)).astype(np.int32), real
        )

    def with_gathers(self) -> "CertaintyEquivalent":
        """The same, with operators by which a gradient gathers where it would scatter."""
        groups = (x._with(target=Gather.of(x.target.index, x.target.count)) for x in self.groups)
        return self._with(groups=tuple(groups))

    @property
    def width(self) -> float:
        return sum(group.edge.size for group in self.groups) / self.real.size

    def stacked(self) -> Expectation:
        return self._with(stacks=True)

    def facing(self, stakes: Stakes) -> Expectation:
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
        return self._with(weight=weight)

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        found = self._all(values) if self.stacks else unfused(type(self)._all, self, values)
        return split(found, 0, self.stacks)

    def stored(self, values: Float[Array, "states *batch"]) -> Table:
        return self.expect(values)

    def _all(self, values: Array) -> Float[Array, "A S ..."]:
        if values.ndim > 1 + self.batched:  # There is an axis of offsets, or of plans.
            return jax.vmap(lambda w, x: self._with(weight=w)._all(x), (0, 1), 2)(
                self.weight, values
            )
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
    return split(array, 0, len(array) > _MOST_LISTED)
