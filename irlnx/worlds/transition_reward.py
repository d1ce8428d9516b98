"""A reward that depends on where a step lands."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Float

from irlnx.errors import InputError
from irlnx.kernels.operators.edges import Edges
from irlnx.pytree import AnyArray, Node, array_module, is_traced, member

_ELEMENTWISE = (np.where, np.clip, np.round, np.nan_to_num)
"""NumPy's functions that act on each entry alone, although they are no ufuncs."""

_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)


def _operator(name: str, reflected: bool = False) -> Callable[..., "TransitionReward"]:
    """Make an operator method, such as `__add__`, for `TransitionReward`.

    The method applies NumPy's or JAX's function called `name` to each transition's value. With
    `reflected` it swaps its operands, as `__radd__` does.
    """

    def method(*operands: Any) -> "TransitionReward":
        if getattr(operands[-1], "__array_ufunc__", True) is None:
            return NotImplemented  # As in NumPy, the other operand asks to take over.
        return _on_each_transition(name, operands[::-1] if reflected else operands)

    return method


class TransitionReward(Node):
    """A reward r(s, a, s') that depends on the next state. It goes wherever a reward array does.

    `values` is [..., N], one for each row of `MDP.transitions`; `expected` is [..., S, A].

    Arithmetic with numbers, arrays [..., S, A] and other such rewards acts on each transition, and
    so do NumPy's elementwise functions, and comparisons such as `<`, which give 1 or 0. An index
    into its batch axes gives another `TransitionReward`. Any other index, and `numpy.asarray`, give
    the expectation.

    >>> import irlnx
    >>> coin = irlnx.MDP.from_dense([[[0.5, 0.5]], [[0, 0]]], terminal=[1])
    >>> fee = np.array([[1.0], [0.0]])
    >>> (coin.transition_reward([10.0, -10.0]) - fee).values.tolist()
    [9.0, -11.0]
    """

    values: Float[AnyArray, "*batch N"]
    expected: Float[AnyArray, "*batch S A"]
    _full: Float[AnyArray, "*batch S A S"] | None = None

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __neg__, __abs__ = _operator("negative"), _operator("absolute")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    __pandas_priority__ = 5000  # A DataFrame's operators then defer to those above.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the expected reward."""
        return self.expected.shape

    def _made_for(self, edges: Edges | None) -> "TransitionReward":
        """Record in place which world's transitions, `edges`, this reward is for, and return it.

        Arithmetic needs them to average over next states. They are not a field of the pytree, so a
        copy that JAX makes does not have them.
        """
        vars(self)["_edges"] = edges
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Return the reward's expectation over next states, as a NumPy array [..., S, A]."""
        return np.array(self.expected, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """Apply a NumPy ufunc to each transition's value, and return a `TransitionReward`.

        That holds for elementwise ufuncs that give floats, and for `<` and the like. Any other, and
        any reduction, acts on the expected reward [..., S, A] and gives a plain array.
        """
        gives_floats = any(x.endswith("->d") for x in ufunc.types) and ufunc.signature is None
        if method != "__call__" or not (gives_floats or ufunc in _ORDERINGS):
            return getattr(ufunc, method)(*_expectations(operands), **options)
        if options:
            raise InputError(
                "An array cannot hold a reward for each transition. Write `total = table + reward` "
                "in place of `table += reward`, or use reward.expected."
            )
        return _on_each_transition(ufunc, operands)

    def __array_function__(self, function: Any, _: Any, operands: Any, options: Any) -> Any:
        """Apply a NumPy function to each transition's value if it can be, or else to `expected`.

        `where`, `clip`, `round`, `nan_to_num`, and stacking or joining along a first batch axis
        give a `TransitionReward`. `all` and `any` with no axis test each transition's value.
        """
        if function in _ELEMENTWISE:
            return _on_each_transition(function, operands, **options)
        if function in (np.all, np.any) and len(operands) == 1 and not options:
            return function(self.values)
        if function in (np.stack, np.concatenate):
            axis = options.get("axis", operands[1] if operands[1:] else 0)
            if function is np.stack and axis == 0:
                return stacked(operands[0])
            if axis == 0 and len(self.shape) > 2:
                return stacked([x[i] for x in operands[0] for i in range(x.shape[0])])
        return function(*_expectations(operands), **_expectations(options))

    def __getitem__(self, index: Any) -> Any:
        """Return a `TransitionReward` if `index` picks on batch axes; else index `expected`."""
        parts = index if isinstance(index, tuple) else (index,)
        axes = sum(
            np.ndim(x) if getattr(x, "dtype", None) == np.bool_ else x is not None for x in parts
        )
        if axes <= len(self.shape) - 2 and not any(x is Ellipsis for x in parts):
            return member(self, index)._made_for(vars(self).get("_edges"))
        return self.expected[index]


def averaged(edges: Edges, values: Float[AnyArray, "*batch N"]) -> Float[AnyArray, "*batch S A"]:
    """Average a value for each transition over next states, and return an array [..., S, A].

    `edges` has the state, action and probability of each of the N transitions.
    """
    flat = (*values.shape[:-1], edges.shape[0] * edges.shape[1])
    total: Any
    if isinstance(values, np.ndarray) and not is_traced(edges):
        total = np.zeros(flat, values.dtype)
        np.add.at(total.T, edges.pair, (values * edges.probability).T)
    else:
        total = jnp.zeros_like(values, shape=flat)
        total = total.at[..., edges.pair].add(values * jnp.asarray(edges.probability, total.dtype))
    return total.reshape(*values.shape[:-1], *edges.shape)


def restored(reward: Any) -> Any:
    """Convert an `ExpectedFeatures` reward [S, A] back to the `TransitionReward` that it averages.

    Any other argument is returned unchanged, as is one that has lost its transitions' own values.
    """
    found = reward._as_transition_reward() if hasattr(reward, "_as_transition_reward") else None
    return reward if found is None else found


def stacked(rewards: Any) -> TransitionReward:
    """Stack `rewards` along a new first batch axis, as one `TransitionReward`.

    At least one must be a `TransitionReward`. The others may be numbers or arrays [..., S, A].
    """

    def stack(*parts: Any) -> Any:
        xp = array_module(*parts)
        return xp.stack(xp.broadcast_arrays(*parts))

    return _on_each_transition(stack, rewards)


def _on_each_transition(function: Any, operands: Any, **options: Any) -> TransitionReward:
    """Apply an elementwise `function` to rewards, transition by transition, giving another reward.

    `function` is a callable, or the name of one in NumPy and JAX. At least one of the `operands` is
    a `TransitionReward`, and the others are numbers or arrays [..., S, A], which count the same for
    every next state. Booleans in the result become 1 and 0.
    """
    operands = list(map(restored, operands))
    rewards = [x for x in operands if isinstance(x, TransitionReward)]
    edges = _shared_edges(rewards)
    operands = [x if isinstance(x, TransitionReward) else _checked(x, edges) for x in operands]
    if isinstance(function, str):
        function = getattr(array_module(*jax.tree.leaves(operands)), function)

    def by_transition(x: Any) -> Any:
        """Return the operand's value at each transition, [..., N]. A scalar stays a scalar."""
        if isinstance(x, TransitionReward):
            return x.values
        if not np.ndim(x):
            return x
        table = array_module(x).broadcast_to(x, (*x.shape[:-2], *edges.shape))
        flat = array_module(x, edges.pair).asarray(table).reshape(*x.shape[:-2], -1)
        return flat[..., edges.pair]

    def in_full(x: Any) -> Any:
        """Return the operand in a form that broadcasts to [..., S, A, S']."""
        if isinstance(x, TransitionReward):
            return x._full
        return x[..., None] if np.ndim(x) else x

    values = function(*map(by_transition, operands), **options)
    full = None
    if values.dtype == bool:
        values = values.astype(rewards[0].values.dtype)
    if all(x._full is not None for x in rewards):
        with np.errstate(all="ignore"):  # It has entries for transitions that cannot happen.
            full = function(*map(in_full, operands), **options).astype(values.dtype)
    return TransitionReward(values, averaged(edges, values), full)._made_for(edges)


def _shared_edges(rewards: list[TransitionReward]) -> Edges:
    """Return the list of a world's transitions on which all of the `rewards` are defined.

    Raise InputError if they are for different transitions, or if none of them remembers its world.
    """
    known = [edges for x in rewards if (edges := vars(x).get("_edges")) is not None]
    if not known:
        raise InputError(
            "This reward was loaded or passed through JAX, and no longer knows its world. Compute "
            "with mdp.transition_reward(reward.values) in its place."
        )
    first = known[0]
    alike = all(x.values.shape[-1] == len(first.pair) for x in rewards)
    for other in known[1:]:
        if other is not first and not is_traced((first.pair, other.pair)):
            alike &= np.array_equal(first.pair, other.pair)
            alike &= np.array_equal(first.target, other.target)
    if not alike:
        raise InputError(
            "These rewards are for different transitions. Make both with one world's "
            "transition_reward."
        )
    return first


def _checked(operand: Any, edges: Edges) -> Any:
    """Check a value that is to be combined with a `TransitionReward`, and return it.

    It must be a number, or an array that broadcasts to [..., S, A] in the world of `edges`. A list
    becomes an array. A pandas object is refused, since its labels cannot be matched here.
    """
    if isinstance(operand, pd.Series | pd.DataFrame):
        raise InputError(
            "A reward by transition cannot be matched to a table's labels. Put the table in the "
            "order of mdp.states and mdp.actions, and use its .to_numpy()."
        )
    if isinstance(operand, list | tuple):
        operand = np.asarray(operand)
    sizes = zip(np.shape(operand)[::-1], edges.shape[::-1], strict=False)
    if any(size not in (1, wanted) for size, wanted in sizes):
        raise InputError(
            f"A reward by transition combines with an array [..., S, A] = [..., {edges.shape[0]}, "
            f"{edges.shape[1]}], not {np.shape(operand)}. Convert that with mdp.state_reward or "
            "mdp.transition_reward."
        )
    return operand


def _expectations(tree: Any) -> Any:
    """Return a NumPy function's arguments with each `TransitionReward` replaced by its `expected`.

    Functions that cannot act on each transition, such as `np.max`, get that array [..., S, A].
    """
    return jax.tree.map(
        lambda x: x.expected if isinstance(x, TransitionReward) else x,
        tree,
        is_leaf=lambda x: isinstance(x, TransitionReward),
    )
