"""How many steps of a discount must be followed, which is settled before anything is traced."""

from typing import Any, NamedTuple

import numpy as np

from irlnx.discounts import Discount
from irlnx.errors import InputError
from irlnx.pytree import is_traced
from irlnx.worlds.base import FiniteWorld
from irlnx.worlds.structure import MAX_LIFETIME

_LONGER = 4
"""How many times as far as the world's lifetime an agent with an attitude to risk looks."""


class Lookahead(NamedTuple):
    """How many terms of a discounted sum are added one by one, and what stands for the rest.

    It is hashable, and a new value recompiles.

    Attributes:
        steps: How many terms are added one by one.
        has_tail: Whether a geometric series stands for the terms after those.
        approximate: Whether those later terms are only approximated, so that the answer is checked.
        endless: Whether some policy never ends, so that the value may diverge.
        undiscounted: Whether the tail's rate may be 1 all the same, as in a world with a goal.
    """

    steps: int
    has_tail: bool = False
    approximate: bool = False
    endless: bool = False
    undiscounted: bool = False

    @classmethod
    def of(
        cls, mdp: FiniteWorld, discount: Discount, dtype: Any, risky: bool = False
    ) -> "Lookahead":
        """Work out how many steps of `discount` to sum in this world, and whether a tail follows.

        `risky` says that the agent has an attitude to risk and faces random outcomes. It may then
        overweight the chance of going on, until to it an episode never ends. Raise InputError if
        the sum may diverge.
        """
        if longest := mdp._most_decisions:
            return cls(min(longest, discount.reach or longest))
        if discount.reach is not None:
            return cls(discount.reach)
        state = mdp._endless_state
        endless = state is not None or (risky and discount.geometric_from is not None)
        unknown = is_traced(discount.summable)
        doubtful = endless and (unknown or not np.all(discount.summable))
        has_goal = is_traced(mdp.terminal) or bool(mdp.terminal.any())
        if doubtful and has_goal and discount.geometric_from is not None:
            return cls(max(discount.geometric_from, 1), True, endless=True, undiscounted=True)
        if doubtful and not unknown:
            hint = "" if has_goal else " If episodes end in some states, list those in terminal=."
            raise InputError(
                f"The value diverges, or may: {discount!r} is not known to have a finite sum, and "
                f"from {mdp._states.name(state)} some policy never ends. Give the world a horizon, "
                f"use discount.truncated(n), or use a discount that falls faster.{hint}"
            )
        if discount.geometric_from is not None:
            return cls(max(discount.geometric_from, 1), has_tail=True, endless=endless)
        if (lifetime := mdp._lifetime(np.dtype(dtype).itemsize)) is not None:
            return cls(_LONGER * lifetime, approximate=True) if risky else cls(lifetime)
        return cls(MAX_LIFETIME, has_tail=True, approximate=True, endless=endless)

    def shortened(self) -> "Lookahead":
        """Return a copy with a quarter fewer steps if the sum is approximate, and otherwise itself.

        Solving with both shows whether the truncated sum has settled.
        """
        return self._replace(steps=self.steps * 3 // 4) if self.approximate else self
