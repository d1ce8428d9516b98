"""The Boltzmann likelihood of observed decisions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from irlnx.agent import Agent
from irlnx.data import Demonstrations, Preferences, trips
from irlnx.errors import InputError
from irlnx.kernels.actions import Table, each, highest, map_actions, mean, split_like
from irlnx.kernels.operators.storage import widen
from irlnx.kernels.status import Status
from irlnx.planning import between
from irlnx.planning.arguments import Reward, as_reward, check_world, dtype_of
from irlnx.planning.hidden import HiddenSteps, total_over_paths
from irlnx.planning.running import prepare, run
from irlnx.planning.solvers.base import QAtTime, Solver
from irlnx.pytree import each_channel, is_traced
from irlnx.worlds import MDP, SampledWorld


def log_likelihood(
    mdp: MDP | SampledWorld, reward: Any, agent: Agent, demos: Demonstrations | Preferences
) -> Array:
    """Return the sum of log pi(a | s) over the decisions, for each member of the batch.

        log pi(a | s) = beta * Q(s, a) - logsumexp(beta * Q(s, .))

    A decision between the points of a `Grid` gets one backup from where it was, with the reward
    interpolated. The log-probabilities of transitions are not included, though a fit in a world
    with unknowns adds them. A hidden action adds the log of sum_a pi(a | s) P(s' | s, a). For
    `Preferences` it is the sum of the log-probabilities of the answers, with the agent as rater.

    It works under `jit`, `vmap`, `grad`, `jvp` and `hessian`, in the reward and in the agent's
    parameters. A solve that fails raises `ConvergenceError`; under `jit` or `vmap` it gives NaN.

    Args:
        mdp: The world.
        reward: An array [..., S, A], or a `TransitionReward`. In a `SampledWorld` it is an array
            [..., S, A] at `mdp.observations`, or a function from observations [n, D] to [n, A] or
            [n]. The function may close over traced parameters.
        agent: The agent.
        demos: The decisions. To score against a whole policy, as if with infinite data, count its
            occupancy. In a `SampledWorld` they are `mdp.demos`, or some of its episodes.

    >>> import irlnx
    >>> gym = irlnx.envs.gym()
    >>> agent = irlnx.Agent(irlnx.discounts.Hyperbolic(k=1.0))
    >>> visits = irlnx.occupancy(gym.mdp, irlnx.policy(gym.mdp, gym.reward, agent))
    >>> everything = irlnx.Demonstrations.from_counts(visits, gym.mdp)
    >>> print(f"{log_likelihood(gym.mdp, gym.reward, agent, everything):.4f}")
    -0.7388
    """
    check_data(mdp, demos)
    mdp, reward = at_decisions(mdp, reward, demos)
    solver, reward = prepare(mdp, reward, agent, 0, demos=demos)
    if demos._has_goals:
        trips.check_no_final_payment(mdp, reward)
    if isinstance(demos, Demonstrations) and demos._has_hidden:
        steps = HiddenSteps.of(mdp, solver, demos, dtype_of(reward))
        return run(total_over_paths, mdp, solver, steps, reward, agent)
    counts = solver.placed_counts(demos, dtype_of(reward))
    return run(total_log_probability, mdp, solver, counts, reward, agent)


def world_of_decisions(mdp: Any, evidence: Any) -> Any:
    """Return `mdp`, with any states between its grid's points at which `evidence` has decisions."""
    visits = None if evidence is None else evidence._visits
    if visits is None or visits._states is visits._states.on_grid:
        return mdp
    return mdp._including(visits._states)


def at_decisions(mdp: Any, reward: Any, demos: Any) -> tuple[Any, Any]:
    """Return the world with any of the decisions' states that are between its grid's points.

    The reward is returned with it, and is interpolated linearly in those states.
    """
    if (wider := world_of_decisions(mdp, demos)) is mdp:
        return mdp, reward
    weights = between.interpolation(mdp, wider)
    return wider, each_channel(lambda x: between.interpolated(x, weights), as_reward(mdp, reward))


def check_data(mdp: Any, demos: Any) -> None:
    """Raise InputError unless `mdp` is a world, and `demos` demonstrations or preferences in it."""
    check_world(mdp)
    if not isinstance(demos, Demonstrations | Preferences):
        raise InputError(
            f"Expected Demonstrations, not {type(demos).__name__}. For a table use "
            "Demonstrations.from_table(table, mdp); for a policy, "
            "Demonstrations.from_counts(irlnx.occupancy(mdp, policy), mdp)."
        )
    if not mdp._is_tabular and is_traced(demos):
        raise InputError(
            "In a sampled world the observations are laid out before tracing. Close over the "
            "demonstrations rather than passing them as an argument to jit."
        )
    if not mdp._is_tabular and mdp.n_actions == 1 and demos._is_choices:
        raise InputError(
            "These episodes have no actions, so they show no choices. Use them as the segments of "
            "Preferences.from_table(pairs, world.demos), or name the column of their actions."
        )
    demos._check_world(mdp)


def total_log_probability(
    solver: Solver, counts: Float[Array, "*T A S"], reward: Reward, agent: Agent
) -> tuple[Float[Array, "*B"], Status]:
    """Return the log-likelihood sum(counts * log pi) for each member of the batch, and the status.

    `counts` says how often each action was chosen in each state, and pi is the agent's policy from
    `solver`. A member whose solve failed gets NaN.
    """

    def seen(like: Table, time: Array | None) -> Table:
        # Each action is sliced by itself: XLA does not vectorise slices of a dynamic slice.
        by_action = split_like(like, jnp.moveaxis(counts, -2, 0))
        return map_actions(lambda x: widen(x if time is None else x[time], like[0].ndim), by_action)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or a gradient would copy the counts.
    def weighted(log_policy: Table, time: Array | None) -> Array:
        return mean(seen(log_policy, time), log_policy)

    def observe(now: QAtTime) -> Array:
        total = weighted(now.choices.log_policy, now.time)
        if now.ruled_out is None:
            return total
        return jnp.where(_impossible(seen(now.ruled_out, now.time), now), -jnp.inf, total)

    if compiled := solver.compiled_log_likelihood(counts, reward, agent):
        terms, status = compiled
    else:
        terms, status = solver.solve(reward, agent, observe)
    return status.nan_if_failed(jnp.sum(terms, range(terms.ndim - status.cause.ndim))), status


def _impossible(seen: Table, now: QAtTime) -> Array:
    """Return a mask of the states in which an action was observed that the agent would never take.

    `seen` has each action's counts, and `now.ruled_out` marks the actions of probability zero.
    """
    return highest(each(lambda count, never: (count > 0) & never, seen, now.ruled_out))
