"""All that a fit learns, as one vector, and the unconstrained coordinates of a search."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Integer

from irlnx.errors import InputError, check_choice, is_number
from irlnx.parameters import Range
from irlnx.pytree import AnyArray, Node, array_module, static
from irlnx.rewards import Unknown
from irlnx.tables.labels import Labels
from irlnx.worlds.checks import as_numbers

_NUDGE = 0.03
"""How far inside a bound a fit starts, in unconstrained coordinates. On it the gradient is zero."""


Vector = Float[AnyArray, "*batch P"]


class Layout(NamedTuple):
    """Where named parameters lie in the vector: end to end, in order. Each may be a pytree.

    Attributes:
        names: The parameters' names.
        structure: The tree structure of the list of their values.
        shapes: The shape of each leaf of that list.
    """

    names: tuple[str, ...]
    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, unknowns: Mapping[str, Unknown]) -> Self:
        """Return the layout of a vector that holds these parameters end to end, in their order."""
        leaves, structure = jax.tree.flatten([unknown.start for unknown in unknowns.values()])
        return cls(tuple(unknowns), structure, tuple(map(np.shape, leaves)))

    @property
    def size(self) -> int:
        """P, the length of the vector."""
        return sum(map(math.prod, self.shapes))

    @property
    def positions(self) -> dict[str, Any]:
        """For each parameter, the positions of its entries in the vector, in its own shape."""
        return self.unpack(np.arange(self.size))

    def unpack(self, vector: Vector) -> dict[str, Any]:
        """Split a vector, or a batch of vectors, into the parameters by name."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()
        leaves = [
            vector[..., end - math.prod(shape) : end].reshape(vector.shape[:-1] + shape)
            for end, shape in zip(ends, self.shapes, strict=True)
        ]
        return dict(zip(self.names, jax.tree.unflatten(self.structure, leaves), strict=True))


def flattened(value: Any) -> Any:
    """Return all the numbers of a parameter, which may be a pytree of arrays, as one vector."""
    leaves = jax.tree.leaves(value)
    xp = array_module(*leaves)
    return xp.concatenate([xp.ravel(xp.asarray(leaf)) for leaf in leaves])


def with_entries(vector: Any, at: Any, values: Any) -> Any:
    """Return a copy of a vector, NumPy's or JAX's, with the entries at some positions replaced."""
    if array_module(vector, values) is not np:
        return jnp.asarray(vector).at[at].set(values)
    vector = vector.astype(np.result_type(vector, values))
    vector[at] = values
    return vector


class ParameterSpace(Node):
    """The range, scale and starting value of each entry of a fit's vector of parameters.

    Unconstrained coordinates reach a closed bound at a finite point, through sin^2 or sinh^2. A
    sigmoid or an exponential would only approach it, over a plateau that passes for convergence. An
    entry whose bounds are equal is held fixed.

    Attributes:
        searched: Where each parameter that has a range begins and ends. A fit searches the whole
            range of each for other optima.
        weights: The entries that are single numbers with no range, such as a feature's weight.
        defaults: Where the weights would start, had the caller not said.
        logarithmic: Whether the weights are sinh of their coordinates, and not proportional.
        nuisance: Where each parameter that gets no standard errors begins and ends.
    """

    low: Float[AnyArray, " P"]
    high: Float[AnyArray, " P"]
    open_low: Bool[AnyArray, " P"]
    scale: Float[AnyArray, " P"]
    start: Float[AnyArray, " P"]
    searched: tuple[tuple[int, int], ...] = static()
    weights: tuple[int, ...] = static()
    defaults: tuple[float, ...] = static()
    logarithmic: Bool[AnyArray, ""] = np.False_
    nuisance: tuple[tuple[int, int], ...] = static(default=())

    @classmethod
    def of(
        cls,
        unknowns: Mapping[str, Unknown],
        ranges: Mapping[str, Range],
        defaults: Mapping[str, Unknown] | None = None,
    ) -> Self:
        """Build the space of the parameters in `unknowns`, which are unbounded unless in `ranges`.

        An entry that the model does not use is held at its start. `defaults` has the reward's
        parameters as they were before the caller moved their starts.
        """
        columns = []
        searched = []
        weights = {}
        nuisance = []
        end = 0
        for name, unknown in unknowns.items():
            limits = ranges.get(name, Range())
            first = end
            end += sum(map(np.size, jax.tree.leaves(unknown.start)))
            if not unknown.errors:
                nuisance.append((first, end))
            if name in ranges:
                searched.append((first, end))
            elif isinstance(default := (defaults or {}).get(name, unknown).start, float | int):
                weights[first] = float(default)
            for start in jax.tree.leaves(unknown.start):
                low, high = (np.where(unknown.used, x, start) for x in (limits.low, limits.high))
                row = (low, high, limits.open_low, unknown.scale or 1.0, np.clip(start, low, high))
                columns.append(np.reshape(np.broadcast_arrays(*row), (len(row), -1)))
        low, high, open_low, scale, start = np.concatenate(columns, 1, dtype=np.float64)
        kinds = tuple(searched), tuple(weights), tuple(weights.values())
        return cls(low, high, open_low > 0, scale, start, *kinds, nuisance=tuple(nuisance))

    @property
    def size(self) -> int:
        """P, the length of the vector."""
        return len(self.low)

    @property
    def estimated(self) -> Bool[AnyArray, " P"]:
        """A mask of the entries that are estimated, and not held fixed."""
        return self.low < self.high

    @property
    def unbounded(self) -> Integer[np.ndarray, " K"]:
        """The entries that have no range, such as weights or those of a table, but no network's."""
        return np.flatnonzero(np.isinf(self.low) & np.isinf(self.high) & self.has_error)

    @property
    def has_error(self) -> Bool[np.ndarray, " P"]:
        """A mask of the entries of the parameter vector that get standard errors.

        It leaves out the nuisance parameters, such as the weights of a neural network.
        """
        found = np.ones(self.size, bool)
        for ends in self.nuisance:
            found[slice(*ends)] = False
        return found

    def holding(self, entry: Any, value: Any) -> Self:
        """Return the space with both bounds of one entry, or of several, set to `value`.

        Only arrays change, so an objective with the new space reuses the old one's compiled code.
        """
        return self._with(
            low=with_entries(np.asarray(self.low), entry, value),
            high=with_entries(np.asarray(self.high), entry, value),
        )

    def fixing(self, values: Mapping[int, float]) -> Self:
        """Return the space with some entries fixed for good, given their values by position.

        Unlike `holding`, it moves their starts too, and drops them from the search for other
        optima.
        """
        at = np.array(list(values), int)
        held = np.array(list(values.values()), float)
        space = self.holding(at, held)
        free = {i: x for i, x in zip(self.weights, self.defaults, strict=True) if i not in values}
        return space._with(
            start=with_entries(self.start, at, held),
            searched=tuple(x for x in self.searched if space.estimated[slice(*x)].any()),
            weights=tuple(free),
            defaults=tuple(free.values()),
        )

    def checked_value(self, entry: int, value: Any, what: str) -> float:
        """Return `value` as a float, or raise InputError unless it is a number in `entry`'s range.

        `what` names the value in the message.
        """
        limits = Range(self.low[entry], self.high[entry], bool(self.open_low[entry]))
        if not is_number(value) or not limits.holds(value):
            raise InputError(f"{what} is {value!r}; it must be a number in {limits}.")
        return float(value)

    def constrain(self, position: Vector) -> Vector:
        """Map unconstrained coordinates to the parameters, each within its range."""
        xp = array_module(position)
        has_low, has_high = xp.isfinite(self.low), xp.isfinite(self.high)
        low, high = xp.where(has_low, self.low, 0), xp.where(has_high, self.high, 0)
        both = has_low & has_high
        bounded = has_low | has_high
        is_weight = np.zeros(self.size, bool)
        is_weight[list(self.weights)] = True
        stretched = self.logarithmic & is_weight
        angle = xp.where(both, position, 0)
        reach = xp.where((bounded & ~both) | stretched, position, 0)
        with np.errstate(over="ignore"):
            sinh = xp.sinh(reach)
            away = xp.where(self.open_low, xp.exp(reach), self.scale * sinh**2)
            free = self.scale * xp.where(stretched, sinh, position)
        away = xp.where(both, (high - low) * xp.sin(angle) ** 2, away)
        return xp.where(bounded, xp.where(has_low, low + away, high - away), free)

    def unconstrain(self, params: np.ndarray) -> Any:
        """Map parameters to unconstrained coordinates, moving any that is on a bound just inside.

        It is the inverse of `constrain` for a space that is not `logarithmic`.
        """
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        away = np.where(has_low, params - self.low, self.high - params)
        with np.errstate(all="ignore"):
            angle = np.arcsin(np.sqrt(away / (self.high - self.low)))
            angle = np.select([~(angle > 0), angle >= np.pi / 2], [_NUDGE, angle - _NUDGE], angle)
            reach = np.where(self.open_low, np.log(away), np.arcsinh(np.sqrt(away / self.scale)))
        reach = np.where(away > 0, reach, _NUDGE)
        return np.select(
            [has_low & has_high, has_low | has_high], [angle, reach], params / self.scale
        )

    def at_bound(self, params: np.ndarray, closeness: float) -> np.ndarray:
        """Mark the entries that sit on a bound, or have run off along a half-line to infinity.

        An entry is on a bound within `closeness` times its scale, and has run off beyond its scale
        divided by `closeness`.
        """
        away = np.minimum(params - self.low, self.high - params)
        with np.errstate(all="ignore"):
            unit = np.where(self.open_low, self.start - self.low, self.scale)
        off = np.isfinite(away) & (away > np.maximum(unit, 1) / closeness)
        return ((away <= closeness * unit) | off) & self.estimated


def entry_names(unknowns: Mapping[str, Unknown]) -> list[str]:
    """Return a name for each entry of the vector, such as `k` or `reward[home, wait]`."""
    names = []
    for name, unknown in unknowns.items():
        for path, leaf in jax.tree.leaves_with_path(unknown.start):
            stem = "/".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in path)])
            axes: list[Iterable[Any]] = list(unknown.labels or map(range, np.shape(leaf)))
            labels = [[str(label) for label in axis] for axis in axes]
            for index in np.ndindex(np.shape(leaf)):
                where = ", ".join(axis[i] for axis, i in zip(labels, index, strict=True))
                names.append(f"{stem}[{where}]" if index else stem)
    return names


def started_at(
    unknowns: Mapping[str, Unknown], start: Mapping[str, Any], keyword: str = "start"
) -> dict[str, Unknown]:
    """Return `unknowns` with their `start` replaced by the values in `start`, which are checked.

    `keyword` is the argument by which the caller passed the values, and is named in errors.
    """
    moved = dict(unknowns)
    for name, value in start.items():
        check_choice(f"parameter in {keyword}=", name, unknowns)
        if isinstance(unknowns[name].start, float | np.ndarray):
            for axis, labels in enumerate(unknowns[name].labels or ()):
                if isinstance(value, pd.Series | pd.DataFrame) and axis < value.ndim:
                    value = Labels(("state", "action")[axis > 0], labels, len(labels)).aligned(
                        value, axis
                    )
            value = as_numbers(f"{keyword}[{name!r}]", value)
        expected = jax.tree.map(np.shape, unknowns[name].start)
        if jax.tree.map(np.shape, value) != expected:
            raise InputError(f"{keyword}[{name!r}] must have the shape {expected}.")
        moved[name] = unknowns[name]._replace(start=value)
    return moved
