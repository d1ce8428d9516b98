"""How a solve ended, and why it failed if it did."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Integer

from irlnx.pytree import AnyArray


class Cause(enum.IntEnum):
    """Why a solve failed. `planning/failures.py` has the message for each."""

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
    """The end of a solve, for one member of a batch or for each.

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
        """The status of a finite recursion."""
        return cls(np.zeros((), np.int32), np.zeros((), dtype), np.zeros((), np.int32))

    @property
    def converged(self) -> Any:
        """Whether the answer can be trusted."""
        return self.cause == Cause.NONE.value

    def requiring(self, condition: Bool[AnyArray, "..."], cause: Cause) -> "Status":
        """This status, failed with `cause` where it has not failed yet and `condition` is false."""
        return self._replace(cause=jnp.where(self.converged & ~condition, cause.value, self.cause))

    def then(self, later: "Status") -> "Status":
        """The status of this solve followed by a `later` one."""
        return Status(
            jnp.where(self.converged, later.cause, self.cause),
            jnp.maximum(self.residual, later.residual),
            self.steps + later.steps,
        )

    def nan_if_failed(self, values: Array) -> Array:
        """`values`, but NaN for members that failed. Being a product, so are their gradients."""
        return values * jnp.where(self.converged, 1, jnp.nan).astype(values.dtype)


def iterated(residual: Array, steps: AnyArray, tolerance: Any, cause: Cause) -> Status:
    """The status of an iteration, which fails with `cause` if `residual` is above `tolerance`."""
    failed = jnp.where(residual > tolerance, cause.value, Cause.NONE.value)
    return Status(failed.astype(jnp.int32), residual, steps)
