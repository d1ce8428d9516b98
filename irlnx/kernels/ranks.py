"""Rank-dependent probabilities and decision weights, for CVaR and cumulative prospect theory.

A `Table` here has an array for each of a gamble's K outcomes, and not for each action. Outcomes are
ranked from the lowest up, and equal outcomes rank in the table's order.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from irlnx.kernels.actions import Table, each, total

Weighting = Callable[[Array, Array], Array]
"""A probability weighting function w. It is called with both p and 1 - p, for precision."""

_MOST_TABULATED = 3
"""For gambles with up to this many outcomes, the weight of every subset is computed in advance."""


def _is_below(outcomes: Table, j: int, i: int) -> Array:
    """Tell, elementwise, whether outcome j ranks below outcome i. In a tie the lower index does."""
    return outcomes[j] <= outcomes[i] if j < i else outcomes[j] < outcomes[i]


def _chance_on_side(chances: Table, outcomes: Table, i: int, below: bool) -> Array:
    """Return the total probability of the outcomes that rank below outcome i, or above it.

    `below` chooses the side. Outcome i itself is not counted.
    """
    counted = (j != i and _is_below(outcomes, j, i) == below for j in range(len(outcomes)))
    return total(tuple(jnp.where(x, p, 0) for x, p in zip(counted, chances, strict=True)))


def _either_side(chances: Table, outcomes: Table) -> tuple[Table, Table]:
    """Return two tables: the total probability ranked below each outcome, and ranked above it.

    `outcomes` are a gamble's K values and `chances` their probabilities.
    """
    if isinstance(outcomes, tuple):
        places = range(len(outcomes))
        return (
            tuple(_chance_on_side(chances, outcomes, i, below=True) for i in places),
            tuple(_chance_on_side(chances, outcomes, i, below=False) for i in places),
        )
    order = jnp.argsort(lax.stop_gradient(outcomes), 0)
    ordered = jnp.take_along_axis(jnp.broadcast_to(chances, outcomes.shape), order, 0)
    zero = jnp.zeros_like(ordered[:1])
    rank = jnp.argsort(order, 0)
    below = lax.cumsum(jnp.concatenate([zero, ordered[:-1]]))
    above = lax.cumsum(jnp.concatenate([ordered[1:], zero]), reverse=True)
    return jnp.take_along_axis(below, rank, 0), jnp.take_along_axis(above, rank, 0)


def chance_below(chances: Table, outcomes: Table) -> Table:
    """Return, for each of a gamble's outcomes, the total probability of the outcomes below it.

    For outcomes (5, 1, 3) with chances (0.2, 0.5, 0.3), the result is (0.8, 0, 0.5). Of two equal
    outcomes, the earlier counts as the lower.
    """
    return _either_side(chances, outcomes)[0]


def decision_weights(weighting: Weighting, chances: Table) -> Callable[[Table], Table]:
    """Return a function that maps a gamble's outcomes to their rank-dependent decision weights.

    The weight of outcome x is w(P[X <= x]) - w(P[X < x]), where w is `weighting` and the outcomes
    have the probabilities `chances`. The function is a pytree, so it can pass through `jit`.
    """
    if not isinstance(chances, tuple) or not 1 < len(chances) <= _MOST_TABULATED:
        return Partial(_weighted, weighting, chances)

    def chance(among: tuple[bool, ...], side: bool) -> Array:
        return total(tuple(p for p, x in zip(chances, among, strict=True) if x == side))

    sets = itertools.product((False, True), repeat=len(chances))
    weights = {x: weighting(chance(x, True), chance(x, False)) for x in sets if any(x) != all(x)}
    return Partial(_looked_up, weights)


def _weighted(weighting: Weighting, chances: Table, outcomes: Table) -> Table:
    """Return each outcome's decision weight, w(P[X <= x]) - w(P[X < x]), with w = `weighting`."""

    def weight(p: Array, below: Array, above: Array) -> Array:
        return weighting(below + p, above) - weighting(below, above + p)

    return each(weight, chances, *_either_side(chances, outcomes))


def _looked_up(weights: dict[tuple[bool, ...], Array], outcomes: Table) -> Table:
    """Return each outcome's decision weight, w(P[X <= x]) - w(P[X < x]), by table look-up.

    `weights` maps each proper, non-empty subset of the outcomes, given as a tuple of flags, to the
    weighted probability w of that subset.
    """

    def weight(i: int, own: bool, among: tuple[bool, ...] = ()) -> Any:
        """Return w of the set of outcomes below outcome i, which includes i itself if `own`.

        `among` has the membership of the outcomes that the recursion has already decided.
        """
        if (j := len(among)) == len(outcomes):
            return weights.get(among, float(all(among)))
        if j == i:
            return weight(i, own, (*among, own))
        with_it, without = (weight(i, own, (*among, x)) for x in (True, False))
        return jnp.where(_is_below(outcomes, j, i), with_it, without)

    return tuple(weight(i, True) - weight(i, False) for i in range(len(outcomes)))
