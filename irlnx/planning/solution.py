"""Q-values and policies."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.errors import ConvergenceError, InputError
from irlnx.kernels import backups
from irlnx.kernels.actions import Table, stack
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.fixed_points import Status
from irlnx.model import MDP, Agent
from irlnx.planning import lanes
from irlnx.planning.planner import Planner
from irlnx.planning.timing import Timing, agent_timing
from irlnx.pytree import Node, is_traced


class Solution(Node):
    """What `solve` returns. Batch axes lead in every field.

    Attributes:
        q: As `q_values` gives it.
        policy: softmax(beta * q).
        greedy: Uniform over the best actions, or a sophisticated agent's mixed equilibrium.
        converged: Whether the answer can be trusted. Outside `jit` it always can.
        residual: The error left in a fixed point or limit, relative to the size of the values.
        steps: Iterations of the solver; zero for a finite recursion.
    """

    q: Array
    policy: Array
    greedy: Array
    converged: Array
    residual: Array
    steps: Array


def solve(mdp: MDP, reward: Any, agent: Agent, *, steps: int | None = None) -> Solution:
    """Q, the policy, the greedy policy and the solver's status. Arguments are `q_values`'s.

    >>> from irlnx import discounts, envs
    >>> task = envs.crossroads()
    >>> print(solve(task.mdp, task.reward, Agent(discounts.Hyperbolic(1.0))).greedy[:2])
    [[1.  0. ]
     [0.5 0.5]]
    """
    return _run(mdp, reward, agent, steps, None)


def q_values(mdp: MDP, reward: Any, agent: Agent, *, steps: int | None = None) -> Array:
    """The agent's Q: -inf for an unavailable action, and 0 in a terminal state.

    It is [..., S, A], or [..., T, S, A] under a horizon and for a resolute agent, in the reward's
    dtype. Leading axes of the reward and of the agent's parameters broadcast. A solve that fails
    raises `ConvergenceError`; under `jit` or `vmap` it gives NaN.

    Args:
        mdp: The world.
        reward: An array [..., S, A], or a `TransitionReward`.
        agent: The agent.
        steps: T, for a resolute agent in a cyclic world with no horizon. Else it is ignored.

    >>> from irlnx import discounts, envs
    >>> gym = envs.gym()
    >>> naive = Agent(discounts.Hyperbolic(k=1.0), stance="naive")
    >>> print(q_values(gym.mdp, gym.reward, naive)[0])  # buy, exercise, enjoy, home
    [ 1.0 -inf -inf 0.]
    """
    return _run(mdp, reward, agent, steps, "q")


def policy(mdp: MDP, reward: Any, agent: Agent, *, steps: int | None = None) -> Array:
    """softmax(beta * Q) over available actions, and uniform in a terminal state.

    Arguments and shapes are `q_values`'s.
    """
    return _run(mdp, reward, agent, steps, "policy")


def prepare(mdp: MDP, reward: Any, agent: Agent, steps: int | None) -> tuple[Dynamics, Any, Timing]:
    """Check the arguments of a solve, and settle all that must be known before tracing it."""
    if not isinstance(mdp, MDP) or not isinstance(agent, Agent):
        given = ", ".join(type(argument).__name__ for argument in (mdp, reward, agent))
        raise InputError(f"Expected an MDP, a reward and an Agent, in that order, but got {given}.")
    reward = lanes.as_reward(mdp, reward)
    dtype = lanes.dtype_of(reward)
    return mdp._world(dtype), reward, agent_timing(mdp, agent, dtype, steps)


def flagged(values: Array, converged: Array) -> Array:
    """`values`, but NaN in lanes that failed. A product, so that their gradients are NaN too."""
    return values * jnp.where(converged, 1, jnp.nan).astype(values.dtype)


def insist(mdp: MDP, reward: Any, status: Status) -> None:
    """Raise, with the cause, if a solve is known to have failed."""
    if is_traced(status.converged) or np.all(converged := np.asarray(status.converged)):
        return
    reward = np.asarray(jax.lax.stop_gradient(reward))
    for *_, state, action in np.argwhere(~np.isfinite(reward) & np.asarray(mdp.available)):
        raise InputError(
            f"The reward of {mdp._name(state, action)} is not finite in {reward.dtype}. To rule an "
            "action out, mark it unavailable."
        )
    member = tuple(np.argwhere(~converged)[0].tolist())
    which = f" for batch member {member}" if member else ""
    residual = float(np.asarray(status.residual)[member])
    if not residual > 0:
        raise ConvergenceError(
            f"The value diverges or overflows {reward.dtype}{which}. Scale the reward down, "
            "discount more, or compute in float64."
        )
    raise ConvergenceError(
        f"The solve did not converge{which}: its relative residual is {residual:.2g}. Give the "
        "world a horizon, use discount.truncated(n), or compute in float64."
    )


def _run(mdp: MDP, reward: Any, agent: Agent, steps: int | None, field: str | None) -> Any:
    world, reward, timing = prepare(mdp, reward, agent, steps)
    result, status = _solve(world, reward, agent, timing, field)
    insist(mdp, reward, status)
    return result


@functools.partial(jax.jit, static_argnames=("timing", "field"))
def _solve(
    world: Dynamics, reward: Array, agent: Agent, timing: Timing, field: str | None
) -> tuple[Any, Status]:
    planner = Planner(world, reward, agent, timing)
    uniform = 1 / world.n_actions

    def view(q: Table, greedy: Table, _: Any) -> dict[str, Array]:
        policy = backups.softmax(q, planner.beta)
        tables = {"q": (q, 0), "policy": (policy, uniform), "greedy": (greedy, uniform)}
        return {
            name: jnp.where(world.terminal[:, None, None], at_terminal, stack(table, 1))
            for name, (table, at_terminal) in tables.items()
        }

    arrays, status = planner.plan(view)
    report = planner.report(status)
    if field:
        return lanes.from_lanes(flagged(arrays[field], status.converged), planner.batch), report
    arrays = {name: lanes.from_lanes(x, planner.batch) for name, x in arrays.items()}
    return Solution(**arrays, **report._asdict()), report
