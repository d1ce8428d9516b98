"""The columns of a term's outcomes in which each subject was observed.

In a world of one step every trial may be a state of its own. A subject's likelihood must then cost
what their own trials do, and not what everyone's do.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer
from scipy import sparse

from irlnx import memory
from irlnx.likelihood.terms import Term
from irlnx.pytree import AnyArray

UNEVEN = 3
"""Sizes within this factor of each other are padded to one, and so share compiled code."""


class Narrowed(NamedTuple):
    """N subjects' counts, each cut down to the K states (or rows of evidence) that they saw.

    A state, or a row of evidence, is a column of the term's array of outcomes.

    Attributes:
        columns: Each row's columns, filled up with its first. None stands for all the term's.
        counts: Each row's counts in its columns, and zero in those that only fill it up.
    """

    columns: Integer[AnyArray, "*N K"] | None
    counts: Float[AnyArray, "..."]


def buckets(sizes: np.ndarray) -> list[np.ndarray]:
    """Group the indices of `sizes` so that sizes within a group differ by under a factor of 3.

    The groups come largest first. Little is wasted if a group's items are padded to one size.
    """
    level = (np.log(sizes.max() / sizes) / np.log(UNEVEN)).astype(int)
    return [np.flatnonzero(level == x) for x in np.unique(level)]


def _visited(term: Term, rows: sparse.csr_array) -> sparse.csr_array:
    """Return how many observations each of N subjects has in each state, as a sparse [N, S].

    `rows` has each subject's counts of the term's outcomes [(T,) A, S], flattened.
    """
    found = rows.tocoo()
    width = term.shape[-1]
    return sparse.csr_array((found.data, (found.row, found.col % width)), (rows.shape[0], width))


def widths(term: Term, rows: sparse.csr_array) -> Integer[np.ndarray, " N"]:
    """Return how many distinct states (or rows of evidence) each of N subjects was observed in.

    `rows` has each subject's counts of the term's outcomes [(T,) A, S], flattened.
    """
    return np.diff(_visited(term, rows).indptr)


def narrowed(term: Term, rows: sparse.csr_array) -> Narrowed:
    """Return the states in which each of N subjects was observed, and their counts [N, A, K] there.

    `rows` has each subject's counts of the term's outcomes, flattened. K is the most states that
    any subject saw. If the term cannot be limited to some states, all are kept, in a dense array.
    """
    if not term.narrows:
        what = f"The counts of {rows.shape[0]:,} subjects or trials"
        size = 24.0 * math.prod(rows.shape)
        memory.require(size, what, "Use fewer, or a smaller world.", host=True)
        return Narrowed(None, rows.toarray().reshape(-1, *term.shape))
    seen = _visited(term, rows)
    sizes = np.diff(seen.indptr)
    real = np.arange(max(sizes.max(), 1)) < sizes[:, None]
    columns = np.zeros(real.shape, int)
    columns[real] = seen.indices
    columns = np.where(real, columns, columns[:, :1])
    outcomes = outcomes_in(term, columns)
    counts = rows[np.arange(len(sizes)).repeat(outcomes[0].size), outcomes.ravel()]
    return Narrowed(columns, counts.reshape(outcomes.shape) * real[:, None])


def outcomes_in(term: Term, columns: Integer[np.ndarray, "N K"]) -> Integer[np.ndarray, "N A K"]:
    """Return the index in the term's flattened [A, S] of each action in each of these states."""
    return np.arange(term.shape[0])[:, None] * term.shape[1] + columns[:, None]
