"""Batches of rewards and agents. A caller's batch axes come first, and the kernels' one is last."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from irlnx.agent import Agent
from irlnx.parameters import broadcast_batches
from irlnx.planning.arguments import Reward, expected_reward, own_axes
from irlnx.pytree import member


class Batch(NamedTuple):
    """The shape of a batch of solves: the reward's and the agent's leading axes, broadcast."""

    shape: tuple[int, ...]

    @classmethod
    def of(cls, reward: Reward, agent: Agent) -> "Batch":
        """Return the batch of a reward and an agent, whose batch axes must broadcast."""
        shapes = {"the reward": expected_reward(reward).shape[:-2], "the agent": agent.batch_shape}
        return cls(broadcast_batches(shapes))

    @property
    def size(self) -> int:
        """B, the number of members."""
        return math.prod(self.shape)

    @property
    def axis(self) -> tuple[int, ...]:
        """The shape of the flat batch axis that kernels put last: (B,), or () for a batch of one.

        One member has no such axis, since XLA would vectorise along it.
        """
        return () if self.size == 1 else (self.size,)

    def last(self, x: Array, ndim: int) -> Array:
        """Rearrange `x` from [*batch, *rest] to [*reversed(rest), B]. `rest` has `ndim` axes.

        An `x` with no batch axes gets a last axis of 1, if the kernels have that axis.
        """
        rest = x.shape[x.ndim - ndim :]
        if not self.axis:
            return x.reshape(rest).T
        if x.ndim > ndim:
            x = jnp.broadcast_to(x, self.shape + rest)
        return x.reshape(math.prod(x.shape[: x.ndim - ndim]), *rest).T

    def first(self, x: Array) -> Array:
        """Rearrange `x` from the kernels' [*rest, B] to the caller's [*batch, *rest]."""
        x = jnp.moveaxis(x, -1, 0) if self.axis else x
        return jnp.reshape(x, self.shape + jnp.shape(x)[len(self.axis) :])

    def map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Apply `function` to each member of the batch, by `vmap` over the arguments' last axis.

        The results have the batch axis last too. A batch of one has no such axis, and is a plain
        call.
        """
        if not self.axis:
            return function(*arguments)
        full = jax.tree.map(lambda x: jnp.broadcast_to(x, x.shape[:-1] + self.axis), arguments)
        return jax.vmap(function, in_axes=-1, out_axes=-1)(*full)


def in_chunks(
    solve: Callable[[Reward, Agent], Any], reward: Reward, agent: Agent, most: int | None
) -> Any:
    """Return `solve(reward, agent)`, computed for at most `most` members at a time.

    The results of `solve` must lead with the batch axes. A `most` of None sets no limit.
    """
    batch = Batch.of(reward, agent)
    if most is None or batch.size <= most:
        return solve(reward, agent)
    chunks = -(-batch.size // most)
    size = -(-batch.size // chunks)

    def flat(x: Any, ndim: int) -> Any:
        rest = jnp.shape(x)[jnp.ndim(x) - ndim :]
        return jnp.broadcast_to(x, batch.shape + rest).reshape(batch.size, *rest)

    ranges = agent._ranges()
    params = {
        k: flat(v, ranges[k].ndim) for k, v in agent.params.items() if jnp.ndim(v) > ranges[k].ndim
    }
    rewards = jax.tree.map(flat, reward, own_axes(reward))

    @jax.checkpoint
    def chunk(at: Array) -> Any:
        return solve(member(rewards, at), agent._with_params(member(params, at)))

    found = lax.map(chunk, jnp.arange(chunks * size).reshape(chunks, size) % batch.size)
    return jax.tree.map(
        lambda x: x.reshape(-1, *x.shape[2:])[: batch.size].reshape(batch.shape + x.shape[2:]),
        found,
    )
