"""The named variables that make up a state, and the one integer that stands for their values."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from irlnx.errors import InputError, choices
from irlnx.tables.labels import Labels, coded, spelling
from irlnx.tables.table import NO, YES, Table

TIME = "time"
"""The name of the variable that counts an episode's decisions from 0."""

_ROUNDING = 1e-6
"""Two numbers are taken to be equal if they differ by this share of their size, as in float32."""


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """One named part of a state. A value's position among `values` is called its code.

    Attributes:
        name: The variable's name.
        values: Its values. Those of a continuous variable are the points of its grid, in order.
        is_continuous: Whether it may lie between two of its values.
        transitions: The matrix of its own Markov chain, if it moves independently of all else.
    """

    name: str
    values: pd.Index
    is_continuous: bool = False
    transitions: np.ndarray | None = None

    def __len__(self) -> int:
        """Return the number of values."""
        return len(self.values)

    def __eq__(self, other: object) -> bool:
        """Return whether `other` has the same name and values, however it moves."""
        return (
            isinstance(other, Variable)
            and (self.name, self.is_continuous) == (other.name, other.is_continuous)
            and self.values.equals(other.values)
        )

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def is_numeric(self) -> bool:
        """Whether the values are numbers, or True and False."""
        return self.values.dtype.kind in "biuf"

    def decoded(self, codes: np.ndarray) -> np.ndarray:
        """Return the value that each of the `codes` stands for, in a new array."""
        if isinstance(self.values, pd.RangeIndex):
            return self.values.start + self.values.step * codes
        return self.values.to_numpy()[codes]

    def codes(self, values: np.ndarray) -> np.ndarray:
        """Return the code of each of these values, or -1 where the variable has no such value."""
        if not self.is_numeric:
            at, distinct = coded(values)
            return self._labels._spelt.get_indexer([spelling(x) for x in distinct.tolist()])[at]
        if values.dtype.kind not in "biuf":
            values = pd.to_numeric(pd.Series(values), errors="coerce").to_numpy(float)
        if isinstance(self.values, pd.RangeIndex):  # A range may be far too long to list.
            if values.dtype.kind != "f":
                return self.values.get_indexer(values.astype(np.int64, copy=False))
            whole = np.rint(np.nan_to_num(values).clip(-(2**62), 2**62))
            found = self.values.get_indexer(whole.astype(np.int64))
            return np.where(abs(values - whole) <= _ROUNDING, found, -1)
        order, points, slack = self._sorted
        nearest = np.searchsorted((points[1:] + points[:-1]) / 2, values)
        return np.where(abs(points[nearest] - values) <= slack[nearest], order[nearest], -1)

    def neighbours(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Locate values of a continuous variable on its grid, for linear interpolation.

        Returns:
            The code of the point at or below each value, which is -1 outside the grid; and the
            weight of the next point up, which is 0 for a value that is on a point.
        """
        _, points, slack = self._sorted
        below = np.clip(np.searchsorted(points, values, "right") - 1, 0, len(points) - 2)
        weight = np.clip((values - points[below]) / (points[below + 1] - points[below]), 0, 1)
        inside = (values >= points[0] - slack[0]) & (values <= points[-1] + slack[-1])
        on_upper = weight > 1 - 1e-10
        weight = np.where(inside & ~on_upper & (weight > 1e-10), weight, 0)
        return np.where(inside, below + on_upper, -1), weight

    def read(self, table: Table, column: str) -> np.ndarray:
        """Return this variable's value in each row of a user's table, from the named column.

        Raise InputError, naming the row, for a value that the variable does not have.
        """
        if not self.is_numeric:
            return self.decoded(self._labels.find(table.cells(column), table.place))
        values = self._yes_or_no(table, column) if self._is_binary else None
        if values is None:
            values = table.numbers(column)
        codes = self.neighbours(values)[0] if self.is_continuous else self.codes(values)
        if (codes < 0).any():
            row = np.argmax(codes < 0)
            raise InputError(
                f"{table.place(row)}: {column!r} is {values[row]:g}, {self.outside(values[row])} "
                "Correct the row, or add that value to the world's variable."
            )
        return values if self.is_continuous else self.decoded(codes)

    def outside(self, value: Any) -> str:
        """Return the end of a sentence that says that this variable has no such `value`."""
        if self.is_continuous:
            return f"which is outside its grid, from {self.values[0]:g} to {self.values[-1]:g}."
        if isinstance(self.values, pd.RangeIndex) and self.values.step == 1:
            return f"which is outside its range, from {self.values[0]} to {self.values[-1]}."
        return f"which is not one of its values. {choices(value, self.values[:100])}"

    @property
    def _is_binary(self) -> bool:
        """Whether the values are False and True, or 0 and 1."""
        return len(self) <= 2 and not self.is_continuous and set(self.values) <= {0, 1}

    def _yes_or_no(self, table: Table, column: str) -> np.ndarray | None:
        """Read a column of words such as True and no as 1 and 0. Return None if it has others."""
        at, distinct = coded(table.cells(column))
        words = [spelling(x).lower() for x in distinct.tolist()]
        return np.isin(words, YES)[at] * 1.0 if np.isin(words, YES + NO)[at].all() else None

    @functools.cached_property
    def _labels(self) -> Labels:
        """The values as labels, which are matched however a file spells them."""
        return Labels(self.name, self.values, len(self))

    @functools.cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The codes in order of value, those values, and how far from each a number may be."""
        order = np.argsort(self.values.to_numpy(float))
        points = self.values.to_numpy(float)[order]
        gap = np.diff(points).min(initial=1.0)
        return order, points, np.minimum(_ROUNDING * (abs(points) + gap), gap / 1000)


class Encoding:
    """Packs the codes of a state's variables into one integer, which is called its key.

    Keys sort by time, then by the discrete variables, then by the continuous ones, and last by
    those that move independently. So states that differ only in the last two kinds are adjacent,
    and are said to form a block.

    Attributes:
        variables: The variables by name, in the order in which tables show them.
        strides: By name, what one step in a variable's code adds to the key.
        size: The number of combinations of values.
        block: The number of states in a block.
    """

    def __init__(self, variables: list[Variable]) -> None:
        self.variables = {x.name: x for x in variables}
        ranked = sorted(variables, key=lambda x: (x.transitions is not None, x.is_continuous))
        self.strides = {x.name: math.prod(map(len, ranked[i + 1 :])) for i, x in enumerate(ranked)}
        self.size = math.prod(map(len, variables))
        self.block = math.prod(map(len, self.continuous + self.independent))
        if self.size >= 2**62:
            raise InputError(
                f"These variables have {self.size:.3g} combinations of values, and the limit is "
                "4.6e18. Narrow their ranges, or drop one."
            )

    def __eq__(self, other: object) -> bool:
        """Return whether `other` has equal variables, and gives them the same keys."""
        return (
            isinstance(other, Encoding)
            and list(self.variables.values()) == list(other.variables.values())
            and self.strides == other.strides
        )

    def __hash__(self) -> int:
        return self.size

    @property
    def continuous(self) -> list[Variable]:
        """The variables that live on a grid."""
        return [x for x in self.variables.values() if x.is_continuous]

    @property
    def independent(self) -> list[Variable]:
        """The variables that follow Markov chains of their own, in the order of the key."""
        return [x for x in self.variables.values() if x.transitions is not None]

    def codes(self, name: str, keys: np.ndarray) -> np.ndarray:
        """Return the code of the variable `name` in each of these keys."""
        return keys // self.strides[name] % len(self.variables[name])

    def keys(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the key of each row of valid `values`, which has an array for some variables.

        A variable that is left out counts as having its first value. A continuous one counts as
        being at the point at or below it.
        """
        total: Any = 0
        for name, column in values.items():
            variable = self.variables[name]
            if variable.is_continuous:
                total = total + self.strides[name] * variable.neighbours(column)[0]
            else:
                total = total + self.strides[name] * variable.codes(column)
        return total

    def split(
        self, keys: np.ndarray, weights: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Split states that lie between grid points among those points, linearly along each axis.

        Args:
            keys: For each of n states, the key of the points at or below it.
            weights: By the name of a continuous variable, the weight [n] of the next point up.

        Returns:
            For each share, which of the n states it belongs to, its key, and its size.
        """
        rows = np.arange(len(keys))
        shares = np.ones(len(keys))
        for name, weight in weights.items():
            upper = weight[rows]
            between = upper > 0
            rows = np.concatenate([rows, rows[between]])
            keys = np.concatenate([keys, keys[between] + self.strides[name]])
            shares = np.concatenate([shares * (1 - upper), (shares * upper)[between]])
        return rows, keys, shares

    def interpolation(
        self, values: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Split each row of `values` among the grid points around it. See `split`."""
        weights = {x.name: x.neighbours(values[x.name])[1] for x in self.continuous}
        return self.split(self.keys(values), weights)
