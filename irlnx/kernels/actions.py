"""Tables: one array for each action.

With few actions a table is a tuple, so that a maximum or a sum over actions is elementwise and
fuses with what feeds it. XLA's CPU code is up to 50 times slower at reducing a short axis. With
many actions, which would take long to compile that way, it is one array with the actions first.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

MAX_UNROLL = 16
"""Longest axis that is written out term by term."""

Table = Any


def split(array: Array, axis: int = 0) -> Table:
    """From one array, with the actions on `axis`."""
    if array.shape[axis] > MAX_UNROLL:
        return jnp.moveaxis(array, axis, 0)
    return jnp.unstack(array, axis=axis)


def stack(table: Table, axis: int = 0) -> Array:
    """To one array, with the actions on `axis`."""
    return jnp.stack(table, axis) if isinstance(table, tuple) else jnp.moveaxis(table, 0, axis)


def each(function: Callable[..., Array], *tables: Table) -> Table:
    """`function` of each action's arrays."""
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
