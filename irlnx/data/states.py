"""Reading the states of decisions from a table, which has one column or one for each variable."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from irlnx.errors import InputError, check_choice
from irlnx.tables.episodes import Log
from irlnx.tables.labels import Labels
from irlnx.tables.variable_labels import VariableLabels
from irlnx.tables.variables import TIME

if TYPE_CHECKING:
    from irlnx.worlds import MDP


def state_columns(mdp: MDP, state: Any) -> dict[str, str]:
    """Check the `state=` of `from_table`, and return each variable's column. Time is left out."""
    columns = {name: name for name in mdp._states.names if name != TIME}
    if isinstance(state, Mapping):
        for name in state:
            check_choice("variable in state=", name, columns)
        return columns | dict(state)
    if state == "state":
        return columns
    if len(columns) > 1:
        first = next(iter(columns))
        raise InputError(
            f"This world's states are read from the columns {list(columns)}. If yours have other "
            f"names, give them as in state={{{first!r}: 'my_column'}}."
        )
    return dict.fromkeys(columns, state)


def last_time(mdp: MDP) -> int | None:
    """Return the horizon of a world, even if it is not `mdp.horizon` because time is a variable."""
    if mdp._states.times is None:
        return mdp.horizon
    return len(mdp._states.having(TIME)[0]) - mdp._states.has_final


def read_states(
    log: Log, mdp: MDP, columns: Mapping[str, str], with_last: bool
) -> tuple[Labels, np.ndarray]:
    """Return the world's labels with any states between grid points, and each row's position.

    `with_last` says whether a row may be the state after the last decision that the horizon allows.
    """
    states = mdp._states
    if not isinstance(states, VariableLabels):
        return states, log.positions(columns["state"], states)
    if states.times is not None and (late := log.time - with_last >= last_time(mdp)).any():
        raise too_late(log.table.place(late.argmax()), last_time(mdp), log.time[late.argmax()])
    return states.read(log.table, columns, log.time)


def too_late(place: str, horizon: Any, time: Any) -> InputError:
    """Return the error for a decision at a `time` that is past the horizon."""
    return InputError(
        f"{place}: the episode is longer than the horizon of {horizon} decisions, since this is "
        f"its time {time}. Raise the horizon, or split the episode."
    )


def read_following(
    log: Log, mdp: MDP, states: Any, columns: Mapping[str, str], is_needed: bool
) -> tuple[Labels, np.ndarray | None]:
    """Read where each episode's last decision led, from columns such as `next_stock`.

    A row whose cells are empty does not say. Nor does a table that lacks those columns, which is an
    error if that `is_needed`.

    Returns:
        The labels `states`, with any new ones between grid points; and each row's next state, with
        -1 where it was not read, or None if no row's was.
    """
    later = {name: f"next_{column}" for name, column in columns.items()}
    if not isinstance(states, VariableLabels):
        later = {"state": "next_state"}
    if not is_needed and not all(column in log.table for column in later.values()):
        return states, None
    is_followed = np.append((np.diff(log.episode) == 0) & (np.diff(log.time) == 1), False)
    rows = ~is_followed & np.any([log.table.stated(column) for column in later.values()], 0)
    if states.times is not None:
        rows &= log.time + 1 < len(states.having(TIME)[0])
    if not rows.any():
        return states, None
    found = np.full(len(rows), -1)
    table = log.table.only(rows)
    if isinstance(states, VariableLabels):
        states, found[rows] = states.read(table, later, log.time[rows] + 1)
    else:
        found[rows] = states.find(table.cells("next_state"), table.place)
    return states, found
