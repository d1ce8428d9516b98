"""Other probabilities, which may be traced, on the transitions that a world already has."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from irlnx.errors import InputError
from irlnx.kernels.dynamics import Dynamics
from irlnx.pytree import is_traced
from irlnx.worlds import checks, labelled

if TYPE_CHECKING:
    from irlnx.worlds.tabular import MDP


def fields(mdp: "MDP", given: Any) -> dict[str, Any]:
    """Return, by name, the fields that `mdp` needs to have the new probabilities `given`.

    `given` has a probability for each stored transition, and may be traced. The values are checked
    and normalised. `MDP.with_probabilities` copies the world with these fields.
    """
    if is_traced(mdp._pair):
        raise InputError(
            "with_probabilities lays the world out before tracing. Close over the MDP rather than "
            "passing it as an argument to jit."
        )
    chances, _ = labelled.by_transition(mdp, given, "An array of probabilities")
    if chances.ndim > 1:
        raise InputError(f"A world takes one set of probabilities, not {chances.shape}; use vmap.")
    traced = is_traced(chances)
    chances = _traced(mdp, chances) if traced else _checked(mdp, np.asarray(chances, np.float64))

    def filled(leaf: np.ndarray) -> Any:
        """Replace the transition numbers in a float `leaf` by those transitions' probabilities."""
        if leaf.dtype.kind != "f":
            return leaf
        if not traced:
            return np.pad(chances, (1, 0))[leaf.astype(np.int32)]
        # Most of a leaf may be padding, which a gather's gradient would visit entry by entry.
        at = np.flatnonzero(leaf).astype(np.int32)
        values = chances[leaf.ravel()[at].astype(np.int32) - 1]
        empty = jnp.zeros(leaf.size, chances.dtype)
        return empty.at[at].set(values, unique_indices=True).reshape(leaf.shape)

    # Storage follows only the pattern, so a world of entry numbers shows where each entry goes.
    numbers = mdp._matrix_of(np.arange(len(chances)) + 1.0)
    layout = Dynamics.from_csr(numbers, mdp.available, mdp._structure.heights)
    return {
        "_listed": mdp._edges._with(probability=chances),
        "_dynamics": jax.tree.map(filled, layout),
        "_structure": mdp._structure.reweighted(None if traced else mdp._matrix_of(chances)),
    }


def _checked(mdp: "MDP", chances: np.ndarray) -> np.ndarray:
    """Normalise a probability for each transition of `mdp`, within each state and action.

    Raise InputError if one of `chances` is negative or not finite, or a sum is not close to 1.
    """
    checks.check_probabilities(chances, lambda row: f"The probability of transition {row}")
    sums = np.bincount(mdp._pair, chances)[mdp._pair]
    wrong = np.abs(sums - 1) > checks.SUM_TOLERANCE
    if wrong.any():
        row = wrong.argmax()
        raise InputError(
            f"The probabilities from {mdp._name(*divmod(mdp._pair[row], mdp.n_actions))} sum to "
            f"{sums[row]:.8g} over this world's transitions, not 1. Normalise them, or for other "
            "transitions build a new world."
        )
    return checks.normalised(chances, sums)


def _traced(mdp: "MDP", chances: Any) -> Any:
    """Normalise a traced probability for each transition of `mdp`, within each state and action.

    Traced code cannot raise, so the result is all NaN if one of `chances` is negative or a sum is
    not close to 1.
    """
    # A copy, since JAX remembers the width that it gave an array's integers in another precision.
    pair = np.array(mdp._pair, np.int32)
    sums = jax.ops.segment_sum(chances, pair, mdp.available.size)[pair]
    valid = jnp.all((chances >= 0) & (jnp.abs(sums - 1) <= checks.SUM_TOLERANCE))
    return chances / sums * jnp.where(valid, 1, jnp.nan).astype(chances.dtype)
