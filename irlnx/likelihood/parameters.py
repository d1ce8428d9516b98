"""All that a fit learns, as one vector, and the unconstrained coordinates of a search."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from irlnx.errors import InputError, check_choice
from irlnx.parameters import Range
from irlnx.pytree import AnyArray, Node, array_module, static
from irlnx.rewards import Unknown
from irlnx.tables.labels import Labels
from irlnx.worlds.checks import as_numbers

_NUDGE = 0.03
"""How far inside a bound a fit starts, in unconstrained coordinates. On it the gradient is zero."""


Vector = Float[AnyArray, "*batch P"]


class Layout(NamedTuple):
    """Where named parameters lie in the vector: end to end, in order. Each may be a pytree."""

    names: tuple[str, ...]
    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, unknowns: Mapping[str, Unknown]) -> Self:
        """The layout of these unknowns."""
        leaves, structure = jax.tree.flatten([unknown.start for unknown in unknowns.values()])
        return cls(tuple(unknowns), structure, tuple(map(np.shape, leaves)))

    @property
    def size(self) -> int:
        """P, the length of the vector."""
        return sum(map(math.prod, self.shapes))

    def unpack(self, vector: Vector) -> dict[str, Any]:
        """A vector, as parameters by name."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()
        leaves = [
            vector[..., end - math.prod(shape) : end].reshape(vector.shape[:-1] + shape)
            for end, shape in zip(ends, self.shapes, strict=True)
        ]
        return dict(zip(self.names, jax.tree.unflatten(self.structure, leaves), strict=True))


class ParameterSpace(Node):
    """The range, scale and starting value of each entry of the vector. It holds no names.

    Unconstrained coordinates reach a closed bound at a finite point, through sin^2 or sinh^2. A
    sigmoid or an exponential would only approach it, over a plateau that passes for convergence. An
    entry whose bounds are equal is held fixed.

    Attributes:
        searched: Where each parameter that has a range begins and ends. Those are an agent's.
        weights: The entries that are single numbers with no range, such as a feature's weight.
        defaults: Where those would start, had the caller not said.
        logarithmic: Whether those are sinh of their coordinates, rather than the coordinates.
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
        """The space of these unknowns, which are unbounded unless they have a range."""
        columns, searched, weights, nuisance, end = [], [], {}, [], 0
        for name, unknown in unknowns.items():
            limits, first = ranges.get(name, Range()), end
            end += sum(map(np.size, jax.tree.leaves(unknown.start)))
            if not unknown.errors:
                nuisance.append((first, end))
            if name in ranges:
                searched.append((first, end))
            elif isinstance(default := (defaults or unknowns)[name].start, float | int):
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
        """P."""
        return len(self.low)

    @property
    def estimated(self) -> Bool[AnyArray, " P"]:
        """Which entries are not held fixed."""
        return self.low < self.high

    @property
    def has_error(self) -> Bool[np.ndarray, " P"]:
        """Which entries are no `nuisance`."""
        found = np.ones(self.size, bool)
        for ends in self.nuisance:
            found[slice(*ends)] = False
        return found

    def holding(self, entry: int, value: float) -> Self:
        """The same space, with one entry held at `value`."""
        held = np.arange(self.size) == entry
        return self._with(
            low=np.where(held, value, self.low), high=np.where(held, value, self.high)
        )

    def constrain(self, position: Vector) -> Vector:
        """The parameters at these unconstrained coordinates."""
        xp = array_module(position)
        has_low, has_high = xp.isfinite(self.low), xp.isfinite(self.high)
        low, high = xp.where(has_low, self.low, 0), xp.where(has_high, self.high, 0)
        both, bounded = has_low & has_high, has_low | has_high
        stretched = self.logarithmic & np.isin(np.arange(self.size), self.weights)
        angle = xp.where(both, position, 0)
        reach = xp.where((bounded & ~both) | stretched, position, 0)
        with np.errstate(over="ignore"):
            sinh = xp.sinh(reach)
            away = xp.where(self.open_low, xp.exp(reach), self.scale * sinh**2)
            free = self.scale * xp.where(stretched, sinh, position)
        away = xp.where(both, (high - low) * xp.sin(angle) ** 2, away)
        return xp.where(bounded, xp.where(has_low, low + away, high - away), free)

    def unconstrain(self, params: np.ndarray) -> Any:
        """The coordinates of these parameters, moved off any bound. They are not `logarithmic`."""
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
        """Which entries sit on a bound, or have run off towards the open end of a half-line."""
        away = np.minimum(params - self.low, self.high - params)
        with np.errstate(all="ignore"):
            unit = np.where(self.open_low, self.start - self.low, self.scale)
        off = np.isfinite(away) & (away > np.maximum(unit, 1) / closeness)
        return ((away <= closeness * unit) | off) & self.estimated


def entry_names(unknowns: Mapping[str, Unknown]) -> list[str]:
    """A name for each entry of the vector, such as `k` or `reward[home, wait]`."""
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
    """`unknowns`, with the values that the caller gave for this keyword."""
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
