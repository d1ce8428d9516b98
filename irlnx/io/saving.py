"""Saving worlds, data and fits, and loading them. `docs/reference/saving.md` has the format."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from irlnx.archives import read_archive, write_archive
from irlnx.errors import InputError, check_type
from irlnx.io import own_code
from irlnx.io.codecs import CODECS, PARAMETRIC
from irlnx.io.migrations import MIGRATIONS
from irlnx.io.own import Own
from irlnx.io.variable_codecs import WithRules
from irlnx.learning import Gymnasium
from irlnx.likelihood.evidence import Evidence
from irlnx.parameters import Parametric
from irlnx.pytree import is_traced
from irlnx.rewards import Network, RewardModel
from irlnx.rewards.composite import Known, _Composite
from irlnx.rewards.features import OfFeatures
from irlnx.worlds import MDP
from irlnx.worlds.beliefs import separate_world


def save(path: str | os.PathLike[str], value: Any, *, overwrite: bool = False) -> None:
    """Write a world, data, an agent, a reward or its model, a result, or trained agents.

    The value may also be a list or dict of those. The file is written whole or not at all, and
    holds no code.

    Args:
        path: The file.
        value: What to save.
        overwrite: Replace a file that is there already.

    >>> import irlnx, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/gym.irlnx", irlnx.envs.gym().mdp)
    ...     load(f"{folder}/gym.irlnx").actions.tolist()
    ['buy', 'exercise', 'enjoy', 'home']
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"save takes the path first, and then the value, not {type(path).__name__}."
        )
    writer = _Writer()
    try:
        root = writer.encode(value)
    except RecursionError:
        raise InputError(
            "The value contains itself, or is nested hundreds deep. Save its parts in a flat dict."
        ) from None
    record = {"root": root, "objects": writer.objects, "outputs": writer.outputs()}
    write_archive(path, "value", record, writer.arrays, overwrite)


def load(path: str | os.PathLike[str], *, own: Iterable[Any] = ()) -> Any:
    """Return the value that `save` wrote to a file.

    Args:
        path: The file.
        own: A file holds no code, so pass any discount, aggregator, risk, reward model,
            evidence, Flax module or function of your own that it mentions, in the order of their
            mention. Their parameters are restored. Code that gives other values than the saved code
            is refused. A world or a model from `from_function` stands for its functions.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     irlnx.save(f"{folder}/fit.irlnx", result)
    ...     again = load(f"{folder}/fit.irlnx")
    >>> again.params == result.params
    True
    """
    check_type("path", path, str | os.PathLike, "a file's path")
    own = list(own) if isinstance(own, Iterable) and not callable(own) else [own]
    own = [part for given in own for part in _with_parts(given)]
    _, record, arrays = read_archive(path, "value")
    try:
        return _Reader(record, arrays, own).decode(record["root"])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error.__cause__
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Copy or save it again.") from None


def _with_parts(given: Any) -> list[Any]:
    """Return the pieces of user's code that one item of `load`'s `own=` can supply.

    They are the item itself, and any reward models, functions and Flax modules inside it. A
    built-in reward model gives only those, since its name may also be a module's, as `Linear` is.
    """
    has_codec = any(type(given) is codec.type for codec in CODECS.values())
    parts = [] if has_codec and isinstance(given, RewardModel) else [given]
    if isinstance(given, _Composite):
        parts += [part for _, x in given._parts() for part in _with_parts(x)]
    if isinstance(given, MDP) and given._rules is not None:
        parts = [given._rules.step, given._rules.available, given._rules.terminal]
        parts += _with_parts(separate_world(given))
    if (functions := getattr(given, "_functions", None)) is not None:
        parts += [functions.features, functions.final]
    if isinstance(given, Known):
        parts.append(given.function)
    if isinstance(given, OfFeatures) and given._function is not None:
        parts.append(given._function)
    if isinstance(given, Gymnasium) and callable(given._source):
        parts.append(given._source)
    if isinstance(given, Network):
        parts.append(given.trained({"network": given._weights}))
    return [part for part in parts if part is not None]


def _name_of(own: Any) -> str:
    """Return the name under which a user's code is saved: its `__name__`, or else its class's."""
    return getattr(own, "__name__", type(own).__name__)


def _with_own_code(objects: list[dict[str, Any]]) -> set[int]:
    """Return the positions in `objects` of the saved objects that are or contain a user's code.

    `objects` is a file's list of JSON records, in which each refers only to earlier ones.
    """
    found: set[int] = set()

    def mentions(node: Any) -> bool:
        """Tell whether this JSON refers to any object that is already in `found`."""
        match node:
            case {"object": number}:
                return number in found
            case dict():
                return any(map(mentions, node.values()))
            case list():
                return any(map(mentions, node))
        return False

    for number, record in enumerate(objects):
        if record["type"] == "own" or (found and mentions(record)):
            found.add(number)
    return found


class _Writer:
    """An encoder of values as JSON, which collects the objects and arrays that the JSON refers to.

    Attributes:
        objects: A JSON record for each distinct object, after the records of its parts.
        arrays: The numeric arrays, by the name that the JSON uses for each.
    """

    def __init__(self) -> None:
        self.objects: list[dict[str, Any]] = []
        self.arrays: dict[str, np.ndarray] = {}
        self._seen: dict[int, tuple[Any, dict[str, int]]] = {}

    def encode(self, value: Any) -> Any:
        """Return the JSON for `value`, and add any objects and arrays in it to this writer.

        Plain values and lists stand for themselves. Anything else is a tagged dict, such as
        `{"array": "0"}` or `{"object": 3}`. An object that is met twice is recorded once.
        """
        if isinstance(value, np.datetime64 | np.timedelta64):
            value = pd.Series([value])[0]
        if value is pd.NA or value is pd.NaT:
            value = None
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not np.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray | jax.Array) and not is_traced(value):
            if value.dtype.kind in "biuf":
                name = str(len(self.arrays))
                self.arrays[name] = np.asarray(value)
                return {"array": name}
            value = list(value) if value.dtype.kind in "mM" else value.tolist()
        if isinstance(value, list) or type(value) is tuple:
            items = [self.encode(item) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            return {"dict": [[self.encode(k), self.encode(v)] for k, v in value.items()]}
        key = id(value.code if isinstance(value, Own) else value)
        if key not in self._seen:
            kind, fields = _taken_apart(value)
            self.objects.append({"type": kind} | {k: self.encode(v) for k, v in fields.items()})
            # The value is kept, or another could take its id.
            self._seen[key] = value, {"object": len(self.objects) - 1}
        return self._seen[key][1]

    def outputs(self) -> Any:
        """Return JSON with sample outputs of each encoded object that contains a user's code.

        They are keyed by the object's position. Loading checks the code that it is given by them.
        """
        values = {reference["object"]: value for value, reference in self._seen.values()}
        numbers = sorted(_with_own_code(self.objects))
        return self.encode({number: own_code.outputs_of(values[number]) for number in numbers})


def _taken_apart(value: Any) -> tuple[str, Mapping[str, Any]]:
    """Return the name of the type under which an object is saved, and its fields by name.

    A user's code has the type "own", with only its name and parameters. Raise InputError if the
    object cannot be saved.
    """
    if isinstance(value, MDP) and value._unknown is not None:
        value = WithRules(value)
    if isinstance(value, Own):
        return "own", {"name": _name_of(value.code), "params": None}
    for kind, built_in in PARAMETRIC.items():
        if type(value) is built_in:
            fields = dataclasses.fields(value)
            return kind, {x.name: getattr(value, x.name) for x in fields if x.init}
    for kind, codec in CODECS.items():
        if isinstance(value, codec.type) and (
            codec.type.__module__.startswith(("pandas", "datetime")) or type(value) is codec.type
        ):
            return kind, codec.fields(value)
    if isinstance(value, Parametric | RewardModel | Evidence):
        return "own", {"name": type(value).__name__, "params": getattr(value, "params", {})}
    raise InputError(
        f"Cannot save a {type(value).__name__}. Save worlds, data, agents, rewards, results and "
        "tables, or lists and dicts of them."
    )


class _Reader:
    """A decoder of a saved file's JSON, which builds all the file's objects when it is created.

    Args:
        record: The file's JSON, with its list of `objects`.
        arrays: The file's arrays, by name.
        own: The user's functions, modules and objects, which stand in for code that was not saved.
    """

    def __init__(
        self, record: Mapping[str, Any], arrays: Mapping[str, np.ndarray], own: list[Any]
    ) -> None:
        """Build each object in `record`, in order, and check any user's code in it."""
        self._arrays, self._own = arrays, own
        self._objects: list[Any] = []
        outputs = self.decode(record.get("outputs"))
        with_own_code = _with_own_code(record["objects"])
        for number, saved in enumerate(record["objects"]):
            fields = {k: self.decode(v) for k, v in saved.items() if k != "type"}
            if number in with_own_code:
                built = self._checked(saved["type"], fields, outputs and outputs[number])
            else:
                built = self._built(saved["type"], fields)
            self._objects.append(built)

    def decode(self, node: Any) -> Any:
        """Return the value that a piece of saved JSON stands for, with its arrays and objects."""
        match node:
            case list():
                return [self.decode(item) for item in node]
            case {"float": text}:
                return float(text)
            case {"array": name}:
                return self._arrays[name]
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"dict": pairs}:
                return dict(self.decode(pairs))
            case {"object": number}:
                return self._objects[number]
        return node

    def _checked(self, kind: str, fields: dict[str, Any], outputs: own_code.Outputs | None) -> Any:
        """Build an object that contains a user's code, from its saved type `kind` and `fields`.

        Raise InputError if the code fails, or does not reproduce the `outputs` that were saved with
        it. An older file has none, and a fit's log-likelihood is then checked instead.
        """
        try:
            built = self._built(kind, fields)
            if outputs is None:  # Formats 1 and 2 have none.
                own_code.check_likelihood(built)
            else:
                own_code.check_outputs(own_code.outputs_of(built), outputs)
        except InputError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"The code in own= fails on what was saved ({error!r}). {own_code.REMEDY}"
            ) from error
        return built

    def _built(self, kind: str, fields: dict[str, Any]) -> Any:
        """Build an object from its saved type `kind` and its decoded `fields`.

        For the type "own", return the user's code of the saved name, with its parameters restored.
        Raise InputError if no such code was passed to `load`.
        """
        if kind in MIGRATIONS:
            return MIGRATIONS[kind](**fields)
        if kind != "own":
            return (PARAMETRIC.get(kind) or CODECS[kind].build)(**fields)
        name, params = fields["name"], fields["params"]
        matches = [x for x in self._own if _name_of(x) == name]
        if not matches or (
            params is not None and getattr(matches[0], "params", {}).keys() != params.keys()
        ):
            what = f"{name} of your own"
            if params is None:
                what = f"function, environment or Network of your own, {name}"
            raise InputError(
                f"It was saved with a {what}, whose code a file cannot hold. Pass that "
                "again under that name, as in irlnx.load(path, own=[...]). A world or a model that "
                "was built from functions brings them along, as in own=[mdp, model]."
            )
        if len(matches) > 1:
            self._own = [x for x in self._own if x is not matches[0]]
        return matches[0]._with_params(params) if params else matches[0]
