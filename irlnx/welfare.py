"""What an agent's behaviour is worth to it, and what it would pay to have fewer options.

Each function takes a world of any kind, one reward as `log_likelihood` takes it, and one agent. The
reward and the agents' parameters may be traced by `jax.vmap`, and a failed solve then gives NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from irlnx.agent import Agent
from irlnx.discounts import Discount
from irlnx.errors import InputError, check_choice
from irlnx.kernels.backups import finite
from irlnx.planning import choices, expected_score, policy, q_values
from irlnx.planning.evaluation import value_with_bonus
from irlnx.planning.select import faces_risk, remembers
from irlnx.planning.solvers.discounted import as_discounting
from irlnx.worlds import TransitionReward, World
from irlnx.worlds.goals import Restricted
from irlnx.worlds.transition_reward import restored


def judge(agent: Agent, preferences: Any) -> Agent:
    """Return an agent that holds the preferences by which the welfare of `agent` is measured.

    `preferences` is `"first"` for `agent` itself, `"long_run"` for the limit of its discount as
    seen from the distant past, or any discount. The attitude to risk is always that of `agent`.
    """
    if isinstance(preferences, Discount):
        return Agent(preferences, risk=agent.risk)
    check_choice("preferences", preferences, ("first", "long_run"))
    if preferences == "first":
        return agent
    return Agent(as_discounting(agent).discount._long_run(), risk=agent.risk)


def welfare(world: Any, reward: Any, agent: Agent, by: Agent, surplus: bool) -> Array:
    """Return the expected value of an episode in which `agent` follows its noisy policy.

    In a sampled world it is the policy's value under the regression, averaged over the demonstrated
    first observations.

    Args:
        world: The world.
        reward: The reward.
        agent: The agent that acts.
        by: The agent whose discount, or aggregator, and attitude to risk give the value.
        surplus: Whether the noise in choices is taste that counts, so that each decision is also
            worth entropy / beta.
    """
    endless = agent.stance == "resolute" and world._most_decisions is None
    if remembers(agent) or endless:
        raise InputError(
            "This resolute agent's policy depends on its past, or on time without end, so it is no "
            "table to value. Give it a discount, and the world a horizon."
        )
    policy_of = functools.partial(
        policy if world._is_tabular else choices.sampled_policy, world, reward
    )
    discount = by.discount._as_discount()
    if discount is None:
        _check_can_score(world, surplus)
        aggregator: Any = by.discount
        listed = world._as_mdp() if isinstance(world, Restricted) else world
        return expected_score(listed, reward, policy_of(agent), aggregator).value
    chances = policy_of(agent)
    bonus = _surplus(world, agent, chances, policy_of) if surplus else None
    by = Agent(discount, risk=by.risk)
    if not world._is_tabular:
        return choices.sampled_value(world, reward, chances, by, bonus)
    return _mean(value_with_bonus(world, reward, chances, by, bonus), world.initial)


def _check_can_score(world: World, surplus: bool) -> None:
    """Raise InputError if `surplus` is asked for, or if the world is sampled and not tabular.

    Neither is possible when welfare is the expected score of an aggregator other than `Sum`.
    """
    if surplus:
        raise InputError("The logit surplus adds to a sum, not an aggregator. Drop surplus=.")
    if not world._is_tabular:
        raise InputError(
            "An aggregator's expected score depends on the whole distribution of an episode's "
            "rewards, and a sampled world gives only expectations. Pass a discount as "
            "preferences=, or bin the states and use irlnx.estimate_world."
        )


def _surplus(
    world: World, agent: Agent, chances: Array, policy_of: Callable[[Agent], Array]
) -> Array:
    """Return the logit surplus, entropy / beta, for each row of the agent's policy `chances`.

    It is the mean random utility that the chosen action adds, if the noise in choices is taste.
    Lapses add none, so for an agent that lapses it is (1 - lapse) times the surplus of the policy
    without lapses, which `policy_of(agent)` computes. InputError is raised under risk, or for a
    resolute agent whose Q is not rescaled.
    """
    if faces_risk(world, agent):
        raise InputError("Under risk the logit surplus does not add to the value. Drop surplus=.")
    if agent.stance == "resolute" and not as_discounting(agent).rescale:
        raise InputError("With rescale=False the shocks grow with time. Drop surplus=.")
    deliberate: Any = 1.0
    if agent.lapse is not None:
        chances = policy_of(agent._with(lapse=None))
        deliberate = 1 - agent.lapse
    logs = jnp.log(jnp.where(chances > 0, chances, 1)) - _log_volumes(world, chances)
    entropy = -jnp.sum(chances * logs, -1)
    return entropy / agent.beta * deliberate


def _log_volumes(world: World, chances: Array) -> Any:
    """Return the log of the volume for which each node of continuous actions stands, or else 0."""
    if (box := world._box) is None:
        return 0
    return np.pad(box.log_weights, (0, world.n_actions - box.size)).astype(chances.dtype)


def _expected_by_agent(world: Any, reward: Any, agent: Agent) -> Array:
    """Return the value that the agent itself expects of an episode, averaged over first states.

    A state's value comes from the Q of time 0 by the agent's `backup`: the maximum, the soft
    maximum, or the mean under softmax(beta * Q). An agent that mispredicts its later selves may
    really get another value.
    """
    if world._is_tabular:
        q = q_values(world, reward, agent, steps=1).reshape(-1, *world.available.shape)[0]
        shares = jnp.where(world.terminal, 0, world.initial)
    else:
        first, shares = world._starts
        q = choices.at_observations(world, reward, agent, first, np.zeros_like(first))["q"]
    logits = jnp.where(q == -jnp.inf, q, agent.beta * finite(q)) + _log_volumes(world, q)
    if agent.backup == "max":
        values = q.max(1)
    elif agent.backup == "soft":
        values = jax.nn.logsumexp(logits, 1) / agent.beta
    else:
        values = jnp.sum(jax.nn.softmax(logits) * finite(q), 1)
    return _mean(values, shares)


def _mean(values: Array, shares: Any) -> Array:
    """Return the sum of `values` times `shares`, in the dtype of `values`."""
    return jnp.sum(values * shares.astype(values.dtype))


def without(world: Any, removed: Any) -> Any:
    """Return a world of the same kind in which some actions are no longer available.

    `removed` is a list of actions, which are removed everywhere, or of (state, action) pairs; or it
    is a bool [S, A]. In a sampled world an action can be removed only everywhere.
    """
    world._check_discrete("Removing an action")
    if isinstance(removed, pd.DataFrame) or getattr(removed, "dtype", None) == np.bool_:
        mask = np.asarray(world._aligned(removed)) > 0
        if mask.shape != world.available.shape:
            raise InputError(f"A mask of removed actions has the shape {world.available.shape}.")
    else:
        mask = np.zeros(world.available.shape, bool)
        for one in removed if isinstance(removed, list) else [removed]:
            state, action = one if isinstance(one, tuple | list) else (None, one)
            at = slice(None) if state is None else world._states.find([state], lambda _: "removed")
            mask[at, world._actions.find([action], lambda _: "removed")] = True
    if not (mask & world.available).any():
        raise InputError("None of those actions is available, so nothing is removed.")
    left = world.available & ~mask
    if not left.any():
        raise InputError("That removes every action. Leave at least one.")
    stuck = ~left.any(1) & ~world.terminal
    if stuck.any():
        raise InputError(
            f"That leaves no action in {world._states.name(stuck.argmax())}. Remove it from the "
            "other states alone, as a list of (state, action)."
        )
    return world._restricted(left)


def commitment(
    worlds: tuple[Any, ...], reward: Any, agent: Agent, by: Agent, surplus: bool
) -> Array:
    """Return what it is worth to an agent to give up some actions in advance, as two numbers.

    The first is its willingness to pay: the gain in the value that its first self expects, given
    what it believes of its later selves. The second is the gain in `welfare`, which values what it
    really does.

    Args:
        worlds: The original world, and the one with fewer actions that `without` made of it.
        reward: The reward in the original world.
        agent: The agent that acts.
        by: The agent whose discount and attitude to risk measure welfare.
        surplus: Whether welfare counts the noise in choices as taste, worth entropy / beta.
    """
    free, bound = worlds
    if agent.discount._as_discount() is None:
        raise InputError("A payment adds to a sum, and this agent has an aggregator. Use welfare.")
    if faces_risk(free, agent) and not agent.risk.translation_invariant:
        raise InputError(
            f"Under {type(agent.risk).__name__} a payment changes what counts as a gain, so it is "
            "no difference of values. Use welfare, with the changed world as mdp=."
        )

    def values(world: World, reward: Any) -> Array:
        """Return the value that the agent expects in `world`, stacked with its real welfare."""
        in_truth = welfare(world, reward, agent, by, surplus)
        return jnp.stack([_expected_by_agent(world, reward, agent), in_truth])

    bound_reward = reward = restored(reward)
    if isinstance(reward, TransitionReward) and bound._pair is not free._pair:
        kept = bound.available.ravel()[free._pair] & (free._probability > 0)
        bound_reward = bound.transition_reward(reward.values[kept])
    return values(bound, bound_reward) - values(free, reward)
