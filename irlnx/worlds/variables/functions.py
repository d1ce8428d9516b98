"""Calling a user's functions of a world's variables, and checking what they return."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from irlnx.errors import InputError, choices
from irlnx.pytree import is_traced
from irlnx.tables.labels import Labels
from irlnx.tables.variables import TIME


class NeedsTimeError(InputError):
    """The error for a function that reads the time in a world whose states do not have it."""


class Variables(dict[str, Any]):
    """The `x` that a user's function gets: an array of each variable's values, by name."""

    def __missing__(self, name: str) -> Any:
        if name == TIME:
            raise NeedsTimeError(
                "A function reads x['time'], and this world's states have no time. Pass horizon= "
                "to MDP.from_function, or if the world has a horizon, use mdp.with_time()."
            )
        hint = " An age or a period is x['time'], counted from 0." if TIME in self else ""
        raise InputError(
            f"A function reads x[{name!r}], which is no variable. {choices(name, self)}{hint}"
        )

    def get(self, name: str, default: Any = None) -> Any:
        """Return a variable's values, or `default`. The time never has a default."""
        return self[name] if name == TIME else super().get(name, default)


class Call(NamedTuple):
    """One call of a user's function on some states, which can say where a fault in its result is.

    Attributes:
        name: What messages call the function, such as `"step"`.
        states: The labels of the world's states.
        positions: The states on which the function is called.
        actions: The labels of the world's actions, if the function takes one.
        action: The position of that action.
    """

    name: str
    states: Labels
    positions: np.ndarray
    actions: Labels | None = None
    action: int = 0

    def run(self, function: Callable[..., Any], *more: Any) -> Any:
        """Return `function(x, action, *more)`, or `function(x)` if it takes no action."""
        columns = self.states.columns(self.positions)
        x = Variables({name: np.asarray(values) for name, values in columns.items()})
        action = [] if self.actions is None else self.actions.index[[self.action]].tolist()
        try:
            return function(x, *action, *more)
        except ValueError as error:
            if "truth value of an array" not in str(error):
                raise
            raise InputError(
                f"{self.name} is called with arrays of many states, so it cannot use if, and, or, "
                "min or max on a variable. Use np.where, &, |, np.minimum or np.maximum."
            ) from error

    def place(self, row: Any) -> str:
        """Return text such as "state (stock=3), action 'sell'" for one of the call's states."""
        state = self.states.name(self.positions[row])
        return state if self.actions is None else f"{state}, {self.actions.name(self.action)}"

    def column(self, what: str, given: Any) -> Any:
        """Return part of the function's result as one value, or as one for each state."""
        values = given if is_traced(given) else np.asarray(given)
        if np.shape(values) not in ((), self.positions.shape):
            raise InputError(
                f"{self.name} gives {what} with shape {np.shape(values)} for the "
                f"{len(self.positions):,} states that start with {self.place(0)}. Give one value, "
                "or one for each state."
            )
        return values

    def numbers(self, what: str, given: Any) -> Any:
        """Return `column(what, given)`, or raise InputError unless it is of numbers."""
        values = self.column(what, given)
        if values.dtype.kind not in "biuf":
            raise InputError(
                f"{self.name} gives {what} as {np.ravel(values).tolist()[0]!r} in {self.place(0)}. "
                "Give a number."
            )
        return values

    def mask(self, function: Callable[..., Any]) -> np.ndarray:
        """Call a function that says yes or no of each state, and return its answers as bools."""
        values = self.numbers("its answer", self.run(function))
        if values.dtype != bool and not np.isin(values, (0, 1)).all():
            row = np.argmin(np.isin(values, (0, 1)))
            raise InputError(
                f"{self.name} gives {np.ravel(values)[row]:g} in {self.place(row)}. Give True or "
                "False. If it comes from ~ on a Python bool, use `not`."
            )
        return np.broadcast_to(values.astype(bool), self.positions.shape)

    def outcomes(
        self, step: Callable[..., Any], *params: Any
    ) -> list[tuple[Any, Mapping[str, Any]]]:
        """Call the step function, and return each outcome's probability and changes."""
        found = self.run(step, *params)
        if isinstance(found, Mapping):
            return [(np.ones(()), found)]
        is_list = isinstance(found, list | tuple) and len(found) > 0
        if not is_list or not all(_is_outcome(x) for x in found):
            raise InputError(
                f"step gives {found!r:.80} for the states that start with {self.place(0)}. Return "
                "a dict of the variables that change, which is {} if none does, or a list of "
                "(probability, dict)."
            )
        return [(self.numbers("a probability", chance), changes) for chance, changes in found]


def _is_outcome(given: Any) -> bool:
    """Return whether `given` is a pair of anything and a mapping."""
    return isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[1], Mapping)
