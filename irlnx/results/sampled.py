"""A fit in a sampled world, which acts at any observation and says how far it can be trusted."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from irlnx import prediction
from irlnx.data import Demonstrations
from irlnx.errors import ConvergenceError
from irlnx.estimation import approximation
from irlnx.estimation.diagnosis import Estimate
from irlnx.likelihood.specification import Specification
from irlnx.planning.acting import Plan
from irlnx.planning.likelihood import check_data
from irlnx.results.fit import FitResult
from irlnx.results.notes import notes_on
from irlnx.worlds import SampledWorld

_FOLD = (
    "The fit may have stopped where the regression's recursion has several solutions, and not at "
    "the optimum. Drop any start=, lower basis_size, or use discount.truncated(n)."
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SampledResult(FitResult):
    """What `fit` returns for a `SampledWorld`.

    `irlnx.policy(other_world, result.reward, result.agent)` plans again under other dynamics.
    """

    @functools.cached_property
    def reward(self) -> Callable[[Any], Any]:
        """The fitted reward, as a function from observations [n, D] to [n, A]."""
        world: Any = self.mdp
        model, params, precision = self.model, self.params, self._spec.settings.precision

        def reward(obs: Any) -> Any:
            with precision():
                return jax.tree.map(np.asarray, model.bind(world._at(obs))(params))

        return reward

    def policy(self, obs: Any, time: Any = 0) -> Float[np.ndarray, "n A"]:
        """The chance of each action.

        Args:
            obs: Observations [n, D], or one.
            time: The step of the episode, or one for each observation. It matters under a horizon,
                and to a resolute agent.
        """
        return self._plan.policy(obs, time)

    def q_values(self, obs: Any, time: Any = 0) -> Float[np.ndarray, "n A"]:
        """The fitted agent's Q.

        Args:
            obs: As for `policy`.
            time: As for `policy`.
        """
        return self._plan.q_values(obs, time)

    @functools.cached_property
    def diagnostics(self) -> pd.DataFrame:
        """For each action, how well the regression stands in for the dynamics.

        The columns are `transitions`, how many were logged; `taken`, how often the fitted agent
        takes it where the demonstrations were; `unsupported`, the share of those times at which
        fewer than two transitions inform it; `error`, the root mean square error in beta * E[V(x')]
        on held-out episodes; and `bias`, the part of that which is not the world's randomness.
        """
        return approximation.diagnostics(self._plan, self.demos)

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """What a reader should know before trusting the numbers, and what would help."""
        own = notes_on(self._estimate, self._spec)
        if np.isnan(self.log_likelihood):
            return tuple(own)
        try:
            return (*own, *approximation.notes(self._plan, self.diagnostics))
        except ConvergenceError as error:
            return (*own, f"{error} {_FOLD}")

    @functools.cached_property
    def _plan(self) -> Plan:
        world: Any = self.mdp
        return Plan(world, self.reward, self.agent, world.demos._steps)

    def _by_decision(self, demos: Demonstrations) -> pd.DataFrame:
        check_data(self.mdp, demos)
        seen = demos._episodes()[0]
        q, policy = self._plan.read(self._plan.world.observations[seen.state], seen.time)
        return prediction.with_decisions(demos, {"probability": policy, "q": q})

    def _shown(self) -> tuple[dict[str, str], pd.DataFrame, tuple[str, ...]]:
        facts, *rest = super()._shown()
        return {"World": repr(self.mdp)} | facts, *rest  # type: ignore[return-value]


def result_of(spec: Specification, found: Estimate, condition: int = 0) -> FitResult:
    """The result of the kind that suits this condition's world."""
    sampled = isinstance(spec.conditions[condition].mdp, SampledWorld)
    return (SampledResult if sampled else FitResult)(spec, found, condition)
