"""The `Table` type, which holds one array for each action, and the operations on it.

A table is either a tuple of A arrays, or one array with the actions stacked on its first axis. In a
tuple, a maximum or a sum over actions is elementwise and fuses with the operations that feed it,
whereas XLA's CPU code is up to 50 times slower at reducing a short axis. But each entry of a tuple
is compiled by itself, so small problems, and problems with many actions, are stacked.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from irlnx.pytree import AnyArray

MAX_UNROLL = 16
"""The longest axis that is unrolled into separate arrays or terms. A longer one stays stacked."""

if TYPE_CHECKING:
    Table = Any
else:
    Table = tuple[Array, ...] | Array
    """One array for each action: a tuple of them, or one array with the actions first."""


def split(array: AnyArray, axis: int = 0, stacked: bool = False) -> Table:
    """Split an array along its axis of actions into a `Table`, which has one array per action.

    The result is a tuple of slices. If `stacked` is set, or there are more than `MAX_UNROLL`
    actions, it is instead the array with `axis` moved to the front.
    """
    if stacked or array.shape[axis] > MAX_UNROLL:
        return jnp.moveaxis(array, axis, 0)
    return jnp.unstack(array, axis=axis)


def split_like(table: Table, array: AnyArray) -> Table:
    """Split `array` [A, ...] by action: into a tuple if `table` is one, and else stacked."""
    return split(array, stacked=not isinstance(table, tuple))


def stack(table: Table, axis: int = 0) -> Array:
    """Join a table's per-action arrays into one array, with the actions on `axis`."""
    return jnp.stack(table, axis) if isinstance(table, tuple) else jnp.moveaxis(table, 0, axis)


def each(function: Callable[..., Array], *tables: Table) -> Table:
    """Apply an elementwise `function` to each action's arrays, and return a table of the results.

    For example, `each(jnp.add, reward, future)` adds two tables. Stacked tables are passed whole,
    so `function` must broadcast over a leading axis of actions.
    """
    return tuple(map(function, *tables)) if isinstance(tables[0], tuple) else function(*tables)


def map_actions(function: Callable[..., Any], *tables: Any) -> Any:
    """Apply `function` to each action's entries of the tables, and return the results by action.

    Stacked tables are mapped with `jax.vmap`, so `function` need not broadcast over actions, and an
    action's entry may be any pytree.
    """
    if isinstance(tables[0], tuple):
        return tuple(map(function, *tables))
    return jax.vmap(function)(*tables)


def total(table: Table) -> Array:
    """Return the elementwise sum of a table's arrays over the actions."""
    return functools.reduce(jnp.add, table) if isinstance(table, tuple) else table.sum(0)


def highest(table: Table) -> Array:
    """Return the elementwise maximum of a table's arrays over the actions."""
    return functools.reduce(jnp.maximum, table) if isinstance(table, tuple) else table.max(0)


def mean(policy: Table, table: Table) -> Array:
    """Return sum_a policy[a] * table[a], the mean of `table` over the actions under `policy`."""
    return total(each(jnp.multiply, policy, table))


def from_scan(stacked: Table) -> Table:
    """Turn the tables that `lax.scan` stacked over T steps into one table of [T, ...] arrays.

    A tuple already has that form. A stacked table [T, A, ...] becomes [A, T, ...].
    """
    return stacked if isinstance(stacked, tuple) else jnp.swapaxes(stacked, 0, 1)
