"""From a self's Q to its policy and its value. Q is -inf where an action is not allowed."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from irlnx.kernels.actions import Table, each, highest, mean, total
from irlnx.kernels.softmax import ActionValues
from irlnx.pytree import Node


def tie_tolerance(dtype: Any) -> float:
    """Relative gap within which two values tie: 1.7e-6 in float32, 9e-14 in float64."""
    return float(jnp.finfo(dtype).eps) ** (5 / 6)


def finite(q: Array) -> Array:
    """`q` with zero for -inf, so that products with it have no NaN, nor their gradients."""
    return jnp.where(q == -jnp.inf, 0, q)


def normalised(odds: Table) -> Table:
    """The policy in proportion to `odds`."""
    scale = total(odds)
    return each(lambda x: x / scale, odds)


def greedy(q: Table, reward: Table) -> Table:
    """The uniform policy over the best actions.

    Each Q is trusted to the tolerance times the size of its two terms, the reward and the
    continuation, since their sum may cancel. Actions tie when those intervals overlap.
    """

    def slack(q: Array, reward: Array) -> Array:
        return tie_tolerance(q.dtype) * (jnp.abs(reward) + jnp.abs(finite(q) - reward))

    q, reward = lax.stop_gradient((q, each(finite, reward)))
    slacks = each(slack, q, reward)
    floor = highest(each(jnp.subtract, q, slacks))
    return normalised(each(lambda x, slack: (x + slack >= floor).astype(x.dtype), q, slacks))


@jax.custom_jvp
def maximum(q: Table) -> Array:
    """max Q, whose tangent is the mean of those of the best actions."""
    return highest(q)


@maximum.defjvp
def _maximum_jvp(primals: tuple[Table], tangents: tuple[Table]) -> tuple[Array, Array]:
    (q,), (tangent,) = primals, tangents
    top = maximum(q)
    # A maximum of its own, in another order, so that no mark depends on how XLA rounds `top`.
    floor = highest(q[::-1])
    floor -= tie_tolerance(top.dtype) * jnp.abs(floor)
    best = each(lambda x: x >= floor, q)
    # Reverse mode keeps only the arguments of the checkpoint: for up to 8 actions, one byte.
    packs = isinstance(q, tuple) and len(q) <= 8
    if packs:
        best = total(tuple(mark.astype(jnp.uint8) << a for a, mark in enumerate(best)))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def mean_of_best(best: Table, tangent: Table) -> Array:
        if packs:
            count, best = lax.population_count(best), tuple(best >> a & 1 for a in range(len(q)))
        else:
            count = total(each(lambda mark: mark.astype(jnp.int32), best))
        marked = each(lambda mark, x: jnp.where(mark, x, 0), best, tangent)
        return total(marked) / count.astype(top.dtype)

    return top, mean_of_best(best, tangent)


class Backup(Node):
    """What a planner expects of a later self: how it chooses, and what that is worth.

    Attributes:
        beta: The inverse temperature of choices.
        smooth: Whether the policy is a smooth function of Q.
        convex: Whether V is monotone and convex in Q, so that Newton's method always converges.
    """

    beta: Float[Array, "*#B"]
    smooth: ClassVar[bool] = True
    convex: ClassVar[bool] = True

    def value(self, q: ActionValues) -> Array:
        """V from Q."""
        raise NotImplementedError

    def policy(self, q: ActionValues, reward: Table) -> Table:
        """The later self's policy. `reward` sets the scale on which ties are judged."""
        return q.softmax(self.beta).policy

    def play(self, q: ActionValues, reward: Table) -> tuple[Table, Array]:
        """The policy, and what it is expected to collect in this one step."""
        policy = self.policy(q, reward)
        return policy, mean(policy, each(finite, reward))

    def smoothed(self, temperature: Array) -> "Backup":
        """A smooth backup that tends to this one as `temperature` falls to zero."""
        return self

    def smoothed_or_exact(self, temperature: Array) -> "Backup":
        """`smoothed`, but exactly this backup at a temperature of zero. It computes both."""
        return self


class Max(Backup):
    """V = max Q. The later self plays uniformly among its best actions."""

    smooth: ClassVar[bool] = False

    def value(self, q: ActionValues) -> Array:
        return maximum(q.table)

    def policy(self, q: ActionValues, reward: Table) -> Table:
        return greedy(q.table, reward)

    def smoothed(self, temperature: Array) -> Backup:
        return Soft(self.beta / temperature)

    def smoothed_or_exact(self, temperature: Array) -> Backup:
        frozen = jnp.broadcast_to(temperature == 0, self.beta.shape)
        return MaxWhere(self.beta, frozen, self.smoothed(jnp.where(frozen, 1, temperature)))


class Boltzmann(Backup):
    """V = sum_a pi(a) Q(a), where the later self plays pi = softmax(beta * Q)."""

    convex: ClassVar[bool] = False

    def value(self, q: ActionValues) -> Array:
        softmax = q.softmax(self.beta)
        return softmax.top + mean(softmax.policy, softmax.gaps)


class Soft(Backup):
    """V = logsumexp(beta * Q) / beta: `Boltzmann`, with a bonus of entropy / beta."""

    def value(self, q: ActionValues) -> Array:
        softmax = q.softmax(self.beta)
        return softmax.top + softmax.log_total / self.beta

    def play(self, q: ActionValues, reward: Table) -> tuple[Table, Array]:
        softmax = q.softmax(self.beta)
        bonus = (softmax.log_total - mean(softmax.policy, softmax.logits)) / self.beta
        return softmax.policy, mean(softmax.policy, each(finite, reward)) + bonus


class MaxWhere(Backup):
    """`Max` where `condition` holds, and another backup elsewhere."""

    condition: Bool[Array, "..."]
    otherwise: Backup

    def value(self, q: ActionValues) -> Array:
        if isinstance(self.otherwise, Max):
            return maximum(q.table)
        return jnp.where(self.condition, maximum(q.table), self.otherwise.value(q))

    def policy(self, q: ActionValues, reward: Table) -> Table:
        return self.play(q, reward)[0]

    def play(self, q: ActionValues, reward: Table) -> tuple[Table, Array]:
        both = Max(self.beta).play(q, reward), self.otherwise.play(q, reward)
        return jax.tree.map(functools.partial(jnp.where, self.condition), *both)
