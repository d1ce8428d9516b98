"""The data that passes between an environment and a learner, and the spaces that it lies in."""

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
"""The dtype of learners, whatever JAX's settings. Sampling noise far exceeds its rounding error."""


@dataclasses.dataclass(frozen=True)
class Box:
    """A continuous action space: the vectors that lie between `low` and `high` in every entry.

    The two bounds are broadcast together and flattened, and must be finite.

    >>> Box(-1, [1, 2])
    Box(low=(-1.0, -1.0), high=(1.0, 2.0))
    """

    low: Any
    high: Any

    def __post_init__(self) -> None:
        """Store the bounds as flat tuples. Raise InputError unless they are finite and in order."""
        try:
            bounds = np.broadcast_arrays(self.low, self.high)
            low, high = (np.ravel(x).astype(float) for x in bounds)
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
    """What a learner observes of an environment at one moment, or a batch of such moments.

    Attributes:
        observation: The environment's observation.
        time: The number of steps taken so far in the episode.
        available: A mask of the discrete actions that are allowed, or None if actions are
            continuous.
    """

    observation: Shaped[AnyArray, "..."]
    time: Integer[AnyArray, "*batch"]
    available: Bool[AnyArray, "*batch A"]


class Step(NamedTuple):
    """One transition of an environment, or a batch of transitions.

    Attributes:
        before: What the learner observed when it acted.
        action: The action: an index, or a vector scaled so that its box is [-1, 1].
        reward: An array, or a dict with an array for each channel.
        after: What the step led to, before any reset.
        over: Whether the episode terminated or reached its horizon, so that no reward follows.
        ended: Whether the episode is `over` or was truncated, so that the environment is reset.
    """

    before: View
    action: Shaped[AnyArray, "..."]
    reward: Any
    after: View
    over: Bool[AnyArray, "*batch"]
    ended: Bool[AnyArray, "*batch"]


@dataclasses.dataclass(frozen=True)
class Spaces:
    """An environment's observation space, action space and limits on the length of an episode.

    Attributes:
        observation: The shape of one observation.
        states: The number of states if observations are state indices, or else None.
        actions: A `Box`, or the number of discrete actions.
        horizon: The most steps in an episode as part of the task, or None.
        time_limit: The number of steps after which an episode is truncated, or None.
        pace: The factor on the time that a network observes. It is 1, unless the network acts under
            another horizon than it was trained with.
        parts: If a discrete action has several entries, how many values each takes. The actions are
            then their combinations, in row-major order.
    """

    observation: tuple[int, ...]
    states: int | None
    actions: Box | int
    horizon: int | None
    time_limit: int | None
    pace: float = 1.0
    parts: tuple[int, ...] | None = dataclasses.field(default=None, repr=False)

    @property
    def longest(self) -> int:
        """The most steps in an episode: the lesser of the horizon and the time limit."""
        return min(n for n in (self.horizon, self.time_limit) if n)

    @property
    def reaches_horizon(self) -> bool:
        """Whether there is a horizon, and no time limit comes before it."""
        return self.horizon == self.longest

    @property
    def discrete(self) -> bool:
        """Whether actions are discrete indices, rather than vectors in a `Box`."""
        return not isinstance(self.actions, Box)

    @property
    def n_actions(self) -> int:
        """The number of discrete actions, or the number of entries in a continuous action."""
        return len(self.actions.low) if isinstance(self.actions, Box) else self.actions

    @property
    def n_features(self) -> int:
        """The length of a network's input vector, as the method `features` builds it."""
        return (self.states or math.prod(self.observation)) + bool(self.horizon)

    def features(self, view: View) -> Array:
        """Return a network's input vector for the single observation in `view`.

        It is the flattened observation, or a one-hot vector for a state index. Under a horizon it
        has one more entry, the fraction of the horizon that has passed.
        """
        seen = jax.nn.one_hot(view.observation, self.states) if self.states else view.observation
        clock = [jnp.floor(view.time * self.pace) / self.horizon] if self.horizon else []
        return jnp.hstack([jnp.ravel(seen), *clock], dtype=FLOAT)

    def played(self, action: Any) -> Any:
        """Convert a learner's action to the one that the environment receives.

        A continuous action is mapped linearly from [-1, 1] to the `Box`, and clipped to it. A
        discrete action is unchanged, unless it has `parts`, which then get a last axis.
        """
        if self.parts is not None:
            return np.stack(np.unravel_index(action, self.parts), -1)
        if not isinstance(self.actions, Box):
            return action
        exact = np.array([self.actions.low, self.actions.high])
        low, high = exact.astype(FLOAT)
        # Rounding to float32 may have moved a bound outside the box.
        least = np.where(low < exact[0], np.nextafter(low, high), low)
        most = np.where(high > exact[1], np.nextafter(high, low), high)
        return (low + (action + 1) * (high - low) / 2).clip(least, most)

    def scaled(self, played: np.ndarray) -> np.ndarray:
        """Map continuous actions from their `Box` to [-1, 1], with clipping. It undoes `played`."""
        assert isinstance(self.actions, Box)
        low, widths = self.actions.low, np.subtract(self.actions.high, self.actions.low)
        return (2 * (played - low) / np.where(widths > 0, widths, 1) - 1).clip(-1, 1).astype(FLOAT)

    def endings(self, time: Any, terminated: Any) -> tuple[Any, Any]:
        """Return the flags (over, ended) of an episode that has just taken its `time`-th step.

        It is *over* if it `terminated` or reached the horizon. It has *ended* if it is over or
        reached the time limit.
        """
        over = terminated | (time >= self.horizon) if self.horizon else terminated
        return over, over | (time >= self.longest)
