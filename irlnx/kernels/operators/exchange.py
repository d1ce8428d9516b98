"""One step of a recursion over layers: store one layer's rows, and fetch the rows for the next.

Autodiff would scatter the fetched rows' cotangents over the buffer. Here the backward pass stores
them side by side in a second buffer, from which each layer later fetches the ones that belong to
it. That is the same step with the buffers swapped. It is the transpose of the whole recursion,
though not of one step, so the buffers must begin as constants and never be read in another way.
"""

import functools
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Integer

from irlnx.kernels.operators.storage import take
from irlnx.pytree import AnyArray


class Route(NamedTuple):
    """The indices for one `exchange`: where to write rows in a buffer, and which rows to read.

    Attributes:
        start: The position at which the first row is written.
        index: For each row that is fetched, the positions of the buffer's rows that are summed.
    """

    start: Integer[AnyArray, "*layers"]
    index: Integer[AnyArray, "*layers terms _rows"]


def exchange(
    tables: tuple[Array, Array], rows: Array, forward: Route, backward: Route
) -> tuple[tuple[Array, Array], Array]:
    """Write `rows` into the first of two buffers, and then gather other rows from that buffer.

    `forward` says where to write and what to gather. The second buffer and `backward` are used only
    by the gradient, which runs this same operation on them and so never scatters.

    Returns:
        The two buffers, and the gathered rows.
    """
    table, other, fetched = _exchange.bind(*tables, rows, *forward, *backward, mapped=0)
    return (table, other), fetched


def _apply(*arguments: Any, mapped: int) -> list[Array]:
    """Write `rows` into a buffer and gather other rows from it, as the primitive of `exchange`.

    The arguments are two buffers, the rows, and the fields of the forward and backward `Route`. The
    results are the updated first buffer, the second unchanged, and the gathered rows. The buffers
    and the rows have `mapped` leading batch axes, since moving an axis would copy a buffer.
    """
    table, other, rows, start, index, *_ = arguments
    if mapped:
        one = functools.partial(_apply, mapped=mapped - 1)
        return jax.vmap(lambda *x: one(*x, start, index))(table, other, rows)
    table = lax.dynamic_update_slice_in_dim(table, rows, start, 0)
    return [table, other, take(table, index).sum(0)]


def _shapes(table: Any, other: Any, rows: Any, _: Any, index: Any, *__: Any, mapped: int) -> Any:
    """Return the shapes and dtypes of the results of `exchange`: two buffers and the gathered rows.

    This is the abstract evaluation rule of its JAX primitive, which writes `rows` into the buffer
    `table` and then gathers the rows at `index` from it.
    """
    shape = (*rows.shape[:mapped], index.shape[-1], *rows.shape[mapped + 1 :])
    return [table, other, rows.update(shape=shape, weak_type=False)]


def _jvp(primals: Any, tangents: Any, mapped: int) -> Any:
    """Return the results and tangents of `exchange`, a write to a buffer followed by a gather.

    This is the forward-mode rule of its JAX primitive. The operation is linear in the buffers and
    the rows, so the tangents come from applying it to theirs.
    """
    slopes = _exchange.bind(*map(ad.instantiate_zeros, tangents[:3]), *primals[3:], mapped=mapped)
    return _exchange.bind(*primals, mapped=mapped), slopes


def _transpose(backs: Any, *arguments: Any, mapped: int) -> list[Any]:
    """Return the input cotangents of `exchange`, which writes rows to a buffer and gathers others.

    This is the transpose rule of its JAX primitive, and `backs` are the results' cotangents. It
    runs the same operation with the two buffers swapped and the forward and backward indices
    swapped, so it never scatters. The indices get None.
    """
    table, other, fetched = map(ad.instantiate_zeros, backs)
    routes = *arguments[5:], *arguments[3:5]
    other, table, rows = _exchange.bind(other, table, fetched, *routes, mapped=mapped)
    found = zip((table, other, rows), arguments, strict=False)
    return [x if ad.is_undefined_primal(given) else None for x, given in found] + [None] * 4


def _batch(arguments: Any, axes: Any, mapped: int) -> tuple[Any, list[int]]:
    """Apply `exchange`, which writes rows to a buffer and gathers others, under `vmap`.

    This is the batching rule of its JAX primitive. It returns the results and their batch axes,
    which are all 0.
    """
    size = next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)
    if any(axis is not None for axis in axes[3:]):  # Each member has a world of its own.
        return jax.vmap(functools.partial(_apply, mapped=mapped), tuple(axes))(*arguments), [0] * 3
    leading = (
        batching.bdim_at_front(x, at, size) for x, at in zip(arguments[:3], axes[:3], strict=True)
    )
    return _exchange.bind(*leading, *arguments[3:], mapped=mapped + 1), [0] * 3


_exchange = Primitive("irlnx_exchange")
_exchange.multiple_results = True
_exchange.def_impl(_apply)
_exchange.def_abstract_eval(_shapes)
mlir.register_lowering(_exchange, mlir.lower_fun(_apply))
ad.primitive_jvps[_exchange] = _jvp
ad.primitive_transposes[_exchange] = _transpose
batching.primitive_batchers[_exchange] = _batch
