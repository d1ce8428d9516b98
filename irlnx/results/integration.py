"""The error of the integral over continuous actions, and the finer worlds that reduce it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from irlnx import prediction
from irlnx.errors import ConvergenceError, InputError
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.specification import Specification
from irlnx.likelihood.study import Study
from irlnx.planning.acting import Plan
from irlnx.rewards.fitted import FittedReward
from irlnx.tables.continuous import MOST_NODES

S = TypeVar("S", bound=Study)

Typical = Mapping[str, Mapping[str, Any]]
"""The parameters by name of each latent class's median subject."""

MOST_PAIRS = 2**25
"""A world is refined only up to this many pairs of a state and a node."""

_MOST_CHECKED = 4096
"""In a sampled world, the error is estimated from at most this many decisions."""

_LEAST_TOLERANCE, _PER_ROOT, _PER_DECISION = 0.1, 0.01, 0.01
"""The error in the log-likelihood of N decisions may be the first, or the second times sqrt(N).
That moves an estimate by a few hundredths of a standard error. If no parameter has an error, as
with a network alone, it may be the third times N."""


def _continuous(spec: Specification) -> list[Condition]:
    """Return the conditions whose evidence is of continuous actions."""
    return [x for x in spec.conditions if x.world._box is not None and x.evidence._is_choices]


def applies(study: Study) -> bool:
    """Tell whether a study's likelihood has an integral over actions."""
    return any(map(_continuous, study.classes.values()))


def tolerance(study: Study) -> float:
    """Return the greatest error in the log-likelihood that a fit accepts."""
    count = sum(x.evidence.n_decisions for x in _continuous(next(iter(study.classes.values()))))
    if not study.space.has_error[study.space.estimated].any():
        return _PER_DECISION * count
    return max(_LEAST_TOLERANCE, _PER_ROOT * count**0.5)


def error(study: Study, typical: Typical) -> float:
    """Return how far the log-likelihood moves with more nodes, for the class in which that is most.

    It is 0 if no action is continuous, and NaN if a world or its reward cannot be given more nodes.
    """
    by_class = []
    for label, spec in study.classes.items():
        with spec.settings.precision():
            by_class.append(sum(_change(spec, x, typical[label]) for x in _continuous(spec)))
    return float(np.max(by_class))


def _change(spec: Specification, condition: Condition, params: Mapping[str, Any]) -> float:
    """Return the size of the change in one condition's log-likelihood, if its world is refined."""
    world = condition.world
    if world._is_tabular and not condition.model._carries_over():
        return np.nan
    try:
        finer = condition._replace(world=world._finer())
        return abs(_log_likelihood(spec, finer, params) - _log_likelihood(spec, condition, params))
    except (ConvergenceError, InputError):  # The finer world may be too large, or have no solution.
        return np.nan


def _log_likelihood(spec: Specification, condition: Condition, params: Mapping[str, Any]) -> float:
    """Return a condition's log-likelihood, which in a sampled world is from a sample."""
    world, demos, model = condition[:3]
    agent = condition.agent_at(params)
    weights = demos._weights()
    if world._is_tabular:
        wider = condition.decided_in
        reward = model._bound_for(world, wider)(params)
        found = prediction.by_decision(wider, reward, agent, demos)["log_density"]
        return float(weights @ np.asarray(found))
    seen = demos._episodes()[0]
    some = np.random.default_rng(0).permutation(len(weights))[:_MOST_CHECKED]
    plan = Plan(world, FittedReward(world, model, params, spec.settings.dtype), agent, demos._steps)
    policy = plan.policy(world.observations[seen.state[some]], seen.time[some])
    return float(
        np.average(policy.log_prob(seen.values[some]), weights=weights[some]) * len(weights)
    )


def refined(study: S, typical: Typical, now: float) -> S | None:
    """Return the study with enough nodes for these parameters, or as many as it may have.

    `now` is its present `error`. The result is None if that is small enough, or cannot be reduced.
    """
    found = None
    while now > tolerance(study) and (finer := finer_study(study)) is not None:
        found = study = finer
        now = error(study, typical)
    return found


def finer_study(study: S) -> S | None:
    """Return the study with more nodes in each world that may have more, or None if none may."""
    conditions = (x for spec in study.classes.values() for x in _continuous(spec))
    worlds = {id(x.world): x.world._finer() for x in conditions if _may_refine(x)}
    if not worlds:
        return None

    def in_finer(spec: Any) -> Any:
        moved = (x._replace(world=worlds.get(id(x.world), x.world)) for x in spec.conditions)
        return dataclasses.replace(spec, conditions=tuple(moved))

    if isinstance(study, Specification):
        return in_finer(study)
    classes = {label: in_finer(spec) for label, spec in study.classes.items()}
    return dataclasses.replace(study, classes=classes)  # type: ignore[type-var]


def as_fine_as(world: Any, fitted: Any) -> Any:
    """Return a changed world with nodes as close as those of the `fitted` one, if it may."""
    if world._box is None or fitted._box is None or world._box.dimensions != fitted._box.dimensions:
        return world
    while (
        world._box.may_refine
        and (world._box.spacing > 1.01 * fitted._box.spacing).any()
        and world._box.finer().size <= MOST_NODES
    ):
        world = world._finer()
    return world


def _may_refine(condition: Condition) -> bool:
    """Tell whether a condition's world may be given more nodes, within the limits on its size."""
    box = condition.world._box
    count = box.finer().size
    return (
        box.may_refine
        and count <= MOST_NODES
        and count * condition.decided_in.n_states <= MOST_PAIRS
    )


def nodes(study: Study) -> str:
    """Return text that says how many nodes a study's integral has."""
    box = _continuous(next(iter(study.classes.values())))[0].world._box
    return " by ".join([f"{box.points:,}"] * box.dimensions) + " nodes"


def fact(study: Study, found: float) -> str:
    """Return the line of a summary on the integral, whose error is `found`."""
    condition = _continuous(next(iter(study.classes.values())))[0]
    error = "unchecked" if np.isnan(found) else f"log-likelihood off by {found:.2g}"
    box = condition.evidence._actions.box
    sides = box.sides(condition.evidence._episodes()[0].values)
    clipped = f"; {sides.any(1).mean():.0%} clipped to a bound" if box.clipped else ""
    return f"{nodes(study)}, {error}{clipped}"


def notes(study: Study, found: float) -> list[str]:
    """Return a note if the integral's error, `found`, is too large or could not be measured."""
    if np.isnan(found):
        return [
            "The integral over actions could not be checked with more nodes. That needs a world "
            "as MDP.from_function gave it, and a reward from Linear.from_function. Otherwise fit "
            "again with a larger action_points=, and compare."
        ]
    if not applies(study) or found <= tolerance(study):
        return []
    return [
        f"The integral over actions is rough: with more nodes the log-likelihood moves by "
        f"{found:.3g}. The policy is too narrow for the lattice, or Q has a jump. Raise "
        "action_points=, or narrow action_bounds= if the actions keep well inside them."
    ]
