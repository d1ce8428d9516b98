"""Pytrees that may be written like plain classes, with attributes assigned in `__init__`."""

import dataclasses
import functools
import inspect
from typing import Any, Self

import jax
import numpy as np

from irlnx.pytree import Node, static


class Constant:
    """A value in a tree's structure. One with no hash, such as a list, equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._key: Any = hash(value), value
        except TypeError:
            self._key = id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key


class OpenNode(Node):
    """A `Node` whose subclasses may assign attributes while one is built, as plain classes do.

    Attributes:
        _arrays: Those assigned that are no field, and are arrays or pytrees of them.
        _constants: The others that are no field. They are part of the tree's structure.
    """

    _arrays: Any = dataclasses.field(default=None, init=False, repr=False, kw_only=True)
    _constants: Any = static(default=(), init=False, repr=False, kw_only=True)

    def __init_subclass__(cls) -> None:
        inherited = getattr(cls.__init__, "is_written", False) and not inspect.get_annotations(cls)
        is_written = inherited or "__init__" in vars(cls)
        if is_written:
            cls.__init__ = cls.__init__  # type: ignore[method-assign]
        super().__init_subclass__()
        build, frozen = cls.__init__, cls.__setattr__

        @functools.wraps(build)
        def __init__(self: OpenNode, *arguments: Any, **keywords: Any) -> None:
            outermost = "_building" not in vars(self)
            vars(self)["_building"] = True
            build(self, *arguments, **keywords)
            if outermost:
                del vars(self)["_building"]

        def __setattr__(self: OpenNode, name: str, value: Any) -> None:
            if "_building" not in vars(self):
                frozen(self, name, value)
            self._assign(name, value)

        vars(__init__)["is_written"] = is_written
        cls.__init__, cls.__setattr__ = __init__, __setattr__  # type: ignore[method-assign, assignment]

    def _assign(self, name: str, value: Any) -> None:
        if name in self.__dataclass_fields__:
            vars(self)[name] = value
            return
        arrays, constants = dict(self._arrays or {}), dict(self._constants)
        arrays.pop(name, None), constants.pop(name, None)
        leaves = jax.tree.leaves(value)
        if leaves and all(_is_numeric_array(x) for x in leaves):
            arrays[name] = value
        else:
            constants[name] = Constant(value)
        vars(self).update(_arrays=arrays, _constants=tuple(constants.items()))

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if name in (own.get("_arrays") or ()):
            return own["_arrays"][name]
        constants = dict(own.get("_constants", ()))
        return constants[name].value if name in constants else object.__getattribute__(self, name)

    def _with(self, **changes: Any) -> Self:
        node = super()._with()
        for name, value in changes.items():
            node._assign(name, value)
        return node


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and value.dtype.kind in "biuf"
