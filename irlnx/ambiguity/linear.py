"""The directions in which a reward can change without changing behaviour, from a Jacobian."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg

from irlnx.agent import Agent
from irlnx.ambiguity.evidence import observations_of
from irlnx.ambiguity.precision import in_float64
from irlnx.errors import InputError, check_type
from irlnx.planning.arguments import as_expected_reward, check_agent, check_tabular
from irlnx.pytree import is_traced
from irlnx.rewards import Linear, RewardModel
from irlnx.worlds import MDP, TransitionReward

MOST_ENTRIES = 10**8
"""The most numbers in a dense Jacobian or basis: 0.8 GB, of which a few copies are made."""


class NullSpace(np.ndarray):
    """An orthonormal basis [n, S, A] of the changes to a reward that behaviour cannot reveal.

    It is a NumPy array with two more attributes.

    Attributes:
        local: If false, adding any combination to the reward leaves behaviour unchanged, and
            nothing else does. If true, that holds only to first order, at this reward.
        weights: If features were given, each direction as weights on them, [n, F].
    """

    local: bool = True
    weights: np.ndarray | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Make NumPy's functions return plain arrays or scalars, and not a `NullSpace`."""
        return array[()] if return_scalar else np.asarray(array)

    def __getitem__(self, index: Any) -> Any:
        """Index the basis, and return a plain NumPy array and not a `NullSpace`."""
        return np.asarray(self)[index]

    def __repr__(self) -> str:
        """Show the number and shape of the directions, and whether they are exact or local."""
        reach = "local: they hold to first order at this reward" if self.local else "exact"
        return f"NullSpace({len(self)} directions of shape {self.shape[1:]}; {reach})"

    __str__ = __repr__

    @property
    def free(self) -> np.ndarray:
        """A bool [S, A] of the reward entries that can each change alone and keep the policy."""
        return np.sum(np.asarray(self) ** 2, 0) > 1 - 1e-6


def null_space(
    mdp: MDP | Sequence[MDP],
    reward: Any,
    agent: Agent | Sequence[Agent],
    *,
    evidence: Any = "actions",
    features: Any = None,
    steps: int | None = None,
    tolerance: float = 1e-9,
) -> NullSpace:
    """Return an orthonormal basis [n, S, A] of the reward changes that behaviour cannot reveal.

    Behaviour is the policy wherever it can be reached from `mdp.initial`. The answer is as a rule
    exact for a resolute, sophisticated or exponential agent. Otherwise it holds only to first
    order, and its `.local` says so. It is computed in float64.

    Args:
        mdp: A world, or several with the same states and actions.
        reward: One reward, which they share.
        agent: An agent, or several. Lists of worlds, agents and evidence are paired off.
        evidence: What is seen: the `"actions"`; the `"states"` alone; or some `Preferences`, which
            stand for the agent's chance of each answer in those comparisons. Or a list of those.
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
    observations = observations_of(mdp, agent, evidence, steps)
    first = observations[0].mdp
    used = np.any([seen.mdp.available for seen in observations], 0)
    with in_float64():
        point = one_reward(first, reward, [seen.agent for seen in observations], used)
        table = None if features is None else _as_features(features, first, used)
        count = int(used.sum()) if table is None else table.shape[-1]
        rows = max(sum(seen.size for seen in observations), used.size)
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
            unit = np.where(sizes > 0, sizes, 1)
            span = linalg.orth(table[used] / unit).T
            directions = directions[: len(span)]
            directions[:, used] = span
        basis = np.tensordot(_unseen(observations, point, directions, tolerance), directions, 1)
        space = basis.view(NullSpace)
        space.local = not all(seen.is_affine(point) for seen in observations)
    if table is not None:
        space.weights = np.linalg.lstsq(table[used] / unit, basis[:, used].T)[0].T / unit
    return space


def is_a_table(mdp: MDP, reward: Any) -> bool:
    """Tell whether a reward depends only on the state and action, and not on the next state."""
    if not isinstance(reward, TransitionReward):
        return True
    return np.allclose(reward.values, np.ravel(reward)[mdp._pair])


def one_reward(mdp: MDP, reward: Any, agents: Sequence[Agent], used: Any = None) -> np.ndarray:
    """Check a single reward, and return it as float64 [S, A], with zero for unavailable actions.

    `used`, if given, replaces `mdp.available` as that mask. InputError is raised for a traced
    reward, or for a batch of rewards or agents. It is also raised if the reward depends on the next
    state and one of `agents` has an aggregator or a risk, since the expectation is then not enough.
    """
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
    """Raise InputError if the reward is traced by a JAX transformation, so NumPy cannot read it."""
    if is_traced(reward):
        raise InputError(
            "This analysis runs in NumPy, so call it outside jit, grad and vmap. "
            "ambiguity.shaping_distance can be traced."
        )


def _as_features(features: Any, mdp: MDP, used: np.ndarray) -> np.ndarray:
    """Return `features`, an array or a `Linear` model, as an array [S, A, F] for this world.

    Only the pairs that the mask `used` [S, A] marks need features, whichever actions `mdp` itself
    has available. Features of transitions are averaged over the next state.
    """
    if isinstance(features, RewardModel):
        check_type("features", features, Linear, "an array [S, A, F] or a Linear model")
    model = features if isinstance(features, Linear) else Linear(features)
    model = model.bind(mdp._with(available=used))
    if model._mdp is None:
        return model.features
    return np.moveaxis(mdp.transition_reward(model.features.T).expected, 0, -1)


def _unseen(
    observations: list[Any], reward: np.ndarray, directions: np.ndarray, tolerance: float
) -> np.ndarray:
    """Find the combinations of `directions` [n, S, A] that change nothing observed at `reward`.

    The result has orthonormal rows of n coefficients. They span the null space of the Jacobian of
    behaviour, where a relative singular value of at most `tolerance` counts as zero.
    """
    if not len(directions):
        return np.zeros((0, 0))
    blocks = [observation.jacobian(reward, directions) for observation in observations]
    triangle = np.linalg.qr(np.concatenate(blocks, 1).T, mode="r")
    _, values, vectors = np.linalg.svd(triangle)
    return vectors[np.count_nonzero(values > tolerance) :]
