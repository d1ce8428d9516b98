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
    """Where some policy can make a decision: a bool [steps, S], or [S] for any time."""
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
    """One agent, watched for ever in one world.

    Attributes:
        seen: A bool like Q, true for available actions in the (time, state) pairs that can be
            reached.
    """

    def __init__(self, mdp: MDP, agent: Agent, steps: int | None = None) -> None:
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
        """Q where it is seen, and zero elsewhere."""
        return _where_seen(q_values(self.mdp, reward, self.agent, steps=self.steps), self.seen)

    def is_affine(self, reward: Any) -> bool:
        """Whether the rewards that behave as `reward` does form a plane.

        They do if all that later selves play is seen, since Q is then affine in the reward. A naive
        agent's plans are not seen, and a certainty equivalent is not linear.
        """
        agent, discount = self.agent, as_discounting(self.agent).discount
        if not isinstance(discount, Discount) or agent.belief is not None:
            return False
        if faces_risk(self.mdp, agent):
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
        """Whether Q, where it is seen, is one to one with the reward there.

        Each state must be seen at one time at most. Its Q is then its reward plus what follows.
        """
        mdp, discount = self.mdp, as_discounting(self.agent).discount
        if not isinstance(discount, Discount) or faces_risk(mdp, self.agent):
            return False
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
        """`function(mdp, agent, *arrays, steps=, **static)` under `jit`, awaiting its arrays."""
        static["steps"] = self.steps
        # These solvers cannot take a traced world, so they compile anew for each.
        if self.agent.expectation == "exact" or self.agent.risk is not None:
            return jax.jit(functools.partial(function, self.mdp, self.agent, **static))
        return functools.partial(_shared(function, *static), self.mdp, self.agent, **static)

    def gaps(self, reward: Any) -> Array:
        """Q less its mean over actions, as [..., N]: all that the policy depends on."""
        q = q_values(self.mdp, reward, self.agent, steps=self.steps)
        return _gaps(q, self.seen, np.nonzero(self.seen))

    def slopes(self, reward: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The derivative of `q` along each of `directions`, [n, S, A]."""
        chunk = max(min(len(directions), _AT_ONCE // self.seen.size), 1)
        padded = np.resize(directions, (-(-len(directions) // chunk), chunk, *reward.shape))
        slopes_at = self.compiled(_slopes)
        parts = [np.asarray(slopes_at(reward, x)) for x in padded]
        slopes = np.reshape(parts, (-1, *self.seen.shape))[: len(directions)]
        return np.where(self.seen, slopes, 0)


_AT_ONCE = 10**6
"""Entries of a Jacobian to compute in one pass."""


def centred(q: Any, seen: np.ndarray) -> Any:
    """`q`, which is zero where not `seen`, less its mean over each state's actions."""
    count = seen.sum(-1, keepdims=True).clip(1).astype(q.dtype)
    return (q - q.sum(-1, keepdims=True) / count) * seen


@compiled
def _where_seen(q: Array, seen: Any) -> Array:
    """Q with zero where not `seen`, and for an infinite score, which no small change alters."""
    return jnp.where(seen & ~jnp.isinf(q), q, 0)


@compiled
def _gaps(q: Array, seen: Any, entries: tuple[Array, ...]) -> Array:
    return gaps_of(q, seen)[..., *entries]


def gaps_of(q: Array, seen: Any) -> Array:
    """Q less its mean over actions where it is `seen`, and zero elsewhere."""
    return centred(_where_seen(q, seen), seen)


def _slopes(mdp: MDP, agent: Agent, reward: Array, directions: Array, *, steps: Any) -> Array:
    _, linear = jax.linearize(
        lambda r: _where_seen(q_values(mdp, r, agent, steps=steps), True), reward
    )
    return jax.vmap(linear)(directions)


@functools.cache
def _shared(function: Any, /, *static: str) -> Any:
    return jax.jit(function, static_argnames=static)
