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
from irlnx.errors import InputError
from irlnx.likelihood.choices import ChoiceModel
from irlnx.likelihood.objective import Objective
from irlnx.planning.solvers.base import Solver
from irlnx.pytree import Node, cast, each_channel
from irlnx.worlds import MDP, SampledWorld, TransitionReward

Select = Callable[[MDP], Solver]
"""A model's solver, for its world with other probabilities."""


def is_estimated(mdp: MDP | SampledWorld) -> bool:
    """Whether the world knows what its transitions were estimated from."""
    return mdp._is_estimated


def check_estimated(worlds: Sequence[MDP | SampledWorld]) -> None:
    """Refuse worlds of which none knows that."""
    if not any(map(is_estimated, worlds)):
        raise InputError(
            "dynamics='estimated' needs a world from estimate_world, or a SampledWorld. This one's "
            "probabilities were given, so drop it."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class FirstStage:
    """The worlds of an objective, some of which were estimated.

    Attributes:
        worlds: For each `ChoiceModel` in the objective, in order, its world.
        solvers: For each, how its solver is chosen.
    """

    worlds: Sequence[Any]
    solvers: Sequence[Select]

    def __hash__(self) -> int:
        return hash(self._layouts)

    def __eq__(self, other: object) -> bool:
        """Whether compiled code for one serves the other, given objectives of one structure."""
        return isinstance(other, FirstStage) and self._layouts == other._layouts

    @functools.cached_property
    def _layouts(self) -> tuple[bytes, ...]:
        """Which transitions each table has, whatever their probabilities."""
        tables = (x for x in self.worlds if isinstance(x, MDP))
        arrays = (y for x in tables for y in (x._pair, x._target, x.available, x.horizon or 0))
        return tuple(np.asarray(x).tobytes() for x in arrays)

    def slopes(
        self, objective: Objective, params: np.ndarray, influence: Float[np.ndarray, "K P"]
    ) -> list[tuple[Any, np.ndarray]]:
        """Each estimated world, and how `influence` @ the gradient moves with its estimates."""
        arguments: Any = cast((objective, params, influence), objective.counts.dtype)
        found: dict[int, Any] = {}
        for world, model in zip(self.worlds, _models(objective), strict=True):
            # Models in one world share its errors, so they are differentiated together.
            if id(world) not in found and is_estimated(world) and not model.solver.separable:
                places = tuple(j for j, x in enumerate(self.worlds) if x is world)
                # A table's layout is compiled in, whereas one program serves all sampled worlds.
                stage = None if isinstance(world, SampledWorld) else self
                chances = (
                    None if stage is None else world._probability.astype(objective.counts.dtype)
                )
                moves = compiling.run(
                    _mixed, *arguments, chances, work=objective.work, places=places, stage=stage
                )
                found[id(world)] = world, np.asarray(moves, np.float64)
        return list(found.values())


def _is_model(x: Any) -> bool:
    return isinstance(x, ChoiceModel)


def _models(objective: Objective) -> list[Any]:
    return [x for x in jax.tree.leaves(objective, _is_model) if _is_model(x)]


def _mixed(
    objective: Objective,
    params: Array,
    directions: Array,
    probabilities: Array | None,
    places: tuple[int, ...],
    stage: FirstStage | None,
) -> Array:
    """How the gradient in one world's estimates changes as the parameters move in each direction.

    The models at `places` are in that world. If it is a sampled one, there is no `stage` and
    there are no `probabilities`.
    """
    models = _models(objective)
    given = models[places[0]].solver.regression.estimates if stage is None else probabilities

    def with_estimates(i: int, estimates: Array) -> ChoiceModel:
        if i not in places:
            return models[i]
        if stage is None:
            solver = models[i].solver
            regression = solver.regression.with_estimates(estimates)
            return models[i]._with(solver=solver.with_regression(regression))
        return _in_world(models[i], stage.worlds[i].with_probabilities(estimates), stage.solvers[i])

    def total(params: Array, estimates: Array) -> Array:
        changed = (with_estimates(i, estimates) for i in range(len(models)))
        moved = jax.tree.map(
            lambda x: next(changed) if _is_model(x) else x, objective, is_leaf=_is_model
        )
        return moved.log_likelihood(params)

    def slope(params: Array) -> Array:
        return jax.grad(total, 1)(params, given)

    return lax.map(lambda x: jax.jvp(slope, (params,), (x,))[1], directions)


def _in_world(model: Any, world: MDP, select: Select) -> ChoiceModel:
    """The model, in its own world with other probabilities."""
    old = model.solver.world
    expectation: Any = select(world).world.expectation
    if old.n_states != world.n_states:
        expectation = expectation.padded(old.n_states)
    solver = model.solver._with(world=old._with(expectation=expectation))
    return model._with(solver=solver, reward=_PaidIn(world, model.reward))


class _PaidIn(Node):
    """A `ChoiceModel`'s reward, in its world with other probabilities."""

    world: MDP
    reward: Any

    def __call__(self, params: Array) -> Any:
        return paid_in(self.world, self.reward(params))


def paid_in(world: MDP, reward: Any) -> Any:
    """The reward, with what it pays by transition averaged under this world's probabilities."""

    def averaged(channel: Any) -> Any:
        if isinstance(channel, TransitionReward):
            return world.transition_reward(channel.values)
        return channel

    return each_channel(averaged, reward)
