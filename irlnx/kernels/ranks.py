"""Probabilities that depend on an outcome's rank in its gamble.

A table here has an entry for each of a gamble's K outcomes. Equal ones rank in the table's order.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from irlnx.kernels.actions import Table, each, total

Weighting = Callable[[Array, Array], Array]
"""From p and 1 - p to the weight of an event."""

_MOST_TABULATED = 3
"""Up to this many outcomes, every set of them is weighted in advance."""


def _is_below(outcomes: Table, j: int, i: int) -> Array:
    return outcomes[j] <= outcomes[i] if j < i else outcomes[j] < outcomes[i]


def _chance_on_side(chances: Table, outcomes: Table, i: int, below: bool) -> Array:
    """The chance of the outcomes that rank below the i-th, or else of those above it."""
    counted = (j != i and _is_below(outcomes, j, i) == below for j in range(len(outcomes)))
    return total(tuple(jnp.where(x, p, 0) for x, p in zip(counted, chances, strict=True)))


def _either_side(chances: Table, outcomes: Table) -> tuple[Table, Table]:
    """For each outcome, the chance of those that rank below it, and of those above."""
    if isinstance(outcomes, tuple):
        places = range(len(outcomes))
        return (
            tuple(_chance_on_side(chances, outcomes, i, below=True) for i in places),
            tuple(_chance_on_side(chances, outcomes, i, below=False) for i in places),
        )
    order = jnp.argsort(lax.stop_gradient(outcomes), 0)
    ordered = jnp.take_along_axis(jnp.broadcast_to(chances, outcomes.shape), order, 0)
    zero, rank = jnp.zeros_like(ordered[:1]), jnp.argsort(order, 0)
    below = lax.cumsum(jnp.concatenate([zero, ordered[:-1]]))
    above = lax.cumsum(jnp.concatenate([ordered[1:], zero]), reverse=True)
    return jnp.take_along_axis(below, rank, 0), jnp.take_along_axis(above, rank, 0)


def chance_below(chances: Table, outcomes: Table) -> Table:
    """For each outcome, the chance of those that rank below it."""
    return _either_side(chances, outcomes)[0]


def decision_weights(weighting: Weighting, chances: Table) -> Callable[[Table], Table]:
    """From outcomes to w(chance of each or one below) - w(chance of one below), as a pytree."""
    if not isinstance(chances, tuple) or not 1 < len(chances) <= _MOST_TABULATED:
        return Partial(_weighted, weighting, chances)

    def chance(among: tuple[bool, ...], side: bool) -> Array:
        return total(tuple(p for p, x in zip(chances, among, strict=True) if x == side))

    sets = itertools.product((False, True), repeat=len(chances))
    weights = {x: weighting(chance(x, True), chance(x, False)) for x in sets if any(x) != all(x)}
    return Partial(_looked_up, weights)


def _weighted(weighting: Weighting, chances: Table, outcomes: Table) -> Table:
    def weight(p: Array, below: Array, above: Array) -> Array:
        return weighting(below + p, above) - weighting(below, above + p)

    return each(weight, chances, *_either_side(chances, outcomes))


def _looked_up(weights: dict[tuple[bool, ...], Array], outcomes: Table) -> Table:
    def weight(i: int, own: bool, among: tuple[bool, ...] = ()) -> Any:
        if (j := len(among)) == len(outcomes):
            return weights.get(among, float(all(among)))
        if j == i:
            return weight(i, own, (*among, own))
        with_it, without = (weight(i, own, (*among, x)) for x in (True, False))
        return jnp.where(_is_below(outcomes, j, i), with_it, without)

    return tuple(weight(i, True) - weight(i, False) for i in range(len(outcomes)))
