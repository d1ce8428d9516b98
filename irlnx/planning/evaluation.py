"""Where a given policy goes, and what it earns."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from irlnx import memory
from irlnx.aggregators import Aggregator
from irlnx.discounts import Discount
from irlnx.errors import InputError
from irlnx.kernels import fixed_points, recursions, stationary
from irlnx.kernels.actions import Table, each, mean, split
from irlnx.kernels.backups import finite
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.fixed_points import Status
from irlnx.model import MDP, Agent
from irlnx.planning import budget, lanes
from irlnx.planning.planner import Planner, by_lane, truncation
from irlnx.planning.policies import as_policy, episode_length
from irlnx.planning.scores import policy_scores
from irlnx.planning.solution import flagged, insist
from irlnx.planning.staging import Stage
from irlnx.planning.timing import Timing, discount_timing, episode_timing


def evaluate(mdp: MDP, reward: Any, policy: Any, discount: Discount | Aggregator) -> Array:
    """The sum over t of d(t) * E[r_t] from each state at time 0, as [..., S].

    Args:
        mdp: The world.
        reward: An array [..., S, A], or a `TransitionReward`.
        policy: [S, A], or [T, S, A] by time. In a cyclic world with no horizon its last row is
            played from then on; elsewhere it must cover a whole episode. For a batch, use `vmap`.
        discount: Any discount, not necessarily that of the agent whose policy this is. For an
            aggregator the result is post(tau(s)), from the generalised Bellman equation.

    >>> from irlnx import discounts, envs
    >>> task = envs.crossroads()
    >>> always_left = [[1.0, 0.0]] * 5
    >>> print(evaluate(task.mdp, task.reward, always_left, discounts.Hyperbolic(1.0)))
    [0.667 1. 2. 0. 0. ]
    """
    payments, reward = lanes.as_payments(mdp, reward), lanes.as_reward(mdp, reward)
    dtype = lanes.dtype_of(reward)
    if isinstance(discount, Aggregator):
        edges = mdp._placed("_edges", dtype)
        stage = Stage(mdp._world(dtype), episode_timing(mdp), "statistic", edges)
        return policy_scores(mdp, stage, payments, as_policy(mdp, policy), discount)
    agent = Agent(discount)
    timing = discount_timing(mdp, discount, dtype)
    world = mdp._world(dtype)
    size = math.prod(budget.batch_of(reward, agent)) * (4 * mdp.available.size + 3 * timing.look)
    what = f"Evaluating {mdp.n_states:,} states over {timing.look:,} steps"
    memory.require(size * dtype.itemsize, what, "Shorten the horizon, or take a smaller batch.")
    value, status = _evaluate(world, reward, as_policy(mdp, policy), agent, timing)
    insist(mdp, reward, status)
    return value


def occupancy(mdp: MDP, policy: Any, *, steps: int | None = None) -> Array:
    """The probability that each decision is made at each time, [T, S, A], from `mdp.initial`.

    T is `steps`, by default the horizon or the longest path. `policy` is as `evaluate` takes it.
    """
    policy = as_policy(mdp, policy)
    world = mdp._world(lanes.dtype_of(policy))
    steps = episode_length(mdp, steps)
    size = steps * mdp.available.size * lanes.dtype_of(policy).itemsize
    memory.require(size, f"The occupancy of {steps:,} steps", "Pass a smaller steps=.")
    return _occupancy(world, mdp.initial, policy, steps)


def discounted_occupancy(mdp: MDP, policy: Any, discount: Discount) -> Array:
    """The sum over all t of d(t) * occupancy[t], as [..., S, A].

    It is the gradient of the policy's value in the reward, and is computed as that.
    """
    if isinstance(discount, Aggregator):
        raise InputError("Occupancy can be summed under a discount, but not an aggregator.")
    shape = (*discount.batch_shape, mdp.n_states, mdp.n_actions)
    zero = jnp.zeros(shape, lanes.dtype_of(as_policy(mdp, policy)))
    initial = jnp.asarray(mdp.initial, zero.dtype)
    visits = jax.grad(lambda reward: (evaluate(mdp, reward, policy, discount) * initial).sum())
    return visits(zero)


def _in_lanes(world: Dynamics, policy: Array) -> Array:
    """[T, A, S], with nothing done in a terminal state."""
    return jnp.where(world.terminal, 0, jnp.swapaxes(policy, 1, 2))


@functools.partial(jax.jit, static_argnames="timing")
def _evaluate(
    world: Dynamics, reward: Array, policy: Array, agent: Agent, timing: Timing
) -> tuple[Array, Status]:
    planner = Planner(world, reward, agent, timing)
    policy = _in_lanes(world, policy.astype(reward.dtype))

    def play(time: Any) -> tuple[Table, Array]:
        now = split(policy[jnp.minimum(time, len(policy) - 1), ..., None])
        return now, mean(now, each(finite, planner.reward))

    def value_within(look: int) -> Array:
        last = jnp.zeros_like(planner.reward[0])
        if timing.tail != "none":
            look = max(look, len(policy))
            tail = functools.partial(stationary.geometric_value, world, split(policy[-1]))
            last = by_lane(tail, play(look)[1], planner.discount_at("tail_rate", look))
            last *= planner.discount_at("weight", look)
        weights = planner.discount_at("weight", jnp.arange(look))
        return recursions.policy_value(world, play, weights, last)

    value, status = value_within(timing.look), fixed_points.exact(reward.dtype)
    if timing.tail == "fitted":
        status = truncation(value, value_within(timing.look * 3 // 4))
    status = planner.checked(status, jnp.isfinite(value))
    value = lanes.from_lanes(flagged(value, status.converged), planner.batch)
    return value, planner.report(status)


@functools.partial(jax.jit, static_argnames="steps")
def _occupancy(world: Dynamics, initial: Array, policy: Array, steps: int) -> Array:
    policy = _in_lanes(world, policy)

    def step(states: Array, time: Array) -> tuple[Array, Array]:
        decisions = states * policy[jnp.minimum(time, len(policy) - 1)]
        return world.inflow(split(decisions)), decisions.T

    return lax.scan(step, initial.astype(policy.dtype), jnp.arange(steps))[1]
