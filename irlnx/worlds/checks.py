"""Checks on the parts of an MDP. None of them makes a sparse world dense."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx import memory
from irlnx.errors import InputError
from irlnx.tables.labels import Labels

SUM_TOLERANCE = 1e-5
"""How far from 1 probabilities may sum and be taken for rounding, as in float32."""

_BYTES_PER_PAIR = 100


def as_numbers(name: str, value: Any) -> np.ndarray:
    """Return `value` as a new float64 array, or raise InputError that calls it `name`."""
    try:
        return np.array(value, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers ({error}).") from None


def check_shape(name: str, array: Any, shape: tuple[int, ...], meaning: str) -> None:
    """Raise InputError unless `array` has `shape`, which `meaning` spells out, as "[S, A]"."""
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}; it must be {meaning} = {shape}.")


def check_size(n_states: int, n_actions: int, labelled: bool = False) -> None:
    """Raise `TooLargeError` if a world's arrays [S, A] would not fit in memory at this size.

    `labelled` only changes the message's advice. It says that the states were counted from labels,
    so that gaps in their ids cannot be the cause.
    """
    remedy = "If each state has actions of its own, number them from 0 within each state."
    if not labelled:
        remedy = f"If ids have gaps, use MDP.from_table, which takes them as labels. {remedy}"
    what = f"A world of {n_states:,} states and {n_actions:,} actions"
    memory.require(_BYTES_PER_PAIR * n_states * n_actions, what, remedy, host=True)


def terminal_mask(terminal: Any, states: Labels, what: str = "terminal") -> np.ndarray:
    """Convert a user's `terminal=` argument to a bool [S] that marks the terminal states.

    It may be such a mask, also of 0 and 1; one or several labels of `states`; or None for no state.
    `what` is the argument's name in a message.
    """
    mask = np.zeros(len(states), bool)
    if terminal is None:
        return mask
    if isinstance(terminal, pd.Series) and (
        pd.api.types.is_bool_dtype(terminal)
        or (len(terminal) == len(states) and terminal.isin([0, 1]).all())
    ):
        terminal = states.aligned(terminal).to_numpy(bool)
    if isinstance(terminal, list | tuple | set) and any(isinstance(x, tuple) for x in terminal):
        mask[states.find(list(terminal), lambda _: what)] = True
        return mask
    if isinstance(terminal, Mapping):
        raise InputError(f"{what} must be a list of labels or a bool [S], not {terminal!r}.")
    given = np.atleast_1d(list(terminal) if isinstance(terminal, set) else terminal)
    if given.dtype == bool:
        check_shape(what, given, mask.shape, "[S]")
        return given.copy()
    # A label for every state would leave nothing to decide, so this is a mask of 0 and 1.
    if given.shape == mask.shape and given.dtype.kind in "iuf" and np.isin(given, (0, 1)).all():
        return given.astype(bool)
    mask[states.find(given.ravel(), lambda _: what)] = True
    return mask


def available_mask(
    available: Any, terminal: np.ndarray, states: Labels, actions: Labels
) -> np.ndarray:
    """Return a caller's `available` as a checked bool [S, A], false in terminal states.

    None means that every action is available.
    """
    shape = (len(states), len(actions))
    available = available.toarray() if sparse.issparse(available) else available
    available = actions.aligned(states.aligned(available), -1)
    mask = np.ones(shape) if available is None else as_numbers("available", available)
    check_shape("available", mask, shape, "[S, A]")
    if not np.isin(mask, (0, 1)).all():
        raise InputError("available must hold only True and False.")
    return mask.astype(bool) & ~terminal[:, None]


def check_every_state_acts(available: np.ndarray, terminal: np.ndarray, states: Labels) -> None:
    """Raise InputError if all states are terminal, or one that is not has no action."""
    if terminal.all():
        raise InputError("Every state is terminal, so there is nothing to decide. Check terminal=.")
    stuck = np.flatnonzero(~available.any(1) & ~terminal)
    if stuck.size:
        labels = states.index[stuck[:5]].tolist()
        remedy = f"add {labels} to terminal=" if terminal.any() else f"pass terminal={labels}"
        more = f" {len(stuck) - 5:,} more states have none." if len(stuck) > 5 else ""
        raise InputError(
            f"Non-terminal {states.name(stuck[0])} has no available action. Give it one, or if "
            f"episodes end there, {remedy}.{more} In a network whose trips each have a goal, pass "
            "dead_ends=True to MDP.from_table."
        )


def initial_distribution(initial: Any, terminal: np.ndarray, states: Labels) -> np.ndarray:
    """Return a caller's `initial` as a checked distribution [S].

    It may be a distribution, one label, a mapping from labels to probabilities, or None for a
    uniform distribution over the states that are not terminal. An episode has at least one
    decision, so the result is conditioned on not starting in a terminal state.
    """
    if initial is None:
        return ~terminal / np.sum(~terminal)
    if np.isscalar(initial) or (isinstance(initial, tuple) and initial in states.index):
        initial = {initial: 1.0}
    elif isinstance(initial, pd.Series):
        whole = len(initial) == len(states)
        initial = states.aligned(initial) if whole else initial.to_dict()
    if isinstance(initial, Mapping):
        weights = np.zeros(len(states))
        at = states.find(list(initial), lambda _: "initial")
        weights[at] = as_numbers("initial", list(initial.values()))
    else:
        weights = as_numbers("initial", initial)
    check_shape("initial", weights, terminal.shape, "[S]")
    check_probabilities(weights, lambda s: f"The initial probability of {states.name(s)}")
    if abs(weights.sum() - 1) > SUM_TOLERANCE:
        raise InputError(f"initial sums to {weights.sum():.8g}, not 1. Divide it by its sum.")
    if not weights[~terminal].any():
        raise InputError("initial starts every episode in a terminal state; start somewhere else.")
    weights = np.where(terminal, 0, weights)
    return normalised(weights, weights.sum())


def normalised(chances: np.ndarray, sums: Any) -> np.ndarray:
    """Divide the probabilities `chances` by their `sums`, and cap the result at 1.

    A sum within 1e-14 of 1 is taken to be 1, so that normalising twice changes nothing.
    """
    return np.minimum(chances / np.where(np.abs(sums - 1) < 1e-14, 1, sums), 1)


def check_probabilities(values: np.ndarray, place: Callable[[Any], str]) -> None:
    """Raise InputError if a value is negative, infinite or NaN. `place(i)` names entry i."""
    bad = np.flatnonzero(~(np.isfinite(values) & (values >= 0)))
    if bad.size:
        raise InputError(f"{place(bad[0])} is {values[bad[0]]:g}; it must lie in [0, 1].")


def dense_layout_hint(p: np.ndarray) -> str:
    """Return a sentence for an error message if the transition array `p` looks transposed.

    Its axes should be [S, A, S']. The sentence names the `transpose` that would put them so. Return
    "" if they look right, or match no other common layout.
    """
    if p.ndim != 3:
        return ""

    def sums_to_one(axis: int) -> bool:
        """Return whether each sum of `p` along `axis` is 1 or 0, and not all of them are 0."""
        sums = p.sum(axis)
        return bool(sums.any() and (np.isclose(sums, 1, atol=SUM_TOLERANCE) | (sums == 0)).all())

    layouts = [
        (p.shape[0] != p.shape[1] == p.shape[2], "[A, S, S']", (1, 0, 2)),
        (p.shape[0] == p.shape[2] and sums_to_one(0), "[S', A, S]", (2, 1, 0)),
        (p.shape[0] == p.shape[1] and sums_to_one(1), "[S, S', A]", (0, 2, 1)),
        (p.shape[0] == p.shape[1] and sums_to_one(0), "[S', S, A]", (1, 2, 0)),
    ]
    for fits, layout, order in layouts:
        if fits and not (p.shape[0] == p.shape[2] and sums_to_one(2)):
            return f" P looks transposed, as {layout}: pass P.transpose{order}."
    return ""
