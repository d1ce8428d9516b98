"""Backward induction from the terminal states of an acyclic world."""

from typing import Any

from irlnx.kernels.actions import Table
from irlnx.kernels.discounted import induction
from irlnx.kernels.softmax import ActionValues
from irlnx.kernels.status import Status
from irlnx.planning.solvers.discounted import PlanningBatch, Record, SolvedQ
from irlnx.planning.solvers.offsets import OffsetSolver
from irlnx.pytree import static


class AcyclicInduction(OffsetSolver):
    """The solver for a naive or sophisticated agent in an acyclic world with no horizon.

    The longest path has `depth` decisions.
    """

    depth: int = static()

    @property
    def _depth(self) -> int:
        return self.depth

    def _solve(self, problem: PlanningBatch, record: Record) -> tuple[Any, Status]:
        """Compute Q by backward induction from the terminal states, and return `record` of it.

        Q has no time axis. The status that is returned with it is always success.
        """
        if planner := self._planner(problem):
            recorded = problem.compiled_q(planner, lambda q, _: record(SolvedQ(q)), timed=False)
        else:
            q = self._induct(problem, problem.reward, invert=False)
            recorded = record(SolvedQ(ActionValues(q)))
        return recorded, Status.success(problem.dtype)

    def invert(self, problem: PlanningBatch, q: Table) -> tuple[Table, Status]:
        """Return the reward under which the agent's Q is `q`, and a status that is always success.

        The reward is found exactly, by backward induction from the terminal states.
        """
        return self._induct(problem, q, invert=True), Status.success(problem.dtype)

    def _induct(self, problem: PlanningBatch, given: Table, invert: bool) -> Table:
        """Run backward induction from the terminal states, and return Q for the reward `given`.

        With `invert`, `given` is Q, and the reward that gives it is returned.
        """
        stance = self.offsets.stance(problem, problem.discount)
        return induction.acyclic(problem.world, stance, given, self.depth, invert)

    def work(self) -> float:
        sweeps = self.depth if self.world.expectation.layers is None else 1
        return self.world.allowed.size * sweeps * (1 + self.offsets.count)
