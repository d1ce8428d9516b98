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
from irlnx.data import Demonstrations
from irlnx.data.demonstrations import Decisions
from irlnx.datasets import Dataset
from irlnx.envs import Task
from irlnx.errors import InputError
from irlnx.estimation.diagnosis import Estimate
from irlnx.estimation.population.search import Found
from irlnx.fitting import (
    Comparison,
    FitBatch,
    FitResult,
    PopulationResult,
    Posterior,
    SampledResult,
)
from irlnx.fitting.hierarchy import Chains
from irlnx.io import trained
from irlnx.io.own_code import check_outputs
from irlnx.learning import Trained
from irlnx.likelihood.population.formulas import Design
from irlnx.likelihood.population.random_effects import Posteriors
from irlnx.likelihood.population.specification import Population
from irlnx.likelihood.specification import Condition, Specification
from irlnx.machines import Product
from irlnx.rewards.features import Coordinates, OfFeatures, Standardised
from irlnx.tables.episodes import EpisodeLabels
from irlnx.tables.labels import Labels
from irlnx.worlds import MDP, EstimatedWorld, SampledWorld, TransitionReward
from irlnx.worlds.dated import DatedWorld
from irlnx.worlds.entries import Entries
from irlnx.worlds.sampled.bases import Approximation, Gaussians, OneHot
from irlnx.worlds.sampled.ridge import Ridge
from irlnx.worlds.sampled.transitions import Transitions

Fields = dict[str, Any]

_CONDITION = ("mdp", "demos", "model", "agent", "suffix")
_ESTIMATE = (
    *("natural", "status", "covariance", "log_likelihood", "n_decisions"),
    *("converged", "steps", "notes", "rank", "clusters", "rivals", "scale"),
    *("penalty", "has_error", "inflation"),
    *("model_covariance", "design_effect", "degrees", "effective_parameters", "correction"),
)
"""The saved names of the fields of a `Condition` and of an `Estimate`, in order."""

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
"""Classes that are saved as their arguments."""


class Own(NamedTuple):
    """A caller's function or Flax module, of which only the name is saved."""

    code: Any


class Codec(NamedTuple):
    """A class, how to take one apart into named fields, and how to build it from them."""

    type: Any
    fields: Callable[[Any], Fields]
    build: Callable[..., Any]


def _by_names(kind: Any, *names: str, **renamed: str) -> Codec:
    """For a class that is built from these attributes, in order.

    Each of `names` is saved without its underscores, and each of `renamed` under its keyword. The
    last ones may be absent from an older file, if the class has defaults for them.
    """
    attributes = {name.lstrip("_"): name for name in names} | renamed
    return Codec(
        kind,
        lambda value: {key: getattr(value, name) for key, name in attributes.items()},
        lambda **fields: kind(*(fields[key] for key in attributes if key in fields)),
    )


def _labels(kind: str, index: pd.Index) -> Labels:
    counted = index.dtype.kind == "i" and index.equals(pd.RangeIndex(len(index)))
    return (
        Labels.numbered(kind, len(index), index.name)
        if counted
        else Labels(kind, index, len(index))
    )


def _mdp_fields(mdp: MDP) -> Fields:
    names = ("states", "actions", "terminal", "available", "initial", "horizon", "delays")
    rows = {"pair": mdp._pair, "target": mdp._target, "probability": mdp._probability}
    source = {"rows": mdp._structure.rows, "reweighted": mdp._structure.is_reweighted}
    source |= {"observed": mdp._structure.observed, "started": mdp._structure.started}
    return {name: getattr(mdp, name) for name in names} | rows | source


def _mdp(states: Any, actions: Any, pair: Any, target: Any, probability: Any, **rest: Any) -> MDP:
    shape, reweighted = (len(states) * len(actions), len(states)), rest.pop("reweighted", False)
    labels = _labels("state", states), _labels("action", actions)
    delays, observed, started = (rest.pop(x, None) for x in ("delays", "observed", "started"))
    # A reweighted world keeps the transitions whose probability is zero.
    chances = 1 / np.bincount(pair)[pair] if reweighted else probability
    matrix = sparse.coo_array((chances, (pair, target)), shape)
    mdp = MDP._build(Entries(matrix, *labels, rows=rest.pop("rows", None)), **rest)
    mdp = mdp if delays is None else DatedWorld._of(mdp, delays)
    mdp._structure.observed, mdp._structure.started = observed, started
    return mdp.with_probabilities(probability) if reweighted else mdp


def _demos_fields(demos: Demonstrations) -> Fields:
    labels = {"states": demos._states.index, "actions": demos._actions.index}
    if demos.n_episodes is None:
        demos = Demonstrations.concatenate([demos]) if demos._cells is None else demos
        return labels | {"cells": demos._cells, "counts": demos._cell_counts}
    seen, owners = demos._episodes()
    whose = {"episodes": owners.names, "subjects": owners.subjects, "owner": owners.owner}
    whose["weights"] = owners.weights
    return (
        labels
        | whose
        | {"truth": demos._truth}
        | {x: getattr(seen, x) for x in ("episode", "time", "state", "action")}
    )


def _demos(states: Any, actions: Any, **rest: Any) -> Demonstrations:
    labels = _labels("state", states), _labels("action", actions)
    if "cells" in rest:
        return Demonstrations._from_cells(*labels, **rest)
    names, subjects, owner = map(rest.pop, ("episodes", "subjects", "owner"))
    owners = EpisodeLabels(names, subjects, owner, rest.pop("weights", None))
    truth = rest.pop("truth", None)
    return Demonstrations._counted(*labels, Decisions(**rest), owners)._simulated_by(truth)


def _feature_fields(model: OfFeatures) -> Fields:
    features = model.features if model._function is None else _code(model._function)
    return {"features": features, "index": model._rows and model._rows.index, "mdp": model._mdp}


def _code(value: Any) -> Any:
    """A function is marked as the caller's own, unless it is one that a file can hold."""
    return (
        Own(value)
        if callable(value) and not isinstance(value, Coordinates | Standardised)
        else value
    )


def _linear_fields(model: rewards.Linear) -> Fields:
    return _feature_fields(model) | {"names": model.names}


def _network_fields(model: rewards.Network) -> Fields:
    module = model._layers or Own(model.trained({"network": model._weights}))
    weights = jax.tree.leaves(model._weights)
    return _feature_fields(model) | {"module": module, "weights": weights, "errors": model._errors}


def _network(
    features: Any, index: Any, mdp: Any, module: Any, weights: list[Any], errors: bool
) -> Any:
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


def _sampled_result(
    inputs: Specification, found: Estimate, arm: int, reward: Any = None
) -> SampledResult:
    result: Any = SampledResult(inputs, found, arm)
    if reward is not None:  # Format 2 has the reward at the first observations, and no outputs.
        saved = jax.tree.leaves(reward)
        now = jax.tree.leaves(result.reward(result.mdp.observations[: len(saved[0])]))
        check_outputs({"reward": now}, {"reward": saved})
    return result


def _linear(kind: Any, features: Any, names: Any, index: Any = None, mdp: Any = None) -> Any:
    model = kind(features if index is None else pd.DataFrame(features, index), names)
    return model._with(_mdp=mdp)


def _specification_fields(spec: Specification) -> Fields:
    names: tuple[str, ...] = ("covariance", "restarts", "seed", "max_steps", "tolerance", "search")
    names += ("batch_size", "held_out")
    return {name: getattr(spec.settings, name) for name in names} | {
        "arms": [dict(zip(_CONDITION, x, strict=True)) for x in spec.conditions],
        "learn": spec.learn,
        "positive": spec.positive,
        "penalty": _code(spec.penalty),
        "dynamics": "estimated" if spec.allows_for_dynamics else "known",
        "start": spec.objective.space.start,
        "names": spec.names,
        "dtype": spec.settings.dtype.name,
    }


def _specification(
    arms: list[Fields], learn: list[str], start: np.ndarray, names: pd.Index, **options: Any
) -> Specification:
    if (
        "penalty" not in options
    ):  # In format 1 a network had no penalty, and its weights had errors.
        options["penalty"] = 0.0
        for arm in (x for x in arms if isinstance(x["model"], rewards.Network)):
            arm["model"] = arm["model"]._with(_errors=True)
    # Before format 3 a table of transitions was taken as known by default, and money had no sign.
    if options.get("dynamics") is None and isinstance(arms[0]["mdp"], MDP):
        options["dynamics"] = "known"
    options.setdefault("positive", ())
    conditions = [Condition(*(arm[x] for x in _CONDITION)) for arm in arms]
    spec = Specification.of(conditions, learn, **options)
    if not spec.names.equals(names):
        raise InputError(
            f"The reward model in own= has the parameters {spec.names[:8].tolist()}, and the one "
            f"that was fitted had {names[:8].tolist()}. Build it as it was."
        )
    return dataclasses.replace(spec, start=spec.layout.unpack(start))


def _estimate(**fields: Any) -> Estimate:
    fields["status"] = np.array(fields["status"], object)
    return Estimate(*(fields[name] for name in _ESTIMATE if name in fields))


def _index(values: Any, names: list[Any]) -> pd.Index:
    if len(names) > 1:
        return pd.MultiIndex.from_tuples(values, names=names)
    return pd.Index(values, name=names[0], tupleize_cols=False)


def _values(labelled: pd.Index | pd.Series) -> Any:
    if isinstance(labelled.dtype, pd.CategoricalDtype):
        return labelled.array
    plain = isinstance(labelled.dtype, np.dtype) and labelled.dtype.kind in "biuf"
    return labelled.to_numpy() if plain else labelled.tolist()


def _frame(index: pd.Index, columns: pd.Index, values: list[Any]) -> pd.DataFrame:
    return (
        pd.DataFrame(dict(enumerate(values)), range(len(index)))
        .set_axis(index)
        .set_axis(columns, axis=1)
    )


CODECS = {
    "MDP": Codec(MDP, _mdp_fields, _mdp),
    "DatedWorld": Codec(DatedWorld, _mdp_fields, _mdp),
    "Demonstrations": Codec(Demonstrations, _demos_fields, _demos),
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
    ),
    "Transitions": _by_names(
        Transitions, "observation", "action", "following", "terminated", "episode", "time"
    ),
    "Approximation": _by_names(Approximation, "basis", "anchors", "projection", "roughness"),
    "Gaussians": _by_names(Gaussians, "origin", "axes", "centres", "mixing", "widths"),
    "OneHot": _by_names(OneHot, "origin", "axes", "centres", "mixing"),
    "Ridge": _by_names(Ridge, "coefficients", "axes", "sizes", "penalties"),
    "SampledResult": _by_names(
        SampledResult, inputs="_spec", found="_estimate", arm="_condition"
    )._replace(build=_sampled_result),
    "Channels": _by_names(rewards.Channels, "channels"),
    "Tabular": _by_names(rewards.Tabular, "per", "_mdp"),
    "Inputs": Codec(Specification, _specification_fields, _specification),
    "Finding": Codec(Estimate, lambda x: dict(zip(_ESTIMATE, x, strict=True)), _estimate),
    "FitResult": _by_names(FitResult, inputs="_spec", found="_estimate", arm="_condition"),
    "FitBatch": _by_names(
        FitBatch, inputs="_spec", names="_names", found="_estimates", demos="_demos"
    ),
    "Design": _by_names(Design, "matrix", "terms", "variables"),
    "Population": _by_names(
        Population, "classes", "by_class", "designs", "varying", "correlated", "positive", "draws"
    ),
    "Posteriors": _by_names(Posteriors, "log_likelihood", "first", "second"),
    "PopulationFinding": _by_names(Found, "estimate", "posteriors", "draws", "error"),
    "PopulationResult": _by_names(PopulationResult, "_population", "_found"),
    "Comparison": _by_names(Comparison, "table", "fits", "criterion", "notes"),
    "Posterior": _by_names(
        Posterior, "table", "draws", "subjects", "divergences", "converged", "notes", "_chains"
    ),
    "Chains": _by_names(Chains, "spec", "mode", "varying", "designs", "bounds", "sites"),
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
