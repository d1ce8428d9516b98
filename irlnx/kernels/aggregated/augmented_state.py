"""The exact expected score, by augmenting the state with enough of the past.

A node is a state with a memory, and W is its expected score for the whole episode. `Extreme`
remembers which reward is the running max or min, and `Histories` remembers everything.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Integer

from irlnx.kernels.actions import Table, each, map_actions, mean, split, stack
from irlnx.kernels.aggregated import aggregation
from irlnx.kernels.backups import finite
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.operators.storage import widen
from irlnx.kernels.operators.successors import Successors, by_action
from irlnx.kernels.scan import scan
from irlnx.pytree import AnyArray, Node, dtype_of_leaves

Act = Callable[[Table, Any, Array], Table]
"""The policy that is played, given Q, an index of the states, and how many decisions are left."""

Nodes = Integer[Array, " nodes"]
Count = Integer[Array, ""] | int


class Tree(Node):
    """Every history from every state: the empty ones, the others that can go on, then the rest.

    Attributes:
        path: Each history's steps, as indices into the flattened `Successors`.
        length: How many of those steps are real.
        state: Where each history that can go on stands.
        children: The history that each of its transitions leads to.
    """

    path: Integer[AnyArray, "histories T"]
    length: Integer[AnyArray, " histories"]
    state: Integer[AnyArray, " unfinished"]
    children: Integer[AnyArray, "unfinished A K"]


class AugmentedWorld:
    """The nodes of a world in which episodes last at most `steps` decisions."""

    def __init__(self, world: Dynamics, steps: int) -> None:
        assert isinstance(world.expectation, Successors)
        self.world, self.successors, self.steps = world, world.expectation, steps

    def values(self, left: Count, act: Act) -> Array:
        """W everywhere, for an episode that starts with `left` decisions."""
        raise NotImplementedError

    def empty(self, state: Nodes) -> Nodes:
        """The memory with which an episode starts."""
        raise NotImplementedError

    def after(self, time: Count, state: Nodes, memory: Nodes) -> Integer[Array, "nodes A K"]:
        """The memory after each possible step."""
        raise NotImplementedError

    def value(self, values: Array, time: Count, state: Array, memory: Array) -> Array:
        """W of some nodes."""
        raise NotImplementedError

    def q(self, values: Array, time: Count, state: Nodes, memory: Nodes) -> Table:
        """Q at some nodes."""
        successors = self.successors[state]
        later = self.value(values, time + 1, successors.target, self.after(time, state, memory))
        allowed = split(self.world.allowed[:, state])
        expected = successors.expect_of(lambda value: value, by_action(later))
        return each(lambda ok, x: jnp.where(ok, x, -jnp.inf), allowed, expected)

    def first_q(self, left: Count, act: Act) -> Float[Array, "A S"]:
        """Q from an empty past."""
        states = jnp.arange(self.world.n_states)
        return stack(self.q(self.values(left, act), 0, states, self.empty(states)))

    def sophisticated(self, choose: Callable[[Table], Table]) -> Float[Array, "T A S"]:
        """Q with 1, 2, ... decisions left, when each self ranks only what is to come."""

        @jax.checkpoint
        def step(policies: Array, left: Array) -> tuple[Array, Array]:
            q = self.first_q(left, following(policies))
            return policies.at[left - 1].set(stack(choose(split(q)), -1)), q

        shape = (self.steps, self.world.n_states, self.world.n_actions)
        blank = jnp.zeros(shape, self.successors.probability.dtype)
        return lax.scan(step, blank, jnp.arange(1, self.steps + 1))[1]

    def along(
        self, values: Array, state: Integer[Array, "T E"], slot: Integer[Array, "T E"]
    ) -> Float[Array, "T A E"]:
        """Q at each step of E episodes, from their states and their transitions a * K + k."""

        def step(memory: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            time, state, slot = now
            return self.next(time, state, memory, slot), stack(self.q(values, time, state, memory))

        return lax.scan(step, self.empty(state[0]), (jnp.arange(len(state)), state, slot))[1]

    def next(self, time: Count, state: Nodes, memory: Nodes, slot: Nodes) -> Nodes:
        """The memory after one step each."""
        options = self.after(time, state, memory).reshape(len(state), -1)
        return jnp.take_along_axis(options, slot[:, None], 1)[:, 0]


def following(policies: Float[Array, "T S A"]) -> Act:
    """Play `policies[left - 1]`, whatever Q is."""
    return lambda _, state, left: split(policies[jnp.maximum(left, 1) - 1, state], -1)


class Histories(AugmentedWorld):
    """A node is a whole history, and `memory` its number in the tree."""

    def __init__(
        self,
        world: Dynamics,
        tree: Tree,
        reward: aggregation.Reward,
        aggregator: Any,
        width: Array | None,
        past: aggregation.Reward,
    ) -> None:
        super().__init__(world, tree.path.shape[1])
        self.tree = tree

        def score(rewards: aggregation.Reward, length: Array) -> Array:
            # An empty history is never scored, and `post` need not accept it.
            statistic = aggregation.start(aggregator, dtype_of_leaves(reward))
            for part, count in ((rewards, jnp.maximum(length, 1)), (past, aggregation.count(past))):
                statistic = aggregation.fold_onto(aggregator, width, part, count, statistic)
            return aggregation.post(aggregator, statistic)

        rewards = jax.tree.map(lambda x: self.successors.rewards(x).ravel()[tree.path], reward)
        self.scores = aggregation.bounded(jax.vmap(score)(rewards, tree.length))

    def values(self, left: Count, act: Act) -> Array:
        state, count = self.tree.state, len(self.tree.state)
        length = self.tree.length[:count]

        @jax.checkpoint
        def sweep(values: Array, _: None) -> tuple[Array, None]:
            q = self.q(values, 0, state, jnp.arange(count))
            onward = mean(act(q, state, left - length), each(finite, q))
            new = jnp.where(length < left, onward, self.scores[:count])
            return jnp.concatenate([new, self.scores[count:]]), None

        return scan(sweep, self.scores, None, self.steps - 1)[0]

    def empty(self, state: Nodes) -> Nodes:
        return state

    def after(self, time: Count, state: Nodes, memory: Nodes) -> Integer[Array, "nodes A K"]:
        return self.tree.children[jnp.minimum(memory, len(self.tree.state) - 1)]

    def value(self, values: Array, time: Count, state: Array, memory: Array) -> Array:
        return values[memory]


class Extreme(AugmentedWorld):
    """`memory` numbers the reward, and under a discount the time, of the extreme so far.

    Number 0 is the extreme of the `past`, or if there is none a value that any reward beats.

    Args:
        world: The world.
        steps: The most decisions in an episode.
        reward: [S, A], or one for each transition.
        gamma: The discount.
        width: If given, a reward within about this of the extreme replaces it only by chance.
        past: The rewards before the first decision.
        sign: 1 for a maximum, and -1 for a minimum.
        discounted: Whether a reward counts differently at different times.
    """

    def __init__(
        self,
        world: Dynamics,
        steps: int,
        reward: Float[Array, "..."],
        gamma: Float[Array, ""],
        width: Array | None,
        past: Float[Array, " past"],
        sign: int,
        discounted: bool,
    ) -> None:
        super().__init__(world, steps)
        self.sign, self.discounted, self.width = sign, discounted, width
        edge = self.successors.edge
        if reward.ndim == 1:
            distinct, self.number = reward, 1 + edge
        else:
            distinct = jnp.where(world.allowed.T, reward, 0).ravel()
            pairs = jnp.arange(reward.size).reshape(*reward.shape, 1)
            self.number = 1 + jnp.broadcast_to(pairs, edge.shape)
        self.count = len(distinct)
        weights = gamma ** jnp.arange(len(past) + steps, dtype=reward.dtype)
        beaten = -aggregation.huge(reward.dtype)
        before = jnp.max(sign * weights[: len(past)] * past, initial=beaten)
        later = weights[len(past) :][: steps if discounted else 1, None] * distinct
        self.levels = jnp.concatenate([sign * before[None], later.ravel()])

    def values(self, left: Count, act: Act) -> Array:
        ended = jnp.broadcast_to(self.levels, (self.world.n_states, len(self.levels)))

        def back_up(later: Array, time: Array) -> Array:
            q = self._q(later, time)
            policy = map_actions(lambda x: widen(x, 2), act(q, slice(None), left - time))
            return jnp.where(self.world.terminal[:, None], ended, mean(policy, each(finite, q)))

        @jax.checkpoint
        def step(later: Array, time: Array) -> tuple[Array, Array]:
            return lax.cond((time > 0) & (time < left), back_up, lambda x, _: x, later, time), later

        return scan(step, ended, jnp.arange(self.steps), self.steps)[1]

    def first_q(self, left: Count, act: Act) -> Float[Array, "A S"]:
        return stack(self._q(self.values(left, act)[0], 0))[..., 0]

    def empty(self, state: Nodes) -> Nodes:
        return jnp.zeros_like(state)

    def after(self, time: Count, state: Nodes, memory: Nodes) -> Integer[Array, "nodes A K"]:
        new, old = self._number(time)[state], memory[..., None, None]
        return jnp.where(self._beats(new, old), new, old).astype(memory.dtype)

    def value(self, values: Array, time: Count, state: Array, memory: Array) -> Array:
        return values[time - 1, state, memory]

    def _q(self, later: Float[Array, "S levels"], time: Count) -> Table:
        """Q in every state and for every extreme so far, from W one step later."""
        successors, number = self.successors, self._number(time)
        known = later[successors.target, number]
        transitions = successors.landed(later), by_action(number), by_action(known)
        return self.world.mask(successors.expect_of(self._onward, *transitions))

    def _onward(
        self, kept: Float[Array, "S levels"], new: Nodes, known: Float[Array, " S"]
    ) -> Float[Array, "S levels"]:
        """W after a step with the reward `new`, from W where it lands, for every extreme before."""
        replaced = _column(kept, new, known)
        if self.width is None:
            return jnp.where(self._beats(new[:, None], slice(None)), replaced, kept)
        level = _column(self.levels[None], new, self.levels[new])
        lead = jnp.clip(self.sign * (level - self.levels), max=1e3 * self.width)
        chance = jax.nn.sigmoid(lead / self.width)
        return chance * replaced + (1 - chance) * jnp.where(chance == 1, 0, kept)

    def _number(self, time: Count) -> Integer[Array, "S A K"]:
        """The memory of each transition's reward, were it to become the extreme at `time`."""
        return self.number + self.discounted * time * self.count

    def _beats(self, new: Any, old: Any) -> Array:
        return self.sign * self.levels[new] > self.sign * self.levels[old]


@jax.custom_jvp
def _column(rows: Array, column: Nodes, known: Array) -> Array:
    """Each row's entry in its `column`, which is `known`. An index's gradient would scatter.

    The rule below ignores the tangent of `known`, which must have one all the same: for a second
    derivative through a loop, JAX differentiates this body and not the rule.
    """
    return known[:, None]


@_column.defjvp
def _column_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    chosen = primals[1][:, None] == jnp.arange(tangents[0].shape[1])
    return _column(*primals), jnp.where(chosen, tangents[0], 0).sum(1, keepdims=True)
