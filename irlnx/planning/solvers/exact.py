"""Exact expected scores, in a world whose state is augmented with enough of the past."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Integer

from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.kernels.actions import Table, mean, split, stack
from irlnx.kernels.aggregated import augmented_state
from irlnx.kernels.aggregated.augmented_state import AugmentedWorld, Tree
from irlnx.kernels.backups import finite, greedy
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.softmax import Choices, Softmax
from irlnx.kernels.status import Status
from irlnx.planning.solvers.aggregated import AggregatorSolver, Member, full_like
from irlnx.planning.solvers.histories import DistinctEpisodes
from irlnx.pytree import AnyArray, Node, cast, static


class Augmentation(Node):
    """A memory of the episode so far, added to the state so that expected scores can be exact.

    Attributes:
        past: The rewards before the first decision, or those of each channel.
    """

    past: Any

    def world(self, world: Dynamics, steps: int, member: Member) -> AugmentedWorld:
        """Build the world whose states are (state, memory) pairs, for one reward and aggregator.

        Its episodes last at most `steps` decisions.
        """
        raise NotImplementedError

    def size(self, world: Dynamics, steps: int) -> float:
        """Estimate how many floats a backward induction over (state, memory) pairs holds.

        `steps` is the most decisions in an episode.
        """
        raise NotImplementedError


class WholeHistory(Augmentation):
    """An augmentation of the state with every transition so far, which serves any aggregator."""

    tree: Tree

    def world(self, world: Dynamics, steps: int, member: Member) -> AugmentedWorld:
        """Build the world whose states are whole histories, scored by one reward and aggregator."""
        return augmented_state.Histories(
            world, self.tree, member.reward, member.aggregator, member.width, self.past
        )

    def size(self, world: Dynamics, steps: int) -> float:
        """Estimate how many floats a solve over all histories holds, from their tree's size."""
        return 4.0 * sum(leaf.size for leaf in jax.tree.leaves(self.tree))


class RunningExtreme(Augmentation):
    """An augmentation of the state with the highest or lowest reward so far, for `Max` or `Min`.

    It is the highest if `sign` is 1, and the lowest if it is -1. If `discounted`, the time at which
    the reward was paid is kept too.
    """

    sign: int = static()
    discounted: bool = static()

    def world(self, world: Dynamics, steps: int, member: Any) -> AugmentedWorld:
        """Build the world of (state, running max or min) pairs, for one reward and agent."""
        gamma = member.aggregator.gamma
        return augmented_state.Extreme(
            world, steps, member.reward, gamma, member.width, self.past, self.sign, self.discounted
        )

    def size(self, world: Any, steps: int) -> float:
        """Estimate how many floats a solve holds, with a value for each time, state and extreme."""
        ages = steps if self.discounted else 1
        return 2.0 * steps * world.n_states * ages * world.expectation.target.size


class ExactPlan(AggregatorSolver):
    """The solver that maximises the exact expectation of an aggregator's score of the episode.

    Q is that of the plan's first decision. With a time axis, each self plans afresh from an empty
    past, as a naive agent does.
    """

    augmentation: Augmentation

    def _augmented(self, member: Member) -> AugmentedWorld:
        """Build the world whose states also remember the past, for one reward and agent."""
        world, augmentation = cast((self.world, self.augmentation), member.scale.dtype)
        return augmentation.world(world, self.steps, member)

    def _q(self, member: Member) -> tuple[Table, Status]:
        """Return Q, the exact expected score, for one reward and agent, and a success status."""
        q = self._stacked_q(self._augmented(member), member)
        return split(q, q.ndim - 2), Status.success(q.dtype)

    def _stacked_q(self, world: AugmentedWorld, member: Member) -> Float[Array, "*T A S"]:
        """Return the expected score of each first action in each state, [A, S], for one agent.

        Under a horizon it is [T, A, S], and row t is for a fresh plan over the T - t decisions
        left.
        """
        plan = functools.partial(world.first_q, act=member.choose)
        if self.times is None:
            return plan(self.steps)
        return lax.map(jax.checkpoint(plan), jnp.arange(self.steps, 0, -1))

    def _evaluate(self, policy: Float[Array, "T S A"], member: Member) -> tuple[Array, Status]:
        """Return the exact expected score of a fixed policy from each state, and a success status.

        The last row of `policy` is played from then on.
        """
        by_time = policy[np.minimum(np.arange(self.steps), len(policy) - 1)]
        q = self._augmented(member).first_q(self.steps, augmented_state.following(by_time[::-1]))
        return mean(split(policy[0], -1), split(finite(q))), Status.success(policy.dtype)

    def sample(
        self, key: Array, first: Integer[Array, " E"], best: bool, member: Member
    ) -> tuple[Integer[Array, "T E"], Integer[Array, "T E"]]:
        """Draw the states and actions of a resolute agent's E episodes, from the states `first`.

        With `best` it plays the best actions, and otherwise its noisy policy.
        """
        world = self._augmented(member)
        values = world.values(self.steps, member.choose)
        successors = world.successors

        def step(node: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[Any, Any]:
            state, past = node
            time, key = now
            q = world.q(values, time, state, past)
            noisy = Choices(q, Softmax.of(q, member.beta), member.lapse)
            policy = greedy(q, full_like(q, member.scale)) if best else noisy.policy
            joint = stack(policy, -1)[..., None] * successors.probability[state]
            slot = jax.random.categorical(key, jnp.log(joint.reshape(len(state), -1)))
            landed = successors.target.reshape(self.world.n_states, -1)[state, slot]
            landed = jnp.where(self.world.terminal[state], state, landed)
            action = slot // successors.target.shape[-1]
            return (landed, world.next(time, state, past, slot)), (state, action)

        times = (jnp.arange(self.steps), jax.random.split(key, self.steps))
        return lax.scan(step, (first, world.empty(first)), times)[1]

    def memory(self, agent: Agent) -> float:
        return self.augmentation.size(self.world, self.steps)

    def work(self) -> float:
        return self.augmentation.size(self.world, self.steps) * self.steps


class ExactSophisticated(ExactPlan):
    """The solver for a sophisticated agent who maximises an aggregator's exact expected score.

    Each self scores only the rewards still to come, and knows that later selves do so too.
    """

    def _stacked_q(self, world: AugmentedWorld, member: Member) -> Float[Array, "*T A S"]:
        """Return each action's expected score of the rewards to come, given later selves' play.

        It is [T, A, S] by time under a horizon, and otherwise [A, S].
        """
        q = world.sophisticated(member.choose)
        return q[-1] if self.times is None else q[::-1]


class ExactAlongEpisodes(ExactPlan):
    """The solver for a resolute agent with an aggregator, at each step of the observed episodes.

    Such an agent's Q depends on its past. So Q has one of the E distinct episodes in place of each
    state.
    """

    episodes: DistinctEpisodes

    def _stacked_q(self, world: AugmentedWorld, member: Member) -> Float[Array, "T A E"]:
        """Return each action's expected episode score at each step of each distinct episode.

        The score counts the rewards that the episode has had so far.
        """
        values = world.values(self.steps, member.choose)
        return world.along(values, self.episodes.state, self.episodes.slot)

    @property
    def allowed(self) -> Bool[AnyArray, "T A E"]:
        """The mask of the actions that can be chosen at each step of each distinct episode."""
        return self.world.allowed[:, self.episodes.state].swapaxes(0, 1)

    def counts(self, demos: Demonstrations) -> Float[np.ndarray, "T A E"]:
        """Return how often each action was chosen at each step of each distinct episode.

        The counts were stored when the solver was built, so `demos` is not read.
        """
        return self.episodes.counts

    def placed_counts(self, demos: Demonstrations, dtype: Any) -> Float[AnyArray, "T A E"]:
        """Return the stored counts of the actions at each step of each episode, in `dtype`."""
        return self.episodes.counts.astype(dtype)

    def indices(self, demos: Demonstrations) -> tuple[np.ndarray, ...]:
        """Return each decision's time, action and distinct episode, as indices into `counts`."""
        seen = demos._episodes()[0]
        return seen.time, seen.action, np.asarray(self.episodes.column)[seen.episode]
