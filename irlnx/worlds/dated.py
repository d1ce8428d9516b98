"""A world of one choice between payments that arrive at different dates."""

from typing import Any, ClassVar, Self

import numpy as np

from irlnx.errors import InputError
from irlnx.pytree import is_traced
from irlnx.worlds.tabular import MDP


class DatedWorld(MDP):
    """An `MDP` of one decision, whose reward arrives after `delays[state, action]`.

    So Q = d(delay) * reward, and a delay need not be a whole number. `read_choices` builds one,
    with a state for each distinct trial.
    """

    _is_dated: ClassVar[bool] = True

    @classmethod
    def _of(cls, mdp: MDP, delays: Any) -> Self:
        """Return `mdp`, whose every action must end the episode, with these delays [S, A]."""
        world = object.__new__(cls)
        vars(world).update(vars(mdp._with(delays=delays)))
        return world

    def with_horizon(self, horizon: int | None) -> Self:
        """Return this world if `horizon` is None. One decision can have no other horizon."""
        if horizon is not None:
            raise InputError("A choice between dated payments is one step. Drop the horizon.")
        return self

    @property
    def _has_random_outcomes(self) -> bool:
        """False, since each choice gives one sure payment. An attitude to risk has no effect."""
        return False

    def _restricted(self, available: np.ndarray) -> "DatedWorld":
        """Return this world with only the actions in the mask `available`, and the same delays."""
        return DatedWorld._of(super()._restricted(available), self.delays)

    def _check_whole_delays(self) -> None:
        """Raise InputError if any payment's delay is not a whole number of steps.

        A `Vector` discount needs that, since it lists a weight for each whole time. Traced delays
        are not checked.
        """
        if is_traced(self.delays):
            return
        fractional = np.argwhere(np.asarray(self.delays) % 1)
        if fractional.size:
            raise InputError(
                f"A Vector has weights at whole times only, and {self._name(*fractional[0])} has a "
                "delay between them. Use a smaller unit of time, or another discount."
            )
