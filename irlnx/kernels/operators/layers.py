"""An acyclic world cut into layers of equal width, each of which leads only to later layers.

A state's height is the length of the longest path from it. States of one height fill one or more
layers, so backward induction can visit each transition once.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Integer
from scipy import sparse

from irlnx.kernels.actions import MAX_UNROLL, Table, from_scan, map_actions
from irlnx.kernels.operators.exchange import Route, exchange
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.operators.gathers import Gather
from irlnx.kernels.operators.storage import Block, take
from irlnx.pytree import AnyArray, Node

_LAYER_COST = 32
"""The rough fixed cost of processing a layer, in units of the cost of one state."""

_MOST_PADDING = 4
"""A world is not cut into layers if padding would multiply its transitions by more than this."""

_CHEAP_TO_STORE = 2**20
"""Up to this many padded transitions, layers need only halve the work of a sweep for each."""


class Layer(Expectation):
    """The expectation for one layer of an acyclic world: some states that have the same height.

    With a leading axis on each array, it holds all the layers in order.

    Attributes:
        states: The states' indices. A short layer is padded with state 0, whose copies nothing
            reads.
        start: The position of its first state in a buffer that holds the layers end to end.
        moves: For each action, the successors' positions in that buffer, and their probabilities.
            With many actions there is one block, which has the rows of each action in turn.
    """

    states: Integer[AnyArray, "*layers width"]
    start: Integer[AnyArray, "*layers"]
    moves: tuple[Block, ...]

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        """Return E[values(S') | s, a] for this layer's states. `values` is in the layers' order."""
        if not self.stacks:
            return tuple(move @ values for move in self.moves)
        return (self.moves[0] @ values).reshape(-1, len(self.states), *values.shape[1:])

    @property
    def stacks(self) -> bool:
        return self.moves[0].index.shape[-1] > self.states.shape[-1]

    def stored(self, values: Float[Array, "states *batch"]) -> Table:
        """Return E[values(S') | s, a] for this layer's states, just as `expect` does."""
        return self.expect(values)  # A layer is too small to repay a loop of its own.


class _FetchedLayer(Layer):
    """A layer whose `expect` is given the values already gathered at each of its successors."""

    def expect(self, values: Float[Array, "successors *batch"]) -> Table:
        """Return E[value(S') | s, a] for this layer, given the value at each of its successors."""
        landed = values.reshape(len(self.moves), *self.moves[0].index.shape, *values.shape[1:])
        return tuple(move.weigh(x) for move, x in zip(self.moves, landed, strict=True))


Step = Callable[[Layer, Table, Any], tuple[Any, Table]]
"""A function `step(layer, rows, later)` that solves one layer.

It is given the layer's rows of an input table and the values of later states. It returns the
layer's own values, and its rows of the output table.
"""


class Layers(Node):
    """All the layers of an acyclic world, with the furthest from the end of an episode first.

    Attributes:
        stacked: The layers, stacked on a first axis.
        position: Each state's place in a buffer that holds the layers end to end.
        gathers: The gathers from the states' order to the buffer's and back, or None.
    """

    stacked: Layer
    position: Integer[AnyArray, " S"]
    gathers: tuple[Gather, Gather] | None = None

    def with_gathers(self) -> "Layers":
        """Return a copy with inverse indices, so that its gradient gathers and does not scatter."""
        gathers = self._gathers(Gather.of)
        backward = None if self.stacked.stacks else _predecessors(self.stacked, self.position)
        if backward is None:
            return self._with(gathers=gathers)
        return _ExchangingLayers(self.stacked, self.position, gathers, backward)

    def stopped(self, terminal: Bool[AnyArray, " S"]) -> "Layers":
        """Return the layers in which nothing follows the `terminal` states, which may be traced."""
        goes_on = ~jnp.asarray(terminal)[self.stacked.states][:, None]
        goes_on = jnp.tile(goes_on, self.stacked.moves[0].index.shape[-1] // goes_on.shape[-1])
        moves = tuple(move._with(weight=move.weight * goes_on) for move in self.stacked.moves)
        return self._with(stacked=self.stacked._with(moves=moves))

    def _gathers(self, gather: Callable[[Any, int], Gather]) -> tuple[Gather, Gather]:
        """Build the gathers that reorder an array from states to layers, and from layers to states.

        `gather(index, count)` constructs each one.
        """
        states = self.stacked.states
        return gather(states, len(self.position)), gather(self.position, states.size)

    def induct(self, step: Step, given: Table, like: Any) -> Table:
        """Run backward induction one layer at a time, and return the output table for all states.

        Args:
            step: `step(layer, rows of given, later values)` returns the layer's own values, and its
                rows of the output.
            given: The input table, such as the reward, in the states' order.
            like: An example of the values: a pytree of arrays whose first axis is for states.
        """
        by_layer, by_state = self.gathers or self._gathers(Gather)
        found = self._scan(step, _layers_first(map_actions(by_layer.rows, given)), like)
        return map_actions(lambda x: by_state.rows(x.reshape(-1, *x.shape[2:])), from_scan(found))

    def _scan(self, step: Step, given: Table, like: Any) -> Table:
        """Apply `step` to each layer from last to first, and return its outputs stacked by layer.

        `given` is the input table, arranged by layer. Each layer's values, a pytree shaped as
        `like`, are written to a buffer from which earlier layers read.
        """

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


class Layered(Expectation):
    """The expectation of an acyclic world that is so large that only its layers are stored.

    Attributes:
        layers: The layers.
    """

    layers: Any = None

    def stopped(self, terminal: Bool[AnyArray, " S"]) -> Expectation:
        return self._with(layers=self.layers.stopped(terminal))

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        """Return E[values(S') | s, a] for all the states, by taking every layer's at once."""
        stacked = self.layers.stacked
        in_buffer = take(values, stacked.states.ravel())
        found = from_scan(jax.vmap(lambda layer: layer.expect(in_buffer))(stacked))
        return map_actions(lambda x: take(x.reshape(in_buffer.shape), self.layers.position), found)


class _ExchangingLayers(Layers):
    """An acyclic world's layers, solved so that the gradient gathers and never scatters.

    Attributes:
        backward: The gradient's route: the transitions that lead into each state, one layer down.
    """

    backward: Route | None = None

    def _scan(self, step: Step, given: Table, like: Any) -> Table:
        """Apply `step` to each layer from last to first, and return its outputs stacked by layer.

        `given` is the input table, arranged by layer, and `like` is an example of a layer's values.
        Those are written to a buffer, and `step` is handed only the values at its layer's
        successors. The primitive `exchange` does the writing and the gathering.
        """

        def advance(carry: Any, now: Any) -> tuple[Any, Table]:
            layer, rows, *routes = now
            exchanged = (exchange(*x, *routes) for x in zip(*carry, strict=True))
            tables, fetched = zip(*exchanged, strict=True)
            values, found = step(layer, rows, jax.tree.unflatten(structure, fetched))
            return (tables, jax.tree.leaves(values)), found

        layers = _FetchedLayer(self.stacked.states, self.stacked.start, self.stacked.moves)
        count, width = layers.states.shape
        leaves, structure = jax.tree.flatten(like)
        successors = jnp.stack([move.index for move in layers.moves], 1).reshape(count, 1, -1)
        steps = layers, given, Route(jnp.roll(layers.start, -1), successors), self.backward
        tables = tuple((_zeros(x, count * width), _zeros(x, 1 + successors.size)) for x in leaves)
        return lax.scan(advance, (tables, _zeros(leaves, width)), steps, reverse=True)[1]


def _layers_first(table: Table) -> Table:
    """Give a table of arrays [layers, ...] the layers as its first axis, even if it is stacked."""
    return table if isinstance(table, tuple) else jnp.swapaxes(table, 0, 1)


def _zeros(like: Any, rows: int) -> Any:
    """Return a pytree of zeros shaped as `like`, but with `rows` rows in each leaf."""
    return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), like)


def _store(known: Array, rows: Array, start: Array) -> Array:
    """Return the buffer `known` with `rows` written from the position `start`, where it is zero.

    The rows are added and not overwritten, since the gradient of an overwrite copies the buffer.
    """
    window = lax.ScatterDimensionNumbers(tuple(range(rows.ndim)), (), (0,))
    return lax.scatter_add(known, start[None], rows, window, mode="promise_in_bounds")


def _predecessors(layers: Layer, position: AnyArray) -> Route | None:
    """Return the indices of the transitions into each state, over which a gradient can gather.

    `layers` are all the layers of an acyclic world, stacked, and `position` is each state's place
    among them. The result is a `Route` with an entry for each layer. It is None if some state has
    so many predecessors that padding the others would cost too much, or if no state has any.
    """
    index = np.stack([np.asarray(move.index) for move in layers.moves], 1)
    weight = np.stack([np.asarray(move.weight) for move in layers.moves], 1)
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


def cut(matrix: sparse.csr_array, heights: np.ndarray, block: int = 1) -> Layers | None:
    """Cut an acyclic world into layers of equal width, or return None if that would not pay.

    It does not pay if padding would multiply the transitions too much.

    Args:
        matrix: The transition probabilities [S * A, S], with P[s, a] in row s * A + a.
        heights: The length of the longest path from each state.
        block: The width of a layer is a multiple of this.
    """
    n_states = len(heights)
    n_actions = matrix.shape[0] // n_states
    widest = int(np.diff(matrix.indptr).max())
    sizes = np.bincount(heights)[::-1]
    candidates = np.unique([*np.quantile(sizes, [0.5, 0.9, 1]).astype(int), *2 ** np.arange(13)])
    candidates = -(-candidates[candidates > 0] // block) * block
    width = int(min(candidates, key=lambda w: np.sum(-(-sizes // w)) * (w + _LAYER_COST)))
    padded = -(-sizes // width) * width
    stored = padded.sum() * n_actions * widest
    unpadded = max(matrix.nnz, matrix.shape[0])
    if stored > max(_MOST_PADDING * unpadded, min(len(sizes) * unpadded / 2, _CHEAP_TO_STORE)):
        return None
    position = np.empty(n_states, np.uint32)
    gaps = np.cumsum(padded - sizes) - (padded - sizes)
    position[np.argsort(-heights, kind="stable")] = np.arange(n_states) + gaps.repeat(sizes)
    states = np.zeros(padded.sum(), np.uint32)
    states[position] = np.arange(n_states)

    by_layer = states.reshape(-1, width)

    def moves(actions: np.ndarray) -> Block:
        rows = by_layer[:, None].astype(int) * n_actions + actions[:, None]
        found = Block.from_rows(matrix, rows.ravel(), 0, widest)
        found = found.replace(index=position[found.index])
        return jax.tree.map(lambda x: x.reshape(widest, len(rows), -1).swapaxes(0, 1).copy(), found)

    groups = np.arange(n_actions).reshape((1, -1) if n_actions > MAX_UNROLL else (-1, 1))
    starts = np.arange(0, len(states), width, dtype=np.int32)
    return Layers(Layer(by_layer, starts, tuple(map(moves, groups))), position)
