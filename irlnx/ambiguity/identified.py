"""The set of rewards that behave alike."""

import dataclasses
import functools
from typing import Any

import numpy as np

from irlnx.agent import Agent
from irlnx.ambiguity import projection
from irlnx.ambiguity.linear import MOST_ENTRIES, NullSpace, check_not_traced, null_space, one_reward
from irlnx.ambiguity.observed import Observation, centred
from irlnx.ambiguity.precision import in_float64
from irlnx.ambiguity.shaping import shape, shaping_between, why_not_shapeable
from irlnx.discounts import Exponential
from irlnx.errors import InputError
from irlnx.planning.arguments import as_expected_reward
from irlnx.worlds import MDP

_SAME = 1e-9
"""Two Qs count as the same within this share of their size."""

_CORRECTIONS = 40

_WORTH_FORMING = 4 * 10**6
"""The entries of a Jacobian that cost about as much as projecting one reward without it."""


class Identified:
    """The rewards under which an agent behaves as it does under `reward`. Use it `in_float64`."""

    def __init__(self, mdp: MDP, reward: Any, agent: Agent, steps: int | None) -> None:
        self.mdp, self.agent, self.steps = mdp, agent, steps
        self.reward = one_reward(mdp, reward, [agent])
        self.observation = Observation(mdp, agent, steps)
        # Shaping keeps the policy in every state, which is too much if some are never seen.
        self.everywhere = np.array_equal(self.observation.seen, mdp.available)
        ends = mdp.depth is not None and self.observation.seen.ndim == 2
        self.shapeable = self.everywhere and ends and why_not_shapeable(mdp, agent) is None

    @functools.cached_property
    def local(self) -> bool:
        """Whether the set is curved."""
        return not self.observation.is_affine(self.reward)

    def checked(self, rewards: Any) -> np.ndarray:
        """A caller's rewards in float64, with zero wherever they mean nothing."""
        check_not_traced(rewards)
        mdp = self.mdp
        found = np.where(mdp.available, np.asarray(as_expected_reward(mdp, rewards), np.float64), 0)
        for *_, state, action in np.argwhere(~np.isfinite(found)):
            raise InputError(f"The reward of {mdp._name(state, action)} is not finite.")
        return found

    @functools.cached_property
    def basis(self) -> NullSpace:
        """The set's directions at `reward`."""
        return null_space(self.mdp, self.reward, self.agent, steps=self.steps)

    def tangent(self, rewards: np.ndarray) -> np.ndarray:
        """The nearest points to `rewards` on the plane that touches the set at `reward`."""
        seen, moves = self.observation.seen, (rewards - self.reward).reshape(-1, *self.reward.shape)
        entries = seen.size * int(self.mdp.available.sum())
        # A time axis reveals some directions very faintly, and iterating would be slow to see them.
        if entries > MOST_ENTRIES or (seen.ndim == 2 and entries > _WORTH_FORMING * len(moves)):
            moves = self._projection(self.observation, self.reward, moves)
            return self.reward + moves.reshape(rewards.shape)
        basis = np.asarray(self.basis)
        return self.reward + np.tensordot(
            np.tensordot(rewards - self.reward, basis, ((-2, -1), (1, 2))), basis, 1
        )

    @property
    def _projection(self) -> Any:
        exponential = type(self.agent.discount) is Exponential and self.mdp.delays is None
        if self.everywhere and exponential and not self.local:
            return projection.along_classical_shaping
        return projection.along_shaping if self.shapeable else projection.along_null_space

    def near(self, rewards: np.ndarray) -> np.ndarray:
        """A member close to each of `rewards`. Where the set is curved, check it with `holds`."""
        if self.shapeable:
            potential = shaping_between(self.mdp, self.reward, rewards, self.agent).potential
            return np.asarray(shape(self.mdp, self.reward, self.agent, potential))
        rewards, seen = self.tangent(rewards), self.observation
        if not self.local:
            return rewards
        # Newton's method, with the one Jacobian at `reward` for all of them.
        axes = np.zeros((self.mdp.available.sum(), *self.reward.shape))
        axes[:, self.mdp.available] = np.eye(len(axes))
        jacobian = centred(seen.slopes(self.reward, axes), seen.seen)[:, seen.seen]
        correction = np.tensordot(np.linalg.pinv(jacobian, rtol=_SAME), axes, 1)
        wanted, limit = np.asarray(seen.gaps(self.reward)), 1e3 * np.abs(rewards).max()
        for _ in range(_CORRECTIONS):
            error = np.asarray(seen.gaps(rewards)) - wanted
            rewards = np.clip(rewards - np.tensordot(error, correction, 1), -limit, limit)
        return rewards

    def holds(self, rewards: np.ndarray) -> np.ndarray:
        """Whether each of `rewards` is a member, by solving for it."""
        seen = self.observation
        gap = np.abs(np.subtract(seen.gaps(rewards), seen.gaps(self.reward))).max(-1)
        return gap <= _SAME * max(np.abs(seen.q(self.reward)).max(), 1 / self.agent.beta)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class IdentifiedSet:
    """What `identified_set` returns."""

    _set: Identified

    @property
    def local(self) -> bool:
        """Whether the set is curved, so that these are answers for the plane that touches it."""
        with in_float64():
            return self._set.local

    @functools.cached_property
    def dimension(self) -> int:
        """The number of directions that behaviour cannot reveal: the length of `null_space`."""
        rewards, mdp = self._set, self._set.mdp
        with in_float64():
            if not rewards.observation.q_determines_reward(rewards.reward):
                return len(rewards.basis)
        seen = rewards.observation.seen
        return int(mdp.available.sum() - seen.sum() + seen.any(-1).sum())

    def project(self, rewards: Any) -> np.ndarray:
        """The member that is nearest, by least squares, to each of `rewards`."""
        with in_float64():
            return self._set.tangent(self._set.checked(rewards))

    def distance(self, rewards: Any) -> Any:
        """The root mean square, over available actions, of each reward less its projection."""
        gaps = self._set.checked(rewards) - self.project(rewards)
        return np.sqrt(np.mean(gaps[..., self._set.mdp.available] ** 2, -1))

    def __repr__(self) -> str:
        return f"IdentifiedSet({'local' if self.local else 'exact'}, in {self._set.mdp!r})"


def identified_set(
    mdp: MDP, reward: Any, agent: Agent, *, steps: int | None = None
) -> IdentifiedSet:
    """The rewards under which the agent behaves as under `reward`, in worlds of any size.

    It is `reward` plus `null_space`. In a large world that basis is never formed: a projection is
    found by LSQR from derivatives of Q, to a relative error of about 1e-6.

    Args:
        mdp: The world.
        reward: One reward.
        agent: The agent.
        steps: How long a resolute agent is watched in a cyclic world with no horizon.

    >>> import irlnx
    >>> gym = irlnx.envs.gym()
    >>> alike = identified_set(gym.mdp, gym.reward, irlnx.Agent(irlnx.discounts.Hyperbolic(1.0)))
    >>> alike.dimension, alike.local, f"{alike.distance(gym.reward + 1):.3f}"
    (3, False, '0.239')
    """
    with in_float64():
        return IdentifiedSet(Identified(mdp, reward, agent, steps))
