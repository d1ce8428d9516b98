"""Backward induction over time, or over the layers of an acyclic world.

`reward` is a table of [S, B] arrays, with -inf where an action is not allowed.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from irlnx.kernels.actions import Table, map_actions
from irlnx.kernels.backups import Backup
from irlnx.kernels.discounted.schedule import Schedule
from irlnx.kernels.discounted.stances import Continuation, Stance
from irlnx.kernels.dynamics import Dynamics, Values
from irlnx.kernels.operators.layers import Layer
from irlnx.kernels.operators.storage import widen
from irlnx.kernels.scan import USUAL, scan
from irlnx.kernels.softmax import ActionValues

Record = Callable[[ActionValues, Array], Any]
"""What to keep of Q at a time. It is computed inside the loop, so Q itself need not be stored."""


def record_nothing(q: ActionValues, time: Array) -> None:
    """The `Record` of a recursion that is run only for its last value."""


def resolute(
    world: Dynamics, backup: Backup, reward: Table, schedule: Schedule, last: Values, record: Record
) -> tuple[Values, Any]:
    """Q_t = r + (d(t+1) / d(t)) * P V_{t+1}, from V = `last` after the schedule's end.

    Returns:
        V at the schedule's first time, and `record` of each time's Q, stacked.
    """

    steps, keep = len(schedule), record is not record_nothing

    def step(later: Array, now: tuple[Schedule, Array]) -> tuple[Array, Any]:
        value, q = now[0].step(world.expectation, backup, reward, later, keep)
        return value, record(q, now[1])

    kept = USUAL * world.n_actions if keep else _kept(world, backup)
    return scan(step, last, (schedule, jnp.arange(steps)), steps, kept)


def replanning(
    world: Dynamics, backup: Backup, reward: Table, schedule: Schedule, record: Record
) -> Any:
    """`record` of a naive agent's Q at each of the schedule's times: the first of a fresh plan.

    The T plans have 0 to T - 1 steps after their first. So that no work is wasted they run in T / 2
    lanes of T - 1 steps: lane j backs up the plan with j steps, and then the one with T - 1 - j.
    """
    times = len(schedule)
    at, lane = np.arange(times - 1)[::-1, None], np.arange((times + 1) // 2)
    plans = schedule[np.where(at < lane, lane - at, times - 1 - at)]
    plans = plans._with(ratio=jnp.where(widen(at == lane, plans.ratio.ndim), 0, plans.ratio))
    rewards = map_actions(lambda x: x[:, None], reward)

    def back_up(later: Array, now: tuple[Schedule, Array]) -> tuple[Array, Array]:
        finished = lax.dynamic_index_in_dim(later, now[1], 1, keepdims=False)
        return now[0].step(world.expectation, backup, rewards, later, False)[0], finished

    def first_step(_: None, now: tuple[Array, Array]) -> tuple[None, Any]:
        return None, record(
            schedule[0].step(world.expectation, backup, reward, now[0], True)[1], now[1]
        )

    ended = jnp.zeros_like(rewards[0]).repeat(len(lane), 1)
    longer, shorter = scan(back_up, ended, (plans, at[:, 0]), times - 1, _kept(world, backup))
    values = jnp.concatenate([jnp.moveaxis(longer, 1, 0), shorter[len(lane) - 1 :]])
    return lax.scan(first_step, None, (values, jnp.arange(times)))[1]


def _kept(world: Dynamics, backup: Backup) -> int:
    """How many arrays like V the gradient of a backup keeps. For a max, V and at most a byte."""
    return 2 if not backup.smooth and world.n_actions <= 8 else USUAL * world.n_actions


def over_time(
    world: Dynamics, stance: Stance, given: Table, steps: int, record: Record, invert: bool = False
) -> tuple[Continuation, Any]:
    """`steps` of the stance's backward step in every state. See `Stance.step` for the arguments.

    Returns:
        The continuation with `steps` decisions left, and `record` of each time's Q, stacked.
    """

    def step(later: Continuation, time: Array) -> tuple[Continuation, Any]:
        continuation, found = stance.step(world.expectation, given, later, invert)
        return continuation, record(found, time)

    ended = stance.ended(world.n_states, given)
    return scan(step, ended, jnp.arange(steps), steps, USUAL * world.n_actions)


def acyclic(world: Dynamics, stance: Stance, given: Table, depth: int, invert: bool) -> Table:
    """Q from the reward in an acyclic world; or with `invert`, the reward from Q.

    With layers each transition is visited once. Without, `depth` steps in all states settle them.
    """
    if world.expectation.layers is not None:

        def step(layer: Layer, rows: Table, later: Continuation) -> tuple[Continuation, Table]:
            continuation, found = stance.step(layer, rows, later, invert)
            return continuation, found.table

        return world.expectation.layers.induct(step, given, stance.ended(1, given))
    if world.expectation.stacks:
        # A step outside the loop would be compiled a second time.
        _, found = over_time(world, stance, given, depth, lambda q, _: q.table, invert)
        return found[0]
    later, _ = over_time(world, stance, given, depth - 1, record_nothing, invert)
    return stance.step(world.expectation, given, later, invert)[1].table
