"""The marginal likelihood of subjects who each have their own draw of some parameters."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Integer
from scipy import sparse

from irlnx import memory
from irlnx.likelihood import subsets
from irlnx.likelihood.parameters import with_entries
from irlnx.likelihood.population.cells import chunk_size, in_chunks, work_in
from irlnx.likelihood.population.groups import Group
from irlnx.likelihood.population.mixture import Marginal
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.population.quadrature import Quadratic, Rule
from irlnx.likelihood.terms import Term
from irlnx.pytree import AnyArray, array_module, static

WIDE = 0.3
"""The least spread under which quadrature points are placed. Under a smaller one a posterior is
nearly the prior, so its moments would show the integral's error and not the subject's data."""

_ADAPTATIONS = 10
"""How often `placed_at` moves the points. Each time can shrink their variance tenfold."""

_NARROW = 0.1
"""A spread, in its own units, below which points must move with it."""

_IMPOSSIBLE = -1e4
"""What is added to a log-likelihood to make the likelihood zero."""


def block_size(population: Population) -> int:
    """Return how many points the coarse integral over a subject's random effects uses.

    A fit maximises this cheap approximation first, and computes finer ones in blocks of this size.
    """
    return 31 if population.dimensions == 1 else 150


class Panel(NamedTuple):
    """Subjects with similar amounts of data, padded to one shape so that they form a batch.

    Each subject's decisions are split into G cells, within which the covariates are equal.

    Attributes:
        subject: Their positions among all subjects.
        average: The mean of their covariates.
        x: Each cell's covariates.
        seen: For each term, the columns and the counts of each cell.
    """

    subject: Integer[AnyArray, "*N"]
    average: Float[AnyArray, "*N X"]
    x: Float[AnyArray, "*N G X"]
    seen: tuple[subsets.Narrowed, ...]


class Posteriors(NamedTuple):
    """Each subject's likelihood and the posterior of their random effects, in each of C classes.

    The effects are L z, where z has a standard normal prior.

    Attributes:
        log_likelihood: The subject's log-likelihood, with the effects integrated out.
        first: The posterior mean of z.
        second: Its covariance.
    """

    log_likelihood: Float[AnyArray, "*N C"]
    first: Float[AnyArray, "*N C D"]
    second: Float[AnyArray, "*N C D D"]


class Evaluation(NamedTuple):
    """Each subject's log-likelihood, score and posteriors in each group, and any penalty."""

    values: Float[AnyArray, " N"]
    scores: Float[AnyArray, "N P"]
    posteriors: list[Posteriors]
    penalty: Float[AnyArray, ""]
    penalty_gradient: Float[AnyArray, " P"]


class Pins(NamedTuple):
    """Which random effects have quadrature points that stay put as the parameters change.

    There is one for each group of classes. Points that move with the parameters cross any cliff in
    a subject's likelihood, which puts ripples in the integral and noise in its derivatives. Points
    that stay are only weighted anew. But those cannot follow a spread to zero, nor far from where
    they were placed.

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
        """Return pins that hold nothing, so that all quadrature points move with the parameters."""
        shape = len(group.classes), len(group.units)
        return cls(params, np.zeros(shape, bool), np.zeros(shape[0], bool))

    @classmethod
    def at(cls, group: Group, params: np.ndarray) -> "Pins":
        """Return pins that hold the quadrature points where the vector `params` places them.

        An effect whose spread is near zero is left free to move.
        """
        effects = abs(params[group.places.spreads]) > _NARROW
        room = np.diagonal(group.correlation_root(params), 0, 1, 2) > _NARROW
        return cls(params, effects, np.all(effects & room, 1))

    def placed(
        self, group: Group, quadratic: Quadratic, rule: Rule, params: Array, average: Array
    ) -> tuple[Float[Array, "C D R"], Float[Array, "C R"]]:
        """Return R quadrature points z and their log-weights, for one subject in each of C classes.

        The subject's random effects are L z, with L from the vector `params`. The `rule` is moved
        onto the posterior that `quadratic` approximates, given the subject's `average` covariates.
        A pinned effect keeps the values that it had at `self.params`, and is only weighted anew.
        """
        mean = group.means(params, average)
        spread = group.spreads(params)
        old_mean = jnp.where(self.effects, group.means(self.params, average), mean)
        old_spread = jnp.where(self.effects, group.spreads(self.params), spread)
        root = group.correlation_root(params)
        old_root = jnp.where(
            self.correlations[:, None, None], group.correlation_root(self.params), root
        )
        old, log_weights = quadratic.placed(rule, old_mean, old_spread[..., None] * old_root)

        # The same values of the effects, as the present law would have drawn them.
        unit = jnp.where(self.effects, spread, 1)
        shift = (old_mean - mean) / unit
        ratio = jnp.where(self.effects, old_spread / unit, 1)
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
    """A population's likelihood, with each subject's random effects integrated out by quadrature.

    Each subject is solved at their own points, which with the classes are a solve's batch.

    Attributes:
        panels: The subjects.
        rules: For each group, the points of the integral.
        quadratics: For each group, what places those for each subject and class.
        pins: For each group, which of them stay put.
        may_diverge: Whether an agent's values may be infinite at some points. Such an agent never
            ends an episode, so the data have probability zero there.
    """

    panels: tuple[Panel, ...]
    rules: tuple[Rule, ...]
    quadratics: tuple[Quadratic, ...]
    pins: tuple[Pins, ...]
    may_diverge: bool = static()

    @classmethod
    def of(cls, population: Population, points: int) -> Self:
        """Build a population's likelihood with about this many quadrature `points` a subject.

        The points follow the population's distribution until `adapted` or `placed_at` moves them.
        """
        groups = population.groups
        subjects = len(population.weights)
        found = cls(
            space=population.space,
            counts=population.weights.astype(population.settings.dtype),
            terms=population.terms,
            penalty=population.penalty,
            groups=groups,
            shares=population.shares,
            panels=_panels(population),
            rules=tuple(Rule.of(len(x.units), points) for x in groups),
            quadratics=tuple(
                Quadratic.flat(subjects, len(x.classes), len(x.units)) for x in groups
            ),
            pins=tuple(Pins.none(x, np.asarray(population.space.start)) for x in groups),
            may_diverge=any(term.may_diverge for term in population.terms),
        )
        for panel in found.panels:
            memory.require(64 * found._work_of(panel), "One subject's solves", "Lower draws=.")
        return found

    def _integrands(self, params: Array, one: Panel) -> list[tuple[Array, Array]]:
        """Evaluate the integrand over one subject's random effects, for each group of C classes.

        `one` has the subject's data. Each pair holds the R standard normal quadrature points [C, D,
        R], and at each the log-weight plus the subject's log-likelihood, [C, R].
        """
        found = []
        for group, rule, quadratics, pins, rows in zip(
            self.groups,
            self.rules,
            self.quadratics,
            self.pins,
            self.by_group(one.seen),
            strict=True,
        ):
            own = jax.tree.map(lambda x: x[one.subject], quadratics)
            points, log_weights = pins.placed(group, own, rule, params, one.average)
            effects = jnp.matmul(group.cholesky(params), points, precision="highest")
            at = functools.partial(_log_likelihoods, group, rows, one.x)
            if self.may_diverge:
                at = functools.partial(_where_finite, at)
            total = at(params, effects)
            found.append((points, log_weights + total))
        return found

    def _subject(self, params: Array, one: Panel) -> tuple[Float[Array, ""], list[Posteriors]]:
        """Return the marginal log-likelihood of the subject whose data are `one`.

        With it come the posterior moments of their random effects, for each group of classes.
        """
        found = [_moments(*integrand) for integrand in self._integrands(params, one)]
        prior = self.shares._with(x=self.shares.x[one.subject][None]).log_priors(params)[0]
        return jax.nn.logsumexp(prior + self.in_order([x.log_likelihood for x in found])), found

    def _over_subjects(self, function: Any) -> Any:
        """Call `function` on each subject's data, a row of a `Panel`, and stack the results.

        They are in the order of the subjects.
        """
        found = []
        for panel in self.panels:
            size = min(chunk_size(term, self._work_of(panel), 1) for term in self.terms)
            found.append(in_chunks(function, panel, size))
        if len(found) == 1:
            return found[0]
        order = jnp.argsort(jnp.concatenate([panel.subject for panel in self.panels]))
        return jax.tree.map(lambda *x: jnp.concatenate(x)[order], *found)

    def log_probabilities(self, params: Float[Array, " P"]) -> Float[Array, " N"]:
        """Return each subject's log-likelihood, with their class and random effects summed out."""
        return self._over_subjects(lambda one: self._subject(params, one)[0])

    def evaluate(self, params: Float[Array, " P"]) -> Evaluation:
        """Return each subject's log-likelihood, its gradient and their random effects' posterior.

        All come from one pass. The penalty and its gradient are included.
        """
        both = jax.value_and_grad(self._subject, has_aux=True)
        (values, posteriors), scores = self._over_subjects(lambda one: both(params, one))
        penalty = self.penalty or (lambda x: jnp.zeros((), x.dtype))
        return Evaluation(values, scores, posteriors, *jax.value_and_grad(penalty)(params))

    @property
    def spreads(self) -> Any:
        """The positions in the vector of the random effects' standard deviations."""
        at = [group.places.spreads.ravel() for group in self.groups]
        return array_module(*at).concatenate(at)

    def widened(self, params: Any) -> Any:
        """Return the vector with each random effect's standard deviation at least 0.3 in size.

        Quadrature points are placed under this vector, since a narrower prior would hide the shape
        of a subject's likelihood. Signs are kept.
        """
        xp = array_module(params, self.spreads)
        spreads = params[self.spreads]
        wide = xp.copysign(xp.maximum(abs(spreads), WIDE), spreads)
        return with_entries(params, self.spreads, wide)

    def placed_at(self, params: Float[Array, " P"]) -> Self:
        """Return the objective with its quadrature points on each subject's posterior at `params`.

        It adapts them ten times. It can be traced, and the points have no gradient. A fit moves
        them from NumPy instead.
        """
        params = self.widened(jax.lax.stop_gradient(params))

        def step(_: Any, quadratics: Any) -> Any:
            """Measure each subject's posterior with these `quadratics`, and return better ones."""
            now = self._with(quadratics=quadratics)
            posteriors = now._over_subjects(lambda one: now._subject(params, one)[1])
            return now.adapted(params, posteriors).quadratics

        return self._with(quadratics=jax.lax.fori_loop(0, _ADAPTATIONS, step, self.quadratics))

    def adapted(self, params: Any, posteriors: list[Posteriors]) -> Self:
        """Return the objective with its quadrature points moved to match the given `posteriors`.

        Those are the moments of each subject's random effects, as measured at the vector `params`.
        """
        xp = array_module(params)
        order = xp.argsort(xp.concatenate([panel.subject for panel in self.panels]))
        average = xp.concatenate([panel.average for panel in self.panels])[order]
        quadratics = (
            old.matching(group.means(params, average), group.cholesky(params), *found[1:])
            for group, old, found in zip(self.groups, self.quadratics, posteriors, strict=True)
        )
        return self._with(quadratics=tuple(quadratics))

    def pinned(self, params: np.ndarray, pins: Any = Pins.at) -> Self:
        """Return the objective whose quadrature points stay where the vector `params` places them.

        `pins(group, params)` says which stay in each group of classes. `Pins.none` frees them all.
        """
        return self._with(pins=tuple(pins(group, params) for group in self.groups))

    @property
    def is_pinned(self) -> bool:
        """Whether any quadrature points stay put as the parameters change."""
        return any(x.effects.any() for x in self.pins)

    def _work_of(self, panel: Panel) -> float:
        """Return about how many numbers the evaluation of one of the panel's subjects updates."""
        total = 0.0
        for group, rule, rows in zip(
            self.groups, self.rules, self.by_group(panel.seen), strict=True
        ):
            solves = len(group.classes) * len(rule.log_weights) * panel.x.shape[1]
            total += solves * sum(work_in(term, seen.counts.shape[-1]) for term, seen in rows)
        return total

    @property
    def total_work(self) -> float:
        return sum(len(panel.subject) * self._work_of(panel) for panel in self.panels)


def _log_likelihoods(
    group: Group, rows: Any, x: Array, params: Array, effects: Float[Array, "C D R"]
) -> Float[Array, "C R"]:
    """Return one subject's log-likelihood at each of R values of their effects, in C classes.

    `rows` pairs each of the group's terms with the subject's counts, and `x` has their covariates.
    """
    batches = jax.vmap(group.own, (None, 0, None))(params, x, effects)
    by_cell = jax.vmap(_in_cell, (None, 0, 0))
    total = sum(by_cell(term, seen, batches).sum(0) for term, seen in rows)
    return jnp.reshape(total, (len(effects), effects.shape[-1]))


def _where_finite(
    at: Callable[[Array, Array], Array], params: Array, effects: Float[Array, "C D R"]
) -> Float[Array, "C R"]:
    """Return `at(params, effects)`, with a likelihood of zero at the points where a solve fails.

    A first pass finds them. The second solves at the best point in their place, since a failed
    solve would make the whole gradient NaN.
    """
    first = at(*jax.lax.stop_gradient((params, effects)))
    is_finite = jnp.isfinite(first)
    best = jnp.where(is_finite, first, -jnp.inf).argmax(-1)
    stand_in = jnp.take_along_axis(effects, best[:, None, None], -1)
    second = at(params, jnp.where(is_finite[:, None], effects, stand_in))
    return second + jnp.where(is_finite, 0, _IMPOSSIBLE)


def _in_cell(term: Term, seen: subsets.Narrowed, params: Float[Array, "B P"]) -> Float[Array, " B"]:
    """Return the log-likelihood of the counts in `seen`, under each of B parameter vectors.

    They are one subject's observations at one row of covariates. The term is evaluated only in the
    states that `seen` lists, if it lists any.
    """
    if seen.columns is not None:
        term = term.in_columns(seen.columns)
    return term.log_likelihood(seen.counts, params)


def _moments(points: Float[Array, "C D R"], terms: Float[Array, "C R"]) -> Posteriors:
    """Return the log of an integral over random effects z, and z's posterior mean and covariance.

    `terms` has the log-weight plus the log-likelihood at each of the R `points`, in each of C
    classes.
    """
    total = jax.nn.logsumexp(terms, -1)
    weights = jnp.exp(terms - total[:, None])[:, None]
    first = (points * weights).sum(-1)
    centred = points - first[..., None]
    return Posteriors(total, first, jnp.matmul(centred * weights, centred.mT, precision="highest"))


def _panels(population: Population) -> tuple[Panel, ...]:
    """Split the subjects into batches by how much data they have, and pad each batch to one shape.

    Each `Panel` holds its subjects' covariates and counts. The split keeps the padding small.
    """
    x, pattern = population.covariates
    terms = population.terms
    keys, cell = np.unique(population.owner * len(x) + pattern, return_inverse=True)
    # A last, empty cell pads those who have fewer.
    sums = sparse.csr_array(
        (np.ones(len(cell)), (cell, np.arange(len(cell)))), (len(keys) + 1, len(cell))
    )
    rows = [sums @ counts for counts in population.episode_counts]
    lengths = np.bincount(keys // len(x))
    firsts = np.cumsum(lengths) - lengths
    widths = np.zeros(len(keys), int)
    for term, counts in zip(terms, rows, strict=True):
        if term.narrows:
            widths += subsets.widths(term, counts)[:-1]
    panels = []
    for at in subsets.buckets(lengths * np.maximum.reduceat(widths, firsts).clip(1)):
        steps = np.arange(lengths[at].max())
        cells = np.where(steps < lengths[at, None], firsts[at, None] + steps, len(keys))
        seen = [
            subsets.narrowed(term, n[cells.ravel()]) for term, n in zip(terms, rows, strict=True)
        ]
        seen = jax.tree.map(lambda y, shape=cells.shape: y.reshape(*shape, *y.shape[1:]), seen)
        own = x[np.append(keys % len(x), 0)[cells]]
        panels.append(Panel(at, population.average_covariates[at], own, tuple(seen)))
    return tuple(panels)
