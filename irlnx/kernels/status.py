"""How a solve ended, and why it failed if it did."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Integer

from irlnx.pytree import AnyArray


class Cause(enum.IntEnum):
    """The reason why a solve failed, or NONE. `planning/failures.py` has the message for each."""

    NONE = 0
    DIVERGES = 1
    OVERFLOW = 2
    NO_FIXED_POINT = 3
    TRUNCATED = 4
    UNSETTLED = 5
    NOT_A_NUMBER = 6
    ENDLESS = 7
    NO_INVERSE = 8


class Status(NamedTuple):
    """Whether a solve converged, and how closely, for one member of a batch or for each member.

    Attributes:
        cause: The first `Cause` of failure that was met.
        residual: The error left in a fixed point or limit, relative to the size of the values.
        steps: The iterations that were taken.
    """

    cause: Integer[AnyArray, "*#B"]
    residual: Float[AnyArray, "*#B"]
    steps: Integer[AnyArray, "*#B"]

    @classmethod
    def success(cls, dtype: Any) -> "Status":
        """Return a converged status with no residual and no steps, as a finite recursion has."""
        return cls(np.zeros((), np.int32), np.zeros((), dtype), np.zeros((), np.int32))

    @property
    def converged(self) -> Any:
        """Whether the solve met no cause of failure, so that its answer can be trusted."""
        return self.cause == Cause.NONE.value

    def requiring(self, condition: Bool[AnyArray, "..."], cause: Cause) -> "Status":
        """Return a copy that has failed with `cause` wherever `condition` is false.

        A member that has already failed keeps its earlier cause.
        """
        return self._replace(cause=jnp.where(self.converged & ~condition, cause.value, self.cause))

    def then(self, later: "Status") -> "Status":
        """Return the combined status of this solve and a `later` one.

        It has the first cause of failure, the larger residual, and the total number of steps.
        """
        return Status(
            jnp.where(self.converged, later.cause, self.cause),
            jnp.maximum(self.residual, later.residual),
            self.steps + later.steps,
        )

    def nan_if_failed(self, values: Array) -> Array:
        """Return `values` with NaN for the members that failed. Their gradients are NaN too."""
        return values * jnp.where(self.converged, 1, jnp.nan).astype(values.dtype)


def iterated(residual: Array, steps: AnyArray, tolerance: Any, cause: Cause) -> Status:
    """Return the `Status` of an iteration: failed with `cause` where `residual > tolerance`."""
    failed = jnp.where(residual > tolerance, cause.value, Cause.NONE.value)
    return Status(failed.astype(jnp.int32), residual, steps)
