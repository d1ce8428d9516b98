"""Simulated demonstrations."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Integer

from irlnx import compiling, memory, sharding
from irlnx.agent import Agent
from irlnx.data import Demonstrations, trips
from irlnx.errors import InputError, check_count
from irlnx.planning import choices, rating, solution
from irlnx.planning.arguments import (
    Reward,
    as_expected_reward,
    as_key,
    as_policy,
    check_tabular,
    check_world,
    episode_length,
)
from irlnx.planning.running import prepare, run
from irlnx.planning.sampling import Sampler, play
from irlnx.planning.select import remembers
from irlnx.planning.solvers.exact import ExactPlan
from irlnx.pytree import AnyArray, Node, array_module, each_channel, is_traced, static
from irlnx.tables.labels import as_list
from irlnx.worlds import MDP, World
from irlnx.worlds.goals import Restricted

_NARROW, _MOST_NARROW = 0.6, 0.05
"""Nodes misstate by over 2% the variance of a normal policy whose standard deviation is below the
first share of their spacing. At most the second share of the simulated decisions may be such."""


class Rollout(Node):
    """Episodes padded to one length, as `rollout` gives them. Under `vmap`, its axes lead.

    Attributes:
        state: The position in `mdp.states` of each step's state, and -1 once the episode has ended.
        action: The position in `mdp.actions` of each step's action, and -1 likewise.
        converged: Whether the agent's solve succeeded. If not, every episode is empty. Outside
            `jit` it always did.
    """

    state: Integer[AnyArray, "*batch episodes steps"]
    action: Integer[AnyArray, "*batch episodes steps"]
    converged: Bool[AnyArray, "*batch"]
    _shape: tuple[int, int] = static()

    def counts(self) -> Array:
        """Return how many episodes took each action in each state at each step, [..., steps, S, A].

        The counts are NaN if the solve did not converge. `Demonstrations.from_counts` takes the
        result.

        >>> irlnx.rollout(0, task.mdp, task.reward, agent, episodes=10).counts().shape
        (4, 17, 3)
        """

        @functools.partial(jnp.vectorize, signature="(e,t),(e,t),()->(t,s,a)")
        def count(state: Array, action: Array, converged: Array) -> Array:
            empty = jnp.zeros((state.shape[1], *self._shape), int)
            found = empty.at[jnp.arange(len(empty)), state, action].add(state >= 0)
            return jnp.where(converged, found.astype(float), jnp.nan)

        return count(self.state, self.action, self.converged)


def simulate(
    key: Array | int,
    mdp: MDP,
    reward: Any = None,
    agent: Any = None,
    episodes: int = 1000,
    *,
    steps: int | None = None,
    greedy: bool = False,
    policy: Any = None,
    believed: Any = None,
    goals: Any = None,
    pairs: Any = None,
    segments: Demonstrations | None = None,
) -> Any:
    """Draw episodes of the agent's Boltzmann policy, or of any other, from `mdp.initial`.

    The result is `Demonstrations`. With `pairs` it is `Preferences`, and the agent is the rater.

    Args:
        key: A JAX random key, or a seed.
        mdp: The world.
        reward: One reward, with no batch axes.
        agent: One agent, with no batch axes.
        episodes: How many.
        steps: Cut each off after this many decisions. A cyclic world with no horizon needs it,
            unless every policy ends soon.
        greedy: Play the best actions, with no noise.
        policy: A policy [S, A] or [T, S, A] to play, in place of `reward` and `agent`.
        believed: The world in which the agent plans, as `MDP.with_belief` takes it.
        goals: A list of states, or a dict such as `{"node": [3, 7]}`. The episodes are shared
            evenly among these goals, and each starts where its goal can be reached.
        pairs: How many pairs of segments to draw at random, and rate; or a table of them, with the
            columns `first` and `second`, and perhaps `subject`.
        segments: The segments to compare. By default they are `episodes` episodes of `policy`, or
            of random play. In a sampled world they are by default its demonstrations.

    >>> from irlnx import discounts, envs
    >>> gym = envs.gym()
    >>> naive = Agent(discounts.Hyperbolic(k=1.0), stance="naive")
    >>> simulate(0, gym.mdp, gym.reward, naive, 1, greedy=True).to_frame().action.tolist()
    ['buy', 'home']
    """
    if is_traced((key, mdp, reward, agent, policy)):
        raise InputError(
            "simulate gives episodes of unequal length. Under jit or vmap use irlnx.rollout."
        )
    if believed is not None:
        check_tabular(mdp, "simulate")
        mdp = mdp.with_belief(believed)
    if pairs is not None:
        keys = jax.random.split(as_key(key), 3)
        if segments is None:
            segments = random_segments(keys[0], mdp, policy, episodes, steps, goals)
        asked = rating.questions(keys[1], segments, pairs)
        prefs = rating.answered(keys[2], mdp, reward, agent, asked, greedy)
        return prefs._simulated_by(None if greedy else _truth(mdp, reward, agent))
    if segments is not None:
        raise InputError("segments= does nothing without pairs=. Add that, or drop it.")
    if policy is not None and (reward is not None or agent is not None or greedy):
        raise InputError("policy= is played as it is, so drop the reward, the agent and greedy=.")
    player = _Player(reward, agent, greedy, policy)
    if goals is None:
        demos = _demonstrations(mdp, _padded(key, mdp, player, episodes, steps, _records(mdp)))
    else:
        demos = _trips(as_key(key), mdp, player, check_count("episodes", episodes), steps, goals)
    if policy is not None or greedy:
        return demos
    if mdp._box is not None:
        _check_nodes_suffice(mdp, reward, agent, demos)
    return demos._simulated_by(_truth(mdp, reward, agent))


def _check_nodes_suffice(mdp: Any, reward: Any, agent: Agent, demos: Demonstrations) -> None:
    """Raise InputError if the policy is often so narrow that draws of nodes would distort it."""
    solver, reward = prepare(mdp, reward, agent, demos=demos)
    spreads = np.asarray(run(choices.densities, mdp, solver, None, reward, agent)["std"])
    is_narrow = (spreads[solver.indices(demos)[1]] < _NARROW * mdp._box.spacing).any(1)
    if is_narrow.mean() > _MOST_NARROW:
        raise InputError(
            f"simulate draws actions from {mdp._box.points} nodes along each dimension, and in "
            f"{is_narrow.mean():.0%} of the decisions the policy is narrower than their spacing. "
            "Build the world with a larger action_points=, or with narrower action_bounds=."
        )


def _truth(mdp: Any, reward: Any, agent: Agent) -> dict[str, Any] | None:
    """Return what a summary shows beside the estimates from simulated data, in a tabular world."""
    if not mdp._is_tabular:
        return None
    return {
        "reward": each_channel(lambda x: np.array(as_expected_reward(mdp, x)), reward),
        "params": agent.params,
        "kind": type(agent.discount).__name__,
    }


def random_segments(
    key: Array, mdp: Any, policy: Any, episodes: int, steps: int | None, goals: Any
) -> Demonstrations:
    """Draw segments for a rater to compare, by `policy` or at random, with where each one led."""
    check_world(mdp)
    if not mdp._is_tabular:
        return mdp.demos
    if policy is None:
        policy = mdp.available / np.maximum(mdp.available.sum(1, keepdims=True), 1)
    player = _Player(None, None, False, policy)
    if goals is not None:
        return _trips(key, mdp, player, check_count("episodes", episodes), steps, goals)
    return _demonstrations(mdp, _padded(key, mdp, player, episodes, steps, records=True))


class _Player(NamedTuple):
    """What chooses the actions in a simulation: an agent with a reward, or else a plain policy."""

    reward: Any
    agent: Any
    greedy: bool
    policy: Any = None


def _records(mdp: Any) -> bool:
    """Return whether episodes record the state in which they end, as in a world of variables."""
    return isinstance(mdp, World) and mdp._states.has_variables


def _demonstrations(mdp: MDP, drawn: tuple[Rollout, Any], **goal: Any) -> Demonstrations:
    """Turn padded episodes, with any state after each step, into demonstrations.

    The step on which a final payment is made is no decision, so it is left out.
    """
    episodes, after = drawn
    live = episodes.state >= 0
    if mdp._states.has_final:
        live &= episodes.action != mdp.n_actions - 1
    following = None
    if after is not None:
        is_last = live & ~np.pad(live[:, 1:], ((0, 0), (0, 1)))
        is_known = after < len(getattr(mdp._states, "keys", mdp._states))
        following = np.where(is_last & is_known, after, -1)[live]
        following = following if (following >= 0).any() else None
    episode, state, action = np.nonzero(live)[0], episodes.state[live], episodes.action[live]
    return Demonstrations._checked(
        mdp, episode, state, action, str, True, following=following, **goal
    )


def _trips(
    key: Array, mdp: MDP, player: _Player, episodes: int, steps: int | None, goals: Any
) -> Demonstrations:
    """Draw episodes that are shared evenly among the `goals` that `simulate` was given."""
    check_tabular(mdp, "simulate")
    variable, _ = trips.goal_column(mdp, goals if isinstance(goals, Mapping) else "goals")
    listed = as_list("goal", goals[variable] if isinstance(goals, Mapping) else goals)
    labels = mdp._states.having(variable)[0]
    if not 0 < len(listed) <= episodes:
        raise InputError(
            f"goals= needs from 1 to {episodes:,} goals, one at most for each episode."
        )
    codes = labels.find(listed, lambda _: "goals")
    every = mdp._goals(variable, codes)
    parts = []
    for i, code in enumerate(codes):
        initial = every.starts(i, mdp.initial, labels.name(code))
        world: Any = Restricted(mdp, every.available(i), initial)
        # Every goal draws as many episodes, so that all share their compiled code.
        most = -(-episodes // len(codes))
        drawn = _padded(jax.random.fold_in(key, i), world, player, most, steps, _records(mdp))
        part = _demonstrations(mdp, drawn)[: len(range(i, episodes, len(codes)))]
        seen, owners = part._episodes()
        seen = seen._with(goal=np.full_like(seen.state, code), goal_variable=variable)
        parts.append(Demonstrations._counted(part._states, part._actions, seen, owners))
    return Demonstrations.concatenate(parts)


def rollout(
    key: Array | int,
    mdp: MDP,
    reward: Any,
    agent: Agent,
    episodes: int = 1000,
    *,
    steps: int | None = None,
    greedy: bool = False,
) -> Rollout:
    """Draw the episodes that `simulate` does, as arrays of fixed shape for `jit` and `vmap`.

    The arguments are `simulate`'s. `episodes`, `steps` and `greedy` cannot be traced.

    Args:
        key: As for `simulate`.
        mdp: As for `simulate`.
        reward: As for `simulate`.
        agent: As for `simulate`.
        episodes: As for `simulate`.
        steps: As for `simulate`.
        greedy: As for `simulate`.

    >>> from irlnx import discounts, envs
    >>> gym = envs.gym()
    >>> naive = Agent(discounts.Hyperbolic(k=1.0), stance="naive")
    >>> draw = jax.jit(lambda key: rollout(key, gym.mdp, gym.reward, naive, 1, greedy=True))
    >>> print(draw(jax.random.key(0)).action)
    [[ 0  3 -1]]
    """
    drawn, _ = _padded(key, mdp, _Player(reward, agent, greedy), episodes, steps)
    return jax.tree.map(jnp.asarray, drawn)


def _padded(
    key: Any, mdp: MDP, player: _Player, episodes: int, steps: int | None, records: bool = False
) -> tuple[Rollout, Any]:
    """Check the arguments of `simulate`, and draw its episodes, padded to one length.

    The arrays are NumPy's unless something is traced, so that nothing more is compiled. The second
    result is the state after each step if the caller `records` those, and otherwise None.
    """
    reward, agent, greedy, given = player
    if not isinstance(mdp, World) or not (isinstance(agent, Agent) or given is not None):
        kinds = ", ".join(type(argument).__name__ for argument in (key, mdp, reward, agent))
        raise InputError(
            f"Expected a key, an MDP, a reward and an Agent, in that order, but got {kinds}. To "
            "play a policy, use simulate(key, mdp, policy=policy)."
        )
    episodes = check_count("episodes", episodes)
    if given is None:
        _check_one(mdp, reward, agent)
    check_tabular(mdp)
    if steps is None and mdp._most_decisions is None:
        steps = mdp._lifetime(8)
    steps = episode_length(mdp, steps)
    key = as_key(key)
    what = f"{episodes:,} episodes of up to {steps:,} steps"
    memory.require(48.0 * episodes * steps, what, "Lower episodes= or steps=.", host=True)
    chances = _known(_chances(mdp, player, steps)).reshape(-1, *mdp.available.shape)
    if given is None and remembers(agent):
        if mdp._believed is not None:
            raise InputError(
                "This agent's policy depends on its past rewards, and is held only for those that "
                "it believes possible, so it cannot act in another world. Drop the belief."
            )
        solver, reward = prepare(mdp, reward, agent)
        drawn = compiling.run(
            _remembering,
            key,
            Sampler.of(mdp),
            solver,
            reward,
            agent,
            work=solver.work() + episodes * steps,
            episodes=episodes,
            greedy=greedy,
        )
    else:
        drawn = play(key, Sampler.of_states(mdp), chances, episodes, steps + records)[:2]
    after = None
    if records:
        visited = _known(drawn[0])
        after = np.concatenate([visited[1:], np.full_like(visited[:1], mdp.n_states)])[:steps].T
    state, action = (_known(x)[:steps].T for x in drawn)
    xp = array_module(state)
    converged = ~xp.isnan(chances).any()
    ended = xp.asarray(mdp.terminal).__getitem__
    live = converged & ~(ended if xp is np else sharding.along_batch(ended, ()))(state)
    state, action = (xp.where(live, x, -1).astype(np.int32) for x in (state, action))
    return Rollout(state, action, converged, mdp.available.shape), after


def _check_one(mdp: MDP, reward: Any, agent: Agent) -> None:
    """Raise InputError if the reward or the agent has batch axes."""
    tables = each_channel(functools.partial(as_expected_reward, mdp), reward)
    batch = max((x.shape[:-2] for x in jax.tree.leaves(tables)), default=()) or agent.batch_shape
    if batch:
        raise InputError(
            f"Episodes are drawn for one reward and one agent, not a batch {batch}. Pick one, or "
            "use jax.vmap and irlnx.rollout."
        )


def _chances(mdp: MDP, player: _Player, steps: int) -> Any:
    """Return the policy that is played, which is NaN if a traced solve has failed."""
    if player.policy is not None:
        return as_policy(mdp, player.policy)
    if not player.greedy:
        return solution.policy(mdp, player.reward, player.agent, steps=steps)
    solved = solution.solve(mdp, player.reward, player.agent, steps=steps)
    if is_traced(solved):
        return jnp.where(solved.converged, solved.greedy, jnp.nan)
    return solved.greedy


def _known(array: Any) -> Any:
    """Return `array` in NumPy, or if it is traced, with its gradient stopped."""
    return lax.stop_gradient(array) if is_traced(array) else np.asarray(array)


def _remembering(
    key: Array,
    sampler: Sampler,
    solver: ExactPlan,
    reward: Reward,
    agent: Agent,
    episodes: int,
    greedy: bool,
) -> tuple[Array, Array]:
    """Draw episodes of a resolute agent with an aggregator, whose choices depend on past rewards.

    Return the states and the actions, each [steps, episodes]. With `greedy` the agent plays its
    best actions, and otherwise its noisy policy.
    """
    first, rest = jax.random.split(key)
    sample = functools.partial(solver.sample, rest, sampler.start(first, episodes), greedy)
    return solver.over_batch(sample, reward, agent)
