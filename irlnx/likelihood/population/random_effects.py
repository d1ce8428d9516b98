"""The marginal likelihood of subjects who each have their own draw of some parameters."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Integer
from scipy import sparse

from irlnx import memory
from irlnx.likelihood import subsets
from irlnx.likelihood.population.mixture import Marginal, chunk_size, in_chunks
from irlnx.likelihood.population.model import Group
from irlnx.likelihood.population.quadrature import Quadratic, Rule
from irlnx.likelihood.population.specification import Population
from irlnx.pytree import AnyArray

_NARROW = 0.1
"""A spread, in its own units, below which points must move with it."""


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


class Evaluation(NamedTuple):
    """Each subject's log-likelihood, its gradient, and their posteriors in each group."""

    values: Float[AnyArray, " N"]
    scores: Float[AnyArray, "N P"]
    posteriors: list[Posteriors]


class Pins(NamedTuple):
    """Which of a group's random effects have points that stay put as the parameters change.

    Points that move with the parameters cross any cliff in a subject's likelihood, which puts
    ripples in the integral and noise in its derivatives. Points that stay are only weighted anew.
    But those cannot follow a spread to zero, nor far from where they were placed.

    Attributes:
        params: Where they were placed.
        effects: Which effects' points stay.
        correlations: For each class, whether they stay as its correlations change too.
    """

    params: Float[AnyArray, " P"]
    effects: Bool[AnyArray, "C D"]
    correlations: Bool[AnyArray, " C"]

    @classmethod
    def none(cls, group: Group, params: np.ndarray) -> "Pins":
        """Those under which all points move."""
        shape = len(group.classes), len(group.units)
        return cls(params, np.zeros(shape, bool), np.zeros(shape[0], bool))

    @classmethod
    def at(cls, group: Group, params: np.ndarray) -> "Pins":
        """Those of every effect whose law is far enough from having no width."""
        effects = abs(params[group.places.spreads]) > _NARROW
        room = np.diagonal(group.correlation_root(params), 0, 1, 2) > _NARROW
        return cls(params, effects, np.all(effects & room, 1))

    def placed(
        self, group: Group, quadratic: Quadratic, rule: Rule, params: Array, average: Array
    ) -> tuple[Float[Array, "C D R"], Float[Array, "C R"]]:
        """One subject's points z, under which their effects are L z, and the log of each weight."""
        mean, spread = group.means(params, average), group.spreads(params)
        old_mean = jnp.where(self.effects, group.means(self.params, average), mean)
        old_spread = jnp.where(self.effects, group.spreads(self.params), spread)
        root = group.correlation_root(params)
        old_root = jnp.where(
            self.correlations[:, None, None], group.correlation_root(self.params), root
        )
        old, log_weights = quadratic.placed(rule, old_mean, old_spread[..., None] * old_root)

        # The same values of the effects, as the present law would have drawn them.
        unit = jnp.where(self.effects, spread, 1)
        shift, ratio = (old_mean - mean) / unit, jnp.where(self.effects, old_spread / unit, 1)
        if group.places.correlations.size:
            inverse = jnp.linalg.inv(root)
            turn = jnp.matmul(inverse, ratio[..., None] * old_root, precision="highest")
            points = jnp.matmul(turn, old, precision="highest")
            points += jnp.matmul(inverse, shift[..., None], precision="highest")
            ratio = jnp.diagonal(turn, 0, 1, 2)
        else:
            points = shift[..., None] + ratio[..., None] * old
        volume = jnp.log(abs(ratio)).sum(-1, keepdims=True)
        return points, log_weights + volume + (old**2 - points**2).sum(-2) / 2


class RandomEffects(Marginal):
    """Each subject is solved at their own points, which with the classes are a solve's batch.

    Attributes:
        panels: The subjects.
        rules: For each group, the points of the integral.
        quadratics: For each group, what places those for each subject and class.
        pins: For each group, which of them stay put.
    """

    panels: tuple[Panel, ...]
    rules: tuple[Rule, ...]
    quadratics: tuple[Quadratic, ...]
    pins: tuple[Pins, ...]

    @classmethod
    def of(cls, population: Population, points: int) -> Self:
        """The objective in which each subject has their weight, before its points are adapted."""
        groups, subjects = population.groups, len(population.shares.x)
        rules = tuple(Rule.of(len(x.units), points) for x in groups)
        quadratics = (Quadratic.flat(subjects, len(x.classes), len(x.units)) for x in groups)
        counts = population.weights.astype(population.settings.dtype)
        fields = population.space, counts, groups, population.shares, _panels(population)
        pins = tuple(Pins.none(x, np.asarray(population.space.start)) for x in groups)
        found = cls(*fields, rules, tuple(quadratics), pins)
        for panel in found.panels:
            memory.require(64 * found._work_of(panel), "One subject's solves", "Lower draws=.")
        return found

    def _integrands(self, params: Array, one: Panel) -> list[tuple[Array, Array]]:
        """For each group, one subject's points z [C, D, R] and the log of each term [C, R]."""
        found = []
        for group, rule, quadratics, pins, states, counts in zip(
            self.groups, self.rules, self.quadratics, self.pins, one.states, one.counts, strict=True
        ):
            own = jax.tree.map(lambda x: x[one.subject], quadratics)
            points, log_weights = pins.placed(group, own, rule, params, one.average)
            effects = jnp.matmul(group.cholesky(params), points, precision="highest")
            by_cell = jax.vmap(_in_cell, (None, None, None, 0, 0, 0))
            terms = by_cell(group, params, effects, one.x, states, counts).sum(0)
            found.append((points, log_weights + terms.reshape(log_weights.shape)))
        return found

    def _subject(self, params: Array, one: Panel) -> tuple[Float[Array, ""], list[Posteriors]]:
        found = [_moments(*integrand) for integrand in self._integrands(params, one)]
        prior = self.shares._with(x=self.shares.x[one.subject][None]).log_priors(params)[0]
        return jax.nn.logsumexp(prior + self.in_order([x.log_likelihood for x in found])), found

    def _over_subjects(self, function: Any) -> Any:
        found = []
        for panel in self.panels:
            size = min(chunk_size(x.model, self._work_of(panel), 1) for x in self.groups)
            found.append(in_chunks(function, panel, size))
        if len(found) == 1:
            return found[0]
        order = jnp.argsort(jnp.concatenate([panel.subject for panel in self.panels]))
        return jax.tree.map(lambda *x: jnp.concatenate(x)[order], *found)

    def log_probabilities(self, params: Float[Array, " P"]) -> Float[Array, " N"]:
        return self._over_subjects(lambda one: self._subject(params, one)[0])

    def evaluate(self, params: Float[Array, " P"]) -> Evaluation:
        """All that a fit needs of each subject, in one pass."""
        both = jax.value_and_grad(self._subject, has_aux=True)
        (values, posteriors), scores = self._over_subjects(lambda one: both(params, one))
        return Evaluation(values, scores, posteriors)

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

    def pinned(self, params: np.ndarray, pins: Any = Pins.at) -> Self:
        """The objective with its points kept where they lie at `params`, as far as they can be."""
        return self._with(pins=tuple(pins(group, params) for group in self.groups))

    @property
    def is_pinned(self) -> bool:
        """Whether any points stay put."""
        return any(x.effects.any() for x in self.pins)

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


def _moments(points: Float[Array, "C D R"], terms: Float[Array, "C R"]) -> Posteriors:
    total = jax.nn.logsumexp(terms, -1)
    weights = jnp.exp(terms - total[:, None])[:, None]
    first = (points * weights).sum(-1)
    centred = points - first[..., None]
    return Posteriors(total, first, jnp.matmul(centred * weights, centred.mT, precision="highest"))


def _panels(population: Population) -> tuple[Panel, ...]:
    x, pattern = population.covariates
    keys, cell = np.unique(population.owner * len(x) + pattern, return_inverse=True)
    # A last, empty cell pads those who have fewer.
    sums = sparse.csr_array(
        (np.ones(len(cell)), (cell, np.arange(len(cell)))), (len(keys) + 1, len(cell))
    )
    models = [group.model for group in population.groups]
    rows = [sums @ population.episodes(group) for group in population.groups]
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
