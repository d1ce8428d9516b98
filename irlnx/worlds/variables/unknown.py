"""Transition probabilities that are a function of parameters which a fit can learn."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from irlnx import compiling
from irlnx.errors import InputError
from irlnx.pytree import at_full_precision, is_traced
from irlnx.worlds.variables.functions import Call
from irlnx.worlds.variables.rules import Rules


@dataclasses.dataclass(frozen=True, eq=False)
class UnknownProbabilities:
    """The map from a world's unknown parameters to the probability of each of its transitions.

    Attributes:
        rules: The user's functions.
        calls: The calls of the step function that between them cover every state and action.
        mixing: A sparse matrix with a row for each transition. Its first column has any probability
            that is certain. The others weigh the probabilities that the calls give, laid end to end
            by call, then by outcome, and then by state.
    """

    rules: Rules
    calls: list[Call]
    mixing: sparse.csr_array

    def __call__(self, params: Mapping[str, Any]) -> Any:
        """Return the probability of each transition at `params`, which may be traced."""
        if not is_traced(params):
            with jax.enable_x64(compiling.widest_dtype() == np.float64), jax.core.eval_context():
                given, source = self._by_outcome(params, np)
            return self.mixing @ given[source].astype(np.float64)
        try:
            given, source = self._by_outcome(params, jnp)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise InputError(
                "step is differentiated in its params, so what it computes from them must use "
                f"jax.numpy in place of numpy or scipy: {str(error).splitlines()[0]}"
            ) from error
        entries = self._entries
        terms = given[source[entries.col]] * entries.data.astype(given.dtype)
        return jax.ops.segment_sum(terms, np.array(entries.row, np.int32), entries.shape[0])

    @functools.cached_property
    def _entries(self) -> sparse.coo_array:
        """The entries of `mixing`, as a list."""
        return self.mixing.tocoo()

    def _by_outcome(self, params: Mapping[str, Any], xp: Any) -> tuple[Any, np.ndarray]:
        """Return the calls' probabilities as an array of `xp`, and where each column's is in it.

        One that is the same in all states is held once, which makes it much quicker to compile.
        """
        dtype = xp.result_type(float, *params.values())
        found, source, count = [xp.ones(1, dtype)], [np.zeros(1, np.int32)], 1
        for call in self.calls:
            for chance, _ in call.outcomes(at_full_precision(self.rules.step), dict(params)):
                found.append(xp.ravel(xp.asarray(chance, dtype)))
                own = np.arange(count, count + found[-1].size, dtype=np.int32)
                source.append(np.broadcast_to(own, call.positions.shape))
                count += len(own)
        return xp.concatenate(found), np.concatenate(source)
