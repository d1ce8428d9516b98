"""Boolean conditions on events, such as `coffee and not plant`, or equally `coffee & !plant`."""

import ast
import re
from collections.abc import Callable

import numpy as np

from irlnx.errors import InputError

_OPERATORS = {"&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "~": "not"}
"""The Python keyword for each symbol that a condition may use as an operator."""

_TOKEN = re.compile(r"((?<![^\s()])(?:and|or|not)(?![^\s()])|&&?|\|\|?|[!~()])", re.IGNORECASE)
"""Matches an operator or a bracket. Splitting a condition by it leaves the names of events."""


def evaluate(condition: str, happens: Callable[[str], np.ndarray], place: str) -> np.ndarray:
    """Return a mask [S] of the states in which a Boolean `condition` on events holds.

    Args:
        condition: Names of events, joined by and, or, not and brackets.
        happens: Maps the name of an event to a mask [S] of the states that have it.
        place: Where the condition was written, for the InputError raised if it cannot be parsed.
    """
    # Splitting gives names and operators in turn. A name may have spaces, so it gets a number.
    words = []
    events = {}
    for i, part in enumerate(_TOKEN.split(condition)):
        if i % 2:
            words.append(_OPERATORS.get(part, part.lower()))
        elif part.strip():
            words.append(f"event{i}")
            events[words[-1]] = happens(part.strip())

    def holds(node: ast.expr) -> np.ndarray:
        """Return the mask of states in which the parsed expression `node` is true."""
        match node:
            case ast.Name(name):
                return events[name]
            case ast.UnaryOp(ast.Not(), operand):
                return ~holds(operand)
            case ast.BoolOp(ast.And(), operands):
                return np.all([holds(x) for x in operands], 0)
            case ast.BoolOp(ast.Or(), operands):
                return np.any([holds(x) for x in operands], 0)
        raise SyntaxError

    try:
        return holds(ast.parse(" ".join(words), mode="eval").body)
    except (SyntaxError, RecursionError):
        raise InputError(
            f"{place}: cannot read the condition {condition!r}. Join events by and, or and not, as "
            "in 'coffee and not (plant or mail)'."
        ) from None
