"""Pytrees that may be written like plain classes, with attributes assigned in `__init__`."""

import dataclasses
import functools
import inspect
from typing import Any, Self

import jax
import numpy as np

from irlnx.pytree import Node, static


class Constant:
    """A hashable wrapper that lets any value be a static part of a pytree's structure.

    Wrappers are equal if their values are. A value with no hash, such as a list, equals only
    itself.
    """

    def __init__(self, value: Any) -> None:
        """Wrap `value`, to be compared by equality if it is hashable, and else by identity."""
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
    """A frozen pytree dataclass whose subclasses may assign any attribute in `__init__`.

    Attributes:
        _arrays: The assigned attributes that are not fields, and are arrays or pytrees of them.
        _constants: The other assigned attributes that are not fields. They are static.
    """

    _arrays: Any = dataclasses.field(default=None, init=False, repr=False, kw_only=True)
    _constants: Any = static(default=(), init=False, repr=False, kw_only=True)

    def __init_subclass__(cls) -> None:
        """Make the subclass a frozen pytree dataclass that allows assignment while `__init__` runs.

        An `__init__` that the subclass defines is kept. So is a custom one that it inherits, unless
        it declares new fields.
        """
        inherited = getattr(cls.__init__, "is_written", False) and not inspect.get_annotations(cls)
        is_written = inherited or "__init__" in vars(cls)
        if is_written:
            cls.__init__ = cls.__init__  # type: ignore[method-assign]
        super().__init_subclass__()
        build, frozen = cls.__init__, cls.__setattr__

        @functools.wraps(build)
        def __init__(self: OpenNode, *arguments: Any, **keywords: Any) -> None:
            """Run the class's constructor, with attribute assignment allowed until it returns."""
            outermost = "_building" not in vars(self)
            vars(self)["_building"] = True
            build(self, *arguments, **keywords)
            if outermost:
                del vars(self)["_building"]

        def __setattr__(self: OpenNode, name: str, value: Any) -> None:
            """Store an attribute during construction, and raise FrozenInstanceError afterwards."""
            if "_building" not in vars(self):
                frozen(self, name, value)
            self._assign(name, value)

        vars(__init__)["is_written"] = is_written
        cls.__init__, cls.__setattr__ = __init__, __setattr__  # type: ignore[method-assign, assignment]

    def _assign(self, name: str, value: Any) -> None:
        """Set the attribute `name` in place, bypassing the freeze.

        A dataclass field is set directly. Any other attribute is stored among the pytree's leaves
        if it consists of numeric arrays, and otherwise in its static structure.
        """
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
        """Look `name` up among the assigned attributes that are not fields, and then as usual."""
        own = object.__getattribute__(self, "__dict__")
        if name in (own.get("_arrays") or ()):
            return own["_arrays"][name]
        constants = dict(own.get("_constants", ()))
        return constants[name].value if name in constants else object.__getattribute__(self, name)

    def _with(self, **changes: Any) -> Self:
        """Return an unchecked copy with the given attributes changed. They need not be fields."""
        node = super()._with()
        for name, value in changes.items():
            node._assign(name, value)
        return node


def _is_numeric_array(value: Any) -> bool:
    """Tell whether `value` is a JAX or NumPy array of bools, integers or floats."""
    return isinstance(value, jax.Array | np.ndarray) and value.dtype.kind in "biuf"
