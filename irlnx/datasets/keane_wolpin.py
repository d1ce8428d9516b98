"""Schooling and work of young men (Keane and Wolpin 1997, Journal of Political Economy 105(3)).

The file is that of OpenSourceEconomics/respy, under the MIT licence. It is drawn from the NLSY79.
"""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from irlnx.data import Demonstrations
from irlnx.datasets.dataset import Archive, Dataset, Folder
from irlnx.errors import check_count
from irlnx.rewards.of_variables import FeatureFunctions, as_array
from irlnx.worlds import MDP

ARCHIVE = Archive(
    "careers",
    "https://raw.githubusercontent.com/OpenSourceEconomics/respy/"
    "91e8a193fb7d5cf7212c15e50ae43f810bb9b1eb/respy/tests/resources/",
    {"kw_97_data.csv": "20abcedcb65f310b248d85e2437dd1cc5c3c3a3f6e8d95b10626fbb45cb3d94a"},
)
"""Where the raw file is published, with its checksum."""

_JOBS = ("white_collar", "blue_collar", "military")
_ACTIONS = ("school", "home", *_JOBS)
_FIRST_AGE = 16
_MOST_SCHOOLING = 20


def careers(horizon: int = 11, *, folder: Folder = None) -> Dataset:
    """Load 12,359 yearly choices of school, home or work by 1,373 men (Keane and Wolpin 1997).

    The world's variables are the years of `school`, the years in `white_collar`, `blue_collar` and
    `military` work, and whether the man `studied` last year. Its `time` is his age less 16. The
    table has those columns, with `episode`, `action`, `age` and `wage`.

    Staying at home pays nothing. Each kind of work has a constant, and weights for schooling beyond
    10 years, for experience in it, and for having none. School has a constant, and weights for
    having 12 years and 16, for returning after a break, and for the time. Wages are not modelled.

    Args:
        horizon: How many years the men plan for. The data cover 11, and the paper has 50.
        folder: Where the raw file is. By default `$IRLNX_DATA`, or else it is downloaded.

    >>> careers().demos.n_decisions  # doctest: +SKIP
    12359
    """
    horizon = check_count("horizon", horizon, least=11, most=60)
    table = _with_variables(pd.read_csv(io.BytesIO(ARCHIVE.read("kw_97_data.csv", folder))))
    variables = {"school": range(_MOST_SCHOOLING + 1), "studied": [False, True]}
    mdp = MDP.from_function(
        _step,
        variables | dict.fromkeys(_JOBS, range(60)),
        _ACTIONS,
        available=_available,
        initial=table,
        horizon=horizon,
    )
    functions = FeatureFunctions(_features, None)
    names, columns = functions.columns(mdp)
    demos = Demonstrations.from_table(table, mdp)
    return Dataset(mdp, demos, as_array(mdp, names, columns), list(names), table, 0, functions)


def _with_variables(raw: pd.DataFrame) -> pd.DataFrame:
    """Return the choices from age 16, with the variables as they stood before each choice."""
    raw = raw[raw["Age"] >= _FIRST_AGE].reset_index(drop=True)
    man = raw["Identifier"]
    action = pd.Series(np.array(_ACTIONS)[raw["Choice"] - 1])
    table = pd.DataFrame({"episode": man, "time": raw["Age"] - _FIRST_AGE})
    for name in ("school", *_JOBS):
        table[name] = (action == name).groupby(man).cumsum() - (action == name)
    table["school"] += raw["Experience_School"].groupby(man).transform("first")
    table["studied"] = (action == "school").groupby(man).shift(fill_value=True)
    return table.assign(action=action, age=raw["Age"], wage=raw["Wage"])


def _step(x: Mapping[str, Any], action: str) -> dict[str, Any]:
    """Add a year to the schooling or the experience that the action builds."""
    changes: dict[str, Any] = {"studied": action == "school"}
    if action != "home":
        changes[action] = x[action] + 1
    return changes


def _available(x: Mapping[str, Any], action: str) -> Any:
    """Rule out school for a man who has had all that there is."""
    return (action != "school") | (x["school"] < _MOST_SCHOOLING)


def _features(x: Mapping[str, Any], action: str) -> dict[str, Any]:
    """Return the features of one action, as `careers` lists them."""
    if action == "home":
        return {}
    if action == "school":
        return {
            "school": 1,
            "graduate": x["school"] >= 12,
            "college": x["school"] >= 16,
            "returning": ~x["studied"],
            "older": x["time"],
        }
    return {
        action: 1,
        f"{action}_schooling": x["school"] - 10,
        f"{action}_experience": x[action],
        f"{action}_novice": x[action] == 0,
    }
