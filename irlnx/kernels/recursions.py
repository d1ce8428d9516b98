"""Backward recursions over a finite number of steps, for each stance.

`reward` is a table of [S, B] arrays, with -inf where an action is not allowed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from irlnx.kernels.actions import Table, each, from_scan, mean
from irlnx.kernels.backups import Backup, finite
from irlnx.kernels.dynamics import Dynamics, Values
from irlnx.kernels.layers import Layer, store
from irlnx.kernels.matrices import take
from irlnx.kernels.scan import USUAL, scan
from irlnx.pytree import Node, member

See = Callable[[Table, Array], Any]
"""What to keep of Q at a time. It is computed inside the loop, so Q itself need not be stored."""


def unseen(q: Table, time: Array) -> None:
    """Keep nothing."""


class Schedule(Node):
    """A discount over consecutive times, each field [time, B].

    In current value, Q_t = pays[t] * r + ratio[t] * P V_{t+1}. `pays` is 1, but where d(t) = 0 and
    the discount is positive again later; it is None for a discount that never does that.
    """

    weight: Any
    ratio: Any
    pays: Any | None

    def __getitem__(self, times: Any) -> "Schedule":
        return member(self, times)

    def __len__(self) -> int:
        return len(self.weight)

    def back_up(self, backup: Backup, reward: Table, ahead: Table) -> tuple[Array, Table]:
        """V and Q at these times, where `ahead` is ratio * P V one step later."""
        if (pays := self.pays) is not None:
            backup = backup._with(sharp=pays == 0)
            reward = each(lambda r: jnp.where(r == -jnp.inf, r, pays * finite(r)), reward)
        q = each(jnp.add, reward, ahead)
        return backup.value(q), q

    def step(
        self, world: Dynamics, backup: Backup, reward: Table, later: Values
    ) -> tuple[Array, Table]:
        """V and Q at one time, from V one step later."""
        return self.back_up(backup, reward, world.expect(self.ratio * later))


def resolute(
    world: Dynamics, backup: Backup, reward: Table, schedule: Schedule, last: Values, see: See
) -> tuple[Values, Any]:
    """V at the schedule's first time, given `last` after its end, and `see` of each time's Q."""

    def step(later: Array, now: tuple[Schedule, Array]) -> tuple[Array, Any]:
        value, q = now[0].step(world, backup, reward, later)
        return value, see(q, now[1])

    if backup.kind != "max":
        # Recomputing the odds is faster than storing them: the backward pass keeps only V.
        step = jax.checkpoint(step, prevent_cse=False)
    # Unless Q is looked at, a step keeps V and at most a byte more, however many actions there are.
    steps, lean = len(schedule), see is unseen and world.n_actions <= 8
    return scan(
        step, last, (schedule, jnp.arange(steps)), steps, 2 if lean else USUAL * world.n_actions
    )


class Outlook(NamedTuple):
    """What a state holds for the self one step before it.

    Attributes:
        next: What that self's Q adds to its reward, [S, B].
        offsets: What its own offsets 1..N add to the reward, [S, N, B].
    """

    next: Array
    offsets: Array


class Stance(Node):
    """How a self's offsets, one for each distance from an earlier self, follow from later ones."""

    backup: Backup

    def outlook(self, reward: Table, q: Table, ahead: Table) -> Outlook:
        """From this self's reward and Q, and the expected `offsets` of its successors."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """N."""
        raise NotImplementedError

    def blank(self, rows: int, like: Array) -> Outlook:
        """The outlook of states with nothing to come, with the lanes of `like`."""
        shape = (rows, self.width, like.shape[-1])
        return Outlook(jnp.zeros(shape[::2], like.dtype), jnp.zeros(shape, like.dtype))

    def step(
        self, expect: Callable[[Array], Table], given: Table, later: Outlook, invert: bool
    ) -> tuple[Outlook, Table]:
        """This outlook and Q, given the reward; or with `invert`, the reward given Q."""
        found = each(jnp.subtract if invert else jnp.add, given, expect(later.next))
        reward, q = (found, given) if invert else (given, found)
        return self.outlook(reward, q, expect(later.offsets)), found


class Naive(Stance):
    """Offset n is the current value of a resolute plan made n steps ago.

    Attributes:
        schedule: Times 0..N. The offset N stands for all later ones as well, so it feeds itself at
            the last ratio: that is how a geometric tail costs one number.
    """

    schedule: Schedule

    @property
    def width(self) -> int:
        return len(self.schedule) - 1

    def outlook(self, reward: Table, q: Table, ahead: Table) -> Outlook:
        times = self.schedule[1:]
        values, _ = times.back_up(self.backup, each(lambda r: r[:, None], reward), ahead)
        shifted = jnp.concatenate([values[:, 1:], values[:, -1:]], 1)
        return Outlook(self.schedule.ratio[0] * values[:, 0], times.ratio * shifted)


class Predicting(Stance):
    """A stance that values what later selves will really collect, which is linear in d."""

    def outlook(self, reward: Table, q: Table, ahead: Table) -> Outlook:
        return self.valued(*self.backup.play(q, reward), ahead)

    def valued(self, policy: Table, payoff: Array, ahead: Table) -> Outlook:
        """The outlook of a self that plays `policy`, and so collects `payoff` now."""
        onward = mean(each(lambda p: p[:, None], policy), ahead)
        return self.weighed(payoff[:, None], onward)

    def weighed(self, payoff: Array, onward: Array) -> Outlook:
        """From this step's expected payoff, and the offsets expected after it."""
        raise NotImplementedError


class Sophisticated(Predicting):
    """Offset n is U_n: what later selves collect, weighted from d(n) on. See `Naive.schedule`."""

    schedule: Schedule

    @property
    def width(self) -> int:
        return len(self.schedule) - 1

    def weighed(self, payoff: Array, onward: Array) -> Outlook:
        u = self.schedule.weight[1:] * payoff + onward
        return Outlook(u[:, 0], jnp.concatenate([u[:, 1:], self.schedule.ratio[-1] * u[:, -1:]], 1))


class Modal(Predicting):
    """Sophisticated, with d(t) = sum(weight * (1 - decay)^(t - 1)): an offset for each term."""

    weight: Array
    decay: Array

    @property
    def width(self) -> int:
        return len(self.weight)

    def weighed(self, payoff: Array, onward: Array) -> Outlook:
        u = self.weight * payoff + onward
        # A rate of 1 - decay, rounded once, would be wrong in the same direction at every step.
        return Outlook(u.sum(1), u - self.decay * u)


class PartlyNaive(Stance):
    """Values with `own` what later selves would do if they were `believed`.

    Its offsets are those of `own`, then the `next` of `believed`, then the offsets of `believed`.
    """

    own: Predicting
    believed: Predicting

    @property
    def width(self) -> int:
        return self.own.width + 1 + self.believed.width

    def outlook(self, reward: Table, q: Table, ahead: Table) -> Outlook:
        n = self.own.width
        play = self.backup.play(each(lambda r, x: r + x[:, n], reward, ahead), reward)
        mine = self.own.valued(*play, each(lambda x: x[:, :n], ahead))
        theirs = self.believed.valued(*play, each(lambda x: x[:, n + 1 :], ahead))
        parts = [mine.offsets, theirs.next[:, None], theirs.offsets]
        return Outlook(mine.next, jnp.concatenate(parts, 1))


def sweep(
    world: Dynamics, stance: Stance, given: Table, steps: int, see: See, invert: bool = False
) -> tuple[Outlook, Any]:
    """The outlook with `steps` decisions left, and `see` of each time's Q."""

    def step(later: Outlook, time: Array) -> tuple[Outlook, Any]:
        outlook, found = stance.step(world.expect, given, later, invert)
        return outlook, see(found, time)

    blank = stance.blank(len(given[0]), given[0])
    return scan(step, blank, jnp.arange(steps), steps, USUAL * world.n_actions)


def acyclic(world: Dynamics, stance: Stance, given: Table, depth: int, invert: bool) -> Table:
    """Q from the reward in an acyclic world; or with `invert`, the reward from Q.

    With layers each transition is visited once. Without, sweeping all states settles them in turn.
    """
    if world.layers is None:
        later, _ = sweep(world, stance, given, depth - 1, unseen, invert)
        return stance.step(world.expect, given, later, invert)[1]

    # A layer is stored at the start of the next step. Were it stored after being read from, the
    # gradient would copy all that is known at every step.
    def step(carry: tuple[Outlook, Outlook, Array], layer: Layer) -> tuple[Any, Table]:
        known, latest, start = carry
        known = jax.tree.map(lambda x, rows: store(x, rows, start), known, latest)
        outlook, found = stance.step(layer.expect, each(layer.select, given), known, invert)
        return (known, outlook, layer.start), found

    layers, position = world.layers
    count, width = layers.states.shape
    blank = stance.blank(count * width, given[0]), stance.blank(width, given[0]), layers.start[0]
    _, found = jax.lax.scan(step, blank, layers, reverse=True)
    return each(lambda x: take(x.reshape(-1, x.shape[-1]), position), from_scan(found))


def policy_value(
    world: Dynamics, play: Callable[[Array], tuple[Table, Array]], weights: Array, last: Values
) -> Values:
    """The sum of weights[t] * E[payoff at t], and then E[last]. `play(t)` is (policy, payoff)."""

    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, None]:
        time, weight = now
        policy, payoff = play(time)
        return weight * payoff + mean(policy, world.expect(later)), None

    steps = len(weights)
    return scan(step, last, (jnp.arange(steps), weights), steps, USUAL * world.n_actions)[0]
