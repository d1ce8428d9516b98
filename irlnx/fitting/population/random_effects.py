"""The marginal likelihood of subjects who each have their own draw of some parameters."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer
from scipy import sparse

from irlnx import compiling, memory
from irlnx.fitting import subsets
from irlnx.fitting.inference.curvature import Curvature, gram
from irlnx.fitting.population.mixture import Marginal, chunk_size, in_chunks
from irlnx.fitting.population.model import Group
from irlnx.fitting.population.quadrature import Quadratic, Rule
from irlnx.fitting.population.specification import Population
from irlnx.pytree import AnyArray, cast


class Panel(NamedTuple):
    """Subjects with about as much data each. Their decisions are in G cells of equal covariates.

    Attributes:
        subject: Their positions among all subjects.
        average: The mean of their covariates.
        x: Each cell's covariates.
        states: For each group, each cell's states, or None if it has all.
        counts: For each group, each cell's counts.
    """

    subject: Integer[AnyArray, "*N"]
    average: Float[AnyArray, "*N X"]
    x: Float[AnyArray, "*N G X"]
    states: tuple[Integer[AnyArray, "*N G K"] | None, ...]
    counts: tuple[Float[AnyArray, "..."], ...]


class Posteriors(NamedTuple):
    """What is known of each subject's random effects L z, were they of each of a group's classes.

    Attributes:
        log_likelihood: Their marginal likelihood.
        first: The posterior mean of z.
        second: Its covariance.
    """

    log_likelihood: Float[AnyArray, "*N C"]
    first: Float[AnyArray, "*N C D"]
    second: Float[AnyArray, "*N C D D"]


class RandomEffects(Marginal):
    """Each subject is solved at their own points, which with the classes are a solve's batch.

    Attributes:
        panels: The subjects.
        rules: For each group, the points of the integral.
        quadratics: For each group, what places those for each subject and class.
    """

    panels: tuple[Panel, ...]
    rules: tuple[Rule, ...]
    quadratics: tuple[Quadratic, ...]

    @classmethod
    def of(cls, population: Population, draws: int) -> Self:
        """The objective in which every subject counts once, before its points are adapted."""
        groups, subjects = population.groups, len(population.shares.x)
        quadratics = (Quadratic.flat(subjects, len(x.classes), len(x.units)) for x in groups)
        counts = np.ones(subjects, population.settings.dtype)
        fields = population.space, counts, groups, population.shares, _panels(population)
        return cls(*fields, (), tuple(quadratics)).with_draws(draws)

    def with_draws(self, draws: int, seed: int = 0) -> Self:
        """The same objective, with about this many points for each subject and class."""
        found = self._with(rules=tuple(Rule.of(len(x.units), draws, seed) for x in self.groups))
        for panel in self.panels:
            size = 64 * found._work_of(panel)
            memory.require(size, f"One subject at {draws:,} draws", "Lower draws=.")
        return found

    def _integrands(self, params: Array, one: Panel) -> list[tuple[Array, Array]]:
        """For each group, one subject's points z [C, D, R] and the log of each term [C, R]."""
        found = []
        for group, rule, quadratics, states, counts in zip(
            self.groups, self.rules, self.quadratics, one.states, one.counts, strict=True
        ):
            own = jax.tree.map(lambda x: x[one.subject], quadratics)
            cholesky = group.cholesky(params)
            points, log_weights = own.placed(rule, group.means(params, one.average), cholesky)
            effects = jnp.matmul(cholesky, points, precision="highest")
            by_cell = jax.vmap(_in_cell, (None, None, None, 0, 0, 0))
            terms = by_cell(group, params, effects, one.x, states, counts).sum(0)
            found.append((points, log_weights + terms.reshape(log_weights.shape)))
        return found

    def _log_probability(self, params: Array, one: Panel) -> Float[Array, ""]:
        by_class = [jax.nn.logsumexp(terms, -1) for _, terms in self._integrands(params, one)]
        prior = self.shares._with(x=self.shares.x[one.subject][None]).log_priors(params)[0]
        return jax.nn.logsumexp(prior + self.in_order(by_class))

    def _over_subjects(self, function: Any, passes: int = 1) -> Any:
        """`function` of each subject, which costs this many `passes` through their solves."""
        found = []
        for panel in self.panels:
            size = min(chunk_size(x.model, self._work_of(panel), passes) for x in self.groups)
            found.append(in_chunks(function, panel, size))
        order = jnp.argsort(jnp.concatenate([panel.subject for panel in self.panels]))
        return jax.tree.map(lambda *x: jnp.concatenate(x)[order] if len(x) > 1 else x[0], *found)

    def log_probabilities(self, params: Float[Array, " P"]) -> Float[Array, " N"]:
        return _with_scores(self, params)

    def scores(self, params: Float[Array, " P"]) -> tuple[Array, Float[Array, "N P"]]:
        """Each subject's log-likelihood and its gradient, in one pass."""
        return self._over_subjects(
            lambda one: jax.value_and_grad(self._log_probability)(params, one)
        )

    def curvature(self, params: Float[Array, " P"], hessian: bool) -> Curvature:
        def of_subject(one: Panel) -> tuple[Array, Array | None]:
            def score(params: Array) -> Array:
                return jax.grad(self._log_probability)(params, one)

            if not hessian:
                return score(params), None
            directions = jnp.eye(len(params), dtype=params.dtype)
            return jax.vmap(lambda x: jax.jvp(score, (params,), (x,)), out_axes=(None, 0))(
                directions
            )

        scores, second = self._over_subjects(of_subject, len(params) if hessian else 1)
        second = -(self.counts[:, None, None] * second).sum(0) if hessian else None
        outer = gram(scores.T, self.counts)
        gradient = (scores.T * self.counts).sum(1)
        return Curvature(gradient, second, outer, outer, outer, jnp.diag(outer), scores.T)

    def posteriors(self, params: np.ndarray) -> list[Posteriors]:
        """For each group, in NumPy."""
        arguments = cast((self, params), self.counts.dtype)
        found = compiling.run(_posteriors, *arguments, work=self.work, repeated=True)
        return jax.tree.map(lambda x: np.asarray(x, np.float64), found)

    def adapted(self, params: np.ndarray, posteriors: list[Posteriors]) -> Self:
        """The objective with its points on these posteriors, which were found at `params`."""
        average = np.zeros((len(self.counts), self.panels[0].average.shape[1]))
        for panel in self.panels:
            average[panel.subject] = panel.average
        quadratics = (
            old.matching(group.means(params, average), group.cholesky(params), *found[1:])
            for group, old, found in zip(self.groups, self.quadratics, posteriors, strict=True)
        )
        return self._with(quadratics=tuple(quadratics))

    def _work_of(self, panel: Panel) -> float:
        """For one of its subjects."""
        return sum(
            len(group.classes)
            * len(rule.log_weights)
            * panel.x.shape[1]
            * (group.model.solver.work() if states is None else np.prod(counts.shape[2:]))
            for group, rule, states, counts in zip(
                self.groups, self.rules, panel.states, panel.counts, strict=True
            )
        )

    @property
    def work(self) -> float:
        return sum(len(panel.subject) * self._work_of(panel) for panel in self.panels)


def _in_cell(
    group: Group, params: Array, effects: Array, x: Array, states: Any, counts: Array
) -> Array:
    return group.model.in_states(states).log_likelihood(counts, group.own(params, x, effects))


@jax.custom_jvp
def _with_scores(objective: RandomEffects, params: Array) -> Array:
    """Reverse mode would solve each chunk twice, so the scores are found with the values."""
    return objective._over_subjects(lambda one: objective._log_probability(params, one))


@_with_scores.defjvp
def _with_scores_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    values, scores = primals[0].scores(primals[1])
    return values, (scores * tangents[1]).sum(1)


def _posteriors(objective: RandomEffects, params: Array) -> list[Posteriors]:
    def moments(points: Array, terms: Array) -> Posteriors:
        weights = jax.nn.softmax(terms)[:, None]
        first = (points * weights).sum(-1)
        centred = points - first[..., None]
        second = jnp.matmul(centred * weights, centred.mT, precision="highest")
        return Posteriors(jax.nn.logsumexp(terms, -1), first, second)

    return objective._over_subjects(
        lambda one: [moments(*x) for x in objective._integrands(params, one)]
    )


def _panels(population: Population) -> tuple[Panel, ...]:
    (x, pattern), specs = population.covariates, list(population.classes.values())
    keys, cell = np.unique(population.owner * len(x) + pattern, return_inverse=True)
    # A last, empty cell pads those who have fewer.
    sums = sparse.csr_array(
        (np.ones(len(cell)), (cell, np.arange(len(cell)))), (len(keys) + 1, len(cell))
    )
    models = [group.model for group in population.groups]
    rows = [sums @ specs[group.classes[0]].counts_by("episode") for group in population.groups]
    lengths = np.bincount(keys // len(x))
    firsts = np.cumsum(lengths) - lengths
    widths = np.diff(subsets.visited(models[0], rows[0]).indptr)[:-1]
    widths = np.maximum.reduceat(widths, firsts) if models[0].solver.separable else 1
    panels = []
    for at in subsets.buckets(lengths * widths):
        steps = np.arange(lengths[at].max())
        cells = np.where(steps < lengths[at, None], firsts[at, None] + steps, len(keys))
        pairs = [subsets.narrowed(m, n[cells.ravel()]) for m, n in zip(models, rows, strict=True)]
        pairs = jax.tree.map(lambda y, shape=cells.shape: y.reshape(*shape, *y.shape[1:]), pairs)
        own = x[np.append(keys % len(x), 0)[cells]]
        panels.append(Panel(at, population.average_covariates[at], own, *zip(*pairs, strict=True)))
    return tuple(panels)
