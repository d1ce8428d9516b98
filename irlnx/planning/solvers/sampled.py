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
from irlnx.errors import InputError
from irlnx.kernels.actions import Table
from irlnx.kernels.aggregated.generalised_bellman import GeneralisedBellman
from irlnx.kernels.backups import greedy
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.operators.regression import Regression, product
from irlnx.kernels.scan import scan
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Cause, Status
from irlnx.parameters import Range
from irlnx.planning.arguments import Reward, expected_reward
from irlnx.planning.batching import Batch
from irlnx.planning.solvers.aggregated import AggregatorSolver, Member
from irlnx.planning.solvers.base import Observe, QAtTime, Solver
from irlnx.pytree import AnyArray, Node, cast, each_channel, member, static
from irlnx.worlds import SampledWorld
from irlnx.worlds.sampled.bases import Basis

_BLOCK = 1024
"""The most observations that are taken at once."""

_STORED = 2**25
"""The most values of the basis that are kept. Past that they are computed again in each pass."""


class Rows(Node):
    """The observations at which Q is wanted, in blocks that each have one time.

    Attributes:
        inputs: The observations, or if `basis` is None its values at them.
        basis: The world's.
        states: Each one's row in the reward.
        time: Each block's.
    """

    inputs: Float[AnyArray, "blocks size width"]
    basis: Basis | None
    states: Integer[AnyArray, "blocks size"]
    time: Integer[AnyArray, " blocks"]

    @classmethod
    def of(cls, world: SampledWorld, state: np.ndarray, time: np.ndarray) -> Self:
        """Each distinct pair of a state and a time, in order. A block is padded with its last."""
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
        inputs, (basis, _, projection, _) = world.observations[states], world._approximation
        rows = cls(inputs, basis, states.astype(np.int32), time[starts].astype(np.int32))
        if states.size * len(projection) > _STORED:
            return rows
        return rows._with(inputs=np.stack(list(map(basis, inputs))), basis=None)

    def find(self, state: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The position of each of these among the rows, laid flat."""
        own = _keys(np.asarray(self.states), np.asarray(self.time)[:, None]).ravel()
        return np.searchsorted(own, _keys(state, time))

    def only(self, positions: Integer[Array, " n"]) -> Self:
        """These rows, each a block of its own."""
        block, place = jnp.divmod(positions, self.states.shape[1])
        inputs, states = (x[block, place][:, None] for x in (self.inputs, self.states))
        return self._with(inputs=inputs, states=states, time=self.time[block])

    def weighted(self, inputs: Array, weights: Float[Array, "K columns"]) -> Array:
        """The basis in one block, times `weights`."""
        if self.basis is None:
            return product(inputs, weights)
        return self.basis.weighted(inputs, weights)

    def each_block(self, function: Any, *blocks: Any, light: bool) -> Float[Array, "A rows"]:
        """`function(inputs, time, *block)`, [size, A], of all. Unless `light`, a few at a time."""
        arguments = self.inputs, self.time, *blocks
        if light:
            found = jax.vmap(function)(*arguments)
        else:
            together = _BLOCK // self.states.shape[1]
            once = jax.checkpoint(lambda x: function(*x))
            found = lax.map(once, arguments, batch_size=together if together > 1 else None)
        return found.reshape(-1, found.shape[-1]).T


def _keys(state: np.ndarray, time: np.ndarray) -> np.ndarray:
    return time.astype(np.int64) * 2**32 + state


class AtObservations(Solver):
    """Q at some rows. Its world is theirs, and it has no time axis since each row has its time.

    A subclass defines `plan` and `read`. The reward has the anchors first. There is no batch.

    Attributes:
        anchors: The solver at the anchors.
        inverse: The pseudo-inverse of the basis at the anchors.
        assumed_depth: How many steps ahead it looks, if only the length of the episodes says so.
        rows: Where Q is wanted.
    """

    anchors: Any
    inverse: Float[AnyArray, "K M"]
    assumed_depth: int | None = static()
    rows: Any = None

    @classmethod
    def of(
        cls,
        world: SampledWorld,
        anchors: Solver,
        assumed_depth: int | None,
        demos: Demonstrations | None,
    ) -> Self:
        """For these decisions. With none it can `plan`, and be given rows by `at`."""
        basis = np.asarray(anchors.world.expectation.basis)  # type: ignore[attr-defined]
        solver = cls(
            anchors.world, anchors.backup, None, anchors, np.linalg.pinv(basis[:-1]), assumed_depth
        )
        return solver if demos is None else solver.at(Rows.of(world, *solver._wanted(demos)))

    def at(self, rows: Rows) -> Self:
        """The solver for these rows."""
        return self._with(rows=rows, world=self._open_world(rows.states.size))

    def _open_world(self, count: int) -> Dynamics:
        """A world of this many states, in which every action is allowed."""
        allowed = np.ones((self.anchors.world.n_actions, count), bool)
        return Dynamics(allowed, ~allowed[0], self.anchors.world.expectation)

    def plan(self, reward: Reward, agent: Agent) -> tuple[Any, Status]:
        """From the reward at the anchors: what a backup at each time needs of the future."""
        raise NotImplementedError

    def read(self, future: Any, reward: Reward, agent: Agent, observe: Observe) -> Any:
        """`observe` of Q at the rows, given the reward there."""
        raise NotImplementedError

    def solve(self, reward: Reward, agent: Agent, observe: Observe) -> tuple[Any, Status]:
        if Batch.of(reward, agent).shape:
            raise InputError("A sampled world takes one reward and one agent, not a batch.")
        future, status = self.plan(member(reward, slice(self.n_anchors)), agent)
        return self.read(future, member(reward, self.rows.states.ravel()), agent, observe), status

    @property
    def varies_in_time(self) -> bool:
        return self.anchors.times is not None

    @property
    def n_anchors(self) -> int:
        """M."""
        return self.anchors.world.n_states - 1

    @property
    def regression(self) -> Regression:
        """The expectation at the anchors."""
        return self.anchors.world.expectation

    def with_regression(self, regression: Regression) -> Self:
        """Return the solver with another regression on the same basis."""
        world = self.anchors.world._with(expectation=regression)
        return self._with(anchors=self.anchors._with(world=world))

    def minibatch(self, columns: Integer[Array, " n"]) -> tuple[Self, Integer[Array, " states"]]:
        rows = self.rows.only(columns)
        needed = jnp.concatenate([jnp.arange(self.n_anchors, dtype=jnp.int32), rows.states[:, 0]])
        renumbered = self.n_anchors + jnp.arange(len(columns))[:, None]
        return self.at(rows._with(states=renumbered)), needed

    def _wanted(self, demos: Demonstrations) -> tuple[np.ndarray, np.ndarray]:
        seen = demos._episodes()[0]
        demos._check_length(self.anchors.times or demos._steps)
        return seen.state, seen.time * (self.anchors.times is not None)

    def indices(self, demos: Demonstrations) -> tuple[np.ndarray, ...]:
        return demos._episodes()[0].action, self.rows.find(*self._wanted(demos))

    def counts(self, demos: Demonstrations) -> Float[np.ndarray, "A rows"]:
        shape = self.allowed.shape
        flat = np.ravel_multi_index(self.indices(demos), shape)
        return np.bincount(flat, demos._weights(), self.allowed.size).reshape(shape)

    def smoothed(self, temperature: AnyArray) -> Self:
        return self._with(anchors=self.anchors.smoothed(temperature), temperature=temperature)

    def for_small_job(self) -> Self:
        return self

    def reward_used(self, reward: Reward) -> Any:
        return self.anchors.reward_used(reward)

    def ranges(self, agent: Agent, margin: float) -> dict[str, Range]:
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
    """With a discount, Q is the reward plus an expectation, and that is linear in the basis."""

    def plan(self, reward: Any, agent: Agent) -> tuple[Any, Status]:
        reward = self.reward_used(reward)

        def observe(now: QAtTime) -> tuple[Array, Array]:
            later = now.full_q()[:, :-1].T - now.reward_weight * reward
            return product(self.inverse, later), jnp.asarray(now.reward_weight, later.dtype)

        found, status = self.anchors.solve(_with_end(reward), agent, observe)
        return found if self.anchors.times else member(found, None), status

    def read(self, future: Any, reward: Any, agent: Agent, observe: Observe) -> Any:
        (weights, reward_weight), rows = future, self.rows
        reward = self.reward_used(reward)

        def backed_up(inputs: Array, time: Array, reward: Array) -> Array:
            now: Any = time if self.anchors.times else 0
            return reward_weight[now] * reward + rows.weighted(inputs, weights[now])

        in_blocks = reward.reshape(*rows.states.shape, -1)
        q = rows.each_block(backed_up, in_blocks, light=rows.basis is None)
        agent, best = cast(agent, q.dtype), functools.partial(greedy, q, reward.T)
        return observe(QAtTime(ActionValues(q), agent.beta, agent.lapse, None, lambda: q, best))


class StatisticAtObservations(AtObservations):
    """With an aggregator, the future is the statistic at the anchors one step later."""

    def plan(self, reward: Reward, agent: Agent) -> tuple[Any, Status]:
        depth, timed = self.anchors.depth, self.anchors.times is not None

        def statistics(one: Member) -> tuple[Any, Status]:
            equation = self.anchors._equation(one)
            if depth is None:
                limit, status = equation.limit(one.choose, 0)
                return member(limit, None), status
            step = jax.checkpoint(lambda later, _: (equation.step(later, one.choose, 0)[0], later))
            found = scan(step, equation.last, None, depth)[1]
            return found if timed else member(found, slice(1)), Status.success(one.scale.dtype)

        future, status = self.anchors.over_batch(statistics, _with_end(reward), agent)
        numbers = ~jnp.array([jnp.isnan(x).any() for x in jax.tree.leaves(future)]).any()
        return future, status.requiring(numbers, Cause.NOT_A_NUMBER)

    def read(self, future: Any, reward: Reward, agent: Agent, observe: Observe) -> Any:
        last = _LastStep(
            self.world, self.backup, None, 1, self, future, temperature=self.temperature
        )
        return last.solve(reward, agent, observe)[0]

    def memory(self, agent: Agent) -> float:
        return super().memory(agent) + 8 * _BLOCK * self.anchors.world.allowed.size


class _LastStep(AggregatorSolver):
    """One step of the generalised Bellman equation, from the anchors' statistics to the rows."""

    whole: StatisticAtObservations
    future: Any

    def _q(self, one: Member) -> tuple[Table, Status]:
        rows, regression = self.whole.rows, self.whole.anchors.world.expectation
        world, dtype = (
            self.whole._open_world(rows.states.shape[1]),
            expected_reward(one.reward).dtype,
        )

        def backed_up(inputs: Array, time: Array, reward: Any) -> Array:
            basis = inputs if rows.basis is None else rows.basis(inputs)
            here = world._with(expectation=regression.at(basis))
            equation = GeneralisedBellman(here, reward, one.aggregator, one.width)
            later = member(self.future, time if self.whole.anchors.times else 0)
            return equation.step(later, one.choose, 0)[1].T

        in_blocks = each_channel(lambda x: x.reshape(*rows.states.shape, -1), one.reward)
        return rows.each_block(backed_up, in_blocks, light=False), Status.success(dtype)


def _with_end(reward: Reward) -> Reward:
    return each_channel(lambda x: jnp.pad(x, ((0, 1), (0, 0))), reward)
