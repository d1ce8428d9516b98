"""Telling apart environments that are made by code, which a file cannot hold.

A name says little of a lambda, a closure or a wrapper. So a fingerprint records what the
environment is made of, and what it does in a little random play.
"""

import contextlib
import dis
import functools
import hashlib
import inspect
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from irlnx.learning import rounds
from irlnx.learning.environment import Environment
from irlnx.learning.simulators import Gymnasium

Fingerprint = dict[str, Any]
"""Traits by name, each of which is text or a list of numbers."""

_COPIES, _STEPS = 8, 32

_TOLERANCE = 1e-3
"""Play may differ by this share of its largest number, since machines round differently."""

_CHECKERS = ("PassiveEnvChecker", "OrderEnforcing")
"""Wrappers that `gymnasium.make` adds, and that change nothing."""


def fingerprint(env: Environment | Gymnasium) -> Fingerprint:
    """Record the traits of `env` that are the same each time that it is made."""
    if isinstance(env, Environment) and type(env).__module__.startswith("irlnx."):
        return {}  # Its identity covers all of its data, and it holds no code of the user's.
    first, *others = (_makeup(env) for _ in range(_COPIES))
    steady = {name: x for name, x in first.items() if all(y.get(name) == x for y in others)}
    played = _random_play(env)
    return steady | played if difference(played, _random_play(env)) is None else steady


def difference(saved: Fingerprint, now: Fingerprint) -> str | None:
    """Name a trait that both have and in which they differ, if there is one."""
    return next((name for name in saved if name in now and _differ(saved[name], now[name])), None)


def _differ(saved: Any, now: Any) -> bool:
    if isinstance(saved, str):
        return saved != now
    scale = np.abs(saved).max(where=np.isfinite(saved), initial=0)
    return not np.allclose(now, saved, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)


def _random_play(env: Environment | Gymnasium) -> Fingerprint:
    """Record the rewards, observations and endings that follow from fixed seeds and actions."""
    with contextlib.closing(env._pool()) as pool:
        steps = rounds.random_play(pool, _STEPS, _COPIES)
    seen = steps.after.observation.reshape(_STEPS * _COPIES, -1)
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
    """Record the classes of `env` and its wrappers, and the numbers in their public attributes.

    These show differences that random play does not reach, such as in the reward for a far goal.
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
        for name, value in vars(layer).items():
            if not name.startswith("_"):
                where = type(layer).__name__ + (f" (wrapper {depth})" if depth else "")
                digest = hashlib.sha256(b"".join(_numbers(value))).hexdigest()[:16]
                traits[f"the attribute {name!r} of {where}"] = digest
    return traits


def _numbers(value: Any, callers: tuple[Any, ...] = ()) -> list[bytes]:
    """List the numbers in a value, or those that it uses if it is a function."""
    if isinstance(value, jax.Array) and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = np.asarray(value)
    if isinstance(value, int | float | np.generic | np.ndarray):
        numbers = np.asarray(value)
        return [numbers.astype(float).tobytes()] if numbers.dtype.kind in "biuf" else []
    if isinstance(value, types.FunctionType):
        # Calls are followed within a module, and so not into libraries.
        if value in callers or (callers and value.__module__ != callers[0].__module__):
            return []
        # Versions of Python differ in how they order and share a function's constants.
        return sorted(set(_numbers(_used_by(value), (*callers, value))))
    if isinstance(value, functools.partial):
        value = value.func, value.args, value.keywords
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [x for part in value for x in _numbers(part, callers)]
    return []


def _used_by(function: types.FunctionType) -> list[Any]:
    """List a function's constants, its defaults, and the variables that it reads from outside."""
    code = list(dis.get_instructions(function))
    constants = [x.argval for x in code if x.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    outer = [function.__globals__.get(x.argval) for x in code if x.opname == "LOAD_GLOBAL"]
    outer += inspect.getclosurevars(function).nonlocals.values()
    # A list or a dict out there is often a log, or all of a program's options.
    fixed = [x for x in outer if not isinstance(x, list | dict)]
    return [*constants, function.__defaults__, function.__kwdefaults__, *fixed]
