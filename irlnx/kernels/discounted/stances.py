"""The backward step of a naive or a sophisticated agent.

Each self weighs the future by its own distance from it. So a state has N values, and value n is
what the state is worth to the self n steps earlier. The index n is called the offset.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from irlnx.kernels.actions import Table, each, map_actions
from irlnx.kernels.backups import Backup
from irlnx.kernels.discounted.evaluation import evaluation_step
from irlnx.kernels.discounted.schedule import Schedule
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.softmax import ActionValues
from irlnx.pytree import Node


class Continuation(NamedTuple):
    """The values of each state that the backward step before it needs.

    Attributes:
        value: The value to the self one step earlier, whose Q is r + P value.
        by_offset: The values from which that self's own offsets 1 to N are computed.
    """

    value: Float[Array, "S *B"]
    by_offset: Float[Array, "S N *B"]


class Stance(Node):
    """How a self values a state, given how later selves do."""

    backup: Backup

    @property
    def n_offsets(self) -> int:
        """N."""
        raise NotImplementedError

    @property
    def weights(self) -> Float[Array, "N *#B"] | None:
        """The weight of this step's reward in each offset, or None if it is 1 in all."""
        raise NotImplementedError

    def continuation(self, reward: Table, q: ActionValues, expected: Table) -> Continuation:
        """From this self's reward and Q, [S, B], and E[by_offset(S') | s, a], [S, N, B]."""
        raise NotImplementedError

    def ended(self, n_states: int, like: Table) -> Continuation:
        """The continuation of states with nothing to come, with the batch and dtype of `like`."""
        value = jnp.zeros((n_states, *like[0].shape[1:]), like[0].dtype)
        return Continuation(value, value[:, None].repeat(self.n_offsets, 1))

    def step(
        self, expectation: Expectation, given: Table, later: Continuation, invert: bool
    ) -> tuple[Continuation, ActionValues]:
        """The continuation and Q, `given` the reward; or with `invert`, the reward `given` Q."""
        found = each(jnp.subtract if invert else jnp.add, given, expectation.stored(later.value))
        reward, q = (found, given) if invert else (given, found)
        q = ActionValues(q)
        expected = expectation.at_weight(self.weights).stored(later.by_offset)
        continuation = self.continuation(reward, q, expected)
        return continuation, ActionValues(found) if invert else q


class Naive(Stance):
    """Offset n is the current value of the resolute plan that was made n steps earlier.

    Attributes:
        schedule: Times 0 to N. Offset N stands for all later ones as well, so it feeds itself at
            the last ratio: that is how a geometric tail costs one number.
    """

    schedule: Schedule

    @property
    def n_offsets(self) -> int:
        return len(self.schedule) - 1

    @property
    def weights(self) -> Float[Array, "N *#B"] | None:
        return self.schedule[1:].reward_weight

    def continuation(self, reward: Table, q: ActionValues, expected: Table) -> Continuation:
        times = self.schedule[1:]
        values, _ = times.back_up(self.backup, _for_each_offset(reward), expected)
        shifted = jnp.concatenate([values[:, 1:], values[:, -1:]], 1)
        return Continuation(self.schedule.ratio[0] * values[:, 0], times.ratio * shifted)


class LinearDiscount(Node):
    """A discount as a linear recurrence over N terms, each with its `weight` at one step ahead."""

    weight: Float[Array, "N *#B"]

    def earlier(self, terms: Float[Array, "S N *B"]) -> Continuation:
        """The terms' values, as the self one step earlier sees them."""
        raise NotImplementedError


class Tabulated(LinearDiscount):
    """Term n has the weight d(n). After the last, d falls geometrically at `rate`."""

    rate: Float[Array, "*#B"]

    def earlier(self, terms: Float[Array, "S N *B"]) -> Continuation:
        shifted = jnp.concatenate([terms[:, 1:], self.rate * terms[:, -1:]], 1)
        return Continuation(terms[:, 0], shifted)


class SumOfExponentials(LinearDiscount):
    """d(t) = sum(weight * (1 - decay)^(t - 1)), with a term for each exponential."""

    decay: Float[Array, "N *#B"]

    def earlier(self, terms: Float[Array, "S N *B"]) -> Continuation:
        # A rate of 1 - decay, rounded once, would be wrong in the same direction at every step.
        return Continuation(terms.sum(1), terms - self.decay * terms)


class Sophisticated(Stance):
    """Offset n is U_n: what later selves really collect, weighted from d(n) on."""

    discount: LinearDiscount

    @property
    def n_offsets(self) -> int:
        return len(self.discount.weight)

    @property
    def weights(self) -> Float[Array, "N *#B"]:
        return self.discount.weight

    def continuation(self, reward: Table, q: ActionValues, expected: Table) -> Continuation:
        return self.evaluate(*self.backup.play(q, reward), expected)

    def evaluate(
        self, policy: Table, payoff: Float[Array, "S *B"], expected: Table
    ) -> Continuation:
        """The continuation of a self that plays `policy`, and so collects `payoff` now."""
        weight, policy = self.discount.weight, _for_each_offset(policy)
        return self.discount.earlier(evaluation_step(weight, payoff[:, None], policy, expected))


class PartlyNaive(Stance):
    """Values with its `own` discount what later selves would do if theirs were `believed`.

    Its offsets are those of `own`, then the value of `believed`, then the offsets of `believed`.
    """

    own: Sophisticated
    believed: Sophisticated

    @property
    def n_offsets(self) -> int:
        return self.own.n_offsets + 1 + self.believed.n_offsets

    @property
    def weights(self) -> Float[Array, "N *#B"]:
        own, believed = self.own.weights, self.believed.weights
        batch = jnp.broadcast_shapes(own.shape[1:], believed.shape[1:])
        parts = own, jnp.ones_like(own[:1]), believed
        return jnp.concatenate([jnp.broadcast_to(x, (len(x), *batch)) for x in parts])

    def continuation(self, reward: Table, q: ActionValues, expected: Table) -> Continuation:
        n = self.own.n_offsets
        theirs = ActionValues(map_actions(lambda r, x: r + x[:, n], reward, expected))
        play = self.backup.play(theirs, reward)
        own = self.own.evaluate(*play, map_actions(lambda x: x[:, :n], expected))
        believed = self.believed.evaluate(*play, map_actions(lambda x: x[:, n + 1 :], expected))
        parts = [own.by_offset, believed.value[:, None], believed.by_offset]
        return Continuation(own.value, jnp.concatenate(parts, 1))


def _for_each_offset(table: Table) -> Table:
    """From [S, B] to [S, 1, B]."""
    return map_actions(lambda x: x[:, None], table)
