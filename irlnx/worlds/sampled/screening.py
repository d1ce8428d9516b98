"""Slips in a log that would otherwise pass for dynamics."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from irlnx.errors import InputError
from irlnx.tables.labels import look_alikes
from irlnx.worlds.sampled.transitions import Transitions

_FAR = 20
"""A gap in a coordinate's values is suspect if it is this many times the range of most of them."""

_FEWEST = 10
"""Distinct values that make a range."""


def warn_of_outliers(log: Transitions, names: Sequence[str]) -> None:
    """Warn if a coordinate has a value far from the rest, such as -999 for a missing one.

    Such a value would dominate any fit. `names` has a name for each coordinate.
    """
    for name, column in zip(names, log.observation.T, strict=True):
        values = np.unique(column)
        if len(values) <= _FEWEST:
            continue
        low, high = np.quantile(values, [0.1, 0.9])
        gaps = np.diff(values)
        if gaps[at := gaps.argmax()] > _FAR * (high - low):
            far = values[at] if values[at + 1] <= low else values[at + 1]
            row = np.argmax(column == far)
            warnings.warn(
                f"{name!r} is {far:g} in decision {row:,}, counting from 0, where most of its "
                f"values lie between {low:.3g} and {high:.3g}. So far out, it can decide the whole "
                "fit. If it is a slip or a code for no value, correct it or drop its episode.",
                stacklevel=4,
            )


def check_spellings(actions: Iterable[object]) -> None:
    """Raise InputError if two actions' labels differ only in case, width or a closing mark."""
    actions = list(actions)
    if pair := look_alikes(actions):
        raise InputError(
            f"The actions {actions[pair[0]]!r} and {actions[pair[1]]!r} look like one, spelt in "
            "two ways. Correct that, or if they do differ, list every action in actions=."
        )
