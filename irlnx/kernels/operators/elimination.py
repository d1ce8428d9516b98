"""An order in which to eliminate a world's states, which keeps a linear system's factors sparse."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32
from scipy import sparse

from irlnx.kernels.operators.products import SMALL_WORLD
from irlnx.pytree import AnyArray, Node

_MOST_SWEEPS = 1000
"""A factorisation may cost this many multiplications for each transition. Iterating costs about as
much, at a discount of 0.9, and far more as the discount nears 1."""

_ALWAYS_WORTH_IT = 512**3 / 3
"""The multiplications that a factorisation may always cost. Iterating is slow to compile."""

_MOST_STATES = 2 * 10**5
"""The most states for which an order of elimination is computed.

A larger world is always solved by iteration. Its factors would seldom be sparse enough, and
ordering its states is itself slow.
"""

_HUB = 10
"""A hub has more neighbours than this many times the square root of S, or than a quarter of S."""


class Order(NamedTuple):
    """An order of elimination, and its cost.

    Attributes:
        position: Each state's place in the order.
        sweeps: About how many Bellman backups of all states cost as much as two factorisations.
    """

    position: Int32[AnyArray, " S"]
    sweeps: Int32[AnyArray, ""]


class Elimination(Node):
    """What a sparse factorisation needs of a world: its `Listing`, and the fields of an `Order`."""

    listing: Any
    position: Int32[AnyArray, " S"]
    sweeps: Int32[AnyArray, ""]


def narrow_order(matrix: sparse.csr_array) -> Order | None:
    """Return an order that keeps neighbours close, or None if iterating would be cheaper.

    It is the reverse Cuthill-McKee order. Hubs, such as a state to which all others can reset, come
    last, where each lengthens only its own row and column.

    Args:
        matrix: The transition probabilities [S * A, S], with P[s, a] in row s * A + a.
    """
    n_states = matrix.shape[1]
    if n_states <= SMALL_WORLD:
        return Order(np.arange(n_states, dtype=np.int32), np.zeros((), np.int32))
    if n_states > _MOST_STATES:
        return None
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    moves = matrix.tocoo()
    links = np.ones(moves.nnz, bool), (moves.row // (matrix.shape[0] // n_states), moves.col)
    graph = sparse.csr_array(links, (n_states, n_states))
    graph = graph + graph.T
    is_hub = np.diff(graph.indptr) > min(_HUB * n_states**0.5, n_states / 4)
    others = np.flatnonzero(~is_hub)
    if others.size:
        others = others[reverse_cuthill_mckee(graph[others][:, others], symmetric_mode=True)]
    position = np.empty(n_states, np.int32)
    position[np.concatenate([others, np.flatnonzero(is_hub)])] = np.arange(n_states)

    # Row i of the factors is filled from its first entry, and each of its entries costs a product
    # with an earlier row.
    rows, columns = (position[x] for x in graph.nonzero())
    widths = np.zeros(n_states, np.int64)
    np.maximum.at(widths, rows, rows - columns)
    before = np.concatenate([[0], np.cumsum(widths)])
    earlier = before[:-1] - before[np.arange(n_states) - widths]
    cost = np.minimum(earlier, widths.astype(float) ** 2).sum()
    if cost > max(_MOST_SWEEPS * moves.nnz, _ALWAYS_WORTH_IT):
        return None
    return Order(position, np.asarray(min(cost / max(moves.nnz, 1), _MOST_SWEEPS), np.int32))
