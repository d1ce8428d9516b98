"""Sampling episodes, all at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from irlnx import memory
from irlnx.errors import InputError, check_count
from irlnx.kernels.matrices import Block
from irlnx.model import MDP, Agent, Demonstrations
from irlnx.planning import lanes
from irlnx.planning.policies import episode_length
from irlnx.planning.scorer import Scorer
from irlnx.planning.solution import prepare, solve
from irlnx.planning.staging import Stage, remembers
from irlnx.pytree import Node, is_traced, member, static


class Sampler(Node):
    """Draws successors by bisecting each row's cumulative probabilities, so no row is padded."""

    first: Any
    cumulative: Any
    target: Any
    initial: Any
    terminal: Any
    halvings: int = static()

    @classmethod
    def of(cls, mdp: MDP) -> "Sampler":
        matrix = mdp.matrix
        widths = np.diff(matrix.indptr)
        total = np.concatenate([[0], np.cumsum(matrix.data)])
        within = total[1:] - np.repeat(total[matrix.indptr[:-1]], widths)
        halvings = int(widths.max() - 1).bit_length()
        return cls(matrix.indptr, within, matrix.indices, mdp.initial, mdp.terminal, halvings)

    def start(self, key: Array, count: int) -> Array:
        """First states. One that is terminal would be an episode with nothing to observe."""
        weights = jnp.where(self.terminal, 0, self.initial)
        return jax.random.choice(key, len(weights), (count,), p=weights).astype(jnp.int32)

    def step(self, key: Array, pair: Array) -> Array:
        """A transition from each pair s * A + a, by its place in the matrix."""
        draw = jax.random.uniform(key, pair.shape, self.cumulative.dtype)
        low, high = self.first[pair], self.first[pair + 1] - 1
        for _ in range(self.halvings):
            middle = low + (high - low) // 2
            beyond = (draw >= self.cumulative[middle]) & (low < high)
            low, high = jnp.where(beyond, middle + 1, low), jnp.where(beyond, high, middle)
        return low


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
    """Episodes of the agent's Boltzmann policy, from `mdp.initial`.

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
    episodes = check_count("episodes", episodes)
    if is_traced((key, mdp, reward, agent)):
        raise InputError("simulate gives episodes of unequal length, so call it outside jit.")
    if batch := lanes.as_reward(mdp, reward).shape[:-2] or agent.batch_shape:
        raise InputError(f"simulate takes one reward and one agent, not a batch {batch}; pick one.")
    if steps is None and not (mdp.horizon or mdp.depth):
        steps = mdp._structure.lifetime(8)
    steps, key = episode_length(mdp, steps), as_key(key)
    what = f"{episodes:,} episodes of up to {steps:,} steps"
    memory.require(48.0 * episodes * steps, what, "Lower episodes= or steps=.", host=True)
    solution = solve(mdp, reward, agent, steps=steps)
    if remembers(agent):
        drawn = _remembering(
            key, Sampler.of(mdp), *prepare(mdp, reward, agent), agent, episodes, greedy
        )
    else:
        table = (solution.greedy if greedy else solution.policy).reshape(-1, *mdp.available.shape)
        drawn = rollout(key, Sampler.of(mdp), table, episodes, steps)[:2]
    state, action = (np.asarray(x)[:steps].T for x in drawn)
    live = ~mdp.terminal[state]
    return Demonstrations._checked(
        mdp, np.nonzero(live)[0], state[live], action[live], str, allow_impossible=True
    )


def as_key(key: Array | int) -> Array:
    """A random key, from one or from a seed."""
    return jax.random.key(key) if isinstance(key, int | np.integer) else key


@functools.partial(jax.jit, static_argnames=("episodes", "greedy"))
def _remembering(
    key: Array,
    sampler: Sampler,
    stage: Stage,
    reward: Any,
    agent: Agent,
    episodes: int,
    greedy: bool,
) -> Any:
    first, rest = jax.random.split(key)
    starts = sampler.start(first, episodes)
    drawn = Scorer(stage, reward, agent).each_lane(lambda lane: lane.episodes(rest, starts, greedy))
    return member(drawn, (..., 0))


def count_sampler(mdp: MDP, policy: np.ndarray) -> Callable[[np.random.Generator, Any], np.ndarray]:
    """Draws the counts [..., T, S, A] of `episodes` episodes of a policy [T, S, A], in NumPy.

    Counts are split multinomially at each step, so the cost does not grow with the episodes.
    """
    rows = np.arange(mdp.matrix.shape[0])
    block = Block.from_rows(mdp.matrix, rows, 0, int(np.diff(mdp.matrix.indptr).max()))
    # NumPy gives the last outcome whatever rounding leaves over, so that must not be padding.
    targets, chances = block.index.T[:, ::-1].astype(int).ravel(), block.weight.T[:, ::-1].copy()
    initial = np.where(mdp.terminal, 0, mdp.initial)

    initial = initial / initial.sum()

    def sample(rng: np.random.Generator, episodes: Any) -> np.ndarray:
        here = rng.multinomial(episodes, initial).reshape(-1, mdp.n_states)
        counts = np.zeros((len(here), *policy.shape))
        bins = (targets + mdp.n_states * np.arange(len(here))[:, None]).ravel()
        for time, choice in enumerate(policy):
            counts[:, time] = chosen = rng.multinomial(here, choice) * mdp.available
            if time + 1 == len(policy):
                break
            landed = rng.multinomial(chosen.reshape(len(here), -1), chances)
            here = np.bincount(bins, landed.ravel(), here.size).astype(int).reshape(here.shape)
        return counts.reshape(np.shape(episodes) + policy.shape)

    return sample


@functools.partial(jax.jit, static_argnames=("episodes", "steps"))
def rollout(
    key: Array, sampler: Sampler, policy: Array, episodes: int, steps: int
) -> tuple[Array, Array, Array]:
    """States, actions and transitions [steps, episodes]. An ended episode stays where it is."""

    def step(state: Array, now: tuple[Array, Array]) -> tuple[Array, Any]:
        time, key = now
        choose, move = jax.random.split(key)
        odds = policy[jnp.minimum(time, len(policy) - 1), state]
        action = jax.random.categorical(choose, jnp.log(odds)).astype(jnp.int32)
        edge = sampler.step(move, state * policy.shape[-1] + action)
        landed = sampler.target[edge].astype(jnp.int32)
        return jnp.where(sampler.terminal[state], state, landed), (state, action, edge)

    first, rest = jax.random.split(key)
    times = (jnp.arange(steps), jax.random.split(rest, steps))
    return lax.scan(step, sampler.start(first, episodes), times)[1]
