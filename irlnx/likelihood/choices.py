"""The objective for agents' choices."""

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer

from irlnx.agent import Agent
from irlnx.aggregators import Sum
from irlnx.data import Demonstrations
from irlnx.discounts import Exponential
from irlnx.kernels.actions import stack
from irlnx.kernels.backups import finite
from irlnx.likelihood.curvature import Curvature, Pieces, differentiate, gram
from irlnx.likelihood.objective import LARGEST_BATCH, Objective
from irlnx.likelihood.parameters import Layout
from irlnx.planning.arguments import Reward, expected_reward
from irlnx.planning.likelihood import total_log_probability
from irlnx.planning.running import members_that_fit, sized
from irlnx.planning.solvers.base import QAtTime, Solver
from irlnx.planning.solvers.sampled import AtObservations
from irlnx.pytree import AnyArray, Node, each_channel, static
from irlnx.rewards import Linear, RewardModel, Tabular
from irlnx.worlds import MDP

_FILLS_A_CORE = 2048
"""Pairs of a state and an action beyond which one solve keeps a CPU core busy."""

_CERTAIN, _EXTREME = 20.0, 1e15
"""Log-odds beyond which a choice is as good as certain, and the most that they are scaled by."""

_ENDINGS = (0.1, 0.02)
"""The chances of ending at each step with which a fit in a sampled world is first made easier."""


class _ByName(Node):
    """A reward model, as a function of the vector of parameters; in some `states`, or in all."""

    model: RewardModel
    layout: Layout = static()
    states: Integer[AnyArray, " K"] | None = None

    def __call__(self, params: Float[Array, "*B P"]) -> Reward:
        if params.ndim > 1:
            return jax.vmap(self)(params)
        reward = self.model(self.layout.unpack(params))
        if self.states is None:
            return reward
        return each_channel(lambda x: jnp.asarray(expected_reward(x))[self.states], reward)

    def in_states(self, states: Integer[AnyArray, " K"]) -> Self:
        model = self.model._in_states(states)
        return self._with(states=states) if model is None else self._with(model=model)


class _Weighted(Node):
    """A linear reward that knows its weights by position, so that no name is compiled in."""

    features: Float[AnyArray, "S A F"]
    entries: tuple[int, ...] = static()

    def __call__(self, params: Float[Array, "*B P"]) -> Reward:
        count = len(self.entries)
        leading = self.entries == tuple(range(count))
        weights = params[..., slice(count) if leading else np.array(self.entries)]
        if params.ndim == 1:
            return jnp.sum(self.features * weights, -1)
        # With the batch last, as the kernels have it, so that no transpose is left.
        return jnp.einsum("saf,fb->asb", self.features, weights.T, precision="highest").T

    def in_states(self, states: Integer[AnyArray, " K"]) -> Self:
        return self._with(features=self.features[states])


class ChoiceModel(Node):
    """One agent's choice probabilities in one world, as a function of a fit's parameters.

    Attributes:
        solver: What finds the agent's Q.
        reward: The reward, from the parameters.
        agent: The agent, with the values of its parameters that are not learnt.
        learnt: The name, first entry and shape of each of the others.
        shape: That of its counts, [(T,) A, S].
        largest_batch: How many fits of it there is memory for at once.
    """

    solver: Solver
    reward: _ByName | _Weighted
    agent: Agent
    learnt: tuple[tuple[str, int, tuple[int, ...]], ...] = static()
    shape: tuple[int, ...] = static()
    largest_batch: int = static()

    @classmethod
    def of(
        cls,
        mdp: MDP,
        solver: Solver,
        model: RewardModel,
        agent: Agent,
        layout: Layout,
        learnt: dict[str, str],
        dtype: np.dtype,
    ) -> Self:
        """From a bound reward model. `learnt` maps names in `layout` to the agent's own."""
        entries = layout.unpack(np.arange(layout.size))
        reward: _ByName | _Weighted
        if type(model) is Linear and model._mdp is None:
            padded = solver.padded()
            added = (0, padded.world.n_states - solver.world.n_states)
            solver = padded
            features = (
                np.pad(model.features, (added, (0, 0), (0, 0))) if any(added) else model.features
            )
            reward = _Weighted(features, tuple(int(entries[name]) for name in model.names))
        else:
            reward = _ByName(model._unlabelled() if type(model) is Tabular else model, layout)
        places = [
            (name, int(entries[key].min()), entries[key].shape) for key, name in learnt.items()
        ]
        shape = (solver.times or 0, *solver.allowed.shape[-2:])[solver.times is None :]
        most = members_that_fit(mdp, solver, agent, dtype.itemsize, 0, gradient=True)
        return cls(solver, reward, agent, tuple(places), shape, min(most, LARGEST_BATCH))

    @property
    def anneals(self) -> bool:
        """Whether it has a maximum to smooth. A temperature does nothing to an attitude to risk."""
        if self.agent.risk is None:
            return not self.solver.smooth(self.agent)
        return self._has_later_selves and not self.solver.backup.smooth

    @property
    def has_jumps(self) -> bool:
        """Whether Q jumps where a later self, who wants something else, changes its mind."""
        agent = self.agent
        if agent.stance != "sophisticated" or self.solver.backup.smooth or not self.anneals:
            return False
        return agent.belief is not None or not isinstance(agent.discount, Exponential | Sum)

    @property
    def _has_later_selves(self) -> bool:
        return self.solver.steps > 1 or self.solver.iterates

    def flat(self, counts: Float[np.ndarray, "*T A S"]) -> Float[np.ndarray, " N"]:
        """The solver's counts, padded like its world and laid flat."""
        padded = np.zeros(self.shape)
        padded[tuple(map(slice, counts.shape))] = counts
        return padded.ravel()

    def flat_indices(self, demos: Demonstrations) -> np.ndarray:
        """Where each decision is counted, among the flat counts."""
        return np.ravel_multi_index(self.solver.indices(demos), self.shape)

    def in_states(self, states: Integer[AnyArray, " K"] | None) -> Self:
        """The model of these states alone, for a `separable` solver; or given None, of all."""
        if states is None:
            return self
        solver, reward = self.solver.in_states(states), self.reward.in_states(states)
        return self._with(solver=solver, reward=reward, shape=(self.shape[0], len(states)))

    def reward_and_agent(self, params: Float[Array, "*B P"]) -> tuple[Reward, Agent]:
        """The reward and the agent at these parameters, which may have one batch axis."""
        reward = jax.tree.map(lambda x: jnp.asarray(x, params.dtype), self.reward(params))
        values = {
            name: params[..., first : first + math.prod(shape)].reshape(params.shape[:-1] + shape)
            for name, first, shape in self.learnt
        }
        return reward, self.agent._with_params(values)

    def log_likelihood(self, counts: Float[Array, "*T A S"], params: Array) -> Float[Array, "*B"]:
        """That of these counts, or NaN where the solve fails."""
        return total_log_probability(self.solver, counts, *self.reward_and_agent(params))[0]

    def predict(self, params: Float[Array, "*B P"]) -> tuple[Array, Array]:
        """log pi and beta * Q, shaped like its counts, with any batch axis last."""

        def observe(now: QAtTime) -> tuple[Array, Array]:
            log_policy = stack(now.choices.log_policy)
            return log_policy, now.beta * finite(stack(now.q.table))

        (log_policy, logits), status = self.solver.solve(*self.reward_and_agent(params), observe)
        return status.nan_if_failed(log_policy), logits

    def curvature(self, counts: Float[Array, "*T A S"], params: Array, hessian: bool) -> Curvature:
        """As `Objective.curvature`, with expectations over the actions of each visited state."""
        (log_policy, _), (scores, logits), second = differentiate(
            self.predict, counts, params, hessian
        )
        allowed = self.solver.allowed.astype(counts.dtype)
        visits = counts.sum(-2, keepdims=True) * allowed
        # A state with one huge feature must not drown what the others show.
        extreme = jnp.max(-log_policy * allowed, -2, keepdims=True) / _CERTAIN
        even = visits / allowed.sum(-2, keepdims=True) / jnp.clip(extreme, 1, _EXTREME) ** 2
        mean = (scores * allowed).sum(-2, keepdims=True) / allowed.sum(-2, keepdims=True)
        # A situation is numbered as the outcome of taking its first action.
        outcomes = jnp.arange(counts.size).reshape(counts.shape)
        situation = jnp.broadcast_to(outcomes[..., :1, :], counts.shape).ravel()
        return Curvature(
            (scores * counts).reshape(len(params), -1).sum(1),
            second,
            gram(scores, counts),
            gram(scores, visits * jnp.exp(log_policy)),
            gram(scores - mean, even),
            (even * logits**2).reshape(len(params), -1).sum(1),
            scores.reshape(len(params), -1),
            pieces=Pieces(None, (allowed * jnp.exp(log_policy)).ravel(), situation, situation),
        )


class ChoiceLikelihood(Objective):
    """The choices under several models that share parameters, with their counts end to end."""

    models: tuple[ChoiceModel, ...]

    def _with_their_counts(self) -> list[tuple[ChoiceModel, Any]]:
        ends = np.cumsum([math.prod(model.shape) for model in self.models]).tolist()
        return [
            (model, self.counts[end - math.prod(model.shape) : end].reshape(model.shape))
            for model, end in zip(self.models, ends, strict=True)
        ]

    def _with_solvers(self, change: Any) -> Self:
        return self._with(models=tuple(x._with(solver=change(x.solver)) for x in self.models))

    def log_probabilities(self, params: Float[Array, " P"]) -> Float[Array, " N"]:
        return jnp.concatenate([model.predict(params)[0].ravel() for model in self.models])

    def log_likelihood(self, params: Float[Array, " P"]) -> Float[Array, ""]:
        totals = [x.log_likelihood(counts, params) for x, counts in self._with_their_counts()]
        return sum(totals[1:], totals[0])

    def curvature(self, params: Float[Array, " P"], hessian: bool) -> Curvature:
        parts: list[Any] = [
            x.curvature(counts, params, hessian) for x, counts in self._with_their_counts()
        ]
        sums = (x._replace(scores=None, pieces=None) for x in parts)
        firsts = np.cumsum([0, *(x.scores.shape[1] for x in parts[:-1])]).tolist()
        situation = jnp.concatenate(
            [x.pieces.situation + n for x, n in zip(parts, firsts, strict=True)]
        )
        chances = jnp.concatenate([x.pieces.weight for x in parts])
        return jax.tree.map(lambda *x: sum(x[1:], x[0]), *sums)._replace(
            scores=jnp.concatenate([x.scores for x in parts], 1),
            pieces=Pieces(None, chances, situation, situation),
        )

    def minibatch(self, outcomes: Integer[Array, " n"], weight: Array) -> Self:
        model, count = self.models[0], len(outcomes)
        action, column = jnp.divmod(outcomes, model.shape[-1])
        if len(self.models) > 1 or (narrowed := model.solver.minibatch(column)) is None:
            return super().minibatch(outcomes, weight)
        solver, states = narrowed
        shape, reward = (model.shape[0], count), model.reward.in_states(states)
        counts = weight * jax.nn.one_hot(action, shape[0], dtype=self.counts.dtype, axis=0)
        model = model._with(solver=solver, reward=reward, shape=shape)
        return self._with(counts=counts.ravel(), held_out=None, models=(model,))

    @property
    def two_sided(self) -> bool:
        return any(getattr(model.agent.risk, "_sharp", False) for model in self.models)

    @property
    def smooth(self) -> bool:
        return all(model.solver.smooth(model.agent) for model in self.models)

    @property
    def has_kinks(self) -> bool:
        # A regression is cut to the range of the values, and a network may have ReLUs.
        sampled = any(isinstance(model.solver, AtObservations) for model in self.models)
        return super().has_kinks or sampled or bool(self.space.nuisance)

    @property
    def anneals(self) -> bool:
        return any(model.anneals for model in self.models)

    @property
    def keeps_kinks(self) -> bool:
        return super().keeps_kinks or (self.two_sided and not self.smooth)

    @property
    def has_jumps(self) -> bool:
        return any(model.has_jumps for model in self.models)

    @property
    def rugged(self) -> bool:
        has_steps = any(x.has_jumps and x.agent.belief is not None for x in self.models)
        return has_steps or (self.two_sided and not self.smooth)

    def smoothed(self, temperature: Float[Array, ""]) -> Self:
        return self._with_solvers(lambda solver: solver.smoothed(temperature))

    @property
    def exact_at_zero(self) -> bool:
        return all(model.solver.exact_at_zero for model in self.models)

    @property
    def work(self) -> float:
        return sum(model.solver.work() for model in self.models)

    def easier(self) -> list[Self]:
        if not any(_may_fold(model.solver) for model in self.models):
            return []
        return [self._with_solvers(functools.partial(_ending, x)) for x in _ENDINGS]

    def sized(self, members: int) -> Self:
        return self._with_solvers(lambda solver: sized(solver, members))

    @property
    def gains_from_batching(self) -> bool:
        return not any(
            model.solver.iterates or math.prod(model.shape[-2:]) > _FILLS_A_CORE
            for model in self.models
        )

    @property
    def largest_batch(self) -> int:
        return min(model.largest_batch for model in self.models)


def _may_fold(solver: Solver) -> bool:
    """Whether it seeks a regression's fixed point, of which there may be several."""
    return isinstance(solver, AtObservations) and solver.iterates and not solver.regression.linear


def _ending(chance: float, solver: Any) -> Solver:
    """Return the solver with this further chance of ending at each step, if it `_may_fold`."""
    if not _may_fold(solver):
        return solver
    return solver.with_regression(solver.regression.ending(chance))
