"""Shaping for an agent that follows one plan to the end, and so has a Q for each time.

R and R + delta give it the same policy exactly when some potential, zero at the end, has

    delta(s, a) = d(t + 1) / d(t) * E[potential(S', t + 1)] - potential(s, t)

wherever s can be reached at time t. `docs/explanations/ambiguity.md` has the proof.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.agent import Agent
from irlnx.ambiguity.observed import Observation
from irlnx.compiling import compiled
from irlnx.discounts import Discount
from irlnx.errors import InputError
from irlnx.kernels.actions import stack
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.fixed_points import tolerance
from irlnx.planning.arguments import check_agent, check_tabular
from irlnx.planning.select import faces_risk
from irlnx.pytree import cast, is_traced
from irlnx.worlds import MDP


def follows_one_plan(mdp: MDP, agent: Agent) -> bool:
    """Tell whether the agent keeps to one finite plan, so that shaping needs a potential over time.

    That is so for a resolute agent in a world that ends, and for an exponential one under a
    horizon. It is never so with an aggregator, risk or dated payments.
    """
    check_tabular(mdp)
    check_agent(agent)
    if not isinstance(agent.discount, Discount) or mdp.delays is not None or faces_risk(mdp, agent):
        return False
    if agent.stance == "resolute":
        return bool(mdp.horizon or mdp.depth)
    return bool(mdp.horizon) and agent.discount.geometric_from == 0 and agent.belief is None


def change_of_reward(observation: Observation, potential: Array, dtype: Any) -> Array:
    """Return the change of reward [..., S, A] that lowers a resolute agent's Q by `potential`.

    `observation` holds the agent and its world, and `potential` is [S] or [..., T, S]. A state that
    is reached at several times may need a different change at each, and then no reward gives the
    potential. That raises InputError, or under a JAX transformation gives NaN.
    """
    mdp, agent, seen = observation.mdp, observation.agent, observation.seen
    if mdp._times is not None:  # Q has no time axis there, since each state has its own time.
        seen = (np.arange(mdp._times.max())[:, None] == mdp._times)[..., None] & seen
        potential = potential[..., None, :] if potential.ndim > 1 else potential
    times = jnp.arange(len(seen), dtype=dtype)
    if potential.ndim > 1 and mdp._times is None and potential.shape[-2] != len(times):
        raise InputError(
            f"This agent's Q changes with time, so a potential is [S] or [..., T = {len(times)}, "
            f"S], not {potential.shape}."
        )
    discount: Any = cast(agent.discount, dtype)
    logs, ratios = discount._over_batch(lambda one: (one.log_weight(times), one.ratio(times)))
    if not is_traced(logs) and np.isinf(logs).any():
        raise InputError(
            f"{discount!r} reaches zero before this world ends. ambiguity.null_space finds what "
            "behaviour cannot reveal here."
        )
    potential = jnp.where(seen.any(-1), potential, 0).astype(dtype)
    if agent.stance == "resolute" and not agent.rescale:
        potential = potential / jnp.exp(logs)[..., None]
    change, by_time, conflict = _changes(mdp._planned_in._world(dtype), seen, potential, ratios)
    if not is_traced(conflict) and np.asarray(conflict).any():
        *batch, state, action = np.argwhere(conflict)[0]
        at = np.flatnonzero(seen[:, state, action])
        wanted = np.asarray(by_time)[(*batch, at, state, action)]
        raise InputError(
            f"No reward gives this potential: that of {mdp._name(state, action)} would have to "
            f"change by {wanted.min():.4g} at time {at[wanted.argmin()]}, and by "
            f"{wanted.max():.4g} at time {at[wanted.argmax()]}. ambiguity.null_space has the "
            "changes that can be made."
        )
    return change * jnp.where(conflict, jnp.nan, 1).astype(dtype)


@compiled
def _changes(world: Dynamics, seen: Array, potential: Array, ratios: Array) -> tuple[Array, ...]:
    """Compute the change of reward that a `potential` [..., T, S] calls for at each time.

    At time t it is ratios[t] * E[potential(S', t + 1)] - potential(s, t), wherever `seen` [T, S, A]
    is true. `ratios` is d(t + 1) / d(t).

    Returns:
        The mean change over those times, [..., S, A]; the change at each time; and a bool
        [..., S, A] that marks where the times disagree.
    """
    later = jnp.roll(potential, -1, -2).at[..., -1, :].set(0) * ratios[..., None]
    ahead = stack(world.expectation.expect(jnp.moveaxis(later, -1, 0)), 1)
    by_time = jnp.where(seen, jnp.moveaxis(ahead, (0, 1), (-2, -1)) - potential[..., None], 0)
    change = by_time.sum(-3) / seen.sum(0).clip(1).astype(potential.dtype)
    gaps = jnp.where(seen, abs(by_time - change[..., None, :, :]), 0).max(-3)
    size = abs(potential).max((-2, -1), keepdims=True)
    return change, by_time, gaps > 100 * tolerance(potential.dtype) * size
