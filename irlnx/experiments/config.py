"""Reading a TOML config, with its cases and the overrides from the command line."""

import contextlib
import re
import tomllib
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from irlnx import fitting
from irlnx.datasets.payments import read_choices
from irlnx.errors import InputError, choices
from irlnx.experiments.catalogue import WORLDS
from irlnx.experiments.signatures import AnySection, Section, parameters_of
from irlnx.worlds import MDP, SampledWorld, estimate_world

Tree = dict[str, Any]

_MOST_BYTES = 10**7
_MOST_LEVELS = 32

_READERS = (
    *WORLDS.values(),
    MDP.from_table,
    SampledWorld.from_table,
    estimate_world,
    read_choices,
    fitting.fit_population,
    fitting.posterior,
)
_PATH_KEYS = {
    "transitions",
    "functions",
    "believed",
    "choices",
    "decisions",
    "pairs",
    "rankings",
    "features",
    "prices",
} | {
    name
    for reader in _READERS
    for name, parameter in parameters_of(reader).items()
    if parameter.annotation in (Path, Path | None) and name != "source"
}
"""The keys whose text is a path: a config's own, and the library's keywords that take a path."""


def locate(config: str | Path) -> Path:
    """Return the file at the path `config`, or else the shipped config of that name."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    shipped = {path.stem: path for path in sorted(folder.glob("*.toml"))}
    if Path(config).is_file():
        return Path(config)
    if str(config) in shipped:
        return shipped[str(config)]
    raise InputError(
        f"There is no config file {config}, nor a shipped config of that name. "
        + choices(Path(config).stem, shipped)
    )


def load(path: Path, overrides: Iterable[str] = ()) -> dict[str, Tree]:
    """Read a TOML config, and return each case's nested dict by the case's name, not yet validated.

    A case is a variant of the config: its table under `[cases]`, merged over the other tables. A
    config with no `[cases]` has one case, named `""`. Each override, such as `"agent.beta=2"`,
    applies to every case. A relative path in the file starts from the file's folder, and one in an
    override from the working directory.
    """
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise InputError(
            f"{path} has {size / 1e6:,.0f} MB, which is too much for a config. Name a TOML file, "
            "and put the path of the data in that."
        )
    try:
        tree = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    except RecursionError:
        raise _too_deep(path) from None
    _check_depth(tree, path)
    _check_code_is_beside(tree, path)
    tree = _anchored(tree, path.parent)
    cases = tree.pop("cases", None) or {"": {}}
    if not isinstance(cases, dict) or not all(isinstance(case, dict) for case in cases.values()):
        raise InputError(f"{path}: each case is a table of its own, such as [cases.first].")
    trees = {name: merged(tree, case) for name, case in cases.items()}
    for override in overrides:
        trees = {name: merged(tree, _parsed(override)) for name, tree in trees.items()}
    return trees


def _check_code_is_beside(value: Any, config: Path) -> None:
    """Raise InputError if a table of the config names `functions` other than a file beside it.

    That file is run, so whoever runs a config need trust nothing outside the config's own folder.
    """
    if not isinstance(value, dict):
        return
    name = value.get("functions")
    if isinstance(name, str) and (Path(name).name != name or not name.endswith(".py")):
        raise InputError(
            f"{config}: functions is {name!r}, and must be the name of a .py file in the config's "
            "own folder. Move the file there."
        )
    for part in value.values():
        _check_code_is_beside(part, config)


def merged(base: Tree, changes: Tree, table: str = "") -> Tree:
    """Return the nested dict `base` with `changes` merged into it recursively, overriding its keys.

    A table whose `name` changes is replaced whole, since its other keys were that name's arguments.
    That is not so if the `table` is `compare`, whose name is only a label.
    """
    if table != "compare" and "name" in changes and changes["name"] != base.get("name"):
        return changes
    both = {k for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return base | changes | {key: merged(base[key], changes[key], key) for key in both}


def paths_in(trees: dict[str, Tree]) -> list[Path]:
    """Return each file and folder that the cases of a config name."""
    found: list[Path] = []
    _map_paths(trees, found.append)
    return found


def _anchored(tree: Tree, folder: Path) -> Tree:
    """Return a copy of the config `tree` with `folder` put before each relative file path in it."""
    return _map_paths(tree, lambda path: str(folder / path.expanduser()))


def _map_paths(
    value: Any, function: Callable[[Path], Any], key: str = "", has_functions: bool = False
) -> Any:
    """Return a copy of a config's nested `value`, with `function` applied to each file path in it.

    A string counts as a path if its key is one that takes a path, such as `decisions`. `key` is the
    key of `value` itself. In a table that `has_functions`, `initial` is a path too.
    """
    if key in ("objectives", "covariates"):  # Their keys are the user's own names for formulas.
        return value
    if isinstance(value, dict):
        return {
            name: _map_paths(part, function, name, "functions" in value)
            for name, part in value.items()
        }
    if isinstance(value, list):
        return [_map_paths(part, function) for part in value]
    is_path = key in _PATH_KEYS or (key == "initial" and has_functions)
    return function(Path(value)) if is_path and isinstance(value, str) else value


def validated(schema: type[AnySection], tree: Tree) -> AnySection:
    """Check a parsed config, the nested dict `tree`, and return it as the pydantic model `schema`.

    If it is not valid, raise an InputError that names each key at fault.
    """
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] == "missing")
        raise InputError("\n".join(_explained(schema, tree, x) for x in problems)) from None


def resolved_again(schema: type[Section], saved: Any) -> Any:
    """Return a config that an earlier run saved, with the defaults of any keys added since.

    The result equals `resolved()` of the same config today. A saved config that is not valid under
    `schema` is returned unchanged.
    """
    try:
        return schema.model_validate(saved).resolved()
    except ValidationError:
        return saved


@contextlib.contextmanager
def naming_keys(table: str, section: Section) -> Iterator[None]:
    """Reword an InputError from the block so that it names config keys, not Python keywords.

    For each field of `section`, such as `steps`, the text `steps=` becomes `"{table}.steps"`.
    """
    try:
        yield
    except InputError as error:
        keyword = rf"\b({'|'.join(type(section).model_fields)})=(?=[ .,]|$)"
        raise type(error)(re.sub(keyword, rf"{table}.\1", str(error))) from None


@contextlib.contextmanager
def naming_table(table: str) -> Iterator[None]:
    """Put the dotted key `table` in front of the message of an InputError in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{table}: {error}") from None


def _explained(schema: type[Section], tree: Tree, problem: Any) -> str:
    """Return a sentence for one of the errors that pydantic found in `tree`."""
    keys = _keys_at(tree, problem["loc"])
    if problem["type"] == "missing":
        return f"The config needs the key {'.'.join(map(str, [*keys, problem['loc'][-1]]))!r}."
    key = ".".join(map(str, keys))
    if problem["type"] == "extra_forbidden":
        return f"Unknown config key {key!r}. {choices(keys[-1], _fields_at(schema, keys[:-1]))}"
    return f"The config key {key!r} is {problem['input']!r}: {problem['msg']}."


def _keys_at(tree: Any, location: Sequence[Any]) -> list[Any]:
    """Return the path of keys in the config `tree` to which a pydantic error's `location` points.

    Parts of `location` that cannot be looked up in `tree` are dropped. They name a member of a
    union type, or a key that is missing.
    """
    keys = []
    for part in location:
        with contextlib.suppress(LookupError, TypeError):
            tree = tree[part]
            keys.append(part)
    return keys


def _fields_at(schema: Any, keys: Sequence[Any]) -> Iterable[str]:
    """Return the keys that are allowed in the table to which `keys` lead from `schema`."""
    for key in keys:
        if hasattr(schema, "model_fields"):
            schema = schema.model_fields[key].annotation
        else:  # A dict or a list of tables.
            schema = typing.get_args(schema)[-1]
        if types.NoneType in typing.get_args(schema):  # As in `int | dict[str, Table] | None`.
            schema = typing.get_args(schema)[-2]
    return schema.model_fields


def _parsed(override: str) -> Tree:
    """Return an override such as `a.b=1` as nested tables. A value that is not TOML is text."""
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set takes key=value, such as agent.beta=2, not {override!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        value = text.strip()
    except RecursionError:
        raise _too_deep("An override") from None
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    _check_depth(value, "An override")
    return _anchored(value, Path())


def _check_depth(value: Any, origin: object, depth: int = 0) -> None:
    """Raise InputError, naming `origin`, if `value` nests more deeply than any setting needs."""
    if depth > _MOST_LEVELS:
        raise _too_deep(origin)
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            _check_depth(part, origin, depth + 1)


def _too_deep(origin: object) -> InputError:
    """Return the error for a file or an override, `origin`, that nests too deeply."""
    return InputError(
        f"{origin} nests tables or arrays more than {_MOST_LEVELS} deep, and no key takes that. "
        "Check its brackets and dots."
    )
