"""The term for choices and the moves that followed them, in a world whose dynamics are unknown."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Integer

from irlnx.attributes import Constant
from irlnx.data import Demonstrations
from irlnx.errors import InputError
from irlnx.likelihood.choices import ChoiceTerm
from irlnx.likelihood.reward_functions import PaidIn
from irlnx.likelihood.terms import Term
from irlnx.planning.solvers.base import Solver
from irlnx.pytree import AnyArray, static
from irlnx.worlds import MDP
from irlnx.worlds.beliefs import BELIEVED

_NEVER = -1e4
"""The log-probability of a slot that stands for no outcome. It is finite, as a term needs."""


class Moves:
    """The distinct places to which each state and action of a world can lead.

    A move is usually one transition. If decisions were seen between grid points, it is all those
    that differ only in their continuous variables, since the lottery between two points is the
    grid's device and is never observed.

    Attributes:
        of_transition: The number of the move to which each of the world's transitions belongs.
        first: The number of the first move of each pair s * A + a, and last the number of moves.
    """

    def __init__(self, mdp: MDP) -> None:
        self._mdp = mdp
        keys = self._keys(mdp._pair, mdp._target)
        self._sorted, self.of_transition = np.unique(keys, return_inverse=True)
        self.first = np.searchsorted(self._sorted, np.arange(mdp.available.size + 1) * mdp.n_states)

    def _keys(self, pair: np.ndarray, following: np.ndarray) -> np.ndarray:
        """Return an integer for the move from each pair to each next state."""
        states: Any = self._mdp._states
        if states is not states.on_grid:
            keys = states.keys_at(following)
            is_end = keys < 0
            for x in states.encoding.continuous:
                keys = keys - states.encoding.codes(x.name, keys) * states.encoding.strides[x.name]
            following = np.where(is_end, following, states.positions(keys))
        return np.asarray(pair, np.int64) * self._mdp.n_states + following

    def slots(self, demos: Demonstrations) -> np.ndarray:
        """Return which of its pair's moves followed each decision, or -1 if that was not seen.

        Raise InputError for a step that the world cannot make at any value of its unknowns.
        """
        mdp = self._mdp
        seen = demos._episodes()[0]
        following = seen.next_states()
        pair = seen.state.astype(np.int64) * mdp.n_actions + seen.action
        keys = self._keys(pair, np.maximum(following, 0))
        move = np.minimum(np.searchsorted(self._sorted, keys), len(self._sorted) - 1)
        if (impossible := (following >= 0) & (self._sorted[move] != keys)).any():
            i = impossible.argmax()
            raise InputError(
                f"{demos._place(i)}: the step from {mdp._name(seen.state[i], seen.action[i])} to "
                f"{mdp._states.name(following[i])} has probability zero, so no value of the "
                "unknowns explains it. Add that outcome to step, or split the episode there."
            )
        return np.where(following >= 0, move - self.first[pair], -1)

    def check_endings(self, demos: Demonstrations) -> None:
        """Raise InputError if an episode stops where the data do not say whether it ended.

        To leave such steps out would count only the survivors, and so bias the chance of ending.
        """
        mdp = self._mdp
        seen = demos._episodes()[0]
        is_over = ~mdp.available[:, : mdp.n_actions - mdp._states.has_final].any(1)
        last = np.flatnonzero((np.diff(seen.episode, append=-1) != 0) & (seen.next_states() < 0))
        pair = seen.state[last].astype(np.int64) * mdp.n_actions + seen.action[last]
        outcomes = mdp._matrix_of(np.ones(len(mdp._pair)))[pair].tocoo()
        ends = is_over[outcomes.col]
        if seen.goal is not None:
            values = mdp._states.having(seen.goal_variable)[1]
            ends |= values[outcomes.col] == seen.goal[last][outcomes.row]
        endings = np.bincount(outcomes.row, ends, len(last))
        doubtful = (endings > 0) & (endings < np.bincount(outcomes.row, minlength=len(last)))
        if doubtful.any() and (seen.following is None or (seen.following < 0).all()):
            i = last[doubtful.argmax()]
            names = [f"next_{name}" for name in mdp._states.names if name != "time"]
            raise InputError(
                f"{demos._place(i)}: after {mdp._name(seen.state[i], seen.action[i])} the episode "
                "may have ended or been cut short, and the unknowns cannot be learnt without "
                f"knowing which. Add the columns {names} to the table, with the state in which "
                "each episode ended. Leave them empty where it was cut short."
            )


class ChoiceAndMoveTerm(ChoiceTerm):
    """The part of a likelihood that scores each choice together with the move that followed it.

    An outcome is an action and one of its K moves, so its log-probability is log pi + log P. There
    are two columns for each of the N situations in the data. The second is for decisions whose move
    was not seen, and there each action has one sure outcome.

    Attributes:
        mdp: The world.
        select: Gives the agent's solver in the world with other probabilities.
        moves: The world's `Moves`.
        of_world: The name, first position in the vector and shape of each of the world's parameters
            that the vector has.
        columns: Each situation's position among the solver's own, with any time axis flattened.
        move: The number of each move of each action in each situation, or -1 where it has fewer.
    """

    mdp: Constant = static()
    select: Constant = static()
    moves: Constant = static()
    of_world: tuple[tuple[str, int, tuple[int, ...]], ...] = static()
    columns: Integer[AnyArray, " N"]
    move: Integer[AnyArray, "A K N"]

    @classmethod
    def of(
        cls,
        choices: ChoiceTerm,
        mdp: MDP,
        demos: Demonstrations,
        select: Callable[[Any], Solver],
        of_world: tuple[tuple[str, int, tuple[int, ...]], ...],
    ) -> Self:
        """Return the term for the moves in `demos` as well as their `choices`."""
        moves = Moves(mdp)
        if any(not name.startswith(BELIEVED) for name, *_ in of_world):
            moves.check_endings(demos)
        columns, first = np.unique(_columns(choices, demos), return_index=True)
        state = demos._episodes()[0].state[first]
        pair = state.astype(np.int64) * mdp.n_actions + np.arange(mdp.n_actions)[:, None]
        counts = np.diff(moves.first)[pair]
        slot = np.arange(counts.max())[:, None]
        move = np.where(slot < counts[:, None], moves.first[pair][:, None] + slot, -1)
        return cls(
            choices.reward,
            choices.agent,
            choices.learnt,
            (move[..., 0].size, 2 * len(columns)),
            choices.solver,
            choices.largest_batch,
            Constant(mdp),
            Constant(select),
            Constant(moves),
            of_world,
            columns.astype(np.int32),
            move.astype(np.int32),
        )

    def indices(self, evidence: Demonstrations) -> np.ndarray:
        column = np.searchsorted(self.columns, _columns(self, evidence))
        slot = self.moves.value.slots(evidence)
        row = evidence._episodes()[0].action * self.move.shape[1] + np.maximum(slot, 0)
        return np.ravel_multi_index((row, column + (slot < 0) * len(self.columns)), self.shape)

    def counts(self, evidence: Demonstrations) -> Float[np.ndarray, " outcomes"]:
        return Term.counts(self, evidence)

    def log_likelihood(self, counts: Float[Array, "outcomes columns"], params: Array) -> Array:
        return Term.log_likelihood(self, counts, params)

    @property
    def _allowed(self) -> Bool[AnyArray, "outcomes columns"]:
        offered = self._in_columns(self.solver.allowed)[:, None]
        is_first = np.arange(self.move.shape[1])[:, None] == 0
        both = jnp.broadcast_arrays(offered & (self.move >= 0), offered & is_first)
        return jnp.concatenate(both, -1).reshape(self.shape)

    def _in_columns(self, table: Any) -> Any:
        """Pick the situations out of one of the solver's arrays [(T,) A, S], as an array [A, N]."""
        time, state = jnp.divmod(self.columns, table.shape[-1])
        return table[:, state] if table.ndim == 2 else table[time, :, state].T

    def _policy_and_logits(self, params: Float[Array, "*B P"]) -> tuple[Array, Array]:
        """Return log pi + log P, and beta * Q + log P, for each outcome."""
        if params.ndim > 1:  # Each member of the batch has a world of its own.
            return jax.vmap(self._policy_and_logits, out_axes=-1)(params)
        values = {
            name: params[first : first + math.prod(shape)].reshape(shape)
            for name, first, shape in self.of_world
        }
        world = self.mdp.value._with_params(values)
        solver = self.solver.with_dynamics_of(self.select.value(world)) if values else self.solver
        reward = PaidIn(self.reward, world._planned_in)
        tables = ChoiceTerm._policy_and_logits(self._with(solver=solver, reward=reward), params)

        moves = self.moves.value
        chances = jnp.asarray(world._probability, params.dtype)
        chances = jax.ops.segment_sum(
            chances, moves.of_transition.astype(np.int32), moves.first[-1]
        )
        log_moves = jnp.log(jnp.maximum(chances[self.move], jnp.finfo(params.dtype).tiny ** 0.4))
        log_moves = jnp.concatenate([log_moves, jnp.zeros_like(log_moves)], -1)

        def joint(table: Array) -> Array:
            by_choice = jnp.tile(self._in_columns(table), 2)[:, None]
            return jnp.where(self._allowed, (by_choice + log_moves).reshape(self.shape), _NEVER)

        return joint(tables[0]), joint(tables[1])

    @property
    def separable(self) -> bool:
        return False


def _columns(term: ChoiceTerm, demos: Demonstrations) -> np.ndarray:
    """Return each decision's column among the solver's, with any time axis flattened."""
    *time, _, column = term.solver.indices(demos)
    if not time:
        return column
    return time[0].astype(np.int64) * term.solver.allowed.shape[-1] + column
