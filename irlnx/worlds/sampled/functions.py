"""Calling a user's function of observations, and perhaps of actions and next observations."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from irlnx.errors import InputError
from irlnx.pytree import array_module, at_full_precision, is_traced

_PROBED = 40
"""How many rows a function is also given alone."""

_AT_ONCE = 2**20
"""The most pairs of an observation and an action on which a function is called at once."""

_ACTS, _NEXT = "acts", "next_obs"


class Reads(NamedTuple):
    """The parameters of a user's function that take the actions and the next observations.

    Attributes:
        acts: Whether it takes the actions.
        next_obs: The name under which it takes the next observations, or None.
        acts_name: The name under which it takes the actions, or None if they go second by position.
    """

    acts: bool
    next_obs: str | None
    acts_name: str | None = None

    @classmethod
    def of(cls, function: Any, is_continuous: bool) -> Self:
        """Tell from its signature what a function takes after the observations.

        Parameters called `acts` and `next_obs` get those. Three of any names are taken to be in
        that order, and so are two if the actions are continuous.
        """
        if isinstance(own := getattr(function, "_reads", None), cls):
            return own
        try:
            parameters = inspect.signature(function).parameters
        except (TypeError, ValueError):  # Some built-in functions have no signature.
            return cls(False, None)
        is_open = any(x.kind == x.VAR_POSITIONAL for x in parameters.values())
        positional = (x for x in parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD)
        needed = [x.name for x in positional if x.default is x.empty]
        others = [name for name in needed[1:] if name not in (_ACTS, _NEXT)]
        following = _NEXT if _NEXT in parameters else needed[2] if len(needed) > 2 else None
        if _ACTS in parameters:
            return cls(True, following, _ACTS)
        if others and following is None and not is_continuous:
            raise InputError(
                f"A function of observations also takes {others[0]!r}. Call that `acts` if it is "
                "each row's action, or `next_obs` if it is the observation that follows."
            )
        return cls(bool(others) or (is_open and is_continuous), following)

    def call(self, function: Callable[..., Any], obs: Any, acts: Any, next_obs: Any) -> Any:
        """Call the function on those of these rows that it takes. It gets copies."""
        arguments, keywords = [obs.copy()], {}
        if self.acts_name is not None:
            keywords[self.acts_name] = acts.copy()
        elif self.acts:
            arguments.append(acts.copy())
        if self.next_obs is not None:
            keywords[self.next_obs] = next_obs.copy()
        try:
            return at_full_precision(function)(*arguments, **keywords)
        except jax.errors.JAXTypeError as error:
            if not is_traced((obs, acts, next_obs)):
                raise
            raise InputError(
                "Under jit, vmap or grad, the reward's function must compute with jax.numpy and "
                f"not with NumPy, pandas or `if`: {str(error).splitlines()[0]}"
            ) from error


def tabulated(
    function: Callable[..., Any],
    reads: Reads,
    what: str,
    obs: Float[np.ndarray, "S D"],
    acts: Any,
    next_obs: Any,
) -> Any:
    """Return a user's function at S observations, with an axis of A actions if it takes those.

    Args:
        function: The function.
        reads: What it takes.
        what: What an error calls its values.
        obs: The observations.
        acts: The actions, [S or 1, A] or [S or 1, A, M].
        next_obs: What follows each observation, whatever the action; or None.
    """
    if not reads.acts:
        return _row_by_row(function, reads, what, obs, None, next_obs)
    count = acts.shape[1]
    size = max(_AT_ONCE // count, 1)
    parts = []
    for first in range(0, len(obs), size):
        rows = slice(first, first + size)
        own = acts[rows] if len(acts) > 1 else acts.repeat(len(obs[rows]), 0)
        before, after = (None if x is None else x[rows].repeat(count, 0) for x in (obs, next_obs))
        found = _row_by_row(function, reads, what, before, own.reshape(-1, *own.shape[2:]), after)
        parts.append(_each(lambda x, pairs=own.shape[:2]: _by_pair(x, pairs, what), found))  # type: ignore[misc]
    if len(parts) == 1:
        return parts[0]
    return jax.tree.map(lambda *x: array_module(*x).concatenate(x), *parts)


def _each(change: Callable[[Any], Any], found: Any) -> Any:
    """Apply `change` to what a function gave, or to each entry if it gave a dict of channels."""
    if isinstance(found, dict):
        return {name: change(x) for name, x in found.items()}
    return change(found)


def _by_pair(values: Any, pairs: tuple[int, int], what: str) -> Any:
    """Reshape the values of S * A rows to [S, A, ...], or raise InputError if they are not that."""
    values = values if is_traced(values) else np.asarray(values)
    if np.shape(values)[:1] != (pairs[0] * pairs[1],):
        raise InputError(
            f"{what} of {pairs[0] * pairs[1]} rows of observations and actions came with shape "
            f"{np.shape(values)}. Give a row for each, as np.stack([...], axis=-1) does."
        )
    return values.reshape(*pairs, *values.shape[1:])


def _row_by_row(function: Callable[..., Any], reads: Reads, what: str, *rows: Any) -> Any:
    """Call a function on some rows, and raise InputError if one's value depends on the others.

    A traced value is not checked.
    """
    found = reads.call(function, *rows)
    if len(rows[0]) > _PROBED and not is_traced(found) and not hasattr(function, "_reads"):
        few = reads.call(function, *(None if x is None else x[-_PROBED:] for x in rows))
        pairs = zip(*map(jax.tree.leaves, (found, few)), strict=False)
        if not all(_ends_with(np.asarray(whole), np.asarray(part)) for whole, part in pairs):
            raise InputError(
                f"{what} of an observation must not depend on which others come with it, as "
                "happens if it takes their mean or draws at random. It is given rows [n, D], so a "
                "coordinate is obs[:, 0]."
            )
    return found


def _ends_with(whole: np.ndarray, part: np.ndarray) -> bool:
    """Return whether the last `_PROBED` rows of `whole` equal `part`, up to rounding.

    It is also true if they are not numbers or differ in shape, so that a later check can say what
    is wrong.
    """
    if whole.dtype.kind not in "biuf" or not whole.ndim or part.shape != whole[-_PROBED:].shape:
        return True
    size = np.abs(np.nan_to_num(part, posinf=0, neginf=0) * 1.0).max(initial=0)
    return np.allclose(part, whole[-_PROBED:], 1e-3, 1e-5 * size, equal_nan=True)
