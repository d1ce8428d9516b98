"""What estimated transitions add to the errors of a fit that takes them as given.

It is the correction for two-step estimates of Murphy and Topel (1985): the delta method, through
the likelihood's mixed derivative in the parameters and in the transitions. The noise in where a
decision leads is uncorrelated with the noise in the decision, so the two variances add.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from irlnx import compiling
from irlnx.likelihood.choices import ChoiceTerm
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.study import Study
from irlnx.likelihood.terms import Term
from irlnx.planning.solvers.base import Solver
from irlnx.pytree import cast
from irlnx.worlds import MDP


@dataclasses.dataclass(frozen=True, eq=False)
class FirstStage:
    """The worlds of an objective, some of which were estimated.

    Attributes:
        worlds: The world of each of the objective's terms.
        solvers: For each term, a function from its world with other probabilities to its solver.
    """

    worlds: Sequence[Any]
    solvers: Sequence[Callable[[MDP], Solver]]

    @classmethod
    def of(cls, study: Study) -> "FirstStage | None":
        """Return the worlds of the study's terms, or None if its errors take them as known."""
        pairs = study.term_conditions()
        if not pairs[0][0].allows_for_dynamics:
            return None
        solvers = [functools.partial(spec.solver, condition) for spec, condition in pairs]
        return cls([condition.world for _, condition in pairs], solvers)

    @property
    def estimated_worlds(self) -> list[Any]:
        """The worlds whose dynamics were estimated, each once however many terms share it."""
        return list({id(x): x for x in self.worlds if x._is_estimated}.values())

    def __hash__(self) -> int:
        return hash(self._layouts)

    def __eq__(self, other: object) -> bool:
        """Tell whether code compiled for one serves the other, for objectives of one shape."""
        return isinstance(other, FirstStage) and self._layouts == other._layouts

    @functools.cached_property
    def _layouts(self) -> tuple[bytes, ...]:
        """Which transitions each table has, whatever their probabilities."""
        tables = (x for x in self.worlds if x._is_tabular)
        arrays = (y for x in tables for y in (x._pair, x._target, x.available, x.horizon or 0))
        return tuple(np.asarray(x).tobytes() for x in arrays)

    def slopes(
        self, objective: Objective, params: np.ndarray, influence: Float[np.ndarray, "K P"]
    ) -> list[tuple[Any, np.ndarray]]:
        """Return each estimated world, with a Jacobian that has a column for each of its estimates.

        The Jacobian is that of `influence` times the gradient of the log-likelihood at `params`. If
        `influence` is the inverse information, it says how the fit would move with the estimates.
        """
        dtype, found = objective.counts.dtype, []
        arguments: Any = cast((objective, params, influence), dtype)
        for world in self.estimated_worlds:
            # Terms in one world share its errors, so they are differentiated together.
            pairs = enumerate(zip(self.worlds, objective.terms, strict=True))
            places = tuple(i for i, (x, term) in pairs if x is world and _looks_ahead(term, world))
            if not places:
                continue
            # A table's layout is compiled in, whereas one program serves all sampled worlds.
            stage = self if world._is_tabular else None
            chances = world._probability.astype(dtype) if world._is_tabular else None
            options: Any = {"work": objective.hints.work, "places": places, "stage": stage}
            moves = compiling.run(_mixed, *arguments, chances, **options)
            found.append((world, np.asarray(moves, np.float64)))
        return found


def _looks_ahead(term: Term, world: Any) -> bool:
    """Tell whether the term's value may depend on the transitions of its world."""
    if not world._is_tabular:
        return term.regression is not None
    return not (isinstance(term, ChoiceTerm) and term.separable)


def _mixed(
    objective: Objective,
    params: Array,
    directions: Array,
    probabilities: Array | None,
    places: tuple[int, ...],
    stage: FirstStage | None,
) -> Array:
    """Return how the gradient in one world's estimates changes along each of the `directions`.

    The terms at `places` are in that world. If it is a sampled one, there is no `stage` and there
    are no `probabilities`.
    """
    terms = objective.terms
    given = terms[places[0]].regression.estimates if stage is None else probabilities

    def with_estimates(i: int, estimates: Array) -> Term:
        if i not in places:
            return terms[i]
        if stage is None:
            return terms[i].with_regression(terms[i].regression.with_estimates(estimates))
        return terms[i].in_world(stage.worlds[i].with_probabilities(estimates), stage.solvers[i])

    def total(params: Array, estimates: Array) -> Array:
        moved = tuple(with_estimates(i, estimates) for i in range(len(terms)))
        return objective._with(terms=moved).log_likelihood(params)

    def slope(params: Array) -> Array:
        return jax.grad(total, 1)(params, given)

    return lax.map(lambda x: jax.jvp(slope, (params,), (x,))[1], directions)
