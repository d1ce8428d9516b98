"""The functions of a continuous action by which a sampled world's regression is smooth in it."""

import dataclasses
import functools
import itertools

import numpy as np
from jaxtyping import Float, Integer

from irlnx.kernels.boxes import ActionBox
from irlnx.pytree import AnyArray, array_module

DEGREES = ((2, 3, 4, 6), (2, 3, 4), (2,))
"""The total degrees that are tried in turn, for actions of one, two and three dimensions."""

_ROUGHER = 10.0
"""The factor by which each further degree raises a function's ridge penalty."""


@dataclasses.dataclass(frozen=True)
class Polynomials:
    """The J products of Legendre polynomials in an action's entries, up to a total degree.

    They are orthonormal under a uniform law on the box, and the first is 1.

    Attributes:
        box: The box. Only its bounds matter.
        degree: The greatest sum of the degrees in one product.
    """

    box: ActionBox
    degree: int

    @functools.cached_property
    def degrees(self) -> Integer[np.ndarray, "J M"]:
        """Each function's degree in each entry, in rising order of their sum."""
        every = itertools.product(range(self.degree + 1), repeat=self.box.dimensions)
        return np.array(sorted((x for x in every if sum(x) <= self.degree), key=sum))

    def __len__(self) -> int:
        return len(self.degrees)

    @property
    def roughness(self) -> Float[np.ndarray, " J"]:
        """The factor by which each function's ridge penalty exceeds that of the constant."""
        return _ROUGHER ** self.degrees.sum(1)

    def __call__(self, actions: Float[AnyArray, "n M"]) -> Float[AnyArray, "n J"]:
        """Return the value of each function at each action, in NumPy or in JAX."""
        xp = array_module(actions)
        x = self.box.scaled(actions)
        legendre = [xp.ones_like(x), x]
        for n in range(1, self.degree):
            legendre.append(((2 * n + 1) * x * legendre[n] - n * legendre[n - 1]) / (n + 1))
        table = xp.stack([(2 * n + 1) ** 0.5 * p for n, p in enumerate(legendre)], 1)
        return table[:, self.degrees, np.arange(self.box.dimensions)].prod(-1)
