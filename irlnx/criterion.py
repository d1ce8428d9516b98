"""What discounts and aggregators have in common: each scores a sequence of rewards."""

import abc
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.errors import InputError
from irlnx.parameters import Parametric
from irlnx.pytree import as_floats, cast, dtype_of_leaves, each_channel, is_traced

if TYPE_CHECKING:
    from irlnx.discounts import Discount


class Criterion(Parametric, abc.ABC):
    """What an agent maximises: a function from a sequence of rewards to one number, its score.

    The two kinds are `Discount` and `Aggregator`. Code that takes either asks the members below
    what it can do, and does not test its type.

    Attributes:
        _weighs_delays: Whether it has a weight d(t) for each delay t, and scores a sequence by the
            sum of d(t) * r_t. Dated payments, beliefs about later selves and attitudes to risk all
            need such weights.
    """

    _weighs_delays: ClassVar[bool] = False

    def score(self, rewards: Any, lengths: Any = None) -> Array:
        """Return the score of each sequence of rewards. For a discount it is sum_t d(t) * r_t.

        It works under `jit`, `vmap` and `grad`, in the rewards and in the parameters.

        Args:
            rewards: An array [..., T], with time on its last axis. An aggregator of channels takes
                a dict with such an array under the name of each channel.
            lengths: How many rewards of each sequence count, [...]. The others are padding, and
                may be NaN. By default all T count.

        Returns:
            An array with the batch axes of the parameters, and then the axes `...`.

        >>> from irlnx import aggregators, discounts
        >>> print(discounts.Hyperbolic(k=1.0).score([4.0, 2.0]))
        5.0
        >>> print(aggregators.Mean().score([[4.0, 2.0], [4.0, 2.0]], lengths=[2, 1]))
        [3. 4.]
        """
        rewards = each_channel(lambda x: jnp.asarray(as_floats(x)), self._read(rewards))
        last_axes = {x.shape[-1:] for x in jax.tree.leaves(rewards)}
        if () in last_axes:
            raise InputError("A score is of a sequence of rewards, not a single number.")
        if len(last_axes) > 1:
            raise InputError(
                "The channels have sequences of different lengths. Give each T rewards."
            )
        (steps,) = last_axes.pop()
        lengths = steps if lengths is None else lengths
        if not is_traced(lengths) and not np.all(np.clip(lengths, 0, steps) == lengths):
            raise InputError(f"lengths must lie between 0 and T = {steps}.")
        criterion, rewards = cast((self, rewards), dtype_of_leaves(rewards))
        return criterion._scores(rewards, jnp.asarray(lengths))

    @abc.abstractmethod
    def _scores(self, rewards: Any, lengths: Array) -> Array:
        """Return the score of each sequence in `rewards` [..., T], over its first `lengths` steps.

        This does the work of `score`, once the input is checked and converted to JAX arrays of one
        float dtype. The parameters' batch axes come first in the result.
        """

    @abc.abstractmethod
    def _read(self, reward: Any) -> Any:
        """Return `reward` if it is an array; or, from a dict of named channels, those that count.

        Raise InputError if `reward` lacks a channel that is scored, or is a dict of channels where
        a single reward is needed.
        """

    def _as_discount(self) -> "Discount | None":
        """Return a discount that gives every sequence the same score, or None if none is known.

        A discount returns itself, and `Sum(gamma)` returns `Exponential(gamma)`.
        """
        return None

    def _long_run(self) -> "Discount":
        """Return the discount t -> lim d(n + t) / d(n), as n grows: the long-run preferences.

        It is how a self in the distant past would weigh the rewards from now on. This default
        raises InputError, and a subclass that knows its limit overrides it.
        """
        raise InputError(
            f"{self!r} has no long-run rate. Pass the discount to judge by as preferences=, such "
            "as irlnx.discounts.Exponential(0.99)."
        )

    @property
    def _sharp(self) -> bool:
        """Whether the score has kinks in the rewards, which a fit must smooth by annealing."""
        return False
