"""How far ahead a solve must look: the three kinds of time, settled before anything is traced."""

from typing import Any, NamedTuple

import jax
import numpy as np

from irlnx.discounts import Discount, Hyperbolic
from irlnx.errors import InputError, check_count
from irlnx.kernels.exponentials import reciprocal
from irlnx.model import MDP, Agent
from irlnx.model.structure import MAX_LIFETIME
from irlnx.pytree import is_traced

_CHECKED = 10**7
"""Times at which a discount is checked for underflow."""


class Timing(NamedTuple):
    """What a kernel needs to know of time. It is hashable, and a new value recompiles.

    Attributes:
        kind: `"horizon"`, `"acyclic"` or `"cyclic"`.
        depth: The most decisions in an episode, if there is a most.
        look: How many steps of the discount are followed one by one.
        tail: What stands for the steps after those: nothing (`"none"`), a geometric series that is
            the discount's own (`"exact"`), or one that only approximates it (`"fitted"`).
        rows: The length of Q's time axis, if it has one.
        endless: Whether some policy never ends, so that the discount must be summable.
        believed: The same facts for the discount that a partially naive agent expects.
    """

    kind: str
    depth: int | None
    look: int
    tail: str = "none"
    rows: int | None = None
    endless: bool = False
    believed: Any = None

    @property
    def fitted(self) -> bool:
        """Whether any tail is only approximate, so that the answer needs checking."""
        return self.tail == "fitted" or (self.believed is not None and self.believed.fitted)

    def shortened(self) -> "Timing":
        """The same, with a quarter fewer steps before each fitted tail."""
        look = self.look * 3 // 4 if self.tail == "fitted" else self.look
        return self._replace(look=look, believed=self.believed and self.believed.shortened())


def discount_timing(mdp: MDP, discount: Discount, dtype: Any) -> Timing:
    """How to sum the discount from time 0 in this world."""
    if mdp.horizon is not None:
        return Timing("horizon", mdp.horizon, min(mdp.horizon, discount.reach or mdp.horizon))
    if mdp.depth is not None:
        return Timing("acyclic", mdp.depth, min(mdp.depth, discount.reach or mdp.depth))
    if discount.reach is not None:
        return Timing("cyclic", None, discount.reach)
    state = mdp._structure.endless_state
    if state is not None and not is_traced(discount.summable) and not np.all(discount.summable):
        raise InputError(
            f"The value diverges, or may: {discount!r} is not known to have a finite sum, and from "
            f"{mdp._states.name(state)} some policy never ends. Give the world a horizon, use "
            "discount.truncated(n), or use a discount that falls faster."
        )
    if discount.geometric_from is not None:
        return Timing(
            "cyclic", None, max(discount.geometric_from, 1), "exact", endless=state is not None
        )
    if (lifetime := mdp._structure.lifetime(np.dtype(dtype).itemsize)) is not None:
        return Timing("cyclic", None, lifetime)
    return Timing("cyclic", None, MAX_LIFETIME, "fitted", endless=state is not None)


def offsets(discount: Any, timing: Timing, stance: str, itemsize: int) -> int:
    """How many numbers each state carries for the selves before it."""
    if discount.geometric_from is not None:
        return max(discount.geometric_from, 1)
    return modes(discount, timing, stance, itemsize) or max(timing.look - 1, 1)


def modes(discount: Discount, timing: Timing, stance: str, itemsize: int) -> int | None:
    """How many exponentials stand in for the discount, if that at least halves the work."""
    if type(discount) is not Hyperbolic or stance != "sophisticated" or timing.look < 32:
        return None
    count = len(reciprocal(timing.look, itemsize)[0])
    return count if 2 * count < timing.look else None


def episode_timing(mdp: MDP) -> Timing:
    """How to follow whole episodes, as an aggregator must."""
    if mdp.horizon is not None:
        return Timing("horizon", mdp.horizon, mdp.horizon, rows=mdp.horizon)
    return Timing("cyclic" if mdp.depth is None else "acyclic", mdp.depth, mdp.depth or 0)


def agent_timing(mdp: MDP, agent: Agent, dtype: Any, steps: int | None) -> Timing:
    """How to solve for this agent. `steps` matters only to a resolute one in a cyclic world."""
    discount: Any = agent.discount
    timing = discount_timing(mdp, discount, dtype)
    if agent.belief is not None:
        timing = timing._replace(believed=discount_timing(mdp, agent._believed, dtype))
    if agent.stance != "resolute":
        return timing._replace(rows=mdp.horizon)
    if timing.depth is None and steps is None:
        raise InputError(
            "A resolute agent's Q changes with time, and this world has cycles and no horizon. "
            "Pass steps= to say how many times you want."
        )
    rows = timing.depth or check_count("steps", steps)
    if discount.may_revive and not discount._has_log and not is_traced(discount):
        with jax.ensure_compile_time_eval():
            weights = np.asarray(discount(np.arange(min(rows, _CHECKED) + 1)))
        for *_, time in np.argwhere((weights > 0) & (weights <= np.finfo(dtype).tiny ** 0.4)):
            raise InputError(
                f"{discount!r} all but underflows at t = {time}, and a resolute agent divides by "
                "it. Define log_weight for it, in place of weight."
            )
    return timing._replace(rows=rows)
