"""What the solvers that run another solver have in common."""

from typing import Any, Self

from irlnx.agent import Agent
from irlnx.parameters import Range
from irlnx.planning.arguments import Reward
from irlnx.pytree import AnyArray


class Delegating:
    """A mixin for a `Solver` that only picks from the Q of another, its field `whole`.

    Its methods are those of `Solver`, and pass each question on to that solver.
    """

    whole: Any
    _with: Any

    def smooth(self, agent: Agent) -> bool:
        return self.whole.smooth(agent)

    def smoothed(self, temperature: AnyArray) -> Self:
        return self._with(whole=self.whole.smoothed(temperature))

    def for_small_job(self) -> Self:
        """Return this solver with the one that it runs in its fastest-compiling form."""
        return self._with(whole=self.whole.for_small_job())

    def reward_used(self, reward: Reward) -> Reward:
        return self.whole.reward_used(reward)

    def ranges(self, agent: Agent, margin: float) -> dict[str, Range]:
        return self.whole.ranges(agent, margin)

    @property
    def exact_at_zero(self) -> bool:
        return self.whole.exact_at_zero

    @property
    def iterates(self) -> bool:
        return self.whole.iterates

    @property
    def steps(self) -> int:
        return self.whole.steps
