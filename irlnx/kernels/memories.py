"""The exact expected score, for one lane at a time, by remembering enough of the past.

A node is a state with a memory, and W is its expected score for the whole episode. `Extreme`
remembers which reward is the running max or min, and `Histories` remembers everything.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from irlnx.kernels import folds
from irlnx.kernels.actions import Table, each, mean, split, stack
from irlnx.kernels.scan import scan
from irlnx.pytree import Node, static

Act = Callable[[Table, Array, Array], Table]
"""The policy that is played, given Q, the states, and how many decisions are left."""


class Rows(Node):
    """Each pair's transitions, padded with probability zero: all [S, A, K] but the masks."""

    edge: Any
    target: Any
    probability: Any
    allowed: Any
    terminal: Any

    def paid(self, reward: Array) -> Array:
        """The reward of each entry, from one for each pair [S, A] or for each transition."""
        paid = reward[..., None] if reward.ndim == 2 else reward[self.edge]
        return jnp.where(self.probability > 0, paid, 0)


class Tree(Node):
    """Every history from every state: the empty ones, the others that can go on, then the rest.

    Attributes:
        path: [N, T], each step as an index into the flattened `Rows`.
        length: [N].
        state: Where each of the n that can go on stands.
        children: [n, A, K].
    """

    path: Any
    length: Any
    state: Any
    children: Any


class Memory:
    """The nodes of a world in which episodes last at most `steps` decisions."""

    def __init__(self, rows: Rows, steps: int) -> None:
        self.rows, self.steps = rows, steps

    def values(self, left: Any, act: Act) -> Array:
        """W everywhere, for an episode that starts with `left` decisions."""
        raise NotImplementedError

    def empty(self, state: Array) -> Array:
        """The memory with which an episode starts."""
        raise NotImplementedError

    def after(self, time: Any, state: Array, memory: Array) -> Array:
        """The memory after each possible step, [..., A, K]."""
        raise NotImplementedError

    def value(self, values: Array, time: Any, state: Array, memory: Array) -> Array:
        """W of some nodes."""
        raise NotImplementedError

    def q(self, values: Array, time: Any, state: Array, memory: Array) -> Table:
        """Q at some nodes."""
        later = self.value(
            values, time + 1, self.rows.target[state], self.after(time, state, memory)
        )
        terms = self.rows.probability[state] * later
        return split(
            jnp.where(self.rows.allowed[state], sum(jnp.unstack(terms, axis=-1)), -jnp.inf), -1
        )

    def roots(self, left: Any, act: Act) -> Array:
        """Q from an empty past, [A, S]."""
        states = jnp.arange(len(self.rows.terminal))
        return stack(self.q(self.values(left, act), 0, states, self.empty(states)))

    def sophisticated(self, choose: Callable[[Table], Table]) -> Array:
        """Q with 1, 2, ... decisions left, [T, A, S], when each self ranks only what is to come."""

        @jax.checkpoint
        def step(policies: Array, left: Array) -> tuple[Array, Array]:
            q = self.roots(left, following(policies))
            return policies.at[left - 1].set(stack(choose(split(q)), -1)), q

        blank = jnp.zeros((self.steps, *self.rows.allowed.shape), self.rows.probability.dtype)
        return lax.scan(step, blank, jnp.arange(1, self.steps + 1))[1]

    def along(self, values: Array, state: Array, slot: Array) -> Array:
        """Q at each step of observed episodes, [T, A, E], from their states and slots a * K + k."""

        def step(memory: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            time, state, slot = now
            return self.next(time, state, memory, slot), stack(self.q(values, time, state, memory))

        return lax.scan(step, self.empty(state[0]), (jnp.arange(len(state)), state, slot))[1]

    def next(self, time: Any, state: Array, memory: Array, slot: Array) -> Array:
        """The memory after one step each."""
        options = self.after(time, state, memory).reshape(len(state), -1)
        return jnp.take_along_axis(options, slot[:, None], 1)[:, 0]


def following(policies: Array) -> Act:
    """Play `policies[left - 1]`, [T, S, A], whatever Q is."""
    return lambda _, state, left: split(policies[jnp.maximum(left, 1) - 1, state], -1)


def _backed_up(q: Table, policy: Table) -> Array:
    return mean(policy, jax.tree.map(lambda x: jnp.where(x == -jnp.inf, 0, x), q))


class Histories(Memory):
    """A node is a whole history, and `memory` its number in the tree."""

    def __init__(
        self, rows: Rows, tree: Tree, reward: Array, aggregator: Any, width: Any, past: Array
    ) -> None:
        super().__init__(rows, tree.path.shape[1])
        self.tree = tree

        def score(rewards: Array, length: Array) -> Array:
            # An empty history is never scored, and `post` need not accept it.
            statistic = folds.start(aggregator, reward.dtype)
            statistic = folds.fold_onto(
                aggregator, width, rewards, jnp.maximum(length, 1), statistic
            )
            return folds.post(
                aggregator, folds.fold_onto(aggregator, width, past, len(past), statistic)
            )

        self.scores = folds.bounded(
            jax.vmap(score)(rows.paid(reward).ravel()[tree.path], tree.length)
        )

    def values(self, left: Any, act: Act) -> Array:
        state, count = self.tree.state, len(self.tree.state)
        length = self.tree.length[:count]

        @jax.checkpoint
        def sweep(values: Array, _: None) -> tuple[Array, None]:
            q = self.q(values, 0, state, jnp.arange(count))
            new = jnp.where(
                length < left, _backed_up(q, act(q, state, left - length)), self.scores[:count]
            )
            return jnp.concatenate([new, self.scores[count:]]), None

        return scan(sweep, self.scores, None, self.steps - 1)[0]

    def empty(self, state: Array) -> Array:
        return state

    def after(self, time: Any, state: Array, memory: Array) -> Array:
        return self.tree.children[jnp.minimum(memory, len(self.tree.state) - 1)]

    def value(self, values: Array, time: Any, state: Array, memory: Array) -> Array:
        return values[memory]


class Atoms(Node):
    """Which values a running extreme can take.

    Attributes:
        gamma: The discount.
        width: If given, a reward within about this of the extreme replaces it only by chance.
        sign: 1 for a maximum, and -1 for a minimum.
        aged: Whether a reward counts differently at different times.
    """

    gamma: Any
    width: Any | None
    sign: int = static()
    aged: bool = static()


class Extreme(Memory):
    """`memory` numbers the reward, and under a discount the time, of the extreme so far.

    Number 0 is the extreme of the `past`, or if there is none a value that any reward beats.
    """

    def __init__(self, rows: Rows, steps: int, reward: Array, atoms: Atoms, past: Array) -> None:
        super().__init__(rows, steps)
        self.sign, self.aged, self.width = atoms.sign, atoms.aged, atoms.width
        distinct = (
            reward.ravel() if reward.ndim == 1 else jnp.where(rows.allowed, reward, 0).ravel()
        )
        self.count = len(distinct)
        pairs = jnp.arange(self.count).reshape(*reward.shape, 1)
        self.atom = 1 + (
            rows.edge if reward.ndim == 1 else jnp.broadcast_to(pairs, rows.edge.shape)
        )
        weights = atoms.gamma ** jnp.arange(len(past) + steps, dtype=reward.dtype)
        before = jnp.max(self.sign * weights[: len(past)] * past, initial=-folds.huge(reward.dtype))
        later = weights[len(past) :][: steps if self.aged else 1, None] * distinct
        self.levels = jnp.concatenate([self.sign * before[None], later.ravel()])

    def values(self, left: Any, act: Act) -> Array:
        rows, states = self.rows, jnp.arange(len(self.rows.terminal))[:, None]
        ended = jnp.broadcast_to(self.levels, (len(states), len(self.levels)))

        def back_up(later: Array, time: Array) -> Array:
            atom = self._atom(time)

            def action(target: Array, chance: Array, atom: Array, allowed: Array) -> Array:
                terms = (
                    p[:, None] * self._onward(later, s, new)
                    for s, p, new in zip(target.T, chance.T, atom.T, strict=True)
                )
                return jnp.where(allowed[:, None], sum(terms), -jnp.inf)

            q = each(
                action, *(split(x, 1) for x in (rows.target, rows.probability, atom, rows.allowed))
            )
            return jnp.where(
                rows.terminal[:, None], ended, _backed_up(q, act(q, states, left - time))
            )

        @jax.checkpoint
        def step(later: Array, time: Array) -> tuple[Array, Array]:
            return lax.cond((time > 0) & (time < left), back_up, lambda x, _: x, later, time), later

        return scan(step, ended, jnp.arange(self.steps), self.steps)[1]

    def empty(self, state: Array) -> Array:
        return jnp.zeros_like(state)

    def after(self, time: Any, state: Array, memory: Array) -> Array:
        new, old = self._atom(time)[state], memory[..., None, None]
        return jnp.where(self._beats(new, old), new, old).astype(memory.dtype)

    def value(self, values: Array, time: Any, state: Array, memory: Array) -> Array:
        return values[time - 1, state, memory]

    def _onward(self, later: Array, state: Array, new: Array) -> Array:
        """W on reaching each `state` with the reward `new`, for every extreme before it."""
        kept, replaced = later[state], later[state, new][:, None]
        if self.width is None:
            return jnp.where(self._beats(new[:, None], slice(None)), replaced, kept)
        lead = jnp.clip(self.sign * (self.levels[new][:, None] - self.levels), max=1e3 * self.width)
        chance = jax.nn.sigmoid(lead / self.width)
        return chance * replaced + (1 - chance) * jnp.where(chance == 1, 0, kept)

    def _atom(self, time: Any) -> Array:
        return self.atom + self.aged * time * self.count

    def _beats(self, new: Any, old: Any) -> Array:
        return self.sign * self.levels[new] > self.sign * self.levels[old]
