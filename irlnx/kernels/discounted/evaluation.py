"""The discounted value of a given policy. A sophisticated agent values its later selves' so."""

from collections.abc import Callable
from typing import Any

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
) -> Float[Array, " S"]:
    """The sum over t of rate^t * E[payoff(S_t)] under a stationary policy; NaN if none is found."""
    if not world.expectation.linear:
        return _fixed_value(world, policy, payoff, rate)

    def onward(values: Array) -> Array:
        return rate * mean(policy, world.expectation.expect(values))

    return solve_linear(onward, payoff, contracts=True)


def _fixed_value(*arguments: Any) -> Float[Array, " S"]:
    def operator(world: Dynamics, policy: Table, payoff: Array, rate: Array) -> Map:
        return lambda v: payoff + mean(policy, world.expectation.expect(rate * v))

    frozen = lax.stop_gradient(arguments)
    values, status = newton(operator(*frozen), frozen[2], False, jnp.abs(frozen[2]))
    return status.nan_if_failed(implicit(operator(*arguments), values, contracts=True))
