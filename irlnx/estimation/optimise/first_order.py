"""Any optax optimiser as a step of `search.py`, for one member in JAX."""

from collections.abc import Callable
from typing import Any

import jax

from irlnx.estimation.optimise.lbfgs import Vector
from irlnx.estimation.optimise.search import Descent, Scalar, first_order_step


def memory(optimizer: Any, position: Vector, unit: Vector) -> Any:
    """The optimiser's first parameters and state, in arrays that NumPy can hold."""
    return _without_keys(_initial(optimizer, position / unit))


def step(
    optimizer: Any, function: Callable[..., Any], old: Descent, loss: Scalar, gradient: Vector
) -> Descent:
    """The state after the loss `function` was evaluated at `old.trial`."""
    import optax

    params, state = jax.tree.map(_like, _initial(optimizer, old.position), old.memory)
    slope = gradient * old.unit
    change, state = optax.with_extra_args_support(optimizer).update(
        slope, state, params, value=loss, grad=slope, value_fn=lambda x: function(x * old.unit)
    )
    kept = _without_keys((optax.apply_updates(params, change), state))
    return first_order_step(old, loss, gradient, getattr(change, "fast", change) * old.unit, kept)


def _initial(optimizer: Any, params: Vector) -> tuple[Any, Any]:
    """`optax.lookahead` takes a fast and a slow copy of the parameters, and others the one."""
    import optax

    def looks_ahead(state: Any) -> bool:
        return isinstance(state, optax.LookaheadState)

    both = optax.LookaheadParams.init_synced(params)
    parts = jax.tree.leaves(jax.eval_shape(optimizer.init, both), looks_ahead)
    given = both if any(map(looks_ahead, parts)) else params
    return given, optimizer.init(given)


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _without_keys(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, tree)


def _like(example: Any, x: Any) -> Any:
    """`x`, as a random key again if it was one."""
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(example)) if _is_key(example) else x
