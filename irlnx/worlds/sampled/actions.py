"""The actions of a sampled world as users give them: discrete, in several parts, or continuous."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.kernels.boxes import ActionBox
from irlnx.pytree import is_traced
from irlnx.tables.continuous import checked_box, in_box
from irlnx.tables.labels import Labels, as_list, labels_from
from irlnx.worlds.sampled import screening

if TYPE_CHECKING:
    from irlnx.worlds.sampled.transitions import Transitions

MOST_ACTIONS = 64

NO_ACTION = "(none)"
"""The label of the only action in segments that record none."""


def discrete(given: Any, name: str) -> np.ndarray:
    """Return a trajectory's actions as whole numbers or text, or raise InputError.

    Rows of one number are read as that number. Rows of several whole numbers stay rows.
    """
    values = _as_array(given, name)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 1 and values.dtype.kind not in "bf":
        return values
    if not values.size:
        return values.reshape(0).astype(int)
    if values.dtype.kind not in "biuf" or values.ndim > 2:
        raise InputError(f"{name}: acts must have one label, or a row of numbers, for each step.")
    with np.errstate(invalid="ignore"):
        is_wrong = (values % 1 != 0).reshape(len(values), -1).any(1)
    if is_wrong.any():
        step = is_wrong.argmax()
        raise not_discrete(f"{name}, step {step}", values[step].tolist())
    return values.astype(int)


def not_discrete(place: str, action: Any) -> InputError:
    """Return the error for an `action`, found at `place`, that is no whole number."""
    return InputError(
        f"{place}: the action is {action}. If actions are continuous, pass "
        "action_bounds=(low, high). If they are discrete, number them from 0."
    )


def continuous(given: Any, name: str, bounds: Any) -> np.ndarray:
    """Return a trajectory's actions as floats [n, M] within `bounds`, or raise InputError."""
    values = _as_array(given, name)
    if not values.size:
        return values.reshape(0, 1)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name}: with action_bounds=, acts must be numbers.")
    values = values.reshape(len(values), -1).astype(np.float64)
    box = checked_box(bounds, None, values.shape[1])
    return in_box(box, values, lambda step: f"{name}, step {step}")


def _as_array(given: Any, name: str) -> np.ndarray:
    """Return a trajectory's actions as an array with a first axis of steps."""
    try:
        values = np.asarray(given)
    except ValueError:
        raise InputError(f"{name}: acts is ragged. Give as many numbers for each step.") from None
    if not values.ndim:
        raise InputError(f"{name}: acts must be a list, with an action for each step.")
    return values


def box_of(bounds: Any, points: Any, labels: Any, dimensions: int) -> ActionBox | None:
    """Check the arguments that describe a world's actions, and return their box or None."""
    if bounds is None:
        if points is not None:
            raise InputError("action_points= does nothing without action_bounds=. Add that.")
        return None
    if labels is not None:
        raise InputError("Continuous actions have no labels. Drop actions= or action_bounds=.")
    return checked_box(bounds, points, dimensions)


def as_labelled(seen: np.ndarray, labels: Iterable[Any] | None) -> tuple[np.ndarray, Any]:
    """Return a label for each discrete action of some trajectories, and all labels if known.

    One-hot rows stand for their positions. Other rows, as a MultiDiscrete space gives, become
    tuples, and by default every combination of their entries is an action.
    """
    labels = None if labels is None else as_list("action", labels)
    are_tuples = bool(labels) and all(isinstance(x, tuple | list) for x in labels or ())
    if seen.ndim == 2 and (are_tuples or not _are_one_hot(seen)):
        tuples = pd.MultiIndex.from_arrays(seen.T).to_flat_index().to_numpy()
        return tuples, [tuple(x) for x in labels] if labels else _combinations(seen)
    seen = seen.argmax(1) if seen.ndim == 2 else seen
    if seen.dtype.kind not in "iu":
        return seen, labels
    if labels is None:
        return seen, range(seen.max() + 1) if 0 <= seen.min() <= seen.max() < MOST_ACTIONS else None
    in_words = all(isinstance(x, str) and not x.isdigit() for x in labels)
    if in_words and np.isin(seen, range(len(labels))).all():
        return np.array(labels, object)[seen], labels
    return seen, labels


def _are_one_hot(rows: np.ndarray) -> bool:
    """Return whether each row has a single 1, and zeros elsewhere."""
    return bool(np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all())


def _combinations(rows: np.ndarray) -> list[tuple[int, ...]]:
    """List every combination of the values that each entry of an action takes, in rising order."""
    values = [np.unique(x).tolist() for x in rows.T]
    if (count := math.prod(map(len, values))) > MOST_ACTIONS:
        raise InputError(
            f"The entries of these actions have {count:,} combinations, and the limit is "
            f"{MOST_ACTIONS}. List those that occur in actions=, or pass action_bounds= to take "
            "them as continuous."
        )
    return list(itertools.product(*values))


def labels_of(seen: np.ndarray, given: Any) -> Labels:
    """Return the labels of discrete actions: those `given`, or if that is None, those `seen`.

    Raise InputError if there are fewer than two, if over `MOST_ACTIONS` were seen, or if two that
    were not given look like spellings of one.
    """
    seen = pd.unique(seen)
    if len(seen) > MOST_ACTIONS:
        raise InputError(
            f"There are {len(seen):,} different actions, and the limit is {MOST_ACTIONS}. If they "
            "are amounts, pass action_bounds=(low, high) to take them as continuous."
        )
    labels = labels_from("action", given, seen)
    if given is None:
        screening.check_spellings(labels.index)
    if len(labels) < 2 and list(labels.index) != [NO_ACTION]:
        raise InputError(
            "Only one action occurs, so there is no choice. Add others in extra=. For segments "
            "that raters compare, use SampledWorld.from_table(..., action=None)."
        )
    return labels


def numbered(log: Transitions, given: Any) -> tuple[Transitions, Labels]:
    """Return the log with each discrete action as its position, and the actions' labels.

    `given` lists the labels, or is None. Raise InputError if an action's outcome was never seen.
    """
    seen, given = as_labelled(log.action, given)
    labels = labels_of(seen, given)
    log = log._replace(action=labels.find(seen, lambda i: f"Transition {i}"))
    unseen = np.setdiff1d(range(len(labels)), log.action[log.has_outcome])
    if unseen.size:
        raise InputError(
            f"The outcome of {labels.name(unseen[0])} was never seen. Add transitions that take it "
            "in extra=, or list only the others in actions=."
        )
    return log, labels


def check_box_was_tried(log: Transitions, box: ActionBox) -> None:
    """Raise InputError if some entry of the continuous actions has only one value in the log."""
    tried = log.action[log.has_outcome]
    if not len(tried) or not np.ptp(tried, axis=0).all():
        entry = np.ptp(tried, axis=0).argmin() if len(tried) else 0
        what = "The action" if box.dimensions == 1 else f"Entry {entry} of the action"
        raise InputError(
            f"{what} never varies where an outcome was seen, so nothing shows what it does. Add "
            "transitions with other actions in extra=."
        )


def of_caller(given: Any, count: int, labels: Labels) -> Any:
    """Check the actions at which a caller asks for a reward, and return [n, M] or positions [n].

    There must be `count` of them. A discrete action is given as in the data. If it is traced and
    the `labels` are not numbers, it is given as its position.
    """
    box, acts = labels.box, given if is_traced(given) else np.asarray(given)
    if box is not None:
        width = box.dimensions
    else:
        width = len(labels.index[0]) if isinstance(labels.index[0], tuple) else 1
    if acts.size != count * width or (acts.ndim > 1 and acts.shape != (count, width)):
        raise InputError(
            f"acts has shape {acts.shape}, and {count} observations need "
            f"{[count] if box is None and width == 1 else [count, width]}."
        )
    acts = acts.reshape(count, width)
    if box is not None:
        return acts * 1.0 if is_traced(acts) else in_box(box, acts.astype(float), "acts[{}]".format)
    if not is_traced(acts):
        seen, _ = as_labelled(discrete(acts, "acts"), labels.index)
        return labels.find(seen, "acts[{}]".format)
    return (acts[:, None] == values_of(labels).reshape(len(labels), width)).all(-1).argmax(1)


def values_of(labels: Labels) -> np.ndarray:
    """Return each discrete action as a user's function gets it, [A] or [A, M].

    That is its label if the labels are numbers or rows of them, and otherwise its position.
    """
    values = np.array(labels.index.tolist())
    return values if values.dtype.kind in "biuf" else np.arange(len(labels))
