"""The user's functions that define a world, applied to many states at once."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from irlnx import compiling
from irlnx.errors import InputError, choices
from irlnx.parameters import Unknown
from irlnx.tables.labels import Labels
from irlnx.tables.variable_labels import VariableLabels
from irlnx.tables.variables import TIME, Variable
from irlnx.worlds import checks
from irlnx.worlds.variables.functions import Call

_PROBES = 2
"""At how many random values of the unknowns the step function is checked, near their starts."""

_FAR_PROBES = 6
"""At how many others it is tried, besides the ends of their ranges, to find what can happen."""


class Outcome(NamedTuple):
    """Where one outcome of one call of the step function leads, with an entry for each share.

    A state has several shares if the outcome lies between grid points, and none if it cannot occur.

    Attributes:
        row: The state from which each share starts, as a position among the call's states.
        key: The key of the state to which it leads, before any `Markov` variable moves.
        share: Its part of the outcome's probability.
        probability: The outcome's own probability in each share's state.
    """

    row: np.ndarray
    key: np.ndarray
    share: np.ndarray
    probability: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Rules:
    """The checked arguments of `MDP.from_function`, which describes them.

    Attributes:
        actions: The user's actions, without the one on which a final payment is made.
        initial: The values of the variables in each starting state, and their `"probability"`.
    """

    step: Callable[..., Any]
    variables: list[Variable]
    actions: Labels
    available: Callable[..., Any] | None
    terminal: Callable[..., Any] | None
    initial: Mapping[str, np.ndarray] | None
    horizon: int | None
    unknowns: Mapping[str, Unknown]
    final: bool

    def options(self, states: VariableLabels, positions: np.ndarray) -> np.ndarray:
        """Return which of the user's actions are available in each of some states, as [n, A].

        A state in which the episode is over has none. InputError is raised for any other with none.
        """
        going_on = np.ones(len(positions), bool)
        if states.times is not None:
            going_on = states.times[positions] < self.horizon
        if self.terminal is not None and going_on.any():
            going_on[going_on] = ~Call("terminal", states, positions[going_on]).mask(self.terminal)
        found = going_on[:, None].repeat(len(self.actions), 1)
        if self.available is None or not going_on.any():
            return found
        for action in range(len(self.actions)):
            call = Call("available", states, positions[going_on], self.actions, action)
            found[going_on, action] = call.mask(self.available)
        if (stuck := going_on & ~found.any(1)).any():
            raise InputError(
                f"No action is available in {states.name(positions[stuck.argmax()])}. Give it one "
                "in available=, or make it terminal."
            )
        return found

    def steps(
        self, states: VariableLabels, positions: np.ndarray, options: np.ndarray
    ) -> Iterator[Call]:
        """Yield a call of the step function for each action, on the states that offer it.

        States at the last time are left out, since the episode then ends wherever they would lead.
        """
        has_future = ~self.is_last(states, positions)
        for action in range(len(self.actions)):
            if (offered := positions[options[:, action] & has_future]).size:
                yield Call("step", states, offered, self.actions, action)

    def is_last(self, states: VariableLabels, positions: np.ndarray) -> np.ndarray:
        """Return a mask of the states that are at the last time that the world has."""
        if states.times is None:
            return np.zeros(len(positions), bool)
        return states.times[positions] == len(states.encoding.variables[TIME]) - 1

    def outcomes(self, call: Call) -> list[Outcome]:
        """Call the step function, check its result, and return where each outcome leads.

        With unknowns, the probabilities are those at their starts. An outcome is kept wherever it
        can occur at those values, near them, or at some values spread over the unknowns' ranges.
        """
        with jax.enable_x64(compiling.widest_dtype() == np.float64):
            first, *probes = (call.outcomes(self.step, *params) for params in self._tried)
            with np.errstate(all="ignore"):
                far = [call.outcomes(self.step, params) for params in self._spread]
        for tried, params in zip([first, *probes], self._tried, strict=True):
            _check_probabilities(call, [chance for chance, _ in tried], *params)
        if any(len(tried) != len(first) for tried in probes + far):
            raise InputError("step gives more outcomes at some params than at others. Fix them.")
        # Far from their starts the unknowns need not give a distribution, and are then ignored.
        trusted: list[tuple[Any, Any]] = [(tried, True) for tried in [first, *probes]]
        trusted += [(tried, _is_distribution([chance for chance, _ in tried])) for tried in far]
        found = []
        for i, (chance, changes) in enumerate(first):
            can_occur = sum((tried[i][0] > 0) & is_valid for tried, is_valid in trusted) > 0
            rows = np.flatnonzero(np.broadcast_to(can_occur, call.positions.shape))
            for tried in probes:
                _check_same(call, changes, tried[i][1], rows)
            at, keys, shares = _landed(call, changes, rows)
            chances = np.broadcast_to(chance, call.positions.shape)[rows[at]].astype(np.float64)
            found.append(Outcome(rows[at], keys, shares, chances))
        return found

    @functools.cached_property
    def _tried(self) -> list[tuple[Any, ...]]:
        """The step function's further arguments, for each call that finds what can happen."""
        if not self.unknowns:
            return [()]
        rng = np.random.default_rng(0)
        starts = {name: x.start for name, x in self.unknowns.items()}
        probes = [{k: _near(x, rng) for k, x in self.unknowns.items()} for _ in range(_PROBES)]
        return [(params,) for params in (starts, *probes)]

    @functools.cached_property
    def _spread(self) -> list[dict[str, Any]]:
        """Values of the unknowns that are spread over their ranges, from one end to the other."""
        if not self.unknowns:
            return []
        rng = np.random.default_rng(0)
        found = []
        for share in (0.001, 0.999, *[None] * _FAR_PROBES):
            values = {}
            for name, x in self.unknowns.items():
                reach = 10 * (x.scale or 1.0) + np.abs(x.start)
                low = np.where(np.isfinite(x.low), x.low, x.start - reach)
                high = np.where(np.isfinite(x.high), x.high, x.start + reach)
                values[name] = low + (high - low) * (share or rng.uniform(size=np.shape(x.start)))
                values[name] = values[name] + np.zeros_like(x.start)
            found.append(values)
        return found


def _is_distribution(chances: list[np.ndarray]) -> np.ndarray:
    """Return whether the outcomes' probabilities are a distribution, in each state."""
    table = np.array(np.broadcast_arrays(*chances), np.float64)
    return (table >= 0).all(0) & (abs(table.sum(0) - 1) <= checks.SUM_TOLERANCE)


def _near(unknown: Unknown, rng: np.random.Generator) -> Any:
    """Return a random value close to an unknown's start, and strictly inside its range."""
    reach = np.minimum(unknown.scale or 1.0, unknown.high - unknown.low) / 1000
    low = np.maximum(unknown.start - reach, unknown.low)
    return rng.uniform(low, np.minimum(unknown.start + reach, unknown.high))


def _check_probabilities(call: Call, chances: list[np.ndarray], params: Any = None) -> None:
    """Raise InputError unless the outcomes' probabilities are a distribution in each state."""
    at = "" if params is None else f" with params {params}"
    for chance in chances:
        checks.check_probabilities(
            np.ravel(chance), lambda row: f"A probability of step in {call.place(row)}{at}"
        )
    total = np.ravel(sum(np.asarray(chance, np.float64) for chance in chances))
    if (wrong := abs(total - 1) > checks.SUM_TOLERANCE).any():
        row = wrong.argmax()
        raise InputError(
            f"The probabilities of step in {call.place(row)}{at} sum to {total[row]:.8g}, not 1. "
            "Add the outcome that is missing, such as (1 - p, {}), or normalise them."
        )


def _check_same(call: Call, one: Mapping[str, Any], other: Mapping[str, Any], rows: Any) -> None:
    """Raise InputError if an outcome's changes are not the same at two values of the unknowns."""
    for name in {*one, *other}:
        both = [
            np.broadcast_to(x.get(name, np.nan), call.positions.shape)[rows] for x in (one, other)
        ]
        if (differs := both[0] != both[1]).any():
            raise InputError(
                f"The next value of {name!r} in {call.place(rows[differs.argmax()])} depends on "
                "params, and only probabilities may. List each value that it can take as an "
                "outcome, with its probability."
            )


def _landed(
    call: Call, changes: Mapping[str, Any], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Apply one outcome's changes to some `rows` of a call's states, as `Encoding.split` gives it.

    Raise InputError, naming the variable, the state and the action, for an impossible change.
    """
    states: Any = call.states
    encoding = states.encoding
    before = states.keys_at(call.positions[rows])
    keys = before + encoding.strides.get(TIME, 0)
    weights = {}
    if states.between is not None:  # A variable that does not change is still between two points.
        own = states.columns(call.positions)
        changes = {x.name: own[x.name] for x in encoding.continuous} | dict(changes)
    for name, given in changes.items():
        if name not in encoding.variables:
            raise InputError(
                f"step changes {name!r} in {call.place(0)}, which is no variable. "
                f"{choices(name, encoding.variables)}"
            )
        variable = encoding.variables[name]
        check = call.numbers if variable.is_continuous else call.column
        values = np.broadcast_to(check(f"the next {name!r}", given), call.positions.shape)[rows]
        if variable.is_continuous:
            codes, weights[name] = variable.neighbours(values)
        else:
            codes = variable.codes(values)
        moved = codes - encoding.codes(name, before)
        if name == TIME or variable.transitions is not None:
            _check_left_alone(call, name, rows[moved != 0])
            continue
        if (codes < 0).any():
            bad = np.argmax(codes < 0)
            (value,) = values[[bad]].tolist()
            raise InputError(
                f"In {call.place(rows[bad])}, the next value of {name!r} is {value!r}, "
                f"{variable.outside(value)} Widen its range or grid, limit the value with "
                "np.clip, or rule the action out there with available=."
            )
        keys += moved * encoding.strides[name]
    return encoding.split(keys, weights)


def _check_left_alone(call: Call, name: str, changed: np.ndarray) -> None:
    """Raise InputError if any rows have `changed` a variable that moves by itself."""
    if changed.size:
        raise InputError(
            f"step changes {name!r} in {call.place(changed[0])}, but that variable moves by "
            "itself. Leave it out of the changes."
        )
