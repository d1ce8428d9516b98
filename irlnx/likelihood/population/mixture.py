"""The likelihood of subjects who differ by covariates and by class, with any effects as given."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from irlnx.likelihood.curvature import Curvature, Pieces, differentiate, gram
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.population.cells import Cells
from irlnx.likelihood.population.groups import Group, Shares
from irlnx.likelihood.terms import Hints, Term
from irlnx.pytree import AnyArray

if TYPE_CHECKING:
    from irlnx.likelihood.population.population import Population


class Marginal(Objective):
    """A population's likelihood, in which all of one subject's data count as one outcome.

    Each subject is of one latent class, and `groups` gathers the classes that have one form of
    model. `terms` has the term of each set of evidence in the first group, then in the second, and
    so on.
    """

    groups: tuple[Group, ...]
    shares: Shares

    def by_group(self, *by_term: Any) -> list[list[Any]]:
        """Split the likelihood's terms into a list for each group of latent classes.

        Each sequence in `by_term` has an item for each term. An element of a list is the tuple of a
        term and its items.
        """
        rows = list(zip(self.terms, *by_term, strict=True))
        count = len(self.terms) // len(self.groups)
        return [rows[first : first + count] for first in range(0, len(rows), count)]

    def in_order(self, by_group: list[Any]) -> Any:
        """Join an array [..., C] for each group of latent classes into one over all the classes.

        The last axis of the result has the classes in the order in which the caller named them.
        """
        order = np.argsort([i for group in self.groups for i in group.classes]).tolist()
        columns = [x[..., i] for x in by_group for i in range(x.shape[-1])]
        return jnp.stack([columns[i] for i in order], -1)

    @property
    def total_work(self) -> float:
        """About how many numbers an evaluation for all subjects updates."""
        raise NotImplementedError

    @functools.cached_property
    def hints(self) -> Hints:
        """What an optimiser should know of this objective. Batching and costly searches are off."""
        # An evaluation is a batch already, and is too costly for the searches among small jumps.
        return super().hints._replace(
            work=self.total_work,
            largest_batch=1,
            gains_from_batching=False,
            keeps_kinks=False,
            two_sided=False,
            has_jumps=False,
            rugged=False,
        )

    def easier(self) -> list[Self]:
        """Return no easier objectives, since the pooled fit that gives the start has used them."""
        return []  # The search starts from the pooled fit, which has been through those.


class Mixture(Marginal):
    """The likelihood of subjects who differ by covariates and latent class, with no integral.

    Any random effects are zero or given. Subjects with equal parameters share a solve. A pattern is
    a distinct row of covariates.

    Attributes:
        x: The covariates of each pattern.
        cells: For each term, the observations.
    """

    x: Float[AnyArray, "patterns X"]
    cells: tuple[Cells, ...]

    @classmethod
    def of(
        cls, population: Population, x: np.ndarray, pattern: np.ndarray, unit: np.ndarray
    ) -> Self:
        """Build a population's likelihood, in which each subject counts for their sampling weight.

        Args:
            population: The model and its data.
            x: The distinct rows of covariates.
            pattern: For each episode, the index of its row in `x`.
            unit: Each episode's row in the result of `by_class`. For the other methods, that must
                be its subject.
        """
        pairs = zip(population.terms, population.episode_counts, strict=True)
        cells = [Cells.of(term, counts, pattern, unit) for term, counts in pairs]
        return cls._of_cells(population, x, cells)

    @classmethod
    def _of_cells(
        cls, population: Population, x: np.ndarray, cells: list[Cells], **more: Any
    ) -> Self:
        """Build the likelihood from each term's `cells`, and any `more` fields of a subclass."""
        return cls(
            space=population.space,
            counts=population.weights.astype(population.settings.dtype),
            terms=population.terms,
            penalty=population.penalty,
            groups=population.groups,
            shares=population.shares,
            x=x,
            cells=tuple(cells),
            **more,
        )

    def _tables(self, params: Array, z: Array | None = None) -> list[Float[Array, "O C"]]:
        """Return, for each term, the log-probability of each outcome under each latent class.

        The rows cover the outcomes at every distinct row of covariates, as `Cells.tables` lays them
        out. `z` has standard normal random effects for each such row, or is None for zeros.
        """
        found = []
        for group, rows in zip(self.groups, self.by_group(self.cells), strict=True):
            effects = None
            if z is not None:
                root = group.cholesky(params)
                own_z = z[:, : len(group.units)]
                effects = jnp.einsum("cde,ge->gcd", root, own_z, precision="highest")[..., None]
            own = jax.vmap(group.own, (None, 0, 0))(params, self.x, effects)
            found += [cells.tables(term, own) for term, cells in rows]
        return found

    def _totals(self, tables: list[Array]) -> Float[Array, "units C"]:
        """Return each subject's log-likelihood under each latent class, over all the data sets.

        `tables` has each term's log-probabilities of its outcomes, as `_tables` gives them.
        """
        groups = self.by_group(self.cells, tables)
        return self.in_order([sum(cells.totals(x) for _, cells, x in rows) for rows in groups])

    def by_class(
        self, params: Float[Array, " P"], z: Float[Array, "patterns D"] | None = None
    ) -> Float[Array, "units C"]:
        """Return each subject's (or episode's) log-likelihood, were they of each latent class.

        `z` has standard normal values for each distinct row of covariates, which `Group.cholesky`
        turns into random effects. If it is None they are zero.
        """
        return self._totals(self._tables(params, z))

    def log_probabilities(
        self, params: Float[Array, " P"], z: Float[Array, "patterns D"] | None = None
    ) -> Float[Array, " N"]:
        """Return each subject's log-likelihood, with their latent class summed out.

        `z` gives any random effects, as for `by_class`.
        """
        return jax.nn.logsumexp(self.shares.log_priors(params) + self.by_class(params, z), 1)

    def curvature(self, params: Float[Array, " P"], hessian: bool) -> Curvature:
        """Return the subjects' scores, the information, and minus the Hessian if it is asked for.

        The Fisher information, from which identification is judged, is summed decision by decision
        as if the classes were known. The subjects' scores would not do: if a covariate singles one
        subject out, their score is zero.
        """

        def outputs(params: Array) -> tuple[Array, ...]:
            """Return what is differentiated: each subject's log-likelihood, and then its parts.

            The parts are its joint with each class, the log of the classes' prior chances, and each
            term's log-probabilities of its outcomes.
            """
            tables = self._tables(params)
            priors = self.shares.log_priors(params)
            joint = priors + self._totals(tables)
            return jax.nn.logsumexp(joint, 1), joint, priors, *tables

        (_, joint, priors, *tables), (scores, _, slopes, *moves), second = differentiate(
            outputs, self.counts, params, hessian
        )
        subjects = jnp.arange(len(joint))
        chances = jax.nn.softmax(joint)
        weights = self.counts[:, None] * chances
        design = gram(slopes, jnp.broadcast_to(self.counts[:, None], joint.shape))
        parts = [(gram(slopes, weights), design, jnp.diag(design))]
        pieces = [_flat(slopes, jnp.exp(priors), subjects)]
        for group, rows in zip(self.groups, self.by_group(self.cells, tables, moves), strict=True):
            classes = np.array(group.classes)
            for term, cells, table, own in rows:
                parts.append(self._information(group, term, cells, params, weights[:, classes]))
                at = cells.alternatives(term)
                visits = (cells.count[:, None] * chances[:, classes][cells.unit])[:, None]
                # An observation that has no alternatives brings the information of its own score.
                expected = visits * jnp.exp(table[at]) if at.shape[1] > 1 else visits
                pieces.append(_flat(own[:, at], expected, cells.unit))
        fisher, design, effect = jax.tree.map(lambda *x: sum(x), *parts)
        vectors, shares, owners = jax.tree.map(lambda *x: jnp.concatenate(x, -1), *pieces)
        gradient = jnp.sum(scores * self.counts, 1)
        outer = gram(scores, self.counts)
        curve = Curvature(gradient, second, outer, fisher, design, effect, scores)
        return curve._replace(pieces=Pieces(vectors, shares, owners, subjects))

    def _information(
        self, group: Group, term: Term, cells: Cells, params: Array, weights: Float[Array, "N C"]
    ) -> Any:
        """Return one term's Fisher information about the population's vector, given the classes.

        The result is the `fisher`, `design` and `effect` of `Curvature`. `cells` has the term's
        observations, and subject n counts `weights[n, c]` times in the `group`'s class c.
        """
        shape = cells.shape(term)
        seen = cells.count[:, None] * weights[cells.unit]
        counts = jax.ops.segment_sum(seen, cells.outcome, len(cells.pattern) * math.prod(shape))
        counts = jnp.moveaxis(counts.reshape(len(cells.pattern), *shape, -1), -1, 1)

        def in_cell(term: Term, counts: Array, x: Array) -> Any:
            """Return `fisher`, `design` and `effect` for the counts [C, ...] at covariates `x`."""
            own = group.own(params, x)
            slopes = jax.jacfwd(group.own)(params, x)
            curve = jax.vmap(lambda n, at: term.curvature(n, at, hessian=False))(counts, own)
            fisher, design = (
                jnp.einsum("cip,cij,cjq->pq", slopes, matrix, slopes, precision="highest")
                for matrix in (curve.fisher, curve.design)
            )
            return fisher, design, (curve.effect[..., None] * slopes**2).sum((0, 1))

        members = len(group.classes) * len(params)
        found = cells.map(in_cell, term, members, counts, self.x[cells.pattern])
        return tuple(x.sum(0) for x in found)

    @property
    def total_work(self) -> float:
        groups = zip(self.groups, self.by_group(self.cells), strict=True)
        return sum(len(g.classes) * cells.work(term) for g, rows in groups for term, cells in rows)

    def sized(self, members: int) -> Self:
        return super().sized(members * len(self.x) * max(len(x.classes) for x in self.groups))


def _flat(
    scores: Float[Array, "P M *more"], weights: Float[Array, "M *more"], subject: Any
) -> tuple[Array, Array, Array]:
    """Flatten scores and their weights to [P, K] and [K], and give each of the K its subject.

    `subject` has one for each of the M rows. The three arrays are the first fields of `Pieces`.
    """
    return scores.reshape(len(scores), -1), weights.ravel(), jnp.repeat(subject, weights[0].size)
