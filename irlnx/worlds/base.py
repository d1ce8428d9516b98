"""What every kind of world offers. Code asks a world what it can do, and does not test its type."""

import abc
from typing import Any, ClassVar

import pandas as pd

from irlnx.errors import InputError
from irlnx.kernels.dynamics import Dynamics
from irlnx.tables.labels import Labels, pair_name


class World(abc.ABC):
    """The states in which an agent decides, its actions there, and how long an episode can last.

    A caller's world is an `MDP`, a `DatedWorld` or a `SampledWorld`. In each a reward is an array
    [S, A], with a row for each of the S states and a column for each of the A actions.

    Attributes:
        terminal: Bool [S]. An episode ends on entering one of these states.
        available: Bool [S, A]: which actions can be taken in each state.
        horizon: The most decisions in an episode, or None if the agent knows of no such limit.
        delays: When each action pays, [S, A], if the world `_is_dated`. Otherwise None.
        _states: The states' labels.
        _actions: The actions' labels.
        _is_tabular: Whether the states are all that there are, and each transition between them is
            listed with its probability. Only such a world has `matrix`, `transitions` and
            `initial`, and only there can episodes be drawn or whole distributions be computed.
        _is_dated: Whether an episode is one choice between payments that arrive after `delays`.
    """

    terminal: Any
    available: Any
    horizon: int | None
    delays: Any = None
    _states: Labels
    _actions: Labels
    _is_tabular: ClassVar[bool] = False
    _is_dated: ClassVar[bool] = False

    @property
    def n_states(self) -> int:
        """The number of states, S."""
        return len(self._states)

    @property
    def n_actions(self) -> int:
        """The number of actions, A."""
        return len(self._actions)

    @property
    def actions(self) -> pd.Index:
        """The actions' labels, in the order of every array."""
        return self._actions.index

    @property
    def depth(self) -> int | None:
        """The most decisions on any path, if the world is known to have no cycles. Else None."""
        return None

    @property
    def _most_decisions(self) -> int | None:
        """The horizon, or failing that the depth. It is None if an episode may last for ever."""
        return self.horizon or self.depth

    @property
    @abc.abstractmethod
    def _is_estimated(self) -> bool:
        """Whether the transitions were estimated from data, by counting or by regression.

        A world that a caller can fit in then has `_variance`, which gives their sampling error.
        """

    @property
    def _has_random_outcomes(self) -> bool:
        """Whether some action may have several outcomes, so that an attitude to risk matters."""
        return True

    def _check_tabular(self, what: str) -> None:
        """Raise InputError unless the world `_is_tabular`. `what` names the caller."""
        if not self._is_tabular:
            raise InputError(
                f"{what} needs a tabular world, which lists every state and the probability of "
                "every transition. A SampledWorld has only its own demonstrations, and a "
                "regression that gives expected values. Bin the states and use "
                "irlnx.estimate_world, or run a policy in an environment with irlnx.learning.play."
            )

    def _name(self, state: Any, action: Any) -> str:
        """Return the words by which an error names the state and action at these positions."""
        return pair_name(self._states, self._actions, int(state) * self.n_actions + int(action))

    def _described(self, kind: str, sizes: dict[str, int], note: str | None) -> str:
        """Return a repr such as "MDP(2 states, 1 action, cyclic)". A horizon replaces `note`."""
        parts = [f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s" for noun, n in sizes.items()]
        if self.horizon:
            parts.append(f"horizon {self.horizon}")
        elif note:
            parts.append(note)
        return f"{kind}({', '.join(parts)})"


class FiniteWorld(World):
    """A world whose every step leads to one of its own states, so that a recursion can solve it.

    An `MDP` is one. A `SampledWorld` is not, and is solved through its `Anchors`, which are. Each
    method that returns `Dynamics` gives the kernels' view of the world, with floats in `dtype`.
    """

    @abc.abstractmethod
    def _world(self, dtype: Any) -> Dynamics:
        """Return the dynamics with the usual expectation, of a value for each next state."""

    @abc.abstractmethod
    def _world_under_risk(self, translation_invariant: bool, dtype: Any) -> Dynamics:
        """Return the dynamics with a certainty equivalent in place of the expectation.

        `translation_invariant` is the attribute of that name of the agent's `Risk`.
        """

    def _world_for_statistics(self, dtype: Any) -> Dynamics:
        """Return the dynamics with an expectation that can average an aggregator's statistic."""
        return self._world(dtype)

    def _world_for_layers(self, dtype: Any) -> Dynamics:
        """Return the dynamics prepared for a pass over their `layers`, which they must have."""
        return self._world(dtype)

    @property
    @abc.abstractmethod
    def _n_transitions(self) -> int:
        """How many outcomes the expectation averages over, in all states and actions together."""

    @property
    @abc.abstractmethod
    def _endless_state(self) -> int | None:
        """A state from which some policy may never end, or None if every policy is sure to end."""

    @abc.abstractmethod
    def _lifetime(self, itemsize: int) -> int | None:
        """Return a number of steps after which every policy has all but surely ended, or None.

        The chance of still playing must be negligible in a float of `itemsize` bytes.
        """
