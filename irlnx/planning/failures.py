"""The error for each cause of a failed solve."""

from typing import Any

import jax
import numpy as np

from irlnx.agent import Agent
from irlnx.errors import ConvergenceError, InputError
from irlnx.kernels.status import Cause, Status
from irlnx.planning.arguments import Reward, dtype_of, expected_reward
from irlnx.pytree import is_traced
from irlnx.worlds import MDP, World

_MESSAGES = {
    Cause.DIVERGES: (
        "The value diverges, or may{which}: the discount is not known to have a finite sum, and "
        "some policy never ends. Give the world a horizon, or discount more."
    ),
    Cause.ENDLESS: (
        "The value diverges{which}: with no discounting, the agent goes on gaining or losing for "
        "ever from some state, or for too long to tell in {dtype}. Under backup='soft' each step "
        "gains entropy too. Give the world a horizon, or discount.{wider}"
    ),
    Cause.OVERFLOW: (
        "The value diverges or overflows {dtype}{which}. Scale the reward down, or discount more."
        "{wider}"
    ),
    Cause.NO_FIXED_POINT: (
        "The solve did not converge{which}: its relative residual is {residual:.2g}. Give the "
        "world a horizon, or use discount.truncated(n).{wider}"
    ),
    Cause.TRUNCATED: (
        "The solve did not converge{which}: the last quarter of its look-ahead still moves Q by "
        "{residual:.2g} of its size. Give the world a horizon, or use discount.truncated(n)."
    ),
    Cause.UNSETTLED: (
        "The recursion does not settle{which}: after {steps:,} sweeps its statistic still moves by "
        "{residual:.2g} of its size. The agent may stay on a cycle for ever, as under the mean on "
        "one that pays. Give the world a horizon."
    ),
    Cause.NO_INVERSE: (
        "No reward was found under which the agent has this Q{which}. On cycles there may be none, "
        "or a sophisticated agent may settle on another equilibrium. ambiguity.identified_set "
        "needs no inverse.{wider}"
    ),
    Cause.NOT_A_NUMBER: (
        "The aggregator's score is not a number{which}. Check its update and post for 0 / 0 and "
        "inf - inf."
    ),
}


def raise_if_failed(mdp: World, reward: Reward, agent: Agent, status: Status) -> None:
    """Raise ConvergenceError for the first member of the batch whose solve failed, if any did.

    If the cause is a parameter out of its range or a reward that is not finite, raise InputError
    instead. A traced status raises nothing.
    """
    if is_traced(status.cause) or not (causes := np.asarray(status.cause)).any():
        return
    jax.lax.stop_gradient(agent)._check_ranges()
    for name, channel in (reward if isinstance(reward, dict) else {"reward": reward}).items():
        table = np.asarray(jax.lax.stop_gradient(expected_reward(channel)))
        not_finite = ~np.isfinite(table) & np.asarray(mdp.available)
        if not_finite.any():
            *_, state, action = np.argwhere(not_finite)[0]
            raise InputError(
                f"The {name} of {mdp._name(state, action)} is not finite in {table.dtype}. To rule "
                "an action out, mark it unavailable."
            )
    index = tuple(np.argwhere(causes)[0].tolist())
    cause, residual, steps = (np.asarray(x)[index] for x in status)
    which = f" for batch member {index}" if index else ""
    message = _MESSAGES[Cause(cause)]
    dtype = dtype_of(table)
    wider = "" if dtype == np.float64 else " Or compute in float64."
    text = message.format(which=which, dtype=dtype, residual=residual, steps=steps, wider=wider)
    raise ConvergenceError(text + (_dead_ends(mdp) if cause == Cause.ENDLESS else ""))


def _dead_ends(mdp: Any) -> str:
    """Return a sentence that names the states from which no episode can end, if there are any."""
    if not isinstance(mdp, MDP) or mdp._is_factored or not mdp.terminal.any():
        return ""
    lost = np.flatnonzero(~mdp._structure.reaching(mdp.terminal[None])[0])
    if not lost.size:
        return ""
    named = ", ".join(mdp._states.name(state) for state in lost[:3])
    more = f" and {len(lost) - 3:,} more" if len(lost) > 3 else ""
    return (
        f" No terminal state can be reached from {named}{more}. If those are dead ends, "
        "mdp.with_goal(mdp.terminal) rules out the moves into them."
    )
