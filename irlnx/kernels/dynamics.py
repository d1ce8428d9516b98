"""A world as the kernels see it: which actions are allowed, and an expectation over next states."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from scipy import sparse

from irlnx.kernels.actions import Table, each, split
from irlnx.kernels.operators.expectation import Expectation
from irlnx.kernels.operators.layers import Layered, cut
from irlnx.kernels.operators.products import SMALL_WORLD, Matrices
from irlnx.kernels.operators.storage import widen
from irlnx.pytree import AnyArray, Node, array_module

Values = Float[Array, "S *#batch"]
"""A value for each state, with any batch axes last."""

_DENSE_SHARE = 0.1
"""Share of non-zero probabilities above which a matrix product beats gathers."""

_MOST_STORED_TWICE = 2**21
"""The most transitions of a world with time that are stored as matrices as well as in layers."""


class Dynamics(Node):
    """A world's allowed actions and transitions, in the form that the planning kernels use.

    Attributes:
        allowed: Which actions can be taken in each state. A terminal state allows its first action,
            which has no successor and pays nothing, so that its value is zero under every backup.
        terminal: Which states end an episode.
        expectation: The operator that takes E[. | s, a] over the next state.
    """

    allowed: Bool[AnyArray, "A S"]
    terminal: Bool[AnyArray, " S"]
    expectation: Expectation

    @classmethod
    def from_csr(
        cls,
        matrix: sparse.csr_array,
        available: np.ndarray,
        heights: np.ndarray,
        has_time: bool = False,
    ) -> "Dynamics":
        """Build the dynamics from a transition matrix, stored dense or sparse as suits its size.

        Args:
            matrix: The probabilities [S * A, S], with P[s, a] in row s * A + a.
            available: A bool [S, A] of the actions that can be chosen. A state with none is
                terminal.
            heights: The length of the longest path from each state, or -1 if a cycle can be
                reached. A sparse world with no cycle is also cut into layers by height.
            has_time: Whether time is one of the world's variables. It is then nearly always solved
                layer by layer, so a very large one stores nothing else.
        """
        n_states = len(available)
        is_full = matrix.nnz > _DENSE_SHARE * available.size * n_states
        dense = bool(n_states <= SMALL_WORLD or is_full)
        layers = None if dense or heights.min() < 0 else cut(matrix, heights)
        if has_time and layers is not None and matrix.nnz > _MOST_STORED_TWICE:
            return cls.of(available, Layered(layers))
        return cls.of(available, Matrices.from_csr(matrix, dense)._with(layers=layers))

    @classmethod
    def of(cls, available: AnyArray, expectation: Expectation) -> "Dynamics":
        """Build the dynamics from a bool [S, A] of actions. A state with none is terminal."""
        xp = array_module(available)
        terminal = xp.asarray(~available.any(1))
        is_first = np.arange(available.shape[1])[:, None] == 0
        allowed = available.T | (terminal & is_first)
        return cls(np.ascontiguousarray(allowed) if xp is np else allowed, terminal, expectation)

    def in_states(self, states: AnyArray) -> "Dynamics":
        """Return only some states of a world in which nothing follows a decision."""
        return Dynamics(self.allowed[:, states], self.terminal[states], self.expectation)

    def offering(self, available: AnyArray) -> "Dynamics":
        """Return the world with only these of its actions [S, A]. A state with none is terminal."""
        world = Dynamics.of(available, self.expectation)
        return world._with(expectation=self.expectation.stopped(world.terminal))

    def padded(self, n_states: int) -> "Dynamics":
        """Return the world with unreachable terminal states added until there are `n_states`.

        Worlds of one size share compiled code. If the expectation cannot be padded, as a sparse one
        cannot, the world is returned unchanged.
        """
        if n_states == self.n_states or (expectation := self.expectation.padded(n_states)) is None:
            return self
        available = np.asarray(self.allowed).T & ~np.asarray(self.terminal)[:, None]
        available = np.pad(available, ((0, n_states - self.n_states), (0, 0)))
        return Dynamics.of(available, expectation)

    @property
    def n_actions(self) -> int:
        """The number of actions, A."""
        return len(self.allowed)

    @property
    def n_states(self) -> int:
        """The number of states, S."""
        return len(self.terminal)

    @property
    def closed(self) -> Any:
        """Whether adding one constant to the values of all states changes no choice.

        That holds if no state is terminal and the expectation is translation invariant.
        """
        return ~self.terminal.any() & self.expectation.translation_invariant

    def facing(self, stakes: Any) -> "Dynamics":
        """Return a copy whose expectation is bound to one solve's rewards and attitude to risk.

        `stakes` is an `equivalents.Stakes`. Only a certainty equivalent depends on it.
        """
        return self._with(expectation=self.expectation.facing(stakes))

    def table(self, array: AnyArray, axis: int = 0) -> Table:
        """Split `array` along its `axis` of actions into a `Table`.

        The table is stacked if this world's expectation gives stacked tables, so the two combine.
        """
        return split(array, axis, self.expectation.stacks)

    def action_values(self, reward: Table, later: Values) -> Table:
        """Return Q(s, a) = reward(s, a) + E[later(S') | s, a]. `later` is already discounted."""
        return each(jnp.add, reward, self.expectation.expect(later))

    def mask(self, q: Table) -> Table:
        """Return `q` with -inf wherever an action is not allowed."""
        allowed = self.table(self.allowed)
        return each(lambda ok, x: jnp.where(widen(ok, x.ndim), x, -jnp.inf), allowed, q)
