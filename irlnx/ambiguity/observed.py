"""What an observer sees of a reward: differences of Q within the states that can be reached."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.sparse import csgraph

from irlnx.agent import Agent
from irlnx.compiling import compiled
from irlnx.discounts import Discount
from irlnx.errors import InputError
from irlnx.planning import q_values, solve
from irlnx.planning.arguments import check_agent, check_tabular
from irlnx.planning.select import faces_risk, remembers, select_solver
from irlnx.planning.solvers.discounted import as_discounting
from irlnx.pytree import is_traced
from irlnx.worlds import MDP


def reachable(mdp: MDP, steps: int | None) -> np.ndarray:
    """Return which non-terminal states some policy can reach from `mdp.initial`.

    The result is a bool [steps, S] with a row for each time. If `steps` is None, it is a bool [S]
    of the states that can be reached at any time.
    """
    ends = (mdp._pair // mdp.n_actions, mdp._target)
    graph = sparse.csr_array((np.ones(len(mdp._pair)), ends), (mdp.n_states, mdp.n_states))
    if steps is None:
        starts = np.flatnonzero(mdp.initial)
        return np.isfinite(csgraph.dijkstra(graph, indices=starts, min_only=True)) & ~mdp.terminal
    found = [mdp.initial > 0]
    while len(found) < steps:
        found.append(found[-1] @ graph > 0)
    return np.array(found) & ~mdp.terminal


class Observation:
    """An agent in a world, with the states and actions at which its policy can be observed.

    `steps` is how long a resolute agent is watched in a cyclic world with no horizon.

    Attributes:
        seen: A bool array shaped as Q, true for available actions in the (time, state) pairs that
            can be reached.
    """

    def __init__(self, mdp: MDP, agent: Agent, steps: int | None = None) -> None:
        """Store the world and the agent, and mark in `seen` the reachable, available actions.

        InputError is raised for a traced world, or an agent whose policy depends on past rewards.
        """
        check_tabular(mdp)
        check_agent(agent)
        self.mdp, self.agent, self.steps = mdp, agent, steps
        if is_traced(mdp):
            raise InputError(
                "Reachable states are found before tracing. Close over the MDP in jit."
            )
        if remembers(agent):
            raise InputError(
                "A resolute agent with an aggregator has a policy for each past, which is not "
                "compared here. The naive one shows its first decisions."
            )
        times = select_solver(mdp, agent, jax.dtypes.canonicalize_dtype(float), steps=steps).times
        self.seen = reachable(mdp, times)[..., None] & mdp.available

    def q(self, reward: Any) -> Array:
        """Return the agent's Q under `reward`, with zero where it is unreachable or infinite.

        The entries of unavailable actions are zero too.
        """
        return _where_seen(q_values(self.mdp, reward, self.agent, steps=self.steps), self.seen)

    @property
    def size(self) -> int:
        """About how many numbers it takes to hold the derivative along one direction."""
        return self.seen.size

    def jacobian(self, reward: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the slope of all that is seen along each of the `directions`, as a row for each.

        It is relative to the most that any direction moves Q.
        """
        self.q(reward)  # Outside jit, so that a solve that fails raises.
        slopes = self.slopes(reward, directions)
        return centred(slopes, self.seen)[:, self.seen] / (np.abs(slopes).max() or 1)

    def is_affine(self, reward: Any) -> bool:
        """Tell whether the rewards with the same policy as `reward` are known to be an affine set.

        They are if the policy by which the agent predicts its later selves is itself observed,
        since Q is then affine in the reward. That fails for a naive agent's plans, for instance,
        and under risk or an aggregator other than `Sum`.
        """
        agent = self.agent
        discount = as_discounting(agent).discount
        if not isinstance(discount, Discount) or agent.belief is not None:
            return False
        if faces_risk(self.mdp, agent):
            return False
        if (believed := self.mdp._planned_in) is not self.mdp:
            # The agent may plan for states in which it is never seen.
            times = len(self.seen) if self.seen.ndim == 3 else None
            if (
                reachable(believed._with(initial=self.mdp.initial), times) & ~self.seen.any(-1)
            ).any():
                return False
        cyclic = self.mdp.horizon is None and self.mdp.depth is None
        if discount.geometric_from == 0:
            watched = self.seen.reshape(-1, *self.seen.shape[-2:]).any((0, 2))
            return not cyclic or np.array_equal(watched, reachable(self.mdp, None))
        if cyclic and (agent.stance, agent.backup) == ("sophisticated", "max"):
            # A mixed equilibrium's mixture does not show in the Boltzmann policy.
            return bool(np.isin(solve(self.mdp, reward, agent).greedy[self.seen], (0, 1)).all())
        return agent.stance == "sophisticated" or (agent.stance == "resolute" and not cyclic)

    def q_determines_reward(self, reward: Any) -> bool:
        """Tell whether the reward is known to be one-to-one with Q, over the reachable entries.

        That needs a discount and no risk. If Q has a time axis, the world must be acyclic, with
        each state reachable at one time at most. On cycles, the discount must have no cut-off or
        gaps.
        """
        mdp = self.mdp
        discount = as_discounting(self.agent).discount
        if not isinstance(discount, Discount) or faces_risk(mdp, self.agent):
            return False
        if mdp._times is not None and self.agent.stance == "resolute":
            return bool(np.min(discount(np.arange(mdp._times.max()))) > 0)
        if self.seen.ndim == 2:
            # On a cycle, a discount with flat stretches or gaps can cancel a periodic reward.
            falls = not discount.may_revive and discount.reach is None
            if mdp.depth is None and self.agent.stance == "sophisticated":
                # A mixed equilibrium hides its mixture too.
                return falls and self.is_affine(reward)
            return mdp.delays is None and (mdp.depth is not None or falls)
        weights = np.asarray(discount(np.arange(len(self.seen))))
        return mdp.depth is not None and self.seen.sum(0).max() == 1 and bool(weights.min() > 0)

    def compiled(self, function: Any, /, **static: Any) -> Any:
        """Return a jitted function of `*arrays` that calls `function` on this world and agent.

        The call is `function(mdp, agent, *arrays, steps=steps, **static)`. Compiled code is shared
        between worlds where the solver allows.
        """
        static["steps"] = self.steps
        # These solvers cannot take a traced world, so they compile anew for each.
        if self.agent.expectation == "exact" or self.agent.risk is not None:
            return jax.jit(functools.partial(function, self.mdp, self.agent, **static))
        return functools.partial(_shared(function, *static), self.mdp, self.agent, **static)

    def gaps(self, reward: Any) -> Array:
        """Return Q under `reward`, less each state's mean over actions, as a flat array [..., N].

        The N entries are the available actions in reachable states, at each time if Q has a time
        axis. Two rewards give the same observed policy exactly when these are equal.
        """
        q = q_values(self.mdp, reward, self.agent, steps=self.steps)
        return _gaps(q, self.seen, np.nonzero(self.seen))

    def slopes(self, reward: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the derivative of Q at `reward` along each of the reward `directions` [n, S, A].

        The result is [n, *Q.shape], with zero for unreachable states and unavailable actions.
        """
        chunk = max(min(len(directions), _AT_ONCE // self.seen.size), 1)
        padded = np.resize(directions, (-(-len(directions) // chunk), chunk, *reward.shape))
        slopes_at = self.compiled(_slopes)
        parts = [np.asarray(slopes_at(reward, x)) for x in padded]
        slopes = np.reshape(parts, (-1, *self.seen.shape))[: len(directions)]
        return np.where(self.seen, slopes, 0)


_AT_ONCE = 10**6
"""How many entries of a Jacobian are computed in one pass."""


def centred(q: Any, seen: np.ndarray) -> Any:
    """Subtract from `q` [..., S, A] each state's mean over the actions in the mask `seen`.

    `q` must be zero outside the mask, and so is the result.
    """
    count = seen.sum(-1, keepdims=True).clip(1).astype(q.dtype)
    return (q - q.sum(-1, keepdims=True) / count) * seen


@compiled
def _where_seen(q: Array, seen: Any) -> Array:
    """Return `q` with zero wherever the mask `seen` is false or `q` is infinite."""
    return jnp.where(seen & ~jnp.isinf(q), q, 0)


@compiled
def _gaps(q: Array, seen: Any, entries: tuple[Array, ...]) -> Array:
    """Return `q` less its mean over the `seen` actions, picked out at the indices `entries`."""
    return gaps_of(q, seen)[..., *entries]


def gaps_of(q: Array, seen: Any) -> Array:
    """Return `q` less each state's mean over its `seen` actions, with zero where it is not seen."""
    return centred(_where_seen(q, seen), seen)


def _slopes(mdp: MDP, agent: Agent, reward: Array, directions: Array, *, steps: Any) -> Array:
    """Return the derivative of the agent's Q at `reward` along each of `directions`, stacked."""
    _, linear = jax.linearize(
        lambda r: _where_seen(q_values(mdp, r, agent, steps=steps), True), reward
    )
    return jax.vmap(linear)(directions)


@functools.cache
def _shared(function: Any, /, *static: str) -> Any:
    """Return `jax.jit(function)` with these static keywords, cached so that callers share it."""
    return jax.jit(function, static_argnames=static)
