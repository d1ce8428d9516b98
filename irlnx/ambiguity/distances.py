"""How far apart two rewards are, and what it costs to act on the wrong one.

These functions take batches of rewards, and can be differentiated in them.
"""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from irlnx.agent import Agent
from irlnx.ambiguity import sampled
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
from irlnx.worlds import MDP, SampledWorld, TransitionReward
from irlnx.worlds.checks import as_numbers


def shaping_distance(
    mdp: MDP, first: Any, second: Any, agent: Agent, *, steps: int | None = None
) -> Array:
    """Return the distance between two rewards, ignoring any difference that the agent cannot show.

    It is the root mean square difference between the two Qs, once each has lost its mean over
    actions, in the (time, state) pairs that can be reached. So it is in the reward's units, and is
    zero exactly when the agent behaves alike under both. It is defined for every stance and kind of
    time.

    Args:
        mdp: The world.
        first: A reward.
        second: Another reward.
        agent: The agent.
        steps: As for `irlnx.q_values`.

    >>> twin = irlnx.ambiguity.shape(task.mdp, task.reward, agent, np.arange(task.mdp.n_states))
    >>> print(f"{shaping_distance(task.mdp, task.reward, twin, agent):.2f}")
    0.00
    """
    seen = Observation(mdp, agent, steps)
    one, other = seen.gaps(first), seen.gaps(second)
    return _distance(one, other, one.shape[-1] ** 0.5)


def epic(mdp: MDP | SampledWorld, first: Any, second: Any, gamma: float) -> Array:
    """Return the EPIC distance (Gleave et al. 2021): 0 for equivalent rewards, 1 for opposite ones.

    Coverage is uniform over the transitions that can happen, and canonicalisation over all states
    and actions. That looks at impossible transitions too, so classical shaping is removed only from
    a reward given for all of them, as [..., S, A, S'] or `mdp.transition_reward` of that. Any other
    pays an impossible transition its action's expected reward. If one reward is by state and action
    and the other is only for the transitions that can happen, their expectations are compared.

    The rows of terminal states are ignored, and the shaping that is removed is zero in them. So
    in a world that has any, adding a constant to a reward changes its distances.

    A reward that is constant once canonicalised is at 0 from another such, and 0.5 from the rest.

    In a `SampledWorld` the rewards are functions, and both distributions are those of its log.

    Args:
        mdp: The world.
        first: A reward.
        second: Another reward.
        gamma: The discount of the shaping that is removed.

    >>> print(f"{epic(task.mdp, task.reward, -task.reward, gamma=0.9):.2f}")
    1.00
    """
    check_chance("gamma", gamma)
    if isinstance(mdp, SampledWorld):
        return _distance(
            *(_direction(*sampled.epic_form(mdp, x, gamma)) for x in (first, second)), 2.0
        )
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


def starc(mdp: MDP | SampledWorld, first: Any, second: Any, gamma: float) -> Array:
    """Return the STARC distance: 0 for equivalent rewards, and 2 for opposite ones.

    Each reward becomes its advantage under the uniform policy (VAL), ignoring any horizon, and is
    scaled to unit L2 norm. The metric is L2. A reward under which all policies are equally good
    stays zero: at 0 from another such, and 1 from the rest.

    In a `SampledWorld` the rewards are functions, and are compared at its logged observations.
    Values come from its regression, so shaping is removed only as far as that is accurate.

    Args:
        mdp: The world.
        first: A reward.
        second: Another reward.
        gamma: The discount of the advantages.

    >>> print(f"{starc(task.mdp, task.reward, -task.reward, gamma=0.9):.2f}")
    2.00
    """
    if isinstance(mdp, SampledWorld):
        check_chance("gamma", gamma)
        return _distance(
            *(_direction(*sampled.starc_form(mdp, x, gamma)) for x in (first, second)), 1.0
        )
    check_tabular(mdp)
    if not is_traced(gamma):
        as_numbers("gamma", gamma)
    if gamma == 1 and mdp.horizon and not mdp.terminal.any():
        raise InputError("STARC ignores the horizon, so in this world it needs gamma below 1.")
    one, other = (_starc_direction(mdp.with_horizon(None), r, gamma) for r in (first, second))
    return _distance(one, other, 1.0)


def regret(mdp: MDP, truth: Any, believed: Any, agent: Agent, *, steps: int | None = None) -> Array:
    """Return the true value that the agent loses by acting greedily on `believed`, and not `truth`.

    Both greedy policies are valued under `truth` by the agent's own discount and risk, from
    `mdp.initial`. A naive or sophisticated agent does not maximise that value, so its regret can be
    negative. The agent has no batch axes.

    Args:
        mdp: The world.
        truth: The reward by which both policies are valued.
        believed: The reward on which it acts.
        agent: The agent.
        steps: As for `irlnx.q_values`.

    >>> planner = irlnx.Agent(irlnx.discounts.Exponential(1.0))
    >>> gym = irlnx.envs.gym()
    >>> print(f"{regret(gym.mdp, gym.reward, -gym.reward, planner):.0f}")
    14
    """
    check_agent(agent)
    if not isinstance(agent.discount, Discount):
        raise InputError("regret needs a discount. For an aggregator, use irlnx.expected_score.")
    level = _levelled(mdp, truth) if agent.risk is None else as_reward(mdp, truth)
    return _earned(mdp, level, truth, agent, steps) - _earned(mdp, level, believed, agent, steps)


def _earned(mdp: MDP, truth: Any, believed: Any, agent: Agent, steps: int | None) -> Array:
    """Return the true value that the agent gets by acting greedily on the reward `believed`.

    The greedy policy is evaluated under the reward `truth`, by the agent's own discount and risk,
    and averaged over `mdp.initial`.
    """
    solution = solve(mdp, believed, agent, steps=steps)
    batch = solution.converged.shape
    timed = solution.greedy.ndim - len(batch) == 3

    def values(policy: Array, table: Array, by_transition: Array | None = None) -> Array:
        """Return each state's value under `policy`, for the expected reward `table` [S, A].

        `by_transition` has each transition's own reward, if that depends on the next state.
        """
        reward = table if by_transition is None else TransitionReward(by_transition, table)
        return evaluate(mdp, reward, policy, agent.discount, risk=agent.risk)

    signature = "(t,s,a),(s,a)" if timed else "(s,a),(s,a)"
    parts = [truth]
    if isinstance(truth, TransitionReward):
        parts = [truth.expected, truth.values]
        signature += ",(n)"
    each = jnp.vectorize(values, signature=f"{signature}->(s)") if batch else values
    return _from_start(each(solution.greedy, *parts), mdp.initial)


@compiled
def _from_start(values: Array, initial: Array) -> Array:
    """Return the mean of the state `values` [..., S] under the starting distribution `initial`."""
    return jnp.sum(values * initial.astype(values.dtype), -1)


def _levelled(mdp: MDP, reward: Any) -> Array:
    """Return the expected reward [..., S, A], less its mean if the world has no terminal state.

    The mean is over available actions. In such a world a constant changes no choice, and with gamma
    near 1 its value would swamp the differences between policies.
    """
    return _less_mean(as_expected_reward(mdp, reward), mdp.available, ~mdp.terminal.any())


@compiled
def _less_mean(reward: Array, available: Array, wanted: Array) -> Array:
    """Subtract from `reward` [..., S, A] its mean over all `available` entries, if `wanted`.

    Entries that are not available are set to zero before the subtraction.
    """
    reward = jnp.where(available, reward, 0)
    return reward - wanted * reward.sum((-2, -1), keepdims=True) / available.sum(dtype=reward.dtype)


def _for_epic(mdp: MDP, reward: Any) -> Any:
    """Check a reward, and return it as an array [..., S, A] or as a `TransitionReward`.

    An array [..., S, A, S'] becomes a `TransitionReward`, so that its next states still count.
    """
    if isinstance(reward, TransitionReward):
        return reward._with(expected=as_expected_reward(mdp, reward))
    array = as_table(mdp, reward)
    full = array.shape[-3:] == (*mdp.available.shape, mdp.n_states)
    return mdp.transition_reward(array) if full else as_expected_reward(mdp, array)


def _epic_direction(mdp: MDP, reward: Any, gamma: float) -> Array:
    """Return the reward's EPIC canonical form at unit norm, with an entry for each transition."""
    if getattr(reward, "_full", None) is not None:
        by_pair = reward._full.mean(-1)
        reward = mdp.transition_reward(reward._full)
    else:
        table = expected_reward(reward)
        by_pair = array_module(table, mdp.available).where(mdp.available, table, 0)
    values = reward.values if isinstance(reward, TransitionReward) else None
    return _canonicalised(by_pair, values, mdp._pair, mdp._target, mdp.terminal, gamma)


@compiled
def _canonicalised(
    by_pair: Array, values: Any, pair: Array, target: Array, terminal: Array, gamma: Array
) -> Array:
    """Compute EPIC's canonical form of a reward on each transition, centred and at unit norm.

    Args:
        by_pair: The reward [..., S, A], averaged over next states.
        values: Each transition's reward, or None if it is its state and action's.
        pair: Each transition's state and action, as s * A + a.
        target: Each transition's next state.
        terminal: Which states are terminal.
        gamma: The discount of the shaping that is removed.
    """
    state, action = divmod(pair, by_pair.shape[-1])
    if values is None:
        values = by_pair[..., state, action]
    means = jnp.where(terminal, 0, by_pair.mean(-1))
    # The potential solves p(s) = means(s) + gamma * mean(p), and is zero in terminal states. With
    # none of those, its second term is a constant that the centring below removes.
    living = 1 - terminal.mean(dtype=means.dtype)
    ahead = means.mean(-1, keepdims=True) / jnp.where(terminal.any(), 1 - gamma * living, jnp.inf)
    means = jnp.where(terminal, 0, means + gamma * ahead).astype(means.dtype)
    shaped = values + gamma * means[..., target] - means[..., state]
    return _unit(shaped - shaped.mean(-1, keepdims=True), values)


def _starc_direction(mdp: MDP, reward: Any, gamma: float) -> Array:
    """Return the reward's advantage under the uniform policy, flat and at unit norm, for STARC."""
    given = as_expected_reward(mdp, reward)
    reward = _levelled(mdp, reward)
    uniform = mdp.available / mdp.available.sum(1, keepdims=True).clip(1)
    value = evaluate(mdp, reward, uniform, Exponential(gamma))
    advantage = shape_classically(mdp, reward, gamma, value)
    return _unit_advantage(advantage, value, given, mdp.available)


@compiled
def _unit_advantage(advantage: Array, value: Array, reward: Array, available: Array) -> Array:
    """Flatten `advantage` [..., S, A] and scale it to unit norm, or to zero if it is only rounding.

    The size of rounding error is judged from the state `value` and the available `reward`.
    """
    terms = jnp.abs(value) + jnp.abs(jnp.where(available, reward, 0)).max(-1)
    return _unit(advantage.reshape(*advantage.shape[:-2], -1), terms)


@compiled
def _direction(form: Array, terms: Array) -> Array:
    """Scale a canonical form to unit norm, as `_unit` does, in one compiled program."""
    return _unit(form, terms)


@compiled
def _distance(one: Array, other: Array, unit: float) -> Array:
    """Return the Euclidean distance between two arrays along the last axis, divided by `unit`."""
    return _norm(one - other) / unit


def _norm(x: Array) -> Array:
    """Return the L2 norm along the last axis, whose gradient at x = 0 is zero, not NaN."""
    squares = jnp.sum(x * x, -1)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _unit(x: Array, terms: Array) -> Array:
    """Scale `x` to unit L2 norm along its last axis, or return zero if it is only rounding error.

    `terms` are the numbers from which `x` was computed, and they set the size of that error.
    """
    noise = 32 * jnp.finfo(x.dtype).eps * jnp.abs(terms).max(-1, keepdims=True)
    largest = lax.stop_gradient(jnp.abs(x).max(-1, keepdims=True))
    x = jnp.where(largest <= noise, 0, x / jnp.where(largest <= noise, 1, largest))
    return x / jnp.maximum(_norm(x), 0.5)[..., None]
