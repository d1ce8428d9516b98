"""Fingerprints, by which a saved file recognises an environment that the user's code defines.

A file cannot hold that code, and a name says little about a lambda, a closure or a wrapper. So a
fingerprint records the environment's classes and attributes, and its response to a short run of
random actions.
"""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from irlnx.learning import rounds
from irlnx.learning.environment import Environment
from irlnx.learning.simulators import Gymnasium

Fingerprint = dict[str, Any]
"""An environment's traits, keyed by a phrase for error messages. Each is text or a list of numbers.
"""

_Found = tuple[str | None, bytes]
"""The name of the outer variable in which a function finds some numbers, or None, and their bytes.
"""

_NO_PART_OF_TASK = (
    "If that is no part of the task, such as a clock or a port, start its name with an underscore."
)
"""The advice for a user whose environment differs from the saved one only in an attribute."""


_MAKINGS = 8
"""How many times an environment is constructed, to find which of its attributes do not vary."""

_STEPS = 256
"""The number of random steps. One copy takes them all, since some simulators allow no second copy.
"""

_TOLERANCE = 1e-3
"""How far two records of play may differ, relative to the largest number. Machines round unalike.
"""

_CHECKERS = ("PassiveEnvChecker", "OrderEnforcing")
"""The wrappers that `gymnasium.make` adds. They change no behaviour, so fingerprints omit them."""


def fingerprint(env: Environment | Gymnasium) -> Fingerprint:
    """Return the traits by which `env` can be recognised later, even in another process.

    They are its classes, hashes of its public attributes, and the outcome of fixed random actions.
    A trait that varies from one construction of `env` to the next is left out. An environment that
    irlnx itself defines needs no traits, and gets an empty dict.
    """
    if isinstance(env, Environment) and type(env).__module__.startswith("irlnx."):
        return {}  # Its identity covers all of its data, and it holds no code of the user's.
    first, *others = (_makeup(env) for _ in range(_MAKINGS))
    steady = {name: x for name, x in first.items() if all(y.get(name) == x for y in others)}
    played = _random_play(env)
    return steady | played if difference(played, _random_play(env)) is None else steady


def difference(saved: Fingerprint, now: Fingerprint) -> str | None:
    """Return the name of the first trait that is in both fingerprints and differs, or None."""
    return next((name for name in saved if name in now and _differ(saved[name], now[name])), None)


def remedy(trait: str) -> str:
    """Return advice for an error that says an environment differs from a saved one in `trait`.

    If `trait` names an attribute, the advice is to start its name with an underscore, which has it
    ignored. For any other trait the result is "".
    """
    return f"{_NO_PART_OF_TASK} " if "the attribute" in trait else ""


def _differ(saved: Any, now: Any) -> bool:
    """Return whether a `saved` property of an environment differs from its value `now`.

    Both are text, which must be equal, or lists of numbers, which may differ by 0.1% of the
    largest.
    """
    if isinstance(saved, str):
        return saved != now
    scale = np.abs(saved).max(where=np.isfinite(saved), initial=0)
    return not np.allclose(now, saved, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)


def _random_play(env: Environment | Gymnasium) -> Fingerprint:
    """Play `env` with fixed seeds and random actions, and return a record by which to recognise it.

    The record maps descriptions to lists with a number for each step: a weighted sum of the
    observation, a code for whether the episode ended, and the reward in each channel.
    """
    with contextlib.closing(env._pool()) as pool:
        steps = rounds.random_play(pool, _STEPS, 1)
    seen = steps.after.observation.reshape(_STEPS, -1)
    # One number for each step, however large an observation is. Unequal weights keep its order.
    with np.errstate(invalid="ignore"):
        found = {"observations": seen @ (2 + np.cos(np.arange(seen.shape[1])))}
    found["endings"] = 1.0 * steps.over + steps.ended
    for path, paid in jax.tree.leaves_with_path(steps.reward):
        found[f"rewards{jax.tree_util.keystr(path)}"] = paid
    # JAX draws other numbers in double precision, so those are other traits.
    play = f"random play ({jnp.result_type(float)})"
    return {f"its {name} in {play}": x.ravel().tolist() for name, x in found.items()}


def _makeup(env: Environment | Gymnasium) -> Fingerprint:
    """Describe the classes and public attributes of `env` and its wrappers, to recognise it later.

    The result maps a description to the classes' names, or to a hash of the numbers in an
    attribute. It shows differences that random actions do not reach, such as in the reward for a
    far goal.
    """
    layers: list[Any] = [env]
    if isinstance(env, Gymnasium):
        with env._make() as made:
            layers = [made]
            while layers[-1] is not made.unwrapped:
                layers.append(layers[-1].env)
    layers = [x for x in reversed(layers) if type(x).__name__ not in _CHECKERS]
    traits = {"its class or wrappers": " in ".join(type(x).__name__ for x in layers)}
    for depth, layer in enumerate(layers):
        where = type(layer).__name__ + (f" (wrapper {depth})" if depth else "")
        for name, value in _public(vars(layer)).items():
            found: dict[str | None, list[bytes]] = {None: []}
            for variable, numbers in _numbers(value, set()):
                found.setdefault(variable, []).append(numbers)
            for variable, parts in found.items():
                used = "" if variable is None else f"the variable {variable!r} in "
                digest = hashlib.sha256(b"".join(parts)).hexdigest()[:16]
                traits[f"{used}the attribute {name!r} of {where}"] = digest
    return traits


def _public(named: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `named` whose names do not start with an underscore."""
    return {name: value for name, value in named.items() if not name.startswith("_")}


def _numbers(value: Any, within: set[int], module: str | None = None) -> Iterator[_Found]:
    """Yield the numbers found in `value`, searching through containers and functions recursively.

    They are rounded to float32, since versions of a library may differ in the last digits.

    Args:
        value: Any object. One that is no number, array, container or function yields nothing.
        within: The ids of the containers and functions already visited. It is updated in place.
        module: The module of the function that referred to `value`, if one did. Functions from
            other modules are not searched.

    Yields:
        Pairs of the name of the outer variable through which a function uses the numbers, or None,
        and the numbers as bytes.
    """
    if isinstance(value, jax.Array) and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = np.asarray(value)
    if isinstance(value, int | float | np.generic | np.ndarray):
        if (numbers := np.asarray(value)).dtype.kind in "biuf":
            with np.errstate(over="ignore"):
                rounded = numbers.astype(np.float32)
            yield None, rounded.tobytes()
    elif not isinstance(value, tuple) and id(value) in within:
        return
    elif isinstance(value, types.FunctionType):
        if module in (None, value.__module__):
            within.add(id(value))
            yield from _used_by(value, within)
    elif parts := _parts(value):
        within.add(id(value))
        for part in parts:
            yield from _numbers(part, within, module)


def _parts(value: Any) -> list[Any]:
    """Return the items that `value` contains, in an order that is equal in every process.

    A list, a tuple, a dict, a dataclass, a namespace and a `functools.partial` have items. For
    anything else the result is empty.
    """
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    if is_record and not isinstance(value, type):
        value = _public(getattr(value, "__dict__", {}))
    if isinstance(value, dict):
        return [value[key] for key in sorted(value, key=str)]
    return list(value) if isinstance(value, list | tuple) else []


def _used_by(function: types.FunctionType, within: set[int]) -> Iterator[_Found]:
    """Yield the numbers in a function's constants, its default arguments and its outer variables.

    Each item is (the outer variable's name or None, the numbers as bytes). Outer variables that are
    private, mutable containers or assigned by the function are skipped. `within` has the ids of the
    objects already visited, which prevents endless recursion.
    """
    code = list(dis.get_instructions(function))
    constants = [x.argval for x in code if x.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    # Versions of Python differ in how they order and share a function's constants.
    yield from sorted(set(_numbers(constants, set())))
    for defaults in (function.__defaults__, function.__kwdefaults__):
        yield from _numbers(defaults, within, function.__module__)
    read = [x.argval for x in code if x.opname == "LOAD_GLOBAL"]
    outer = {name: function.__globals__.get(name) for name in read}
    outer |= inspect.getclosurevars(function).nonlocals
    assigned = {x.argval for x in code if x.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for name, value in sorted(_public(outer).items(), key=lambda item: item[0]):
        # A list, a dict or a record out there is often a log, or all of a program's options.
        is_fixed = isinstance(value, tuple | functools.partial) or not _parts(value)
        if is_fixed and name not in assigned:
            for inner, numbers in _numbers(value, within, function.__module__):
                yield inner or name, numbers
