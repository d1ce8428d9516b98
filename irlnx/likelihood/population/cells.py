"""Observations sorted into cells, so that one evaluation of a term serves all those in a cell."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer
from scipy import sparse

from irlnx.likelihood.terms import Term
from irlnx.pytree import AnyArray, Node, static

_AT_ONCE = 2**17
"""About how many numbers the solves of one chunk update on a CPU, to stay in its cache."""


class Cells(Node):
    """One data set's observations, grouped into G cells that each need one solve of the agent.

    A pattern is a distinct row of covariates. All observations in a cell have one pattern, and so
    one set of parameters. If most patterns are seen in few of the term's columns (its states), and
    the term can be limited to those, a cell has only K of them. In a world of one step K is 1, and
    a pattern has a cell for each state.

    Attributes:
        pattern: Each cell's pattern.
        columns: Each cell's columns, or None if each has all.
        outcome: For each of the E distinct observations, its place among all the cells' outcomes.
        unit: Whose each observation is, in rising order.
        count: How often each was made.
        n_units: How many subjects or episodes there are.
    """

    pattern: Integer[AnyArray, " G"]
    columns: Integer[AnyArray, "G K"] | None
    outcome: Integer[AnyArray, " E"]
    unit: Integer[AnyArray, " E"]
    count: Float[AnyArray, " E"]
    n_units: int = static()

    @classmethod
    def of(
        cls, term: Term, episodes: sparse.csr_array, pattern: np.ndarray, unit: np.ndarray
    ) -> Self:
        """Group a term's observations into cells, in each of which the covariates are equal.

        Args:
            term: The likelihood term of one set of evidence.
            episodes: For each episode, its counts of the term's outcomes, flattened.
            pattern: For each episode, the index of its distinct row of covariates.
            unit: For each episode, the row of `totals` that it adds to, usually its subject.
        """
        seen = episodes.tocoo()
        size = episodes.shape[1]
        width = term.shape[-1]
        cell = pattern[seen.row].astype(np.int64)
        outcome = seen.col
        pairs, pair = np.unique(cell * width + outcome % width, return_inverse=True)
        patterns = np.arange(pattern.max() + 1)
        columns = None
        if term.narrows and 4 * len(pairs) < len(patterns) * width:
            owners = pairs if term.separable else pairs // width
            _, firsts, of_pair = np.unique(owners, return_index=True, return_inverse=True)
            place = np.arange(len(pairs)) - firsts[of_pair]
            patterns = pairs[firsts] // width
            columns = np.tile(pairs[firsts, None] % width, place.max() + 1)
            columns[of_pair, place] = pairs % width
            cell = of_pair[pair]
            outcome = outcome // width * columns.shape[1] + place[pair]
            size = term.shape[0] * columns.shape[1]
        shape = unit.max() + 1, len(patterns) * size
        at = unit[seen.row], cell * size + outcome
        found = sparse.csr_array((seen.data, at), shape).tocoo()
        # Padded, so that data sets of about one size share compiled code.
        padding = 0, -found.nnz % 2 ** max(found.nnz.bit_length() - 2, 0)
        outcome, unit = (np.pad(x, padding, "edge") for x in (found.col, found.row))
        return cls(patterns, columns, outcome, unit, np.pad(found.data, padding), int(shape[0]))

    def shape(self, term: Term) -> tuple[int, ...]:
        """Return the shape of one cell's outcomes: the term's own, or [A, K] if it has K states."""
        return term.shape if self.columns is None else (term.shape[0], self.columns.shape[1])

    def map(self, function: Callable[..., Any], term: Term, members: int, *by_cell: Any) -> Any:
        """Call `function(term, *rows)` for each cell, in chunks, and stack the results.

        The term is limited to the cell's states, and `rows` has the cell's row of each array in
        `by_cell`. `members` is how many parameter vectors `function` evaluates at once, which sets
        the size of a chunk.
        """

        def one(row: Any) -> Any:
            """Call `function` for one cell, given its states (or None) and then its other rows."""
            return function(term if row[0] is None else term.in_columns(row[0]), *row[1:])

        size = chunk_size(term, work_in(term, self.shape(term)[-1]), members)
        return in_chunks(one, (self.columns, *by_cell), size)

    def tables(self, term: Term, own: Float[Array, "patterns C P"]) -> Float[Array, "O C"]:
        """Return the log-probability of every outcome of every cell, under each of C classes.

        `own` has the parameters for each distinct row of covariates in each latent class. The
        attribute `outcome` indexes the result's rows.
        """
        classes = own.shape[1]
        tables = self.map(type(term).log_probabilities, term, classes, own[self.pattern])
        return tables.reshape(-1, classes)

    def alternatives(self, term: Term) -> Integer[Array, "E A"]:
        """Return, for each observation, the row of `tables` for each action in the same state."""
        actions, stride = self.shape(term)[-2:]
        taken = self.outcome // stride % actions
        return self.outcome[:, None] + (jnp.arange(actions) - taken[:, None]) * stride

    def totals(self, tables: Float[Array, "O C"]) -> Float[Array, "units C"]:
        """Return each subject's (or episode's) log-likelihood under each of C latent classes.

        `tables` has the log-probability of every outcome, as the method of that name gives them.
        """
        counted = self.count[:, None] * tables[self.outcome]
        return jax.ops.segment_sum(counted, self.unit, self.n_units, indices_are_sorted=True)

    def work(self, term: Term) -> float:
        """Return about how many numbers an evaluation of all cells updates, for one class."""
        return len(self.pattern) * work_in(term, self.shape(term)[-1]) + len(self.count)


def work_in(term: Term, width: int) -> float:
    """Estimate the cost of evaluating a term in `width` of its states, in numbers updated.

    It is the whole term's cost, unless the states can be evaluated separately.
    """
    return term.hints.work * (width / term.shape[-1] if term.separable else 1)


def chunk_size(term: Term, work: float, members: int) -> int:
    """Return how many items to evaluate at once, so as to fit in memory and in a CPU's cache.

    Each item evaluates `term` for `members` parameter vectors, and each of those updates about
    `work` numbers.
    """
    most = term.hints.largest_batch * term.hints.work / work
    most = min(most, _AT_ONCE / work) if jax.default_backend() == "cpu" else most
    return max(int(most / members), 1)


def in_chunks(function: Callable[..., Any], rows: Any, size: int) -> Any:
    """Map `function` over the first axis of the pytree `rows`, at most `size` rows at a time.

    The result is that of `jax.vmap`. Chunks are checkpointed, so a gradient keeps the intermediate
    values of only one in memory.
    """
    count = len(jax.tree.leaves(rows)[0])
    if size >= count:
        return jax.vmap(function)(rows)
    # The last chunk is filled up, or it would be compiled by itself.
    chunks = -(-count // size)
    size = -(-count // chunks)
    at = np.minimum(np.arange(chunks * size), count - 1).reshape(chunks, size)
    chunk = jax.checkpoint(lambda at: jax.vmap(function)(jax.tree.map(lambda x: x[at], rows)))
    return jax.tree.map(lambda x: x.reshape(at.size, *x.shape[2:])[:count], lax.map(chunk, at))
