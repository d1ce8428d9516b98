"""Griffe extensions that prepare irlnx's docstrings and signatures for the API reference."""

import inspect
import textwrap
from typing import Any

import griffe

from irlnx.pytree import Node


class Examples(griffe.Extension):
    """Puts the doctest that ends a docstring under the heading that makes it render as code."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is None:
            return
        text, prompt, rest = obj.docstring.value.partition("\n>>> ")
        if prompt:
            obj.docstring.value = f"{text}\nExamples:{textwrap.indent(prompt + rest, '    ')}"


class Constructors(griffe.Extension):
    """Gives each subclass of `Node` the `__init__` that it has when it is run."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        built = griffe.dynamic_import(cls.path)
        if not issubclass(built, Node) or "__init__" in cls.members:
            return
        parameters = [
            griffe.Parameter(
                name,
                annotation=getattr(cls.members.get(name), "annotation", None),
                kind=griffe.ParameterKind[x.kind.name.lower()],
                default=None if x.default is x.empty else repr(x.default),
            )
            for name, x in inspect.signature(built.__init__).parameters.items()
            if not name.startswith("_")
        ]
        cls.set_member(
            "__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        )
