"""Values that come with labels, put in a world's order. A label always beats a position."""

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.errors import InputError
from irlnx.pytree import as_floats
from irlnx.tables.reader import Source, read_table
from irlnx.tables.table import column_key
from irlnx.worlds.checks import as_numbers
from irlnx.worlds.entries import by_pair, is_list_of_matrices

if TYPE_CHECKING:
    from irlnx.worlds.tabular import MDP

KEYS = ("state", "action", "next_state")

_TIMES = ("time", "t", "step", "period")
_NO_TIME = "For a reward that depends on the time, make that a variable with mdp.with_time()."


class Ordered(NamedTuple):
    """Values sorted into a world's order of states, of states and actions, or of transitions.

    `values` is [S, F] or [S, A, F], or if `by_transition` is true [N, F] for the N transitions.
    """

    values: np.ndarray
    by_transition: bool


def from_keys(
    mdp: "MDP", keys: Sequence[Any], rows: np.ndarray, origin: str, place: Callable[[Any], str]
) -> Ordered:
    """Sort `rows` of values, labelled by state, action and next state, into the world's order.

    Every state, pair or transition that can occur needs exactly one row. One that cannot occur may
    have a row, and otherwise gets zeros.

    Args:
        mdp: The world.
        keys: One, two or three columns of R labels: the state, then any action, then any next
            state.
        rows: The values, [R, F].
        origin: What an error calls the table.
        place: Gives what an error calls a row, from its position.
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
        wanted = np.asarray(mdp._pair, np.int64) * mdp.n_states + mdp._target
        needed = True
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
    """Return `rows`, [R, F], in the world's order, taking their keys from a pandas index.

    The index has a level for the state, then any action, then any next state. Levels that have
    those names are matched by name. `origin` is what an error calls the table.
    """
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
    if whole and index.nlevels > 1:
        keys = [index.tolist()]
    else:
        keys = [index.get_level_values(level) for level in order]
    return from_keys(mdp, keys, rows, origin, lambda row: f"{origin}, row {index[int(row)]}")


def from_variables(
    mdp: "MDP", source: Source, names: Sequence[str]
) -> tuple[np.ndarray, list[str]]:
    """Read features from a table with columns for some of a world's variables, and any action.

    A row holds for every state that has its values. Each available action needs exactly one, but
    the final payment is zero unless it has its own. `names` are the features' columns, or empty for
    all the others. The result is the features [S, A, F] and their names.
    """
    states: Any = mdp._states
    rows = read_table(source, names)
    variables = [name for name in states.names if name in rows]
    keys = [*variables, *(["action"] if "action" in rows else [])]
    if not keys or any(f"next_{name}" in rows for name in states.names):
        raise InputError(
            f"{rows.origin} needs columns for some of {[*states.names, 'action']}, and none for "
            "the next state. For features by transition, use mdp.transitions."
        )
    names = list(names) or rows.other_columns(*keys)
    if not names:
        raise InputError(f"{rows.origin} has no features. Add a column for each.")
    given = np.zeros(len(rows), np.int64)
    wanted = np.zeros((mdp.n_states, 1), np.int64)
    for name in variables:
        variable = states.encoding.variables[name]
        codes = variable.codes(variable.read(rows, name))
        if (codes < 0).any():
            raise InputError(
                f"{rows.place(codes.argmin())}: {name!r} is between grid points. Give features at "
                "the points, or use Linear.from_function."
            )
        given = given * len(variable) + codes
        wanted = wanted * len(variable) + states.having(name)[1][:, None]
    if "action" in rows:
        given = given * mdp.n_actions + mdp._actions.find(rows.cells("action"), rows.place)
        wanted = wanted * mdp.n_actions + np.arange(mdp.n_actions)
    if (again := pd.Index(given).duplicated()).any():
        raise InputError(
            f"{rows.place(again.argmax())} has the {keys} of an earlier row; keep one."
        )
    found = pd.Index(given).get_indexer(wanted.ravel()).reshape(wanted.shape)
    found = np.broadcast_to(found, mdp.available.shape).copy()
    needed = mdp.available.copy()
    if states.has_final:
        needed[:, -1] = False
        found[:, -1] = found[:, -1] if "action" in rows else -1
    if (missing := needed & (found < 0)).any():
        raise InputError(
            f"{rows.origin} has no row for {mdp._name(*np.argwhere(missing)[0])}. Add one, with "
            "zeros if nothing is paid there."
        )
    values = np.stack([rows.numbers(name) for name in names], -1)
    return np.where(found[..., None] < 0, 0, values[found]), names


def _may_be(name: Any, level: int, key: int) -> bool:
    """Return whether a level of a pandas index may be read as the state, action or next state.

    `name` and `level` are the level's name and position, and `key` is 0, 1 or 2 for those three
    roles. A level with no name, or the role's own, may. One with a name of the user's, such as
    "mileage", must be in the role's position and not be a time; for the next state, its name must
    also start with "next".
    """
    if name is None or column_key(name) == KEYS[key]:
        return True
    if level != key or column_key(name) in _TIMES:
        return False
    return KEYS[key] != "next_state" or column_key(name).startswith("next")


def table(mdp: "MDP", given: Any) -> Any:
    """Convert a user's values by state and action, such as a reward, to floats [..., S, A].

    `given` is an array, a DataFrame, a Series indexed by state and action, a sparse matrix, or a
    list of those. Labelled axes are put in the order of `mdp`. The shape is not checked.
    """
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
    """Convert a user's values by transition to an array [..., N] over the N transitions of `mdp`.

    `given` is such an array, a full array [..., S, A, S'], a sparse matrix or a Series. The second
    result is the full array if that was given, and otherwise None. `what` is what an error calls
    the values.
    """
    shape = mdp.available.shape
    count = mdp._n_transitions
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
    """Return whether `given` is a DataFrame, a Series or a sparse matrix."""
    return isinstance(given, pd.DataFrame | pd.Series) or sparse.issparse(given)


def _from_series(mdp: "MDP", series: pd.Series) -> Ordered:
    """Sort a Series that is indexed by state, action and any next state into the world's order.

    The result's values are [S, A], or [N] for the N transitions if the index has a next state.
    """
    rows = as_numbers("The Series", series)[:, None]
    found = from_index(mdp, series.index, rows, "The Series")
    dtype = np.float32 if series.dtype == np.float32 else np.float64
    return found._replace(values=found.values[..., 0].astype(dtype))


def _by_row_label(mdp: "MDP", series: pd.Series) -> pd.Series:
    """Return a Series with one value for each transition in the order of `mdp.transitions`.

    Its index holds row labels, in any order, of `mdp.transitions` or of the table from which the
    world was read.
    """
    numbers = pd.RangeIndex(mdp._n_transitions)
    index = series.index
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
    if index.is_unique and not either:
        for labels in (source, numbers):
            if labels.is_unique and labels.isin(index).all():
                return series.loc[labels]
    if index.dtype.kind == "i" and index.is_monotonic_increasing:
        return series
    raise InputError(
        "The Series' index does not say which transition each value is for. Index it by state, "
        "action and next_state, or if it is in the order of mdp.transitions, pass its .to_numpy()."
    )
