"""The directions in which a reward can move unseen, from the Jacobian of behaviour."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg

from irlnx.agent import Agent
from irlnx.ambiguity.observed import Observation, centred
from irlnx.ambiguity.precision import in_float64
from irlnx.errors import InputError, check_type
from irlnx.planning.arguments import as_expected_reward, check_agent, check_tabular
from irlnx.pytree import is_traced
from irlnx.rewards import Linear, RewardModel
from irlnx.worlds import MDP, TransitionReward

MOST_ENTRIES = 10**8
"""Most numbers in a dense Jacobian or basis: 0.8 GB, of which a few copies are made."""


class NullSpace(np.ndarray):
    """An orthonormal basis [n, S, A], as a NumPy array that knows how far it holds.

    Attributes:
        local: If false, adding any combination to the reward leaves behaviour unchanged, and
            nothing else does. If true, that holds only to first order, at this reward.
        weights: With features, each direction in their terms, [n, F].
    """

    local: bool = True
    weights: np.ndarray | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __repr__(self) -> str:
        reach = "local: they hold to first order at this reward" if self.local else "exact"
        return f"NullSpace({len(self)} directions of shape {self.shape[1:]}; {reach})"

    __str__ = __repr__

    @property
    def free(self) -> np.ndarray:
        """A bool [S, A]: the rewards that can each change alone, unseen."""
        return np.sum(np.asarray(self) ** 2, 0) > 1 - 1e-6


def null_space(
    mdp: MDP | Sequence[MDP],
    reward: Any,
    agent: Agent | Sequence[Agent],
    *,
    features: Any = None,
    steps: int | None = None,
    tolerance: float = 1e-9,
) -> NullSpace:
    """A basis [n, S, A] of the changes to the reward that behaviour cannot reveal.

    Behaviour is the policy wherever it can be reached from `mdp.initial`. The answer is as a rule
    exact for a resolute, sophisticated or exponential agent. Else it is local, and its `.local`
    says so. It is computed in float64.

    Args:
        mdp: A world, or several with the same states and actions.
        reward: One reward, which they share.
        agent: An agent, or several. Lists of worlds and of agents are paired off.
        features: [S, A, F] or a `rewards.Linear`, to look only among their combinations.
        steps: How long a resolute agent is watched in a cyclic world with no horizon.
        tolerance: A direction is unseen if it moves behaviour by less than this share of the most
            that any direction moves Q.

    >>> import irlnx
    >>> task = irlnx.envs.random_cyclic(seed=0, states=6)
    >>> agents = [irlnx.Agent(irlnx.discounts.Exponential(gamma)) for gamma in (0.5, 0.9)]
    >>> null_space(task.mdp, task.reward, agents[0])
    NullSpace(6 directions of shape (6, 3); exact)
    >>> len(null_space(task.mdp, task.reward, agents))  # a second discount leaves only a constant
    1
    """
    observations = [Observation(*pair, steps) for pair in _paired(mdp, agent)]
    first = observations[0].mdp
    used = np.any([seen.mdp.available for seen in observations], 0)
    with in_float64():
        point = one_reward(first, reward, [seen.agent for seen in observations], used)
        table = None if features is None else _as_features(features, first, used)
        count = int(used.sum()) if table is None else table.shape[-1]
        rows = max(sum(seen.seen.size for seen in observations), used.size)
        if rows * count > MOST_ENTRIES:
            if table is None:
                remedy = (
                    "ambiguity.null_space with features= looks within fewer directions, and "
                    "ambiguity.identified_set(...).project does without it."
                )
            else:
                remedy = "Pass fewer features."
            raise InputError(
                f"The Jacobian would have {rows:,} x {count:,} entries "
                f"({rows * count * 8e-9:.3g} GB). {remedy}"
            )
        directions = np.zeros((count, *used.shape))
        if table is None:
            directions[:, used] = np.eye(count)
        else:
            sizes = np.linalg.norm(table[used], axis=0)
            span = linalg.orth(table[used] / np.where(sizes > 0, sizes, 1)).T
            directions = directions[: len(span)]
            directions[:, used] = span
        basis = np.tensordot(_unseen(observations, point, directions, tolerance), directions, 1)
        space = basis.view(NullSpace)
        space.local = not all(seen.is_affine(point) for seen in observations)
    if table is not None:
        unit = np.where(sizes > 0, sizes, 1)
        space.weights = np.linalg.lstsq(table[used] / unit, basis[:, used].T)[0].T / unit
    return space


def is_a_table(mdp: MDP, reward: Any) -> bool:
    """Whether one reward is the same wherever a step lands."""
    return not isinstance(reward, TransitionReward) or np.allclose(
        reward.values, np.ravel(reward)[mdp._pair]
    )


def one_reward(mdp: MDP, reward: Any, agents: Sequence[Agent], used: Any = None) -> np.ndarray:
    """A single reward in float64, with zero wherever it means nothing."""
    check_tabular(mdp)
    for agent in agents:
        check_agent(agent)
    check_not_traced(reward)
    if any(agent._tells_outcomes_apart for agent in agents) and not is_a_table(mdp, reward):
        raise InputError(
            "Ambiguity is over rewards [S, A], but this agent tells this reward from its "
            "expectation. Pass np.asarray(reward) to analyse the expectation."
        )
    point = np.asarray(as_expected_reward(mdp, reward), np.float64)
    for batch in (point.shape[:-2], *(agent.batch_shape for agent in agents)):
        if batch:
            raise InputError(f"Expected one reward and one agent, not a batch {batch}; pick one.")
    return np.where(mdp.available if used is None else used, point, 0)


def check_not_traced(reward: Any) -> None:
    """Refuse a reward that NumPy cannot read, since it is inside a JAX transformation."""
    if is_traced(reward):
        raise InputError(
            "This analysis runs in NumPy, so call it outside jit, grad and vmap. "
            "ambiguity.shaping_distance can be traced."
        )


def _paired(mdp: Any, agent: Any) -> list[tuple[MDP, Agent]]:
    worlds, agents = (list(x) if isinstance(x, Sequence) else [x] for x in (mdp, agent))
    count = max(len(worlds), len(agents))
    if not worlds or not agents or {len(worlds), len(agents)} - {1, count}:
        raise InputError(
            f"Got {len(worlds)} worlds and {len(agents)} agents. Give as many of each, or one."
        )
    for world in worlds:
        check_tabular(world)
    if any((w._states, w._actions) != (worlds[0]._states, worlds[0]._actions) for w in worlds):
        raise InputError("Worlds that share a reward need the same states and actions.")
    return [(worlds[i % len(worlds)], agents[i % len(agents)]) for i in range(count)]


def _as_features(features: Any, mdp: MDP, used: np.ndarray) -> np.ndarray:
    if isinstance(features, RewardModel):
        check_type("features", features, Linear, "an array [S, A, F] or a Linear model")
    model = features if isinstance(features, Linear) else Linear(features)
    model = model.bind(mdp._with(available=used))
    if model._mdp is None:
        return model.features
    return np.moveaxis(mdp.transition_reward(model.features.T).expected, 0, -1)


def _unseen(
    observations: list[Observation], reward: np.ndarray, directions: np.ndarray, tolerance: float
) -> np.ndarray:
    """The combinations of `directions` that change no observation, as orthonormal rows."""
    if not len(directions):
        return np.zeros((0, 0))
    blocks = []
    for seen in observations:
        seen.q(reward)  # Outside jit, so that a solve that fails raises.
        slopes = seen.slopes(reward, directions)
        blocks.append(centred(slopes, seen.seen)[:, seen.seen] / (np.abs(slopes).max() or 1))
    triangle = np.linalg.qr(np.concatenate(blocks, 1).T, mode="r")
    _, values, vectors = np.linalg.svd(triangle)
    return vectors[np.count_nonzero(values > tolerance) :]
