"""What is taken from the log-likelihood to keep a fit tame: minus the log of a prior."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from irlnx.errors import InputError
from irlnx.pytree import AnyArray, Node, at_full_precision, static


class RidgePenalty(Node):
    """Half the sum of the squared parameters, each with its `strength`: a normal prior."""

    strength: Float[AnyArray, " P"]

    def __call__(self, params: Float[Array, " P"]) -> Float[Array, ""]:
        """Return the penalty, sum(strength * params^2) / 2."""
        return jnp.sum(self.strength * params**2) / 2


class OwnPenalty(Node):
    """A penalty that the caller wrote, as a function of the parameters by name.

    Attributes:
        function: The caller's function.
        layout: An object whose `unpack` turns the vector into the parameters by name.
    """

    function: Callable[..., Any] = static()
    layout: Any = static()

    def __call__(self, params: Float[Array, " P"]) -> Float[Array, ""]:
        """Split the vector into parameters by name, and return the caller's penalty on them."""
        penalty = at_full_precision(self.function)(self.layout.unpack(params))
        return jnp.asarray(penalty, params.dtype)


def check_penalty(given: Any) -> None:
    """Raise InputError unless `penalty=` was given None, a function, or a number from zero."""
    number = isinstance(given, int | float | np.number) and not isinstance(given, bool)
    if not (given is None or callable(given) or (number and 0 <= given < np.inf)):
        raise InputError(
            f"penalty is {given!r}; it must be a number of at least 0, or a function from the "
            "parameters by name to a number."
        )


def own_penalty(function: Callable[..., Any], layout: Any, start: np.ndarray) -> OwnPenalty:
    """Wrap a caller's penalty on parameters by name as a function of the vector of parameters.

    `layout.unpack` names the vector's entries. Raise InputError if the function fails when traced
    at the vector `start`, or does not give one number.
    """
    penalty = OwnPenalty(function, layout)
    try:
        shape = jax.eval_shape(penalty, jnp.asarray(start)).shape
    except (KeyError, TypeError) as error:
        raise InputError(
            f"The penalty failed on the parameters {list(layout.unpack(start))}: {error!r}. Read "
            "only those, and compute with jax.numpy."
        ) from error
    if shape:
        raise InputError(f"The penalty has shape {shape}. Sum it to one number.")
    return penalty
