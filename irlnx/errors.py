"""What irlnx raises and warns of."""

import difflib
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """Input that irlnx refuses. The message names the cause, the place and a remedy."""


class ConvergenceError(RuntimeError):
    """A solve that did not reach its tolerance, or a value that overflowed."""


class ConvergenceWarning(UserWarning):
    """A fit that stopped short of an optimum. Its result says why."""


def choices(given: object, known: Iterable[object], most: int = 12) -> str:
    """A sentence that lists what is allowed, led by the nearest match to `given`."""
    names = [str(name) for name in known]
    close = difflib.get_close_matches(str(given), names[:10_000], n=1)
    listing = ", ".join(map(repr, names[:most])) + (", ..." if len(names) > most else "")
    return (f"Did you mean {close[0]!r}? " if close else "") + f"Choose from: {listing}."


def check_choice(name: str, given: object, known: Iterable[object]) -> None:
    """Refuse a value of the option `name` that is not among `known`."""
    known = list(known)
    if given not in known:
        raise InputError(f"Unknown {name} {given!r}. {choices(given, known)}")


def check_type(name: str, given: object, kind: Any, wanted: str) -> None:
    """Refuse an argument that is no instance of `kind`. `wanted` describes one that is."""
    if not isinstance(given, kind):
        raise InputError(f"{name} must be {wanted}, not {type(given).__name__}.")


def check_count(name: str, given: object, least: int = 1, most: int | None = None) -> int:
    """`given` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(given, bool) or not hasattr(given, "__index__") or given.__index__() < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {given!r}.")
    if most is not None and given.__index__() > most:
        raise InputError(f"{name} is {given.__index__():,}, and the limit is {most:,}. Lower it.")
    return given.__index__()


def is_number(value: object) -> bool:
    """Tell whether `value` is one number, of Python's or in an array with no axes."""
    return hasattr(value, "__float__") and not getattr(value, "ndim", 0)


def check_chance(name: str, value: float) -> float:
    """`value`, if it is a probability."""
    if not is_number(value) or not 0 <= value <= 1:
        raise InputError(f"{name} is {value}; it must be one number in [0, 1].")
    return value
