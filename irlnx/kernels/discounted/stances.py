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
    """What one step of backward induction passes to the step before it: each state's values.

    Attributes:
        value: The state's discounted value to the self one step earlier, whose Q is r + P value.
        by_offset: The N further values from which that self computes what its own state is worth to
            the selves 1 to N steps before it.
    """

    value: Float[Array, "S *B"]
    by_offset: Float[Array, "S N *B"]


class Stance(Node):
    """The backward step of an agent whose selves discount the future from their own time.

    A state has N values. The value at offset n is what the state is worth to the self n steps
    earlier. A subclass says how those values follow from the values one step later.
    """

    backup: Backup

    @property
    def n_offsets(self) -> int:
        """The number N of values that a state keeps, one for each distance to an earlier self."""
        raise NotImplementedError

    @property
    def weights(self) -> Float[Array, "N *#B"] | None:
        """The factor on this step's reward in each of a state's N values, or None if all are 1.

        A state keeps a value for each earlier self who looks ahead to it, by how far ahead that is.
        """
        raise NotImplementedError

    def continuation(self, reward: Table, q: ActionValues, expected: Table) -> Continuation:
        """Return the values that this step passes back to the previous step of the induction.

        Args:
            reward: The immediate reward, [S, B] for each action.
            q: The Q of the self who acts at this step.
            expected: E[by_offset(S') | s, a] of the next step's values, [S, N, B] for each action.
        """
        raise NotImplementedError

    def ended(self, n_states: int, like: Table) -> Continuation:
        """Return an all-zero `Continuation` for `n_states`, as at the end of an episode.

        It has the batch axes and the dtype of the table `like`.
        """
        value = jnp.zeros((n_states, *like[0].shape[1:]), like[0].dtype)
        return Continuation(value, value[:, None].repeat(self.n_offsets, 1))

    def step(
        self, expectation: Expectation, given: Table, later: Continuation, invert: bool
    ) -> tuple[Continuation, ActionValues]:
        """Take one backward step from the `later` values, and return this step's values and Q.

        `given` is the reward. With `invert`, `given` is Q, and the reward that gives that Q is
        returned in the place of Q.
        """
        found = each(jnp.subtract if invert else jnp.add, given, expectation.stored(later.value))
        reward, q = (found, given) if invert else (given, found)
        q = ActionValues(q)
        expected = expectation.at_weight(self.weights).stored(later.by_offset)
        continuation = self.continuation(reward, q, expected)
        return continuation, ActionValues(found) if invert else q


class Naive(Stance):
    """The backward step of a naive agent, who expects later selves to keep to its plan.

    A state's value at offset n is its current value in the resolute plan made n steps earlier.

    Attributes:
        schedule: The discount at times 0 to N. Offset N stands for all later offsets as well, so it
            feeds itself at the last ratio: that is how a geometric tail costs one number.
    """

    schedule: Schedule

    @property
    def n_offsets(self) -> int:
        """The number N of earlier selves' plans for which each state keeps a value."""
        return len(self.schedule) - 1

    @property
    def weights(self) -> Float[Array, "N *#B"] | None:
        """The weight, 0 or 1, of this step's reward in each earlier plan; or None if all are 1."""
        return self.schedule[1:].reward_weight

    def continuation(self, reward: Table, q: ActionValues, expected: Table) -> Continuation:
        """Back up each earlier self's plan by one step, and return the values for the step before.

        `expected` is the discounted next value in each plan. Each plan makes its own choice here,
        so the present self's `q` is not used.
        """
        times = self.schedule[1:]
        values, _ = times.back_up(self.backup, _for_each_offset(reward), expected)
        shifted = jnp.concatenate([values[:, 1:], values[:, -1:]], 1)
        return Continuation(self.schedule.ratio[0] * values[:, 0], times.ratio * shifted)


class LinearDiscount(Node):
    """A discount that is computed by a linear recurrence over N terms.

    Attributes:
        weight: The weight in each term of a reward that is one step ahead.
    """

    weight: Float[Array, "N *#B"]

    def earlier(self, terms: Float[Array, "S N *B"]) -> Continuation:
        """Discount each state's N `terms` by one more step, and return them as a `Continuation`.

        The terms are the state's future rewards, weighted by each term of the discount's
        recurrence. In the result, `value` is the state's discounted value to the self one step
        earlier, and `by_offset` has the terms that the next backward step needs.
        """
        raise NotImplementedError


class Tabulated(LinearDiscount):
    """A discount listed as d(1), ..., d(N), with one term for each distance n to an earlier self.

    The distance is called the offset. Beyond the last offset, d falls geometrically at `rate`.
    """

    rate: Float[Array, "*#B"]

    def earlier(self, terms: Float[Array, "S N *B"]) -> Continuation:
        """Shift a state's values to the selves 1 to N steps earlier, for the previous step.

        In the `Continuation`, `value` is the first of the `terms`, and `by_offset` has the others
        shifted down by one place. Its last place is `rate` times the last term, for the geometric
        tail.
        """
        shifted = jnp.concatenate([terms[:, 1:], self.rate * terms[:, -1:]], 1)
        return Continuation(terms[:, 0], shifted)


class SumOfExponentials(LinearDiscount):
    """The discount d(t) = sum(weight * (1 - decay)^(t - 1)), with a term for each exponential."""

    decay: Float[Array, "N *#B"]

    def earlier(self, terms: Float[Array, "S N *B"]) -> Continuation:
        """Move `terms`, a state's future rewards summed under each exponential, one step back.

        In the resulting `Continuation`, `value` is the sum of the terms, which is the state's value
        to the self one step earlier. Its `by_offset` has each term discounted one more step, by its
        own 1 - decay.
        """
        # A rate of 1 - decay, rounded once, would be wrong in the same direction at every step.
        return Continuation(terms.sum(1), terms - self.decay * terms)


class Sophisticated(Stance):
    """The backward step of a sophisticated agent, who predicts what its later selves really do.

    A state's value at offset n is the rewards that those selves collect, weighted from d(n) on.
    """

    discount: LinearDiscount

    @property
    def n_offsets(self) -> int:
        """The number N of values that each state keeps: one for each term of the discount."""
        return len(self.discount.weight)

    @property
    def weights(self) -> Float[Array, "N *#B"]:
        """The weight of this step's reward in each of the discount's N terms."""
        return self.discount.weight

    def continuation(self, reward: Table, q: ActionValues, expected: Table) -> Continuation:
        """Return the values for the step before, when this self plays the backup's policy for `q`.

        `expected` is E[by_offset(S') | s, a] of the next step's values.
        """
        return self.evaluate(*self.backup.play(q, reward), expected)

    def evaluate(
        self, policy: Table, payoff: Float[Array, "S *B"], expected: Table
    ) -> Continuation:
        """Take one backward step of evaluating `policy`, for all the earlier selves at once.

        The result has each state's value to the previous self, and the values for the selves before
        it.

        Args:
            policy: What the self at this step plays.
            payoff: Its expected immediate reward in each state.
            expected: E[by_offset(S') | s, a] of the next step's values.
        """
        weight = self.discount.weight
        policy = _for_each_offset(policy)
        return self.discount.earlier(evaluation_step(weight, payoff[:, None], policy, expected))


class PartlyNaive(Stance):
    """The backward step of an agent who is mistaken about its later selves' discount.

    It predicts that they act as sophisticated agents with the `believed` discount, and values what
    they would do with its `own`. A state's offsets are laid out as the offsets of `own`, then the
    value under `believed`, and then the offsets of `believed`.
    """

    own: Sophisticated
    believed: Sophisticated

    @property
    def n_offsets(self) -> int:
        """The number of values that each state keeps: both discounts' offsets, and one more."""
        return self.own.n_offsets + 1 + self.believed.n_offsets

    @property
    def weights(self) -> Float[Array, "N *#B"]:
        """The weight of this step's reward in each of the values that a state keeps.

        They are the weights of the agent's own discount, then 1, then those of the discount that it
        ascribes to its later selves.
        """
        own, believed = self.own.weights, self.believed.weights
        batch = jnp.broadcast_shapes(own.shape[1:], believed.shape[1:])
        parts = own, jnp.ones_like(own[:1]), believed
        return jnp.concatenate([jnp.broadcast_to(x, (len(x), *batch)) for x in parts])

    def continuation(self, reward: Table, q: ActionValues, expected: Table) -> Continuation:
        """Return the values for the step before, when this self acts on the believed discount.

        The predicted policy comes from the believed values in `expected`, and not from `q`. It is
        then evaluated under both discounts.
        """
        n = self.own.n_offsets
        theirs = ActionValues(map_actions(lambda r, x: r + x[:, n], reward, expected))
        play = self.backup.play(theirs, reward)
        own = self.own.evaluate(*play, map_actions(lambda x: x[:, :n], expected))
        believed = self.believed.evaluate(*play, map_actions(lambda x: x[:, n + 1 :], expected))
        parts = [own.by_offset, believed.value[:, None], believed.by_offset]
        return Continuation(own.value, jnp.concatenate(parts, 1))


def _for_each_offset(table: Table) -> Table:
    """Reshape each action's array from [S, B] to [S, 1, B], to broadcast over the offsets."""
    return map_actions(lambda x: x[:, None], table)
