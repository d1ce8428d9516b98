"""The one way in which a quantity that follows from a model gets its estimate and its interval.

A quantity is a function of one subject's parameters. It is averaged over the people of a
population, at the estimate and at each draw of the parameters and of an estimated world.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from irlnx.errors import ConvergenceError, InputError
from irlnx.estimation.draws import Draws
from irlnx.estimation.fitted import tails
from irlnx.estimation.world_draws import WorldDraws
from irlnx.likelihood.study import People
from irlnx.results.finding import Finding

_MANY, _FEW = 4096, 256
"""The most members of a class over whom a mean is taken: at the estimate, and in each draw."""

_AT_ONCE = 2**21
"""The most numbers that one batch of evaluations returns."""

_WIDEST = 256
"""The most evaluations in one batch."""

_NEGLIGIBLE = 1e-6
"""The share of a population for whom a quantity need not exist, as far out in a normal tail."""

Redrawn = Callable[[Any, Any], tuple[Any, Any]]
"""From a world and a reward to the same, with one draw's values for what was estimated of it."""


class Circumstances(NamedTuple):
    """What a quantity may need to know besides one subject's parameters.

    Attributes:
        redrawn: Applies the current draw of an estimated world.
        multiples: How many times each episode of the evidence counts for this subject, or 1 for
            all. It is 0 for episodes with other covariates, and its mean over subjects is 1.
    """

    redrawn: Redrawn
    multiples: Any


Quantity = Callable[[dict[str, Any], Circumstances], Any]
"""From one subject's parameters by name, and their `Circumstances`, to a pytree of arrays. JAX must
be able to trace it in the parameters and the multiples."""


def as_estimated(world: Any, reward: Any) -> tuple[Any, Any]:
    """Return the world and the reward unchanged.

    It stands in for a random redraw of an estimated world, where no such draw is wanted.
    """
    return world, reward


class Derived(NamedTuple):
    """A function of one subject's parameters, such as welfare, with the fit at which to take it.

    Attributes:
        finding: The estimate and its uncertainty.
        quantities: How the quantity is computed in each class, by the class's name. If only one of
            several is given, the mean is over its members alone.
        by_episode: Whether it is about the episodes in the data, so that it reads the multiples.
        finished: What is made of its mean over the population, such as a ratio of two entries.
    """

    finding: Finding
    quantities: Mapping[str, Quantity]
    by_episode: bool = False
    finished: Callable[[Any], Any] = lambda means: means

    def estimate(self) -> Any:
        """Return the quantity's point estimate: its mean over subjects, and any posterior draws."""
        centres = self.finding.centres
        if len(centres) == 1:
            return self.at(centres[0])
        return self.finished(self._refined(self._means(centres, _FEW, pooled=True), axis=0))

    def mean_of_draws(self) -> Any:
        """Return the mean over a posterior's draws of what is `finished` from each by itself."""
        values = self.finished(self._refined(self._means(self.finding.centres, _FEW)))
        return jax.tree.map(lambda x: x.mean(0), values)

    def at(self, params: np.ndarray) -> Any:
        """Return the quantity's mean over the population, at one vector of parameters."""
        return self.finished(jax.tree.map(lambda x: x[0], self._means(params[None], _MANY)))

    def ends(self, draws: Draws, level: float, world: Any) -> Any:
        """Return the quantity's lower and upper limits at `level`, stacked on a first axis of 2.

        They are percentiles of its population mean over `draws` of the parameters, or its extremes
        if the draws are corners of intervals. If `draws` has versions of the estimated `world`,
        each draw uses its own. Raise InputError if the draws are not finite.
        """
        if not np.isfinite(draws.params).all():
            raise InputError(
                "The data do not pin down this fit (see its table), so what follows from it has no "
                "interval. Pass intervals=False, or fit fewer parameters."
            )
        worlds = next((x for x in draws.worlds if x.world is world), None)
        values = self.finished(self._refined(self._means(draws.params, _FEW, worlds=worlds)))
        shares = [0, 1] if draws.are_extremes else tails(level)
        with np.errstate(invalid="ignore"):  # The Q of an unavailable action is -inf throughout.
            return jax.tree.map(lambda x: np.quantile(x, shares, 0, method="hazen"), values)

    def _refined(self, rough: Any, axis: int | None = None) -> Any:
        """Correct population means that were taken over at most 256 subjects a class.

        The mean over up to 4,096 less that over 256, both at the estimate, is added to `rough`. If
        `axis` is given, `rough` has a first axis of length 1, which is dropped.
        """
        if axis is not None:
            rough = jax.tree.map(lambda x: x[0], rough)
        params = self.finding.estimate.params[None]
        study = self.finding.study
        few, many = (
            [x.weights.size for x in study.people(params, n, self.by_episode)]
            for n in (_FEW, _MANY)
        )
        if few == many:
            return rough

        def corrected(rough: np.ndarray, few: np.ndarray, many: np.ndarray) -> np.ndarray:
            """Add to `rough` the gap between the means over `many` subjects and over `few`."""
            with np.errstate(invalid="ignore"):
                return rough + np.nan_to_num(many[0] - few[0])

        return jax.tree.map(corrected, rough, self._means(params, _FEW), self._means(params, _MANY))

    def _means(
        self,
        vectors: Float[np.ndarray, "N P"],
        most: int,
        pooled: bool = False,
        worlds: WorldDraws | None = None,
    ) -> Any:
        """Return the quantity's population mean under each of N vectors of parameters.

        The mean is over up to `most` representative subjects of each latent class. The result has a
        first axis of N; or of 1 if it is `pooled`, and is the mean over the vectors too. `worlds`
        has a draw of the estimated world for each vector, if there is one.
        """
        study = self.finding.study
        by_class = []
        labels = {id(spec): label for label, spec in study.classes.items()}
        with study.settings.precision():
            for people in study.people(vectors, most, self.by_episode):
                if labels[id(people.spec)] not in self.quantities:
                    continue
                if len(self.quantities) < len(labels):
                    people = people._replace(
                        weights=people.weights / people.weights.sum(1)[:, None]
                    )
                if pooled:
                    people = people._replace(
                        params=people.params.reshape(1, -1, people.params.shape[-1]),
                        weights=people.weights.reshape(1, -1) / len(vectors),
                        kind=np.tile(people.kind, len(vectors)),
                    )
                if not self.by_episode:
                    people = people._replace(kind_of_episode=None)
                quantity = self.quantities[labels[id(people.spec)]]
                if worlds is None:
                    by_class.append(_sums(quantity, people, as_estimated))
                    continue
                each = []
                for i, (x, w) in enumerate(zip(people.params, people.weights, strict=True)):
                    in_draw = people._replace(params=x[None], weights=w[None])
                    each.append(_sums(quantity, in_draw, functools.partial(worlds.applied, draw=i)))
                by_class.append(jax.tree.map(lambda *x: np.concatenate(x), *each))
        return jax.tree.map(lambda *x: sum(x), *by_class)


def _sums(quantity: Quantity, people: People, redrawn: Redrawn) -> Any:
    """Evaluate `quantity` for N rows of M `people`, and return each row's weighted sum.

    `redrawn` is passed on to `quantity`. Subjects are left out if a number is NaN for them but not
    for the one with the greatest weight. Raise ConvergenceError unless their weight is negligible.
    """
    spec, weights = people.spec, people.weights
    count, width = weights.shape
    flat = people.params.reshape(count * width, -1).astype(spec.settings.dtype)
    kinds = np.tile(people.kind, count)

    def circumstances(kind: Any) -> Circumstances:
        """Return the circumstances of a subject with this row of covariates."""
        if people.kind_of_episode is None or people.frequency is None:
            return Circumstances(redrawn, 1.0)
        is_own = kind == people.kind_of_episode
        return Circumstances(redrawn, is_own / people.frequency[people.kind_of_episode])

    # This call is not traced, so whatever is wrong with the request raises its own error here.
    heaviest = weights.argmax()
    first = quantity(spec.by_name(flat[heaviest]), circumstances(kinds[heaviest]))
    leaves, structure = jax.tree.flatten(jax.tree.map(lambda x: np.asarray(x, np.float64), first))
    if len(flat) == 1:
        return jax.tree.unflatten(structure, [weights.item() * x[None] for x in leaves])
    limit = min(_AT_ONCE // sum(x.size for x in leaves), spec.objective.hints.largest_batch)
    size = min(2 ** int(np.log2(np.clip(limit, 1, _WIDEST))), len(flat))
    batched = jax.vmap(lambda x, kind: quantity(spec.layout.unpack(x), circumstances(kind)))
    sums = [np.zeros((count, *x.shape)) for x in leaves]
    lost = np.zeros(count)
    for start in range(0, len(flat), size):
        # The last batch is filled up, so that it runs the code that was compiled for the others.
        at = np.arange(start, min(start + size, len(flat)))
        found = jax.tree.leaves(batched(flat[np.resize(at, size)], kinds[np.resize(at, size)]))
        found = [np.asarray(values, np.float64)[: len(at)] for values in found]
        failed = np.zeros(len(at), bool)
        for example, values in zip(leaves, found, strict=True):
            failed |= (np.isnan(values) != np.isnan(example)).reshape(len(at), -1).any(1)
        lost += np.bincount(at // width, weights.ravel()[at] * failed, count)
        if (lost > _NEGLIGIBLE).any():
            raise ConvergenceError(
                "The quantity is NaN at some of the parameters that it averages over, as where "
                "the agent's values do not exist. Check it, and irlnx.solve, over the range of "
                "the parameters' intervals and of the subjects."
            )
        for row in np.unique(at // width):
            own = (at // width == row) & (weights.ravel()[at] > 0) & ~failed
            for total, values in zip(sums, found, strict=True):
                total[row] += np.einsum("m,m...->...", weights.ravel()[at[own]], values[own])
    return jax.tree.unflatten(structure, sums)
