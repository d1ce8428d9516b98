"""Reward machines, whose memory and reward depend on the events in the states that are entered."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from irlnx.errors import InputError, choices
from irlnx.machines import conditions
from irlnx.machines.automata import Index, Machine
from irlnx.tables.labels import Labels, labels_from, look_alikes, spelling
from irlnx.tables.reader import Source, read_table
from irlnx.tables.table import Table
from irlnx.worlds import MDP


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RewardMachine(Machine):
    """A machine whose memory changes, and which may pay a reward, on events such as finding a key.

    An event is a property of the state that a step lands in. Build one with `from_table`.
    """

    _memories: Labels
    _first: int
    _terminal: np.ndarray
    _rows: pd.DataFrame
    """The rules: `memory` and `next_memory` as positions, `condition`, `place`, any `reward`."""
    _events: Mapping[Any, Any] | None
    _row_of: Any = None
    """Once bound to a world, [memories, S]: the rule that applies on landing in a state, or -1."""

    @classmethod
    def from_table(
        cls,
        source: Source,
        events: Mapping[Any, Any] | None = None,
        *,
        start: Any = None,
        terminal: Any = None,
    ) -> Self:
        """Read a machine from a table with the columns memory, event, next_memory[, reward].

        A row's `event` may be a condition, such as `coffee and not plant`. Where no row applies,
        the memory stays and nothing is paid.

        Args:
            source: A path or a DataFrame.
            events: The event, or a list of the events, of each state that has any, by its label.
                The table need not use them all. By default an event is the label of a state.
            start: The first memory; by default that of the first row.
            terminal: A memory, or a list of them, in which the episode ends.

        >>> rows = {"memory": ["empty"], "event": ["key"], "next_memory": ["holding"]}
        >>> list(RewardMachine.from_table(pd.DataFrame(rows), {5: "key"}).memories(task.mdp))
        ['empty', 'holding']
        """
        table = read_table(source, ["memory", "event", "next_memory"])
        for other in table.other_columns("memory", "event", "next_memory", "reward"):
            if "reward" not in table and "reward" in other.lower():
                raise InputError(f"{table.origin} has a column {other!r}. Name it 'reward'.")
        if not (events is None or isinstance(events, Mapping | pd.Series)):
            raise InputError("events maps states to their events, as in {'0,3': 'key'}.")
        before, after = table.cells("memory"), table.cells("next_memory")
        memories = labels_from("memory", None, [*before, *after])
        if pair := look_alikes(memories.index):
            raise InputError(
                f"{table.origin} has both {memories.name(pair[0])} and {memories.name(pair[1])}. "
                "Spell them alike, or rename one."
            )
        rows = pd.DataFrame(
            {
                "memory": memories.find(before, table.place),
                "condition": list(map(spelling, table.cells("event"))),
                "next_memory": memories.find(after, table.place),
                "place": list(map(table.place, range(len(table)))),
            }
        )
        if "reward" in table:
            rows["reward"] = table.numbers("reward")
        first = rows["memory"][0]
        if start is not None:
            first = memories.find([start], lambda _: "start=")[0]
        ends = np.zeros(len(memories), bool)
        if terminal is not None:
            ends[memories.find(_listed(terminal), lambda _: "terminal=")] = True
        _check_rows(table, rows, memories, first, ends)
        return cls(memories, int(first), ends, rows, None if events is None else dict(events))

    def _bound(self, mdp: MDP) -> Machine:
        """Return a copy that knows which rule applies for each memory and each state of `mdp`.

        Raise InputError if no state has an event that a rule names, or if two rules with different
        effects apply at once.
        """
        states_with = self._states_with(mdp)

        def happens(event: str, place: str) -> np.ndarray:
            """Return a mask [S] of the states with `event`. `place` locates an unknown one."""
            if spelling(event) not in states_with:
                raise InputError(
                    f"{place}: no state has the event {event!r}. Correct it, or give it a state in "
                    f"events=. {choices(event, states_with)}"
                )
            return np.isin(np.arange(mdp.n_states), states_with[spelling(event)])

        row_of = np.full((len(self._memories), mdp.n_states), -1)
        effects = self._rows.filter(["next_memory", "reward"]).to_numpy()
        for i, row in enumerate(self._rows.itertuples()):
            if row.condition in states_with:  # An event's own name may have an operator in it.
                holds = happens(row.condition, row.place)
            else:
                lookup = functools.partial(happens, place=row.place)
                holds = conditions.evaluate(row.condition, lookup, row.place)
            earlier = row_of[row.memory]
            clashes = holds & (earlier >= 0) & (effects[earlier] != effects[i]).any(1)
            if clashes.any():
                other = self._rows["condition"][earlier[clashes.argmax()]]
                state = mdp._states.name(clashes.argmax())
                memory = self._memories.name(row.memory)
                raise InputError(
                    f"{row.place}: {row.condition!r} holds in {state}, and so does {other!r}, in "
                    f"an earlier row for {memory}. Say which applies, as in "
                    f"'({row.condition}) and not ({other})'."
                )
            row_of[row.memory, holds] = i
        return dataclasses.replace(self, _row_of=row_of)

    def _states_with(self, mdp: MDP) -> dict[str, list[int]]:
        """Return, by the name of each event, the positions of the states of `mdp` that have it.

        If the machine was given no events, each state's label is an event of that state alone.
        """
        if self._events is None:
            return {spelling(label): [i] for i, label in enumerate(mdp.states)}
        states = mdp._states.find(list(self._events), lambda _: "The reward machine's events")
        found: dict[str, list[int]] = {}
        for state, events in zip(states.tolist(), self._events.values(), strict=True):
            for event in _listed(events):
                found.setdefault(spelling(event), []).append(state)
        return found

    def memories(self, mdp: MDP) -> Iterable[Any]:
        """Return the labels of the memories that the machine's table names."""
        return self._memories.index

    def start(self, mdp: MDP, state: Index) -> Index:
        """Return the machine's first memory for each entry of `state`, whatever the state is."""
        return np.full_like(state, self._first)

    def step(self, mdp: MDP, memory: Index, state: Index, action: Index, landed: Index) -> Index:
        """Return the next memory by the rule that matches `memory` and the events of `landed`.

        Where no rule matches, the memory stays as it is.
        """
        row = self._row_of[memory, landed]
        return np.where(row >= 0, self._rows["next_memory"].to_numpy()[row], memory)

    def reward(
        self, mdp: MDP, memory: Index, state: Index, action: Index, landed: Index
    ) -> np.ndarray | None:
        """Return the reward of the rule that matches `memory` and the state `landed`, or 0.

        If the machine's table has no column of rewards, return None.
        """
        if "reward" not in self._rows:
            return None
        row = self._row_of[memory, landed]
        return np.where(row >= 0, self._rows["reward"].to_numpy()[row], 0.0)

    def terminal(self, mdp: MDP, memory: Index) -> np.ndarray:
        """Return whether each `memory` is a terminal one, which ends the episode."""
        return self._terminal[memory]

    def __repr__(self) -> str:
        return f"RewardMachine({len(self._memories)} memories, {len(self._rows)} moves)"


def _listed(labels: Any) -> list[Any]:
    """Return `labels` as a list. A single label, such as a string, becomes a list of one."""
    several = isinstance(labels, Iterable) and not isinstance(labels, str)
    return list(labels) if several else [labels]


def _check_rows(
    table: Table, rows: pd.DataFrame, memories: Labels, first: int, ends: np.ndarray
) -> None:
    """Raise InputError if a reward machine's rules are repeated or could never apply.

    That is so if two `rows` share a memory and a condition, if no rule leads to a row's memory, or
    if the `first` memory is terminal by the mask `ends`. `table` and `memories` are for the
    message.
    """
    repeated = rows.duplicated(["memory", "condition"])
    if repeated.any():
        row = rows.loc[repeated.idxmax()]
        raise InputError(
            f"{row.place}: {memories.name(row.memory)} has an earlier row for event "
            f"{row.condition!r}. Keep one."
        )
    entered = rows["next_memory"][rows["next_memory"] != rows["memory"]]
    unreached = ~rows["memory"].isin([first, *entered])
    if unreached.any():
        row = rows.loc[unreached.idxmax()]
        raise InputError(
            f"{row.place}: no row leads to {memories.name(row.memory)}. Correct its spelling, drop "
            "the row, or pass it as start=."
        )
    if ends[first]:
        raise InputError(
            f"The machine of {table.origin} starts in {memories.name(first)}, which is terminal. "
            "Take it out of terminal=, or pass another as start=."
        )
