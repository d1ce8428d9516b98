"""Building a world again from its functions, with other times, states or nodes of actions."""

import dataclasses
from collections.abc import Callable
from typing import Any

from irlnx.errors import InputError
from irlnx.worlds.tabular import MDP
from irlnx.worlds.variables import building


def with_times(mdp: MDP, **changes: Any) -> MDP:
    """Return the world with time as a variable, and with another `horizon` or `final`."""
    if mdp._rules is None:
        raise InputError(
            "That change would build this world again, and it no longer has the functions or the "
            "tables that it came from. Build it with the horizon= and final= that you want."
        )
    world = building.with_all_times(dataclasses.replace(mdp._rules, **changes))
    return _believing_as(mdp, world, lambda believed: with_times(believed, **changes))


def including(mdp: MDP, states: Any) -> MDP:
    """Return the world with these `states`, which are its own and some between its grid's points.

    The last such world is kept with `mdp`, since a fit asks for it several times.
    """
    if mdp._rules is None:
        raise InputError(
            "Decisions between grid points need the functions that this world was built from, and "
            "a changed or loaded copy has lost them. Build it with MDP.from_function."
        )
    if "_wider" not in vars(mdp) or vars(mdp)["_wider"]._states != states:
        world = building.in_states(mdp._rules, states)._with(horizon=mdp.horizon)
        vars(mdp)["_wider"] = _believing_as(mdp, world, lambda x: including(x, states))
    return vars(mdp)["_wider"]


def finer(mdp: MDP) -> MDP:
    """Return the world with the same states, and more nodes in its box of continuous actions."""
    if mdp._rules is None:
        raise InputError(
            "More nodes need the functions that this world was built from, and a changed or loaded "
            "copy has lost them."
        )
    rules = dataclasses.replace(mdp._rules, actions=mdp._rules.actions.finer())
    world = building.in_states(rules, mdp._states)._with(horizon=mdp.horizon)  # type: ignore[arg-type]
    return _believing_as(mdp, world, finer)


def _believing_as(mdp: MDP, world: MDP, change: Callable[[MDP], MDP]) -> MDP:
    """Give a `world` that `change` made of `mdp` the same values of unknowns and belief."""
    world = world._with_params(mdp._values or {})
    if mdp._believed is None or world._believed is not None:
        return world
    return world.with_belief(change(mdp._believed))
