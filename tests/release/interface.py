"""The public interface as plain data, so that two versions can be compared."""

import dataclasses
import inspect
import json
import types
import typing

import pandas as pd
import pydantic
import typer

import irlnx
from irlnx.cli import app
from irlnx.experiments import schema, train_schema

SPECIAL = {"__call__", "__len__", "__iter__", "__getitem__", "__array__", "_repr_html_"}
RECORDED_AS = {
    ("search", "True"): "None",
    ("skip_missing", "False"): "None",
    ("start", "None"): "{}",
    ("covariates", "None"): "{}",
    ("date", "'date'"): "None",
    ("cost", "0.0005"): "None",
    ("lookback", "2"): "None",
    ("horizon", "64"): "None",
    ("means", "[0.0015, 0.0006, 0.0003, 0.0]"): "None",
    ("deviations", "[0.03, 0.008, 0.004, 0.02]"): "None",
    ("correlation", "0.1"): "None",
}
"""Config keys with the library's default, which releases recorded as None or {} to mean that."""


def arguments(function):
    """[name, kind, default] of each public argument, with None for no default."""
    return [
        [x.name, x.kind.name, None if x.default is x.empty else _shown(x.default)]
        for x in inspect.signature(function).parameters.values()
        if not x.name.startswith("_")
    ]


def _shown(default):
    return "a function" if inspect.isfunction(default) else repr(default)


def _members(cls):
    names = {x.name for x in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for base in cls.__mro__:
        if base.__module__.startswith("irlnx"):
            names |= vars(base).keys()
    return sorted(name for name in names if not name.startswith("_") or name in SPECIAL)


def names(module=irlnx, path="irlnx"):
    """The arguments of each public function, class and method, and None for any other name."""
    found = {}
    for name in module.__all__:
        value, full = getattr(module, name), f"{path}.{name}"
        if isinstance(value, types.ModuleType):
            found |= names(value, full)
        elif inspect.isclass(value):
            found[full] = None if issubclass(value, Exception) else _constructor(value)
            for member in _members(value):
                method = getattr(value, member, None)
                found[f"{full}.{member}"] = arguments(method) if callable(method) else None
        else:
            found[full] = arguments(value) if callable(value) else None
    return found


def _constructor(cls):
    return None if cls is irlnx.ambiguity.NullSpace else arguments(cls)


def config_keys():
    """Each dotted key of each kind of config, with its default and the words that it may be."""
    kinds = schema.Config, schema.SweepConfig, schema.PathsConfig
    kinds += train_schema.TrainConfig, train_schema.PortfolioTable
    return {key: facts for kind in kinds for key, facts in _keys(kind, kind.__name__)}


def _keys(section, path):
    for name, field in section.model_fields.items():
        parts = list(_parts(field.annotation))
        default = field.get_default(call_default_factory=True)
        plain = not field.is_required() and not isinstance(default, pydantic.BaseModel)
        words = sorted(x for x in parts if isinstance(x, str))
        shown = RECORDED_AS.get((name, repr(default)), repr(default))
        facts = {"required": field.is_required(), "default": shown if plain else None}
        yield f"{path}.{name}", facts | {"words": words}
        for part in parts:
            if inspect.isclass(part) and issubclass(part, pydantic.BaseModel):
                yield from _keys(part, f"{path}.{name}")


def _parts(annotation):
    if not typing.get_args(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def config_names():
    """What a config may give as the `name` of a world, discount, optimiser or learner."""
    from irlnx.experiments import catalogue, training

    tables = catalogue.WORLDS, catalogue.DISCOUNTS, catalogue.optimizers(), training.LEARNERS
    return sorted(name for table in tables for name in table)


def flags():
    """The command's arguments and options."""
    root = typer.main.get_command(app)
    commands = {"irlnx": root} | root.commands
    return sorted(f"{name} {x}" for name, c in commands.items() for p in c.params for x in p.opts)


def outputs(folder):
    """Each file of a run: a table's columns, and the keys of `result.json`."""
    found = {}
    for path in sorted(folder.glob("*.*")):
        found[path.name] = []
        if path.suffix == ".csv":
            found[path.name] = pd.read_csv(path).columns.tolist()
        elif path.suffix == ".json":
            record = json.loads(path.read_text())
            found[path.name] = [*record, *(f"fits.{x}" for x in record.get("fits", [{}])[0])]
    return found


def columns(results):
    """The columns of the tables that results give."""
    fit = results["fit"]
    tables = {
        "table": fit.table,
        "intervals": fit.intervals(),
        "discount_band": fit.discount_band(2),
        "predict": fit.predict(),
        "what_if": fit.what_if(),
        "transitions": fit.mdp.transitions,
        "to_frame": fit.demos.to_frame(),
        "batch": results["batch"].table,
        "comparison": results["comparison"].table,
    }
    return {name: table.columns.tolist() for name, table in tables.items()}
