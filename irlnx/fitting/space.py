"""All that a fit learns, as one vector, and the free coordinates that an optimiser moves in."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.errors import InputError, check_choice
from irlnx.model.checks import as_numbers
from irlnx.parameters import Range
from irlnx.pytree import Node, static
from irlnx.rewards import Unknown

_NUDGE = 0.03
"""How far inside a bound a fit starts, in free coordinates. On it the gradient is zero."""


class Space(Node):
    """Named parameters laid end to end. Each array has one entry for each number.

    Free coordinates reach a closed bound at a finite point, through sin^2 or sinh^2. A sigmoid or
    an exponential would only approach it, over a plateau that passes for convergence. An entry
    whose bounds are equal is pinned.
    """

    low: Any
    high: Any
    open_low: Any
    scale: Any
    start: Any
    names: tuple[str, ...] = static()
    layout: Any = static()
    shapes: tuple[tuple[int, ...], ...] = static()

    @classmethod
    def of(cls, unknowns: Mapping[str, Unknown], ranges: Mapping[str, Range]) -> Self:
        """The space of these unknowns, which are unbounded unless they have a range."""
        columns = []
        for name, unknown in unknowns.items():
            limits = ranges.get(name, Range())
            for start in jax.tree.leaves(unknown.start):
                low, high = (np.where(unknown.used, x, start) for x in (limits.low, limits.high))
                row = (low, high, limits.open_low, unknown.scale or 1.0, np.clip(start, low, high))
                columns.append(np.reshape(np.broadcast_arrays(*row), (len(row), -1)))
        low, high, open_low, scale, start = np.concatenate(columns, 1, dtype=np.float64)
        leaves, layout = jax.tree.flatten([unknown.start for unknown in unknowns.values()])
        shapes = tuple(map(np.shape, leaves))
        return cls(low, high, open_low > 0, scale, start, tuple(unknowns), layout, shapes)

    @property
    def loose(self) -> Any:
        """Which entries are not pinned."""
        return self.low < self.high

    def unpack(self, vector: Any) -> dict[str, Any]:
        """A vector, as parameters by name."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()
        leaves = [
            vector[end - math.prod(shape) : end].reshape(shape)
            for end, shape in zip(ends, self.shapes, strict=True)
        ]
        return dict(zip(self.names, jax.tree.unflatten(self.layout, leaves), strict=True))

    def natural(self, free: Array) -> Array:
        """The parameters at these free coordinates."""
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        low, high = jnp.where(has_low, self.low, 0), jnp.where(has_high, self.high, 0)
        bounded = jnp.where(has_low | has_high, free, 0)
        away = jnp.where(self.open_low, jnp.exp(bounded), jnp.sinh(bounded) ** 2)
        return jnp.select(
            [has_low & has_high, has_low, has_high],
            [low + (high - low) * jnp.sin(bounded) ** 2, low + away, high - away],
            self.scale * free,
        )

    def free(self, natural: np.ndarray) -> Any:
        """Free coordinates for these parameters, moved off any bound that they are on."""
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        away = np.where(has_low, natural - self.low, self.high - natural)
        with np.errstate(all="ignore"):
            angle = np.arcsin(np.sqrt(away / (self.high - self.low)))
            angle = np.select([~(angle > 0), angle >= np.pi / 2], [_NUDGE, angle - _NUDGE], angle)
            reach = np.where(self.open_low, np.log(away), np.arcsinh(np.sqrt(away)))
        reach = np.where(away > 0, reach, _NUDGE)
        return np.select(
            [has_low & has_high, has_low | has_high], [angle, reach], natural / self.scale
        )

    def at_bound(self, natural: np.ndarray, closeness: float) -> np.ndarray:
        """Which entries sit on a bound, or have run off towards the open end of a half-line."""
        away = np.minimum(natural - self.low, self.high - natural)
        with np.errstate(all="ignore"):
            unit = np.where(self.open_low, self.start - self.low, 1)
        off = np.isfinite(away) & (away > np.maximum(unit, 1) / closeness)
        return ((away <= closeness * unit) | off) & self.loose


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
            value = as_numbers(f"{keyword}[{name!r}]", value)
        expected = jax.tree.map(np.shape, unknowns[name].start)
        if jax.tree.map(np.shape, value) != expected:
            raise InputError(f"{keyword}[{name!r}] must have the shape {expected}.")
        moved[name] = unknowns[name]._replace(start=value)
    return moved
