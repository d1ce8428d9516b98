"""Between the caller's layout, [*batch, S, A], and the kernels', a table of [S, lanes]."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.discounts import Discount
from irlnx.errors import InputError
from irlnx.kernels.exponentials import reciprocal
from irlnx.kernels.recursions import Schedule
from irlnx.model import MDP, TransitionReward

Batch = tuple[int, ...]


def expected(reward: Any) -> Any:
    """A reward's array [..., S, A]."""
    return reward.expected if isinstance(reward, TransitionReward) else reward


def as_payments(mdp: MDP, reward: Any) -> Any:
    """A checked reward that keeps its value for each transition, if it has them."""
    table = as_reward(mdp, reward)
    if not isinstance(reward, TransitionReward):
        return table
    if reward.values.shape[-1] != len(mdp._pair):
        raise InputError("This transition reward is another world's. Use mdp.transition_reward.")
    return reward._with(_full=None)


def as_reward(mdp: MDP, reward: Any) -> Any:
    """The expected reward as an array [..., S, A]."""
    array = mdp._aligned(expected(reward))
    if array.shape[-2:] != (mdp.n_states, mdp.n_actions) or not array.size:
        raise InputError(
            f"The reward has shape {array.shape}; it must be [..., S, A] = [..., {mdp.n_states}, "
            f"{mdp.n_actions}]. mdp.state_reward and mdp.transition_reward convert other forms."
        )
    return array


def dtype_of(array: Any) -> np.dtype:
    """The dtype that JAX gives `array` under its current settings."""
    return jax.dtypes.canonicalize_dtype(array.dtype)


def to_lanes(x: Array, batch: Batch, ndim: int) -> Array:
    """From [*batch, *rest] to [*reversed(rest), lanes]. An unbatched `x` gets a single lane."""
    rest = x.shape[x.ndim - ndim :]
    if x.ndim > ndim:
        x = jnp.broadcast_to(x, batch + rest)
    return x.reshape(math.prod(x.shape[: x.ndim - ndim]), *rest).T


def from_lanes(x: Array, batch: Batch) -> Array:
    """From [*rest, lanes] to [*batch, *rest]."""
    return jnp.moveaxis(x, -1, 0).reshape(batch + x.shape[:-1])


def exponentials(k: Array, look: int, batch: Batch) -> tuple[Array, Array]:
    """1 / (1 + kt) for t from 1 to `look`, as sum(weight * (1 - decay)^(t - 1)), each [K, lanes].

    z = (1 + kt) / (1 + k) stays within [1, look], so one fit of 1 / z serves every k.
    """
    k = to_lanes(k, batch, 0)
    weights, rates = reciprocal(look, k.dtype.itemsize)
    first, speed = (jnp.asarray(x[:, None], k.dtype) for x in (weights * np.exp(-rates), rates))
    return first / (1 + k), -jnp.expm1(-speed * k / (1 + k))


def schedule(discount: Discount, length: int, batch: Batch, dtype: Any) -> Schedule:
    """The discount at times 0 to `length` - 1."""
    times = jnp.arange(length, dtype=dtype)

    def tabulate(one: Discount) -> Schedule:
        weight = one.weight(times)
        if not one.may_revive:
            return Schedule(weight, one.ratio(times), None)
        # Values are divided by d(t) where that is positive, and by nothing where it is zero.
        log = one.log_weight(jnp.arange(length + 1, dtype=dtype))
        alive = log > -jnp.inf
        ratio = jnp.exp(jnp.diff(jnp.where(alive, log, 0)))
        if one.reach is None:
            more = jax.lax.cummax(alive.astype(dtype), reverse=True)[1:] > 0
        else:
            more = times + 1 < one.reach
        return Schedule(weight, jnp.where(more, ratio, 0), jnp.where(alive[:-1], 1, weight))

    tables = discount._over_batch(tabulate)
    return jax.tree.map(lambda x: to_lanes(x.astype(dtype), batch, 1), tables)
