"""Frozen dataclasses that are pytrees, and whose checks never rerun on tracers."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")

if TYPE_CHECKING:
    AnyArray = Any
else:
    AnyArray = jax.Array | np.ndarray
    """A field that is NumPy's when a pytree is built, and JAX's inside compiled code."""


def static(**options: Any) -> Any:
    """A field that is part of the tree's structure: hashable, and a new value recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field)
)
class Node:
    """Base class of irlnx's pytrees.

    JAX rebuilds a tree with tracers or placeholders for leaves, so rebuilding skips `__init__`,
    and `__post_init__` sees only what a caller passed.
    """

    def __init_subclass__(cls) -> None:
        own_repr = cls.__repr__ is not object.__repr__
        own_init = "__init__" in vars(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=not own_repr, init=not own_init)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        children = [field.name for field in fields if field.name not in fixed]

        def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            values = [getattr(node, name) for name in children]
            return values, tuple(getattr(node, name) for name in fixed)

        def flatten_with_keys(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            values, structure = flatten(node)
            return list(
                zip(map(jax.tree_util.GetAttrKey, children), values, strict=True)
            ), structure

        def unflatten(structure: tuple[Any, ...], values: Any) -> Node:
            node = object.__new__(cls)
            vars(node).update(zip([*fixed, *children], [*structure, *values], strict=True))
            return node

        # Under `register_dataclass`, classes with the same fields have equal tree structures, so
        # a cache keyed on structure would take one backup, say, for another.
        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, checked like a new one."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _with(self, **changes: Any) -> Self:
        """A copy with some fields changed, unchecked."""
        node = object.__new__(type(self))
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        vars(node).update({field.name: getattr(self, field.name) for field in fields} | changes)
        return node


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer, so that its value cannot be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def cast(tree: T, dtype: Any, place: bool = True) -> T:
    """`tree` with its floating-point leaves in `dtype`. With `place`, they are all JAX's."""

    def convert(leaf: Any) -> Any:
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        floating = jnp.issubdtype(leaf.dtype, jnp.floating)
        if isinstance(leaf, jax.Array):
            strong = leaf.dtype == dtype and not leaf.weak_type
            return jnp.asarray(leaf, dtype) if floating and not strong else leaf
        # Converted by NumPy, since JAX would compile a conversion for each shape.
        with np.errstate(over="ignore"):
            leaf = leaf.astype(dtype) if floating else leaf
        return jax.device_put(leaf) if place else leaf

    return jax.tree.map(convert, tree)


def at_full_precision(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap a user's function so that a GPU or a TPU does not round its float32 matrix products."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **keywords)

    return call


def keep_full_precision(cls: type, *methods: str) -> None:
    """Wrap in `at_full_precision` each of these methods that the class itself defines."""
    for name in methods:
        if inspect.isfunction(method := vars(cls).get(name)):
            setattr(cls, name, at_full_precision(method))


def array_module(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def as_floats(values: Any) -> Any:
    """An array of float32 or float64. It is NumPy's unless it was JAX's, so float64 survives."""
    if not isinstance(values, jax.Array):
        values = jnp.asarray(values) if is_traced(values) else np.asarray(values)
    if values.dtype in (np.float32, np.float64):
        return values
    return values.astype(np.float32 if jnp.issubdtype(values.dtype, jnp.floating) else float)


def dtype_of_leaves(tree: Any) -> np.dtype:
    """The dtype that holds them all."""
    return jnp.result_type(*jax.tree.leaves(tree))


def each_channel(function: Callable[[Any], Any], reward: Any) -> Any:
    """`function` of a reward, or of each of its channels if it is a mapping of them."""
    if isinstance(reward, Mapping):
        return {name: function(channel) for name, channel in reward.items()}
    return function(reward)


def where(condition: Any, yes: T, no: T) -> T:
    """One pytree or the other, in the dtypes of `no`. `condition` covers the leading axes."""
    xp = array_module(condition)
    if xp is np and (count := np.count_nonzero(condition)) in (0, condition.size):
        return yes if count else no

    def choose(a: Any, b: Any) -> Any:
        wide = condition.reshape(condition.shape + (1,) * (xp.ndim(b) - condition.ndim))
        return xp.where(wide, a, b).astype(xp.result_type(b))

    return jax.tree.map(choose, yes, no)


def member(tree: T, index: Any) -> T:
    """`leaf[index]` of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)
