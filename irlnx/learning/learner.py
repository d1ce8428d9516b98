"""What the training loop asks of a learner."""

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
    """The rounds that are done, and their share of all that were asked for."""

    rounds: Any
    share: Any


class Setup(Node):
    """Who learns what, and in which spaces. If `paired`, copies 2i and 2i + 1 share their luck."""

    aggregator: Aggregator
    learner: Any = static()
    spaces: Spaces = static()
    paired: bool = static(default=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner(abc.ABC):
    """Settings, and the rules for one seed. Each round, `envs` copies take `rollout` steps."""

    envs: int
    rollout: int

    _compares_pairs: ClassVar[bool] = False
    """Whether it gains from pairs of copies that draw the same random numbers."""

    def __post_init__(self) -> None:
        self._check_counts("envs", "rollout")

    @abc.abstractmethod
    def _check(self, spaces: Spaces) -> None:
        """Refuse an environment that it cannot learn in."""

    @abc.abstractmethod
    def _start(self, setup: Setup, key: Array) -> Any:
        """All that it knows before it has seen anything. Its `policy` is enough to act on."""

    @abc.abstractmethod
    def _act(self, setup: Setup, policy: Any, view: View, key: Array, greedy: bool) -> Array:
        """One action."""

    @abc.abstractmethod
    def _learn(
        self, setup: Setup, learnt: Any, steps: Step, key: Array, clock: Clock
    ) -> tuple[Any, Any]:
        """What it knows after steps [rollout, envs], and the statistic it predicts of each."""

    def _defaults(self, aggregator: Aggregator, exogenous: bool) -> dict[str, Any]:
        """Choose a value for each setting that may be left as None, to suit the task."""
        return {}

    def _numbers(self, spaces: Spaces) -> float:
        """About how many numbers one seed holds: steps, a batch's activations, and weights."""
        widths = (math.prod(spaces.observation), *getattr(self, "hidden", ()))
        steps = self.envs * self.rollout + getattr(self, "memory", 0)
        batch = min(getattr(self, "batch", 0), steps)
        weights = sum(a * b for a, b in itertools.pairwise(widths))
        return steps * (2.0 * widths[0] + 4) + 4.0 * batch * sum(widths) + 8.0 * weights

    def _given(self, names: tuple[str, ...]) -> list[str]:
        """Leave out the settings that are None, if that is their default."""
        unset = [x.name for x in dataclasses.fields(self) if x.default is None]
        return [name for name in names if name not in unset or getattr(self, name) is not None]

    def _check_counts(self, *names: str, least: int = 1) -> None:
        for name in self._given(names):
            label = f"{type(self).__name__}'s {name}"
            vars(self)[name] = check_count(label, getattr(self, name), least, 2**31 - 1)

    def _check_numbers(self, *names: str, most: float = math.inf, zero: bool = False) -> None:
        for name in self._given(names):
            value = getattr(self, name)
            finite = is_number(value) and math.isfinite(value)
            if not (finite and 0 <= value <= most and (value or zero)):
                raise InputError(
                    f"{type(self).__name__}'s {name} is {value!r}; it must be one number in "
                    f"{'[' if zero else '('}0, {most:g}{')' if math.isinf(most) else ']'}."
                )
            vars(self)[name] = float(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCritic(Learner):
    """A learner with networks, which descend by Adam at a rate that changes linearly."""

    hidden: tuple[int, ...] = (64, 64)
    learning_rate: float
    final_learning_rate: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_numbers("learning_rate")
        self._check_numbers("final_learning_rate", zero=True)
        if not isinstance(self.hidden, list | tuple):
            raise InputError(f"hidden lists layers' widths, as in (64, 64), not {self.hidden!r}.")
        vars(self)["hidden"] = tuple(check_count("A hidden width", n) for n in self.hidden)

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())

    def _descend(self, loss: Any, weights: Any, moments: Any, clock: Clock) -> tuple[Any, Any]:
        """The weights and the optimiser's state after one step down `loss`."""
        direction, moments = self._optimizer.update(jax.grad(loss)(weights), moments)
        return optax.tree.add_scale(weights, -self._rate(clock), direction), moments

    def _rate(self, clock: Clock) -> Array:
        """Return the learning rate at this point of the run."""
        return self.learning_rate * (1 - clock.share) + self.final_learning_rate * clock.share


def flat(tree: Any) -> Any:
    """[rollout, envs, ...] as [rollout * envs, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
