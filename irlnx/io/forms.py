"""The fields under which each kind of object is saved. Changing one changes the file format."""

import dataclasses
import datetime
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx import aggregators, discounts, rewards
from irlnx.aggregators.base import _Combination, _Constant
from irlnx.datasets import Dataset
from irlnx.envs import Task
from irlnx.errors import InputError
from irlnx.fitting import Comparison, FitBatch, FitResult, Posterior
from irlnx.fitting.inputs import Arm, Inputs
from irlnx.fitting.report import Finding
from irlnx.model import MDP, Agent, Demonstrations, EstimatedWorld, TransitionReward
from irlnx.model.demonstrations import Decisions
from irlnx.model.episodes import Roster
from irlnx.model.labels import Labels

Fields = dict[str, Any]

PARAMETRIC: dict[str, Any] = {
    name: getattr(module, name)
    for module in (discounts, aggregators)
    for name in module.__all__
    if name not in ("Discount", "Aggregator", "parameter")
} | {
    "Agent": Agent,
    "Truncated": discounts._Truncated,
    "Combination": _Combination,
    "Constant": _Constant,
}
"""Classes that are saved as their arguments."""


class Form(NamedTuple):
    """A class, how to take one apart into named fields, and how to build it from them."""

    type: Any
    fields: Callable[[Any], Fields]
    build: Callable[..., Any]


def _by_names(kind: Any, *names: str) -> Form:
    """For a class that is built from these attributes, whose underscores are left out."""
    return Form(
        kind,
        lambda value: {name.lstrip("_"): getattr(value, name) for name in names},
        lambda **fields: kind(*(fields[name.lstrip("_")] for name in names)),
    )


def _labels(kind: str, index: pd.Index) -> Labels:
    counted = index.dtype.kind == "i" and index.equals(pd.RangeIndex(len(index)))
    return Labels(kind, None if counted else index, len(index))


def _mdp_fields(mdp: MDP) -> Fields:
    names = ("states", "actions", "terminal", "available", "initial", "horizon")
    rows = {"pair": mdp._pair, "target": mdp._target, "probability": mdp._probability}
    return {name: getattr(mdp, name) for name in names} | rows


def _mdp(states: Any, actions: Any, pair: Any, target: Any, probability: Any, **rest: Any) -> MDP:
    shape = (len(states) * len(actions), len(states))
    entries = sparse.coo_array((probability, (pair, target)), shape)
    return MDP._build(entries, _labels("state", states), _labels("action", actions), **rest)


def _demos_fields(demos: Demonstrations) -> Fields:
    labels = {"states": demos._states.index, "actions": demos._actions.index}
    if demos.n_episodes is None:
        return labels | {"cells": demos._cells, "counts": demos._cell_counts}
    seen, roster = demos._episodes()
    whose = {"episodes": roster.names, "subjects": roster.subjects, "owner": roster.owner}
    return labels | whose | {x: getattr(seen, x) for x in ("episode", "time", "state", "action")}


def _demos(states: Any, actions: Any, **rest: Any) -> Demonstrations:
    labels = _labels("state", states), _labels("action", actions)
    if "cells" in rest:
        return Demonstrations._from_cells(*labels, **rest)
    roster = Roster(*map(rest.pop, ("episodes", "subjects", "owner")))
    return Demonstrations._counted(*labels, Decisions(**rest), roster)


def _inputs_fields(inputs: Inputs) -> Fields:
    names = ("learn", "covariance", "restarts", "seed")
    return {name: getattr(inputs, name) for name in names} | {
        "arms": [arm._asdict() for arm in inputs.arms],
        "start": inputs.problem.space.start,
        "names": inputs.names,
        "dtype": inputs.dtype.name,
        "max_steps": inputs.settings.max_steps,
        "tolerance": inputs.settings.tolerance,
    }


def _inputs(arms: list[Fields], start: np.ndarray, names: pd.Index, **options: Any) -> Inputs:
    inputs = Inputs.of([Arm(**arm) for arm in arms], **options)
    if not inputs.names.equals(names):
        raise InputError(
            "The reward model in own= has other parameters than the one that was fitted."
        )
    return dataclasses.replace(inputs, start=inputs.problem.space.unpack(start))


def _finding(status: list[str], **rest: Any) -> Finding:
    return Finding(status=np.array(status, object), **rest)


def _index(values: Any, names: list[Any]) -> pd.Index:
    if len(names) > 1:
        return pd.MultiIndex.from_tuples(values, names=names)
    return pd.Index(values, name=names[0], tupleize_cols=False)


def _values(labelled: pd.Index | pd.Series) -> Any:
    plain = isinstance(labelled.dtype, np.dtype) and labelled.dtype.kind in "biuf"
    return labelled.to_numpy() if plain else labelled.tolist()


def _frame(index: pd.Index, columns: pd.Index, values: list[Any]) -> pd.DataFrame:
    return (
        pd.DataFrame(dict(enumerate(values)), range(len(index)))
        .set_axis(index)
        .set_axis(columns, axis=1)
    )


FORMS = {
    "MDP": Form(MDP, _mdp_fields, _mdp),
    "Demonstrations": Form(Demonstrations, _demos_fields, _demos),
    "EstimatedWorld": _by_names(EstimatedWorld, "mdp", "demos", "unseen"),
    "TransitionReward": _by_names(TransitionReward, "values", "expected", "_full"),
    "Linear": _by_names(rewards.Linear, "features", "names"),
    "Tabular": _by_names(rewards.Tabular, "per", "_mdp"),
    "Inputs": Form(Inputs, _inputs_fields, _inputs),
    "Finding": Form(Finding, Finding._asdict, _finding),
    "FitResult": _by_names(FitResult, "_inputs", "_found", "_arm"),
    "FitBatch": _by_names(FitBatch, "_inputs", "_names", "_found", "_demos"),
    "Comparison": _by_names(Comparison, "table", "fits", "criterion", "notes"),
    "Posterior": _by_names(
        Posterior, "table", "draws", "subjects", "divergences", "converged", "notes"
    ),
    "Index": Form(pd.Index, lambda x: {"values": _values(x), "names": list(x.names)}, _index),
    "DataFrame": Form(
        pd.DataFrame,
        lambda x: {
            "index": x.index,
            "columns": x.columns,
            "values": [_values(c) for _, c in x.items()],
        },
        _frame,
    ),
    "Series": Form(
        pd.Series,
        lambda x: {"values": _values(x), "index": x.index, "name": x.name},
        lambda values, index, name: pd.Series(values, index, name=name),
    ),
    "Task": _by_names(Task, "mdp", "features", "weights", "reward"),
    "Dataset": _by_names(Dataset, "mdp", "demos", "features", "names", "table"),
    "Timedelta": Form(
        datetime.timedelta, lambda x: {"nanoseconds": pd.Timedelta(x).value}, pd.Timedelta
    ),
    "Timestamp": Form(
        datetime.datetime, lambda x: {"iso": x.isoformat()}, lambda iso: pd.Timestamp(iso)
    ),
    "Date": Form(
        datetime.date,
        lambda x: {"iso": x.isoformat()},
        lambda iso: datetime.date.fromisoformat(iso),
    ),
}
