"""The probability of what was seen of each decision, when some actions are hidden."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer

from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.data.hidden import HIDDEN
from irlnx.kernels.actions import stack
from irlnx.kernels.operators.storage import widen
from irlnx.kernels.status import Status
from irlnx.planning.arguments import Reward
from irlnx.planning.solvers.base import Solver
from irlnx.pytree import AnyArray, array_module, cast
from irlnx.worlds import MDP


def chance_of_outcome(mdp: MDP, demos: Demonstrations) -> Float[AnyArray, "decisions A"]:
    """Return the chance of what was seen of each decision, were each action the one taken.

    For a hidden action it is P(s' | s, a). For any other it is 1 for that action, and else 0. The
    world's probabilities may be traced.
    """
    seen = demos._episodes()[0]
    actions = np.arange(mdp.n_actions)
    pairs = seen.state.astype(np.int64)[:, None] * mdp.n_actions + actions
    following = np.where(seen.action == HIDDEN, seen.next_states(), -1).repeat(mdp.n_actions)
    at = mdp._transitions_between(pairs.ravel(), following).reshape(pairs.shape)
    xp = array_module(mdp._probability)
    return xp.where(at >= 0, mdp._probability[at], seen.action[:, None] == actions)


class HiddenSteps(NamedTuple):
    """Some decisions, with what a likelihood needs to sum over their hidden actions.

    Attributes:
        situation: Each decision's column among the solver's, after its time if Q has a time axis.
        chances: As `chance_of_outcome` gives them.
        weights: Each decision's sampling weight.
    """

    situation: tuple[Integer[AnyArray, " n"], ...]
    chances: Float[AnyArray, "n A"]
    weights: Float[AnyArray, " n"]

    @classmethod
    def of(cls, mdp: MDP, solver: Solver, demos: Demonstrations, dtype: Any) -> Self:
        """Lay out the decisions in `demos` for this solver."""
        *time, _, column = solver.indices(demos)
        return cls((*time, column), *cast((chance_of_outcome(mdp, demos), demos._weights()), dtype))


def total_over_paths(
    solver: Solver, steps: HiddenSteps, reward: Reward, agent: Agent
) -> tuple[Float[Array, "*B"], Status]:
    """Return the log-likelihood of `steps` for each member of the batch, and the status.

    It is a query for `running.run`.
    """
    table, status = solver.solve(reward, agent, lambda now: stack(now.choices.log_policy, 1))
    log_policy = table[steps.situation]
    is_possible = steps.chances > 0
    log_chances = jnp.where(
        is_possible, jnp.log(jnp.where(is_possible, steps.chances, 1)), -jnp.inf
    )
    found = jax.nn.logsumexp(log_policy + widen(log_chances, log_policy.ndim), 1)
    return status.nan_if_failed(jnp.sum(widen(steps.weights, found.ndim) * found, 0)), status
