"""A discount, tabulated over time for a resolute plan."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from irlnx.kernels.actions import Table, each
from irlnx.kernels.backups import Backup, MaxWhere, scaled
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.softmax import ActionValues
from irlnx.pytree import Node, member


class Schedule(Node):
    """A discount d, tabulated over a resolute plan's times. Indexing it selects times.

    The plan is solved in current value, which is present value divided by d(t): `Q_t =
    reward_weight[t] * r + ratio[t] * P V_{t+1}`.

    Attributes:
        weight: d(t).
        ratio: d(t + 1) / d(t).
        reward_weight: 1, but 0 where d(t) = 0 and the discount is positive again later. It is None
            for a discount that never does that.
    """

    weight: Float[Array, "T *#B"]
    ratio: Float[Array, "T *#B"]
    reward_weight: Float[Array, "T *#B"] | None

    def __getitem__(self, times: Any) -> "Schedule":
        """Return the schedule at the given `times`: an integer, a slice or an array of indices."""
        return member(self, times)

    def __len__(self) -> int:
        """Return the number of times that the schedule tabulates."""
        return len(self.weight)

    def annuities(self, beyond: Array) -> Float[Array, "T *#B"]:
        """Return, for each time, the current value of a reward of 1 at every step from then on.

        `beyond` is the value of that stream of rewards just after the schedule's last time.
        """

        def earlier(later: Array, now: Schedule) -> tuple[Array, Array]:
            value = (1 if now.reward_weight is None else now.reward_weight) + now.ratio * later
            return value, value

        return lax.scan(earlier, beyond + jnp.zeros_like(self.ratio[0]), self, reverse=True)[1]

    def back_up(self, backup: Backup, reward: Table, expected: Table) -> tuple[Array, ActionValues]:
        """Return V and Q = reward_weight * reward + expected, at the time or times selected.

        `expected` is the discounted continuation, ratio * E[V(S')]. V is `backup` of Q, or max Q
        where the reward's weight is zero.
        """
        if (weight := self.reward_weight) is not None:
            backup = MaxWhere(backup.beta, weight == 0, backup)
            reward = scaled(reward, weight)
        q = ActionValues(each(jnp.add, reward, expected))
        return backup.value(q), q

    def step(
        self,
        expectation: Expectation,
        backup: Backup,
        reward: Table,
        later: Float[Array, "S *B"],
        keep: bool,
    ) -> tuple[Float[Array, "S *B"], ActionValues]:
        """Take one backward step from `later`, the next time's V, and return this time's V and Q.

        The schedule must already be indexed to this time. Set `keep` if the caller will read Q, so
        that the expectation is computed once and stored.
        """
        expectation = expectation.at_weight(self.reward_weight)
        expect = expectation.stored if keep else expectation.expect
        return self.back_up(backup, reward, expect(self.ratio * later))
