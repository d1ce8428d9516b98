"""The multilayer perceptron that reward networks and learners share."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx
from jax import Array


def perceptron(
    key: Array | int,
    sizes: Sequence[int],
    activation: Callable[[Array], Array],
    output_init: Any = None,
    **options: Any,
) -> nnx.Sequential:
    """Build a multilayer perceptron: linear layers with `activation` between them.

    Args:
        key: A JAX random key, or an integer seed, for the initial weights.
        sizes: The widths of the input, of each hidden layer and of the output.
        activation: Applied after every layer but the last.
        output_init: The initialiser of the last layer's weights, if it differs from the others'.
        options: Passed to every `flax.nnx.Linear`, such as `kernel_init` or `precision`.
    """
    rngs = nnx.Rngs(key)
    hidden: list[Any] = []
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        hidden += [nnx.Linear(inputs, outputs, rngs=rngs, **options), activation]
    if output_init is not None:
        options["kernel_init"] = output_init
    return nnx.Sequential(*hidden, nnx.Linear(sizes[-2], sizes[-1], rngs=rngs, **options))
