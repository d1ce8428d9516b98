"""What optimisers and inference see of a model and its data."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer
from scipy import sparse

from irlnx import compiling
from irlnx.likelihood.curvature import Curvature, differentiate, gram
from irlnx.likelihood.parameters import ParameterSpace
from irlnx.likelihood.penalties import OwnPenalty
from irlnx.pytree import AnyArray, Node, cast

LARGEST_BATCH = 4096
"""The most objectives that one device evaluates at once."""


class Objective(Node):
    """A log-likelihood of the form sum_i counts[i] * log p_i(params), over N possible outcomes.

    An outcome may be one action in one state, or all that one subject did. A subject, a fold and a
    bootstrap draw are then each just other `counts`. A subclass defines `log_probabilities`; the
    other methods save work or sharpen the diagnosis. It is a pytree, so objectives of one shape
    share compiled code and can be stacked.

    Attributes:
        space: The P parameters' ranges and starting values.
        counts: How often each outcome was observed.
        penalty: A function of the parameters that is taken from the log-likelihood, if any is.
        held_out: The share of each count on which to judge when to stop, if any is.
    """

    space: ParameterSpace
    counts: Float[AnyArray, " N"]
    _: dataclasses.KW_ONLY
    penalty: Any = None
    held_out: Float[AnyArray, " N"] | None = None

    def log_probabilities(self, params: Float[Array, " P"]) -> Float[Array, " N"]:
        """log p of every outcome. It must be finite even where the count is zero."""
        raise NotImplementedError

    def log_likelihood(self, params: Float[Array, " P"]) -> Float[Array, ""]:
        """The total over the data, or NaN where the model has no answer."""
        return jnp.sum(self.counts * self.log_probabilities(params))

    def loss(self, position: Float[Array, " P"]) -> Float[Array, ""]:
        """The mean negative log-likelihood and penalty, at unconstrained coordinates."""
        params = self.space.constrain(position)
        total = -self.log_likelihood(params)
        return (total if self.penalty is None else total + self.penalty(params)) / jnp.sum(
            self.counts
        )

    def by_subject(self, params: np.ndarray, subjects: sparse.csr_array) -> np.ndarray:
        """Each subject's log-likelihood, given a row of counts for each."""
        arguments = cast((self.sized(1), params), self.counts.dtype)
        return subjects @ np.asarray(compiling.run(_log_probabilities, *arguments, work=self.work))

    def curvature(self, params: Float[Array, " P"], hessian: bool) -> Curvature:
        """The scores and information, and the Hessian if it is asked for."""

        def outputs(params: Array) -> tuple[Array]:
            return (self.log_probabilities(params),)

        _, (scores,), second = differentiate(outputs, self.counts, params, hessian)
        outer, design = gram(scores, self.counts), gram(scores, jnp.sign(self.counts))
        gradient = jnp.sum(scores * self.counts, 1)
        return Curvature(gradient, second, outer, outer, design, jnp.diag(design), scores)

    def with_counts(self, counts: Any) -> Self:
        """The same model of other data."""
        return self._with(counts=counts)

    def minibatch(self, outcomes: Integer[Array, " n"], weight: Array) -> Self:
        """The objective of these outcomes alone, each counted `weight` times."""
        return self.with_counts(jnp.zeros_like(self.counts).at[outcomes].add(weight))

    @property
    def two_sided(self) -> bool:
        """Whether it has a kink at a reward of zero, and so may rise towards both r and -r."""
        return False

    @property
    def smooth(self) -> bool:
        """Whether the likelihood is free of kinks and jumps."""
        return True

    @property
    def has_kinks(self) -> bool:
        """Whether an optimum may have no zero gradient, even if annealing would not help."""
        return not self.smooth or self.keeps_kinks

    @property
    def anneals(self) -> bool:
        """Whether `smoothed` changes the likelihood, so that annealing can help."""
        return not self.smooth

    @property
    def keeps_kinks(self) -> bool:
        """Whether it may have kinks that `smoothed` leaves, as a caller's own penalty may."""
        return isinstance(self.penalty, OwnPenalty)

    @property
    def has_jumps(self) -> bool:
        """Whether the likelihood may jump, so that small optima may lie side by side."""
        return False

    @property
    def rugged(self) -> bool:
        """Whether it often has optima that annealing and a coarse profile do not find."""
        return False

    def smoothed(self, temperature: Float[Array, ""]) -> Self:
        """A smooth objective that tends to this one as `temperature` falls to zero."""
        return self

    @property
    def exact_at_zero(self) -> bool:
        """Whether `smoothed(0)` is this objective, so that one program serves all temperatures."""
        return False

    @property
    def work(self) -> float:
        """About how many numbers an evaluation updates, which sets the compiler's effort."""
        return np.size(self.counts)

    def easier(self) -> list[Self]:
        """Return any objectives of the same shape whose optima lead towards this one's."""
        return []

    def sized(self, members: int) -> Self:
        """The same objective and leaves, in the form that suits evaluating this many at once."""
        return self

    @property
    def gains_from_batching(self) -> bool:
        """Whether a CPU evaluates a batch of them faster than it does a loop."""
        return True

    @property
    def largest_batch(self) -> int:
        """How many there is memory for at once."""
        return LARGEST_BATCH


def _log_probabilities(objective: Objective, params: Array) -> Array:
    return objective.log_probabilities(params)
