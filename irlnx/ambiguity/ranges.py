"""Bounds on the rewards that give an observed behaviour and lie within a box."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from irlnx.agent import Agent
from irlnx.ambiguity.identified import Identified
from irlnx.ambiguity.observed import Observation
from irlnx.ambiguity.precision import in_float64
from irlnx.discounts import Exponential
from irlnx.errors import ConvergenceError, InputError, check_chance
from irlnx.planning import q_values
from irlnx.progress import Progress
from irlnx.worlds import MDP
from irlnx.worlds.checks import as_numbers

_SLACK = 1e-7
"""The accuracy of the linear programs, relative to the size of the reward."""

_WIDEST = 1e6
"""How many times that size a box may reach before rounding swamps that accuracy."""

_SHARES = (1.0, 0.9, 0.7, 0.5, 0.25, 0.1)
"""For a curved set, the shares of the way to each vertex at which its members are sought."""


@dataclasses.dataclass(frozen=True, repr=False)
class Bounds:
    """The range of each reward entry, over the rewards in a box that give the observed behaviour.

    Attributes:
        low: The least that each reward entry can be, [S, A].
        high: The most that each entry can be.
        exact: If false, these come from search and are inner bounds: true ranges may be wider.
        determined: For each non-terminal state, whether its best action is the same for all these
            rewards: `"yes"` (proved), `"no"` (two rewards disagree) or `"unknown"` (no search found
            any that do).
        table: `low` and `high` by state and action.
    """

    low: np.ndarray
    high: np.ndarray
    exact: bool
    determined: pd.Series
    table: pd.DataFrame

    def __repr__(self) -> str:
        """Show the table of ranges, and count the states by whether their best action is known."""
        title = "Exact ranges" if self.exact else "Inner bounds, from search: ranges may be wider"
        counts = ", ".join(f"{k}: {n}" for k, n in self.determined.value_counts().items())
        return f"{title}\n{self.table}\nStates whose best action is determined: {counts}"


def bounds(
    mdp: MDP,
    reward: Any,
    agent: Agent,
    low: Any,
    high: Any,
    *,
    gamma: float,
    steps: int | None = None,
) -> Bounds:
    """Bound each entry of the rewards in [low, high] that give the same behaviour as `reward`.

    The result also says in which states all those rewards agree on the best action. Where
    `null_space` is exact the rewards form a polytope, and ranges are exact by linear programming.
    Elsewhere they are inner bounds. It solves about three programs for each entry.

    Args:
        mdp: The world.
        reward: One reward. It need not lie in the box.
        agent: The observed agent.
        low: The box's finite lower side: a number, or [S, A].
        high: Its upper side.
        gamma: The discount under which each state's best action is judged, at time 0.
        steps: How long a resolute agent is watched in a cyclic world with no horizon.

    >>> gym = irlnx.envs.gym()
    >>> bounds(gym.mdp, gym.reward, agent, low=-40, high=40, gamma=0.9).determined.tolist()
    ['no', 'no', 'yes']
    """
    target = Agent(Exponential(check_chance("gamma", gamma)))
    with in_float64(), Progress() as report:
        rewards = Identified(mdp, reward, agent, steps)
        box = _Box(rewards, low, high, report)
        entries = box.basis[:, mdp.available].T
        members = box.members(box.furthest(np.concatenate([entries, -entries])))
        if not len(members):
            raise InputError(_EMPTY[rewards.basis.local])
        tempting, stable = _challenges(box, members[0], target)
        members = np.concatenate([members, box.members(tempting)])
        best = _best(mdp, members, target, box.slack)
        best = best.reshape(len(members), -1, *box.low.shape)[:, 0]  # At time 0.
    exact = not rewards.basis.local
    verdict = np.select([(best != best[0]).any((0, 2)), stable & exact], ["no", "yes"], "unknown")
    lowest, highest = members.min(0), members.max(0)
    state, action = np.nonzero(mdp.available)
    index = pd.MultiIndex.from_arrays(
        [mdp.states[state], mdp.actions[action]], names=["state", "action"]
    )
    table = pd.DataFrame({"low": lowest[state, action], "high": highest[state, action]}, index)
    return Bounds(lowest, highest, exact, pd.Series(verdict, mdp.states)[~mdp.terminal], table)


_EMPTY = {
    False: "No reward in the box gives this behaviour. Widen the box.",
    True: "The search found no reward in the box that gives this behaviour. Widen the box, or pass "
    "a reward that lies in it.",
}
"""The message for a box with no such reward, by whether the identified set is curved."""


class _Box:
    """The polytope of rewards in [low, high] that keep an agent's policy, to first order.

    It is where that box meets the tangent plane of the identified set.

    Attributes:
        basis: The plane's orthonormal directions, [n, S, A].
        size: The scale of the reward.
        slack: The rounding error that is allowed in a comparison of rewards or of Qs.
    """

    def __init__(self, rewards: Identified, low: Any, high: Any, report: Progress) -> None:
        """Store the bounds `low` and `high` as [S, A], and the tangent basis of the set `rewards`.

        InputError is raised if the bounds are misshapen, crossed, infinite or too wide to solve
        accurately. `report` is told of the progress of the linear programs.
        """
        self.rewards, self.report, mdp = rewards, report, rewards.mdp
        try:
            sides = [
                np.broadcast_to(as_numbers("The box", mdp._aligned(x)), rewards.reward.shape)
                for x in (low, high)
            ]
        except InputError:
            raise
        except ValueError:
            raise InputError(
                f"low and high must be numbers, or [S, A] = {rewards.reward.shape}."
            ) from None
        self.low, self.high = (np.where(mdp.available, side, 0) for side in sides)
        valid = (self.low <= self.high) & np.isfinite(self.high - self.low)
        if not valid.all():
            at = tuple(np.argwhere(~valid)[0])
            raise InputError(
                f"The box is empty or unbounded at {mdp._name(*at)}: [{self.low[at]:g}, "
                f"{self.high[at]:g}]. Give finite sides with low <= high."
            )
        self.basis = np.asarray(rewards.basis)
        self.size = max(np.abs(rewards.reward).max(), 1 / rewards.agent.beta)
        if max(np.abs(self.low).max(), np.abs(self.high).max()) > _WIDEST * self.size:
            raise InputError(
                f"The box is too wide to solve accurately. Keep it within {_WIDEST * self.size:g}."
            )
        self.slack = 10 * _SLACK * self.size

    def furthest(self, objectives: np.ndarray) -> np.ndarray:
        """Return the reward in the polytope that maximises each linear objective, as [M, S, A].

        `objectives` [M, n] has coefficients on the n directions of reward that keep the policy. If
        n is 0, the result is just the original reward, [1, S, A]. InputError is raised if the
        polytope is empty.
        """
        start = self.rewards.reward
        used = self.rewards.mdp.available
        if not len(self.basis):
            return start[None]
        sides = [(side - start)[used] / self.size for side in (self.low, self.high)]
        from scipy import optimize

        constraints = optimize.LinearConstraint(self.basis[:, used].T, *sides)
        vertices = []
        for done, objective in enumerate(objectives):
            self.report(f"Linear program {done:,} of {len(objectives):,}")
            found = optimize.milp(-objective, constraints=constraints, bounds=optimize.Bounds())
            if found.status == 2:
                raise InputError(_EMPTY[self.rewards.basis.local])
            if not found.success:
                raise ConvergenceError(f"A linear program failed: {found.message}")
            vertices.append(start + self.size * np.tensordot(found.x, self.basis, 1))
        return np.array(vertices).reshape(-1, *start.shape)

    def members(self, vertices: np.ndarray) -> np.ndarray:
        """Return the rewards, among the original one and `vertices`, that lie within the bounds.

        `vertices` [M, S, A] are corners of the polytope. If the set of rewards with the same policy
        is curved, they are replaced first: points between their centre and each of them are moved
        onto that set, and those that are verified to keep the policy are used.
        """
        rewards = self.rewards
        if rewards.basis.local and len(vertices):
            centre = vertices.mean(0)
            tried = centre + np.multiply.outer(_SHARES, vertices - centre)
            tried = rewards.near(tried.reshape(-1, *centre.shape))
            vertices = tried[rewards.holds(tried)]
        vertices = np.concatenate([rewards.reward[None], vertices])
        inside = (vertices >= self.low - self.slack) & (vertices <= self.high + self.slack)
        return vertices[inside.all((1, 2))]


def _best(mdp: MDP, rewards: np.ndarray, target: Agent, slack: float) -> np.ndarray:
    """Return a bool array shaped as Q that marks the `target` agent's best actions under `rewards`.

    An available action counts as best if its Q is within `slack` of the highest.
    """
    q = np.asarray(q_values(mdp, rewards, target))
    return (q >= q.max(-1, keepdims=True) - slack) & mdp.available


def _challenges(box: _Box, member: np.ndarray, target: Agent) -> tuple[np.ndarray, np.ndarray]:
    """Test whether any reward in the polytope `box` changes the `target` agent's best actions.

    With the target's greedy policy for the reward `member` held fixed, each action's advantage is
    linear in the reward, so a linear program maximises it. If no advantage can cross zero in a
    state or in any state ahead of it, that policy stays the best there.

    Returns:
        The rewards that most favour each rival action, and a bool [S] of the states whose best
        action cannot change.
    """
    mdp = box.rewards.mdp
    everywhere = Observation(mdp, target)
    everywhere.seen = np.broadcast_to(mdp.available, everywhere.seen.shape)
    best = _best(mdp, member, target, box.slack)
    q = np.asarray(everywhere.q(member))
    share = best / np.maximum(best.sum(-1, keepdims=True), 1)
    slopes = everywhere.slopes(member, box.basis)
    advantage, slopes = (x - (x * share).sum(-1, keepdims=True) for x in (q, slopes))
    rivals = everywhere.seen & (share < 1)
    objectives = slopes[:, rivals].T
    vertices = box.furthest(objectives)
    moves = np.tensordot(vertices - member, box.basis, ((1, 2), (1, 2)))
    advantage[rivals] += (moves * objectives).sum(1)
    undecided = rivals & np.where(best, advantage > box.slack, advantage >= -box.slack)
    undecided = undecided.any(-1).reshape(-1, mdp.n_states).any(0)
    while True:
        spread = undecided | (mdp._planned_in.matrix @ undecided > 0).reshape(
            mdp.available.shape
        ).any(1)
        if np.array_equal(spread, undecided):
            return vertices, ~undecided
        undecided = spread
