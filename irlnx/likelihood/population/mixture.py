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
    """An objective whose outcomes are subjects, each of one of the `groups`' classes.

    Its `terms` are those of each set of evidence in the first group, then in the second, and so on.
    """

    groups: tuple[Group, ...]
    shares: Shares

    def by_group(self, *by_term: Any) -> list[list[Any]]:
        """For each group, list its terms, each in a tuple with its item of every `by_term`."""
        rows, count = (
            list(zip(self.terms, *by_term, strict=True)),
            len(self.terms) // len(self.groups),
        )
        return [rows[first : first + count] for first in range(0, len(rows), count)]

    def in_order(self, by_group: list[Any]) -> Any:
        """Join an array [..., C] for each group into one, with the classes in their own order."""
        order = np.argsort([i for group in self.groups for i in group.classes]).tolist()
        columns = [x[..., i] for x in by_group for i in range(x.shape[-1])]
        return jnp.stack([columns[i] for i in order], -1)

    @property
    def total_work(self) -> float:
        """About how many numbers an evaluation for all subjects updates."""
        raise NotImplementedError

    @functools.cached_property
    def hints(self) -> Hints:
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
        return []  # The search starts from the pooled fit, which has been through those.


class Mixture(Marginal):
    """Subjects whose random effects are zero or given. Those with equal parameters share a solve.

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
        """Return the objective in which each subject has their sampling weight.

        Args:
            population: The population.
            x: The covariates of each pattern.
            pattern: Each episode's pattern.
            unit: Each episode's row in the result of `by_class`. For the other methods, that must
                be its subject.
        """
        pairs = zip(population.terms, population.episode_counts, strict=True)
        return cls(
            space=population.space,
            counts=population.weights.astype(population.settings.dtype),
            terms=population.terms,
            penalty=population.penalty,
            groups=population.groups,
            shares=population.shares,
            x=x,
            cells=tuple(Cells.of(term, counts, pattern, unit) for term, counts in pairs),
        )

    def _tables(self, params: Array, z: Array | None = None) -> list[Float[Array, "O C"]]:
        """Return `Cells.tables` for each term. `z` is as for `by_class`."""
        found = []
        for group, rows in zip(self.groups, self.by_group(self.cells), strict=True):
            effects = None
            if z is not None:
                root, own_z = group.cholesky(params), z[:, : len(group.units)]
                effects = jnp.einsum("cde,ge->gcd", root, own_z, precision="highest")[..., None]
            own = jax.vmap(group.own, (None, 0, 0))(params, self.x, effects)
            found += [cells.tables(term, own) for term, cells in rows]
        return found

    def _totals(self, tables: list[Array]) -> Float[Array, "units C"]:
        """Sum the `tables` of all terms over each unit's observations, for each class."""
        groups = self.by_group(self.cells, tables)
        return self.in_order([sum(cells.totals(x) for _, cells, x in rows) for rows in groups])

    def by_class(
        self, params: Float[Array, " P"], z: Float[Array, "patterns D"] | None = None
    ) -> Float[Array, "units C"]:
        """Return each unit's log-likelihood, were they of each class.

        A pattern's random effects are `Group.cholesky` times its row of `z`, or zero if it is None.
        """
        return self._totals(self._tables(params, z))

    def log_probabilities(
        self, params: Float[Array, " P"], z: Float[Array, "patterns D"] | None = None
    ) -> Float[Array, " N"]:
        """Return each subject's log-likelihood, with the class summed out. See `by_class`."""
        return jax.nn.logsumexp(self.shares.log_priors(params) + self.by_class(params, z), 1)

    def curvature(self, params: Float[Array, " P"], hessian: bool) -> Curvature:
        """Return the curvature. What can be identified is judged as if the classes were known.

        That is done decision by decision. The subjects' scores would not do: if a covariate singles
        one subject out, their score is zero.
        """

        def outputs(params: Array) -> tuple[Array, ...]:
            tables, priors = self._tables(params), self.shares.log_priors(params)
            joint = priors + self._totals(tables)
            return jax.nn.logsumexp(joint, 1), joint, priors, *tables

        (_, joint, priors, *tables), (scores, _, slopes, *moves), second = differentiate(
            outputs, self.counts, params, hessian
        )
        subjects, chances = jnp.arange(len(joint)), jax.nn.softmax(joint)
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
        gradient, outer = jnp.sum(scores * self.counts, 1), gram(scores, self.counts)
        curve = Curvature(gradient, second, outer, fisher, design, effect, scores)
        return curve._replace(pieces=Pieces(vectors, shares, owners, subjects))

    def _information(
        self, group: Group, term: Term, cells: Cells, params: Array, weights: Float[Array, "N C"]
    ) -> Any:
        """Return one term's `fisher`, `design` and `effect`, as `Curvature` has them.

        Each subject is counted in each of the group's classes by `weights`.
        """
        shape = cells.shape(term)
        seen = cells.count[:, None] * weights[cells.unit]
        counts = jax.ops.segment_sum(seen, cells.outcome, len(cells.pattern) * math.prod(shape))
        counts = jnp.moveaxis(counts.reshape(len(cells.pattern), *shape, -1), -1, 1)

        def in_cell(term: Term, counts: Array, x: Array) -> Any:
            own, slopes = group.own(params, x), jax.jacfwd(group.own)(params, x)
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
    """Return the first three fields of `Pieces`, from arrays with several for each of M rows."""
    return scores.reshape(len(scores), -1), weights.ravel(), jnp.repeat(subject, weights[0].size)
