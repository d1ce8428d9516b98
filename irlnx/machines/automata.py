"""Finite machines that follow an episode."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from irlnx.errors import InputError
from irlnx.model import MDP
from irlnx.tables.labels import Labels, as_list, labels_from
from irlnx.tables.reader import Source, read_table

Index = np.ndarray
"""An array of positions."""


class Machine:
    """Base class of machines. A subclass defines `memories` and `step`.

    Its methods take and give arrays of positions, in `mdp.states`, `mdp.actions` and `memories`.
    """

    def memories(self, mdp: MDP) -> Iterable[Any]:
        """The labels of its own states."""
        raise InputError(f"{type(self).__name__} must define memories(self, mdp).")

    def start(self, mdp: MDP, state: Index) -> Index:
        """The memory of episodes that begin in these states. By default it is the first."""
        return np.zeros_like(state)

    def step(self, mdp: MDP, memory: Index, state: Index, action: Index, landed: Index) -> Index:
        """The memory after each of these transitions, from `state` to `landed`."""
        raise InputError(f"{type(self).__name__} must define step.")

    def reward(
        self, mdp: MDP, memory: Index, state: Index, action: Index, landed: Index
    ) -> np.ndarray | None:
        """What it pays for each of them, if it pays anything."""
        return None

    def _bound(self, mdp: MDP) -> "Machine":
        """The same, with any labels looked up once in this world."""
        return self


@dataclasses.dataclass(frozen=True)
class PreviousState(Machine):
    """Remembers the state before this one, and `"(start)"` where there is none."""

    def memories(self, mdp: MDP) -> Iterable[Any]:
        return ["(start)", *mdp.states]

    def step(self, mdp: MDP, memory: Index, state: Index, action: Index, landed: Index) -> Index:
        return state + 1


@dataclasses.dataclass(frozen=True)
class HasVisited(Machine):
    """Remembers whether the episode has been in any of some states, this one included.

    Args:
        states: A list of their labels.
    """

    states: Iterable[Any]
    _among: Any = dataclasses.field(default=None, repr=False, kw_only=True)

    def _bound(self, mdp: MDP) -> Machine:
        labels = [self.states] if isinstance(self.states, str) else as_list("state", self.states)
        at = mdp._states.find(labels, lambda _: "HasVisited")
        return dataclasses.replace(self, _among=np.isin(np.arange(mdp.n_states), at))

    def memories(self, mdp: MDP) -> Iterable[Any]:
        return [False, True]

    def start(self, mdp: MDP, state: Index) -> Index:
        return self._among[state]

    def step(self, mdp: MDP, memory: Index, state: Index, action: Index, landed: Index) -> Index:
        return memory | self._among[landed]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RewardMachine(Machine):
    """A machine that moves, and may pay, on the events of the states that a step lands in.

    Build one with `from_table`.
    """

    _memories: Labels
    _events: Labels
    _first: int
    _next: np.ndarray
    _paid: np.ndarray | None
    _happens_in: Mapping[Any, Any] | None
    _event_of: Any = None

    @classmethod
    def from_table(
        cls, source: Source, events: Mapping[Any, Any] | None = None, *, start: Any = None
    ) -> Self:
        """From a file or DataFrame with the columns memory, event, next_memory[, reward].

        Where there is no row for a memory and an event, the memory stays and nothing is paid.

        Args:
            source: The table.
            events: The event of each state that has one, by label. By default an event is the label
                of a state.
            start: The first memory; by default that of the first row.
        """
        table = read_table(source, ["memory", "event", "next_memory"])
        for other in table.other_columns("memory", "event", "next_memory", "reward"):
            if "reward" not in table and "reward" in other.lower():
                raise InputError(f"{table.origin} has a column {other!r}. Name it 'reward'.")
        if not (events is None or isinstance(events, Mapping | pd.Series)):
            raise InputError("events maps states to their events, as in {'0,3': 'key'}.")
        before, event, after = map(table.cells, ("memory", "event", "next_memory"))
        memories, kinds = (
            labels_from("memory", None, [*before, *after]),
            labels_from("event", None, event),
        )
        at = memories.find(before, table.place), kinds.find(event, table.place)
        for row in np.flatnonzero(pd.MultiIndex.from_arrays(at).duplicated()):
            raise InputError(
                f"{table.place(row)}: {memories.name(at[0][row])} has an earlier row for "
                f"{kinds.name(at[1][row])}. Keep one."
            )
        stems = memories.index.astype(str).str.normalize("NFKC").str.casefold().str.strip(" .")
        for one in np.flatnonzero(stems.duplicated()):
            raise InputError(
                f"{table.origin} has both {memories.name(list(stems).index(stems[one]))} and "
                f"{memories.name(one)}. Spell them alike, or rename one."
            )
        # The last column is for the states that have no event.
        following = np.arange(len(memories))[:, None].repeat(len(kinds) + 1, 1)
        following[at], paid = memories.find(after, table.place), None
        if "reward" in table:
            paid = np.zeros(following.shape)
            paid[at] = table.numbers("reward")
        first = at[0][0] if start is None else memories.find([start], lambda _: "start=")[0]
        for row in np.flatnonzero(~np.isin(at[0], [first, *following[at][following[at] != at[0]]])):
            raise InputError(
                f"{table.place(row)}: no row leads to {memories.name(at[0][row])}. Correct its "
                "spelling, drop the row, or pass it as start=."
            )
        return cls(
            memories, kinds, int(first), following, paid, None if events is None else dict(events)
        )

    def _bound(self, mdp: MDP) -> Machine:
        own = self._events.index
        given = dict(zip(own, own, strict=True)) if self._happens_in is None else self._happens_in
        states = mdp._states.find(list(given), lambda _: "The reward machine's events")
        found = self._events.find(list(given.values()), lambda _: "events=")
        for event in np.setdiff1d(np.arange(len(own)), found):
            raise InputError(f"No state has the {self._events.name(event)}. Add one to events=.")
        event_of = np.full(mdp.n_states, len(own))
        event_of[states] = found
        return dataclasses.replace(self, _event_of=event_of)

    def memories(self, mdp: MDP) -> Iterable[Any]:
        return self._memories.index

    def start(self, mdp: MDP, state: Index) -> Index:
        return np.full_like(state, self._first)

    def step(self, mdp: MDP, memory: Index, state: Index, action: Index, landed: Index) -> Index:
        return self._next[memory, self._event_of[landed]]

    def reward(
        self, mdp: MDP, memory: Index, state: Index, action: Index, landed: Index
    ) -> np.ndarray | None:
        return None if self._paid is None else self._paid[memory, self._event_of[landed]]

    def __repr__(self) -> str:
        return f"RewardMachine({len(self._memories)} memories, {len(self._events)} events)"
