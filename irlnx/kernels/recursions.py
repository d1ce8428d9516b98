"""Backward recursions over a finite number of steps, for each stance.

`reward` is [A, S, B], with -inf where an action is not allowed.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from irlnx.kernels.backups import Backup, bellman, finite
from irlnx.kernels.dynamics import ActionValues, Dynamics, Values
from irlnx.kernels.scan import scan
from irlnx.pytree import Node

Offsets = Float[Array, "S N B"]
"""One value for each distance 1..N from the self that is choosing."""


class Schedule(Node):
    """A discount over consecutive times, each field [time, B].

    In current value, Q_t = pays[t] * r + ratio[t] * P V_{t+1}. `pays` is 1, but where d(t) = 0 and
    the discount is positive again later; it is None for a discount that never does that.
    """

    weight: Any
    ratio: Any
    pays: Any | None

    def __getitem__(self, times: Any) -> "Schedule":
        return jax.tree.map(lambda x: x[times], self)

    def __len__(self) -> int:
        return len(self.weight)

    def apply(self, world: Dynamics, backup: Backup, reward: Array) -> tuple[Backup, Array]:
        """The backup and the reward that hold at these times."""
        if self.pays is None:
            return backup, reward
        return backup._with(sharp=self.pays == 0), world.mask(self.pays * finite(reward))


def resolute_value(
    world: Dynamics, backup: Backup, reward: ActionValues, schedule: Schedule, last: Values
) -> Values:
    """The current value at the schedule's first time, given the value `last` after its end."""

    def step(later: Array, now: Schedule) -> tuple[Array, None]:
        return bellman(world, *now.apply(world, backup, reward), now.ratio * later), None

    return scan(step, last, schedule, len(schedule), len(reward))[0]


def resolute_q(
    world: Dynamics, backup: Backup, reward: ActionValues, schedule: Schedule, last: Values
) -> Float[Array, "T A S B"]:
    """The current-value Q at each of the schedule's times."""

    def step(later: Array, now: Schedule) -> tuple[Array, Array]:
        backup_now, reward_now = now.apply(world, backup, reward)
        q = reward_now + world.expect(now.ratio * later)
        return backup_now.value(q), q

    return scan(step, last, schedule, len(schedule), len(reward))[1]


class Stance(Node):
    """How a self's offsets follow from those of its successors.

    The schedule covers times 0..N. The offset N stands for all later ones as well, so it feeds
    itself at the schedule's last ratio: that is how a geometric tail costs one number.
    """

    backup: Backup
    schedule: Schedule

    def continuation(self, later: Offsets) -> Float[Array, "S B"]:
        """What Q adds to the reward, before the expectation over successors."""
        raise NotImplementedError

    def offsets(self, world: Dynamics, reward: Array, q: Array, later: Offsets) -> Array:
        """This step's offsets."""
        raise NotImplementedError


class Naive(Stance):
    """Offset n is the current value of a resolute plan made n steps ago."""

    def continuation(self, later: Offsets) -> Float[Array, "S B"]:
        return self.schedule.ratio[0] * later[:, 0]

    def offsets(self, world: Dynamics, reward: Array, q: Array, later: Offsets) -> Array:
        ahead = self.schedule[1:]
        shifted = jnp.concatenate([later[:, 1:], later[:, -1:]], 1)
        backup, reward = ahead.apply(world, self.backup, reward[:, :, None])
        return bellman(world, backup, reward, ahead.ratio * shifted)


class Sophisticated(Stance):
    """Offset n is U_n: what later selves will really collect, weighted from d(n) on."""

    def continuation(self, later: Offsets) -> Float[Array, "S B"]:
        return later[:, 0]

    def offsets(self, world: Dynamics, reward: Array, q: Array, later: Offsets) -> Array:
        policy, payoff = self.backup.play(q, reward)
        shifted = jnp.concatenate([later[:, 1:], self.schedule.ratio[-1] * later[:, -1:]], 1)
        carried = (policy[:, :, None] * world.expect(shifted)).sum(0)
        return self.schedule.weight[1:] * payoff[:, None] + carried


def sweep(
    world: Dynamics, stance: Stance, reward: ActionValues, steps: int, keep: bool = True
) -> Array:
    """Q with `steps` decisions left, [A, S, B]; with `keep`, Q at every time, [steps, A, S, B]."""

    def q_from(later: Array) -> Array:
        return reward + world.expect(stance.continuation(later))

    def step(later: Array, _: None) -> tuple[Array, Array | None]:
        q = q_from(later)
        return stance.offsets(world, reward, q, later), q if keep else None

    n_actions, n_states, lanes = reward.shape
    nothing = jnp.zeros((n_states, len(stance.schedule) - 1, lanes), reward.dtype)
    if keep:
        return scan(step, nothing, None, steps, n_actions)[1]
    return q_from(scan(step, nothing, None, steps - 1, n_actions)[0])


def follow(world: Dynamics, policy: ActionValues, later: Values) -> Values:
    """E[later(S')] one step on under `policy`."""
    return (policy * world.expect(later)).sum(0)


def policy_value(
    world: Dynamics, play: Callable[[Array], tuple[Array, Array]], weights: Array, last: Values
) -> Values:
    """The sum of weights[t] * E[payoff at t], and then E[last]. `play(t)` is (policy, payoff)."""

    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, None]:
        time, weight = now
        policy, payoff = play(time)
        return weight * payoff + follow(world, policy, later), None

    steps = len(weights)
    return scan(step, last, (jnp.arange(steps), weights), steps, len(world.allowed))[0]
