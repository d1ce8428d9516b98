"""The term for an agent's observed choices: the log of its policy, for each state and action."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer

from irlnx.aggregators import Sum
from irlnx.discounts import Exponential
from irlnx.kernels.actions import stack
from irlnx.kernels.backups import finite
from irlnx.likelihood.curvature import Curvature, Pieces, differentiate, from_scores, gram
from irlnx.likelihood.terms import Hints, Term
from irlnx.parameters import Range
from irlnx.planning.likelihood import total_log_probability
from irlnx.planning.running import sized
from irlnx.planning.solvers.base import QAtTime, Solver
from irlnx.pytree import AnyArray, static

_FILLS_A_CORE = 2048
"""Pairs of a state and an action beyond which one solve keeps a CPU core busy."""

_CERTAIN = 20.0
"""The log-odds beyond which a choice is as good as certain."""

_EXTREME = 1e15
"""The most by which a state's log-odds are scaled down, when identification is judged."""

_MOST_AT_ONCE = 2**23
"""About the most values of nodes whose derivatives are held at once."""


class ChoiceTerm(Term):
    """The part of a likelihood that scores one agent's observed choices in one world.

    They are of actions in states or, with a solver for a rater, of segments in comparisons.

    Attributes:
        solver: What finds the agent's Q.
        largest_batch: How many gradients of the term there is memory for at once.
    """

    solver: Solver
    largest_batch: int = static()

    @property
    def hints(self) -> Hints:
        """What an optimiser should know: the cost of a solve, and whether Q has kinks or jumps."""
        agent, solver = self.agent, self.solver
        smooth = solver.smooth(agent)
        anneals = not smooth
        if agent.risk is not None:  # A temperature smooths later selves, and not a risk measure.
            anneals = (solver.steps > 1 or solver.iterates) and not solver.backup.smooth
        # Q jumps where a later self, who wants something else, changes its mind.
        selves_disagree = agent.belief is not None or not isinstance(
            agent.discount, Exponential | Sum
        )
        foresees_a_max = agent.stance == "sophisticated" and anneals and not solver.backup.smooth
        has_jumps = foresees_a_max and selves_disagree
        two_sided = getattr(agent.risk, "_sharp", False)
        is_large = (
            solver.iterates or solver.is_situated or math.prod(self.shape[-2:]) > _FILLS_A_CORE
        )
        return Hints(
            work=solver.work(),
            largest_batch=self.largest_batch,
            gains_from_batching=not is_large,
            smooth=smooth,
            exact_at_zero=solver.exact_at_zero,
            anneals=anneals,
            has_kinks=not smooth or self.regression is not None,  # A regression is clipped.
            keeps_kinks=two_sided and not smooth,
            two_sided=two_sided,
            has_jumps=has_jumps,
            rugged=(has_jumps and agent.belief is not None) or (two_sided and not smooth),
        )

    @property
    def may_diverge(self) -> bool:
        return self.solver.iterates and bool(np.any(self.agent.params.get("gamma", 0) == 1))

    def indices(self, evidence: Any) -> np.ndarray:
        return np.ravel_multi_index(self.solver.indices(evidence), self.shape)

    def counts(self, evidence: Any) -> Float[np.ndarray, " outcomes"]:
        return self.flat(self.solver.counts(evidence))

    def flat(self, counts: Float[np.ndarray, "*T A S"]) -> Float[np.ndarray, " outcomes"]:
        """Pad an array of choice counts with zeros to the term's `shape`, and flatten it.

        The padding is for any dummy states that the solver has added to the world.
        """
        padded = np.zeros(self.shape)
        padded[tuple(map(slice, counts.shape))] = counts
        return padded.ravel()

    def log_probabilities(self, params: Float[Array, "*B P"]) -> Array:
        """Solve for the agent's policy at `params`, and return log pi [(T,) A, S, *B].

        It is NaN for any vector of parameters at which the solve fails.
        """
        return self._policy_and_logits(params)[0]

    def log_likelihood(self, counts: Float[Array, "*T A S"], params: Array) -> Float[Array, "*B"]:
        reward, agent = self.reward_at(params), self.agent_at(params)
        return total_log_probability(self.solver, counts, reward, agent)[0]

    def _policy_and_logits(self, params: Float[Array, "*B P"]) -> tuple[Array, Array]:
        """Solve for the agent at `params`, and return log pi and beta * Q, each [(T,) A, S, *B].

        A failed solve makes log pi NaN.
        """

        def observe(now: QAtTime) -> tuple[Array, Array]:
            """Return log pi and beta * Q at one time step, each with the actions stacked."""
            return stack(now.choices.log_policy), now.beta * finite(stack(now.q.table))

        reward, agent = self.reward_at(params), self.agent_at(params)
        (log_policy, logits), status = self.solver.solve(reward, agent, observe)
        return status.nan_if_failed(log_policy), logits

    @property
    def _allowed(self) -> Any:
        """The mask of the outcomes that can occur, which broadcasts to the term's `shape`."""
        return self.solver.allowed

    def curvature(self, counts: Float[Array, "*T A S"], params: Array, hessian: bool) -> Curvature:
        (log_policy, _), (scores, logits), second = differentiate(
            self._policy_and_logits, counts, params, hessian, self.largest_batch
        )
        allowed = self._allowed.astype(counts.dtype)
        visits = counts.sum(-2, keepdims=True) * allowed
        # A state with one huge feature must not drown what the others show.
        extreme = jnp.max(-log_policy * allowed, -2, keepdims=True) / _CERTAIN
        even = visits / allowed.sum(-2, keepdims=True) / jnp.clip(extreme, 1, _EXTREME) ** 2
        mean = (scores * allowed).sum(-2, keepdims=True) / allowed.sum(-2, keepdims=True)
        # A situation is numbered as the outcome of taking its first action.
        outcomes = jnp.arange(counts.size).reshape(counts.shape)
        situation = jnp.broadcast_to(outcomes[..., :1, :], counts.shape).ravel()
        return Curvature(
            gradient=(scores * counts).reshape(len(params), -1).sum(1),
            hessian=second,
            outer=gram(scores, counts),
            fisher=gram(scores, visits * jnp.exp(log_policy)),
            design=gram(scores - mean, even),
            effect=(even * logits**2).reshape(len(params), -1).sum(1),
            scores=scores.reshape(len(params), -1),
            pieces=Pieces(None, (allowed * jnp.exp(log_policy)).ravel(), situation, situation),
        )

    @property
    def separable(self) -> bool:
        return self.solver.separable

    @property
    def narrows(self) -> bool:
        return self.solver.narrows

    @property
    def suits_minibatches(self) -> bool:
        return self.narrows and self.solver.suits_minibatches

    def depends_on(self, world: Any) -> bool:
        return super().depends_on(world) and not self.separable

    def in_columns(self, columns: Integer[AnyArray, " K"]) -> Self:
        """Return the term that scores choices in only K states, so that it costs less.

        In a sampled world they are K of the distinct observations at which choices were made, and
        for preferences they are K choices among segments.
        """
        solver, states = self.solver.narrowed(columns)
        reward = self.reward if states is None else self.reward.in_states(states)
        return self._with(solver=solver, reward=reward, shape=(self.shape[0], len(columns)))

    def agent_ranges(self, margin: float) -> dict[str, Range]:
        return self.solver.ranges(self.agent, margin)

    def smoothed(self, temperature: Float[Array, ""]) -> Self:
        """Return the term in which the agent plans with soft maxima at `temperature`."""
        return self._with(solver=self.solver.smoothed(temperature))

    def sized(self, members: int) -> Self:
        return self._with(solver=sized(self.solver, members))

    def easier(self, chance: float) -> Self:
        """Return the term in which each step has a further `chance` of ending the episode.

        A fit starts from it to avoid spurious fixed points. Only a sampled world with a nonlinear
        regression, solved by iteration, has those, so any other term is returned as it is.
        """
        # Only the fixed point of a regression that is not linear can have several solutions.
        if self.regression is None or self.regression.linear or not self.solver.iterates:
            return self
        return self.with_regression(self.regression.ending(chance))

    def in_world(self, world: Any, select: Callable[[Any], Solver]) -> Self:
        """Return the term with the transition probabilities of `world`, which may be traced.

        `world` is the term's own MDP but for those probabilities. `select(world)` gives the agent's
        solver there, from which the new expectation over next states is taken.
        """
        solver = self.solver.with_dynamics_of(select(world))
        return super().in_world(world, select)._with(solver=solver)

    @property
    def regression(self) -> Any:
        return self.solver.regression

    def with_regression(self, regression: Any) -> Self:
        return self._with(solver=self.solver.with_regression(regression))


class DensityTerm(ChoiceTerm):
    """The part of a likelihood that scores continuous actions, each by its log density."""

    @property
    def hints(self) -> Hints:
        """What an optimiser should know. A density has a cap, which is a kink."""
        return super().hints._replace(has_kinks=True)

    def curvature(self, counts: Float[Array, "1 N"], params: Array, hessian: bool) -> Curvature:
        _, (scores, logits), second = differentiate(
            self._policy_and_logits, counts, params, hessian, self._directions_at_once
        )
        found = from_scores(scores[:, 0], counts[0], second)
        return found._replace(effect=jnp.sum(jnp.sign(counts) * logits**2, (1, 2)))

    @property
    def _directions_at_once(self) -> int:
        """The `largest_batch` of `differentiate`, which knows nothing of the nodes' number."""
        return min(self.largest_batch, max(_MOST_AT_ONCE // int(self.solver.work()), 2))
