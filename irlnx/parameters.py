"""The base class of discounts, agents and the like, whose named parameters `fit` can learn."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    """The interval of values that a parameter may take.

    Attributes:
        low: The lower bound.
        high: The upper bound, which is included if it is finite.
        open_low: Whether `low` itself is ruled out.
        ndim: How many of the parameter's last axes are its own, and not batch axes.
    """

    low: Any = -np.inf
    high: Any = np.inf
    open_low: bool = False
    ndim: int = 0

    def within(self, other: "Range") -> "Range":
        """Return the intersection of this range with `other`. It is open below if either is."""
        low, high = np.maximum(self.low, other.low), np.minimum(self.high, other.high)
        return Range(low, high, self.open_low or other.open_low, self.ndim)

    def holds(self, value: Any) -> Any:
        """Tell, for each entry of `value`, whether it is finite and lies in the range."""
        above = value > self.low if self.open_low else value >= self.low
        return above & (value <= self.high) & (abs(value) < np.inf)

    def __str__(self) -> str:
        """Write the range in interval notation, such as `(0, 1]`."""
        left = "(" if self.open_low or np.isinf(self.low) else "["
        return f"{left}{self.low:g}, {self.high:g}{')' if np.isinf(self.high) else ']'}"


class Unknown(NamedTuple):
    """One named parameter of a reward model, of a world's transitions, or of a kind of evidence.

    Attributes:
        start: Where a fit starts: a number, an array or a pytree of arrays.
        scale: The change in it that changes the reward by about 1, or None to leave it unscaled.
        used: A mask of the entries that have any meaning. The others stay where they start.
        labels: For an array, the labels along each axis.
        low: The value that it must stay above.
        errors: Whether its entries get standard errors. A network's weights do not.
        high: The value that it must not exceed.
    """

    start: Any
    scale: float | None = None
    used: Any = True
    labels: Sequence[Any] | None = None
    low: float = -np.inf
    errors: bool = True
    high: float = np.inf

    @property
    def _range(self) -> Range | None:
        """The range between `low` and `high`, or None if the parameter has neither bound."""
        if self.low == -np.inf and self.high == np.inf:
            return None
        return Range(self.low, self.high, open_low=self.low > -np.inf)


def parameter(
    low: float = -np.inf,
    high: float = np.inf,
    *,
    open_low: bool = False,
    ndim: int = 0,
    **options: Any,
) -> Any:
    """Declare a dataclass field as a parameter that is checked against a range, and learnt in it.

    Args:
        low: The least value.
        high: The greatest value.
        open_low: Whether `low` itself is ruled out.
        ndim: How many of its last axes are its own, and not batch axes.
        **options: Keywords of `dataclasses.field`, such as `default`.

    >>> class Linearly(irlnx.discounts.Discount):
    ...     slope: float = parameter(0, 1)
    ...
    ...     def weight(self, t):
    ...         return (1 - self.slope * t).clip(0)
    >>> Linearly(0.5).params
    {'slope': 0.5}
    """
    return dataclasses.field(metadata={"range": Range(low, high, open_low, ndim)}, **options)


class Parametric(Node):
    """A pytree whose leaves are named parameters, each with a range and any leading batch axes.

    A field that is itself `Parametric`, such as an agent's discount, is called a part. The
    parameters of its parts count among the object's parameters.
    """

    def __post_init__(self) -> None:
        """Convert the parameters to floats, and raise InputError for a bad range or batch shape."""
        for name, limits in self._own_ranges().items():
            label = f"{type(self).__name__}'s {name}"
            vars(self)[name] = _checked(label, getattr(self, name), limits)
        self.batch_shape  # noqa: B018 (it raises if the parameters do not broadcast)

    def __repr__(self) -> str:
        """Show the class and its fields, as in `Hyperbolic(k=1)`.

        Fields that are None are left out.
        """

        def show(value: Any) -> str:
            """Format a field's value, with six digits for a number and a long array abridged."""
            if isinstance(value, np.ndarray | jax.Array) and not is_traced(value):
                return np.array2string(np.asarray(value), precision=6, separator=", ", threshold=8)
            return f"{value:.6g}" if isinstance(value, float) else repr(value)

        fields = dataclasses.fields(self)
        values = {field.name: getattr(self, field.name) for field in fields if field.repr}
        listing = ", ".join(f"{name}={show(x)}" for name, x in values.items() if x is not None)
        return f"{type(self).__name__}({listing})"

    def _check(self) -> Self:
        """Return a copy rebuilt through its constructor, as are its nested `Parametric` fields.

        This raises InputError if any parameter is invalid.
        """
        return self.replace(**{name: part._check() for name, part in self._parts().items()})

    def _check_ranges(self) -> None:
        """Raise InputError if any parameter is out of its range. The values must not be traced."""
        for _, value, limits in self._entries():
            if not np.all(limits.holds(value if isinstance(value, float) else np.asarray(value))):
                self._check()

    def _in_range(self) -> Any:
        """Tell, for each member of the batch, whether all its parameters lie in their ranges.

        The result is a JAX array of bools, so the parameters may be traced.
        """
        each = (
            jnp.all(limits.holds(value), tuple(range(-limits.ndim, 0)))
            for _, value, limits in self._entries()
        )
        return functools.reduce(jnp.logical_and, each, jnp.array(True))

    def _parts(self) -> dict[str, "Parametric"]:
        """Return, by name, the fields that hold another `Parametric`, such as an agent's discount.

        A field that was declared with `parameter` is never included.
        """
        fields = (field for field in dataclasses.fields(self) if "range" not in field.metadata)
        values = {field.name: getattr(self, field.name) for field in fields}
        return {name: part for name, part in values.items() if isinstance(part, Parametric)}

    def _own_ranges(self) -> dict[str, Range]:
        """Return the declared range of each parameter that is a direct field, by the field's name.

        The parameters of nested `Parametric` fields are left out.
        """
        return {
            field.name: field.metadata.get("range", Range())
            for field in dataclasses.fields(self)
            if not field.metadata.get("static") and field.name not in self._parts()
        }

    def _narrowed(self, limits: Range) -> Range:
        """Return the range in which a parameter is learnt, given its declared range `limits`.

        The two are the same unless a subclass overrides this.
        """
        return limits

    def _entries(self) -> list[tuple[str, Any, Range]]:
        """List (field name, value, range) for every parameter, with those of nested parts first.

        A name may appear more than once.
        """
        inner = [entry for part in self._parts().values() for entry in part._entries()]
        own = self._own_ranges().items()
        return inner + [(name, getattr(self, name), self._narrowed(x)) for name, x in own]

    def _named(self) -> dict[str, tuple[Any, Range]]:
        """Return each parameter's (value, range) by a unique name, nested parameters included.

        Parameters that share a name are numbered from the left, as in `gamma_1` and `gamma_2`.
        """
        entries = self._entries()
        names = [name for name, _, _ in entries]
        named = {}
        for i, (name, value, limits) in enumerate(entries):
            if names.count(name) > 1:
                name = f"{name}_{names[: i + 1].count(name)}"
            named[name] = value, limits
        return named

    def _ranges(self) -> dict[str, Range]:
        """Return the range in which each parameter is learnt, under its name in `params`."""
        return {name: limits for name, (_, limits) in self._named().items()}

    @property
    def params(self) -> dict[str, Any]:
        """The value of every parameter by name, including the parameters of nested objects.

        Parameters that share a name are numbered from the left, as in `gamma_1` and `gamma_2`.
        """
        return {name: value for name, (value, _) in self._named().items()}

    def _with_params(self, values: Mapping[str, Any]) -> Self:
        """Return an unchecked copy in which the parameters named in `values` have those values.

        The names are the keys of `params`. Any other name is ignored.
        """
        return self._filled(iter([values.get(name, old) for name, old in self.params.items()]))

    def _filled(self, values: Iterator[Any]) -> Self:
        """Return an unchecked copy whose parameters are the next items of the iterator `values`.

        It consumes one item for each parameter, nested ones included, in the order of `params`.
        """
        parts = {name: part._filled(values) for name, part in self._parts().items()}
        return self._with(**parts, **{name: next(values) for name in self._own_ranges()})

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape to which all the parameters' batch axes broadcast. It is () with no batch."""
        shapes = {
            name: jnp.shape(value)[: jnp.ndim(value) - limits.ndim]
            for name, (value, limits) in self._named().items()
        }
        return broadcast_batches(shapes)

    def _over_batch(self, function: Callable[[Self], Any]) -> Any:
        """Apply `function` to each unbatched member of this object's batch, by `jax.vmap`.

        The batch axes lead in the result. With no batch, this is `function(self)`.
        """
        batch = self.batch_shape
        if not batch:
            return function(self)
        flat = {}
        for name, (value, limits) in self._named().items():
            event = jnp.shape(value)[jnp.ndim(value) - limits.ndim :]
            flat[name] = jnp.broadcast_to(value, batch + event).reshape(-1, *event)
        results = jax.vmap(lambda values: function(self._with_params(values)))(flat)
        return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), results)


def broadcast_batches(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    """Broadcast the named batch shapes together, or raise an InputError that names each shape."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listing = ", ".join(f"{name} has {shape}" for name, shape in shapes.items() if shape)
        raise InputError(
            f"Batch axes do not broadcast: {listing}. Give them equal lengths, or add an axis "
            "(x[:, None]) to take every combination."
        ) from None


def _checked(name: str, value: Any, limits: Range) -> Any:
    """Return a parameter's `value` as a float or a float64 array, after checking its range.

    InputError, which mentions `name`, is raised unless the value is numeric and within `limits`. A
    traced value is only made floating-point. Using float64 means that an agent built outside JAX's
    x64 mode loses no precision.
    """
    if value is None or isinstance(value, Node):
        raise _no_number(name, value, limits)
    if is_traced(value):
        floating = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
        return value if floating else jnp.asarray(value, float)
    try:
        array = np.array(value, np.float64)
    except (TypeError, ValueError):
        raise _no_number(name, value, limits) from None
    if array.ndim < limits.ndim or array.size == 0:
        raise InputError(f"{name} must be a list of numbers, not {value!r}.")
    if (bad := ~limits.holds(array)).any():
        place = f" at index {np.argwhere(bad)[0].tolist()}" if array.ndim else ""
        raise InputError(f"{name} is {array[bad][0]:g}{place}; it must lie in {limits}.")
    return array if array.ndim else float(array)


def _no_number(name: str, value: Any, limits: Range) -> InputError:
    """Return the error for a parameter whose `value` is not made of numbers."""
    remedy = f"Pass one in {limits}."
    if isinstance(value, Parametric):
        remedy += " A discount or an aggregator goes straight into the agent: Agent(discount)."
    return InputError(f"{name} must be a number or an array, not {value!r}. {remedy}")
