"""Q at any observations of a sampled world: a solve at its anchors, and one more backup there."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer

from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.kernels.actions import Table
from irlnx.kernels.aggregated.generalised_bellman import GeneralisedBellman
from irlnx.kernels.backups import finite, greedy
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.operators.regression import Regression, product
from irlnx.kernels.scan import scan
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Cause, Status
from irlnx.parameters import Range
from irlnx.planning.arguments import Reward
from irlnx.planning.batching import Batch
from irlnx.planning.solvers.aggregated import AggregatorSolver, Member
from irlnx.planning.solvers.base import Observe, QAtTime, Solver, member_statuses
from irlnx.pytree import AnyArray, Node, cast, each_channel, member, static
from irlnx.worlds import SampledWorld
from irlnx.worlds.sampled.bases import Basis

_BLOCK = 1024
"""The most observations that are taken at once."""

_STORED = 2**25
"""The most values of the basis that are kept. Past that they are computed again in each pass."""


class Rows(Node):
    """The observations of a sampled world at which Q is wanted, one to a row, in blocks by time.

    Attributes:
        inputs: The observations, or if `basis` is None its values at them.
        basis: The world's basis, or None if it has been evaluated already.
        states: Each observation's row in the reward.
        time: The time of each block.
    """

    inputs: Float[AnyArray, "blocks size width"]
    basis: Basis | None
    states: Integer[AnyArray, "blocks size"]
    time: Integer[AnyArray, " blocks"]

    @classmethod
    def of(cls, world: SampledWorld, state: np.ndarray, time: np.ndarray) -> Self:
        """Build a row for each distinct pair of `state` and `time`, sorted by time and then state.

        `state` indexes `world.observations`. A block that is not full is padded with copies of its
        last row. The basis functions are evaluated now, unless that would take too much memory.
        """
        time, state = np.divmod(np.unique(_keys(state, time)), 2**32)
        times, firsts, counts = np.unique(time, return_index=True, return_counts=True)
        size = 2 ** int(np.log2(np.clip(len(state) / (4 * len(times)), 1, _BLOCK)))
        starts = np.concatenate(
            [np.arange(i, i + n, size) for i, n in zip(firsts, counts, strict=True)]
        )
        lasts = (firsts + counts - 1).repeat(-(-counts // size))
        # Blocks of the very last row are added, so that similar data share compiled code.
        spare = -len(starts) % 2 ** max(len(starts).bit_length() - 4, 0)
        starts, lasts = (np.r_[x, np.full(spare, len(state) - 1)] for x in (starts, lasts))
        states = state[np.minimum(starts[:, None] + np.arange(size), lasts[:, None])]
        inputs = world.observations[states]
        basis, _, projection, _ = world._approximation
        rows = cls(inputs, basis, states.astype(np.int32), time[starts].astype(np.int32))
        if states.size * len(projection) > _STORED:
            return rows
        return rows._with(inputs=np.stack(list(map(basis, inputs))), basis=None)

    def find(self, state: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Return the position of each pair of `state` and `time` among the flattened rows."""
        own = _keys(np.asarray(self.states), np.asarray(self.time)[:, None]).ravel()
        return np.searchsorted(own, _keys(state, time))

    def only(self, positions: Integer[Array, " n"]) -> Self:
        """Return the rows at these flat `positions`, each as a block of its own."""
        block, place = jnp.divmod(positions, self.states.shape[1])
        inputs, states = (x[block, place][:, None] for x in (self.inputs, self.states))
        return self._with(inputs=inputs, states=states, time=self.time[block])

    def weighted(self, inputs: Array, weights: Float[Array, "K columns"]) -> Array:
        """Return the basis functions at one block's observations, times the matrix `weights`.

        The result is [size, columns]. `inputs` are the observations, or the basis already
        evaluated.
        """
        if self.basis is None:
            return product(inputs, weights)
        return self.basis.weighted(inputs, weights)

    def each_block(self, function: Any, *blocks: Any, light: bool) -> Float[Array, "A rows"]:
        """Apply `function(inputs, time, *block)` to each block, and join the results as [A, rows].

        It must return [size, A]. `blocks` are further arrays with an entry for each block. If the
        function is `light`, all blocks are computed at once. Otherwise a few are taken at a time,
        and are computed again for a gradient, to save memory.
        """
        arguments = self.inputs, self.time, *blocks
        if light:
            found = jax.vmap(function)(*arguments)
        else:
            together = _BLOCK // self.states.shape[1]
            once = jax.checkpoint(lambda x: function(*x))
            found = lax.map(once, arguments, batch_size=together if together > 1 else None)
        return found.reshape(-1, found.shape[-1]).T


def _keys(state: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Encode each pair of `state` and `time` as one integer, which sorts by time first."""
    return time.astype(np.int64) * 2**32 + state


class AtObservations(Solver):
    """A solver for Q at some observations (rows) of a sampled world, from a solve at its anchors.

    The anchors are the M observations at which values are held. It solves the recursion there
    (`plan`), and then makes one more backup at the rows (`read`); a subclass defines those two
    methods. Its `world` has a state for each row. Q has no time axis, since each row has its own
    time. The reward is [..., S, A], at `world.observations`.

    Attributes:
        anchors: The solver at the anchors.
        inverse: The pseudo-inverse of the basis at the anchors.
        assumed_depth: How many steps ahead it looks, if only the length of the episodes says so.
        offered: Whether each action is available.
        rows: Where Q is wanted.
    """

    anchors: Any
    inverse: Float[AnyArray, "K M"]
    assumed_depth: int | None = static()
    offered: tuple[bool, ...] = static()
    rows: Any = None

    @classmethod
    def of(
        cls,
        world: SampledWorld,
        anchors: Any,
        assumed_depth: int | None,
        demos: Demonstrations | None,
    ) -> Self:
        """Return the solver that has a row for each state and time among the decisions in `demos`.

        `anchors` is the solver at the anchors. If `demos` is None the result has no rows yet: it
        can `plan`, and `at` gives it rows.
        """
        inverse = np.linalg.pinv(anchors.world.expectation.basis[:-1])
        offered = tuple(world.available[0].tolist())
        fields = anchors._with(box=world._box), inverse, assumed_depth, offered
        solver = cls(anchors.world, anchors.backup, None, *fields, box=world._box)
        return solver if demos is None else solver.at(Rows.of(world, *solver._wanted(demos)))

    def at(self, rows: Rows) -> Self:
        """Return a copy of this solver that computes Q at the observations in `rows`."""
        return self._with(rows=rows, world=self._open_world(rows.states.size))

    def _open_world(self, count: int) -> Dynamics:
        """Return `Dynamics` with `count` non-terminal states, which stand for observations.

        Each allows the sampled world's available actions. The expectation is that of the anchors.
        """
        allowed = np.array(self.offered)[:, None].repeat(count, 1)
        return Dynamics(allowed, np.zeros(count, bool), self.anchors.world.expectation)

    def plan(self, reward: Reward, agent: Agent) -> tuple[Any, Status]:
        """Solve the recursion at the M anchor observations, given the reward there, [..., M, A].

        Returns:
            The future, which is what `read` needs for a backup at each time, and the status. The
            future's arrays have the time first, of length 1 if it does not matter, and any batch
            axis last.
        """
        raise NotImplementedError

    def read(self, future: Any, reward: Reward, agent: Agent, observe: Observe) -> Any:
        """Compute Q at the rows by one backup, and return what the callback `observe` makes of it.

        `future` is the solution at the anchors, from `plan`, and `reward` is at the rows.
        """
        raise NotImplementedError

    def solve(self, reward: Reward, agent: Agent, observe: Observe) -> tuple[Any, Status]:
        """Compute Q at the rows, and return the callback `observe`'s result and the status.

        It solves at the anchors, and then backs up once. `reward` is at all of the world's
        observations, of which the anchors come first.
        """
        future, status = self.plan(_in_states(reward, slice(self.n_anchors)), agent)
        at_rows = _in_states(reward, self.rows.states.ravel())
        return self.read(future, at_rows, agent, observe), status

    @property
    def varies_in_time(self) -> bool:
        return self.anchors.times is not None

    @property
    def n_anchors(self) -> int:
        """The number M of anchor observations, at which the recursion holds its values."""
        return self.anchors.world.n_states - 1

    @property
    def regression(self) -> Regression:
        """The `Regression` that estimates the expected next value at the anchor observations."""
        return self.anchors.world.expectation

    def with_regression(self, regression: Regression) -> Self:
        """Return a copy that predicts next values by another `regression` on the same basis."""
        world = self.anchors.world._with(expectation=regression)
        return self._with(anchors=self.anchors._with(world=world))

    @property
    def narrows(self) -> bool:
        return True

    @property
    def suits_minibatches(self) -> bool:
        return True

    def narrowed(self, columns: Any) -> tuple[Self, Integer[Array, " states"]]:
        """Return a solver for only the rows at the positions `columns`, and the states it needs.

        The states index the world's observations: the anchors, and then one for each chosen row.
        The new solver takes the reward at just those states, in that order.
        """
        rows = self.rows.only(columns)
        needed = jnp.concatenate([jnp.arange(self.n_anchors, dtype=jnp.int32), rows.states[:, 0]])
        renumbered = self.n_anchors + jnp.arange(len(columns))[:, None]
        return self.at(rows._with(states=renumbered)), needed

    def _wanted(self, demos: Demonstrations) -> tuple[np.ndarray, np.ndarray]:
        """Return the observation's index and the time of each decision in `demos`, as two arrays.

        The times are all 0 if Q does not depend on the time. Raise InputError if an episode is
        longer than the plan.
        """
        seen = demos._episodes()[0]
        demos._check_length(self.anchors.times or demos._steps)
        return seen.state, seen.time if self.varies_in_time else np.zeros_like(seen.time)

    def indices(self, demos: Demonstrations) -> tuple[np.ndarray, ...]:
        """Return the action and the row of each decision in `demos`, as indices into `counts`."""
        return demos._episodes()[0].action, self.rows.find(*self._wanted(demos))

    def counts(self, demos: Demonstrations) -> Float[np.ndarray, "A rows"]:
        """Return how often each action was chosen at each row in `demos`, with any weights."""
        shape = self.allowed.shape
        flat = np.ravel_multi_index(self.indices(demos), shape)
        return np.bincount(flat, demos._weights(), self.allowed.size).reshape(shape)

    def placed_counts(self, demos: Demonstrations, dtype: Any) -> Float[AnyArray, "A rows"]:
        """Return the weighted count of each action at each observation, [A, rows], in `dtype`."""
        return self.counts(demos).astype(dtype)

    def smoothed(self, temperature: AnyArray) -> Self:
        return self._with(anchors=self.anchors.smoothed(temperature), temperature=temperature)

    def for_small_job(self) -> Self:
        """Return the solver unchanged, since it has no form that compiles faster."""
        return self

    def reward_used(self, reward: Reward) -> Any:
        """Return the part of a checked reward that the solver at the anchors reads."""
        return self.anchors.reward_used(reward)

    def ranges(self, agent: Agent, margin: float) -> dict[str, Range]:
        """Return the valid range of each of the agent's parameters, from the anchors' solver.

        They may be narrowed to `margin` inside the values for which the discounted sum is finite.
        """
        return self.anchors.ranges(agent, margin)

    @property
    def exact_at_zero(self) -> bool:
        return self.anchors.exact_at_zero

    @property
    def iterates(self) -> bool:
        return self.anchors.iterates

    @property
    def steps(self) -> int:
        return self.anchors.steps

    def memory(self, agent: Agent) -> float:
        return self.anchors.memory(agent) + 4 * self.allowed.size

    def work(self) -> float:
        # Products with stored matrices run in a library, however little the compiler optimises.
        each = 1 if self.rows is None or self.rows.basis is None else len(self.inverse)
        return self.anchors.work() + each * self.allowed.size


class DiscountedAtObservations(AtObservations):
    """The solver for Q at observations (rows) of a sampled world, for an agent with a discount.

    Q is the reward plus an expected future value that is linear in the basis functions. The
    `future` that `plan` passes to `read` is a pair: that expectation's weights on the basis,
    [T, K, A, *B], and the factor by which the reward counts in Q, [T, *B].
    """

    def plan(self, reward: Any, agent: Agent) -> tuple[Any, Status]:
        """Solve for Q at the anchor observations, and fit its future part on the basis functions.

        Return a pair, and the status. The pair has the weights on the basis of Q less the immediate
        reward, [T, K, A, *B], and the factor by which that reward counts in Q, [T, *B]. T is 1 if Q
        does not depend on the time.
        """
        reward = self.reward_used(reward)
        batch = Batch.of(reward, agent)

        def observe(now: QAtTime) -> tuple[Array, Array]:
            factor = jnp.broadcast_to(jnp.asarray(now.reward_weight, reward.dtype), batch.axis)
            return self._basis_weights(now.full_q(), factor * batch.last(reward, 2)), factor

        future, status = self.anchors.solve(_with_end(reward), agent, observe)
        return future if self.varies_in_time else member(future, None), status

    def read(self, future: Any, reward: Any, agent: Agent, observe: Observe) -> Any:
        """Compute Q at the rows, and return what the callback `observe` makes of it.

        Q is factor * reward + basis @ weights, with the weights and the factor of each row's time.
        Those two are `future`, from `plan`. `reward` is at the rows.
        """
        weights, factors = future
        reward = self.reward_used(reward)
        batch = Batch.of(reward, agent)
        factor = factors[0]
        if self.varies_in_time:
            factor = factors[self.rows.time].repeat(self.rows.states.shape[1], 0)
        paid = batch.last(reward, 2)
        q = factor * paid + self._expected_at_rows(weights)
        if not all(self.offered):
            q = self.world.mask(q)
        agent = cast(agent, q.dtype)
        beta = batch.last(agent.beta, 0)
        lapse = None if agent.lapse is None else batch.last(agent.lapse, 0)
        best = functools.partial(greedy, q, jnp.broadcast_to(paid, q.shape))
        return observe(QAtTime(ActionValues(q), beta, lapse, None, lambda: q, best, box=self.box))

    def policy_q(
        self,
        reward: Float[Array, "*batch S A"],
        agent: Agent,
        policy: Float[Array, "T M A"],
        bonus: Float[Array, "T M"] | None,
    ) -> tuple[Float[Array, "A rows *B"], Status]:
        """Return a fixed policy's Q at each row, and the status.

        That is the discounted value of taking each action at time 0, and following `policy` after
        it.

        Args:
            reward: The reward at the world's observations.
            agent: The agent whose discount gives the value.
            policy: The policy at the anchors, at each time from 0. Its last row is played from then
                on.
            bonus: What is paid beside the reward at each anchor and time, or None. The bonus at
                time 0 is left out.
        """
        batch = Batch.of(reward, agent)
        at_anchors = _in_states(reward, slice(self.n_anchors))
        # Time 0 is about to be overwritten, so a stationary policy is first repeated at time 1.
        times = np.arange(len(policy)) if len(policy) > 1 else np.zeros(2, int)
        policy = _with_end(policy[times])
        if bonus is not None:
            bonus = jnp.pad(bonus[times[1:]], ((1, 0), (0, 1)))

        def starting_with(choice: Array) -> tuple[Array, Status]:
            return self.anchors.evaluate(
                _with_end(at_anchors), agent, policy.at[0].set(choice), bonus
            )

        q, statuses = jax.vmap(starting_with)(jnp.eye(len(self.offered), dtype=policy.dtype))
        status = functools.reduce(Status.then, (member(statuses, a) for a in range(len(q))))
        weights = self._basis_weights(q, batch.last(at_anchors, 2))
        paid = batch.last(_in_states(reward, self.rows.states.ravel()), 2)
        return paid + self._expected_at_rows(weights[None]), status

    def _basis_weights(self, q: Any, paid: Array) -> Float[Array, "K A *B"]:
        """Fit Q less the immediate reward on the K basis functions, and return the weights.

        The fit is by least squares at the M anchors. `q` is at the anchors and the terminal state,
        [A, M + 1, *B], and `paid` is the immediate reward in it, [A, M, *B].
        """
        later = finite(q[:, :-1]) - paid
        return product(self.inverse, jnp.swapaxes(later, 0, 1))

    def _expected_at_rows(self, weights: Float[Array, "T K A *B"]) -> Float[Array, "A rows *B"]:
        """Return the expected future value of each action at each row, which is Q less the reward.

        It is the basis functions at the row's observation, times the `weights` for the row's time.
        """
        columns = weights.reshape(*weights.shape[:2], -1)

        def in_block(inputs: Array, time: Array) -> Array:
            return self.rows.weighted(inputs, columns[time if self.varies_in_time else 0])

        found = self.rows.each_block(in_block, light=self.rows.basis is None)
        return jnp.moveaxis(found.reshape(*weights.shape[2:], -1), -1, 1)


class StatisticAtObservations(AtObservations):
    """The solver for Q at observations (rows) of a sampled world, for an agent with an aggregator.

    The `future` that `plan` passes to `read` is the aggregator's statistic at the anchors, one step
    later.
    """

    def plan(self, reward: Reward, agent: Agent) -> tuple[Any, Status]:
        """Solve the generalised Bellman equation at the anchors, and return the result and status.

        The result is the aggregator's expected summary of the rewards to come, at each anchor, one
        step after each time. Its first axis is the time, of length 1 if Q does not depend on it.
        """
        depth = self.anchors.depth

        def statistics(one: Member) -> tuple[Any, Status]:
            equation = self.anchors._equation(one)
            if depth is None:
                limit, status = equation.limit(one.choose, 0)
                return member(limit, None), status
            step = jax.checkpoint(lambda later, _: (equation.step(later, one.choose, 0)[0], later))
            found = scan(step, equation.last, None, depth)[1]
            if not self.varies_in_time:
                found = member(found, slice(1))
            return found, Status.success(one.scale.dtype)

        future, status = self.anchors.over_batch(statistics, _with_end(reward), agent)
        batch = Batch.of(reward, agent)
        numbers = jnp.concatenate([x.reshape(-1, *batch.axis) for x in jax.tree.leaves(future)])
        return future, member_statuses(batch, status, ~jnp.isnan(numbers), Cause.NOT_A_NUMBER)

    def read(self, future: Any, reward: Reward, agent: Agent, observe: Observe) -> Any:
        """Compute Q at the rows by one generalised Bellman backup, and return `observe` of it.

        `future` is the aggregator's summary of the later rewards at the anchors, from `plan`, and
        `reward` is at the rows.
        """
        options = {"future": future, "temperature": self.temperature, "box": self.box}
        last = _LastStep(self.world, self.backup, None, 1, self, **options)
        return last.solve(reward, agent, observe)[0]

    def memory(self, agent: Agent) -> float:
        return super().memory(agent) + 8 * _BLOCK * self.anchors.world.allowed.size


class _LastStep(AggregatorSolver):
    """The backup of an aggregator's statistic from a sampled world's anchors to other observations.

    Attributes:
        whole: The solver whose rows they are. The statistics are in `future`.
    """

    whole: StatisticAtObservations

    def _q(self, one: Member) -> tuple[Table, Status]:
        """Return Q at the observations, [A, rows], for one reward and agent, and a success status.

        It takes one step of the generalised Bellman equation from `one.future`, the aggregator's
        summary of the later rewards at the anchors.
        """
        rows = self.whole.rows
        world = self.whole._open_world(rows.states.shape[1])

        def backed_up(inputs: Array, time: Array, reward: Any) -> Array:
            basis = inputs if rows.basis is None else rows.basis(inputs)
            here = world._with(expectation=self.whole.regression.at(basis))
            equation = GeneralisedBellman(here, reward, one.aggregator, one.width)
            later = member(one.future, time if self.whole.varies_in_time else 0)
            return equation.step(later, one.choose, 0)[1].T

        in_blocks = each_channel(lambda x: x.reshape(*rows.states.shape, -1), one.reward)
        return rows.each_block(backed_up, in_blocks, light=False), Status.success(one.scale.dtype)


def _in_states(reward: Reward, states: Any) -> Any:
    """Return `reward[..., states, :]`, for each channel if it has channels."""
    return each_channel(lambda x: x[..., states, :], reward)


def _with_end(table: Any) -> Any:
    """Return an array [..., M, A], or each channel, with a row of zeros for the terminal state."""
    return each_channel(lambda x: jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, 1), (0, 0)]), table)
