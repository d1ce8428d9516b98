"""What a policy with continuous actions gives at some observations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx import compiling
from irlnx.errors import InputError
from irlnx.kernels.densities import Density
from irlnx.planning.arguments import as_key
from irlnx.pytree import Node, is_traced, static
from irlnx.tables.continuous import in_box


class ActionDistribution(Node):
    """The law of a continuous action at each of n observations, or at one.

    It is a pytree, and its members work under `jit`, `vmap` and `grad`. Outside those they give
    NumPy arrays. For one observation they have no axis n.
    """

    _density: Density
    _is_one: bool = static()

    @property
    def mean(self) -> Any:
        """The mean action, [n, M]."""
        return self._computed(_moments)[..., 0]

    @property
    def std(self) -> Any:
        """The standard deviation of each entry of the action, [n, M]."""
        return self._computed(_moments)[..., 1]

    def sample(self, key: Array | int) -> Any:
        """Draw an action at each observation, [n, M].

        Args:
            key: A JAX random key, or a seed.
        """
        return self._computed(Density.sample, as_key(key))

    def log_prob(self, acts: Any) -> Any:
        """Return the log density of an action at each observation, [n].

        At a bound where the demonstrations were clipped, it is the log of that bound's probability.

        Args:
            acts: The actions, [n, M].
        """
        box, count = self._density.box, self._density.logits.shape[1]
        acts = acts if is_traced(acts) else np.asarray(acts, float)
        shape = count, box.dimensions
        if acts.size != count * box.dimensions or (acts.ndim > 1 and acts.shape != shape):
            raise InputError(f"acts has shape {acts.shape}, and these observations need {shape}.")
        acts = acts.reshape(shape)
        return self._computed(
            _log_prob, acts if is_traced(acts) else in_box(box, acts, "acts[{}]".format)
        )

    def _computed(self, function: Callable[..., Array], *arguments: Any) -> Any:
        """Return `function(density, *arguments)`, which has a row for each observation."""
        logits = self._density.logits
        if compiling.is_transformed():
            found: Any = function(jax.tree.map(jnp.asarray, self._density), *arguments)
        else:
            with jax.enable_x64(logits.dtype == np.float64):
                options: Any = {"work": logits.size, "repeated": True}
                found = np.asarray(compiling.run(function, self._density, *arguments, **options))
        return found[0] if self._is_one else found

    def __repr__(self) -> str:
        count, dimensions = self._density.logits.shape[1], self._density.box.dimensions
        return f"ActionDistribution({count:,} by {dimensions})"


def _moments(density: Density) -> Array:
    """Return the mean and the standard deviation of each entry, as [n, M, 2]."""
    return jnp.stack(density.moments(), -1)


def _log_prob(density: Density, actions: Array) -> Array:
    """Return the log density of one action in each situation."""
    return density.log_density(actions, jnp.arange(len(actions)))
