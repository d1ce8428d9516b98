"""The interface between the training loop and a learning algorithm."""

import abc
import dataclasses
import itertools
import math
from typing import Any, ClassVar, NamedTuple

import jax
import optax
from jax import Array

from irlnx.aggregators import Aggregator
from irlnx.errors import InputError, check_count, is_number
from irlnx.learning.spaces import Spaces, Step, View
from irlnx.pytree import Node, static


class Clock(NamedTuple):
    """How far training has got, for schedules such as that of the learning rate.

    Attributes:
        rounds: The number of rounds that are complete.
        share: `rounds` as a fraction of all the rounds in the run, from 0 to 1.
    """

    rounds: Any
    share: Any


class Setup(Node):
    """The parts of a training run that never change.

    Attributes:
        aggregator: The objective.
        learner: The learning algorithm, with its settings.
        spaces: The environment's observation shape, action space and limits on episodes.
        paired: Whether copies 2i and 2i + 1 of the environment draw the same random numbers, so
            that each can be a baseline for the other.
    """

    aggregator: Aggregator
    learner: Any = static()
    spaces: Spaces = static()
    paired: bool = static(default=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner(abc.ABC):
    """Base class of learning algorithms. An instance holds only settings.

    Its methods are pure functions for a single agent, and the training loop maps them over seeds.

    Attributes:
        envs: The number of copies of the environment in which each agent acts in parallel.
        rollout: The number of steps that each copy takes in a round, before the agent learns.
    """

    envs: int
    rollout: int

    _compares_pairs: ClassVar[bool] = False
    """Whether the algorithm can use pairs of copies with common random numbers to reduce variance.
    """

    def __post_init__(self) -> None:
        """Raise InputError unless `envs` and `rollout` are positive whole numbers."""
        self._check_counts("envs", "rollout")

    @abc.abstractmethod
    def _check(self, spaces: Spaces) -> None:
        """Raise InputError if this algorithm cannot learn in an environment with these `spaces`."""

    @abc.abstractmethod
    def _start(self, setup: Setup, key: Array) -> Any:
        """Return one agent's state before any learning, initialised with the random `key`.

        The state is a pytree with a field `policy`, which is all that `_act` needs.
        """

    @abc.abstractmethod
    def _act(self, setup: Setup, policy: Any, view: View, key: Array, greedy: bool) -> Array:
        """Return the action that one agent's `policy` takes on the single observation in `view`.

        If `greedy`, it is the best action; otherwise the agent explores, with the random `key`. A
        discrete action is an index, and a continuous one is scaled so that its box is [-1, 1].
        """

    @abc.abstractmethod
    def _learn(
        self, setup: Setup, learnt: Any, steps: Step, key: Array, clock: Clock
    ) -> tuple[Any, Any]:
        """Update one agent's state `learnt` from a round of transitions, `steps` [rollout, envs].

        Return the new state, and the agent's prediction at each step, with a leading axis [rollout
        * envs]. A prediction is the aggregator's statistic of the rewards from that step on, which
        generalises a value.
        """

    def _defaults(self, aggregator: Aggregator, exogenous: bool) -> dict[str, Any]:
        """Return, by name, a value suited to the task for each setting that may be left as None.

        `aggregator` is the objective. `exogenous` says whether the environment's rewards are mostly
        noise that no action affects.
        """
        return {}

    def _numbers(self, spaces: Spaces) -> float:
        """Estimate how many floats one agent keeps in memory: steps, activations and weights."""
        widths = (math.prod(spaces.observation), *getattr(self, "hidden", ()))
        steps = self.envs * self.rollout + getattr(self, "memory", 0)
        batch = min(getattr(self, "batch", 0), steps)
        weights = sum(a * b for a, b in itertools.pairwise(widths))
        return steps * (2.0 * widths[0] + 4) + 4.0 * batch * sum(widths) + 8.0 * weights

    def _given(self, names: tuple[str, ...]) -> list[str]:
        """Return `names` without the optional settings that were left as None."""
        unset = [x.name for x in dataclasses.fields(self) if x.default is None]
        return [name for name in names if name not in unset or getattr(self, name) is not None]

    def _check_counts(self, *names: str, least: int = 1) -> None:
        """Convert the named settings to int in place, or raise InputError if one is below `least`.

        A setting that is no whole number is refused too. An optional setting may be None.
        """
        for name in self._given(names):
            label = f"{type(self).__name__}'s {name}"
            vars(self)[name] = check_count(label, getattr(self, name), least, 2**31 - 1)

    def _check_numbers(self, *names: str, most: float = math.inf, zero: bool = False) -> None:
        """Convert the named settings to float in place, or raise InputError if one is out of range.

        Each must be finite and in (0, `most`], or in [0, `most`] if `zero` is true. An optional
        setting may be None.
        """
        for name in self._given(names):
            value = getattr(self, name)
            finite = is_number(value) and math.isfinite(value)
            if not (finite and 0 <= value <= most and (zero or value > 0)):
                raise InputError(
                    f"{type(self).__name__}'s {name} is {value!r}; it must be one number in "
                    f"{'[' if zero else '('}0, {most:g}{')' if math.isinf(most) else ']'}."
                )
            vars(self)[name] = float(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCritic(Learner):
    """Base class of learners whose actor and critic are neural networks, trained by Adam.

    Attributes:
        hidden: The widths of the networks' hidden layers.
        learning_rate: Adam's learning rate at the start of training.
        final_learning_rate: The learning rate at the end. In between it changes linearly.
    """

    hidden: tuple[int, ...] = (64, 64)
    learning_rate: float
    final_learning_rate: float = 0.0

    def __post_init__(self) -> None:
        """Raise InputError if a learning rate, a hidden width or another setting is invalid."""
        super().__post_init__()
        self._check_numbers("learning_rate")
        self._check_numbers("final_learning_rate", zero=True)
        if not isinstance(self.hidden, list | tuple):
            raise InputError(f"hidden lists layers' widths, as in (64, 64), not {self.hidden!r}.")
        vars(self)["hidden"] = tuple(check_count("A hidden width", n) for n in self.hidden)

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        """Adam on gradients clipped to a global norm of 1, without the learning rate applied."""
        return optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())

    def _descend(self, loss: Any, weights: Any, moments: Any, clock: Clock) -> tuple[Any, Any]:
        """Take one Adam step on the scalar function `loss` of `weights`.

        `moments` is the optimiser's state, and `clock` sets the learning rate. Return the new
        weights and the new optimiser state.
        """
        direction, moments = self._optimizer.update(jax.grad(loss)(weights), moments)
        return optax.tree.add_scale(weights, -self._rate(clock), direction), moments

    def _rate(self, clock: Clock) -> Array:
        """Return the learning rate at `clock`, interpolated from the first to the final."""
        return self.learning_rate * (1 - clock.share) + self.final_learning_rate * clock.share


def flat(tree: Any) -> Any:
    """Merge the first two axes of every leaf: [rollout, envs, ...] to [rollout * envs, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
