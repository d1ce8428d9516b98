"""An expectation that averages over independent variables one axis at a time.

If some variables follow Markov chains of their own, the transition matrix is D (I x K1 x K2 ...).
Each K moves one variable, and D makes the rest of the step with those variables held still. Values
are multiplied by each small K along its axis and then by D, so the product is never formed.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from irlnx.kernels.actions import Table
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.operators.layers import Layer, Layers, Step
from irlnx.kernels.operators.storage import widen
from irlnx.pytree import AnyArray, Node, array_module, static


class Chains(Node):
    """The Markov chains of a world's independent variables.

    Attributes:
        matrices: Each chain's transition matrix. States run through all the combinations of their
            values in turn, with the last chain's changing fastest.
        n_states: How many states are arranged so. The chains leave any later ones as they are.
    """

    matrices: tuple[Float[AnyArray, "_ _"], ...]
    n_states: int = static()

    @property
    def block(self) -> int:
        """The number of combinations of the chains' values."""
        return math.prod(map(len, self.matrices))

    def average(self, values: Any) -> Any:
        """Return each state's expected value after the chains move. It works in NumPy and JAX."""
        averaged = self.average_blocks(values[: self.n_states])
        if len(values) == self.n_states:
            return averaged
        return array_module(averaged).concatenate([averaged, values[self.n_states :]])

    def average_blocks(self, values: Any) -> Any:
        """Do as `average` does, for any whole number of blocks of states."""
        shape = values.shape
        after = self.block * math.prod(shape[1:])
        for matrix in self.matrices:
            after //= len(matrix)
            along_axis = values.reshape(-1, len(matrix), after)
            if array_module(values, matrix) is np:
                values = matrix @ along_axis
            else:
                values = jnp.einsum("ij,bja->bia", matrix, along_axis, precision="highest")
        return values.reshape(shape)


class Factored(Expectation):
    """The expectation over next states in a world with independent variables.

    Attributes:
        held: The expectation over the rest of the step, with those variables held still.
        chains: Their own moves.
    """

    held: Expectation
    chains: Chains

    @property
    def layers(self) -> "FactoredLayers | None":
        return None if self.held.layers is None else FactoredLayers(self.held.layers, self.chains)

    def stopped(self, terminal: Bool[AnyArray, " S"]) -> Expectation:
        return self._with(held=self.held.stopped(terminal))

    def expect(self, values: Float[Array, "states *batch"]) -> Table:
        return self.held.expect(self.chains.average(values))


class FactoredLayers(Node):
    """The layers of a world with independent variables. Each holds whole blocks of states.

    Attributes:
        held: The layers of the world in which those variables are held still.
        chains: Their own moves.
    """

    held: Layers
    chains: Chains

    def induct(self, step: Step, given: Table, like: Any) -> Table:
        """Run `Layers.induct`, and average each layer's values over the chains as they are made."""

        def averaging(layer: Layer, rows: Table, later: Any) -> tuple[Any, Table]:
            def averaged(values: Array) -> Array:
                in_blocks = widen(layer.states < self.chains.n_states, values.ndim)
                return jnp.where(in_blocks, self.chains.average_blocks(values), values)

            values, found = step(layer, rows, later)
            return jax.tree.map(averaged, values), found

        return self.held.induct(averaging, given, like)
