"""One agent in one world: stance, backup, discount and kind of time, composed from the kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from irlnx.discounts import Discount
from irlnx.kernels import fixed_points, recursions, stationary
from irlnx.kernels.actions import Table, each, highest, split, stack
from irlnx.kernels.backups import Backup, finite, greedy
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.fixed_points import Status
from irlnx.model import Agent
from irlnx.parameters import broadcast_batches
from irlnx.planning import lanes
from irlnx.planning.timing import Timing, modes, offsets
from irlnx.pytree import cast


class Moment(NamedTuple):
    """What a solve knows at one time, which is None if Q has no time axis.

    Q is `q` plus `level`, which is common to all states and actions, so choices need only `q`.
    """

    q: Table
    greedy: Table
    time: Array | None = None
    level: Any = 0.0


View = Callable[[Moment], Any]
"""What is wanted of each moment."""


class _Seen(NamedTuple):
    view: Any
    q: Table
    sound: Array


class Layout:
    """A problem's batch as lanes. It is built and used inside `jit`."""

    def __init__(self, world: Dynamics, reward: Array, agent: Agent, timing: Timing) -> None:
        self.world, self.timing, self.dtype = world, timing, reward.dtype
        self.agent: Any = cast(agent, self.dtype)
        shapes = {"the reward": reward.shape[:-2], "the agent": agent.batch_shape}
        self.batch = broadcast_batches(shapes)
        self.beta = lanes.to_lanes(self.agent.beta, self.batch, 0)

    def shown(self, q: Array) -> Array:
        """Q as the caller sees it."""
        return q

    def sound(self, q: Table, allowed: Array) -> Array:
        """Where every allowed action has a finite Q."""
        return ~highest(each(lambda x, ok: ok[:, None] & ~jnp.isfinite(x), q, split(allowed)))

    def checked(self, status: Status, sound: Array) -> Status:
        """A status for each lane, failed where the discount diverges or a value is not `sound`."""
        sound = sound.reshape(-1, sound.shape[-1]).all(0)
        for timing, discount in (
            (self.timing, self.agent.discount),
            (self.timing.believed, self.agent._believed),
        ):
            if timing is not None and timing.endless:
                sound &= lanes.to_lanes(jnp.asarray(discount.summable), self.batch, 0)
        status = status._replace(converged=status.converged & sound)
        return Status(*(jnp.broadcast_to(x, sound.shape) for x in status))

    def report(self, status: Status) -> Status:
        """A status for each lane, as one for each member of the batch."""
        return Status(*(x.reshape(self.batch) for x in status))


class Planner(Layout):
    """An agent with a discount."""

    def __init__(self, world: Dynamics, reward: Array, agent: Agent, timing: Timing) -> None:
        super().__init__(world, reward, agent, timing)
        self.discount = self.agent.discount
        self.backup = Backup(agent.backup, self.beta)
        self.reward = self.tabled(reward)

    def cool(self, temperature: Array) -> None:
        """Stand in for `"max"` with soft later selves, at beta / temperature."""
        self.backup = Backup("soft", self.beta / temperature)

    def tabled(self, array: Array) -> Table:
        """[..., S, A] in the kernels' layout: 0 in terminal states, -inf where not allowed."""
        array = jnp.broadcast_to(array, self.batch + array.shape[-2:])
        table = each(lambda x: lanes.to_lanes(x, self.batch, 1), split(array, -1))
        return self.world.mask(each(lambda x: jnp.where(self.world.terminal[:, None], 0, x), table))

    def plan(self, view: View) -> tuple[Any, Status]:
        """`view` at each time, stacked, and a status that fails each lane not to be trusted."""
        seen, status = self._solve(self.timing, view)
        if self.timing.fitted:
            shorter, _ = self._solve(self.timing.shortened(), view)
            status &= truncation(stack(seen.q), stack(shorter.q))
        return seen.view, self.checked(status, seen.sound)

    def stance(self) -> recursions.Stance:
        """The agent's stance, with as few offsets as its discount allows."""
        # Under exponential discounting the stances agree, and the naive one has no jumps.
        naive = self.agent.stance == "naive" or self._consistent

        def under(discount: Any, timing: Timing) -> Any:
            facts = discount, timing, self.agent.stance, self.dtype.itemsize
            if modes(*facts):
                terms = lanes.exponentials(discount.k, timing.look, self.batch)
                return recursions.Modal(self.backup, *terms)
            times = lanes.schedule(discount, offsets(*facts) + 1, self.batch, self.dtype)
            return (recursions.Naive if naive else recursions.Sophisticated)(self.backup, times)

        own = under(self.discount, self.timing)
        if self.timing.believed is None:
            return own
        believed = under(self.agent._believed, self.timing.believed)
        return recursions.PartlyNaive(self.backup, own, believed)

    def discount_at(self, member: str, times: Any, discount: Discount | None = None) -> Array:
        """One of a discount's functions of time, as [*times, lanes]. By default the agent's own."""
        times = jnp.asarray(times, self.dtype)
        values = (discount or self.discount)._over_batch(lambda one: getattr(one, member)(times))
        return lanes.to_lanes(values.astype(self.dtype), self.batch, times.ndim)

    @property
    def _consistent(self) -> bool:
        return self.discount.geometric_from == 0 and self.timing.believed is None

    def _see(self, view: View, now: Moment) -> _Seen:
        whole = each(lambda x: x + now.level, now.q)
        return _Seen(view(now), whole, self.sound(whole, self.world.allowed))

    def _solve(self, timing: Timing, view: View) -> tuple[_Seen, Status]:
        kind, depth, stance = timing.kind, timing.depth, self.agent.stance

        def see(q: Table, time: Array | None = None) -> _Seen:
            return self._see(view, Moment(q, greedy(q, self.reward), time))

        # Layers visit each transition once, but carry an offset for each step before a tail.
        layered = kind == "acyclic" and self.world.layers is not None
        layered &= self.discount.geometric_from is not None
        as_resolute = self._consistent or (stance == "naive" and kind != "horizon")
        if stance == "resolute" or (as_resolute and not layered):
            return self._resolute(timing.look, view)
        if depth is None:
            q, best, status = self._equilibrium(timing)
            return self._see(view, Moment(q, best)), status
        problem = (self.world, self.stance(), self.reward, depth)
        if kind == "horizon":
            return recursions.sweep(*problem, see)[1], fixed_points.exact(self.dtype)
        return see(recursions.acyclic(*problem, invert=False)), fixed_points.exact(self.dtype)

    def _resolute(self, look: int, view: View) -> tuple[_Seen, Status]:
        """The resolute Q at each time asked for. With no time axis it is Q_0, the naive one."""
        rows = self.timing.rows or 1
        # A state met at the last time asked for still has all of its own future ahead.
        end = rows if self.timing.kind == "horizon" else rows - 1 + look
        if self.timing.tail == "exact":
            end = max(rows, look)
        end = max(rows, min(end, self.discount.reach or end))
        last, status = jnp.zeros_like(self.reward[0]), fixed_points.exact(self.dtype)
        problem = self.world, self.backup, self.reward
        times = lanes.schedule(self.discount, end, self.batch, self.dtype)
        levels = jnp.zeros_like(times.ratio)
        if self.timing.tail != "none":
            solve = functools.partial(stationary.stationary_value, self.world)
            rate = self.discount_at("tail_rate", end)
            last, level, status = by_lane(solve, self.backup, self.reward, rate)
            levels = level * lax.cumprod(times.ratio, reverse=True)
        if end > rows:
            last, _ = recursions.resolute(*problem, times[rows:], last, recursions.unseen)
        alive = self.discount_at("log_weight", jnp.arange(rows)) > -jnp.inf

        def see(q: Table, time: Array | None) -> _Seen:
            level, timed = levels[0 if time is None else time], self.agent.stance == "resolute"
            if timed and times.pays is None:  # Once d has ended for good, nothing is left to value.
                q, level = _scaled(q, alive[time]), level * alive[time]
            best = greedy(q, self.reward)
            if timed and not self.agent.rescale:
                unit = jnp.where(alive[time], times.weight[time], 1)
                q, level = _scaled(q, unit), level * unit
            return self._see(view, Moment(q, best, time, level))

        if self.timing.rows is None:
            return see(times[0].step(*problem, last)[1], None), status
        return recursions.resolute(*problem, times[:rows], last, see)[1], status

    def _equilibrium(self, timing: Timing) -> tuple[Table, Table, Status]:
        def weighed(discount: Discount, timing: Timing) -> tuple[Array, Array | None]:
            look, tailed = timing.look, timing.tail != "none"
            weights = self.discount_at("weight", jnp.arange(1, look + 1), discount)
            return weights, self.discount_at("tail_rate", look, discount) if tailed else None

        def solve(backup: Backup, reward: Table, own: Any, believed: Any) -> Any:
            selves = stationary.Selves(self.world, backup, reward, *own)
            return selves.equilibrium() if believed is None else selves.misled_by(*believed)

        believed = timing.believed and weighed(self.agent._believed, timing.believed)
        return by_lane(solve, self.backup, self.reward, weighed(self.discount, timing), believed)


def _scaled(q: Table, factor: Any) -> Table:
    return each(lambda x: jnp.where(x == -jnp.inf, x, factor * finite(x)), q)


def by_lane(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` of each lane by itself, for solvers whose steps differ from lane to lane."""
    count = max(leaf.shape[-1] for leaf in jax.tree.leaves(arguments))
    if count == 1:
        result = function(*jax.tree.map(lambda x: x[..., 0], arguments))
        return jax.tree.map(lambda x: x[..., None], result)
    full = jax.tree.map(lambda x: jnp.broadcast_to(x, (*x.shape[:-1], count)), arguments)
    return jax.vmap(function, in_axes=-1, out_axes=-1)(*full)


def truncation(values: Array, shorter: Array) -> Status:
    """Whether a limit has settled, by how much it moved over the last quarter of its steps."""
    values, shorter = lax.stop_gradient((finite(values), finite(shorter)))
    moved = jax.vmap(fixed_points.relative, -1)(values - shorter, values)
    limit = math.sqrt(jnp.finfo(values.dtype).eps)
    return Status(moved <= limit, moved, jnp.zeros((), jnp.int32))
