"""An aggregator's exact expected score, by augmenting the state with enough of the past.

A node is a state together with a memory of the episode so far. W is the expected score of the whole
episode, given the node. `Extreme` remembers which reward is the running max or min, and `Histories`
remembers everything. K is the most successors that a state and action have.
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
"""A function `act(q, states, left)` that returns the policy played at some nodes.

It is given their Q, an index of their states, and how many decisions are left.
"""

Nodes = Integer[Array, " nodes"]
"""An integer for each of some nodes, such as its state or its memory."""

Count = Integer[Array, ""] | int
"""A time or a number of decisions, which may be traced."""


class Tree(Node):
    """An enumeration of every history, or sequence of transitions, from every starting state.

    The S empty histories come first, then the others that can go on, and then the finished ones.

    Attributes:
        path: Each history's transitions, as indices into the flattened `Successors`.
        length: How many entries of each path are real, and not padding.
        state: The current state of each history that can go on.
        children: For each history that can go on, the history to which each transition leads.
    """

    path: Integer[AnyArray, "histories T"]
    length: Integer[AnyArray, " histories"]
    state: Integer[AnyArray, " unfinished"]
    children: Integer[AnyArray, "unfinished A K"]


class AugmentedWorld:
    """Backward induction over nodes, each of which is a state and a memory of the episode so far.

    Episodes in `world` last at most `steps` decisions. A subclass defines the memory, which is an
    integer, and computes W: the expected score of the whole episode, given the node.
    """

    def __init__(self, world: Dynamics, steps: int) -> None:
        assert isinstance(world.expectation, Successors)
        self.world, self.successors, self.steps = world, world.expectation, steps

    def values(self, left: Count, act: Act) -> Array:
        """Compute the expected episode score W at all nodes, in a layout that `value` can read.

        The episode starts with `left` decisions to go, and `act` gives the policy at each node.
        """
        raise NotImplementedError

    def empty(self, state: Nodes) -> Nodes:
        """Return the memory of an episode that starts in each `state`, and so has no past."""
        raise NotImplementedError

    def after(self, time: Count, state: Nodes, memory: Nodes) -> Integer[Array, "nodes A K"]:
        """Return the memory that follows each possible transition from these nodes at `time`."""
        raise NotImplementedError

    def value(self, values: Array, time: Count, state: Array, memory: Array) -> Array:
        """Look up the expected episode score of the nodes (state, memory) at `time` in `values`."""
        raise NotImplementedError

    def q(self, values: Array, time: Count, state: Nodes, memory: Nodes) -> Table:
        """Return each action's expected episode score at the nodes (state, memory) at `time`.

        `values` is the result of the method `values`. An action that is not allowed gets -inf.
        """
        successors = self.successors[state]
        later = self.value(values, time + 1, successors.target, self.after(time, state, memory))
        allowed = split(self.world.allowed[:, state])
        expected = successors.expect_of(lambda value: value, by_action(later))
        return each(lambda ok, x: jnp.where(ok, x, -jnp.inf), allowed, expected)

    def first_q(self, left: Count, act: Act) -> Float[Array, "A S"]:
        """Return Q for the first decision of an episode that has `left` decisions, in every state.

        Q is the expected score of the episode when `act` makes the later decisions.
        """
        states = jnp.arange(self.world.n_states)
        return stack(self.q(self.values(left, act), 0, states, self.empty(states)))

    def sophisticated(self, choose: Callable[[Table], Table]) -> Float[Array, "T A S"]:
        """Return a sophisticated agent's Q with 1, 2, ..., `steps` decisions left, stacked.

        Each self scores only the rewards still to come, and predicts that every later self will
        play the policy `choose(q)` for its own Q.
        """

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
        """Return Q at each step of E observed episodes, replaying the memory along each episode.

        Args:
            values: The expected scores of all nodes, from the method `values`.
            state: The state at each step of each episode.
            slot: The transition taken there, as a * K + k for the k-th successor of action a.
        """

        def step(memory: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            time, state, slot = now
            return self.next(time, state, memory, slot), stack(self.q(values, time, state, memory))

        return lax.scan(step, self.empty(state[0]), (jnp.arange(len(state)), state, slot))[1]

    def next(self, time: Count, state: Nodes, memory: Nodes, slot: Nodes) -> Nodes:
        """Return each node's memory after it takes the transition `slot`.

        A slot is a * K + k for the k-th of the K successors of action a.
        """
        options = self.after(time, state, memory).reshape(len(state), -1)
        return jnp.take_along_axis(options, slot[:, None], 1)[:, 0]


def following(policies: Float[Array, "T S A"]) -> Act:
    """Return an `Act` function that ignores Q, and plays `policies[left - 1]`.

    `left` is the number of decisions that remain in the episode.
    """
    return lambda _, state, left: split(policies[jnp.maximum(left, 1) - 1, state], -1)


class Histories(AugmentedWorld):
    """An augmented world whose memory is the whole history, which suits any aggregator.

    Args:
        world: The world.
        tree: All the histories. A node's memory is its history's index in this tree.
        reward: [S, A], or one for each transition; or such an array for each channel.
        aggregator: The aggregator that scores an episode.
        width: The distance over which its comparisons are smoothed, or None for exact ones.
        past: The rewards before the first decision, which count towards every score.
    """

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
        """Return the expected episode score given each history, as an array over the tree.

        Episodes last at most `left` decisions, and `act` gives the policy after each history.
        """
        state = self.tree.state
        count = len(state)
        length = self.tree.length[:count]

        @jax.checkpoint
        def sweep(values: Array, _: None) -> tuple[Array, None]:
            q = self.q(values, 0, state, jnp.arange(count))
            onward = mean(act(q, state, left - length), each(finite, q))
            new = jnp.where(length < left, onward, self.scores[:count])
            return jnp.concatenate([new, self.scores[count:]]), None

        return scan(sweep, self.scores, None, self.steps - 1)[0]

    def empty(self, state: Nodes) -> Nodes:
        """Return the index of the empty history in each `state`, which is the state's own index."""
        return state

    def after(self, time: Count, state: Nodes, memory: Nodes) -> Integer[Array, "nodes A K"]:
        """Return the index of the history that each transition from the history `memory` gives."""
        return self.tree.children[jnp.minimum(memory, len(self.tree.state) - 1)]

    def value(self, values: Array, time: Count, state: Array, memory: Array) -> Array:
        """Look up the expected episode score of the histories with the indices `memory`."""
        return values[memory]


class Extreme(AugmentedWorld):
    """An augmented world for a max or min aggregator, which remembers only the extreme so far.

    A memory is an index into `levels`, the values that the running extreme can take: one for each
    reward and, under a discount, for each time. Index 0 is the extreme of the `past`, or with no
    past a value that any reward beats.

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
            distinct = reward
            self.number = 1 + edge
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
        """Return the expected final extreme after each decision, as [steps, S, levels].

        Entry [t, s, m] is for being in state s after decision t, with the running extreme m.
        Episodes last at most `left` decisions, and `act` gives the policy.
        """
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
        """Return Q for the first decision of an episode that has `left` decisions, in every state.

        Q is the expected max or min of the episode's rewards when `act` makes the later decisions.
        """
        return stack(self._q(self.values(left, act)[0], 0))[..., 0]

    def empty(self, state: Nodes) -> Nodes:
        """Return the memory at the start of an episode, which is index 0 in every state."""
        return jnp.zeros_like(state)

    def after(self, time: Count, state: Nodes, memory: Nodes) -> Integer[Array, "nodes A K"]:
        """Return the index of the running extreme after each transition from these nodes.

        It is the index of the transition's reward if that beats the extreme `memory`, and else
        `memory`.
        """
        new = self._number(time)[state]
        old = memory[..., None, None]
        return jnp.where(self._beats(new, old), new, old).astype(memory.dtype)

    def value(self, values: Array, time: Count, state: Array, memory: Array) -> Array:
        """Look up the expected final extreme of the nodes (state, memory) at `time` >= 1."""
        return values[time - 1, state, memory]

    def _q(self, later: Float[Array, "S levels"], time: Count) -> Table:
        """Return Q at `time`, with an array [states, running extremes] for each action.

        `later` is the expected final extreme one step later.
        """
        successors = self.successors
        number = self._number(time)
        known = later[successors.target, number]
        transitions = successors.landed(later), by_action(number), by_action(known)
        return self.world.mask(successors.expect_of(self._onward, *transitions))

    def _onward(
        self, kept: Float[Array, "S levels"], new: Nodes, known: Float[Array, " S"]
    ) -> Float[Array, "S levels"]:
        """Return the expected final extreme after one transition, by state and earlier extreme.

        Args:
            kept: The expected final extreme in the successor state, for each running extreme.
            new: The memory index of the transition's reward, which replaces any extreme it beats.
            known: `kept[s, new[s]]` for each state s, already gathered.
        """
        replaced = _column(kept, new, known)
        if self.width is None:
            return jnp.where(self._beats(new[:, None], slice(None)), replaced, kept)
        level = _column(self.levels[None], new, self.levels[new])
        lead = jnp.clip(self.sign * (level - self.levels), max=1e3 * self.width)
        chance = jax.nn.sigmoid(lead / self.width)
        return chance * replaced + (1 - chance) * jnp.where(chance == 1, 0, kept)

    def _number(self, time: Count) -> Integer[Array, "S A K"]:
        """Return the index of each transition's reward at `time` among the possible extremes.

        Those are `levels`, the values that the running max or min can take. The index depends on
        the time only under a discount.
        """
        return self.number + self.discounted * time * self.count

    def _beats(self, new: Any, old: Any) -> Array:
        """Tell whether the reward with the memory index `new` is strictly more extreme than `old`.

        More extreme means greater for a maximum, and less for a minimum.
        """
        return self.sign * self.levels[new] > self.sign * self.levels[old]


@jax.custom_jvp
def _column(rows: Array, column: Nodes, known: Array) -> Array:
    """Return `rows[i, column[i]]` for each row i, as a column, with a gradient that never scatters.

    The caller passes those entries as `known`. The derivative rule selects them from `rows` by a
    mask, and ignores the tangent of `known`. That must have a tangent all the same: for a second
    derivative through a loop, JAX differentiates this body and not the rule.
    """
    return known[:, None]


@_column.defjvp
def _column_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Return `rows[i, column[i]]` for each row i and its tangent, as the JVP rule of `_column`.

    The tangent is selected by a mask and not by an index, so that its transpose does not scatter.
    """
    chosen = primals[1][:, None] == jnp.arange(tangents[0].shape[1])
    return _column(*primals), jnp.where(chosen, tangents[0], 0).sum(1, keepdims=True)
