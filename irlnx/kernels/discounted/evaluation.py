"""Policy evaluation under any discount. A sophisticated agent uses it on its later selves."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from irlnx import sharding
from irlnx.kernels.actions import Table, mean, stack
from irlnx.kernels.dynamics import Dynamics, Values
from irlnx.kernels.fixed_points import Jacobian, Map, implicit, newton, solve_linear
from irlnx.kernels.scan import USUAL, scan


def evaluation_step(weight: Array | float, payoff: Array, policy: Table, expected: Table) -> Array:
    """Take one backward step of policy evaluation under a discount d, and return U_n.

        U_n(s) = d(n) * payoff(s) + sum_a pi(a|s) * E[U_{n+1}(S') | s, a]

    U_n(s) is the value of state s to the self n steps earlier, when later selves play `policy`.

    Args:
        weight: The discount weight d(n).
        payoff: The policy's expected immediate reward in each state.
        policy: The probabilities pi(a|s).
        expected: E[U_{n+1}(S') | s, a].
    """
    return weight * payoff + mean(policy, expected)


def policy_value(
    world: Dynamics,
    play: Callable[[Array], tuple[Table, Array]],
    weights: Float[Array, "T ..."],
    last: Values,
) -> Values:
    """Return the discounted value of a policy over T steps, from each starting state.

    The value is sum_t weights[t] * E[payoff at t] + E[last(S_T)].

    Args:
        world: The world.
        play: A function from the time t to the policy, and its expected immediate reward, at t.
        weights: The discount weight of each step.
        last: Each state's value after the T steps, already discounted.
    """

    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, None]:
        time, weight = now
        policy, payoff = play(time)
        expected = world.expectation.at_weight(weight).expect(later)
        return evaluation_step(weight, payoff, policy, expected), None

    steps = len(weights)
    return scan(step, last, (jnp.arange(steps), weights), steps, USUAL * world.n_actions)[0]


def geometric_value(
    world: Dynamics, policy: Table, payoff: Float[Array, " S"], rate: Float[Array, ""]
) -> tuple[Float[Array, " S"], Array]:
    """Solve for a stationary policy's value, sum_t rate^t * E[payoff(S_t)], in each state.

    Returns:
        Values [S] and a scalar level, whose sum is the value. The level is kept apart for
        precision, and is zero if episodes can end. The values are NaN if the solve fails.
    """
    if world.expectation.linear:
        known = jacobian(world, policy, rate) if can_factorise(world, policy) else None
        values = solve_linear(_onward(world, policy, rate), payoff, contracts=True, jacobian=known)
        return values, level_of(world, values, rate)

    def operator(world: Dynamics, policy: Table, payoff: Array, rate: Array) -> Map:
        return lambda v: payoff + _onward(world, policy, rate)(v)

    frozen = lax.stop_gradient((world, policy, payoff, rate))
    values, status = newton(operator(*frozen), frozen[2], False, jnp.abs(frozen[2]))
    values = implicit(operator(world, policy, payoff, rate), values, contracts=True)
    return status.nan_if_failed(values), level_of(world, values, rate)


def _onward(world: Dynamics, policy: Table, rate: Array) -> Map:
    """Return the map from values v to E[rate * v(S')] under `policy`, less their common `drift`."""
    return lambda v: mean(policy, world.expectation.expect(rate * v)) - drift(world, v, rate)


def can_factorise(world: Dynamics, arguments: Any) -> bool:
    """Tell whether a policy's linear system should be factorised sparsely, by the compiled kernels.

    `arguments` is a pytree of the solve's arrays, which must not be divided among devices.
    """
    return world.expectation.elimination is not None and not sharding.is_partitioned(arguments)


def jacobian(world: Dynamics, policy: Table, rate: Array) -> Jacobian:
    """Describe the map from values v to E[rate * v(S')] under `policy`, less their `drift`."""
    found = Jacobian(world.expectation.elimination, rate * stack(policy), world.closed * rate)
    return lax.stop_gradient(found)


def drift(world: Dynamics, values: Float[Array, " S"], rate: Array) -> Array:
    """Return the scalar that is subtracted from all values at each backup, to keep them small.

    It is rate * mean(values) in a world where a constant added to all values changes no choice, and
    zero in any other. This is relative value iteration; `level_of` gives back what was taken.
    """
    return world.closed * rate * values.mean()


def level_of(world: Dynamics, values: Float[Array, " S"], rate: Array) -> Array:
    """Return the constant that turns relative `values` into true discounted values when added.

    `values` were solved for with their `drift` subtracted at each backup. In a world with no
    terminal state the constant is rate * mean(values) / (1 - rate), and no choice depends on it.
    Solving without it keeps the differences between states, which float32 would round away. In any
    other world it is zero.
    """
    return drift(world, values, rate) / jnp.where(world.closed, 1 - rate, 1)
