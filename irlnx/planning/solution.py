"""Q-values and policies."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.errors import ConvergenceError, InputError
from irlnx.kernels import backups
from irlnx.kernels.actions import each, stack
from irlnx.kernels.fixed_points import Status, tolerance
from irlnx.kernels.statistics import MAX_SWEEPS
from irlnx.model import MDP, Agent
from irlnx.planning import budget, lanes
from irlnx.planning.folding import folded
from irlnx.planning.planner import Moment
from irlnx.planning.scorer import planner_for
from irlnx.planning.staging import Stage, stage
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


def solve(
    mdp: MDP, reward: Any, agent: Agent, *, steps: int | None = None, past: Any = None
) -> Solution:
    """Q, the policy, the greedy policy and the solver's status. Arguments are `q_values`'s.

    >>> from irlnx import discounts, envs
    >>> task = envs.crossroads()
    >>> print(solve(task.mdp, task.reward, Agent(discounts.Hyperbolic(1.0))).greedy[:2])
    [[1.  0. ]
     [0.5 0.5]]
    """
    return _run(mdp, reward, agent, steps, past, None)


def q_values(
    mdp: MDP, reward: Any, agent: Agent, *, steps: int | None = None, past: Any = None
) -> Array:
    """The agent's Q: -inf for an unavailable action, and 0 in a terminal state.

    It is [..., S, A], or [..., T, S, A] under a horizon and for a resolute agent, in the reward's
    dtype. Leading axes of the reward and of the agent's parameters broadcast. A solve that fails
    raises `ConvergenceError`; under `jit` or `vmap` it gives NaN.

    Args:
        mdp: The world.
        reward: An array [..., S, A], or a `TransitionReward`.
        agent: The agent.
        steps: T, for a resolute agent in a cyclic world with no horizon. Else it is ignored.
        past: The rewards so far, for a resolute agent with an aggregator. Its Q is [..., S, A], for
            the decision that follows them; by default, for the first.

    >>> from irlnx import discounts, envs
    >>> gym = envs.gym()
    >>> naive = Agent(discounts.Hyperbolic(k=1.0), stance="naive")
    >>> print(q_values(gym.mdp, gym.reward, naive)[0])  # buy, exercise, enjoy, home
    [ 1.0 -inf -inf 0.]
    """
    return _run(mdp, reward, agent, steps, past, "q")


def policy(
    mdp: MDP, reward: Any, agent: Agent, *, steps: int | None = None, past: Any = None
) -> Array:
    """softmax(beta * Q) over available actions, and uniform in a terminal state.

    Arguments and shapes are `q_values`'s.
    """
    return _run(mdp, reward, agent, steps, past, "policy")


def prepare(
    mdp: MDP, reward: Any, agent: Agent, tables: int = 1, **options: Any
) -> tuple[Stage, Any]:
    """Check the arguments of a solve, and stage it. The reward is cut down to what it needs.

    `tables` is how many arrays like Q it will return.
    """
    if not isinstance(mdp, MDP) or not isinstance(agent, Agent):
        given = ", ".join(type(argument).__name__ for argument in (mdp, reward, agent))
        raise InputError(f"Expected an MDP, a reward and an Agent, in that order, but got {given}.")
    table = lanes.as_reward(mdp, reward)
    staged = stage(mdp, agent, lanes.dtype_of(table), **options)
    count = math.prod(budget.batch_of(table, agent))
    results = count * mdp.available.size * (1 + tables * (staged.timing.rows or 1))
    if (
        most := budget.require(mdp, staged, agent, lanes.dtype_of(table).itemsize, results)
    ) < count:
        staged = staged._with(most=most)
    return staged, table if staged.route == "discount" else lanes.as_payments(mdp, reward)


def flagged(values: Array, converged: Array) -> Array:
    """`values`, but NaN in lanes that failed. A product, so that their gradients are NaN too."""
    return values * jnp.where(converged, 1, jnp.nan).astype(values.dtype)


def insist(mdp: MDP, reward: Any, status: Status, route: str = "discount") -> None:
    """Raise, with the cause, if a solve is known to have failed."""
    if is_traced(status.converged) or np.all(converged := np.asarray(status.converged)):
        return
    reward = np.asarray(jax.lax.stop_gradient(lanes.expected(reward)))
    for *_, state, action in np.argwhere(~np.isfinite(reward) & np.asarray(mdp.available)):
        raise InputError(
            f"The reward of {mdp._name(state, action)} is not finite in {reward.dtype}. To rule an "
            "action out, mark it unavailable."
        )
    member = tuple(np.argwhere(~converged)[0].tolist())
    which = f" for batch member {member}" if member else ""
    residual = float(np.asarray(status.residual)[member])
    if route != "discount":
        raise ConvergenceError(
            f"The recursion does not settle{which}: after {MAX_SWEEPS:,} sweeps its statistic "
            f"still moves by {residual:.2g} of its size. The agent may stay on a cycle for ever, "
            "as under the mean on one that pays. Give the world a horizon."
            if np.asarray(status.steps)[member] >= MAX_SWEEPS
            else f"The aggregator's score is not a number{which}. Check its update and post for "
            "0 / 0 and inf - inf."
        )
    if not residual > tolerance(status.residual.dtype):
        raise ConvergenceError(
            f"The value diverges or overflows {reward.dtype}{which}. Scale the reward down, "
            "discount more, or compute in float64."
        )
    raise ConvergenceError(
        f"The solve did not converge{which}: its relative residual is {residual:.2g}. Give the "
        "world a horizon, use discount.truncated(n), or compute in float64."
    )


def _run(
    mdp: MDP, reward: Any, agent: Agent, steps: int | None, past: Any, field: str | None
) -> Any:
    staged, reward = prepare(mdp, reward, agent, 1 if field else 3, steps=steps, past=past)
    result, status = folded(functools.partial(_solve, field=field), staged, reward, agent)
    insist(mdp, reward, status, staged.route)
    return result


@functools.partial(jax.jit, static_argnames="field")
def _solve(staged: Stage, reward: Any, agent: Agent, field: str | None) -> tuple[Any, Status]:
    return budget.in_pieces(functools.partial(_solved, staged, field), reward, agent, staged.most)


def _solved(staged: Stage, field: str | None, reward: Any, agent: Agent) -> tuple[Any, Status]:
    planner, world = planner_for(staged, reward, agent), staged.world
    uniform = 1 / world.n_actions

    def view(now: Moment) -> dict[str, Array]:
        policy = backups.softmax(now.q, planner.beta)
        q = each(lambda x: planner.shown(x) + now.level, now.q)
        tables = {
            "q": (q, 0),
            "policy": (policy, uniform),
            "greedy": (now.greedy, uniform),
        }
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
