"""Projecting changes of a reward onto those that behaviour cannot reveal, with no matrix formed."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.sparse import linalg

from irlnx.agent import Agent
from irlnx.ambiguity.observed import Observation, gaps_of
from irlnx.ambiguity.shaping import shape, shape_classically
from irlnx.errors import ConvergenceError
from irlnx.planning import q_values
from irlnx.worlds import MDP

_TOLERANCE = 1e-7
"""The relative tolerance of LSQR."""

_MOST_STEPS = 5000
"""The most iterations of LSQR."""


def along_shaping(seen: Observation, reward: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Project changes of reward `moves` [n, S, A] onto those that potential shaping can make.

    The shaping is what `shape` does to `reward` for the agent and world in `seen`, linearised at a
    potential of zero. The projection is orthogonal, and is found by LSQR.
    """
    seen.q(reward)  # Outside jit, so that a solve that fails raises.
    return _fitted(_jacobian(_shaped, seen, reward, np.zeros(len(reward))), moves)


def along_classical_shaping(seen: Observation, reward: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Project changes of reward `moves` [n, S, A] orthogonally onto classical potential shaping.

    That is the span of gamma * E[potential(S')] - potential(s), in the world of `seen`, whose agent
    must discount exponentially by gamma. Each iteration of LSQR costs one backup and no solve.
    """
    return _fitted(_jacobian(_classical, seen, reward, np.zeros(len(reward))), moves)


def along_null_space(seen: Observation, reward: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Project changes of reward `moves` [n, S, A] onto those that leave the agent's policy alone.

    `seen` holds the agent and its world. The policy is unchanged to first order at `reward`: each
    move loses its part in the row space of the Jacobian of the differences in Q between actions.
    """
    seen.q(reward)
    return moves - _fitted(_jacobian(_behaviour, seen, seen.seen, reward).T, moves)


def _shaped(mdp: MDP, agent: Agent, steps: int | None, reward: Array, potential: Array) -> Array:
    """Return `reward` shaped by `potential` for this agent. `steps` is ignored."""
    return shape(mdp, reward, agent, potential)


def _classical(mdp: MDP, agent: Any, steps: int | None, reward: Array, potential: Array) -> Array:
    """Return `reward` shaped classically by `potential`, at the agent's gamma.

    `steps` is ignored.
    """
    return shape_classically(mdp._planned_in, reward, agent.discount.gamma, potential)


def _behaviour(mdp: MDP, agent: Agent, steps: int | None, seen: Array, reward: Array) -> Array:
    """Return the agent's Q under `reward`, less each state's mean over its actions.

    These differences determine the policy. `seen` marks the available actions in reachable states,
    and the result is zero elsewhere.
    """
    return gaps_of(q_values(mdp, reward, agent, steps=steps), seen)


def _jacobian(function: Callable[..., Array], seen: Observation, fixed: Any, at: Any) -> Any:
    """Return the Jacobian of `function(mdp, agent, steps, fixed, x)` in x, at x = `at`.

    The observation `seen` supplies the first three arguments. The result is a SciPy
    `LinearOperator` on flat arrays.
    """
    value, linear = seen.compiled(_linearised, function=function)(fixed, at)
    return linalg.LinearOperator(
        (value.size, at.size),
        lambda x: np.array(_forward(linear, x.reshape(at.shape))).ravel(),
        lambda y: np.array(_backward(linear, at, y.reshape(value.shape))).ravel(),
        dtype=np.float64,
    )


def _linearised(mdp: MDP, agent: Agent, fixed: Any, at: Array, *, steps: Any, function: Any) -> Any:
    """Return `function(mdp, agent, steps, fixed, at)`, and its linearisation in `at`."""
    return jax.linearize(lambda x: function(mdp, agent, steps, fixed, x), at)


@jax.jit
def _forward(linear: Any, x: Array) -> Array:
    """Return `linear(x)`, compiled: the product of a Jacobian with `x`."""
    return linear(x)


@jax.jit
def _backward(linear: Any, like: Array, y: Array) -> Array:
    """Apply the transpose of the map `linear` to `y`. `like` has the shape of the map's input."""
    return jax.linear_transpose(linear, like)(y)[0]


def _fitted(operator: Any, targets: np.ndarray) -> np.ndarray:
    """Project each of `targets` onto the range of a linear `operator`, by LSQR.

    ConvergenceError is raised if LSQR does not converge.
    """
    found = []
    for target in targets:
        weights, stop, *_ = linalg.lsqr(
            operator, target.ravel(), 0, _TOLERANCE, _TOLERANCE, iter_lim=_MOST_STEPS
        )
        if stop not in (0, 1, 2) or not np.isfinite(weights).all():
            raise ConvergenceError(
                "The projection did not converge, since behaviour reveals some directions very "
                "faintly. Use shaping_distance, or null_space with features=."
            )
        found.append(operator @ weights)
    return np.reshape(found, targets.shape)
