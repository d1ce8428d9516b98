"""The likelihood of decisions whose latent class, or mode, may change from one to the next."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer
from scipy import sparse

from irlnx.kernels.hidden_markov import ModeChain
from irlnx.likelihood.curvature import Curvature, differentiate, gram
from irlnx.likelihood.population.cells import Cells
from irlnx.likelihood.population.mixture import Mixture
from irlnx.likelihood.population.switches import Lanes, Switches
from irlnx.pytree import AnyArray, static

if TYPE_CHECKING:
    from irlnx.likelihood.population.population import Population

_AT_ONCE = 2**22
"""About how many numbers the derivatives that are taken together may update."""


class Switching(Mixture):
    """A population's likelihood with the modes summed out by the forward algorithm.

    The classes are the modes. Each cell's `unit` is one decision, so `Mixture` gives every
    decision's log-probability in every mode, and those are the emissions of a hidden Markov chain.

    Attributes:
        switches: The chances of switching.
        lanes: The decisions in order.
        subject: The subject of each episode, whose shares give its first mode.
        unit: For each episode, the row of the results that it adds to.
        n_units: How many such rows there are.
    """

    switches: Switches
    lanes: Lanes
    subject: Integer[AnyArray, " episodes"]
    unit: Integer[AnyArray, " episodes"]
    n_units: int = static()

    @classmethod
    def of(
        cls, population: Population, x: np.ndarray, pattern: np.ndarray, unit: np.ndarray
    ) -> Self:
        """Build the likelihood of a population with one set of decisions. See `Mixture.of`."""
        (demos,) = population.evidence
        episode = demos._episode_of
        decisions = np.arange(len(episode))
        cells = []
        for term in population.terms:
            at = decisions, term.indices(demos)
            counts = sparse.csr_array(
                (np.ones(len(episode)), at), (len(episode), np.prod(term.shape))
            )
            cells.append(Cells.of(term, counts, pattern[episode], decisions))
        return cls._of_cells(
            population,
            x,
            cells,
            switches=population.switches,
            lanes=Lanes.of(demos, population.switching),
            subject=population.owner,
            unit=unit,
            n_units=int(unit.max()) + 1,
        )

    def chain_and_emissions(
        self, params: Float[Array, " P"], z: Array | None = None
    ) -> tuple[ModeChain, Float[Array, "T K L"]]:
        """Return the law of the modes, and each step's log-probability in each of them."""
        lanes = self.lanes
        pairs = zip(self.cells, self._tables(params, z), strict=True)
        by_group = [lanes.spread(table, cells.outcome[lanes.decision]) for cells, table in pairs]
        order = np.argsort([i for group in self.groups for i in group.classes])
        emissions = by_group[0] if len(by_group) == 1 else jnp.concatenate(by_group, 1)[:, order]
        if self.shares.x.shape[1] == 1:
            initial = self.shares._with(x=self.shares.x[:1]).log_priors(params)
        else:
            initial = self.shares.log_priors(params)[self.subject]
        return lanes.chain(self.switches, params, jnp.exp(initial)), emissions

    def _by_step(self, params: Array, z: Array | None = None) -> Float[Array, "T L"]:
        """Return each decision's log-probability given the earlier ones, and 0 at other steps."""
        chain, emissions = self.chain_and_emissions(params, z)
        return jnp.where(self.lanes.is_seen, chain.filtered(emissions)[0], 0)

    def log_probabilities(self, params: Array, z: Array | None = None) -> Float[Array, " N"]:
        """Return each subject's log-likelihood, with the modes summed out."""
        owners = self.unit[self.lanes.episode].ravel()
        return jax.ops.segment_sum(self._by_step(params, z).ravel(), owners, self.n_units)

    def by_class(self, params: Array, z: Array | None = None) -> Float[Array, "units C"]:
        """Return each subject's log-likelihood in every column, since nobody has just one class."""
        count = len(self.switches.places)
        return jnp.repeat(self.log_probabilities(params, z)[:, None], count, 1)

    def curvature(self, params: Float[Array, " P"], hessian: bool) -> Curvature:
        """Return the subjects' scores, the information, and minus the Hessian if it is asked for.

        The Fisher information, from which identification is judged, is summed decision by decision
        as if the modes were known.
        """
        together = max(int(_AT_ONCE / self.total_work), 1)
        _, (scores,), second = differentiate(
            lambda x: (self.log_probabilities(x),), self.counts, params, hessian, 2 * together
        )
        lanes = self.lanes
        chain, emissions = self.chain_and_emissions(params)
        weights = self.counts[self.unit[lanes.episode]] * lanes.is_seen
        in_mode = chain.smoothed(emissions) * weights[:, None]
        by_decision = lanes.gathered(in_mode)
        parts = [self._of_first_modes(params), self._of_switches(params, in_mode)]
        for group, term, cells in zip(self.groups, self.terms, self.cells, strict=True):
            own = by_decision[:, np.array(group.classes)]
            parts.append(self._information(group, term, cells, params, own))
        fisher, design, effect = jax.tree.map(lambda *x: sum(x), *parts)
        gradient = jnp.sum(scores * self.counts, 1)
        return Curvature(
            gradient, second, gram(scores, self.counts), fisher, design, effect, scores
        )

    def _of_first_modes(self, params: Array) -> tuple[Array, Array, Array]:
        """Return the information that the modes in which episodes start would give."""
        episodes = jax.ops.segment_sum(self.counts[self.subject], self.subject, len(self.counts))
        return _information(self.shares.log_priors, params, episodes)

    def _of_switches(self, params: Array, in_mode: Float[Array, "T K L"]) -> tuple[Array, ...]:
        """Return the information that the switches would give, from each step's weight by mode."""
        lanes = self.lanes
        goes_on = (lanes.is_seen & ~lanes.starts)[1:, None]
        before = jnp.swapaxes(in_mode[:-1] * goes_on, 1, 2).reshape(-1, in_mode.shape[1])
        chances = jax.ops.segment_sum(before, lanes.pattern[1:].ravel(), len(lanes.x))
        return _information(lambda x: self.switches.log_matrices(x, lanes.x), params, chances)

    @property
    def decisions_per_outcome(self) -> float:
        return len(self.lanes.step) / self.n_units

    @property
    def total_work(self) -> float:
        return super().total_work + self.lanes.decision.size * len(self.switches.places) ** 2


def _information(log_chances: Any, params: Array, counts: Array) -> tuple[Array, Array, Array]:
    """Return the `fisher`, `design` and `effect` of `counts` draws from each of some distributions.

    `log_chances(params)` has the log-probabilities, with each distribution on the last axis.
    """
    logs = log_chances(params)
    slopes = jnp.moveaxis(jax.jacfwd(log_chances)(params), -1, 0)
    counts = jnp.broadcast_to(counts[..., None], logs.shape)
    design = gram(slopes - slopes.mean(-1, keepdims=True), counts / logs.shape[-1])
    return gram(slopes, counts * jnp.exp(logs)), design, jnp.diag(design)
