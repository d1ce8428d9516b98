"""What every solver offers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Integer

from irlnx import sharding
from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.kernels.actions import Table, each, highest, split_like, stack
from irlnx.kernels.backups import Backup, finite
from irlnx.kernels.boxes import ActionBox
from irlnx.kernels.densities import Density
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.native import library
from irlnx.kernels.operators.storage import widen
from irlnx.kernels.softmax import ActionValues, Choices
from irlnx.kernels.status import Cause, Status
from irlnx.parameters import Range
from irlnx.planning.arguments import Reward
from irlnx.planning.batching import Batch
from irlnx.pytree import AnyArray, Node, static


class QAtTime(NamedTuple):
    """The agent's Q at one time, with its choice parameters, as a solver passes it to a callback.

    Tables hold an [S, B] array for each action.

    Attributes:
        q: Q, up to a constant that no choice depends on. It is finite for every allowed action.
        beta: The inverse temperature of choices.
        lapse: The chance of a random choice, if the agent has one.
        time: The time, or None if Q has no time axis.
        full_q: Computes Q as a caller sees it.
        greedy: Computes the policy that plays only the best actions.
        ruled_out: Which actions are infinitely worse than the best, if any can be.
        reward_weight: What this step's reward is multiplied by in Q, if the agent has a discount.
        box: The box of which the actions are the nodes, if they are.
    """

    q: ActionValues
    beta: Float[Array, "*#B"]
    lapse: Float[Array, "*#B"] | None
    time: Array | None
    full_q: Callable[[], Table]
    greedy: Callable[[], Table]
    ruled_out: Table | None = None
    reward_weight: Array | float = 1.0
    box: ActionBox | None = None

    @property
    def choices(self) -> Choices:
        """The agent's choice probabilities at this time, with any lapses."""
        return Choices(self.q.table, self.q.softmax(self.beta, self.box), self.lapse, self.box)

    @property
    def chances(self) -> Table:
        """The probability of each action.

        If actions are continuous, it is the probability of the part of the box for which each node
        stands. A node on a bound at which actions are clipped also gets the probability of the
        actions beyond that bound.
        """
        policy = self.choices.policy
        if self.box is None or not self.box.clipped:
            return policy
        size, policy = self.box.size, stack(policy)
        density = Density.of(finite(stack(self.q.table)[:size]), self.beta, self.lapse, self.box)
        # A state with only a final payment gives the nodes no probability.
        return policy.at[:size].set(density.masses * policy[:size].sum(0))

    def value(self, backup: Backup) -> Array:
        """Return the `backup` of Q in each column, up to the constant that `q` lacks."""
        return backup.value(self.q)


Observe = Callable[[QAtTime], Any]
"""Computes what is wanted of Q at one time. It runs in the solver's loop, so Q is not stored."""


class Solver(Node):
    """An algorithm that computes an agent's Q from a reward, for a batch of rewards and agents.

    It holds the world, laid out as it needs. Results have the batch on their last axis. A subclass
    defines `solve`, `steps`, `memory` and `work`; `evaluate` is optional.

    Attributes:
        world: The world.
        backup: The kind of backup that later selves use.
        times: The length of Q's time axis, if it has one.
        temperature: If given, maxima are smoothed by this much. See `smoothed`.
        chunk: The most members of a batch that are solved at once, if not all fit in memory.
        native: Whether the compiled CPU kernels may be called, for a problem that they cover.
        box: The `ActionBox` of which the actions are the nodes, if they are.
    """

    world: Dynamics
    backup: type[Backup] = static()
    times: int | None = static()
    _: dataclasses.KW_ONLY
    temperature: Float[AnyArray, "*batch"] | None = None
    chunk: int | None = static(default=None)
    native: bool = static(default_factory=library.is_used)
    box: Any = static(default=None)

    def solve(self, reward: Reward, agent: Agent, observe: Observe) -> tuple[Any, Status]:
        """Compute the agent's Q, and return the callback `observe`'s result and the status.

        `observe` is given a `QAtTime` for each time. Its results are stacked along a new first axis
        if Q has a time axis. The status has an entry for each member of the batch.
        """
        raise NotImplementedError

    def compiled_log_likelihood(
        self, counts: Float[Array, "*T A S"], reward: Reward, agent: Agent
    ) -> tuple[Float[Array, "*B"], Status] | None:
        """Return sum(counts * log pi) and the status from the compiled kernels, or else None.

        They score each time's choices as they go, so Q is never stored.
        """
        return None

    def _may_compile(self, arguments: Any) -> bool:
        """Tell whether the compiled kernels can take this world, and the pytree `arguments`.

        XLA cannot divide a call of C++ among devices, so it would repeat the whole batch on each.
        """
        is_listed = self.native and self.world.expectation.listing is not None
        return is_listed and self.box is None and not sharding.is_partitioned(arguments)

    def evaluate(
        self, reward: Reward, agent: Agent, policy: Float[Array, "T S A"]
    ) -> tuple[Float[Array, "S *B"], Status]:
        """Return a fixed policy's value from each state, to the agent at time 0, and the status."""
        raise NotImplementedError

    @property
    def steps(self) -> int:
        """How many steps ahead the solver looks one by one, before any geometric tail."""
        raise NotImplementedError

    def memory(self, agent: Agent) -> float:
        """Estimate how many floats one solve holds in memory, for one member of a batch."""
        raise NotImplementedError

    def work(self) -> float:
        """Estimate the cost of one solve, as the number of array entries that it updates."""
        raise NotImplementedError

    @property
    def varies_in_time(self) -> bool:
        """Whether the policy depends on the time."""
        return self.times is not None

    @property
    def iterates(self) -> bool:
        """Whether the solver loops until it converges, so a batch waits for its slowest member."""
        return False

    def smooth(self, agent: Agent) -> bool:
        """Return whether the agent's Q is a smooth function of the reward and of its parameters."""
        sharp_risk = agent.risk is not None and agent.risk._sharp
        return self.backup.smooth and not agent.discount._sharp and not sharp_risk

    def smoothed(self, temperature: AnyArray) -> Self:
        """Return a copy that smooths its maxima at this `temperature`, as annealing needs.

        Its Q tends to this solver's as the temperature falls to zero.
        """
        return self._with(temperature=temperature)

    @property
    def exact_at_zero(self) -> bool:
        """Whether `smoothed(0)` gives the exact, unsmoothed Q.

        If so, one compiled program serves every temperature of annealing, and the exact solve too.
        """
        return False

    def for_small_job(self) -> Self:
        """Return this solver in the form that compiles fastest, though it may run more slowly."""
        return self._with(world=self.world._with(expectation=self.world.expectation.stacked()))

    def with_dynamics_of(self, other: Any) -> Self:
        """Return this solver with the transition probabilities of `other`, which may be traced.

        `other` is the same agent's solver in a world that differs only in those probabilities.
        """
        if self.world.expectation.stacks:
            other = other.for_small_job()
        expectation = other.world.expectation
        if self.world.n_states != other.world.n_states:
            expectation = expectation.padded(self.world.n_states)
        return self._with(world=self.world._with(expectation=expectation))

    @property
    def is_situated(self) -> bool:
        """Whether Q has a column for each observed situation, and so is smaller than the solve."""
        return False

    def padded(self) -> Self:
        """Return the solver with its world padded to a rounder number of states, or else itself.

        Worlds of one size share compiled code. The base class pads nothing.
        """
        return self

    @property
    def narrows(self) -> bool:
        """Whether the solver defines `narrowed`."""
        return self.separable

    def narrowed(self, columns: Integer[AnyArray, " n"]) -> tuple[Self, Any]:
        """Return a solver for Q in only some columns, and the states whose reward it reads.

        `columns` are positions on the last axis of `counts`, and may be traced. The new solver
        takes the reward in just those states, in that order; or the whole reward, if they are None.
        """
        raise NotImplementedError

    @property
    def suits_minibatches(self) -> bool:
        """Whether the cost grows with the observations, as in a table it does not."""
        return False

    @property
    def regression(self) -> Any:
        """The regression by which a sampled world predicts next values, or None if none is used."""
        return None

    def with_regression(self, regression: Any) -> Self:
        """Return the solver with its `regression` replaced by another on the same basis."""
        return self

    @property
    def separable(self) -> bool:
        """Whether each state's Q depends on the reward in that state alone."""
        return False

    def reward_used(self, reward: Reward) -> Reward:
        """Return the part of a checked reward that the solver reads: by default, all of it."""
        return reward

    def ranges(self, agent: Agent, margin: float) -> dict[str, Range]:
        """Return the valid range of each of the agent's parameters, by name.

        A subclass narrows them to `margin` inside the values for which Q is finite.
        """
        return agent._ranges()

    @property
    def allowed(self) -> Bool[AnyArray, "*T A S"]:
        """The mask of the actions that can be chosen in each state, laid out as `counts` is."""
        return self.world.allowed

    def counts(self, demos: Demonstrations) -> Float[np.ndarray, "*T A S"]:
        """Return how often each action was chosen in each state in `demos`, as [A, S].

        If Q has a time axis the counts do too, and are [T, A, S].
        """
        return np.swapaxes(demos.counts(self.times), -1, -2)

    def placed_counts(self, demos: Demonstrations, dtype: Any) -> Float[AnyArray, "*T A S"]:
        """Return how often each action was chosen in each state, as a JAX array of `dtype`.

        The array is cached on `demos`, so that it is copied to the device only once.
        """
        return demos._table(self.times, dtype)

    def indices(self, demos: Demonstrations) -> tuple[np.ndarray, ...]:
        """Return the action and the state of each decision in `demos`, as indices into `counts`.

        If Q has a time axis, an array of the decisions' times comes first.
        """
        seen = demos._episodes()[0]
        if self.times is None:
            return seen.action, seen.state
        return seen.time, seen.action, seen.state


def no_greedy() -> Any:
    """Stand in for the greedy policy, which no likelihood or prediction of decisions reads."""
    raise NotImplementedError


def all_finite(q: Table, allowed: Bool[AnyArray, "A S"]) -> Bool[Array, "S *B"]:
    """Return the mask of the states in which every allowed action has a finite Q."""
    masks = split_like(q, widen(allowed, 1 + q[0].ndim))
    return ~highest(each(lambda x, ok: ok & ~jnp.isfinite(x), q, masks))


def member_statuses(
    batch: Batch, status: Status, valid: Bool[Array, "..."], cause: Cause
) -> Status:
    """Return a status for each batch member, failed with `cause` if `valid` has a false entry.

    `valid` has any shape, with the batch on its last axis. A member that has already failed in
    `status` keeps its cause.
    """
    valid = valid.reshape(-1, *batch.axis).all(0)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, valid.shape), status.requiring(valid, cause))
