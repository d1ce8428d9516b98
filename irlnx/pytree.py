"""Frozen dataclasses that are pytrees, and whose checks never rerun on tracers."""

import dataclasses
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that is part of the tree's structure: hashable, and a new value recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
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

        if not own_init and not hasattr(cls, "__post_init__"):
            # With no checks to skip, JAX's own flattening will do, and it is faster.
            jax.tree_util.register_dataclass(cls, children, fixed)
            return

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


def cast(tree: T, dtype: Any) -> T:
    """`tree` as JAX arrays, with its floating-point leaves in `dtype`."""

    def convert(leaf: Any) -> jax.Array:
        floating = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf, dtype if floating else None)

    return jax.tree.map(convert, tree)


def as_floats(values: Any) -> Any:
    """An array of float32 or float64. It is NumPy's unless it was JAX's, so float64 survives."""
    if not isinstance(values, jax.Array):
        values = jnp.asarray(values) if is_traced(values) else np.asarray(values)
    if values.dtype in (np.float32, np.float64):
        return values
    return values.astype(np.float32 if jnp.issubdtype(values.dtype, jnp.floating) else float)


def member(tree: T, index: Any) -> T:
    """`leaf[index]` of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)
