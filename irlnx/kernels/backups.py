"""Backups: the rules that turn a later self's Q into that self's policy and state value V.

Q is -inf where an action is not allowed.
"""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from irlnx.kernels.actions import Table, each, highest, mean, total
from irlnx.kernels.boxes import ActionBox
from irlnx.kernels.softmax import ActionValues
from irlnx.pytree import Node, static


def tie_tolerance(dtype: Any) -> float:
    """Return the relative gap within which values tie: 1.7e-6 in float32, 9e-14 in float64."""
    return float(jnp.finfo(dtype).eps) ** (5 / 6)


def finite(q: Array) -> Array:
    """Replace -inf in `q` with zero, so that neither a product with it nor its gradient is NaN."""
    return jnp.where(q == -jnp.inf, 0, q)


def scaled(q: Table, factor: Array) -> Table:
    """Return each action's array in `q` times `factor`, with -inf left as it is."""
    return each(lambda x: jnp.where(x == -jnp.inf, x, factor * finite(x)), q)


def normalised(odds: Table) -> Table:
    """Divide each action's non-negative `odds` by their sum over actions, to give a policy."""
    scale = total(odds)
    return each(lambda x: x / scale, odds)


def greedy(q: Table, reward: Table) -> Table:
    """Return the policy that is uniform over the actions with the highest Q. It has no gradient.

    Ties allow for rounding. Q = reward + continuation may cancel, so each Q is taken to be
    uncertain by `tie_tolerance * (|reward| + |Q - reward|)`, and actions tie when those intervals
    overlap. `reward` is used only for this.
    """

    def slack(q: Array, reward: Array) -> Array:
        return tie_tolerance(q.dtype) * (jnp.abs(reward) + jnp.abs(finite(q) - reward))

    q, reward = lax.stop_gradient((q, each(finite, reward)))
    slacks = each(slack, q, reward)
    floor = highest(each(jnp.subtract, q, slacks))
    return normalised(each(lambda x, slack: (x + slack >= floor).astype(x.dtype), q, slacks))


@jax.custom_jvp
def maximum(q: Table) -> Array:
    """Return max_a Q. Where actions tie, its derivative is the mean of their derivatives."""
    return highest(q)


@maximum.defjvp
def _maximum_jvp(primals: tuple[Table], tangents: tuple[Table]) -> tuple[Array, Array]:
    """Return max_a Q and its tangent: the mean tangent of the actions that tie for the maximum."""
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
            count = lax.population_count(best)
            best = tuple(best >> a & 1 for a in range(len(q)))
        else:
            count = total(each(lambda mark: mark.astype(jnp.int32), best))
        marked = each(lambda mark, x: jnp.where(mark, x, 0), best, tangent)
        return total(marked) / count.astype(top.dtype)

    return top, mean_of_best(best, tangent)


class Backup(Node):
    """A model of how a later self chooses from its Q, and of the state value V that results.

    Attributes:
        beta: The inverse temperature of choices.
        box: The box of which the actions are the nodes, if they are. Sums over actions are then
            integrals, and the entropy is the differential entropy.
        smooth: Whether the policy is a smooth function of Q.
        convex: Whether V is monotone and convex in Q, so that Newton's method always converges.
    """

    beta: Float[Array, "*#B"]
    box: ActionBox | None = static(default=None, kw_only=True)
    smooth: ClassVar[bool] = True
    convex: ClassVar[bool] = True

    @property
    def sharpness(self) -> Array:
        """The inverse temperature of the later self's choices. It is infinite if it maximises."""
        return self.beta

    def value(self, q: ActionValues) -> Array:
        """Return each state's value V, given the Q of its actions."""
        raise NotImplementedError

    def policy(self, q: ActionValues, reward: Table) -> Table:
        """Return the probability that the later self takes each action: softmax(beta * Q) here.

        `reward` is the immediate reward of each action. Only a greedy backup uses it, to set the
        scale on which ties are judged.
        """
        return q.softmax(self.beta, self.box).policy

    def play(self, q: ActionValues, reward: Table) -> tuple[Table, Array]:
        """Return the later self's policy, and each state's expected immediate reward under it."""
        policy = self.policy(q, reward)
        return policy, mean(policy, each(finite, reward))

    def smoothed(self, temperature: Array) -> "Backup":
        """Return a smooth backup that tends to this one as `temperature` falls to zero.

        A backup that is already smooth returns itself.
        """
        return self

    def smoothed_or_exact(self, temperature: Array) -> "Backup":
        """Return a backup that is smoothed at a positive `temperature`, and exact at zero.

        The result computes both forms and selects one, so the temperature may be traced. A backup
        that is already smooth returns itself.
        """
        return self


class Max(Backup):
    """The greedy backup: V = max_a Q, and the later self plays uniformly among its best actions."""

    smooth: ClassVar[bool] = False

    @property
    def sharpness(self) -> Array:
        return jnp.full_like(self.beta, jnp.inf)

    def value(self, q: ActionValues) -> Array:
        """Return V = max_a Q for each state."""
        return maximum(q.table)

    def policy(self, q: ActionValues, reward: Table) -> Table:
        """Return the uniform policy over the best actions. `reward` sets the scale for ties."""
        return greedy(q.table, reward)

    def smoothed(self, temperature: Array) -> Backup:
        """Return the `Soft` (logsumexp) backup with the inverse temperature beta / temperature."""
        return Soft(self.beta / temperature)

    def smoothed_or_exact(self, temperature: Array) -> Backup:
        """Return a backup that is the max where `temperature` is zero, and `smoothed` elsewhere."""
        frozen = jnp.broadcast_to(temperature == 0, self.beta.shape)
        return MaxWhere(self.beta, frozen, self.smoothed(jnp.where(frozen, 1, temperature)))


class Boltzmann(Backup):
    """The backup V = sum_a pi(a) Q(a), where the later self plays pi = softmax(beta * Q)."""

    convex: ClassVar[bool] = False

    def value(self, q: ActionValues) -> Array:
        """Return each state's mean Q under the policy softmax(beta * Q)."""
        softmax = q.softmax(self.beta, self.box)
        return softmax.top + mean(softmax.policy, softmax.gaps)


class Soft(Backup):
    """The maximum-entropy backup V = logsumexp(beta * Q) / beta.

    The later self plays softmax(beta * Q), and V is its mean Q plus a bonus of entropy / beta.
    """

    def value(self, q: ActionValues) -> Array:
        """Return V = logsumexp(beta * Q) / beta over the actions, for each state."""
        softmax = q.softmax(self.beta, self.box)
        return softmax.top + softmax.log_total / self.beta

    def play(self, q: ActionValues, reward: Table) -> tuple[Table, Array]:
        """Return softmax(beta * Q), and its expected immediate reward plus its entropy / beta."""
        softmax = q.softmax(self.beta, self.box)
        bonus = (softmax.log_total - mean(softmax.policy, softmax.logits)) / self.beta
        return softmax.policy, mean(softmax.policy, each(finite, reward)) + bonus


class MaxWhere(Backup):
    """A backup that acts as `Max` where `condition` is true, and as `otherwise` elsewhere."""

    condition: Bool[Array, "..."]
    otherwise: Backup

    @property
    def sharpness(self) -> Array:
        return jnp.where(self.condition, jnp.inf, self.otherwise.sharpness)

    def value(self, q: ActionValues) -> Array:
        """Return max_a Q where `condition` is true, and the V of the other backup elsewhere."""
        if isinstance(self.otherwise, Max):
            return maximum(q.table)
        return jnp.where(self.condition, maximum(q.table), self.otherwise.value(q))

    def policy(self, q: ActionValues, reward: Table) -> Table:
        """Return the greedy policy where `condition` is true, and the other backup's elsewhere."""
        return self.play(q, reward)[0]

    def play(self, q: ActionValues, reward: Table) -> tuple[Table, Array]:
        """Return the policy and its immediate payoff: by `Max` where `condition` is true.

        Elsewhere both come from the backup `otherwise`.
        """
        both = Max(self.beta).play(q, reward), self.otherwise.play(q, reward)
        return jax.tree.map(functools.partial(jnp.where, self.condition), *both)
