"""An acyclic world cut into equal layers, each of which leads only to those after it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer
from scipy import sparse

from irlnx.kernels.actions import MAX_UNROLL, Table, each, from_scan
from irlnx.kernels.operators.exchange import Route, exchange
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.operators.gathers import Gather
from irlnx.kernels.operators.storage import Block
from irlnx.pytree import AnyArray, Node

_LAYER_COST = 32
"""Rough fixed cost of a layer, in states."""

_MOST_PADDING = 4
"""Layers are given up if they would hold this many times the transitions."""


class Layer(Expectation):
    """Some states of one height, and their transitions. Stacked, it is all the layers in order.

    Attributes:
        states: Their numbers. Short layers are padded with state 0, whose copies nothing reads.
        start: The position of the first in a table that holds the layers end to end.
        moves: For each action, successors by their position in that table.
    """

    states: Integer[AnyArray, "*layers width"]
    start: Integer[AnyArray, "*layers"]
    moves: tuple[Block, ...]

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        """E[values(S') | s, a] for these states, from values that are laid out by layer."""
        return tuple(move @ values for move in self.moves)

    def stored(self, values: Float[Array, "states *batch"]) -> Table:
        return self.expect(values)  # A layer is too small to repay a loop of its own.


class _FetchedLayer(Layer):
    """A layer that is given the value at each successor in its `moves`, in their order."""

    def expect(self, values: Float[Array, "successors *batch"]) -> Table:
        landed = values.reshape(len(self.moves), *self.moves[0].index.shape, *values.shape[1:])
        return tuple(move.weigh(x) for move, x in zip(self.moves, landed, strict=True))


Step = Callable[[Layer, Table, Any], tuple[Any, Table]]
"""From a layer, its rows of a table and later values, to its own values and rows of a result."""


class Layers(Node):
    """All the layers, highest first.

    Attributes:
        position: Each state's place in a table that holds the layers end to end.
        gathers: From states to places, and back.
    """

    stacked: Layer
    position: Integer[AnyArray, " S"]
    gathers: tuple[Gather, Gather] | None = None

    def with_gathers(self) -> "Layers":
        """The same, with the indices by which a gradient gathers where it would scatter."""
        gathers = self._gathers(Gather.of)
        if (backward := _predecessors(self.stacked, self.position)) is None:
            return self._with(gathers=gathers)
        return _ExchangingLayers(self.stacked, self.position, gathers, backward)

    def _gathers(self, gather: Callable[[Any, int], Gather]) -> tuple[Gather, Gather]:
        states = self.stacked.states
        return gather(states, len(self.position)), gather(self.position, states.size)

    def induct(self, step: Step, given: Table, like: Any) -> Table:
        """The result of `step` in all states. Values are pytrees of [S, ...], as is `like`."""
        by_layer, by_state = self.gathers or self._gathers(Gather)
        found = self._scan(step, each(by_layer.rows, given), like)
        return each(lambda x: by_state.rows(x.reshape(-1, *x.shape[2:])), from_scan(found))

    def _scan(self, step: Step, given: Table, like: Any) -> Table:
        # A layer is stored at the start of the next step. Were it stored after being read from, the
        # gradient would copy all that is known at every step.
        def advance(carry: tuple[Any, Any, Array], now: tuple[Layer, Table]) -> tuple[Any, Table]:
            known, latest, start = carry
            known = jax.tree.map(lambda x, rows: _store(x, rows, start), known, latest)
            values, found = step(*now, known)
            return (known, values, now[0].start), found

        count, width = self.stacked.states.shape
        blank = _zeros(like, count * width), _zeros(like, width), self.stacked.start[0]
        return lax.scan(advance, blank, (self.stacked, given), reverse=True)[1]


class _ExchangingLayers(Layers):
    """`backward` has the entries of `moves` that lead to each state, one layer down."""

    backward: Route | None = None

    def _scan(self, step: Step, given: Table, like: Any) -> Table:
        def advance(carry: Any, now: Any) -> tuple[Any, Table]:
            layer, rows, *routes = now
            exchanged = (exchange(*x, *routes) for x in zip(*carry, strict=True))
            tables, fetched = zip(*exchanged, strict=True)
            values, found = step(layer, rows, jax.tree.unflatten(structure, fetched))
            return (tables, jax.tree.leaves(values)), found

        layers = _FetchedLayer(self.stacked.states, self.stacked.start, self.stacked.moves)
        (count, width), (leaves, structure) = layers.states.shape, jax.tree.flatten(like)
        successors = jnp.stack([move.index for move in layers.moves], 1).reshape(count, 1, -1)
        steps = layers, given, Route(jnp.roll(layers.start, -1), successors), self.backward
        tables = tuple((_zeros(x, count * width), _zeros(x, 1 + successors.size)) for x in leaves)
        return lax.scan(advance, (tables, _zeros(leaves, width)), steps, reverse=True)[1]


def _zeros(like: Any, rows: int) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), like)


def _store(known: Array, rows: Array, start: Array) -> Array:
    """`known`, with a layer's `rows` added to its zeros. An overwrite's gradient would copy it."""
    window = lax.ScatterDimensionNumbers(tuple(range(rows.ndim)), (), (0,))
    return lax.scatter_add(known, start[None], rows, window, mode="promise_in_bounds")


def _predecessors(layers: Layer, position: AnyArray) -> Route | None:
    """The backward route, unless some state has too many predecessors to pad the others to."""
    index, weight = (
        np.stack([np.asarray(getattr(move, name)) for move in layers.moves], 1)
        for name in ("index", "weight")
    )
    count, width = layers.states.shape
    # Nothing flows back from padding, nor need it to a terminal state, whose value is always zero.
    real = np.isin(np.arange(count * width), position).reshape(count, 1, 1, width)
    slot = np.flatnonzero(real & (weight != 0) & weight.any((1, 2)).ravel()[index])
    entries = slot + 1.0, (index.ravel()[slot], slot)
    into = sparse.csr_array(entries, (count * width, index.size))
    most = int(np.diff(into.indptr).max())
    if not 0 < most * width <= 2 * _MOST_PADDING * index[0].size:
        return None
    block = Block.from_rows(into, np.roll(np.arange(count * width), -width), 0, most)
    # Row 0 of the backward table stays zero, for the padding.
    sources = block.weight.astype(np.uint32).reshape(most, count, width).swapaxes(0, 1)
    return Route(1 + index[0].size * np.arange(count, dtype=np.int32), sources.copy())


def cut(matrix: sparse.csr_array, heights: np.ndarray) -> Layers | None:
    """The layers of a world whose states have these heights; None if its rows are too uneven."""
    n_states = len(heights)
    n_actions, widest = matrix.shape[0] // n_states, int(np.diff(matrix.indptr).max())
    sizes = np.bincount(heights)[::-1]
    candidates = np.unique([*np.quantile(sizes, [0.5, 0.9, 1]).astype(int), *2 ** np.arange(13)])
    width = int(min(candidates, key=lambda w: np.sum(-(-sizes // w)) * (w + _LAYER_COST)))
    padded = -(-sizes // width) * width
    if n_actions > MAX_UNROLL or padded.sum() * n_actions * widest > _MOST_PADDING * max(
        matrix.nnz, matrix.shape[0]
    ):
        return None
    position = np.empty(n_states, np.uint32)
    gaps = np.cumsum(padded - sizes) - (padded - sizes)
    position[np.argsort(-heights, kind="stable")] = np.arange(n_states) + gaps.repeat(sizes)
    states = np.zeros(padded.sum(), np.uint32)
    states[position] = np.arange(n_states)

    def moves(action: int) -> Block:
        block = Block.from_rows(matrix, states.astype(int) * n_actions + action, 0, widest)
        block = block.replace(index=position[block.index])
        return jax.tree.map(lambda x: x.reshape(widest, -1, width).swapaxes(0, 1).copy(), block)

    starts = np.arange(0, len(states), width, dtype=np.int32)
    stacked = Layer(states.reshape(-1, width), starts, tuple(map(moves, range(n_actions))))
    return Layers(stacked, position)
