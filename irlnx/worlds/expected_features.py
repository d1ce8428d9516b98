"""Arrays that are an expectation over the next state, and remember each transition's own value."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from irlnx.worlds.tabular import MDP
from irlnx.worlds.transition_reward import TransitionReward, averaged


class ExpectedFeatures(np.ndarray):
    """A NumPy array of features averaged over the next state, which keeps each transition's too.

    It is features [S, A, F], or a reward [S, A] made of them. An agent with an aggregator or a risk
    cares what each step pays, and not only what it pays on average. So reward models and planners
    use `by_transition`. It survives picking, joining and summing features, and arithmetic that is
    linear in them. Anything else gives only the expectation, as `numpy.asarray` does. The array's
    own entries are always those of plain NumPy.
    """

    mdp: MDP
    by_transition: Float[np.ndarray, "N *F"] | None = None

    @classmethod
    def of(
        cls, mdp: MDP, by_transition: Float[np.ndarray, "N *F"], expected: Any = None
    ) -> "ExpectedFeatures":
        """Return the features that have these values for each of the world's N transitions.

        They are averaged over the next state, unless that average is given as `expected`. The
        array is read-only, so that it stays in agreement with `by_transition`.
        """
        if expected is None:
            expected = np.moveaxis(averaged(mdp._edges, by_transition.T), (-2, -1), (0, 1))
        array = expected.view(cls)
        array.mdp = mdp
        array.by_transition = by_transition
        array.flags.writeable = False
        return array

    def _as_transition_reward(self) -> TransitionReward | None:
        """Return this reward [S, A] as a `TransitionReward`, with each transition's own value.

        Return None if those values were lost, or if this array is features [S, A, F].
        """
        if self.by_transition is None or self.ndim != 2:
            return None
        return self.mdp.transition_reward(self.by_transition)

    def __getitem__(self, index: Any) -> Any:
        """Index as NumPy does, keeping each transition's values if only features are picked.

        So `x[..., 0]` keeps them, as does adding a last axis to a reward. Picking states or actions
        gives a plain array.
        """
        picked = np.asarray(self)[index]
        if self.by_transition is None or not isinstance(index, tuple) or len(index) < 2:
            return picked
        *leading, last = index
        whole = all(x is Ellipsis or (isinstance(x, slice) and x == slice(None)) for x in leading)
        after_actions = len(leading) == 2 or leading[0] is Ellipsis
        picks_features = self.ndim == 3 and last is not None and last is not Ellipsis
        adds_an_axis = self.ndim == 2 and last is None
        if whole and after_actions and (picks_features or adds_an_axis) and np.ndim(picked) <= 3:
            return self.of(self.mdp, self.by_transition[:, last], picked)
        return picked

    def __matmul__(self, weights: Any) -> Any:
        """Return the features' weighted sum, with each transition's own value where possible.

        NumPy weights give `ExpectedFeatures`, and a JAX vector of weights gives a
        `TransitionReward`. Anything else gives the plain product.
        """
        if self.by_transition is None or self.ndim != 3 or np.ndim(weights) not in (1, 2):
            return np.asarray(self) @ weights
        if not isinstance(weights, jax.Array):
            weights = np.asarray(weights)
            return self.of(self.mdp, self.by_transition @ weights, np.asarray(self) @ weights)
        if weights.ndim == 2:
            return np.asarray(self) @ weights
        return self.mdp.transition_reward(jnp.sum(self.by_transition * weights, -1))

    def dot(self, weights: Any) -> Any:  # type: ignore[override]
        """Return `numpy.dot(self, weights)`. A vector of weights keeps each transition's value."""
        return np.dot(self, weights)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """Apply a NumPy ufunc, and apply it to each transition's values too if it is linear.

        Adding, subtracting, negating, scaling and summing over features give `ExpectedFeatures`.
        Any other ufunc gives a plain array, computed from the expectations.
        """
        if any(isinstance(x, TransitionReward) for x in operands):
            return NotImplemented
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        result = getattr(ufunc, method)(*map(_plain, operands), **options)
        known = [x for x in operands if has_transitions(x)]
        if not known or "out" in options:
            return result
        if method == "reduce" and ufunc is np.add and self.ndim == 3 and np.ndim(result) == 2:
            sums_features = options.get("axis") in (-1, 2) and options.get("where", True) is True
            sums = known[0].by_transition.sum(-1)
            return self.of(self.mdp, sums, result) if sums_features else result
        if method != "__call__" or options:
            return result
        if ufunc is np.matmul and operands[0] is known[0] and np.ndim(operands[1]) == 1:
            return operands[0] @ operands[1]
        linear = (
            ufunc in (np.add, np.subtract, np.negative)
            or (ufunc is np.multiply and len(known) == 1)
            or (ufunc is np.divide and not has_transitions(operands[-1]))
        )
        if linear and all(x.ndim == result.ndim for x in known):
            return self.of(known[0].mdp, ufunc(*known[0]._each_by_transition(operands)), result)
        return result

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        """Apply a NumPy function, keeping each transition's values in the cases that allow it.

        Those are `dot` with a vector of weights, and `concatenate` or `stack` on the features'
        axis.
        """
        if any(issubclass(kind, TransitionReward) for kind in types):
            return NotImplemented
        if self.by_transition is not None:
            axis = options.get("axis", operands[1] if operands[1:] else 0)
            if function is np.dot and operands[0] is self and np.ndim(operands[1]) == 1:
                return self @ operands[1]
            joins_features = (function, self.ndim) in ((np.concatenate, 3), (np.stack, 2))
            if joins_features and axis in (-1, 2):
                rows = function(self._each_by_transition(operands[0]), -1)
                return self.of(self.mdp, rows, function(list(map(_plain, operands[0])), -1))
        return super().__array_function__(function, types, operands, options)

    def __reduce__(self) -> Any:
        """Pickle the array together with its world and each transition's values, if it has them."""
        if self.by_transition is None:
            return np.asarray(self).__reduce__()
        return self.of, (self.mdp, self.by_transition, np.asarray(self))

    def __deepcopy__(self, _: Any) -> Any:
        """Return a copy of the expectations that shares this world and its transitions' values."""
        if self.by_transition is None:
            return np.array(self)
        return self.of(self.mdp, self.by_transition, np.array(self))

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def _each_by_transition(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """Convert each of `arrays` to an array with a row for each of the world's transitions.

        `ExpectedFeatures` of the same transitions give their own values. Anything else is broadcast
        to [S, A, ...], and each transition gets the entry of its state and action.
        """
        rows = []
        for array in arrays:
            if has_transitions(array) and np.array_equal(array.mdp._target, self.mdp._target):
                rows.append(array.by_transition)
            else:
                width = (np.shape(array)[-1:] or (1,)) if self.ndim == 3 else ()
                by_pair = np.broadcast_to(np.asarray(array), (*self.shape[:2], *width))
                rows.append(by_pair.reshape(-1, *width)[self.mdp._pair])
        return rows


def has_transitions(array: Any) -> bool:
    """Say whether these are `ExpectedFeatures` that still know each transition's own value."""
    return isinstance(array, ExpectedFeatures) and array.by_transition is not None


def _plain(operand: Any) -> Any:
    """Return `ExpectedFeatures` as a plain NumPy array, and anything else unchanged."""
    return np.asarray(operand) if isinstance(operand, ExpectedFeatures) else operand
