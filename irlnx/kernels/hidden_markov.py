"""Inference in a hidden Markov chain of K modes, from each observation's log-likelihood in each.

Episodes are laid end to end in L lanes of T steps, and the lanes are the last axis of every array.
So episodes of unequal length need little padding, and each step is vectorised over the lanes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Integer

from irlnx.pytree import AnyArray

_FEW_MODES = 4
"""With up to this many modes, a fused sum is faster than a matrix product."""


class ModeChain(NamedTuple):
    """The prior law of the modes along some lanes.

    Attributes:
        initial: The chance of each mode at an episode's first step. It has a first axis T only if
            it differs between episodes.
        matrix: The chance of going from each mode, in the rows, to each. It has a first axis T only
            if it differs between steps, and is then that of the switch into each step.
        starts: Where an episode starts. That holds for the first step of every lane.
    """

    initial: Float[AnyArray, "*t K #L"]
    matrix: Float[AnyArray, "*u K K #L"]
    starts: Bool[AnyArray, "T L"]

    def filtered(
        self, emissions: Float[Array, "T K L"]
    ) -> tuple[Float[Array, "T L"], Float[Array, "T K L"]]:
        """Run the forward algorithm on the log-likelihoods `emissions`.

        The chances of the modes are normalised at each step, so no length of episode underflows.

        Returns:
            The log-likelihood of each observation given the earlier ones of its episode, and the
            chance of each mode given those earlier ones.
        """
        top = lax.stop_gradient(emissions.max(1))
        tiny = jnp.finfo(emissions.dtype).tiny ** 0.5

        def step(before: Array, now: tuple) -> tuple[Array, Any]:
            likelihood, starts, initial, matrix = self._filled(now)
            predicted = jnp.where(starts, initial, _stepped(before, matrix))
            joint = predicted * likelihood
            total = jnp.maximum(joint.sum(0), tiny)
            return joint / total, (total, predicted)

        steps = self._by_step(jnp.exp(emissions - top[:, None]))
        _, (totals, predicted) = lax.scan(step, jnp.zeros_like(emissions[0]), steps)
        return jnp.log(totals) + top, predicted

    def smoothed(self, emissions: Float[Array, "T K L"]) -> Float[Array, "T K L"]:
        """Return the chance of each mode at each step, given all of its episode's observations.

        That is the gradient of the log-likelihood in the `emissions`.
        """
        return jax.grad(lambda x: self.filtered(x)[0].sum())(emissions)

    def likeliest(self, emissions: Float[Array, "T K L"]) -> Integer[Array, "T L"]:
        """Return the modes along each episode's likeliest path, by Viterbi's algorithm."""

        def forward(before: Array, now: tuple) -> tuple[Array, Array]:
            emission, starts, initial, matrix = self._filled(now)
            # A new episode takes nothing from the one before, whose best mode is then its last.
            routes = before[:, None] + jnp.log(jnp.where(starts, initial[None], matrix))
            best = routes.max(0) + emission
            return best - best.max(0), routes.argmax(0)

        def backward(mode: Array, came_from: Array) -> tuple[Array, Array]:
            return jnp.take_along_axis(came_from, mode[None], 0)[0], mode

        last, came_from = lax.scan(forward, jnp.zeros_like(emissions[0]), self._by_step(emissions))
        return lax.scan(backward, last.argmax(0), came_from, reverse=True)[1]

    def _by_step(self, observed: Array) -> tuple:
        """Return what a scan over the steps takes, with None for what is the same at all."""
        initial = self.initial if self.initial.ndim == 3 else None
        matrix = self.matrix if self.matrix.ndim == 4 else None
        return observed, self.starts, initial, matrix

    def _filled(self, now: tuple) -> tuple:
        """Return one step's entry of `_by_step`, with each None replaced by the constant."""
        observed, starts, initial, matrix = now
        initial = self.initial if initial is None else initial
        return observed, starts, initial, self.matrix if matrix is None else matrix


def _stepped(
    chances: Float[Array, "K L"], matrix: Float[AnyArray, "K K #L"]
) -> Float[Array, "K L"]:
    """Return the chance of each mode one switch later."""
    if matrix.shape[-1] > 1 or len(matrix) <= _FEW_MODES:
        return jnp.sum(chances[:, None] * matrix, 0)
    return jnp.matmul(matrix[..., 0].T, chances, precision="highest")
