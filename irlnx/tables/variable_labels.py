"""The labels of states that are combinations of named variables."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from irlnx.errors import InputError, check_choice
from irlnx.tables.labels import Labels
from irlnx.tables.table import Table
from irlnx.tables.variables import TIME, Encoding

_END = -1
"""The key of the state in which every episode has ended."""


class VariableLabels(Labels):
    """Labels a world's states by the values of their variables, and holds one integer for each.

    The states come in three runs. First are the ordinary ones, in rising order of key. Then comes
    the one in which every episode ends, if the world has a time or final payments. Last are any
    states between grid points at which decisions were observed. Nothing leads to those.

    Args:
        encoding: The variables.
        keys: The ordinary states' keys, in rising order.
        has_end: Whether there is a state in which every episode ends.
        has_final: Whether the world's last action is the step on which a final payment is made.
        between: The value of every variable in each state between grid points, if there are any.
    """

    has_variables = True

    def __init__(
        self,
        encoding: Encoding,
        keys: np.ndarray,
        has_end: bool = False,
        has_final: bool = False,
        between: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.kind = "state"
        self.encoding = encoding
        self.keys = keys
        self.has_end = has_end
        self.has_final = has_final
        self.between = between

    def __len__(self) -> int:
        """Return the number of states."""
        return len(self._all_keys)

    def __hash__(self) -> int:
        return len(self)

    def __eq__(self, other: object) -> bool:
        """Return whether `other` has the same variables, and the same states in the same order."""
        return self is other or (
            isinstance(other, VariableLabels)
            and self.encoding == other.encoding
            and np.array_equal(self._all_keys, other._all_keys)
            and all(np.array_equal(x, (other.between or {})[k]) for k, x in self._between_items)
        )

    @property
    def _between_items(self) -> list[tuple[str, np.ndarray]]:
        """The name and the values of each variable in the states between grid points."""
        return list((self.between or {}).items())

    @functools.cached_property
    def _all_keys(self) -> np.ndarray:
        """The key of every state. One between grid points has that of the points below it."""
        parts = [self.keys]
        if self.has_end:
            parts.append(np.array([_END]))
        if self.between is not None:
            parts.append(self.encoding.keys(self.between))
        return np.concatenate(parts) if len(parts) > 1 else self.keys

    @functools.cached_property
    def index(self) -> pd.MultiIndex:
        """A level for each variable. They are all missing in the state in which episodes end."""
        if self.between is not None:
            return pd.MultiIndex.from_frame(pd.DataFrame(self.columns(np.arange(len(self)))))
        keys = self._all_keys
        variables = self.encoding.variables
        levels, codes = [], []
        for name, variable in variables.items():
            own = np.where(keys == _END, -1, self.encoding.codes(name, keys))
            values = variable.values
            if len(values) > len(keys):  # Most are never reached, and pandas would list them all.
                used = np.unique(own[own >= 0])
                values = pd.Index(variable.decoded(used), tupleize_cols=False)
                own = np.where(own < 0, -1, np.searchsorted(used, own))
            levels.append(values)
            codes.append(own)
        return pd.MultiIndex(levels, codes, names=list(variables), verify_integrity=False)

    @property
    def names(self) -> list[str]:
        return list(self.encoding.variables)

    @functools.cached_property
    def times(self) -> np.ndarray | None:
        """Each state's time, or None if time is no variable. The end comes after all the others."""
        if TIME not in self.encoding.variables:
            return None
        times = self.encoding.codes(TIME, self._all_keys).astype(np.int32)
        return np.where(self._all_keys == _END, len(self.encoding.variables[TIME]), times)

    @functools.cached_property
    def on_grid(self) -> "VariableLabels":
        if self.between is None:
            return self
        return VariableLabels(self.encoding, self.keys, self.has_end, self.has_final)

    def including(self, between: Mapping[str, np.ndarray]) -> "VariableLabels":
        """Return these labels with more states between grid points, given their variables."""
        if self.between is not None:
            between = {k: np.concatenate([x, between[k]]) for k, x in self._between_items}
        return VariableLabels(self.encoding, self.keys, self.has_end, self.has_final, between)

    def keys_at(self, positions: np.ndarray) -> np.ndarray:
        """Return the key of the state at each position."""
        return self._all_keys[positions]

    def columns(self, positions: np.ndarray) -> dict[str, Any]:
        """Return each variable's value in the states at these positions. At the end it is NaN."""
        positions = np.asarray(positions)
        keys = self._all_keys[positions]
        variables = self.encoding.variables
        found = {name: x.decoded(self.encoding.codes(name, keys)) for name, x in variables.items()}
        if self.between is not None:
            row = positions - len(self.on_grid)
            for variable in self.encoding.continuous:
                found[variable.name][row >= 0] = self.between[variable.name][row[row >= 0]]
        if self.has_end and (keys == _END).any():
            return {name: pd.Series(x).where(keys != _END).to_numpy() for name, x in found.items()}
        return found

    def name(self, position: Any) -> str:
        """Return text such as `state (time=3, job='farm')`, to use in a message."""
        if self._all_keys[int(position)] == _END:
            return "the end of the episode"
        return describe(self.columns(np.array([int(position)])), 0)

    def positions(self, keys: np.ndarray) -> np.ndarray:
        """Return the position of the ordinary state with each key, or -1 where there is none."""
        if len(self.keys) == self.encoding.size:
            return keys
        at = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[at] == keys, at, -1)

    def read(
        self, table: Table, columns: Mapping[str, str] | None = None, time: np.ndarray | None = None
    ) -> tuple["VariableLabels", np.ndarray]:
        """Find the state in each row of a user's table, which has a column for each variable.

        Args:
            table: The rows.
            columns: The column of each variable whose column does not have its own name.
            time: Each row's time. By default it is read as any other variable is.

        Returns:
            These labels with any of the rows' states that lie between grid points added, and each
            row's position among them. InputError is raised for a state that the world lacks.
        """
        values: dict[str, Any] = {}
        for name, variable in self.encoding.variables.items():
            is_given = name == TIME and time is not None
            values[name] = (
                time if is_given else variable.read(table, (columns or {}).get(name, name))
            )
        positions = self.positions(self.encoding.keys(values))
        if (positions < 0).any():
            row = np.argmax(positions < 0)
            raise InputError(
                f"{table.place(row)}: {describe(values, row)} cannot be reached in this world. "
                "Correct the row, or add the state in which its episode starts to the world's "
                "initial=."
            )
        is_between = np.zeros(len(table), bool)
        for variable in self.encoding.continuous:
            is_between |= variable.neighbours(values[variable.name])[1] > 0
        if not is_between.any():
            return self, positions
        rows = pd.DataFrame({name: x[is_between] for name, x in values.items()})
        distinct = rows.drop_duplicates()
        number = pd.MultiIndex.from_frame(distinct).get_indexer(pd.MultiIndex.from_frame(rows))
        positions[is_between] = len(self) + number
        between = {name: x[is_between][distinct.index] for name, x in values.items()}
        return self.including(between), positions

    def find(self, labels: Any, place: Callable[[Any], str]) -> np.ndarray:
        """Return the position of each state in `labels`, a list of tuples or dicts of variables."""
        rows = [self._as_tuple(label, place, i) for i, label in enumerate(labels)]
        frame = pd.DataFrame(rows, columns=self.names)
        is_end = frame.isna().all(axis=1).to_numpy() & self.has_end
        found = np.full(len(frame), len(self.keys))
        if not is_end.all():
            wider, found[~is_end] = self.read(Table(frame[~is_end], place(0)))
            if wider is not self:
                state = wider.name(len(self))
                raise InputError(f"{place(0)}: {state} is between grid points. Name a point.")
        return found

    def _as_tuple(self, label: Any, place: Callable[[Any], str], row: int) -> tuple[Any, ...]:
        """Return a state's values in the order of the variables, given a tuple or a dict."""
        if isinstance(label, Mapping) and set(label) == set(self.names):
            return tuple(label[name] for name in self.names)
        values = tuple(label) if isinstance(label, tuple | list) else (label,)
        if isinstance(label, Mapping) or len(values) != len(self.names):
            raise InputError(
                f"{place(row)}: {label!r} is no state of this world. Give a value for each of "
                f"{self.names}, as a tuple or a dict."
            )
        return values

    def holds(self, label: Any) -> bool:
        return isinstance(label, tuple) and label in self.index

    def says_nothing(self, index: pd.Index) -> bool:
        return isinstance(index, pd.RangeIndex) and index.equals(pd.RangeIndex(len(index)))

    def aligned(self, values: Any, axis: int = 0) -> Any:
        """Reorder a Series or DataFrame along `axis`. Its index's levels may be in any order."""
        if isinstance(values, pd.Series | pd.DataFrame):
            given = values.axes[axis]
            if given.nlevels > 1 and set(given.names) == set(self.names):
                values = values.set_axis(given.reorder_levels(self.names), axis=axis % values.ndim)
        return super().aligned(values, axis)

    def having(self, name: str) -> tuple[Labels, np.ndarray]:
        check_choice("variable", name, self.names)
        variable = self.encoding.variables[name]
        codes = self.encoding.codes(name, self._all_keys)
        return variable._labels, np.where(self._all_keys == _END, -1, codes)


def describe(values: Mapping[str, Any], row: Any) -> str:
    """Return text such as `state (time=3, job='farm')` for one row of some variables' values."""
    parts = []
    for name, column in values.items():
        (value,) = column[[int(row)]].tolist()
        parts.append(f"{name}={value:.10g}" if isinstance(value, float) else f"{name}={value!r}")
    return f"state ({', '.join(parts)})"


def united(parts: Sequence[Labels]) -> tuple[Labels, list[int]]:
    """Join labels that differ only in their states between grid points.

    Returns:
        Labels with all those states, and for each part how far its own have moved up.
    """
    whole: Any = parts[0]
    shifts = [0]
    for part in parts[1:]:
        is_new = part is not part.on_grid and part != parts[0]
        shifts.append(len(whole) - len(whole.on_grid) if is_new else 0)
        if is_new and isinstance(part, VariableLabels):
            whole = whole.including(part.between)
    return whole, shifts
