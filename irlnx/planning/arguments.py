"""Checks on the rewards, policies and episode lengths that callers bring."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from irlnx.agent import Agent
from irlnx.errors import InputError, check_count, check_type
from irlnx.parameters import broadcast_batches
from irlnx.pytree import AnyArray, array_module, each_channel, is_traced
from irlnx.worlds import MDP, SampledWorld, TransitionReward
from irlnx.worlds.checks import SUM_TOLERANCE
from irlnx.worlds.transition_reward import restored, stacked

Reward = AnyArray | TransitionReward | dict[str, Any]
"""A table, a reward for each transition, or one of those for each channel by name."""

_EXAMPLES = {"reward": "a fit's .reward", "policy": "irlnx.policy(mdp, reward, agent)"}


def expected_reward(reward: Any) -> AnyArray:
    """The array [..., S, A] of a reward. Channels have one shape, and the first stands for all."""
    reward = next(iter(reward.values())) if isinstance(reward, dict) else reward
    return reward.expected if isinstance(reward, TransitionReward) else reward


def own_axes(reward: Reward) -> Any:
    """A pytree like a checked reward, with how many of each array's axes are not batch axes."""
    return each_channel(
        lambda x: TransitionReward(1, 2) if isinstance(x, TransitionReward) else 2, reward
    )


def check_tabular(mdp: Any, what: str = "This") -> None:
    """Refuse anything but an MDP, where a table of states is needed."""
    if isinstance(mdp, SampledWorld):
        raise InputError(
            f"{what} needs a tabular world. A SampledWorld goes into fit, fit_many, fit_shared, "
            "compare, policy and q_values; irlnx.learning.play runs a policy in an environment."
        )
    check_type("The world", mdp, MDP, "an MDP, such as a task's .mdp")


def check_agent(agent: Any) -> None:
    """Refuse anything but an Agent."""
    check_type("The agent", agent, Agent, "an Agent, such as irlnx.Agent(discount)")


def as_table(mdp: MDP, given: Any, name: str = "reward") -> Any:
    """Return a caller's `"reward"` or `"policy"` as an array, in this world's order."""
    check_tabular(mdp)
    try:
        return mdp._aligned(given)
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(
            f"The {name} must be an array of numbers [S, A], such as {_EXAMPLES[name]}, and this "
            f"{type(given).__name__} is not one."
        ) from None


def as_expected_reward(mdp: MDP, reward: Any) -> AnyArray:
    """A caller's reward as a checked array [..., S, A]."""
    check_tabular(mdp)
    if isinstance(reward, Mapping):
        raise InputError(
            f"This takes one reward, and was given the channels {list(reward)}. Pass one of them, "
            "or use an agent with an aggregator of channels, such as Sum().of(name)."
        )
    array = as_table(mdp, expected_reward(_under(mdp, reward)))
    if array.shape[-2:] != (mdp.n_states, mdp.n_actions) or not array.size:
        raise InputError(
            f"The reward has shape {array.shape}; it must be [..., S, A] = [..., {mdp.n_states}, "
            f"{mdp.n_actions}]. mdp.state_reward and mdp.transition_reward convert other forms."
        )
    return array


def as_reward(mdp: MDP, reward: Any) -> Reward:
    """A checked reward that keeps its value for each transition, if it has them."""
    if isinstance(reward, Mapping):
        return _as_channels(mdp, reward)
    reward = as_batch(mdp, reward)
    table = as_expected_reward(mdp, reward)
    if not isinstance(reward, TransitionReward):
        return table
    _check_transitions(mdp, reward)
    return TransitionReward(reward.values, table)


def as_batch(mdp: MDP, reward: Any) -> Any:
    """Return a `TransitionReward` for anything that holds one, and anything else as it is.

    That is a list of rewards of which some are by transition, or a sum of a task's features.
    """
    if not isinstance(reward, list | tuple):
        return restored(reward)
    members = [as_batch(mdp, x) for x in reward]
    if not any(isinstance(x, TransitionReward) for x in members):
        return reward
    members = [as_reward(mdp, x) for x in members]
    return stacked(
        [x._made_for(mdp._edges) if isinstance(x, TransitionReward) else x for x in members]
    )


def _as_channels(mdp: MDP, given: Mapping[str, Any]) -> dict[str, Any]:
    """Each channel checked, and all with the same batch axes and dtype."""
    if not given or not all(
        isinstance(k, str) and not isinstance(x, Mapping) for k, x in given.items()
    ):
        raise InputError("A reward's channels are a dict from names to rewards [..., S, A].")
    channels = {name: as_reward(mdp, x) for name, x in given.items()}
    batch = broadcast_batches({k: expected_reward(x).shape[:-2] for k, x in channels.items()})
    dtype = np.result_type(*(x.dtype for x in jax.tree.leaves(channels)))

    def alike(x: Any, ndim: int) -> Any:
        return array_module(x).broadcast_to(x, batch + x.shape[-ndim:]).astype(dtype)

    return jax.tree.map(alike, channels, own_axes(channels))


def _check_transitions(mdp: MDP, reward: TransitionReward) -> None:
    if reward.values.shape[-1] != len(mdp._pair):
        raise InputError("This transition reward is another world's. Use mdp.transition_reward.")


def _under(mdp: MDP, reward: Any) -> Any:
    """A transition reward's expectation follows the probabilities of the world it is paid in."""
    if not isinstance(reward, TransitionReward):
        return reward
    edges: Any = vars(reward).get("_edges")
    if edges is mdp._edges:
        return reward
    if mdp._structure.is_reweighted:
        _check_transitions(mdp, reward)
    elif (
        edges is None
        or is_traced((edges.pair, mdp._pair))
        or not (np.array_equal(edges.pair, mdp._pair) and np.array_equal(edges.target, mdp._target))
    ):
        return reward
    return mdp.transition_reward(reward.values)


def dtype_of(array: Any) -> np.dtype:
    """The dtype that JAX gives a reward or an array under its current settings."""
    return jax.dtypes.canonicalize_dtype(expected_reward(array).dtype)


def as_key(key: Any) -> jax.Array:
    """A random key, from one or from a seed, which may be traced."""
    if isinstance(key, int) and not -(2**63) <= key < 2**63:
        raise InputError("A seed must be below 2**63. Take a smaller one.")
    dtype = getattr(key, "dtype", int if isinstance(key, int) else object)
    is_integer = jax.dtypes.issubdtype(dtype, np.integer)
    if not is_integer and not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise InputError(
            f"The key must be a JAX random key or a whole number, not {type(key).__name__}."
        )
    return jax.random.key(key) if is_integer and np.ndim(key) == 0 else key


def episode_length(mdp: MDP, steps: int | None) -> int:
    """The most decisions to follow: `steps`, or all that the world allows."""
    if steps is not None:
        return min(check_count("steps", steps), mdp.horizon or steps)
    if (longest := mdp.horizon or mdp.depth) is None:
        raise InputError(
            "This world has cycles and no horizon. Pass steps= to say when episodes are cut off."
        )
    return longest


def as_policy(mdp: MDP, policy: Any) -> Any:
    """A checked policy, [T, S, A]."""
    table = as_table(mdp, policy, "policy")
    if table.ndim not in (2, 3) or table.shape[-2:] != (mdp.n_states, mdp.n_actions):
        raise InputError(
            f"The policy has shape {table.shape}; it must be [S, A] or [T, S, A] with S = "
            f"{mdp.n_states} and A = {mdp.n_actions}. For a batch of policies use jax.vmap."
        )
    needed = min(filter(None, (mdp.horizon, mdp.depth)), default=1)
    if table.ndim == 3 and len(table) < needed:
        raise InputError(
            f"The policy covers {len(table)} times, but an episode can have {needed} decisions. "
            "Give it a row for each, or no time axis."
        )
    check_policy(mdp, table)
    return table.reshape(-1, *table.shape[-2:])


def check_policy(mdp: MDP, policy: Any, positive: bool = False) -> None:
    """Refuse a policy [..., S, A] that is no distribution over available actions, or has a zero."""
    if is_traced((policy, mdp.available)):
        return
    rows, available = np.asarray(policy), np.asarray(mdp.available)
    ones, idle = np.ones(mdp.n_actions, rows.dtype), np.asarray(mdp.terminal)
    valid = np.where(available, rows > 0 if positive else rows >= 0, rows == 0)
    if not (valid | idle[:, None]).all():
        wrong = ~valid.all(-1)
    else:
        wrong = ~(np.abs(rows @ ones - 1) <= SUM_TOLERANCE)
    for at in np.argwhere(wrong & ~idle):
        row = rows[tuple(at)]
        problem = f"The policy in {mdp._states.name(at[-1])} is {row.tolist()}."
        if positive and (row[available[at[-1]]] == 0).any():
            raise InputError(
                f"{problem} No finite reward gives an available action probability zero. Mix in a "
                "little of the uniform policy, or mark the action unavailable."
            )
        raise InputError(f"{problem} It must be a distribution over the actions available there.")
