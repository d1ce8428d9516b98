"""How far apart two rewards are, and what it costs to act on the wrong one.

These functions take batches of rewards, and can be differentiated in them.
"""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from irlnx.agent import Agent
from irlnx.ambiguity.observed import Observation
from irlnx.ambiguity.shaping import shape_classically
from irlnx.compiling import compiled
from irlnx.discounts import Discount, Exponential
from irlnx.errors import InputError, check_chance
from irlnx.planning import evaluate, solve
from irlnx.planning.arguments import (
    as_expected_reward,
    as_reward,
    as_table,
    check_agent,
    check_tabular,
    expected_reward,
)
from irlnx.pytree import array_module, is_traced
from irlnx.worlds import MDP, TransitionReward
from irlnx.worlds.checks import as_numbers


def shaping_distance(
    mdp: MDP, first: Any, second: Any, agent: Agent, *, steps: int | None = None
) -> Array:
    """The distance modulo the agent's own shaping, in the reward's units.

    It is the root mean square difference between the two Qs, once each has lost its mean over
    actions, in the (time, state) pairs that can be reached. So it is zero exactly when the agent
    behaves alike under both. It is defined for every stance and kind of time.

    Args:
        mdp: The world.
        first: A reward.
        second: Another reward.
        agent: The agent.
        steps: As for `irlnx.q_values`.
    """
    seen = Observation(mdp, agent, steps)
    one, other = seen.gaps(first), seen.gaps(second)
    return _distance(one, other, one.shape[-1] ** 0.5)


def epic(mdp: MDP, first: Any, second: Any, gamma: float) -> Array:
    """The EPIC distance (Gleave et al. 2021): 0 for equivalent rewards, and 1 for opposite ones.

    Coverage is uniform over the transitions that can happen, and canonicalisation over all states
    and actions. That looks at impossible transitions too, so classical shaping is removed only from
    a reward given for all of them, as [..., S, A, S'] or `mdp.transition_reward` of that. Any other
    pays an impossible transition its action's expected reward. If one reward is by state and action
    and the other is only for the transitions that can happen, their expectations are compared.

    A reward that is constant once canonicalised is at 0 from another such, and 0.5 from the rest.

    Args:
        mdp: The world.
        first: A reward.
        second: Another reward.
        gamma: The discount of the shaping that is removed.
    """
    check_chance("gamma", gamma)
    rewards = [_for_epic(mdp, reward) for reward in (first, second)]
    by_transition = [x for x in rewards if isinstance(x, TransitionReward)]
    if len(by_transition) == 1 and by_transition[0]._full is None:
        rewards = list(map(expected_reward, rewards))
    one, other = (_epic_direction(mdp, reward, gamma) for reward in rewards)
    distance = _distance(one, other, 2.0)
    if len(by_transition) == 1 and not is_traced(distance):
        a, b = (np.asarray(expected_reward(x))[..., mdp.available] for x in rewards)
        if np.any(np.isclose(a, b).all(-1) & (np.asarray(distance) > 1e-3)):
            warnings.warn(
                "These rewards have the same expectation, but one depends on the next state, and "
                "EPIC counts that. To ignore it, pass mdp.transition_reward(reward).expected.",
                stacklevel=2,
            )
    return distance


def starc(mdp: MDP, first: Any, second: Any, gamma: float) -> Array:
    """The STARC distance: 0 for equivalent rewards, and 2 for opposite ones.

    Each reward becomes its advantage under the uniform policy (VAL), ignoring any horizon, and is
    scaled to unit L2 norm. The metric is L2. A reward under which all policies are equally good
    stays zero: at 0 from another such, and 1 from the rest.

    Args:
        mdp: The world.
        first: A reward.
        second: Another reward.
        gamma: The discount of the advantages.
    """
    check_tabular(mdp)
    if not is_traced(gamma):
        as_numbers("gamma", gamma)
    if gamma == 1 and mdp.horizon and not mdp.terminal.any():
        raise InputError("STARC ignores the horizon, so in this world it needs gamma below 1.")
    one, other = (_starc_direction(mdp.with_horizon(None), r, gamma) for r in (first, second))
    return _distance(one, other, 1.0)


def regret(mdp: MDP, truth: Any, believed: Any, agent: Agent, *, steps: int | None = None) -> Array:
    """What the agent loses under `truth` by playing its best actions under `believed`.

    Both policies are valued by its own discount and risk, from `mdp.initial`. A naive or
    sophisticated agent does not maximise that value, so its regret can be negative. The agent has
    no batch axes.

    Args:
        mdp: The world.
        truth: The reward by which both policies are valued.
        believed: The reward on which it acts.
        agent: The agent.
        steps: As for `irlnx.q_values`.
    """
    check_agent(agent)
    if not isinstance(agent.discount, Discount):
        raise InputError("regret needs a discount. For an aggregator, use irlnx.expected_score.")
    level = _levelled(mdp, truth) if agent.risk is None else as_reward(mdp, truth)
    return _earned(mdp, level, truth, agent, steps) - _earned(mdp, level, believed, agent, steps)


def _earned(mdp: MDP, truth: Any, believed: Any, agent: Agent, steps: int | None) -> Array:
    solution = solve(mdp, believed, agent, steps=steps)
    batch = solution.converged.shape
    timed = solution.greedy.ndim - len(batch) == 3

    def values(policy: Array, table: Array, by_transition: Array | None = None) -> Array:
        reward = table if by_transition is None else TransitionReward(by_transition, table)
        return evaluate(mdp, reward, policy, agent.discount, risk=agent.risk)

    parts = [truth.expected, truth.values] if isinstance(truth, TransitionReward) else [truth]
    signature = f"({'t,' * timed}s,a),(s,a){',(n)' * (len(parts) - 1)}->(s)"
    each = jnp.vectorize(values, signature=signature) if batch else values
    return _from_start(each(solution.greedy, *parts), mdp.initial)


@compiled
def _from_start(values: Array, initial: Array) -> Array:
    return jnp.sum(values * initial.astype(values.dtype), -1)


def _levelled(mdp: MDP, reward: Any) -> Array:
    """The reward less its mean, if nothing ends early. With gamma near 1 that swamps the rest."""
    return _less_mean(as_expected_reward(mdp, reward), mdp.available, ~mdp.terminal.any())


@compiled
def _less_mean(reward: Array, available: Array, wanted: Array) -> Array:
    reward = jnp.where(available, reward, 0)
    return reward - wanted * reward.sum((-2, -1), keepdims=True) / available.sum(dtype=reward.dtype)


def _for_epic(mdp: MDP, reward: Any) -> Any:
    """A checked table, or a `TransitionReward`, which an array [..., S, A, S'] becomes."""
    if isinstance(reward, TransitionReward):
        return reward._with(expected=as_expected_reward(mdp, reward))
    array = as_table(mdp, reward)
    full = array.shape[-3:] == (*mdp.available.shape, mdp.n_states)
    return mdp.transition_reward(array) if full else as_expected_reward(mdp, array)


def _epic_direction(mdp: MDP, reward: Any, gamma: float) -> Array:
    if getattr(reward, "_full", None) is not None:
        reward, by_pair = mdp.transition_reward(reward._full), reward._full.mean(-1)
    else:
        table = expected_reward(reward)
        by_pair = array_module(table, mdp.available).where(mdp.available, table, 0)
    values = reward.values if isinstance(reward, TransitionReward) else None
    return _canonicalised(by_pair, values, mdp._pair, mdp._target, gamma)


@compiled
def _canonicalised(by_pair: Array, values: Any, pair: Array, target: Array, gamma: Array) -> Array:
    """EPIC's canonical form at unit norm. `values`, if given, has each transition's reward."""
    state, action = divmod(pair, by_pair.shape[-1])
    values, means = by_pair[..., state, action] if values is None else values, by_pair.mean(-1)
    shaped = values + gamma * means[..., target] - means[..., state]
    return _unit(shaped - shaped.mean(-1, keepdims=True), values)


def _starc_direction(mdp: MDP, reward: Any, gamma: float) -> Array:
    given, reward = as_expected_reward(mdp, reward), _levelled(mdp, reward)
    uniform = mdp.available / mdp.available.sum(1, keepdims=True).clip(1)
    value = evaluate(mdp, reward, uniform, Exponential(gamma))
    return _unit_advantage(
        shape_classically(mdp, reward, gamma, value), value, given, mdp.available
    )


@compiled
def _unit_advantage(advantage: Array, value: Array, reward: Array, available: Array) -> Array:
    terms = jnp.abs(value) + jnp.abs(jnp.where(available, reward, 0)).max(-1)
    return _unit(advantage.reshape(*advantage.shape[:-2], -1), terms)


@compiled
def _distance(one: Array, other: Array, unit: float) -> Array:
    return _norm(one - other) / unit


def _norm(x: Array) -> Array:
    """The L2 norm, with a gradient of zero rather than NaN at zero."""
    squares = jnp.sum(x * x, -1)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _unit(x: Array, terms: Array) -> Array:
    """`x` at unit norm, or zero if it is only the rounding error of the `terms` that made it."""
    noise = 32 * jnp.finfo(x.dtype).eps * jnp.abs(terms).max(-1, keepdims=True)
    largest = lax.stop_gradient(jnp.abs(x).max(-1, keepdims=True))
    x = jnp.where(largest <= noise, 0, x / jnp.where(largest <= noise, 1, largest))
    return x / jnp.maximum(_norm(x), 0.5)[..., None]
