"""What an observer sees of a reward, other than actions: states alone, or a rater's preferences."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from scipy import special

from irlnx.agent import Agent
from irlnx.aggregators import Last, Mean
from irlnx.ambiguity.observed import Observation, centred
from irlnx.data import Preferences
from irlnx.errors import InputError
from irlnx.planning import rating
from irlnx.planning.arguments import check_agent, check_tabular
from irlnx.planning.likelihood import check_data
from irlnx.worlds import MDP

_AT_ONCE = 10**6
"""About how many steps of segments are differentiated in one pass."""


class StatesAlone(Observation):
    """An agent of whom only the states are seen, and so the chance of each next state."""

    def __init__(self, mdp: MDP, agent: Agent, steps: int | None = None) -> None:
        """Find the distinct moves from state to state, and each action's chance of making them."""
        super().__init__(mdp, agent, steps)
        state, action = np.divmod(mdp._pair, mdp.n_actions)
        keys = state.astype(np.int64) * mdp.n_states + mdp._target
        moves, move = np.unique(keys, return_inverse=True)
        chances = np.zeros((len(moves), mdp.n_actions))
        chances[move, action] = mdp._probability
        self._chances = chances[chances.any(1)]
        self._origin = moves[chances.any(1)] // mdp.n_states

    @property
    def size(self) -> int:
        return self.seen.size // self.mdp.n_states * len(self._origin)

    def jacobian(self, reward: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the slope of the log of each move's chance, along each of the `directions`.

        It is the mean slope of Q under the posterior of the action, less that under the policy.
        """
        logits = np.where(self.seen, self.agent.beta * np.asarray(self.q(reward)), -np.inf)
        *time, move = np.nonzero(self.seen.any(-1)[..., self._origin])
        at = *time, self._origin[move]
        with np.errstate(divide="ignore"):
            posterior = special.softmax(logits[at] + np.log(self._chances[move]), -1)
        slopes = self.slopes(reward, directions)
        change = np.einsum(
            "nma,ma->nm", slopes[:, *at], posterior - special.softmax(logits[at], -1)
        )
        return change / (np.abs(slopes).max() or 1)

    def is_affine(self, reward: Any) -> bool:
        """Tell whether the rewards with the same moves are known to be an affine set.

        That holds if it does for the policy, and the moves reveal the policy. They do if in every
        state the actions' distributions of the next state are linearly independent.
        """
        by_state = np.split(self._chances, np.flatnonzero(np.diff(self._origin)) + 1)
        ranks = [np.linalg.matrix_rank(chances) for chances in by_state]
        counts = self.mdp.available[np.unique(self._origin)].sum(1)
        return np.array_equal(ranks, counts) and super().is_affine(reward)


class Ratings:
    """A rater whose chance of each answer is seen, in the comparisons of some `Preferences`."""

    def __init__(self, mdp: MDP, agent: Agent, prefs: Preferences) -> None:
        check_agent(agent)
        check_data(mdp, prefs)
        self.mdp, self.agent, self.prefs = mdp, agent, prefs
        self.seen = prefs._stages.options >= 0

    @property
    def size(self) -> int:
        """How many columns the Jacobian has."""
        return self.seen.size

    def jacobian(self, reward: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the slope of each segment's score less its rivals' mean, along each direction."""

        def scores(reward: Any) -> Any:
            return rating.by_stage(self.mdp, reward, self.agent, self.prefs)["q"]

        scores(reward)  # Outside any trace, so that a solve that fails raises.
        linear = jax.linearize(scores, reward)[1]
        chunk = max(_AT_ONCE // int(self.prefs.segments.n_decisions + self.size), 1)
        slopes = np.asarray(jax.lax.map(linear, directions, batch_size=chunk))
        slopes = np.where(self.seen, slopes, 0)
        return centred(slopes, self.seen)[:, self.seen] / (np.abs(slopes).max() or 1)

    def is_affine(self, reward: Any) -> bool:
        """Tell whether a segment's score is known to be linear in the reward."""
        criterion = self.agent.discount
        is_linear = criterion._as_discount() is not None or type(criterion) in (Mean, Last)
        return is_linear and self.agent.rating != "regret"


def observations_of(mdp: Any, agent: Any, evidence: Any, steps: int | None) -> list[Any]:
    """Pair off the worlds, agents and kinds of evidence, and return what is seen of each.

    A single one of any of them is repeated as needed. InputError is raised if the numbers do not
    match, or the worlds' states or actions differ.
    """
    worlds, agents, kinds = (
        list(x) if isinstance(x, Sequence) and not isinstance(x, str) else [x]
        for x in (mdp, agent, evidence)
    )
    count = max(len(worlds), len(agents), len(kinds))
    if any(len(x) not in (1, count) for x in (worlds, agents, kinds)):
        more = "" if len(kinds) == 1 else f", with {len(kinds)} kinds of evidence"
        raise InputError(
            f"Got {len(worlds)} worlds and {len(agents)} agents{more}. Give as many of each, or "
            "one."
        )
    for world in worlds:
        check_tabular(world)
    if any((w._states, w._actions) != (worlds[0]._states, worlds[0]._actions) for w in worlds):
        raise InputError("Worlds that share a reward need the same states and actions.")
    rows = zip(*(x * (count // len(x)) for x in (worlds, agents, kinds)), strict=True)
    return [_observed(world, own, kind, steps) for world, own, kind in rows]


def _observed(mdp: MDP, agent: Agent, kind: Any, steps: int | None) -> Any:
    """Return what is seen of one agent in one world, given one kind of evidence."""
    if isinstance(kind, Preferences):
        return Ratings(mdp, agent, kind)
    if not isinstance(kind, str) or kind not in ("actions", "states"):
        raise InputError(
            f"evidence= takes 'actions', 'states', Preferences or a list of those, not {kind!r}."
        )
    return Observation(mdp, agent, steps) if kind == "actions" else StatesAlone(mdp, agent, steps)
