"""Simulated demonstrations."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Integer

from irlnx import compiling, memory, sharding
from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.errors import InputError, check_count
from irlnx.planning.arguments import Reward, as_expected_reward, as_key, episode_length
from irlnx.planning.running import prepare
from irlnx.planning.sampling import Sampler, play
from irlnx.planning.select import remembers
from irlnx.planning.solution import policy, solve
from irlnx.planning.solvers.exact import ExactPlan
from irlnx.pytree import AnyArray, Node, array_module, each_channel, is_traced, static
from irlnx.worlds import MDP, World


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
    reward: Any,
    agent: Agent,
    episodes: int = 1000,
    *,
    steps: int | None = None,
    greedy: bool = False,
) -> Demonstrations:
    """Draw episodes of the agent's Boltzmann policy, from `mdp.initial`.

    Args:
        key: A JAX random key, or a seed.
        mdp: The world.
        reward: One reward, with no batch axes.
        agent: One agent, with no batch axes.
        episodes: How many.
        steps: Cut each off after this many decisions. A cyclic world with no horizon needs it,
            unless every policy ends soon.
        greedy: Play the best actions, with no noise.

    >>> from irlnx import discounts, envs
    >>> gym = envs.gym()
    >>> naive = Agent(discounts.Hyperbolic(k=1.0), stance="naive")
    >>> simulate(0, gym.mdp, gym.reward, naive, 1, greedy=True).to_frame().action.tolist()
    ['buy', 'home']
    """
    if is_traced((key, mdp, reward, agent)):
        raise InputError(
            "simulate gives episodes of unequal length. Under jit or vmap use irlnx.rollout."
        )
    drawn = _padded(key, mdp, reward, agent, episodes, steps, greedy)
    live = drawn.state >= 0
    demos = Demonstrations._checked(
        mdp, np.nonzero(live)[0], drawn.state[live], drawn.action[live], str, allow_impossible=True
    )
    truth = {
        "reward": each_channel(lambda x: np.array(as_expected_reward(mdp, x)), reward),
        "params": agent.params,
    }
    return demos._simulated_by(None if greedy else truth | {"kind": type(agent.discount).__name__})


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

    >>> from irlnx import discounts, envs
    >>> gym = envs.gym()
    >>> naive = Agent(discounts.Hyperbolic(k=1.0), stance="naive")
    >>> draw = jax.jit(lambda key: rollout(key, gym.mdp, gym.reward, naive, 1, greedy=True))
    >>> print(draw(jax.random.key(0)).action)
    [[ 0  3 -1]]
    """
    return jax.tree.map(jnp.asarray, _padded(key, mdp, reward, agent, episodes, steps, greedy))


def _padded(
    key: Any, mdp: MDP, reward: Any, agent: Agent, episodes: int, steps: int | None, greedy: bool
) -> Rollout:
    """Check the arguments of `simulate`, and draw its episodes, padded to one length.

    The arrays are NumPy's unless something is traced, so that nothing more is compiled.
    """
    if not isinstance(mdp, World) or not isinstance(agent, Agent):
        given = ", ".join(type(argument).__name__ for argument in (key, mdp, reward, agent))
        raise InputError(
            f"Expected a key, an MDP, a reward and an Agent, in that order, but got {given}. To "
            "turn a policy into data, use Demonstrations.from_counts(irlnx.occupancy(mdp, policy), "
            "mdp)."
        )
    episodes = check_count("episodes", episodes)
    tables = each_channel(functools.partial(as_expected_reward, mdp), reward)
    batch = max((x.shape[:-2] for x in jax.tree.leaves(tables)), default=()) or agent.batch_shape
    if batch:
        raise InputError(
            f"Episodes are drawn for one reward and one agent, not a batch {batch}. Pick one, or "
            "use jax.vmap and irlnx.rollout."
        )
    if steps is None and mdp._most_decisions is None:
        steps = mdp._lifetime(8)
    steps = episode_length(mdp, steps)
    key = as_key(key)
    what = f"{episodes:,} episodes of up to {steps:,} steps"
    memory.require(48.0 * episodes * steps, what, "Lower episodes= or steps=.", host=True)
    sampler = Sampler.of(mdp)
    if greedy:
        solution = solve(mdp, reward, agent, steps=steps)
        chances = solution.greedy
        if is_traced(solution):
            chances = jnp.where(solution.converged, chances, jnp.nan)
    else:
        chances = policy(mdp, reward, agent, steps=steps)
    chances = _known(chances).reshape(-1, *mdp.available.shape)
    if remembers(agent):
        solver, reward = prepare(mdp, reward, agent)
        drawn = compiling.run(
            _remembering,
            key,
            sampler,
            solver,
            reward,
            agent,
            work=solver.work() + episodes * steps,
            episodes=episodes,
            greedy=greedy,
        )
    else:
        drawn = play(key, sampler, chances, episodes, steps)[:2]
    state, action = (_known(x)[:steps].T for x in drawn)
    xp = array_module(state)
    converged = ~xp.isnan(chances).any()
    ended = xp.asarray(mdp.terminal).__getitem__
    live = converged & ~(ended if xp is np else sharding.along_batch(ended, ()))(state)
    state, action = (xp.where(live, x, -1).astype(np.int32) for x in (state, action))
    return Rollout(state, action, converged, mdp.available.shape)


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
