"""First and second derivatives of a log-likelihood."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer

from irlnx.pytree import AnyArray

_AT_ONCE = 10**6
"""The most entries of a Jacobian to compute in one pass."""


class Pieces(NamedTuple):
    """The Fisher information, split into M rank-one pieces so that it can be shared among clusters.

    A situation is a state at a time, or a subject if subjects are the outcomes. One observation in
    a situation is expected to bring the sum of `weight * outer(score, score)` over its pieces.

    Attributes:
        scores: Each piece's vector, or None if the vectors are the scores of the N outcomes.
        weight: Each piece's weight.
        situation: The index of the situation to which each piece belongs.
        of_outcome: The index of the situation in which each outcome occurs.
    """

    scores: Float[AnyArray, "P M"] | None
    weight: Float[AnyArray, " M"]
    situation: Integer[AnyArray, " M"]
    of_outcome: Integer[AnyArray, " N"]


class Curvature(NamedTuple):
    """The derivatives of a log-likelihood in its P parameters, from which standard errors follow.

    A score is the gradient of one outcome's log-probability.

    Attributes:
        gradient: The gradient of the log-likelihood.
        hessian: Minus the Hessian of the log-likelihood, or None if it was not asked for.
        outer: The sum over observations of the outer product of their scores.
        fisher: The Fisher information: what `outer` is expected to be, given the states visited.
        design: `fisher` as if every action were equally likely, with less weight on states of
            extreme odds. It is singular exactly along the directions that leave every visited
            state's policy unchanged.
        effect: The diagonal of `design` before the mean over actions is taken out, against which
            rounding error is judged.
        scores: The score of each of N outcomes, if errors are to be clustered.
        prior: The Hessian of the penalty, if there is one. `gradient` then includes the penalty.
        pieces: `fisher` split by situation, if errors are to be clustered and the split is known.
    """

    gradient: Float[AnyArray, " P"]
    hessian: Float[AnyArray, "P P"] | None
    outer: Float[AnyArray, "P P"]
    fisher: Float[AnyArray, "P P"]
    design: Float[AnyArray, "P P"]
    effect: Float[AnyArray, " P"]
    scores: Float[AnyArray, "P N"] | None = None
    prior: Float[AnyArray, "P P"] | None = None
    pieces: Pieces | None = None


def differentiate(
    function: Callable[[Array], tuple[Array, ...]],
    counts: Array,
    params: Float[Array, " P"],
    hessian: bool,
    largest_batch: int = _AT_ONCE,
) -> tuple[tuple[Array, ...], tuple[Array, ...], Float[Array, "P P"] | None]:
    """Evaluate `function`, its Jacobian and optionally minus its log-likelihood's Hessian.

    The log-likelihood is `sum(counts * function(params)[0])`. There is a forward-mode pass for each
    parameter.

    Args:
        function: From parameters to log-probabilities, and any other arrays after them.
        counts: The weight of each log-probability in the log-likelihood.
        params: Where to differentiate.
        hessian: Whether minus the log-likelihood's Hessian is wanted too.
        largest_batch: How many gradients there is memory for at once.

    Returns:
        The outputs, their derivatives with an axis P in front, and that Hessian or None.
    """

    def total(params: Array) -> tuple[Array, tuple[Array, ...]]:
        """Return the negative log-likelihood, and the function's outputs."""
        outputs = function(params)
        return -jnp.sum(counts * outputs[0]), outputs

    differentiated = jax.grad(total, has_aux=True) if hessian else total

    def along(direction: Array) -> Any:  # JAX 0.11.2 cannot linearise a fixed point's gradient.
        """Return the value and the derivative along `direction` of `total`, or of its gradient."""
        return jax.jvp(differentiated, (params,), (direction,))

    chunk = max(min(_AT_ONCE // counts.size, largest_batch // 2), 1)
    directions = jnp.eye(len(params), dtype=params.dtype)
    if chunk >= len(params):
        (_, outputs), (rows, slopes) = jax.vmap(along, out_axes=(None, 0))(directions)
    else:
        outputs = function(params)
        rows, slopes = lax.map(lambda x: along(x)[1], directions, batch_size=chunk)
    return outputs, slopes, rows if hessian else None


def gram(scores: Float[Array, "P *N"], weights: Float[Array, "*N"]) -> Float[Array, "P P"]:
    """Return sum_n weights[n] * outer(scores[:, n], scores[:, n]). No weight may be negative."""
    flat = (scores * jnp.sqrt(weights)).reshape(len(scores), -1)
    return jnp.matmul(flat, flat.T, precision=lax.Precision.HIGHEST)


def of_independent_outcomes(
    log_probabilities: Callable[[Array], Array], counts: Array, params: Array, hessian: bool
) -> Curvature:
    """Return the derivatives at `params` of sum_i counts[i] * log_probabilities(params)[i].

    Nothing is known of what else might have been observed, so the outer product of the observed
    scores stands in for the Fisher information. The Hessian is computed only if `hessian` is true.
    """
    _, (scores,), second = differentiate(lambda x: (log_probabilities(x),), counts, params, hessian)
    return from_scores(scores, counts, second)


def from_scores(scores: Float[Array, "P N"], counts: Array, hessian: Array | None) -> Curvature:
    """Return the `Curvature` of independent outcomes, given their scores and minus any Hessian."""
    outer = gram(scores, counts)
    design = gram(scores, jnp.sign(counts))
    outcomes = jnp.arange(len(counts))
    return Curvature(
        gradient=jnp.sum(scores * counts, 1),
        hessian=hessian,
        outer=outer,
        fisher=outer,
        design=design,
        effect=jnp.diag(design),
        scores=scores,
        pieces=Pieces(None, jnp.ones_like(counts), outcomes, outcomes),
    )


def joined(parts: list[Any]) -> Curvature:
    """Return the `Curvature` of a sum of log-likelihoods, given the `Curvature` of each.

    The gradients and matrices are added. The outcomes' scores are concatenated in order.
    """
    sums = (part._replace(scores=None, pieces=None) for part in parts)
    firsts = np.cumsum([0, *(part.scores.shape[1] for part in parts[:-1])]).tolist()
    situation = jnp.concatenate(
        [part.pieces.situation + first for part, first in zip(parts, firsts, strict=True)]
    )
    weights = jnp.concatenate([part.pieces.weight for part in parts])
    return jax.tree.map(lambda *x: sum(x[1:], x[0]), *sums)._replace(
        scores=jnp.concatenate([part.scores for part in parts], 1),
        pieces=Pieces(None, weights, situation, situation),
    )
