"""The marginal likelihood of subjects who differ by covariates and by class."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer
from scipy import sparse

from irlnx.likelihood.choices import ChoiceModel
from irlnx.likelihood.curvature import Curvature, Pieces, differentiate, gram
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.population.model import Group, Shares
from irlnx.likelihood.population.specification import Population
from irlnx.planning.running import sized
from irlnx.pytree import AnyArray, Node, static

_AT_ONCE = 2**17
"""About how many numbers the solves of one chunk update on a CPU, to stay in its cache."""


class Cells(Node):
    """Decisions, sorted into cells such that one solve gives the policy for all of a cell's.

    A cell is a pattern of parameters. In a world of one step it is a pattern and a state, if most
    patterns are seen in few states.

    Attributes:
        pattern: Each cell's.
        states: Each cell's state, or None if each has all.
        outcome: For each of the E distinct observations, its place in the cells' counts, laid flat.
        unit: Whose each is, in rising order.
        count: How often each was made.
        n_units: How many subjects or episodes there are.
    """

    pattern: Integer[AnyArray, " G"]
    states: Integer[AnyArray, "G 1"] | None
    outcome: Integer[AnyArray, " E"]
    unit: Integer[AnyArray, " E"]
    count: Float[AnyArray, " E"]
    n_units: int = static()

    @classmethod
    def of(
        cls, model: ChoiceModel, episodes: sparse.csr_array, pattern: np.ndarray, unit: np.ndarray
    ) -> Self:
        """From each episode's row of flat counts, its pattern, and its unit."""
        seen, size, n_states = episodes.tocoo(), episodes.shape[1], model.shape[-1]
        cell, outcome = pattern[seen.row].astype(np.int64), seen.col
        pairs, pair = np.unique(cell * n_states + outcome % n_states, return_inverse=True)
        patterns, states = np.arange(pattern.max() + 1), None
        if model.solver.separable and 4 * len(pairs) < len(patterns) * n_states:
            patterns, states = pairs // n_states, (pairs % n_states)[:, None]
            cell, outcome, size = pair, outcome // n_states, model.shape[0]
        shape = unit.max() + 1, len(patterns) * size
        found = sparse.csr_array(
            (seen.data, (unit[seen.row], cell * size + outcome)), shape
        ).tocoo()
        # Padded, so that data sets of about one size share compiled code.
        padding = 0, -found.nnz % 2 ** max(found.nnz.bit_length() - 2, 0)
        outcome, unit = (np.pad(x, padding, "edge") for x in (found.col, found.row))
        return cls(patterns, states, outcome, unit, np.pad(found.data, padding), int(shape[0]))

    def map(self, function: Any, model: ChoiceModel, members: int, *by_cell: Any) -> Any:
        """`function(model, *rows)` for each cell, of the model in that cell's states."""

        def one(row: Any) -> Any:
            return function(model.in_states(row[0]), *row[1:])

        work = model.solver.work() / (1 if self.states is None else model.shape[-1])
        return in_chunks(one, (self.states, *by_cell), chunk_size(model, work, members))

    def log_likelihoods(self, model: ChoiceModel, own: Float[Array, "patterns C P"]) -> Array:
        """[units, C], given the parameters of each pattern in each of C classes."""
        return self.totals(self.tables(model, own))

    def tables(self, model: ChoiceModel, own: Float[Array, "patterns C P"]) -> Float[Array, "O C"]:
        """The log-probability of each action in each cell's states, under each of C classes.

        `own` has the parameters of each pattern of covariates in each class. The result has a row
        for every cell, time, action and state, observed or not, and `outcome` indexes those rows.
        """
        tables = self.map(
            lambda x, params: x.predict(params)[0], model, own.shape[1], own[self.pattern]
        )
        return tables.reshape(-1, own.shape[1])

    def alternatives(self, model: ChoiceModel) -> Integer[Array, "E A"]:
        """For each observation, the outcomes that each action would have been."""
        actions, stride = model.shape[-2], model.shape[-1] if self.states is None else 1
        taken = self.outcome // stride % actions
        return self.outcome[:, None] + (jnp.arange(actions) - taken[:, None]) * stride

    def totals(self, tables: Float[Array, "O C"]) -> Float[Array, "units C"]:
        """Each unit's sum over its observations."""
        counted = self.count[:, None] * tables[self.outcome]
        return jax.ops.segment_sum(counted, self.unit, self.n_units, indices_are_sorted=True)

    def work(self, model: ChoiceModel) -> float:
        """About how many numbers one class updates."""
        each = model.solver.work() if self.states is None else model.shape[0]
        return len(self.pattern) * each + len(self.count)


def chunk_size(model: ChoiceModel, work: float, members: int) -> int:
    """How many solves of this much `work` for each of their `members` to take at once."""
    most = model.largest_batch * model.solver.work() / work
    most = min(most, _AT_ONCE / work) if jax.default_backend() == "cpu" else most
    return max(int(most / members), 1)


def in_chunks(function: Any, rows: Any, size: int) -> Any:
    """`function` of each row, `size` at a time. A gradient holds one chunk's terms at most."""
    count = len(jax.tree.leaves(rows)[0])
    if size >= count:
        return jax.vmap(function)(rows)
    # The last chunk is filled up, or it would be compiled by itself.
    chunks = -(-count // size)
    size = -(-count // chunks)
    at = np.minimum(np.arange(chunks * size), count - 1).reshape(chunks, size)
    chunk = jax.checkpoint(lambda at: jax.vmap(function)(jax.tree.map(lambda x: x[at], rows)))
    return jax.tree.map(lambda x: x.reshape(at.size, *x.shape[2:])[:count], lax.map(chunk, at))


class Marginal(Objective):
    """An objective whose outcomes are subjects, each of one of the `groups`' classes."""

    groups: tuple[Group, ...]
    shares: Shares

    def in_order(self, by_group: list[Any]) -> Any:
        """Arrays [..., C] for each group as one, in the order of the classes."""
        order = np.argsort([i for group in self.groups for i in group.classes]).tolist()
        columns = [x[..., i] for x in by_group for i in range(x.shape[-1])]
        return jnp.stack([columns[i] for i in order], -1)

    def _with_solvers(self, change: Any) -> Self:
        models = (x.model._with(solver=change(x.model.solver)) for x in self.groups)
        return self._with(
            groups=tuple(x._with(model=m) for x, m in zip(self.groups, models, strict=True))
        )

    @property
    def smooth(self) -> bool:
        return all(x.model.solver.smooth(x.model.agent) for x in self.groups)

    def smoothed(self, temperature: Float[Array, ""]) -> Self:
        return self._with_solvers(lambda solver: solver.smoothed(temperature))

    @property
    def exact_at_zero(self) -> bool:
        return all(x.model.solver.exact_at_zero for x in self.groups)

    @property
    def gains_from_batching(self) -> bool:
        return False  # One evaluation is a batch already.

    @property
    def largest_batch(self) -> int:
        return 1


class Mixture(Marginal):
    """Subjects with no random effects. Those with equal covariates share one solve.

    Attributes:
        x: The distinct rows of covariates.
        cells: For each group, the decisions.
    """

    x: Float[AnyArray, "patterns X"]
    cells: tuple[Cells, ...]

    @classmethod
    def of(cls, population: Population) -> Self:
        """The objective in which each subject has their weight."""
        x, pattern = population.covariates
        cells = (
            Cells.of(group.model, population.episodes(group), pattern, population.owner)
            for group in population.groups
        )
        counts = population.weights.astype(population.settings.dtype)
        return cls(population.space, counts, population.groups, population.shares, x, tuple(cells))

    def _own(self, group: Group, params: Array) -> Float[Array, "patterns C P"]:
        return jax.vmap(group.own, (None, 0))(params, self.x)

    def by_class(self, params: Float[Array, " P"]) -> Float[Array, "N C"]:
        """Each subject's log-likelihood, were they of each class."""
        pairs = zip(self.groups, self.cells, strict=True)
        return self.in_order([x.log_likelihoods(g.model, self._own(g, params)) for g, x in pairs])

    def log_probabilities(self, params: Float[Array, " P"]) -> Float[Array, " N"]:
        return jax.nn.logsumexp(self.shares.log_priors(params) + self.by_class(params), 1)

    def curvature(self, params: Float[Array, " P"], hessian: bool) -> Curvature:
        """What can be identified is judged decision by decision, as if the classes were known.

        The subjects' scores would not do: if a covariate singles one out, theirs is zero.
        """
        pairs = list(zip(self.groups, self.cells, strict=True))

        def outputs(params: Array) -> tuple[Array, ...]:
            tables = [x.tables(g.model, self._own(g, params)) for g, x in pairs]
            priors = self.shares.log_priors(params)
            joint = priors + self.in_order(list(map(Cells.totals, self.cells, tables)))
            return jax.nn.logsumexp(joint, 1), joint, priors, *tables

        (_, joint, priors, *tables), (scores, _, slopes, *moves), second = differentiate(
            outputs, self.counts, params, hessian
        )
        weights = self.counts[:, None] * jax.nn.softmax(joint)
        design = gram(slopes, jnp.broadcast_to(self.counts[:, None], joint.shape))
        parts = [(gram(slopes, weights), design, jnp.diag(design))]
        subjects, chances = jnp.arange(len(joint)), jax.nn.softmax(joint)
        pieces = [_flat(slopes, jnp.exp(priors), subjects)]
        for (group, cells), table, own in zip(pairs, tables, moves, strict=True):
            classes, at = np.array(group.classes), cells.alternatives(group.model)
            parts.append(self._information(group, cells, params, weights[:, classes]))
            visits = cells.count[:, None] * chances[:, classes][cells.unit]
            pieces.append(_flat(own[:, at], visits[:, None] * jnp.exp(table[at]), cells.unit))
        fisher, design, effect = jax.tree.map(lambda *x: sum(x), *parts)
        vectors, shares, owners = jax.tree.map(lambda *x: jnp.concatenate(x, -1), *pieces)
        gradient, outer = jnp.sum(scores * self.counts, 1), gram(scores, self.counts)
        curve = Curvature(gradient, second, outer, fisher, design, effect, scores)
        return curve._replace(pieces=Pieces(vectors, shares, owners, subjects))

    def _information(self, group: Group, cells: Cells, params: Array, weights: Array) -> Any:
        """`fisher`, `design` and `effect`, with each subject counted in each class by `weights`."""
        shape = group.model.shape if cells.states is None else (group.model.shape[0], 1)
        terms = cells.count[:, None] * weights[cells.unit]
        counts = jax.ops.segment_sum(terms, cells.outcome, len(cells.pattern) * math.prod(shape))
        counts = jnp.moveaxis(counts.reshape(len(cells.pattern), *shape, -1), -1, 1)

        def in_cell(model: ChoiceModel, counts: Array, x: Array) -> Any:
            own, slopes = group.own(params, x), jax.jacfwd(group.own)(params, x)
            curve = jax.vmap(lambda n, at: model.curvature(n, at, hessian=False))(counts, own)
            fisher, design = (
                jnp.einsum("cip,cij,cjq->pq", slopes, matrix, slopes, precision="highest")
                for matrix in (curve.fisher, curve.design)
            )
            return fisher, design, (curve.effect[..., None] * slopes**2).sum((0, 1))

        members = len(group.classes) * len(params)
        found = cells.map(in_cell, group.model, members, counts, self.x[cells.pattern])
        return tuple(x.sum(0) for x in found)

    @property
    def work(self) -> float:
        pairs = zip(self.groups, self.cells, strict=True)
        return sum(len(group.classes) * cells.work(group.model) for group, cells in pairs)

    def sized(self, members: int) -> Self:
        solves = members * len(self.x) * max(len(x.classes) for x in self.groups)
        return self._with_solvers(lambda solver: sized(solver, solves))


def _flat(
    scores: Float[Array, "P M *more"], weights: Float[Array, "M *more"], subject: Any
) -> tuple[Array, Array, Array]:
    """The first fields of `Pieces`, from arrays that have several for each of M rows."""
    return scores.reshape(len(scores), -1), weights.ravel(), jnp.repeat(subject, weights[0].size)
