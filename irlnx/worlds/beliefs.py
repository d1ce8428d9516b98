"""A world's unknown parameters, and the world in which its agent believes that it acts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from irlnx.errors import InputError, check_choice
from irlnx.parameters import Unknown
from irlnx.pytree import is_traced
from irlnx.worlds import checks

if TYPE_CHECKING:
    from irlnx.worlds.tabular import MDP

BELIEVED = "believed_"
"""What comes before an unknown's name, to name the value that the agent believes it to have."""


def parameters(mdp: "MDP") -> dict[str, Unknown]:
    """Return the world's unknowns by name, each starting at its value in this world.

    Beside `luck` there is `believed_luck`. It follows `luck` until it is given a value of its own.
    """
    declared = {} if mdp._unknown is None else mdp._unknown.rules.unknowns
    values = mdp._values or {}
    found = {name: x._replace(start=values[name]) for name, x in declared.items()}
    believed = found
    if mdp._believed is not None:
        believed = {
            k: x for k, x in parameters(mdp._believed).items() if not k.startswith(BELIEVED)
        }
    return found | {BELIEVED + name: x for name, x in believed.items()}


def separate_world(mdp: "MDP") -> Any:
    """Return the believed world if it was given whole, and not as values of unknowns; or None."""
    is_by_values = any(name.startswith(BELIEVED) for name in mdp._values or ())
    return None if is_by_values else mdp._believed


def with_params(mdp: "MDP", params: Mapping[str, Any]) -> "MDP":
    """Return the world with each of its `parameters` that `params` names set to that value.

    The values may be traced. Other names in `params` are ignored.
    """
    declared = {} if mdp._unknown is None else mdp._unknown.rules.unknowns
    names = [*declared, *(parameters(mdp) if mdp._values or mdp._believed else ())]
    changes = {name: params[name] for name in names if name in params}
    if not changes:
        return mdp
    values = dict(mdp._values or {}) | changes
    if not is_traced(values):
        values = {k: np.array(x, float) if np.ndim(x) else float(x) for k, x in values.items()}
    true = {name: values[name] for name in declared}
    believed = {k.removeprefix(BELIEVED): x for k, x in values.items() if k.startswith(BELIEVED)}

    world = mdp
    if mdp._unknown is not None and not changes.keys().isdisjoint(declared):
        world = _at(mdp, true)
    if (separate := separate_world(mdp)) is not None:
        return world._with(_believed=with_params(separate, believed))
    if believed:
        return world._with(
            _believed=_at(mdp, true | believed)._with(_believed=None), _values=values
        )
    return world


def check_values(unknowns: Mapping[str, Unknown], values: Mapping[str, Any]) -> None:
    """Raise InputError if `values` has one outside the range of the unknown of the same name."""
    for name in unknowns.keys() & values.keys():
        limits = unknowns[name]._range
        if limits and not is_traced(values[name]) and not np.all(limits.holds(values[name])):
            raise InputError(f"{name!r} must lie in {limits}, and is {values[name]}.")


def _at(mdp: "MDP", values: Mapping[str, Any]) -> "MDP":
    """Return the world with the transition probabilities that these values of its unknowns give."""
    world = mdp.with_probabilities(mdp._unknown(values))
    return world._with(_unknown=mdp._unknown, _rules=mdp._rules, _values=dict(values))


def unsettled(mdp: "MDP") -> "MDP":
    """Return the world in which agents plan, with no record of how soon its episodes end."""
    planned = mdp._planned_in
    return planned._with(_structure=planned._structure.reweighted(None))


def with_belief(mdp: "MDP", belief: Any) -> "MDP":
    """Return the world in which agents plan as if it were `belief`. See `MDP.with_belief`."""
    values = {k: x for k, x in (mdp._values or {}).items() if not k.startswith(BELIEVED)}
    plain = mdp._with(_believed=None, _values=values or None)
    if belief is None:
        return plain
    if isinstance(belief, Mapping):
        if mdp._unknown is None:
            raise InputError(
                "This world has no unknowns. Pass the whole world that is believed in."
            )
        declared = mdp._unknown.rules.unknowns
        believed = {}
        for name, value in belief.items():
            check_choice("unknown", name, declared)
            if not is_traced(value):
                value = checks.as_numbers(f"The belief about {name!r}", value)
            checks.check_shape(name, value, np.shape(declared[name].start), "that of its start")
            believed[BELIEVED + name] = value
        check_values(parameters(plain), believed)
        return with_params(plain, believed)
    if not getattr(belief, "_is_tabular", False):
        raise InputError(
            f"A belief is an MDP, or values of the world's unknowns, not {type(belief).__name__}."
        )
    if (belief._states, belief._actions, belief.horizon) != (
        mdp._states,
        mdp._actions,
        mdp.horizon,
    ):
        raise InputError(
            "The believed world must have the true one's states, actions and horizon. From tables, "
            "build both with the same states= and actions=. From functions, leave initial= out of "
            "both, or make the difference between them an unknown."
        )
    differs = belief.available != mdp.available
    if not is_traced(differs) and differs.any():
        raise InputError(
            f"In only one of the two worlds is {mdp._name(*np.argwhere(differs)[0])} available. "
            "They may differ only in where actions lead, so give both the same available= and "
            "terminal=."
        )
    return plain._with(_believed=with_belief(belief, None))
