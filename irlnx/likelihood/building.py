"""Which `Term` scores each kind of evidence, and how it is built from a fit's specification."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from irlnx.attributes import Constant
from irlnx.likelihood.choices import ChoiceTerm, DensityTerm
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.evidence import Evidence, RowTerm
from irlnx.likelihood.moves import ChoiceAndMoveTerm, ReplanningTerm, UnknownWorld
from irlnx.likelihood.reward_functions import ByName, PaidIn, RewardFunction, Weighted
from irlnx.likelihood.terms import LARGEST_BATCH, Slots, Term
from irlnx.planning.arguments import as_believed
from irlnx.planning.running import members_that_fit
from irlnx.planning.solvers.base import Solver
from irlnx.planning.solvers.continuous import AtActions
from irlnx.planning.solvers.rating import ByReturn
from irlnx.rewards import Linear, Tabular
from irlnx.worlds import beliefs

if TYPE_CHECKING:
    from irlnx.likelihood.specification import Specification


def term_of(spec: Specification, condition: Condition) -> Term:
    """Build the `Term` that gives one condition's log-probabilities from the vector.

    It is a `ChoiceTerm` for demonstrations and preferences, and a `RowTerm` for a user's
    `Evidence`. With hidden actions, or in a world with unknowns, decisions' moves are scored too.
    """
    _, evidence, model, agent, _ = condition
    world = condition.decided_in
    start = {name: x.start for name, x in spec.unknowns.items()}
    condition.check_reward(start)
    learnt = _slots(spec, spec.learnt(condition))
    model = model._bound_for(condition.world, world)
    reward: RewardFunction
    reward = ByName(model._unlabelled() if type(model) is Tabular else model, spec.layout)
    if isinstance(evidence, Evidence):
        rows = evidence._with(_episode_labels=None)
        shape = 1, evidence.n_decisions
        return RowTerm(reward, agent, learnt, shape, rows, Constant(world), spec.layout)

    unknown = None
    if slots := _slots(spec, {name: name for name in spec.of_world if name in world._parameters}):
        select = functools.partial(spec.solver, condition)
        unknown = UnknownWorld(Constant(world), Constant(select), slots)
    # How soon episodes end must not be judged from probabilities that are going to change.
    solver = spec.solver(condition, beliefs.unsettled(world) if unknown else world)
    if world._planned_in is not world:
        as_believed(world, model(start))  # It refuses a reward that the belief cannot average.
        reward = reward if unknown else PaidIn(reward, world._planned_in)
    scores_moves = evidence._is_choices and (evidence._has_hidden or bool(world._parameters))
    if type(model) is Linear and model._mdp is None:
        may_pad = not (scores_moves or unknown)
        solver, features = _with_features(solver, model.features, condition, learnt, may_pad)
        reward = Weighted(features, tuple(int(spec.layout.positions[x]) for x in model.names))

    times = () if solver.times is None else (solver.times,)
    most = members_that_fit(world, solver, agent, spec.settings.dtype.itemsize, 0, True)
    shape = (*times, *solver.allowed.shape[-2:])
    kind = DensityTerm if isinstance(solver, AtActions) else ChoiceTerm
    term = kind(reward, agent, learnt, shape, solver, min(most, LARGEST_BATCH))
    if scores_moves:
        return ChoiceAndMoveTerm.of(term, unknown, world, evidence)
    if unknown and term.depends_on(world):
        return ReplanningTerm.around(term, unknown)
    return term


def _slots(spec: Specification, names: Mapping[str, str]) -> Slots:
    """Return where the vector has some parameters. `names` maps the fit's to their owner's."""
    positions = spec.layout.positions
    return tuple(
        (name, int(positions[key].min()), positions[key].shape) for key, name in names.items()
    )


def _with_features(
    solver: Solver, features: Any, condition: Condition, learnt: Slots, may_pad: bool
) -> tuple[Solver, Any]:
    """Return the solver and the features with which a linear reward is fitted fastest.

    A rater whose discount is known has each segment's features summed in advance. Otherwise the
    world is padded to a rounder size if it `may_pad`, so that like worlds share compiled code.
    """
    agent = condition.agent
    if isinstance(solver, ByReturn) and not any(x[0] in agent.discount.params for x in learnt):
        return solver.summed(agent, features) or (solver, features)
    padded = solver.padded() if may_pad else solver
    if added := padded.world.n_states - solver.world.n_states:
        features = np.pad(features, ((0, added), (0, 0), (0, 0)))
    return padded, features
