"""A reward that depends on where a step lands."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from irlnx.kernels.operators.edges import Edges
from irlnx.pytree import AnyArray, Node, is_traced, member


class TransitionReward(Node):
    """A reward that depends on where a step lands. It goes wherever a reward array does.

    `values` is [..., N], one for each row of `MDP.transitions`; `expected` is [..., S, A]. An index
    into its batch axes gives another `TransitionReward`, and any other indexes `expected`.
    """

    values: Float[AnyArray, "*batch N"]
    expected: Float[AnyArray, "*batch S A"]
    _full: Float[AnyArray, "*batch S A S"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the expected reward."""
        return self.expected.shape

    def _made_for(self, edges: Edges) -> "TransitionReward":
        """This reward, noting whose transitions it is for. A copy by JAX forgets that."""
        vars(self)["_edges"] = edges
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.expected, dtype)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        axes = sum(
            np.ndim(x) if getattr(x, "dtype", None) == np.bool_ else x is not None for x in parts
        )
        if axes <= len(self.shape) - 2 and not any(x is Ellipsis for x in parts):
            return member(self, index)
        return self.expected[index]


def averaged(edges: Edges, values: Float[AnyArray, "*batch N"]) -> Float[AnyArray, "*batch S A"]:
    """The expectation, for each state and action, of a value for each transition."""
    flat = (*values.shape[:-1], edges.shape[0] * edges.shape[1])
    total: Any
    if isinstance(values, np.ndarray) and not is_traced(edges):
        total = np.zeros(flat, values.dtype)
        np.add.at(total.T, edges.pair, (values * edges.probability).T)
    else:
        total = jnp.zeros_like(values, shape=flat)
        total = total.at[..., edges.pair].add(values * jnp.asarray(edges.probability, total.dtype))
    return total.reshape(*values.shape[:-1], *edges.shape)
