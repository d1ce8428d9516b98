"""What is taken from the log-likelihood to keep a fit tame: minus the log of a prior."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from irlnx.errors import InputError
from irlnx.likelihood.parameters import Layout
from irlnx.pytree import AnyArray, Node, at_full_precision, static


class Ridge(Node):
    """Half the sum of the squared parameters, each with its `strength`: a normal prior."""

    strength: Float[AnyArray, " P"]

    def __call__(self, params: Float[Array, " P"]) -> Float[Array, ""]:
        return jnp.sum(self.strength * params**2) / 2


class OwnPenalty(Node):
    """A caller's function of the parameters by name."""

    function: Callable[..., Any] = static()
    layout: Layout = static()

    def __call__(self, params: Float[Array, " P"]) -> Float[Array, ""]:
        penalty = at_full_precision(self.function)(self.layout.unpack(params))
        return jnp.asarray(penalty, params.dtype)


def check_penalty(given: Any) -> None:
    """Refuse what is neither None, a function nor a number from zero."""
    number = isinstance(given, int | float | np.number) and not isinstance(given, bool)
    if not (given is None or callable(given) or (number and 0 <= given < np.inf)):
        raise InputError(
            f"penalty is {given!r}; it must be a number of at least 0, or a function from the "
            "parameters by name to a number."
        )


def penalty_of(
    given: Any, by_default: Collection[str], of_reward: Iterable[str], layout: Layout
) -> Ridge | OwnPenalty | None:
    """The penalty that was `given`; or if none was, one of 1 on the parameters `by_default`."""
    if callable(given):
        penalty = OwnPenalty(given, layout)
        try:
            shape = jax.eval_shape(penalty, jnp.zeros(layout.size)).shape
        except (KeyError, TypeError) as error:
            raise InputError(
                f"The penalty failed on the parameters {list(layout.names)}: {error!r}. Read only "
                "those, and compute with jax.numpy."
            ) from error
        if shape:
            raise InputError(f"The penalty has shape {shape}. Sum it to one number.")
        return penalty
    strength, entries = np.zeros(layout.size), layout.unpack(np.arange(layout.size))
    for name in of_reward:
        for at in jax.tree.leaves(entries[name]):
            strength[at] = (name in by_default) if given is None else given
    return Ridge(strength) if strength.any() else None
