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
from irlnx.planning.solvers.histories import Episodes
from irlnx.pytree import AnyArray, Node, cast, static


class Augmentation(Node):
    """What of the past is added to the state.

    Attributes:
        past: The rewards before the first decision, or those of each channel.
    """

    past: Any

    def world(self, world: Dynamics, steps: int, member: Member) -> AugmentedWorld:
        """Return the augmented world of `steps` decisions, for one member of a batch."""
        raise NotImplementedError

    def size(self, world: Dynamics, steps: int) -> float:
        """Return about how many numbers the augmented world's values take, over `steps` steps."""
        raise NotImplementedError


class WholeHistory(Augmentation):
    """Every transition so far, which serves any aggregator."""

    tree: Tree

    def world(self, world: Dynamics, steps: int, member: Member) -> AugmentedWorld:
        return augmented_state.Histories(
            world, self.tree, member.reward, member.aggregator, member.width, self.past
        )

    def size(self, world: Dynamics, steps: int) -> float:
        return 4.0 * sum(leaf.size for leaf in jax.tree.leaves(self.tree))


class RunningExtreme(Augmentation):
    """The highest reward so far if `sign` is 1, else the lowest; and its time, if `discounted`."""

    sign: int = static()
    discounted: bool = static()

    def world(self, world: Dynamics, steps: int, member: Any) -> AugmentedWorld:
        gamma = member.aggregator.gamma
        return augmented_state.Extreme(
            world, steps, member.reward, gamma, member.width, self.past, self.sign, self.discounted
        )

    def size(self, world: Any, steps: int) -> float:
        ages = steps if self.discounted else 1
        return 2.0 * steps * world.n_states * ages * world.expectation.target.size


class ExactPlan(AggregatorSolver):
    """The first Q of the plan with the best expected score.

    With a time axis, each self plans afresh from an empty past, as a naive agent does.
    """

    augmentation: Augmentation

    def _augmented(self, member: Member) -> AugmentedWorld:
        """Return the augmented world for one member, in the dtype of its reward."""
        world, augmentation = cast((self.world, self.augmentation), member.scale.dtype)
        return augmentation.world(world, self.steps, member)

    def _q(self, member: Member) -> tuple[Table, Status]:
        q = self._stacked_q(self._augmented(member), member)
        return split(q, q.ndim - 2), Status.success(q.dtype)

    def _stacked_q(self, world: AugmentedWorld, member: Member) -> Float[Array, "*T A S"]:
        """Return one member's Q in its augmented `world`, as one array."""
        plan = functools.partial(world.first_q, act=member.choose)
        if self.times is None:
            return plan(self.steps)
        return lax.map(jax.checkpoint(plan), jnp.arange(self.steps, 0, -1))

    def _evaluate(self, policy: Float[Array, "T S A"], member: Member) -> tuple[Array, Status]:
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
    """Each self ranks the expected score of what is to come, knowing that later selves do too."""

    def _stacked_q(self, world: AugmentedWorld, member: Member) -> Float[Array, "*T A S"]:
        q = world.sophisticated(member.choose)
        return q[-1] if self.times is None else q[::-1]


class ExactAlongEpisodes(ExactPlan):
    """A resolute agent's Q after each observed past. Q has an episode in place of each state."""

    episodes: Episodes

    def _stacked_q(self, world: AugmentedWorld, member: Member) -> Float[Array, "T A E"]:
        values = world.values(self.steps, member.choose)
        return world.along(values, self.episodes.state, self.episodes.slot)

    @property
    def allowed(self) -> Bool[AnyArray, "T A E"]:
        return self.world.allowed[:, self.episodes.state].swapaxes(0, 1)

    def counts(self, demos: Demonstrations) -> Float[np.ndarray, "T A E"]:
        return self.episodes.counts

    def placed_counts(self, demos: Demonstrations, dtype: Any) -> Float[AnyArray, "T A E"]:
        return self.episodes.counts.astype(dtype)

    def indices(self, demos: Demonstrations) -> tuple[np.ndarray, ...]:
        seen = demos._episodes()[0]
        return seen.time, seen.action, np.asarray(self.episodes.column)[seen.episode]
