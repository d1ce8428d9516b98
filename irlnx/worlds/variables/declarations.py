"""How a user declares the variables of a world."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.tables.labels import Labels, as_list
from irlnx.tables.table import column_key
from irlnx.tables.variables import TIME, Variable
from irlnx.worlds import checks

_TAKEN = (TIME, "action", "episode", "subject", "probability", "q", "visits", "flow")
"""The names of other columns in the tables that show the variables."""


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """A continuous variable of `MDP.from_function`, whose values are held at some points.

    A next value between two points is split between them linearly. A decision that was observed
    between two points gets one exact backup from where it really was.

    Args:
        points: At least two numbers, in rising order. They need not be evenly spaced.

    >>> Grid([0, 1, 4]).points
    array([0., 1., 4.])
    """

    points: Any

    def __post_init__(self) -> None:
        """Convert the points to an array, or raise InputError unless they rise."""
        points = checks.as_numbers("A Grid's points", self.points)
        is_list = points.ndim == 1 and len(points) > 1
        if not (is_list and np.isfinite(points).all() and (np.diff(points) > 0).all()):
            raise InputError(
                "A Grid needs a list of at least two finite numbers in rising order, such as "
                "np.linspace(0, 10, 101)."
            )
        vars(self)["points"] = points


@dataclasses.dataclass(frozen=True, eq=False)
class Markov:
    """A variable of `MDP.from_function` that moves by itself, as a price or an income shock does.

    Its next value depends on its present value alone. The step function may read it, and leaves it
    out of the changes. In a large world the expectation over it is taken along its own axis, so
    the full transition matrix is never formed.

    Args:
        values: Its values.
        transitions: A matrix whose row i has the probability of each next value after value i. One
            row of probabilities means that each value is drawn afresh.

    >>> Markov(["low", "high"], [0.25, 0.75]).transitions.tolist()
    [[0.25, 0.75], [0.25, 0.75]]
    """

    values: Any
    transitions: Any

    def __post_init__(self) -> None:
        """Convert the transitions to a matrix, or raise InputError unless each row sums to 1."""
        values = _values("Markov variable", self.values)
        labels = Labels("value", values, len(values))
        given = labels.aligned(labels.aligned(self.transitions), -1)
        matrix = checks.as_numbers("A Markov variable's transitions", given)
        count = len(values)
        if matrix.shape not in ((count,), (count, count)):
            raise InputError(
                f"A Markov variable with {count} values needs transitions of shape ({count}, "
                f"{count}) or ({count},), not {matrix.shape}."
            )
        matrix = np.broadcast_to(matrix, (count, count))
        checks.check_probabilities(
            matrix.ravel(),
            lambda i: f"The probability from {labels.name(i // count)} to {labels.name(i % count)}",
        )
        sums = matrix.sum(1, keepdims=True)
        if (wrong := abs(sums[:, 0] - 1) > checks.SUM_TOLERANCE).any():
            row = wrong.argmax()
            raise InputError(
                f"A Markov variable's probabilities from {labels.name(row)} sum to "
                f"{sums[row, 0]:.8g}, not 1. Normalise each row, or transpose the matrix."
            )
        vars(self).update(values=values, transitions=checks.normalised(matrix, sums))


def declared(variables: Any) -> list[Variable]:
    """Check the `variables=` of `MDP.from_function`, and return them in the order given."""
    if not isinstance(variables, Mapping) or not variables:
        raise InputError(
            "variables must be a dict from each name to its values, as in {'stock': range(10)}."
        )
    found = []
    seen = set(_TAKEN)
    for name, given in variables.items():
        if not isinstance(name, str) or column_key(name) in seen:
            hint = " Under a horizon, x['time'] is there already." if name == TIME else ""
            raise InputError(
                f"A variable cannot be called {name!r}, since tables have another column of that "
                f"name, whatever its case. Rename it.{hint}"
            )
        seen.add(column_key(name))
        if isinstance(given, Grid):
            found.append(Variable(name, pd.Index(given.points), is_continuous=True))
        elif isinstance(given, Markov):
            found.append(Variable(name, given.values, transitions=given.transitions))
        else:
            found.append(Variable(name, _values(f"variable {name!r}", given)))
    return found


def _values(what: str, given: Any) -> pd.Index:
    """Return a variable's values as an index, or raise InputError unless they are all different."""
    if isinstance(given, str | Mapping | set) or not isinstance(given, Iterable):
        raise InputError(f"The {what} needs a list or a range of values, not {given!r}.")
    if isinstance(given, range | pd.RangeIndex):
        values = pd.Index(given)
    else:
        values = pd.Index(as_list("value", given), tupleize_cols=False)
    if not len(values) or not values.is_unique or (values.dtype.kind != "i" and values.hasnans):
        raise InputError(f"The {what} needs at least one value, with none missing or repeated.")
    return values
