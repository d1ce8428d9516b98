"""Splitting the difference between a fitted and a true reward into harmless parts and error."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import splu

from irlnx.agent import Agent
from irlnx.ambiguity.identified import Identified
from irlnx.ambiguity.precision import in_float64
from irlnx.discounts import Discount
from irlnx.errors import check_chance
from irlnx.worlds import MDP


@dataclasses.dataclass(frozen=True, repr=False)
class Split:
    """A decomposition fitted - true = classical + further + error, with each part [..., S, A].

    Attributes:
        classical: The part of the harmless difference that is classical potential shaping.
        further: The rest of the harmless difference, which only the agent's own model makes
            harmless.
        error: What is left, which changes behaviour.
        sizes: The root mean square of each part over available actions, by name.
        local: Whether the harmless difference is harmless only to first order.
    """

    classical: np.ndarray
    further: np.ndarray
    error: np.ndarray
    sizes: dict[str, Any]
    local: bool

    def __repr__(self) -> str:
        """Show a table of the root mean square of each part, with a row for each fitted reward."""
        table = pd.DataFrame({name: np.ravel(size) for name, size in self.sizes.items()})
        title = "Root mean square of each part"
        if self.local:
            title += " (to first order)"
        return f"{title}\n{table.to_string(index=len(table) > 1, max_rows=20)}"


def split(
    mdp: MDP,
    fitted: Any,
    truth: Any,
    agent: Agent,
    *,
    gamma: float | None = None,
    steps: int | None = None,
) -> Split:
    """Split fitted - truth into classical shaping, further shaping and real error, in float64.

    First `truth` is moved towards `fitted` without changing the agent's behaviour: by `shape` where
    that applies, and else along `null_space`. What remains is the error. The move is then split by
    least squares into classical shaping and the rest.

    Args:
        mdp: The world.
        fitted: A reward, or a batch of them.
        truth: The true reward.
        agent: The agent.
        gamma: The discount of the classical shaping; by default d(1).
        steps: As for `irlnx.q_values`.

    >>> twin = irlnx.ambiguity.shape(task.mdp, task.reward, agent, np.arange(task.mdp.n_states))
    >>> parts = split(task.mdp, twin, task.reward, agent)
    >>> print(f"{parts.sizes['error']:.2f}")
    0.00
    """
    with in_float64():
        rewards = Identified(mdp, truth, agent, steps)
        if gamma is None:
            gamma = float(agent.discount(1)) if isinstance(agent.discount, Discount) else 1.0
        fitted = rewards.checked(fitted)
        twin = rewards.near(fitted) if rewards.shapeable else rewards.tangent(fitted)
        local = rewards.local
    classical = _classical_part(mdp, twin - rewards.reward, check_chance("gamma", gamma))
    parts = {
        "classical": classical,
        "further": twin - rewards.reward - classical,
        "error": fitted - twin,
    }
    sizes = {k: np.sqrt(np.mean(x[..., mdp.available] ** 2, -1)) for k, x in parts.items()}
    return Split(**parts, sizes=sizes, local=not rewards.shapeable and local)


def _classical_part(mdp: MDP, change: np.ndarray, gamma: float) -> np.ndarray:
    """Project each `change` of reward [..., S, A] onto classical shaping, by least squares.

    The result is gamma * E[potential(S')] - potential(s), for the potential that comes nearest.
    """
    pairs = np.flatnonzero(mdp.available)
    own = sparse.eye_array(mdp.n_states, format="csr")[pairs // mdp.n_actions]
    shaping = (gamma * mdp.matrix[pairs] - own)[:, ~mdp.terminal]
    # At gamma = 1 a constant potential may do nothing. A ridge, refined away, allows for that.
    factors = splu((shaping.T @ shaping + 1e-12 * sparse.eye_array(shaping.shape[1])).tocsc())
    wanted = change[..., mdp.available].reshape(-1, len(pairs)).T
    found = np.zeros_like(wanted)
    for _ in range(3):
        found += shaping @ factors.solve(shaping.T @ (wanted - found))
    part = np.zeros_like(change)
    part[..., mdp.available] = found.T.reshape(*change.shape[:-2], -1)
    return part
