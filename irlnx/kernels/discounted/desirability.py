"""Soft values for many goals in a deterministic world with no discount, from one factorisation.

With M[s, s'] the sum of exp(beta r) over the moves from s to s', the desirability z = exp(beta V)
of the way to goal g solves z = M z off the goal. So with G = (I - M)^-1 it is G[s, g] / G[g, g].
This is the recursive logit of Fosgerau, Frejinger and Karlstrom (2013).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Integer

from irlnx.kernels.native.linear import solve_columns
from irlnx.kernels.operators.storage import take
from irlnx.pytree import AnyArray, Node

_AT_THE_GOAL = 1e150
"""The scale of the solution. It leaves room for beta V from -1,000 to 350."""

_AT_ONCE = 2**15
"""About how many products of a move and a goal are held at once, so that they stay in the cache."""

_SMALLEST = 1e-290
"""A desirability below this has lost its precision."""


class Network(Node):
    """The E moves of a deterministic world, and the G states that are goals in it.

    Attributes:
        position: Each state's place in an order of elimination that keeps the factors sparse.
    """

    source: Integer[AnyArray, " E"]
    target: Integer[AnyArray, " E"]
    goals: Integer[AnyArray, " G"]
    position: Integer[AnyArray, " S"]

    @property
    def n_states(self) -> int:
        """The number of states, S."""
        return len(self.position)

    def desirability(self, logits: Float[Array, " E"]) -> Float[Array, "S G"]:
        """Return a multiple of G[s, g] for every state and goal, given beta r for each move.

        It can be differentiated any number of times.
        """
        weights = jnp.exp(logits)

        def solve(_: Any, right: Array, transposed: bool) -> Array:
            moves = self.source, self.target
            return solve_columns(
                moves, self.position, lax.stop_gradient(weights), right, transposed
            )

        is_goal = jnp.arange(self.n_states)[:, None] == self.goals
        return lax.custom_linear_solve(
            functools.partial(self._product, weights),
            jnp.where(is_goal, _AT_THE_GOAL, 0).astype(weights.dtype),
            functools.partial(solve, transposed=False),
            functools.partial(solve, transposed=True),
        )

    def _product(self, weights: Float[Array, " E"], z: Float[Array, "S G"]) -> Float[Array, "S G"]:
        """Return (I - M) z. The moves are taken a few at a time, so no array [E, G] is formed."""
        size = min(max(_AT_ONCE // z.shape[1], 1), len(weights))

        def in_parts(x: Any) -> Array:
            return jnp.pad(x, (0, -len(x) % size)).reshape(-1, size)

        @jax.checkpoint
        def subtract(total: Array, moves: tuple[Array, Array, Array]) -> tuple[Array, None]:
            source, target, weight = moves
            return total.at[source].add(-weight[:, None] * take(z, target)), None

        return lax.scan(subtract, z, jax.tree.map(in_parts, (self.source, self.target, weights)))[0]

    def converges(self, z: Float[Array, "S G"]) -> Array:
        """Return whether the values exist, as they do unless some goal's z has both signs."""
        at_goal = z[self.goals, jnp.arange(len(self.goals))]
        return ~jnp.any(z * jnp.sign(at_goal) < 0)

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
