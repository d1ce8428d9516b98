"""Rewards that give the same behaviour, built by backward induction (Theorem 5).

These functions take batches, and work under JAX's transformations.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from irlnx.discounts import Discount, Exponential
from irlnx.errors import InputError
from irlnx.kernels import recursions
from irlnx.kernels.actions import Table, each, stack, total
from irlnx.kernels.backups import finite, log_softmax
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.fixed_points import exact, tolerance
from irlnx.model import MDP, Agent, TransitionReward
from irlnx.parameters import broadcast_batches
from irlnx.planning import lanes
from irlnx.planning.planner import Planner
from irlnx.planning.policies import check_policy
from irlnx.planning.solution import insist, prepare, q_values
from irlnx.planning.timing import Timing
from irlnx.pytree import as_floats, is_traced

_AsQ = Callable[[Planner, Table], Table]


class Shaping(NamedTuple):
    """How near two rewards are to differing by shaping.

    Attributes:
        potential: The potential [..., S] that best turns the first into the second.
        residual: The largest gap in Q that it leaves.
        equivalent: Whether that gap is no more than rounding error.
    """

    potential: Array
    residual: Array
    equivalent: Array


def shape(mdp: MDP, reward: Any, agent: Agent, potential: Any) -> Array:
    """The reward whose Q is Q - potential[s], and which therefore gives the same policy.

    For a naive or sophisticated agent in an acyclic world, these are all the rewards that do
    (Theorems 6 and 7). `potential` is [..., S], and is ignored in terminal states.

    >>> import irlnx
    >>> gym = irlnx.envs.gym()
    >>> naive = irlnx.Agent(irlnx.discounts.Hyperbolic(k=1.0), stance="naive")
    >>> print(shape(gym.mdp, gym.reward, naive, [0, 0, 30, 0])[gym.mdp.available])
    [ 1.0  0.0 -1.0  0.0  0.0]
    """
    check_shapeable(mdp, agent)
    q = q_values(mdp, reward, agent)
    potential = _as_potential(mdp, potential, q.shape[:-2])
    return _invert(mdp, q - potential.astype(q.dtype)[..., None], agent, _as_given)


def shape_classically(mdp: MDP, reward: Any, gamma: Any, potential: Any) -> Array:
    """r + gamma * E[potential(S')] - potential(s), with no potential in terminal states.

    This is the shaping of Ng, Harada and Russell (1999). It leaves an agent's policy unchanged only
    if it discounts by `Exponential(gamma)`, and there is no horizon.
    """
    reward = jnp.asarray(lanes.as_reward(mdp, reward))
    potential = _as_potential(mdp, potential, reward.shape[:-2]).astype(reward.dtype)
    gamma = jnp.asarray(Exponential(gamma).gamma, reward.dtype)
    ahead = stack(mdp._world(reward.dtype).expect(jnp.moveaxis(potential, -1, 0)), 1)
    ahead = gamma[..., None, None] * jnp.moveaxis(ahead, (0, 1), (-2, -1))
    return jnp.where(mdp.available, reward + ahead - potential[..., None], 0)


def shaping_between(mdp: MDP, first: Any, second: Any, agent: Agent) -> Shaping:
    """Whether `second` is `shape(mdp, first, agent, potential)` for some potential, and which."""
    check_shapeable(mdp, agent)
    one, other = (finite(q_values(mdp, reward, agent)) for reward in (first, second))
    potential = (one - other).sum(-1) / jnp.maximum(mdp.available.sum(-1), 1).astype(one.dtype)
    residual = jnp.abs(jnp.where(mdp.available, one - other - potential[..., None], 0)).max(
        (-2, -1)
    )
    size = jnp.maximum(jnp.abs(one).max((-2, -1)), jnp.abs(other).max((-2, -1)))
    return Shaping(potential, residual, residual <= tolerance(one.dtype) * size)


def canonical(mdp: MDP, reward: Any, agent: Agent) -> Array:
    """The one reward in this reward's class whose Q is log(policy) / beta.

    Two rewards give the same policy exactly when their canonical forms are equal.
    """
    check_shapeable(mdp, agent)
    return _invert(mdp, q_values(mdp, reward, agent), agent, _normalised)


def invert(mdp: MDP, policy: Any, agent: Agent) -> Array:
    """The canonical reward under which the agent plays `policy`, [..., S, A], in one pass.

    >>> import irlnx
    >>> task = irlnx.envs.crossroads()
    >>> agent = irlnx.Agent(irlnx.discounts.Hyperbolic(k=1.0))
    >>> reward = invert(task.mdp, np.tile([0.9, 0.1], (5, 1)), agent)
    >>> print(irlnx.policy(task.mdp, reward, agent)[0])
    [0.900 0.100]
    """
    check_shapeable(mdp, agent)
    policy = mdp._aligned(policy)
    if policy.shape[-2:] != mdp.available.shape:
        raise InputError(
            f"The policy has shape {policy.shape}; it must be [..., S, A] = [..., {mdp.n_states}, "
            f"{mdp.n_actions}]."
        )
    check_policy(mdp, policy, positive=True)
    return _invert(mdp, policy, agent, _from_policy)


def unroll(mdp: MDP, reward: Any) -> tuple[MDP, Any]:
    """A world with a horizon H as an acyclic one, with its reward.

    State s at time t has position t * S + s and the label `"s@t"`. Those at time H are terminal.
    """
    if mdp.horizon is None:
        raise InputError("Only a world with a horizon can be unrolled. Use mdp.with_horizon(n).")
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
    if isinstance(reward, TransitionReward):
        order = np.tile(np.lexsort((mdp._target, mdp._pair)), mdp.horizon)
        return unrolled, unrolled.transition_reward(reward.values[..., order])
    return unrolled, lanes.as_reward(mdp, reward)[..., np.tile(np.arange(mdp.n_states), times), :]


def why_not_shapeable(mdp: MDP, agent: Agent) -> str | None:
    """What stands in the way of backward induction, if anything."""
    if not isinstance(agent.discount, Discount):
        return "Shaping is defined for discounts, not aggregators."
    if agent.stance == "resolute":
        return "A resolute agent's Q changes with time and a reward cannot, so it has no shaping."
    if mdp.horizon is not None:
        return "Under a horizon Q changes with time. Shape the world that ambiguity.unroll gives."
    if mdp.depth is None:
        return "This world has cycles, and shaping works backwards from the end."
    return None


def check_shapeable(mdp: MDP, agent: Agent) -> None:
    """Refuse a world or an agent that Theorem 5 does not cover."""
    if reason := why_not_shapeable(mdp, agent):
        raise InputError(f"{reason} ambiguity.null_space finds what behaviour cannot reveal here.")


def _as_potential(mdp: MDP, potential: Any, batch: tuple[int, ...]) -> Array:
    potential = as_floats(mdp._states.aligned(potential))
    if potential.shape[-1:] != (mdp.n_states,):
        raise InputError(f"A potential has shape [..., S = {mdp.n_states}], not {potential.shape}.")
    broadcast_batches({"the reward": batch, "the potential": potential.shape[:-1]})
    if not is_traced((potential, mdp.terminal)):
        for *_, state in np.argwhere(~np.isfinite(np.asarray(potential)) & ~mdp.terminal):
            raise InputError(f"The potential of {mdp._states.name(state)} is not finite.")
    return jnp.where(mdp.terminal, 0, potential)


def _as_given(planner: Planner, q: Table) -> Table:
    return q


def _normalised(planner: Planner, q: Table) -> Table:
    return each(lambda x: x / planner.beta, log_softmax(q, planner.beta))


def _from_policy(planner: Planner, policy: Table) -> Table:
    return each(lambda p: jnp.log(jnp.where(p > 0, p, 1)) / planner.beta, policy)


def _invert(mdp: MDP, table: Any, agent: Agent, as_q: _AsQ) -> Array:
    stage, table = prepare(mdp, table, agent)
    reward, status = _induct(stage.world, table, agent, stage.timing, as_q)
    insist(mdp, table, status)
    return reward


@functools.partial(jax.jit, static_argnames=("timing", "as_q"))
def _induct(world: Dynamics, table: Array, agent: Agent, timing: Timing, as_q: _AsQ) -> Any:
    """The reward whose Q is `as_q` of `table`."""
    planner = Planner(world, table, agent, timing)
    q = world.mask(as_q(planner, planner.reward))
    reward = each(
        finite, recursions.acyclic(world, planner.stance(), q, timing.depth or 0, invert=True)
    )
    status = planner.checked(exact(table.dtype), jnp.isfinite(total(reward)))
    return lanes.from_lanes(stack(reward, 1), planner.batch), planner.report(status)
