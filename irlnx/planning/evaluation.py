"""Where a given policy goes, and what it earns."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from irlnx import compiling, memory, sharding
from irlnx.agent import Agent
from irlnx.aggregators import Aggregator
from irlnx.criterion import Criterion
from irlnx.discounts import Discount
from irlnx.errors import InputError, check_type
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.status import Status
from irlnx.planning.arguments import (
    Reward,
    as_policy,
    as_reward,
    check_tabular,
    dtype_of,
    episode_length,
)
from irlnx.planning.batching import Batch
from irlnx.planning.running import run, sized
from irlnx.planning.select import select_evaluator
from irlnx.planning.solvers.base import Solver
from irlnx.risk import Risk
from irlnx.worlds import MDP

_A_DISCOUNT = "one such as irlnx.discounts.Exponential(0.9), or an agent's .discount"


def evaluate(
    mdp: MDP, reward: Any, policy: Any, discount: Discount | Aggregator, *, risk: Risk | None = None
) -> Array:
    """Return the sum over t of d(t) * E[r_t] under a policy, from each state, as [..., S].

    Args:
        mdp: The world.
        reward: An array [..., S, A], or a `TransitionReward`.
        policy: [S, A], or [T, S, A] by time. In a cyclic world with no horizon its last row is
            played from then on; elsewhere it must cover a whole episode. For a batch, use `vmap`.
        discount: Any discount, not necessarily that of the agent whose policy this is. For an
            aggregator the result is post(tau(s)), from the generalised Bellman equation.
        risk: One of `irlnx.risk`, to take the place of the expectation at every step.

    >>> from irlnx import discounts, envs
    >>> task = envs.crossroads()
    >>> always_left = [[1.0, 0.0]] * 5
    >>> print(evaluate(task.mdp, task.reward, always_left, discounts.Hyperbolic(1.0)))
    [0.667 1. 2. 0. 0. ]
    """
    check_type("discount", discount, Criterion, _A_DISCOUNT)
    return value_with_bonus(mdp, reward, policy, Agent(discount, risk=risk), None)


def value_with_bonus(
    mdp: MDP, reward: Any, policy: Any, agent: Agent, bonus: Array | None
) -> Array:
    """Return a policy's value from each state, [..., S], under the agent's discount and risk.

    Any `bonus[t, s]` is added to the reward at time t in state s. It has a time axis if `policy`
    has one, and it must be None if the agent has an aggregator.
    """
    reward = as_reward(mdp, reward)
    dtype = dtype_of(reward)
    members = Batch.of(reward, agent).size
    solver = sized(select_evaluator(mdp, agent, dtype), members)
    size = members * (4 * mdp.available.size + 3 * solver.steps) * dtype.itemsize
    what = f"Evaluating {mdp.n_states:,} states over {solver.steps:,} steps"
    memory.require(size, what, "Shorten the horizon, or take a smaller batch.")
    given = [as_policy(mdp, policy)]
    if bonus is not None:
        given.append(bonus.reshape(-1, mdp.n_states))
    return policy_values(mdp, solver, reward, agent, *given)


def policy_values(mdp: MDP, solver: Solver, reward: Reward, agent: Agent, *given: Any) -> Array:
    """Return a policy's value from each state, [..., S], by running `solver.evaluate` compiled.

    `given` is a checked policy [T, S, A], and then any bonus reward [T, S]. Outside `jit`, a failed
    evaluation raises an error.
    """
    return run(_values, mdp, solver, given, solver.reward_used(reward), agent)


def occupancy(mdp: MDP, policy: Any, *, steps: int | None = None) -> Array:
    """Return the probability of each decision at each time, [T, S, A], from `mdp.initial`.

        occupancy[t + 1, s', a'] = policy(a' | s') * sum_sa occupancy[t, s, a] * P(s' | s, a)

    Args:
        mdp: The world.
        policy: As `evaluate` takes it.
        steps: T; by default the horizon or the longest path.

    >>> policy = irlnx.policy(task.mdp, task.reward, agent)
    >>> print(occupancy(task.mdp, policy)[0].sum().round(3))
    1.0
    """
    policy = as_policy(mdp, policy)
    world = mdp._world(dtype_of(policy))
    steps = episode_length(mdp, steps)
    size = steps * mdp.available.size * dtype_of(policy).itemsize
    memory.require(size, f"The occupancy of {steps:,} steps", "Pass a smaller steps=.")
    work = steps * mdp.available.size
    return compiling.run(_occupancy, world, mdp.initial, policy, work=work, steps=steps)


def total_occupancy(mdp: MDP, policy: Any, steps: int | None) -> Array:
    """Return `occupancy(mdp, policy, steps=steps).sum(0)`, without holding that of every time."""
    policy = as_policy(mdp, policy)
    steps = episode_length(mdp, steps)
    arguments = mdp._world(dtype_of(policy)), mdp.initial, policy
    work = steps * mdp.available.size
    return compiling.run(_occupancy, *arguments, work=work, steps=steps, summed=True)


def discounted_occupancy(mdp: MDP, policy: Any, discount: Discount) -> Array:
    """Return the sum over all t of d(t) * occupancy[t], as [..., S, A].

    It is the gradient of the policy's value in the reward, and is computed as that.

    Args:
        mdp: The world.
        policy: As `evaluate` takes it.
        discount: Any discount.

    >>> policy = irlnx.policy(task.mdp, task.reward, agent)
    >>> discounted_occupancy(task.mdp, policy, agent.discount).shape
    (17, 3)
    """
    check_type("discount", discount, Criterion, _A_DISCOUNT)
    if not discount._weighs_delays:
        raise InputError("Occupancy can be summed under a discount, but not an aggregator.")
    check_tabular(mdp)
    shape = (*discount.batch_shape, mdp.n_states, mdp.n_actions)
    ones = jnp.ones(shape, dtype_of(as_policy(mdp, policy)))  # At zero, nothing would diverge.
    initial = jnp.asarray(mdp.initial, ones.dtype)
    visits = jax.grad(lambda reward: (evaluate(mdp, reward, policy, discount) * initial).sum())
    return visits(ones)


def _values(solver: Solver, given: Any, reward: Reward, agent: Agent) -> tuple[Array, Status]:
    """Return a policy's value in each state, NaN where the evaluation failed, and the status.

    `given` holds the policy [T, S, A], and then any bonus reward [T, S].
    """
    values, status = solver.evaluate(reward, agent, *given)
    return status.nan_if_failed(values), status


def _occupancy(*arguments: Any, steps: int, summed: bool = False) -> Float[Array, "*T S A"]:
    """Return the probability of each state and action at each of `steps` times, as [T, S, A].

    `arguments` are the dynamics, the initial distribution and the policy. Under a mesh of devices
    the result is replicated, and not sharded. If it is `summed` over time, it is [S, A].
    """
    return sharding.along_batch(functools.partial(_flow, steps, summed), ())(*arguments)


def _flow(
    steps: int,
    summed: bool,
    world: Dynamics,
    initial: Float[Array, " S"],
    policy: Float[Array, "times S A"],
) -> Float[Array, "*T S A"]:
    """Return the probability of each state and action at each of `steps` times, under `policy`.

    The distribution `initial` is carried forwards, and what reaches a terminal state is dropped.
    The last row of `policy` is played from then on.
    """
    policy = jnp.where(world.terminal, 0, jnp.swapaxes(policy, 1, 2))

    def step(states: Array, time: Array) -> tuple[Array, Array]:
        decisions = states * policy[jnp.minimum(time, len(policy) - 1)]
        # Probability flows forwards through the transpose of the expectation.
        (landed,) = jax.linear_transpose(world.expectation.expect, states)(world.table(decisions))
        return landed, decisions.T

    def add(carry: tuple[Array, Array], time: Array) -> tuple[tuple[Array, Array], None]:
        states, decisions = step(carry[0], time)
        return (states, carry[1] + decisions), None

    start = initial.astype(policy.dtype)
    if summed:
        return lax.scan(add, (start, jnp.zeros_like(policy[0].T)), jnp.arange(steps))[0][1]
    return lax.scan(step, start, jnp.arange(steps))[1]
