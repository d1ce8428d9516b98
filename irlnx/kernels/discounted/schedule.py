"""A discount, tabulated over time for a resolute plan."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from irlnx.kernels.actions import Table, each
from irlnx.kernels.backups import Backup, MaxWhere, finite
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.softmax import ActionValues
from irlnx.pytree import Node, member


class Schedule(Node):
    """In current value, Q_t = reward_weight[t] * r + ratio[t] * P V_{t+1}.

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
        return member(self, times)

    def __len__(self) -> int:
        return len(self.weight)

    def annuities(self, beyond: Array) -> Float[Array, "T *#B"]:
        """At each time the current value of a reward of 1 a step, given that after the last."""

        def earlier(later: Array, now: Schedule) -> tuple[Array, Array]:
            value = (1 if now.reward_weight is None else now.reward_weight) + now.ratio * later
            return value, value

        return lax.scan(earlier, beyond + jnp.zeros_like(self.ratio[0]), self, reverse=True)[1]

    def back_up(self, backup: Backup, reward: Table, expected: Table) -> tuple[Array, ActionValues]:
        """V and Q at these times, where `expected` is ratio * P V one step later."""
        if (weight := self.reward_weight) is not None:
            backup = MaxWhere(backup.beta, weight == 0, backup)
            reward = each(lambda r: jnp.where(r == -jnp.inf, r, weight * finite(r)), reward)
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
        """V and Q at one time, from V one step later. `keep` says that Q will be read."""
        expectation = expectation.at_weight(self.reward_weight)
        expect = expectation.stored if keep else expectation.expect
        return self.back_up(backup, reward, expect(self.ratio * later))
