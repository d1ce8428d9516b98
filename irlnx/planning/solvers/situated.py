"""Solvers that give Q only in the situations in which decisions were observed.

A situation is a state, with a time if Q has a time axis, and with a goal if episodes have one. The
data visit few of them, so a likelihood that counted choices in all would be mostly zeros.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Integer

from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.errors import InputError
from irlnx.kernels.actions import map_actions, stack
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.operators.storage import take
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Status
from irlnx.planning.arguments import Reward
from irlnx.planning.solvers.base import Observe, QAtTime, Solver, no_greedy
from irlnx.planning.solvers.delegating import Delegating
from irlnx.planning.solvers.one_step import Ended
from irlnx.pytree import AnyArray, Node, member, static


class Situations(Node):
    """The N distinct situations of some decisions, sorted by goal, then time, and then state.

    Attributes:
        goal: Each one's goal, as the decisions have it, or 0.
        time: Each one's time, or 0 if Q has no time axis.
        state: Each one's state.
        times: The length of Q's time axis, or None.
    """

    goal: Integer[AnyArray, " N"]
    time: Integer[AnyArray, " N"]
    state: Integer[AnyArray, " N"]
    times: int | None = static()

    @classmethod
    def of(cls, demos: Demonstrations, times: int | None) -> Self:
        """Return the situations of the decisions in `demos`."""
        keys = np.unique(_keys(demos, times))
        rest, state = np.divmod(keys, len(demos._states))
        goal, time = np.divmod(rest, times or 1)
        return cls(goal.astype(np.int32), time.astype(np.int32), state.astype(np.int32), times)

    @property
    def goal_number(self) -> np.ndarray:
        """The position of each situation's goal among the distinct ones."""
        return np.unique(self.goal, return_inverse=True)[1].astype(np.int32)

    def find(self, demos: Demonstrations) -> np.ndarray:
        """Return the position among these situations of each decision in `demos`."""
        own = np.asarray(self.goal, np.int64) * (self.times or 1) + self.time
        own = own * len(demos._states) + self.state
        keys = _keys(demos, self.times)
        at = np.minimum(np.searchsorted(own, keys), len(own) - 1)
        if (own[at] != keys).any():
            raise InputError("These decisions are not among those that the model was set up for.")
        return at


def _keys(demos: Demonstrations, times: int | None) -> np.ndarray:
    """Return one integer for the goal, the time and the state of each decision."""
    seen = demos._episodes()[0]
    keys = np.zeros(len(seen.state), np.int64)
    if seen.goal is not None:
        keys += seen.goal
    if times is not None:
        demos._check_length(times)
        keys = keys * times + seen.time
    return keys * len(demos._states) + seen.state


class Situated(Solver):
    """The base class of the solvers whose Q has a column for each observed situation.

    Its `world` has a state for each of them, and says only which actions are allowed there.

    Attributes:
        situations: The situations.
    """

    situations: Situations

    @staticmethod
    def _columns(available: np.ndarray) -> Dynamics:
        """Return the `world` of a solver, given the actions [N, A] available in its situations."""
        return Dynamics.of(available, Ended(True))

    @property
    def varies_in_time(self) -> bool:
        return self.situations.times is not None

    @property
    def is_situated(self) -> bool:
        return True

    def indices(self, demos: Demonstrations) -> tuple[np.ndarray, ...]:
        """Return the action and the situation of each decision, as indices into `counts`."""
        return demos._episodes()[0].action, self.situations.find(demos)

    def counts(self, demos: Demonstrations) -> Float[np.ndarray, "A N"]:
        """Return how often each action was chosen in each situation, with any weights."""
        flat = np.ravel_multi_index(self.indices(demos), self.allowed.shape)
        return np.bincount(flat, demos._weights(), self.allowed.size).reshape(self.allowed.shape)

    def placed_counts(self, demos: Demonstrations, dtype: Any) -> Float[AnyArray, "A N"]:
        """Return `counts` in `dtype`."""
        return self.counts(demos).astype(dtype)


class AtSituations(Delegating, Situated):
    """A solver that runs another in the whole world, once for each goal, and keeps the columns.

    Attributes:
        whole: The solver for the whole world.
        available: The actions [G, S, A] that are available on the way to each goal, or None if the
            episodes have no goals.
        states: For each goal and time, the states of its situations, padded with state 0.
        place: Each situation's position in `states`, flattened.
    """

    whole: Solver
    available: Bool[AnyArray, "G S A"] | None
    states: Integer[AnyArray, "G T width"]
    place: Integer[AnyArray, " N"]

    @classmethod
    def of(cls, whole: Solver, demos: Demonstrations, available: np.ndarray, by_goal: bool) -> Self:
        """Wrap the solver `whole`. `available` is [G, S, A], with G = 1 unless it is `by_goal`."""
        situations = Situations.of(demos, whole.times)
        goal = situations.goal_number
        row = goal * (whole.times or 1) + situations.time
        column = np.arange(len(row)) - np.searchsorted(row, row)
        states = np.zeros((len(available), whole.times or 1, column.max() + 1), np.int32)
        states[goal, situations.time, column] = situations.state
        place = (row * states.shape[-1] + column).astype(np.int32)
        world = cls._columns(available[goal, situations.state])
        masks = available if by_goal else None
        return cls(
            world, whole.backup, None, situations, whole, masks, states, place, box=whole.box
        )

    def solve(self, reward: Reward, agent: Agent, observe: Observe) -> tuple[Any, Status]:
        """Compute Q in the situations, and return what `observe` makes of it, and the status."""

        def for_goal(goal: tuple[Any, Array]) -> tuple[Any, Status]:
            available, states = goal
            solver = self.whole
            if available is not None:
                solver = solver._with(world=solver.world.offering(available))
            found, status = solver.solve(reward, agent, lambda now: _narrowed(now, states))
            if solver.times is None:
                found = jax.tree.map(lambda x: x[None], found)
            return found, status

        if self.available is None:
            found, status = jax.tree.map(lambda x: x[None], for_goal((None, self.states[0])))
        else:
            # A gradient solves for each goal again, so that memory holds only one goal's steps.
            found, status = lax.map(jax.checkpoint(for_goal), (self.available, self.states))
        tables, choice = found
        q, full_q, ruled_out = jax.tree.map(self._in_situations, tables)
        beta, lapse = member(choice, (0, 0))
        now = QAtTime(ActionValues(q), beta, lapse, None, lambda: full_q, no_greedy, ruled_out)
        return observe(now._replace(box=self.box)), _first_failure(status)

    def _in_situations(self, table: Float[Array, "G T A width *B"]) -> Float[Array, "A N *B"]:
        """Pick the columns of the situations out of a padded table for each goal and time."""
        by_column = jnp.moveaxis(table, 2, 3)
        return jnp.swapaxes(take(by_column.reshape(-1, *by_column.shape[3:]), self.place), 0, 1)

    def with_dynamics_of(self, other: Any) -> Self:
        return self._with(whole=self.whole.with_dynamics_of(other.whole))

    def memory(self, agent: Agent) -> float:
        # Q is not kept at every time, and a gradient keeps only the values that one step passes on.
        times = self.whole.times or 1
        at_one_time = self.whole._with(times=None).memory(agent)
        return (
            at_one_time * (1 + times / self.world.n_actions)
            + 4 * self.states.size * self.world.n_actions
        )

    def work(self) -> float:
        return self.whole.work() * len(self.states)


def _narrowed(now: QAtTime, states: Integer[Array, "T width"]) -> tuple[Any, Any]:
    """Return Q and its relatives in one time's row of `states`, and the parameters of choices."""
    at = states[0 if now.time is None else now.time]

    def narrow(table: Any) -> Array | None:
        return None if table is None else stack(map_actions(lambda x: take(x, at), table))

    return (narrow(now.q.table), narrow(now.full_q()), narrow(now.ruled_out)), (now.beta, now.lapse)


def _first_failure(by_goal: Status) -> Status:
    """Join a status for each goal into one, which has failed if any of them has."""
    first = jnp.argmax(by_goal.cause > 0, 0)[None]
    cause = jnp.take_along_axis(by_goal.cause, first, 0)[0]
    return Status(cause, by_goal.residual.max(0), by_goal.steps.max(0))
