"""How worlds of variables, and features that are functions of those, are taken apart for saving.

Such a world is saved as arrays if that is all that it will be used for. Its functions are needed
only if it has unknowns, or if a fit's decisions lie between the points of its grid. Then the file
names them, and loading builds the world again from the code in `own=`.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from irlnx.io.label_codecs import loaded_labels, saved_labels
from irlnx.io.own import Own
from irlnx.kernels.operators.factored import Chains
from irlnx.parameters import Unknown
from irlnx.rewards import RewardModel
from irlnx.rewards.composite import _Composite
from irlnx.rewards.of_variables import FeatureFunctions
from irlnx.tables.variable_labels import VariableLabels
from irlnx.tables.variables import TIME
from irlnx.worlds import MDP, beliefs
from irlnx.worlds.variables import building
from irlnx.worlds.variables.factored import FactoredWorld
from irlnx.worlds.variables.rules import Rules

_FUNCTIONS = ("step", "available", "terminal")


class WithRules(NamedTuple):
    """A marker around a world that is to be saved with the names of its functions."""

    mdp: MDP


def _own(function: Any) -> Own | None:
    """Mark a user's function so that only its name is saved. None stays None."""
    return None if function is None else Own(function)


def ruled_fields(marked: WithRules) -> dict[str, Any]:
    """Return the fields from which a world is built again, with the user's functions."""
    mdp = marked.mdp
    rules = mdp._rules
    believed = beliefs.separate_world(mdp)
    if believed is not None and believed._rules is not None:
        believed = WithRules(believed)
    return {name: _own(getattr(rules, name)) for name in _FUNCTIONS} | {
        "states": mdp._states,
        "actions": saved_labels(rules.actions),
        "initial": None if rules.initial is None else dict(rules.initial),
        "periods": rules.horizon,
        "unknowns": {name: x._asdict() for name, x in rules.unknowns.items()},
        "values": mdp._values,
        "horizon": mdp.horizon,
        "believed": believed,
    }


def ruled(states: VariableLabels, actions: Any, unknowns: Any, **fields: Any) -> MDP:
    """Build a world again from what `ruled_fields` gave."""
    rules = Rules(
        variables=[x for name, x in states.encoding.variables.items() if name != TIME],
        actions=loaded_labels("action", actions),
        initial=fields["initial"],
        horizon=fields["periods"],
        unknowns={name: Unknown(**x) for name, x in unknowns.items()},
        final=states.has_final,
        **{name: fields[name] for name in _FUNCTIONS},
    )
    world = building.in_states(rules, states)._with(horizon=fields["horizon"])
    world = world._with_params(fields["values"] or {})
    return world if fields["believed"] is None else world.with_belief(fields["believed"])


def factored_fields(mdp: FactoredWorld) -> dict[str, Any]:
    """Return the fields under which a world with independent variables is saved."""
    held, _ = mdp._factors
    names = ("available", "initial", "horizon")
    return {name: getattr(mdp, name) for name in names} | {
        "states": mdp._states,
        "actions": saved_labels(mdp._actions),
        "held": (held.data, held.indices, held.indptr),
        "believed": mdp._believed,
    }


def factored(states: VariableLabels, actions: Any, held: Any, available: Any, **rest: Any) -> MDP:
    """Rebuild a world with independent variables from what `factored_fields` gave."""
    matrix = sparse.csr_array(held, (available.size, len(states)))
    matrix.check_format()
    chains = Chains(tuple(x.transitions for x in states.encoding.independent), len(states.keys))
    labels = loaded_labels("action", actions)
    world = FactoredWorld._of(matrix, chains, available, rest["initial"], states, labels)
    return world._with(horizon=rest["horizon"]).with_belief(rest["believed"])


def with_functions(model: Any) -> RewardModel:
    """Return a reward model whose functions of variables, if it has any, are marked to be saved."""
    if isinstance(model, _Composite):
        return model._map_parts(with_functions)
    if getattr(model, "_functions", None) is None:
        return model
    return model._with(_functions=dataclasses.replace(model._functions, are_saved=True))


def function_fields(functions: FeatureFunctions | None) -> dict[str, Any]:
    """Return the field for a model's functions if they are to be saved, or else no field."""
    if functions is None or not functions.are_saved:
        return {}
    return {"functions": (Own(functions.features), _own(functions.final))}


def expectations(mdp: MDP) -> np.ndarray:
    """Return a fingerprint of a world: a fixed wave's expected next value at up to 4,096 pairs."""
    found = mdp._structure._expect(np.sin(np.arange(mdp.n_states) ** 2.0)).ravel()
    return found[:: -(-len(found) // 4096)]
