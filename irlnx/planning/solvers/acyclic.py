"""Backward induction from the terminal states of an acyclic world."""

from typing import Any

from irlnx.agent import Agent
from irlnx.kernels.actions import Table
from irlnx.kernels.discounted import induction
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Status
from irlnx.planning.solvers.discounted import DiscountSolver, Found, Problem, Record
from irlnx.planning.solvers.offsets import Offsets
from irlnx.pytree import static


class AcyclicInduction(DiscountSolver):
    """A naive or sophisticated agent in a world whose longest path has `depth` decisions."""

    offsets: Offsets = static()
    depth: int = static()

    def _solve(self, problem: Problem, record: Record) -> tuple[Any, Status]:
        q = self._induct(problem, problem.reward, invert=False)
        return record(Found(ActionValues(q))), Status.success(problem.dtype)

    def invert(self, problem: Problem, q: Table) -> tuple[Table, Status]:
        return self._induct(problem, q, invert=True), Status.success(problem.dtype)

    def _induct(self, problem: Problem, given: Table, invert: bool) -> Table:
        """Return Q from the reward `given`; or with `invert`, the reward from the Q `given`."""
        stance = self.offsets.stance(problem, problem.discount)
        return induction.acyclic(problem.world, stance, given, self.depth, invert)

    def memory(self, agent: Agent) -> float:
        return self._table_memory(1 + self.offsets.count)

    def work(self) -> float:
        sweeps = self.depth if self.world.expectation.layers is None else 1
        return self.world.allowed.size * sweeps * (1 + self.offsets.count)
