"""The discounted value of a given policy. A sophisticated agent values its later selves' so."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from irlnx.kernels.actions import Table, mean
from irlnx.kernels.dynamics import Dynamics, Values
from irlnx.kernels.fixed_points import Map, implicit, newton, solve_linear
from irlnx.kernels.scan import USUAL, scan


def evaluation_step(weight: Array | float, payoff: Array, policy: Table, expected: Table) -> Array:
    """U_n(s) = d(n) * payoff(s) + sum_a pi(a|s) * E[U_{n+1}(S') | s, a].

    U_n(s) is the value of s to the self n steps earlier, when later selves play `policy`.

    Args:
        weight: d(n).
        payoff: What the policy is expected to collect in this one step.
        policy: pi.
        expected: E[U_{n+1}(S') | s, a].
    """
    return weight * payoff + mean(policy, expected)


def policy_value(
    world: Dynamics,
    play: Callable[[Array], tuple[Table, Array]],
    weights: Float[Array, "T ..."],
    last: Values,
) -> Values:
    """The sum of weights[t] * E[payoff at t], and then E[last]. `play(t)` is (policy, payoff)."""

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
    """The sum over t of rate^t * E[payoff(S_t)] under a stationary policy; NaN if none is found.

    It is given as values plus a level common to all states. See `level_of`.
    """
    if world.expectation.linear:
        values = solve_linear(_onward(world, policy, rate), payoff, contracts=True)
        return values, level_of(world, values, rate)

    def operator(world: Dynamics, policy: Table, payoff: Array, rate: Array) -> Map:
        return lambda v: payoff + _onward(world, policy, rate)(v)

    frozen = lax.stop_gradient((world, policy, payoff, rate))
    values, status = newton(operator(*frozen), frozen[2], False, jnp.abs(frozen[2]))
    values = implicit(operator(world, policy, payoff, rate), values, contracts=True)
    return status.nan_if_failed(values), level_of(world, values, rate)


def _onward(world: Dynamics, policy: Table, rate: Array) -> Map:
    return lambda v: mean(policy, world.expectation.expect(rate * v)) - drift(world, v, rate)


def drift(world: Dynamics, values: Float[Array, " S"], rate: Array) -> Array:
    """What is taken from every value at each step, to keep them from growing together."""
    return world.closed * rate * values.mean()


def level_of(world: Dynamics, values: Float[Array, " S"], rate: Array) -> Array:
    """What must be added to `values` that were solved for with their `drift` taken away.

    In a world with no terminal state this level grows as 1 / (1 - rate), and no choice depends on
    it. Solving without it keeps the differences between states, which float32 would round away.
    """
    return drift(world, values, rate) / jnp.where(world.closed, 1 - rate, 1)
