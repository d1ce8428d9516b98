"""An agent's choices at a sampled world's own observations, and their value. All can be traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from irlnx.agent import Agent
from irlnx.kernels.actions import stack
from irlnx.kernels.status import Status
from irlnx.planning.arguments import Reward, as_sampled_reward, dtype_of
from irlnx.planning.running import prepare, run
from irlnx.planning.select import select_sampled_evaluator
from irlnx.planning.solvers.base import QAtTime, Solver
from irlnx.planning.solvers.sampled import Rows
from irlnx.pytree import cast, member
from irlnx.worlds import SampledWorld


def at_observations(
    world: SampledWorld, reward: Any, agent: Agent, state: np.ndarray, time: np.ndarray
) -> dict[str, Array]:
    """Return the agent's policy and Q at n observations of a sampled world, each as [n, A].

    They are in a dict, under `"probability"` and `"q"`. Row i is for `world.observations[state[i]]`
    at step `time[i]`. The reward and the agent must have no batch axes.
    """
    solver, reward = prepare(world, reward, agent, steps=int(time.max()) + 1)
    rows = cast(Rows.of(world, state, time), dtype_of(reward), place=False)
    tables = run(policy_and_q, world, solver.at(rows), None, reward, agent)
    return member(tables, rows.find(state, time))


def sampled_policy(world: SampledWorld, reward: Any, agent: Agent) -> Float[Array, "points A"]:
    """Return the agent's action probabilities at the observations where `sampled_value` reads them.

    The rows are the M anchor observations at each time up to the horizon, or at time 0 if there is
    none. Then come the distinct first observations of the demonstrations, at time 0.
    """
    time, anchor = np.indices((world.horizon or 1, world._n_anchors)).reshape(2, -1)
    first, _ = world._starts
    state = np.concatenate([anchor, first])
    return at_observations(world, reward, agent, state, np.pad(time, (0, len(first))))[
        "probability"
    ]


def sampled_value(
    world: SampledWorld,
    reward: Any,
    policy: Float[Array, "points A"],
    agent: Agent,
    bonus: Float[Array, " points"] | None,
) -> Array:
    """Return a policy's expected discounted return in a sampled world, as a scalar.

    The return is averaged over the observations at which the demonstrations start. Expectations
    over next observations come from the world's regression.

    Args:
        world: The world.
        reward: The reward, as `log_likelihood` takes it, with no batch axes.
        policy: The policy, at the points that `sampled_policy` lists.
        agent: The agent whose discount gives the value.
        bonus: What is paid beside the reward at each of those points, or None.
    """
    reward = as_sampled_reward(world, reward)
    first, shares = world._starts
    count = len(first)
    at_start = np.zeros_like(first)
    rows = Rows.of(world, first, at_start)
    solver = select_sampled_evaluator(world, agent, dtype_of(reward)).at(rows)
    solver = cast(solver, dtype_of(reward), place=False)

    def at_anchors(x: Array) -> Array:
        return x[:-count].reshape(-1, world._n_anchors, *x.shape[1:])

    given = jax.tree.map(at_anchors, (policy, bonus))
    q = run(_policy_q, world, solver, given, solver.reward_used(reward), agent)
    values = jnp.sum(policy[-count:] * q.T[rows.find(first, at_start)], 1)
    if bonus is not None:
        values += bonus[-count:]
    return jnp.sum(values * shares.astype(values.dtype))


def policy_and_q(
    solver: Solver, _: None, reward: Reward, agent: Agent
) -> tuple[dict[str, Any], Status]:
    """Return the `"probability"` and `"q"` of each action, [(T,) S, A, *B], and the status.

    It is a query for `running.run`, in any kind of world. A solve that failed gives NaN.
    """

    def observe(now: QAtTime) -> dict[str, Any]:
        return {"probability": stack(now.chances, 1), "q": stack(now.full_q(), 1)}

    tables, status = solver.solve(reward, agent, observe)
    return jax.tree.map(status.nan_if_failed, tables), status


def densities(
    solver: Solver, _: None, reward: Reward, agent: Agent
) -> tuple[dict[str, Any], Status]:
    """Solve for the agent, and describe its policy at each observed continuous action.

    `solver` is an `AtActions`, which holds those decisions. The result is a dict and the solve's
    status. The dict has each action's density as `probability`, its `log_density` and its `q`, and
    the `mean` and `std` of the policy where it was taken. All are NaN if the solve failed.
    """

    def observe(now: Any) -> dict[str, Any]:
        (log_density,) = now.choices.log_policy
        mean, std = (x[now.solver.situation] for x in now.density.moments())
        found = {"probability": jnp.exp(log_density), "log_density": log_density}
        return found | {"q": now.full_q()[0], "mean": mean, "std": std}

    tables, status = solver.solve(reward, agent, observe)
    return jax.tree.map(status.nan_if_failed, tables), status


def _policy_q(solver: Any, given: Any, reward: Reward, agent: Agent) -> tuple[Array, Status]:
    """Return a fixed policy's Q at the solver's observations, NaN if it failed, and the status.

    `given` is a pair: the policy at the sampled world's anchors, and a bonus reward there or None.
    """
    q, status = solver.policy_q(reward, agent, *given)
    return status.nan_if_failed(q), status
