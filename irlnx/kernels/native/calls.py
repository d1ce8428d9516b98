"""The compiled backward induction as a JAX primitive, with derivatives of every order.

C++ answers four queries, and takes a directional derivative of each by running on dual numbers.

    query        its derivative                        the transpose of that
    Q            Q along a tangent                     PULLBACK
    LIKELIHOOD   GRADIENT, dotted with the tangent     plain JAX
    PULLBACK     PULLBACK along a tangent              the JAX kernels
    GRADIENT     GRADIENT along a tangent              the JAX kernels

So gradients, Jacobians and forward-over-reverse Hessians never leave C++. Anything else is derived
from the JAX kernels, which are traced only then: reverse over reverse, a higher order, a derivative
in the transition probabilities, or a program for another platform.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad
from jaxtyping import Float

from irlnx.kernels.dynamics import Dynamics
from irlnx.kernels.native.primitives import (
    Levels,
    in_places,
    jvp_in_places,
    mapped,
    new_primitive,
    picked,
)
from irlnx.kernels.native.recursions import Planner, Q
from irlnx.pytree import AnyArray

_INPUTS = 3
"""The operands in which C++ differentiates: the reward, the parameters and the weights."""

_PARAMETERS, _WEIGHTS = 1, 2

_LISTED = 5
"""The world's leaves that C++ reads: its `Listing`, the allowed actions and the terminal states."""


class _Query(enum.IntEnum):
    """What a call computes. They are numbered as in `src/job.h`, which describes them."""

    Q = 0
    PULLBACK = 1
    LIKELIHOOD = 2
    GRADIENT = 3


_RESULTS = {
    _Query.Q: (0,),
    _Query.PULLBACK: (2, 3),
    _Query.LIKELIHOOD: (1,),
    _Query.GRADIENT: (1, 2, 3),
}
"""Which of Q, the log-likelihood, and the reward's and the parameters' gradients each one gives."""


@dataclasses.dataclass(frozen=True)
class _Induction:
    """One query for one agent, as a function of a flat list of operands with no batch axes.

    The operands are the three inputs, then the tangents of those in `moved`, then the world's
    leaves. If any input is moved, the results are the tangents of the query's results.

    Attributes:
        query: What is computed.
        settings: The planner's `settings`.
        planner: Rebuilds the `Planner` from its vector of parameters.
        world: The tree structure of the world's `Listing` and its `Dynamics`.
        x64: Whether the caller had enabled 64-bit types.
        moved: The places of the inputs that have a tangent.
        learns: Whether a gradient is wanted in the parameters too. If not, that result is empty.
    """

    query: _Query
    settings: tuple[int, ...]
    planner: Callable[[Array], Planner]
    world: Any
    x64: bool
    moved: tuple[int, ...] = ()
    learns: bool = False

    def __repr__(self) -> str:
        """Show only the query, so that a printed jaxpr stays short."""
        return f"tangent of {self.query.name}" if self.moved else self.query.name

    def _all_types(self, reward: Any, parameters: Any) -> list[jax.ShapeDtypeStruct]:
        """Return the types of all four results of C++. Those that are not wanted have size zero."""
        times = self.settings[1]
        shapes = [
            (times, *reward.shape),
            (),
            reward.shape,
            parameters.shape if self.learns else (0,),
        ]
        return [
            jax.ShapeDtypeStruct(shape if place in _RESULTS[self.query] else (0,), reward.dtype)
            for place, shape in enumerate(shapes)
        ]

    def result_types(self, *operands: Any) -> list[jax.ShapeDtypeStruct]:
        """Return the shapes and dtypes of the query's results."""
        types = self._all_types(*operands[:2])
        return [types[place] for place in _RESULTS[self.query]]

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """Split the operands into the inputs, their tangents and the world's leaves."""
        end = _INPUTS + len(self.moved)
        return operands[:_INPUTS], operands[_INPUTS:end], operands[end:]

    def compiled(self, *operands: Any) -> list[Array]:
        """Run the query in C++ on the `operands`, and return the arrays that it asks for.

        The C++ function always takes three tangents and gives four results. An array of size zero
        is passed for each tangent that is missing, and comes back for each result not asked for.
        """
        inputs, tangents, world = self.split(operands)
        reward, parameters, _ = inputs
        slopes = dict(zip(self.moved, tangents, strict=True))
        absent = np.zeros(0, reward.dtype)
        types = self._all_types(reward, parameters)
        results = jax.ffi.ffi_call("irlnx_induct", types, vmap_method="expand_dims")(
            *world[:_LISTED],
            *inputs,
            *(slopes.get(place, absent) for place in range(_INPUTS)),
            settings=np.array(self.settings, np.int32),
            query=np.int32(self.query),
            has_tangents=bool(self.moved),
        )
        return [results[place] for place in _RESULTS[self.query]]

    def reference(self, *operands: Any) -> list[Array]:
        """Return the results from the JAX kernels."""
        inputs, tangents, leaves = self.split(operands)
        if self.moved:
            plain = dataclasses.replace(self, moved=())
            return jvp_in_places(plain.reference, [*inputs, *leaves], self.moved, tangents)[1]
        reward, parameters, weights = inputs
        _, world = jax.tree.unflatten(self.world, leaves)

        def q(reward: Array, parameters: Array) -> Array:
            return self.planner(parameters).q(world, reward)

        def log_likelihood(reward: Array, parameters: Array) -> Array:
            return self.planner(parameters).log_likelihood(world, reward, weights)

        if self.query == _Query.Q:
            return [q(reward, parameters)]
        if self.query == _Query.LIKELIHOOD:
            return [log_likelihood(reward, parameters)]
        if self.query == _Query.PULLBACK:
            results = list(jax.vjp(q, reward, parameters)[1](weights))
        else:
            value, gradients = jax.value_and_grad(log_likelihood, (0, 1))(reward, parameters)
            results = [value, *gradients]
        return results if self.learns else [*results[:-1], results[-1][:0]]

    def gradient(self, query: _Query, moved: Sequence[int]) -> "_Induction":
        """Return the call of a `query` that gives the gradients in the inputs at `moved`."""
        return dataclasses.replace(self, query=query, moved=(), learns=_PARAMETERS in moved)

    def bind(self, *operands: Any) -> list[Array]:
        """Apply the JAX primitive to one member's `operands`, and return the query's results.

        Unlike a direct call of `compiled`, this can be differentiated, batched and exported.
        """
        return _induct.bind(*operands, call=self, levels=())


def q_values(world: Dynamics, reward: Float[Array, "A S"], planner: Planner) -> Q:
    """Return the planner's Q, which is -inf where an action is not allowed."""
    return _ask(_Query.Q, world, reward, planner, np.zeros(0, reward.dtype))


def log_likelihood(
    world: Dynamics,
    reward: Float[Array, "A S"],
    planner: Planner,
    counts: Float[AnyArray, "*T A S"],
) -> Float[Array, ""]:
    """Return the log-likelihood of the `counts` of each choice, or NaN if some Q is not finite."""
    by_time = jnp.asarray(counts, reward.dtype).reshape(len(planner.beta), *reward.shape)
    return _ask(_Query.LIKELIHOOD, world, reward, planner, by_time)


def _ask(query: _Query, world: Dynamics, reward: Array, planner: Planner, weights: Any) -> Array:
    """Flatten the planner and the world, and return the one result of the query."""
    parameters, unravel = ravel_pytree(planner)
    leaves, structure = jax.tree.flatten((world.expectation.listing, world))
    call = _Induction(query, planner.settings, unravel, structure, jax.enable_x64.value)
    return call.bind(reward, parameters.astype(reward.dtype), weights, *leaves)[0]


def _jvp(operands: Any, tangents: Any, call: _Induction, levels: Levels) -> Any:
    """Return the results and their tangents. This is the primitive's forward-mode rule."""
    moved = tuple(place for place, x in enumerate(tangents) if not isinstance(x, ad.Zero))
    slopes = [tangents[place] for place in moved]
    in_cpp = _WEIGHTS if call.query == _Query.LIKELIHOOD else _INPUTS
    if call.moved or max(moved) >= in_cpp:
        return jvp_in_places(mapped(call.reference, levels), operands, moved, slopes)

    def with_slope(*arguments: Any) -> tuple[list[Array], list[Array]]:
        """Return the log-likelihood of one member, and its tangent."""
        ordinary, directions = arguments[: len(operands)], arguments[len(operands) :]
        value, *gradients = call.gradient(_Query.GRADIENT, moved).bind(*ordinary)
        terms = [jnp.sum(gradients[at] * x) for at, x in zip(moved, directions, strict=True)]
        return [value], [functools.reduce(jnp.add, terms)]

    places = range(len(operands))
    if call.query == _Query.LIKELIHOOD:
        return mapped(with_slope, picked(levels, [*places, *moved]))(*operands, *slopes)
    results = _induct.bind(*operands, call=call, levels=levels)
    return results, _induct.bind(
        *operands[:_INPUTS],
        *slopes,
        *operands[_INPUTS:],
        call=dataclasses.replace(call, moved=moved),
        levels=picked(levels, [*places[:_INPUTS], *moved, *places[_INPUTS:]]),
    )


def _transpose(cotangents: Any, *operands: Any, call: _Induction, levels: Levels) -> list[Any]:
    """Return the cotangents of a call's tangents. This is the primitive's transpose rule."""
    cotangents = [ad.instantiate_zeros(x) for x in cotangents]
    linear = [place for place, x in enumerate(operands) if ad.is_undefined_primal(x)]
    if call.query != _Query.Q:
        zeros = [jnp.zeros(operands[place].aval.shape, cotangents[0].dtype) for place in linear]
        pull = jax.vjp(in_places(mapped(call.reference, levels), operands, linear), *zeros)[1]
        found = dict(zip(linear, pull(cotangents), strict=True))
        return [found.get(place) for place in range(len(operands))]

    (reward, parameters, _), _, world = call.split(operands)
    with_cotangent = []  # The cotangent of Q takes the weights' place, and has every batch axis.
    for level in levels:
        of_inputs, _, of_world = call.split(level)
        with_cotangent.append((*of_inputs[:_WEIGHTS], True, *of_world))
    gradients = _induct.bind(
        reward,
        parameters,
        *cotangents,
        *world,
        call=call.gradient(_Query.PULLBACK, call.moved),
        levels=tuple(with_cotangent),
    )
    found = {}
    for place in linear:
        shared = [axis for axis, level in enumerate(levels) if not level[place]]
        found[place] = jnp.sum(gradients[call.moved[place - _INPUTS]], shared)
    return [found.get(place) for place in range(len(operands))]


_induct = new_primitive("irlnx_induct")
ad.primitive_jvps[_induct] = _jvp
ad.primitive_transposes[_induct] = _transpose
