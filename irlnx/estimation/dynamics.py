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
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.reward_functions import Shifted
from irlnx.likelihood.study import Study
from irlnx.likelihood.terms import Term
from irlnx.planning.arguments import as_sampled_reward
from irlnx.planning.solvers.base import Solver
from irlnx.pytree import cast
from irlnx.rewards.fitted import FittedReward
from irlnx.worlds import MDP
from irlnx.worlds.sampled import outcomes


@dataclasses.dataclass(frozen=True, eq=False)
class FirstStage:
    """The worlds of a fit whose standard errors must allow for their dynamics being estimated.

    Estimating the dynamics is the first stage of a two-step estimate, and the fit is the second.
    Some of the worlds may be known exactly.

    Attributes:
        worlds: The world of each of the objective's terms.
        solvers: For each term, a function from its world with other probabilities to its solver.
        rewards: For each term, a function from the vector of parameters to its reward, if that
            depends on a sampled world's next observations; and otherwise None.
    """

    worlds: Sequence[Any]
    solvers: Sequence[Callable[[MDP], Solver]]
    rewards: Sequence[Callable[[np.ndarray], FittedReward] | None]

    @classmethod
    def of(cls, study: Study) -> "FirstStage | None":
        """Collect the world and the solver behind each term of a study's likelihood.

        Return None if no world was estimated, or if the user asked for `dynamics="known"`.
        """
        pairs = study.term_conditions()
        if not pairs[0][0].allows_for_dynamics:
            return None
        solvers = [functools.partial(spec.solver, condition) for spec, condition in pairs]
        rewards = [_regressed_reward(study, *pair) for pair in pairs]
        return cls([condition.world for _, condition in pairs], solvers, rewards)

    @property
    def estimated_worlds(self) -> list[Any]:
        """The worlds whose dynamics were estimated, each once however many terms share it."""
        return list({id(x): x for x in self.worlds if x._is_estimated}.values())

    def __hash__(self) -> int:
        """Hash the structure of the tabular worlds, so that this can be a static argument."""
        return hash(self._layouts)

    def __eq__(self, other: object) -> bool:
        """Tell whether both have tabular worlds of the same structure, whatever the probabilities.

        Code that was compiled for one then serves the other.
        """
        return isinstance(other, FirstStage) and self._layouts == other._layouts

    @functools.cached_property
    def _layouts(self) -> tuple[bytes, ...]:
        """The bytes of each tabular world's transition indices, available actions and horizon.

        They identify the worlds' structure, and leave out the probabilities.
        """
        tables = (x for x in self.worlds if x._is_tabular)
        arrays = (y for x in tables for y in (x._pair, x._target, x.available, x.horizon or 0))
        return tuple(np.asarray(x).tobytes() for x in arrays)

    def slopes(
        self, objective: Objective, params: np.ndarray, influence: Float[np.ndarray, "K P"]
    ) -> list[tuple[Any, np.ndarray]]:
        """Pair each estimated world with the Jacobian of K fitted parameters in its dynamics.

        A Jacobian has a column for each of the world's transition probabilities, or of its
        regression's estimates. It is the derivative of `influence` times the gradient of
        `objective`'s log-likelihood at `params`, where `influence` has K rows of the inverse
        information. A world whose dynamics affect no term is left out.

        If a reward is regressed on next observations, further columns say how far each logged
        transition's residual in that regression moves the parameters.
        """
        dtype, found = objective.counts.dtype, []
        arguments: Any = cast((objective, params, influence), dtype)
        for world in self.estimated_worlds:
            # Terms in one world share its errors, so they are differentiated together.
            pairs = enumerate(zip(self.worlds, objective.terms, strict=True))
            places = tuple(i for i, (x, term) in pairs if x is world and term.depends_on(world))
            if not places:
                continue
            # A table's layout is compiled in, whereas one program serves all sampled worlds.
            stage = self if world._is_tabular else None
            chances = world._probability.astype(dtype) if world._is_tabular else None
            options: Any = {"work": objective.hints.work, "places": places, "stage": stage}
            moves = compiling.run(_mixed, *arguments, chances, **options)
            effects = [
                _through_reward(arguments, i, world, reward(params))
                for i in places
                if (reward := self.rewards[i]) is not None
            ]
            parts = [np.asarray(moves, np.float64), *([np.sum(effects, 0)] if effects else [])]
            found.append((world, np.hstack(parts)))
        return found


def _regressed_reward(study: Study, spec: Any, condition: Any) -> Any:
    """Return an entry of `FirstStage.rewards`. In a population it is the median subject's."""
    world, model = condition.world, condition.model
    if world._is_tabular or not model._reads_next(world):
        return None
    (at,) = (x for one, x in zip(study.classes.values(), study.places, strict=True) if one is spec)
    return lambda params: FittedReward(world, model, spec.by_name(params[at]), spec.settings.dtype)


def _through_reward(arguments: Any, place: int, world: Any, reward: FittedReward) -> np.ndarray:
    """Return how far each transition moves K parameters, by its residual in a reward's regression.

    `arguments` are the first three of `_mixed`, and `place` is the index of the reward's term.
    """
    objective = arguments[0]
    zeros = np.zeros(world._ridge.blocks.shape[:2])
    shift: Any = cast((outcomes.Predictor.of(world), zeros), objective.counts.dtype)
    slopes = compiling.run(
        _mixed_in_reward, *arguments, *shift, work=objective.hints.work, place=place
    )
    table = functools.partial(as_sampled_reward, reward=reward)
    return outcomes.effects(world, table, np.asarray(slopes, np.float64))


def _mixed_in_reward(
    objective: Objective, params: Array, directions: Array, predictor: Any, zeros: Array, place: int
) -> Array:
    """Return the mixed derivative in the parameters and in one term's reward's coefficients."""

    def total(params: Array, coefficients: Array) -> Array:
        terms = list(objective.terms)
        shifted = Shifted(terms[place].reward, predictor(coefficients))
        terms[place] = terms[place]._with(reward=shifted)
        return objective._with(terms=tuple(terms)).log_likelihood(params)

    return _along(total, params, zeros, directions)


def _along(total: Callable[..., Array], params: Array, given: Array, directions: Array) -> Array:
    """Differentiate the gradient of `total(params, given)` in `given`, along each direction."""

    def slope(params: Array) -> Array:
        return jax.grad(total, 1)(params, given)

    return lax.map(lambda x: jax.jvp(slope, (params,), (x,))[1], directions)


def _mixed(
    objective: Objective,
    params: Array,
    directions: Array,
    probabilities: Array | None,
    places: tuple[int, ...],
    stage: FirstStage | None,
) -> Array:
    """Return the log-likelihood's mixed derivative in the parameters and one world's dynamics.

    Args:
        objective: The log-likelihood.
        params: The parameters [P] at which to differentiate.
        directions: K directions in the parameters, [K, P].
        probabilities: The transition probabilities of a tabular world, or None for a sampled one,
            whose regression's estimates take their place.
        places: The indices of the objective's terms that are in this world.
        stage: The terms' worlds and solvers, or None for a sampled world.

    Returns:
        An array with a row for each direction, and a column for each probability or estimate.
    """
    terms = objective.terms
    given = terms[places[0]].regression.estimates if stage is None else probabilities

    def with_estimates(i: int, estimates: Array) -> Term:
        """Return term `i`, with these estimates of the dynamics if it is in the varied world."""
        if i not in places:
            return terms[i]
        if stage is None:
            return terms[i].with_regression(terms[i].regression.with_estimates(estimates))
        return terms[i].in_world(stage.worlds[i].with_probabilities(estimates), stage.solvers[i])

    def total(params: Array, estimates: Array) -> Array:
        """Return the log-likelihood at these parameters and these estimates of the dynamics."""
        moved = tuple(with_estimates(i, estimates) for i in range(len(terms)))
        return objective._with(terms=moved).log_likelihood(params)

    assert given is not None
    return _along(total, params, given, directions)
