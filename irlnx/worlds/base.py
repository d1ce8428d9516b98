"""What every kind of world offers. Code asks a world what it can do, and does not test its type."""

import abc
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import pandas as pd

from irlnx.errors import InputError
from irlnx.kernels.dynamics import Dynamics
from irlnx.parameters import Unknown
from irlnx.tables.labels import Labels, pair_name


class World(abc.ABC):
    """A Markov decision process without its reward: states, actions, dynamics and a horizon.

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
        _is_factored: Whether the expectation is taken one independent variable at a time, so that
            the transitions are listed only if something needs each of them.
    """

    terminal: Any
    available: Any
    horizon: int | None
    delays: Any = None
    _states: Labels
    _actions: Labels
    _is_tabular: ClassVar[bool] = False
    _is_dated: ClassVar[bool] = False
    _is_factored: ClassVar[bool] = False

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
    def _box(self) -> Any:
        """The `ActionBox` of continuous actions, whose nodes are `actions`; or None."""
        return self._actions.box

    @property
    def depth(self) -> int | None:
        """The most decisions on any path, if the world is known to have no cycles. Else None."""
        return None

    @property
    def _most_decisions(self) -> int | None:
        """The most decisions in an episode, or None if an episode may last for ever.

        It is the horizon if there is one, and otherwise the longest path of an acyclic world.
        """
        return self.horizon or self.depth

    @property
    @abc.abstractmethod
    def _is_estimated(self) -> bool:
        """Whether the transitions were estimated from data, by counting or by regression.

        If so, an `MDP` or a `SampledWorld` gives their sampling error by its `_variance`.
        """

    @property
    def _has_random_outcomes(self) -> bool:
        """Whether some action may have several outcomes, so that an attitude to risk matters."""
        return True

    @property
    def _times(self) -> Any:
        """Each state's time if time is one of the world's variables, and otherwise None."""
        return None

    @property
    def _planned_in(self) -> Any:
        """The world in which agents plan: the one that they believe in, or else this one."""
        return self

    @property
    def _parameters(self) -> dict[str, Unknown]:
        """The unknowns of the transitions, and of what agents believe of them, by name."""
        return {}

    def _with_params(self, params: Mapping[str, Any]) -> Any:
        """Return the world with those of its `_parameters` that `params` names at those values."""
        return self

    def _check_tabular(self, what: str) -> None:
        """Raise InputError unless this world lists every state and transition probability.

        An `MDP` does, and a `SampledWorld` does not. `what` names the function that needs them, for
        the message.
        """
        if not self._is_tabular:
            raise InputError(
                f"{what} needs a tabular world, which lists every state and the probability of "
                "every transition. A SampledWorld has only its own demonstrations, and a "
                "regression that gives expected values. Bin the states and use "
                "irlnx.estimate_world, or run a policy in an environment with irlnx.learning.play."
            )

    def _clipped_as(self, box: Any) -> Any:
        """Return this world, in which agents' continuous actions are clipped as those of `box`."""
        own: Any = self._actions
        if own.box is None or box is None or own.box.clipped == box.clipped:
            return self
        if (own.box.low, own.box.high) != (box.low, box.high):
            return self
        world, actions = copy.copy(self), copy.copy(own)
        actions.box = dataclasses.replace(own.box, clipped=box.clipped)
        vars(world).update(_actions=actions)
        return world

    def _check_discrete(self, what: str) -> None:
        """Raise InputError if the actions are continuous. `what` names what needs discrete ones."""
        if self._box is not None:
            raise InputError(
                f"{what} needs discrete actions, and this world's are continuous. Put them in a "
                "few bins, and build the world without action_bounds=."
            )

    def _name(self, state: Any, action: Any) -> str:
        """Return text such as "state 'home', action 'go'" for these indices, for a message."""
        return pair_name(self._states, self._actions, int(state) * self.n_actions + int(action))

    @property
    def _counted_actions(self) -> dict[str, int]:
        """How many actions there are, or how many dimensions they have, for `_described`."""
        if self._box is None:
            return {"action": self.n_actions}
        return {"continuous action": self._box.dimensions}

    def _described(self, kind: str, sizes: dict[str, int], note: str | None) -> str:
        """Return a repr such as "MDP(2 states, 1 action, cyclic)".

        `kind` is the class's name, and `sizes` maps nouns to their counts. The last item is the
        horizon if the world has one, and otherwise any `note`.
        """
        parts = [f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s" for noun, n in sizes.items()]
        if self.horizon:
            parts.append(f"horizon {self.horizon}")
        elif note:
            parts.append(note)
        return f"{kind}({', '.join(parts)})"


class FiniteWorld(World):
    """A world with finitely many states, which dynamic programming can solve.

    An `MDP` is one. A `SampledWorld` is not, and is solved through its `Anchors`, which are. Each
    method that returns `Dynamics` gives the kernels' view of the world, with floats in `dtype`.
    """

    @abc.abstractmethod
    def _world(self, dtype: Any) -> Dynamics:
        """Return the allowed actions and transitions as the planning kernels take them.

        The result's operator takes the ordinary expectation of a value over next states. Its floats
        are in `dtype`.
        """

    @abc.abstractmethod
    def _world_under_risk(self, translation_invariant: bool, dtype: Any) -> Dynamics:
        """Return the planning kernels' view of this world for a risk-sensitive agent.

        Its operator takes a certainty equivalent over next states, in place of the expectation.
        `translation_invariant` says that adding c to every outcome adds c to the agent's
        equivalent. Floats are in `dtype`.
        """

    def _world_for_statistics(self, dtype: Any) -> Dynamics:
        """Return the planning kernels' view of this world for an agent with a reward aggregator.

        Its operator must be able to average, over next states, the aggregator's summary of future
        rewards, such as their maximum. By default this is the same as `_world(dtype)`.
        """
        return self._world(dtype)

    def _world_for_fixed_points(self, dtype: Any) -> Dynamics:
        """Return the planning kernels' view of this world for a discount with a geometric tail.

        It may say how to factorise a policy's linear system. By default this is `_world(dtype)`.
        """
        return self._world(dtype)

    def _world_for_layers(self, dtype: Any) -> Dynamics:
        """Return the planning kernels' view of an acyclic world, for solving it layer by layer.

        A layer holds the states whose longest path to an end has the same length. By default this
        is the same as `_world(dtype)`.
        """
        return self._world(dtype)

    @property
    @abc.abstractmethod
    def _n_transitions(self) -> int:
        """The number of (state, action, next state) triples that the world stores."""

    @property
    @abc.abstractmethod
    def _endless_state(self) -> int | None:
        """The index of a state from which some policy may never end, or None if there is none."""

    @abc.abstractmethod
    def _lifetime(self, itemsize: int) -> int | None:
        """Return a number of steps by which an episode has almost surely ended, under any policy.

        The chance of lasting longer is negligible in a float of `itemsize` bytes. Return None if no
        such number is known.
        """
