"""Deriving a config's keys, types and defaults from the library's own signatures.

A config only ever picks a name from a fixed list and passes it TOML values. The one piece of code
that it can run is the Python file beside it that `world.functions` names.
"""

import collections.abc
import functools
import inspect
import operator
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import pydantic

from irlnx.errors import InputError, check_choice, choices
from irlnx.parameters import Parameter

_SCALARS = (bool, int, float, str, types.NoneType)
_ARRAYS = (list, tuple, collections.abc.Iterable, collections.abc.Sequence)


class Section(pydantic.BaseModel):
    """One table of a config, in which an unknown key is an error."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)
    keyword_names: ClassVar[tuple[str, ...]] = ()

    def keywords(self) -> dict[str, Any]:
        """Return the values in this table that are to be passed to a library function, by keyword.

        The decorator `keywords_of` lists those keywords. One that the config leaves out is not
        returned, so the library's own default holds.
        """
        given = self.model_fields_set
        return {name: getattr(self, name) for name in self.keyword_names if name in given}

    def resolved(self) -> dict[str, Any]:
        """Return the table as JSON data, with its defaults filled in and without its None's."""
        return self.model_dump(mode="json", exclude_none=True)

    if typing.TYPE_CHECKING:  # mypy cannot see the fields that `keywords_of` adds.

        def __getattr__(self, name: str) -> Any: ...


class OpenSection(Section):
    """A table that picks a function or a class. Keys that are not fields are its arguments."""

    model_config = pydantic.ConfigDict(extra="allow")

    @property
    def arguments(self) -> dict[str, Any]:
        """A new dict of the table's undeclared keys, the arguments for the function it picks."""
        return dict(self.model_extra or {})


class Call(OpenSection):
    """A function or a class, picked by `name`, with its arguments."""

    name: str


AnySection = TypeVar("AnySection", bound=Section)


def keywords_of(
    function: Callable[..., Any], *, without: Iterable[str] = ()
) -> Callable[[type[AnySection]], type[AnySection]]:
    """Return a class decorator that gives a `Section` a key for each parameter of `function`.

    Each key has the parameter's default, and the type that `toml_type` makes of its annotation.
    A field that the section declares itself is kept as declared. `Section.keywords` returns the
    values of both kinds.

    Args:
        function: A function, method or class of the library.
        without: The parameters that get no key, because the runner passes them itself.
    """
    parameters = parameters_of(function)
    names = [name for name in parameters if name not in {"self", "progress", *without}]

    def decorate(section: type[AnySection]) -> type[AnySection]:
        """Return a subclass of `section` with a pydantic field for each keyword that it lacks."""
        fields: Any = {
            name: (parameters[name].annotation, _default(parameters[name]))
            for name in names
            if name not in section.model_fields
        }
        derived = pydantic.create_model(section.__name__, __base__=section, **fields)
        derived.keyword_names = (*section.keyword_names, *names)
        return derived

    return decorate


def _default(parameter: inspect.Parameter) -> Any:
    """Return the default for the pydantic field that stands for a function's `parameter`.

    A required parameter gives `...`, a tuple gives a list, and a scalar is kept. Any other default
    gives None, since TOML could not express it.
    """
    if parameter.default is parameter.empty:
        return ...
    if isinstance(parameter.default, tuple):
        return list(parameter.default)
    return parameter.default if isinstance(parameter.default, _SCALARS) else None


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters of `function` by name, with annotations converted to TOML's types.

    Parameters that start with an underscore are left out, as are `*args` and `**kwargs`. An
    annotation that TOML cannot express becomes `Any`.
    """
    scope = vars(inspect.getmodule(function))
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name.startswith("_") or is_variadic:
            continue
        # One at a time, since an annotation may name a module that only type checkers import.
        alone = types.SimpleNamespace(__annotations__={name: parameter.annotation})
        try:
            annotation = typing.get_type_hints(alone, scope)[name]
        except NameError:
            annotation = Any
        found[name] = parameter.replace(annotation=toml_type(annotation) or Any)
    return found


def toml_type(annotation: Any) -> Any:
    """Return the type of the TOML values that fit a Python annotation, or None if none does.

    A path or a DataFrame becomes a `Path`, an iterable a list, a mapping a dict with text for
    keys, and an agent's parameter a float. A union keeps the members that TOML can express.

    >>> toml_type(Iterable[str] | Callable[..., str] | None)
    list[str] | None
    """
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any or annotation in _SCALARS or origin is Literal:
        return annotation
    if annotation in typing.get_args(Parameter):
        return float
    if os.PathLike in (annotation, origin) or annotation is Path:
        return Path
    if origin in _ARRAYS:
        return types.GenericAlias(list, toml_type(arguments[0]) or Any)
    if origin in (dict, collections.abc.Mapping):
        return types.GenericAlias(dict, (str, toml_type(arguments[1]) or Any))
    if origin not in (typing.Union, types.UnionType):
        return None
    members = [member for member in map(toml_type, arguments) if member is not None]
    if Path in members:
        members = [member for member in members if member is not str]
    return functools.reduce(operator.or_, members) if members else None


def subclasses_in(module: types.ModuleType, base: type) -> dict[str, Any]:
    """Return the subclasses of `base` in `module.__all__`, by the names that configs use.

    A class's name is put in snake case: `QuasiHyperbolic` is `"quasi_hyperbolic"`, `QLearning` is
    `"q_learning"` and `CVaR` is `"cvar"`.
    """
    members = {name: getattr(module, name) for name in module.__all__}
    return {
        re.sub(r"(?<=.)(?=[A-Z][a-z]{2})", "_", name).lower(): member
        for name, member in members.items()
        if inspect.isclass(member) and issubclass(member, base) and member is not base
    }


def call(
    key: str,
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    *leading: Any,
    siblings: Iterable[str] = (),
) -> Any:
    """Return `function(*leading, **arguments)`, after checking `arguments` against its signature.

    An argument that is unknown, missing or of the wrong type raises an InputError naming its key.

    Args:
        key: The dotted key of the table that holds `arguments`, such as `"agent.discount"`.
        function: What to call.
        arguments: The values from the config, by parameter.
        *leading: Values for the first parameters, which the config cannot set.
        siblings: The table's other keys, which are suggested too for one that is misspelt.
    """
    parameters = dict(list(parameters_of(function).items())[len(leading) :])
    checked = {}
    for name, value in arguments.items():
        if name not in parameters:
            hint = choices(name, dict.fromkeys([*parameters, *siblings]))
            hint = hint.replace("Did you mean '", f"Did you mean '{key}.")
            raise InputError(f"Unknown config key '{key}.{name}'. {hint}")
        try:
            checked[name] = pydantic.TypeAdapter(parameters[name].annotation).validate_python(value)
        except pydantic.ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise InputError(f"The config key '{key}.{name}' is {value!r}: {reason}.") from None
        if isinstance(value, bool):  # pydantic would make it a number, which the library accepts.
            checked[name] = value
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"The config needs the key '{key}.{name}'.")
    return function(*leading, **checked)


def construct(key: str, section: Call, catalogue: Mapping[str, Callable[..., Any]]) -> Any:
    """Call the entry of `catalogue` that the table at `key` names, with the table's arguments."""
    check_choice(f"{key}.name", section.name, catalogue)
    return call(
        key, catalogue[section.name], section.arguments, siblings=type(section).model_fields
    )
