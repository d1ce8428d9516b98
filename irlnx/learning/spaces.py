"""What passes between an environment and a learner."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Integer, Shaped

from irlnx.errors import InputError
from irlnx.pytree import AnyArray

FLOAT = jnp.float32
"""Learners work in single precision, whatever JAX's settings: sampling noise far exceeds it."""


@dataclasses.dataclass(frozen=True)
class Box:
    """Continuous actions: vectors between `low` and `high`, which broadcast together.

    >>> Box(-1, [1, 2])
    Box(low=(-1.0, -1.0), high=(1.0, 2.0))
    """

    low: Any
    high: Any

    def __post_init__(self) -> None:
        try:
            low, high = (
                np.ravel(x).astype(float) for x in np.broadcast_arrays(self.low, self.high)
            )
        except (TypeError, ValueError):
            raise InputError(
                f"A Box cannot run from {self.low!r} to {self.high!r}. Give each bound as one "
                "number, or as a number for each entry of an action."
            ) from None
        # Gymnasium's environments often write float32's greatest number for no bound.
        sound = (np.maximum(abs(low), abs(high)) < np.finfo(FLOAT).max / 4) & (low <= high)
        if not sound.all():
            i = sound.argmin()
            raise InputError(
                f"Unsupported action space: entry {i} runs from {low[i]:g} to {high[i]:g}. Give "
                "each entry finite bounds, the lower first."
            )
        vars(self).update(low=tuple(low.tolist()), high=tuple(high.tolist()))


class View(NamedTuple):
    """What a learner sees. `available` is None unless actions are discrete."""

    observation: Shaped[AnyArray, "..."]
    time: Integer[AnyArray, "*batch"]
    available: Bool[AnyArray, "*batch A"]


class Step(NamedTuple):
    """One transition. `after` is where it led, even if the episode then began again.

    The `reward` is an array, or a dict with one for each channel.

    An episode is `over` when nothing follows, and has `ended` when it is over or out of time.
    """

    before: View
    action: Shaped[AnyArray, "..."]
    reward: Any
    after: View
    over: Bool[AnyArray, "*batch"]
    ended: Bool[AnyArray, "*batch"]


@dataclasses.dataclass(frozen=True)
class Spaces:
    """The shapes of an environment. Observations are numbered if `states` says how many.

    A network's clock runs at `pace`, which is 1 unless it acts under another horizon than its own.
    """

    observation: tuple[int, ...]
    states: int | None
    actions: Box | int
    horizon: int | None
    time_limit: int | None
    pace: float = 1.0

    @property
    def longest(self) -> int:
        """The most steps in an episode."""
        return min(n for n in (self.horizon, self.time_limit) if n)

    @property
    def reaches_horizon(self) -> bool:
        """Whether there is a horizon, and no time limit comes before it."""
        return self.horizon == self.longest

    @property
    def discrete(self) -> bool:
        """Whether actions are numbered."""
        return not isinstance(self.actions, Box)

    @property
    def n_actions(self) -> int:
        """How many actions there are, or how many entries one has."""
        return len(self.actions.low) if isinstance(self.actions, Box) else self.actions

    @property
    def n_features(self) -> int:
        """The length of `features`."""
        return (self.states or math.prod(self.observation)) + bool(self.horizon)

    def features(self, view: View) -> Array:
        """A network's input. Under a horizon it ends with the share of the time that has passed."""
        seen = jax.nn.one_hot(view.observation, self.states) if self.states else view.observation
        clock = [jnp.floor(view.time * self.pace) / self.horizon] if self.horizon else []
        return jnp.hstack([jnp.ravel(seen), *clock], dtype=FLOAT)

    def played(self, action: Any) -> Any:
        """An action in the environment's units. Learners see every box as [-1, 1]."""
        if not isinstance(self.actions, Box):
            return action
        exact = np.array([self.actions.low, self.actions.high])
        low, high = exact.astype(FLOAT)
        # Rounding to float32 may have moved a bound outside the box.
        least = np.where(low < exact[0], np.nextafter(low, high), low)
        most = np.where(high > exact[1], np.nextafter(high, low), high)
        return (low + (action + 1) * (high - low) / 2).clip(least, most)

    def endings(self, time: Any, terminated: Any) -> tuple[Any, Any]:
        """Whether an episode is over after `time` steps, and whether it has ended."""
        over = terminated | (time >= self.horizon) if self.horizon else terminated
        return over, over | (time >= self.longest)
