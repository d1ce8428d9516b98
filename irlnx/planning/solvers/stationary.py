"""The stationary equilibrium of a sophisticated agent in a world with cycles and no horizon."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from irlnx.agent import Agent
from irlnx.discounts import Discount
from irlnx.kernels.actions import Table, each
from irlnx.kernels.backups import Backup
from irlnx.kernels.discounted.stationary import IntrapersonalGame
from irlnx.kernels.discounted.undiscounted import vanishing_discount
from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Status
from irlnx.planning.lookahead import Lookahead
from irlnx.planning.solvers.discounted import (
    NEWTON_WORK,
    DiscountSolver,
    PlanningBatch,
    Record,
    SolvedQ,
    geometric_sum,
    newton_memory,
)

Weights = tuple[Array, Array | None]
"""d(1) to d(N), and the rate of the geometric tail after them if there is one."""


class StationaryEquilibrium(DiscountSolver):
    """The solver for a sophisticated agent in a world with cycles and no horizon.

    It finds a stationary policy that is a best reply to itself, by Newton's method. There may be
    several.
    """

    def _solve(self, problem: PlanningBatch, record: Record) -> tuple[Any, Status]:
        """Find the equilibrium among the selves, and return `record` of its Q, and the status.

        A partially naive agent's Q is instead its reply to the equilibrium of the discount that it
        ascribes to later selves. Q has no time axis.
        """

        def solve(
            world: Dynamics, backup: Backup, reward: Table, weights: list[Array], rates: list[Any]
        ) -> Any:
            game = IntrapersonalGame(world, backup, reward, weights[0], rates[0])
            return game.partly_naive(weights[1], rates[1]) if weights[1:] else game.equilibrium()

        discounts = self._discounts(problem.agent)
        pairs = [_weights(problem, lookahead, discount) for lookahead, discount in discounts]
        weights = [pair[0] for pair in pairs]
        rates = [pair[1] for pair in pairs]
        batched: Any = functools.partial(problem.each_member, solve)
        if any(lookahead.undiscounted for lookahead, _ in discounts):
            batched = vanishing_discount(batched)
        q, level, best, status = batched(problem.backup, problem.reward, weights, rates)
        if problem.common is not None:
            tail = 1 if rates[0] is None else geometric_sum(rates[0])
            level += problem.common * (1 + weights[0][:-1].sum(0) + weights[0][-1] * tail)
        return record(SolvedQ(ActionValues(q), None, level, lambda: best)), status

    def _q_given(self, problem: PlanningBatch, q: Table) -> Table:
        """Compute the agent's Q, with its later selves' policy fixed at the one that `q` gives.

        Q is then continuous in the reward, which Newton's method needs. For a partially naive
        agent, or a tail that may be undiscounted, `q` is ignored and the problem is solved as
        usual.
        """
        if self.believed is not None or self.lookahead.undiscounted:
            return super()._q_given(problem, q)
        weights = _weights(problem, self.lookahead, problem.discount)
        game = IntrapersonalGame(problem.world, problem.backup, problem.reward, *weights)
        found, level = game.against(q)
        return each(lambda x: x + level, found)

    @property
    def iterates(self) -> bool:
        """True, since an equilibrium is always found by iterating until it converges."""
        return True

    def memory(self, agent: Agent) -> float:
        return self._table_memory(1) + newton_memory(self.world.allowed.size)

    def work(self) -> float:
        return self.world.allowed.size * self.steps * self.world.n_actions * NEWTON_WORK


def _weights(problem: PlanningBatch, lookahead: Lookahead, discount: Discount) -> Weights:
    """Return the discount's weights d(1) to d(N), and the rate of its geometric tail after them.

    N is `lookahead.steps`, and the rate is None if there is no tail. The batch axis is last.
    """
    weights = problem.discount_at(discount, "weight", jnp.arange(1, lookahead.steps + 1))
    rate = (
        problem.discount_at(discount, "tail_rate", lookahead.steps) if lookahead.has_tail else None
    )
    return weights, rate
