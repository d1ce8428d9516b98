"""From a self's Q to its policy and its value. Q is -inf where an action is not allowed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from irlnx.kernels.dynamics import ActionValues, Dynamics, Values
from irlnx.kernels.matrices import MAX_UNROLL, widen
from irlnx.pytree import Node, static

Actions = Array | tuple[Array, ...]
"""Q as one array, or as one array for each action, which XLA can fuse with what made them."""


def tie_tolerance(dtype: Any) -> float:
    """Relative gap within which two values tie: 1.7e-6 in float32, 9e-14 in float64."""
    return float(jnp.finfo(dtype).eps) ** (5 / 6)


def highest(q: Actions) -> Array:
    """The maximum over actions."""
    return functools.reduce(jnp.maximum, q) if len(q) <= MAX_UNROLL else jnp.max(jnp.asarray(q), 0)


def finite(q: Array) -> Array:
    """`q` with zero for -inf, so that products with it have no NaN, nor their gradients."""
    return jnp.where(q == -jnp.inf, 0, q)


def greedy(q: ActionValues, reward: ActionValues) -> ActionValues:
    """The uniform policy over the best actions.

    Each Q is trusted to the tolerance times the size of its two terms, the reward and the
    continuation, since their sum may cancel. Actions tie when those intervals overlap.
    """
    q, reward = lax.stop_gradient((q, finite(reward)))
    slack = tie_tolerance(q.dtype) * (jnp.abs(reward) + jnp.abs(finite(q) - reward))
    best = (q + slack >= highest(q - slack)).astype(q.dtype)
    return best / best.sum(0)


def log_softmax(q: ActionValues, beta: Array) -> ActionValues:
    """log softmax(beta * q), with zero in place of -inf for actions that are not allowed."""
    gap = q - lax.stop_gradient(highest(q))
    total = _odds(gap, beta).sum(0)
    return jnp.where(gap == -jnp.inf, 0, beta * finite(gap) - jnp.log(total))


def softmax(q: ActionValues, beta: Array) -> ActionValues:
    """softmax(beta * q)."""
    odds = _odds(q - lax.stop_gradient(highest(q)), beta)
    return odds / odds.sum(0)


def _odds(gap: Array, beta: Array) -> Array:
    return jnp.where(gap == -jnp.inf, 0, jnp.exp(beta * finite(gap)))


def _total(term: Callable[[Array], Array], q: Actions) -> Array:
    return functools.reduce(jnp.add, map(term, q)) if isinstance(q, tuple) else term(q).sum(0)


@jax.custom_jvp
def _maximum(q: Actions) -> Array:
    return highest(q)


@_maximum.defjvp
def _maximum_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The mean tangent of the best actions. Reverse mode keeps one bit for each of up to 8."""
    (q,), (tangent,) = primals, tangents
    top = _maximum(q)
    floor = top - tie_tolerance(q.dtype) * jnp.abs(top)
    if len(q) > 8:
        best = (q >= floor).astype(q.dtype)
        return top, (best * tangent).sum(0) / best.sum(0)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def mean_of_marked(bits: Array, tangent: Array) -> Array:
        marked = (bits >> widen(jnp.arange(len(q), dtype=jnp.uint8), q.ndim)) & 1
        return jnp.where(marked, tangent, 0).sum(0) / lax.population_count(bits).astype(q.dtype)

    marks = ((row >= floor).astype(jnp.uint8) << a for a, row in enumerate(q))
    return top, mean_of_marked(functools.reduce(jnp.bitwise_or, marks), tangent)


class Backup(Node):
    """What a planner expects of a later self: `"max"`, `"boltzmann"` or `"soft"`.

    Lanes where `sharp` is true use `"max"` whatever the kind.
    """

    kind: str = static()
    beta: Any
    sharp: Any | None = None

    def value(self, q: Actions) -> Array:
        """V from Q."""
        if self.kind == "max":
            return _maximum(q)
        top = lax.stop_gradient(highest(q))
        total = _total(lambda x: _odds(x - top, self.beta), q)
        if self.kind == "soft":
            value = top + jnp.log(total) / self.beta
        else:
            value = top + _total(lambda x: _odds(x - top, self.beta) * finite(x - top), q) / total
        return value if self.sharp is None else jnp.where(self.sharp, _maximum(q), value)

    def play(self, q: ActionValues, reward: ActionValues) -> tuple[ActionValues, Values]:
        """A later self's policy, and what it is expected to collect in this one step."""
        policy = greedy(q, reward) if self.kind == "max" else softmax(q, self.beta)
        payoff = finite(reward)
        if self.kind == "soft":
            payoff -= log_softmax(q, self.beta) / self.beta
        return policy, (policy * payoff).sum(0)


@jax.custom_jvp
def bellman(world: Dynamics, backup: Backup, reward: ActionValues, later: Values) -> Values:
    """backup(reward + E[later]), in one pass over memory where the world allows it."""
    blocks = world.blocks_by_action()
    if blocks is None:
        return backup.value(reward + world.expect(later))
    return backup.value(tuple(r + block @ later for r, block in zip(reward, blocks, strict=True)))


@bellman.defjvp
def _bellman_jvp(primals: Any, tangents: Any) -> Any:
    """Derivatives go through whole arrays: the unrolled form transposes into slow concatenation."""
    world, backup, reward, later = primals

    def plain(beta: Array, reward: Array, later: Array) -> Array:
        return backup._with(beta=beta).value(reward + world.expect(later))

    return jax.jvp(plain, (backup.beta, reward, later), (tangents[1].beta, *tangents[2:]))
