"""The fields under which each kind of object is saved. Changing one changes the file format."""

import dataclasses
import datetime
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from irlnx import aggregators, discounts, rewards, risk
from irlnx.agent import Agent
from irlnx.aggregators.base import _Combination, _Constant, _OfChannel
from irlnx.data import Demonstrations, Preferences
from irlnx.data.demonstrations import Decisions
from irlnx.datasets import Dataset
from irlnx.envs import Task
from irlnx.errors import InputError
from irlnx.estimation.diagnosis import Estimate
from irlnx.estimation.population.search import Found
from irlnx.estimation.sampling import Chains
from irlnx.fitting import Comparison
from irlnx.io import trained, variable_codecs
from irlnx.io.label_codecs import loaded_labels, saved_labels
from irlnx.io.own import Own
from irlnx.kernels.boxes import ActionBox
from irlnx.learning import Trained
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.population.formulas import Design
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.population.random_effects import Posteriors
from irlnx.likelihood.specification import Specification, Support
from irlnx.machines import Product
from irlnx.results.batch import FitBatch
from irlnx.results.pooled import PooledMaximum
from irlnx.results.population import PopulationMaximum
from irlnx.results.posterior import Sample
from irlnx.results.result import FitResult
from irlnx.rewards.composite import Known, Total
from irlnx.rewards.features import Coordinates, OfFeatures, Standardised, WithActions
from irlnx.rewards.of_variables import FeatureFunctions, LinearByAction
from irlnx.tables.continuous import NodeLabels, TakenAction
from irlnx.tables.episodes import EpisodeLabels
from irlnx.tables.variable_labels import VariableLabels
from irlnx.tables.variables import Encoding, Variable
from irlnx.worlds import MDP, EstimatedWorld, SampledWorld, TransitionReward
from irlnx.worlds.dated import DatedWorld
from irlnx.worlds.entries import Entries
from irlnx.worlds.sampled.bases import Approximation, Gaussians, OneHot, Quadratics
from irlnx.worlds.sampled.polynomials import Polynomials
from irlnx.worlds.sampled.ridge import Ridge
from irlnx.worlds.sampled.transitions import Transitions
from irlnx.worlds.variables.factored import FactoredWorld

Fields = dict[str, Any]
"""An object's saved fields, by name."""


_CONDITION = ("mdp", "demos", "model", "agent", "suffix")
"""The names under which the fields of a `Condition` are saved, in order."""

_ESTIMATE = (
    *("natural", "status", "covariance", "log_likelihood", "n_decisions"),
    *("converged", "steps", "notes", "rank", "clusters", "rivals", "scale"),
    *("penalty", "has_error", "inflation"),
    *("model_covariance", "design_effect", "degrees", "effective_parameters", "correction"),
)
"""The names under which the fields of an `Estimate` are saved, in order."""


PARAMETRIC: dict[str, Any] = {
    name: getattr(module, name)
    for module in (discounts, aggregators, risk)
    for name in module.__all__
    if name not in ("Discount", "Aggregator", "Risk", "parameter")
} | {
    "Agent": Agent,
    "Truncated": discounts._Truncated,
    "Combination": _Combination,
    "Constant": _Constant,
    "OfChannel": _OfChannel,
}
"""The built-in classes that are saved as their constructors' arguments, by their saved names."""


class Codec(NamedTuple):
    """How the objects of one class are saved and loaded.

    Attributes:
        type: The class.
        fields: A function from an object to the dict of fields to save.
        build: A function that takes those fields as keywords, and returns the object.
    """

    type: Any
    fields: Callable[[Any], Fields]
    build: Callable[..., Any]


def _by_names(kind: Any, *names: str, **renamed: str) -> Codec:
    """Return a `Codec` that saves some attributes of a class `kind`, and rebuilds it from them.

    The constructor must take those attributes in order. Each one in `names` is saved under its name
    without leading underscores. `renamed` maps further saved names to attributes. The last fields
    may be absent from an older file, if the class has defaults for them.
    """
    attributes = {name.lstrip("_"): name for name in names} | renamed
    return Codec(
        kind,
        lambda value: {key: getattr(value, name) for key, name in attributes.items()},
        lambda **fields: kind(*(fields[key] for key in attributes if key in fields)),
    )


def _mdp_fields(mdp: MDP) -> Fields:
    """Return the fields under which an `MDP` or a `DatedWorld` is saved."""
    names = ("terminal", "available", "initial", "horizon", "delays")
    rows = {"pair": mdp._pair, "target": mdp._target, "probability": mdp._probability}
    source = {"rows": mdp._structure.rows, "reweighted": mdp._structure.is_reweighted}
    source |= {"observed": mdp._structure.observed, "started": mdp._structure.started}
    more = {"states": saved_labels(mdp._states), "actions": saved_labels(mdp._actions)}
    more["believed"] = mdp._believed
    return {name: getattr(mdp, name) for name in names} | rows | source | more


def _mdp(states: Any, actions: Any, pair: Any, target: Any, probability: Any, **rest: Any) -> MDP:
    """Rebuild an `MDP` from its saved fields, or a `DatedWorld` if they include `delays`.

    `states` and `actions` are the labels. For each transition, `pair` has `state * A + action`,
    `target` the next state, and `probability` its probability. `rest` has the other saved fields.
    """
    shape = (len(states) * len(actions), len(states))
    reweighted = rest.pop("reweighted", False)
    believed = rest.pop("believed", None)
    labels = loaded_labels("state", states), loaded_labels("action", actions)
    delays, observed, started = (rest.pop(x, None) for x in ("delays", "observed", "started"))
    # A reweighted world keeps the transitions whose probability is zero.
    chances = 1 / np.bincount(pair)[pair] if reweighted else probability
    matrix = sparse.coo_array((chances, (pair, target)), shape)
    mdp = MDP._build(Entries(matrix, *labels, rows=rest.pop("rows", None)), **rest)
    mdp = mdp if delays is None else DatedWorld._of(mdp, delays)
    mdp._structure.observed, mdp._structure.started = observed, started
    mdp = mdp.with_probabilities(probability) if reweighted else mdp
    return mdp if believed is None else mdp.with_belief(believed)


def _demos_fields(demos: Demonstrations) -> Fields:
    """Return the fields under which demonstrations are saved: their decisions, or else counts."""
    labels = {"states": saved_labels(demos._states), "actions": saved_labels(demos._actions)}
    if demos.n_episodes is None:
        demos = Demonstrations.concatenate([demos]) if demos._cells is None else demos
        return labels | {"cells": demos._cells, "counts": demos._cell_counts}
    seen, owners = demos._episodes()
    names = ("episode", "time", "state", "action", "goal", "following", "goal_variable", "values")
    decisions = {x: getattr(seen, x) for x in names}
    return labels | _owner_fields(owners) | {"truth": demos._truth} | decisions


def _demos(states: Any, actions: Any, **rest: Any) -> Demonstrations:
    """Rebuild demonstrations from the labels of `states` and `actions`, and the other saved fields.

    `rest` has either each decision with its episode's labels, or only `cells` and their `counts`.
    """
    labels = loaded_labels("state", states), loaded_labels("action", actions)
    if "cells" in rest:
        return Demonstrations._from_cells(*labels, **rest)
    owners = _owners(rest)
    truth = rest.pop("truth", None)
    return Demonstrations._counted(*labels, Decisions(**rest), owners)._simulated_by(truth)


def _preference_fields(prefs: Preferences) -> Fields:
    """Return the fields under which preferences are saved."""
    fields = {"segments": prefs.segments, "shown": prefs._shown, "answers": prefs._answers}
    return fields | _owner_fields(prefs._labels()) | {"truth": prefs._truth}


def _preferences(segments: Any, shown: Any, answers: Any, truth: Any, **rest: Any) -> Preferences:
    """Rebuild preferences from their saved fields. `rest` has the comparisons' labels."""
    return Preferences(segments, shown, answers, _owners(rest))._simulated_by(truth)


def _owner_fields(owners: EpisodeLabels) -> Fields:
    """Return the fields under which the labels, subjects and weights of episodes are saved."""
    whose = {"episodes": owners.names, "subjects": owners.subjects, "owner": owners.owner}
    return whose | {"weights": owners.weights}


def _owners(fields: Fields) -> EpisodeLabels:
    """Take the fields that `_owner_fields` gave out of `fields`, and rebuild the labels."""
    names, subjects, owner = map(fields.pop, ("episodes", "subjects", "owner"))
    return EpisodeLabels(names, subjects, owner, fields.pop("weights", None))


def _feature_fields(model: OfFeatures) -> Fields:
    """Return the fields under which a reward model's features are saved.

    They are the array or function, the labels of its rows, and the world if it is by transition.
    """
    features = model.features if model._function is None else _code(model._function)
    return {"features": features, "index": model._rows and model._rows.index, "mdp": model._mdp}


def _code(value: Any) -> Any:
    """Wrap a user's function in `Own`, so that only its name is saved. Return other values as is.

    The built-in feature functions are not wrapped, since a file can hold them whole.
    """
    is_built_in = isinstance(value, Coordinates | Standardised | WithActions)
    return Own(value) if callable(value) and not is_built_in else value


def _linear_fields(model: rewards.Linear) -> Fields:
    """Return the fields under which a `Linear` or `Power` reward model is saved."""
    functions = variable_codecs.function_fields(model._functions)
    return _feature_fields(model) | {"names": model.names} | functions


def _by_action_fields(model: LinearByAction) -> Fields:
    """Return the fields under which a linear model that is stored by action is saved."""
    fields = {x: getattr(model, x) for x in ("columns", "places", "names", "n_actions")}
    return fields | variable_codecs.function_fields(model._functions)


def _by_action(functions: Any = None, **fields: Any) -> LinearByAction:
    """Rebuild a linear model that is stored by action. `functions` are any that were saved."""
    return LinearByAction(**fields, _functions=functions and FeatureFunctions(*functions))


def _network_fields(model: rewards.Network) -> Fields:
    """Return the fields under which a `Network` reward model is saved, with its initial weights.

    A built-in perceptron is saved as its layers' widths, and a user's module only by name.
    """
    module = model._layers or Own(model.trained({"network": model._weights}))
    weights = jax.tree.leaves(model._weights)
    return _feature_fields(model) | {"module": module, "weights": weights, "errors": model._errors}


def _network(
    features: Any, index: Any, mdp: Any, module: Any, weights: list[Any], errors: bool
) -> Any:
    """Rebuild a `Network` reward model from its saved fields.

    Args:
        features: The array of features, a function that gives them, or None.
        index: The labels of the features' rows, or None.
        mdp: The world, if the features are by transition, or else None.
        module: The user's Flax module, or the layers' widths of a built-in perceptron.
        weights: The saved weights. InputError is raised unless the module's have their shapes.
        errors: Whether the weights get standard errors.
    """
    features = features if index is None else pd.DataFrame(features, index)
    if isinstance(module, tuple):
        model = rewards.Network._perceptron(module, features)
    else:
        model = rewards.Network(module, features, errors=errors)
    own, structure = jax.tree.flatten(model._weights)
    if list(map(np.shape, own)) != list(map(np.shape, weights)):
        raise InputError(
            f"The module in own= has weights of shapes {list(map(np.shape, own))}, and the one "
            f"that was saved had {list(map(np.shape, weights))}. Build it as it was."
        )
    return model._with(_weights=jax.tree.unflatten(structure, weights), _mdp=mdp)


def _linear(
    kind: Any, features: Any, names: Any, index: Any = None, mdp: Any = None, functions: Any = None
) -> Any:
    """Rebuild a reward model of the class `kind`, `Linear` or `Power`, from its saved fields.

    `index` has any labels of the features' rows, and `mdp` is the world if they are by transition.
    `functions` are those of `Linear.from_function`, if they were saved.
    """
    model = kind(features if index is None else pd.DataFrame(features, index), names)
    return model._with(_mdp=mdp, _functions=functions and FeatureFunctions(*functions))


def _condition_fields(condition: Condition) -> Fields:
    """Return the fields of a condition, with its functions if its decisions are off a grid."""
    world = condition.world
    can_refine = world._box is not None and getattr(world, "_rules", None) is not None
    if can_refine or condition.decided_in is not world:
        world = variable_codecs.WithRules(condition.world)
        condition = condition._replace(
            world=world, model=variable_codecs.with_functions(condition.model)
        )
    return dict(zip(_CONDITION, condition, strict=True))


def _specification_fields(spec: Specification) -> Fields:
    """Return the fields under which a fit's data, models and options are saved."""
    names: tuple[str, ...] = ("covariance", "restarts", "seed", "max_steps", "tolerance", "search")
    names += ("batch_size", "held_out")
    return {name: getattr(spec.settings, name) for name in names} | {
        "arms": list(map(_condition_fields, spec.conditions)),
        "learn": spec.learn,
        "positive": spec.positive,
        "penalty": _code(spec.penalty),
        "dynamics": "estimated" if spec.allows_for_dynamics else "known",
        "start": spec.space.start,
        "fixed": dict(spec.fixed),
        "supports": {name: tuple(x) for name, x in spec.supports.items()},
        "names": spec.names,
        "dtype": spec.settings.dtype.name,
    }


def _specification(
    arms: list[Fields], learn: list[str], start: np.ndarray, names: pd.Index, **options: Any
) -> Specification:
    """Rebuild a fit's `Specification` from its saved fields.

    Args:
        arms: The fields of each condition: its world, data, reward model, agent and suffix.
        learn: The names of the agent's parameters that were fitted.
        start: The vector of starting values.
        names: The saved names of all parameters. InputError is raised if the rebuilt model's
            differ.
        options: The fit's other options.
    """
    supports = {name: Support(*x) for name, x in options.pop("supports").items()}
    conditions = [Condition(*(arm[x] for x in _CONDITION)) for arm in arms]
    spec = Specification.of(conditions, learn, **options)
    if not spec.names.equals(names):
        raise InputError(
            f"The reward model in own= has the parameters {spec.names[:8].tolist()}, and the one "
            f"that was fitted had {names[:8].tolist()}. Build it as it was."
        )
    return dataclasses.replace(spec, start=spec.layout.unpack(start), supports=supports)


def _estimate(**fields: Any) -> Estimate:
    """Rebuild a fit's `Estimate` from its saved fields, with defaults for any that a file lacks."""
    fields["status"] = np.array(fields["status"], object)
    return Estimate(*(fields[name] for name in _ESTIMATE if name in fields))


def _index(values: Any, names: list[Any]) -> pd.Index:
    """Rebuild a pandas Index from its values and its levels' names, or a MultiIndex if several."""
    if len(names) > 1:
        return pd.MultiIndex.from_tuples(values, names=names)
    return pd.Index(values, name=names[0], tupleize_cols=False)


def _values(labelled: pd.Index | pd.Series) -> Any:
    """Return the values of an Index or Series in a form that can be saved.

    That is a Categorical for categories, an array for plain numbers or bools, and otherwise a list.
    """
    if isinstance(labelled.dtype, pd.CategoricalDtype):
        return labelled.array
    plain = isinstance(labelled.dtype, np.dtype) and labelled.dtype.kind in "biuf"
    return labelled.to_numpy() if plain else labelled.tolist()


def _frame(index: pd.Index, columns: pd.Index, values: list[Any]) -> pd.DataFrame:
    """Rebuild a DataFrame from its index, its columns' labels, and each column's values."""
    frame = pd.DataFrame(dict(enumerate(values)), range(len(index)))
    return frame.set_axis(index).set_axis(columns, axis=1)


CODECS = {
    "MDP": Codec(MDP, _mdp_fields, _mdp),
    "DatedWorld": Codec(DatedWorld, _mdp_fields, _mdp),
    "FactoredWorld": Codec(
        FactoredWorld, variable_codecs.factored_fields, variable_codecs.factored
    ),
    "RuledWorld": Codec(
        variable_codecs.WithRules, variable_codecs.ruled_fields, variable_codecs.ruled
    ),
    "Variable": _by_names(Variable, "name", "values", "is_continuous", "transitions"),
    "Encoding": Codec(Encoding, lambda x: {"variables": list(x.variables.values())}, Encoding),
    "VariableLabels": _by_names(
        VariableLabels, "encoding", "keys", "has_end", "has_final", "between"
    ),
    "LinearByAction": Codec(LinearByAction, _by_action_fields, _by_action),
    "Demonstrations": Codec(Demonstrations, _demos_fields, _demos),
    "Preferences": Codec(Preferences, _preference_fields, _preferences),
    "EstimatedWorld": _by_names(EstimatedWorld, "mdp", "demos", "unseen"),
    "TransitionReward": _by_names(TransitionReward, "values", "expected", "_full"),
    "Linear": Codec(rewards.Linear, _linear_fields, functools.partial(_linear, rewards.Linear)),
    "Power": Codec(rewards.Power, _linear_fields, functools.partial(_linear, rewards.Power)),
    "Network": Codec(rewards.Network, _network_fields, _network),
    "Coordinates": _by_names(Coordinates, "columns", "n_actions"),
    "Standardised": _by_names(Standardised, "columns", "mean", "scales"),
    "SampledWorld": _by_names(
        SampledWorld,
        "demos",
        "observations",
        "coordinates",
        "horizon",
        "_log",
        "_approximation",
        "_ridge",
        "_points",
        "_at_horizon",
    ),
    "Transitions": _by_names(
        Transitions, "observation", "action", "following", "terminated", "episode", "time"
    ),
    "Approximation": _by_names(Approximation, "basis", "anchors", "projection", "roughness"),
    "Gaussians": _by_names(Gaussians, "origin", "axes", "centres", "mixing", "widths"),
    "Quadratics": _by_names(Quadratics, "origin", "axes", "centres", "mixing", "widths", "degrees"),
    "OneHot": _by_names(OneHot, "origin", "axes", "centres", "mixing"),
    "Ridge": _by_names(Ridge, "coefficients", "axes", "sizes", "penalties", "polynomials"),
    "Polynomials": _by_names(Polynomials, "box", "degree"),
    "ActionBox": _by_names(ActionBox, "low", "high", "points", "clipped", "may_refine"),
    "NodeLabels": _by_names(NodeLabels, "box", "entries", "has_end"),
    "TakenAction": _by_names(TakenAction, "box", "entries"),
    "WithActions": _by_names(WithActions, "columns"),
    "Known": Codec(Known, lambda x: {"reward": x.reward, "function": _code(x.function)}, Known),
    "Total": _by_names(Total, "terms", "pair"),
    "Channels": _by_names(rewards.Channels, "channels"),
    "Tabular": _by_names(rewards.Tabular, "per", "_mdp"),
    "Specification": Codec(Specification, _specification_fields, _specification),
    "Finding": Codec(Estimate, lambda x: dict(zip(_ESTIMATE, x, strict=True)), _estimate),
    "Result": _by_names(FitResult, "_finding", "_set", "_class"),
    "PooledMaximum": _by_names(PooledMaximum, "study", "estimate"),
    "PopulationMaximum": _by_names(PopulationMaximum, "study", "found"),
    "FitBatch": _by_names(
        FitBatch, inputs="_spec", names="_names", found="_estimates", demos="_demos"
    ),
    "Design": _by_names(Design, "matrix", "terms", "variables"),
    "Variation": _by_names(
        Population,
        "classes",
        "by_class",
        "designs",
        "varying",
        "correlated",
        "draws",
        "fixed",
        "switching",
    ),
    "Posteriors": _by_names(Posteriors, "log_likelihood", "first", "second"),
    "PopulationFinding": _by_names(Found, "estimate", "posteriors", "draws", "error"),
    "Comparison": _by_names(Comparison, "table", "fits", "criterion", "notes"),
    "Sample": _by_names(
        Sample, "table", "values", "subjects", "divergences", "converged", "notes", "chains"
    ),
    "Draws": _by_names(Chains, "study", "params", "offsets"),
    "Trained": Codec(Trained, functools.partial(trained.fields, own=Own), trained.build),
    "Index": Codec(pd.Index, lambda x: {"values": _values(x), "names": list(x.names)}, _index),
    "DataFrame": Codec(
        pd.DataFrame,
        lambda x: {
            "index": x.index,
            "columns": x.columns,
            "values": [_values(c) for _, c in x.items()],
        },
        _frame,
    ),
    "Series": Codec(
        pd.Series,
        lambda x: {"values": _values(x), "index": x.index, "name": x.name},
        lambda values, index, name: pd.Series(values, index, name=name),
    ),
    "Categorical": Codec(
        pd.Categorical,
        lambda x: {"codes": x.codes, "categories": x.categories, "ordered": x.ordered},
        pd.Categorical.from_codes,
    ),
    "Interval": _by_names(pd.Interval, "left", "right", "closed"),
    "Product": _by_names(Product, "mdp", "states", "reward", "_world", "_state", "_edge", "_start"),
    "Task": _by_names(Task, "mdp", "features", "weights", "reward", "_by_transition"),
    "Dataset": _by_names(Dataset, "mdp", "demos", "features", "names", "table", "unanswered"),
    "Timedelta": Codec(
        datetime.timedelta, lambda x: {"nanoseconds": pd.Timedelta(x).value}, pd.Timedelta
    ),
    "Timestamp": Codec(
        datetime.datetime, lambda x: {"iso": x.isoformat()}, lambda iso: pd.Timestamp(iso)
    ),
    "Date": Codec(
        datetime.date,
        lambda x: {"iso": x.isoformat()},
        lambda iso: datetime.date.fromisoformat(iso),
    ),
}
"""The codec of every other class that can be saved, by the name of its type in a file."""
