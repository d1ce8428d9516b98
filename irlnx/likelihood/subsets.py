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
    """N rows of counts, each cut down to the K columns of a term in which it has any.

    Attributes:
        columns: Each row's columns, filled up with its first. None stands for all the term's.
        counts: Each row's counts in its columns, and zero in those that only fill it up.
    """

    columns: Integer[AnyArray, "*N K"] | None
    counts: Float[AnyArray, "..."]


def buckets(sizes: np.ndarray) -> list[np.ndarray]:
    """Split the positions of `sizes` into sets, in each of which the sizes are similar."""
    level = (np.log(sizes.max() / sizes) / np.log(UNEVEN)).astype(int)
    return [np.flatnonzero(level == x) for x in np.unique(level)]


def _visited(term: Term, rows: sparse.csr_array) -> sparse.csr_array:
    """Sum each row of flat counts over actions and times, which leaves one for each column."""
    found, width = rows.tocoo(), term.shape[-1]
    return sparse.csr_array((found.data, (found.row, found.col % width)), (rows.shape[0], width))


def widths(term: Term, rows: sparse.csr_array) -> Integer[np.ndarray, " N"]:
    """Return how many of the term's columns each row of flat counts has any observation in."""
    return np.diff(_visited(term, rows).indptr)


def narrowed(term: Term, rows: sparse.csr_array) -> Narrowed:
    """Cut each row of flat counts down to its own columns, or keep all if the term cannot."""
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
    """Return the flat index, among the term's outcomes, of each action in each of these columns."""
    return np.arange(term.shape[0])[:, None] * term.shape[1] + columns[:, None]
