"""What estimated transitions add to the errors of a fit that takes them as given.

It is the correction for two-step estimates of Murphy and Topel (1985): the delta method, through
the likelihood's mixed derivative in the parameters and in the transitions. The noise in where a
decision leads is uncorrelated with the noise in the decision, so the two variances add.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from irlnx import compiling
from irlnx.errors import InputError
from irlnx.fitting.choices import ChoiceLikelihood, ChoiceModel
from irlnx.likelihood import total_log_probability
from irlnx.model import MDP, SampledWorld, TransitionReward
from irlnx.planning.solvers.base import Solver
from irlnx.pytree import cast, each_channel

Select = Callable[[MDP], Solver]
"""A condition's solver, for its world with other probabilities."""


def check_estimated(mdp: MDP | SampledWorld) -> None:
    """Refuse a world that does not know what it was estimated from."""
    if isinstance(mdp, MDP) and mdp._structure.observed is None:
        raise InputError(
            "dynamics='estimated' needs a world from estimate_world, or a SampledWorld. This one's "
            "probabilities were given, so drop it."
        )


def added_covariance(
    worlds: Sequence[tuple[Any, Select]],
    objective: ChoiceLikelihood,
    params: np.ndarray,
    influence: Float[np.ndarray, "K P"],
) -> Float[np.ndarray, "K K"]:
    """The covariance that these worlds' errors give to `influence` @ the likelihood's gradient."""
    slopes: dict[int, Any] = {}
    for (world, select), part in zip(worlds, objective._with_their_counts(), strict=True):
        arguments: Any = cast((*part, params, influence), objective.counts.dtype)
        if isinstance(world, SampledWorld):
            found = compiling.run(_in_regression, *arguments, work=objective.work)
        elif (
            isinstance(world, MDP)
            and world._structure.observed is not None
            and not part[0].solver.separable
        ):
            found = _in_probabilities(world, select, *arguments)
        else:
            continue
        # Conditions in one world share its errors.
        slopes[id(world)] = world, slopes.get(id(world), (0, 0))[1] + np.asarray(found, np.float64)
    zero = np.zeros((len(influence),) * 2)
    return sum((world._variance(found) for world, found in slopes.values()), zero)


def _mixed(
    function: Callable[..., Array], params: Array, estimates: Any, directions: Array
) -> Array:
    """How the gradient in the estimates changes as the parameters move along each direction."""

    def slope(params: Array) -> Array:
        return jax.grad(function, 1)(params, estimates)

    return lax.map(lambda x: jax.jvp(slope, (params,), (x,))[1], directions)


def _in_regression(model: Any, counts: Array, params: Array, directions: Array) -> Array:
    def total(params: Array, coefficients: Array) -> Array:
        solver = model.solver.with_estimates(coefficients)
        return model._with(solver=solver).log_likelihood(counts, params)

    return _mixed(total, params, model.solver.anchors.world.expectation.coefficients, directions)


def _in_probabilities(
    mdp: MDP, select: Select, model: ChoiceModel, counts: Array, params: Array, directions: Array
) -> Array:
    def total(params: Array, probabilities: Array) -> Array:
        world, (reward, agent) = (
            mdp.with_probabilities(probabilities),
            model.reward_and_agent(params),
        )
        solver = model.solver._with(world=select(world).world)

        def paid(channel: Any) -> Any:  # A small world was padded, and this one is not.
            if isinstance(channel, TransitionReward):
                return world.transition_reward(channel.values)
            return channel[: mdp.n_states]

        own = (
            counts
            if model.shape[-1] == select(mdp).allowed.shape[-1]
            else counts[..., : mdp.n_states]
        )
        return total_log_probability(solver, own, each_channel(paid, reward), agent)[0]

    given = mdp._probability.astype(params.dtype)
    return jax.jit(lambda *x: _mixed(total, *x))(params, given, directions)
