"""Drawing the episodes of a given policy, all at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Integer

from irlnx import compiling, sharding
from irlnx.kernels.operators.factored import Chains
from irlnx.kernels.operators.storage import Block
from irlnx.pytree import AnyArray, Node, is_traced, static
from irlnx.worlds import MDP

_MANY_STATES = 4096


class Sampler(Node):
    """A world laid out for drawing next states, by bisecting cumulative probabilities.

    Attributes:
        first: Where the transitions of each pair s * A + a start, and then their total number.
        cumulative: The running sum of the probabilities within each pair.
        target: Each transition's next state.
        initial: The distribution of the first state.
        terminal: Which states end an episode.
        halvings: How many bisections the pair with the most transitions needs.
        chains: The moves of any independent variables that the transitions leave out.
    """

    first: Integer[AnyArray, " pairs_and_1"]
    cumulative: Float[AnyArray, " transitions"]
    target: Integer[AnyArray, " transitions"]
    initial: Float[AnyArray, " S"]
    terminal: Bool[AnyArray, " S"]
    halvings: int = static()
    chains: Chains | None = None

    @classmethod
    def of(cls, mdp: MDP) -> "Sampler":
        """Return the sampler of a world, whose probabilities may be traced."""
        if is_traced(mdp._edges):
            return cls._of_traced(mdp)
        return cls._of_matrix(mdp, mdp.matrix)

    @classmethod
    def of_states(cls, mdp: Any) -> "Sampler":
        """Return a sampler for a caller who reads only the next states, and not the transitions."""
        if not mdp._is_factored:
            return cls.of(mdp)
        held, chains = mdp._factors
        return cls._of_matrix(mdp, held)._with(chains=chains)

    @classmethod
    def _of_matrix(cls, mdp: MDP, matrix: Any) -> "Sampler":
        """Return the sampler of a matrix [S * A, S], with the world's starts and ends."""
        widths = np.diff(matrix.indptr)
        total = np.concatenate([[0], np.cumsum(matrix.data)])
        within = total[1:] - np.repeat(total[matrix.indptr[:-1]], widths)
        if not matrix.data.all():  # What rounding leaves over must not go to a last entry of zero.
            within[total[1:] == np.repeat(total[matrix.indptr[1:]], widths)] = 1
        halvings = int(widths.max() - 1).bit_length()
        return cls(matrix.indptr, within, matrix.indices, mdp.initial, mdp.terminal, halvings)

    @classmethod
    def _of_traced(cls, mdp: MDP) -> "Sampler":
        """Return the sampler of a traced world, computed in JAX.

        Each pair has its own running sum, since one over all pairs would be too coarse in float32.
        """

        def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
            return right[0], jnp.where(left[0] == right[0], left[1], 0) + right[1]

        listed = lax.stop_gradient((mdp._pair, mdp._target, mdp._probability))
        pair, target, probability = lax.sort(listed, num_keys=2)
        first = jnp.searchsorted(pair, jnp.arange(mdp.available.size + 1))
        within = lax.associative_scan(add, (pair, probability))[1]
        within /= within[first[pair + 1] - 1]
        return cls(first, within, target, mdp.initial, mdp.terminal, mdp.n_states.bit_length())

    def start(self, key: Array, count: int) -> Array:
        """Draw `count` first states. None is terminal, or its episode would have no decision."""
        weights = jnp.where(self.terminal, 0, self.initial)
        if len(weights) > _MANY_STATES and weights.dtype == jnp.float32:
            # A running sum in float32 is too coarse for so many, and one of integers is exact.
            ends = jnp.cumsum(jnp.round(weights / weights.sum() * 2.0**31).astype(jnp.uint32))
            draw = jax.random.randint(key, (count,), 0, ends[-1], jnp.uint32)
            return jnp.searchsorted(ends, draw, "right").astype(jnp.int32)
        drawn = jax.random.choice(key, len(weights), (count,), p=weights)
        # Rounding can leave a sliver of the running sum to a state that has no weight.
        return jnp.where(weights[drawn] > 0, drawn, weights.argmax()).astype(jnp.int32)

    def step(self, key: Array, pair: Array) -> Array:
        """Draw a transition for each index s * A + a in `pair`, and return their positions.

        The next states themselves are `self.target` at those positions.
        """
        draw = jax.random.uniform(key, pair.shape, self.cumulative.dtype)
        low, high = self.first[pair], self.first[pair + 1] - 1
        for _ in range(self.halvings):
            middle = low + (high - low) // 2
            beyond = (draw >= self.cumulative[middle]) & (low < high)
            low, high = jnp.where(beyond, middle + 1, low), jnp.where(beyond, high, middle)
        return low

    def landed(self, key: Array, edge: Array) -> Array:
        """Return the next state after each transition, with any independent variables drawn."""
        state = self.target[edge].astype(jnp.int32)
        if self.chains is None:
            return state
        in_blocks = state < self.chains.n_states
        stride = self.chains.block
        for i, matrix in enumerate(self.chains.matrices):
            stride //= len(matrix)
            was = state // stride % len(matrix)
            now = jax.random.categorical(jax.random.fold_in(key, i + 1), jnp.log(matrix)[was])
            state += jnp.where(in_blocks, (now - was) * stride, 0).astype(jnp.int32)
        return state


def count_sampler(mdp: MDP, policy: np.ndarray) -> Callable[[np.random.Generator, Any], np.ndarray]:
    """Return a function `sample(rng, episodes)` that draws the counts of a policy's decisions.

    `policy` is [T, S, A], `episodes` is a number of episodes or an array [...] of them, and the
    counts are [..., T, S, A]. They are split multinomially at each step, in NumPy, so the cost does
    not grow with the number of episodes.
    """
    rows = np.arange(mdp.matrix.shape[0])
    block = Block.from_rows(mdp.matrix, rows, 0, int(np.diff(mdp.matrix.indptr).max()))
    # NumPy gives the last outcome whatever rounding leaves over, so that must not be padding.
    targets = block.index.T[:, ::-1].astype(int).ravel()
    chances = block.weight.T[:, ::-1].copy()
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


def play(
    key: Array, sampler: Sampler, policy: AnyArray, episodes: int, steps: int
) -> tuple[Array, Array, Array]:
    """Draw episodes of a policy [T, S, A], whose last row is played from then on.

    Return the states, the actions and the transitions' positions in `sampler.target`, each [steps,
    episodes]. An episode that has ended stays in its terminal state.
    """
    work = episodes * steps * policy.shape[-1]
    return compiling.run(_play, key, sampler, policy, work=work, episodes=episodes, steps=steps)


def _play(*arguments: Any, episodes: int, steps: int) -> tuple[Array, Array, Array]:
    """Draw episodes of a policy, and return the states, actions and transitions of each step.

    Each is [steps, episodes]. `arguments` are a random key, a `Sampler` and the policy. Under a
    mesh of devices the results are replicated, and not sharded.
    """
    return sharding.along_batch(functools.partial(_episodes, episodes, steps), ())(*arguments)


def _episodes(
    episodes: int, steps: int, key: Array, sampler: Sampler, policy: Array
) -> tuple[Array, Array, Array]:
    """Draw `episodes` episodes of `steps` decisions from a policy [T, S, A], in one scan over time.

    Return the states, the actions and the transitions' positions in `sampler.target`, each
    [steps, episodes]. The policy's last row is played from then on, and an episode that has ended
    stays in its terminal state.
    """

    def step(state: Array, now: tuple[Array, Array]) -> tuple[Array, Any]:
        time, key = now
        choose, move = jax.random.split(key)
        odds = policy[jnp.minimum(time, len(policy) - 1), state]
        action = jax.random.categorical(choose, jnp.log(odds)).astype(jnp.int32)
        edge = sampler.step(move, state * policy.shape[-1] + action)
        landed = sampler.landed(move, edge)
        return jnp.where(sampler.terminal[state], state, landed), (state, action, edge)

    first, rest = jax.random.split(key)
    times = (jnp.arange(steps), jax.random.split(rest, steps))
    return lax.scan(step, sampler.start(first, episodes), times)[1]
