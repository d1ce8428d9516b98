"""The expectation of a reward that depends on the next observation, in a sampled world.

    E[r(x, a, X')] = s * r(x, a, x) + E[r(x, a, X') - s * r(x, a, x)]

The first term is exact, and the second is a regression on the logged transitions. The share s is
fitted with it. It is 1 for whatever does not depend on the next observation, which so suffers no
approximation. It is near 0 for a jump at a threshold that the world's noise smooths away.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from irlnx import memory
from irlnx.errors import InputError
from irlnx.pytree import AnyArray, Node, array_module, at_full_precision, each_channel, is_traced
from irlnx.worlds.sampled.transitions import Transitions

if TYPE_CHECKING:
    from irlnx.worlds.sampled.world import SampledWorld

_AT_ONCE = 2**15
"""Transitions whose basis is held at once."""

_ROUNDING = 1e-6
"""The share of a regressor's own sum of squares that is added to the regression's denominator.

If the basis explains that regressor entirely, what is left of it is rounding error, and without
this it would get an arbitrary coefficient.
"""

_TINY = 1e-18
"""What is added to that denominator so that it is not zero for a constant regressor."""

Table = Callable[["SampledWorld"], Any]
"""Gives some values [S, A or 1, ...] in a world whose next observations are given, or a dict."""


class Smoother(Node):
    """The linear map from a value for each of N transitions to its regression's coefficients.

    Attributes:
        basis: The basis at each transition's observation.
        loadings: The functions of its action, as `Ridge.loadings` gives them.
        gain: What `Ridge.gain` gives, for all the transitions.
    """

    basis: Float[AnyArray, "N K"]
    loadings: Float[AnyArray, "N J"]
    gain: Float[AnyArray, "groups inputs inputs"]

    @classmethod
    def of(cls, world: SampledWorld, log: Transitions, gain: np.ndarray) -> Self:
        """Return the part of the map that is due to some transitions. The parts add up."""
        ridge = world._ridge
        what = f"Regressing a reward on {len(log.action):,} transitions"
        size = 16.0 * len(log.action) * len(world._approximation.projection)
        memory.require(size, what, "Log fewer, or use rewards.Linear.", host=True)
        basis = world._approximation.basis(log.observation)
        return cls(basis, ridge.loadings(log.action), gain)

    @at_full_precision
    def __call__(self, values: Float[AnyArray, "N *rest"]) -> Float[AnyArray, "J K *rest"]:
        """Return the coefficients of the regression of `values`."""
        count, functions = self.loadings.shape
        by_function = self.loadings[:, :, None] * values.reshape(count, 1, -1)
        moments = self.basis.T @ by_function.reshape(count, -1)
        moments = moments.reshape(len(moments), functions, -1).transpose(1, 0, 2)
        found = self.gain @ moments.reshape(*self.gain.shape[:2], -1)
        return found.reshape(functions, -1, *values.shape[1:])

    def fitted(self, coefficients: Float[AnyArray, "J K *rest"]) -> Float[AnyArray, "N *rest"]:
        """Return a regression's values at these transitions."""
        return Predictor(self.basis, self.loadings[:, None])(coefficients)[:, 0]


class Predictor(Node):
    """The linear map from a regression's coefficients to its values at S observations, [S, A].

    Attributes:
        basis: The basis at each observation.
        loadings: The functions of each action, which may differ between observations.
    """

    basis: Float[AnyArray, "S K"]
    loadings: Float[AnyArray, "#S A J"]

    @classmethod
    def of(cls, world: SampledWorld) -> Self:
        """Return the map to the world's own observations and actions."""
        acts = world._each_action
        loadings = world._ridge.loadings(acts.reshape(-1, *acts.shape[2:]))
        basis = world._approximation.basis(world.observations)
        return cls(basis, loadings.reshape(*acts.shape[:2], -1))

    def in_states(self, states: Any) -> Self:
        """Return the map to only some of the observations, which must share their actions."""
        return self._with(basis=self.basis[states])

    @at_full_precision
    def __call__(self, coefficients: Float[AnyArray, "J K *rest"]) -> Float[AnyArray, "S A *rest"]:
        """Return the regression's values."""
        xp = array_module(self.basis, self.loadings, coefficients)
        flat = coefficients.reshape(*coefficients.shape[:2], -1)
        found = self.loadings @ xp.tensordot(self.basis, flat, (1, 1))
        return found.reshape(*found.shape[:2], *coefficients.shape[2:])


class Averaging(NamedTuple):
    """The regression of some values that depend on the next observation.

    Attributes:
        coefficients: Those of the regression, [J, K, ...].
        share: How much of the value of staying put is added to it, [...].
        low: The least that the expectation can be, or None if that is not known.
        high: The most.
    """

    coefficients: Any
    share: Any
    low: Any = None
    high: Any = None

    @classmethod
    def of(cls, batches: Callable[[], Iterable[tuple[Smoother, Any, Any]]]) -> Self:
        """Regress the values that `batches()` yields, as they were and as if nothing had moved."""
        of_change: Any = 0
        of_staying: Any = 0
        for smoother, after, before in batches():
            of_change += smoother(after - before)
            of_staying += smoother(before)
        # The share is the coefficient of what the basis cannot follow in the value of staying.
        products: Any = 0
        squares: Any = _TINY
        for smoother, after, before in batches():
            rough = before - smoother.fitted(of_staying)
            products += (rough * (after - before - smoother.fitted(of_change))).sum(0)
            squares += (rough**2 + _ROUNDING * (before - before.mean(0)) ** 2).sum(0)
        less = (products / squares).clip(-1, 0)
        return cls(of_change - less * of_staying, 1 + less)

    def __call__(self, predictor: Predictor, staying: Any) -> Any:
        """Return the expectation [S, A, ...], given the values of staying put at the same pairs."""
        found = self.share * staying + predictor(self.coefficients)
        if self.low is None:
            return found
        xp = array_module(found)
        return xp.clip(found, xp.minimum(self.low, staying), xp.maximum(self.high, staying))


def known_transitions(world: SampledWorld) -> tuple[Transitions, np.ndarray]:
    """Return the transitions on which a reward is regressed, and that regression's gain.

    They are those with an outcome, and then any that the horizon ended. Raise InputError if one's
    next observation was not seen.
    """
    log, last = world._log.only(world._log.has_outcome), world._at_horizon
    if last is not None:
        log = Transitions._make(map(np.concatenate, zip(log, last, strict=True)))
    if (is_unseen := np.isnan(log.following[:, 0])).any():
        raise InputError(
            f"The reward depends on next_obs, and episode {log.episode[is_unseen.argmax()]}, "
            "counting from 0, ends with no observation after its last action. Give each episode "
            "one more observation than actions."
        )
    return log, world._ridge.gain(world._approximation.basis, last)


def at_transitions(world: SampledWorld, log: Transitions) -> tuple[SampledWorld, SampledWorld]:
    """Return the world at these transitions: as they happened, and as if nothing had moved."""
    acts = None if world._box is None else log.action
    after, before = (world._at(log.observation, acts, x) for x in (log.following, log.observation))
    return after, before


def of_action_taken(table: Any, actions: Any) -> Any:
    """Pick each row's own action out of a table [N, A or 1, ...], given their positions."""
    if table.shape[1] == 1:
        return table[:, 0]
    return table[np.arange(len(table)), actions]


def _batches(world: SampledWorld, table: Table) -> Iterator[tuple[Transitions, Any, Any]]:
    """Yield batches of transitions, with `table` as it was and as if nothing had moved."""
    log = known_transitions(world)[0]
    for first in range(0, len(log.action), _AT_ONCE):
        some = log.only(slice(first, first + _AT_ONCE))
        taken = functools.partial(of_action_taken, actions=some.action)
        after, before = (each_channel(taken, table(x)) for x in at_transitions(world, some))
        yield some, after, before


def regressed(world: SampledWorld, table: Table) -> Any:
    """Return the `Averaging` of `table`, or a dict with that of each channel."""
    logs, afters, befores = zip(*_batches(world, table), strict=True)
    gain = known_transitions(world)[1]

    def of_channel(*values: Any) -> Averaging:
        values = tuple(x * 1.0 for x in values)
        parts = list(zip(logs, values[: len(logs)], values[len(logs) :], strict=True))
        found = Averaging.of(lambda: ((Smoother.of(world, x, gain), a, b) for x, a, b in parts))
        if is_traced(values):
            return found
        # An indicator's expectation is a chance, and a regression would overshoot at its jump.
        seen = np.concatenate(values)
        low, high = seen.min(0), seen.max(0)
        is_indicator = ((seen == low) | (seen == high)).all(0)
        low, high = np.where(is_indicator, low, -np.inf), np.where(is_indicator, high, np.inf)
        return found._replace(low=low, high=high)

    return jax.tree.map(of_channel, *afters, *befores)


def expected(world: SampledWorld, table: Table, regression: Any) -> Any:
    """Return the expectation of `table` over next observations, given what `regressed` gave."""
    predictor = Predictor.of(world)
    return jax.tree.map(lambda x, own: own(predictor, x), table(world._staying), regression)


def effects(
    world: SampledWorld, table: Table, slopes: Float[np.ndarray, "P J K"]
) -> Float[np.ndarray, "P N"]:
    """Return how far each transition's residual in the regression of `table` moves P functions.

    `slopes` holds each function's gradient in the regression's coefficients. The N transitions are
    the `known_transitions`.
    """
    gain, found = known_transitions(world)[1], regressed(world, table)
    weights = (gain @ slopes.reshape(len(slopes), *gain.shape[:2], 1)).reshape(slopes.shape)
    parts = []
    for log, after, before in _batches(world, table):
        rows = Smoother.of(world, log, gain)
        residuals = after - found.share * before - rows.fitted(found.coefficients)
        parts.append([rows.fitted(x) * residuals for x in weights])
    return np.hstack(parts)
