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
"""A function `record(q, time)` that returns whatever the caller wants from one time's Q.

It runs inside the loop, so Q itself need not be stored.
"""


def record_nothing(q: ActionValues, time: Array) -> None:
    """Return None. This is the `Record` for a recursion that is run only for its final value."""


def resolute(
    world: Dynamics, backup: Backup, reward: Table, schedule: Schedule, last: Values, record: Record
) -> tuple[Values, Any]:
    """Solve one resolute plan by backward induction: Q_t = r + (d(t+1) / d(t)) * P V_{t+1}.

    `schedule` tabulates the discount d over the plan's times, and `last` is V after the last of
    them. `backup` turns each Q_t into V_t.

    Returns:
        V at the schedule's first time, and `record(Q_t, t)` stacked over the times.
    """
    steps = len(schedule)
    keep = record is not record_nothing

    def step(later: Array, now: tuple[Schedule, Array]) -> tuple[Array, Any]:
        at_time, time = now
        value, q = at_time.step(world.expectation, backup, reward, later, keep)
        return value, record(q, time)

    kept = USUAL * world.n_actions if keep else _kept(world, backup)
    return scan(step, last, (schedule, jnp.arange(steps)), steps, kept)


def replanning(
    world: Dynamics, backup: Backup, reward: Table, schedule: Schedule, record: Record
) -> Any:
    """Solve for a naive agent's Q under a horizon, and return `record(Q_t, t)` stacked over time.

    At each of the schedule's T times the agent makes a fresh resolute plan for the time left, and
    Q_t is the first Q of that plan. So the T plans have 0 to T - 1 steps after their first. To
    waste no work they run in T / 2 lanes of T - 1 steps: lane j backs up the plan with j steps, and
    then the plan with T - 1 - j.
    """
    times = len(schedule)
    at = np.arange(times - 1)[::-1, None]
    lane = np.arange((times + 1) // 2)
    plans = schedule[np.where(at < lane, lane - at, times - 1 - at)]
    plans = plans._with(ratio=jnp.where(widen(at == lane, plans.ratio.ndim), 0, plans.ratio))
    rewards = map_actions(lambda x: x[:, None], reward)

    def back_up(later: Array, now: tuple[Schedule, Array]) -> tuple[Array, Array]:
        by_lane, ending_lane = now
        finished = lax.dynamic_index_in_dim(later, ending_lane, 1, keepdims=False)
        return by_lane.step(world.expectation, backup, rewards, later, keep=False)[0], finished

    def first_step(_: None, now: tuple[Array, Array]) -> tuple[None, Any]:
        later, time = now
        q = schedule[0].step(world.expectation, backup, reward, later, keep=True)[1]
        return None, record(q, time)

    ended = jnp.zeros_like(rewards[0]).repeat(len(lane), 1)
    longer, shorter = scan(back_up, ended, (plans, at[:, 0]), times - 1, _kept(world, backup))
    values = jnp.concatenate([jnp.moveaxis(longer, 1, 0), shorter[len(lane) - 1 :]])
    return lax.scan(first_step, None, (values, jnp.arange(times)))[1]


def _kept(world: Dynamics, backup: Backup) -> int:
    """Estimate how many arrays of the size of V the gradient of one backup stores.

    A max over up to 8 actions stores only V and a byte for each state.
    """
    return 2 if not backup.smooth and world.n_actions <= 8 else USUAL * world.n_actions


def over_time(
    world: Dynamics, stance: Stance, given: Table, steps: int, record: Record, invert: bool = False
) -> tuple[Continuation, Any]:
    """Run `steps` of backward induction in all states, for a naive or sophisticated `stance`.

    `given` is the reward, and each step finds Q. With `invert`, `given` is Q, and each step finds
    the reward that gives it.

    Returns:
        The `Continuation` with `steps` decisions left, and `record(found, time)` stacked over time,
        where `found` is what that step found.
    """

    def step(later: Continuation, time: Array) -> tuple[Continuation, Any]:
        continuation, found = stance.step(world.expectation, given, later, invert)
        return continuation, record(found, time)

    ended = stance.ended(world.n_states, given)
    return scan(step, ended, jnp.arange(steps), steps, USUAL * world.n_actions)


def acyclic(world: Dynamics, stance: Stance, given: Table, depth: int, invert: bool) -> Table:
    """Return the Q of a naive or sophisticated `stance` in an acyclic world, `given` the reward.

    With `invert`, `given` is Q, and the reward that gives it is returned. `depth` is the length of
    the longest path. If the world is cut into layers, each transition is visited once. Otherwise
    `depth` backward steps are taken in all states.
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
