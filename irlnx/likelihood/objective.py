"""What optimisers and inference see of a model and its data."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer
from scipy import sparse

from irlnx import compiling
from irlnx.likelihood.curvature import Curvature, joined, of_independent_outcomes
from irlnx.likelihood.parameters import ParameterSpace
from irlnx.likelihood.penalties import OwnPenalty
from irlnx.likelihood.terms import Hints, Term, map_alike
from irlnx.pytree import AnyArray, Node, cast

_ENDINGS = (0.1, 0.02)
"""The chances of ending at each step with which a fit in a sampled world is first made easier."""


class Objective(Node):
    """A log-likelihood of the form sum_i counts[i] * log p_i(params), over N possible outcomes.

    An outcome may be one action in one state, or all that one subject did. A subject, a fold and a
    bootstrap draw are then each just other `counts`. A subclass must define `log_probabilities`.
    It is a pytree, so objectives of one shape share compiled code and can be stacked.

    Attributes:
        space: The P parameters' ranges and starting values.
        counts: How often each outcome was observed.
        terms: The terms from which the log-probabilities are computed.
        penalty: A function of the parameters that is taken from the log-likelihood, if any is.
        held_out: The share of each count on which to judge when to stop, if any is.
    """

    space: ParameterSpace
    counts: Float[AnyArray, " N"]
    _: dataclasses.KW_ONLY
    terms: tuple[Term, ...] = ()
    penalty: Any = None
    held_out: Float[AnyArray, " N"] | None = None

    def log_probabilities(self, params: Float[Array, " P"]) -> Float[Array, " N"]:
        """Return log p of every outcome. It must be finite even where the count is zero."""
        raise NotImplementedError

    def log_likelihood(self, params: Float[Array, " P"]) -> Float[Array, ""]:
        """Return the log-likelihood of all the data, or NaN where the model has no answer."""
        return jnp.sum(self.counts * self.log_probabilities(params))

    def penalised(self, params: Float[Array, " P"]) -> Float[Array, ""]:
        """Return the log-likelihood less any penalty, which is what a fit maximises."""
        total = self.log_likelihood(params)
        return total if self.penalty is None else total - self.penalty(params)

    def loss(self, position: Float[Array, " P"]) -> Float[Array, ""]:
        """Return minus the penalised log-likelihood, divided by the number of observations.

        `position` holds the parameters in the optimiser's unconstrained coordinates.
        """
        return -self.penalised(self.space.constrain(position)) / jnp.sum(self.counts)

    def by_unit(self, params: np.ndarray, units: sparse.csr_array) -> np.ndarray:
        """Return the log-likelihood of each subject or episode, given a row of counts for each."""
        arguments = cast((self.sized(1), params), self.counts.dtype)
        found = compiling.run(_log_probabilities, *arguments, work=self.hints.work)
        return units @ np.asarray(found)

    def curvature(self, params: Float[Array, " P"], hessian: bool) -> Curvature:
        """Return the scores and the information, and the Hessian if it is asked for."""
        return of_independent_outcomes(self.log_probabilities, self.counts, params, hessian)

    @functools.cached_property
    def hints(self) -> Hints:
        """What an optimiser should know of this objective: its cost, and any kinks or jumps."""
        own = Hints(work=0 if self.terms else np.size(self.counts))
        if isinstance(self.penalty, OwnPenalty):
            own = own._replace(has_kinks=True, keeps_kinks=True)
        if self.space.nuisance:  # A network may have ReLUs.
            own = own._replace(has_kinks=True)
        return Hints.of_sum([own, *(term.hints for term in self.terms)])

    @property
    def decisions_per_outcome(self) -> float:
        """How many decisions one outcome stands for, if that makes `loss` and its slope large."""
        return 1.0

    def with_counts(self, counts: Any) -> Self:
        """Return the objective of the same model for other data."""
        return self._with(counts=counts)

    def map_terms(self, change: Callable[[Term], Term]) -> Self:
        """Return the objective with each of its terms replaced by `change(term)`."""
        return self._with(terms=tuple(map(change, self.terms)))

    def minibatch(self, outcomes: Integer[Array, " n"], weight: Array) -> Self:
        """Return the objective of a minibatch, given the index of each observation's outcome.

        Each of the n observations counts `weight` times, and all other data are dropped.
        """
        return self.with_counts(jnp.zeros_like(self.counts).at[outcomes].add(weight))

    def smoothed(self, temperature: Float[Array, ""]) -> Self:
        """Return a smooth objective that tends to this one as `temperature` falls to zero."""
        return self.map_terms(lambda term: term.smoothed(temperature))

    def sized(self, members: int) -> Self:
        """Return the same objective, with solvers laid out to evaluate `members` vectors at once.

        Its values and its arrays are unchanged. Only its speed and its compile time differ.
        """
        return self.map_terms(lambda term: term.sized(members))

    def easier(self) -> list[Self]:
        """Return easier objectives to maximise in turn before this one, or else an empty list.

        In each, episodes have a further chance of ending at each step, which shrinks from one to
        the next. Only some fits in a sampled world need them.
        """
        if all(term.easier(_ENDINGS[0]) is term for term in self.terms):
            return []
        return [self._with(terms=tuple(x.easier(p) for x in self.terms)) for p in _ENDINGS]


class Pooled(Objective):
    """A sum of log-likelihood terms, one for each set of evidence, with all subjects alike.

    Its outcomes are those of each term in turn, flattened.
    """

    def _each(self, function: Callable[[Term, Array], Any], params: Array) -> list[Any]:
        """Return `function(term, its counts)` for each term, with its agent set to `params`.

        The agents' parameters are filled in first, so that terms with agents of their own can still
        be evaluated as one batch.
        """
        terms = [x._with(agent=x.agent_at(params), learnt=()) for x in self.terms]
        return map_alike(function, terms, split_counts(self.terms, self.counts))

    def log_probabilities(self, params: Float[Array, " P"]) -> Float[Array, " N"]:
        tables = self._each(lambda term, _: term.log_probabilities(params), params)
        return jnp.concatenate([table.ravel() for table in tables])

    def log_likelihood(self, params: Float[Array, " P"]) -> Float[Array, ""]:
        totals = self._each(lambda term, counts: term.log_likelihood(counts, params), params)
        return sum(totals[1:], totals[0])

    def curvature(self, params: Float[Array, " P"], hessian: bool) -> Curvature:
        counts = split_counts(self.terms, self.counts)
        return joined(map_alike(lambda x, n: x.curvature(n, params, hessian), self.terms, counts))

    def minibatch(self, outcomes: Integer[Array, " n"], weight: Array) -> Self:
        term = self.terms[0]
        if len(self.terms) > 1 or not term.suits_minibatches:
            return super().minibatch(outcomes, weight)
        action, column = jnp.divmod(outcomes, term.shape[-1])
        counts = weight * jax.nn.one_hot(action, term.shape[0], dtype=self.counts.dtype, axis=0)
        return self._with(counts=counts.ravel(), held_out=None, terms=(term.in_columns(column),))


def outcome_slices(terms: Sequence[Term]) -> list[slice]:
    """Return where each term's outcomes lie, among those of all the terms laid end to end."""
    ends = np.cumsum([0, *(math.prod(term.shape) for term in terms)]).tolist()
    return list(map(slice, ends[:-1], ends[1:]))


def split_counts(terms: Sequence[Term], counts: Any) -> list[Any]:
    """Split the counts of all the terms' outcomes into an array for each term, in its shape."""
    return [counts[at].reshape(x.shape) for x, at in zip(terms, outcome_slices(terms), strict=True)]


def _log_probabilities(objective: Objective, params: Array) -> Array:
    """Call `objective.log_probabilities`, as a plain function that can be compiled once."""
    return objective.log_probabilities(params)
