"""The independent units of a study, which are its subjects or else its episodes."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from irlnx.data.grouping import Grouped
from irlnx.likelihood.objective import outcome_slices
from irlnx.likelihood.terms import Term
from irlnx.tables.episodes import EpisodeLabels
from irlnx.tables.labels import spelling


class Clusters(NamedTuple):
    """The counts of observed outcomes, split among G independent subjects or episodes.

    Attributes:
        counts: A row for each cluster, with its sampling weight multiplied in.
        weights: The mean sampling weight in each.
        loose: The counts that belong to no cluster, if there are any. Each is independent.
    """

    counts: sparse.csr_array
    weights: Float[np.ndarray, " G"]
    loose: Float[np.ndarray, " N"] | None = None

    @property
    def size(self) -> int:
        """G, the number of clusters."""
        return self.counts.shape[0]


def needs_clusters(covariance: str | None, evidence: Sequence[Grouped]) -> bool:
    """Tell whether the argument `covariance` calls for errors clustered by subject or episode.

    `"cluster"` does. `"auto"` does if there are several subjects, or sampling weights.
    """
    if covariance != "auto":
        return covariance == "cluster"
    return _several_subjects(evidence) or is_weighted(evidence)


def is_weighted(evidence: Sequence[Grouped]) -> bool:
    """Tell whether some observations have a larger sampling weight than others."""
    return any(x._weighted for x in evidence) or not np.allclose(relative_weights(evidence), 1)


def relative_weights(evidence: Sequence[Grouped]) -> np.ndarray:
    """Return the mean sampling weight of each set of evidence, over the mean of all that have any.

    Weights that were given for several sets are taken to be on one scale. A set with none gets 1.
    """
    means = np.ones(len(evidence))
    sizes = np.zeros(len(evidence))
    for i, one in enumerate(evidence):
        if one.n_episodes is not None and (weights := one._labels().weights) is not None:
            means[i] = weights[one._episode_of].mean()
            sizes[i] = one.n_decisions
    if np.count_nonzero(sizes) < 2:
        return np.ones(len(evidence))
    return np.where(sizes > 0, means / np.average(means, weights=sizes), 1)


def all_episodes(evidence: Sequence[Grouped]) -> EpisodeLabels:
    """Return the labels of the episodes of every set in turn. Two sets may use the same labels."""
    first, *others = parts = [one._labels() for one in evidence]
    if not others:
        return first
    names = first.names.append([part.names for part in others])
    return dataclasses.replace(EpisodeLabels.joined(parts), names=names)


def _several_subjects(evidence: Sequence[Grouped]) -> bool:
    """Tell whether the sets of evidence name at least two subjects between them."""
    named = [x.subjects for x in evidence if x.subjects is not None]
    return len({spelling(name) for subjects in named for name in subjects[:2]}) > 1


class Units(NamedTuple):
    """Several data sets with their likelihood terms, to be counted by subject or by episode.

    A subject's label means one subject in all the sets.
    """

    evidence: Sequence[Grouped]
    terms: Sequence[Term]

    def groups(self, by: str | None = None) -> list[np.ndarray]:
        """Return an array for each data set, with the number of each episode's subject or episode.

        `by` is `"subject"` or `"episode"`, and the numbers run from 0 across all the sets. By
        default they are of subjects if there are several, and of the episodes of any set that names
        none. A set that is known only by its counts has no episodes, and gets an empty array.
        """
        by_subject = by == "subject" or (by is None and _several_subjects(self.evidence))
        found = []
        numbers = dict[str, int]()
        count = 0
        for one in self.evidence:
            if one.n_episodes is None:
                found.append(np.zeros(0, int))
                continue
            one._groups(by)  # It raises if the subjects that are asked for are not named.
            if not by_subject or one.subjects is None:
                found.append(count + one._groups("episode"))
            elif len(self.evidence) == 1:
                found.append(one._groups("subject"))
            else:
                names = [spelling(name) for name in one.subjects]
                new = [name for name in names if name not in numbers]
                numbers.update(zip(new, range(count, count + len(new)), strict=True))
                found.append(np.array([numbers[name] for name in names])[one._groups("subject")])
            count = max(count, int(found[-1].max()) + 1)
        return found

    def counts(self, by: str | None = None, weighted: bool = True) -> sparse.csr_array:
        """Return a sparse matrix of how often each subject or episode showed each outcome.

        `by` chooses the rows, as for `groups`. The columns are all the terms' outcomes, end to end.
        Sampling weights are multiplied in if `weighted`. It raises InputError if some set is known
        only by its counts.
        """
        for one in self.evidence:
            one._labels()
        return self._counts(by, weighted)

    def clusters(self) -> Clusters:
        """Return the counts of each subject, or failing that each episode, for clustered errors.

        A data set that is known only by its counts belongs to no cluster, and goes in `loose`.
        """
        if all(x.n_episodes is None for x in self.evidence):
            self.evidence[0]._labels()  # It raises, since there are then no units at all.
        counts = self._counts(None, weighted=True)
        loose = None
        weights = np.ones(counts.shape[0])
        if is_weighted(self.evidence):
            weights = counts.sum(1) / self._counts(None, weighted=False).sum(1)
        if any(x.n_episodes is None for x in self.evidence):
            pairs = zip(self.evidence, self.terms, strict=True)
            loose = np.concatenate([term.counts(x) * (x.n_episodes is None) for x, term in pairs])
        return Clusters(counts, weights, loose)

    def _counts(self, by: str | None, weighted: bool) -> sparse.csr_array:
        """Return a sparse matrix of how often each subject or episode showed each outcome.

        It is as for `counts`, but a data set that has no episodes is skipped and raises no error.
        """
        rows = []
        columns = []
        weights = []
        places = outcome_slices(self.terms)
        scales = relative_weights(self.evidence)
        for i, (one, groups) in enumerate(zip(self.evidence, self.groups(by), strict=True)):
            if one.n_episodes is not None:
                rows.append(groups[one._episode_of])
                columns.append(places[i].start + self.terms[i].indices(one))
                weights.append(scales[i] * one._weights() if weighted else one._shares)
        row, column = np.concatenate(rows), np.concatenate(columns)
        shape = (int(row.max()) + 1, places[-1].stop)
        return sparse.csr_array((np.concatenate(weights), (row, column)), shape)
