"""Continuous actions as users give them: their bounds, their values, and their nodes' labels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from irlnx.errors import InputError, check_count
from irlnx.kernels.boxes import FEWEST_POINTS, MOST_DIMENSIONS, ActionBox
from irlnx.tables.labels import Labels

MOST_NODES = 2**15

_FIRST_POINTS = (33, 17, 9)
"""How many nodes a box of one, two or three dimensions has along each, before it is refined."""

_ROUNDING = 1e-6
"""An action may lie outside the box by this share of its size, as float32 can leave it."""

_AT_BOUND, _BAND = 1e-3, 0.01
"""The share of the actions' spread within which one is at a bound; and the share next to it, whose
actions show how many the bound would have."""

_LEAST_SPREAD = 1e-3
"""The least spread, as a share of the range, for which float32 can tell actions from a bound."""


class NodeLabels(Labels):
    """Labels the nodes of a box by their actions: numbers in one dimension, and else tuples.

    Args:
        box: The box.
        entries: The name of the column in which a table has each entry of an action.
        has_end: Whether the nodes are followed by the action `"end"`, which pays a final payment.
    """

    box: ActionBox

    def __init__(self, box: ActionBox, entries: Sequence[str], has_end: bool = False) -> None:
        self.kind = "action"
        self.box = box
        self.entries = tuple(entries)
        self.has_end = has_end

    @functools.cached_property
    def index(self) -> pd.Index:
        """The action at each node."""
        nodes = self.box.nodes
        labels = (
            nodes[:, 0].tolist() if self.box.dimensions == 1 else list(map(tuple, nodes.tolist()))
        )
        return pd.Index(labels + ["end"] * self.has_end, tupleize_cols=False)

    def __len__(self) -> int:
        return self.box.size + self.has_end

    def __hash__(self) -> int:
        return len(self)

    def __eq__(self, other: object) -> bool:
        """Return whether `other` has the same nodes, whichever of its bounds are clipped."""
        if not isinstance(other, NodeLabels) or len(other) != len(self):
            return False
        return (self.box.low, self.box.high) == (other.box.low, other.box.high)

    @property
    def names(self) -> list[str]:
        return list(self.entries)

    def columns(self, positions: np.ndarray) -> dict[str, Any]:
        nodes = np.pad(self.box.nodes, ((0, 1), (0, 0)), constant_values=np.nan)
        return dict(zip(self.entries, nodes[positions].T, strict=True))

    def finer(self) -> Self:
        """Return the labels of the same box with more nodes."""
        return type(self)(self.box.finer(), self.entries, self.has_end)

    @property
    def of_decisions(self) -> "TakenAction":
        return TakenAction(self.box, self.entries)


class TakenAction(Labels):
    """The one label of decisions with continuous actions, which stands for whatever was taken.

    The decisions hold the actions themselves. So they suit the box with any number of nodes.

    Args:
        box: The box, which says at which bounds these decisions were clipped.
        entries: As for `NodeLabels`.
    """

    box: ActionBox

    def __init__(self, box: ActionBox, entries: Sequence[str]) -> None:
        super().__init__("action", ["taken"], 1)
        self.box = box
        self.entries = tuple(entries)

    def __hash__(self) -> int:
        return 1

    def __eq__(self, other: object) -> bool:
        """Return whether `other` is of a box with the same bounds."""
        if not isinstance(other, TakenAction):
            return False
        return (self.box.low, self.box.high) == (other.box.low, other.box.high)

    def seen_in(self, actions: Float[np.ndarray, "n M"]) -> Self:
        """Return the label with the bounds marked as clipped at which these actions pile up."""
        distances = (self.box.scaled(actions).T + 1) / 2
        clipped = tuple((_clipped_within(x), _clipped_within(1 - x)) for x in distances)
        clipped = clipped if np.any(clipped) else ()
        return type(self)(dataclasses.replace(self.box, clipped=clipped), self.entries)


def _clipped_within(distances: Float[np.ndarray, " n"]) -> float:
    """Return how near a bound an action must be to count as clipped, or 0 if none pile up there.

    That and the `distances` from the bound are shares of the range. A pile is far more actions than
    the number next to it suggests. Rounded actions are at the bound half as often as at the next
    value, and that is no pile.
    """
    apart = distances[distances > 0]
    spread = 3 * np.quantile(apart, 0.9) if apart.size else 1.0
    # It is a power of ten, so that data of one kind share their box, and so compiled code.
    spread = 10 ** np.ceil(np.log10(np.clip(spread, _LEAST_SPREAD, 1)))
    reach = _AT_BOUND * spread
    inside = distances[distances > reach]
    nearest = inside.min(initial=1)
    band = max(_BAND * spread, nearest)
    expected = np.sum(inside <= band * (1 + _ROUNDING)) * max(reach, nearest / 2) / band
    return float(reach) if len(distances) - len(inside) > 3 * expected + 2 else 0.0


def checked_box(bounds: Any, points: Any, dimensions: int | None = None) -> ActionBox:
    """Check a user's `action_bounds=` and `action_points=`, and return their box.

    Bounds that are single numbers hold for each of the `dimensions`, if those are known.
    """
    pair = (bounds.low, bounds.high) if hasattr(bounds, "low") else bounds
    try:
        low, high = (
            np.ravel(x) for x in np.broadcast_arrays(*(np.asarray(x, float) for x in pair))
        )
    except (TypeError, ValueError):
        raise InputError(
            f"action_bounds is {bounds!r}. Pass (low, high), each a number or a list with one for "
            "each entry of an action; or pass an environment's action_space."
        ) from None
    if len(low) == 1 and dimensions:
        low, high = low.repeat(dimensions), high.repeat(dimensions)
    if max(len(low), dimensions or 0) > MOST_DIMENSIONS:
        raise InputError(
            f"These actions have {max(len(low), dimensions or 0)} dimensions, and the limit is "
            f"{MOST_DIMENSIONS}, since the integral over them needs a lattice. Keep the entries "
            "that matter most, or cluster the actions into up to 64 discrete ones."
        )
    if dimensions not in (None, len(low)):
        raise InputError(
            f"action_bounds has {len(low)} entries, and the actions have {dimensions}. Pass (low, "
            "high), each with a number for each entry."
        )
    if not (is_sound := np.isfinite(high - low) & (low < high)).all():
        i = is_sound.argmin()
        raise InputError(
            f"action_bounds runs from {low[i]:g} to {high[i]:g} in entry {i}. Pass (low, high), "
            "with finite bounds and the lower first. For an action with no bound, pick one that "
            "is well beyond any that was taken."
        )
    count = _FIRST_POINTS[len(low) - 1]
    if points is not None:
        most = round(MOST_NODES ** (1 / len(low)))
        count = check_count("action_points", points, FEWEST_POINTS, most)
    return ActionBox(tuple(low.tolist()), tuple(high.tolist()), count, (), points is None)


def entry_names(dimensions: int) -> list[str]:
    """Return the default names of an action's entries: `action`, or `action0`, `action1`, ..."""
    return ["action"] if dimensions == 1 else [f"action{i}" for i in range(dimensions)]


def action_columns(box: ActionBox | None, action: Any) -> list[str]:
    """Check the `action=` of `Demonstrations.from_table`, and return the columns that it names."""
    dimensions = 1 if box is None else box.dimensions
    if action == "action":
        return entry_names(dimensions)
    columns = [] if action is None else [action] if isinstance(action, str) else list(action)
    if action is not None and len(columns) != dimensions:
        raise InputError(
            f"action= names {len(columns)} columns, and this world's actions need {dimensions}."
        )
    return columns


def in_box(
    box: ActionBox, actions: Float[np.ndarray, "n M"], place: Callable[[Any], str]
) -> Float[np.ndarray, "n M"]:
    """Return the actions, or raise InputError if one is outside the box by more than rounding.

    `place(i)` says where action i came from.
    """
    slack = _ROUNDING * (np.abs(box.low) + np.abs(box.high))
    is_inside = (actions >= box.low - slack) & (actions <= box.high + slack)
    if not is_inside.all():
        row, i = np.argwhere(~is_inside)[0]
        what = "the action" if box.dimensions == 1 else f"entry {i} of the action"
        remedy = "Widen the bounds or, if the environment clipped it, clip it with np.clip."
        raise InputError(
            f"{place(row)}: {what} is {actions[row, i]:g}, and action_bounds runs from "
            f"{box.low[i]:g} to {box.high[i]:g}. "
            + (remedy if np.isfinite(actions[row, i]) else "Fill it in, or leave that step out.")
        )
    return actions.clip(box.low, box.high)
