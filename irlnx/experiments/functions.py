"""Building the world whose variables and functions are in a Python file beside a config."""

import dataclasses
import runpy
from pathlib import Path
from typing import Any

from irlnx.errors import InputError
from irlnx.experiments.signatures import call, parameters_of
from irlnx.rewards.of_variables import FeatureFunctions
from irlnx.worlds import MDP

_NEEDED = ("step", "variables", "actions")


@dataclasses.dataclass(frozen=True)
class WorldOfFunctions:
    """A world from a Python file, with the file's functions of features if it has any."""

    mdp: MDP
    _functions: FeatureFunctions | None


def from_file(key: str, path: Path, arguments: dict[str, Any], siblings: Any) -> WorldOfFunctions:
    """Run the Python file at `path`, and build the world that it defines.

    The file has the arguments of `MDP.from_function` under their own names, and may have `features`
    and `final` for `Linear.from_function`.

    Args:
        key: The dotted key of the world's table, for error messages.
        path: The file.
        arguments: The table's other keys, which take the place of the file's values.
        siblings: The table's declared keys, which are suggested for one that is misspelt.
    """
    if not path.is_file():
        raise InputError(f"{key}.functions names {path}, and there is no such file.")
    defined = runpy.run_path(str(path))
    for name in _NEEDED:
        if name not in defined and name not in arguments:
            raise InputError(f"{path} does not define {name}. It needs all of {list(_NEEDED)}.")
    given = {name: defined[name] for name in parameters_of(MDP.from_function) if name in defined}
    final = given.get("final") if callable(given.get("final")) else None
    if final is not None:
        given["final"] = True

    def build(
        actions: list[Any] | None = None,
        initial: dict[str, Any] | Path | None = None,
        horizon: int | None = None,
    ) -> MDP:
        """Build the world, with those arguments that a config can give."""
        own: dict[str, Any] = {"actions": actions, "initial": initial, "horizon": horizon}
        return MDP.from_function(**given | {k: x for k, x in own.items() if x is not None})

    features = defined.get("features")
    functions = None if features is None else FeatureFunctions(features, final)
    return WorldOfFunctions(call(key, build, arguments, siblings=siblings), functions)
