"""`Node`, the base of frozen dataclasses that are pytrees, and helpers for arrays and pytrees."""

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
    """Declare a dataclass field of a `Node` that is part of the tree's structure, and not a leaf.

    Its value must be hashable, and a new value recompiles. `options` go to `dataclasses.field`.
    """
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field)
)
class Node:
    """The base class of irlnx's pytrees. Each subclass becomes a frozen dataclass and a pytree.

    JAX rebuilds a tree with tracers or placeholders for leaves, so rebuilding skips `__init__`, and
    `__post_init__` sees only what a caller passed.
    """

    def __init_subclass__(cls) -> None:
        """Make the subclass a frozen dataclass, and register it with JAX as a pytree."""
        own_repr = cls.__repr__ is not object.__repr__
        own_init = "__init__" in vars(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=not own_repr, init=not own_init)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        children = [field.name for field in fields if field.name not in fixed]

        def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            """Return the values of the node's dynamic fields, and those of its static fields."""
            values = [getattr(node, name) for name in children]
            return values, tuple(getattr(node, name) for name in fixed)

        def flatten_with_keys(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            """Return the dynamic fields as (key, value) pairs, and the static fields' values."""
            values, structure = flatten(node)
            keys = map(jax.tree_util.GetAttrKey, children)
            return list(zip(keys, values, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], values: Any) -> Node:
            """Rebuild a node from its static and dynamic values, without calling `__init__`."""
            node = object.__new__(cls)
            vars(node).update(zip([*fixed, *children], [*structure, *values], strict=True))
            return node

        # Under `register_dataclass`, classes with the same fields have equal tree structures, so
        # a cache keyed on structure would take one backup, say, for another.
        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the given fields changed, checked as a new object is.

        Args:
            **changes: The new value of each field, by name.

        >>> agent.replace(stance="naive").stance
        'naive'
        """
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _with(self, **changes: Any) -> Self:
        """Return a copy with the given fields changed, skipping `__init__` and all its checks."""
        node = object.__new__(type(self))
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        vars(node).update({field.name: getattr(self, field.name) for field in fields} | changes)
        return node


def is_traced(tree: Any) -> bool:
    """Tell whether any leaf of `tree` is a JAX tracer, whose value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def cast(tree: T, dtype: Any, place: bool = True) -> T:
    """Return `tree` with its floating-point leaves converted to `dtype`.

    With `place`, every leaf becomes a JAX array on the device. Without it, leaves that were not JAX
    arrays come back as NumPy arrays.
    """

    def convert(leaf: Any) -> Any:
        """Cast one leaf to `dtype` if it is floating-point, and put it on the device if `place`."""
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
    """Patch the named `methods` of `cls` in place to compute matrix products at full precision.

    Only methods that the class itself defines are wrapped, and not inherited ones.
    """
    for name in methods:
        if inspect.isfunction(method := vars(cls).get(name)):
            setattr(cls, name, at_full_precision(method))


def array_module(*arrays: Any) -> Any:
    """Return the module `jax.numpy` if any of the arrays is a JAX array, and otherwise `numpy`."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def as_floats(values: Any) -> Any:
    """Convert `values` to an array of float32 or float64.

    The result is a NumPy array unless `values` is a JAX array or holds tracers, so that float64
    survives when JAX's x64 mode is off. Narrower floats become float32, and integers the default
    float.
    """
    if not isinstance(values, jax.Array):
        values = jnp.asarray(values) if is_traced(values) else np.asarray(values)
    if values.dtype in (np.float32, np.float64):
        return values
    return values.astype(np.float32 if jnp.issubdtype(values.dtype, jnp.floating) else float)


def dtype_of_leaves(tree: Any) -> np.dtype:
    """Return the common dtype to which JAX would promote all the leaves of `tree`."""
    return jnp.result_type(*jax.tree.leaves(tree))


def each_channel(function: Callable[[Any], Any], reward: Any) -> Any:
    """Return `function(reward)`; or, if `reward` is a dict of channels, map `function` over it."""
    if isinstance(reward, Mapping):
        return {name: function(channel) for name, channel in reward.items()}
    return function(reward)


def where(condition: Any, yes: T, no: T) -> T:
    """Select between two pytrees leaf by leaf: `yes` where `condition` is true, and else `no`.

    `condition` lines up with the leading axes of each leaf. Mixed leaves take the dtypes of `no`.
    """
    xp = array_module(condition)
    if xp is np and (count := np.count_nonzero(condition)) in (0, condition.size):
        return yes if count else no

    def choose(a: Any, b: Any) -> Any:
        """Take `a` where `condition` holds along the leading axes, and else `b`, in b's dtype."""
        wide = condition.reshape(condition.shape + (1,) * (xp.ndim(b) - condition.ndim))
        return xp.where(wide, a, b).astype(xp.result_type(b))

    return jax.tree.map(choose, yes, no)


def member(tree: T, index: Any) -> T:
    """Index every leaf of `tree` with `index`, as when picking members from a stacked batch."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def members_of(tree: T) -> list[T]:
    """Split a pytree whose leaves all have a first axis of length N into a list of N pytrees.

    Item i has row i of every leaf, as `member(tree, i)` does, but the tree is flattened only once.
    """
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, own) for own in zip(*leaves, strict=True)]
