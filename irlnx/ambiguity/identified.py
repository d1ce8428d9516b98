"""The identified set: all the rewards under which an agent behaves as under a given one."""

import dataclasses
import functools
from collections.abc import Sequence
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
from irlnx.planning.arguments import as_expected_reward, check_tabular
from irlnx.worlds import MDP

_SAME = 1e-9
"""Two Qs count as the same within this share of their size."""

_CORRECTIONS = 40
"""How many Newton steps move a reward from the tangent plane onto a curved set."""

_WORTH_FORMING = 4 * 10**6
"""The entries of a Jacobian that cost about as much as projecting one reward without it."""


class Identified:
    """The set of rewards under which an agent has the same policy as under `reward`.

    Build and use it inside `in_float64()`. A reward in the set is called a member.

    Attributes:
        observation: The agent in its world, with the states in which it can be seen.
        everywhere: Whether Q has no time axis and every non-terminal state can be reached.
        shapeable: Whether the members are exactly the rewards that `shape` gives.
    """

    def __init__(self, mdp: MDP, reward: Any, agent: Agent, steps: int | None) -> None:
        """Check the single `reward`, find the reachable states, and note if shaping spans the set.

        `steps` is how long a resolute agent is watched in a cyclic world with no horizon.
        """
        self.mdp, self.agent, self.steps = mdp, agent, steps
        self.reward = one_reward(mdp, reward, [agent])
        self.observation = Observation(mdp, agent, steps)
        # Shaping keeps the policy in every state, which is too much if some are never seen.
        self.everywhere = np.array_equal(self.observation.seen, mdp.available)
        ends = mdp.depth is not None and self.observation.seen.ndim == 2
        self.shapeable = self.everywhere and ends and why_not_shapeable(mdp, agent) is None

    @functools.cached_property
    def local(self) -> bool:
        """Whether the set may be curved, so that its tangent plane describes it only locally."""
        return not self.observation.is_affine(self.reward)

    def checked(self, rewards: Any) -> np.ndarray:
        """Return `rewards` as a float64 array [..., S, A], with zero for unavailable actions.

        InputError is raised if they are traced or not finite.
        """
        check_not_traced(rewards)
        mdp = self.mdp
        found = np.where(mdp.available, np.asarray(as_expected_reward(mdp, rewards), np.float64), 0)
        if (bad := ~np.isfinite(found)).any():
            *_, state, action = np.argwhere(bad)[0]
            raise InputError(f"The reward of {mdp._name(state, action)} is not finite.")
        return found

    @functools.cached_property
    def basis(self) -> NullSpace:
        """An orthonormal basis [n, S, A] of the changes to `reward` that keep behaviour the same.

        If the set is curved, they do so only to first order.
        """
        return null_space(self.mdp, self.reward, self.agent, steps=self.steps)

    @property
    def dimension(self) -> int:
        """The length of `basis`, which is not formed if the states that are seen give it."""
        if not self.observation.q_determines_reward(self.reward):
            return len(self.basis)
        seen = self.observation.seen
        return int(self.mdp.available.sum() - seen.sum() + seen.any(-1).sum())

    def tangent(self, rewards: np.ndarray) -> np.ndarray:
        """Project `rewards` [..., S, A] orthogonally onto the set's tangent at `self.reward`."""
        seen = self.observation.seen
        moves = (rewards - self.reward).reshape(-1, *self.reward.shape)
        entries = seen.size * int(self.mdp.available.sum())
        # A time axis reveals some directions very faintly, and iterating would be slow to see them.
        if entries > MOST_ENTRIES or (seen.ndim == 2 and entries > _WORTH_FORMING * len(moves)):
            moves = self._projection(self.observation, self.reward, moves)
            return self.reward + moves.reshape(rewards.shape)
        return self._along_basis(rewards)

    def _along_basis(self, rewards: np.ndarray) -> np.ndarray:
        """Do as `tangent` does, by forming `basis`."""
        basis = np.asarray(self.basis)
        coordinates = np.tensordot(rewards - self.reward, basis, ((-2, -1), (1, 2)))
        return self.reward + np.tensordot(coordinates, basis, 1)

    @property
    def _projection(self) -> Any:
        """The cheapest function that projects changes of reward onto this set's tangent plane.

        It projects onto classical shaping or the agent's own shaping where one of those spans the
        set, and otherwise onto the null space of the policy's Jacobian.
        """
        exponential = type(self.agent.discount) is Exponential and self.mdp.delays is None
        if self.everywhere and exponential and not self.local:
            return projection.along_classical_shaping
        return projection.along_shaping if self.shapeable else projection.along_null_space

    def near(self, rewards: np.ndarray) -> np.ndarray:
        """Return a reward near each of `rewards` that gives the same policy as `self.reward`.

        If the set is curved these come from Newton's method, which may fail, so check them with
        `holds`.
        """
        if self.shapeable:
            potential = shaping_between(self.mdp, self.reward, rewards, self.agent).potential
            return np.asarray(shape(self.mdp, self.reward, self.agent, potential))
        rewards = self.tangent(rewards)
        if not self.local:
            return rewards
        # Newton's method, with the one Jacobian at `reward` for all of them.
        observation = self.observation
        axes = np.zeros((self.mdp.available.sum(), *self.reward.shape))
        axes[:, self.mdp.available] = np.eye(len(axes))
        seen = observation.seen
        jacobian = centred(observation.slopes(self.reward, axes), seen)[:, seen]
        correction = np.tensordot(np.linalg.pinv(jacobian, rtol=_SAME), axes, 1)
        wanted = np.asarray(observation.gaps(self.reward))
        limit = 1e3 * np.abs(rewards).max()
        for _ in range(_CORRECTIONS):
            error = np.asarray(observation.gaps(rewards)) - wanted
            rewards = np.clip(rewards - np.tensordot(error, correction, 1), -limit, limit)
        return rewards

    def holds(self, rewards: np.ndarray) -> np.ndarray:
        """Tell whether each of `rewards` gives the agent the same policy as `self.reward`."""
        observation = self.observation
        gap = np.abs(np.subtract(observation.gaps(rewards), observation.gaps(self.reward))).max(-1)
        return gap <= _SAME * max(np.abs(observation.q(self.reward)).max(), 1 / self.agent.beta)


class IdentifiedByEvidence(Identified):
    """The set of rewards that any mix of evidence cannot tell from `reward`, by its null space."""

    def __init__(self, mdp: MDP, reward: Any, agent: Any, evidence: Any, steps: int | None) -> None:
        """Compute the null space. The arguments are those of `null_space`."""
        check_tabular(mdp)
        self.basis = null_space(mdp, reward, agent, evidence=evidence, steps=steps)
        self.local = self.basis.local
        self.mdp = mdp
        self.reward = one_reward(mdp, reward, [])

    @property
    def dimension(self) -> int:
        return len(self.basis)

    def tangent(self, rewards: np.ndarray) -> np.ndarray:
        return self._along_basis(rewards)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class IdentifiedSet:
    """The rewards under which an agent behaves as under a given one, from `identified_set`."""

    _set: Identified

    @property
    def local(self) -> bool:
        """Whether the set may be curved, and not an affine subspace.

        If so, `dimension`, `project` and `distance` are for its tangent plane at the given reward.
        """
        with in_float64():
            return self._set.local

    @functools.cached_property
    def dimension(self) -> int:
        """The number of directions that behaviour cannot reveal: the length of `null_space`."""
        with in_float64():
            return self._set.dimension

    def project(self, rewards: Any) -> np.ndarray:
        """Return the reward in the set that is nearest, by least squares, to each of `rewards`.

        Both are [..., S, A]. If the set is curved, the result lies on its tangent plane.

        Args:
            rewards: One reward [S, A], or a batch of them.

        >>> alike = identified_set(task.mdp, task.reward, agent)
        >>> bool(alike.distance(alike.project(2 * task.reward)) < 1e-4)
        True
        """
        with in_float64():
            return self._set.tangent(self._set.checked(rewards))

    def distance(self, rewards: Any) -> Any:
        """Return how far each of `rewards` is from the set.

        It is the root mean square, over available actions, of the reward less its projection.

        Args:
            rewards: One reward [S, A], or a batch of them.

        >>> twin = irlnx.ambiguity.shape(task.mdp, task.reward, agent, np.arange(task.mdp.n_states))
        >>> alike = identified_set(task.mdp, task.reward, agent)
        >>> bool(alike.distance(twin) < 1e-4)
        True
        """
        gaps = self._set.checked(rewards) - self.project(rewards)
        return np.sqrt(np.mean(gaps[..., self._set.mdp.available] ** 2, -1))

    def __repr__(self) -> str:
        """Show the world, and whether the set's answers are exact or only local."""
        return f"IdentifiedSet({'local' if self.local else 'exact'}, in {self._set.mdp!r})"


def identified_set(
    mdp: MDP,
    reward: Any,
    agent: Agent | Sequence[Agent],
    *,
    evidence: Any = "actions",
    steps: int | None = None,
) -> IdentifiedSet:
    """Return the set of rewards under which the agent behaves as it does under `reward`.

    It is `reward` plus `null_space`, in a world of any size. In a large one that basis is never
    formed: a projection is found by LSQR from derivatives of Q, to a relative error of about 1e-6.

    Args:
        mdp: The world.
        reward: One reward.
        agent: The agent, or a list with one for each kind of evidence.
        evidence: As for `null_space`. For any but the actions of one agent, the basis is formed.
        steps: How long a resolute agent is watched in a cyclic world with no horizon.

    >>> import irlnx
    >>> gym = irlnx.envs.gym()
    >>> alike = identified_set(gym.mdp, gym.reward, irlnx.Agent(irlnx.discounts.Hyperbolic(1.0)))
    >>> alike.dimension, alike.local, f"{alike.distance(gym.reward + 1):.3f}"
    (3, False, '0.239')
    """
    with in_float64():
        if isinstance(agent, Sequence) or not (isinstance(evidence, str) and evidence == "actions"):
            return IdentifiedSet(IdentifiedByEvidence(mdp, reward, agent, evidence, steps))
        return IdentifiedSet(Identified(mdp, reward, agent, steps))
