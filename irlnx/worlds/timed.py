"""Making time a variable of a world that is given as tables or arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx import memory
from irlnx.errors import InputError
from irlnx.pytree import array_module, as_floats
from irlnx.tables.continuous import NodeLabels
from irlnx.tables.labels import Labels
from irlnx.tables.variable_labels import VariableLabels
from irlnx.tables.variables import TIME, Encoding, Variable
from irlnx.worlds import checks
from irlnx.worlds.entries import Entries
from irlnx.worlds.tabular import MDP

FINAL_ACTION = "end"
"""The label of the action on which a final payment is made."""

_BYTES_PER_ENTRY = 150
"""About how much memory it takes to build a world, for each pair and each transition."""


def time_variable(horizon: int, final: bool) -> Variable:
    """Return the variable for the time. With `final` payments it has a value after the horizon."""
    return Variable(TIME, pd.RangeIndex(horizon + final))


def with_final_action(actions: Labels) -> Labels:
    """Return these actions followed by the one on which a final payment is made."""
    if isinstance(actions, NodeLabels):
        return NodeLabels(actions.box, actions.entries, has_end=True)
    if actions.holds(FINAL_ACTION):
        raise InputError(
            f"With final=True, the action {FINAL_ACTION!r} is the step on which the final payment "
            "is made. Give your own action another name."
        )
    return Labels("action", [*actions.index, FINAL_ACTION], len(actions) + 1)


def of_world(mdp: MDP, horizon: int, final: bool) -> MDP:
    """Build a world with time as a variable, from one that is the same at all times."""
    if mdp._believed is not None:
        raise InputError("Use with_time on both worlds first, and then with_belief.")
    period = Entries(mdp.matrix.tocoo(), mdp._states, mdp._actions)
    starts_anywhere = not np.ptp(mdp.initial[~mdp.terminal])
    initial = None if starts_anywhere else mdp.initial
    return of_periods([period] * horizon, mdp.terminal, mdp.available, initial, final)


def of_periods(
    periods: Sequence[Entries], terminal: Any, available: Any, initial: Any, final: bool = False
) -> MDP:
    """Build a world whose states are the pairs of a time and a state that can be reached.

    Args:
        periods: The transitions at each time. Only the rows of states that can be reached are read.
        terminal: As for `MDP.from_dense`.
        available: A bool [S, A] or [T, S, A]. By default it is what each period lists.
        initial: As for `MDP.from_dense`. If it is None, a state is also kept at any time at which
            it has an action.
        final: Whether there is one more step after an episode's last decision.
    """
    base, actions = periods[0].states, periods[0].actions
    count = len(base)
    is_over = checks.terminal_mask(terminal, base)
    by_time = _by_time(available, len(periods))
    start = None if initial is None else checks.initial_distribution(initial, is_over, base)
    here = np.zeros(0, int) if start is None else np.flatnonzero(start)
    n_actions = len(actions) + final

    # The states at each time, and where they lead. A next state's key is time * S + state.
    keys, masks, moves = [], [], []
    n_states = n_moves = 0
    for time, period in enumerate(periods):
        if time == 0 or period is not periods[time - 1] or by_time[time] is not by_time[time - 1]:
            given = period.listed if by_time[time] is None else by_time[time]
            offered = checks.available_mask(given, is_over, base, actions)
            matrix = sparse.csr_array(period.matrix)
            matrix.eliminate_zeros()
        if start is None:
            here = np.union1d(here, np.flatnonzero(offered.any(1)))
        row, action = np.nonzero(offered[here])
        found = matrix[here[row] * len(actions) + action].tocoo()
        pair = (n_states + row[found.row]) * n_actions + action[found.row]
        keys.append(time * count + here)
        masks.append(offered[here])
        moves.append((pair, (time + 1) * count + found.col.astype(np.int64), found.data))
        n_states += len(here)
        n_moves += found.nnz
        _check_size(n_states, n_states * n_actions + n_moves)
        here = np.unique(found.col).astype(np.int64)
    if final:
        keys.append(len(periods) * count + here)
        masks.append(np.zeros((len(here), len(actions)), bool))

    encoding = Encoding([time_variable(len(periods), final), Variable("state", base.index)])
    states = VariableLabels(encoding, np.concatenate(keys), has_end=True, has_final=final)
    end = len(states.keys)
    mask = np.concatenate([*masks, np.zeros((1, len(actions)), bool)])
    ended = np.append(is_over[states.keys % count] | (states.keys >= len(periods) * count), True)
    pair, following, probability = map(np.concatenate, zip(*moves, strict=True))
    target = np.searchsorted(states.keys, following)  # One past the last time sorts to the end.
    if final:
        pays = np.flatnonzero(ended[:end])
        mask = np.column_stack([mask, np.append(ended[:end], False)])
        pair = np.concatenate([pair, (pays + 1) * n_actions - 1])
        target = np.concatenate([target, np.full(len(pays), end)])
        probability = np.concatenate([probability, np.ones(len(pays))])
        ended = np.arange(len(states)) == end
        actions = with_final_action(actions)

    first = np.zeros(len(states))
    at_start = masks[0].any(1)
    first[: len(keys[0])] = at_start / max(at_start.sum(), 1) if start is None else start[keys[0]]
    checks.check_probabilities(
        probability, lambda i: f"A probability from {_at(states, pair, i, n_actions)}"
    )
    matrix = sparse.csr_array((probability, (pair, target)), (mask.size, len(states)))
    entries = Entries(matrix.tocoo(), states, actions, hint=periods[0].hint)
    return MDP._build(entries, ended, mask, first, None)


def _at(states: Labels, pair: np.ndarray, entry: Any, n_actions: int) -> str:
    """Name the state from which the transition numbered `entry` starts."""
    return states.name(pair[entry] // n_actions)


def _by_time(available: Any, horizon: int) -> list[Any]:
    """Return a caller's `available` for each time. It is the same for all unless it has 3 axes."""
    if available is None or sparse.issparse(available) or np.ndim(available) != 3:
        return [available] * horizon
    if len(available) != horizon:
        raise InputError(f"available covers {len(available)} times, and the world has {horizon}.")
    return list(available)


def _check_size(n_states: int, n_entries: int) -> None:
    """Raise `TooLargeError` if a world with this many pairs and transitions would not fit."""
    what = f"A world of at least {n_states:,} pairs of a time and a state"
    remedy = "Use a shorter horizon, or fewer starting states in initial=."
    memory.require(_BYTES_PER_ENTRY * n_entries, what, remedy, host=True)


def base_shape(mdp: MDP) -> tuple[int, int, int] | None:
    """Return T, S and A as they were before time became a variable, or None if it never did."""
    states: Any = mdp._states
    if states.names != [TIME, "state"]:
        return None
    times, count = map(len, states.encoding.variables.values())
    return times - states.has_final, count, mdp.n_actions - states.has_final


def spread(mdp: MDP, values: Any, final: Any = None) -> Any:
    """Give each pair of a time and a state its entries of an array by state, and perhaps by time.

    Args:
        mdp: A world from tables or arrays, in which time is a variable.
        values: [S, A], or [..., T, S, A].
        final: The final payments, [S] or [..., T + 1, S], if there are any.

    Returns:
        An array [..., pairs, A], with a column more if the world has final payments.
    """
    shape = base_shape(mdp)
    if shape is None:
        raise InputError(
            "This is for a world from tables or arrays in which time is a variable. Use "
            "mdp.with_time() first. In a world from a function, use rewards.Linear.from_function."
        )
    states: Any = mdp._states
    values = as_floats(values)
    if values.shape != shape[1:] and values.shape[-3:] != shape:
        raise InputError(f"The reward has shape {values.shape}; it must be [T, S, A] = {shape}.")
    time = np.minimum(states.times, shape[0])
    state = states.having("state")[1]
    found = (
        values[state] if values.ndim == 2 else values[..., np.minimum(time, shape[0] - 1), state, :]
    )
    if final is not None and not states.has_final:
        raise InputError("This world has no final payments. Make it with with_time(final=True).")
    if states.has_final:
        final = as_floats(np.zeros(shape[1], values.dtype) if final is None else final)
        if final.shape != shape[1:2] and final.shape[-2:] != (shape[0] + 1, shape[1]):
            raise InputError(
                f"final has shape {final.shape}; it must be [S] = [{shape[1]}], or by time "
                f"[T + 1, S] = [{shape[0] + 1}, {shape[1]}]."
            )
        paid = final[state] if final.ndim == 1 else final[..., time, state]
        xp = array_module(found, paid)
        lead = np.broadcast_shapes(found.shape[:-1], paid.shape)
        parts = xp.broadcast_to(found, (*lead, shape[2])), xp.broadcast_to(paid, lead)[..., None]
        found = xp.concatenate(parts, -1)
    return array_module(found).where(mdp.available, found, 0)
