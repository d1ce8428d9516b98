"""The keywords that `fit` and its relatives share."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypedDict

import jax
import numpy as np

from irlnx import compiling
from irlnx.errors import InputError, check_choice, check_count, check_type

if TYPE_CHECKING:
    import optax

COVARIANCES = ("auto", "hessian", "opg", "sandwich", "cluster")


class Options(TypedDict, total=False):
    """The keywords of `fit` that its relatives pass on."""

    covariance: str | None
    start: Mapping[str, Any] | None
    fixed: Mapping[str, Any] | None
    positive: Iterable[str] | None
    search: bool
    restarts: int
    seed: int
    optimizer: "optax.GradientTransformation | None"
    max_steps: int
    tolerance: float | None
    dtype: Any
    penalty: float | Callable[..., Any] | None
    batch_size: int | None
    held_out: float | None
    dynamics: str | None


class Settings(NamedTuple):
    """How an objective is maximised, and which errors are computed. `fit` documents the fields.

    `anneal` is turned off to go on from an optimum, which smoothing would lead away from.
    `evolve` is turned off for the many points of a profile, which each start near their optimum.
    """

    covariance: str | None
    restarts: int
    seed: int
    optimizer: Any
    max_steps: int
    tolerance: float
    dtype: np.dtype
    search: bool
    anneal: bool = True
    batch_size: int | None = None
    held_out: float | None = None
    evolve: bool = True

    @classmethod
    def of(
        cls,
        covariance: str | None = "auto",
        restarts: int = 0,
        seed: int = 0,
        optimizer: Any = None,
        max_steps: int = 2000,
        tolerance: float | None = None,
        dtype: Any = None,
        search: bool = True,
        batch_size: int | None = None,
        held_out: float | None = None,
    ) -> Self:
        """Check the keywords of a fit, and return them with their defaults filled in."""
        dtype = working_dtype(dtype)
        check_choice("covariance", covariance, (*COVARIANCES, None))
        if optimizer is not None:
            _check_optimizer(optimizer)
        if tolerance is None:
            tolerance = 1e-9 if dtype == np.float64 else 1e-5
        elif not hasattr(tolerance, "__float__") or not tolerance >= 0:
            raise InputError(f"tolerance is {tolerance!r}; it must be a number of at least 0.")
        if held_out is not None and not (isinstance(held_out, float) and 0 < held_out < 1):
            raise InputError(
                f"held_out is {held_out!r}; it must be a share of the episodes, such as 0.2."
            )
        if restarts and (batch_size or held_out):
            raise InputError("With batch_size= or held_out= a fit has one start. Drop restarts=.")
        if batch_size is not None:
            batch_size = check_count("batch_size", batch_size, most=10**8)
        return cls(
            covariance,
            check_count("restarts", restarts, 0, 10**6),
            check_count("seed", seed, 0),
            optimizer,
            check_count("max_steps", max_steps),
            float(tolerance),
            dtype,
            bool(search),
            batch_size=batch_size,
            held_out=held_out,
        )

    @property
    def stops_early(self) -> bool:
        """Whether the fit uses minibatches or held-out episodes, and so stops before an optimum."""
        return self.batch_size is not None or self.held_out is not None

    def precision(self) -> Any:
        """Return a context in which JAX can compute in the fit's dtype."""
        return jax.enable_x64(self.dtype == np.float64)

    @property
    def margin(self) -> float:
        """The distance within which a parameter counts as on its bound: 1e-6, or 1e-3 in float32.

        A discount is also kept this far from the point at which values would diverge.
        """
        return 1e-6 if self.dtype == np.float64 else 1e-3


def working_dtype(dtype: Any) -> np.dtype:
    """Return the float dtype that was asked for, or given None the widest that the device has."""
    if dtype is None:
        return compiling.widest_dtype()
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = dtype
    check_choice("dtype", name, ("float32", "float64"))
    return np.dtype(dtype)


def _check_optimizer(optimizer: Any) -> None:
    """Raise InputError unless the optimiser is one of optax's."""
    import optax

    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(
            f"optimizer must be one of optax's, such as optax.adam(0.01), or None for L-BFGS, not "
            f"{optimizer!r}."
        )


def as_names(given: Any, keyword: str) -> tuple[str, ...]:
    """Return the value of a keyword that takes one name, several or None, as distinct names."""
    if given is None:
        return ()
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for name in names:
        check_type(f"Each entry of {keyword}=", name, str, "the name of a parameter")
    return tuple(dict.fromkeys(names))


def by_name(keyword: str, given: Any) -> dict[str, Any]:
    """Return the mapping that was `given` for the argument `keyword` as a dict, or {} for None.

    Raise InputError, naming the argument, if it is anything else.
    """
    try:
        return {} if given is None else dict(given)
    except (TypeError, ValueError):
        raise InputError(
            f"{keyword}= must be a dict with the names of parameters as its keys, not "
            f"{type(given).__name__}."
        ) from None
