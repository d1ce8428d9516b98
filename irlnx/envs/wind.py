"""An environment on a plane, in which the best reward lies where the wind is strongest."""

import jax.numpy as jnp
from jax import Array

from irlnx.learning import Box, Environment
from irlnx.pytree import static


class Wind(Environment):
    """The environment of Tang et al. (2025) in which a point steers through a swirling wind.

    The position p starts at (0.8, 0) and stays in [-2, 2]^2. Each of 128 steps pays
    100 exp(-|p|), and then with p = (x, y) and an action a in [-1, 1]^2::

        p' = clip(p + 0.5 a + 0.3 (-y, x) + 0.1 p / |p|^3)
    """

    horizon: int | None = static(default=128, kw_only=True)
    actions = Box([-1, -1], [1, 1])

    def reset(self, key: Array) -> Array:
        """Return the first position, which is always (0.8, 0). `key` is unused."""
        return jnp.array([0.8, 0.0])

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array, bool]:
        """Move the position `state` by `action` and the wind, within [-2, 2]^2.

        Return the new position, the reward 100 exp(-|state|), and False, since nothing terminates.
        """
        distance = jnp.linalg.norm(state)
        swirl = 0.3 * jnp.array([-state[1], state[0]])
        # The floor only matters at the very centre, where the outward wind has no direction.
        outward = 0.1 * state / jnp.maximum(distance, 1e-6) ** 3
        return (state + 0.5 * action + swirl + outward).clip(-2, 2), 100 * jnp.exp(-distance), False
