"""Reading a TOML config, with its cases and the overrides from the command line."""

import contextlib
import re
import tomllib
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from irlnx.errors import InputError, choices

Tree = dict[str, Any]
Schema = TypeVar("Schema", bound=BaseModel)

_LARGEST, _DEEPEST = 10**7, 32
"""The most bytes in a config, and the most levels of tables and arrays."""

_PATHS = {
    "transitions",
    "folder",
    "decisions",
    "extra",
    "features",
    "prices",
    "choices",
    "subjects",
    "trials",
}
"""Keys whose text is a path: from the config's folder in the file, and from here in `--set`."""


def locate(config: str | Path) -> Path:
    """The file at this path, or the shipped config of this name."""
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
    """Each case's settings by name. A config with no `[cases]` has one, named `""`."""
    if (size := path.stat().st_size) > _LARGEST:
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
    tree = _anchored(tree, path.parent)
    cases = tree.pop("cases", None) or {"": {}}
    if not isinstance(cases, dict) or not all(isinstance(case, dict) for case in cases.values()):
        raise InputError(f"{path}: each case is a table of its own, such as [cases.first].")
    trees = {name: merged(tree, case) for name, case in cases.items()}
    for override in overrides:
        trees = {name: merged(tree, _parsed(override)) for name, tree in trees.items()}
    return trees


def merged(base: Tree, changes: Tree) -> Tree:
    """`base` with `changes`. A table with another `name` is replaced whole, arguments and all."""
    if "name" in changes and changes["name"] != base.get("name"):
        return changes
    both = {k for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return base | changes | {key: merged(base[key], changes[key]) for key in both}


def paths_in(tree: Tree) -> Iterator[Path]:
    """The files and folders that a config names."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from paths_in(value)
        elif key in _PATHS and isinstance(value, str):
            yield Path(value)


def validated(schema: type[Schema], tree: Tree) -> Schema:
    """`tree` as a `schema`, or an error that names each key at fault."""
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] == "missing")
        raise InputError("\n".join(_explained(schema, problem) for problem in problems)) from None


@contextlib.contextmanager
def naming_keys(table: str, section: BaseModel) -> Iterator[None]:
    """Make refusals name a table's keys, such as `sweep.steps`, in place of Python's keywords."""
    try:
        yield
    except InputError as error:
        keyword = rf"\b({'|'.join(type(section).model_fields)})=(?=[ .,]|$)"
        raise type(error)(re.sub(keyword, rf"{table}.\1", str(error))) from None


def _explained(schema: Any, problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"The config needs the key {key!r}."
    if problem["type"] != "extra_forbidden":
        return f"The config key {key!r} is {problem['input']!r}: {problem['msg']}."
    for part in problem["loc"][:-1]:
        if hasattr(schema, "model_fields"):
            schema = schema.model_fields[part].annotation
        else:
            schema = typing.get_args(schema)[-1]
        if type(None) in typing.get_args(schema):
            schema = typing.get_args(schema)[0]
    return f"Unknown config key {key!r}. {choices(problem['loc'][-1], schema.model_fields)}"


def _parsed(override: str) -> Tree:
    """`a.b=1` as nested tables. A value that is not TOML is text."""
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
    """Refuse tables and arrays that are nested more deeply than any setting needs."""
    if depth > _DEEPEST:
        raise _too_deep(origin)
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            _check_depth(part, origin, depth + 1)


def _too_deep(origin: object) -> InputError:
    return InputError(
        f"{origin} nests tables or arrays more than {_DEEPEST} deep, and no key takes that. Check "
        "its brackets and dots."
    )


def _anchored(tree: Tree, folder: Path) -> Tree:
    def anchor(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _anchored(value, folder)
        is_path = key in _PATHS and isinstance(value, str)
        return str(folder / Path(value).expanduser()) if is_path else value

    return {key: anchor(key, value) for key, value in tree.items()}
