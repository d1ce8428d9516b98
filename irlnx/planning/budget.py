"""What a solve needs of memory, and running a batch in pieces where the whole would not fit."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from irlnx import memory
from irlnx.kernels import scan
from irlnx.model import MDP, Agent, TransitionReward
from irlnx.parameters import broadcast_batches
from irlnx.planning import lanes
from irlnx.planning.staging import Stage, as_discounting
from irlnx.planning.timing import offsets
from irlnx.pytree import member

_SHARE = 4
"""A piece of a batch takes at most one part in this many of the memory, to leave room for its
gradient."""

_MOST = 2**30
_KRYLOV_VECTORS = 60


def working_bytes(stage: Stage, agent: Agent, itemsize: int) -> float:
    """Roughly what one member of a batch takes while it is solved."""
    (n_actions, n_states), timing = stage.world.allowed.shape, stage.timing
    rows, width = timing.rows or 1, 1.0
    objective: Any = agent.discount
    if stage.route == "discount":
        agent = as_discounting(agent)
        if timing.depth and agent.stance != "resolute" and (timing.rows or agent.stance != "naive"):
            width += offsets(agent.discount, timing, agent.stance, itemsize)
        numbers = (rows * 2 + width * 2) * n_states * (n_actions + 1) + 4 * (rows + timing.look)
        unknowns = n_states * (n_actions if agent.stance == "sophisticated" else 1)
        if timing.depth is None:
            numbers += unknowns * (3 * unknowns if unknowns <= 512 else _KRYLOV_VECTORS)
    elif stage.edges is not None:
        size = sum(map(np.size, jax.tree.leaves(objective.init)))
        numbers = (timing.look or 1) * n_states * (n_actions + size) + size * stage.edges.pair.size
    elif stage.tree is not None:
        numbers = 4 * sum(leaf.size for leaf in jax.tree.leaves(stage.tree))
    else:
        ages = timing.look if stage.route == "aged" else 1
        numbers = 2 * timing.look * n_states * ages * stage.rows.target.size  # type: ignore[union-attr]
    return float(numbers) * itemsize


def require(
    mdp: MDP, stage: Stage, agent: Agent, itemsize: int, results: float, gradient: bool = False
) -> int:
    """Refuse a solve that cannot fit beside `results` numbers; else say how many fit at once."""
    each, rows = working_bytes(stage, agent, itemsize), stage.timing.rows
    if gradient:
        each += min(each * stage.timing.look / (rows or 1), scan.BUDGET)
    if each + results * itemsize > 2**24:
        remedy = "Solve fewer rewards and agents in one call, or use float32."
        if each > results * itemsize / 4:
            remedy = "Shorten the look-ahead, or use fewer states."
            if mdp.horizon:
                remedy = "Shorten the horizon, or drop it and use a discount with a finite sum."
        span = f" at each of {rows:,} times" if rows else f", {stage.timing.look:,} steps ahead,"
        what = f"Solving {mdp.n_states:,} states{span}"
        memory.require(each + results * itemsize, what, remedy)
    # A power of two, so that similar jobs share compiled code.
    return 2 ** int(np.log2(np.clip(memory.limit() / _SHARE / each, 1, _MOST)))


def batch_of(reward: Any, agent: Agent) -> tuple[int, ...]:
    """The batch axes of a solve."""
    shapes = {"the reward": lanes.expected(reward).shape[:-2], "the agent": agent.batch_shape}
    return broadcast_batches(shapes)


def in_pieces(
    solve: Callable[[Any, Agent], Any], reward: Any, agent: Agent, most: int | None
) -> Any:
    """`solve(reward, agent)`, whose results lead with the batch axes, `most` members at a time."""
    batch = batch_of(reward, agent)
    if most is None or math.prod(batch) <= most:
        return solve(reward, agent)
    count = math.prod(batch)
    pieces = -(-count // most)
    size = -(-count // pieces)

    def flat(x: Any, ndim: int) -> Any:
        rest = jnp.shape(x)[jnp.ndim(x) - ndim :]
        return jnp.broadcast_to(x, batch + rest).reshape(count, *rest)

    ranges = agent._ranges()
    params = {
        k: flat(v, ranges[k].ndim) for k, v in agent.params.items() if jnp.ndim(v) > ranges[k].ndim
    }
    if isinstance(reward, TransitionReward):
        rewards = TransitionReward(flat(reward.values, 1), flat(reward.expected, 2))
    else:
        rewards = flat(reward, 2)

    @jax.checkpoint
    def piece(at: jax.Array) -> Any:
        return solve(member(rewards, at), agent._with_params(member(params, at)))

    found = lax.map(piece, jnp.arange(pieces * size).reshape(pieces, size) % count)
    return jax.tree.map(
        lambda x: x.reshape(-1, *x.shape[2:])[:count].reshape(batch + x.shape[2:]), found
    )
