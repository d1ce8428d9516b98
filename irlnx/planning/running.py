"""Running a solver on a batch: within memory, compiled to suit its size, and checked."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from irlnx import compiling, memory, sharding
from irlnx.agent import Agent
from irlnx.errors import InputError
from irlnx.kernels import scan
from irlnx.kernels.operators.storage import widen
from irlnx.kernels.status import Status
from irlnx.planning.arguments import (
    Reward,
    as_batch,
    as_believed,
    as_expected_reward,
    as_reward,
    as_sampled_reward,
    check_can_average,
    dtype_of,
    expected_reward,
    is_by_transition,
    own_axes,
)
from irlnx.planning.batching import Batch, in_chunks
from irlnx.planning.failures import raise_if_failed
from irlnx.planning.select import select_solver
from irlnx.planning.solvers.base import Solver
from irlnx.planning.vmap_rule import with_vmap_rule
from irlnx.pytree import cast, is_traced
from irlnx.worlds import TransitionReward, World

Query = Callable[[Solver, Any, Reward, Agent], tuple[Any, Status]]
"""A top-level function of (solver, data, reward, agent), whose results have the batch axis last."""

_SHARE = 4
"""A chunk takes at most one part in this many of the memory, to leave room for its gradient."""

_LARGEST_CHUNK = 2**30


def prepare(
    mdp: Any, reward: Any, agent: Agent, tables: int = 1, **options: Any
) -> tuple[Any, Reward]:
    """Check a caller's arguments, and return the solver and the part of the reward that it reads.

    Args:
        mdp: A world of any kind.
        reward: The reward, in any form that `log_likelihood` takes.
        agent: The agent.
        tables: How many arrays the size of Q will be returned, for which memory must be left.
        **options: Keywords of `select_solver`.
    """
    if not isinstance(mdp, World) or not isinstance(agent, Agent):
        given = ", ".join(type(argument).__name__ for argument in (mdp, reward, agent))
        raise InputError(f"Expected an MDP, a reward and an Agent, in that order, but got {given}.")
    reward = as_believed(mdp, reward)
    world = mdp._planned_in
    if not world._is_tabular:
        if callable(reward) and world._averages(reward):
            check_can_average(agent, options.get("demos"))
        reward = as_sampled_reward(world, reward)
    elif isinstance(reward, Mapping):
        reward = as_reward(world, reward)
    else:
        reward = as_batch(world, reward)
        table = as_expected_reward(world, reward)
        reward = reward._with(expected=table) if isinstance(reward, TransitionReward) else table
    options["by_transition"] = is_by_transition(reward)
    solver = select_solver(world, agent, dtype_of(reward), **options)
    solver = within_memory(world, solver, reward, agent, tables)
    if world._is_tabular:
        return solver, as_reward(world, solver.reward_used(reward))
    return cast(solver, dtype_of(reward), place=False), solver.reward_used(reward)


def within_memory(
    mdp: World, solver: Solver, reward: Reward, agent: Agent, tables: int = 1
) -> Solver:
    """Return the solver, set to take this batch in chunks that fit in memory.

    Room is left for the results: `tables` arrays the size of Q for each member. Raise
    `TooLargeError` if not even one member fits. A small job also gets the form of the solver that
    compiles fastest.
    """
    members = Batch.of(reward, agent).size
    results = members * mdp.available.size * (1 + tables * (solver.times or 1))
    chunk = members_that_fit(mdp, solver, agent, dtype_of(reward).itemsize, results)
    return sized(solver, members)._with(chunk=chunk if chunk < members else None)


def sized(solver: Solver, members: int) -> Solver:
    """Return the solver's fastest-compiling form if `members` solves are a small job.

    Otherwise the solver is returned unchanged.
    """
    return solver.for_small_job() if solver.work() * members <= compiling.SMALL else solver


def members_that_fit(
    mdp: World,
    solver: Solver,
    agent: Agent,
    itemsize: int,
    results: float,
    gradient: bool = False,
) -> int:
    """Return how many members of a batch can be solved at once, as a power of two.

    Raise `TooLargeError` if not even one can.

    Args:
        mdp: The world.
        solver: The solver.
        agent: The agent.
        itemsize: The bytes in a float.
        results: How many numbers must be kept beside the solve.
        gradient: Whether the solve will be differentiated, which keeps more of its steps.
    """
    each = float(solver.memory(agent)) * itemsize
    if gradient:
        each += min(each * solver.steps / (solver.times or 1), scan.BUDGET)
    if each <= results * itemsize / 4:
        remedy = "Solve fewer rewards and agents in one call."
    elif mdp.horizon:
        remedy = "Shorten the horizon, or drop it and use a discount with a finite sum."
    elif solver.times:
        remedy = "Follow the agent for fewer steps, or use fewer states."
    else:
        remedy = "Shorten the look-ahead, or use fewer states."
    span = f", {solver.steps:,} steps ahead,"
    if solver.times:
        span = f" at each of {solver.times:,} times"
    memory.require(each + results * itemsize, f"Solving {mdp.n_states:,} states{span}", remedy)
    # A power of two, so that similar jobs share compiled code.
    return 2 ** int(np.log2(np.clip(memory.limit() / _SHARE / each, 1, _LARGEST_CHUNK)))


def run(query: Query, mdp: World, solver: Solver, data: Any, reward: Reward, agent: Agent) -> Any:
    """Return the result of `query(solver, data, reward, agent)`, with the batch axes first.

    The query is compiled, and run in chunks if the solver says so. If a solve has failed it raises
    `ConvergenceError`, or `InputError` if an argument was at fault; a traced status cannot raise.
    """

    def compiled(fixed: Any, reward: Reward, agent: Agent) -> tuple[Any, Status]:
        work = solver.work() * Batch.of(reward, agent).size
        return compiling.run(_batched, *fixed, reward, agent, work=work, query=query)

    result, status = with_vmap_rule(compiled, (solver, data), _if_in_range(reward, agent), agent)
    raise_if_failed(mdp, reward, agent, status)
    return result


def _if_in_range(reward: Reward, agent: Agent) -> Reward:
    """Return the reward, with NaN for each batch member whose agent has an invalid parameter.

    The NaN makes that member's solve fail. If the agent is not traced, a parameter out of its range
    raises InputError instead. The check is needed because JAX rebuilds an agent unchecked, as after
    an optimiser's update.
    """
    if not is_traced(agent):
        agent._check_ranges()
        return reward
    factor = jnp.where(agent._in_range(), 1, jnp.nan).astype(dtype_of(reward))
    return jax.tree.map(lambda x, n: x * widen(factor, factor.ndim + n), reward, own_axes(reward))


def _batched(solver: Solver, data: Any, reward: Reward, agent: Agent, query: Query) -> Any:
    """Return `query(solver, data, reward, agent)` for a whole batch, with the batch axes first.

    It runs in chunks if the solver says so. If the reward or the agent's parameters are sharded
    over devices along a batch axis, so are the results.
    """
    leaves = [(expected_reward(reward), 2)]
    leaves += [(value, limits.ndim) for _, value, limits in agent._entries()]
    axes = sharding.batch_axes(len(Batch.of(reward, agent).shape), *leaves)
    solve = sharding.along_batch(functools.partial(_in_chunks, query), axes)
    return solve(solver, data, reward, agent)


def _in_chunks(query: Query, solver: Solver, data: Any, reward: Reward, agent: Agent) -> Any:
    """Return `query(solver, data, reward, agent)`, computed for part of the batch at a time.

    Each part has at most `solver.chunk` members. The query gives results with one batch axis last,
    and they are returned with the caller's batch axes first.
    """

    def chunk(reward: Reward, agent: Agent) -> Any:
        return jax.tree.map(Batch.of(reward, agent).first, query(solver, data, reward, agent))

    return in_chunks(chunk, reward, agent, solver.chunk)
