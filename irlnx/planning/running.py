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
    as_expected_reward,
    as_reward,
    check_tabular,
    dtype_of,
    expected_reward,
    own_axes,
)
from irlnx.planning.batching import Batch, in_chunks
from irlnx.planning.failures import raise_if_failed
from irlnx.planning.select import select_solver
from irlnx.planning.solvers.base import Solver
from irlnx.planning.vmap_rule import with_vmap_rule
from irlnx.pytree import is_traced
from irlnx.worlds import MDP, SampledWorld, TransitionReward

Query = Callable[[Solver, Any, Reward, Agent], tuple[Any, Status]]
"""A top-level function of (solver, data, reward, agent), whose results have the batch axis last."""

_SHARE = 4
"""A chunk takes at most one part in this many of the memory, to leave room for its gradient."""

_LARGEST_CHUNK = 2**30


def prepare(
    mdp: MDP, reward: Any, agent: Agent, tables: int = 1, **options: Any
) -> tuple[Solver, Reward]:
    """The solver for a caller's arguments, and what it reads of their reward.

    `tables` is how many arrays like Q will be returned, and `options` are `select_solver`'s.
    """
    if not isinstance(mdp, MDP | SampledWorld) or not isinstance(agent, Agent):
        given = ", ".join(type(argument).__name__ for argument in (mdp, reward, agent))
        raise InputError(f"Expected an MDP, a reward and an Agent, in that order, but got {given}.")
    check_tabular(mdp)
    if isinstance(reward, Mapping):
        reward = as_reward(mdp, reward)
        table = expected_reward(reward)
    else:
        reward = as_batch(mdp, reward)
        table = as_expected_reward(mdp, reward)
        reward = reward._with(expected=table) if isinstance(reward, TransitionReward) else table
    solver = select_solver(mdp, agent, dtype_of(table), **options)
    solver = within_memory(mdp, solver, table, agent, tables)
    return solver, as_reward(mdp, solver.reward_used(reward))


def within_memory(
    mdp: MDP, solver: Solver, reward: Reward, agent: Agent, tables: int = 1
) -> Solver:
    """The solver, set to take this batch in chunks that leave room for `tables` arrays like Q."""
    members = Batch.of(reward, agent).size
    results = members * mdp.available.size * (1 + tables * (solver.times or 1))
    chunk = members_that_fit(mdp, solver, agent, dtype_of(reward).itemsize, results)
    return sized(solver, members)._with(chunk=chunk if chunk < members else None)


def sized(solver: Solver, members: int) -> Solver:
    """The solver, in the form that suits a batch of this many."""
    return solver.for_small_job() if solver.work() * members <= compiling.SMALL else solver


def members_that_fit(
    mdp: MDP | SampledWorld,
    solver: Solver,
    agent: Agent,
    itemsize: int,
    results: float,
    gradient: bool = False,
) -> int:
    """How many members can be solved at once, beside `results` numbers. If none, it raises."""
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
    span = (
        f" at each of {solver.times:,} times"
        if solver.times
        else f", {solver.steps:,} steps ahead,"
    )
    memory.require(each + results * itemsize, f"Solving {mdp.n_states:,} states{span}", remedy)
    # A power of two, so that similar jobs share compiled code.
    return 2 ** int(np.log2(np.clip(memory.limit() / _SHARE / each, 1, _LARGEST_CHUNK)))


def run(
    query: Query,
    mdp: MDP,
    solver: Solver,
    data: Any,
    reward: Reward,
    agent: Agent,
) -> Any:
    """The result of `query`, with batch axes first. It raises if a solve has failed."""

    def compiled(fixed: Any, reward: Reward, agent: Agent) -> tuple[Any, Status]:
        work = solver.work() * Batch.of(reward, agent).size
        return compiling.run(_batched, *fixed, reward, agent, work=work, query=query)

    result, status = with_vmap_rule(compiled, (solver, data), _if_in_range(reward, agent), agent)
    raise_if_failed(mdp, reward, agent, status)
    return result


def _if_in_range(reward: Reward, agent: Agent) -> Reward:
    """The reward, or NaN where a traced parameter is out of its range, so that the solve fails.

    JAX rebuilds an agent unchecked, as after an optimiser's update.
    """
    if not is_traced(agent):
        agent._check_ranges()
        return reward
    factor = jnp.where(agent._in_range(), 1, jnp.nan).astype(dtype_of(reward))
    return jax.tree.map(lambda x, n: x * widen(factor, factor.ndim + n), reward, own_axes(reward))


def _batched(solver: Solver, data: Any, reward: Reward, agent: Agent, query: Query) -> Any:
    table, ranges = expected_reward(reward), agent._ranges()
    leaves = (table, 2), *((x, ranges[name].ndim) for name, x in agent.params.items())
    axes = sharding.batch_axes(len(Batch.of(reward, agent).shape), *leaves)
    solve = sharding.along_batch(functools.partial(_in_chunks, query), axes)
    return solve(solver, data, reward, agent)


def _in_chunks(query: Query, solver: Solver, data: Any, reward: Reward, agent: Agent) -> Any:
    def chunk(reward: Reward, agent: Agent) -> Any:
        return jax.tree.map(Batch.of(reward, agent).first, query(solver, data, reward, agent))

    return in_chunks(chunk, reward, agent, solver.chunk)
