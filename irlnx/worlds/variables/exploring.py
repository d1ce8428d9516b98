"""Finding the states of a world that can be reached, and refusing a world that has too many."""

import numpy as np

from irlnx import memory
from irlnx.tables.variable_labels import VariableLabels
from irlnx.tables.variables import TIME, Encoding
from irlnx.worlds.variables.rules import Rules

_BYTES_PER_PAIR = 200
"""About how much memory it takes to build and solve a world, for each state and action."""


def state_keys(rules: Rules, encoding: Encoding) -> np.ndarray:
    """Return the keys of the states that a world keeps, in rising order.

    With no starting states those are all the combinations of values. Otherwise they are found by a
    breadth-first search, which keeps a whole block of states if it reaches any one of them.
    """
    if rules.initial is None:
        remedy = "Pass initial=, so that only the states that can be reached are kept."
        _check_size(rules, encoding, encoding.size, "", remedy)
        return np.arange(encoding.size)
    starts = {name: x for name, x in rules.initial.items() if name in encoding.variables}
    blocks = np.unique(encoding.keys(starts) // encoding.block)
    found = []
    count = 0
    # A later time is always a new state, so only a world with no time needs to remember the old.
    seen = None if TIME in encoding.variables else set(blocks.tolist())
    while blocks.size:
        count += len(blocks) * encoding.block
        _check_size(rules, encoding, count, "at least ", "Use a shorter horizon or fewer values.")
        keys = (blocks[:, None] * encoding.block + np.arange(encoding.block)).ravel()
        found.append(keys)
        blocks = _next_blocks(rules, VariableLabels(encoding, keys))
        if seen is not None:
            new = set(blocks.tolist()) - seen
            seen |= new
            blocks = np.array(sorted(new), np.int64)
    return np.sort(np.concatenate(found), kind="stable")


def _next_blocks(rules: Rules, states: VariableLabels) -> np.ndarray:
    """Return the numbers of the blocks to which one step can lead from these states, in order."""
    positions = np.arange(len(states))
    reached = [np.zeros(0, np.int64)]
    for call in rules.steps(states, positions, rules.options(states, positions)):
        keys = np.concatenate([outcome.key for outcome in rules.outcomes(call)])
        reached.append(_distinct(keys // states.encoding.block))
    return _distinct(np.concatenate(reached))


def _distinct(numbers: np.ndarray) -> np.ndarray:
    """Return the distinct numbers in order. A merge sort is quick, since they come in long runs."""
    ordered = np.sort(numbers, kind="stable")
    return ordered[np.diff(ordered, prepend=-1) > 0]


def _check_size(rules: Rules, encoding: Encoding, count: int, bound: str, remedy: str) -> None:
    """Raise `TooLargeError` if a world of `count` states would not fit in memory."""
    sizes = ", ".join(f"{len(x):,} of {name!r}" for name, x in encoding.variables.items())
    what = f"A world of {bound}{count:,} states and {len(rules.actions):,} actions"
    size = _BYTES_PER_PAIR * count * len(rules.actions)
    memory.require(size, what, f"{remedy} The variables' values number {sizes}.", host=True)
