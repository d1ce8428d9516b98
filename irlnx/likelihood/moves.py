"""The terms that depend on the world's own probabilities: unknown dynamics, and hidden actions."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Integer

from irlnx.attributes import Constant
from irlnx.data import Demonstrations
from irlnx.likelihood.choices import ChoiceTerm
from irlnx.likelihood.paths import Paths
from irlnx.likelihood.reward_functions import PaidIn
from irlnx.likelihood.terms import Hints, Slots, Term
from irlnx.planning.solvers.base import Solver
from irlnx.pytree import AnyArray, Node, static
from irlnx.worlds import MDP
from irlnx.worlds.beliefs import BELIEVED

_NEVER = -1e4
"""The log-probability of a slot that stands for no outcome. It is finite, as a term needs."""


class UnknownWorld(Node):
    """A world whose unknowns are among the parameters of a fit.

    Attributes:
        mdp: The world.
        select: Gives the agent's solver in the world with other probabilities.
        slots: Where the vector of parameters has each of those unknowns.
    """

    mdp: Constant = static()
    select: Constant = static()
    slots: Slots = static()

    def at(self, params: Float[Array, " P"]) -> MDP:
        """Return the world with its unknowns as this vector has them."""
        values = {
            name: params[first : first + math.prod(shape)].reshape(shape)
            for name, first, shape in self.slots
        }
        return self.mdp.value._with_params(values)


class ReplanningTerm(ChoiceTerm):
    """A term for choices, in which the agent plans again for each value of the world's unknowns.

    Attributes:
        unknown: The world, or None if nothing of it is learnt.
    """

    unknown: UnknownWorld | None

    @classmethod
    def around(cls, choices: ChoiceTerm, *fields: Any) -> Self:
        """Return the term that has the fields of `choices`, and then these further `fields`."""
        own = choices.reward, choices.agent, choices.learnt, choices.shape
        return cls(*own, choices.solver, choices.largest_batch, *fields)

    def log_likelihood(self, counts: Float[Array, "outcomes columns"], params: Array) -> Array:
        return Term.log_likelihood(self, counts, params)

    def _policy_and_logits(self, params: Float[Array, "*B P"]) -> tuple[Array, Array]:
        if params.ndim > 1:  # Each member of the batch has a world of its own.
            return jax.vmap(self._policy_and_logits, out_axes=-1)(params)
        if self.unknown is None:
            return self._of_outcomes(*ChoiceTerm._policy_and_logits(self, params), None)
        world = self.unknown.at(params)
        solver = self.solver.with_dynamics_of(self.unknown.select.value(world))
        term = self._with(solver=solver, reward=PaidIn(self.reward, world._planned_in))
        return self._of_outcomes(*ChoiceTerm._policy_and_logits(term, params), world)

    def _of_outcomes(self, log_policy: Array, logits: Array, world: Any) -> tuple[Array, Array]:
        """Turn the solver's log pi and beta * Q into those of the term's outcomes.

        `world` has the unknowns at their present values, or is None if there are none.
        """
        return log_policy, logits

    @property
    def separable(self) -> bool:
        return False


class ChoiceAndMoveTerm(ReplanningTerm):
    """The part of a likelihood that scores each choice together with the move that followed it.

    An action and one of its moves have the log-probability log pi + log P. If the action is hidden,
    those are summed over all the actions that lead to the same state.

    Attributes:
        paths: The `Paths`, which the three arrays of indices below come from.
        choice: Each path's position in the solver's flattened table.
        move: Each path's move, or -1 if it has none.
        outcome: Each path's position in the flattened array of outcomes.
        move_of_transition: The move to which each of the world's transitions belongs.
        probability: The probability of each transition, unless the world is `unknown`.
    """

    paths: Constant = static()
    choice: Integer[AnyArray, " E"]
    move: Integer[AnyArray, " E"]
    outcome: Integer[AnyArray, " E"]
    move_of_transition: Integer[AnyArray, " N"]
    probability: Float[AnyArray, " N"]

    @classmethod
    def of(
        cls, choices: ChoiceTerm, unknown: UnknownWorld | None, mdp: MDP, demos: Demonstrations
    ) -> Self:
        """Return the term for the moves in `demos` as well as their `choices`."""
        paths = Paths(mdp, choices.solver, demos)
        if unknown and any(not name.startswith(BELIEVED) for name, *_ in unknown.slots):
            paths.moves.check_endings(demos)
        indices = paths.choice, paths.move, paths.outcome, paths.moves.of_transition
        fields = Constant(paths), *(x.astype(np.int32) for x in indices), mdp._probability
        return cls.around(choices._with(shape=paths.shape), unknown, *fields)

    @property
    def hints(self) -> Hints:
        found = super().hints
        mixes_actions = bool(np.bincount(self.paths.value.outcome).max() > 1)
        return found._replace(work=found.work + len(self.choice), mixes_actions=mixes_actions)

    def indices(self, evidence: Demonstrations) -> np.ndarray:
        return self.paths.value.indices(evidence)

    def counts(self, evidence: Demonstrations) -> Float[np.ndarray, " outcomes"]:
        return Term.counts(self, evidence)

    @property
    def _allowed(self) -> Bool[Array, "outcomes columns"]:
        is_outcome = jnp.zeros(math.prod(self.shape), bool).at[self.outcome].set(True)
        return is_outcome.reshape(self.shape)

    def _of_outcomes(self, log_policy: Array, logits: Array, world: Any) -> tuple[Array, Array]:
        dtype = log_policy.dtype
        chances = jnp.asarray(self.probability if world is None else world._probability, dtype)
        chances = jax.ops.segment_sum(chances, self.move_of_transition, len(chances))
        log_moves = jnp.log(jnp.maximum(chances[self.move], jnp.finfo(dtype).tiny ** 0.4))
        log_moves = jnp.where(self.move >= 0, log_moves, 0)
        size = math.prod(self.shape)
        allowed = self._allowed.ravel()

        def over_paths(table: Array) -> Array:
            """Return the logsumexp, over each outcome's paths, of `table` plus log P."""
            joint = table.ravel()[self.choice] + log_moves
            top = jax.ops.segment_max(lax.stop_gradient(joint), self.outcome, size)
            total = jax.ops.segment_sum(jnp.exp(joint - top[self.outcome]), self.outcome, size)
            found = jnp.where(allowed, top, _NEVER) + jnp.log(jnp.where(allowed, total, 1))
            return found.reshape(self.shape)

        return over_paths(log_policy), over_paths(logits)

    def in_world(self, world: Any, select: Callable[[Any], Solver]) -> Self:
        return super().in_world(world, select)._with(probability=world._probability)

    @property
    def narrows(self) -> bool:
        return False
