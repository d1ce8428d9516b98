"""Features that are an expectation over the next state, and remember what they are that of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from irlnx.model.mdp import MDP
from irlnx.model.transition_reward import averaged
from irlnx.pytree import array_module


class ExpectedFeatures(np.ndarray):
    """An array [S, A, F] that also has the features [N, F] of each of a world's transitions.

    An agent with an aggregator or a risk cares what each step pays, and not only what it pays on
    average. So reward models use the features by transition, and `features @ weights` gives a
    `TransitionReward`. Picking or joining features, and arithmetic that is linear in
    them, keep those. Anything else gives only the expectation, as `numpy.asarray` does.
    """

    mdp: MDP
    by_transition: Float[np.ndarray, "N F"] | None = None

    @classmethod
    def of(cls, mdp: MDP, by_transition: Float[np.ndarray, "N F"]) -> "ExpectedFeatures":
        """Average features over the next state. The array is read-only, so that the two agree."""
        features = np.moveaxis(averaged(mdp._edges, by_transition.T), 0, -1).view(cls)
        features.mdp, features.by_transition, features.flags.writeable = mdp, by_transition, False
        return features

    def __getitem__(self, index: Any) -> Any:
        picked = np.asarray(self)[index]
        if self.by_transition is None or not isinstance(index, tuple) or np.ndim(picked) != 3:
            return picked
        whole = [x is Ellipsis or (isinstance(x, slice) and x == slice(None)) for x in index[:-1]]
        if all(whole) and (len(index) == 3 or index[0] is Ellipsis) and index[-1] is not Ellipsis:
            return self.of(self.mdp, self.by_transition[:, index[-1]])
        return picked

    def __matmul__(self, weights: Any) -> Any:
        if self.by_transition is None or np.ndim(weights) != 1:
            return np.asarray(self) @ weights
        xp = array_module(weights)
        paid = (xp.asarray(self.by_transition) * xp.asarray(weights)).sum(-1)
        return self.mdp.transition_reward(paid)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        result = getattr(ufunc, method)(*map(_plain, operands), **options)
        known = [x for x in operands if has_transitions(x)]
        linear = (
            ufunc in (np.add, np.subtract, np.negative)
            or (ufunc is np.multiply and len(known) == 1)
            or (ufunc is np.divide and not has_transitions(operands[-1]))
        )
        if method == "__call__" and linear and known and not options and result.ndim == 3:
            return self.of(known[0].mdp, ufunc(*known[0]._each_by_transition(operands)))
        return result

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function is np.concatenate and self.by_transition is not None:
            axis = options.get("axis", operands[1] if operands[1:] else 0)
            if axis in (-1, 2):
                return self.of(self.mdp, np.hstack(self._each_by_transition(operands[0])))
        return super().__array_function__(function, types, operands, options)

    def __reduce__(self) -> Any:
        if self.by_transition is None:
            return np.asarray(self).__reduce__()
        return self.of, (self.mdp, self.by_transition)

    def __deepcopy__(self, _: Any) -> Any:
        return (
            np.array(self) if self.by_transition is None else self.of(self.mdp, self.by_transition)
        )

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def _each_by_transition(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """Return the rows [N, F] of each array, which broadcasts to [S, A, F]."""
        rows = []
        for array in arrays:
            if has_transitions(array) and array.mdp._pair is self.mdp._pair:
                rows.append(array.by_transition)
            else:
                width = np.shape(array)[-1:] or (1,)
                by_pair = np.broadcast_to(np.asarray(array), (*self.shape[:2], *width))
                rows.append(by_pair.reshape(-1, *width)[self.mdp._pair])
        return rows


def has_transitions(features: Any) -> bool:
    """Say whether these are `ExpectedFeatures` that still know the features of each transition."""
    return isinstance(features, ExpectedFeatures) and features.by_transition is not None


def _plain(operand: Any) -> Any:
    return np.asarray(operand) if isinstance(operand, ExpectedFeatures) else operand
