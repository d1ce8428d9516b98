"""An adapter that lets any optax optimiser update a `Descent`, for one objective in JAX."""

from collections.abc import Callable
from typing import Any

import jax

from irlnx.estimation.optimise.lbfgs import Vector
from irlnx.estimation.optimise.search import Descent, Scalar, first_order_step


def memory(optimizer: Any, position: Vector, unit: Vector) -> Any:
    """Return an optax optimiser's initial (parameters, state), for the start `position / unit`.

    Random keys in the state are replaced by their raw data, so that NumPy can hold it.
    """
    return _without_keys(_initial(optimizer, position / unit))


def step(
    optimizer: Any, function: Callable[..., Any], old: Descent, loss: Scalar, gradient: Vector
) -> Descent:
    """Take one step of an optax optimiser, and return the new `Descent`.

    `loss` and `gradient` were evaluated at `old.trial`. That point is accepted, and the optimiser's
    update sets the next trial. `function` is the loss function, for optimisers that call it.
    """
    import optax

    params, state = jax.tree.map(_like, _initial(optimizer, old.position), old.memory)
    slope = gradient * old.unit
    change, state = optax.with_extra_args_support(optimizer).update(
        slope, state, params, value=loss, grad=slope, value_fn=lambda x: function(x * old.unit)
    )
    kept = _without_keys((optax.apply_updates(params, change), state))
    return first_order_step(old, loss, gradient, getattr(change, "fast", change) * old.unit, kept)


def _initial(optimizer: Any, params: Vector) -> tuple[Any, Any]:
    """Return the parameters in the form that an optax optimiser takes, and its initial state.

    `optax.lookahead` takes a fast and a slow copy of `params`. Any other takes `params` as it is.
    """
    import optax

    def looks_ahead(state: Any) -> bool:
        """Tell whether `state` is that of `optax.lookahead`."""
        return isinstance(state, optax.LookaheadState)

    both = optax.LookaheadParams.init_synced(params)
    parts = jax.tree.leaves(jax.eval_shape(optimizer.init, both), looks_ahead)
    given = both if any(map(looks_ahead, parts)) else params
    return given, optimizer.init(given)


def _is_key(x: Any) -> bool:
    """Tell whether `x` is a typed JAX random key."""
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _without_keys(tree: Any) -> Any:
    """Return `tree` with each JAX random key replaced by its raw integer data."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, tree)


def _like(example: Any, x: Any) -> Any:
    """Wrap the raw data `x` as a JAX random key if `example` is a key, and otherwise return `x`."""
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(example)) if _is_key(example) else x
