"""Rewards that look the same to an observer of one agent, and would mislead another."""

import dataclasses
from typing import Any

import jax
import numpy as np

from irlnx.agent import Agent
from irlnx.ambiguity.identified import Identified
from irlnx.ambiguity.linear import one_reward
from irlnx.ambiguity.observed import Observation
from irlnx.ambiguity.precision import in_float64
from irlnx.errors import check_count
from irlnx.planning import solve
from irlnx.worlds import MDP

_DIRECTIONS = 16
"""How many random directions are searched, each with both signs."""

_SIZES = (0.01, 0.1, 0.5, 2.0, 10.0, 100.0)
"""How far a witness is looked for, in units of the reward's own size."""


@dataclasses.dataclass(frozen=True)
class Witness:
    """The result of a search for a reward that keeps one agent's policy and changes another's.

    Attributes:
        reward: The second reward, or None if none was found.
        observed_gap: The most that any of the observed agent's probabilities changes.
        target_gap: The most that any of the target agent's probabilities changes.
        changes_best: Whether the target's best action changes somewhere.
        message: The outcome in words.
    """

    reward: np.ndarray | None = dataclasses.field(repr=False)
    observed_gap: float
    target_gap: float
    changes_best: bool
    message: str

    @property
    def found(self) -> bool:
        """Whether the search found a second reward, so that `reward` is not None."""
        return self.reward is not None


def witness(
    mdp: MDP,
    reward: Any,
    observed: Agent,
    target: Agent,
    *,
    steps: int | None = None,
    seed: int = 0,
) -> Witness:
    """Search for a second reward that keeps the policy of `observed`, and changes that of `target`.

    Theorems 8 and 9 of Skalse and Abate (2025) say that there usually is one. Candidates are drawn
    from the rewards that `observed` cannot tell apart, and each is verified by solving, in float64.
    It returns the smallest that clearly changes the target's best action, or else the one that
    moves its policy most. Where both agents' sets of rewards are planes, as resolute agents' are,
    finding none proves that there is none.

    Args:
        mdp: The world.
        reward: An array [..., S, A], or a `TransitionReward`.
        observed: The agent whose policy must stay the same.
        target: The agent whose policy should change.
        steps: As for `irlnx.q_values`.
        seed: The seed of its random draws.

    >>> import irlnx
    >>> gym = irlnx.envs.gym()
    >>> observed = irlnx.Agent(irlnx.discounts.Hyperbolic(k=1.0))
    >>> target = irlnx.Agent(irlnx.discounts.Exponential(0.9))
    >>> witness(gym.mdp, gym.reward, observed, target).changes_best
    True
    """
    with in_float64():
        rewards = Identified(mdp, reward, observed, steps)
        start = one_reward(mdp, reward, [target])
        rng = np.random.default_rng(check_count("seed", seed, 0))
        noise = rng.normal(size=(_DIRECTIONS, *start.shape))
        noise *= max(np.abs(start).max(), 1 / target.beta) * mdp.available
        moves = np.multiply.outer(_SIZES, np.concatenate([noise, -noise]))
        tried = rewards.near(start + moves.reshape(-1, *start.shape))
        valid = rewards.holds(tried)
        stay, _ = _changes(rewards.observation, start, tried)
        aimed = Observation(mdp, target, steps)
        move, flips = _changes(aimed, start, tried)
        # If one plane does not lie within another, almost every direction in it leaves that other.
        decided = not rewards.local and (aimed.is_affine(start) or np.allclose(tried, start))
    useful = valid & (move > 1e-6)
    if not useful.any():
        proven = decided and valid.all()
        message = (
            "There is no witness: rewards alike to the observed agent are alike to the target."
            if proven
            else f"No witness was found among {valid.sum()} rewards that look alike. One may exist."
        )
        return Witness(None, 0.0, 0.0, False, message)
    clear = useful & flips & (move > 0.1)
    best = int(np.argmax(clear if clear.any() else useful * move))
    message = f"The observed policy is the same, and the target's changes by up to {move[best]:.3g}"
    message += ", with another best action." if flips[best] else "."
    return Witness(tried[best], float(stay[best]), float(move[best]), bool(flips[best]), message)


def _changes(observation: Observation, start: np.ndarray, tried: np.ndarray) -> tuple[Any, Any]:
    """Compare the policy of `observation.agent` under each reward in `tried` and under `start`.

    Returns:
        For each tried reward, the largest change in an action's probability, and whether an action
        that was not best has become best. Only states that can be reached count.
    """
    mdp, agent, seen = observation.mdp, observation.agent, observation.seen
    before = jax.device_get(solve(mdp, start, agent, steps=observation.steps))
    after = jax.device_get(solve(mdp, tried, agent, steps=observation.steps))
    gap = np.abs(after.policy - before.policy)[:, seen].max(1)
    # A tie broken by rounding is no change of mind.
    worse = before.policy < before.policy.max(-1, keepdims=True) * (1 - 1e-6)
    return gap, ((after.greedy > 0) & worse)[:, seen].any(1)
