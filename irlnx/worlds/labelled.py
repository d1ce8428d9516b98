"""Values that come with labels, put in a world's order. A label always beats a position."""

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.errors import InputError
from irlnx.pytree import as_floats
from irlnx.tables.table import column_key
from irlnx.worlds.checks import as_numbers
from irlnx.worlds.entries import by_pair, is_list_of_matrices

if TYPE_CHECKING:
    from irlnx.worlds.tabular import MDP

KEYS = ("state", "action", "next_state")

_TIMES = ("time", "t", "step", "period")
_NO_TIME = "A reward cannot depend on the time, unless that is made part of the state."


class Ordered(NamedTuple):
    """Rows in a world's order: [S, F], [S, A, F], or with `by_transition` [N, F]."""

    values: np.ndarray
    by_transition: bool


def from_keys(
    mdp: "MDP", keys: Sequence[Any], rows: np.ndarray, origin: str, place: Callable[[Any], str]
) -> Ordered:
    """`rows`, [R, F], each of which is for a state, perhaps an action, and perhaps a next state.

    All that can happen needs one row. What cannot may have one, and is otherwise zero.
    """
    labels = (mdp._states, mdp._actions, mdp._states)[: len(keys)]
    shape = tuple(map(len, labels))
    at = [x.find(key, place) for x, key in zip(labels, keys, strict=True)]
    given = pd.Index(np.ravel_multi_index(at, shape))
    if given.has_duplicates:
        remedy = (
            " If they differ by where the step lands, add a next_state." if len(keys) == 2 else ""
        )
        raise InputError(
            f"{place(given.duplicated().argmax())} is a duplicate of an earlier row; keep one."
            f"{remedy} {_NO_TIME}"
        )
    if len(keys) == 3:
        wanted, needed = np.asarray(mdp._pair, np.int64) * mdp.n_states + mdp._target, True
    else:
        needed = mdp.available.ravel() if len(keys) == 2 else ~mdp.terminal
        wanted = np.arange(len(needed))
    found = given.get_indexer(wanted)
    missing = wanted[(found < 0) & needed]
    if missing.size:
        first = np.unravel_index(missing[0], shape)
        names = (x.name(i) for x, i in zip(labels, first, strict=True))
        words = (x + name for x, name in zip(("", "", "next "), names, strict=False))
        remedy = "Add one, with zeros if nothing is paid there."
        raise InputError(f"{origin} has no row for {', '.join(words)}. {remedy}")
    values = np.where(found[:, None] < 0, 0, rows[found])
    return Ordered(values.reshape(*shape, -1) if len(keys) == 2 else values, len(keys) == 3)


def from_index(mdp: "MDP", index: pd.Index, rows: np.ndarray, origin: str) -> Ordered:
    """The same, from an index with a level for each key. Levels with those names go by name."""
    if mdp._states.says_nothing(index):
        return Ordered(rows, False)
    names = list(map(column_key, index.names))
    whole = index.nlevels == 1 or mdp._states.holds(index[0])
    wanted = KEYS[: 1 if whole else index.nlevels]
    unnamed = [i for i, name in enumerate(names) if name not in wanted]
    fits = set(names) & set(KEYS) <= set(wanted) and (whole or index.nlevels <= len(KEYS))
    order = [names.index(key) if key in names else unnamed.pop(0) for key in wanted]
    if not fits or not (whole or all(_may_be(index.names[i], i, n) for n, i in enumerate(order))):
        raise InputError(
            f"{origin} is indexed by {list(index.names)}. Index it by state; by state and action; "
            f"or by state, action and next_state, and give the levels those names. {_NO_TIME}"
        )
    keys = (
        [index.tolist()]
        if whole and index.nlevels > 1
        else list(map(index.get_level_values, order))
    )
    return from_keys(mdp, keys, rows, origin, lambda row: f"{origin}, row {index[int(row)]}")


def _may_be(name: Any, level: int, key: int) -> bool:
    """Say whether the index level of this name and position may stand for `KEYS[key]`.

    A level with a name of the user's own, such as "mileage", may be the state or the action if it
    is in their place. A third level could be anything, so its name must say that it comes next.
    """
    if name is None or column_key(name) == KEYS[key]:
        return True
    if level != key or column_key(name) in _TIMES:
        return False
    return KEYS[key] != "next_state" or column_key(name).startswith("next")


def table(mdp: "MDP", given: Any) -> Any:
    """An array [..., S, A], from a DataFrame, Series by pair or sparse matrix, or a list."""
    if isinstance(given, list | tuple) and any(map(_is_table, given)):
        return np.array([table(mdp, x) for x in given])
    if isinstance(given, pd.DataFrame):
        rows, columns = (column_key(axis.name) for axis in given.axes)
        given = given.T if rows == "action" or columns == "state" else given
        given = mdp._actions.aligned(mdp._states.aligned(given), 1)
    elif isinstance(given, pd.Series) and given.index.nlevels > 1:
        values, by_transition = _from_series(mdp, given)
        if by_transition:
            raise InputError("This Series is by transition. Pass it to mdp.transition_reward.")
        given = values
    return as_floats(given.toarray() if sparse.issparse(given) else given)


def by_transition(mdp: "MDP", given: Any, what: str) -> tuple[Any, Any]:
    """A value for each stored transition, [..., N]; and [..., S, A, S'], if that was given."""
    shape, count = (mdp.n_states, mdp.n_actions), len(mdp._pair)
    if isinstance(given, pd.Series) and given.index.nlevels == len(KEYS):
        given = _from_series(mdp, given).values
    elif isinstance(given, pd.Series):
        given = _by_row_label(mdp, given)
    elif sparse.issparse(given) or is_list_of_matrices(given):
        matrix = given if sparse.issparse(given) else by_pair(given)
        if matrix.shape != (mdp.available.size, mdp.n_states):
            raise InputError(f"{what} as a sparse matrix must be [S * A, S], not {matrix.shape}.")
        given = sparse.csr_array(matrix)[mdp._pair, mdp._target]
    values = as_floats(given)
    if values.shape[-3:] == (*shape, mdp.n_states):
        return values[..., mdp._pair // shape[1], mdp._pair % shape[1], mdp._target], values
    if values.shape[-1:] != (count,):
        raise InputError(
            f"{what} has shape [..., {shape[0]}, {shape[1]}, {shape[0]}], or "
            f"[..., {count}] for the rows of mdp.transitions, not {values.shape}."
        )
    return values, None


def _is_table(given: Any) -> bool:
    return isinstance(given, pd.DataFrame | pd.Series) or sparse.issparse(given)


def _from_series(mdp: "MDP", series: pd.Series) -> Ordered:
    rows = as_numbers("The Series", series)[:, None]
    found = from_index(mdp, series.index, rows, "The Series")
    dtype = np.float32 if series.dtype == np.float32 else np.float64
    return found._replace(values=found.values[..., 0].astype(dtype))


def _by_row_label(mdp: "MDP", series: pd.Series) -> pd.Series:
    """A column of `mdp.transitions`, or of the table that the world was read from, in any order."""
    numbers, index = pd.RangeIndex(len(mdp._pair)), series.index
    source = numbers if mdp._structure.rows is None else mdp._structure.rows
    # Were the source in another order than its labels, a number could mean a row of either.
    either = not source.is_monotonic_increasing and source.isin(numbers).all()
    if either and index.equals(numbers):
        warnings.warn(
            "The Series is taken to be in the order of mdp.transitions, which is not that of the "
            "row labels in the world's table. If it is, pass its .to_numpy(); if not, index it by "
            "state, action and next_state.",
            stacklevel=4,
        )
    if index.equals(numbers) or index.equals(source):
        return series
    for labels in (source, numbers) if index.is_unique and not either else ():
        if labels.is_unique and labels.isin(index).all():
            return series.loc[labels]
    if index.dtype.kind == "i" and index.is_monotonic_increasing:
        return series
    raise InputError(
        "The Series' index does not say which transition each value is for. Index it by state, "
        "action and next_state, or if it is in the order of mdp.transitions, pass its .to_numpy()."
    )
