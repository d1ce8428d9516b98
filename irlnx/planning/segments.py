"""Segments of behaviour, padded to one length, as indices into a table such as the reward."""

from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float, Integer

from irlnx import memory
from irlnx.data import Demonstrations
from irlnx.errors import InputError
from irlnx.pytree import AnyArray, Node

_BYTES_PER_STEP = 40
"""About how much memory it takes to lay out one step."""


class Segments(Node):
    """The steps of n segments of up to T steps. A shorter one is filled up with its first.

    Attributes:
        column: The column of the table [A, S] that each step reads, such as its state.
        action: Each step's action. A continuous one has the nodes around it, on a first axis.
        length: How many steps each segment has.
        transition: For a reward by transition, each step's position among the world's, or -1 where
            its expectation is all there is to know. It is None for a reward by state and action.
        shares: The weights by which those nodes are interpolated, if the actions are continuous.
    """

    column: Integer[AnyArray, "T n"]
    action: Integer[AnyArray, "*nodes T n"]
    length: Integer[AnyArray, " n"]
    transition: Integer[AnyArray, "T n"] | None = None
    shares: Float[AnyArray, "nodes T n"] | None = None

    @classmethod
    def of(cls, episode: np.ndarray, used: np.ndarray, *by_step: Any) -> Self:
        """Lay out the episodes in the mask `used`, given each step's `episode`.

        `by_step` has each step's column and action, and perhaps its transition.
        """
        lengths = np.bincount(episode)
        firsts = (np.cumsum(lengths) - lengths)[used]
        lengths = lengths[used].astype(np.int32)
        what = f"Padding {len(lengths):,} segments to {lengths.max():,} steps"
        remedy = "Fit the longest as a set of their own, in a list with the others."
        memory.require(_BYTES_PER_STEP * len(lengths) * float(lengths.max()), what, remedy, True)
        times = np.arange(lengths.max())[:, None]
        rows = firsts + np.where(times < lengths, times, 0)
        column, action, *transition = (np.asarray(x, np.int32)[rows] for x in by_step)
        return cls(column, action, lengths, *transition)

    @classmethod
    def of_rewards(
        cls, mdp: Any, segments: Demonstrations, used: np.ndarray, by_transition: bool
    ) -> Self:
        """Lay out where the reward of each step lies, for the segments in the mask `used`.

        A segment that runs to a final payment gets that step too. Raise InputError if that, or a
        reward `by_transition`, depends on where a segment led and the data do not say.
        """
        seen = segments._episodes()[0]
        if seen.values is not None:
            return cls._of_continuous(mdp, seen, used, by_transition)
        steps = [seen.episode, seen.state, seen.action]
        by_transition = by_transition and mdp._has_random_outcomes
        if not (by_transition or mdp._states.has_final):
            return cls.of(steps[0], used, *steps[1:])
        pair = seen.state.astype(np.int64) * mdp.n_actions + seen.action
        following = _next_states(mdp, segments, pair, used[seen.episode], by_transition)
        if by_transition:
            steps.append(mdp._transitions_between(pair, following))
        if mdp._states.has_final:
            before = np.flatnonzero((following >= 0) & mdp.available[following, -1])
            final = [seen.episode[before], following[before], mdp.n_actions - 1, -1]
            steps = [np.insert(x, before + 1, y) for x, y in zip(steps, final, strict=False)]
        return cls.of(steps[0], used, *steps[1:])

    @classmethod
    def _of_continuous(cls, mdp: Any, seen: Any, used: np.ndarray, by_transition: bool) -> Self:
        """Lay out the nodes from which the rewards of the decisions `seen` are interpolated."""
        if by_transition or mdp._states.has_final:
            mdp._check_discrete("Rating segments by where they led")
        numbered = cls.of(seen.episode, used, seen.state, np.arange(len(seen.state)))
        nodes, shares = (x[:, numbered.action] for x in mdp._box.stencil(seen.values))
        return numbered._with(action=nodes, shares=shares)

    def positions(self, n_columns: int) -> Integer[AnyArray, "*nodes T n"]:
        """Return each step's position in a flattened table [A, `n_columns`]."""
        return self.action * n_columns + self.column

    def only(self, segments: Integer[AnyArray, " m"]) -> Self:
        """Return the segments at these positions, which may be traced."""
        return jax.tree.map(lambda x: x[..., segments], self)


def _next_states(
    mdp: Any, segments: Demonstrations, pair: np.ndarray, is_used: np.ndarray, by_transition: bool
) -> np.ndarray:
    """Return where each step led, if that was seen or is certain, and otherwise -1.

    Raise InputError if it is unknown for a step that `is_used`, and the reward may depend on it.
    """
    following = segments._episodes()[0].next_states()
    unknown = np.flatnonzero((following < 0) & is_used)
    outcomes = mdp._numbered[pair[unknown]].tocoo()
    is_sure = np.bincount(outcomes.row, minlength=len(unknown)) == 1
    following[unknown[outcomes.row]] = np.where(is_sure[outcomes.row], outcomes.col, -1)
    may_end = np.bincount(outcomes.row, mdp._is_over[outcomes.col], len(unknown)) > 0
    matters = ~is_sure & (may_end | by_transition)
    if matters.any():
        columns = [f"next_{name}" for name in mdp._states.names if name != "time"]
        raise InputError(
            f"{segments._place(unknown[matters.argmax()])} of the segments: the reward depends on "
            f"where this last step led, and the data do not say. Add the columns {columns} to "
            "their table, and read it with next_state=True."
        )
    return following
