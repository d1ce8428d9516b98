"""Named numbers with a range and batch axes: what `fit` can learn of an agent."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from irlnx.errors import InputError
from irlnx.pytree import AnyArray, Node, is_traced

Parameter = Float[AnyArray, "*batch"]
"""A number, or one for each member of a batch."""


class Range(NamedTuple):
    """The values a parameter may take, and how many of its last axes are not batch axes."""

    low: Any = -np.inf
    high: Any = np.inf
    open_low: bool = False
    ndim: int = 0

    def within(self, other: "Range") -> "Range":
        """The values that both allow."""
        low, high = np.maximum(self.low, other.low), np.minimum(self.high, other.high)
        return Range(low, high, self.open_low or other.open_low, self.ndim)

    def holds(self, value: Any) -> Any:
        """Whether each entry of `value` is finite and in the range."""
        above = value > self.low if self.open_low else value >= self.low
        return above & (value <= self.high) & (abs(value) < np.inf)

    def __str__(self) -> str:
        left = "(" if self.open_low or np.isinf(self.low) else "["
        return f"{left}{self.low:g}, {self.high:g}{')' if np.isinf(self.high) else ']'}"


def parameter(
    low: float = -np.inf,
    high: float = np.inf,
    *,
    open_low: bool = False,
    ndim: int = 0,
    **options: Any,
) -> Any:
    """A dataclass field that is checked against a range, and is learnt within it.

    Args:
        low: The least value.
        high: The greatest value.
        open_low: Whether `low` itself is ruled out.
        ndim: How many of its last axes are its own, and not batch axes.
        **options: Keywords of `dataclasses.field`, such as `default`.
    """
    return dataclasses.field(metadata={"range": Range(low, high, open_low, ndim)}, **options)


class Parametric(Node):
    """A pytree whose leaves are parameters. Those of a parametric field count as its own."""

    def __post_init__(self) -> None:
        for name, limits in self._own_ranges().items():
            vars(self)[name] = _checked(
                f"{type(self).__name__}'s {name}", getattr(self, name), limits
            )
        self.batch_shape  # noqa: B018 (it raises if the parameters do not broadcast)

    def __repr__(self) -> str:
        def show(value: Any) -> str:
            if isinstance(value, np.ndarray | jax.Array) and not is_traced(value):
                return np.array2string(np.asarray(value), precision=6, separator=", ", threshold=8)
            return f"{value:.6g}" if isinstance(value, float) else repr(value)

        fields = dataclasses.fields(self)
        values = {field.name: getattr(self, field.name) for field in fields if field.repr}
        listing = ", ".join(f"{name}={show(x)}" for name, x in values.items() if x is not None)
        return f"{type(self).__name__}({listing})"

    def _check(self) -> Self:
        """A copy built anew, so that all of its parameters are checked."""
        return self.replace(**{name: part._check() for name, part in self._parts().items()})

    def _check_ranges(self) -> None:
        """Refuse a parameter that is out of its range. It is quicker than `_check` if none is."""
        for _, value, limits in self._entries():
            if not np.all(limits.holds(value if isinstance(value, float) else np.asarray(value))):
                self._check()

    def _in_range(self) -> Any:
        """For each member of the batch, whether all its parameters are. They may be traced."""
        each = (
            jnp.all(limits.holds(value), tuple(range(-limits.ndim, 0)))
            for _, value, limits in self._entries()
        )
        return functools.reduce(jnp.logical_and, each, jnp.array(True))

    def _parts(self) -> dict[str, "Parametric"]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: part for name, part in values.items() if isinstance(part, Parametric)}

    def _own_ranges(self) -> dict[str, Range]:
        return {
            field.name: field.metadata.get("range", Range())
            for field in dataclasses.fields(self)
            if not field.metadata.get("static") and field.name not in self._parts()
        }

    def _narrowed(self, limits: Range) -> Range:
        """The range within which one of its own parameters is learnt."""
        return limits

    def _entries(self) -> list[tuple[str, Any, Range]]:
        inner = [entry for part in self._parts().values() for entry in part._entries()]
        own = self._own_ranges().items()
        return inner + [(name, getattr(self, name), self._narrowed(x)) for name, x in own]

    def _named(self) -> dict[str, tuple[Any, Range]]:
        entries = self._entries()
        names = [name for name, _, _ in entries]
        return {
            f"{name}_{names[: i + 1].count(name)}" if names.count(name) > 1 else name: (
                value,
                limits,
            )
            for i, (name, value, limits) in enumerate(entries)
        }

    def _ranges(self) -> dict[str, Range]:
        return {name: limits for name, (_, limits) in self._named().items()}

    @property
    def params(self) -> dict[str, Any]:
        """Every parameter by name. Those that share one are numbered from the left: `gamma_1`."""
        return {name: value for name, (value, _) in self._named().items()}

    def _with_params(self, values: Mapping[str, Any]) -> Self:
        return self._filled(iter([values.get(name, old) for name, old in self.params.items()]))

    def _filled(self, values: Iterator[Any]) -> Self:
        parts = {name: part._filled(values) for name, part in self._parts().items()}
        return self._with(**parts, **{name: next(values) for name in self._own_ranges()})

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of the parameters, broadcast together."""
        ranges = self._ranges()
        shapes = {
            name: jnp.shape(value)[: jnp.ndim(value) - ranges[name].ndim]
            for name, value in self.params.items()
        }
        return broadcast_batches(shapes)

    def _over_batch(self, function: Callable[[Self], Any]) -> Any:
        """`function` of each member of the batch, whose axes lead in the result."""
        batch, ranges = self.batch_shape, self._ranges()
        if not batch:
            return function(self)
        flat = {}
        for name, value in self.params.items():
            event = jnp.shape(value)[jnp.ndim(value) - ranges[name].ndim :]
            flat[name] = jnp.broadcast_to(value, batch + event).reshape(-1, *event)
        results = jax.vmap(lambda values: function(self._with_params(values)))(flat)
        return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), results)


def broadcast_batches(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    """The batch shape that the named ones broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listing = ", ".join(f"{name} has {shape}" for name, shape in shapes.items() if shape)
        raise InputError(
            f"Batch axes do not broadcast: {listing}. Give them equal lengths, or add an axis "
            "(x[:, None]) to take every combination."
        ) from None


def _checked(name: str, value: Any, limits: Range) -> Any:
    """`value` in float64, so that an agent built outside x64 loses nothing."""
    if is_traced(value):
        floating = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
        return value if floating else jnp.asarray(value, float)
    try:
        array = np.array(value, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number or an array, not {value!r}.") from None
    if array.ndim < limits.ndim or array.size == 0:
        raise InputError(f"{name} must be a list of numbers, not {value!r}.")
    if (bad := ~limits.holds(array)).any():
        place = f" at index {np.argwhere(bad)[0].tolist()}" if array.ndim else ""
        raise InputError(f"{name} is {array[bad][0]:g}{place}; it must lie in {limits}.")
    return array if array.ndim else float(array)
