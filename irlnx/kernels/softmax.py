"""The Boltzmann policy of Q, which is -inf where an action is not allowed."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from irlnx.kernels.actions import Table, each, highest, mean, total


class Softmax(NamedTuple):
    """softmax(beta * Q), and the terms from which values and likelihoods follow.

    Attributes:
        top: max Q, held constant.
        gaps: Q - top, and hugely negative but finite where an action is not allowed.
        logits: beta * gaps.
        log_total: logsumexp(logits).
        policy: exp(logits - log_total).
    """

    top: Array
    gaps: Table
    logits: Table
    log_total: Array
    policy: Table

    @classmethod
    def of(cls, q: Table, beta: Array) -> "Softmax":
        """From Q."""
        top = lax.stop_gradient(highest(q))
        most = float(jnp.finfo(top.dtype).max)
        floor = -jnp.minimum(most ** (1 / 3) / jnp.minimum(lax.stop_gradient(beta), 1), most / 4)
        gaps = each(lambda x: _floored(x - top, floor), q)
        logits = each(lambda x: beta * x, gaps)
        return cls(top, gaps, logits, *_normalise(logits))

    @property
    def log_policy(self) -> Table:
        """log pi."""
        return each(lambda x: x - self.log_total, self.logits)


class Choices(NamedTuple):
    """How an agent is seen to choose: by `softmax`, or at random with the chance `lapse`."""

    q: Table
    softmax: Softmax
    lapse: Array | None

    @property
    def policy(self) -> Table:
        """pi."""
        if (lapse := self.lapse) is None:
            return self.softmax.policy
        allowed = each(lambda x: (x > -jnp.inf).astype(x.dtype), self.q)
        count = total(allowed)
        return each(lambda p, ok: p + lapse * (ok / count - p), self.softmax.policy, allowed)

    @property
    def log_policy(self) -> Table:
        """log pi, which is finite even where pi is zero or underflows."""
        if self.lapse is None:
            return self.softmax.log_policy

        def log(p: Array, otherwise: Array) -> Array:
            real = p > jnp.finfo(p.dtype).tiny ** 0.4
            return jnp.where(real, jnp.log(jnp.where(real, p, 1)), otherwise)

        return each(log, self.policy, self.softmax.log_policy)


class ActionValues:
    """Q, which keeps its softmax so that a backup and a likelihood compute it once between them."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._kept: tuple[Array, Softmax] | None = None

    def softmax(self, beta: Array) -> Softmax:
        """At this inverse temperature."""
        if self._kept is None or self._kept[0] is not beta:
            self._kept = beta, Softmax.of(self.table, beta)
        return self._kept[1]


@jax.custom_jvp
def _floored(gap: Array, floor: Array) -> Array:
    """A finite stand-in for -inf. Its odds are still zero, so no derivative needs a mask."""
    return jnp.maximum(gap, floor)


@_floored.defjvp
def _floored_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return (gap := _floored(*primals)), jnp.broadcast_to(tangents[0], gap.shape)


def _log(x: Array) -> Array:
    """log x, for x of at least 1. In float64, XLA vectorises exp on a CPU but not log."""
    if x.dtype != jnp.float64:
        return jnp.log(x)
    rough = jnp.log(x.astype(jnp.float32)).astype(x.dtype)
    rest = x * jnp.exp(-rough) - 1
    return rough + (rest - rest**2 / 2)


@jax.custom_jvp
def _normalise(logits: Table) -> tuple[Array, Table]:
    """The log of the total odds, and the policy. Reverse mode keeps only the policy."""
    odds = each(jnp.exp, logits)
    scale = 1 / total(odds)
    return _log(total(odds)), each(lambda x: x * scale, odds)


@_normalise.defjvp
def _normalise_jvp(primals: tuple[Table], tangents: tuple[Table]) -> Any:
    log_total, policy = _normalise(*primals)
    slope = mean(policy, *tangents)
    return (log_total, policy), (slope, each(lambda p, x: p * (x - slope), policy, *tangents))
