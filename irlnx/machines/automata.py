"""Finite-state machines, whose memory is updated at each step of an episode."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from irlnx.errors import InputError
from irlnx.tables.labels import as_list
from irlnx.worlds import MDP

Index = np.ndarray
"""An integer array of positions in a list of states, actions or memories."""


class Machine:
    """Base class of finite-state machines that track an episode's history, for use with `product`.

    A machine's own state is called its *memory*. A subclass defines `memories` and `step`. The
    methods take and return arrays of positions in `mdp.states`, `mdp.actions` and `memories(mdp)`.
    """

    def memories(self, mdp: MDP) -> Iterable[Any]:
        """Return the labels of the machine's own states, its memories, in the world `mdp`."""
        raise InputError(f"{type(self).__name__} must define memories(self, mdp).")

    def start(self, mdp: MDP, state: Index) -> Index:
        """Return the first memory of an episode that starts in each `state`. By default it is 0."""
        return np.zeros_like(state)

    def step(self, mdp: MDP, memory: Index, state: Index, action: Index, landed: Index) -> Index:
        """Return the next memory after each transition from `state` by `action` to `landed`.

        `memory` is the memory before the transition. All four arrays have one shape.
        """
        raise InputError(f"{type(self).__name__} must define step.")

    def reward(
        self, mdp: MDP, memory: Index, state: Index, action: Index, landed: Index
    ) -> np.ndarray | None:
        """Return the machine's reward for each transition from `state` by `action` to `landed`.

        `memory` is the memory before the transition. By default the result is None, for no reward.
        """
        return None

    def terminal(self, mdp: MDP, memory: Index) -> np.ndarray:
        """Return whether reaching each `memory` ends the episode. By default none does."""
        return np.zeros(len(memory), bool)

    def _bound(self, mdp: MDP) -> "Machine":
        """Return this machine prepared to run in `mdp`. By default it is returned unchanged.

        A subclass that names states by label returns a copy that has looked up their positions.
        """
        return self


@dataclasses.dataclass(frozen=True)
class PreviousState(Machine):
    """A machine whose memory is the previous state, or `"(start)"` at an episode's first step."""

    def memories(self, mdp: MDP) -> Iterable[Any]:
        """Return `"(start)"`, followed by the label of every state of `mdp`."""
        return ["(start)", *mdp.states]

    def step(self, mdp: MDP, memory: Index, state: Index, action: Index, landed: Index) -> Index:
        """Return the memory of the `state` just left, which is `state + 1` since 0 is "(start)"."""
        return state + 1


@dataclasses.dataclass(frozen=True)
class HasVisited(Machine):
    """A machine whose memory says whether the episode has been in any of some states so far.

    The current state counts as visited.

    Args:
        states: A list of the labels of those states.
    """

    states: Iterable[Any]
    _among: Any = dataclasses.field(default=None, repr=False, kw_only=True)

    def _bound(self, mdp: MDP) -> Machine:
        """Return a copy that holds a mask of the watched states among the states of `mdp`."""
        labels = [self.states] if isinstance(self.states, str) else as_list("state", self.states)
        at = mdp._states.find(labels, lambda _: "HasVisited")
        return dataclasses.replace(self, _among=np.isin(np.arange(mdp.n_states), at))

    def memories(self, mdp: MDP) -> Iterable[Any]:
        """Return [False, True]: whether one of the watched states has been visited."""
        return [False, True]

    def start(self, mdp: MDP, state: Index) -> Index:
        """Return whether each first `state` is itself one of the watched states."""
        return self._among[state]

    def step(self, mdp: MDP, memory: Index, state: Index, action: Index, landed: Index) -> Index:
        """Return 1 where `memory` is already 1 or `landed` is a watched state, and otherwise 0."""
        return memory | self._among[landed]
