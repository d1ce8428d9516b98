"""Finite machines that follow an episode."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from irlnx.errors import InputError
from irlnx.tables.labels import as_list
from irlnx.worlds import MDP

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

    def terminal(self, mdp: MDP, memory: Index) -> np.ndarray:
        """Whether the episode ends in each of these memories. By default it ends in none."""
        return np.zeros(len(memory), bool)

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
