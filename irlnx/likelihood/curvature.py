"""First and second derivatives of a log-likelihood."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Integer

from irlnx.pytree import AnyArray

_AT_ONCE = 10**6
"""Entries of a Jacobian to compute in one pass."""


class Pieces(NamedTuple):
    """The information that an observation is expected to bring, in each situation.

    A situation is a state at a time, or a subject if those are the outcomes. Its information is a
    weighted sum of outer products.

    Attributes:
        scores: The M vectors, or None if they are the scores of the N outcomes.
        weight: How much each counts.
        situation: That to which each belongs.
        of_outcome: The situation in which each outcome occurs.
    """

    scores: Float[AnyArray, "P M"] | None
    weight: Float[AnyArray, " M"]
    situation: Integer[AnyArray, " M"]
    of_outcome: Integer[AnyArray, " N"]


class Curvature(NamedTuple):
    """Derivatives of the log-likelihood in its P parameters.

    Attributes:
        gradient: Its gradient.
        hessian: Minus its Hessian, if that was asked for.
        outer: The sum over observations of the outer product of their scores.
        fisher: The Fisher information: what `outer` is expected to be, given the states visited.
        design: `fisher` as if every action were equally likely, with less weight on states of
            extreme odds. It is singular exactly along the directions that leave every visited
            state's policy unchanged.
        effect: The diagonal of `design` before the mean over actions is taken out, against which
            rounding error is judged.
        scores: The gradient of each outcome's log-probability, if errors are to be clustered.
        prior: The Hessian of the penalty, if there is one. `gradient` then has the penalty's too.
        pieces: `fisher` by situation, if errors are to be clustered and the objective knows that.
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
) -> tuple[tuple[Array, ...], tuple[Array, ...], Float[Array, "P P"] | None]:
    """A function's outputs and their derivatives, by a forward-mode pass for each parameter.

    Args:
        function: From parameters to log-probabilities, and any other arrays after them.
        counts: The weight of each log-probability in the log-likelihood.
        params: Where to differentiate.
        hessian: Whether minus the log-likelihood's Hessian is wanted too.

    Returns:
        The outputs, their derivatives with an axis P in front, and that Hessian or None.
    """

    def total(params: Array) -> tuple[Array, tuple[Array, ...]]:
        outputs = function(params)
        return -jnp.sum(counts * outputs[0]), outputs

    differentiated = jax.grad(total, has_aux=True) if hessian else total

    def along(direction: Array) -> Any:  # JAX 0.11.2 cannot linearise a fixed point's gradient.
        return jax.jvp(differentiated, (params,), (direction,))

    chunk, directions = max(_AT_ONCE // counts.size, 1), jnp.eye(len(params), dtype=params.dtype)
    if chunk >= len(params):
        (_, outputs), (rows, slopes) = jax.vmap(along, out_axes=(None, 0))(directions)
    else:
        outputs = function(params)
        rows, slopes = lax.map(lambda x: along(x)[1], directions, batch_size=chunk)
    return outputs, slopes, rows if hessian else None


def gram(scores: Float[Array, "P *N"], weights: Float[Array, "*N"]) -> Float[Array, "P P"]:
    """The weighted sum of the outer products of scores."""
    flat = (scores * jnp.sqrt(weights)).reshape(len(scores), -1)
    return jnp.matmul(flat, flat.T, precision=lax.Precision.HIGHEST)
