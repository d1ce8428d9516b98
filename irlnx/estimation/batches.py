"""Separate fits to many subjects or data sets, run in as few batches as their sizes allow.

A member is one of those subjects or data sets.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.data import Demonstrations
from irlnx.estimation.diagnosis import Estimate
from irlnx.estimation.maximum import estimate_pooled, in_groups
from irlnx.estimation.optimise.early_stopping import holding_out
from irlnx.likelihood import subsets
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.specification import Specification
from irlnx.likelihood.units import Clusters, Units, needs_clusters
from irlnx.progress import Report

Apart = Sequence[Demonstrations] | None
"""The members' decisions if they were given one by one, or None if the members are subjects."""


class Members(NamedTuple):
    """A batch of subjects or data sets that are each fitted alone, by objectives of one shape.

    Attributes:
        positions: Their indices among all the members.
        objectives: The objective of each.
        outcomes: For each, the indices of its objective's outcomes among those of the whole data's
            objective, or None if every objective has them all.
    """

    positions: np.ndarray
    objectives: list[Objective]
    outcomes: np.ndarray | None


def estimate_each(spec: Specification, apart: Apart, report: Report) -> list[Estimate]:
    """Fit `spec`'s model separately to each subject or data set, and return the estimates in order.

    `apart` lists the data sets. If it is None, each subject in `spec`'s own data is fitted.
    """
    found: dict[int, Estimate] = {}
    clusters, settings = _clusters(spec, apart), spec.settings
    if settings.held_out:
        episodes, owner = spec.units.counts("episode"), spec.evidence[0]._groups("subject")
    for at, objectives, outcomes in members(spec, apart):
        if settings.held_out:
            pairs = zip(objectives, at, strict=True)
            objectives = [holding_out(x, episodes[owner == i], settings) for x, i in pairs]
        own = [clusters.get(i) for i in at.tolist()]
        for j, one in enumerate(own):
            if one is not None and outcomes is not None:
                # An outcome that only fills a member up repeats another, and has a count of zero.
                real = objectives[j].counts > 0
                own[j] = one._replace(counts=sparse.csr_array(one.counts[:, outcomes[j]] * real))
        found.update(zip(at.tolist(), estimate_pooled(spec, report, objectives, own), strict=True))
    return [found[i] for i in range(len(found))]


def members(spec: Specification, apart: Apart) -> Iterator[Members]:
    """Yield an objective for each subject or data set, in batches that can be fitted together.

    `apart` lists the data sets, or is None for the subjects in `spec`'s own data. In a world of one
    step, where each sees only a few of the states, an objective is cut down to those states.
    """
    whole, (term,), rows = spec.objective, spec.terms, _counts(spec, apart)
    sizes, first = subsets.widths(term, rows), 0
    sees_most = sizes.mean() * subsets.UNEVEN > term.shape[-1]
    if not term.separable or spec.settings.held_out or sees_most:
        for some in in_groups(whole, spec.settings, lambda at: rows[at].toarray(), len(sizes)):
            yield Members(first + np.arange(len(some)), some, None)
            first += len(some)
        return
    term = jax.device_get(spec.terms_by_subject[0])
    for at in subsets.buckets(sizes):
        columns, counts = subsets.narrowed(term, rows[at])
        assert columns is not None
        objectives: list[Any] = [
            whole._with(counts=n.ravel(), terms=(term.in_columns(own),))
            for own, n in zip(columns, counts.astype(spec.settings.dtype), strict=True)
        ]
        yield Members(at, objectives, subsets.outcomes_in(term, columns).reshape(len(at), -1))


def _counts(spec: Specification, apart: Apart) -> sparse.csr_array:
    """Return a sparse matrix of outcome counts, with a row for each subject or data set.

    `apart` lists the data sets, or is None for the subjects in `spec`'s own data. Sampling weights
    are multiplied in, and scaled so that each row sums to its number of decisions.
    """
    (whole,) = spec.evidence
    if apart is not None and whole.subjects is None:
        return sparse.vstack(
            [sparse.csr_array(spec.terms[0].counts(x)[None]) for x in apart], "csr"
        )
    rows = spec.units.counts("subject")
    if not whole._weighted:
        return rows
    sizes = spec.units.counts("subject", weighted=False).sum(1)
    return sparse.diags_array(sizes / rows.sum(1), format="csr") @ rows


def _clusters(spec: Specification, apart: Apart) -> dict[int, Clusters]:
    """Map the index of each subject or data set that needs clustered errors to its clusters.

    `apart` lists the data sets, or is None for the subjects in `spec`'s own data. A subject's
    clusters are their episodes. A data set's are its subjects if it has several, or else its
    episodes.
    """
    (whole,), kind = spec.evidence, spec.settings.covariance
    wanted = [i for i, one in enumerate(apart or ()) if needs_clusters(kind, [one])]
    if apart is not None and whole.subjects is None:
        return {i: Units([apart[i]], spec.terms).clusters() for i in wanted}
    owner = whole._groups("subject")
    if apart is None and kind == "auto" and whole._weighted:
        distinct = pd.Series(whole._labels().weights).groupby(owner).nunique()
        wanted = np.flatnonzero(distinct > 1).tolist()
    elif apart is None and kind == "cluster":
        wanted = list(range(owner.max() + 1))
    if not wanted:
        return {}
    weighted, plain = (spec.units.counts("episode", weighted=x) for x in (True, False))
    episodes, found = pd.Series(owner).groupby(owner).indices, {}
    for i in wanted:
        at = episodes[i]
        unit = np.arange(len(at)) if apart is None else apart[i]._groups(None)
        sums = sparse.csr_array((np.ones(len(at)), (unit, np.arange(len(at)))))
        counts, sizes = sums @ weighted[at], sums @ plain[at].sum(1)
        counts *= sizes.sum() / counts.sum()
        found[i] = Clusters(counts, counts.sum(1) / sizes)
    return found
