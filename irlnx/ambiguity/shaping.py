"""Rewards that give the same behaviour, by shaping (Skalse and Abate 2025, Theorem 5).

These functions take batches, and work under JAX's transformations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from irlnx import memory
from irlnx.agent import Agent
from irlnx.ambiguity import resolute
from irlnx.ambiguity.linear import null_space
from irlnx.ambiguity.observed import Observation
from irlnx.compiling import compiled
from irlnx.discounts import Discount, Exponential
from irlnx.errors import InputError
from irlnx.kernels.actions import Table, each, stack, total
from irlnx.kernels.backups import finite
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.fixed_points import tolerance
from irlnx.kernels.softmax import Softmax
from irlnx.kernels.status import Status
from irlnx.parameters import broadcast_batches
from irlnx.planning import q_values
from irlnx.planning.arguments import (
    as_batch,
    as_expected_reward,
    as_table,
    check_agent,
    check_policy,
    check_tabular,
    dtype_of,
)
from irlnx.planning.running import Query, run, within_memory
from irlnx.planning.select import acyclic_solver, faces_risk, select_solver
from irlnx.planning.solvers.discounted import PlanningBatch
from irlnx.pytree import as_floats, is_traced
from irlnx.worlds import MDP, TransitionReward


class Shaping(NamedTuple):
    """The result of `shaping_between`: how near two rewards are to differing only by shaping.

    Attributes:
        potential: The potential [..., (T,) S] that best turns the first reward into the second.
        residual: The largest gap in Q that the potential leaves.
        equivalent: Whether that gap is no more than rounding error.
    """

    potential: Array
    residual: Array
    equivalent: Array


def shape(mdp: MDP, reward: Any, agent: Agent, potential: Any) -> Array:
    """Return the reward whose Q is the original Q less potential[s], and so gives the same policy.

    In an acyclic world these are all the rewards that do (Skalse and Abate 2025, Theorems 6 and 7).
    A resolute agent's Q changes with time and a reward cannot, so if it can meet a state at several
    times, most potentials have no reward and are refused.

    Args:
        mdp: The world. Under a horizon the agent must be resolute or exponential, and a resolute
            one needs a world that ends.
        reward: An array [..., S, A], or a `TransitionReward`.
        agent: An agent with a discount.
        potential: [..., S]; or if Q has a time axis, [S] or [..., T, S]. It is ignored in terminal
            states.

    >>> import irlnx
    >>> gym = irlnx.envs.gym()
    >>> naive = irlnx.Agent(irlnx.discounts.Hyperbolic(k=1.0), stance="naive")
    >>> print(shape(gym.mdp, gym.reward, naive, [0, 0, 30, 0])[gym.mdp.available].round(5))
    [ 1.0  0.0 -1.0  0.0  0.0]
    """
    if resolute.follows_one_plan(mdp, agent):
        reward = as_expected_reward(mdp, reward)
        observation = Observation(mdp, agent)
        potential = _as_potential(mdp, potential, ())
        change = resolute.change_of_reward(observation, potential, dtype_of(reward))
        return jnp.where(mdp.available, reward + change, 0)
    check_shapeable(mdp, agent)
    q = q_values(mdp, reward, agent)
    potential = _as_potential(mdp, potential, q.shape[:-2])
    return _invert(mdp, _lowered(q, potential, mdp.terminal), agent, _as_given)


def shape_classically(mdp: MDP, reward: Any, gamma: Any, potential: Any) -> Any:
    """Return reward + gamma * E[potential(S')] - potential(s), with no terminal potential.

    This is the shaping of Ng, Harada and Russell (1999). It leaves an agent's policy unchanged only
    if it discounts by `Exponential(gamma)`, and there is no horizon. A `TransitionReward` stays by
    transition, and each one gets the potential of its own next state.

    Args:
        mdp: The world.
        reward: An array [..., S, A], or a `TransitionReward`.
        gamma: The discount for which it is neutral.
        potential: [..., S].

    >>> shaped = shape_classically(task.mdp, task.reward, 0.9, np.arange(task.mdp.n_states))
    >>> print(f"{irlnx.ambiguity.starc(task.mdp, task.reward, shaped, gamma=0.9):.2f}")
    0.00
    """
    reward = as_batch(mdp, reward)
    table = as_expected_reward(mdp, reward)
    gamma = Exponential(gamma).gamma  # This checks its range.
    potential = _as_potential(mdp, potential, table.shape[:-2])
    if isinstance(reward, TransitionReward):
        potential = jnp.where(mdp.terminal, 0, potential).astype(dtype_of(table))
        ahead = jnp.asarray(gamma, potential.dtype)[..., None] * potential[..., mdp._target]
        return mdp.transition_reward(reward.values + ahead) - potential[..., None]
    return _classical(mdp._world(dtype_of(table)), table, gamma, potential)


@compiled
def _classical(world: Dynamics, reward: Array, gamma: Array, potential: Array) -> Array:
    """Return reward + gamma * E[potential(S')] - potential(s), as [..., S, A].

    The potential counts as zero in terminal states, and the result is zero for unavailable actions.
    """
    potential = jnp.where(world.terminal, 0, potential).astype(reward.dtype)
    ahead = stack(world.expectation.expect(jnp.moveaxis(potential, -1, 0)), 1)
    ahead = gamma.astype(reward.dtype)[..., None, None] * jnp.moveaxis(ahead, (0, 1), (-2, -1))
    return jnp.where((world.allowed & ~world.terminal).T, reward + ahead - potential[..., None], 0)


def shaping_between(mdp: MDP, first: Any, second: Any, agent: Agent) -> Shaping:
    """Find the potential that best shapes `first` into `second`, and tell whether it is exact.

    It is exact if `second` is `shape(mdp, first, agent, potential)`, up to rounding.

    Args:
        mdp: As for `shape`.
        first: A reward.
        second: Another reward.
        agent: As for `shape`.

    >>> twin = irlnx.ambiguity.shape(task.mdp, task.reward, agent, np.arange(task.mdp.n_states))
    >>> bool(shaping_between(task.mdp, task.reward, twin, agent).equivalent)
    True
    """
    timed = resolute.follows_one_plan(mdp, agent)
    if not timed:
        check_shapeable(mdp, agent)
    one, other = (q_values(mdp, reward, agent) for reward in (first, second))
    return _between(one, other, Observation(mdp, agent).seen if timed else mdp.available)


@compiled
def _between(one: Array, other: Array, available: Array) -> Shaping:
    """Fit a potential to the difference between two Qs, and return it with the gap that it leaves.

    The potential is the mean of `one - other` over each state's `available` actions.
    """
    one, other = (jnp.where(available, x, 0) for x in (one, other))
    axes = tuple(range(-available.ndim, 0))
    potential = (one - other).sum(-1) / jnp.maximum(available.sum(-1), 1).astype(one.dtype)
    gaps = jnp.where(available, one - other - potential[..., None], 0)
    residual = jnp.abs(gaps).max(axes)
    size = jnp.maximum(jnp.abs(one).max(axes), jnp.abs(other).max(axes))
    return Shaping(potential, residual, residual <= tolerance(one.dtype) * size)


def canonical(mdp: MDP, reward: Any, agent: Agent) -> Array:
    """Return the one reward that gives the same policy as `reward`, and has Q = log(policy) / beta.

    Two rewards give the same policy exactly when their canonical forms are equal. If Q has a time
    axis there is seldom such a reward, and the equivalent reward of least norm is returned.

    Args:
        mdp: As for `shape`.
        reward: An array [..., S, A], or a `TransitionReward`.
        agent: As for `shape`.

    >>> twin = irlnx.ambiguity.shape(task.mdp, task.reward, agent, np.arange(task.mdp.n_states))
    >>> first, second = (canonical(task.mdp, x, agent) for x in (task.reward, twin))
    >>> np.allclose(first, second, atol=1e-3)
    True
    """
    if resolute.follows_one_plan(mdp, agent):
        table = jnp.where(mdp.available, as_expected_reward(mdp, reward), 0)
        with jax.ensure_compile_time_eval():
            basis = np.asarray(null_space(mdp, np.zeros(mdp.available.shape), agent), table.dtype)
        return table - jnp.einsum("...sa,nsa,ntb->...tb", table, basis, basis, precision="highest")
    check_shapeable(mdp, agent)
    return _invert(mdp, q_values(mdp, reward, agent), agent, _normalised)


def invert(mdp: MDP, policy: Any, agent: Agent) -> Array:
    """Return the reward under which the agent plays `policy`, with Q = log(policy) / beta.

    Args:
        mdp: A world with no horizon.
        policy: [..., S, A], positive for every available action.
        agent: A naive or sophisticated agent with a discount.

    >>> import irlnx
    >>> task = irlnx.envs.crossroads()
    >>> agent = irlnx.Agent(irlnx.discounts.Hyperbolic(k=1.0))
    >>> reward = invert(task.mdp, np.tile([0.9, 0.1], (5, 1)), agent)
    >>> print(irlnx.policy(task.mdp, reward, agent)[0])
    [0.900 0.100]
    """
    check_shapeable(mdp, agent)
    policy = as_table(mdp, policy, "policy")
    if policy.shape[-2:] != mdp.available.shape:
        raise InputError(
            f"The policy has shape {policy.shape}; it must be [..., S, A] = [..., {mdp.n_states}, "
            f"{mdp.n_actions}]."
        )
    check_policy(mdp, policy, positive=True)
    if agent.lapse is not None:
        raise InputError(
            "invert takes a softmax policy, and this agent has lapses too. Subtract them from the "
            "policy, and pass agent.replace(lapse=None)."
        )
    return _invert(mdp, policy, agent, _from_policy)


def unroll(mdp: MDP, reward: Any) -> tuple[MDP, Any]:
    """Convert a world with a horizon H into an acyclic one, and return it with its matching reward.

    State s at time t has position t * S + s and the label `"s@t"`. States at time H are terminal.

    Args:
        mdp: A world with a horizon.
        reward: An array [..., S, A], or a `TransitionReward`.

    >>> timed = irlnx.envs.random_cyclic(states=4, horizon=3)
    >>> mdp, reward = unroll(timed.mdp, timed.reward)
    >>> mdp.horizon, mdp.depth
    (None, 3)
    """
    check_tabular(mdp)
    if mdp.horizon is None:
        raise InputError("Only a world with a horizon can be unrolled. Use mdp.with_horizon(n).")
    if mdp._planned_in is not mdp:
        raise InputError("Unroll the true world and the believed one, and then use with_belief.")
    size = 200.0 * mdp.horizon * (len(mdp._pair) + mdp.n_states)
    memory.require(size, "The unrolled world", "Shorten the horizon.", host=True)
    times = mdp.horizon + 1
    available = np.tile(mdp.available, (times, 1))
    available[-mdp.n_states :] = False
    unrolled = MDP.from_sparse(
        sparse.kron(sparse.eye_array(times, k=1), mdp.matrix, "csr"),
        ~available.any(1),
        available,
        np.pad(mdp.initial, (0, mdp.horizon * mdp.n_states)),
        states=[f"{state}@{time}" for time in range(times) for state in mdp.states],
        actions=mdp.actions,
    )
    if isinstance(reward := as_batch(mdp, reward), TransitionReward):
        order = np.tile(np.lexsort((mdp._target, mdp._pair)), mdp.horizon)
        return unrolled, unrolled.transition_reward(reward.values[..., order])
    original_state = np.tile(np.arange(mdp.n_states), times)
    return unrolled, as_expected_reward(mdp, reward)[..., original_state, :]


def why_not_shapeable(mdp: MDP, agent: Agent) -> str | None:
    """Return a sentence on why this agent's Q cannot be inverted to a reward, or None if it can."""
    if not isinstance(agent.discount, Discount):
        return "Shaping is defined for discounts, not aggregators."
    if faces_risk(mdp, agent) and not agent.risk.translation_invariant:
        return f"Under {type(agent.risk).__name__} a reward does not simply add to Q."
    if agent.stance == "resolute":
        return (
            "A resolute agent's Q changes with time and a reward cannot. It has shaping only in a "
            "world that ends and with no risk, and most policies have no reward."
        )
    if mdp.horizon is not None:
        return "Under a horizon Q changes with time. Shape the world that ambiguity.unroll gives."
    return None


def check_shapeable(mdp: MDP, agent: Agent) -> None:
    """Raise InputError unless Q can be inverted to a reward for this world and agent."""
    check_tabular(mdp)
    check_agent(agent)
    if reason := why_not_shapeable(mdp, agent):
        raise InputError(f"{reason} ambiguity.null_space finds what behaviour cannot reveal here.")


def _as_potential(mdp: MDP, potential: Any, batch: tuple[int, ...]) -> Array:
    """Return `potential` as a float array [..., S], in the order of the world's states.

    InputError is raised if its shape is wrong, its leading axes do not broadcast with `batch`, or
    it is not finite in a non-terminal state.
    """
    potential = as_floats(mdp._states.aligned(potential, -1))
    if potential.shape[-1:] != (mdp.n_states,):
        raise InputError(f"A potential has shape [..., S = {mdp.n_states}], not {potential.shape}.")
    broadcast_batches({"the reward": batch, "the potential": potential.shape[:-1]})
    if not is_traced((potential, mdp.terminal)):
        bad = ~np.isfinite(np.asarray(potential)) & ~mdp.terminal
        if bad.any():
            state = np.argwhere(bad)[0, -1]
            raise InputError(f"The potential of {mdp._states.name(state)} is not finite.")
    return potential


@compiled
def _lowered(q: Array, potential: Array, terminal: Array) -> Array:
    """Return Q(s, a) - potential(s), with the potential taken as zero in terminal states."""
    return q - jnp.where(terminal, 0, potential).astype(q.dtype)[..., None]


def _invert(mdp: MDP, table: Any, agent: Agent, query: Query) -> Array:
    """Solve for the reward [..., S, A] that gives the agent a required Q.

    `table` [..., S, A] holds Q-values or a policy. `query` turns it into the required Q and runs
    the solver backwards: it is `_as_given`, `_normalised` or `_from_policy`.
    """
    table = as_expected_reward(mdp, table)
    mdp = mdp._planned_in
    choose = select_solver if mdp.depth is None else acyclic_solver
    solver = within_memory(mdp, choose(mdp, agent, dtype_of(table)), table, agent)
    if mdp.depth is None:
        # On cycles the inverse is a fixed point, which is found for one member at a time.
        solver = solver._with(chunk=1)
    return run(query, mdp, solver, None, table, agent)


def _inversion(as_q: Callable[[Table, Array], Table]) -> Query:
    """Decorate `as_q(table, beta)`, which gives a required Q, so that it solves for the reward.

    The result is a function `query(solver, None, table, agent)` for `planning.running.run`. It
    returns the reward under which the agent has that Q, which is NaN if the solve fails, and the
    `Status` of the solve.
    """

    def query(solver: Any, _: None, table: Any, agent: Agent) -> tuple[Array, Status]:
        """Return the reward whose Q is `as_q(table, beta)`, or NaN, and the solve's status."""
        problem = PlanningBatch(solver, table, agent)
        q = solver.world.mask(as_q(problem.reward, problem.beta))
        reward, status = solver.invert(problem, q)
        reward = each(finite, reward)
        status = solver.final_status(problem, status, jnp.isfinite(total(reward)))
        return status.nan_if_failed(stack(reward, 1)), status

    return query


@_inversion
def _as_given(q: Table, beta: Array) -> Table:
    """Return `q` unchanged, as the Q that a reward must give.

    The decorator turns this into a function that solves for that reward.
    """
    return q


@_inversion
def _normalised(q: Table, beta: Array) -> Table:
    """Return log(softmax(beta * q)) / beta, the canonical Q with the same policy as `q`.

    The decorator turns this into a function that solves for the reward with that Q.
    """
    return each(lambda x: x / beta, Softmax.of(q, beta).log_policy)


@_inversion
def _from_policy(policy: Table, beta: Array) -> Table:
    """Return log(policy) / beta, the canonical Q of a policy, and zero where the policy is zero.

    The decorator turns this into a function that solves for the reward with that Q.
    """
    return each(lambda p: jnp.log(jnp.where(p > 0, p, 1)) / beta, policy)
