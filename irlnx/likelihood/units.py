"""The independent units of a study, which are its subjects or else its episodes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from irlnx.data import Demonstrations
from irlnx.estimation.clusters import Clusters
from irlnx.likelihood.choices import ChoiceModel
from irlnx.tables.labels import spelling


def needs_clusters(covariance: str | None, demos: Sequence[Demonstrations]) -> bool:
    """Whether errors come from the variation between units.

    By default they do if there are several subjects, since people differ, or sampling weights.
    """
    if covariance != "auto":
        return covariance == "cluster"
    return _several_subjects(demos) or is_weighted(demos)


def is_weighted(demos: Sequence[Demonstrations]) -> bool:
    """Whether some decisions have a larger sampling weight than others."""
    return any(x._weighted for x in demos) or not np.allclose(relative_weights(demos), 1)


def relative_weights(demos: Sequence[Demonstrations]) -> np.ndarray:
    """What the average decision of each set counts for. Their weights have one scale, if given."""
    means, sizes = np.ones(len(demos)), np.zeros(len(demos))
    for i, one in enumerate(demos):
        if one.n_episodes is not None and (weights := one._episodes()[1].weights) is not None:
            means[i], sizes[i] = weights[one._episodes()[0].episode].mean(), one.n_decisions
    if np.count_nonzero(sizes) < 2:
        return np.ones(len(demos))
    return np.where(sizes > 0, means / np.average(means, weights=sizes), 1)


def _several_subjects(demos: Sequence[Demonstrations]) -> bool:
    named = [x.subjects for x in demos if x.subjects is not None]
    return len({spelling(name) for subjects in named for name in subjects[:2]}) > 1


class Units(NamedTuple):
    """The decisions of each condition, and the model in whose counts they are.

    A subject's label means one subject in all conditions.
    """

    demos: Sequence[Demonstrations]
    models: Sequence[ChoiceModel]

    def counts(self, by: str | None = None, weighted: bool = True) -> sparse.csr_array:
        """The objective's counts for each `"subject"` or `"episode"`, a row to each.

        By default they are by subject, wherever those are named, if there are several.
        """
        for demos in self.demos:
            demos._episodes()  # It raises if the decisions are known only by their counts.
        return self._counts(by, weighted)

    def clusters(self) -> Clusters:
        """The default units. Decisions that are known only by their counts belong to none."""
        if all(x.n_episodes is None for x in self.demos):
            self.demos[0]._episodes()  # It raises, since there are then no units at all.
        counts, loose = self._counts(None, weighted=True), None
        weights = np.ones(counts.shape[0])
        if is_weighted(self.demos):
            weights = counts.sum(1) / self._counts(None, weighted=False).sum(1)
        if any(x.n_episodes is None for x in self.demos):
            pairs = zip(self.demos, self.models, strict=True)
            parts = (m.flat(m.solver.counts(x)) * (x.n_episodes is None) for x, m in pairs)
            loose = np.concatenate(list(parts))
        return Clusters(counts, weights, loose)

    def _counts(self, by: str | None, weighted: bool) -> sparse.csr_array:
        by_subject = by == "subject" or (by is None and _several_subjects(self.demos))
        rows, cells, weights, n_cells = [], [], [], 0
        places, n_rows = dict[str, int](), 0
        scales = relative_weights(self.demos)
        for demos, model, scale in zip(self.demos, self.models, scales, strict=True):
            if demos.n_episodes is not None:
                demos._groups(by)  # It raises if the subjects that are asked for are not named.
                if by_subject and demos.subjects is not None and len(self.demos) == 1:
                    groups = demos._groups("subject")
                elif by_subject and demos.subjects is not None:
                    names = [spelling(name) for name in demos.subjects]
                    new = [name for name in names if name not in places]
                    places |= dict(zip(new, range(n_rows, n_rows + len(new)), strict=True))
                    groups = np.array([places[name] for name in names])[demos._groups("subject")]
                else:
                    groups = n_rows + demos._groups("episode")
                rows.append(groups[demos._episodes()[0].episode])
                cells.append(n_cells + model.flat_indices(demos))
                weights.append(scale * demos._weights() if weighted else np.ones(len(rows[-1])))
                n_rows = max(n_rows, int(groups.max()) + 1)
            n_cells += math.prod(model.shape)
        at = np.concatenate(rows), np.concatenate(cells)
        return sparse.csr_array((np.concatenate(weights), at), (n_rows, n_cells))
