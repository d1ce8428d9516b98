"""The part of a world that each subject saw.

In a world of one step every trial may be a state of its own. A subject's likelihood must then cost
what their own trials do, and not what everyone's do.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Integer
from scipy import sparse

from irlnx import memory
from irlnx.estimation.maximum import in_groups
from irlnx.likelihood.choices import ChoiceModel
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.specification import Specification

_UNEVEN = 3
"""Sizes within this factor of each other are padded to one, and so share compiled code."""


def buckets(sizes: np.ndarray) -> list[np.ndarray]:
    """The positions of `sizes`, in sets of similar size."""
    level = (np.log(sizes.max() / sizes) / np.log(_UNEVEN)).astype(int)
    return [np.flatnonzero(level == x) for x in np.unique(level)]


def visited(model: ChoiceModel, rows: sparse.csr_array) -> sparse.csr_array:
    """For each row of a model's flat counts, a row that marks the states with any."""
    found, n_states = rows.tocoo(), model.shape[-1]
    return sparse.csr_array(
        (found.data, (found.row, found.col % n_states)), (rows.shape[0], n_states)
    )


def narrowed(
    model: ChoiceModel, rows: sparse.csr_array
) -> tuple[Integer[np.ndarray, "N K"] | None, Float[np.ndarray, "N *T A K"]]:
    """Each row's states, padded with a terminal one, and its counts in those.

    The states are None, and stand for all, if the model cannot be narrowed.
    """
    if not model.solver.separable:
        what = f"The counts of {rows.shape[0]:,} subjects or trials"
        memory.require(
            24.0 * math.prod(rows.shape), what, "Use fewer, or a smaller world.", host=True
        )
        return None, rows.toarray().reshape(-1, *model.shape)
    seen = visited(model, rows)
    sizes = np.diff(seen.indptr)
    states = np.full((len(sizes), sizes.max()), np.argmax(np.asarray(model.solver.world.terminal)))
    states[np.arange(sizes.max()) < sizes[:, None]] = seen.indices
    columns = _columns(model, states)
    counts = rows[np.arange(len(sizes)).repeat(columns.shape[1]), columns.ravel()]
    return states, counts.reshape(len(sizes), model.shape[0], -1)


def _columns(model: ChoiceModel, states: np.ndarray) -> np.ndarray:
    """Where the counts in each row of states lie among the flat counts."""
    firsts = np.arange(model.shape[0])[:, None] * model.shape[1]
    return (firsts + states[:, None]).reshape(len(states), -1)


class Members(NamedTuple):
    """Objectives of one shape, with the row of each, and the columns that it keeps if not all."""

    rows: np.ndarray
    objectives: list[Objective]
    columns: np.ndarray | None


def members(spec: Specification, rows: sparse.csr_array) -> Iterator[Members]:
    """An objective for each row of counts, as many at a time as can be fitted together."""
    whole, (model,), first = spec.objective, spec.objective.models, 0
    sizes = np.diff(visited(model, rows).indptr)
    if (
        not model.solver.separable
        or whole.held_out is not None
        or sizes.mean() * _UNEVEN > model.shape[-1]
    ):
        for some in in_groups(whole, spec.settings, lambda at: rows[at].toarray(), len(sizes)):
            yield Members(first + np.arange(len(some)), some, None)
            first += len(some)
        return
    model = jax.device_get(model)
    for at in buckets(sizes):
        states, counts = narrowed(model, rows[at])
        assert states is not None
        objectives: list[Objective] = [
            whole._with(counts=n.ravel(), models=(model.in_states(own),))
            for own, n in zip(states, counts.astype(spec.settings.dtype), strict=True)
        ]
        yield Members(at, objectives, _columns(model, states))
