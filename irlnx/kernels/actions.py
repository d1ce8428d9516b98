"""Tables: an array for each action, as a tuple or stacked along a first axis.

In a tuple, a maximum or a sum over actions is elementwise and fuses with what feeds it. XLA's CPU
code is up to 50 times slower at reducing a short axis. But each entry of a tuple is compiled by
itself, so small problems, and those with many actions, are stacked.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from irlnx.pytree import AnyArray

MAX_UNROLL = 16
"""Longest axis that is written out term by term."""

if TYPE_CHECKING:
    Table = Any
else:
    Table = tuple[Array, ...] | Array


def split(array: AnyArray, axis: int = 0, stacked: bool = False) -> Table:
    """A table from one array that has the actions on `axis`."""
    if stacked or array.shape[axis] > MAX_UNROLL:
        return jnp.moveaxis(array, axis, 0)
    return jnp.unstack(array, axis=axis)


def split_like(table: Table, array: AnyArray) -> Table:
    """An array with the actions first, laid out like `table`."""
    return split(array, stacked=not isinstance(table, tuple))


def stack(table: Table, axis: int = 0) -> Array:
    """One array with the actions on `axis`."""
    return jnp.stack(table, axis) if isinstance(table, tuple) else jnp.moveaxis(table, 0, axis)


def each(function: Callable[..., Array], *tables: Table) -> Table:
    """`function` of each action's arrays. It must broadcast over a leading axis."""
    return tuple(map(function, *tables)) if isinstance(tables[0], tuple) else function(*tables)


def map_actions(function: Callable[..., Any], *tables: Any) -> Any:
    """As `each`, for a `function` that does not broadcast. An action's entry may be a pytree."""
    if isinstance(tables[0], tuple):
        return tuple(map(function, *tables))
    return jax.vmap(function)(*tables)


def total(table: Table) -> Array:
    """The sum over actions."""
    return functools.reduce(jnp.add, table) if isinstance(table, tuple) else table.sum(0)


def highest(table: Table) -> Array:
    """The maximum over actions."""
    return functools.reduce(jnp.maximum, table) if isinstance(table, tuple) else table.max(0)


def mean(policy: Table, table: Table) -> Array:
    """The sum over actions, weighted by `policy`."""
    return total(each(jnp.multiply, policy, table))


def from_scan(stacked: Table) -> Table:
    """A table of [T, ...] arrays, from the tables that a scan stacked."""
    return stacked if isinstance(stacked, tuple) else jnp.swapaxes(stacked, 0, 1)
