"""Backward recursions over a finite number of steps, for each stance.

`reward` is a table of [S, B] arrays, with -inf where an action is not allowed.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from irlnx.kernels.actions import Table, each, from_scan, mean
from irlnx.kernels.backups import Backup, finite
from irlnx.kernels.dynamics import Dynamics, Values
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

    def step(
        self, world: Dynamics, backup: Backup, reward: Table, later: Values
    ) -> tuple[Array, Table]:
        """V and Q at these times, from V one step later."""
        if (pays := self.pays) is not None:
            backup = backup._with(sharp=pays == 0)
            reward = each(lambda r: jnp.where(r == -jnp.inf, r, pays * finite(r)), reward)
        q = world.backed_up(reward, self.ratio * later)
        return backup.value(q), q


def resolute(
    world: Dynamics, backup: Backup, reward: Table, schedule: Schedule, last: Values, keep: bool
) -> tuple[Values, Table | None]:
    """V at the schedule's first time, given `last` after its end; with `keep`, Q at every time."""

    def step(later: Array, now: Schedule) -> tuple[Array, Table | None]:
        value, q = now.step(world, backup, reward, later)
        return value, q if keep else None

    value, q = scan(step, last, schedule, len(schedule), world.n_actions)
    return value, from_scan(q) if keep else None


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

    def offsets(self, world: Dynamics, reward: Table, q: Table, later: Offsets) -> Array:
        """This step's offsets."""
        raise NotImplementedError


class Naive(Stance):
    """Offset n is the current value of a resolute plan made n steps ago."""

    def continuation(self, later: Offsets) -> Float[Array, "S B"]:
        return self.schedule.ratio[0] * later[:, 0]

    def offsets(self, world: Dynamics, reward: Table, q: Table, later: Offsets) -> Array:
        shifted = jnp.concatenate([later[:, 1:], later[:, -1:]], 1)
        reward = each(lambda r: r[:, None], reward)
        return self.schedule[1:].step(world, self.backup, reward, shifted)[0]


class Sophisticated(Stance):
    """Offset n is U_n: what later selves will really collect, weighted from d(n) on."""

    def continuation(self, later: Offsets) -> Float[Array, "S B"]:
        return later[:, 0]

    def offsets(self, world: Dynamics, reward: Table, q: Table, later: Offsets) -> Array:
        policy, payoff = self.backup.play(q, reward)
        shifted = jnp.concatenate([later[:, 1:], self.schedule.ratio[-1] * later[:, -1:]], 1)
        carried = mean(each(lambda p: p[:, None], policy), world.expect(shifted))
        return self.schedule.weight[1:] * payoff[:, None] + carried


def sweep(world: Dynamics, stance: Stance, reward: Table, steps: int, keep: bool) -> Table:
    """Q with `steps` decisions left; with `keep`, Q at every time."""

    def step(later: Array, _: None) -> tuple[Array, Table | None]:
        q = world.backed_up(reward, stance.continuation(later))
        return stance.offsets(world, reward, q, later), q if keep else None

    n_states, lanes = reward[0].shape
    nothing = jnp.zeros((n_states, len(stance.schedule) - 1, lanes), reward[0].dtype)
    later, q = scan(step, nothing, None, steps if keep else steps - 1, world.n_actions)
    return from_scan(q) if keep else world.backed_up(reward, stance.continuation(later))


def policy_value(
    world: Dynamics, play: Callable[[Array], tuple[Table, Array]], weights: Array, last: Values
) -> Values:
    """The sum of weights[t] * E[payoff at t], and then E[last]. `play(t)` is (policy, payoff)."""

    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, None]:
        time, weight = now
        policy, payoff = play(time)
        return weight * payoff + mean(policy, world.expect(later)), None

    steps = len(weights)
    return scan(step, last, (jnp.arange(steps), weights), steps, world.n_actions)[0]
