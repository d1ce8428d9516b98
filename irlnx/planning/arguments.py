"""Checks on the rewards, policies and episode lengths that callers bring."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from irlnx.agent import Agent
from irlnx.data import Preferences
from irlnx.errors import InputError, check_count, check_type
from irlnx.parameters import broadcast_batches
from irlnx.pytree import (
    AnyArray,
    array_module,
    as_floats,
    each_channel,
    is_traced,
)
from irlnx.worlds import MDP, SampledWorld, TransitionReward, World
from irlnx.worlds.checks import SUM_TOLERANCE
from irlnx.worlds.transition_reward import restored, stacked

Reward = AnyArray | TransitionReward | dict[str, Any]
"""A table, a reward for each transition, or one of those for each channel by name."""

_EXAMPLES = {"reward": "a fit's .reward", "policy": "irlnx.policy(mdp, reward, agent)"}


def expected_reward(reward: Any) -> AnyArray:
    """Return a reward's expectation over next states, [..., S, A]. An array is returned as it is.

    For a dict of named reward channels, the result is that of the first channel.
    """
    reward = next(iter(reward.values())) if isinstance(reward, dict) else reward
    return reward.expected if isinstance(reward, TransitionReward) else reward


def is_by_transition(reward: Any) -> bool:
    """Tell whether a reward, or one of its channels, depends on the next state."""
    channels = reward.values() if isinstance(reward, Mapping) else [reward]
    return any(isinstance(x, TransitionReward) for x in channels)


def own_axes(reward: Reward) -> Any:
    """Return a pytree like `reward`, with each array replaced by its number of non-batch axes.

    That is 2 for a table [..., S, A], and 1 for the values by transition in a `TransitionReward`.
    """
    return each_channel(
        lambda x: TransitionReward(1, 2) if isinstance(x, TransitionReward) else 2, reward
    )


def check_world(mdp: Any) -> None:
    """Raise InputError unless a caller's argument is a world, of any kind."""
    check_type("The world", mdp, World, "an MDP, such as a task's .mdp")


def check_tabular(mdp: Any, what: str = "This") -> None:
    """Raise InputError unless `mdp` lists its transitions. `what` names the call that needs it."""
    check_world(mdp)
    mdp._check_tabular(what)


def check_agent(agent: Any) -> None:
    """Raise InputError unless a caller's argument is an Agent."""
    check_type("The agent", agent, Agent, "an Agent, such as irlnx.Agent(discount)")


def as_table(mdp: MDP, given: Any, name: str = "reward") -> Any:
    """Convert a user's reward or policy to an array, with any labelled axes in this world's order.

    Raise InputError, calling it `name`, if it is not an array of numbers.
    """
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
    """Return a caller's reward in a tabular world as a checked array [..., S, A].

    A `TransitionReward` gives its expectation, and channels are refused.
    """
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
    """Check a user's reward for a tabular world, and return it in the form that solvers take.

    A table becomes an array [..., S, A], a `TransitionReward` stays one, and a mapping of named
    channels becomes a dict of those. Raise InputError if the reward does not fit the world.
    """
    if isinstance(reward, Mapping):
        return _as_channels(mdp, reward)
    reward = as_batch(mdp, reward)
    table = as_expected_reward(mdp, reward)
    if not isinstance(reward, TransitionReward):
        return table
    _check_transitions(mdp, reward)
    return TransitionReward(reward.values, table)


def as_batch(mdp: MDP, reward: Any) -> Any:
    """Convert `reward` to one `TransitionReward` if it depends on the next state; else return it.

    A list of rewards, of which some are by transition, is stacked on a new first batch axis. An
    array that was computed from a task's features by transition is turned back into the
    `TransitionReward` that it remembers.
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
    """Return a dict of rewards with each one checked, and with equal batch axes and dtypes."""
    if not given or not all(
        isinstance(k, str) and not isinstance(x, Mapping) for k, x in given.items()
    ):
        raise InputError("A reward's channels are a dict from names to rewards [..., S, A].")
    return _broadcast_channels({name: as_reward(mdp, x) for name, x in given.items()})


def _broadcast_channels(channels: dict[str, Any]) -> dict[str, Any]:
    """Return a dict of named rewards with their batch axes broadcast together, and in one dtype."""
    batch = broadcast_batches({k: expected_reward(x).shape[:-2] for k, x in channels.items()})
    dtype = np.result_type(*(x.dtype for x in jax.tree.leaves(channels)))

    def alike(x: Any, ndim: int) -> Any:
        return array_module(x).broadcast_to(x, batch + x.shape[-ndim:]).astype(dtype)

    return jax.tree.map(alike, channels, own_axes(channels))


def as_sampled_reward(world: SampledWorld, reward: Any) -> Any:
    """Return a caller's reward as a checked array [..., S, A] at `world.observations`.

    `reward` is such an array, or a function as `SampledWorld._evaluated` takes it. For a reward
    with channels there is a dict in place of each array, and the result is a dict too.
    """
    is_function = callable(reward)
    if is_function:
        reward = world._evaluated(reward, "The reward", 0)
    count, n_actions = shape = world.available.shape

    def checked(given: Any) -> Any:
        try:
            values = as_floats(given if is_traced(given) else np.asarray(given))
        except (TypeError, ValueError):
            raise InputError(
                "In a sampled world the reward must be numbers [S, A] at world.observations, or a "
                f"function of observations that gives them, and not {type(given).__name__}."
            ) from None
        if is_function and values.shape in ((count,), (count, 1)):
            values = values.reshape(count, 1).repeat(n_actions, 1)
        if values.shape[-2:] != shape or (is_function and values.ndim > 2):
            wanted = f"[n, A] = {list(shape)}, or [n]"
            if not is_function:
                wanted = f"[..., S, A] = [..., {count}, {n_actions}], at world.observations"
            raise InputError(
                f"The reward of {count} observations has shape {values.shape}; it must be {wanted}."
            )
        if not is_traced(values) and not np.isfinite(values).all():
            *_, state, action = np.argwhere(~np.isfinite(values))[0]
            raise InputError(f"The reward of {world._name(state, action)} is not finite.")
        return values

    if isinstance(reward, Mapping) and reward:
        return _broadcast_channels(each_channel(checked, reward))
    return checked(reward)


def check_can_average(agent: Agent, evidence: Any = None) -> None:
    """Raise InputError unless a reward's expectation over next observations is all that matters."""
    if agent.discount._as_discount() is None:
        raise InputError(
            "A sampled world knows only the expectation of a reward that depends on next_obs, and "
            "an aggregator other than Sum needs more. Use a discount, or a reward of obs alone."
        )
    if isinstance(evidence, Preferences) and agent.rating != "regret":
        raise InputError(
            "A rater sees what each step paid, and a sampled world knows only the expectation of a "
            "reward that depends on next_obs. Add what matters of it to each observation."
        )


def _check_transitions(mdp: MDP, reward: TransitionReward) -> None:
    """Raise InputError unless `reward` has a value for each of this world's transitions."""
    if reward.values.shape[-1] != len(mdp._pair):
        raise InputError("This transition reward is another world's. Use mdp.transition_reward.")


def _under(mdp: MDP, reward: Any) -> Any:
    """Return a `TransitionReward` with its expectation recomputed under this world's probabilities.

    It may have been made for a world with the same transitions and other probabilities. Any other
    reward is returned unchanged, and so is one that is not known to be for these transitions.
    """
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


def as_believed(mdp: Any, reward: Any) -> Any:
    """Return the reward as an agent expects it who plans in another world than it acts in.

    Only a reward by transition differs. InputError is raised if the two worlds do not list the same
    transitions, since it then has no value for some.
    """
    if getattr(mdp, "_believed", None) is None:
        return reward
    believed = mdp._planned_in

    def averaged(channel: Any) -> Any:
        channel = as_batch(mdp, channel)
        if not isinstance(channel, TransitionReward):
            return channel
        both = (mdp._pair, mdp._target), (believed._pair, believed._target)
        if not is_traced(both) and not np.array_equal(*both):
            raise InputError(
                "A reward by transition needs the believed world to list the true one's "
                "transitions. Make it with mdp.with_probabilities, or use a reward [S, A]."
            )
        return believed.transition_reward(channel.values)

    return each_channel(averaged, reward)


def dtype_of(array: Any) -> np.dtype:
    """Return the dtype that JAX gives a reward or an array under its current settings."""
    return jax.dtypes.canonicalize_dtype(expected_reward(array).dtype)


def as_key(key: Any) -> jax.Array:
    """Return a JAX random key, given either a key or a seed. Both may be traced."""
    if isinstance(key, int) and not -(2**63) <= key < 2**63:
        raise InputError("A seed must be below 2**63. Take a smaller one.")
    dtype = getattr(key, "dtype", int if isinstance(key, int) else object)
    is_integer = jax.dtypes.issubdtype(dtype, np.integer)
    if not is_integer and not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise InputError(
            f"The key must be a JAX random key or a whole number, not {type(key).__name__}."
        )
    if is_integer and np.ndim(key) > 0 and dtype != np.uint32:
        raise InputError("The key must be one whole number or a JAX random key, not several seeds.")
    return jax.random.key(key) if is_integer and np.ndim(key) == 0 else key


def episode_length(mdp: MDP, steps: int | None) -> int:
    """Return how many decisions of an episode to follow: `steps`, but no more than any horizon.

    If `steps` is None, return the horizon or else the length of the longest path, and raise
    InputError if the world has neither.
    """
    if steps is not None:
        return min(check_count("steps", steps), mdp.horizon or steps)
    if (longest := mdp._most_decisions) is None:
        raise InputError(
            "This world has cycles and no horizon. Pass steps= to say when episodes are cut off."
        )
    return longest


def as_policy(mdp: MDP, policy: Any) -> Any:
    """Return a caller's policy, checked, as [T, S, A]. T is 1 if it had no time axis."""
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
    """Raise InputError unless `policy`, [..., S, A], is a distribution over available actions.

    With `positive`, each available action must also have a chance above zero. Terminal states and
    traced policies are not checked.
    """
    if is_traced((policy, mdp.available)):
        return
    rows = np.asarray(policy)
    available = np.asarray(mdp.available)
    idle = np.asarray(mdp.terminal)
    valid = np.where(available, rows > 0 if positive else rows >= 0, rows == 0)
    if not (valid | idle[:, None]).all():
        wrong = ~valid.all(-1)
    else:
        wrong = ~(np.abs(rows @ np.ones(mdp.n_actions, rows.dtype) - 1) <= SUM_TOLERANCE)
    if (wrong & ~idle).any():
        at = np.argwhere(wrong & ~idle)[0]
        row = rows[tuple(at)]
        problem = f"The policy in {mdp._states.name(at[-1])} is {row.tolist()}."
        if positive and (row[available[at[-1]]] == 0).any():
            raise InputError(
                f"{problem} No finite reward gives an available action probability zero. Mix in a "
                "little of the uniform policy, or mark the action unavailable."
            )
        raise InputError(f"{problem} It must be a distribution over the actions available there.")
