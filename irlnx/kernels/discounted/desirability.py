"""Soft values for many goals in a deterministic world with no discount, from one factorisation.

With M[s, s'] the sum of exp(beta r) over the moves from s to s', the desirability z = exp(beta V)
of the way to goal g solves z = M z off the goal. So with G = (I - M)^-1 it is G[s, g] / G[g, g].
This is the recursive logit of Fosgerau, Frejinger and Karlstrom (2013).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer
from scipy import sparse

from irlnx.kernels.operators.storage import take
from irlnx.pytree import AnyArray, Node, static

_AT_THE_GOAL = 1e250
"""The scale of the solution. It leaves room for values down to -1,250 before z underflows."""

_SMALLEST = 1e-290
"""A desirability below this has lost its precision."""


class Network(Node):
    """The E moves of a deterministic world, and the G states that are goals in it."""

    source: Integer[AnyArray, " E"]
    target: Integer[AnyArray, " E"]
    goals: Integer[AnyArray, " G"]
    n_states: int = static()

    def desirability(self, logits: Float[Array, " E"]) -> Float[Array, "S G"]:
        """Return a multiple of G[s, g] for every state and goal, given beta r for each move.

        It can be differentiated any number of times. The factors are computed on the host.
        """
        weights = jnp.exp(logits)

        def product(z: Array) -> Array:
            onward = weights[:, None] * take(z, self.target)
            return z - jax.ops.segment_sum(onward, self.source, self.n_states)

        def solve(_: Any, right: Array, transposed: bool) -> Array:
            # A callback runs on a thread without x64 mode, so floats go to it as pairs of words.
            words = [lax.bitcast_convert_type(x, jnp.uint32) for x in (lax.stop_gradient(weights), right)]
            solved = jax.pure_callback(
                functools.partial(_solved, transposed=transposed),
                jax.ShapeDtypeStruct(words[1].shape, jnp.uint32),
                self.source,
                self.target,
                *words,
                vmap_method="sequential",
            )
            return lax.bitcast_convert_type(solved, right.dtype)

        is_goal = jnp.arange(self.n_states)[:, None] == self.goals
        return lax.custom_linear_solve(
            product,
            jnp.where(is_goal, _AT_THE_GOAL, 0).astype(weights.dtype),
            functools.partial(solve, transposed=False),
            functools.partial(solve, transposed=True),
        )

    def converges(self, z: Float[Array, "S G"]) -> Array:
        """Return whether the values are finite for every goal, which is if z has one sign for each."""
        at_goal = z[self.goals, jnp.arange(len(self.goals))]
        return jnp.all((z * jnp.sign(at_goal) >= 0) & jnp.isfinite(z))

    def log_values(
        self, z: Float[Array, "S G"], state: Array, goal: Array, wanted: Any = True
    ) -> Array:
        """Return beta V in each `state` on the way to the goal with the number in `goal`.

        It is 0 where it is not `wanted`, and NaN where the desirability has underflowed.
        """
        here = jnp.where(wanted, z[state, goal], 1)
        at_goal = jnp.where(wanted, z[self.goals[goal], goal], 1)
        return _log_size(here) - _log_size(at_goal)


def _log_size(z: Array) -> Array:
    """Return log |z|, in a form whose second derivative does not square a huge or tiny number."""
    known = lax.stop_gradient(z)
    level = jnp.where(jnp.abs(known) > _SMALLEST, jnp.log(jnp.abs(known)), jnp.nan)
    return level + jnp.log(z * (1 / known))


def _solved(source: Any, target: Any, weights: Any, right: Any, transposed: bool) -> np.ndarray:
    """Solve (I - M) z = `right`, or its transpose, on the host. A singular system gives NaN.

    The weights, the right-hand side and the result are float64, viewed as pairs of uint32.
    """
    columns = np.asarray(right).view(np.float64)[..., 0]
    factors = _factors(*(np.asarray(x).tobytes() for x in (source, target, weights)), len(columns))
    if factors is None:
        solved = np.full(columns.shape, np.nan)
    else:
        solved = factors.solve(columns, "T" if transposed else "N")
    return np.ascontiguousarray(solved)[..., None].view(np.uint32)


@functools.lru_cache(maxsize=4)
def _factors(source: bytes, target: bytes, weights: bytes, n_states: int) -> Any:
    """Return the LU factors of I - M, or None. A value and its derivatives all use the same ones."""
    from scipy.sparse.linalg import splu

    values = np.frombuffer(weights)
    if not np.isfinite(values).all():
        return None
    at = np.frombuffer(source, np.int32), np.frombuffer(target, np.int32)
    system = sparse.eye_array(n_states, format="csc") - sparse.csc_array(
        (values, at), (n_states,) * 2
    )
    try:
        # With no pivoting nothing is subtracted off the diagonal, so even a tiny z is accurate.
        return splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    except RuntimeError:
        return None
