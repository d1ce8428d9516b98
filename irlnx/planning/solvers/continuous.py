"""The solver for the density of continuous actions that were observed."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Float, Integer

from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.errors import InputError
from irlnx.kernels.actions import stack
from irlnx.kernels.backups import Backup
from irlnx.kernels.boxes import ActionBox
from irlnx.kernels.densities import Density, interpolated
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Status
from irlnx.planning.arguments import Reward
from irlnx.planning.solvers.base import QAtTime, Solver
from irlnx.planning.solvers.delegating import Delegating
from irlnx.planning.solvers.one_step import Ended
from irlnx.pytree import AnyArray


class _Densities(NamedTuple):
    """The log density [1, N, *B] of N actions, under the names that `Choices` has."""

    log_policy: Array

    @property
    def policy(self) -> Array:
        """The density of each action."""
        return jnp.exp(self.log_policy)


class QAtActions(NamedTuple):
    """What `AtActions` passes to a callback: a `QAtTime` whose one action is the one observed.

    Attributes:
        at_nodes: Q at the nodes of the box, with a column for each situation.
        solver: The solver, which has each decision's situation and action.
    """

    at_nodes: QAtTime
    solver: "AtActions"
    time: None = None
    ruled_out: None = None

    @property
    def beta(self) -> Array:
        """The inverse temperature of choices."""
        return self.at_nodes.beta

    @property
    def density(self) -> Density:
        """The policy in each situation."""
        now, box = self.at_nodes, self.solver.box
        return Density.of(stack(now.q.table)[: box.size], now.beta, now.lapse, box)

    @property
    def choices(self) -> _Densities:
        """The density of each observed action."""
        solver = self.solver
        return _Densities(self.density.log_density(solver.actions, solver.situation)[None])

    @property
    def q(self) -> ActionValues:
        """The Q of each observed action, interpolated from the Q at the nodes.

        A solver may leave out a constant that all actions share, since it changes no choice. This
        leaves out the same constant, and `full_q` has it.
        """
        return ActionValues(self._observed(self.at_nodes.q.table))

    def full_q(self) -> Array:
        """Return the Q of each observed action, as a caller sees it."""
        return self._observed(self.at_nodes.full_q())

    def value(self, backup: Backup) -> Array:
        """Return the `backup` of Q over all actions, in each decision's situation."""
        return self.at_nodes.value(backup)[self.solver.situation]

    def _observed(self, table: Any) -> Array:
        """Interpolate a table of the nodes at the observed actions, as [1, N, *B]."""
        solver = self.solver
        return interpolated(solver.box, stack(table), solver.actions, solver.situation)[None]


class AtActions(Delegating, Solver):
    """A solver with a column for each of N distinct decisions, whose actions are continuous.

    It runs a solver that has a column for each of their situations, and a row for each node of the
    box. It has one row itself, in which "log pi" is the log density of the action that was taken.

    Attributes:
        whole: The solver for Q at the nodes.
        situation: Each decision's column there.
        actions: Each decision's action.
    """

    whole: Any
    situation: Integer[AnyArray, " N"]
    actions: Float[AnyArray, "N M"]

    @classmethod
    def of(cls, whole: Solver, demos: Demonstrations, box: ActionBox) -> Self:
        """Wrap the solver `whole`, which has a column for each situation in `demos`."""
        situation = whole.indices(demos)[-1]
        actions = demos._episodes()[0].values
        is_first = ~_keys(situation, actions).duplicated()
        world = _columns(int(is_first.sum()))
        box = dataclasses.replace(box, clipped=demos._actions.box.clipped)
        decisions = situation[is_first].astype(np.int32), actions[is_first]
        return cls(world, whole.backup, None, whole, *decisions, box=box)

    def solve(
        self, reward: Reward, agent: Agent, observe: Callable[[Any], Any]
    ) -> tuple[Any, Status]:
        """Compute Q, and return what `observe` makes of its `QAtActions`, and the status."""
        return self.whole.solve(reward, agent, lambda now: observe(QAtActions(now, self)))

    def indices(self, demos: Demonstrations) -> tuple[np.ndarray, ...]:
        """Return the row, which is 0, and the column of each decision in `demos`."""
        own = _keys(np.asarray(self.situation), np.asarray(self.actions))
        column = own.get_indexer(_keys(self.whole.indices(demos)[-1], demos._episodes()[0].values))
        if (column < 0).any():
            raise InputError("These decisions are not among those that the model was set up for.")
        return np.zeros_like(column), column

    def counts(self, demos: Demonstrations) -> Float[np.ndarray, "1 N"]:
        """Return how often each decision occurs in `demos`, with any weights."""
        return np.bincount(self.indices(demos)[1], demos._weights(), len(self.situation))[None]

    def placed_counts(self, demos: Demonstrations, dtype: Any) -> Float[AnyArray, "1 N"]:
        """Return `counts` in `dtype`."""
        return self.counts(demos).astype(dtype)

    @property
    def narrows(self) -> bool:
        return self.whole.narrows

    def narrowed(self, columns: Integer[AnyArray, " n"]) -> tuple[Self, Any]:
        whole, states = self.whole.narrowed(jnp.asarray(self.situation)[columns])
        situation = np.arange(len(columns), dtype=np.int32)
        actions = jnp.asarray(self.actions)[columns]
        world = _columns(len(columns))
        return self._with(world=world, whole=whole, situation=situation, actions=actions), states

    @property
    def suits_minibatches(self) -> bool:
        return self.whole.suits_minibatches

    @property
    def varies_in_time(self) -> bool:
        return self.whole.varies_in_time

    @property
    def is_situated(self) -> bool:
        return True

    @property
    def regression(self) -> Any:
        return self.whole.regression

    def with_regression(self, regression: Any) -> Self:
        return self._with(whole=self.whole.with_regression(regression))

    def memory(self, agent: Agent) -> float:
        return self.whole.memory(agent) + 4**self.box.dimensions * self.actions.size

    def work(self) -> float:
        return self.whole.work() + self.whole.allowed.size


def _columns(count: int) -> Dynamics:
    """Return the `world` of a solver with one row and `count` columns."""
    return Dynamics.of(np.ones((count, 1), bool), Ended(True))


def _keys(situation: np.ndarray, actions: np.ndarray) -> pd.MultiIndex:
    """Return a key for each decision, which stays the same if the actions are cast to float32."""
    return pd.MultiIndex.from_arrays([situation, *actions.astype(np.float32).T])
