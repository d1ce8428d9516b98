"""The policy softmax(beta * Q), computed stably. Q is -inf where an action is not allowed."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from irlnx.kernels.actions import Table, each, highest, mean, split_like, total
from irlnx.kernels.boxes import ActionBox


class Softmax(NamedTuple):
    """The policy softmax(beta * Q), with the intermediate terms that values and likelihoods need.

    If the actions are the nodes of a box, sums over them are weighted so as to be integrals. Then
    `policy` has each node's share of the probability, and `log_policy` the log density there.

    Attributes:
        top: max_a Q, with no gradient.
        gaps: Q - top. It is hugely negative but finite where an action is not allowed.
        logits: beta * gaps.
        log_total: The logsumexp of the logits over actions.
        policy: exp(logits - log_total).
    """

    top: Array
    gaps: Table
    logits: Table
    log_total: Array
    policy: Table

    @classmethod
    def of(cls, q: Table, beta: Array, box: ActionBox | None = None) -> "Softmax":
        """Compute softmax(beta * q) over the actions, with its intermediate terms."""
        top = lax.stop_gradient(highest(q))
        most = float(jnp.finfo(top.dtype).max)
        floor = -jnp.minimum(most ** (1 / 3) / jnp.minimum(lax.stop_gradient(beta), 1), most / 4)
        gaps = each(lambda x: _floored(x - top, floor), q)
        logits = each(lambda x: beta * x, gaps)
        weighted = logits if box is None else each(jnp.add, logits, _log_weights(box, q))
        return cls(top, gaps, logits, *_normalise(weighted))

    @property
    def log_policy(self) -> Table:
        """The log-probability of each action. It is finite even where an action is not allowed."""
        return each(lambda x: x - self.log_total, self.logits)


class Choices(NamedTuple):
    """An agent's observed policy: a softmax of Q, mixed with uniformly random lapses.

    Attributes:
        q: The action values, with -inf where an action is not allowed.
        softmax: softmax(beta * q).
        lapse: The probability of choosing uniformly among the allowed actions, or None for never.
        box: The box of which the actions are the nodes, if they are.
    """

    q: Table
    softmax: Softmax
    lapse: Array | None
    box: ActionBox | None = None

    @property
    def policy(self) -> Table:
        """The probability of each action: (1 - lapse) * softmax + lapse * uniform."""
        if (lapse := self.lapse) is None:
            return self.softmax.policy
        allowed = each(lambda x: (x > -jnp.inf).astype(x.dtype), self.q)
        if self.box is not None:
            allowed = each(lambda ok, x: ok * jnp.exp(x), allowed, _log_weights(self.box, self.q))
        count = total(allowed)
        return each(lambda p, ok: p + lapse * (ok / count - p), self.softmax.policy, allowed)

    @property
    def log_policy(self) -> Table:
        """The log-probability of each action, lapses included.

        It is finite even where the probability is zero or underflows.
        """
        if self.lapse is None:
            return self.softmax.log_policy

        def log(p: Array, otherwise: Array) -> Array:
            real = p > jnp.finfo(p.dtype).tiny ** 0.4
            return jnp.where(real, jnp.log(jnp.where(real, p, 1)), otherwise)

        return each(log, self.policy, self.softmax.log_policy)


class ActionValues:
    """A table of Q that caches its softmax, so that a backup and a likelihood can share it."""

    def __init__(self, table: Table) -> None:
        """Wrap a `table` of Q, with no softmax cached yet."""
        self.table = table
        self._kept: tuple[Array, ActionBox | None, Softmax] | None = None

    def softmax(self, beta: Array, box: ActionBox | None = None) -> Softmax:
        """Return softmax(beta * Q), reusing the last result if `beta` is the very same object."""
        if self._kept is None or self._kept[0] is not beta or self._kept[1] != box:
            self._kept = beta, box, Softmax.of(self.table, beta, box)
        return self._kept[2]


def _log_weights(box: ActionBox, q: Table) -> Table:
    """Return the log of the volume for which each action stands, as a table like `q`.

    It is zero in a state with no choice, such as a terminal one, which allows only one action.
    """
    weights = np.pad(box.log_weights, (0, len(q) - box.size)).astype(q[0].dtype)
    by_action = split_like(q, jnp.asarray(weights).reshape(-1, *[1] * q[0].ndim))
    has_choice = q[1] > -jnp.inf
    return each(lambda x: jnp.where(has_choice, x, 0), by_action)


@jax.custom_jvp
def _floored(gap: Array, floor: Array) -> Array:
    """Return max(gap, floor), which makes a gap of -inf finite, with the derivative of `gap`.

    The exponential of the floored gap is still zero, so no derivative needs a mask.
    """
    return jnp.maximum(gap, floor)


@_floored.defjvp
def _floored_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Return max(gap, floor) and, as its tangent, the tangent of `gap` unchanged."""
    gap = _floored(*primals)
    return gap, jnp.broadcast_to(tangents[0], gap.shape)


def _log(x: Array) -> Array:
    """Return log(x) quickly, for an x that float32 can hold.

    In float64, XLA vectorises exp on a CPU but not log. So a float32 log is refined with one exp.
    """
    if x.dtype != jnp.float64:
        return jnp.log(x)
    rough = jnp.log(x.astype(jnp.float32)).astype(x.dtype)
    rest = x * jnp.exp(-rough) - 1
    return rough + (rest - rest**2 / 2)


@jax.custom_jvp
def _normalise(logits: Table) -> tuple[Array, Table]:
    """Return logsumexp(logits) and softmax(logits) over actions. The largest must be near zero.

    Reverse mode stores only the softmax.
    """
    odds = each(jnp.exp, logits)
    scale = 1 / total(odds)
    return _log(total(odds)), each(lambda x: x * scale, odds)


@_normalise.defjvp
def _normalise_jvp(primals: tuple[Table], tangents: tuple[Table]) -> Any:
    """Return the logsumexp and the softmax of the logits, and their tangents."""
    log_total, policy = _normalise(*primals)
    slope = mean(policy, *tangents)
    return (log_total, policy), (slope, each(lambda p, x: p * (x - slope), policy, *tangents))
