"""The Boltzmann likelihood of observed decisions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.errors import InputError
from irlnx.kernels import backups
from irlnx.kernels.actions import mean, split
from irlnx.kernels.fixed_points import Status
from irlnx.model import MDP, Agent, Demonstrations
from irlnx.planning.budget import in_pieces
from irlnx.planning.folding import folded
from irlnx.planning.lanes import dtype_of, expected
from irlnx.planning.planner import Moment, Planner
from irlnx.planning.scorer import Scorer, planner_for
from irlnx.planning.solution import flagged, insist, prepare
from irlnx.planning.staging import Stage


def log_likelihood(mdp: MDP, reward: Any, agent: Agent, demos: Demonstrations) -> Array:
    """The sum of log pi(a | s) over the decisions, for each member of the batch.

    It works under `jit`, `vmap`, `grad`, `jvp` and `hessian`, in the reward and in the agent's
    parameters. A solve that fails raises `ConvergenceError`; under `jit` or `vmap` it gives NaN.

    To score against a whole policy, as if with infinite data, count its occupancy:

    >>> import irlnx
    >>> gym = irlnx.envs.gym()
    >>> agent = irlnx.Agent(irlnx.discounts.Hyperbolic(k=1.0))
    >>> visits = irlnx.occupancy(gym.mdp, irlnx.policy(gym.mdp, gym.reward, agent))
    >>> everything = irlnx.Demonstrations.from_counts(visits, gym.mdp)
    >>> print(f"{log_likelihood(gym.mdp, gym.reward, agent, everything):.4f}")
    -0.7388
    """
    check_data(mdp, demos)
    stage, reward = prepare(mdp, reward, agent, 0, demos=demos)
    counts = counts_for(stage, demos, dtype_of(expected(reward)))
    total, status = folded(_log_likelihood, (stage, counts), reward, agent)
    insist(mdp, reward, status, stage.route)
    return total


def check_data(mdp: MDP, demos: Demonstrations) -> None:
    """Refuse data that are not demonstrations in this world."""
    if not isinstance(demos, Demonstrations):
        raise InputError(
            f"Expected Demonstrations, not {type(demos).__name__}. For a table use "
            "Demonstrations.from_table(table, mdp); for a policy, "
            "Demonstrations.from_counts(irlnx.occupancy(mdp, policy), mdp)."
        )
    demos._check_world(mdp)


def counts_for(stage: Stage, demos: Demonstrations, dtype: Any) -> Any:
    """The data as counts that line up with the stage's Q, [(T,) A, S]."""
    if stage.paths is not None:
        return stage.paths.counts.astype(dtype)
    return demos._table(stage.timing.rows, dtype)


def cells_for(stage: Stage, demos: Demonstrations, shape: tuple[int, ...]) -> np.ndarray:
    """Where each decision is counted, in those counts laid flat. `shape` is theirs."""
    seen = demos._episodes()[0]
    column = seen.state if stage.paths is None else np.asarray(stage.paths.column)[seen.episode]
    return np.ravel_multi_index((seen.time, seen.action, column)[-len(shape) :], shape)


def score(planner: Planner | Scorer, counts: Array) -> tuple[Array, Status]:
    """Each lane's log-likelihood of `counts`, [(T,) A, S], and NaN where the solve failed."""

    def view(now: Moment) -> Array:
        seen = counts if now.time is None else counts[now.time]
        return mean(split(seen[..., None]), backups.log_softmax(now.q, planner.beta))

    terms, status = planner.plan(view)
    return flagged(jnp.sum(terms, range(terms.ndim - 1)), status.converged), status


@jax.jit
def _log_likelihood(fixed: tuple[Stage, Array], reward: Any, agent: Agent) -> tuple[Array, Status]:
    stage, counts = fixed

    def solve(reward: Any, agent: Agent) -> tuple[Array, Status]:
        planner = planner_for(stage, reward, agent)
        total, status = score(planner, counts)
        return total.reshape(planner.batch), planner.report(status)

    return in_pieces(solve, reward, agent, stage.most)
