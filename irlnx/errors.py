"""irlnx's exceptions and warnings, and the checks on arguments that many modules share."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """The error for input that irlnx refuses.

    Its message names the cause, the place and a remedy.
    """


class ConvergenceError(RuntimeError):
    """The error for a solve that did not reach its tolerance, or for a value that overflowed."""


class ConvergenceWarning(UserWarning):
    """The warning that a fit stopped short of an optimum. The fit's result says why."""


def choices(given: object, known: Iterable[object], most: int = 12) -> str:
    """Return text for an error message that lists up to `most` of the `known` values.

    It first suggests any close match to `given`: "Did you mean 'max'? Choose from: 'max', 'soft'."
    """
    shown = {str(x): str(x) if isinstance(x, numbers.Real) else repr(str(x)) for x in known}
    close = difflib.get_close_matches(str(given), list(shown)[:10_000], n=1)
    listing = ", ".join(list(shown.values())[:most]) + (", ..." if len(shown) > most else "")
    return (f"Did you mean {shown[close[0]]}? " if close else "") + f"Choose from: {listing}."


def check_choice(name: str, given: object, known: Iterable[object]) -> None:
    """Raise InputError if `given`, the value of the option `name`, is not among `known`."""
    known = list(known)
    if given not in known:
        raise InputError(f"Unknown {name} {given!r}. {choices(given, known)}")


def check_type(name: str, given: object, kind: Any, wanted: str) -> None:
    """Raise InputError if `given`, the argument `name`, is not an instance of `kind`.

    `wanted` describes a valid value in the message, as in "a reward model".
    """
    if not isinstance(given, kind):
        raise InputError(f"{name} must be {wanted}, not {type(given).__name__}.")


def check_count(name: str, given: object, least: int = 1, most: int | None = None) -> int:
    """Return `given` as an int, or raise InputError unless it is an integer in [least, most].

    Bools and floats are refused. `name` is the argument's name in the message.
    """
    if isinstance(given, bool) or not hasattr(given, "__index__") or given.__index__() < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {given!r}.")
    if most is not None and given.__index__() > most:
        raise InputError(f"{name} is {given.__index__():,}, and the limit is {most:,}. Lower it.")
    return given.__index__()


def is_number(value: object) -> bool:
    """Tell whether `value` is one number: a Python number, or an array with no axes."""
    return hasattr(value, "__float__") and not getattr(value, "ndim", 0)


def check_chance(name: str, value: float) -> float:
    """Return `value`, or raise an InputError about `name` unless it is one number in [0, 1]."""
    if not is_number(value) or not 0 <= value <= 1:
        raise InputError(f"{name} is {value}; it must be one number in [0, 1].")
    return value
