"""Transition probabilities in the forms that users hold them, as entries of a matrix [S * A, S]."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.errors import InputError
from irlnx.tables.labels import Labels, as_list, as_typed, labels_from
from irlnx.tables.reader import Source, read_table
from irlnx.tables.table import Table
from irlnx.worlds import checks

Names = Iterable[Any] | None


class Entries(NamedTuple):
    """Transition probabilities and labels as read from a user, before an `MDP` is built of them.

    Attributes:
        matrix: Its row s * A + a is P[s, a].
        states: The states' labels.
        actions: The actions' labels.
        listed: The pairs [S, A] that the source has, if it can leave any out.
        hint: What may be wrong if probabilities do not sum to 1.
        place: Says where the i-th entry came from.
        rows: The label of each entry's row, if they came from a DataFrame.
    """

    matrix: sparse.coo_array
    states: Labels
    actions: Labels
    listed: np.ndarray | None = None
    hint: str = ""
    place: Callable[[Any], str] = lambda _: ""
    rows: pd.Index | None = None


def from_dense(P: Any, states: Names, actions: Names) -> Entries:
    """Convert a dense array of transition probabilities P[S, A, S'] to sparse `Entries`.

    `states` and `actions` are the labels, or None for 0, 1, 2, .... The shape is checked, but the
    probabilities are not.
    """
    if sparse.issparse(P) or is_list_of_matrices(P):
        raise InputError("P is a sparse matrix, or several; pass it to MDP.from_sparse.")
    p = checks.as_numbers("P", P)
    hint = checks.dense_layout_hint(p)
    if p.ndim != 3 or p.shape[0] != p.shape[2] or not p.size:
        raise InputError(f"P has shape {p.shape}; it must be [S, A, S'].{hint}")
    labels = Labels("state", states, p.shape[0]), Labels("action", actions, p.shape[1])
    if isinstance(P, list | tuple) and isinstance(P[0], pd.DataFrame):
        p = np.array([labels[0].aligned(labels[1].aligned(part), 1) for part in P], float)
    return Entries(sparse.coo_array(p.reshape(-1, len(p))), *labels, hint=hint)


def by_period(P: Any, states: Names, actions: Names) -> list[Entries]:
    """Convert a dense array P[T, S, A, S'] to `Entries` for each time. Any other `P` gives none."""
    if sparse.issparse(P) or is_list_of_matrices(P) or checks.as_numbers("P", P).ndim != 4:
        return []
    states, actions = (None if x is None else as_list("label", x) for x in (states, actions))
    return [from_dense(period, states, actions) for period in P]


def from_sparse(matrix: Any, states: Names, actions: Names, pairs: Any) -> Entries:
    """Convert sparse transition probabilities to `Entries`, adding up any repeated entries.

    `matrix` is [S * A, S], or a list with a matrix [S, S] for each action. If `pairs` is (state
    indices, action indices), it has a row for each of those pairs only. `states` and `actions` are
    the labels, or None for 0, 1, 2, ....
    """
    listed = None
    if pairs is not None:
        matrix, listed = _spread(matrix, pairs)
    elif is_list_of_matrices(matrix):
        matrix = by_pair(matrix)
    if not sparse.issparse(matrix):
        raise InputError(
            "from_sparse takes a SciPy sparse matrix, or a list with one for each action; else use "
            "MDP.from_dense."
        )
    if matrix.ndim != 2 or 0 in matrix.shape or matrix.shape[0] % matrix.shape[1]:
        transposed = matrix.ndim == 2 and 0 < matrix.shape[0] < matrix.shape[1]
        raise InputError(
            f"The matrix has shape {matrix.shape}; it must be [S * A, S]."
            + (" It looks transposed: pass matrix.T." if transposed else " Or pass pairs=.")
        )
    rows, n_states = matrix.shape
    checks.check_size(n_states, rows // n_states)
    labels = Labels("state", states, n_states), Labels("action", actions, rows // n_states)
    entries = sparse.csr_array(matrix, dtype=np.float64, copy=True)
    entries.sum_duplicates()
    return Entries(entries.tocoo(), *labels, listed)


def is_list_of_matrices(given: Any) -> bool:
    """Return whether `given` is a list, or an array of objects, that holds a sparse matrix."""
    listed = isinstance(given, list | tuple) or getattr(given, "dtype", None) == np.object_
    return listed and any(map(sparse.issparse, given))


def by_pair(matrices: Any) -> sparse.csr_array:
    """Interleave a transition matrix [S, S] for each action into one sparse matrix [S * A, S].

    Row s * A + a of the result is row s of `matrices[a]`.
    """
    shapes = {getattr(x, "shape", ()) for x in matrices}
    shape = max(shapes, default=())
    if len(shapes) != 1 or shape[:1] != shape[1:]:
        raise InputError(
            f"A list needs a matrix [S, S] for each action, and these have shapes {shapes}."
        )
    stacked = sparse.csr_array(sparse.vstack([sparse.csr_array(x) for x in matrices]))
    return stacked[np.arange(stacked.shape[0]).reshape(len(matrices), -1).T.ravel()]


def _spread(matrix: Any, pairs: Any) -> tuple[sparse.coo_array, np.ndarray]:
    """Expand a transition matrix with rows for some state-action pairs to all S * A rows.

    `pairs` is (state indices, action indices), with an entry for each row of `matrix`. Return the
    matrix [S * A, S], whose other rows are zero, and a mask [S, A] of the pairs that were given.
    """
    entries = sparse.coo_array(
        matrix if sparse.issparse(matrix) else checks.as_numbers("P", matrix)
    )
    count, n_states = entries.shape[0], entries.shape[-1]
    at = checks.as_numbers("pairs", pairs)
    whole = np.all((at >= 0) & (at % 1 == 0))
    if at.shape != (2, count) or entries.ndim != 2 or not whole or at[0].max() >= n_states:
        raise InputError(
            f"pairs must be (states, actions): two lists of positions, with one for each of the "
            f"matrix's {count} rows, and states from 0 to {n_states - 1}."
        )
    n_actions = int(at[1].max()) + 1
    checks.check_size(n_states, n_actions)
    pair = (at[0] * n_actions + at[1]).astype(np.int64)
    repeated = pd.Index(pair).duplicated()
    if repeated.any():
        row = repeated.argmax()
        raise InputError(f"Row {row} repeats the pair {at[:, row].astype(int).tolist()}; keep one.")
    listed = np.zeros((n_states, n_actions), bool)
    listed.flat[pair] = True
    shape = listed.size, n_states
    return sparse.coo_array((entries.data, (pair[entries.row], entries.col)), shape), listed


def from_table(source: Source, states: Names, actions: Names, time: str | None) -> list[Entries]:
    """Read a table of state, action, next_state and any probability into sparse `Entries`.

    `states` and `actions` list the labels in order, or are None to take them from the table. With
    no column of probabilities, each is 1. Raise InputError if a transition has two rows.

    If `time` names a column, the result has the entries of each time. Otherwise it has one item.
    """
    columns = ("state", "action", "next_state")
    table = read_table(source, [*columns, *filter(None, [time])], ["probability", "time"])
    state, action, target = map(table.cells, columns)
    labels = (
        labels_from("state", states, [*as_typed(state.unique()), *as_typed(target.unique())]),
        labels_from("action", actions, action.unique()),
    )
    shape = len(labels[0]), len(labels[1])
    checks.check_size(*shape, labelled=True)
    pair = labels[0].find(state, table.place) * shape[1]
    pair += labels[1].find(action, table.place)
    lands = labels[0].find(target, table.place)
    times = np.zeros(len(table), int) if time is None else _times(table, time)
    key = (times * shape[0] * shape[1] + pair) * shape[0] + lands
    if (again := pd.Index(key).duplicated()).any():
        row = again.argmax()
        by_time = " If they hold at different times, pass time='time'."
        raise InputError(
            f"{table.place(row)} is a duplicate of {table.place(np.argmax(key == key[row]))}: "
            "the same state, action and next_state. Keep one, with their total probability. If "
            "they pay differently, give each its own next_state."
            + (by_time if time is None and "time" in table else "")
        )
    weighted = "probability" in table
    probability = table.numbers("probability") if weighted else np.ones(len(table))
    hint = "" if weighted else " With no 'probability' column, each row counts as certain."
    if time is None and "time" in table:
        hint = " If the transitions change with time, pass time='time'." + hint
    is_labelled = isinstance(source, pd.DataFrame) and source.index.nlevels == 1

    def entries(rows: np.ndarray) -> Entries:
        listed = np.zeros(shape, bool)
        listed.flat[pair[rows]] = True
        return Entries(
            sparse.coo_array(
                (probability[rows], (pair[rows], lands[rows])), (listed.size, shape[0])
            ),
            *labels,
            listed,
            hint,
            lambda row: f" ({table.place(rows[row])})",
            source.index if is_labelled else None,  # type: ignore[union-attr]
        )

    order = np.argsort(times, kind="stable")
    return [entries(rows) for rows in np.split(order, np.flatnonzero(np.diff(times[order])) + 1)]


def _times(table: Table, column: str) -> np.ndarray:
    """Return a column of times as integers, or raise InputError unless they are 0, 1, 2, ...."""
    times = table.numbers(column)
    distinct = np.unique(times)
    if (wrong := distinct != np.arange(len(distinct))).any():
        row = np.argmax(times == distinct[wrong.argmax()])
        raise InputError(
            f"{table.place(row)}: {column!r} is {times[row]:g}, and no row has the time "
            f"{wrong.argmax()}. Number the times 0, 1, 2, ..., with none left out."
        )
    return times.astype(np.int64)
